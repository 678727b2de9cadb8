"""The tools that an agent has on offer at one moment."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
from trio.lowlevel import disable_ki_protection

from ..records._events import ModelMessage
from ..records._parts import ToolCall
from ..records._receipts import ErrorCode
from ..records._request import ToolSpec
from ..records._state import NO_CHANGE, Change
from ..tools._context import RunContext, ToolContext
from ..tools._function import to_tool
from ..tools._tool import InvalidArguments, Tool, Toolset
from ._resources import revive
from ._stop_streaming import StopStreaming

_STOP_STREAMING = StopStreaming()


class Bound(NamedTuple):
    """A call that is ready to be made, unless it `asks` to be confirmed first."""

    tool: Tool
    invoke: Callable[[ToolContext], Any]
    asks: bool = False


class Settled(NamedTuple):
    """The result of a call that is not made. With a `code`, it is words for the model."""

    value: Any
    code: ErrorCode | None
    change: Change = NO_CHANGE


Plan: TypeAlias = Bound | Settled


class Toolbox:
    def __init__(self, agent_name: str, tools: Iterable[Tool]) -> None:
        self._agent_name = agent_name
        self.tools: dict[str, Tool] = {}
        self._given = list(tools)
        stoppable = any(tool.background for tool in self._given)
        for tool in self._given + [_STOP_STREAMING] * stoppable:
            if tool.name in self.tools:
                raise ValueError(
                    f"the agent {agent_name} has two tools named {tool.name}: "
                    "rename one with tool(function, name=...)"
                )
            self.tools[tool.name] = tool
        self.specs = tuple(
            ToolSpec(name=tool.name, description=tool.description, parameters=tool.parameters)
            for tool in self.tools.values()
        )

    def with_tool(self, tool: Tool) -> "Toolbox":
        return Toolbox(self._agent_name, [*self._given, tool])

    def bind(self, call: ToolCall) -> Plan:
        # A stored request to stop is carried out even if no background tool is left on offer.
        tool = _STOP_STREAMING if call.kind == "stop" else self.tools.get(call.name)
        if tool is None:
            known = ", ".join(self.tools) or "none"
            text = f"There is no tool named {call.name!r}. The tools are: {known}."
            return Settled(text, "UNKNOWN_TOOL")
        try:
            if call.error is not None:
                raise InvalidArguments(call.error)
            return Bound(tool, tool.bind(call.args))
        except InvalidArguments as error:
            return Settled(f"Invalid arguments for {call.name}: {error}", "INVALID_ARGUMENTS")

    def classify(self, message: ModelMessage, plans: Sequence[Plan]) -> ModelMessage:
        """Return the message with the `kind` of each call set, given how each was bound."""
        if _STOP_STREAMING.name not in self.tools:
            return message
        tools = (plan.tool if isinstance(plan, Bound) else None for plan in plans)
        parts = [_of_kind(p, next(tools)) if isinstance(p, ToolCall) else p for p in message.parts]
        return attrs.evolve(message, parts=tuple(parts))

    @disable_ki_protection
    async def plus(
        self, toolsets: Sequence[Toolset], ctx: RunContext, last: "Toolbox"
    ) -> "Toolbox":
        """Return these tools and those that `toolsets` offer now.

        A schema is slow to build, so tools that were in the `last` toolbox are used again.
        """
        tools = list(self._given)
        for toolset in toolsets:
            await revive(toolset)
            for tool in map(to_tool, await toolset.get_tools(ctx)):
                known = last.tools.get(tool.name)
                tools.append(known if known is not None and known == tool else tool)
        return Toolbox(self._agent_name, tools)


def _of_kind(call: ToolCall, tool: Tool | None) -> ToolCall:
    if tool is _STOP_STREAMING:
        return attrs.evolve(call, kind="stop")
    return attrs.evolve(call, kind="background") if tool and tool.background else call
