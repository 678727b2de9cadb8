"""The loop of a worker: it looks for what waits for it, again and again, until it is to leave.

Nothing tells a worker that another process has died, or that a run's time has come there. So on a
store that processes share, it looks at a steady pace. A store in memory changes only through this
process, and there it sleeps until a change or the next deadline. A test can then jump over a month.
"""

import functools
import logging
import math

import trio

from ..engine._lease_keeper import LeaseKeeper
from ..records._errors import StoreError
from ..stopping._exits import leaves, raise_together
from ..stopping._reasons import Handover
from ..transactions._recovery import seconds_until_due
from ._recovery import recover
from ._worker import Worker

logger = logging.getLogger("trioagent")

_LOOK_EVERY = 0.5
# A run that a worker has picked up has no caller who would resume it after a Detach.
_CANCELLED = Handover("its worker was cancelled")


async def work(worker: Worker, keeper: LeaseKeeper, app: str | None, limit: int) -> None:
    """Keep up to `limit` picked-up runs going, and return once the worker has drained."""
    is_failing = False

    async def look(room: int) -> None:
        nonlocal is_failing
        try:
            await recover(worker, keeper, app, room, most_undos=limit, plain_cancel=_CANCELLED)
        except StoreError as error:
            if not is_failing:
                logger.warning("cannot look for runs to pick up, and will keep trying: %s", error)
            is_failing = True
        else:
            is_failing = False

    try:
        async with trio.open_nursery() as nursery:
            while not worker.draining:
                changed = keeper.next_change()
                # Looks that piled up on a slow store would each fill the same room.
                if not (worker.looking.locked() and keeper.store._is_shared):
                    nursery.start_soon(look, max(0, limit - len(worker.recovering)))
                await _wait_for_next_look(worker, keeper, app, changed)
    except BaseExceptionGroup as group:
        raise_together(leaves(group))


async def _wait_for_next_look(
    worker: Worker, keeper: LeaseKeeper, app: str | None, changed: trio.Event
) -> None:
    if keeper.store._is_shared:
        with trio.move_on_after(_LOOK_EVERY):
            await worker.began_draining.wait()
        return
    seconds = await keeper.read(functools.partial(seconds_until_due, app=app))
    # What is due and still there after a look is for another runner, or waits for room.
    has_leftovers = any(look.runs or look.undos for _, look in worker.last_look.values())
    seconds = min(seconds + 1e-6, _LOOK_EVERY if has_leftovers else math.inf)
    async with trio.open_nursery() as nursery:
        nursery.cancel_scope.relative_deadline = seconds
        for event in (changed, worker.began_draining):
            nursery.start_soon(_cancel_when_set, event, nursery.cancel_scope)


async def _cancel_when_set(event: trio.Event, scope: trio.CancelScope) -> None:
    await event.wait()
    scope.cancel()
