"""Checking, before anything is written, that this code can go on with a stored run.

A deploy may have removed an agent or a tool that a run still needs, or changed the order of its
steps. Such a run is refused and left exactly as it is, so that the code which began it can still
resume it. Only a `Workflow`'s steps cannot be checked here, because that takes running its code.
"""

import functools
import itertools
from collections.abc import Iterator
from types import MappingProxyType
from typing import Any

from ..agents._agent import Agent, BaseAgent, Lineage
from ..agents._composed import Loop, Parallel, Sequential, Workflow
from ..agents._family import Delegate, agents_under
from ..engine._lease_keeper import LeaseKeeper
from ..engine._resources import resources_open
from ..engine._settings import Settings
from ..engine._step import context_fields
from ..engine._toolbox import ReadyCall, Toolbox
from ..records._errors import RunIncompatible, RunNotFound
from ..records._history import ROOT_PATH, History
from ..records._lifecycle import FINAL, LIVE, RESUMABLE
from ..records._rows import RunRow
from ..stores._store import Query
from ..tools._context import RunContext, State
from ..transactions._lookups import children
from ..transactions._reads import read_snapshot


def agent_of(root: BaseAgent, row: RunRow) -> BaseAgent:
    """Return the agent that a stored run belongs to, which may be that of an `AgentTool`."""
    for agent in agents_under(root):
        if agent.name == row.agent:
            return agent
    raise RunIncompatible(
        f"run {row.id} belongs to the agent {row.agent}, and this runner has {root.name}: "
        "resume it with the code that began it, or abort it",
        run_id=row.id,
    )


async def check_store(
    settings: Settings, keeper: LeaseKeeper, app: str, root: BaseAgent
) -> list[RunIncompatible]:
    """Return why this code could not continue an app's unfinished root runs, oldest first."""
    query = Query(app=app, statuses=(*LIVE, *RESUMABLE))
    ids = await keeper.read(lambda tx: [row.id for row in tx.runs(query) if not row.parent_id])
    # Only a toolset is given the deps here, and making them may cost the user something.
    family = (each for agent in agents_under(root) for each in agent._family())
    needs_deps = any(isinstance(agent, Agent) and agent._toolsets for agent in family)
    errors = []
    for run_id in ids:
        try:
            seen = await keeper.read(functools.partial(read_snapshot, run_id=run_id))
            if seen.row.status == "stopping":
                check_handler(settings, root, seen.row)
            elif seen.row.status not in FINAL:
                deps = await settings.deps_for(seen.record) if needs_deps else None
                agent, history = agent_of(root, seen.row), History(seen.events)
                await check_run(settings, keeper, agent, seen.row, history, deps, ahead=True)
        except RunIncompatible as error:
            errors.append(RunIncompatible(str(error), run_id=run_id))
        except RunNotFound:
            pass  # Its session has been deleted meanwhile.
    return errors


def check_handler(settings: Settings, root: BaseAgent, row: RunRow) -> None:
    """Raise `RunIncompatible` unless this code can finish a run's Abort."""
    if row.has_handler:
        agent_of(root, row)
    if row.handler == "due" and settings.on_abort is None:
        raise RunIncompatible(
            f"run {row.id} waits for its abort handler, and this runner has none: resume it "
            "with the Runner that has on_abort, or skip the handler with runner.stop",
            run_id=row.id,
        )


