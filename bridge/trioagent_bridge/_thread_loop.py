"""A stock asyncio loop in a thread of its own."""

import asyncio
import contextlib
import threading
from collections.abc import Callable

import trio

from ._loop import WIND_UP_SECONDS, Loop, wind_up


async def keep_thread_loop(started: Callable[[Loop], None]) -> None:
    # Not `new_event_loop`, which trio-asyncio replaces if the application has imported it.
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
        # Blocking, as Trio's main task has ended. A loop that is stuck is left behind.
        thread.join(2 * WIND_UP_SECONDS + 1)


def _serve(loop: Loop, over: asyncio.Future[None]) -> None:
    with contextlib.closing(loop.raw) as raw:
        while not over.done():
            # A task that raises one of these has it as its result, for whoever awaits it.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                raw.run_until_complete(over)
        raw.run_until_complete(wind_up(loop.tasks))
