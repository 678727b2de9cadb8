"""Reading runs and sessions for users, and for a worker that is about to take a run.

Nothing here writes. A run whose owner has died reads as detached, but its row stays as it is
until someone stops or resumes it.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..records._calls import Receipt
from ..records._checkpoint import Past
from ..records._effects import EffectRow
from ..records._events import Event, Session, Status, Usage
from ..records._history import History
from ..records._lifecycle import BUILT_IN_REASONS, LIVE, RESUMABLE
from ..records._marks import ANSWERED
from ..records._record import DETACHED_IF_UNOWNED, RunRecord, as_read, may_read_as, to_record
from ..records._rows import RunRow, SessionKey, in_order
from ..records._values import copy_json
from ..stopping._reasons import Abort
from ..stores._store import Query, Transaction
from ._effects import read_effects
from ._lookups import existing, is_owned, is_silent, session_rows, tree, trees
from ._pasts import read_pasts


class Snapshot(NamedTuple):
    """A run, with all that is needed to go on with it."""

    row: RunRow
    owned: bool
    receipts: list[Receipt]
    # The message that began it.
    first: Event | None
    # The history of its whole session, if it has had its turn there.
    past: Past
    has_silent_owner: bool = False
    effects: Sequence[EffectRow] = ()
    # The store's time at the reading, if the run has waits.
    read_at: float = 0.0
    # What each run that is nested in it has used, by id.
    nested_usage: Mapping[str, Usage] = {}

    @property
    def record(self) -> RunRecord:
        return to_record(self.row, self.receipts, self.effects, self.nested_usage, owned=self.owned)


def read_snapshot(tx: Transaction, run_id: str) -> Snapshot:
    return read_snapshots(tx, [existing(tx, run_id)])[0]


def read_snapshots(tx: Transaction, rows: Sequence[RunRow]) -> list[Snapshot]:
    with_turn = [row for row in rows if row.turn]
    pasts = dict(zip((row.id for row in with_turn), read_pasts(tx, with_turn), strict=True))
    firsts = {
        run_id: [first]
        for run_id, past in pasts.items()
        if (first := next((event for event in past.events if event.run_id == run_id), None))
    }
    firsts |= tx.events_of({row.id: [1] for row in rows if row.id not in firsts})
    calls, effects = tx.calls_of([row.id for row in rows]), read_effects(tx, rows)
    nested = _nested_usage(tx, [row for row in rows if calls[row.id]])
    return [
        Snapshot(
            row,
            is_owned(tx, row),
            [call.receipt for call in calls[row.id]],
            firsts[row.id][0],
            pasts.get(row.id, Past()),
            is_silent(tx, row),
            effects.get(row.id, ()),
            tx.now() if row.questions else 0.0,
            nested.get(row.id, {}),
        )
        for row in rows
    ]


def read_unfinished_under(tx: Transaction, rows: Sequence[RunRow]) -> dict[str, list[Snapshot]]:
    """Return the runs that would go on with these, at any depth, by the id of their parent."""
    nested = trees(tx, rows, ("running", *RESUMABLE)).values()
    found: dict[str, list[Snapshot]] = {}
    for child in read_snapshots(tx, [row for whole in nested for row in whole[1:]]):
        found.setdefault(child.row.parent_id or "", []).append(child)
    return found


def read_record(tx: Transaction, row: RunRow) -> RunRecord:
    receipts = read_receipts(tx, row)
    nested = _nested_usage(tx, [row] if receipts else ()).get(row.id, {})
    return to_record(row, receipts, own_effects(tx, row), nested, owned=is_owned(tx, row))


def records_of(tx: Transaction, rows: Sequence[RunRow]) -> list[RunRecord]:
    calls, effects = tx.calls_of([row.id for row in rows]), read_effects(tx, rows)
    nested = _nested_usage(tx, [row for row in rows if calls[row.id]])
    return [
        to_record(
            row,
            [call.receipt for call in calls[row.id]],
            effects.get(row.id, ()),
            nested.get(row.id, {}),
            owned=is_owned(tx, row),
        )
        for row in rows
    ]


def read_records(
    tx: Transaction, query: Query, status: Status | None, limit: int | None
) -> list[RunRecord]:
    """Return the records that match `query`, and read as `status` if one is given."""
    if isinstance(query.after, str):
        existing(tx, query.after)
    query = query._replace(limit=limit)
    if status is not None:
        stored = may_read_as(status)
        query = query._replace(statuses=stored)
        live = [each for each in stored if each in DETACHED_IF_UNOWNED]
        if live and limit is not None:
            # How a live run reads depends on its owner, so each one may drop out of the page.
            unsure = tx.ownerships(query._replace(statuses=live, limit=None))
            query = query._replace(limit=limit + len(unsure))
    rows = (row for row in tx.runs(query) if reads_as(tx, row, status))
    return records_of(tx, list(itertools.islice(rows, limit)))


def reads_as(tx: Transaction, row: RunRow, status: Status | None) -> bool:
    """Return whether a run's record has this status. None matches any."""
    return status is None or as_read(row, owned=is_owned(tx, row)).status == status


