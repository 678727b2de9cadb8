"""Checking, before anything is written, that this code can go on with a stored run.

A deploy may have removed an agent or a tool that a run still needs. Such a run is refused and
left exactly as it is, so that the code which began it can still resume it.
"""

from types import MappingProxyType
from typing import Any

from ..agents._agent import Agent, BaseAgent
from ..agents._composed import Workflow
from ..agents._family import Delegate, agents_under
from ..engine._lease_keeper import LeaseKeeper
from ..engine._resources import resources_open
from ..engine._settings import Settings
from ..engine._step import context_fields
from ..engine._toolbox import ReadyCall, Toolbox
from ..records._errors import RunIncompatible
from ..records._history import History
from ..records._lifecycle import RESUMABLE
from ..records._rows import RunRow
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


async def check_calls(
    settings: Settings,
    keeper: LeaseKeeper,
    root: BaseAgent,
    row: RunRow,
    history: History,
    deps: Any,
) -> None:
    """Raise `RunIncompatible` unless the unfinished calls can be made, in known children too."""
    # What a workflow has run without listing it is checked when it is run again.
    unlisted = any(isinstance(agent, Workflow) for agent in root._family())
    for step in history.steps.values():
        if step.ended is None and not unlisted and root._find(step.author) is None:
            raise _lacks(row, step.author)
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
            if call.id in history.questions.open or call.id in conversation.background.halted:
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
                await check_calls(settings, keeper, child_agent, child.row, History(events), deps)


def _lacks(row: RunRow, agent: str) -> RunIncompatible:
    return RunIncompatible(
        f"run {row.id} is in a step of the agent {agent}, which this code lacks: resume it with "
        "the code that began it, or abort it",
        run_id=row.id,
    )
