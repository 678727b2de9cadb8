"""This module begins a runner's drain as soon as the asyncio server around it begins to shut down.

The end of the lifespan is too late. By then a server has waited for its requests, or has cancelled
them, and a run takes such a cancel for its client's leaving. uvicorn is watched itself. Under any
other server, the drain begins with SIGTERM or Ctrl-C.
"""

import asyncio
import contextlib
import math
import signal
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from types import FrameType
from typing import Any

from trioagent import Handover, RunnerClosed

from ._runner import AsyncioRunner
from ._uvicorn import find_uvicorn, logger

# uvicorn cancels nothing in the first tenth of a second after it has stopped listening.
_SECONDS_BETWEEN_LOOKS = 0.04
# Runs are stopped this long before uvicorn would cancel their requests.
_SECONDS_TO_SPARE = 1.0


@contextlib.asynccontextmanager
async def runner_lifespan(runner: AsyncioRunner, *, finish: float = 0.0) -> AsyncIterator[None]:
    """Keep `runner` entered and picking up runs, for the lifespan of an app on asyncio.

    The runner drains when the server begins to shut down, or else when the block is left.

    Args:
        runner: An `AsyncioRunner` that has an agent, and that has not been entered.
        finish: For how many seconds the calls under way may go on before their runs are handed
            over.
    """
    if not isinstance(runner, AsyncioRunner) or runner.agent is None:
        raise TypeError(
            "runner_lifespan takes an AsyncioRunner with an agent: "
            "pass AsyncioRunner(agent, store=...)"
        )
    shutdown = Shutdown(finish)
    async with handing_over_on_cancel(runner):
        working = asyncio.create_task(runner.work(), name="trioagent picks up runs")
        try:
            async with shutdown.watch(lambda seconds: runner.drain(finish=seconds)):
                yield
            # The runner may have drained before `work` began.
            with contextlib.suppress(RunnerClosed):
                await working
        finally:
            working.cancel()


@contextlib.asynccontextmanager
async def handing_over_on_cancel(block: AbstractAsyncContextManager[Any]) -> AsyncIterator[None]:
    """Enter a runner's block, and turn a cancel of the lifespan into a `Handover` for it.

    A second Ctrl-C makes uvicorn cancel the lifespan. A plain cancel would detach the runs, and no
    worker would then pick them up.
    """
    cancel = None
    try:
        async with block:
            try:
                yield
            except asyncio.CancelledError as error:
                cancel = error
                raise asyncio.CancelledError(Handover("its server has quit at once")) from None
    except asyncio.CancelledError as error:
        # The original cancel is raised, because anyio knows its own cancels by their messages.
        raise cancel or error from None


class Shutdown:
    """A watch for the beginning of a server's shutdown. Make one for each lifespan."""

    def __init__(self, finish: float) -> None:
        self._finish = check_finish(finish)
        self._begun = asyncio.Event()
        self._find_server()
        self._may_look_again = self.uvicorn is None

    def notice_request(self) -> None:
        """Look for the server once more, as the lifespan may have been entered before it began."""
        if self._may_look_again:
            self._may_look_again = False
            self._find_server()

    def _find_server(self) -> None:
        """Look for uvicorn, and fit `finish` into the time that it leaves its requests."""
        self.uvicorn = find_uvicorn()
        timeout = self.uvicorn.graceful_timeout if self.uvicorn else None
        if timeout is not None and self._finish > (room := max(timeout - _SECONDS_TO_SPARE, 0.0)):
            logger.warning(
                "finish=%g is cut to %g s by uvicorn's --timeout-graceful-shutdown, so a deploy "
                "may cut off calls, which are then made again: raise that to %d, or leave it out",
                self._finish,
                room,
                math.ceil(self._finish + _SECONDS_TO_SPARE),
            )
            self._finish = room

    @contextlib.asynccontextmanager
    async def watch(self, drain: Callable[[float], Awaitable[None]]) -> AsyncIterator[None]:
        """Call `drain` with its `finish` once, when the shutdown begins or the block is left."""

        async def wait_and_drain() -> None:
            while not (self._begun.is_set() or self._has_stopped_listening()):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_SECONDS_BETWEEN_LOOKS):
                        await self._begun.wait()
            await drain(self._finish)

        task = asyncio.create_task(wait_and_drain(), name="trioagent waits for the shutdown")
        try:
            with contextlib.nullcontext() if self.uvicorn else self._hearing_signals():
                yield
        except Exception:
            self._begun.set()
            await task
            raise
        else:
            self._begun.set()
            await task
        finally:
            task.cancel()

    def _has_stopped_listening(self) -> bool:
        return self.uvicorn is not None and self.uvicorn.has_stopped_listening

    @contextlib.contextmanager
    def _hearing_signals(self) -> Iterator[None]:
        """Have SIGTERM and Ctrl-C begin the drain, and then call the server's own handler.

        A signal for which the server has no handler is left alone.
        """
        loop, theirs = asyncio.get_running_loop(), dict[int, Any]()

        def handle(number: int, frame: FrameType | None) -> None:
            with contextlib.suppress(RuntimeError):  # The application has closed its loop.
                loop.call_soon_threadsafe(self._begun.set)
            theirs[number](number, frame)

        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                handler = signal.getsignal(number)
                if callable(handler) and handler is not signal.default_int_handler:
                    theirs[number] = handler
                    signal.signal(number, handle)
        try:
            yield
        finally:
            for each, handler in theirs.items():
                if signal.getsignal(each) is handle:
                    signal.signal(each, handler)


def check_finish(seconds: float) -> float:
    if not 0 <= seconds < math.inf:
        raise ValueError(f"finish must be a finite number of seconds, 0 or more, not {seconds!r}")
    return seconds
