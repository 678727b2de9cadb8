"""Taking the due undos of a tree of runs, and storing what comes of each.

A tree has one undoer at a time, whose lease is kept in the row of its root. That lease is apart
from the run's own, because an undo may be tried long after its run has ended, and must then keep
neither the run nor its session busy.

Workers find an undo by the `undo_at` of its run's row. An undoer may die after any transaction, so
no transaction may leave that time later than the `undo_at` of any of the run's effects. The time
may be too early, which only costs a worker one look. It is made exact when the lease is given back.
"""

from typing import Literal, NamedTuple, TypeAlias

from ..records._effects import EffectRow, dismissed, pause_after
from ..records._errors import RunConflict
from ..records._lifecycle import LIVE
from ..records._limits import MAX_IDLE_RECOVERIES
from ..records._marks import HANDED_OVER, TO_UNDO, marks_between
from ..records._rows import Ownership, RunRow
from ..stores._store import Query, Transaction
from ._effects import change_effects, read_effects, rows_with_effects
from ._fence import Fenced
from ._lookups import ancestors, existing, is_owned

# Which of the due undos to try: those that have had no try, those whose time has come, or all.
Which: TypeAlias = Literal["untried", "on_time", "all"]


class DueUndo(NamedTuple):
    """An effect whose undo is due, with its own run."""

    effect: EffectRow
    run: RunRow


class UndoLease(NamedTuple):
    """One undoer's claim on the tree under a root."""

    root_id: str
    owner: str
    seconds: float


def root_of(tx: Transaction, row: RunRow) -> RunRow:
    return [row, *ancestors(tx, row)][-1]


def due_undos(tx: Transaction, row: RunRow, which: Which) -> list[DueUndo]:
    """Return the due undos in a run's tree that `which` selects, newest first."""
    rows = {each.id: each for each in rows_with_effects(tx, [row]) if each.undos_due}
    # The owner of a run has its deps, so first tries are left to it.
    is_live = which == "on_time" and any(is_owned(tx, each) for each in (row, *rows.values()))

    def is_wanted(effect: EffectRow) -> bool:
        is_untried = effect.undo_error is None
        if which != "on_time":
            return is_untried or which == "all"
        on_time = effect.undo_at is not None and effect.undo_at <= tx.now()
        return on_time and not (is_untried and is_live)

    found = [
        DueUndo(effect, rows[run_id])
        for run_id, effects in read_effects(tx, rows.values()).items()
        for effect in effects
        if effect.status == "undo_due" and is_wanted(effect)
    ]
    return sorted(found, key=lambda each: -each.effect.number)


def has_undoer(tx: Transaction, root: RunRow) -> bool:
    return root.undoer is not None and is_owned(tx, Ownership(root.id, *root.undoer))


def take_lease(tx: Transaction, lease: UndoLease) -> bool:
    """Become the undoer of a tree unless it has one, and return whether that has worked."""
    if has_undoer(tx, root := existing(tx, lease.root_id)):
        return False
    tx.put_run(root._replace(undoer=(lease.owner, lease.seconds, tx.now())))
    return True


def renew_lease(tx: Transaction, lease: UndoLease) -> None:
    """Extend an undoer's lease, or raise `Fenced` if another has taken its place."""
    tx.put_run(_leased_root(tx, lease)._replace(undoer=(lease.owner, lease.seconds, tx.now())))


def give_back_lease(tx: Transaction, lease: UndoLease) -> None:
    """End an undoer's lease, or raise `Fenced`."""
    tx.put_run(root := _leased_root(tx, lease)._replace(undoer=None))
    note_next_tries(tx, root)


def _leased_root(tx: Transaction, lease: UndoLease) -> RunRow:
    root = tx.run(lease.root_id)
    if root is None or root.undoer is None or root.undoer[0] != lease.owner:
        raise Fenced
    return root


def note_next_tries(tx: Transaction, root: RunRow) -> None:
    """Note in each run of a tree when its next undo may be tried."""
    rows = [row for row in rows_with_effects(tx, [root]) if row.undos_due]
    change_effects(tx, rows, lambda effect: effect)


def begin_try(tx: Transaction, lease: UndoLease, due: DueUndo) -> tuple[EffectRow, float] | None:
    """Count a try at an undo. Return its effect and the time, unless it is no longer due."""
    renew_lease(tx, lease)
    effect = tx.effect(due.run.id, due.effect.key)
    if effect is None or effect.status != "undo_due":
        return None
    effect = effect._replace(undo_tries=effect.undo_tries + 1)
    if effect.undo_tries > MAX_IDLE_RECOVERIES:
        # This undo may be what kills its workers, so the next pause is stored before it is entered.
        effect = _put_off(tx, effect, effect.undo_error or "its tries were cut off")
    tx.put_effects([effect])
    return effect, tx.now()


def end_try(
    tx: Transaction, lease: UndoLease, due: DueUndo, error: str | None, not_before: float = 0.0
) -> None:
    """Store that an undo has worked, or why it is still due and from when it may work."""
    renew_lease(tx, lease)
    effect = tx.effect(due.run.id, due.effect.key)
    if effect is None:  # It was dismissed meanwhile, and then its session was deleted.
        return
    if effect.status != "undo_due":  # It was dismissed meanwhile.
        if error is not None:
            return
        effect = effect.with_status("undo_due", dismissed=False)
    elif error is None:
        _one_less_due(tx, due.run.id)
    if error is None:
        effect = effect.with_status("undone", undo_at=None, undo_error=None)
    else:
        effect = _put_off(tx, effect, error, not_before)
    tx.put_effects([effect])


def _put_off(tx: Transaction, effect: EffectRow, error: str, not_before: float = 0.0) -> EffectRow:
    """Return an effect with the time of its next try, and have a worker look by then."""
    at = max(tx.now() + pause_after(effect.undo_tries), not_before)
    # The row of a failed call's run has no time yet, because the first tries are its owner's.
    if (row := existing(tx, effect.run_id)).undo_at is None or at < row.undo_at:
        tx.put_run(row._replace(undo_at=at))
    return effect._replace(undo_error=error, undo_at=at)


def _one_less_due(tx: Transaction, run_id: str) -> None:
    row = existing(tx, run_id)
    left = row.undos_due - 1
    tx.put_run(row._replace(undos_due=left, undo_at=row.undo_at if left else None))


def dismiss(tx: Transaction, run_id: str, key: str) -> None:
    """Stop trying one due undo of a run, or of a run that is nested in it."""
    due = due_undos(tx, existing(tx, run_id), "all")
    if not (runs := [each.run for each in due if each.effect.key == key]):
        keys = ", ".join(each.effect.key for each in due[:10])
        raise RunConflict(
            f"run {run_id} has no due undo with the key {key!r}: "
            + (f"those that are due have {keys}" if due else "none is due"),
            run_id=run_id,
        )
    change_effects(tx, runs, lambda effect: dismissed(effect) if effect.key == key else effect)


def ids_with_due_undos(tx: Transaction) -> list[str]:
    """Return every run that has a due undo, under any of the marks that such a run can have."""
    queries = [
        Query(marks_between=marks_between(TO_UNDO)),
        Query(statuses=LIVE),
        Query(statuses=("detached",), marks=HANDED_OVER),
    ]
    return [row.id for rows in tx.runs_of_each(queries) for row in rows if row.undos_due]
