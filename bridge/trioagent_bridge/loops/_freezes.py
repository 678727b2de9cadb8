"""This module holds back an asyncio loop that wakes from a freeze, until Trio has caught up.

A process that was frozen may have lost its runs. Trio's thread asks the store before any of its
tasks goes on, but a loop in another thread wakes by itself, and its tools would not wait.

So a timer ticks on that loop while it has calls from Trio. After a gap the timer is overdue, and
asyncio runs every timer that is due before the tasks that those timers wake. The tick blocks the
loop for one trip to Trio's thread, and then cancels the calls that were stopped meanwhile.
"""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable

import trio

_SECONDS_BETWEEN_TICKS = 0.1
_SHORTEST_FREEZE = 0.5
# Trio's thread gives the store 5 s to answer.
_LONGEST_BLOCK = 6.0


class FreezeGuard:
    """A timer that checks one loop for freezes while it has calls from Trio.

    Use it only on that loop's thread.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, token: trio.lowlevel.TrioToken) -> None:
        self._loop, self._token = loop, token
        self._calls: dict[Callable[[], None], None] = {}
        self._is_ticking = False

    def add(self, cancel_if_stopped: Callable[[], None]) -> None:
        self._calls[cancel_if_stopped] = None
        if not self._is_ticking:
            self._tick(time.time())

    def discard(self, cancel_if_stopped: Callable[[], None]) -> None:
        self._calls.pop(cancel_if_stopped, None)

    def _tick(self, ticked_at: float) -> None:
        self._is_ticking = bool(self._calls)
        if not self._is_ticking:
            return
        if abs(time.time() - ticked_at) > _SHORTEST_FREEZE:
            caught_up = threading.Event()
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(caught_up.set)
                caught_up.wait(_LONGEST_BLOCK)
            for cancel_if_stopped in list(self._calls):
                cancel_if_stopped()
        self._loop.call_later(_SECONDS_BETWEEN_TICKS, self._tick, time.time())
