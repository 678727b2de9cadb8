"""Taking the steps of a run: one agent's turn, transfers, and the agents that are composed.

There is one path. Every run walks its agents from the top, and a step whose end is stored returns
that at once. So a position is a function of the stored events.
"""

import itertools
import sys
from collections.abc import Awaitable, Iterable
from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

from ..records._errors import ModelCallLimit
from ..records._events import AgentEnded, AgentStarted, ModelMessage
from ..records._history import ROOT_PATH, branch_of
from ..records._limits import MAX_NESTING_DEPTH, STEPS_A_MODEL_CALL
from ..records._parts import Text
from ..records._state import NO_ACTIONS, NO_CHANGE, Actions, Change, is_stored, is_temp
from ._agent import Agent, BaseAgent, keeps_the_conversation
from ._composed import Loop, Parallel, Sequential, Workflow
from ._hooks import Hook, first_of
from ._host import Host, Paused
from ._loop import converse
from ._outcome import Outcome, of_step, of_turn, together
from ._place import Opening, Place
from ._workflow import run_workflow

_PLAIN = Opening()


def run_agent(root: BaseAgent, host: Host) -> Awaitable[Outcome]:
    """Go on until the run has its answer, whose last events may be left queued."""
    history = host.log.history
    if first := history.steps.get(ROOT_PATH):
        lineage = root._find(first.author)
    else:
        lineage = root._find(history.holder) if history.holder and not history.replies else None
        lineage = lineage if lineage and keeps_the_conversation(lineage) else None
    return follow(Place(host, lineage or (root,), ROOT_PATH, ""))


async def follow(place: Place, opening: Opening | None = None) -> Outcome:
    """Take a step, and those that it transfers to."""
    first, ends_loop = place.path, False
    for number in itertools.count(1):
        outcome = await _take(place, opening or _PLAIN)
        ends_loop |= outcome.actions.ends_loop
        if (name := outcome.actions.transfer) is None:
            break
        if (lineage := place.lineage[0]._find(name)) is None:
            raise place.incompatible(f"was transferred to {name}, which this code lacks")
        place, opening = place._replace(lineage=lineage, path=f"{first}+{number}"), None
    return outcome._replace(actions=Actions(ends_loop=True) if ends_loop else NO_ACTIONS)


async def _take(place: Place, opening: Opening) -> Outcome:
    agent, history = place.agent, place.host.log.history
    step = history.steps.get(place.path)
    if step is not None and step.author != agent.name:
        raise place.incompatible(f"took {step.author} as a step where this code takes {agent.name}")
    if step is not None and step.ended is not None:
        return of_step(step.ended)
    if place.path.count(".") > MAX_NESTING_DEPTH:
        raise RecursionError(
            f"steps are nested {MAX_NESTING_DEPTH} deep, which is the limit: check whether "
            f"{agent.name} keeps running itself"
        )
    if step is None and len(history.steps) >= STEPS_A_MODEL_CALL * place.host.max_model_calls:
        raise ModelCallLimit(
            f"run {place.host.log.row.id} has taken {len(history.steps):,} steps, which is the "
            "limit for its max_model_calls: check whether a loop never ends"
        )
    if step is None and _has_start(place):
        if (outcome := await _start(place, opening)) is not None:
            return outcome
        step = history.steps[place.path]
    if step is None:
        return await _finish(place, NO_ACTIONS)
    with place.host.tracer._step(agent.name, place.path):
        return await _finish(place, step.started.actions if step.started else NO_ACTIONS)


def _has_start(place: Place) -> bool:
    """The user's message is start enough for a root that has nothing more to store."""
    history = place.host.log.history
    if place.path != ROOT_PATH:
        return True
    moved = len(place.lineage) > 1 or history.holder not in (None, place.agent.name)
    stores = moved or isinstance(place.agent, Workflow) or bool(place.hooks("before_agent"))
    return stores and not (history.replies or history.steps)


async def _start(place: Place, opening: Opening) -> Outcome | None:
    place.check()
    answer, change = None, opening.change
    if hooks := place.hooks("before_agent"):
        answer, change = await _hooked(place, hooks, change)
    outcome = Outcome() if answer is None else Outcome().replaced(place.agent, answer)
    fields = change.as_fields()
    place.host.log.add(place.event(AgentStarted, path=place.path, shared=opening.shared, **fields))
    if answer is None and not (change.actions.ends_turn or change.actions.transfer):
        await place.stored()
        return None
    return await _end(
        place, outcome, outcome.stored_by(place.agent)._replace(actions=change.actions)
    )


