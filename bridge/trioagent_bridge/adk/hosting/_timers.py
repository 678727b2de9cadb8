"""This module holds a node to its `timeout`, in place of ADK.

ADK's timer would also count the time for which we keep a node waiting: for its turn, for a hook's
question, or for a handover. It would then retry a node that has finished, or fail a run that is
being deployed. This one counts only the time in which the node can work.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterator
from typing import TypeVar

from google.adk.workflow import NodeTimeoutError

T = TypeVar("T")


class Timer:
    """The time that one try at a node has left."""

    def __init__(self, node_name: str, seconds: float) -> None:
        self.error = NodeTimeoutError(node_name=node_name, timeout=seconds)
        self._seconds_left = seconds
        self._timeout: asyncio.Timeout | None = None
        self._pauses = 0

    async def limit(self, items: AsyncGenerator[T, None]) -> AsyncGenerator[T, None]:
        """Yield what `items` does, and raise `error` once that has taken too long."""
        async with contextlib.aclosing(items):
            while (item := await self._next(items)) is not None:
                yield item

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._stop()
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            self._start()

    async def _next(self, items: AsyncGenerator[T, None]) -> T | None:
        try:
            async with asyncio.timeout(None) as self._timeout:
                self._start()
                try:
                    return await anext(items, None)
                finally:
                    self._stop()
                    self._timeout = None
        except TimeoutError as error:  # ADK takes one of the node's own for a timeout too.
            raise self.error from error

    def _start(self) -> None:
        if self._timeout is not None and not (self._pauses or self._timeout.expired()):
            self._timeout.reschedule(asyncio.get_running_loop().time() + self._seconds_left)

    def _stop(self) -> None:
        if self._timeout is not None and (deadline := self._timeout.when()) is not None:
            self._seconds_left = deadline - asyncio.get_running_loop().time()
            if not self._timeout.expired():
                self._timeout.reschedule(None)
