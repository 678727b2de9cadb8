"""Making the calls of one model message, side by side."""

import math
from collections.abc import Sequence

import trio

from ..records._events import Question
from ..records._lane import Lane
from ..records._parts import ToolCall
from ..records._receipts import effect_of, may_have_started, outcome_of
from ..records._record import CallRow, Receipt
from ..records._state import NO_CHANGE
from ._attempt import Attempt
from ._place import Place
from ._toolbox import Bound, Plan, Settled

_STOPPED = "The model stopped the call"


async def make_calls(place: Place, calls: Sequence[ToolCall], plans: Sequence[Plan]) -> None:
    """Return once each call has a stored result, or waits for an answer. Background calls go on."""
    host, lane = place.host, place.lane
    attempts: list[Attempt] = []
    queue: list[tuple[ToolCall, Bound, CallRow]] = []
    room = _room(place)
    for call, plan in zip(calls, plans, strict=True):
        before = _before(place, call)
        if (bound := _sort_out(place, call, plan, before)) is None:
            continue
        if room > 0 or before.phase == "background":
            attempts.append(Attempt(place, call, bound, before))
            room -= before.phase != "background"
        else:
            host.log.put(before)
            queue.append((call, bound, before))
    await _start(place, lane, attempts)
    while queue:
        place.check()
        count = int(min(_room(place), len(queue)))
        if count > 0:
            attempts += (more := [Attempt(place, *each) for each in queue[:count]])
            del queue[:count]
            await _start(place, lane, more)
        else:
            await host.changed()
    if not lane.busy:  # Background tools are entered now, and no loop runs on without a pause.
        await trio.lowlevel.cancel_shielded_checkpoint()
    while lane.busy:
        await host.changed()
    for attempt in attempts:
        if attempt.temp_change is not NO_CHANGE and not attempt.background:
            attempt.temp_change.apply_to(host.temp)


def halt_jobs(place: Place) -> bool:
    """Stop the background calls that were told to. Return whether that has queued a write."""
    host, jobs, queued = place.host, place.lane.jobs, False
    for call_id in () if host.stopping else jobs.halted:
        if attempt := host.attempts.get(call_id):
            attempt.halt("TOOL_STOPPED", _STOPPED)
        elif job := jobs.live.get(call_id):  # It waits for an answer, or for a resume.
            _sort_out(place, job.call, Settled(_STOPPED, "TOOL_STOPPED"), _before(place, job.call))
            queued = True
    return queued


async def _start(place: Place, lane: Lane, attempts: Sequence[Attempt]) -> None:
    try:
        await place.host.stored()
        if lane.jobs.halted and halt_jobs(place):
            await place.host.stored()
    finally:
        # Also under a stop: it is an attempt's own task that finds it `not_started`.
        for attempt in attempts:
            attempt.start()


def _room(place: Place) -> float:
    if (most := place.host.max_parallel_calls) is None:
        return math.inf
    return most - sum(not attempt.background for attempt in place.host.attempts.values())


def _before(place: Place, call: ToolCall) -> CallRow:
    log = place.host.log
    known = log.receipts.get(call.id)
    receipt = known or Receipt(call_id=call.id, tool=call.name, status="not_started")
    before = CallRow(receipt, "open", place.agent.name, place.branch)
    if call.kind != "background":
        return before
    if known is None:
        log.add(outcome_of(log.row, before, {"status": "started"}))
    return before._replace(phase="background")


def _sort_out(place: Place, call: ToolCall, plan: Plan, before: CallRow) -> Bound | None:
    """Queue the question or the result of a call that is not to be made now."""
    log, receipt = place.host.log, before.receipt
    if isinstance(plan, Bound) and plan.asks:
        log.add(
            place.event(Question, call_id=call.id, tool=call.name, args=call.args, kind="confirm")
        )
        log.put(before)
        return None
    if isinstance(plan, Bound):
        if plan.tool.replay or receipt.status == "deferred" or not may_have_started(receipt):
            return plan
        text = f"The call was interrupted, and must not be repeated. {effect_of(receipt)}"
        plan = Settled(text, "CALL_INTERRUPTED")
    if plan.code is None:
        receipt = Receipt(
            call_id=call.id, tool=call.name, status="completed", attempts=receipt.attempts
        )
    log.add(outcome_of(log.row, before := before._replace(receipt=receipt), *plan))
    place.host.close_call(before, tried_before=receipt.attempts > 0, attempted=False)
    return None
