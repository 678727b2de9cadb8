"""Finding a run's row, its kin and its owner. Each function runs inside one store transaction."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from ..records._errors import RunNotFound
from ..records._record import RunRow, SessionKey
from ..records._status import in_order
from ..records._writes import heard_from
from ..stopping._reasons import Rollback
from ..stores._store import Query, Transaction


class Fenced(Exception):
    """The writer is no longer the run's owner."""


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


def children_of_calls(tx: Transaction, row: RunRow, call_ids: Collection[str]) -> list[RunRow]:
    # An older SQLite takes at most 999 values in a statement.
    query = Query(parent_id=row.id, parent_call_ids=call_ids if len(call_ids) < 900 else None)
    return [child for child in tx.runs(query) if child.parent_call_id in call_ids]


def ancestors(tx: Transaction, row: RunRow) -> Iterator[RunRow]:
    while row.parent_id is not None and (parent := tx.run(row.parent_id)) is not None:
        yield (row := parent)
