"""What a stop does, and how every run comes to rest.

A live run is three kinds of task under one stop scope: the supervisor, the driver that runs the
agents, and one attempt for each live tool call. The supervisor runs nobody else's code, so nothing
can keep it from ending the run on time. It sleeps until a cancel lands, which is how every ending
arrives, and then takes the run through the phases of `records/_lifecycle.py`.

1. "cancelled": `_cancel_landed` fixes the reason and the grace, before any tool wakes. An Abort is
   queued for the store at once, so that a crash during the rest cannot lose it.
2. "unwinding": `_unwind` waits for the driver and the tools, for one grace at most. A tool that
   returns meanwhile has its real result stored. One that outlasts the grace is left "pending".
3. "storing": `_store_ending` writes the partial text, the receipts, the seals and the ending in one
   transaction. If an Abort leaves undos or the abort handler due, they are run in that order, and
   the final status is stored after them.
4. "at_rest": `let_go` drops the lease. The block is still open, and an Abort that reaches it now is
   carried out by `heed_late_abort`, as on any run that has no owner.

A reason can grow at any moment, as when an Abort follows a Detach. Trio delivers only the first
cancel, so from the first one on the supervisor watches the scopes itself.

A nested run has a supervisor of its own, inside its parent's tool, and the same cancel reaches
both. The writes are ordered so that a crash never leaves a resumable parent with a sealed child:
the outermost run stores its Abort first, then the children store their endings, then the parent.

`Runner.stop` works from any process. It stores its request in the run's row, and the owner's lease
keeper passes that to the scope. If the run has no owner there is nothing to unwind, so that same
transaction writes the ending, and the caller runs the abort handler.
"""

import contextlib
import contextvars
import functools
import logging
import time
from contextlib import AbstractContextManager

import trio
from trio.lowlevel import enable_ki_protection

from ..engine._abort_handler import HandlerCall, run_abort_handler, stop_run
from ..engine._attempt import Attempt
from ..engine._driver import start_driver
from ..engine._live_run import LEAVING, LiveRun
from ..engine._tracer import NO_SPAN
from ..engine._undoing import try_due_undos
from ..records._errors import RunIncompatible, RunNotFound, StoreError, TrioAgentError
from ..records._lifecycle import (
    FINAL,
    PHASES,
    RESUMABLE,
    Answered,
    Failed,
    LastWrite,
    Stopped,
    Waiting,
    with_stop,
)
from ..stopping._exits import past_ctrl_c
from ..stopping._reasons import (
    Abort,
    Detach,
    Handover,
    LeaseLost,
    Rollback,
    StopReason,
    strength,
    stronger,
)
from ..stopping._scope import scopes_in, unwatch, watch
from ..stopping._tree import blocks_from
from ..transactions._fence import Fenced
from ._linger import stop_when_unfollowed
from ._queue import RecoverRun, wait_for_turn
from ._worker import Worker

logger = logging.getLogger("trioagent")

_GIVEN_BACK = Stopped(Handover("its worker's code cannot continue it"))


