"""Keeping what a run could not store, and storing it once the store is back.

A write that fails stops its run, and the run's block raises `StoreError`. But the tools that have
returned were paid for, and the next owner would run them again if their results were dropped. So
the journal keeps its batches, and leaves them here as the block ends. The run's lease is kept up
meanwhile, so that nobody takes the run before it is complete.

Kept batches pass the same fence as any other, in their order. The last one gives up the run, which
another worker can then pick up. A child's go before its parent's, because whoever resumes the
parent takes the child over.
"""

import collections
import functools
import logging
from collections.abc import Awaitable, Callable
from typing import Any

import attrs
import trio

from ..records._errors import RunConflict, StoreError
from ..records._history import History
from ..records._lifecycle import Ending, Failed, LastWrite, Stopped, with_stop
from ..records._rows import RunRow
from ..records._values import describe_error
from ..stopping._reasons import Handover, LeaseLost, Rollback, StopReason, stronger
from ..stores._store import Transaction
from ..transactions._fence import Batch, Fenced, append_kept
from ..transactions._stops import prepare_rollback, request_stop

logger = logging.getLogger("trioagent")

# The pauses between two tries. Even the longest is short, because after an outage another worker
# waits only a moment for a silent owner before it takes the run.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 0.5
# That moment shrinks with the lease, so an owner also tries at least this often in each lease.
TRIES_PER_LEASE = 12
# For how many seconds the tries go on once the last runner on the store is leaving.
_SECONDS_ON_LEAVING = 10.0
_STORE_WAS_AWAY = Stopped(Handover("its store was away"))

Write = Callable[[Callable[[Transaction], Any]], Awaitable[Any]]


@attrs.define(eq=False, repr=False)
class KeptRun:
    """The batches that one claim has yet to store, and the run as it stood before them."""

    row: RunRow
    history: History
    batches: list[Batch]
    drop_lease: Callable[[], None]
    # An Abort that has reached the run's block since its ending was queued.
    late_abort: StopReason | None = None
    _was_refused: bool = False

    async def store(self, write: Write) -> None:
        """Store the batches, or raise `StoreError` and keep those that are left."""
        while self.batches:
            try:
                await self._store_next(write)
            except Fenced:
                logger.warning(
                    "run %s is no longer owned here: nothing more is stored", self.row.id
                )
                self.batches = []
            except StoreError as error:
                if not error._is_refusal:
                    raise
                self._fail_instead(error)
        while (abort := self.late_abort) is not None:
            await write(functools.partial(_abort, run_id=self.row.id, abort=abort))
            self.late_abort = None if self.late_abort is abort else self.late_abort

    async def _store_next(self, write: Write) -> None:
        row, batch, is_last = self.row, self.batches[0], len(self.batches) == 1
        batch.ask_for_turn = None
        # A late Abort goes with the very next batch, so that no worker can pick the run up first.
        batch.abort = stronger(batch.abort, self.late_abort)
        batch.look_at_shared_keys(self.history)
        if (last := batch.last_write) is not None and _comes_of_the_outage(last.ending):
            batch.last_write = last._replace(ending=_STORE_WAS_AWAY)
        self.row = await write(lambda tx: append_kept(tx, row, batch, let_go=is_last))
        del self.batches[0]
        for event in batch.events:
            self.history.add(event)

    def _fail_instead(self, error: StoreError) -> None:
        """Store the run as failed, because the store will never take its write.

        If it were handed over, the next worker would only pay for the same work again.
        """
        ending: Ending = Failed(describe_error(error))
        if (last := self.batches[-1].last_write) and isinstance(last.ending, Stopped):
            ending = with_stop(ending, last.ending.reason)
        self.batches = [] if self._was_refused else [Batch(last_write=LastWrite(ending))]
        self._was_refused = True


def _abort(tx: Transaction, run_id: str, abort: StopReason) -> None:
    row = tx.run(run_id)
    if row is None:
        return
    try:
        row = prepare_rollback(tx, row, None) if isinstance(abort, Rollback) else row
    except RunConflict as error:
        logger.warning("the Rollback that was kept is dropped: %s", error)
    else:
        request_stop(tx, row, abort)


