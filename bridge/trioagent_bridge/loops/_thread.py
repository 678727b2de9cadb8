"""This module runs a stock asyncio loop in a thread of its own."""

import asyncio
import contextlib
import threading
from collections.abc import Callable

import trio

from ._loop import SHUTDOWN_SECONDS, Loop, shut_down


async def run_thread_loop(started: Callable[[Loop], None]) -> None:
    """Start the loop, give it to `started`, and shut it down when this task is cancelled."""
    # `new_event_loop` is avoided because trio-asyncio replaces it, if the application has imported
    # that.
    raw = getattr(asyncio, "ProactorEventLoop", asyncio.SelectorEventLoop)()
    over = raw.create_future()
    loop = Loop(raw, on_trios_thread=False)
    thread = threading.Thread(target=_serve, args=(loop, over), name="asyncio loop", daemon=True)
    thread.start()
    try:
        started(loop)
        await trio.sleep_forever()
    finally:
        raw.call_soon_threadsafe(over.set_result, None)
        # It is safe to block here, because Trio's main task has ended. A loop that is stuck is left
        # behind.
        thread.join(2 * SHUTDOWN_SECONDS + 1)


def _serve(loop: Loop, over: asyncio.Future[None]) -> None:
    with contextlib.closing(loop.raw) as raw:
        while not over.done():
            # A task that raises one of these has it as its result, for whoever awaits it.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                raw.run_until_complete(over)
        raw.run_until_complete(shut_down(loop.tasks))
