"""Handing a worker's runs over when its process is told to end.

A deploy sends SIGTERM and then waits for a while. That time is used to store each live run with
a `Handover`, so that the next worker picks it up at once and need not wait for a lease to lapse.
"""

import contextlib
import signal
from collections.abc import AsyncIterator

import trio

from ..engine._live_run import LEAVING
from ..stopping._exits import raise_together
from ..stopping._scope import StopScope
from ._runner import Runner
from ._worker import to_finish


@contextlib.asynccontextmanager
async def drain_on_sigterm(runner: Runner, *, finish: float = 0.0) -> AsyncIterator[StopScope]:
    """On SIGTERM, drain `runner` and end this block with a `Handover`. For the main thread.

    It gives the block's scope, whose `reason` tells whether a signal came. A further SIGTERM is
    ignored until the runs are stored. A cancel passes through, and drains nothing.

    `finish` is as in `Runner.drain`. The block goes on during that time, and any request for a new
    run waits until that time is over.
    """
    worker, finish = runner._entered(), to_finish(finish)

    async def wait_for_signal() -> None:
        with contextlib.suppress(trio.Cancelled):  # The block itself passes a cancel on.
            async for _ in signals:
                if finish:
                    worker.may_refuse = finished = trio.Event()
                    try:
                        await worker.drain(finish)
                    finally:
                        finished.set()
                scope.stop(LEAVING)
                worker.hand_over()

    error: BaseException | None = None
    with trio.open_signal_receiver(signal.SIGTERM) as signals:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(wait_for_signal)
            try:
                with StopScope() as scope:
                    yield scope
                if worker.may_refuse is not None:  # The block has ended while runs were finishing.
                    await worker.may_refuse.wait()
                if scope.reason is not None:
                    await worker.drain()
            except BaseException as caught:  # Kept from the nursery, which would wrap it.
                error = caught
            nursery.cancel_scope.cancel()
    if error is not None:
        raise_together([error])
