"""The mark of a run: one word by which a worker finds what is waiting for it, through an index.

Workers look for work all the time, so a look must cost the same however many runs are asleep. Each
store therefore indexes its runs by this word, which is computed from the row. It is one of four
things.

- The class of the run's reason, such as "Abort" or "Handover".
- `ANSWERED`, for a live run whose owner has answers to take in.
- "1" and a time, for a root run that is to be woken then.
- "2" and a time, for a run with due undos. The time is that of its next try, or of its waking.

A run has only one mark. So a stop or an answer of a live run, or a Handover, hides the mark of its
due undos. Whoever looks for undos must therefore also look at the live runs, and at those that are
`HANDED_OVER`.

A time is written with a fixed number of digits, so that times sort in order in any collation, and
before the name of any reason. Marks are part of the store format.
"""

import math
from typing import Literal, TypeAlias

from ..stopping._reasons import Handover
from ._lifecycle import LIVE
from ._questions import earliest_deadline
from ._rows import RunRow

ANSWERED = "Answered"
HANDED_OVER = "Handover", "LeaseLost"

MarkKind: TypeAlias = Literal["1", "2"]
TO_WAKE: MarkKind = "1"
TO_UNDO: MarkKind = "2"

_DIGITS = 15


def mark_of(row: RunRow) -> str | None:
    """Return the word under which a run is indexed, if any."""
    name = None if row.reason is None else type(row.reason).__name__
    if not (row.questions or row.undos_due):
        return name
    # A stop and a handover go first. Once that is dealt with, the other mark comes back.
    is_handed_over = isinstance(row.reason, Handover) and row.parent_id is None
    if is_handed_over or (name and row.status in LIVE):
        return name
    if row.answers and row.status in LIVE:
        return ANSWERED
    if row.undos_due:
        return _mark(TO_UNDO, due_time(row))
    return _mark(TO_WAKE, at) if (at := wake_time(row)) < math.inf else name


def marks_between(kind: MarkKind, first: float = 0.0, last: float = math.inf) -> tuple[str, str]:
    """Return the lowest and the highest mark of a kind whose time may lie in a span."""
    return _mark(kind, first), _mark(kind, last)


def wake_time(row: RunRow) -> float:
    """Return from when a worker is to resume a waiting run, which is infinity if none is to."""
    if row.status != "waiting" or row.parent_id is not None:
        return math.inf
    deadline = 0.0 if row.answers else earliest_deadline(row.questions)
    return math.inf if deadline is None else deadline


def due_time(row: RunRow) -> float:
    """Return from when a worker has something to do for a run: to wake it, or to try an undo."""
    return min(wake_time(row), math.inf if row.undo_at is None else row.undo_at)


def _mark(kind: MarkKind, at: float) -> str:
    return f"{kind}{int(min(max(at, 0.0) * 1000, 10**_DIGITS - 1)):0{_DIGITS}d}"
