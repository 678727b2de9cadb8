"""Picking up the runs that other workers have left.

Any number of workers may look at once. Each only tries to resume what it has found, and the
claim lets exactly one of them have a run. One run that cannot be taken, or that fails, never
holds up the others.
"""

import functools
import logging
import random

import trio
from trio.lowlevel import enable_ki_protection

from ..agents._agent import BaseAgent
from ..engine._lease_keeper import LeaseKeeper
from ..records._errors import RunBusy, RunIncompatible, RunnerClosed, StoreError
from ..records._record import RunRecord
from ..records._rows import RunRow, SessionKey
from ..records._values import describe_error
from ..stopping._exits import leaves, raise_together
from ..stopping._reasons import Handover
from ..transactions._recovery import LeftRun, left_behind
from ._admission import Request
from ._run import Run, RunBlock
from ._worker import Worker

logger = logging.getLogger("trioagent")

# Workers that find the same runs share them, because each claims each run after a random delay.
# The delays span this many seconds for each run beyond the first, and this many at most.
_SPREAD_PER_RUN, _LONGEST_SPREAD = 0.02, 1.0
_jitter = random.Random()


async def recover(
    worker: Worker, keeper: LeaseKeeper, agent: BaseAgent, app: str, limit: int
) -> list[RunRecord]:
    """Resume up to `limit` of an app's runs side by side, and return their records."""
    found = await _look(worker, keeper, app)
    try:
        async with trio.open_nursery() as nursery:
            pickups = _Pickups(worker, agent, nursery, found, keeper.has_rivals)
            for _ in found[:limit]:
                nursery.start_soon(pickups.take_one)
    except BaseExceptionGroup as group:
        raise_together(leaves(group))
    if pickups.store_errors:
        raise pickups.store_errors[0]
    return sorted(pickups.records, key=lambda record: record.created_at)


async def _look(worker: Worker, keeper: LeaseKeeper, app: str) -> list[LeftRun]:
    """Return the runs that this worker could take, in the order in which to take them."""
    looks_before = worker.looks_begun
    # One look serves all who asked before it began, so looks cannot pile up on a slow store.
    async with worker.looking:
        number, found = worker.last_look.get((keeper, app), (0, []))
        if number <= looks_before:
            number = worker.looks_begun = worker.looks_begun + 1
            await keeper.kept.try_now()
            found = await keeper.read(functools.partial(left_behind, app=app))
            worker.last_look = {(keeper, app): (number, found)}
    ids = {left.row.id for left in found}
    worker.unrecovered = {key: why for key, why in worker.unrecovered.items() if key in ids}
    # A queued run would have a suspect ahead of it picked up at once. One that this code cannot
    # continue it would abort after a lease, as a new message does.
    held_sessions = {
        left.row.session
        for left in found
        if left.is_suspect or worker.incompatible.get(left.row.id) == left.row.progress
    }

    def is_for_now(row: RunRow) -> bool:
        if row.status == "stopping":
            # Nested runs are here only to have their Aborts finished, which takes their code.
            return row.parent_id is None or row.agent in worker.settings.known
        if not row.turn:
            return row.session not in held_sessions
        return worker.given_back.get(row.id) != row.progress

    found = [left for left in found if is_for_now(left.row)]
    # Suspects wait, so they go last. The likeliest culprit is the first of them.
    return sorted(found, key=lambda left: (left.is_suspect, -left.deaths * left.is_suspect))


class _Pickups:
    """One call of `recover`: the runs that it has found, and what has come of them."""

    def __init__(
        self,
        worker: Worker,
        agent: BaseAgent,
        nursery: trio.Nursery,
        found: list[LeftRun],
        has_rivals: bool,
    ) -> None:
        self.records: list[RunRecord] = []
        self.store_errors: list[StoreError] = []
        self._worker, self._agent, self._nursery = worker, agent, nursery
        self._waiting = iter(found)
        # The sessions whose queues wait behind a run that this code cannot continue.
        self._left_to_others: set[SessionKey] = set()
        self._spread = min(_SPREAD_PER_RUN * (len(found) - 1), _LONGEST_SPREAD) * has_rivals

    async def take_one(self) -> None:
        recovering = self._worker.recovering
        # A run that cannot be taken does not count, or such runs could use up every limit.
        for left in self._waiting:
            # A server looks again while earlier looks are still at work.
            if left.row.id not in recovering:
                recovering.add(left.row.id)
                try:
                    if await self._take(left):
                        return
                finally:
                    recovering.discard(left.row.id)

    async def _take_blocking_run(self, row: RunRow, waiter: Run) -> None:
        """Take the run that `waiter` is queued behind, or else leave both to other code."""
        worker = self._worker
        left_to_others = self._left_to_others
        if row.session not in left_to_others and worker.given_back.get(row.id) != row.progress:
            await self._take(LeftRun(row))
        if row.id in worker.incompatible:
            left_to_others.add(row.session)
        if row.session in left_to_others:
            waiter.stop(Handover("its worker cannot continue the run ahead of it"))

    @enable_ki_protection
    async def _take(self, left: LeftRun) -> bool:
        """Resume a run or finish its Abort, and return whether that counts towards the limit."""
        worker, row = self._worker, left.row
        run: Run | None = None

        def take_blocking_run(blocking: RunRow) -> None:
            assert run is not None
            self._nursery.start_soon(self._take_blocking_run, blocking, run)

        recover_run = None if row.status == "stopping" else take_blocking_run
        request = Request(agent=self._agent, run_id=row.id, recover_run=recover_run)
        try:
            async with worker.trials.of(left) as trial:
                if self._spread:
                    await trio.sleep(_jitter.uniform(0, self._spread))
                async with RunBlock(lambda: worker, request) as run:
                    worker.incompatible.pop(row.id, None)
                    trial.begin(run._live)
                    self._report(run, left)
                    await run.wait()
        except StoreError as error:
            self.store_errors.append(error)
            return True
        except Exception as error:
            why = describe_error(error)
            known = (
                isinstance(error, RunBusy | RunnerClosed) or worker.unrecovered.get(row.id) == why
            )
            if run is not None or not known:
                worker.unrecovered[row.id] = why
                logger.warning("could not recover run %s: %s", row.id, why)
            if isinstance(error, RunIncompatible):
                worker.incompatible[row.id] = (run._live.journal.row if run else row).progress
                if run is not None:
                    worker.given_back[row.id] = worker.incompatible[row.id]
                return False
        if run is None or run.record.parent_id is not None:
            return False
        self.records.append(run.record)
        return True

    def _report(self, run: Run, left: LeftRun) -> None:
        """Tell the log and the metrics that a run was claimed."""
        live, row = run._live, run._live.journal.row
        if row.status == "failed":
            logger.error("run %s has failed, because %s", row.id, row.error)
        elif left.is_suspect:
            what = "run %s has gone down with %d workers in a row, so it is tried again by itself"
            logger.warning(what, row.id, left.deaths)
        if live.tracer is not None and left.row.status != "stopping":
            live.tracer._picked_up(run.record, lease_lapsed=left.row.status != "detached")
