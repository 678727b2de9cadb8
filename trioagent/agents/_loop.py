"""The model-and-tools loop: one turn of one agent.

Each move follows from the stored history, so a fresh turn is a resumed one with no events yet.

A write need not let other tasks run, and nor need a model or a hook. So each way round a loop, here
and over steps, passes a checkpoint of its own.
"""

from collections.abc import Sequence

import trio

from ..records._errors import InvalidOutput
from ..records._events import Correction
from ..records._lane import Lane
from ..records._parts import ToolCall
from ._agent import Agent, toolbox_of
from ._asking import ask, compact
from ._calls import halt_jobs, make_calls
from ._host import Paused
from ._output import Misfit
from ._place import Place
from ._plans import add_confirmations, plan_stored


async def converse(place: Place, agent: Agent, *, may_leave_queued: bool) -> bool:
    """Go on until the agent has had its last word and none of its tools is live.

    A round is two commits: the model's message, and its results. If the last answer is left
    queued, to be stored with the run's end, this returns True.
    """
    host, lane = place.host, place.lane
    log = host.log
    toolbox = fixed = toolbox_of(place.lineage)

    while True:
        calls: Sequence[ToolCall] = await _wait_for_a_move(place, lane)
        if not calls and lane.answered:
            if _fits(place, agent):
                return False
            continue
        if agent._toolsets:
            toolbox = await fixed.plus(agent._toolsets, place.run_context(), toolbox)
            place.check()
        if calls:
            plans = [plan_stored(toolbox, call, lane, log.history, log.row.id) for call in calls]
            await add_confirmations(place, calls, plans)
            await make_calls(place, calls, plans)
            continue

        if agent.compaction is not None:
            await compact(place, agent, agent.compaction)
        message = await ask(place, agent, toolbox)
        if calls := message.calls:
            # Refusals and questions are stored with their message. An open call is thus one that
            # the code once accepted, and a resume that cannot make it can blame the code.
            plans = list(map(toolbox.bind, calls))
            await add_confirmations(place, calls, plans)
            log.add(message := toolbox.classify(message, plans))
            await make_calls(place, message.calls, plans)
            continue
        nothing_new = log.idle and log.row.last_seq == message.reply_to
        log.add(message)
        plain = not (host.attempts or lane.blocked or message.actions.transfer)
        if may_leave_queued and nothing_new and plain:
            return True
        await trio.lowlevel.cancel_shielded_checkpoint()


async def _wait_for_a_move(place: Place, lane: Lane) -> list[ToolCall]:
    """Return the stored calls to make now; or none, once the model is to be asked or is done."""
    host = place.host
    while True:
        live = [attempt for attempt in host.attempts.values() if attempt.branch == place.branch]
        if live and any(attempt.closed for attempt in live):  # Cleanups are running.
            await host.changed()
            continue
        for attempt in live:
            attempt.report()
        await place.stored()
        if lane.jobs.halted and halt_jobs(place):
            continue
        if lane.open_count or lane.jobs.live:
            taken = host.attempts.keys() | lane.blocked
            if calls := [call for call in lane.unfinished_calls if call.id not in taken]:
                return calls
            if lane.open_count:
                raise Paused
        if not lane.answered:
            return []
        if not (live := [attempt for attempt in live if attempt.call_id in host.attempts]):
            if lane.blocked:
                raise Paused
            return []
        if not any(attempt.has_news for attempt in live):
            await host.changed()


def _fits(place: Place, agent: Agent) -> bool:
    """Whether the answer is of the agent's type. If not, the model is told why."""
    turn = place.lane.turn
    if agent._output is None or turn.answer is None:
        return True
    try:
        agent._output.parse(turn.answer.text)
    except Misfit as misfit:
        text = f"Your answer does not fit the schema: {misfit}. Give it again, as JSON alone."
        place.host.log.add(place.event(Correction, text=text))
        if turn.corrections >= agent.output_retries:
            raise InvalidOutput(
                f"the answer of {agent.name} did not fit its output_type in "
                f"{turn.corrections + 1} tries ({misfit}): resume the run to ask again"
            ) from None
        return False
    return True
