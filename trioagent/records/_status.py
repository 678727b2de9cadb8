"""The status table: how a stored run reads, and what may be done to it.

`owned` says whether the row's owner is alive and within its lease.

               resume     stop(Abort)         a new message in its session
    LIVE       RunBusy    the owner stops it  the busy policy
    RESUMABLE  continues  seals it            aborts it, but `waiting` or a fresh Handover is busy
    FINAL      nothing    nothing             starts
"""

import copy
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import ClassVar

import attrs

from ..stopping._reasons import (
    Abort,
    Detach,
    Handover,
    LeaseLost,
    OverBudget,
    Rollback,
    StopReason,
    stronger,
)
from ._receipts import without_owner
from ._record import Receipt, RunRecord, RunRow, Status
from ._values import copy_json

LIVE: tuple[Status, ...] = ("queued", "running", "stopping")
RESUMABLE: tuple[Status, ...] = ("waiting", "detached", "failed")
FINAL: tuple[Status, ...] = ("completed", "aborted", "rolled_back")
STATUSES = LIVE + RESUMABLE + FINAL

# Subclasses come before their bases.
BUILT_IN_REASONS: tuple[type[StopReason], ...] = (
    Rollback,
    Abort,
    LeaseLost,
    Handover,
    OverBudget,
    Detach,
)


def built_in(reason: StopReason) -> StopReason:
    """Return `reason` as it is stored: its nearest built-in class, with its message."""
    kind = next((kind for kind in BUILT_IN_REASONS if isinstance(reason, kind)), Detach)
    return kind(str(reason.message))


@attrs.frozen
class _InheritedAbort(Abort):
    run_handler: ClassVar[bool] = False


def inherited(reason: StopReason) -> StopReason:
    """Return `reason` as a descendant stores it: the handler is for the outermost run alone."""
    if isinstance(reason, Abort) and reason.run_handler:
        return _InheritedAbort(reason.message)
    return reason


def can_be_stopped(status: Status, reason: StopReason | None) -> bool:
    """Whether `reason` may still do something to a run: a Rollback undoes even a finished one."""
    return status != "rolled_back" if isinstance(reason, Rollback) else status not in FINAL


def in_order(rows: Iterable[RunRow]) -> list[RunRow]:
    """Return those of a session's runs whose events are part of it, in the order of their turns."""
    part = [row for row in rows if row.turn and row.status != "rolled_back"]
    return sorted(part, key=lambda row: row.turn)


def as_read(row: RunRow, *, owned: bool) -> RunRow:
    """Return the row as it reads: a live run without an owner is detached, unless aborted."""
    if row.status in ("queued", "running") and not owned:
        return row._replace(status="detached", reason=stronger(row.reason, LeaseLost()))
    return row


def is_handed_over(row: RunRow, *, owned: bool) -> bool:
    row = as_read(row, owned=owned)
    return row.status == "detached" and isinstance(row.reason, Handover)


def to_record(row: RunRow, receipts: Iterable[Receipt], *, owned: bool) -> RunRecord:
    row = as_read(row, owned=owned)
    output = row.text if row.output is None else copy_json(row.output)
    return RunRecord(
        id=row.id,
        app=row.app,
        user=row.user,
        session_id=row.session_id,
        agent=row.agent,
        parent_id=row.parent_id,
        parent_call_id=row.parent_call_id,
        status=row.status,
        text=row.text,
        reasoning=row.reasoning,
        output=output if row.status == "completed" else None,
        typed_by=row.typed_by if row.status == "completed" else None,
        questions=row.questions and copy.deepcopy(row.questions),
        error=row.error,
        reason=row.reason,
        abort_handler=row.handler,
        receipts=tuple(receipts if owned else map(without_owner, receipts)),
        usage=row.usage,
        created_at=datetime.fromtimestamp(row.created_at, UTC),
        started_at=datetime.fromtimestamp(row.started_at or row.created_at, UTC),
        updated_at=datetime.fromtimestamp(row.updated_at, UTC),
    )
