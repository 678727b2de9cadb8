"""Reading runs and sessions. Each function runs inside one store transaction."""

import itertools
from typing import NamedTuple

import attrs

from ..records._events import Event, Session
from ..records._history import History
from ..records._record import Receipt, RunRecord, RunRow, SessionKey, Status
from ..records._status import LIVE, as_read, is_handed_over, to_record
from ..records._values import copy_json
from ..stores._store import Query, Transaction
from ._transactions import existing, is_owned


class Snapshot(NamedTuple):
    """A run, with all that is needed to go on with it."""

    row: RunRow
    owned: bool
    receipts: list[Receipt]
    # Those of its whole session.
    events: list[Event]

    @property
    def record(self) -> RunRecord:
        return to_record(self.row, self.receipts, owned=self.owned)


def snapshot(tx: Transaction, run_id: str) -> Snapshot:
    row = existing(tx, run_id)
    return Snapshot(row, is_owned(tx, row), receipts(tx, row), session_events(tx, row.session))


def record(tx: Transaction, row: RunRow) -> RunRecord:
    return to_record(row, receipts(tx, row), owned=is_owned(tx, row))


def records(
    tx: Transaction, query: Query, status: Status | None, limit: int | None
) -> list[RunRecord]:
    if status is not None:
        stored = ("detached", "running") if status == "detached" else (status,)
        query = attrs.evolve(query, statuses=stored)
    rows = (
        row
        for row in tx.runs(query)
        if status is None or as_read(row, owned=is_owned(tx, row)).status == status
    )
    return [record(tx, row) for row in itertools.islice(rows, limit)]


def receipts(tx: Transaction, row: RunRow) -> list[Receipt]:
    return [call.receipt for call in tx.calls(row.id)]


def session(tx: Transaction, key: SessionKey) -> Session:
    events = session_events(tx, key)
    state = copy_json(History(events).latest_state()) | tx.shared(key.app, key.user)
    return Session(id=key.id, app=key.app, user=key.user, events=tuple(events), state=state)


def session_events(tx: Transaction, key: SessionKey) -> list[Event]:
    return [event for row in tx.runs(in_session(key)) for event in tx.events(row.id)]


def in_session(key: SessionKey, *, newest_first: bool = False) -> Query:
    return Query(app=key.app, user=key.user, session_id=key.id, newest_first=newest_first)


def stop_requests(tx: Transaction) -> list[RunRow]:
    return list(tx.runs(Query(statuses=LIVE, reasons=("Abort", "Detach", "Handover", "LeaseLost"))))


def recoverable(tx: Transaction, app: str) -> list[str]:
    """Return the ids of the root runs that wait for a worker, oldest first."""
    rows = [
        *tx.runs(Query(app=app, statuses=LIVE)),
        *tx.runs(Query(app=app, statuses=("detached",), reasons=("Handover", "LeaseLost"))),
    ]
    rows.sort(key=lambda row: row.created_at)
    return [row.id for row in rows if row.parent_id is None and needs_recovery(tx, row)]


def needs_recovery(tx: Transaction, row: RunRow) -> bool:
    owned = is_owned(tx, row)
    return is_handed_over(row, owned=owned) or (row.status == "stopping" and not owned)
