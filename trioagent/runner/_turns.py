"""Whose turn it is in a session. Each function runs inside one store transaction."""

from typing import NamedTuple

from ..records._errors import RunConflict, SessionBusy
from ..records._events import Event, UserMessage, change_of
from ..records._record import RunRow
from ..records._state import is_shared
from ..records._status import FINAL, in_order, is_handed_over
from ..records._writes import with_stop_request
from ..stopping._reasons import Abort, Rollback
from ..stores._store import Transaction
from ._endings import Handles, request_stop
from ._rows import ancestors, existing, is_owned, later_run, session_rows

_WHY = "a new message came in its session"
_DISPLACES = {"interrupt": Abort(_WHY), "rollback": Rollback(_WHY)}


class Ahead(NamedTuple):
    """The run that another one waits for."""

    row: RunRow
    owned: bool


class Seat(NamedTuple):
    """The session's events, for a run that has its turn; or else what it waits for."""

    events: list[Event]
    ahead: Ahead | None


def take_turn(
    tx: Transaction, row: RunRow, own: list[Event], handles: Handles
) -> tuple[RunRow, Seat]:
    """Make `row`, with its `own` events, its session's latest run, as its busy policy says."""
    rows = session_rows(tx, row.session)
    place = next((index for index, other in enumerate(rows) if other.id == row.id), len(rows))
    latest = in_order(rows)[-1:]
    waiting = [other for other in rows[:place] if _is_waiting(tx, other, row)]
    busy = [other for other in latest if _keeps_its_place(tx, other, row)] + waiting

    # A run that waited for its own ancestor would wait for ever.
    if busy and (row.busy == "reject" or busy[0] in ancestors(tx, row)):
        raise _busy_error(tx, busy[0], row.lease)
    if busy and row.busy == "queue":
        return row, Seat([], Ahead(busy[-1], is_owned(tx, busy[-1])))
    for other in latest + waiting:
        if other not in busy:
            other = request_stop(tx, other, _DISPLACES["interrupt"], handles)
        elif other in rows[:place] and (other.turn or not is_owned(tx, other)):
            # It gets its turn first, so that its message is not lost.
            if not other.turn:
                other = _seat(tx, other, tx.events(other.id, 0, 1), session_rows(tx, row.session))
            other = request_stop(tx, other, _DISPLACES[row.busy], handles)
        if other.status not in FINAL:
            return row, Seat([], Ahead(other, is_owned(tx, other)))

    # Read afresh, since even with nothing busy the loop above may have finished a Rollback.
    current = session_rows(tx, row.session)
    earlier = [event for each in in_order(current) for event in tx.events(each.id)]
    row = _seat(tx, row, own, current)
    row = row._replace(status="running", shared=tx.shared(row.app, row.user))
    # Decided here, or a run could do its work before the one that displaces it has noticed.
    for other in rows[place + 1 :]:
        if other.busy in _DISPLACES and _is_waiting(tx, other, row):
            row = with_stop_request(row, _DISPLACES[other.busy])
    return row, Seat(earlier + own, None)


def is_still_ahead(tx: Transaction, ahead: Ahead, of: RunRow) -> bool:
    row = existing(tx, ahead.row.id)
    same = (row.turn, row.owner, is_owned(tx, row)) == (
        ahead.row.turn,
        ahead.row.owner,
        ahead.owned,
    )
    return same and _keeps_its_place(tx, row, of)


def check_latest(tx: Transaction, row: RunRow) -> None:
    if later := later_run(tx, row):
        raise RunConflict(
            f"run {row.id} cannot be rolled back, as it is not its session's latest: "
            f"roll back run {later.id} first",
            run_id=row.id,
        )


def _seat(tx: Transaction, row: RunRow, events: list[Event], session: list[RunRow]) -> RunRow:
    first = events[0]
    assert isinstance(first, UserMessage)
    tx.change_shared(row.app, row.user, change_of(first).only(is_shared))
    return row._replace(turn=max((other.turn for other in session), default=0) + 1)


def _is_waiting(tx: Transaction, row: RunRow, asker: RunRow) -> bool:
    return not row.turn and row.status not in FINAL and _keeps_its_place(tx, row, asker)


def _keeps_its_place(tx: Transaction, row: RunRow, asker: RunRow) -> bool:
    """Whether a run is live or waiting, or was handed over less than one lease ago."""
    if row.status == "waiting" or is_owned(tx, row):
        return True
    # An owner that is alive but silent let go only when its lease lapsed.
    silent = row.owner is not None and tx.is_alive(row.owner)
    # After a long outage, a queue's runs come back in any order.
    since = max(row.seen_at + (row.lease if silent else 0), asker.waits_since)
    return is_handed_over(row, owned=False) and tx.now() < since + asker.lease


def _busy_error(tx: Transaction, row: RunRow, lease: float) -> SessionBusy:
    if row.status == "waiting":
        rest = ", which waits for answers: resume it with them, or abort it"
    elif is_owned(tx, row):
        rest = ": wait for it, or stop it"
    else:
        rest = f", which waits for another worker: resume or abort it, or try again in {lease:g} s"
    return SessionBusy(f"session {row.session_id!r} is busy with run {row.id}{rest}", run_id=row.id)
