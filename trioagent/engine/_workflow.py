"""Running the user's own code as an agent, so that a resume takes the same way through it.

A resume calls the workflow's function again from its top. It takes the same way only if it sees
what it saw the first time. So each finished step, effect and wait gives what is stored of it, and
before each step the state is shown as it was when that step was first chosen.

For the same reason the function cannot catch a step's failure or cancel. If it could, the stored
steps would no longer say which way the code went. It can only ask for a failure to be stored as the
step's end, with `on_error="return"`.
"""

import contextlib
import functools
import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import trio
from trio.lowlevel import disable_ki_protection, enable_ki_protection

from ..agents._agent import BaseAgent, to_agents
from ..agents._composed import StepOptions, StepResult, Workflow, WorkflowContext
from ..agents._family import typed_answer
from ..records._events import AgentStarted, Resting, UserMessage
from ..records._lifecycle import WAITS_FOR_AN_ANSWER
from ..records._state import NO_ACTIONS, NO_CHANGE, Change
from ..records._values import dumps
from ..stopping._scope import StopScope
from ..tools._threads import call_origin
from ..transactions._effects import GiveUp, NestedWork
from ._answers import StepAnswer
from ._failed_steps import begin_to_give_up, give_up
from ._live_run import LEAVING, Work
from ._maker import Maker
from ._resources import resources_open
from ._step import Guard, Paused, Step
from ._undoing import try_due_undos


class Opening(NamedTuple):
    """What a workflow stores with the start of one of its steps."""

    # The changes that its code has made to the state since the step before.
    change: Change = NO_CHANGE
    # How the shared keys that its code has seen differ from those that it saw a step earlier.
    shared: Mapping[str, list[Any]] | None = None
    message: UserMessage | None = None


NO_OPENING = Opening()

# How the driver takes a step. It is passed in, because a step may itself be a workflow.
TakeStep: TypeAlias = Callable[[Step, Opening], Awaitable[StepAnswer]]


async def run_workflow(step: Step, agent: Workflow, take: TakeStep) -> tuple[StepAnswer, Change]:
    """Call a workflow's function. Return its answer, and its changes since its last step."""
    journal = step.run.journal
    if step.key in journal.history.questions.waiting:
        raise Paused
    replay, steps = _Replay(step, take), journal.history.steps
    fields = step.context_fields(replay.state)
    if stored := steps.get(step.key):
        fields["messages"] = stored.messages_before
    ctx, value = WorkflowContext(run=replay.take_step, maker=lambda: replay.maker, **fields), None
    call_origin.set(trio.lowlevel.current_trio_token())
    try:
        with replay.scope:
            value = await _call(agent, ctx)
    except* Paused:
        replay.position = "paused"
    finally:
        replay.maker.close()
    if replay.maker.rests_on and not step.stopping:
        journal.add(step.event(Resting, call_id=step.key, waits=replay.maker.rests_on))
        await step.stored()
    if replay.position != "between_steps":
        raise Paused
    if replay.next_path in steps:
        raise step.incompatible(f"took more steps in {agent.name} than this code does")
    if step.run.may_have_effects:
        await _undo_what_is_uncertain(step, replay.maker)
    change = step.change_to_store(replay.state)
    if isinstance(value, StepAnswer):  # A guest has returned it, and has stored its message.
        return value, change
    return (replay.answer if value is None else replay.answer.replaced(agent, value)), change


@disable_ki_protection
async def _call(agent: Workflow, ctx: WorkflowContext) -> Any:
    work = agent.function(ctx)
    if not inspect.isawaitable(work):
        raise TypeError(f"the function of the Workflow {agent.name} must be async")
    return await work


async def _undo_what_is_uncertain(step: Step, maker: Maker) -> None:
    if maker.in_doubt or step.run.journal.has_effects_in_doubt(step.key):
        step.check_not_stopping()
        step.run.journal.batch.verdicts += (GiveUp(step.key, also_done=False),)
        await step.stored()
        await try_due_undos(step.run)
        step.check_not_stopping()


