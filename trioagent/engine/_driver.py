"""The driver: the task that walks a run's agents, step by step, until the run has an ending.

There is one path. Every run walks its agents from the top, and a step whose end is stored gives
its stored answer at once. So where a run has got to is a function of its events, and a resume is
the same code as a start.

The driver runs the user's hooks, instructions, models and workflows. Any of them may ignore a
cancel, which is why the supervisor is another task.
"""

import contextlib
import contextvars
import itertools
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

from ..agents._agent import Agent, BaseAgent, Lineage, keeps_the_conversation
from ..agents._composed import Loop, Parallel, Sequential, Workflow, agents_in_order
from ..agents._hooks import Hook, first_of
from ..records._errors import InvalidOutput
from ..records._events import AgentEnded, AgentStarted, EffectNotice, ModelMessage, is_top_level
from ..records._history import ROOT_PATH, branch_of
from ..records._lifecycle import Answered, Waiting
from ..records._limits import MAX_NESTING_DEPTH
from ..records._parts import Text
from ..records._state import NO_ACTIONS, NO_CHANGE, Actions, Change, is_stored, is_temp
from ..stopping._exits import without_errors
from ..stopping._reasons import OverBudget
from ..stopping._scope import stop_at
from ..tools._context import StepContext
from ._agent_loop import converse
from ._answers import StepAnswer, answer_of_agent, answer_of_branches, no_answer, stored_answer
from ._attempt import attempts_in
from ._budgets import check_for_endless_loop
from ._live_run import LiveRun, Work
from ._lost_writes import check_branches
from ._resting import stay_until_it_may_rest
from ._step import Paused, Step
from ._tracer import NO_SPAN
from ._undoing import try_due_undos
from ._workflow import NO_OPENING, Opening, run_workflow


def start_driver(run: LiveRun, wait_for_turn: Callable[[], Awaitable[None]]) -> None:
    """Start the driver. From now until it has unwound, it is work that a stop waits for."""
    run.work[ROOT_PATH] = Work(run, ROOT_PATH, run.scope)
    run.tasks.start_soon(_drive, run, wait_for_turn, name=f"agent {run.agent.name}")


@enable_ki_protection
async def _drive(run: LiveRun, wait_for_turn: Callable[[], Awaitable[None]]) -> None:
    try:
        await wait_for_turn()
        if not run.stopping:
            _start_the_clock(run)
            run.context = contextvars.copy_context()
            run.waker.start()
            await _settle_earlier_effects(run)
            await _take_root(run)
            run.end_with(Answered())
    except Paused:
        if run.winding_down:
            await _wind_down(run)
        elif not run.stopping:
            run.end_with(Waiting())
    except Exception as error:
        run.fail(error)
    except BaseExceptionGroup as group:
        raise without_errors(group, run.fail) from None
    finally:
        del run.work[ROOT_PATH]
        run.journal.wake()


async def _settle_earlier_effects(run: LiveRun) -> None:
    """Tell the model of earlier runs' effects, and try the undos that a stop has cut short."""
    journal = run.journal
    if text := journal.row.notice:
        journal.add(
            EffectNotice(run_id=run.id, author=run.agent.name, text=text, of_earlier_runs=True)
        )
        await journal.stored()
    if journal.row.effects_in_tree:
        await try_due_undos(run)


async def _take_root(run: LiveRun) -> None:
    """Walk the run's agents. If they pause, and a wait has ended meanwhile, walk them again."""
    questions = run.journal.history.questions
    while True:
        wakings = questions.wakings
        try:
            await take_with_transfers(Step(run, _first_agent(run), ROOT_PATH, ""))
            return
        except Paused:
            if not (run.stopping or run.winding_down):
                await stay_until_it_may_rest(run, wakings)
            if run.stopping or run.winding_down or questions.wakings == wakings:
                raise


async def _wind_down(run: LiveRun) -> None:
    """Have the run handed over, once its background calls have ended too."""
    while attempts_in(run) and not run.stopping:
        await run.journal.changed()
    if not run.stopping:
        run.hand_over_wound_down()


def _start_the_clock(run: LiveRun) -> None:
    """Have the run stop itself once it has been running for `max_seconds`, across resumes."""
    if (seconds := run.settings.max_seconds) is not None and run.has_own_budget:
        deadline = trio.current_time() + seconds - run.journal.row.seconds
        stop_at(run.scope, deadline, OverBudget(f"it has run for {seconds:g} s"))


def _first_agent(run: LiveRun) -> Lineage:
    """Return the agent that the run begins with: the root, or one that was transferred to."""
    root, history = run.agent, run.journal.history
    if first := history.steps.get(ROOT_PATH):
        return root._find(first.author) or (root,)
    if history.current_agent and not history.has_replies:
        lineage = root._find(history.current_agent)
        if lineage and keeps_the_conversation(lineage):
            return lineage
    return (root,)


