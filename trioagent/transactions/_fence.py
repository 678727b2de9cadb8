"""An owner's writes to its run, and the fence that keeps a former owner from making them.

A run's row names the one claim whose writes are accepted. Each function here checks that name in
the same transaction as it writes. So a worker that has lost its run, however long it was frozen,
cannot change anything in it.
"""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from ..records._calls import CallRow
from ..records._effects import EffectRow
from ..records._events import Event, Outcome, Usage, maker_of
from ..records._history import History
from ..records._lifecycle import LastWrite, with_stop_request
from ..records._rows import RENEWALS_PER_LEASE, RunRow, with_events, with_shared
from ..records._state import Change, is_shared
from ..stopping._reasons import Abort, LeaseLost, StopReason
from ..stores._store import Transaction
from ._answers import ended_waits, set_deadlines, with_answers_from_below
from ._effects import EffectWrite, GiveUp, Keep, give_up, keep, store_effects
from ._lookups import children_of_calls, existing
from ._reads import own_effects
from ._stops import HasHandler, bring_to_rest, passed_on, request_stop
from ._turns import BlockingRun, TurnGrant, take_turn

_CALL_ENDED = Abort("the call that started it has ended")


class Fenced(Exception):
    """The writer is no longer the run's owner."""


@attrs.define(eq=False)
class Batch:
    """All that an owner stores in one transaction."""

    events: list[Event] = attrs.Factory(list)
    calls: list[CallRow] = attrs.Factory(list)
    effects: tuple[EffectWrite, ...] = ()
    # Which effects are to be kept or undone.
    verdicts: tuple[GiveUp | Keep, ...] = ()
    # The errors of calls and steps, which become their outcomes once their undos have had a try.
    held_back: tuple[Outcome, ...] = ()
    # How often a model was asked since the last batch.
    requests: int = 0
    # The usage of the nested runs in other stores that have written since the last batch.
    usage_elsewhere: Mapping[str, Usage] | None = None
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
    # The silent owners that this run has already given a moment to come back.
    waited_for: Collection[str | None] = ()
    # Set once the run has outlived its trial, so that earlier deaths no longer count against it.
    is_acquitted: bool = False
    # Whether to end the waits that are answered or due. An owner that is letting go leaves them
    # open, or the run could rest with nothing left to wake it.
    ends_waits: bool = False
    last_write: LastWrite | None = None
    # Set to let go of a sealed run, whose undos and abort handler are left for another worker.
    leaves_stopping: bool = False
    # This is stored only with the last write, because every later write of the row would repeat it.
    checkpoint: Mapping[str, Any] | None = None

    def look_at_shared_keys(self, history: History) -> None:
        """Work out how the events bear on the shared keys, given the `history` before them."""
        self.shared_changes = history.shared_changes(self.events)
        self.needs_shared_refresh = history.needs_shared_refresh(self.events)


class Committed(NamedTuple):
    """What a batch has stored, with all that the rules have added to it."""

    row: RunRow
    events: list[Event]
    calls: list[CallRow]
    aborted_children: Sequence[RunRow]
    turn: TurnGrant | BlockingRun | None
    effects: Sequence[EffectRow]


