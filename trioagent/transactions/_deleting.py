"""Deleting sessions: one that was named, or those that have long been finished.

A session is deleted whole or not at all, in one transaction. The rest of a partly deleted session
could not be folded into a history, because a `Summary` counts the messages before it.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ..records._errors import SessionBusy
from ..records._lifecycle import FINAL, inherited
from ..records._rows import RunRow, SessionKey
from ..stopping._reasons import Abort
from ..stores._store import Query, T, Transaction
from ._lookups import existing, is_owned, session_rows, trees
from ._stops import request_stop

_ORPHANED = inherited(Abort("its parent's session was deleted"))

# One batch of a prune looks at this many sessions at most, and ends once it has this many runs.
_SESSIONS_A_BATCH, _RUNS_A_BATCH = 100, 500


class _Family(NamedTuple):
    """A session, with all that deleting it concerns."""

    key: SessionKey
    own: list[RunRow]
    # Its own runs and those nested in them, by id.
    tree: dict[str, RunRow]
    # The runs outside that tree in which its own are nested.
    parents: list[RunRow]


def delete_session(tx: Transaction, key: SessionKey) -> bool:
    """Delete a session's runs and those nested in them, and return whether it had any."""
    [family] = _families(tx, [key])
    if hindrance := _hindrance(tx, family):
        run_id, why = hindrance
        raise SessionBusy(
            f"session {key.id!r} cannot be deleted, as run {run_id} {why}", run_id=run_id
        )
    _delete(tx, [family])
    return bool(family.own)


def find_stale(
    tx: Transaction, app: str | None, before: float, after: int
) -> tuple[list[list[SessionKey]], int | None]:
    """Return the next batches of sessions to prune, and the position to go on after, if any."""
    query = Query(app=app, newest_of_session=True, after=after, limit=_SESSIONS_A_BATCH)
    # This read is kept short too, because writers may wait for it. A session's last turn tells how
    # many runs it has before they are read.
    looks = _batches(tx.runs(query), lambda row: row.turn if _is_old(row, before) else 0)
    if not (newest := next(looks, None)):
        return [], None
    likely = _families(tx, [row.session for row in newest if _is_old(row, before)])
    stale = [family for family in likely if _is_stale(family, before)]
    batches = _batches(stale, lambda family: len(family.tree))
    return [[family.key for family in batch] for batch in batches], tx.position(newest[-1].id)


def prune(tx: Transaction, keys: Collection[SessionKey], before: float) -> int:
    """Delete those of these sessions that are still stale, and return how many there were."""
    stale = [family for family in _families(tx, keys) if _is_stale(family, before)]
    _delete(tx, stale)
    return len(stale)


def _batches(items: Iterable[T], runs_in: Callable[[T], int]) -> Iterator[list[T]]:
    batch, runs = [], 0
    for item in items:
        batch.append(item)
        if (runs := runs + runs_in(item)) >= _RUNS_A_BATCH:
            yield batch
            batch, runs = [], 0
    if batch:
        yield batch


def _families(tx: Transaction, keys: Collection[SessionKey]) -> list[_Family]:
    sessions = session_rows(tx, keys)
    rows = [row for own in sessions.values() for row in own]
    nested = trees(tx, rows)
    parent_ids = [row.parent_id for row in rows if row.parent_id]
    parents = {row.id: row for row in tx.runs(Query(ids=parent_ids))}
    families = []
    for key, own in sessions.items():
        tree = {each.id: each for row in own for each in nested[row.id]}
        above = [parents[row.parent_id] for row in own if row.parent_id in parents]
        families.append(_Family(key, own, tree, [row for row in above if row.id not in tree]))
    return families


def _hindrance(tx: Transaction, family: _Family) -> tuple[str, str] | None:
    """Return the run that keeps a session from being deleted, if one does, and why."""
    for row in family.tree.values():
        if is_owned(tx, row):
            return row.id, f"is {row.status}: wait for it, or stop it"
        if row.status == "stopping":
            return row.id, "has an Abort to finish: resume it, or let a worker recover it"
        if row.undos_due:
            return row.id, "has undos due: let a worker try them, or dismiss them"
        if row.effects_in_tree and row.status not in FINAL:
            return row.id, "is unfinished, and has effects that may be half done: abort it first"
    # A resume of the parent would do the child's finished work again.
    for parent in family.parents:
        if parent.status not in FINAL:
            return parent.id, "is unfinished, and has a run nested there: finish or abort it"
    return None


def _is_old(row: RunRow, before: float) -> bool:
    return row.status in FINAL and row.updated_at < before and not row.undos_due


def _is_stale(family: _Family, before: float) -> bool:
    # A session that has only nested runs is part of their parents' record, and stays with them.
    if not family.own or (family.parents and all(row.parent_id for row in family.own)):
        return False
    are_finished = all(parent.status in FINAL for parent in family.parents)
    return are_finished and all(_is_old(row, before) for row in family.tree.values())


def _delete(tx: Transaction, families: Sequence[_Family]) -> None:
    keys = {family.key for family in families}
    tree = {run_id: row for family in families for run_id, row in family.tree.items()}
    others = session_rows(tx, (row.session for row in tree.values() if row.session not in keys))
    going = _whole_sessions(tree, others)
    for row in tree.values():
        if row.id not in going and row.parent_id in going and row.status not in FINAL:
            request_stop(tx, existing(tx, row.id), _ORPHANED)
    tx.delete_runs([run_id for run_id in tree if run_id in going])


def _whole_sessions(tree: Collection[str], others: Mapping[SessionKey, list[RunRow]]) -> set[str]:
    """Return the runs of `tree` that are to be deleted.

    A nested run in one of the `others` sessions is deleted only if its parent is, and if every
    other run of its session is too.
    """
    going, nested = set(tree), dict(others)
    while staying := [
        other
        for other, rows in nested.items()
        if not all(row.id in going and row.parent_id in going for row in rows)
    ]:
        going -= {row.id for other in staying for row in nested.pop(other)}
    return going