async def take_with_transfers(step: Step, opening: Opening = NO_OPENING) -> StepAnswer:
    """Take a step, and then those that it transfers to. Return the last one's answer."""
    first, ends_loop = step.key, False
    for number in itertools.count(1):
        answer = await _take(step, opening)
        ends_loop |= answer.actions.ends_loop
        if (name := answer.actions.transfer) is None:
            break
        if (lineage := step.lineage[0]._find(name)) is None:
            raise step.incompatible(f"was transferred to {name}, which this code lacks")
        step = Step(step.run, lineage, f"{first}+{number}", step.branch, step.guard)
        opening = NO_OPENING
    return answer._replace(actions=Actions(ends_loop=True) if ends_loop else NO_ACTIONS)


async def _take(step: Step, opening: Opening) -> StepAnswer:
    """Take one step, from wherever the stored events have left it."""
    run, name, steps = step.run, step.agent.name, step.run.journal.history.steps
    stored = steps.get(step.key)
    if stored is not None and stored.author != name:
        raise step.incompatible(f"took {stored.author} as a step where this code takes {name}")
    if stored is not None and stored.started and stored.started.branch != step.branch:
        raise step.incompatible(f"took {name} in another branch than this code does")
    if step.outcome is not None:
        return stored_answer(step.outcome)
    if step.key.count(".") > MAX_NESTING_DEPTH:
        raise RecursionError(
            f"steps are nested {MAX_NESTING_DEPTH} deep, which is the limit: check whether "
            f"{name} keeps running itself"
        )
    if stored is None:
        check_for_endless_loop(run, len(steps), "steps")
        if not _stores_its_start(step):
            return await _work_and_end(step, NO_ACTIONS)
        if (answer := await _start(step, opening)) is not None:
            return answer
        stored = steps[step.key]
    with run.tracer._step(name, step.key) if run.tracer else NO_SPAN:
        return await _work_and_end(step, stored.started.actions if stored.started else NO_ACTIONS)


def _stores_its_start(step: Step) -> bool:
    """Return whether a step needs an `AgentStarted`.

    A plain agent at the root does not, because the user's message marks its start.
    """
    history = step.run.journal.history
    if step.key != ROOT_PATH:
        return True
    if history.has_replies or history.steps:
        return False  # The code that began this run stored no start, and it is too late now.
    # A resume must find which agent has the conversation, and what the user's code did first.
    transferred = len(step.lineage) > 1 or history.current_agent not in (None, step.agent.name)
    return transferred or isinstance(step.agent, Workflow) or bool(step.hooks("before_agent"))


async def _start(step: Step, opening: Opening) -> StepAnswer | None:
    """Store the start of a step. If a hook ends the step at once, return its answer."""
    step.check_may_begin_more()
    value, change = None, opening.change
    if hooks := step.hooks("before_agent"):
        value, change = await _call_hooks(step, hooks, change)
    started = step.event(AgentStarted, path=step.key, shared=opening.shared, **change.as_fields())
    if value is None and not (change.actions.ends_turn or change.actions.transfer):
        step.run.journal.add(started)
        if opening.message is not None:
            step.run.journal.add(opening.message)
        await step.stored()
        return None
    answer = no_answer(step.agent) if value is None else StepAnswer().replaced(step.agent, value)
    change = answer.change_for(step.agent)._replace(actions=NO_ACTIONS._then(change.actions))
    return await _end(step, answer, change, started)


async def _work_and_end(step: Step, first_actions: Actions) -> StepAnswer:
    """Do the work of a step that has started, as its kind of agent says, and store its end."""
    agent, change, hooks = step.agent, NO_CHANGE, step.hooks("after_agent")
    match agent:
        case Agent():
            # The end of a plain root needs no event, as its last message says all that there is.
            plain_root = step.key == ROOT_PATH and not (hooks or agent.output_key or agent._output)
            if await converse(step, agent, may_leave_queued=plain_root):
                return StepAnswer()
            answer = answer_of_agent(agent, step.conversation.progress)
            if plain_root and not step.conversation.progress.cut_short:
                return answer
        case Sequential():
            answer = await _one_after_another(step, agents_in_order(agent))
        case Loop():
            answer = await _one_after_another(step, agents_in_order(agent))
            answer = answer._replace(actions=NO_ACTIONS)  # Only the innermost loop is ended.
        case Parallel():
            answer = await _side_by_side(step, agent)
        case Workflow():
            answer, change = await run_workflow(step, agent, take_with_transfers)
        case _:
            raise TypeError(f"{agent!r} cannot be run: write an agent of your own as a Workflow")
    change = Change(actions=first_actions._then(answer.actions)).then(change)
    change = change.then(answer.change_for(agent))
    if _is_last(step, change) and step.run.phase == "working":
        step.run.enter("finishing")
    if hooks:
        value, change = await _call_hooks(step, hooks, change, answer.text)
        if value is not None:
            answer = answer.replaced(agent, value)
            change = change.then(answer.change_for(agent))
    return await _end(step, answer, change)


