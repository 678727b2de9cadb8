"""Picking up the runs that other workers have left, those that are to wake, and due undos.

Any number of workers may look at once. Each only tries to resume what it has found, and the
claim lets exactly one of them have a run. One run that cannot be taken, or that fails, never
holds up the others.
"""

import functools
import logging
import random

import attrs
import trio
from trio.lowlevel import enable_ki_protection

from ..engine._lease_keeper import LeaseKeeper
from ..records._errors import RunBusy, RunIncompatible, RunnerClosed, RunNotFound, StoreError
from ..records._record import RunRecord
from ..records._rows import RunRow, SessionKey
from ..records._values import describe_error
from ..stopping._exits import leaves, raise_together
from ..stopping._reasons import Handover, StopReason
from ..transactions._recovery import LeftRun, Look, left_behind
from ._admission import Request
from ._run import Run, RunBlock
from ._worker import Worker

logger = logging.getLogger("trioagent")

# Workers that find the same runs share them, because each claims each run after a random delay.
# The delays span this many seconds for each run beyond the first, and this many at most.
_SPREAD_PER_RUN, _LONGEST_SPREAD = 0.02, 1.0
# For how many seconds a loop ignores a run that it cannot continue, unless the run changes. It
# tries again after that, because a toolset may have got the missing tool back.
_SET_ASIDE_FOR = 10.0
_jitter = random.Random()


@attrs.define
class WorkLoop:
    """What one call of `Runner.work` keeps from one look for work to the next."""

    # The most runs that it may have picked up at any one time.
    limit: int
    plain_cancel: StopReason
    # Set when a run has ended while due runs wait for room, so that it is time to look again.
    has_room_again: trio.Event = attrs.Factory(trio.Event)
    # Whether another worker has taken a run that this one had found.
    has_lost_race: bool = False
    # The suspects that wait for their trials. They take up room while they wait.
    in_line: set[str] = attrs.Factory(set)
    # By id, the due runs that this code could not continue, each with its row and the time then.
    set_aside: dict[str, tuple[RunRow, float]] = attrs.Factory(dict)

    def without_set_aside(self, found: list[LeftRun]) -> list[LeftRun]:
        since = trio.current_time() - _SET_ASIDE_FOR
        self.set_aside = {key: each for key, each in self.set_aside.items() if each[1] > since}
        rows = {key: row for key, (row, _) in self.set_aside.items()}
        return [left for left in found if rows.get(left.row.id) != left.row]

    @property
    def is_line_full(self) -> bool:
        """Whether further suspects are to be left for later, so that other runs still get room."""
        return 2 * len(self.in_line) >= self.limit


async def recover(
    worker: Worker, keeper: LeaseKeeper, app: str | None, limit: int, *, most_undos: int
) -> list[RunRecord]:
    """Resume up to `limit` of an app's runs side by side, and return their records.

    Beside them it tries the undos whose time has come, in up to `most_undos` trees at once.
    """
    return await pick_up(
        worker, keeper, await look_for_work(worker, keeper, app), limit, most_undos
    )


async def pick_up(
    worker: Worker,
    keeper: LeaseKeeper,
    look: Look,
    limit: int,
    most_undos: int,
    loop: WorkLoop | None = None,
) -> list[RunRecord]:
    """Do what `recover` does with what a look has found."""
    found = _in_order_of_taking(worker, look)
    if loop is not None:
        found = loop.without_set_aside(found)
        if keeper.has_rivals:  # Workers that are behind then take different runs.
            _shuffle_woken(found)
    try:
        async with trio.open_nursery() as nursery:
            pickups = _Pickups(worker, keeper, nursery, look._replace(runs=found), limit, loop)
            for _ in found[:limit]:
                nursery.start_soon(pickups.take_one)
            for _ in look.undos[: max(0, most_undos - len(worker.undoing))]:
                nursery.start_soon(pickups.try_undos)
    except BaseExceptionGroup as group:
        raise_together(leaves(group))
    if pickups.store_errors:
        raise pickups.store_errors[0]
    return sorted(pickups.records, key=lambda record: record.created_at)


async def look_for_work(
    worker: Worker, keeper: LeaseKeeper, app: str | None, most_due: int | None = None
) -> Look:
    """Return what waits for a worker, with at most `most_due` runs that are due or answered."""
    looks_before = worker.looks_begun
    # One look serves all who asked before it began, so looks cannot pile up on a slow store.
    async with worker.looking:
        number, look = worker.last_look.get((keeper, app), (0, Look([], [])))
        if number <= looks_before or (look.is_cut_short and most_due is None):
            number = worker.looks_begun = worker.looks_begun + 1
            await keeper.kept.try_now()
            look = await keeper.read(functools.partial(left_behind, app=app, most_due=most_due))
            worker.last_look = {(keeper, app): (number, look)}
    return look


def _is_woken(left: LeftRun) -> bool:
    return left.row.status == "waiting"


def _shuffle_woken(found: list[LeftRun]) -> None:
    """Shuffle the runs that are due or answered, and leave all others in their places."""
    places = [place for place, left in enumerate(found) if _is_woken(left)]
    woken = _jitter.sample([found[place] for place in places], len(places))
    for place, left in zip(places, woken, strict=True):
        found[place] = left


