"""An owner's writes to its run, and the fence that keeps a former owner from making them.

A run's row names the one claim whose writes are accepted. Each function here checks that name in
the same transaction as it writes. So a worker that has lost its run, however long it was frozen,
cannot change anything in it.
"""

import time
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import attrs

from ..records._calls import CallRow
from ..records._events import Event
from ..records._lifecycle import LastWrite, inherited, with_stop_request
from ..records._rows import RunRow, heard_from, with_events, with_shared
from ..records._state import Change, is_shared
from ..stopping._reasons import Abort, StopReason
from ..stores._store import Transaction
from ._lookups import children_of_calls
from ._stops import HasHandler, bring_to_rest, request_stop
from ._turns import BlockingRun, TurnGrant, take_turn

_CALL_ENDED = Abort("the call that started it has ended")


class Fenced(Exception):
    """The writer is no longer the run's owner."""


@attrs.define(eq=False)
class Batch:
    """All that an owner stores in one transaction."""

    events: list[Event] = attrs.Factory(list)
    calls: list[CallRow] = attrs.Factory(list)
    # How often a model was asked since the last batch.
    requests: int = 0
    shared_changes: Sequence[Change] = ()
    needs_shared_refresh: bool = False
    # An Abort that has reached the owner. It is stored before the tools have unwound.
    abort: StopReason | None = None
    # The calls that end in this batch. A nested run that they have left unfinished is aborted.
    # If an Abort has reached the owner, such a child inherits it from `abort_for_children`.
    ended_calls: Collection[str] = ()
    abort_for_children: StopReason | None = None
    # Set to ask for the run's turn in its session, which may abort the run ahead of it.
    ask_for_turn: HasHandler | None = None
    last_write: LastWrite | None = None


class Committed(NamedTuple):
    """What a batch has stored, with all that the rules have added to it."""

    row: RunRow
    events: list[Event]
    calls: list[CallRow]
    aborted_children: Sequence[RunRow]
    turn: TurnGrant | BlockingRun | None


def append(tx: Transaction, run_id: str, owner: str, batch: Batch) -> Committed:
    """Store an owner's batch, or raise `Fenced` if it is no longer the owner."""
    row = tx.run(run_id)
    if row is None or row.owner != owner:
        raise Fenced
    events = batch.events
    row = with_events(heard_from(row, tx.now()), events, time.time(), requests=batch.requests)
    tx.add_events(run_id, events)
    tx.put_calls(run_id, batch.calls)
    for change in batch.shared_changes:
        tx.change_shared(row.app, row.user, change)
    if batch.abort is not None:
        row = with_stop_request(row, batch.abort)

    # This goes with the results, so no child stays resumable once its parent's call has one.
    aborted = []
    for child in children_of_calls(tx, row, batch.ended_calls) if batch.ended_calls else ():
        abort = batch.abort_for_children or row.reason
        reason = inherited(abort) if isinstance(abort, Abort) else _CALL_ENDED
        aborted.append(request_stop(tx, child, reason))

    turn = None
    if batch.ask_for_turn is not None and row.reason is None:
        row, turn = take_turn(tx, row, tx.events(run_id), batch.ask_for_turn)
    if batch.needs_shared_refresh:
        row = with_shared(row, events, tx.shared(row.app, row.user))
    if (write := batch.last_write) is None:
        tx.put_run(row)
        return Committed(row, events, batch.calls, aborted, turn)

    row, last_events, last_calls = bring_to_rest(tx, row, write)
    if write.handled is not None and row.status == "aborted":
        tx.change_shared(row.app, row.user, write.handled.change.only(is_shared))
    return Committed(row, events + last_events, batch.calls + last_calls, aborted, turn)


def renew(tx: Transaction, owners: Iterable[tuple[str, str]]) -> list[str]:
    """Extend the leases of (run id, owner) pairs, and return the owners that were replaced."""
    lost = []
    for run_id, owner in owners:
        row = tx.run(run_id)
        if row is not None and row.owner == owner:
            tx.put_run(heard_from(row, tx.now()))
        else:
            lost.append(owner)
    return lost
