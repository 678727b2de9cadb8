"""Simulates several processes on one store, each of which can crash, stall or fail a write.

All share the tables of one memory store. Each write has a checkpoint before and after it, so that a
fault can land where it could on a real store. Where leases can lapse, a process does as a SQL store
does: it outwaits an outage for a while, and takes note of outages and of steps of the clock.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import attrs
import trio

from ... import Event, MemoryStore, Receipt, RunRecord, Session, StoreError
from ...stores._store import CommitNotice, Query, T, Transaction
from ...transactions._reads import read_records, read_session, read_snapshot


@attrs.define
class Commit:
    """What one transaction really wrote."""

    rows: list[Any] = attrs.Factory(list)
    events: list[Event] = attrs.Factory(list)
    receipts: list[tuple[str, Receipt]] = attrs.Factory(list)
    effects: list[Any] = attrs.Factory(list)
    # Each change to `app:` and `user:` keys, after its app and its user.
    shared_changes: list[tuple[str, str, Any]] = attrs.Factory(list)
    shared_keys: set[str] = attrs.Factory(set)


@attrs.define
class Surroundings:
    """What all the processes of a play have in common, besides the tables."""

    # The workers' lease, or None if it never lapses.
    lease: float | None
    # How far the store's clock and the workers' wall clock are ahead of Trio's. The mock clock
    # starts at 0, which the runtime takes for long ago, so the first has room to step back.
    store_clock_offset: float = 0.0
    wall_clock_offset: float = 0.0
    # When the latest outage ends, and whether the store can be read until then.
    back_at: float = -math.inf
    serves_reads: bool = False


class ProcessStore(MemoryStore):
    """The shared store as one simulated process sees it.

    It is not notified of what the other processes write. `on_commit` is called inside each of its
    write transactions.
    """

    def __init__(
        self,
        others: list["ProcessStore"],
        surroundings: Surroundings,
        clock: Callable[[], float],
        on_commit: Callable[["ProcessStore", Commit], None],
    ) -> None:
        super().__init__()
        self.number = len(others) + 1
        self.crashed = False
        self.fail_next_write = False
        # When one of its transactions first failed, on the clock of the play's facts.
        self.failed_at = math.inf
        # Whether its run was ended while it was frozen, or it has left during an outage.
        self.was_displaced = self.left_during_outage = False
        # Whether it has claimed the run again after such a freeze, as it may for an abort handler.
        self.has_taken_it_back = False
        self.is_leaving = False
        # Whether it has changed anything in the store.
        self.has_written = False
        # A process that was connected when an outage began is back a little later than the store.
        self.reconnects_at = -math.inf
        self.surroundings = surroundings
        if surroundings.lease is not None:
            self._is_shared, self._timeout = True, surroundings.lease / 6
            self._wall_clock = lambda: trio.current_time() + surroundings.wall_clock_offset
        # None unless it has lost its lease. Its writes then stall until this event is set.
        self.unstalled: trio.Event | None = None
        self._processes = others
        self._clock, self._on_commit = clock, on_commit
        self._offset = 0.0
        self._report = self._watcher
        self._unreported: list[Sequence[Any]] = []
        if others:
            self._tables = others[0]._tables
        others.append(self)

    @property
    def failed(self) -> bool:
        return self.failed_at < math.inf

    @property
    def may_lose_work(self) -> bool:
        """Whether it has an excuse for losing work, because it has died or has lost its run.

        A failed write is no excuse, because the runtime keeps that write and stores it later.
        """
        lost_its_run = self.unstalled is not None or self.was_displaced
        return self.crashed or lost_its_run or self.left_during_outage

    @property
    def impaired(self) -> bool:
        """Whether a fault may have left its own view of the run and the store's view apart."""
        return self.may_lose_work or self.failed

    @property
    def back_at(self) -> float:
        """When the latest outage ends for this process."""
        return max(self.surroundings.back_at, self.reconnects_at)

    def is_away(self, *, write: bool = True) -> bool:
        return trio.current_time() < self.back_at and (write or not self.surroundings.serves_reads)

    async def wait_until_back(self) -> None:
        """Wait until any outage is over.

        With no outage this is not a checkpoint, so that it adds no step to other schedules.
        """
        while self.is_away():  # noqa: ASYNC110
            await trio.sleep_until(self.back_at)

    def holds(self, row: Any) -> bool:
        """Return whether it owns a run so surely that nobody may take the run from it.

        If the store failed before it answered a claim, the process has dropped that claim, though
        the row names it.
        """
        dropped = self.failed and row.owner not in self._claims
        return self.owns(row) and not (self.may_lose_work or dropped)

    def keeps_alive(self, claim: str) -> bool:
        """Return whether a claim is its own, and it has neither died nor stalled."""
        return claim in self._claims and not (self.crashed or self.unstalled is not None)

    def owns(self, row: Any) -> bool:
        return row.owner is not None and bool(row.owner.startswith(f"{self._holder}."))

    def poll(self, row: Any) -> None:
        """Tell this process of a change to a run that it owns, as a real store's poll would."""
        if not self.impaired and self.owns(row) and not self.is_away(write=False):
            self._report_commits()
            self._report([row])

    def look_for_stops(self) -> None:
        """Have this process read the store and its clock, as a real one does every so often."""
        self._listener(CommitNotice((), stop=True))

    async def read_back(self, run_id: str) -> tuple[list[RunRecord], Session]:
        """Return what `Runner.runs` and `Runner.session` would, without the cost of a runner."""

        def read(tx: Transaction) -> tuple[list[RunRecord], Session]:
            key = self._tables.runs.rows[run_id].session
            return read_records(tx, Query(), None, None), read_session(tx, key)

        return await self._transact(read, write=False)

    async def _open(self, watcher: Callable[[Sequence[Any]], None]) -> None:
        await super()._open(watcher)
        self._offset = 0.0  # All processes share a clock.
        self._report = watcher
        if self._is_shared:
            # A SQL store commits in a thread, so it hears of a commit only when the answer comes.
            self._watcher = self._unreported.append

    async def _transact(self, job: Callable[[Transaction], T], *, write: bool) -> T:
        if write:
            # As on a real store, things can happen between asking for a write and its commit.
            await trio.lowlevel.cancel_shielded_checkpoint()
            if self.unstalled is not None:
                with trio.move_on_after(self._timeout or self._transaction_timeout, shield=True):
                    await self.unstalled.wait()
            if self.fail_next_write:
                self.fail_next_write = False
                raise self._failure("the race kit failed this write")
        if self.is_away(write=write):
            await self._outwait(write=write)
        if self.crashed:
            await trio.lowlevel.cancel_shielded_checkpoint()
            # A dead process starts no task to store its writes later.
            cast(Any, self._listener).__self__._takes_tasks = False
            crash = StoreError("the race kit crashed this process")
            crash._is_refusal = True
            raise crash

        result = self.run_now(job, write=write)
        # Things can also happen between the commit and the writer learning of it.
        await trio.lowlevel.cancel_shielded_checkpoint()
        if write and self.is_away(write=False):
            try:
                await self._outwait(write=True)
            except StoreError:
                self._unreported.clear()
                raise
            self._disruptions.served(write=True)
        if write:
            self._report_commits()
        return result

    def _report_commits(self) -> None:
        while self._unreported:
            self._report(self._unreported.pop(0))

    def _write_blocking(self, job: Callable[[Transaction], T], seconds: float) -> T:
        if self.is_away() or self.crashed or self.unstalled is not None:
            raise self._failure("the race kit keeps this process from its store")
        result = self.run_now(job, write=True)
        self._report_commits()
        return result

    def run_now(self, job: Callable[[Transaction], T], *, write: bool) -> T:
        """Run a transaction within this scheduler step, whatever fault has landed."""

        def watched(tx: Transaction) -> T:
            recording = _RecordingTransaction(tx, self)
            result = job(cast(Transaction, recording))
            if write:
                self._on_commit(self, recording.commit)
            return result

        self._disruptions.served(write=write)
        return self._run(watched)

    async def _outwait(self, *, write: bool) -> None:
        self._disruptions.asked(write=write)
        with trio.move_on_after(self._timeout, shield=write):
            await self.wait_until_back()
        if self.is_away(write=write):
            self._disruptions.failed(write=write)
            raise self._failure("the race kit has taken the store away")

    def _failure(self, text: str) -> StoreError:
        self.failed_at = min(self.failed_at, self._clock())
        return StoreError(text)


