"""Finding a run's row, its relatives, its session's latest runs, and whether it has an owner.

These only read. The other rules are built from them, so each of these questions has one answer.
"""

import collections
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from ..records._errors import RunNotFound
from ..records._rows import RENEWALS_PER_LEASE, Ownership, RunRow, SessionKey, in_order
from ..stopping._reasons import Rollback
from ..stores._store import Query, Transaction

# How many of a session's newest runs `recent_rows` reads at first and next, before it reads all.
_LOOK_BACK = 4, 256


def is_owned(tx: Transaction, row: RunRow | Ownership) -> bool:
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


def has_session(tx: Transaction, key: SessionKey) -> bool:
    return any(tx.runs(Query(*key, limit=1)))


def session_rows(tx: Transaction, keys: Iterable[SessionKey]) -> dict[SessionKey, list[RunRow]]:
    """Return all runs of some sessions in the order of their creation, with a turn or not."""
    queries = {key: Query(*key) for key in keys}
    return dict(zip(queries, tx.runs_of_each(queries.values()), strict=True))


def recent_rows(tx: Transaction, key: SessionKey) -> list[RunRow]:
    """Return the end of a session in the order of creation, at a cost that does not grow with it.

    The result has one run that `stays`, every run with a later turn, and every run that may yet get
    a turn. So it always includes the latest run and all the unfinished ones.

    Turns do not quite follow the order of creation, because a run can rest in a queue while newer
    ones pass it. So each run notes the runs that it has overtaken, and the search ends at the
    newest run that stays and has such a note. An older release leaves no note.
    """
    for limit in (*_LOOK_BACK, None):
        rows: list[RunRow] = []
        for row in tx.runs(Query(*key, newest_first=True, limit=limit)):
            rows.append(row)
            if row.overtaken is not None and stays(row):
                return [*(tx.runs(Query(ids=row.overtaken)) if row.overtaken else ()), *rows[::-1]]
        if len(rows) != limit:
            break
    return rows[::-1]


def stays(row: RunRow) -> bool:
    """Return whether a run is part of its session's history, and no Rollback has reached it."""
    return row.turn > 0 and row.status != "rolled_back" and not isinstance(row.reason, Rollback)


def later_run(tx: Transaction, row: RunRow) -> RunRow | None:
    """Return the session's latest run that `stays`, if its turn came after this run's."""
    if not stays(row):
        return None
    latest = in_order(filter(stays, recent_rows(tx, row.session)))[-1:]
    return next((other for other in latest if other.turn > row.turn), None)


def children(tx: Transaction, row: RunRow, statuses: Sequence[str] | None = None) -> list[RunRow]:
    """Return the runs that are nested directly in this one, oldest first."""
    found = tx.runs(Query(parent_id=row.id, statuses=statuses))
    # A run whose parent is in another store may have that parent's id, and is not its own child.
    return [child for child in found if child.id != row.id]


def children_of_calls(tx: Transaction, row: RunRow, call_ids: Collection[str]) -> list[RunRow]:
    """Return the runs that some of this one's calls have started."""
    return list(tx.runs(Query(parent_id=row.id, parent_call_ids=set(call_ids))))


def trees(
    tx: Transaction, roots: Sequence[RunRow], statuses: Sequence[str] | None = None
) -> dict[str, list[RunRow]]:
    """Return each root's tree, by the root's id. In a tree, a run comes before its children.

    This reads a whole level at a time. A nested run whose status is not among `statuses` is left
    out, together with all the runs under it.
    """
    under: dict[str | None, list[RunRow]] = collections.defaultdict(list)
    seen = level = {row.id for row in roots}
    while level:
        found = list(tx.runs(Query(parent_ids=level, statuses=statuses)))
        for child in found:
            under[child.parent_id].append(child)
        level = {child.id for child in found} - seen
        seen = seen | level

    def walk(row: RunRow, root_id: str) -> Iterator[RunRow]:
        yield row
        for child in under.get(row.id, ()):
            if child.id != root_id:  # `_climb` says how a run can seem to be nested in itself.
                yield from walk(child, root_id)

    return {row.id: list(walk(row, row.id)) for row in roots}


def tree(tx: Transaction, row: RunRow) -> list[RunRow]:
    """Return a run and every run that is nested in it, each before its own children."""
    return trees(tx, [row])[row.id]


def ancestors(tx: Transaction, row: RunRow) -> Iterator[RunRow]:
    """Yield the runs that this one is nested in, innermost first, as far as this store has them."""
    return _climb(row, tx.run)


def roots_of(tx: Transaction, rows: Iterable[RunRow]) -> list[RunRow]:
    """Return the roots of these runs, each once. This reads a whole level at a time.

    A run whose parent is not in this store counts as a root.
    """
    starts = level = list(rows)
    known: dict[str, RunRow] = {}
    while level:
        known |= {row.id: row for row in level}
        parent_ids = {row.parent_id for row in level if row.parent_id is not None}
        level = list(tx.runs(Query(ids=parent_ids - known.keys())))
    roots = ([row, *_climb(row, known.get)][-1] for row in starts)
    return list({root.id: root for root in roots}.values())


def _climb(row: RunRow, find: Callable[[str], RunRow | None]) -> Iterator[RunRow]:
    # A parent in another store may have the same id as a run here, even as its own child.
    seen = {row.id}
    while row.parent_id is not None and row.parent_id not in seen:
        if (parent := find(row.parent_id)) is None:
            return
        seen.add(parent.id)
        yield (row := parent)
