"""What a stop does.

A run is three kinds of task under one scope: the supervisor, the driver that runs the agent's
loop, and the tools. The supervisor runs nobody else's code, so nothing can keep it from ending
the run on time:

1. The stop cancels the tree. `_stop_landed` settles the reason, and queues an Abort's write.
2. `_unwind` waits for the tools, for one grace at most, storing results as they come.
3. `_store_ending` stores the partial text, the receipts, the seals and the reason together.
4. `_handle_abort` runs the abort handler, and stores its update with the final status.

Until the block has exited, `heed_late_abort` still carries out an Abort that comes after that.

`Runner.stop`, from any process, stores its request first, and the owner's link passes that to the
scope. If the run has no owner, nothing is left to unwind: `_endings.request_stop` takes step 3, and
`_aborts.stop_run` step 4. Either way, `records/_writes.conclude` says what step 3 writes.
"""

import contextlib
import enum
import logging
import math
import time
from collections.abc import Callable

import trio
from trio.lowlevel import enable_ki_protection

from ..agents._agent import BaseAgent
from ..agents._attempt import WAITING, Attempt
from ..agents._host import Paused
from ..agents._steps import run_agent
from ..records._errors import RunNotFound, StoreError, TrioAgentError
from ..records._record import RunRow
from ..records._status import RESUMABLE, can_be_stopped, inherited
from ..records._values import describe_error
from ..records._writes import Ending
from ..stopping._exits import without_errors
from ..stopping._reasons import Abort, Detach, Handover, LeaseLost, StopReason, strength
from ..stopping._scope import StopScope, scopes_in, strongest, unwatch, watch
from ..stopping._tree import blocks_from
from ._aborts import run_handler, stop_run
from ._link import Link
from ._queue import wait_for_turn
from ._rows import Fenced
from ._stage import Stage
from ._waiters import Waiters
from ._worker import Worker

logger = logging.getLogger("trioagent")


class Phase(enum.IntEnum):
    LIVE = enum.auto()
    ENDING = enum.auto()  # Its last writes are under way.
    ENDED = enum.auto()  # It has no owner here, but its block is open.
    SEALING = enum.auto()  # A late Abort is being carried out.
    EXITED = enum.auto()


class RunScope(StopScope):
    __slots__ = ("supervisor",)
    _starts_afresh = True

    def __init__(self, supervisor: "Supervisor") -> None:
        super().__init__()
        self.supervisor = supervisor


