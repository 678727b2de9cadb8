"""This process's connection to one store: it keeps leases alive, and brings stops to their owners.

All the runners of a process that use one store share one keeper. Its task lives outside every
run, because a run's cleanup still needs its lease after the run's cancel.

A stop from anywhere is first stored in the run's row. The keeper learns of it at once if this
process stored it, and otherwise from the store's notices or by polling. It then stops the scope
that goes with the lease. A row that names another owner stops that scope too, with `LeaseLost`.
An answer to a live run comes the same way.

An owner that is alive keeps its runs through three kinds of trouble, each with a file of its own:
an outage or a clock step (`stores/_disruptions.py`), a write that fails (`_kept_writes.py`), and a
freeze of the process (`_freezes.py`).
"""

import contextlib
import functools
import logging
import math
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Self, TypeVar

import attrs
import trio

from ..records._errors import StoreError
from ..records._lifecycle import built_in, can_be_stopped
from ..records._record import RunRecord
from ..records._rows import RENEWALS_PER_LEASE, RunRow
from ..stopping._reasons import LeaseLost, Rollback, StopReason
from ..stopping._scope import StopScope
from ..stores._store import CommitNotice, Store, Transaction
from ..transactions._fence import renew
from ..transactions._lookups import existing, is_owned, is_silent, tree
from ..transactions._reads import read_record, stop_requests
from ..transactions._stops import HasHandler, prepare_rollback, request_stop
from ._freezes import FreezeWatch
from ._kept_writes import TRIES_PER_LEASE, KeptWrites
from ._relay import Relay
from ._resources import Resources

logger = logging.getLogger("trioagent")

T = TypeVar("T")

# A lease that lapses writes nothing, so whoever waits on a run has to look now and then.
_LONGEST_WAIT = 1.0
# How soon a renewal that has failed is tried again, and so how soon an owner is back after an
# outage. A claimant gives a silent owner several times as long.
_RENEW_AGAIN_AFTER = 0.25
_MOMENT_FOR_A_SILENT_OWNER = 3.0
# An owner that cannot renew stops its tools after this many leases, and nobody takes its run
# before then. It is more than one, because running calls are to survive any outage that is shorter
# than a lease, and the last renewal may have come one interval before the outage began.
_LEASES_UNTIL_GIVING_UP = 1 + 1 / RENEWALS_PER_LEASE
# For how long a process that wakes from a freeze may block its loop to ask the store.
_LONGEST_BLOCK = 5.0


@attrs.define(eq=False)
class Lease:
    """One claim on one run, and the scope that a stop of that run goes to."""

    run_id: str
    owner: str
    seconds: float
    scope: StopScope
    # When its latest renewal was begun, on Trio's clock.
    renewed_at: float
    # Set once the owner has queued its last write, which takes its own name off the row.
    letting_go: bool = False
    # For how long the process stood still while the claim was on its way, if it did.
    frozen_for: float = 0.0
    # Whether answers have been seen in the run's row, and whom to tell when they are.
    has_answers: bool = False
    on_answers: Callable[[], None] | None = None

    @property
    def give_up_at(self) -> float:
        """When its run is to be stopped, if the store fails until then."""
        return self.renewed_at + _LEASES_UNTIL_GIVING_UP * self.seconds


@attrs.define(eq=False)
class Audience:
    """Those who follow one run from this process."""

    count: int = 0
    # When one last left, on Trio's clock.
    left_at: float = -math.inf
    # Whether a task is telling the run's owner of them.
    is_telling: bool = False


