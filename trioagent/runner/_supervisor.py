"""What a stop does.

A run is three kinds of task under one scope: the supervisor, the driver that runs the agent's
loop, and the tools. The supervisor runs nobody else's code, so nothing can keep it from ending
the run on time:

1. The stop cancels the tree. `_stop_landed` settles the reason, and queues an Abort's write.
2. `_unwind` waits for the tools, for one grace at most, storing results as they come.
3. `_store_ending` stores the partial text, the receipts, the seals and the reason together.
4. `heed_late_abort` seals the run if an Abort comes after that, until the block has exited.
"""

import logging
import math
from collections.abc import Awaitable, Callable
from typing import Any

import attrs
import trio
from trio.lowlevel import ParkingLot, enable_ki_protection

from ..agents._agent import Agent
from ..agents._host import Abandonable
from ..agents._loop import converse
from ..records._errors import TrioAgentError
from ..records._events import ModelMessage
from ..records._record import CallRow, RunRow
from ..records._status import FINAL, RESUMABLE
from ..records._values import describe_error
from ..records._writes import Ending
from ..stopping._reasons import Abort, Detach, LeaseLost, StopReason
from ..stopping._scope import StopScope, scopes_in, strongest, unwatch, watch
from ..stopping._tree import blocks_from
from ._journal import Journal
from ._link import Link, open_link
from ._reads import receipts
from ._resources import Resources
from ._transactions import Fenced, existing
from ._worker import Worker

logger = logging.getLogger("trioagent")


class RunScope(StopScope):
    __slots__ = ("supervisor",)
    _starts_afresh = True

    def __init__(self, supervisor: "Supervisor") -> None:
        super().__init__()
        self.supervisor = supervisor


@attrs.define
class Brood:
    """The runs that one attempt at a call has started."""

    occurrences: dict[str, int] = attrs.Factory(dict)
    ids: set[str] = attrs.Factory(set)
    unfinished: set["Supervisor"] = attrs.Factory(set)