async def _finish(place: Place, first_actions: Actions) -> Outcome:
    agent, change, hooks = place.agent, NO_CHANGE, place.hooks("after_agent")
    match agent:
        case Agent():
            bare = place.path == ROOT_PATH and not (hooks or agent.output_key or agent._output)
            if await converse(place, agent, may_leave_queued=bare):
                return Outcome()
            outcome = of_turn(agent, place.lane.turn)
            if bare and not place.lane.turn.cut_short:
                return outcome
        case Sequential():
            outcome = await _in_turn(place, agent.agents)
        case Loop():
            times = range(agent.max_iterations or sys.maxsize)
            outcome = await _in_turn(place, (each for _ in times for each in agent.agents))
            outcome = outcome._replace(actions=NO_ACTIONS)
        case Parallel():
            outcome = await _side_by_side(place, agent)
        case Workflow():
            outcome, change = await run_workflow(place, agent, follow)
        case _:
            raise TypeError(f"{agent!r} cannot be run: write an agent of your own as a Workflow")
    change = Change(actions=first_actions._then(outcome.actions)).then(change)
    change = change.then(outcome.stored_by(agent))
    if "." not in place.path and change.actions.transfer is None:
        place.host.closing = True
    if hooks:
        answer, change = await _hooked(place, hooks, change, outcome.text)
        if answer is not None:
            outcome = outcome.replaced(agent, answer)
            change = change.then(outcome.stored_by(agent))
    return await _end(place, outcome, change)


async def _hooked(
    place: Place, hooks: list[Hook], change: Change, *args: str
) -> tuple[Any, Change]:
    """Ask an agent's hooks, which see `change` although it is not yet stored."""
    place.check()
    log = place.host.log
    forked = place.branch in log.history.lanes
    seen = {
        **(log.history.latest_state(place.branch) if forked else place.lane.state),
        **log.row.shared,
    }
    change.apply_to(seen)
    state = place.state(seen, place.host.temp)
    answer = await first_of(hooks, place.step_context(state), *args)
    place.check()
    return answer, change.then(place.keep(state))


async def _end(place: Place, outcome: Outcome, change: Change) -> Outcome:
    log = place.host.log
    change.only(is_temp).apply_to(place.host.temp)
    if outcome.unsaid:
        log.add(place.event(ModelMessage, parts=(Text(outcome.text),), reply_to=log.row.last_seq))
    ended = place.event(
        AgentEnded,
        path=place.path,
        text=outcome.text,
        output=outcome.output,
        typed_by=outcome.typed_by,
        **change.only(is_stored).as_fields(),
    )
    log.add(ended)
    if "." in place.path or change.actions.transfer is not None:
        place.host.closing = False
        await trio.lowlevel.cancel_shielded_checkpoint()  # Nothing else in a `Loop` need wait.
        await place.stored()
    return of_step(ended)


async def _in_turn(place: Place, agents: Iterable[BaseAgent]) -> Outcome:
    outcome, in_a_loop = Outcome(), any(isinstance(agent, Loop) for agent in place.lineage)
    for number, agent in enumerate(agents):
        outcome = outcome.then(await follow(place.under(agent, number)))
        if in_a_loop and outcome.actions.ends_loop:
            break
    return outcome


async def _side_by_side(place: Place, parallel: Parallel) -> Outcome:
    outcomes: dict[str, Outcome] = {}

    @enable_ki_protection
    async def run(agent: BaseAgent, number: int) -> None:
        branch = branch_of(place.branch, parallel.name, agent.name)
        try:
            outcomes[agent.name] = await follow(place.under(agent, number)._replace(branch=branch))
        except Paused:
            pass
        except Exception as error:
            place.host.fail(error)

    async with trio.open_nursery() as nursery:
        for number, agent in enumerate(parallel.agents):
            nursery.start_soon(run, agent, number, name=f"agent {agent.name}")
    if len(outcomes) < len(parallel.agents):
        raise Paused
    return together({agent.name: outcomes[agent.name] for agent in parallel.agents})
