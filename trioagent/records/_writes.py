"""What each write makes of a run's row, and what a stop writes."""

from collections.abc import Sequence
from typing import NamedTuple

import attrs

from ..stopping._reasons import Abort, Rollback, StopReason, strength, stronger
from ._events import Event, ModelMessage, RunEnded, ToolResult
from ._receipts import effect_of, outcome_of, without_owner
from ._record import CallRow, HandlerStatus, RunRow, Status, Usage
from ._state import NO_CHANGE, Change
from ._status import built_in


class Handled(NamedTuple):
    """What came of the abort handler."""

    status: HandlerStatus
    change: Change = NO_CHANGE


class Ending(NamedTuple):
    """How an owner would end its run: `reason` for a stop, `error` for a failure, or neither."""

    reason: StopReason | None = None
    error: str | None = None
    handled: Handled | None = None


def with_events(
    row: RunRow, events: Sequence[Event], now: float, *, model_calls: int = 0
) -> tuple[RunRow, list[Event]]:
    """Number `events`, and return them with the row that they lead to."""
    seq, progress, text, reasoning = row.last_seq, row.progress, row.text, row.reasoning
    usage = _add(row.usage, Usage(), model_calls) if model_calls else row.usage
    numbered = []
    for event in events:
        seq += 1
        numbered.append(attrs.evolve(event, seq=seq, timestamp=now))
        if isinstance(event, ModelMessage):
            text, reasoning, usage = event.text, event.reasoning, _add(usage, event.usage, 0)
            progress += not event.interrupted
        elif isinstance(event, ToolResult):
            progress += 1
    row = row._replace(
        last_seq=seq, progress=progress, text=text, reasoning=reasoning, usage=usage, updated_at=now
    )
    return row, numbered


def with_stop_request(row: RunRow, reason: StopReason) -> RunRow:
    """Return the row of a live run that has been asked to stop."""
    if strength(reason) <= strength(row.reason):
        return row
    if not isinstance(reason, Abort):
        return row._replace(reason=built_in(reason))
    return row._replace(
        reason=built_in(reason), status="stopping", spare_handler=not reason.run_handler
    )


def conclude(
    row: RunRow, unfinished: Sequence[CallRow], ending: Ending
) -> tuple[RunRow, list[Event], list[CallRow]]:
    """Return the row, the last events and the receipts with which a run comes to rest.

    A stored Abort beats everything, also an answer whose owner had not yet heard of it. A run
    whose abort handler is due is sealed, but stays `stopping`, to be concluded once more.
    """
    own = ending.reason and built_in(ending.reason)
    # An owner stores its Abort at once, so one that is stored already came first.
    reason = stronger(row.reason, own) if row.status == "stopping" else stronger(own, row.reason)
    handler, change = ending.handled or (row.handler, NO_CHANGE)
    status: Status
    if isinstance(reason, Rollback):
        status, change = "rolled_back", NO_CHANGE
        handler = "skipped" if handler == "due" else handler
    elif isinstance(reason, Abort):
        handler = handler or ("due" if _wants_handler(row, ending.reason) else None)
        status = "stopping" if handler == "due" else "aborted"
    elif ending.error is not None:
        status, reason = "failed", None
    elif ending.reason is None:
        status, reason = "completed", None
    else:
        status = "detached"

    calls = [CallRow(without_owner(call.receipt), call.phase) for call in unfinished]
    events: list[Event] = []
    if isinstance(reason, Abort):
        # Results first: a report waits for the round that it interrupts.
        events += [_seal(row, call) for call in sorted(calls, key=lambda c: c.phase != "open")]
        calls = [CallRow(call.receipt, "closed") for call in calls]
    if status != "stopping":
        events.append(
            RunEnded(
                run_id=row.id,
                author=row.agent,
                status=status,
                reason=reason,
                state_delta=dict(change.delta),
            )
        )
    row = row._replace(
        status=status,
        reason=reason,
        error=ending.error or row.error,
        handler=handler,
        owner=row.owner if status == "stopping" else None,
        shared=row.shared if any(call.phase == "open" for call in calls) else {},
    )
    return row, events, calls


def _wants_handler(row: RunRow, reason: StopReason | None) -> bool:
    spared = row.spare_handler or (isinstance(reason, Abort) and not reason.run_handler)
    # A run that never had its turn has done nothing, and the session's state is not its own.
    return row.has_handler and row.turn > 0 and not spared


def _seal(row: RunRow, call: CallRow) -> Event:
    text = f"Invocation was aborted by client. {effect_of(call.receipt)}"
    return outcome_of(row, call, text, "INVOCATION_ABORTED")


def _add(total: Usage, more: Usage, model_calls: int) -> Usage:
    if not model_calls and more.input_tokens is None and more.output_tokens is None:
        return total
    return Usage(
        input_tokens=_sum(total.input_tokens, more.input_tokens),
        output_tokens=_sum(total.output_tokens, more.output_tokens),
        model_calls=total.model_calls + model_calls,
    )


def _sum(total: int | None, more: int | None) -> int | None:
    return total if more is None else (total or 0) + more
