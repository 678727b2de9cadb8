"""Running the user's own code as an agent, so that a resume takes the same way through it.

A resume calls the workflow's function again from its top. It takes the same way only if it sees
what it saw the first time. So each finished step gives its stored answer, and before each step the
state is shown as it was when that step was first chosen.

For the same reason the function cannot catch a step's failure or cancel. If it could, the stored
steps would no longer say which way the code went.
"""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import trio
from trio.lowlevel import disable_ki_protection, enable_ki_protection

from ..agents._agent import BaseAgent, to_agents
from ..agents._composed import StepResult, Workflow, WorkflowContext
from ..agents._family import typed_answer
from ..records._state import NO_ACTIONS, NO_CHANGE, Change
from ..records._values import dumps
from ._answers import StepAnswer
from ._resources import resources_open
from ._step import Paused, Step


class Opening(NamedTuple):
    """What a workflow stores with the start of one of its steps."""

    # The changes that its code has made to the state since the step before.
    change: Change = NO_CHANGE
    # How the shared keys that its code has seen differ from those before, as in `AgentStarted`.
    shared: Mapping[str, list[Any]] | None = None


NO_OPENING = Opening()

# How the driver takes a step. It is passed in, because a step may itself be a workflow.
TakeStep: TypeAlias = Callable[[Step, Opening], Awaitable[StepAnswer]]


async def run_workflow(step: Step, agent: Workflow, take: TakeStep) -> tuple[StepAnswer, Change]:
    """Call a workflow's function. Return its answer, and its changes since its last step."""
    replay, steps = _Replay(step, take), step.run.journal.history.steps
    fields = step.context_fields(replay.state)
    if stored := steps.get(step.key):
        fields["messages"] = stored.messages_before
    try:
        value = await _call(agent, WorkflowContext(run=replay.take_step, **fields))
    except* Paused:
        replay.position = "paused"
    if replay.position != "between_steps":
        raise Paused
    if replay.next_path in steps:
        raise step.incompatible(f"took more steps in {agent.name} than this code does")
    change = step.change_to_store(replay.state)
    return (replay.answer if value is None else replay.answer.replaced(agent, value)), change


@disable_ki_protection
async def _call(agent: Workflow, ctx: WorkflowContext) -> Any:
    work = agent.function(ctx)
    if not inspect.isawaitable(work):
        raise TypeError(f"the function of the Workflow {agent.name} must be async")
    return await work


class _Replay:
    """One pass through a workflow's function: the steps that it has taken, and what it is shown."""

    def __init__(self, step: Step, take: TakeStep) -> None:
        self.answer = StepAnswer()
        # Once a step has not come to its end, the function can take no other.
        self.position: Literal["between_steps", "in_step", "paused"] = "between_steps"
        self.state = step.state()
        self._step, self._take, self._steps_taken = step, take, 0
        self._shared: dict[str, Any] = {}
        self._show_state()

    @property
    def next_path(self) -> str:
        return f"{self._step.key}.{self._steps_taken}"

    @enable_ki_protection
    async def take_step(self, agent: BaseAgent) -> StepResult:
        """Do what `WorkflowContext.run` promises."""
        step, run, workflow = self._step, self._step.run, self._step.agent
        to_agents([agent])
        if self.position == "in_step":
            remedy = "to run agents side by side, run a Parallel of them"
            run.fail(RuntimeError(f"{workflow.name} takes one step at a time: {remedy}"))
        if self.position != "between_steps":
            raise Paused
        # The workflow's own actions wait for its end.
        change = step.change_to_store(self.state)._replace(actions=NO_ACTIONS)
        # An agent that is not listed is the root of a tree of its own, as far as transfers go.
        listed = workflow._below.get(agent.name, (None,))[-1] is agent
        lineage = step.lineage + workflow._below[agent.name] if listed else (agent,)
        inner = Step(run, lineage, self.next_path, step.branch)
        self.position = "in_step"
        try:
            await trio.lowlevel.checkpoint()
            async with resources_open(agent, run.settings.grace):
                answer = await self._take(inner, Opening(change, self._shared_differences))
        except BaseException as error:
            self.position = "paused"
            if isinstance(error, Exception):
                run.fail(error)
                raise Paused from None
            if isinstance(error, trio.Cancelled) and not run.stopping:
                text = (
                    f"{workflow.name} cancelled its step {agent.name}, and a step cannot be "
                    "left halfway: use a tool's timeout, max_seconds or run.stop"
                )
                run.fail(RuntimeError(text))
            raise
        self.position = "between_steps"
        self._steps_taken += 1
        self._show_state()
        self.answer = self.answer.then(answer)
        output = typed_answer(agent, answer.text, answer.typed_by, answer.value)
        return StepResult(text=answer.text, output=output, ends_loop=answer.actions.ends_loop)

    def _show_state(self) -> None:
        """Show the code the state that it chose its next step by, or else the state as it is."""
        step, journal = self._step, self._step.run.journal
        own: Mapping[str, Any] = step.conversation.state
        stored = journal.history.steps.get(self.next_path)
        self.state.limited = stored is None
        if stored and stored.started and stored.started._shared is not None:
            own, differences = stored.state_before, stored.started._shared
        else:
            differences = _differences(self._shared, journal.row.shared)
        kept = {key: value for key, value in self._shared.items() if key not in differences}
        self._shared = kept | {key: new[0] for key, new in differences.items() if new}
        self._shared_differences = differences
        self.state.rebase(own, dict(sorted(self._shared.items())), step.run.temp)


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Mapping[str, list[Any]]:
    changed = {k: [v] for k, v in new.items() if k not in old or dumps(v) != dumps(old[k])}
    return changed | {key: [] for key in old if key not in new}
