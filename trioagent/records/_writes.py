"""What each write makes of a run's row, and what a stop writes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..stopping._reasons import Abort, Rollback, StopReason, strength, stronger
from ._events import (
    AgentEnded,
    Event,
    ModelMessage,
    Question,
    RunEnded,
    Summary,
    ToolResult,
    stamp,
)
from ._questions import still_open
from ._receipts import effect_of, outcome_of, without_owner
from ._record import NO_USAGE, CallRow, HandlerStatus, RunRow, Status, Usage
from ._state import NO_CHANGE, Change
from ._status import LIVE, built_in


class Handled(NamedTuple):
    """What came of the abort handler."""

    status: HandlerStatus
    change: Change = NO_CHANGE


class Ending(NamedTuple):
    """How an owner would end its run: `reason` for a stop, `error` for a failure, or neither."""

    reason: StopReason | None = None
    error: str | None = None
    handled: Handled | None = None
    # Whether the stop is only that nothing can go on without an answer.
    waiting: bool = False
    stopped_at: float | None = None


def with_events(
    row: RunRow, events: Sequence[Event], now: float, *, model_calls: int = 0
) -> RunRow:
    """Number `events`, which are about to be stored, and return the row that they lead to."""
    seq, progress = row.last_seq, row.progress
    for event in events:
        seq += 1
        stamp(event, seq, now)
        if row.questions or type(event) is Question:
            row = row._replace(questions=still_open(row.questions, event))
        if isinstance(event, ToolResult):
            progress += 1
        elif isinstance(event, ModelMessage):
            progress += not event.interrupted
            usage, model_calls = _add(row.usage, event.usage, model_calls), 0
            row = row._replace(text=event.text, reasoning=event.reasoning, usage=usage)
        elif isinstance(event, Summary):
            row = row._replace(usage=_add(row.usage, event.usage, 0))
        elif isinstance(event, AgentEnded) and "." not in event.path:
            row = row._replace(text=event.text, output=event.output, typed_by=event._typed_by)
    if model_calls:
        row = row._replace(usage=_add(row.usage, NO_USAGE, model_calls))
    return row._replace(last_seq=seq, progress=progress, updated_at=now)


def with_shared(row: RunRow, events: Sequence[Event], shared: Mapping[str, Any]) -> RunRow:
    """Return the row with the shared keys as they are, pinned for the calls of a branch."""
    pinned = row.pinned
    for event in events:
        if event.branch and isinstance(event, ModelMessage):
            pinned = {branch: keys for branch, keys in pinned.items() if branch != event.branch}
            pinned |= {event.branch: shared} if event.calls else {}
    if shared or row.shared or pinned is not row.pinned:
        return row._replace(shared=shared, pinned=pinned)
    return row


def heard_from(row: RunRow, now: float) -> RunRow:
    """Return the row of a run whose owner has just written."""
    ran = now - row.seen_at if row.turn and now > row.seen_at else 0.0
    return row._replace(seen_at=now, seconds=row.seconds + ran)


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
    elif ending.waiting:
        status, reason = "waiting", None
    elif ending.reason is None:
        status, reason = "completed", None
    else:
        status = "detached"

    calls = [call._replace(receipt=without_owner(call.receipt)) for call in unfinished]
    events: list[Event] = []
    if isinstance(reason, Abort):
        # Results first: a report waits for the round that it interrupts.
        events += [seal(row, call) for call in sorted(calls, key=lambda c: c.phase != "open")]
        calls = [call._replace(phase="closed") for call in calls]
    if status != "stopping":
        events.append(
            RunEnded(
                run_id=row.id,
                author=row.agent,
                status=status,
                reason=reason,
                state_delta=dict(change.delta),
                started_at=(row.started_at or None) if row.status in LIVE else None,
                stopped_at=ending.stopped_at,
            )
        )
    if not any(call.phase == "open" for call in calls):
        row = row._replace(shared={}, pinned={})
    row = row._replace(
        status=status,
        reason=reason,
        error=ending.error or row.error,
        handler=handler,
        owner=row.owner if status == "stopping" else None,
    )
    return row, events, calls


def _wants_handler(row: RunRow, reason: StopReason | None) -> bool:
    spared = row.spare_handler or (isinstance(reason, Abort) and not reason.run_handler)
    # A run that never had its turn has done nothing, and the session's state is not its own.
    return row.has_handler and row.turn > 0 and not spared


def seal(row: RunRow, call: CallRow) -> Event:
    """Return the event that ends an aborted call."""
    text = f"Invocation was aborted by client. {effect_of(call.receipt)}"
    return outcome_of(row, call, text, "INVOCATION_ABORTED")


def _add(total: Usage, more: Usage, model_calls: int) -> Usage:
    return Usage(
        input_tokens=_sum(total.input_tokens, more.input_tokens),
        output_tokens=_sum(total.output_tokens, more.output_tokens),
        model_calls=total.model_calls + model_calls,
    )


def _sum(total: int | None, more: int | None) -> int | None:
    return total if more is None else (total or 0) + more
