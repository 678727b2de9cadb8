"""This module pairs an asyncio loop with a Trio run, and shuts down a loop that we started."""

import asyncio
import contextlib
import sys
from collections.abc import Callable, Set
from typing import Any

import trio

from ._freezes import FreezeGuard

# Once the Trio run is over, tasks and generators that nobody waits for get this long to unwind.
SHUTDOWN_SECONDS = 2.0


class Loop:
    """An asyncio loop, with a way to call into it from Trio and a way to call back.

    Each way keeps the order of its calls. If the loop runs on Trio's thread, both call directly.
    """

    def __init__(
        self,
        raw: asyncio.AbstractEventLoop,
        *,
        on_trios_thread: bool,
        token: trio.lowlevel.TrioToken | None = None,
    ) -> None:
        self.raw = raw
        self.token = token or trio.lowlevel.current_trio_token()
        # asyncio holds its tasks weakly, so this set keeps those of the crossings alive.
        self.tasks: set[asyncio.Task[Any]] = set()
        # On Trio's thread, Trio itself holds the loop back after a freeze.
        self.freeze_guard = None if on_trios_thread else FreezeGuard(raw, self.token)
        self._direct = on_trios_thread

    def to_asyncio(self, function: Callable[..., object], *args: object) -> None:
        if self._direct:
            function(*args)
        else:
            self.raw.call_soon_threadsafe(function, *args)

    def to_asyncio_if_open(self, function: Callable[..., object], *args: object) -> None:
        """Do as `to_asyncio` does, or nothing if the application has closed its loop."""
        with contextlib.suppress(RuntimeError):
            self.to_asyncio(function, *args)

    def to_trio(self, function: Callable[..., object], *args: object) -> None:
        if self._direct:
            function(*args)
        else:
            with contextlib.suppress(trio.RunFinishedError):
                self.token.run_sync_soon(function, *args)


def shield_from_anyio() -> contextlib.AbstractContextManager[object]:
    """Return a block in which a task that was cancelled can wait without spinning.

    Inside a cancelled scope, anyio would otherwise cancel the task again on every turn of the loop.
    """
    anyio = sys.modules.get("anyio")
    return anyio.CancelScope(shield=True) if anyio else contextlib.nullcontext()


async def shut_down(left_behind: Set[asyncio.Task[Any]]) -> None:
    """End every task and generator on the running loop, in bounded time.

    The tasks in `left_behind` have had their grace already, so they are not waited for again.
    """
    ours = {asyncio.current_task()}
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(SHUTDOWN_SECONDS):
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
        async with asyncio.timeout(SHUTDOWN_SECONDS):
            await asyncio.get_running_loop().shutdown_asyncgens()