async def check_run(
    settings: Settings,
    keeper: LeaseKeeper,
    root: BaseAgent,
    row: RunRow,
    history: History,
    deps: Any,
    *,
    ahead: bool = False,
) -> None:
    """Raise `RunIncompatible` unless the unfinished steps and calls fit, in known children too.

    With `ahead`, a call that still waits for an answer must fit as well.
    """
    # What a workflow has run without listing it is checked when it is run again.
    unlisted = any(isinstance(agent, Workflow) for agent in root._family())
    for step in history.steps.values():
        if step.ended is None and not unlisted and root._find(step.author) is None:
            raise _lacks(row, step.author)
    if first := history.steps.get(ROOT_PATH):
        _check_steps(row, history, root._find(first.author) or (root,), ROOT_PATH)
    else:  # A root without hooks stores no start.
        _check_steps_under(row, history, (root,), ROOT_PATH)
    delegates = {}
    for conversation in history.conversations.values():
        lineage = root._find(conversation.speaker)
        if not (calls := conversation.unfinished_calls) or (lineage is None and unlisted):
            continue
        if lineage is None or not isinstance(agent := lineage[-1], Agent):
            raise _lacks(row, conversation.speaker)
        toolbox = Toolbox(lineage)
        if agent._toolsets:
            state = MappingProxyType(State(conversation.state, row.shared))
            ctx = RunContext(**context_fields(row, agent, conversation, state, deps))
            toolbox = await toolbox.refreshed(ctx)
        for call in calls:
            # A call that is yet to be answered, or is only to be stopped, needs no code now.
            question = history.questions.open.get(call.id)
            waits = question is not None and (question.kind == "result" or not ahead)
            if waits or call.id in conversation.background.halted:
                continue
            plan = toolbox.plan_stored(call, history.questions, row.id)
            if isinstance(plan, ReadyCall) and isinstance(plan.tool, Delegate):
                delegates[call.id] = plan.tool.agent
    if not delegates:
        return
    unfinished = await keeper.read(
        lambda tx: [
            read_snapshot(tx, child.id) for child in children(tx, row, ("running", *RESUMABLE))
        ]
    )
    for child in unfinished:
        if delegate := delegates.get(child.row.parent_call_id or ""):
            async with resources_open(delegate, settings.grace):
                child_agent, events = agent_of(delegate, child.row), child.events
                await check_run(
                    settings, keeper, child_agent, child.row, History(events), deps, ahead=ahead
                )


def _check_steps(row: RunRow, history: History, lineage: Lineage, first: str) -> None:
    """Walk a step, its transfers and the steps under it as the driver would, and run nothing."""
    paths = itertools.chain([first], (f"{first}+{number}" for number in itertools.count(1)))
    for path in paths:
        if (stored := history.steps.get(path)) is None:
            return
        if stored.author != (name := lineage[-1].name):
            raise _differs(row, f"took {stored.author} as a step where this code takes {name}")
        if stored.ended is None:
            _check_steps_under(row, history, lineage, path)
            return
        if (target := stored.ended.actions.transfer) is None:
            return
        if (found := lineage[0]._find(target)) is None:
            raise _differs(row, f"was transferred to {target}, which this code lacks")
        lineage = found


def _check_steps_under(row: RunRow, history: History, lineage: Lineage, path: str) -> None:
    if isinstance(agent := lineage[-1], Workflow):
        return
    agents = _agents_in_order(agent)
    # The branches of a `Parallel` begin in any order, so a number may be missing.
    stored = {
        int(rest): step
        for key, step in history.steps.items()
        if key.startswith(f"{path}.") and (rest := key.removeprefix(f"{path}.")).isdigit()
    }
    for number in range(max(stored, default=-1) + 1):
        if (inner := next(agents, None)) is not None:
            _check_steps(row, history, (*lineage, inner), f"{path}.{number}")
        elif number in stored and stored[number].ended is None:
            raise _differs(row, f"took more steps in {agent.name} than this code does")


def _agents_in_order(agent: BaseAgent) -> Iterator[BaseAgent]:
    if isinstance(agent, Loop):
        times = range(agent.max_iterations) if agent.max_iterations else itertools.count()
        return (each for _ in times for each in agent.agents)
    return iter(agent.agents if isinstance(agent, Sequential | Parallel) else ())


def _differs(row: RunRow, what: str) -> RunIncompatible:
    return RunIncompatible(
        f"run {row.id} {what}: resume it with the code that began it, or abort it", run_id=row.id
    )


def _lacks(row: RunRow, agent: str) -> RunIncompatible:
    return _differs(row, f"is in a step of the agent {agent}, which this code lacks")
