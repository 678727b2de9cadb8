"""What an agent is."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeAlias

import attrs
from trio.lowlevel import disable_ki_protection

from ..models._model import Model
from ..records._request import ModelRequest
from ..records._values import to_name
from ..tools._context import RunContext
from ..tools._function import to_tool
from ..tools._tool import Tool, Toolset
from ._resources import revive
from ._toolbox import Toolbox

Instruction: TypeAlias = str | Callable[[RunContext], str | Awaitable[str]]


def _to_tools(items: Iterable[Tool | Toolset | Callable[..., Any]]) -> tuple[Tool | Toolset, ...]:
    if not isinstance(items, Iterable):
        raise TypeError(f"tools must be a list: write tools=[...] around {items!r}")
    return tuple(item if isinstance(item, Toolset) else to_tool(item) for item in items)


@attrs.frozen(eq=False, repr=False)
class Agent:
    """A model with an instruction and tools. It holds no state, so any number of runs share one.

    `instruction` is literal text, or a function of the `RunContext`, sync or async.
    `description` tells another agent's model what this one is for.
    """

    name: str
    model: Model = attrs.field(kw_only=True)
    instruction: Instruction = attrs.field(default="", kw_only=True)
    description: str = attrs.field(default="", kw_only=True)
    tools: tuple[Tool | Toolset, ...] = attrs.field(default=(), converter=_to_tools, kw_only=True)
    _toolbox: Toolbox = attrs.field(init=False)
    _toolsets: tuple[Toolset, ...] = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        to_name(self.name, "an agent's name")
        if not callable(getattr(self.model, "generate", None)):
            raise TypeError(
                f"the model of {self.name} must be a model object, such as OpenAIChat('name'), "
                f"not {type(self.model).__name__}"
            )
        if not (isinstance(self.instruction, str) or callable(self.instruction)):
            raise TypeError(f"the instruction of {self.name} must be a string or a function")
        fixed = [tool for tool in self.tools if isinstance(tool, Tool)]
        toolsets = tuple(tool for tool in self.tools if isinstance(tool, Toolset))
        object.__setattr__(self, "_toolbox", Toolbox(self.name, fixed))
        object.__setattr__(self, "_toolsets", toolsets)

    def __repr__(self) -> str:
        return f"<Agent {self.name}>"


async def load_tools(agent: Agent, ctx: Callable[[], RunContext], last: Toolbox | None) -> Toolbox:
    if not agent._toolsets:
        return agent._toolbox
    for toolset in agent._toolsets:
        await revive(toolset)
    return await agent._toolbox.plus(agent._toolsets, ctx(), last or agent._toolbox)


@disable_ki_protection
async def prepare(agent: Agent, request: ModelRequest, ctx: RunContext) -> ModelRequest:
    for toolset in agent._toolsets:
        request = await toolset.prepare(request, ctx)
        if not isinstance(request, ModelRequest):
            raise TypeError(f"{type(toolset).__name__}.prepare must return a ModelRequest")
    return request
