"""Making the calls of one model message, side by side.

Each call gets an attempt, a question, or a result at once, as its plan says. All of that is queued
with no `await` in between, so it is one transaction with the model's message. Only then are the
attempts started. A call that cannot begin yet is stored as "not_started". It may lack room under
`max_parallel_calls`, be left for the next worker, or be a transfer (`_transfers.py`).
"""

import math
from collections.abc import Sequence

import attrs
import trio

from ..agents._transfer import TransferToAgent
from ..records._calls import CallRow, Receipt, may_have_started, outcome_of, possible_effect
from ..records._events import Question
from ..records._parts import ToolCall
from ..records._stand_ins import with_cap
from ..records._state import NO_CHANGE
from ..tools._tool import Tool
from ._attempt import Attempt, Invoke, attempts_in
from ._child_runs import abort_earlier_children
from ._lost_writes import log_lost_writes
from ._step import Step
from ._tool_hooks import HookedAttempt
from ._toolbox import Plan, ReadyCall, SkippedCall, Toolbox, needs_confirmation
from ._transfers import held_back_transfers, is_held_back, plan_transfer
from ._undoing import end_call_with_effects, is_undoing

_STOPPED = "The model stopped the call"


async def mark_confirmations(step: Step, calls: Sequence[ToolCall], plans: list[Plan]) -> None:
    """Mark in `plans` the calls that must be confirmed before they are made.

    A call that has been started or asked about before is not marked. But a yes holds only for the
    arguments that were shown. If this code would make the call with others, as when a default has
    changed, it asks again.
    """
    journal, questions = step.run.journal, step.run.journal.history.questions
    for index, (call, plan) in enumerate(zip(calls, plans, strict=True)):
        if not isinstance(plan, ReadyCall):
            continue
        if (confirmed := questions.confirmed.get(call.id)) is not None:
            if confirmed.full_args not in (None, plan.tool._full_args(call.args)):
                plans[index] = plan._replace(asks_first=True)
        elif plan.tool.confirm is not False:
            receipt = journal.receipts.get(call.id)
            started = receipt is not None and may_have_started(receipt)
            if call.kind == "plain" and not (started or call.id in questions.ended):
                asks_first = await needs_confirmation(plan.tool, call, step.run_context())
                plans[index] = plan._replace(asks_first=asks_first)
                step.check_not_stopping()


async def plan_stored_calls(step: Step, toolbox: Toolbox, calls: Sequence[ToolCall]) -> list[Plan]:
    """Plan calls that a stop has left open, or whose waits have ended."""
    questions = step.run.journal.history.questions
    plans = [toolbox.plan_stored(call, questions, step.run.id) for call in calls]
    await mark_confirmations(step, calls, plans)
    return plans


def calls_to_make(step: Step) -> list[ToolCall]:
    """Return the unfinished calls that are not running, waiting or being undone."""
    run = step.run
    return [
        call
        for call in step.conversation.unfinished_calls
        if not (call.id in run.work or _waits(step, call) or is_undoing(run, call.id))
    ]


async def make_calls(
    step: Step, toolbox: Toolbox, calls: Sequence[ToolCall], plans: Sequence[Plan]
) -> None:
    """Make calls, and return once each has a stored result or waits. Background calls go on.

    A call whose wait ends meanwhile is made again at once, beside those that are still running.
    """
    held_back = held_back_transfers(step)  # An earlier pass over this round may have left some.
    attempts = await _start_calls(step, calls, plans)
    calls = [*held_back, *calls]
    while woken := await _wait_for_results(step, calls):
        attempts += await _start_calls(step, woken, await plan_stored_calls(step, toolbox, woken))
        calls = list({call.id: call for call in (*calls, *woken)}.values())
    if writers := [a for a in attempts if a.temp_change is not NO_CHANGE and not a.background]:
        named = ((f"the tool {a.call.name} (call {a.key})", a.temp_change) for a in writers)
        log_lost_writes(step.run.id, named)
        for attempt in writers:
            attempt.temp_change.apply_to(step.run.temp)


async def _start_calls(
    step: Step, calls: Sequence[ToolCall], plans: Sequence[Plan]
) -> list[Attempt]:
    journal, kind = step.run.journal, HookedAttempt if step.has_hooks else Attempt
    attempts: list[Attempt] = []
    without_room: list[tuple[ToolCall, Tool, Invoke, CallRow]] = []
    room = room_for_calls(step)
    for call, plan in zip(calls, plans, strict=True):
        row = _row_before(step, call)
        if (ready := _ready_or_dealt_with(step, call, plan, row, calls)) is None:
            continue
        if (room > 0 or row.phase == "background") and not step.run.winding_down:
            attempts.append(kind(step, call, ready.tool, ready.invoke, row))
            room -= row.phase != "background"
        else:
            journal.put_call(row)
            without_room.append((call, ready.tool, ready.invoke, row))
    await _store_and_start(step, attempts)

    while without_room and not step.run.winding_down:
        step.check_not_stopping()
        if (count := int(min(room_for_calls(step), len(without_room)))) > 0:
            attempts += (more := [kind(step, *each) for each in without_room[:count]])
            del without_room[:count]
            await _store_and_start(step, more)
        else:
            await journal.changed()
    return attempts


