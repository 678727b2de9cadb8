"""Becoming a run's owner. Each function runs inside one store transaction."""

import time
from typing import NamedTuple

from ..records._errors import RunBusy, SessionBusy
from ..records._events import Event, UserMessage
from ..records._history import change_of
from ..records._limits import MAX_IDLE_RECOVERIES
from ..records._record import Receipt, RunRow
from ..records._state import is_shared
from ..records._status import FINAL, LIVE, is_handed_over
from ..records._writes import Ending, with_events
from ..stopping._reasons import Abort, LeaseLost
from ..stores._store import Transaction
from ._reads import in_session, needs_recovery, receipts, session_events
from ._transactions import (
    Fenced,
    ancestors,
    children,
    existing,
    finish,
    is_owned,
    request_stop,
    take_away,
)


class Caller(NamedTuple):
    """The tool call under which a run is claimed."""

    run_id: str
    owner: str
    call_id: str


class Claim(NamedTuple):
    # The run as the claimant read it, or for a new run as it is to be.
    row: RunRow
    message: UserMessage | None
    owner: str
    lease: float
    caller: Caller | None
    recovering: bool


class Claimed(NamedTuple):
    """The run after a claim. It has no owner if nothing was left to run."""

    row: RunRow
    receipts: list[Receipt]
    # For a new run: the session's earlier events, and its own first one.
    earlier: list[Event]
    events: list[Event]


def claim(tx: Transaction, wanted: Claim) -> Claimed | None:
    """Take the run, or return None if it has moved on since the claimant read it."""
    if wanted.caller is not None:
        parent = tx.run(wanted.caller.run_id)
        if parent is not None and parent.owner != wanted.caller.owner:
            raise Fenced
    row = tx.run(wanted.row.id)
    if (row.last_seq if row else 0) != wanted.row.last_seq:
        return None
    return _create(tx, wanted) if row is None else _take_over(tx, row, wanted)


def check_free(row: RunRow, caller: Caller | None, *, owned: bool) -> None:
    """Raise `RunBusy` for an owned run, unless the claimant is the call that it belongs to."""
    if owned and (caller is None or caller.call_id != row.parent_call_id):
        raise RunBusy(
            f"run {row.id} is {row.status} under a live owner: follow it with runner.events(), "
            "or stop it first",
            run_id=row.id,
        )


def _create(tx: Transaction, wanted: Claim) -> Claimed:
    row, message = wanted.row, wanted.message
    assert message is not None
    _clear_session(tx, row, wanted.lease)
    earlier = session_events(tx, row.session)
    row, events = with_events(row, [message], time.time())
    tx.add_events(row.id, events)
    tx.change_shared(row.app, row.user, change_of(message).only(is_shared))
    return Claimed(_own(tx, row, wanted, calls_open=False), [], earlier, events)


def _clear_session(tx: Transaction, new: RunRow, lease: float) -> None:
    latest = next(tx.runs(in_session(new.session, newest_first=True)), None)
    if latest is None:
        return
    if is_owned(tx, latest):
        raise SessionBusy(
            f"session {new.session_id!r} is busy with run {latest.id}: wait for it, or stop it",
            run_id=latest.id,
        )
    if is_handed_over(latest, owned=False):
        silent = latest.owner is not None and tx.is_alive(latest.owner)
        if tx.now() < latest.seen_at + (latest.lease if silent else 0) + lease:
            raise SessionBusy(
                f"session {new.session_id!r} is busy with run {latest.id}, which waits for "
                f"another worker: resume or abort that run, or try again in {lease:g} s",
                run_id=latest.id,
            )
    request_stop(tx, latest, Abort("a new message came in its session"))


def _take_over(tx: Transaction, row: RunRow, wanted: Claim) -> Claimed:
    check_free(row, wanted.caller, owned=is_owned(tx, row))
    if wanted.recovering and not needs_recovery(tx, row):
        raise RunBusy(f"run {row.id} no longer waits for a worker", run_id=row.id)
    for ancestor in ancestors(tx, row):
        if ancestor.status == "stopping" and not is_owned(tx, ancestor):
            take_away(tx, ancestor, LeaseLost())
    row = existing(tx, row.id)
    if row.status in LIVE:
        row = take_away(tx, row, LeaseLost())
    if row.status not in FINAL:
        row = _count_recovery(tx, row) if wanted.recovering else row._replace(recoveries=0)
        if row.recoveries > MAX_IDLE_RECOVERIES:
            error = (
                f"it was recovered {MAX_IDLE_RECOVERIES} times with no progress: "
                "find what stops its workers, then resume it"
            )
            row = finish(tx, row, Ending(error=error)).row
        else:
            row = _own(tx, row, wanted, calls_open=any(call.open for call in tx.calls(row.id)))
    return Claimed(row, receipts(tx, row), [], [])


def _count_recovery(tx: Transaction, row: RunRow) -> RunRow:
    progress = _progress(tx, row)
    earlier = row.recoveries if progress == row.recovered_at else 0
    return row._replace(recovered_at=progress, recoveries=earlier + 1)


def _progress(tx: Transaction, row: RunRow) -> int:
    return row.progress + sum(_progress(tx, child) for child in children(tx, row))


def _own(tx: Transaction, row: RunRow, wanted: Claim, *, calls_open: bool) -> RunRow:
    row = row._replace(
        status="running",
        reason=None,
        error=None,
        owner=wanted.owner,
        lease=wanted.lease,
        seen_at=tx.now(),
        updated_at=time.time(),
        shared=row.shared if calls_open else tx.shared(row.app, row.user),
    )
    tx.put_run(row)
    return row