class LeaseKeeper:
    """The transactions, the leases and the waiting of one process on one open store."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.closed = False
        self.transaction_timeout = store._transaction_timeout
        # Every lease that is held, and those of them that a committed row names.
        self._by_owner: dict[str, Lease] = {}
        self._by_run: dict[str, Lease] = {}
        # By run, the reasons that `stop` is storing right now.
        self._stops_being_stored: dict[str, list[StopReason]] = {}
        self._change_events: weakref.WeakValueDictionary[str, trio.Event] = (
            weakref.WeakValueDictionary()
        )
        self._any_change: trio.Event | None = None
        self._audiences: weakref.WeakValueDictionary[str, Audience] = weakref.WeakValueDictionary()
        self.relay = Relay(store, self.start_soon)
        self.kept = KeptWrites(self.write, self.start_soon)
        self._freezes = FreezeWatch(store._wall_clock, self._woke)
        # The keeper's other tasks. Their nursery is opened only for the first of them, which waits
        # in `_first_tasks`, and cancels `_without_tasks` to have the nursery opened.
        self._takes_tasks = False
        self._tasks: trio.Nursery | None = None
        self._first_tasks: list[Callable[[], Awaitable[object]]] = []
        self._without_tasks = trio.CancelScope()
        self._shortest_lease = self._renew_at = math.inf
        # When the latest renewal was begun, on the store object's steady clock.
        self._renewed_at = store._steady_clock()
        # From when until when this process last waited for a silent owner, on the store's clock.
        self._last_wait = -math.inf, -math.inf
        self._sleep = trio.CancelScope()
        self._must_look_for_stops = False
        # While renewals fail, this is the scope of the task that stops runs as their leases lapse.
        self._failing: trio.CancelScope | None = None

    async def __aenter__(self) -> Self:
        self.store._listener, self.store._on_datagram = self._heard, self.relay.receive
        await self.store._open(self._committed)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self.closed = True
        await self.store._close()

    async def read(self, job: Callable[[Transaction], T]) -> T:
        """Run a transaction that only reads. If the store is closed by now, open it for that."""
        await trio.lowlevel.checkpoint_if_cancelled()
        if not self.closed:
            return await self.store._transact(job, write=False)
        async with borrowed(self) as keeper:
            return await keeper.read(job)

    def write(self, job: Callable[[Transaction], T]) -> Awaitable[T]:
        """Run a transaction that writes.

        It is never cancelled, so the caller always learns what was stored. It need not yield to
        Trio either, so it is no checkpoint.
        """
        return self.store._transact(job, write=True)

    def hold(self, run_id: str, seconds: float, scope: StopScope) -> Lease:
        """Make a lease to claim a run with. It is kept up from the claim until `drop`."""
        now = trio.current_time()
        lease = Lease(run_id, self.store._new_claim(), seconds, scope, now)
        self._by_owner[lease.owner] = lease
        if seconds < self._shortest_lease:
            self._set_shortest_lease(seconds)
        self._renew_at = min(self._renew_at, now + seconds / RENEWALS_PER_LEASE)
        self._sleep.deadline = min(self._sleep.deadline, self._next_look())
        return lease

    def drop(self, lease: Lease) -> None:
        """Stop keeping a lease up. If a row still names it, that run now reads as ownerless."""
        self.store._drop_claim(lease.owner)
        self._by_owner.pop(lease.owner, None)
        self.relay.owned.pop(lease.owner, None)
        if self._by_run.get(lease.run_id) is lease:
            del self._by_run[lease.run_id]
        self._announce_change(lease.run_id)
        self._announce_to_workers()

    @property
    def has_rivals(self) -> bool:
        """Whether it is worth waiting for other processes.

        It is not if none can share the store, or if a `MockClock` stands still, where a wait would
        never end.
        """
        clock = trio.lowlevel.current_clock()
        jumps = getattr(clock, "autojump_threshold", math.inf) < math.inf
        return self.store._is_shared and (jumps or getattr(clock, "rate", 1) > 0)

    def owns(self, run_id: str) -> bool:
        return run_id in self._by_run

    def audience_of(self, run_id: str) -> Audience:
        return self._audiences.setdefault(run_id, Audience())

    def start_soon(self, function: Callable[[], Awaitable[object]]) -> bool:
        """Start a task that ends when the store is closed. Return False if it is closed already."""
        if not self._takes_tasks:
            return False
        if self._tasks is not None:
            self._tasks.start_soon(function)
        else:
            self._first_tasks.append(function)
            self._without_tasks.cancel()
        return True

    async def wait_for_silent_owner(self, row: RunRow) -> None:
        """Give an owner whose lease has lapsed a moment to renew it, while the store works.

        This process may have missed the outage or the clock step that silenced the owner, say
        because it has only just started. An owner that is alive renews within that moment. One that
        is cut off stops its tools, and the wait lasts until it has.
        """

        def touch(tx: Transaction) -> float:
            tx.put_run(existing(tx, row.id))
            return tx.now()

        lapsed_at, given_up_at = (
            row.seen_at + row.lease,
            row.seen_at + _LEASES_UNTIL_GIVING_UP * row.lease,
        )
        began_at, ended_at = self._last_wait
        if self.has_rivals and (began_at < lapsed_at or ended_at < given_up_at):
            now, interval = await self.write(touch), row.lease / RENEWALS_PER_LEASE
            seconds = min(interval, max(_MOMENT_FOR_A_SILENT_OWNER, given_up_at - now))
            await trio.sleep(seconds)
            self._last_wait = now, now + seconds

    def change_event(self, run_id: str) -> trio.Event:
        """Return an event for `wait_for_change`. Take it before reading, to miss no change."""
        return self._change_events.setdefault(run_id, trio.Event())

    def next_change(self) -> trio.Event:
        """Return an event that is set when this process may have left work for `recover`."""
        if self._any_change is None:
            self._any_change = trio.Event()
        return self._any_change

    def _announce_to_workers(self) -> None:
        if self._any_change is not None:
            self._any_change.set()
            self._any_change = None

    @property
    def seconds_between_looks(self) -> float:
        """For how long to wait for a change of a run, before looking whether one was missed."""
        return min(self.store._poll_interval, _LONGEST_WAIT)

    async def wait_for_change(self, changed: trio.Event) -> None:
        """Wait until the run may have changed."""
        with trio.move_on_after(self.seconds_between_looks):
            await changed.wait()

    async def stop(
        self, run_id: str, reason: StopReason, has_handler: HasHandler, effects: str | None = None
    ) -> tuple[RunRow, RunRecord]:
        """Store a stop, and wait until the run's owner has let go. A cancel ends only the wait.

        `effects` is what the caller of a Rollback has chosen for the run's effects.
        """

        def ask(tx: Transaction) -> tuple[RunRow, RunRow | None, RunRecord]:
            row = existing(tx, run_id)
            if isinstance(reason, Rollback):
                row = prepare_rollback(tx, row, effects)
            # A silent owner may be alive, with writes that it has kept. Ending its run at once
            # would fence those out.
            silent = None if has_waited else _first_silent(tx, row, reason)
            if silent is None:
                row = request_stop(tx, row, reason, has_handler)
            return row, silent, read_record(tx, row)

        def look(tx: Transaction, owner: str) -> tuple[bool, tuple[RunRow, RunRecord] | None]:
            row = existing(tx, run_id)
            if row.owner != owner:
                return False, (row, read_record(tx, row))
            return is_owned(tx, row), None

        has_waited = False
        while True:
            (asked := self._stops_being_stored.setdefault(run_id, [])).append(reason)
            try:
                row, silent, stopped = await self.write(ask)
            finally:
                asked.remove(reason)
                if not asked:
                    del self._stops_being_stored[run_id]
            has_waited = silent is not None
            if silent is not None:
                # This is shielded because the stop is yet to be stored, and no cancel may lose it.
                limit = self.transaction_timeout + silent.lease
                with trio.move_on_after(limit, shield=True):
                    await self.wait_for_silent_owner(silent)
                continue
            if (owner := row.owner) is None:
                return row, stopped
            owned = True
            while owned:
                if error := await self.kept.try_now(run_id):
                    raise error
                changed = self.change_event(run_id)
                owned, ended = await self.read(functools.partial(look, owner=owner))
                if ended is not None:
                    # An owner in this process has yet to take in its own last write.
                    while (lease := self._by_owner.get(owner)) and lease.letting_go:
                        await self.wait_for_change(self.change_event(run_id))
                    return ended
                if owned:
                    await self.wait_for_change(changed)

    def _committed(self, rows: Sequence[RunRow]) -> None:
        """Hear of the rows that this process has committed, in the order of their commits."""
        for row in rows:
            lease, before = self._by_owner.get(row.owner or ""), self._by_run.get(row.id)
            if lease is not None:
                self._by_run[row.id] = lease
                if lease.frozen_for:  # The claim may have been lost since, so ask the store again.
                    self._freezes.repeat(lease.frozen_for)
                    lease.frozen_for = 0.0
            elif before is not None:
                del self._by_run[row.id]
            if row.reason is not None or row.answers:
                self._tell_owner(row)
            if before is not lease and before is not None and not before.letting_go:
                before.scope.stop(LeaseLost())
            self._announce_change(row.id)
        if self._any_change is not None and any(row.owner is None or row.undos_due for row in rows):
            self._announce_to_workers()

    def _heard(self, notice: CommitNotice) -> None:
        """Hear that another process has committed something."""
        for run_id in list(self._change_events) if notice.run_ids is None else notice.run_ids:
            self._announce_change(run_id)
        if notice.stop and self._by_owner:
            self._must_look_for_stops = True
            self._sleep.cancel()

    def _tell_owner(self, row: RunRow) -> None:
        """Pass on the stop or the answers in a run's row, if its owner is in this process."""
        if (lease := self._by_owner.get(row.owner or "")) is None:
            return
        if row.reason is not None:
            self._stop_owner(lease, row.reason)
        elif row.answers and not lease.has_answers:
            lease.has_answers = True
            if lease.on_answers is not None:
                lease.on_answers()

    def _stop_owner(self, lease: Lease, stored: StopReason) -> None:
        # If this process asked, the owner gets that very object, with its subclass's fields.
        asked = self._stops_being_stored.get(lease.run_id, ())
        lease.scope.stop(next((each for each in asked if built_in(each) == stored), stored))

    def _announce_change(self, run_id: str) -> None:
        if self._change_events and (changed := self._change_events.pop(run_id, None)) is not None:
            changed.set()
        if self.relay.waiting:
            self.relay.wake(run_id)

    def _next_look(self) -> float:
        if not self._by_owner:
            return math.inf
        pause = 0 if self._must_look_for_stops else self.store._poll_interval
        return min(self._renew_at, trio.current_time() + pause)

    async def _keep(self) -> None:
        """Do the keeper's work, for as long as the store is open.

        It opens a nursery only when it needs one. Leaving one takes a scheduler step, and the race
        kit's tokens, which users keep in their tests, count those steps.
        """
        self._takes_tasks = True
        if self.store._is_shared:
            self.start_soon(self._freezes.pulse)
        try:
            with self._without_tasks:
                await self._keep_leases()
        finally:
            if self._first_tasks:  # Kept writes get their task even if the store is being closed.
                await self._keep_with_tasks()
            self._takes_tasks = False

    async def _keep_with_tasks(self) -> None:
        async with trio.open_nursery() as self._tasks:
            while self._first_tasks:
                self._tasks.start_soon(self._first_tasks.pop(0))
            try:
                await self._keep_leases()
            finally:
                self._takes_tasks = False
                self._set_shortest_lease(math.inf)
                self.kept.leave_soon()

    async def _keep_leases(self) -> None:
        """Renew the leases, and look for stops."""
        while True:
            with trio.CancelScope(deadline=self._next_look()) as self._sleep:
                await trio.sleep_forever()
            try:
                if trio.current_time() >= self._renew_at:
                    await self._renew()
                    # Only a renewal shows that the trouble is over, as a full store can be read.
                    if self._failing is not None:
                        self._failing.cancel()
                    self._failing = None
                elif self._by_run or self._must_look_for_stops:
                    await self._look_for_stops()
            except StoreError as error:
                if self._failing is None:
                    logger.warning("cannot keep up the leases of live runs: %s", error)
                pause = min(_RENEW_AGAIN_AFTER, self._shortest_lease / TRIES_PER_LEASE)
                self._renew_at = min(self._renew_at, trio.current_time() + pause)
                self._renewal_failed()

    async def _look_for_stops(self) -> None:
        self._must_look_for_stops = False
        self.relay.poll()
        interval = self._shortest_lease / RENEWALS_PER_LEASE
        # This read may hang while the database is away, and must not delay the next renewal.
        # Nothing is lost by cutting it short, because a renewal finds stops too.
        with trio.move_on_at(self._renew_at):
            rows, steady_for = await self.read(
                lambda tx: (stop_requests(tx), _steady(tx, interval))
            )
            for row in rows:
                self._tell_owner(row)
            # After a step of the clock the leases look lapsed to a process that has not seen it.
            if steady_for <= self.store._steady_clock() - self._renewed_at:
                self._renew_at = trio.current_time()

    async def _renew(self) -> None:
        began, leases = trio.current_time(), list(self._by_run.values())
        seconds = (lease.seconds for lease in self._by_owner.values())
        self._set_shortest_lease(min(seconds, default=math.inf))
        self._renew_at = began + self._shortest_lease / RENEWALS_PER_LEASE
        self._renewed_at = self.store._steady_clock()
        if leases:
            self._renewed(leases, began, await self.write(_renewal_of(leases)))

    def _woke(self, gap: float) -> None:
        """Ask the store whether the runs are still ours. No task runs until it has answered."""
        began, leases = trio.current_time(), list(self._by_run.values())
        for lease in self._by_owner.values():
            if self._by_run.get(lease.run_id) is not lease and not lease.letting_go:
                lease.frozen_for = gap
        if not leases:
            return
        try:
            stops = self.store._write_blocking(_renewal_of(leases), _LONGEST_BLOCK)
        except StoreError as error:
            logger.warning("this process stood still for %.1f s, and then: %s", gap, error)
            self._renewal_failed(gap)
        else:
            self._renewed(leases, began, stops)

    def _renewed(self, leases: list[Lease], began: float, stops: dict[str, StopReason]) -> None:
        for lease in leases:
            lease.renewed_at = max(lease.renewed_at, began)
            if reason := stops.get(lease.owner):
                self._stop_owner(lease, reason)

    def _renewal_failed(self, gap: float = 0.0) -> None:
        self._stop_lapsed(gap)
        if self._failing is None:
            self._failing = trio.CancelScope()
            if self.store._is_shared:
                self.start_soon(functools.partial(self._stop_as_they_lapse, self._failing))

    def _stop_lapsed(self, gap: float = 0.0) -> None:
        """Stop the runs that another worker may have taken by now. The store cannot be asked."""
        for lease in list(self._by_run.values()):
            if trio.current_time() >= lease.give_up_at or gap >= lease.seconds:
                lease.scope.stop(LeaseLost("its lease could not be renewed"))

    async def _stop_as_they_lapse(self, until_renewed: trio.CancelScope) -> None:
        """Stop each run on time, because the next renewal may take long to fail."""
        with until_renewed:
            while True:
                now = trio.current_time()  # It is read first, so that no lease falls in between.
                self._stop_lapsed()
                times = (lease.give_up_at for lease in self._by_run.values())
                await trio.sleep_until(min((at for at in times if at > now), default=math.inf))

    def _set_shortest_lease(self, seconds: float) -> None:
        self._shortest_lease = seconds
        if self.store._is_shared:
            self._freezes.protect(seconds)


def _renewal_of(leases: list[Lease]) -> Callable[[Transaction], dict[str, StopReason]]:
    return functools.partial(renew, owners=[(lease.run_id, lease.owner) for lease in leases])


def _first_silent(tx: Transaction, row: RunRow, reason: StopReason) -> RunRow | None:
    """Return a run with a silent owner that this stop might end: the run, or one nested in it."""
    if is_owned(tx, row) or not can_be_stopped(row.status, reason):
        return None
    return next((each for each in tree(tx, row) if is_silent(tx, each)), None)


def _steady(tx: Transaction, at_least: float) -> float:
    tx.now()  # A store notices a step of its clock only by reading it.
    return tx.steady_for(at_least)


async def keeper_of(store: Store, resources: Resources) -> LeaseKeeper:
    """Open a store if no runner has, and return its keeper."""
    return await resources.use(store, LeaseKeeper, LeaseKeeper._keep)


@contextlib.asynccontextmanager
async def borrowed(keeper: LeaseKeeper) -> AsyncIterator[LeaseKeeper]:
    """Hold a keeper's store open for a block, opening it anew if every runner has left."""
    resources = Resources()
    try:
        yield await keeper_of(keeper.store, resources)
    finally:
        await resources.release(keeper.transaction_timeout)
