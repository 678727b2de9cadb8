"""Whose turn it is in a session.

A session's runs take turns, so that each sees the whole history of those before it. A run gets its
turn only when the one before it is final. A new message therefore finds the latest run in one of
three conditions.

- It is final, and the new run goes ahead.
- It keeps its place: it is live, it waits for answers, or it was handed over a moment ago. The new
  run's `busy` policy says whether to give up, to queue, or to abort or roll back the other.
- It was left detached or failed. The new message aborts it, whatever the policy.
"""

import itertools
from collections.abc import Collection
from typing import NamedTuple

from ..records._errors import SessionBusy
from ..records._events import Event, Question, UserMessage, change_of
from ..records._lifecycle import FINAL, with_status, with_stop_request
from ..records._record import is_handed_over
from ..records._rows import RunRow, in_order
from ..records._state import is_shared
from ..stopping._reasons import Abort, Rollback
from ..stores._store import Transaction
from ._effects import notice_after
from ._lookups import ancestors, existing, is_owned, is_silent, recent_rows, was_disrupted
from ._pasts import latest_checkpoint
from ._stops import HasHandler, request_stop

_WHY = "a new message came in its session"
_DISPLACES = {"interrupt": Abort(_WHY), "rollback": Rollback(_WHY)}


class TurnGrant(NamedTuple):
    """A run has got its turn. Its owner then reads the earlier runs, outside the write lock."""

    own_events: list[Event]
    # A new session has no history, and most runs begin one.
    may_have_past: bool


class BlockingRun(NamedTuple):
    """The run that another one has to wait for, as it was when the other asked."""

    row: RunRow
    owned: bool
    # Whether it is only in the way because its silent owner must first get a moment to come back.
    awaits_owner: bool = False


def take_turn(
    tx: Transaction,
    row: RunRow,
    own_events: list[Event],
    has_handler: HasHandler,
    waited_for: Collection[str | None] = (),
) -> tuple[RunRow, TurnGrant | BlockingRun]:
    """Give a run its turn if its `busy` policy allows. The caller stores the returned row.

    `waited_for` has the silent owners that the caller has given a moment to come back.
    """
    rows = recent_rows(tx, row.session)
    position = next((index for index, other in enumerate(rows) if other.id == row.id), len(rows))
    latest, older, newer = in_order(rows)[-1:], rows[:position], rows[position + 1 :]
    queued = [other for other in older if _is_queued(tx, other, row)]
    busy = [other for other in latest if _keeps_its_place(tx, other, row)] + queued

    # A run that waited for its own ancestor would wait for ever.
    if busy and (row.busy == "reject" or busy[0] in ancestors(tx, row)):
        raise _busy_error(tx, busy[0], row.lease)
    if busy and row.busy == "queue":
        return row, BlockingRun(busy[-1], is_owned(tx, busy[-1]))
    for other in latest:
        if other.owner not in waited_for and is_silent(tx, other):
            return row, BlockingRun(other, owned=False, awaits_owner=True)
    older_ids = {other.id for other in older}
    turns = itertools.count(max((other.turn for other in rows), default=0) + 1)
    # The latest run may be about to be rolled back, and its checkpoint with it.
    doomed = latest if row.busy == "rollback" and busy else []
    checkpoint_in = latest_checkpoint(rows, without=doomed) if rows else None
    for other in latest + queued:
        is_busy = other in busy
        if not isinstance(other.reason, Abort):
            other = other._replace(is_interrupted=True)  # This is stored only if it is stopped.
        if not is_busy:
            other = request_stop(tx, other, _DISPLACES["interrupt"], has_handler)
        elif other.id in older_ids and (other.turn or not is_owned(tx, other)):
            if not other.turn:  # It gets its turn first, so that its message is not lost.
                other = _with_turn(tx, other, tx.events(other.id, 0, 1)[0], next(turns))
                other = other._replace(checkpoint_in=checkpoint_in)
            other = request_stop(tx, other, _DISPLACES[row.busy], has_handler)
        if other.status not in FINAL:
            return row, BlockingRun(other, is_owned(tx, other))

    row = with_status(_with_turn(tx, row, own_events[0], next(turns)), "running")
    row = row._replace(
        shared=tx.shared(row.app, row.user),
        overtaken=tuple([each.id for each in older if not each.turn and each.status not in FINAL]),
        checkpoint_in=checkpoint_in,
        notice=notice_after(tx, recent_rows(tx, row.session)) if _have_effects(rows) else "",
    )
    # A newer run in the queue may be meant to displace this one. That stop is stored now, because
    # otherwise this run could do its work before the newer one had noticed that it has the turn.
    for other in newer:
        if other.busy in _DISPLACES and _is_queued(tx, other, row):
            row = with_stop_request(row, _DISPLACES[other.busy])
    return row, TurnGrant(own_events, bool(latest or queued))


def _have_effects(rows: list[RunRow]) -> bool:
    return any(row.effects_in_tree or row.notice for row in rows)


def is_still_blocking(tx: Transaction, blocking: BlockingRun, waiter: RunRow) -> bool:
    """Return whether asking for the turn again would be of no use yet."""
    row, before = existing(tx, blocking.row.id), blocking.row
    same = (row.turn, row.owner, is_owned(tx, row)) == (before.turn, before.owner, blocking.owned)
    return same and _keeps_its_place(tx, row, waiter)


def _with_turn(tx: Transaction, row: RunRow, first: Event, turn: int) -> RunRow:
    """Number the run. The shared keys that came with its message take effect only now."""
    assert isinstance(first, UserMessage)
    tx.change_shared(row.app, row.user, change_of(first).only(is_shared))
    return row._replace(turn=turn)


def _is_queued(tx: Transaction, row: RunRow, asker: RunRow) -> bool:
    return not row.turn and row.status not in FINAL and _keeps_its_place(tx, row, asker)


def _keeps_its_place(tx: Transaction, row: RunRow, asker: RunRow) -> bool:
    """Return whether a run is live or waiting, or was handed over less than one lease ago."""
    if row.status == "waiting" or is_owned(tx, row):
        return True
    # An owner that is alive but silent counts as having let go when its lease lapsed.
    let_go_at = row.seen_at + (row.lease if is_silent(tx, row) else 0)
    # After a long outage, a queue's runs come back in any order, so each gets one more lease.
    recent = tx.now() < max(let_go_at, asker.waits_since) + asker.lease
    return is_handed_over(row, owned=False) and (recent or was_disrupted(tx, asker.lease))


def _busy_error(tx: Transaction, row: RunRow, lease: float) -> SessionBusy:
    if row.status == "waiting" and not any(isinstance(wait, Question) for wait in row.questions):
        rest = ", which sleeps: queue behind it with busy='queue', or abort it"
    elif row.status == "waiting":
        rest = ", which waits for answers: resume it with them, or abort it"
    elif is_owned(tx, row):
        rest = ": wait for it, or stop it"
    else:
        rest = f", which waits for another worker: resume or abort it, or try again in {lease:g} s"
    return SessionBusy(f"session {row.session_id!r} is busy with run {row.id}{rest}", run_id=row.id)
