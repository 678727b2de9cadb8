"""What an agent is: a model with an instruction and tools, and the tree of agents under it.

An agent is frozen and holds no state, so any number of runs can share one. All that can be
checked is checked when it is made. Names are unique within a tree, because stored events name
their author and a resume finds the agent by that name.
"""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Self,
    TypeAlias,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

import attrs

from ..models._model import Model
from ..records._request import ToolSpec
from ..records._settings import ModelSettings
from ..records._type_variables import Deps, Output
from ..records._values import to_name
from ..tools._context import RunContext
from ..tools._function import to_tool
from ..tools._tool import Tool, Toolset
from ._compaction import Compaction
from ._hooks import AGENT_HOOKS, Hooks, to_hooks
from ._output import OutputType
from ._transfer import TransferToAgent

Instruction: TypeAlias = str | Callable[[RunContext[Deps]], str | Awaitable[str]]
# An agent with those above it, outermost first.
Lineage: TypeAlias = tuple["BaseAgent", ...]
# The name of the tool that the engine adds for an agent that has background tools.
STOP_STREAMING = "stop_streaming"


C = TypeVar("C")
# mypy takes this name to be true.
MYPY = False


def with_attrs_init(cls: C) -> C:
    """Give a class with `init=False` the constructor that attrs has made for it after all.

    Such a class declares its `__init__` for type checkers alone, because they cannot follow a type
    variable through a converter, and would put the generated signature over a declared one.
    """
    made: Any = cls
    made.__init__ = made.__attrs_init__
    made.__init__.__qualname__ = f"{made.__qualname__}.__init__"
    return cls


def to_agents(items: Iterable["BaseAgent"]) -> tuple["BaseAgent", ...]:
    if not isinstance(items, Iterable):
        raise TypeError(f"agents are given as a list: write [...] around {items!r}")
    for agent in (agents := tuple(items)):
        if not isinstance(agent, BaseAgent):
            raise TypeError(f"{agent!r} is not an agent: pass an Agent, or one that is composed")
    return agents


def _to_tools(items: Iterable[Tool | Toolset | Callable[..., Any]]) -> tuple[Tool | Toolset, ...]:
    if not isinstance(items, Iterable):
        raise TypeError(f"tools must be a list: write tools=[...] around {items!r}")
    return tuple(item if isinstance(item, Toolset) else to_tool(item) for item in items)


@attrs.frozen(eq=False, repr=False)
class BaseAgent(Generic[Deps, Output]):
    """The base of everything that a runner runs: an `Agent`, or one that is composed of others.

    The agents under one are fixed when it is made, so they cannot form a cycle.

    Args:
        name: The name that its events carry as their author. No agent under it may have the same.
        description: What the agent is for. A model that can call it as an `AgentTool`, or transfer
            to it, is shown this text.
        hooks: The `Hooks` of this agent, or a list of them.
    """

    name: str
    description: str = attrs.field(default="", kw_only=True)
    hooks: tuple[Hooks, ...] = attrs.field(default=(), converter=to_hooks, kw_only=True)
    # By name, the way down to each agent under this one.
    _below: dict[str, Lineage] = attrs.field(init=False, factory=dict)
    # Another framework's agent can either be converted, or be run as a guest. A converted agent
    # keeps its guest form here, to resume the runs that were begun in that form.
    _as_guest: "BaseAgent | None" = attrs.field(init=False, default=None)

    def __attrs_post_init__(self) -> None:
        to_name(self.name, "an agent's name")
        for child in self._children:
            for name, lineage in {child.name: (), **child._below}.items():
                if name == self.name or name in self._below:
                    raise ValueError(
                        f"the name {name} is used twice in the agent {self.name}: give each agent "
                        "a name of its own, and repeat one with Loop or Workflow"
                    )
                self._below[name] = (child, *lineage)
        if not isinstance(self, Agent):
            for name in {name for hooks in self.hooks for name in hooks._given()} - AGENT_HOOKS:
                raise ValueError(
                    f"{self.name} has no model or tools, so {name} would never run: "
                    "set it on an Agent under it, or on the Runner"
                )

    @property
    def _children(self) -> tuple["BaseAgent", ...]:
        return ()

    def _stands_in_for(self, hosting: "BaseAgent") -> None:
        object.__setattr__(self, "_as_guest", hosting)

    def _find(self, name: str) -> Lineage | None:
        """Return the way down from this agent to the one of that name, if there is one."""
        if name == self.name:
            return (self,)
        return (self, *self._below[name]) if name in self._below else None

    def _family(self) -> Iterator["BaseAgent"]:
        """Yield this agent and every one under it."""
        yield self
        yield from (lineage[-1] for lineage in self._below.values())

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"


