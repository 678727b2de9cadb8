"""This module has a runner that needs no `async with`, and that any loop or thread may use.

An application may call `asyncio.run` once for each request, and in several threads at once, but a
store serves one Trio run at a time. So all such runners are entered in one Trio run, whose thread
lasts while any is open. Bridged code runs on the loop of whoever has asked for it.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import logging
import threading
import weakref
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar, Self

import trio

from trioagent import BaseAgent, Runner

from ..loops._choice import callers_loop
from ..loops._loop import Loop
from ._portals import Portal
from ._runner import AsyncioRunner
from ._tasks import TrioSide

logger = logging.getLogger("trioagent")

# It is reentrant, because a finalizer may run while it is held.
_lock = threading.RLock()


class LazyRunner(AsyncioRunner):
    """An `AsyncioRunner` that opens when it is used, and closes when it is told to or dropped.

    Its runs are never nested in the tool call that starts them.
    """

    _trio_side: "_LazySide"

    def __init__(self, agent: BaseAgent | None, **options: Any) -> None:
        super().__init__(agent, **options)
        self._trio_side = _LazySide(self._runner)

    def with_store(self, store: Any) -> Self:
        runner = super().with_store(store)
        runner._trio_side = _LazySide(runner._runner)
        return runner

    async def __aenter__(self) -> Self:
        await self._trio_side.call(trio.lowlevel.checkpoint)
        return self

    async def __aexit__(self, kind: object, exc: BaseException | None, traceback: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Hand over the live runs, and close the store. The next use opens it again."""
        await self._trio_side.close()


def is_their_trio_run(loop: Loop) -> bool:
    """Return whether `loop` is paired with the Trio run of the lazy runners."""
    thread = _TrioThread.current
    return thread is not None and thread.token is loop.token


class _TrioThread:
    """The Trio run of the lazy runners, which ends with its last task."""

    current: ClassVar["_TrioThread | None"] = None
    token: trio.lowlevel.TrioToken

    def __init__(self) -> None:
        self._tasks, ready = 0, threading.Event()

        async def main() -> None:
            async with trio.open_nursery() as self._nursery:
                self.token = trio.lowlevel.current_trio_token()
                ready.set()
                await trio.sleep_forever()

        def serve() -> None:
            try:
                trio.run(main)
            finally:
                ready.set()

        threading.Thread(target=serve, name="trio", daemon=True).start()
        ready.wait()
        if not hasattr(self, "token"):
            raise RuntimeError("Trio could not start in its thread, which has printed why")

    @classmethod
    def reserve(cls) -> "_TrioThread":
        """Return the thread, which stays until one more task has been started and has ended."""
        with _lock:
            thread = cls.current = cls.current or cls()
            thread._tasks += 1
            return thread

    def start(self, function: Callable[[], Awaitable[None]], context: contextvars.Context) -> None:
        self.token.run_sync_soon(context.run, lambda: self._nursery.start_soon(self._run, function))

    async def _run(self, function: Callable[[], Awaitable[None]]) -> None:
        try:
            await function()
        finally:
            with _lock:
                self._tasks -= 1
                if not self._tasks:
                    _TrioThread.current = None
                    self._nursery.cancel_scope.cancel()


class _LazyPortal:
    """A portal for one task, from the running loop."""

    def __init__(self) -> None:
        self._thread = _TrioThread.reserve()
        raw = asyncio.get_running_loop()
        self.loop = Loop(raw, on_trios_thread=False, token=self._thread.token)

    def start(self, function: Callable[[], Awaitable[None]], refuse: Callable[[], None]) -> None:
        context = contextvars.copy_context()
        context.run(callers_loop.set, self.loop)
        self._thread.start(function, context)

    def leave(self, then: Callable[[], None]) -> None:
        then()

    def cancel_caller(self) -> None:
        pass  # No scope of the caller's surrounds this Trio run.


class _OpenBlock:
    """A Trio task that holds a runner's `async with` block open until it is told to leave."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._leave = runner, trio.Event()
        self.opened, self.closed = _uncancellable(), _uncancellable()
        self.is_leaving = False
        self._thread = _TrioThread.reserve()
        self._thread.start(self._hold, contextvars.Context())

    def leave(self) -> None:
        self.is_leaving = True
        with contextlib.suppress(trio.RunFinishedError):
            self._thread.token.run_sync_soon(self._leave.set)

    async def _hold(self) -> None:
        try:
            async with self._runner:
                self.opened.set_result(None)
                await self._leave.wait()
        except Exception as error:
            self.is_leaving = True
            if self.opened.done():
                logger.exception("a runner failed as it closed")
            else:
                self.opened.set_exception(error)
        finally:
            self.closed.set_result(None)


class _LazySide(TrioSide):
    """The way to a lazy runner's Trio run, which opens the runner first if it is closed."""

    def __init__(self, runner: Runner) -> None:
        super().__init__()
        self._runner = runner
        self._open_block: _OpenBlock | None = None

    async def find_portal(self) -> Portal:
        while True:
            with _lock:
                if (block := self._open_block) is None or block.closed.done():
                    block = self._open_block = _OpenBlock(self._runner)
                    weakref.finalize(self, block.leave)
            await _result_of(block.opened)
            if not block.is_leaving:
                return _LazyPortal()
            await _result_of(block.closed)

    async def close(self) -> None:
        if (block := self._open_block) is not None:
            block.leave()
            await _result_of(block.closed)


def _uncancellable() -> concurrent.futures.Future[None]:
    future = concurrent.futures.Future[None]()
    future.set_running_or_notify_cancel()
    return future


async def _result_of(future: concurrent.futures.Future[None]) -> None:
    return future.result() if future.done() else await asyncio.wrap_future(future)
