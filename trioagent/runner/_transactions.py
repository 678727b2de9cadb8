"""Stopping and ending stored runs. Each function runs inside one store transaction."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from ..records._errors import RunNotFound
from ..records._events import Event
from ..records._record import CallRow, RunRow, SessionKey
from ..records._status import LIVE, built_in, can_be_stopped, in_order, inherited
from ..records._writes import Ending, conclude, heard_from, with_events, with_stop_request
from ..stopping._reasons import Abort, Rollback, StopReason, strength, stronger
from ..stores._store import Query, Transaction, holder_of

# Whether the one who stops a run has its abort handler.
Handles = Callable[[RunRow], bool]


class Fenced(Exception):
    """The writer is no longer the run's owner."""


def finish(
    tx: Transaction, row: RunRow, ending: Ending
) -> tuple[RunRow, list[Event], list[CallRow]]:
    """Bring a run to rest. An Abort goes on to its descendants."""
    unfinished = [call for call in tx.calls(row.id) if call.phase != "closed"]
    row, events, calls = conclude(row, unfinished, ending)
    row = with_events(row, events, time.time())
    tx.add_events(row.id, events)
    tx.put_calls(row.id, calls)
    tx.put_run(row)
    if isinstance(row.reason, Abort):
        for child in reversed(children(tx, row)):
            # A child stays in a session in which another tree has built on it.
            keep = isinstance(row.reason, Rollback) and later_run(tx, child)
            request_stop(tx, child, inherited(Abort(row.reason.message) if keep else row.reason))
    return row, events, calls


def request_stop(
    tx: Transaction, row: RunRow, reason: StopReason, handles: Handles | None = None
) -> RunRow:
    """Ask the run's owner to stop it, or stop it here if it has none."""
    if not can_be_stopped(row.status, reason):
        return row
    if is_owned(tx, row):
        row = with_stop_request(row, reason)
        tx.put_run(row)
        return row
    if handles is not None and handles(row):
        row = row._replace(has_handler=True)
    if row.status in LIVE:
        return take_away(tx, row, reason)
    if isinstance(reason, Abort):
        return finish(tx, row, Ending(reason))[0]
    if row.status == "detached" and strength(reason) > strength(row.reason):
        row = row._replace(reason=built_in(reason), updated_at=time.time())
        tx.put_run(row)
    return row


def take_away(tx: Transaction, row: RunRow, reason: StopReason) -> RunRow:
    """End a live run without its owner, and fence that owner out of the whole tree."""
    reason = stronger(row.reason, reason) or reason
    for child in children(tx, row, LIVE):
        same_process = holder_of(child.owner or "") == holder_of(row.owner or "")
        if same_process or not is_owned(tx, child):
            take_away(tx, child, inherited(reason))
    return finish(tx, row._replace(owner=None), Ending(reason))[0]


def renew(tx: Transaction, owners: Iterable[tuple[str, str]]) -> list[str]:
    """Extend the leases of (run id, owner) pairs, and return the owners that were replaced."""
    lost = []
    for run_id, owner in owners:
        row = tx.run(run_id)
        if row is not None and row.owner == owner:
            tx.put_run(heard_from(row, tx.now()))
        else:
            lost.append(owner)
    return lost


def is_owned(tx: Transaction, row: RunRow) -> bool:
    return row.owner is not None and tx.now() < row.seen_at + row.lease and tx.is_alive(row.owner)


def existing(tx: Transaction, run_id: str) -> RunRow:
    row = tx.run(run_id)
    if row is None:
        raise RunNotFound(
            f"there is no run {run_id!r} in this store: check the id, and that the store is the "
            "one that the run was started with",
            run_id=run_id,
        )
    return row


def session_rows(tx: Transaction, key: SessionKey) -> list[RunRow]:
    return list(tx.runs(Query(app=key.app, user=key.user, session_id=key.id)))


def later_run(tx: Transaction, row: RunRow) -> RunRow | None:
    """Return the latest run that has built on this one in its session, and is there to stay."""
    if not row.turn or isinstance(row.reason, Rollback):
        return None
    later = [other for other in in_order(session_rows(tx, row.session)) if other.turn > row.turn]
    return next((other for other in later[::-1] if not isinstance(other.reason, Rollback)), None)


def children(tx: Transaction, row: RunRow, statuses: Sequence[str] | None = None) -> list[RunRow]:
    return list(tx.runs(Query(parent_id=row.id, statuses=statuses)))


def ancestors(tx: Transaction, row: RunRow) -> Iterator[RunRow]:
    while row.parent_id is not None and (parent := tx.run(row.parent_id)) is not None:
        yield (row := parent)
