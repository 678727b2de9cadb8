"""Reading a session's history from its latest checkpoint on.

A run's row names the latest checkpoint before its turn, so nothing has to be read to find one.
That name is only a hint. If it leads nowhere, or an older release has left none, the whole session
is read, which gives the same history.
"""

import itertools
import math
from collections.abc import Collection, Sequence

from ..records._checkpoint import Past, pointed_to
from ..records._rows import RunRow, in_order
from ..stores._store import Query, Transaction
from ._lookups import session_rows, stays


def latest_checkpoint(recent: Sequence[RunRow], without: Collection[RunRow] = ()) -> str | None:
    """Return the run with the latest checkpoint, given the `recent_rows` of its session."""
    hints = [
        row.id if _has_checkpoint(row) and row not in without else row.checkpoint_in
        for row in in_order(filter(stays, recent))
    ]
    return next(filter(None, reversed(hints)), None)


def read_past_before(tx: Transaction, row: RunRow) -> Past:
    """Return the history that a run which has just got its turn builds on."""
    [past] = read_pasts(tx, [row], before=row.turn)
    return past


def read_pasts(tx: Transaction, rows: Sequence[RunRow], before: float = math.inf) -> list[Past]:
    """Return the history of each run's session, without the turns from `before` on."""
    plans = []
    wanted: dict[str, set[int] | None] = {}
    for found in _rows_from_checkpoints(tx, rows):
        turns = [row for row in in_order(found) if row.turn < before]
        start = max((at for at, row in enumerate(turns) if _has_checkpoint(row)), default=None)
        checkpoint = None if start is None else turns[start].checkpoint
        picks = pointed_to(checkpoint) if checkpoint else {}
        for run_id, seqs in picks.items():
            if (so_far := wanted.setdefault(run_id, set())) is not None:
                so_far |= seqs
        wanted.update((row.id, None) for row in turns[start:])
        plans.append((turns[start:], checkpoint, picks))
    events = tx.events_of(wanted)
    return [
        Past(
            [event for row in turns for event in events[row.id]],
            checkpoint,
            [event for run_id in picks for event in events[run_id]],
        )
        for turns, checkpoint, picks in plans
    ]


def _rows_from_checkpoints(tx: Transaction, rows: Sequence[RunRow]) -> list[list[RunRow]]:
    """Return, for each run's session, the run that has its checkpoint and all later turns.

    If a session has no usable checkpoint, all of its runs are returned.
    """
    hints = [row.id if _has_checkpoint(row) else row.checkpoint_in for row in rows]
    found = tx.runs_of_each(
        Query(*row.session, after=hint, inclusive=True)
        for row, hint in zip(rows, hints, strict=True)
    )
    starts = {at: found[at][0] for at, hint in enumerate(hints) if hint and found[at]}
    usable = {at: start for at, start in starts.items() if _has_checkpoint(start)}
    misled = [at for at, hint in enumerate(hints) if hint and at not in usable]
    whole = session_rows(tx, (rows[at].session for at in misled))
    for at in misled:
        found[at] = whole[rows[at].session]
    ids = list(itertools.chain(*(start.overtaken or () for start in usable.values())))
    overtaken = {row.id: row for row in tx.runs(Query(ids=ids))}
    for at, start in usable.items():
        found[at] += [overtaken[run_id] for run_id in start.overtaken or ()]
    return found


def _has_checkpoint(row: RunRow) -> bool:
    return row.checkpoint is not None and stays(row)
