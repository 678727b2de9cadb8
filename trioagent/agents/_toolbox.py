"""The tools that an agent has on offer at one moment."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ..models._model import ToolSpec
from ..records._parts import ToolCall
from ..records._receipts import ErrorCode
from ..tools._context import RunContext, ToolContext
from ..tools._function import to_tool
from ..tools._tool import InvalidArguments, Tool, Toolset


class Bound(NamedTuple):
    """A call that is ready to be made."""

    tool: Tool
    invoke: Callable[[ToolContext], Any]


class Refusal(NamedTuple):
    """Why a call cannot be made, in words for the model."""

    code: ErrorCode
    text: str


class Toolbox:
    def __init__(self, agent_name: str, tools: Iterable[Tool]) -> None:
        self._agent_name = agent_name
        self.tools: dict[str, Tool] = {}
        for tool in tools:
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

    def bind(self, call: ToolCall) -> Bound | Refusal:
        tool = self.tools.get(call.name)
        if tool is None:
            known = ", ".join(self.tools) or "none"
            return Refusal(
                "UNKNOWN_TOOL", f"There is no tool named {call.name!r}. The tools are: {known}."
            )
        try:
            if call.error is not None:
                raise InvalidArguments(call.error)
            return Bound(tool, tool.bind(call.args))
        except InvalidArguments as error:
            return Refusal("INVALID_ARGUMENTS", f"Invalid arguments for {call.name}: {error}")

    async def plus(
        self, toolsets: Sequence[Toolset], ctx: RunContext, last: "Toolbox"
    ) -> "Toolbox":
        """Return these tools and those that `toolsets` offer now.

        A schema is slow to build, so tools that were in the `last` toolbox are used again.
        """
        tools = list(self.tools.values())
        for toolset in toolsets:
            for tool in map(to_tool, await toolset.get_tools(ctx)):
                known = last.tools.get(tool.name)
                tools.append(known if known is not None and known == tool else tool)
        return Toolbox(self._agent_name, tools)
