"""Reading runs and sessions for users, and for a worker that is about to take a run.

Nothing here writes. A run whose owner has died reads as detached, but its row stays as it is
until someone stops or resumes it.
"""

import itertools
from typing import NamedTuple

from ..records._calls import Receipt
from ..records._events import Event, Session, Status
from ..records._history import History
from ..records._lifecycle import BUILT_IN_REASONS, LIVE
from ..records._record import RunRecord, as_read, to_record
from ..records._rows import RunRow, SessionKey
from ..records._values import copy_json
from ..stopping._reasons import Abort
from ..stores._store import Query, Transaction
from ._lookups import descendants, existing, is_owned, is_silent, session_events


class Snapshot(NamedTuple):
    """A run, with all that is needed to go on with it."""

    row: RunRow
    owned: bool
    receipts: list[Receipt]
    # The message that began it.
    first: Event | None
    # The events of its whole session, if it has had its turn there.
    events: list[Event]
    has_silent_owner: bool = False

    @property
    def record(self) -> RunRecord:
        return to_record(self.row, self.receipts, owned=self.owned)


def read_snapshot(tx: Transaction, run_id: str) -> Snapshot:
    row = existing(tx, run_id)
    events = session_events(tx, row.session) if row.turn else []
    first = next((e for e in events if e.run_id == run_id), None) or tx.events(run_id, 0, 1)[0]
    return Snapshot(
        row, is_owned(tx, row), read_receipts(tx, row), first, events, is_silent(tx, row)
    )


def read_record(tx: Transaction, row: RunRow) -> RunRecord:
    return to_record(row, read_receipts(tx, row), owned=is_owned(tx, row))


def read_records(
    tx: Transaction, query: Query, status: Status | None, limit: int | None
) -> list[RunRecord]:
    """Return the records that match `query`, and read as `status` if one is given."""
    if query.after is not None:
        existing(tx, query.after)
    if status is not None:
        # A live run that has lost its owner reads as detached.
        stored = ("detached", "queued", "running") if status == "detached" else (status,)
        query = query._replace(statuses=stored)
    rows = (
        row
        for row in tx.runs(query)
        if status is None or as_read(row, owned=is_owned(tx, row)).status == status
    )
    return [read_record(tx, row) for row in itertools.islice(rows, limit)]


def read_receipts(tx: Transaction, row: RunRow) -> list[Receipt]:
    return [call.receipt for call in tx.calls(row.id)]


def read_session(tx: Transaction, key: SessionKey) -> Session:
    """Return a session's events, and its state with the shared keys."""
    events = session_events(tx, key)
    state = copy_json(History(events).latest_state()) | tx.shared(key.app, key.user)
    return Session(id=key.id, app=key.app, user=key.user, events=tuple(events), state=state)


def tokens_spent(tx: Transaction, row: RunRow) -> int:
    """Return the tokens that a run and those nested in it have used."""
    return sum(each.usage.tokens for each in (row, *descendants(tx, row)))


def stop_requests(tx: Transaction) -> list[RunRow]:
    """Return the live runs that someone has asked to stop."""
    reasons = [kind.__name__ for kind in BUILT_IN_REASONS]
    return list(tx.runs(Query(statuses=LIVE, reasons=reasons)))


def abort_since(tx: Transaction, seen: RunRow) -> tuple[RunRow, list[Receipt], list[Event]] | None:
    """Return a run's row, its receipts and its events after `seen`, if it has been aborted."""
    row = existing(tx, seen.id)
    if not isinstance(row.reason, Abort):
        return None
    return row, read_receipts(tx, row), tx.events(row.id, seen.last_seq)