class Supervisor:
    def __init__(
        self, worker: Worker, link: Link, agent: Agent, row: RunRow, parent: "Supervisor | None"
    ) -> None:
        self.worker = worker
        self.link = link
        self.agent = agent
        self.deps: Any = None
        self.temp: dict[str, Any] = {}
        self.scope = RunScope(self)
        self.lease = link.hold(row.id, worker.settings.lease, self.scope)
        self.log = Journal(link, self.lease, row, self._after_write)
        self.attempts: dict[str, Abandonable] = {}
        self.broods: dict[str, Brood] = {}
        self.failure: Exception | None = None
        self.failure_seen = False
        # The nursery of the run's block, while tasks can still be started in it.
        self.block: trio.Nursery | None = None

        self._parent = parent
        self._answer: ModelMessage | None = None
        self._driving = False
        self._parked: trio.lowlevel.Task | None = None
        # From the stop on: this run's scope, and those around it.
        self._scopes: list[StopScope] = []
        self._grace: trio.CancelScope | None = None
        self._ending = False
        self._ended = False
        self._sealing = False
        self._closed = False
        self._progress = ParkingLot()
        self._waiters = ParkingLot()
        worker.live.add(self)

    # What the agent's loop needs.

    @property
    def stopping(self) -> bool:
        return bool(self._scopes) or self.scope.reason is not None

    @property
    def grace(self) -> float:
        return self.worker.settings.grace

    @property
    def max_model_calls(self) -> int:
        return self.worker.settings.max_model_calls

    def spawn(self, function: Callable[[], Awaitable[None]], name: str) -> None:
        self._tasks.start_soon(function, name=name)

    def opened(self, call_id: str, attempt: Abandonable) -> None:
        self.attempts[call_id] = attempt

    def closed(self, call: CallRow) -> None:
        receipt = call.receipt
        attempted = self.attempts.pop(receipt.call_id, None) is not None
        self.log.put(call)
        if call.open:
            self._progress.unpark_all()
            return
        brood = self.broods.pop(receipt.call_id, None)
        if receipt.attempts > attempted or (brood and brood.unfinished):
            self.log.sweep(receipt.call_id, (brood.ids if brood else ()) if attempted else None)
        if self._scopes:
            self._progress.unpark_all()

    async def wait_quiet(self) -> None:
        while self.attempts or not self.log.idle:
            await self._progress.park()

    # The run's life.

    @enable_ki_protection
    async def supervise(self) -> None:
        try:
            with self.scope:
                async with trio.open_nursery() as self._tasks:
                    self._driving = True
                    self._tasks.start_soon(self._drive, name=f"agent {self.agent.name}")
                    try:
                        self._parked = trio.lowlevel.current_task()
                        await trio.lowlevel.wait_task_rescheduled(self._stop_landed)
                    finally:
                        await self._end()
        except* trio.Cancelled:
            pass  # It is an enclosing scope's, and the block raises it afresh as it exits.

    @enable_ki_protection
    async def _drive(self) -> None:
        try:
            self._answer = await converse(self.agent, self)
        except Exception as error:
            self.fail(error)
        except BaseExceptionGroup as group:
            errors, others = group.split(Exception)
            if errors is not None:
                self.fail(errors)
            raise (others or group) from None
        finally:
            self._driving = False
            self._progress.unpark_all()
        if self._answer is not None and self._parked is not None:
            trio.lowlevel.reschedule(self._parked)
            self._parked = None

    def fail(self, error: Exception) -> None:
        if self.stopping:
            text = describe_error(error)
            logger.warning("run %s raised while it was stopping: %s", self.log.row.id, text)
            return
        if isinstance(error, TrioAgentError) and error.run_id is None:
            error.run_id = self.log.row.id
        self.failure = error
        self.scope.stop(Detach("the run failed"))

    def _after_write(self) -> None:
        if self.log.broken is not None:
            self.scope.stop(LeaseLost())
        if self._scopes or not self.attempts:
            self._progress.unpark_all()

    def _stop_landed(self, raise_cancel: object) -> trio.lowlevel.Abort:
        # Trio calls this inside `cancel()`, so the reason is there before any tool wakes.
        self._parked = None
        self._scopes = scopes_in(blocks_from(self.scope))
        if strongest(self._scopes) is None:
            self.scope.stop(self.worker.settings.plain_cancel)
        if self._grace is None:
            inherited = self._parent and self._parent._grace
            deadline = inherited.deadline if inherited else trio.current_time() + self.grace
            self._grace = trio.CancelScope(shield=True, deadline=deadline)
        for scope in self._scopes:
            watch(scope, self._reason_grew)
        self._reason_grew()
        return trio.lowlevel.Abort.SUCCEEDED

    def _reason_grew(self) -> None:
        reason = strongest(self._scopes)
        if not self._ending and isinstance(reason, Abort):
            self.log.mark_stopping(reason)
            self._progress.unpark_all()
        elif self.abort_due and self.block is not None:
            self.block.start_soon(self.heed_late_abort)

    def cut_short(self, reason: StopReason) -> None:
        """Stop with no more grace."""
        if self._grace is None:
            self._grace = trio.CancelScope(shield=True)
        self._grace.deadline = -math.inf
        self.scope.stop(reason)

    async def _end(self) -> None:
        try:
            if self._scopes:
                await self._unwind()
            # Shielded so that the run is stored. It waits for a write that is under way, for
            # children that make two writes each, and then for its own.
            with trio.move_on_after(4 * self.link.patience, shield=True):
                await self._abandon_the_rest()
                await self._store_ending()
        finally:
            self.retire()
        await self.heed_late_abort()

    async def _unwind(self) -> None:
        assert self._grace is not None
        # Shielded so that a tool that returns after the stop still has its result stored.
        with self._grace:
            while self._driving or self.attempts:
                await self.log.flush()
                if self._driving or self.attempts:
                    await self._progress.park()

    async def _abandon_the_rest(self) -> None:
        children = [child for brood in self.broods.values() for child in brood.unfinished]
        for attempt in list(self.attempts.values()):
            attempt.abandon()
        if reason := strongest(self._scopes):
            for child in children:
                if not child._ended:
                    child.cut_short(reason)
        for child in children:
            await child.wait_settled()

    async def _store_ending(self) -> None:
        log = self.log
        while log.writing:
            await self._progress.park()
        self._ending = True
        if self._driving:
            logger.warning("the model of run %s is still running after its grace", log.row.id)
        if message := self._answer or log.feed.cut_reply():
            log.add(message)
        error = None if self.failure is None else describe_error(self.failure)
        log.end(Ending(strongest(self._scopes), error))
        await log.flush()

    def retire(self) -> None:
        """Let go of the run, however far it got."""
        self._ended = True
        self.link.drop(self.lease)
        self.worker.live.discard(self)
        self._announce()

    # An Abort that comes once the run is stored as resumable.

    @property
    def abort_due(self) -> bool:
        return (
            self._ended
            and not self._closed
            and self.log.broken is None
            and self.log.row.status in RESUMABLE
            and isinstance(strongest(self._scopes), Abort)
        )

    @enable_ki_protection
    async def heed_late_abort(self) -> None:
        if self._sealing or not self.abort_due:
            return
        self._sealing = True
        log, reason = self.log, strongest(self._scopes)
        assert reason is not None
        # The runner may have left by now, and another worker may have taken the run.
        resources = Resources()
        try:
            with trio.move_on_after(self.link.patience + self.grace, shield=True):
                link = await resources.use(self.link.store, open_link)
                await link.stop(log.row.id, reason)
                log.absorb(
                    *await link.read(
                        lambda tx: (
                            (row := existing(tx, log.row.id)),
                            receipts(tx, row),
                            tx.events(row.id, log.row.last_seq),
                        )
                    )
                )
        except TrioAgentError as error:
            log.broken = error
        finally:
            await resources.release(self.link.patience)
            self._closed = True
            self._announce()

    def close(self) -> None:
        """The block has exited, and no stop reaches the run this way any more."""
        self._closed = True
        for scope in self._scopes:
            unwatch(scope, self._reason_grew)
        self._announce()

    # For whoever waits on the run.

    def is_settled(self) -> bool:
        return self._ended and not self.abort_due and (self._closed or not self._sealing)

    @property
    def finished(self) -> bool:
        return self.log.row.status in FINAL

    @property
    def error(self) -> Exception | None:
        """What `wait` raises. Losing the run to another owner is a stop, and no error."""
        broken = self.log.broken
        if broken is not None:
            return None if isinstance(broken, Fenced) else broken
        return self.failure if self.log.row.status == "failed" else None

    async def wait_settled(self) -> None:
        while not self.is_settled():
            await self._waiters.park()

    def _announce(self) -> None:
        self._waiters.unpark_all()
        self.log.feed.wake()
