"""Stopping and ending stored runs. Each function runs inside one store transaction."""

import time
from collections.abc import Callable

from ..records._events import Event
from ..records._record import CallRow, RunRow
from ..records._status import LIVE, built_in, can_be_stopped, inherited
from ..records._writes import Ending, conclude, with_events, with_stop_request
from ..stopping._reasons import Abort, Rollback, StopReason, strength, stronger
from ..stores._store import Transaction, holder_of
from ._rows import children, is_owned, later_run

# Whether the one who stops a run has its abort handler.
Handles = Callable[[RunRow], bool]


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
