"""Checking, before anything is written, that this code can go on with a stored run."""

from types import MappingProxyType
from typing import Any

from ..agents._agent import Agent, BaseAgent, toolbox_of
from ..agents._composed import Workflow
from ..agents._place import context_fields
from ..agents._plans import plan_stored
from ..agents._toolbox import Bound
from ..records._errors import RunIncompatible
from ..records._history import History
from ..records._record import RunRow
from ..records._status import RESUMABLE
from ..tools._context import RunContext, State
from ._family import Delegate, agents_under
from ._link import Link
from ._reads import snapshot
from ._rows import children
from ._worker import Worker


def agent_of(root: BaseAgent, row: RunRow) -> BaseAgent:
    for agent in agents_under(root):
        if agent.name == row.agent:
            return agent
    raise RunIncompatible(
        f"run {row.id} belongs to the agent {row.agent}, and this runner has {root.name}: "
        "resume it with the code that began it, or abort it",
        run_id=row.id,
    )


async def check_calls(
    worker: Worker, link: Link, root: BaseAgent, row: RunRow, history: History, deps: Any
) -> None:
    """Raise `RunIncompatible` unless the unfinished calls can be made, in known children too."""
    # What a workflow has run without listing it is checked when it is run again.
    unlisted = any(isinstance(agent, Workflow) for agent in root._family())
    for step in history.steps.values():
        if step.ended is None and not unlisted and root._find(step.author) is None:
            raise _lacks(row, step.author)
    delegates = {}
    for lane in history.lanes.values():
        lineage = root._find(lane.speaker)
        if not (calls := lane.unfinished_calls) or (lineage is None and unlisted):
            continue
        if lineage is None or not isinstance(agent := lineage[-1], Agent):
            raise _lacks(row, lane.speaker)
        toolbox = toolbox_of(lineage)
        if agent._toolsets:
            state = MappingProxyType(State(lane.state, row.shared))
            ctx = RunContext(**context_fields(row, agent, lane, state, deps))
            toolbox = await toolbox.plus(agent._toolsets, ctx, toolbox)
        for call in calls:
            asks = call.id in lane.blocked and call.id in lane.questions
            if asks or call.id in lane.jobs.halted:
                continue
            plan = plan_stored(toolbox, call, lane, history, row.id)
            if isinstance(plan, Bound) and isinstance(plan.tool, Delegate):
                delegates[call.id] = plan.tool.agent
    if not delegates:
        return
    unfinished = await link.read(
        lambda tx: [snapshot(tx, child.id) for child in children(tx, row, ("running", *RESUMABLE))]
    )
    for child in unfinished:
        if delegate := delegates.get(child.row.parent_call_id or ""):
            async with worker.parts_of(delegate):
                child_agent, events = agent_of(delegate, child.row), child.events
                await check_calls(worker, link, child_agent, child.row, History(events), deps)


def _lacks(row: RunRow, agent: str) -> RunIncompatible:
    return RunIncompatible(
        f"run {row.id} is in a step of the agent {agent}, which this code lacks: resume it with "
        "the code that began it, or abort it",
        run_id=row.id,
    )
