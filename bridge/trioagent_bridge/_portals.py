"""Where asyncio code has Trio code run: under the tool call that it came from, or in a thread."""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Awaitable, Callable
from typing import Protocol

import trio

from ._crossing import Crossing, came_by
from ._loop import Loop
from ._loops import host_loop


class Portal(Protocol):
    """Each `start` is matched by one `leave`. Both are called on the asyncio loop."""

    loop: Loop

    def start(self, function: Callable[[], Awaitable[None]], refuse: Callable[[], None]) -> None:
        """Run `function` in a Trio task with the caller's context, or else call `refuse`."""

    def leave(self, then: Callable[[], None]) -> None:
        """Call `then` once all that only this user kept open is closed."""

    def cancel_caller(self) -> None:
        """Pass on, from Trio, a cancel that came from around the portal."""


def find_portal(home: Portal | None) -> Portal:
    """Return the portal for the running task, which must lead to the same Trio run as `home`."""
    raw, crossing = asyncio.get_running_loop(), came_by.get()
    if home is not None and home.loop.raw is not raw:
        raise RuntimeError("this runner was entered on another asyncio loop: make one for each")
    live = crossing is not None and crossing.guests is not None and crossing.loop.raw is raw
    if crossing and live and (home is None or home.loop.token is crossing.loop.token):
        return _UnderCall(crossing)
    # A home that is a thread is this loop's, unless it has just been told to end.
    return home if isinstance(home, _UnderCall) else _threads.get(raw) or _Thread(raw)


class _UnderCall:
    """In the nursery tree of a bridged call, so that a run is that call's child."""

    def __init__(self, crossing: Crossing) -> None:
        self.loop = crossing.loop
        self._crossing = crossing

    def start(self, function: Callable[[], Awaitable[None]], refuse: Callable[[], None]) -> None:
        def start() -> None:
            if self._crossing.guests is None:
                refuse()
            else:
                self._crossing.guests.start_soon(function)

        self.loop.to_trio(contextvars.copy_context().run, start)

    def leave(self, then: Callable[[], None]) -> None:
        then()

    def cancel_caller(self) -> None:
        self._crossing.cancel()


class _Thread:
    """One Trio run for all the runners of a loop, so that they can share stores and toolsets.

    Trio as a guest of the loop would replace the application's async generator hooks.
    """

    def __init__(self, raw: asyncio.AbstractEventLoop) -> None:
        self._users = 0
        self._then: Callable[[], None] = lambda: None
        ready = threading.Event()
        self._thread = threading.Thread(
            target=self._serve, args=(raw, ready), name="trio", daemon=True
        )
        self._thread.start()
        ready.wait()
        if not hasattr(self, "loop"):
            raise RuntimeError("Trio could not start in its thread, which has printed why")
        _threads[raw] = self

    def start(self, function: Callable[[], Awaitable[None]], refuse: Callable[[], None]) -> None:
        self._users += 1
        self.loop.to_trio(contextvars.copy_context().run, self._nursery.start_soon, function)

    def leave(self, then: Callable[[], None]) -> None:
        self._users -= 1
        if self._users:
            then()
        else:
            del _threads[self.loop.raw]
            self._then = then
            self.loop.to_trio(self._nursery.cancel_scope.cancel)

    def cancel_caller(self) -> None:
        pass  # Nothing is around it.

    def _serve(self, raw: asyncio.AbstractEventLoop, ready: threading.Event) -> None:
        async def main() -> None:
            async with trio.open_nursery() as self._nursery:
                self.loop = Loop(raw, on_trios_thread=False)
                host_loop.set(self.loop)
                ready.set()
                await trio.sleep_forever()

        try:
            trio.run(main)
        finally:
            ready.set()
            with contextlib.suppress(RuntimeError):  # The application has closed its loop.
                raw.call_soon_threadsafe(self._ended)

    def _ended(self) -> None:
        self._thread.join()
        self._then()


_threads: dict[asyncio.AbstractEventLoop, _Thread] = {}
