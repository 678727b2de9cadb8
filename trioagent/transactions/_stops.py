"""Stopping a stored run, and bringing it to rest.

If a run has an owner, a stop is only a request in its row, and the owner carries it out. If it has
none, nothing is left to unwind, and the stop is carried out here. Both ways end in `bring_to_rest`,
which in the same transaction passes an Abort on to every nested run, and makes the undos due.
"""

import time
from collections.abc import Callable
from typing import TypeAlias

from ..records._calls import CallRow
from ..records._errors import RunConflict
from ..records._events import Event, ToolReport, ToolResult, change_of
from ..records._lifecycle import (
    FINAL,
    LIVE,
    LastWrite,
    Stopped,
    built_in,
    can_be_stopped,
    conclude,
    inherited,
    weigh_stored_stop,
    with_stop_request,
)
from ..records._rows import RunRow, with_events
from ..records._state import is_shared
from ..stopping._reasons import Abort, Rollback, StopReason, strength, stronger
from ..stores._store import Transaction, holder_of
from ._answers import decline_above
from ._effects import choose_for_rollback, give_up_run, rows_with_effects
from ._lookups import children, existing, is_owned, later_run

# Whether the process that stops a run has that run's abort handler.
HasHandler: TypeAlias = Callable[[RunRow], bool]


def bring_to_rest(
    tx: Transaction, row: RunRow, write: LastWrite
) -> tuple[RunRow, list[Event], list[CallRow]]:
    """Store a run's ending, and return its row with the events and receipts that were added."""
    unfinished = [call for call in tx.calls(row.id) if call.phase != "closed"]
    has_undos, ending = False, weigh_stored_stop(row, write.ending)
    if row.effects_in_tree and isinstance(ending, Stopped) and isinstance(ending.reason, Abort):
        tx.put_run(row)
        also_finished = isinstance(ending.reason, Rollback) or not row.is_interrupted
        row = give_up_run(tx, row, also_finished=also_finished)
        has_undos = any(each.undos_due for each in rows_with_effects(tx, [row]))
    row, events, calls = conclude(row, unfinished, write, has_undos=has_undos)
    row = with_events(row, events, time.time())
    if row.status == "rolled_back":
        row = row._replace(checkpoint=None)
    tx.add_events(row.id, events)
    tx.put_calls(row.id, calls)
    for event in events:
        if isinstance(event, ToolResult | ToolReport) and (change := change_of(event)):
            # This outcome was held back, so no batch has applied its change to the shared keys.
            tx.change_shared(row.app, row.user, change.only(is_shared))
    tx.put_run(row)
    if isinstance(row.reason, Abort):
        # The newest goes first, because only a session's latest run can be rolled back.
        for child in reversed(children(tx, row)):
            request_stop(tx, child, passed_on(tx, row.reason, child))
    return row, events, calls


def passed_on(tx: Transaction, abort: Abort, child: RunRow) -> StopReason:
    """Return a parent's Abort as it reaches a child.

    A Rollback becomes a plain Abort if a later run in the child's session has built on the child.
    """
    keep = isinstance(abort, Rollback) and later_run(tx, child)
    return inherited(Abort(abort.message) if keep else abort)


def request_stop(
    tx: Transaction, row: RunRow, reason: StopReason, has_handler: HasHandler | None = None
) -> RunRow:
    """Ask the run's owner to stop it, or stop it here if it has none. Return its new row.

    By giving `has_handler`, the caller promises to run the undos and the abort handler itself if
    the run is left "stopping".
    """
    will_undo = has_handler is not None
    if not can_be_stopped(row.status, reason):
        return row
    if is_owned(tx, row):
        row = with_stop_request(row, reason)
        tx.put_run(row)
        return row
    if has_handler is not None and has_handler(row):
        row = row._replace(has_handler=True)
    if row.status in LIVE:
        return end_without_owner(tx, row, reason, will_undo=will_undo)
    if isinstance(reason, Abort):
        if will_undo and row.parent_id is not None:
            decline_above(tx, row)
        return bring_to_rest(tx, row, LastWrite(Stopped(reason), will_undo=will_undo))[0]
    if row.status == "detached" and strength(reason) > strength(row.reason):
        # A Detach after a Handover keeps `recover` from picking the run up.
        row = row._replace(reason=built_in(reason), updated_at=time.time())
        tx.put_run(row)
    return row


def end_without_owner(
    tx: Transaction, row: RunRow, reason: StopReason, *, will_undo: bool = False
) -> RunRow:
    """End a live run whose owner is gone, and fence that owner out of the whole tree."""
    reason = stronger(row.reason, reason) or reason
    for child in children(tx, row, LIVE):
        same_process = holder_of(child.owner or "") == holder_of(row.owner or "")
        if same_process or not is_owned(tx, child):
            end_without_owner(tx, child, inherited(reason))
    write = LastWrite(Stopped(reason), will_undo=will_undo)
    return bring_to_rest(tx, row._replace(owner=None), write)[0]


def end_after_undos(tx: Transaction, run_id: str) -> RunRow:
    """Give its final status to an ownerless run that was "stopping" only for its undos."""
    row = existing(tx, run_id)
    if row.status == "stopping" and row.owner is None and row.handler != "due":
        assert row.reason is not None
        return bring_to_rest(tx, row, LastWrite(Stopped(row.reason)))[0]
    return row


def prepare_rollback(tx: Transaction, row: RunRow, effects: str | None) -> RunRow:
    """Return the row to roll back, or raise `RunConflict`, as when a later run has built on it."""
    if later := later_run(tx, row):
        raise RunConflict(
            f"run {row.id} cannot be rolled back, as it is not its session's latest: "
            f"roll back run {later.id} first",
            run_id=row.id,
        )
    if row.status != "rolled_back":
        choose_for_rollback(tx, row, effects, is_over=row.status in FINAL)
    return row
