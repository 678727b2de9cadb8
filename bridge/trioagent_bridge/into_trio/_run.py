"""This module wraps a `Run`, its block and its events for an application that runs on asyncio."""

import collections
import functools
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic

from typing_extensions import TypeVar

from trioagent import Event, File, Image, Run, RunRecord, StopReason, Text

from ._tasks import TrioBlock, TrioSide

Output = TypeVar("Output", covariant=True, default=Any)


class AsyncioRun(Generic[Output]):
    """A `Run`, for asyncio code."""

    def __init__(self, trio_side: TrioSide, run: Run[Output]) -> None:
        self._trio_side = trio_side
        self._run = run

    @property
    def id(self) -> str:
        """The run's id in its store."""
        return self._run.id

    @property
    def record(self) -> RunRecord[Output]:
        """The run as this block last stored it."""
        return self._run.record

    def stop(self, reason: StopReason) -> None:
        """Stop this run and those nested in it. Safe from any task or thread."""
        self._run.stop(reason)

    async def send(self, message: str | Sequence[str | Text | Image | File]) -> None:
        """Steer the live run, and return once `message` is stored. A cancel ends only the wait."""
        await self._trio_side.call(lambda: self._run.send(message))

    async def wait(self) -> RunRecord[Output]:
        """Return the record once the run has ended or stopped, or raise its failure.

        A cancel of just this call leaves the run going.
        """
        return await self._trio_side.call(self._run.wait)

    def events(self, *, nested: bool = False, arguments: bool = False) -> AsyncIterator[Event]:
        """Iterate over the run's events, with the same options as `Run.events`."""
        return Events(self._trio_side, lambda: self._run.events(nested=nested, arguments=arguments))

    def __aiter__(self) -> AsyncIterator[Event]:
        return self.events()

    def __repr__(self) -> str:
        return repr(self._run)


class RunBlock(AbstractAsyncContextManager[AsyncioRun, None]):
    """The block that `AsyncioRunner.start` and `AsyncioRunner.resume` return."""

    def __init__(self, trio_side: TrioSide, manager: AbstractAsyncContextManager[Run, None]):
        self._trio_side = trio_side
        self._manager = manager

    async def __aenter__(self) -> AsyncioRun:
        block = TrioBlock(await self._trio_side.find_portal(), self._manager)
        run = await block.enter()
        self._block = block
        return AsyncioRun(self._trio_side, run)

    async def __aexit__(self, kind: object, exc: BaseException | None, traceback: object) -> None:
        await self._block.exit(exc)


class Events(AsyncIterator[Event]):
    """An asyncio iterator over events, each of which is read on Trio."""

    def __init__(self, trio_side: TrioSide, begin: Callable[[], AsyncIterator[Event]]) -> None:
        self._trio_side = trio_side
        self._source = functools.cache(begin)
        # An event that was read as a cancel came waits here for the next read.
        self._ready: collections.deque[Event] = collections.deque()

    async def __anext__(self) -> Event:
        if not self._ready:
            await self._trio_side.call(self._read)
        if not self._ready:
            raise StopAsyncIteration
        return self._ready.popleft()

    async def _read(self) -> None:
        if (event := await anext(self._source(), None)) is not None:
            self._ready.append(event)