class _Options(TypedDict, Generic[Deps], total=False):
    """The optional arguments of `Agent` that are the same in both of its overloads."""

    description: str
    hooks: Hooks | Iterable[Hooks]
    instruction: Instruction[Deps]
    tools: Iterable[Tool | Toolset | Callable[..., Any]]
    sub_agents: Iterable[BaseAgent[Deps]]
    transfer_to_parent: bool
    transfer_to_peers: bool
    output_retries: int
    output_key: str | None
    settings: ModelSettings
    fallback: Model | None
    compaction: Compaction | None


if TYPE_CHECKING:
    # mypy follows `attrs.evolve` only through an `__init__` that has no overloads. So they are on
    # `__new__`, which it reads only if `__init__` is in a base.
    class _WithArguments(BaseAgent[Deps, Output]):
        def __init__(
            self,
            name: str,
            *,
            model: Model,
            description: str = ...,
            hooks: Hooks | Iterable[Hooks] = ...,
            instruction: Instruction[Deps] = ...,
            tools: Iterable[Tool | Toolset | Callable[..., Any]] = ...,
            sub_agents: Iterable[BaseAgent[Deps]] = ...,
            transfer_to_parent: bool = ...,
            transfer_to_peers: bool = ...,
            output_type: type[Output] | object = ...,
            output_retries: int = ...,
            output_key: str | None = ...,
            settings: ModelSettings = ...,
            fallback: Model | None = ...,
            compaction: Compaction | None = ...,
        ) -> None: ...
else:
    _WithArguments = BaseAgent


