"""Running a program from a tool, so that a stop leaves no process behind."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence

import attrs
import trio

from ..records._limits import MIB
from ._grace import grace_seconds


@attrs.frozen(kw_only=True)
class ProcessResult:
    """How a program ended, as `run_process` returns it.

    Attributes:
        returncode: The program's exit code.
        stdout: Its standard output, as text.
        stderr: Its standard error, as text.
        truncated: Whether either was cut at `max_output` bytes.
    """

    returncode: int
    stdout: str
    stderr: str
    truncated: bool


@attrs.define
class _Capture:
    limit: int
    data: bytearray = attrs.Factory(bytearray)
    truncated: bool = False
    ended: trio.Event = attrs.Factory(trio.Event)

    async def read(self, stream: trio.abc.ReceiveStream, scope: trio.CancelScope) -> None:
        with scope:
            async for chunk in stream:
                room = self.limit - len(self.data)
                self.data += chunk[:room]
                self.truncated |= len(chunk) > room
        self.ended.set()


async def run_process(
    command: Sequence[str | os.PathLike[str]],
    *,
    stdin: str | bytes = b"",
    cwd: str | os.PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
    max_output: int = MIB,
) -> ProcessResult:
    """Run a program, with no shell, and keep the first `max_output` bytes of each of its outputs.

    A cancel ends its whole process group: TERM at once, and KILL after half of the runner's
    `grace` at the latest. Whatever is left of the group when the program exits is ended too.

    Args:
        command: The program and its arguments.
        stdin: What the program reads as its standard input.
        cwd: Its working directory.
        env: Its environment.
        max_output: How many bytes to keep of its standard output, and of its standard error.
    """
    if isinstance(command, str | bytes | os.PathLike) or not command:
        raise TypeError("there is no shell, so pass a list: [program, argument, ...]")
    if not isinstance(max_output, int) or max_output < 0:
        raise ValueError(f"max_output must be a number of bytes, not {max_output!r}")
    if not hasattr(os, "killpg"):
        raise NotImplementedError("run_process needs process groups: use trio.run_process here")
    data = stdin.encode(errors="replace") if isinstance(stdin, str) else memoryview(stdin)
    process = await trio.lowlevel.open_process(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        cwd=cwd,
        env=env,
        start_new_session=True,
    )
    assert process.stdin is not None
    assert process.stdout is not None
    assert process.stderr is not None
    out, err = _Capture(max_output), _Capture(max_output)
    # The readers are shielded, so that a program that writes as it shuts down is not stuck on a
    # full pipe. They are cancelled once `_end_group` has returned.
    readers = trio.CancelScope(shield=True), trio.CancelScope(shield=True)
    try:
        async with process.stdin, process.stdout, process.stderr, trio.open_nursery() as nursery:
            nursery.start_soon(out.read, process.stdout, readers[0])
            nursery.start_soon(err.read, process.stderr, readers[1])
            nursery.start_soon(_feed, process.stdin, data)
            try:
                await process.wait()
            finally:
                try:
                    await _end_group(process, out.ended, err.ended)
                finally:
                    for scope in (*readers, nursery.cancel_scope):
                        scope.cancel()
    except BaseExceptionGroup as group:
        raise (group.split(trio.Cancelled)[1] or group).exceptions[0] from None
    assert process.returncode is not None
    return ProcessResult(
        returncode=process.returncode,
        stdout=out.data.decode(errors="replace"),
        stderr=err.data.decode(errors="replace"),
        truncated=out.truncated or err.truncated,
    )


async def _feed(stream: trio.abc.SendStream, data: bytes | memoryview) -> None:
    with contextlib.suppress(trio.BrokenResourceError):
        async with stream:
            await stream.send_all(data)


async def _end_group(process: trio.Process, *pipes_closed: trio.Event) -> None:
    # There is no way to wait for a process group. Its members hold the pipes open, so this waits
    # for those to close instead.
    async def wait(seconds: float) -> None:
        with trio.move_on_after(seconds, shield=True):
            await process.wait()
            for closed in pipes_closed:
                await closed.wait()

    grace = grace_seconds()
    try:
        _signal_group(process, signal.SIGTERM)
        await wait(grace / 2)
    finally:
        _signal_group(process, signal.SIGKILL)
    await wait(max(grace / 4, 0.1))


def _signal_group(process: trio.Process, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)
