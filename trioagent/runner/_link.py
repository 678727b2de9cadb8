"""This process's link to one store: it keeps leases, and brings stops to their owners."""

import contextlib
import functools
import logging
import math
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Self, TypeVar

import attrs
import trio

from ..agents._resources import Resources
from ..records._errors import StoreError
from ..records._record import RunRecord, RunRow
from ..records._status import built_in
from ..stopping._reasons import LeaseLost, Rollback, StopReason
from ..stopping._scope import StopScope
from ..stores._store import CommitNotice, Store, Transaction
from ._endings import Handles, request_stop
from ._reads import record, stop_requests
from ._rows import existing, is_owned, renew
from ._turns import check_latest

logger = logging.getLogger("trioagent")

T = TypeVar("T")

# A lease that lapses writes nothing, so whoever waits on a run has to look now and then.
_LONGEST_WAIT = 1.0
_RENEWALS_PER_LEASE = 3


@attrs.define(eq=False)
class Lease:
    """One claim on one run, and the scope that a stop of that run goes to."""

    run_id: str
    owner: str
    seconds: float
    scope: StopScope
    good_until: float
    letting_go: bool = False


class Link:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.closed = False
        self.patience = store._transaction_timeout
        self._by_owner: dict[str, Lease] = {}
        self._by_run: dict[str, Lease] = {}
        self._asked: dict[str, list[StopReason]] = {}
        self._bells: weakref.WeakValueDictionary[str, trio.Event] = weakref.WeakValueDictionary()
        self._renew_at = math.inf
        self._nap = trio.CancelScope()
        self._stop_is_rumoured = False

    async def __aenter__(self) -> Self:
        self.store._listener = self._heard
        await self.store._open(self._committed)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self.closed = True
        await self.store._close()

    async def read(self, job: Callable[[Transaction], T]) -> T:
        """Also works once every runner has left, by opening the store for the occasion."""
        await trio.lowlevel.checkpoint_if_cancelled()
        if not self.closed:
            return await self.store._transact(job, write=False)
        async with borrowed(self) as link:
            return await link.read(job)

    def write(self, job: Callable[[Transaction], T]) -> Awaitable[T]:
        """Never cancelled, so the caller always learns what was stored. It is no checkpoint."""
        return self.store._transact(job, write=True)

    def hold(self, run_id: str, seconds: float, scope: StopScope) -> Lease:
        """Make a lease to claim a run with. It is kept up from the claim until `drop`."""
        now = trio.current_time()
        lease = Lease(run_id, self.store._new_claim(), seconds, scope, now + seconds)
        self._by_owner[lease.owner] = lease
        self._renew_at = min(self._renew_at, now + seconds / _RENEWALS_PER_LEASE)
        self._nap.deadline = min(self._nap.deadline, self._next_look())
        return lease

    def drop(self, lease: Lease) -> None:
        self.store._drop_claim(lease.owner)
        self._by_owner.pop(lease.owner, None)
        if self._by_run.get(lease.run_id) is lease:
            del self._by_run[lease.run_id]
        self._ring(lease.run_id)

    def bell(self, run_id: str) -> trio.Event:
        """Return an event for `wait`. Take it before reading, so that no change is missed."""
        return self._bells.setdefault(run_id, trio.Event())

    async def wait(self, bell: trio.Event) -> None:
        """Wait until the run may have changed."""
        with trio.move_on_after(min(self.store._poll_interval, _LONGEST_WAIT)):
            await bell.wait()

    async def stop(self, run_id: str, reason: StopReason, handles: Handles) -> RunRecord:
        """Store a stop, and wait until the run's owner has let go. A cancel ends only the wait."""

        def ask(tx: Transaction) -> tuple[str | None, RunRecord]:
            row = existing(tx, run_id)
            if isinstance(reason, Rollback):
                check_latest(tx, row)
            row = request_stop(tx, row, reason, handles)
            return row.owner, record(tx, row)

        def look(tx: Transaction, owner: str) -> tuple[bool, RunRecord | None]:
            row = existing(tx, run_id)
            if row.owner != owner:
                return False, record(tx, row)
            return is_owned(tx, row), None

        while True:
            (asked := self._asked.setdefault(run_id, [])).append(reason)
            try:
                owner, stopped = await self.write(ask)
            finally:
                asked.remove(reason)
                if not asked:
                    del self._asked[run_id]
            if owner is None:
                return stopped
            owned = True
            while owned:
                bell = self.bell(run_id)
                owned, ended = await self.read(functools.partial(look, owner=owner))
                if ended is not None:
                    # An owner in this process has yet to take in its own last write.
                    while (lease := self._by_owner.get(owner)) and lease.letting_go:
                        await self.wait(self.bell(run_id))
                    return ended
                if owned:
                    await self.wait(bell)

    def _committed(self, rows: Sequence[RunRow]) -> None:
        for row in rows:
            lease, before = self._by_owner.get(row.owner or ""), self._by_run.get(row.id)
            if lease is not None:
                self._by_run[row.id] = lease
            elif before is not None:
                del self._by_run[row.id]
            if row.reason is not None:
                self._pass_on_stop(row)
            if before is not lease and before is not None and not before.letting_go:
                before.scope.stop(LeaseLost())
            self._ring(row.id)

    def _heard(self, news: CommitNotice) -> None:
        for run_id in list(self._bells) if news.run_ids is None else news.run_ids:
            self._ring(run_id)
        if news.stop and self._by_owner:
            self._stop_is_rumoured = True
            self._nap.cancel()

    def _pass_on_stop(self, row: RunRow) -> None:
        if row.reason is not None and (lease := self._by_owner.get(row.owner or "")):
            # Asked from this process, the owner gets the very object, with a subclass's fields.
            asked = (r for r in self._asked.get(row.id, ()) if built_in(r) == row.reason)
            lease.scope.stop(next(asked, row.reason))

    def _ring(self, run_id: str) -> None:
        if self._bells and (bell := self._bells.pop(run_id, None)) is not None:
            bell.set()

    def _next_look(self) -> float:
        if not self._by_owner:
            return math.inf
        pause = 0 if self._stop_is_rumoured else self.store._poll_interval
        return min(self._renew_at, trio.current_time() + pause)

    async def _keep(self) -> None:
        failing = False
        while True:
            with trio.CancelScope(deadline=self._next_look()) as self._nap:
                await trio.sleep_forever()
            try:
                if trio.current_time() >= self._renew_at:
                    await self._renew()
                elif self._by_run or self._stop_is_rumoured:
                    await self._look_for_stops()
                failing = False
            except StoreError as error:
                if not failing:
                    logger.warning("cannot keep up the leases of live runs: %s", error)
                failing = True
                for lease in list(self._by_run.values()):
                    if trio.current_time() >= lease.good_until:
                        lease.scope.stop(LeaseLost("its lease could not be renewed"))

    async def _look_for_stops(self) -> None:
        self._stop_is_rumoured = False
        # A read that outwaits an absent database must not delay the renewal, which sees stops too.
        with trio.move_on_at(self._renew_at):
            for row in await self.read(stop_requests):
                self._pass_on_stop(row)

    async def _renew(self) -> None:
        now = trio.current_time()
        shortest = min((lease.seconds for lease in self._by_owner.values()), default=math.inf)
        self._renew_at = now + shortest / _RENEWALS_PER_LEASE
        if leases := list(self._by_run.values()):
            owners = [(lease.run_id, lease.owner) for lease in leases]
            lost = set(await self.write(lambda tx: renew(tx, owners)))
            for lease in leases:
                lease.good_until = now + lease.seconds
                if lease.owner in lost:
                    lease.scope.stop(LeaseLost())


async def link_to(store: Store, resources: Resources) -> Link:
    return await resources.use(store, Link, Link._keep)


@contextlib.asynccontextmanager
async def borrowed(link: Link) -> AsyncIterator[Link]:
    """Give a link to the same store that stays open, though every runner may have left."""
    resources = Resources()
    try:
        yield await link_to(link.store, resources)
    finally:
        await resources.release(link.patience)
