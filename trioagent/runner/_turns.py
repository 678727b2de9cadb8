"""Whose turn it is in a session. Each function runs inside one store transaction."""

import itertools
from collections.abc import Collection
from typing import NamedTuple

from ..records._errors import RunConflict, SessionBusy
from ..records._events import Event, UserMessage
from ..records._history import change_of
from ..records._record import RunRow
from ..records._state import is_shared
from ..records._status import FINAL, in_order, is_handed_over
from ..stopping._reasons import Abort, Rollback
from ..stores._store import Transaction
from ._reads import session_rows
from ._transactions import existing, is_owned, request_stop

_WHY = "a new message came in its session"
_DISPLACES = {"interrupt": Abort(_WHY), "rollback": Rollback(_WHY)}


class Turn(NamedTuple):
    """The session's events, for a run that has its turn; or else the run that it waits for."""

    events: list[Event]
    ahead: RunRow | None


def take_turn(tx: Transaction, row: RunRow, handles: Collection[str]) -> tuple[RunRow, Turn]:
    """Make `row` its session's latest run if it can be, as its busy policy says."""
    rows = session_rows(tx, row.session)
    older = list(itertools.takewhile(lambda other: other.id != row.id, rows))
    latest = in_order(rows)[-1:]
    waiting = [other for other in older if not other.turn and other.status not in FINAL]
    busy = [other for other in latest + waiting if keeps_its_place(tx, other, row.lease)]

    if busy and row.busy == "reject":
        raise _busy_error(tx, busy[0], row.lease)
    if busy and row.busy == "queue":
        return row, Turn([], busy[-1])
    for other in busy:
        # A run that waits is displaced once it has its turn, so that its message is not lost.
        if other in older and (other.turn or not is_owned(tx, other)):
            other = request_stop(tx, other, _DISPLACES[row.busy], handles)
        if other.status not in FINAL:
            return row, Turn([], other)
    for other in latest:
        other = request_stop(tx, existing(tx, other.id), Abort(_WHY), handles)
        if other.status not in FINAL:
            return row, Turn([], other)

    earlier = in_order(existing(tx, other.id) if other in latest else other for other in rows)
    own = tx.events(row.id)
    assert isinstance(own[0], UserMessage)
    tx.change_shared(row.app, row.user, change_of(own[0]).only(is_shared))
    turn = max((other.turn for other in rows), default=0) + 1
    row = row._replace(status="running", turn=turn, shared=tx.shared(row.app, row.user))
    return row, Turn([event for other in earlier for event in tx.events(other.id)] + own, None)


def keeps_its_place(tx: Transaction, row: RunRow, lease: float) -> bool:
    """Whether a run is live, or was handed over less than `lease` seconds ago."""
    if is_owned(tx, row):
        return True
    # An owner that is alive but silent let go only when its lease lapsed.
    silent = row.owner is not None and tx.is_alive(row.owner)
    since = row.seen_at + (row.lease if silent else 0)
    return is_handed_over(row, owned=False) and tx.now() < since + lease


def is_still_ahead(tx: Transaction, seen: RunRow, lease: float) -> bool:
    row = existing(tx, seen.id)
    return (row.turn, row.owner) == (seen.turn, seen.owner) and keeps_its_place(tx, row, lease)


def check_latest(tx: Transaction, row: RunRow) -> None:
    """Raise `RunConflict` if a later run of the session has built on this one."""
    if row.turn and row.status != "rolled_back":
        latest = in_order(session_rows(tx, row.session))[-1]
        if latest.id != row.id:
            raise RunConflict(
                f"run {row.id} cannot be rolled back, as it is not its session's latest: "
                f"roll back run {latest.id} first",
                run_id=row.id,
            )


def _busy_error(tx: Transaction, row: RunRow, lease: float) -> SessionBusy:
    if is_owned(tx, row):
        rest = ": wait for it, stop it, or choose another busy policy"
    else:
        rest = f", which waits for another worker: resume or abort it, or try again in {lease:g} s"
    return SessionBusy(f"session {row.session_id!r} is busy with run {row.id}{rest}", run_id=row.id)
