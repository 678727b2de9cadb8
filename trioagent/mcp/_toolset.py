"""This module has `MCPToolset`, which connects when it is needed, and again after a failure."""

import functools
import logging
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import attrs
import httpx2
import mcp_types as types
import trio

from ..tools._context import RunContext, ToolContext
from ..tools._tool import Tool, Toolset
from ._call import Call
from ._connections import Connections
from ._http import http_server
from ._server import MCPServerError, Server
from ._stdio import stdio_server
from ._tool import MCPTool

logger = logging.getLogger("trioagent.mcp")

Choice: TypeAlias = Iterable[str] | Callable[[types.Tool], object] | None

# How long a model request waits for an optional server that was down when it was last asked.
_WAIT_WHILE_DOWN = 1.0
# Such a server is asked no more often than this, as each try may start a process.
_PAUSE_WHILE_DOWN = 5.0


class MCPToolset(Toolset):
    """The tools of an MCP server. Make one with `MCPToolset.stdio` or `MCPToolset.http`.

    Both take the options below. Any other option is one of `tool`, and holds for every tool.

    Args:
        tools: Which of the server's tools to offer: a list of the server's names for them, or a
            function that is asked about each `mcp.types.Tool`.
        prefix: Text to put before each tool's name.
        connect_timeout: How many seconds connecting may take, and each listing of the tools.
        name: What errors and logs call the server.
        optional: Whether an agent goes on without these tools while the server is down.
        elicitation: Whether the server may ask questions.
        tasks: With True, the server may run any call as a task. By default only the tools that it
            lists as needing a task get one.
    """

    def __init__(
        self,
        server: Server,
        *,
        tools: Choice = None,
        prefix: str = "",
        connect_timeout: float = 30.0,
        name: str | None = None,
        optional: bool = False,
        elicitation: bool = False,
        tasks: bool | None = None,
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
        if not MCPTool(sample, "", self._call, **options).replay and elicitation:
            raise ValueError(
                "a call that waits for an answer is entered again, which replay=False forbids: "
                "give the tools that ask a toolset of their own, with tools=[...]"
            )
        self._server = attrs.evolve(
            server,
            name=name or server.name,
            connect_timeout=connect_timeout,
            elicitation=elicitation,
            tasks=tasks,
        )
        self._choice = tools if tools is None or callable(tools) else list(tools)
        self._prefix, self._optional, self._options = prefix, optional, options
        self._connections = Connections(self._server, prefix)
        # When an optional server that is down may be asked again.
        self._next_try: float | None = None
        self._why_down = ""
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
    def http(
        cls,
        url: str,
        *,
        headers: Mapping[str, str] | None = None,
        auth: httpx2.Auth | None = None,
        **options: Any,
    ) -> Self:
        """Reach the server over streamable HTTP, with `headers` on every request.

        For OAuth, `auth` is one of the providers in `mcp.client.oauth`, which keeps the tokens.
        """
        return cls(http_server(url, headers or {}, auth), **options)

    def __repr__(self) -> str:
        return f"<MCPToolset {self._server.name}>"

    async def __aenter__(self) -> Self:
        if self._connections.is_entered:
            raise RuntimeError(
                f"{self!r} is already entered: leave that to its runners, and make one toolset "
                "for each trio.run"
            )
        self._next_try = None
        await self._connections.__aenter__()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._connections.__aexit__()

    async def aclose(self) -> None:
        """Disconnect, and end the server's processes. A cancel ends only the wait for that."""
        await self._connections.aclose()

    async def get_tools(self, ctx: RunContext) -> Sequence[Tool]:
        """Return the chosen tools. A connect goes on after a cancel, since runs share it."""
        listed = await (self._list_if_up() if self._optional else self._connections.list_tools())
        if listed is None:
            return ()
        if listed is not self._listed:
            self._tools, self._listed = self._to_tools(self._choose(listed)), listed
        return self._tools

    async def _list_if_up(self) -> list[types.Tool] | None:
        was_down = self._next_try is not None
        is_early = self._next_try is not None and trio.current_time() < self._next_try
        if is_early and not self._connections.is_connected:
            return None
        try:
            with trio.move_on_after(_WAIT_WHILE_DOWN if was_down else math.inf) as wait:
                await self._connections.current().opened()
            if not wait.cancelled_caught:
                listed, self._next_try = await self._connections.list_tools(), None
                return listed
        except MCPServerError as error:
            self._why_down = str(error)
            level = logging.DEBUG if was_down else logging.WARNING
            logger.log(level, "going on without some tools, because %s", error)
        self._next_try = trio.current_time() + _PAUSE_WHILE_DOWN
        return None

    def _raise_if_down(self) -> None:
        if self._next_try is not None:
            raise MCPServerError(
                f"the run has an open call to a tool that is not on offer, and {self._server} is "
                f"down: resume the run once that is back. The last try gave: {self._why_down}"
            )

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
            if not tool.replay and self._may_get_a_task(listed):
                # After a resume, only a second attempt can go on with a task. So the tool may be
                # entered again, and `Call` makes sure that the request is still sent only once.
                once = functools.partial(self._call, is_sent_once=True)
                tool = MCPTool(listed, self._prefix, once, **self._options | {"replay": True})
            if (other := tools.setdefault(tool.name, tool)) is not tool:
                raise MCPServerError(
                    f"the tools {other.listed.name!r} and {listed.name!r} of {self._server} would "
                    f"both be {tool.name} to a model: leave one out with tools=..."
                )
        return tuple(tools.values())

    def _may_get_a_task(self, listed: types.Tool) -> bool:
        if self._server.tasks is not None:
            return self._server.tasks
        return listed.execution is not None and listed.execution.task_support == "required"

    async def _call(
        self,
        listed: types.Tool,
        args: dict[str, Any],
        ctx: ToolContext,
        *,
        is_sent_once: bool = False,
    ) -> Any:
        return await Call(self._connections, listed, args, ctx, is_sent_once=is_sent_once).make()
