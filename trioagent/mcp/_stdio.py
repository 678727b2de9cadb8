"""This module runs an MCP server as a child process, and leaves none of its processes behind.

The mcp package's own transport is not used: its shutdown is shielded for longer than a short
grace, and spares the children of a server that exits by itself.
"""

import collections
import contextlib
import functools
import json
import logging
import os
import signal
import subprocess
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence

import mcp_types as types
import trio
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage

from ..records._limits import MIB
from ..records._values import dumps
from ._server import (
    MAX_MESSAGE,
    Channels,
    MCPServerError,
    Secrets,
    Server,
    close_step_timeout,
)

logger = logging.getLogger("trioagent.mcp.stderr")

_LAST_LINES = 5
_LAST_LINE_LENGTH = 300


def stdio_server(
    command: Sequence[str | os.PathLike[str]],
    env: Mapping[str, str],
    cwd: str | os.PathLike[str] | None,
) -> Server:
    if isinstance(command, str | bytes | os.PathLike) or not command:
        raise TypeError("there is no shell, so pass a list: [program, argument, ...]")
    if not hasattr(os, "killpg"):
        raise NotImplementedError("a stdio server needs process groups: use MCPToolset.http here")
    for key, value in env.items():
        if not isinstance(value, str):
            raise TypeError(f"env[{key!r}] must be a string, not {type(value).__name__}")
    words = [os.fspath(word) for word in command]
    # The server's output is logged line by line, so each line of a value is a secret by itself.
    secrets = Secrets(line for value in env.values() for line in value.splitlines())
    # Arguments may hold secrets, so they are no part of the name.
    open_transport = functools.partial(_transport, words, dict(env), cwd)
    return Server(words[0], open_transport, secrets, is_child=True)


@contextlib.asynccontextmanager
async def _transport(
    command: list[str],
    env: dict[str, str],
    cwd: str | os.PathLike[str] | None,
    server: Server,
    channels: Channels,
) -> AsyncIterator[None]:
    try:
        process = await trio.lowlevel.open_process(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=get_default_environment() | env,
            cwd=cwd,
            start_new_session=True,
        )
    except OSError as error:
        raise MCPServerError(
            f"{server} cannot be started ({error}): check the command, its PATH and cwd"
        ) from None
    child = _Child(process, server, channels)
    try:
        async with child.stdin, child.stdout, child.stderr, trio.open_nursery() as nursery:
            for task in (child.write, child.read, child.log, child.await_exit, child.report_end):
                nursery.start_soon(task)
            yield
            await child.ask_to_leave()
            nursery.cancel_scope.cancel()
    finally:
        child.signal(signal.SIGKILL)
        # Shielded so that no zombie is left.
        with trio.move_on_after(1, shield=True):
            await process.wait()


class _Child:
    """A server's process, and the tasks that serve its three pipes."""

    def __init__(self, process: trio.Process, server: Server, channels: Channels) -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        assert process.stderr is not None
        self.stdin, self.stdout, self.stderr = process.stdin, process.stdout, process.stderr
        self._process, self._server, self._channels = process, server, channels
        self._last_lines = collections.deque[str](maxlen=_LAST_LINES)
        self._has_spoken = False
        self._broken, self._read, self._logged = trio.Event(), trio.Event(), trio.Event()

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)

    async def ask_to_leave(self) -> None:
        """Let what is queued go out, close stdin, and then send TERM to the whole group."""
        seconds = close_step_timeout()
        self._channels.outbox.close()
        with trio.move_on_after(seconds if self._has_spoken else 0):
            await self._process.wait()
        self.signal(signal.SIGTERM)
        with trio.move_on_after(seconds):
            await self._gone()

    async def write(self) -> None:
        with contextlib.suppress(trio.BrokenResourceError):
            async for item, _ in self._channels.to_send:
                line = dumps(item.message.model_dump(by_alias=True, exclude_unset=True))
                await self.stdin.send_all(f"{line}\n".encode())
        await self.stdin.aclose()
        self._broken.set()

    async def read(self) -> None:
        if not await _each_line(self.stdout, self._deliver):
            self._channels.failure = f"it sent a message of over {MAX_MESSAGE // MIB} MiB"
        self._read.set()
        self._broken.set()

    async def log(self) -> None:
        while not await _each_line(self.stderr, self._note):
            await self._note("(a line that was too long to keep)")
        self._logged.set()

    async def await_exit(self) -> None:
        await self._process.wait()
        self._broken.set()

    async def report_end(self) -> None:
        await self._broken.wait()
        # Its last answers and its last words may still be in the pipes.
        with trio.move_on_after(0.5):
            await self._gone()
        self._channels.failure = self._channels.failure or _describe_exit(self._process.returncode)
        if self._last_lines:
            self._channels.failure += f", after writing: {' | '.join(self._last_lines)}"
        self._channels.end()

    async def _gone(self) -> None:
        # A group cannot be waited for. Its members hold the pipes, so those stand in for it.
        await self._process.wait()
        await self._read.wait()
        await self._logged.wait()

    async def _deliver(self, line: str) -> None:
        if (message := _parse(line)) is None:
            await self._note(line)
            return
        self._has_spoken = True
        # With nobody listening it reads on, or a full pipe would keep the server from leaving.
        with contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            await self._channels.received.send(SessionMessage(message))

    async def _note(self, line: str) -> None:
        if text := self._server.quote(line.rstrip()):
            logger.warning("%s: %s", self._server.name, text)
            self._last_lines.append(text.strip()[:_LAST_LINE_LENGTH])
        await trio.lowlevel.checkpoint()


async def _each_line(
    stream: trio.abc.ReceiveStream, handle: Callable[[str], Awaitable[None]]
) -> bool:
    """Return True at the end of the stream, and False at a line that is too long."""
    line = bytearray()
    async for chunk in stream:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            await handle((line + end).decode(errors="replace"))
            line.clear()
        line += rest
        if len(line) > MAX_MESSAGE:
            return False
    await handle(line.decode(errors="replace"))
    return True


def _parse(line: str) -> types.JSONRPCMessage | None:
    data = None
    try:
        data = json.loads(line)  # pydantic's parser refuses lone surrogates.
        return types.jsonrpc_message_adapter.validate_python(data, by_name=False)
    except (ValueError, RecursionError):
        match data:
            case {"jsonrpc": _, "id": int(request), **rest} if "method" not in rest:
                # A malformed answer becomes an error, or its request would wait for ever.
                error = types.ErrorData(code=types.PARSE_ERROR, message="its answer is malformed")
                return types.JSONRPCError(jsonrpc="2.0", id=request, error=error)
        return None


def _describe_exit(code: int | None) -> str:
    if code is None:
        return "it closed its stdin or stdout"
    return f"it was killed by signal {-code}" if code < 0 else f"it exited with code {code}"