def reads_as_owned(tx: Transaction, run_id: str) -> bool:
    """Return whether there is such a run, and the runtime takes its owner to be alive."""
    return tx.run(run_id) is not None and read_snapshot(tx, run_id).owned


class _RecordingTransaction:
    """A transaction that notes its writes, and that takes crashed and stalled owners for dead."""

    def __init__(self, tx: Transaction, process: ProcessStore) -> None:
        self.commit = Commit()
        self._tx = tx
        self._process = process
        self.run, self.runs, self.steady_for = tx.run, tx.runs, tx.steady_for
        self.events, self.calls, self.shared = tx.events, tx.calls, tx.shared
        self.runs_of_each, self.ownerships = tx.runs_of_each, tx.ownerships
        self.events_of, self.calls_of = tx.events_of, tx.calls_of
        self.effect, self.effects_of = tx.effect, tx.effects_of

    def now(self) -> float:
        asked_at = trio.current_time()
        now = self._tx.now() + self._process.surroundings.store_clock_offset
        self._process._disruptions.clock_read(now, asked_at)
        return now

    def is_own(self, owner: str) -> bool:
        return self._process._is_shared and owner in self._process._claims

    def is_alive(self, owner: str) -> bool:
        return any(process.keeps_alive(owner) for process in self._process._processes)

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

    def put_effects(self, effects: Iterable[Any]) -> None:
        effects = list(effects)
        self.commit.effects += effects
        self._tx.put_effects(effects)

    def change_shared(self, app: str, user: str, change: Any) -> None:
        self.commit.shared_changes.append((app, user, change))
        self.commit.shared_keys.update(change.delta, change.removed)
        self._tx.change_shared(app, user, change)