def _waits(step: Step, call: ToolCall) -> bool:
    """Return whether a call waits for an answer, for a deadline, or for the calls after it."""
    return call.id in step.run.journal.history.questions.waiting or is_held_back(step, call)


def halt_background_calls(step: Step) -> bool:
    """Stop the background calls that are marked as halted. Return whether that queued a write."""
    run, background, queued = step.run, step.conversation.background, False
    for call_id in () if step.stopping else background.halted:
        if isinstance(attempt := run.work.get(call_id), Attempt):
            attempt.halt("TOOL_STOPPED", _STOPPED)
        elif (idle := background.live.get(call_id)) and not is_undoing(run, call_id):
            # It has no attempt, because it waits for an answer or was cut off by a stop.
            _skip(step, _row_before(step, idle.call), SkippedCall(_STOPPED, "TOOL_STOPPED"))
            queued = True
    return queued


async def _store_and_start(step: Step, attempts: Sequence[Attempt]) -> None:
    journal = step.run.journal
    try:
        await journal.stored()
        if step.conversation.background.halted and halt_background_calls(step):
            await journal.stored()
    finally:
        # They are started even under a stop. Each then finds that it must not enter its tool, and
        # takes its "running" receipt back.
        for attempt in attempts:
            attempt.start()


async def _wait_for_results(step: Step, calls: Sequence[ToolCall]) -> list[ToolCall]:
    """Wait until each call has its result or waits, or else return the calls that have woken."""
    run, journal, conversation, waited = step.run, step.run.journal, step.conversation, False
    questions = journal.history.questions
    for call in reversed(calls):  # A transfer is looked at once the calls after it have ended.
        while conversation.is_open(call.id) and not _waits(step, call):
            if run.winding_down and call.id not in run.work and journal.idle:
                break  # It is left for the next worker.
            # A call can go on once its wait has ended, and a transfer once the later calls have.
            may_wake = questions.wakings or call.name == TransferToAgent.NAME
            # Until the journal is idle, a call whose attempt has just ended still looks open, and
            # would be taken for one that has woken.
            may_start = may_wake and journal.idle and not (step.stopping or run.winding_down)
            if may_start and (woken := calls_to_make(step)):
                return woken
            waited = True
            await journal.changed()
    if not waited:
        # This lets background tools be entered, and is the checkpoint that each round needs.
        await trio.lowlevel.cancel_shielded_checkpoint()
    return []


def room_for_calls(step: Step) -> float:
    """Return how many more calls `max_parallel_calls` lets the run make at once."""
    if (most := step.run.settings.max_parallel_calls) is None:
        return math.inf
    return most - sum(attempt.takes_room for attempt in attempts_in(step.run))


def _row_before(step: Step, call: ToolCall) -> CallRow:
    """Return a call's row before its next attempt. For a new background call, queue its result."""
    journal = step.run.journal
    known = journal.receipts.get(call.id)
    receipt = known or Receipt(call_id=call.id, tool=call.name, status="not_started")
    row = CallRow(receipt, "open", step.agent.name, step.branch)
    if call.kind != "background":
        return row
    if known is None:
        journal.add(outcome_of(step.run.id, row, {"status": "started"}))
    return row._replace(phase="background")


def _ready_or_dealt_with(
    step: Step, call: ToolCall, plan: Plan, row: CallRow, calls: Sequence[ToolCall]
) -> ReadyCall | None:
    """Return the plan of a call that is to be made now.

    For any other call, queue its result, its question or its receipt, and return None.
    """
    journal, receipt = step.run.journal, row.receipt
    if isinstance(plan, SkippedCall):
        _skip(step, row, plan)
    elif plan.asks_first:
        earlier = journal.history.questions.ended.get(call.id)
        asked = step.event(
            Question,
            call_id=call.id,
            tool=call.name,
            args=call.args,
            kind="confirm",
            attempt=earlier.wait.attempt + 1 if earlier else 0,
            full_args=plan.tool._full_args(call.args),
            timeout=plan.tool.confirm_timeout,
        )
        journal.add(asked)
        journal.put_call(row)
    elif type(plan.tool) is TransferToAgent:
        if (ready := plan_transfer(step, call, plan, calls)) is None:
            journal.put_call(row)
        return ready
    elif plan.tool.replay or receipt.status == "deferred" or not may_have_started(receipt):
        return plan
    else:
        text = f"The call was interrupted, and must not be repeated. {possible_effect(receipt)}"
        _skip(step, row, SkippedCall(text, "CALL_INTERRUPTED"))
    return None


def _skip(step: Step, row: CallRow, plan: SkippedCall) -> None:
    """Queue the outcome of a call that gets no attempt, and end what earlier ones have started."""
    run = step.run
    if plan.code is None:  # The answer to a `Deferred` completes its call.
        row = row._replace(receipt=attrs.evolve(row.receipt, status="completed"))
    outcome = with_cap(outcome_of(run.id, row, plan.value, plan.code, plan.change), plan.max_chars)
    if run.may_have_effects and row.receipt.call_id in run.journal.receipts:
        end_call_with_effects(step, row, outcome, has_failed=plan.code is not None)
    else:
        run.journal.add(outcome)
        run.journal.put_call(row._replace(phase="closed"))
    abort_earlier_children(run, row.receipt)