class Supervisor:
    # The nursery of the run's `async with` block.
    block: trio.Nursery

    def __init__(
        self, worker: Worker, link: Link, agent: BaseAgent, row: RunRow, parent: "Supervisor | None"
    ) -> None:
        self.worker = worker
        self.link = link
        self.agent = agent
        self.scope = RunScope(self)
        self.lease = link.hold(row.id, worker.settings.lease, self.scope)
        self.stage: Stage = Stage(self, row, parent.stage if parent else None)
        self.log = self.stage.log
        self.phase = Phase.LIVE
        self.answered = False
        self.waiting = False
        # The attempt that a nested run was started under.
        self.call: Attempt | None = None
        # Set by `recover`: how to recover a run that this one waits behind.
        self.take_up: Callable[[str], None] | None = None
        self.failure: Exception | None = None
        self.unstored: Exception | None = None

        self._parent = parent
        self._driving = False
        self._stopped_at: float | None = None
        self._unwinding = False
        self._parked: trio.lowlevel.Task | None = None
        # From the stop or the end on: this run's scope, and those around it.
        self._scopes: list[StopScope] = []
        self._heeded: StopReason | None = None
        self._grace: trio.CancelScope | None = None
        self._waiters = Waiters()
        worker.live[self] = None

    @enable_ki_protection
    async def supervise(self) -> None:
        try:
            with self.scope:
                if self.phase is Phase.LIVE:
                    with self.stage.tracer._run(lambda: self.log.record):
                        await self._run_to_its_end()
                else:
                    self._watch_scopes()
        except* trio.Cancelled:
            pass  # It is an enclosing scope's, and the block raises it afresh as it exits.

    async def _run_to_its_end(self) -> None:
        async with trio.open_nursery() as self.stage.tasks:
            self._driving = True
            self.stage.spawn(self._drive, f"agent {self.agent.name}")
            try:
                self._parked = trio.lowlevel.current_task()
                await trio.lowlevel.wait_task_rescheduled(self._stop_landed)
            finally:
                try:
                    await self._unwind()
                    await self._store_ending()
                    await self._handle_abort()
                finally:
                    self.retire()
                await self.heed_late_abort()

    @enable_ki_protection
    async def _drive(self) -> None:
        try:
            await wait_for_turn(self)
            if not self.stage.stopping:
                self.stage.budget.start_the_clock(self.log.row.seconds)
                await run_agent(self.agent, self.stage)
                self.answered = True
        except Paused:
            if not self.stage.stopping:
                self.waiting = True
                self.scope.stop(WAITING)
        except Exception as error:
            self.fail(error)
        except BaseExceptionGroup as group:
            raise without_errors(group, self.fail) from None
        finally:
            self._driving = False
            self.stage.wake()
        if self.answered and self._parked is not None:
            trio.lowlevel.reschedule(self._parked)
            self._parked = None

    # Ways to stop.

    def fail(self, error: Exception) -> None:
        if self.stage.stopping:
            text = describe_error(error)
            logger.warning("run %s raised while it was stopping: %s", self.log.row.id, text)
            return
        if isinstance(error, TrioAgentError) and error.run_id is None:
            error.run_id = self.log.row.id
        self.failure = error
        self.scope.stop(Detach("the run failed"))

    @property
    def root(self) -> "Supervisor":
        """The outermost run that waits for this one.

        Trouble with a worker or a store goes there. Were only the nested run stopped, its tool
        would go on with half an answer, and the run would be aborted for good.
        """
        parent, call = self._parent, self.call
        waits = parent and call and self in parent.stage.broods.of(call.call_id)
        return parent.root if parent and waits else self

    def hand_over(self, reason: Handover) -> None:
        (self if self.worker.nested else self.root).scope.stop(reason)
        self.scope.stop(reason)

    def log_broke(self) -> None:
        assert self.log.broken is not None
        root = self.root
        if isinstance(self.log.broken, Fenced):
            root.scope.stop(LeaseLost())
        elif root is not self:
            root.fail(self.log.broken)
        self.scope.stop(LeaseLost())

    def cut_short(self, reason: StopReason) -> None:
        """Stop with no more grace."""
        if self._grace is None:
            self._grace = trio.CancelScope(shield=True)
        self._grace.deadline = -math.inf
        self.scope.stop(reason)

    # The four steps.

    def _stop_landed(self, raise_cancel: object) -> trio.lowlevel.Abort:
        # Trio calls this inside `cancel()`, so the reason is there before any tool wakes.
        self._parked, self._stopped_at = None, time.time()
        self._watch_scopes()
        if self._reason() is None:
            self.scope.stop(self.worker.settings.plain_cancel)
        if self._grace is None:
            shared = self._parent and self._parent._grace
            deadline = shared.deadline if shared else trio.current_time() + self.stage.grace
            self._grace = trio.CancelScope(shield=True, deadline=deadline)
        self._reason_grew()
        return trio.lowlevel.Abort.SUCCEEDED

    def _watch_scopes(self) -> None:
        self.stage.halted = True
        self._scopes = scopes_in(blocks_from(self.scope))
        for scope in self._scopes:
            watch(scope, self._reason_grew)

    def _reason(self) -> StopReason | None:
        """Return the reason in force, as this run is to store it."""
        reason = strongest(self._scopes)
        return inherited(reason) if reason and self._source(reason) is not self else reason

    def _source(self, reason: StopReason) -> "Supervisor":
        """Return the outermost run that `reason` has reached."""
        parent = self._parent
        return parent._source(reason) if parent and strongest(parent._scopes) is reason else self

    async def _storable_reason(self) -> StopReason | None:
        """Return the reason in force, once an inherited Abort is stored where it came from.

        Stored here first, a crash would leave a resumable parent with a sealed child.
        """
        stored = None
        while isinstance(reason := strongest(self._scopes), Abort) and reason is not stored:
            if (source := self._source(reason)) is self:
                break
            # Shielded so that this run is stored. It waits for a write or two of the source's.
            with trio.move_on_after(3 * self.link.patience, shield=True):
                if source.phase is Phase.LIVE:
                    source.log.mark_stopping(reason)
                    await source.stage.stored()
                else:
                    await source.wait_settled()
            if not isinstance(source.log.row.reason, Abort):
                self._heeded = reason
                return LeaseLost()
            stored = reason
        return self._reason()

    def _reason_grew(self) -> None:
        reason = strongest(self._scopes)
        if self.phase is Phase.LIVE and isinstance(reason, Abort) and not self.answered:
            self.stage.abort = reason
            if self._source(reason) is self:
                self.log.mark_stopping(reason)
            # Not while the cancel is being delivered, which goes to tasks in no set order.
            if self._unwinding:
                self.stage.wake()
        elif self.abort_due:
            # A nursery that has closed belongs to a block that is about to look for itself.
            with contextlib.suppress(RuntimeError):
                self.block.start_soon(self.heed_late_abort)

    async def _unwind(self) -> None:
        stage = self.stage
        if self.answered:
            self._watch_scopes()
            return
        assert self._grace is not None
        self._unwinding = True
        # Shielded so that a tool that returns after the stop still has its result stored.
        with self._grace:
            # Tools that unwind at once do so now, and the whole stop is then one commit.
            await trio.lowlevel.cancel_shielded_checkpoint()
            while self._driving or stage.attempts:
                await self.log.flush()
                if self._driving or stage.attempts:
                    await stage.changed()
        if self._driving:
            logger.warning("the agent of run %s is still running after its grace", self.log.row.id)

        children = stage.broods.unfinished
        for attempt in list(stage.attempts.values()):
            attempt.abandon()
        for child in children:
            if child.phase is Phase.LIVE:
                child.cut_short(strongest(self._scopes) or Detach())
        if not children:
            return
        # Shielded so that the children are stored before their parent. Each has a few writes left.
        with trio.move_on_after(3 * self.link.patience, shield=True):
            for child in children:
                await child.wait_settled()

    async def _store_ending(self) -> None:
        log = self.log
        reason = None if self.answered else await self._storable_reason()
        # Shielded so that the run is stored. The store bounds each write.
        if log.writing:
            with trio.move_on_after(3 * self.link.patience, shield=True):
                while log.writing:
                    await self.stage.changed()
        self.phase = Phase.ENDING
        if self.answered:
            log.end(Ending())
        else:
            log.cut_replies()
            error = None if self.failure is None else describe_error(self.failure)
            log.end(Ending(reason, error, waiting=self.waiting, stopped_at=self._stopped_at))
        await log.flush()

    async def _handle_abort(self) -> None:
        log, stage = self.log, self.stage
        if log.row.handler != "due" or log.broken is not None:
            return
        settings, run_id = self.worker.settings, log.row.id
        try:
            handled = await run_handler(
                stage.tasks, self.link, settings, run_id, self._reason(), stage.deps, stage.temp
            )
        except StoreError as error:
            log.broken = error
        else:
            log.end(Ending(self._reason(), handled=handled, stopped_at=self._stopped_at))
            await log.flush()

    def retire(self) -> None:
        """Let go of the run, however far it got."""
        self.link.drop(self.lease)
        del self.worker.live[self]
        if self.call is not None and self._parent is not None:
            self._tell_call(self.call, self._parent.stage)
        self._enter(Phase.ENDED)

    def _tell_call(self, call: Attempt, stage: Stage) -> None:
        """Questions pause the call only once its other children have done all that they can."""
        if self.waiting and self.log.row.status == "waiting":
            call.pass_on(self.log.row.questions)
        others = [child for child in stage.broods.of(call.call_id) if child is not self]
        if all(child.phase >= Phase.ENDED for child in others):
            call.pause()
            for child in others:
                child._enter(child.phase)

    # An Abort that comes once the run is at rest.

    @property
    def abort_due(self) -> bool:
        if self.phase is not Phase.ENDED or self.log.broken is not None:
            return False
        reason = self._reason()
        return (
            isinstance(reason, Abort)
            and strength(reason) > strength(self._heeded)
            and can_be_stopped(self.log.row.status, reason)
        )

    @enable_ki_protection
    async def heed_late_abort(self) -> None:
        settings, run_id = self.worker.settings, self.log.row.id
        while self.abort_due:
            self.phase, self._heeded = Phase.SEALING, self._reason()
            # Shielded so that the Abort is stored. Another worker may have taken the run by now.
            patience = self.link.patience + settings.grace + settings.on_abort_timeout
            try:
                with trio.move_on_after(patience, shield=True):
                    if isinstance(reason := await self._storable_reason(), Abort):
                        own, deps = (self.agent.name,), self.stage.deps
                        await stop_run(self.link, settings, run_id, reason, deps=deps, own=own)
                        await self.log.catch_up()
            except RunNotFound:
                pass  # Its session was deleted, so nothing is left to abort.
            except TrioAgentError as error:
                self.unstored = error
            finally:
                self._enter(Phase.ENDED)

    @enable_ki_protection
    async def notice_abort(self) -> None:
        """Learn of an Abort that someone else has given the run since it came to rest."""
        at_rest = self.phase is Phase.ENDED and self.log.row.status in RESUMABLE
        if at_rest and self.log.broken is None and not self.link.closed:
            # Shielded so that the record is current however the block is left.
            with (
                trio.move_on_after(self.link.patience, shield=True),
                contextlib.suppress(StoreError, RunNotFound),
            ):
                await self.log.catch_up()

    def exit(self) -> None:
        """The block has exited, and no stop reaches the run this way any more."""
        for scope in self._scopes:
            unwatch(scope, self._reason_grew)
        self._enter(Phase.EXITED)

    # For whoever waits on the run.

    def is_settled(self) -> bool:
        return self.phase in (Phase.ENDED, Phase.EXITED) and not self.abort_due

    def is_over(self) -> bool:
        """Whether its block may learn that. A tool must not go on with a child that waits."""
        return self.is_settled() and not self.held

    @property
    def held(self) -> bool:
        return self.waiting and self.call is not None and self.call.holding

    async def wait_over(self) -> None:
        while not self.is_over():
            await self._waiters.wait()

    @property
    def error(self) -> Exception | None:
        """What `wait` raises. Losing the run to another owner is a stop, and no error."""
        if (broken := self.log.broken) is not None:
            return None if isinstance(broken, Fenced) else broken
        return self.unstored or (self.failure if self.log.row.status == "failed" else None)

    async def wait_settled(self) -> None:
        while not self.is_settled():
            await self._waiters.wait()

    def _enter(self, phase: Phase) -> None:
        self.phase = phase
        self._waiters.wake()
        self.log.feed.waiters.wake()
