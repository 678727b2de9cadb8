"""Finding a run's row, its relatives, its session's history, and whether it has an owner.

These only read. The other rules are built from them, so each of these questions has one answer.
"""

from collections.abc import Collection, Iterator, Sequence

from ..records._errors import RunNotFound
from ..records._events import Event
from ..records._rows import RENEWALS_PER_LEASE, RunRow, SessionKey, in_order
from ..stopping._reasons import Rollback
from ..stores._store import Query, Transaction


def is_owned(tx: Transaction, row: RunRow) -> bool:
    """Return whether the run's owner is alive, as far as the store can tell, and in its lease.

    A process knows that its own claims are alive, whatever the clock says.
    """
    if row.owner is None:
        return False
    # A time that lies a whole lease ahead was stored before the clock was set back.
    in_lease = abs(tx.now() - row.seen_at) < row.lease or was_disrupted(tx, row.lease)
    return tx.is_alive(row.owner) if in_lease else tx.is_own(row.owner)


def was_disrupted(tx: Transaction, lease: float) -> bool:
    """Return whether an outage or a clock step may have harmed a lease, less than one lease ago."""
    return tx.steady_for(lease / RENEWALS_PER_LEASE) < lease


def is_silent(tx: Transaction, row: RunRow) -> bool:
    """Return whether the run's owner has let its lease lapse, and is not known to have died."""
    return row.owner is not None and not is_owned(tx, row) and tx.is_alive(row.owner)


def existing(tx: Transaction, run_id: str) -> RunRow:
    """Return a run's row, or raise `RunNotFound`."""
    row = tx.run(run_id)
    if row is None:
        raise RunNotFound(
            f"there is no run {run_id!r} in this store: check the id, and that the store is the "
            "one that the run was started with",
            run_id=run_id,
        )
    return row


def session_rows(tx: Transaction, key: SessionKey) -> list[RunRow]:
    """Return all of a session's runs in the order of their creation, with a turn or not."""
    return list(tx.runs(Query(app=key.app, user=key.user, session_id=key.id)))


def session_events(tx: Transaction, key: SessionKey) -> list[Event]:
    """Return a session's history: the events of its runs, without those that were rolled back.

    It is the only function that loads one. It reads the rows itself, because rows that its caller
    read earlier would not show a Rollback that this same transaction has finished.
    """
    return [event for row in in_order(session_rows(tx, key)) for event in tx.events(row.id)]


def later_run(tx: Transaction, row: RunRow) -> RunRow | None:
    """Return the latest run that has built on this one in its session, and is there to stay."""
    if not row.turn or isinstance(row.reason, Rollback):
        return None
    later = [other for other in in_order(session_rows(tx, row.session)) if other.turn > row.turn]
    return next((other for other in later[::-1] if not isinstance(other.reason, Rollback)), None)


def children(tx: Transaction, row: RunRow, statuses: Sequence[str] | None = None) -> list[RunRow]:
    """Return the runs that are nested directly in this one, oldest first."""
    return list(tx.runs(Query(parent_id=row.id, statuses=statuses)))


def children_of_calls(tx: Transaction, row: RunRow, call_ids: Collection[str]) -> list[RunRow]:
    """Return the runs that some of this one's calls have started."""
    # An older SQLite takes at most 999 values in a statement.
    query = Query(parent_id=row.id, parent_call_ids=call_ids if len(call_ids) < 900 else None)
    return [child for child in tx.runs(query) if child.parent_call_id in call_ids]


def descendants(tx: Transaction, row: RunRow) -> list[RunRow]:
    """Return every run that is nested in this one, each before its own children."""
    return [each for child in children(tx, row) for each in (child, *descendants(tx, child))]


def ancestors(tx: Transaction, row: RunRow) -> Iterator[RunRow]:
    """Yield the runs that this one is nested in, innermost first, as far as this store has them."""
    while row.parent_id is not None and (parent := tx.run(row.parent_id)) is not None:
        yield (row := parent)