class _Replay(Work[Any]):
    """One pass through a workflow's function: the steps that it has taken, and what it is shown.

    Its scope is stopped only to unwind the function for a rest.
    """

    def __init__(self, step: Step, take: TakeStep) -> None:
        super().__init__(step.run, step.key, StopScope())
        self.answer = StepAnswer()
        # Once a step has not come to its end, the function can take no other.
        self.position: Literal["between_steps", "in_step", "paused"] = "between_steps"
        self.state = step.state()
        self.maker = _WorkflowMaker(self, step)
        self.steps_taken = 0
        self._step, self._take = step, take
        self._shared: dict[str, Any] = {}
        self._show_state()

    @property
    def stopping(self) -> bool:
        return self._step.stopping or self.position == "paused"

    @property
    def next_path(self) -> str:
        return f"{self._step.key}.{self.steps_taken}"

    @enable_ki_protection
    async def take_step(self, agent: BaseAgent, options: StepOptions) -> StepResult:
        """Do what `WorkflowContext.run` promises."""
        step, workflow = self._step, self._step.agent
        to_agents([agent])
        if self.position == "in_step":
            remedy = "to run agents side by side, run a Parallel of them"
            step.fail(RuntimeError(f"{workflow.name} takes one step at a time: {remedy}"))
        if self.position != "between_steps":
            raise Paused
        # The workflow's own actions wait for its end.
        change = step.change_to_store(self.state)._replace(actions=NO_ACTIONS)
        message = step.event(UserMessage, parts=options.message) if options.message else None
        opening = Opening(change, self._shared_differences, message)
        self.position = "in_step"
        self.maker.store_withdrawals()
        try:
            await trio.lowlevel.checkpoint()
            answer = await self._take_when_able(agent, opening, options)
        except BaseException as error:
            self.position = "paused"
            if isinstance(error, Exception):
                step.fail(error)
                raise Paused from None
            if isinstance(error, trio.Cancelled) and not step.stopping:
                text = (
                    f"{workflow.name} cancelled its step {agent.name}, and a step cannot be "
                    "left halfway: use ctx.run(timeout=...), max_seconds or run.stop"
                )
                step.fail(RuntimeError(text))
            raise
        self.position = "between_steps"
        self.steps_taken += 1
        self._show_state()
        if self.maker.activity.waits:  # They may rest now.
            step.run.journal.wake()
        if answer.error is not None:
            return StepResult(text="", output=None, ends_loop=False, error=answer.error)
        self.answer = self.answer.then(answer)
        output = typed_answer(agent, answer.text, answer.typed_by, answer.value)
        return StepResult(text=answer.text, output=output, ends_loop=answer.actions.ends_loop)

    async def _take_when_able(
        self, agent: BaseAgent, opening: Opening, options: StepOptions
    ) -> StepAnswer:
        """Take a step. If it pauses, unwind the function only once none of its effects runs."""
        step, journal = self._step, self.run.journal
        questions = journal.history.questions
        # An agent that is not listed is the root of a tree of its own, as far as transfers go.
        listed = step.agent._below.get(agent.name, (None,))[-1] is agent
        lineage = step.lineage + step.agent._below[agent.name] if listed else (agent,)
        if self._has_ended(self.next_path):
            # It only gives its stored answer, so its toolsets are not opened, as they might fail.
            return await self._take(Step(self.run, lineage, self.next_path, step.branch), opening)
        while True:
            wakings = questions.wakings
            guard = Guard(step.guard) if options.returns_errors else step.guard
            inner = Step(self.run, lineage, self.next_path, step.branch, guard)
            try:
                if options.returns_errors or journal.row.held(inner.key):
                    return await self._take_or_give_up(inner, opening, options.timeout)
                return await self._take_in_time(inner, opening, options.timeout)
            except Paused:
                while (
                    self.maker.activity.is_busy
                    and not self.stopping
                    and questions.wakings == wakings
                ):
                    await journal.changed()
                if self.stopping or self.run.winding_down or questions.wakings == wakings:
                    raise

    def _has_ended(self, first: str) -> bool:
        """Return whether a step and those it transfers to have ended, with no failure held back."""
        steps = self.run.journal.history.steps
        if self.run.journal.row.held(first) is not None:
            return False
        path, transfers = first, 0
        while (stored := steps.get(path)) is not None and stored.ended is not None:
            if stored.ended.actions.transfer is None:
                return True
            path = f"{first}+{(transfers := transfers + 1)}"
        return False

    async def _take_in_time(
        self, inner: Step, opening: Opening, seconds: float | None
    ) -> StepAnswer:
        with _time_limit(inner, seconds, lambda: self._has_ended(inner.key)):
            async with resources_open(inner.agent, self.run.settings.grace):
                return await self._take(inner, opening)

    async def _take_or_give_up(
        self, inner: Step, opening: Opening, seconds: float | None
    ) -> StepAnswer:
        if self.run.journal.row.held(inner.key) is None:
            guard, answer = inner.guard, None
            assert guard is not None
            guard.on_failure = functools.partial(begin_to_give_up, inner)
            with guard.scope, contextlib.suppress(Paused):
                try:
                    answer = await self._take_in_time(inner, opening, seconds)
                except Exception as error:
                    inner.fail(error)
            if guard.scope.reason is None:
                if answer is None:
                    raise Paused
                return answer
        fields = opening.change.as_fields()
        started = inner.event(AgentStarted, path=inner.key, shared=opening.shared, **fields)
        return StepAnswer(error=(await give_up(self._step, started)).error)

    def _show_state(self) -> None:
        """Show the code the state as it first saw it before its next step, or else as it is now."""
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


