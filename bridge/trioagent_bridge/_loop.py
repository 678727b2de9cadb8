"""An asyncio loop as the crossing needs it, and how one of our own is wound up."""

import asyncio
import contextlib
from collections.abc import Callable, Set
from typing import Any

import trio

# What tasks and generators that nobody waits for get to unwind in, once the Trio run is over.
WIND_UP_SECONDS = 2.0


class Loop:
    """The two ways between a Trio run and its loop. Each keeps the order of its calls."""

    def __init__(self, raw: asyncio.AbstractEventLoop, *, on_trios_thread: bool) -> None:
        self.raw = raw
        self.token = trio.lowlevel.current_trio_token()
        # asyncio holds its tasks weakly.
        self.tasks: set[asyncio.Task[Any]] = set()
        self._direct = on_trios_thread

    def to_asyncio(self, function: Callable[..., object], *args: object) -> None:
        if self._direct:
            function(*args)
        else:
            self.raw.call_soon_threadsafe(function, *args)

    def to_trio(self, function: Callable[..., object], *args: object) -> None:
        if self._direct:
            function(*args)
        else:
            with contextlib.suppress(trio.RunFinishedError):
                self.token.run_sync_soon(function, *args)


async def wind_up(left_behind: Set[asyncio.Task[Any]]) -> None:
    """End all that is on the running loop, in bounded time. `left_behind` have had their grace."""
    ours = {asyncio.current_task()}
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(WIND_UP_SECONDS):
            # A task may start another as it unwinds.
            while tasks := asyncio.all_tasks() - ours - left_behind:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
    if stubborn := asyncio.all_tasks() - ours:
        for task in stubborn:
            coroutine: Any = task.get_coro()
            with contextlib.suppress(Exception):
                coroutine.close()
            task.cancel()
            task.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.wait(stubborn, timeout=0.1)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(WIND_UP_SECONDS):
            await asyncio.get_running_loop().shutdown_asyncgens()
