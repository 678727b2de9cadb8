"""Agents that are made of others: in sequence, side by side, in a loop, or as code chooses.

They have no model of their own. Each agent that they run is one step of the same run, and
`engine/_driver.py` takes those steps.
"""

import functools
import inspect
import itertools
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple

import attrs

from ..records._parts import Message, UserPart, to_parts
from ..records._type_variables import Deps, HeldDeps, Output
from ..tools._context import DurableContext, check_seconds
from ._agent import BaseAgent, to_agents, with_attrs_init
from ._hooks import Hooks


@with_attrs_init
@attrs.frozen(eq=False, repr=False, init=False)
class _Composed(BaseAgent[Deps, Output]):
    """The base of the agents that run a fixed list of others."""

    agents: tuple[BaseAgent[Deps], ...] = attrs.field(converter=to_agents)

    if TYPE_CHECKING:

        def __init__(
            self,
            name: str,
            agents: Iterable[BaseAgent[Deps]],
            *,
            description: str = "",
            hooks: Hooks | Iterable[Hooks] = (),
        ) -> None: ...

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if not self.agents:
            raise ValueError(f"{self.name} has nothing to run: give it at least one agent")

    @property
    def _children(self) -> tuple[BaseAgent, ...]:
        return self.agents


@with_attrs_init
@attrs.frozen(eq=False, repr=False, init=False)
class Sequential(_Composed[Deps, Output]):
    """Runs agents one after another. Each sees what the earlier ones have said."""


@with_attrs_init
@attrs.frozen(eq=False, repr=False, init=False)
class Parallel(_Composed[Deps, Output]):
    """Runs agents side by side. None sees the messages or the state changes of another."""


@with_attrs_init
@attrs.frozen(eq=False, repr=False, init=False)
class Loop(_Composed[Deps, Output]):
    """Runs agents one after another, again and again, until one ends the loop.

    An agent ends it with the tool `exit_loop`, or a tool or a hook with `StepContext.end_loop`.
    With `max_iterations`, it also ends once it has gone through its agents that often.
    """

    max_iterations: int | None = attrs.field(default=None, kw_only=True)

    if TYPE_CHECKING:

        def __init__(
            self,
            name: str,
            agents: Iterable[BaseAgent[Deps]],
            *,
            description: str = "",
            hooks: Hooks | Iterable[Hooks] = (),
            max_iterations: int | None = None,
        ) -> None: ...

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        limit = self.max_iterations
        if not (limit is None or (isinstance(limit, int) and limit > 0)):
            raise ValueError(f"max_iterations must be a whole number over 0, not {limit!r}")


@attrs.frozen(kw_only=True)
class StepResult(Generic[Output]):
    """What came of a step that a workflow has run.

    Attributes:
        text: The step's answer as text.
        output: The answer as `RunRecord.output` would give it, so typed if the agent has a type.
        ends_loop: Whether the step asked to end the loop.
        error: Why the step failed, under `on_error="return"`. Such a step has no answer.
    """

    text: str
    output: Output
    ends_loop: bool
    error: str | None = None


class StepOptions(NamedTuple):
    """What `WorkflowContext.run` was given besides the agent, checked."""

    message: tuple[UserPart, ...] | None
    timeout: float | None
    returns_errors: bool


@attrs.frozen(kw_only=True, eq=False)
class WorkflowContext(DurableContext[HeldDeps]):
    """What the function of a `Workflow` is given.

    On a resume, `state` is as it was at the same point the first time. `messages` are always
    those from before the workflow began.
    """

    _run: Callable[[BaseAgent, StepOptions], Awaitable[StepResult]] = attrs.field(repr=False)

    async def run(
        self,
        agent: BaseAgent[HeldDeps, Output],
        message: Message | None = None,
        *,
        timeout: float | None = None,  # noqa: ASYNC109
        on_error: Literal["fail", "return"] = "fail",
    ) -> StepResult[Output]:
        """Run `agent` as the next step, or return what came of that step before a resume.

        Changes to `state` are stored as the step begins, and so is `message`, which the agent is
        shown as the user's. `timeout` limits the seconds for which the step runs at a stretch, so
        it starts again after a rest or a resume.

        If the step fails, times out or is cancelled, the run fails, and a resume goes on in that
        step. With `on_error="return"`, a failure or a timeout ends the step for good instead: its
        open calls are sealed, its effects are undone, and the result has an `error`.
        """
        if on_error not in ("fail", "return"):
            raise ValueError(f"on_error is 'fail' or 'return', not {on_error!r}")
        options = StepOptions(
            None if message is None else to_parts(message),
            None if timeout is None else check_seconds(timeout, "the timeout of a step"),
            returns_errors=on_error == "return",
        )
        return await self._on_trio(
            "ctx.run", functools.partial(self._run, agent, options), may_rest=True
        )


@with_attrs_init
@attrs.frozen(eq=False, repr=False, init=False)
class Workflow(BaseAgent[Deps, Output]):
    """An agent whose steps `await function(ctx)` chooses, each with `await ctx.run(agent)`.

    A resume calls the function again from its top, so it must choose by state and results alone.
    What it returns is the answer. If it returns None, the last step's answer stands. `agents` lists
    the agents that it runs, so that their toolsets stay open and their output types are known.
    """

    function: Callable[[WorkflowContext[Deps]], Awaitable[Any]]
    agents: tuple[BaseAgent[Deps], ...] = attrs.field(default=(), converter=to_agents)

    if TYPE_CHECKING:

        def __init__(
            self,
            name: str,
            function: Callable[[WorkflowContext[Deps]], Awaitable[Any]],
            agents: Iterable[BaseAgent[Deps]] = (),
            *,
            description: str = "",
            hooks: Hooks | Iterable[Hooks] = (),
        ) -> None: ...

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if not callable(self.function) or inspect.isasyncgenfunction(self.function):
            raise TypeError(f"the Workflow {self.name} takes an async function of its context")

    @property
    def _children(self) -> tuple[BaseAgent, ...]:
        return self.agents


@attrs.frozen(eq=False, repr=False)
class Hosting(Workflow):
    """A workflow whose function runs an agent of another framework as its guest."""

    # Whether that agent can transfer back, so that the session's next run may begin with it.
    transfer_to_parent: bool = attrs.field(default=False, kw_only=True)


def agents_in_order(agent: BaseAgent) -> Iterator[BaseAgent]:
    """Give the agents of a composed agent's steps in order. A `Workflow` has no fixed ones."""
    if isinstance(agent, Loop):
        times = range(agent.max_iterations) if agent.max_iterations else itertools.count()
        return (each for _ in times for each in agent.agents)
    return iter(agent.agents if isinstance(agent, Sequential | Parallel) else ())
