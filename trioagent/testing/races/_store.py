"""Simulates several processes on one store, each of which can crash, stall or fail a write.

All share the tables of one memory store. Each write has a checkpoint before and after it, so that a
fault can land where it could on a real store.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import attrs
import trio

from ... import Event, MemoryStore, Receipt, RunRecord, Session, StoreError
from ...stores._store import Query, T, Transaction
from ...transactions._reads import read_records, read_session


@attrs.define
class Commit:
    """What one transaction really wrote."""

    rows: list[Any] = attrs.Factory(list)
    events: list[Event] = attrs.Factory(list)
    receipts: list[tuple[str, Receipt]] = attrs.Factory(list)
    # Each change to `app:` and `user:` keys, after its app and its user.
    shared_changes: list[tuple[str, str, Any]] = attrs.Factory(list)
    shared_keys: set[str] = attrs.Factory(set)


class ProcessStore(MemoryStore):
    """The shared store as one simulated process sees it.

    It is not notified of what the other processes write. `on_commit` is called inside each of its
    write transactions.
    """

    def __init__(
        self, others: list["ProcessStore"], on_commit: Callable[["ProcessStore", Commit], None]
    ) -> None:
        super().__init__()
        self.number = len(others) + 1
        self.crashed = False
        self.fail_next_write = False
        self.failed = False
        # None unless it has lost its lease. Its writes then stall until this event is set.
        self.unstalled: trio.Event | None = None
        self._processes = others
        self._on_commit = on_commit
        self._offset = 0.0
        if others:
            self._tables = others[0]._tables
        others.append(self)

    @property
    def impaired(self) -> bool:
        """Whether it has crashed, lost its lease or failed a write, which excuses lost work."""
        return self.crashed or self.failed or self.unstalled is not None

    def owns(self, row: Any) -> bool:
        return row.owner is not None and bool(row.owner.startswith(f"{self._holder}."))

    def poll(self, row: Any) -> None:
        """Tell this process of a change to a run that it owns, as a real store's poll would."""
        if not self.impaired and self.owns(row):
            self._watcher([row])

    async def read_back(self, run_id: str) -> tuple[list[RunRecord], Session]:
        """Return what `Runner.runs` and `Runner.session` would, without the cost of a runner."""

        def read(tx: Transaction) -> tuple[list[RunRecord], Session]:
            key = self._tables.runs.rows[run_id].session
            return read_records(tx, Query(), None, None), read_session(tx, key)

        return await self._transact(read, write=False)

    async def _open(self, watcher: Callable[[Sequence[Any]], None]) -> None:
        await super()._open(watcher)
        self._offset = 0.0  # All processes share a clock.

    async def _transact(self, job: Callable[[Transaction], T], *, write: bool) -> T:
        if write:
            # As on a real store, things can happen between asking for a write and its commit.
            await trio.lowlevel.cancel_shielded_checkpoint()
            if self.unstalled is not None:
                with trio.move_on_after(self._transaction_timeout, shield=True):
                    await self.unstalled.wait()
            if self.fail_next_write:
                self.fail_next_write, self.failed = False, True
                raise StoreError("the race kit failed this write")
        if self.crashed:
            await trio.lowlevel.cancel_shielded_checkpoint()
            crash = StoreError("the race kit crashed this process")
            crash._is_refusal = True  # A dead process does not keep its writes for later.
            raise crash

        def watched(tx: Transaction) -> T:
            recording = _RecordingTransaction(tx, self._processes)
            result = job(cast(Transaction, recording))
            if write:
                self._on_commit(self, recording.commit)
            return result

        result = await super()._transact(watched, write=write)
        if write:  # Things can also happen between the commit and the writer learning of it.
            await trio.lowlevel.cancel_shielded_checkpoint()
        return result


class _RecordingTransaction:
    """A transaction that notes its writes, and that takes crashed and stalled owners for dead."""

    def __init__(self, tx: Transaction, processes: list[ProcessStore]) -> None:
        self.commit = Commit()
        self._tx = tx
        self._processes = processes
        self.now, self.run, self.runs = tx.now, tx.run, tx.runs
        self.events, self.calls, self.shared = tx.events, tx.calls, tx.shared
        self.is_own, self.steady_for = tx.is_own, tx.steady_for
        self.runs_of_each, self.ownerships = tx.runs_of_each, tx.ownerships
        self.events_of, self.calls_of = tx.events_of, tx.calls_of

    def is_alive(self, owner: str) -> bool:
        return any(
            owner in p._claims and not (p.crashed or p.unstalled is not None)
            for p in self._processes
        )

    def put_run(self, row: Any) -> None:
        self.commit.rows.append(row)
        self._tx.put_run(row)

    def add_events(self, run_id: str, events: Sequence[Event]) -> None:
        self.commit.events += events
        self._tx.add_events(run_id, events)

    def put_calls(self, run_id: str, calls: Iterable[Any]) -> None:
        calls = list(calls)
        self.commit.receipts += [(run_id, call.receipt) for call in calls]
        self._tx.put_calls(run_id, calls)

    def change_shared(self, app: str, user: str, change: Any) -> None:
        self.commit.shared_changes.append((app, user, change))
        self.commit.shared_keys.update(change.delta, change.removed)
        self._tx.change_shared(app, user, change)
