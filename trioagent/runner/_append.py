"""An owner's write, behind the fence. It runs inside one store transaction."""

import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..records._events import Event
from ..records._record import CallRow, RunRow
from ..records._state import Change, is_shared
from ..records._status import inherited
from ..records._writes import Ending, heard_from, with_events, with_shared, with_stop_request
from ..stopping._reasons import Abort, StopReason
from ..stores._store import Transaction
from ._endings import Handles, finish, request_stop
from ._rows import Fenced, children_of_calls
from ._turns import Seat, take_turn

_CALL_ENDED = Abort("the call that started it has ended")


class Batch:
    """All that an owner stores in one transaction."""

    shared: Sequence[Change] = ()
    refresh_shared = False
    model_calls = 0
    # The calls that end here and may have left a child unfinished. Each has the children that
    # its last attempt has started, if there was one.
    sweep: dict[str, Collection[str] | None]
    # The Abort that the run is under, if any. Those children then inherit it.
    sweep_reason: StopReason | None = None
    abort: StopReason | None = None
    # Set to ask for the run's turn in its session.
    turn_with: Handles | None = None

    def __init__(self, ending: Ending | None = None) -> None:
        self.events: list[Event] = []
        self.calls: list[CallRow] = []
        self.sweep = {}
        self.ending = ending


class Committed(NamedTuple):
    row: RunRow
    events: list[Event]
    calls: list[CallRow]
    swept: Sequence[RunRow]
    turn: Seat | None


def append(tx: Transaction, run_id: str, owner: str, batch: Batch) -> Committed:
    """Store an owner's batch, if it still is the owner."""
    row = tx.run(run_id)
    if row is None or row.owner != owner:
        raise Fenced
    events = batch.events
    row = with_events(heard_from(row, tx.now()), events, time.time(), model_calls=batch.model_calls)
    tx.add_events(run_id, events)
    tx.put_calls(run_id, batch.calls)
    for change in batch.shared:
        tx.change_shared(row.app, row.user, change)
    if batch.abort is not None:
        row = with_stop_request(row, batch.abort)

    swept = []
    for child in children_of_calls(tx, row, batch.sweep) if batch.sweep else ():
        abort = batch.sweep_reason or row.reason
        reason = inherited(abort) if isinstance(abort, Abort) else _CALL_ENDED
        swept.append(request_stop(tx, child, reason))

    turn = None
    if batch.turn_with is not None and row.reason is None:
        row, turn = take_turn(tx, row, tx.events(run_id), batch.turn_with)
    if batch.refresh_shared:
        row = with_shared(row, events, tx.shared(row.app, row.user))
    if batch.ending is None:
        tx.put_run(row)
        return Committed(row, events, batch.calls, swept, turn)

    row, last_events, last_calls = finish(tx, row, batch.ending)
    if batch.ending.handled is not None and row.status == "aborted":
        tx.change_shared(row.app, row.user, batch.ending.handled.change.only(is_shared))
    return Committed(row, events + last_events, batch.calls + last_calls, swept, turn)
