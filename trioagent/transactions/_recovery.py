"""Finding the runs that wait for a worker, and counting the deaths that each has seen.

Only a death counts against a run. A worker that hands a run over stores its ending, so a run whose
row is still live when it is picked up has lost its worker. The count starts again whenever the
run's tree has made progress.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..records._lifecycle import LIVE
from ..records._limits import MAX_IDLE_RECOVERIES
from ..records._marks import HANDED_OVER, TO_UNDO, TO_WAKE, due_time, marks_between, wake_time
from ..records._record import is_handed_over
from ..records._rows import RENEWALS_PER_LEASE, RunRow
from ..stores._store import Query, Transaction
from ._lookups import is_owned, roots_of, tree, trees


class LeftRun(NamedTuple):
    """A run that waits for a worker, or an Abort that nobody is finishing."""

    row: RunRow
    # How many workers in a row have died with it, while it made no progress.
    deaths: int = 0
    # For how many seconds the last of those workers had the run, at least and at most.
    last_worker_lived: tuple[float, float] = 0.0, 0.0

    @property
    def is_suspect(self) -> bool:
        """Whether it may be what kills its workers, and is still to be tried again."""
        return 1 < self.deaths <= MAX_IDLE_RECOVERIES


class Look(NamedTuple):
    """All that waits for a worker of one app."""

    # The root runs that are handed over, due or answered, and the unfinished Aborts, oldest first.
    runs: list[LeftRun]
    # The ids of the roots under which it is time to try an undo.
    undos: list[str]
    # Whether more runs may be due or answered than were asked for.
    is_cut_short: bool = False
    # When this look was taken, on the store's clock.
    at: float = 0.0


def left_behind(tx: Transaction, app: str | None, most_due: int | None = None) -> Look:
    """Return what waits for a worker, at a cost that does not grow with the runs that sleep.

    Of the runs that are due or answered, it reads only the `most_due` that are the longest overdue.
    """
    # Every worker asks this often, and nearly all live runs have owners. Their rows stay unread.
    live = tx.ownerships(Query(app=app, statuses=LIVE))
    now = tx.now()
    unowned, handed_over, to_wake, to_undo = tx.runs_of_each(
        [
            Query(ids=[each.id for each in live if not is_owned(tx, each)]),
            Query(app=app, statuses=("detached",), marks=HANDED_OVER),
            Query(app=app, marks_between=marks_between(TO_WAKE, last=now), limit=most_due),
            # A nested run may have another app than its root, whose workers have its effects.
            Query(marks_between=marks_between(TO_UNDO, last=now)),
        ]
    )
    rows = [
        row
        for row in unowned + handed_over
        if not is_owned(tx, row)
        and (row.status == "stopping" or (not row.parent_id and is_handed_over(row, owned=False)))
    ]
    rows += [row for row in to_wake + to_undo if wake_time(row) <= now and app in (None, row.app)]
    rows.sort(key=lambda row: row.created_at)
    # Due undos are found whatever their run's mark is, because they must not have to wait for a
    # worker that can continue the run.
    seen = to_undo + unowned + handed_over
    roots = roots_of(tx, (row for row in seen if row.undo_at is not None and row.undo_at <= now))
    undos = [root.id for root in roots if app in (None, root.app)]
    # Progress only resets a count of deaths, so the trees of runs that have none are not read.
    nested = trees(tx, [row for row in rows if row.recoveries])
    runs = [LeftRun(row, _deaths(row, nested.get(row.id, ())), _lived(tx, row)) for row in rows]
    return Look(runs, undos, len(to_wake) == most_due, now)


def seconds_until_due(tx: Transaction, app: str | None, since: float) -> float:
    """Return in how many seconds the next run is to be woken, or the next undo tried.

    The result is negative if that time has already come, but later than the look at `since`.
    """
    # A mark is rounded to a millisecond, so the first few runs may have been due before `since`.
    soonest = tx.runs_of_each(
        Query(app=its_app, marks_between=marks_between(kind, first=since), limit=100)
        for kind, its_app in ((TO_WAKE, app), (TO_UNDO, None))
    )
    times = (due_time(row) for rows in soonest for row in rows)
    return min((at - tx.now() for at in times if at > since), default=math.inf)


def with_deaths_counted(tx: Transaction, row: RunRow) -> RunRow:
    """Return the row of a run that is being picked up, with its count brought up to date."""
    whole = tree(tx, row)
    return row._replace(recoveries=_deaths(row, whole), recovered_at=_progress(whole))


def _deaths(row: RunRow, whole: Sequence[RunRow]) -> int:
    if row.status == "stopping":
        return row.handler_claims + (row.owner is not None)
    if row.status == "waiting":  # It has come to rest since, so it does not kill its workers.
        return 0
    earlier = row.recoveries if _progress(whole) <= row.recovered_at else 0
    # A run that was only waiting in a queue cannot have killed its worker.
    return earlier + (row.status == "running")


def _progress(whole: Sequence[RunRow]) -> int:
    return sum(each.progress for each in whole)


def _lived(tx: Transaction, row: RunRow) -> tuple[float, float]:
    """Return for how many seconds the dead worker had the run, at least and at most.

    It died after its last write, before its next renewal was due, and before now.
    """
    if row.handler_claims:  # A handler's claim leaves `started_at` as it was.
        return 0.0, 0.0
    died_by = min(row.seen_at + row.lease / RENEWALS_PER_LEASE, tx.now())
    return max(0.0, row.seen_at - row.started_at), max(0.0, died_by - row.started_at)
