"""Becoming a run's owner. Each function runs inside one store transaction."""

import time
from typing import NamedTuple

from ..records._errors import RunBusy
from ..records._events import Answer, Event, UserMessage
from ..records._limits import MAX_IDLE_RECOVERIES
from ..records._record import Receipt, RunRow
from ..records._status import FINAL, LIVE, is_handed_over
from ..records._writes import Ending, with_events
from ..stopping._reasons import LeaseLost
from ..stores._store import Transaction
from ._endings import Handles, finish, take_away
from ._reads import descendants, receipts
from ._rows import Fenced, ancestors, existing, is_owned
from ._turns import Seat, take_turn


class Caller(NamedTuple):
    """The tool call under which a run is claimed."""

    run_id: str
    owner: str
    call_id: str
    # Whether its run is in the store of the run that is claimed.
    same_store: bool


class Claim(NamedTuple):
    # The run as the claimant read it, or for a new run as it is to be.
    row: RunRow
    message: UserMessage | None
    answers: list[Answer]
    owner: str
    lease: float
    caller: Caller | None
    recovering: bool
    handles: Handles


class Claimed(NamedTuple):
    """The run after a claim. It has no owner if nothing was left to run."""

    row: RunRow
    receipts: list[Receipt]
    # What the claim has stored, and for a new run whether it has its turn.
    events: list[Event]
    turn: Seat | None


def claim(tx: Transaction, wanted: Claim) -> Claimed | None:
    """Take the run, or return None if it has moved on since the claimant read it."""
    if wanted.caller is not None:
        parent = tx.run(wanted.caller.run_id)
        lost = wanted.caller.same_store if parent is None else parent.owner != wanted.caller.owner
        if lost:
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


def claim_handler(tx: Transaction, run_id: str, owner: str, lease: float) -> bool:
    """Take a sealed run in order to run its abort handler, unless someone else has."""
    row = existing(tx, run_id)
    if row.handler != "due" or is_owned(tx, row):
        return False
    tx.put_run(row._replace(owner=owner, lease=lease, seen_at=tx.now()))
    return True


def _create(tx: Transaction, wanted: Claim) -> Claimed:
    assert wanted.message is not None
    events: list[Event] = [wanted.message]
    row = with_events(wanted.row, events, time.time())
    tx.add_events(row.id, events)
    row, turn = take_turn(tx, _owned(tx, row, wanted), events, wanted.handles)
    # Having been let in, it waits for whatever is still ahead, such as an abort handler.
    row = row._replace(busy="queue") if row.busy == "reject" and not row.turn else row
    tx.put_run(row)
    return Claimed(row, [], events, turn)


def _take_over(tx: Transaction, row: RunRow, wanted: Claim) -> Claimed | None:
    owned = is_owned(tx, row)
    check_free(row, wanted.caller, owned=owned)
    if wanted.recovering and not is_handed_over(row, owned=owned):
        raise RunBusy(f"run {row.id} no longer waits for a worker", run_id=row.id)
    for ancestor in ancestors(tx, row):
        if ancestor.status == "stopping" and not is_owned(tx, ancestor):
            take_away(tx, ancestor, LeaseLost())
    row = existing(tx, row.id)
    if row.status in ("stopping", *FINAL):
        return None
    if row.status in LIVE:
        row = take_away(tx, row, LeaseLost())
    row = _count_recovery(tx, row) if wanted.recovering else row._replace(recoveries=0)
    if row.recoveries > MAX_IDLE_RECOVERIES:
        error = (
            f"it was recovered {MAX_IDLE_RECOVERIES} times with no progress: "
            "find what stops its workers, then resume it"
        )
        row = finish(tx, row, Ending(error=error))[0]
        return Claimed(row, receipts(tx, row), [], None)
    if not any(call.phase == "open" for call in tx.calls(row.id)):
        row = row._replace(shared=tx.shared(row.app, row.user))
    if not row.turn:
        row = row._replace(waits_since=tx.now())
    events: list[Event] = [*wanted.answers]
    row = with_events(row, events, time.time())
    tx.add_events(row.id, events)
    tx.put_run(row := _owned(tx, row, wanted))
    return Claimed(row, receipts(tx, row), events, None)


def _count_recovery(tx: Transaction, row: RunRow) -> RunRow:
    if not row.turn:  # Waiting in a queue has taken down no worker.
        return row
    progress = sum(each.progress for each in (row, *descendants(tx, row)))
    earlier = row.recoveries if progress == row.recovered_at else 0
    return row._replace(recovered_at=progress, recoveries=earlier + 1)


def _owned(tx: Transaction, row: RunRow, wanted: Claim) -> RunRow:
    return row._replace(
        status="running" if row.turn else "queued",
        reason=None,
        error=None,
        has_handler=row.has_handler or wanted.handles(row),
        owner=wanted.owner,
        lease=wanted.lease,
        seen_at=tx.now(),
        started_at=(now := time.time()),
        updated_at=now,
    )
