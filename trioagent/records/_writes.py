"""What each write makes of a run's row, and what a stop writes."""

from collections.abc import Sequence
from typing import NamedTuple

import attrs

from ..stopping._reasons import Abort, StopReason, stronger
from ._events import Event, ModelMessage, RunEnded, ToolResult
from ._receipts import effect_of, error_result, without_owner
from ._record import CallRow, Receipt, RunRow, Status, Usage
from ._status import built_in


class Ending(NamedTuple):
    """How an owner would end its run: `reason` for a stop, `error` for a failure, or neither."""

    reason: StopReason | None = None
    error: str | None = None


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
    """Return the row of an owned run that has been asked to stop."""
    winner = stronger(row.reason, built_in(reason))
    return row._replace(
        reason=winner, status="stopping" if isinstance(winner, Abort) else "running"
    )


def conclude(
    row: RunRow, open_receipts: Sequence[Receipt], ending: Ending
) -> tuple[RunRow, list[Event], list[CallRow]]:
    """Return the row, the last events and the receipts with which a run comes to rest.

    A stored Abort beats everything, also an answer whose owner had not yet heard of it.
    """
    reason = stronger(ending.reason and built_in(ending.reason), row.reason)
    status: Status
    if isinstance(reason, Abort):
        status = "aborted"
    elif ending.error is not None:
        status, reason = "failed", None
    elif ending.reason is None:
        status, reason = "completed", None
    else:
        status = "detached"

    sealed = status == "aborted"
    receipts = [without_owner(receipt) for receipt in open_receipts]
    events: list[Event] = [_seal(row, receipt) for receipt in receipts] if sealed else []
    events.append(RunEnded(run_id=row.id, author=row.agent, status=status, reason=reason))
    row = row._replace(
        status=status,
        reason=reason,
        error=ending.error or row.error,
        owner=None,
        shared=row.shared if receipts and not sealed else {},
    )
    return row, events, [CallRow(receipt, open=not sealed) for receipt in receipts]


def _seal(row: RunRow, receipt: Receipt) -> ToolResult:
    text = f"Invocation was aborted by client. {effect_of(receipt)}"
    return error_result(row, receipt, "INVOCATION_ABORTED", text)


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
