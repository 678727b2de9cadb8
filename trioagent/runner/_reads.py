"""Reading runs and sessions. Each function runs inside one store transaction."""

import itertools
from typing import NamedTuple

from ..records._events import Event, Session
from ..records._history import History
from ..records._record import Receipt, RunRecord, RunRow, SessionKey, Status
from ..records._status import BUILT_IN_REASONS, LIVE, as_read, in_order, is_handed_over, to_record
from ..records._values import copy_json
from ..stores._store import Query, Transaction
from ._rows import children, existing, is_owned, session_rows


class Snapshot(NamedTuple):
    """A run, with all that is needed to go on with it."""

    row: RunRow
    owned: bool
    receipts: list[Receipt]
    first: Event | None
    # Those of its whole session, if it has had its turn there.
    events: list[Event]

    @property
    def record(self) -> RunRecord:
        return to_record(self.row, self.receipts, owned=self.owned)


def snapshot(tx: Transaction, run_id: str) -> Snapshot:
    row = existing(tx, run_id)
    events = session_events(tx, row.session) if row.turn else []
    first = next((e for e in events if e.run_id == run_id), None) or tx.events(run_id, 0, 1)[0]
    return Snapshot(row, is_owned(tx, row), receipts(tx, row), first, events)


def record(tx: Transaction, row: RunRow) -> RunRecord:
    return to_record(row, receipts(tx, row), owned=is_owned(tx, row))


def records(
    tx: Transaction, query: Query, status: Status | None, limit: int | None
) -> list[RunRecord]:
    if query.after is not None:
        existing(tx, query.after)
    if status is not None:
        stored = ("detached", "queued", "running") if status == "detached" else (status,)
        query = query._replace(statuses=stored)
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
    return [event for row in in_order(session_rows(tx, key)) for event in tx.events(row.id)]


def descendants(tx: Transaction, row: RunRow) -> list[RunRow]:
    return [each for child in children(tx, row) for each in (child, *descendants(tx, child))]


def tokens_spent(tx: Transaction, row: RunRow) -> int:
    return sum(each.usage.tokens for each in (row, *descendants(tx, row)))


def stop_requests(tx: Transaction) -> list[RunRow]:
    reasons = [kind.__name__ for kind in BUILT_IN_REASONS]
    return list(tx.runs(Query(statuses=LIVE, reasons=reasons)))


def left_behind(tx: Transaction, app: str) -> list[RunRow]:
    """Return the root runs that wait for a worker, and the unfinished Aborts, oldest first."""
    rows = [
        *tx.runs(Query(app=app, statuses=LIVE)),
        *tx.runs(Query(app=app, statuses=("detached",), reasons=("Handover", "LeaseLost"))),
    ]
    return [
        row
        for row in sorted(rows, key=lambda row: row.created_at)
        if not is_owned(tx, row)
        and (row.status == "stopping" or (not row.parent_id and is_handed_over(row, owned=False)))
    ]