def read_tree(tx: Transaction, run_id: str) -> list[tuple[RunRecord, tuple[Event, ...]]]:
    """Return a run and those nested in it with their events, each before its own children."""
    rows = tree(tx, existing(tx, run_id))
    events = tx.events_of({row.id: None for row in rows})
    return [(record, tuple(events[record.id])) for record in records_of(tx, rows)]


def read_receipts(tx: Transaction, row: RunRow) -> list[Receipt]:
    return [call.receipt for call in tx.calls(row.id)]


def own_effects(tx: Transaction, row: RunRow) -> Sequence[EffectRow]:
    return read_effects(tx, [row]).get(row.id, ())


def read_session(tx: Transaction, key: SessionKey) -> Session:
    """Return a session's events, and its state with the shared keys."""
    rows = in_order(session_rows(tx, [key])[key])
    events = tuple(itertools.chain(*tx.events_of({row.id: None for row in rows}).values()))
    state = copy_json(History(events).latest_state()) | tx.shared(key.app, key.user)
    return Session(id=key.id, app=key.app, user=key.user, events=events, state=state)


def read_states(
    tx: Transaction, app: str, user: str, session_ids: Sequence[str]
) -> dict[str, dict[str, Any]]:
    """Return the state of each of some sessions, with the shared keys."""
    newest = (Query(app, user, each, newest_first=True, limit=1) for each in session_ids)
    rows = list(itertools.chain(*tx.runs_of_each(newest)))
    pasts = dict(zip((row.session_id for row in rows), read_pasts(tx, rows), strict=True))
    shared = tx.shared(app, user)
    return {
        each: copy_json(pasts.get(each, Past()).fold().latest_state() | shared)
        for each in session_ids
    }


def _nested_usage(tx: Transaction, rows: Sequence[RunRow]) -> dict[str, dict[str, Usage]]:
    """Return what each run under these has used. Only a run that has made a call need be given."""
    found = trees(tx, [row for row in rows if row.may_have_children])
    nested = {}
    for row in rows:
        whole = found.get(row.id, [row])
        usages = {key: usage for each in whole for key, usage in each.usage_elsewhere.items()}
        nested[row.id] = usages | {each.id: each.usage for each in whole[1:]}
    return nested


def stop_requests(tx: Transaction) -> list[RunRow]:
    """Return the live runs that someone has asked to stop, or has given answers."""
    marks = [*(kind.__name__ for kind in BUILT_IN_REASONS), ANSWERED]
    return list(tx.runs(Query(statuses=LIVE, marks=marks)))


def abort_since(
    tx: Transaction, seen: RunRow
) -> tuple[RunRow, list[Receipt], list[Event], Sequence[EffectRow]] | None:
    """Return a run's row, receipts, events after `seen` and effects, if it has been aborted."""
    row = existing(tx, seen.id)
    if not isinstance(row.reason, Abort):
        return None
    return row, read_receipts(tx, row), tx.events(row.id, seen.last_seq), own_effects(tx, row)
