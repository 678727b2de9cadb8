"""Making the calls of one model message, side by side."""

from collections.abc import Sequence

from ..records._parts import ToolCall
from ..records._receipts import effect_of, may_have_started, outcome_of
from ..records._record import CallRow, Receipt
from ._attempt import Attempt, Bound
from ._host import Host
from ._toolbox import Refusal

STOPPED = "The model stopped the call"


async def make_calls(
    host: Host, calls: Sequence[ToolCall], plans: Sequence[Bound | Refusal]
) -> None:
    """Return once each call has a stored result. Background calls go on."""
    log = host.log
    attempts = []
    for call, plan in zip(calls, plans, strict=True):
        if attempt := _prepare(host, call, plan):
            attempts.append(attempt)
    try:
        await host.stored()
        for call_id in log.history.jobs.halted:
            if (live := host.attempts.get(call_id)) and not host.stopping:
                live.halt("TOOL_STOPPED", STOPPED)
    finally:
        # Also under a stop: it is an attempt's own task that finds it `not_started`.
        for attempt in attempts:
            attempt.start()
    while log.history.open_count:
        await host.changed()
    for attempt in attempts:
        if not attempt.background:
            attempt.temp_change.apply_to(host.temp)


def _prepare(host: Host, call: ToolCall, plan: Bound | Refusal) -> Attempt | None:
    log = host.log
    receipt = log.receipts.get(call.id)
    if receipt is None:
        receipt = Receipt(call_id=call.id, tool=call.name, status="not_started")
        if call.kind == "background":
            log.add(outcome_of(log.row, CallRow(receipt, "open"), {"status": "started"}))
    before = CallRow(receipt, "background" if call.kind == "background" else "open")
    if isinstance(plan, Bound) and not plan.tool.replay and may_have_started(receipt):
        text = f"The call was interrupted, and must not be repeated. {effect_of(receipt)}"
        plan = Refusal("CALL_INTERRUPTED", text)
    if isinstance(plan, Bound):
        return Attempt(host, plan, before)
    log.add(outcome_of(log.row, before, plan.text, plan.code))
    host.close_call(receipt, attempted=False)
    return None
