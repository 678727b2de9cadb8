"""The writes of a run's owner, and stops. Each function runs inside one store transaction."""

import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import attrs

from ..records._errors import RunNotFound
from ..records._events import Event
from ..records._record import CallRow, RunRow
from ..records._state import Change
from ..records._status import FINAL, LIVE, RESUMABLE, built_in
from ..records._writes import Ending, conclude, with_events, with_stop_request
from ..stopping._reasons import Abort, StopReason, strength, stronger
from ..stores._store import Query, Transaction, holder_of


class Fenced(Exception):
    """The writer is no longer the run's owner."""


@attrs.define
class Batch:
    """All that an owner stores in one transaction."""

    events: list[Event] = attrs.Factory(list)
    calls: list[CallRow] = attrs.Factory(list)
    shared: Sequence[Change] = ()
    refresh_shared: bool = False
    model_calls: int = 0
    # Calls that get their result here, and may have left a child unfinished.
    sweep: Collection[str] = ()
    abort: Abort | None = None
    ending: Ending | None = None


class Committed(NamedTuple):
    row: RunRow
    events: list[Event]
    calls: list[CallRow]
    swept: Sequence[RunRow] = ()


def append(tx: Transaction, run_id: str, owner: str, batch: Batch) -> Committed:
    """Store an owner's batch, if it still is the owner."""
    row = tx.run(run_id)
    if row is None or row.owner != owner:
        raise Fenced
    row, events = with_events(row, batch.events, time.time(), model_calls=batch.model_calls)
    tx.add_events(run_id, events)
    tx.put_calls(run_id, batch.calls)
    for change in batch.shared:
        tx.change_shared(row.app, row.user, change)
    if batch.abort is not None:
        row = with_stop_request(row, batch.abort)

    swept = []
    if batch.sweep:
        swept = [child for child in children(tx, row) if child.parent_call_id in batch.sweep]
        for child in swept:
            request_stop(tx, child, Abort("the call that started it has ended"))

    shared = tx.shared(row.app, row.user) if batch.refresh_shared else row.shared
    row = row._replace(seen_at=tx.now(), shared=shared)
    if batch.ending is None:
        tx.put_run(row)
        return Committed(row, events, batch.calls, swept)
    last = finish(tx, row, batch.ending)
    return Committed(last.row, events + last.events, batch.calls + last.calls, swept)


def finish(tx: Transaction, row: RunRow, ending: Ending) -> Committed:
    """Bring a run to rest. An Abort goes on to its descendants."""
    open_receipts = [call.receipt for call in tx.calls(row.id) if call.open]
    row, events, calls = conclude(row, open_receipts, ending)
    row, events = with_events(row, events, time.time())
    tx.add_events(row.id, events)
    tx.put_calls(row.id, calls)
    tx.put_run(row)
    if isinstance(row.reason, Abort):
        for child in children(tx, row, LIVE + RESUMABLE):
            request_stop(tx, child, row.reason)
    return Committed(row, events, calls)


def request_stop(tx: Transaction, row: RunRow, reason: StopReason) -> RunRow:
    """Ask the run's owner to stop it, or stop it here if it has none."""
    if row.status in FINAL:
        return row
    if is_owned(tx, row):
        row = with_stop_request(row, reason)
    elif row.status in LIVE:
        return take_away(tx, row, reason)
    elif isinstance(reason, Abort):
        return finish(tx, row, Ending(reason)).row
    elif row.status == "detached" and strength(reason) > strength(row.reason):
        row = row._replace(reason=built_in(reason), updated_at=time.time())
    else:
        return row
    tx.put_run(row)
    return row


def take_away(tx: Transaction, row: RunRow, reason: StopReason) -> RunRow:
    """End a live run without its owner, and fence that owner out of the whole tree."""
    ending = Ending(stronger(row.reason, reason))
    assert row.owner is not None
    assert ending.reason is not None
    for child in children(tx, row, LIVE):
        assert child.owner is not None
        if holder_of(child.owner) == holder_of(row.owner) or not is_owned(tx, child):
            take_away(tx, child, ending.reason)
    return finish(tx, row, ending).row


def renew(tx: Transaction, owners: Iterable[tuple[str, str]]) -> list[str]:
    """Extend the leases of (run id, owner) pairs, and return the owners that were replaced."""
    lost = []
    for run_id, owner in owners:
        row = tx.run(run_id)
        if row is not None and row.owner == owner:
            tx.put_run(row._replace(seen_at=tx.now()))
        else:
            lost.append(owner)
    return lost


def is_owned(tx: Transaction, row: RunRow) -> bool:
    return row.owner is not None and tx.now() < row.seen_at + row.lease and tx.is_alive(row.owner)


def existing(tx: Transaction, run_id: str) -> RunRow:
    row = tx.run(run_id)
    if row is None:
        raise RunNotFound(
            f"there is no run {run_id!r} in this store: check the id, and that the store is the "
            "one that the run was started with",
            run_id=run_id,
        )
    return row


def children(tx: Transaction, row: RunRow, statuses: Sequence[str] | None = None) -> list[RunRow]:
    return list(tx.runs(Query(parent_id=row.id, statuses=statuses)))


def ancestors(tx: Transaction, row: RunRow) -> Iterator[RunRow]:
    while row.parent_id is not None and (parent := tx.run(row.parent_id)) is not None:
        yield (row := parent)
