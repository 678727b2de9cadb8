"""Finding the runs that wait for a worker, and counting the deaths that each has seen.

Only a death counts against a run. A worker that hands a run over stores its ending, so a run whose
row is still live when it is picked up has lost its worker. The count starts again whenever the
run's tree has made progress.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ..records._lifecycle import LIVE
from ..records._limits import MAX_IDLE_RECOVERIES
from ..records._record import is_handed_over
from ..records._rows import RENEWALS_PER_LEASE, RunRow
from ..stores._store import Query, Transaction
from ._lookups import is_owned, tree, trees


class LeftRun(NamedTuple):
    """A run that waits for a worker, or an Abort that nobody is finishing."""

    row: RunRow
    # How many workers in a row have died with it, while it made no progress.
    deaths: int = 0
    # For how many seconds the last of those had it, at least and at most.
    last_worker_lived: tuple[float, float] = 0.0, 0.0

    @property
    def is_suspect(self) -> bool:
        """Whether it may be what kills its workers, and is still to be tried again."""
        return 1 < self.deaths <= MAX_IDLE_RECOVERIES


def left_behind(tx: Transaction, app: str) -> list[LeftRun]:
    """Return the root runs that wait for a worker, and the unfinished Aborts, oldest first."""
    # Every worker asks this often, and nearly all live runs have owners. Their rows stay unread.
    live = tx.ownerships(Query(app=app, statuses=LIVE))
    unowned, handed_over = tx.runs_of_each(
        [
            Query(ids=[each.id for each in live if not is_owned(tx, each)]),
            Query(app=app, statuses=("detached",), reasons=("Handover", "LeaseLost")),
        ]
    )
    rows = [
        row
        for row in sorted(unowned + handed_over, key=lambda row: row.created_at)
        if not is_owned(tx, row)
        and (row.status == "stopping" or (not row.parent_id and is_handed_over(row, owned=False)))
    ]
    # Progress matters only where there is a count to start again.
    nested = trees(tx, [row for row in rows if row.recoveries])
    return [LeftRun(row, _deaths(row, nested.get(row.id, ())), _lived(tx, row)) for row in rows]


def with_deaths_counted(tx: Transaction, row: RunRow) -> RunRow:
    """Return the row of a run that is being picked up, with its count brought up to date."""
    whole = tree(tx, row)
    return row._replace(recoveries=_deaths(row, whole), recovered_at=_progress(whole))


def _deaths(row: RunRow, whole: Sequence[RunRow]) -> int:
    if row.status == "stopping":
        return row.handler_claims + (row.owner is not None)
    earlier = row.recoveries if _progress(whole) <= row.recovered_at else 0
    # A run that waited in a queue has taken down no worker.
    return earlier + (row.status == "running")


def _progress(whole: Sequence[RunRow]) -> int:
    return sum(each.progress for each in whole)


def _lived(tx: Transaction, row: RunRow) -> tuple[float, float]:
    """A worker has died after its last write, before its next renewal was due, and before now."""
    if row.handler_claims:  # A handler's claim leaves `started_at` as it was.
        return 0.0, 0.0
    died_by = min(row.seen_at + row.lease / RENEWALS_PER_LEASE, tx.now())
    return max(0.0, row.seen_at - row.started_at), max(0.0, died_by - row.started_at)