class _WorkflowMaker(Maker):
    """A workflow rests between two of its steps."""

    def __init__(self, replay: _Replay, step: Step) -> None:
        super().__init__(replay, step, None)
        self._replay = replay

    def _rest_if_idle(self) -> None:
        if self._replay.position == "between_steps" and not self.activity.is_busy:
            self.store_withdrawals()
            self.rest_on(self.activity.waits)

    def rest_on(self, waits: tuple[str, ...]) -> None:
        self.rests_on, self._replay.position = waits, "paused"
        self._replay.scope.stop(WAITS_FOR_AN_ANSWER if waits else LEAVING)

    def _something_ended(self) -> None:
        pass

    def _check_may_wait(self) -> None:
        pass

    def _drop_outcome(self) -> None:
        self._replay.position = "paused"

    def _nested_so_far(self) -> NestedWork:
        return NestedWork(steps=[f"{self._step.key}.{n}" for n in range(self._replay.steps_taken)])


@contextlib.contextmanager
def _time_limit(step: Step, seconds: float | None, has_ended: Callable[[], bool]) -> Iterator[None]:
    """Have a step fail if it is still in this block after `seconds`."""
    if seconds is None:
        yield
        return

    @enable_ki_protection
    async def wait() -> None:
        with timer:
            await trio.sleep(seconds)
            await step.run.journal.stored()  # Its end may be on its way to the store.
            if not (timer.cancel_called or has_ended()):
                step.fail(TimeoutError(f"{step.agent.name} timed out after {seconds:g} s"))

    timer = trio.CancelScope()
    step.run.tasks.start_soon(wait, name=f"timer of {step.agent.name}")
    try:
        yield
    finally:
        timer.cancel()


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Mapping[str, list[Any]]:
    """Return `[value]` for each key that is new or changed, and `[]` for each that is gone."""
    changed = {k: [v] for k, v in new.items() if k not in old or dumps(v) != dumps(old[k])}
    return changed | {key: [] for key in old if key not in new}
