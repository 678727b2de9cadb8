"""The status table: how a stored run reads, and what may be done to it.

`owned` says whether the row's owner is alive and within its lease.

                       resume      stop(Abort)         a new message in its session
    running, stopping  RunBusy     the owner stops it  SessionBusy
    detached, failed   continues   seals it            aborts it, but a fresh Handover is busy
    completed, aborted nothing     nothing             starts
"""

from collections.abc import Iterable
from datetime import UTC, datetime

from ..stopping._reasons import Abort, Detach, Handover, LeaseLost, StopReason, stronger
from ._receipts import without_owner
from ._record import Receipt, RunRecord, RunRow, Status

LIVE: tuple[Status, ...] = ("running", "stopping")
RESUMABLE: tuple[Status, ...] = ("detached", "failed")
FINAL: tuple[Status, ...] = ("completed", "aborted")
STATUSES = LIVE + RESUMABLE + FINAL

# Subclasses come before their bases.
BUILT_IN_REASONS: tuple[type[StopReason], ...] = (Abort, LeaseLost, Handover, Detach)


def built_in(reason: StopReason) -> StopReason:
    """Return `reason` as it is stored: its nearest built-in class, with its message."""
    kind = next((kind for kind in BUILT_IN_REASONS if isinstance(reason, kind)), Detach)
    return kind(str(reason.message))


def as_read(row: RunRow, *, owned: bool) -> RunRow:
    """Return the row as it reads: a running run without an owner is detached."""
    if row.status == "running" and not owned:
        return row._replace(status="detached", reason=stronger(row.reason, LeaseLost()))
    return row


def is_handed_over(row: RunRow, *, owned: bool) -> bool:
    row = as_read(row, owned=owned)
    return row.status == "detached" and isinstance(row.reason, Handover)


def to_record(row: RunRow, receipts: Iterable[Receipt], *, owned: bool) -> RunRecord:
    row = as_read(row, owned=owned)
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
        output=row.text if row.status == "completed" else None,
        error=row.error,
        reason=row.reason,
        receipts=tuple(receipts if owned else map(without_owner, receipts)),
        usage=row.usage,
        created_at=datetime.fromtimestamp(row.created_at, UTC),
        updated_at=datetime.fromtimestamp(row.updated_at, UTC),
    )
