"""Checking, before anything is written, that this code can go on with a stored run."""

from typing import Any

from ..agents._agent import Agent, load_tools
from ..agents._attempt import Bound
from ..agents._host import run_context
from ..agents._loop import rebind
from ..records._errors import RunIncompatible
from ..records._history import History
from ..records._record import RunRow
from ..records._status import RESUMABLE
from ._link import Link
from ._reads import snapshot
from ._settings import Delegate, agents_under
from ._transactions import children
from ._worker import Worker


def agent_of(root: Agent, row: RunRow) -> Agent:
    for agent in agents_under(root):
        if agent.name == row.agent:
            return agent
    raise RunIncompatible(
        f"run {row.id} belongs to the agent {row.agent}, and this runner has {root.name}: "
        "resume it with the code that began it, or abort it",
        run_id=row.id,
    )


async def check_calls(
    worker: Worker, link: Link, agent: Agent, row: RunRow, history: History, deps: Any
) -> None:
    """Raise `RunIncompatible` unless the unfinished calls can be made, in known children too."""
    if not (calls := history.unfinished_calls):
        return
    toolbox = await load_tools(agent, lambda: run_context(row, history, {}, deps), None)
    delegates = {}
    for call in calls:
        plan = rebind(toolbox, call, history, row.id)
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