def _in_order_of_taking(worker: Worker, look: Look) -> list[LeftRun]:
    """Return the runs that this worker could take, in the order in which to take them."""
    if worker.settings.agent is None:
        return []
    found = look.runs
    if not look.is_cut_short:
        ids = {left.row.id for left in found}
        worker.unrecovered = {key: why for key, why in worker.unrecovered.items() if key in ids}
    # In these sessions, queued runs are left alone. If one were picked up, it would have the run
    # ahead of it picked up at once, even if that is a suspect. And if this code cannot continue the
    # run ahead, the queued run would abort it after a lease, as a new message does.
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
    """The runs that one look has found, and what has come of them."""

    def __init__(
        self,
        worker: Worker,
        keeper: LeaseKeeper,
        nursery: trio.Nursery,
        look: Look,
        limit: int,
        loop: WorkLoop | None,
    ) -> None:
        self.records: list[RunRecord] = []
        self.store_errors: list[StoreError] = []
        self._worker, self._keeper, self._nursery = worker, keeper, nursery
        self._waiting, self._undos, self._loop = iter(look.runs), iter(look.undos), loop
        self._leaves_due_runs = look.is_cut_short or sum(map(_is_woken, look.runs)) > limit
        # The sessions whose queues wait behind a run that this code cannot continue.
        self._left_to_others: set[SessionKey] = set()
        spread = min(_SPREAD_PER_RUN * (len(look.runs) - 1), _LONGEST_SPREAD)
        self._spread = spread * keeper.has_rivals

    async def try_undos(self) -> None:
        worker = self._worker
        for root_id in self._undos:
            if root_id in worker.undoing or worker.draining:
                continue
            worker.undoing.add(root_id)
            try:
                with worker.undoer.until_handed_over():
                    await worker.undoer.try_undos(self._keeper, root_id, "on_time")
            except StoreError as error:
                self.store_errors.append(error)
            except RunNotFound:
                pass  # Another worker has done them, and the session was deleted.
            finally:
                worker.undoing.discard(root_id)

    async def take_one(self) -> None:
        recovering, loop, spread = self._worker.recovering, self._loop, self._spread
        # A run that cannot be taken does not count, or such runs could use up every limit.
        for left in self._waiting:
            # A server looks again while earlier looks are still at work.
            if left.row.id in recovering:
                continue
            if loop is not None and len(recovering) >= loop.limit:
                return
            if loop is not None and left.is_suspect:
                if loop.is_line_full:
                    continue
                loop.in_line.add(left.row.id)
            recovering.add(left.row.id)
            try:
                was_taken = await self._take(left, min(spread, self._longest_spread(left)))
            finally:
                recovering.discard(left.row.id)
                self._leave_line(left)
            if was_taken:
                if loop is not None and self._leaves_due_runs:
                    loop.has_room_again.set()
                return
            if loop is not None and loop.has_lost_race and _is_woken(left):
                # Other workers are claiming the same runs, and a new look costs less than more lost
                # races.
                return
            spread = 0  # A delay for each run that rivals have taken would add up to minutes.

    def _longest_spread(self, left: LeftRun) -> float:
        """Return the longest delay before a run is claimed.

        A delay makes a woken run late, so it is shorter for such a run. Workers in `work` need none
        for it, because they share the woken runs by looking at different moments.
        """
        if not _is_woken(left):
            return _LONGEST_SPREAD
        return _LONGEST_SPREAD / 2 if self._loop is None else 0.0

    def _leave_line(self, left: LeftRun) -> None:
        if self._loop is not None:
            self._loop.in_line.discard(left.row.id)

    async def _take_blocking_run(self, row: RunRow, waiter: Run) -> None:
        """Take the run that `waiter` is queued behind, or else leave both to other code."""
        worker = self._worker
        left_to_others = self._left_to_others
        if row.session not in left_to_others and worker.given_back.get(row.id) != row.progress:
            await self._take(LeftRun(row), self._spread)
        if row.id in worker.incompatible:
            left_to_others.add(row.session)
        if row.session in left_to_others:
            waiter.stop(Handover("its worker cannot continue the run ahead of it"))

    @enable_ki_protection
    async def _take(self, left: LeftRun, spread: float) -> bool:
        """Resume a run or finish its Abort, and return whether that counts towards the limit."""
        worker, row = self._worker, left.row
        run: Run | None = None

        def take_blocking_run(blocking: RunRow) -> None:
            assert run is not None
            self._nursery.start_soon(self._take_blocking_run, blocking, run)

        recover_run = None if row.status == "stopping" else take_blocking_run
        agent = worker.settings.agent
        assert agent is not None
        plain_cancel = self._loop.plain_cancel if self._loop else None
        request = Request(
            agent=agent, run_id=row.id, recover_run=recover_run, plain_cancel=plain_cancel
        )
        try:
            async with worker.trials.of(left) as trial:
                self._leave_line(left)
                if spread:
                    await trio.sleep(_jitter.uniform(0, spread))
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
            if self._loop is not None and self._keeper.has_rivals and isinstance(error, RunBusy):
                self._loop.has_lost_race = True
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
                elif self._loop is not None and _is_woken(left):
                    self._loop.set_aside[row.id] = row, trio.current_time()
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
        if live.tracer is not None and left.row.status not in ("stopping", "waiting"):
            live.tracer._picked_up(run.record, lease_lapsed=left.row.status != "detached")
