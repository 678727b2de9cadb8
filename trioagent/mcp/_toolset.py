"""This module has `MCPToolset`, which connects when it is needed, and again after a failure."""

import contextlib
import logging
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import attrs
import mcp_types as types
import trio
from mcp import MCPError
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from ..tools._context import RunContext, ToolContext
from ..tools._tool import Tool, Toolset
from ._connection import Connection
from ._http import http_server
from ._results import to_error_text, to_value
from ._server import MCPServerError, Server
from ._stdio import stdio_server
from ._tool import MCPTool

logger = logging.getLogger("trioagent.mcp")

Choice: TypeAlias = Iterable[str] | Callable[[types.Tool], object] | None


class ToolError(Exception):
    """The server has answered that a call failed."""


class MCPToolset(Toolset):
    """The tools of an MCP server. Make one with `stdio` or `http`.

    `tools` chooses among them, by the server's names or by a function of an `mcp.types.Tool`, and
    `prefix` goes before each name. `connect_timeout` bounds the connect, and each listing. `name`
    stands for the server in errors and logs. Other options are those of `tool`, for every tool.
    """

    def __init__(
        self,
        server: Server,
        *,
        tools: Choice = None,
        prefix: str = "",
        connect_timeout: float = 30.0,
        name: str | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(server, Server):
            raise TypeError(
                "make one with MCPToolset.stdio([program, ...]) or MCPToolset.http(url)"
            )
        if isinstance(tools, str):
            raise TypeError(f"tools must be a list or a function: write tools=[{tools!r}]")
        if not re.fullmatch(r"[A-Za-z0-9_-]{0,32}", prefix):
            raise ValueError(f"a prefix is up to 32 letters, digits, _ and -, not {prefix!r}")
        if not 0 < connect_timeout < math.inf:
            raise ValueError(f"connect_timeout must be a positive number, not {connect_timeout!r}")
        # Bad options are refused now, and not in the first run.
        sample = types.Tool(name="MCPToolset", input_schema={"type": "object"})
        MCPTool(sample, "", self._call, **options)
        self._server = attrs.evolve(server, name=name or server.name)
        self._choice = tools if tools is None or callable(tools) else list(tools)
        self._prefix, self._timeout, self._options = prefix, connect_timeout, options
        self._exits: contextlib.AsyncExitStack | None = None
        self._nursery: trio.Nursery | None = None
        self._connections: list[Connection] = []
        self._listed: list[types.Tool] | None = None
        self._tools: Sequence[Tool] = ()

    @classmethod
    def stdio(
        cls,
        command: Sequence[str | os.PathLike[str]],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> Self:
        """Run `[program, argument, ...]` as the server, with no shell.

        It gets `env`, and of this process's variables only the likes of PATH and HOME.
        """
        return cls(stdio_server(command, env or {}, cwd), **options)

    @classmethod
    def http(cls, url: str, *, headers: Mapping[str, str] | None = None, **options: Any) -> Self:
        """Reach the server over streamable HTTP, with `headers` on every request."""
        return cls(http_server(url, headers or {}), **options)

    def __repr__(self) -> str:
        return f"<MCPToolset {self._server.name}>"

    async def __aenter__(self) -> Self:
        if self._exits is not None:
            raise RuntimeError(
                f"{self!r} is already entered: leave that to its runners, and make one toolset "
                "for each trio.run"
            )
        self._exits = contextlib.AsyncExitStack()
        self._nursery = await self._exits.enter_async_context(trio.open_nursery())
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        assert self._exits is not None
        self._close()
        try:
            await self._exits.aclose()
        finally:
            self._exits, self._connections = None, []

    async def aclose(self) -> None:
        """Disconnect, and end the server's processes. After a cancel, that goes on unawaited."""
        self._close()
        for connection in self._connections:
            await connection.closed.wait()

    async def get_tools(self, ctx: RunContext) -> Sequence[Tool]:
        """Return the chosen tools. A connect goes on after a cancel, since runs share it."""
        connection = self._connect()
        was_working = connection.connected
        try:
            listed = await connection.list_tools()
        except MCPServerError as error:
            if not was_working:
                raise
            logger.warning("connecting again, because %s", error)
            listed = await self._connect().list_tools()
        if listed is not self._listed:
            self._tools, self._listed = self._to_tools(self._choose(listed)), listed
        return self._tools

    def _close(self) -> None:
        self._nursery = None
        for connection in self._connections:
            connection.close()

    def _connect(self) -> Connection:
        if self._nursery is None:
            raise MCPServerError(f"{self!r} is not open: give it to an agent of an entered runner")
        last = self._connections[-1] if self._connections else None
        if last is not None and last.usable:
            return last
        connection = Connection(self._server, self._timeout)
        self._connections = [c for c in self._connections if not c.closed.is_set()] + [connection]
        self._nursery.start_soon(connection.run, last, name=str(self._server))
        return connection

    def _choose(self, listed: list[types.Tool]) -> list[types.Tool]:
        if self._choice is None:
            return listed
        if callable(self._choice):
            return list(filter(self._choice, listed))
        names = [tool.name for tool in listed]
        if missing := [name for name in self._choice if name not in names]:
            raise MCPServerError(
                f"{self._server} has no tool named {missing[0]!r}: choose among {names}"
            )
        return [tool for tool in listed if tool.name in self._choice]

    def _to_tools(self, chosen: list[types.Tool]) -> Sequence[Tool]:
        tools: dict[str, MCPTool] = {}
        for listed in chosen:
            tool = MCPTool(listed, self._prefix, self._call, **self._options)
            if (other := tools.setdefault(tool.name, tool)) is not tool:
                raise MCPServerError(
                    f"the tools {other.listed.name!r} and {listed.name!r} of {self._server} would "
                    f"both be {tool.name} to a model: leave one out with tools=..."
                )
        return tuple(tools.values())

    async def _call(self, name: str, args: dict[str, Any], ctx: ToolContext) -> Any:
        async def progress(progress: float, total: float | None, message: str | None) -> None:
            ctx.emit({"progress": progress, "total": total, "message": message})

        connection = self._connect()
        try:
            try:
                result = await connection.call(name, args, ctx.call_id, progress)
            except SessionNotFoundError:
                # The server has forgotten our session and ran nothing, so a second try is safe.
                connection.retire()
                connection = self._connect()
                result = await connection.call(name, args, ctx.call_id, progress)
        except MCPServerError as error:
            raise MCPServerError(f"{error}. The call was not made.") from None
        except Exception as error:
            # The cause is dropped, because it may quote a secret.
            raise self._failure(connection, error) from None
        if result.is_error:
            raise ToolError(self._server.quote(to_error_text(result)))
        return to_value(result)

    def _failure(self, connection: Connection, error: Exception) -> Exception:
        if isinstance(error, MCPError) and error.code == types.INVALID_PARAMS:
            return ToolError(self._server.quote(error.message))
        what = "was lost during" if isinstance(error, ConnectionClosedError) else "failed"
        return MCPServerError(
            f"{self._server} {what} the call ({connection.explain(error)}). "
            "The call may have taken effect."
        )
