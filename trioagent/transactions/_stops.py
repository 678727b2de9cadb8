"""Stopping a stored run, and bringing it to rest.

If a run has an owner, a stop is only a request in its row, and the owner carries it out. If it has
none, nothing is left to unwind, and the stop is carried out here. Both ways end in `bring_to_rest`,
which passes an Abort on to every nested run in the same transaction.
"""

import time
from collections.abc import Callable
from typing import TypeAlias

from ..records._calls import CallRow
from ..records._errors import RunConflict
from ..records._events import Event
from ..records._lifecycle import (
    LIVE,
    LastWrite,
    Stopped,
    built_in,
    can_be_stopped,
    conclude,
    inherited,
    with_stop_request,
)
from ..records._rows import RunRow, with_events
from ..stopping._reasons import Abort, Rollback, StopReason, strength, stronger
from ..stores._store import Transaction, holder_of
from ._lookups import children, is_owned, later_run

# Whether the process that stops a run has that run's abort handler.
HasHandler: TypeAlias = Callable[[RunRow], bool]


def bring_to_rest(
    tx: Transaction, row: RunRow, write: LastWrite
) -> tuple[RunRow, list[Event], list[CallRow]]:
    """Store a run's ending, and return its row with the events and receipts that were added."""
    unfinished = [call for call in tx.calls(row.id) if call.phase != "closed"]
    row, events, calls = conclude(row, unfinished, write)
    row = with_events(row, events, time.time())
    if row.status == "rolled_back":
        row = row._replace(checkpoint=None)
    tx.add_events(row.id, events)
    tx.put_calls(row.id, calls)
    tx.put_run(row)
    if isinstance(row.reason, Abort):
        # The newest goes first, because only a session's latest run can be rolled back.
        for child in reversed(children(tx, row)):
            request_stop(tx, child, passed_on(tx, row.reason, child))
    return row, events, calls


def passed_on(tx: Transaction, abort: Abort, child: RunRow) -> StopReason:
    """Return a parent's Abort as it reaches a child, which stays if a later run has built on it."""
    keep = isinstance(abort, Rollback) and later_run(tx, child)
    return inherited(Abort(abort.message) if keep else abort)


def request_stop(
    tx: Transaction, row: RunRow, reason: StopReason, has_handler: HasHandler | None = None
) -> RunRow:
    """Ask the run's owner to stop it, or stop it here if it has none. Return its new row."""
    if not can_be_stopped(row.status, reason):
        return row
    if is_owned(tx, row):
        row = with_stop_request(row, reason)
        tx.put_run(row)
        return row
    if has_handler is not None and has_handler(row):
        row = row._replace(has_handler=True)
    if row.status in LIVE:
        return end_without_owner(tx, row, reason)
    if isinstance(reason, Abort):
        return bring_to_rest(tx, row, LastWrite(Stopped(reason)))[0]
    if row.status == "detached" and strength(reason) > strength(row.reason):
        # A Detach after a Handover keeps `recover` from picking the run up.
        row = row._replace(reason=built_in(reason), updated_at=time.time())
        tx.put_run(row)
    return row


def end_without_owner(tx: Transaction, row: RunRow, reason: StopReason) -> RunRow:
    """End a live run whose owner is gone, and fence that owner out of the whole tree."""
    reason = stronger(row.reason, reason) or reason
    for child in children(tx, row, LIVE):
        same_process = holder_of(child.owner or "") == holder_of(row.owner or "")
        if same_process or not is_owned(tx, child):
            end_without_owner(tx, child, inherited(reason))
    return bring_to_rest(tx, row._replace(owner=None), LastWrite(Stopped(reason)))[0]


def check_latest(tx: Transaction, row: RunRow) -> None:
    """Raise `RunConflict` if a later run has built on this one, so it cannot be rolled back."""
    if later := later_run(tx, row):
        raise RunConflict(
            f"run {row.id} cannot be rolled back, as it is not its session's latest: "
            f"roll back run {later.id} first",
            run_id=row.id,
        )
