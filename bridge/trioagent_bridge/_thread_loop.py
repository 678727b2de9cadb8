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
    thread = threading.Thread(target=_serve, args=(raw, over), name="asyncio loop", daemon=True)
    thread.start()
    try:
        started(Loop(raw, on_trios_thread=False))
        await trio.sleep_forever()
    finally:
        raw.call_soon_threadsafe(over.set_result, None)
        # Blocking, as Trio's main task has ended. A loop that is stuck is left behind.
        thread.join(2 * WIND_UP_SECONDS + 1)


def _serve(raw: asyncio.AbstractEventLoop, over: asyncio.Future[None]) -> None:
    with contextlib.closing(raw):
        while not over.done():
            # A task that raises one of these has it as its result, for whoever awaits it.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                raw.run_until_complete(over)
        raw.run_until_complete(wind_up())