def _is_last(step: Step, change: Change) -> bool:
    """Return whether the run has its answer once `step` has ended with `change`."""
    return is_top_level(step.key) and change.actions.transfer is None


async def _call_hooks(
    step: Step, hooks: list[Hook], change: Change, *args: str
) -> tuple[Any, Change]:
    """Call an agent's hooks, and return their value and `change` with their own changes added.

    They see `change`, although it is not yet stored.
    """
    step.check_not_stopping()
    journal = step.run.journal
    forked = step.branch in journal.history.conversations
    own = journal.history.latest_state(step.branch) if forked else step.conversation.state
    change.apply_to(seen := {**own, **journal.row.shared})
    state = step.state(seen, step.run.temp)
    value = await first_of(hooks, StepContext(**step.context_fields(state)), *args)
    step.check_not_stopping()
    return value, change.then(step.change_to_store(state))


async def _end(
    step: Step, answer: StepAnswer, change: Change, started: AgentStarted | None = None
) -> StepAnswer:
    """Store the end of a step. The last step's is left queued, to go with the run's ending."""
    run, journal, is_last = step.run, step.run.journal, _is_last(step, change)
    if is_last and answer.typed_by and not answer.text:
        hook = "after_agent" if started is None else "before_agent"
        raise InvalidOutput(
            f"end_turn() left {answer.typed_by} with no answer, and the run needs one that fits "
            f"its output_type: have the {hook} hook of {step.agent.name} return one, and resume"
        )
    change.only(is_temp).apply_to(run.temp)
    if started is not None:
        journal.add(started)
    if answer.needs_message:
        parts = (Text(answer.text),)
        journal.add(step.event(ModelMessage, parts=parts, reply_to=journal.row.last_seq))
    ended = step.event(
        AgentEnded,
        path=step.key,
        text=answer.text,
        output=answer.output,
        typed_by=answer.typed_by,
        **change.only(is_stored).as_fields(),
    )
    step.store_outcome(ended)
    if not is_last:
        if run.phase == "finishing":  # An `after_agent` hook has transferred after all.
            run.enter("working")
        await trio.lowlevel.cancel_shielded_checkpoint()  # A `Loop` may have no other checkpoint.
        await step.stored()
    return stored_answer(ended)


async def _one_after_another(step: Step, agents: Iterable[BaseAgent]) -> StepAnswer:
    answer, in_a_loop = StepAnswer(), any(isinstance(agent, Loop) for agent in step.lineage)
    for number, agent in enumerate(agents):
        answer = answer.then(await take_with_transfers(step.under(agent, number)))
        if in_a_loop and answer.actions.ends_loop:
            break
    return answer


async def _side_by_side(step: Step, parallel: Parallel) -> StepAnswer:
    """Run each agent in a branch of its own.

    A branch that has to wait ends its task, and the others go on. Whenever a wait has ended, each
    paused branch is walked again.
    """
    answers: dict[str, StepAnswer] = {}
    paused: list[tuple[BaseAgent, int]] = []
    # Any task may wake a branch, which must not inherit that task's context variables.
    questions, context = step.run.journal.history.questions, contextvars.copy_context()

    @enable_ki_protection
    async def run_branch(agent: BaseAgent, number: int) -> None:
        branch, wakings = branch_of(step.branch, parallel.name, agent.name), questions.wakings
        try:
            answers[agent.name] = await take_with_transfers(step.under(agent, number, branch))
        except Paused:
            paused.append((agent, number))
            if questions.wakings != wakings:
                start_paused()
        except Exception as error:
            step.fail(error)

    def start_paused() -> None:
        # If all branches have paused, the nursery is closed. This whole step is then walked again.
        with contextlib.suppress(RuntimeError):
            while paused and not step.stopping:
                context.run(lambda: nursery.start_soon(run_branch, *paused.pop(0)))

    with step.run.waker.listening(start_paused):
        async with trio.open_nursery() as nursery:
            for number, agent in enumerate(parallel.agents):
                nursery.start_soon(run_branch, agent, number, name=f"agent {agent.name}")
    if len(answers) < len(parallel.agents):
        raise Paused
    live = step.run.journal.history.conversations
    names = {
        each.name: branch_of(step.branch, parallel.name, each.name) for each in parallel.agents
    }
    check_branches(step.run.id, {name: live[each] for name, each in names.items() if each in live})
    return answer_of_branches({agent.name: answers[agent.name] for agent in parallel.agents})
