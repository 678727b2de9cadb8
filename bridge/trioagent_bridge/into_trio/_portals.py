"""This module finds the place where asyncio code can start Trio tasks, which is called a portal.

asyncio code that was itself called from Trio starts them under that call, so that a stop reaches
them. Any other asyncio code starts them in a Trio run that has a thread of its own.
"""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Awaitable, Callable
from typing import Protocol

import trio

from ..into_asyncio._crossing import Crossing, current_crossing
from ..loops._choice import host_loop
from ..loops._loop import Loop


class Portal(Protocol):
    """A way for asyncio code to start tasks in one Trio run.

    Each `start` is matched by one `leave`, and both are called on the asyncio loop.
    """

    loop: Loop

    def start(self, function: Callable[[], Awaitable[None]], refuse: Callable[[], None]) -> None:
        """Run `function` in a Trio task with the caller's context, or else call `refuse`."""

    def leave(self, then: Callable[[], None]) -> None:
        """Call `then` once everything that was kept open only for this task is closed."""

    def cancel_caller(self) -> None:
        """Cancel the asyncio caller, because a Trio scope around the portal was cancelled."""


def find_portal(entered: Portal | None) -> Portal:
    """Return the running task's portal, which must lead to the same Trio run as `entered`.

    `entered` is the portal through which the runner was entered, if it has been.
    """
    raw, crossing = asyncio.get_running_loop(), current_crossing.get()
    if entered is not None and entered.loop.raw is not raw:
        raise RuntimeError("this runner was entered on another asyncio loop: make one for each")
    live = crossing is not None and crossing.nursery is not None and crossing.loop.raw is raw
    if (
        crossing
        and crossing.nests_runs
        and live
        and (entered is None or entered.loop.token is crossing.loop.token)
    ):
        return _CallPortal(crossing)
    # A thread's portal is looked up again by its loop, because the one in `entered` may just have
    # been told to end.
    return (
        entered
        if isinstance(entered, _CallPortal)
        else _thread_portals.get(raw) or _ThreadPortal(raw)
    )


class _CallPortal:
    """A portal into the nursery of a bridged call, so that a run becomes that call's child."""

    def __init__(self, crossing: Crossing) -> None:
        self.loop = crossing.loop
        self._crossing = crossing

    def start(self, function: Callable[[], Awaitable[None]], refuse: Callable[[], None]) -> None:
        def start() -> None:
            if self._crossing.nursery is None:
                refuse()
            else:
                self._crossing.nursery.start_soon(function)

        self.loop.to_trio(contextvars.copy_context().run, start)

    def leave(self, then: Callable[[], None]) -> None:
        then()

    def cancel_caller(self) -> None:
        self._crossing.cancel()


class _ThreadPortal:
    """A portal into a Trio run in a thread, which ends when its last task leaves.

    All the runners of a loop use the same one, so that they can share stores and toolsets. It is a
    thread because Trio's guest mode would replace the application's async generator hooks.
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
        _thread_portals[raw] = self

    def start(self, function: Callable[[], Awaitable[None]], refuse: Callable[[], None]) -> None:
        self._users += 1
        self.loop.to_trio(contextvars.copy_context().run, self._nursery.start_soon, function)

    def leave(self, then: Callable[[], None]) -> None:
        self._users -= 1
        if self._users:
            then()
        else:
            del _thread_portals[self.loop.raw]
            self._then = then
            self.loop.to_trio(self._nursery.cancel_scope.cancel)

    def cancel_caller(self) -> None:
        pass  # No scope of the caller's surrounds this Trio run.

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


_thread_portals: dict[asyncio.AbstractEventLoop, _ThreadPortal] = {}
