"""The model-and-tools loop: one turn of one agent.

Each move follows from the stored history, so a fresh turn is a resumed one with no events yet.
"""

from ..records._errors import InvalidOutput
from ..records._events import Correction
from ._agent import Agent, toolbox_of
from ._asking import ask, compact
from ._calls import halt_jobs, make_calls
from ._host import Paused
from ._output import Misfit
from ._place import Place
from ._plans import plan_stored, with_confirmation


async def converse(place: Place, agent: Agent, *, may_leave_queued: bool) -> bool:
    """Go on until the agent has had its last word and none of its tools is live.

    A round is two commits: the model's message, and its results. If the last answer is left
    queued, to be stored with the run's end, this returns True.
    """
    host, lane, branch = place.host, place.lane, place.branch
    log, fixed = host.log, toolbox_of(place.lineage)
    toolbox = fixed

    while True:
        live = [attempt for attempt in host.attempts.values() if attempt.branch == branch]
        if live and any(attempt.closed for attempt in live):  # Cleanups are running.
            await host.changed()
            continue
        for attempt in live:
            attempt.report()
        if not log.idle:
            await host.stored()
        place.check()
        if lane.jobs.halted:
            halt_jobs(place)
        calls = [
            call
            for call in lane.unfinished_calls
            if call.id not in host.attempts
            and (call.id not in lane.blocked or call.id in lane.jobs.halted)
        ]
        if not calls and lane.open_count:
            raise Paused
        if not calls and lane.answered:
            if live := [attempt for attempt in live if attempt.call_id in host.attempts]:
                if not any(attempt.has_news for attempt in live):
                    await host.changed()
            elif lane.blocked:
                raise Paused
            elif await _fits(place, agent):
                return False
            continue

        if agent._toolsets:
            toolbox = await fixed.plus(agent._toolsets, place.run_context(), toolbox)
            place.check()
        if calls:
            plans = [plan_stored(toolbox, call, lane, log.history, log.row.id) for call in calls]
            plans = [
                await with_confirmation(place, *each) for each in zip(calls, plans, strict=True)
            ]
            place.check()
            await make_calls(place, calls, plans)
            continue
        if agent.compaction is not None:
            await compact(place, agent, agent.compaction)
        message = await ask(place, agent, toolbox)
        if calls := list(message.calls):
            # Refusals and questions are stored with their message. An open call is thus one that
            # the code once accepted, and a resume that cannot make it can blame the code.
            plans = [await with_confirmation(place, call, toolbox.bind(call)) for call in calls]
            place.check()
            log.add(message := toolbox.classify(message, plans))
            await make_calls(place, message.calls, plans)
        else:
            nothing_new = log.idle and log.row.last_seq == message.reply_to
            log.add(message)
            plain = not (host.attempts or lane.blocked or message.actions.transfer)
            if may_leave_queued and nothing_new and plain:
                return True


async def _fits(place: Place, agent: Agent) -> bool:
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