def append(tx: Transaction, run_id: str, owner: str, batch: Batch) -> Committed:
    """Store an owner's batch, or raise `Fenced` if it is no longer the owner."""
    row = tx.run(run_id)
    if row is None or row.owner != owner:
        raise Fenced
    events = batch.events
    set_deadlines(tx, events)
    row = with_events(_heard_from(tx, row), events, time.time(), requests=batch.requests)
    if row.questions:
        row = with_answers_from_below(tx, row, events)
        if batch.ends_waits and (ends := ended_waits(tx, row)):
            row, events = with_events(row, ends, time.time()), events + ends
    tx.add_events(run_id, events)
    tx.put_calls(run_id, batch.calls)
    effects: Sequence[EffectRow] = ()
    if batch.effects:
        row, effects = store_effects(tx, row, batch.effects)
    for change in batch.shared_changes:
        tx.change_shared(row.app, row.user, change)
    if batch.abort is not None:
        row = with_stop_request(row, batch.abort)
    if batch.is_acquitted:
        row = row._replace(recoveries=0)
    if batch.usage_elsewhere:
        row = row._replace(usage_elsewhere={**row.usage_elsewhere, **batch.usage_elsewhere})

    # Children are aborted together with their calls' results, so none can stay resumable after.
    aborted = []
    for child in children_of_calls(tx, row, batch.ended_calls) if batch.ended_calls else ():
        abort = batch.abort_for_children or row.reason
        reason = passed_on(tx, abort, child) if isinstance(abort, Abort) else _CALL_ENDED
        aborted.append(request_stop(tx, child, reason))
    if batch.verdicts or batch.held_back:
        row = _apply_verdicts(tx, row, batch)
        # The store does not list an effect that this batch has taken back.
        effects = [*effects, *own_effects(tx, row)]

    turn = None
    if batch.ask_for_turn is not None and row.reason is None:
        row, turn = take_turn(tx, row, tx.events(run_id), batch.ask_for_turn, batch.waited_for)
    if batch.needs_shared_refresh:
        row = with_shared(row, batch.events, tx.shared(row.app, row.user))
    if batch.leaves_stopping:
        row = _left_to_others(row)
    if (write := batch.last_write) is None:
        tx.put_run(row)
        return Committed(row, events, batch.calls, aborted, turn, effects)

    if batch.checkpoint is not None:
        row = row._replace(checkpoint=batch.checkpoint)
    row, last_events, last_calls = bring_to_rest(tx, row, write)
    if write.handled is not None and row.status == "aborted":
        tx.change_shared(row.app, row.user, write.handled.change.only(is_shared))
    if isinstance(row.reason, Abort):
        effects = own_effects(tx, row)
    return Committed(row, events + last_events, batch.calls + last_calls, aborted, turn, effects)


def _apply_verdicts(tx: Transaction, row: RunRow, batch: Batch) -> RunRow:
    held_back = {maker_of(each): each for each in (*row.held_back, *batch.held_back)}
    tx.put_run(row := row._replace(held_back=tuple(held_back.values())))
    for verdict in batch.verdicts:
        keep(tx, row, verdict) if isinstance(verdict, Keep) else give_up(tx, row, verdict)
    return existing(tx, row.id)


def append_kept(tx: Transaction, before: RunRow, batch: Batch, *, let_go: bool) -> RunRow:
    """Store a batch whose first write has failed, and return the row. `before` precedes the batch.

    That write may have been stored all the same. Only the owner adds events, so the row's
    `last_seq` shows whether it was. A batch without events does no harm if it is stored twice.
    """
    row = tx.run(before.id)
    if row is None or row.owner is None or row.owner != before.owner:
        raise Fenced
    if row.last_seq == before.last_seq:
        row = append(tx, row.id, row.owner, batch).row
    if let_go and row.owner is not None:  # The rest of its Abort is left to the next owner.
        tx.put_run(row := _left_to_others(row))
    return row


def _left_to_others(row: RunRow) -> RunRow:
    return row._replace(owner=None, handler_claims=0)


def renew(tx: Transaction, owners: Iterable[tuple[str, str]]) -> dict[str, StopReason]:
    """Extend the leases of (run id, owner) pairs. Return, by owner, why a run has to stop."""
    stops: dict[str, StopReason] = {}
    for run_id, owner in owners:
        row = tx.run(run_id)
        if row is None or row.owner != owner:
            stops[owner] = LeaseLost()
            continue
        tx.put_run(_heard_from(tx, row))
        if row.reason is not None:
            stops[owner] = row.reason
    return stops


def _heard_from(tx: Transaction, row: RunRow) -> RunRow:
    """Return the row of a run whose owner has just written, which renews its lease."""
    now = tx.now()
    ran = now - row.seen_at if row.turn and now > row.seen_at else 0.0
    if ran > (interval := row.lease / RENEWALS_PER_LEASE):
        # An outage or a step of the clock does not count as running time.
        ran = min(ran, interval + tx.steady_for(interval))
    return row._replace(seen_at=now, seconds=row.seconds + ran)