@with_attrs_init
@attrs.frozen(eq=False, repr=False, kw_only=True, init=False)
class Agent(_WithArguments[Deps, Output]):
    """A model with an instruction and tools.

    To a type checker it is an `Agent[Deps, Output]`, where `Deps` is what its runs need as `deps`
    and `Output` is the type of its answer. `name`, `description` and `hooks` are as for
    `BaseAgent`.

    Args:
        model: The `Model` to ask, such as an `OpenAIChat`.
        instruction: Literal text, in which braces mean nothing special. It may also be a function
            of the `RunContext`, sync or async, which is called before each model request.
        tools: Any mix of functions, effects, `Tool` objects such as an `AgentTool`, and `Toolset`
            objects. Two tools with one name raise `ValueError`, and a signature that has no JSON
            Schema raises `TypeError`.
        sub_agents: The agents to which the model can transfer the conversation.
        transfer_to_parent: Whether this agent, as a sub-agent, can transfer back to its parent.
            Only an agent that can do so keeps the conversation for the next turn.
        transfer_to_peers: Whether it can transfer to its parent's other sub-agents.
        output_type: The type that its answer must fit, as JSON.
        output_retries: How often an answer that does not fit is sent back with the reason.
        output_key: The state key that its answer is stored under.
        settings: The `ModelSettings` for its requests.
        fallback: The model to ask when `model` fails.
        compaction: A `Compaction`, which summarises the conversation once it grows long.
    """

    model: Model
    instruction: Instruction[Deps] = ""
    tools: tuple[Tool | Toolset, ...] = attrs.field(default=(), converter=_to_tools)
    sub_agents: tuple[BaseAgent[Deps], ...] = attrs.field(default=(), converter=to_agents)
    transfer_to_parent: bool = True
    transfer_to_peers: bool = True
    output_type: Any = None
    output_retries: int = 2
    output_key: str | None = None
    settings: ModelSettings = attrs.field(default=ModelSettings())
    fallback: Model | None = None
    compaction: Compaction | None = None
    _fixed_tools: Mapping[str, Tool] = attrs.field(init=False)
    _fixed_specs: tuple[ToolSpec, ...] = attrs.field(init=False)
    _toolsets: tuple[Toolset, ...] = attrs.field(init=False)
    _output: OutputType | None = attrs.field(init=False)

    if TYPE_CHECKING:

        @overload
        def __new__(
            cls,
            name: str,
            *,
            model: Model,
            output_type: type[Output],
            **options: Unpack[_Options[Deps]],
        ) -> Self: ...
        # A form such as `int | str` is no class, and leaves `Output` as it is declared, or `Any`.
        @overload
        def __new__(
            cls,
            name: str,
            *,
            model: Model,
            output_type: object = None,
            **options: Unpack[_Options[Deps]],
        ) -> Self: ...

        # pyright checks `__init__` as well, and here must let the arguments of a subclass pass.
        if not MYPY:

            @overload
            def __new__(cls, *args: Any, **options: Any) -> Self: ...

        def __new__(cls, *args: Any, **options: Any) -> Self: ...

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        for model in (self.model, self.fallback or self.model):
            if not callable(getattr(model, "generate", None)):
                raise TypeError(
                    f"the model of {self.name} must be a model object, such as "
                    f"OpenAIChat('name'), not {type(model).__name__}"
                )
        instruction, retries = self.instruction, self.output_retries
        is_instruction = isinstance(instruction, str) or callable(instruction)
        is_count = isinstance(retries, int) and retries >= 0
        for field, fits, kind in (
            ("instruction", is_instruction, "a string or a function"),
            ("settings", isinstance(self.settings, ModelSettings), "a ModelSettings"),
            ("compaction", isinstance(self.compaction, Compaction | None), "a Compaction"),
            ("output_key", isinstance(self.output_key, str | None), "a string"),
            ("output_retries", is_count, "a whole number, 0 or more"),
        ):
            if not fits:
                raise TypeError(f"the {field} of {self.name} must be {kind}")
        fixed = tuple(tool for tool in self.tools if isinstance(tool, Tool))
        toolsets = tuple(tool for tool in self.tools if isinstance(tool, Toolset))
        output = (
            None if self.output_type in (None, str) else OutputType(self.output_type, self.name)
        )
        object.__setattr__(self, "_fixed_tools", {tool.name: tool for tool in fixed})
        object.__setattr__(self, "_fixed_specs", specs_of(self.name, fixed))
        object.__setattr__(self, "_toolsets", toolsets)
        object.__setattr__(self, "_output", output)

    @property
    def _children(self) -> tuple[BaseAgent, ...]:
        return self.sub_agents

    @property
    def _models(self) -> list[Model]:
        models = self.model, self.fallback, self.compaction.model if self.compaction else None
        return [model for model in models if model is not None]


def specs_of(agent: str, tools: Sequence[Tool]) -> tuple[ToolSpec, ...]:
    """Return what a model is told of these tools, or raise if two of them have one name."""
    names = {STOP_STREAMING} if any(tool.background for tool in tools) else set()
    for tool in tools:
        if tool.name in names:
            raise ValueError(
                f"the agent {agent} has two tools named {tool.name}: "
                "rename one with tool(function, name=...)"
            )
        names.add(tool.name)
    return tuple(map(spec_of, tools))


def spec_of(tool: Tool) -> ToolSpec:
    return ToolSpec(name=tool.name, description=tool.description, parameters=tool.parameters)


def transfer_tools(lineage: Lineage) -> list[Tool]:
    """Return the tool with which an agent transfers to those around it, if it needs one."""
    agent, parent = lineage[-1], lineage[-2] if len(lineage) > 1 else None
    assert isinstance(agent, Agent)
    targets = list(agent.sub_agents)
    if isinstance(parent, Agent) and agent.transfer_to_parent:
        targets.append(parent)
    if isinstance(parent, Agent) and agent.transfer_to_peers:
        targets += [peer for peer in parent.sub_agents if peer is not agent]
    if not targets or TransferToAgent.NAME in agent._fixed_tools:
        return []
    return [TransferToAgent({target.name: target.description for target in targets})]


def keeps_the_conversation(lineage: Lineage) -> bool:
    """Return whether a session's next run may begin with this agent.

    It may if the conversation can be transferred from there all the way back to the root.
    """
    return isinstance(lineage[0], Agent) and all(
        getattr(agent, "transfer_to_parent", False) for agent in lineage[1:]
    )
