"""The loop of a worker: it looks for what waits for it, again and again, until it is to leave.

Nothing tells a worker that another process has died, or that a run's time has come there. So on a
store that processes share, it looks at a steady pace. A store in memory changes only through this
process, and there it sleeps until a change or the next deadline. A test can then jump over a month.

Workers share the runs that wake by looking at different moments, so that each takes what has come
due since any worker last looked. Nobody assigns those moments. A worker that loses the race for a
run just moves its own next look to a random moment.
"""

import functools
import logging
import math
import random

import trio

from ..engine._lease_keeper import LeaseKeeper
from ..records._errors import StoreError
from ..stopping._exits import leaves, raise_together
from ..stopping._reasons import Handover
from ..transactions._recovery import Look, seconds_until_due
from ._recovery import WorkLoop, look_for_work, pick_up
from ._worker import Worker

logger = logging.getLogger("trioagent")

_LOOK_EVERY = 0.5
# A look reads this many times `limit` due runs, so that it need not read a whole backlog. If it
# read fewer, it would lose most of its races, because other workers are already claiming the
# oldest.
_DUE_PER_PLACE = 8
# A worker that is behind looks again as soon as it has room. But it waits at least this many
# seconds times `limit`, so that looking stays a small part of its work.
_PAUSE_PER_PLACE = 0.0025
_jitter = random.Random()
# A run that a worker has picked up has no caller who would resume it after a Detach.
_CANCELLED = Handover("its worker was cancelled")


async def work(worker: Worker, keeper: LeaseKeeper, app: str | None, limit: int) -> None:
    """Keep up to `limit` picked-up runs going, and return once the worker has drained."""
    loop, is_failing = WorkLoop(limit, _CANCELLED), False

    def failed(error: StoreError) -> None:
        nonlocal is_failing
        if not is_failing:
            logger.warning("cannot look for runs to pick up, and will keep trying: %s", error)
        is_failing = True

    async def take(look: Look, room: int) -> None:
        nonlocal is_failing
        try:
            await pick_up(worker, keeper, look, room, limit, loop)
        except StoreError as error:
            failed(error)
        else:
            is_failing = False

    try:
        async with trio.open_nursery() as nursery:
            while not worker.draining:
                began, changed, look = trio.current_time(), keeper.next_change(), Look([], [])
                try:
                    look = await look_for_work(worker, keeper, app, _most_due(worker, limit))
                except StoreError as error:
                    failed(error)
                else:
                    nursery.start_soon(take, look, max(0, limit - len(worker.recovering)))
                if keeper.store._is_shared:
                    await _wait_for_next_look(worker, loop, began)
                else:
                    await _wait_for_change(worker, keeper, app, changed, look)
    except BaseExceptionGroup as group:
        raise_together(leaves(group))


def _most_due(worker: Worker, limit: int) -> int:
    # The runs that it could not continue stay due, and must not hide the runs behind them.
    return _DUE_PER_PLACE * limit + len(worker.unrecovered)


async def _wait_for_next_look(worker: Worker, loop: WorkLoop, began: float) -> None:
    """Wait until the next look at a shared store. The last one `began` at that time."""
    pause = _LOOK_EVERY
    if loop.has_lost_race:
        loop.has_lost_race, pause = False, _jitter.uniform(pause / 2, pause)
    await _wait_until(began + pause, loop.has_room_again, worker.began_draining)
    if loop.has_room_again.is_set():
        await _wait_until(began + min(pause, _PAUSE_PER_PLACE * loop.limit), worker.began_draining)
        loop.has_room_again = trio.Event()


async def _wait_for_change(
    worker: Worker, keeper: LeaseKeeper, app: str | None, changed: trio.Event, look: Look
) -> None:
    """Wait until a store in memory has `changed`, or its next deadline has come."""
    seconds = await keeper.read(functools.partial(seconds_until_due, app=app, since=look.at))
    has_leftovers = look.runs or look.undos
    # What a look has found may be for another runner, or have to wait for room.
    seconds = min(seconds + 1e-6, _LOOK_EVERY if has_leftovers else math.inf)
    await _wait_until(trio.current_time() + seconds, changed, worker.began_draining)


async def _wait_until(deadline: float, *events: trio.Event) -> None:
    """Wait until the deadline, or until one of the events is set."""

    async def cancel_when_set(event: trio.Event) -> None:
        await event.wait()
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.cancel_scope.deadline = deadline
        for event in events:
            nursery.start_soon(cancel_when_set, event)