def _comes_of_the_outage(ending: Ending) -> bool:
    return isinstance(ending, Stopped) and isinstance(ending.reason, LeaseLost)


@attrs.define(eq=False)
class _Tree:
    """The kept runs of one tree, children first, and what has come of trying to store them."""

    runs: collections.deque[KeptRun] = attrs.Factory(collections.deque)
    failures: int = 0
    error: StoreError | None = None


class KeptWrites:
    """All that one process keeps for one store. Its task runs only while there is something."""

    def __init__(self, write: Write, start_soon: Callable[[Callable[[], Any]], bool]) -> None:
        self._write, self._start_soon = write, start_soon
        # The trees, by the id of their root. Each is tried by itself, so that one which cannot be
        # stored, say for its size, holds up no other.
        self._trees: dict[str, _Tree] = {}
        # While the task runs: the scope that ends it, and that of its pause between two tries.
        self._limit: trio.CancelScope | None = None
        self._pause = trio.CancelScope()
        self._tried = trio.lowlevel.ParkingLot()

    def keep(self, root_id: str, run: KeptRun) -> None:
        self._trees.setdefault(root_id, _Tree()).runs.append(run)
        if self._limit is None:
            # This is shielded so that closing the store does not throw paid results away at once.
            self._limit = trio.CancelScope(shield=True)
            if not self._start_soon(self._store_all):
                self._give_up()

    def keep_abort(self, root_id: str, row: RunRow, abort: StopReason) -> None:
        """Have a run aborted once the store is back, after all else that is kept of it."""
        for run in tree.runs if (tree := self._trees.get(root_id)) else ():
            if run.row.id == row.id:
                run.late_abort = stronger(run.late_abort, abort)
                return
        self.keep(root_id, KeptRun(row, History(), [], lambda: None, abort))

    def leave_soon(self) -> None:
        """Set the last deadline, because the store is about to be closed."""
        if self._limit is not None:
            self._limit.deadline = trio.current_time() + _SECONDS_ON_LEAVING

    async def try_now(self, run_id: str | None = None) -> StoreError | None:
        """Wait for one more try at what is kept of a run, or of all, and return its error."""
        failures = {
            tree: tree.failures
            for tree in self._trees.values()
            if run_id is None or any(run.row.id == run_id for run in tree.runs)
        }
        while any(tree.runs and tree.failures == before for tree, before in failures.items()):
            self._pause.cancel()
            await self._tried.park()
        return next((tree.error for tree in failures if tree.runs), None)

    async def _store_all(self) -> None:
        assert self._limit is not None
        pause = _FIRST_PAUSE
        with self._limit:
            while self._trees:
                async with trio.open_nursery() as nursery:
                    for root_id in list(self._trees):
                        nursery.start_soon(self._store_tree, root_id)
                self._tried.unpark_all()
                leases = (run.row.lease for tree in self._trees.values() for run in tree.runs)
                pause = min(pause, min(leases, default=0) / TRIES_PER_LEASE)
                with trio.move_on_after(pause) as self._pause:
                    await trio.sleep_forever()
                pause = min(max(2 * pause, _FIRST_PAUSE), _LONGEST_PAUSE)
        self._give_up()

    async def _store_tree(self, root_id: str) -> None:
        tree = self._trees[root_id]
        while tree.runs:
            try:
                await tree.runs[0].store(self._write)
            except Exception as error:
                if isinstance(error, StoreError) and not error._is_refusal:
                    if not tree.failures:
                        what = "run %s is kept in memory until its store is back: %s"
                        logger.warning(what, tree.runs[0].row.id, error)
                    tree.failures, tree.error = tree.failures + 1, error
                    return
                # The error is only logged, because raising it would end the keeper and every lease.
                logger.exception("what was kept of run %s cannot be stored", tree.runs[0].row.id)
            tree.runs.popleft().drop_lease()
        del self._trees[root_id]

    def _give_up(self) -> None:
        for tree in self._trees.values():
            while tree.runs:
                (run := tree.runs.popleft()).drop_lease()
                logger.error(
                    "run %s is left as after a crash, because its runner has left while its store "
                    "was away: a call that had returned may be made again",
                    run.row.id,
                )
        self._trees, self._limit = {}, None
        self._tried.unpark_all()