class Supervisor:
    """The task that ends one run, and that looks after it until its block has exited."""

    def __init__(
        self, run: LiveRun, worker: Worker, parent: Attempt | None, recover_run: RecoverRun | None
    ) -> None:
        self.run = run
        self._worker, self._parent, self._recover_run = worker, parent, recover_run
        # The nursery of the run's `async with` block, from `start` on.
        self._block: trio.Nursery | None = None
        self._stopped_at: float | None = None
        # Whether a Rollback has come while the run was still unfinished, as far as anyone knew.
        self._was_rolled_back_live = False
        # Why a late Abort could not be stored, if it could not.
        self._late_abort_error: Exception | None = None
        # The run is known from before its claim, so that a stop or a drain cannot miss it.
        worker.live[run] = None
        if parent is not None:
            parent.children.ids.add(run.id)
            parent.children.exited.discard(run.id)
            parent.children.unfinished[run] = None

    def start(self, block: trio.Nursery) -> None:
        # A late Abort is started from the task of whoever stops the run. It must still run with the
        # context variables of the run's own block, so those are kept here.
        self._block, self._context = block, contextvars.copy_context()
        block.start_soon(self._supervise, name=f"run {self.run.id}")

    @enable_ki_protection
    async def _supervise(self) -> None:
        run = self.run
        try:
            with run.scope:
                if run.phase == "at_rest":  # It was final already, but a Rollback may still come.
                    self._watch_scopes()
                else:
                    with self._span():
                        await self._run_to_its_end()
        except* trio.Cancelled:
            pass  # It is an enclosing scope's, and the block raises it again as it exits.

    def _span(self) -> AbstractContextManager[object]:
        journal, tracer = self.run.journal, self.run.tracer
        if tracer is None:
            return NO_SPAN
        return tracer._run(
            lambda: journal.record, lambda: (journal.events, journal.history.questions)
        )

    async def _run_to_its_end(self) -> None:
        run = self.run
        async with trio.open_nursery() as run.tasks:
            start_driver(run, functools.partial(wait_for_turn, run, self._recover_run))
            if (linger := run.journal.row.linger) is not None:
                run.tasks.start_soon(stop_when_unfollowed, run, linger)
            try:
                await trio.lowlevel.wait_task_rescheduled(self._cancel_landed)
            finally:
                # This is inside the nursery, so a tool that ignores its cancel cannot delay it.
                try:
                    await self._unwind()
                    await self._store_ending()
                finally:
                    self.let_go()
                await self.heed_late_abort()

    # 1. The cancel lands.

    def _cancel_landed(self, raise_cancel: object) -> trio.lowlevel.Abort:
        """Trio calls this from inside `cancel()`, so it is done before any tool wakes."""
        run = self.run
        run.enter("cancelled")
        self._watch_scopes()
        if not isinstance(run.ending, Answered):
            self._stopped_at = time.time()
            if run.reason is None and run.parent is None and run.winding_down:
                # A proxy that drops its connections in a deploy must not undo the handover. A child
                # hears this from its root, so a cancel of the child alone keeps its usual meaning.
                run.scope.stop(LEAVING)
            elif run.reason is None:  # It was a plain cancel, such as a timeout or Ctrl-C.
                run.scope.stop(run.plain_cancel)
            if run.grace is None:
                # A whole tree has one grace, so a nested run's ends with its parent's.
                outer = run.parent and run.parent.grace
                deadline = outer.deadline if outer else trio.current_time() + run.settings.grace
                run.grace = trio.CancelScope(shield=True, deadline=deadline)
            self._reason_grew()
        return trio.lowlevel.Abort.SUCCEEDED

    def _watch_scopes(self) -> None:
        self.run.stop_scopes = scopes_in(blocks_from(self.run.scope))
        for scope in self.run.stop_scopes:
            watch(scope, self._reason_grew)

    def _reason_grew(self) -> None:
        run, reason = self.run, self.run.reason
        self._was_rolled_back_live |= isinstance(reason, Rollback) and PHASES[run.phase].owned
        self._keep_late_abort()
        if run.late_abort_is_due and self._block is not None:
            # If the nursery has closed, the block is exiting, and is about to look for itself.
            with contextlib.suppress(RuntimeError):
                self._context.run(functools.partial(self._block.start_soon, self.heed_late_abort))
        elif isinstance(reason, Abort) and self._a_stop_still_counts():
            if run.source_of(reason) is run:
                run.journal.mark_stopping(reason)
            # The Abort is only queued, and `_unwind` stores it. Waking tasks during the cancel
            # would make their order depend on Trio's, and a race kit schedule would not replay.
            if run.phase == "unwinding":
                run.journal.wake()

    def _a_stop_still_counts(self) -> bool:
        """Return whether a stop can change the ending.

        Once the run has its answer, no stop of this process does. An Abort then counts as late.
        """
        return PHASES[self.run.phase].ending_is_open and not isinstance(self.run.ending, Answered)

    # 2. The tasks unwind.

    async def _unwind(self) -> None:
        run, journal = self.run, self.run.journal
        run.enter("unwinding")
        if run.grace is None or isinstance(run.ending, Answered):
            return  # A run that has its answer has no work left.
        # This is shielded so that a tool that returns after the stop still has its result stored.
        with run.grace:
            # Tools that unwind at once do so now, and the whole stop is then one commit.
            await trio.lowlevel.cancel_shielded_checkpoint()
            while run.work:  # Each piece queues its receipt, and removes itself, as it unwinds.
                await journal.flush()
                if run.work:
                    await journal.changed()

        # The grace is over for what is left. A child may be left because its tool has shielded it.
        children = [child for work in run.work.values() for child in work.unfinished_children]
        for child in children:
            if PHASES[child.phase].ending_is_open:
                child.stop_without_grace(run.reason or Detach())
        for work in list(run.work.values()):
            work.abandon()
        if children:  # They are stored before their parent.
            with self._shield_for_writes():
                for child in children:
                    await child.wait_until(child.has_stored_all)

    # 3. The ending is stored.

    async def _store_ending(self) -> None:
        run, journal = self.run, self.run.journal
        reason = await self._reason_once_safe() if self._a_stop_still_counts() else None
        if journal.writing:  # A whole reply may be in that write, and must not also be cut off.
            with self._shield_for_writes():
                while journal.writing:
                    await journal.changed()
        # The driver may have got its answer during those waits.
        if reason is not None and self._a_stop_still_counts():
            run.ending = with_stop(run.ending, reason)
            journal.cut_replies()
        run.enter("storing")
        assert run.ending is not None
        ending = _GIVEN_BACK if self._gives_back else run.ending
        journal.end(LastWrite(ending, self._stopped_at, will_undo=self._undoes_its_own))
        await journal.flush()
        if journal.row.status == "stopping" and journal.failure is None:
            await self._finish_abort()

    async def _finish_abort(self) -> None:
        """Try the undos of a sealed run, run its abort handler, and store its final status."""
        run, journal = self.run, self.run.journal
        if journal.row.effects_in_tree:
            with run.undoer.until_handed_over(shield=True) as limit:
                await try_due_undos(run)
            if limit.cancelled_caught:  # This worker is leaving, and another is to do the rest.
                journal.batch.leaves_stopping, run.abort_heeded = True, run.reason
                await journal.flush()
            if limit.cancelled_caught or journal.failure is not None:
                return
        if journal.row.handler == "due":
            call = HandlerCall(
                run.settings, run.reason_to_store, run.deps, run.temp, self._stopped_at
            )
            await run_abort_handler(journal, run.tasks, call)
        else:
            reason = stronger(journal.row.reason, run.reason_to_store())
            assert reason is not None
            journal.end(LastWrite(Stopped(reason), self._stopped_at))
            await journal.flush()
        # A Rollback that has come meanwhile undoes more than the Abort of a new message did.
        row = journal.row
        if row.effects_in_tree and row.is_interrupted and row.status == "rolled_back":
            with run.undoer.until_handed_over(shield=True):
                await try_due_undos(run)

    @property
    def _undoes_its_own(self) -> bool:
        """Whether this run tries an Abort's undos, or leaves them to an aborted call above it."""
        call = self._parent
        if call is None or call.settled:
            return True
        return not isinstance(stronger(call.scope.reason, call.run.reason), Abort)

    @property
    def _gives_back(self) -> bool:
        """Whether this code has found only midway that it cannot continue a handed-over run.

        No worker picks up a failed run, so it is handed over again, for code that can.
        """
        ending = self.run.ending
        is_incompatible = isinstance(ending, Failed) and isinstance(
            ending.exception, RunIncompatible
        )
        return is_incompatible and self.run.was_handed_over

    async def _reason_once_safe(self) -> StopReason | None:
        """Return the reason to store, once an inherited Abort is stored in the run it came from.

        If that run cannot store it, the reason is `LeaseLost`, so that both runs stay resumable.
        """
        run, stored = self.run, None
        while isinstance(reason := run.reason, Abort) and reason is not stored:
            if (source := run.source_of(reason)) is run:
                break
            with self._shield_for_writes():
                if PHASES[source.phase].ending_is_open:
                    source.journal.mark_stopping(reason)
                    await source.journal.stored()
                else:
                    await source.wait_until(source.has_stored_all)
            if not isinstance(source.journal.row.reason, Abort):
                run.abort_heeded = reason
                return LeaseLost()
            stored = reason  # It may have grown into a Rollback meanwhile.
        return run.reason_to_store()

    def _shield_for_writes(self) -> trio.CancelScope:
        """Shield a wait for the few writes that a run has left. The store bounds each of them."""
        return trio.move_on_after(3 * self.run.journal.keeper.transaction_timeout, shield=True)

    # 4. The run is at rest, and its block is still open.

    def let_go(self) -> None:
        """Drop the lease, however far the run has got, and tell those who wait for that."""
        run = self.run
        run.journal.let_go(run.outermost.id)
        del self._worker.live[run]
        if self._parent is not None:
            self._parent.child_let_go(run)
        run.enter("at_rest")
        self._keep_late_abort()

    def _keep_late_abort(self) -> None:
        """If the store has failed the run, keep an Abort that its ending does not have."""
        run, journal = self.run, self.run.journal
        if run.phase != "at_rest" or not isinstance(journal.failure, StoreError):
            return
        reason = run.reason
        in_ending = run.ending.reason if isinstance(run.ending, Stopped) else None
        is_new = isinstance(reason, Abort) and strength(reason) > strength(in_ending)
        # A run above passes its own Abort on.
        if reason is not None and is_new and run.source_of(reason) is run:
            journal.keeper.kept.keep_abort(run.outermost.id, journal.row, reason)

    @enable_ki_protection
    async def heed_late_abort(self) -> None:
        """Carry out an Abort that has reached the block since the ending was fixed."""
        run, keeper, settings = self.run, self.run.journal.keeper, self.run.settings
        while run.late_abort_is_due:
            run.enter("aborting_late")
            run.abort_heeded = run.reason
            # This is shielded because the Abort has cancelled the block, and must still be stored.
            # Another worker may have taken the run by now, and then has to stop it.
            seconds = keeper.transaction_timeout + settings.grace + settings.on_abort_timeout
            try:
                with trio.move_on_after(seconds, shield=True):
                    if isinstance(reason := await self._reason_once_safe(), Abort):
                        await self._stop_at_rest(reason)
            except RunNotFound:
                pass  # Its session was deleted, so nothing is left to abort.
            except TrioAgentError as error:
                self._late_abort_error = error
                if isinstance(error, StoreError) and isinstance(reason, Abort):
                    keeper.kept.keep_abort(run.outermost.id, run.journal.row, reason)
            finally:
                run.enter("at_rest")

    async def _stop_at_rest(self, reason: Abort) -> None:
        run = self.run
        # The Rollback of a finished run needs a choice about its effects. If the Rollback is
        # inherited, the run that it came from has already made that choice.
        is_inherited = run.reason is not None and run.source_of(run.reason) is not run
        await stop_run(
            run.journal.keeper,
            run.settings,
            run.undoer,
            run.id,
            reason,
            deps=run.deps,
            own_agents=(run.agent.name,),
            effects="undo" if is_inherited or self._was_rolled_back_live else None,
        )
        # This is shielded anew, because undos are not bounded by the shield around this method.
        with trio.move_on_after(run.journal.keeper.transaction_timeout, shield=True):
            await run.journal.catch_up()

    @enable_ki_protection
    async def notice_foreign_abort(self) -> None:
        """Learn of an Abort that someone else has stored since the run came to rest."""
        journal = self.run.journal
        resumable = self.run.phase == "at_rest" and journal.row.status in RESUMABLE
        if resumable and journal.failure is None and not journal.keeper.closed:
            await past_ctrl_c(self._catch_up)

    @enable_ki_protection
    async def _catch_up(self) -> None:
        # This is shielded so that the record is current however the block is left.
        limit = trio.move_on_after(self.run.journal.keeper.transaction_timeout, shield=True)
        with limit, contextlib.suppress(StoreError, RunNotFound):
            await self.run.journal.catch_up()

    def block_exited(self) -> None:
        """Stop watching. From now on only `Runner.stop` reaches the run."""
        run = self.run
        if run.phase == "working":  # The supervisor's task has crashed before it could begin.
            self.let_go()
        for scope in run.stop_scopes:
            unwatch(scope, self._reason_grew)
        run.enter("exited")
        if self._parent is not None:
            self._parent.children.exited.add(run.id)
            if run.journal.row.status in FINAL:
                self._parent.children.unfinished.pop(run, None)

    # What the block's code is told.

    @property
    def is_held_back(self) -> bool:
        """Whether the run waits for answers, and the tool that started it is yet to be unwound.

        That tool must not learn that the run has ended, or it would go on without the answer.
        """
        waits = isinstance(self.run.ending, Waiting)
        return waits and self._parent is not None and self._parent.holds_waiting_children

    def is_over(self) -> bool:
        """Return whether `wait` may return, and the run's readers have had their last event."""
        return self.run.has_stored_all() and not self.is_held_back

    @property
    def error(self) -> Exception | None:
        """What `wait` raises. Losing the run to another owner is a stop, and no error."""
        journal, ending = self.run.journal, self.run.ending
        if journal.failure is not None:
            return None if isinstance(journal.failure, Fenced) else journal.failure
        if self._late_abort_error is None and isinstance(ending, Failed):
            return ending.exception if journal.row.status == "failed" or self._gives_back else None
        return self._late_abort_error
