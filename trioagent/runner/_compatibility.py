"""Checking, before anything is written, that this code can go on with a stored run.

A deploy may have removed an agent, a tool or an effect that a run still needs, or changed the order
of its steps. Such a run is refused and left exactly as it is, so that the code which began it can
still resume it. A `Workflow`'s steps, and the arguments that a tool gives its effects, cannot be
checked here, because that takes running their code.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeAlias

import trio

from ..agents._agent import Agent, BaseAgent, Lineage
from ..agents._composed import Hosting, Parallel, Workflow, agents_in_order
from ..agents._family import Delegate, agents_under
from ..engine._lease_keeper import LeaseKeeper
from ..engine._resources import resources_open
from ..engine._settings import Settings
from ..engine._step import context_fields
from ..engine._toolbox import ReadyCall, Toolbox
from ..engine._undoer import Undoer
from ..records._effects import EffectRow
from ..records._errors import RunIncompatible
from ..records._events import Question, is_under
from ..records._history import ROOT_PATH, History, branch_of
from ..records._lifecycle import FINAL, LIVE, RESUMABLE
from ..records._rows import RunRow
from ..stores._store import Query, Transaction
from ..tools._context import RunContext, State
from ..transactions._listing import roots_with_due_undos
from ..transactions._reads import Snapshot, read_snapshots, read_unfinished_under
from ..transactions._undos import DueUndo, due_undos

# How many root runs `check_store` holds in memory at once, each with its history.
_RUNS_AT_ONCE = 1000

_FOR_A_RUN = "resume it with the code that began it, or abort it"
_FOR_AN_UNDO = "try it with the code that made the effect, or dismiss it"

# Unfinished nested runs, by the id of their parent.
_Nested: TypeAlias = Mapping[str, list[Snapshot]]


def agent_of(root: BaseAgent, row: RunRow) -> BaseAgent:
    """Return the agent that a stored run belongs to, which may be that of an `AgentTool`."""
    for agent in agents_under(root):
        if agent.name == row.agent:
            return agent
    raise _differs(row, f"belongs to the agent {row.agent}, and this runner has {root.name}")


def agent_to_resume(root: BaseAgent, row: RunRow, history: History) -> BaseAgent:
    """Return the agent of a stored run, in the form that the run was begun with.

    An agent of ADK's can run in two forms: as a guest, or converted to our own agents. A guest
    finds its finished work in its notes, and a converted agent in its messages. So if a run changed
    its form, it would repeat its work.
    """
    agent, first = agent_of(root, row), history.steps.get(ROOT_PATH)
    is_the_root = first is not None and first.author == agent.name
    if is_the_root and ROOT_PATH in history.guests.notes:
        return agent._as_guest or agent
    # The start of a root has the shared keys only if that root is a `Workflow` or a guest.
    if is_the_root and first and first.started and first.started._shared is not None:
        if not isinstance(agent, Workflow):
            return agent._as_guest or agent
        has_work = any(is_under(path, ROOT_PATH) for path in history.steps.keys() - {ROOT_PATH})
    else:
        # A guest that was stopped before its first note has stored only its start.
        has_work = history.has_replies or len(history.steps) > (1 if is_the_root else 0)
    if has_work and isinstance(agent, Hosting):
        raise _differs(
            row,
            f"was begun with {agent.name} converted, and this code has ADK run it whole",
            "resume it with Runner(from_adk(app)) or `trioagent resume`, or abort it",
        )
    return agent


async def check_store(
    undoer: Undoer, keeper: LeaseKeeper, app: str, root: BaseAgent
) -> list[RunIncompatible]:
    """Return why this code could not continue an app's unfinished root runs, oldest first.

    After them come the due undos that it could not try.
    """
    settings = undoer.settings
    query = Query(app=app, statuses=(*LIVE, *RESUMABLE), roots=True)
    ids = [each.id for each in await keeper.read(lambda tx: tx.ownerships(query))]
    # Only a toolset is given the deps here, and making them may cost the user something.
    family = (each for agent in agents_under(root) for each in agent._family())
    needs_deps = any(isinstance(agent, Agent) and agent._toolsets for agent in family)
    errors = []
    for start in range(0, len(ids), _RUNS_AT_ONCE):
        read = functools.partial(_read_trees, ids=ids[start : start + _RUNS_AT_ONCE])
        roots, nested = await keeper.read(read)
        for seen in roots:
            await trio.lowlevel.checkpoint()
            try:
                if seen.row.status == "stopping":
                    check_handler(settings, root, seen.row)
                elif seen.row.status not in FINAL:
                    deps = await settings.deps_for(seen.record) if needs_deps else None
                    history = seen.past.fold()
                    run = agent_to_resume(root, seen.row, history), seen, history
                    await check_run(settings, keeper, *run, deps, undoer, ahead=True, nested=nested)
            except RunIncompatible as error:
                errors.append(RunIncompatible(str(error), run_id=seen.row.id))
    for due in await keeper.read(functools.partial(_read_due_undos, app=app)):
        if problem := _misfit(undoer, due.effect, needs_undo=True):
            errors.append(_differs(due.run, f"has an undo due, and {problem}", _FOR_AN_UNDO))
    return errors


def _read_due_undos(tx: Transaction, app: str) -> list[DueUndo]:
    return [due for root in roots_with_due_undos(tx, app) for due in due_undos(tx, root, "all")]


def _read_trees(tx: Transaction, ids: Sequence[str]) -> tuple[list[Snapshot], _Nested]:
    rows = list(tx.runs(Query(ids=ids)))
    return read_snapshots(tx, rows), read_unfinished_under(tx, rows)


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
    seen: Snapshot,
    history: History,
    deps: Any,
    undoer: Undoer,
    *,
    ahead: bool = False,
    nested: _Nested | None = None,
) -> None:
    """Raise `RunIncompatible` unless the unfinished steps and calls fit, in known children too.

    With `ahead`, the check also covers what the run may need later: a call that still waits for an
    answer, and the undos of its effects. `nested` has the run's unfinished children. If the caller
    does not give it, it is read here when it is needed.
    """
    row = seen.row
    _check_effects(undoer, seen, history, ahead=ahead)
    # A workflow may run agents that it does not list, so those cannot be checked until it runs
    # again.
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
            waits = isinstance(question, Question) and (question.kind == "result" or not ahead)
            if waits or call.id in conversation.background.halted or row.held(call.id):
                continue
            plan = toolbox.plan_stored(call, history.questions, row.id)
            if isinstance(plan, ReadyCall) and isinstance(plan.tool, Delegate):
                delegates[call.id] = plan.tool.agent
    if not delegates:
        return
    if nested is None:
        nested = await keeper.read(lambda tx: read_unfinished_under(tx, [row]))
    for child in nested.get(row.id, ()):
        if delegate := delegates.get(child.row.parent_call_id or ""):
            async with resources_open(delegate, settings.grace):
                run = agent_of(delegate, child.row), child, child.past.fold()
                await check_run(settings, keeper, *run, deps, undoer, ahead=ahead, nested=nested)


def _check_effects(undoer: Undoer, seen: Snapshot, history: History, *, ahead: bool) -> None:
    """Check the effects that will be awaited again, and with `ahead` those an Abort would undo."""
    if not seen.effects:
        return
    calls = (call for each in history.conversations.values() for call in each.unfinished_calls)
    steps = (path for path, step in history.steps.items() if step.ended is None)
    unfinished = {*(call.id for call in calls), *steps}
    for effect in seen.effects:
        may_be_undone = (
            effect.has_undo
            and not effect.kept
            and effect.status in ("running", "done", "uncertain")
        )
        is_open = effect.maker in unfinished and effect.status != "undone"
        needs_undo = ahead and may_be_undone
        if (is_open or needs_undo) and (problem := _misfit(undoer, effect, needs_undo=needs_undo)):
            raise _differs(seen.row, f"has made an effect, and {problem}")


def _misfit(undoer: Undoer, stored: EffectRow, *, needs_undo: bool) -> str | None:
    """Return why this code cannot deal with a stored effect, if it cannot."""
    if (effect := undoer.settings.known_effects.get(stored.name)) is None:
        return f"this runner has no effect named {stored.name} in its effects="
    if needs_undo and not undoer.can_undo(stored):
        return f"the effect {stored.name} has lost its undo"
    try:
        effect._signature.from_stored_args(stored.args)
        if stored.has_result:
            effect._signature.from_stored_result(stored.result, stored.media_at)
    except TypeError as error:
        return f"its stored values no longer fit ({error})"
    return None


def _check_steps(
    row: RunRow, history: History, lineage: Lineage, first: str, branch: str = ""
) -> None:
    """Walk a step, its transfers and the steps under it as the driver would, and run nothing."""
    paths = itertools.chain([first], (f"{first}+{number}" for number in itertools.count(1)))
    for path in paths:
        if (stored := history.steps.get(path)) is None:
            return
        if stored.author != (name := lineage[-1].name):
            raise _differs(row, f"took {stored.author} as a step where this code takes {name}")
        if stored.started is not None and stored.started.branch != branch:
            raise _differs(row, f"took {name} in another branch than this code does")
        if stored.ended is None:
            _check_steps_under(row, history, lineage, path, branch)
            return
        if (target := stored.ended.actions.transfer) is None:
            return
        if (found := lineage[0]._find(target)) is None:
            raise _differs(row, f"was transferred to {target}, which this code lacks")
        lineage = found


def _check_steps_under(
    row: RunRow, history: History, lineage: Lineage, path: str, branch: str = ""
) -> None:
    if isinstance(agent := lineage[-1], Workflow):
        return
    agents = agents_in_order(agent)
    # The branches of a `Parallel` begin in any order, so a number may be missing.
    stored = {
        int(rest): step
        for key, step in history.steps.items()
        if key.startswith(f"{path}.") and (rest := key.removeprefix(f"{path}.")).isdigit()
    }
    for number in range(max(stored, default=-1) + 1):
        if (inner := next(agents, None)) is not None:
            forks = isinstance(agent, Parallel)
            its_branch = branch_of(branch, agent.name, inner.name) if forks else branch
            _check_steps(row, history, (*lineage, inner), f"{path}.{number}", its_branch)
        elif number in stored and stored[number].ended is None:
            raise _differs(row, f"took more steps in {agent.name} than this code does")


def _differs(row: RunRow, what: str, remedy: str = _FOR_A_RUN) -> RunIncompatible:
    return RunIncompatible(f"run {row.id} {what}: {remedy}", run_id=row.id)


def _lacks(row: RunRow, agent: str) -> RunIncompatible:
    return _differs(row, f"is in a step of the agent {agent}, which this code lacks")
