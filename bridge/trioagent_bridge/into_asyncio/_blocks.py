"""This module lets a Trio block hold an asyncio context manager or read an asyncio stream.

Each manager or stream lives in one asyncio task from its start to its end, so that cancel scopes
and context variables keep working inside it.
"""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, Self, TypeVar, TypeVarTuple

import trio

from trioagent import RunContext, RunnerClosed, StopScope, Tool, Toolset

from ..loops._choice import current_loop
from ..loops._loop import Loop
from ._crossing import Crossing, name_of

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


class _Relay(AsyncIterator[T]):
    """A crossing whose task hands values to Trio, and after each waits to be told to go on."""

    def __init__(
        self, loop: Loop, serve: Callable[[Self], Awaitable[Any]], name: str, nursery: trio.Nursery
    ) -> None:
        self._loop = loop
        self._values: list[T] = []
        self._paused = False
        # This is true if the task was cancelled while it waited for `go_on`.
        self.cut_off = False
        self.crossing = Crossing(loop, lambda: serve(self), name, nursery)

    async def hand_over(self, value: T) -> None:
        """Give Trio a value, and wait on the loop for `go_on`. Raise the error that it passes."""
        self._go: asyncio.Future[BaseException | None] = self._loop.raw.create_future()
        self._loop.to_trio(self._take, value)
        try:
            error = await self._go
        except asyncio.CancelledError:
            self.cut_off = True
            raise
        if error is not None:
            raise error

    def go_on(self, error: BaseException | None = None) -> None:
        if self._paused:
            self._paused = False
            self._loop.to_asyncio(self._resume, error)

    async def __anext__(self) -> T:
        await trio.lowlevel.checkpoint()
        if not self._values:
            self.go_on()
        while not (self._values or self.crossing.finished):
            await self.crossing.changed()
        if self._values:
            return self._values.pop()
        self.crossing.result()
        raise StopAsyncIteration

    async def finish(self, error: BaseException | None = None) -> None:
        self.go_on(error)
        self.crossing.result(await self.crossing.join(cancel_after_grace=True))

    async def close(self) -> None:
        await self.crossing.unwind()
        self.crossing.result()

    def _resume(self, error: BaseException | None) -> None:
        if not self._go.done():
            self._go.set_result(error)

    def _take(self, value: T) -> None:
        self._values.append(value)
        self._paused = True
        self.crossing.wake()


@contextlib.asynccontextmanager
async def _open_relay(
    serve: Callable[[_Relay[T]], Awaitable[None]], name: str
) -> AsyncIterator[_Relay[T]]:
    loop, failure = await current_loop(), None
    with StopScope():
        async with trio.open_nursery() as nursery:
            relay = _Relay(loop, serve, name, nursery)
            try:
                yield relay
            except BaseException as error:  # The nursery would wrap it in a group.
                failure = error
            relay.crossing.close_nursery()
        if failure is not None:
            try:
                raise failure
            finally:
                del failure


@contextlib.asynccontextmanager
async def hold_asyncio(
    make: Callable[[*Ts], AbstractAsyncContextManager[T]], /, *args: *Ts
) -> AsyncIterator[T]:
    """Make an asyncio context manager on the loop, and stay inside it for this block.

    The manager's exit is given the block's exception. If the block is cancelled, it is given a
    `CancelledError` with the stop's reason, and may still await until the grace is over.
    """

    async def serve(relay: _Relay[T]) -> None:
        try:
            async with make(*args) as value:
                await relay.hand_over(value)
        except asyncio.CancelledError:
            # A cancel at the hand-over has left the manager in good order, as happens when
            # `asyncio.run` ends, so it is not an error.
            if not relay.cut_off:
                raise

    async with _open_relay(serve, name_of(make)) as relay:
        try:
            value = await anext(relay)
        except BaseException:
            await relay.close()
            raise
        try:
            yield value
        except Exception as error:
            await relay.finish(error)
            if relay.cut_off:  # The manager never saw the error, so it has not suppressed it.
                raise
        except BaseException:
            await relay.close()
            raise
        else:
            await relay.finish()


@contextlib.asynccontextmanager
async def stream_asyncio(
    function: Callable[[*Ts], AsyncIterable[T] | Awaitable[AsyncIterable[T]]], /, *args: *Ts
) -> AsyncIterator[AsyncIterator[T]]:
    """Give an iterator over the asyncio stream that `function` returns, for this block.

    The stream is never more than one item ahead. Leaving the block, or a cancel of it, cancels
    the stream's task and closes the stream. A cancel of one read loses no item.
    """

    async def serve(relay: _Relay[T]) -> None:
        made = function(*args)
        items: Any = aiter(made if isinstance(made, AsyncIterable) else await made)
        try:
            async for item in items:
                await relay.hand_over(item)
        finally:
            if inspect.isroutine(close := getattr(items, "aclose", None)):
                await close()

    async with _open_relay(serve, name_of(function)) as relay:
        try:
            yield relay
        finally:
            await relay.close()


class AsyncioResource(Toolset, Generic[T]):
    """An asyncio context manager that is open for as long as any runner of its agent is.

    List it among the agent's tools. It adds no tool, but the other tools can then use its `value`.
    """

    def __init__(self, make: Callable[[*Ts], AbstractAsyncContextManager[T]], /, *args: *Ts):
        self._name = name_of(make)
        self._hold: Callable[[], AbstractAsyncContextManager[T]] = lambda: hold_asyncio(make, *args)
        self._stack = contextlib.AsyncExitStack()
        self._values: list[T] = []

    @property
    def value(self) -> T:
        """What the context manager gave. Raises `RunnerClosed` while it is not open."""
        if not self._values:
            raise RunnerClosed(
                f"{self._name} is not open: list this AsyncioResource among the agent's tools"
            )
        return self._values[0]

    async def __aenter__(self) -> Self:
        if self._values:
            raise RuntimeError(f"{self._name} is open under another trio.run: make one for each")
        self._values.append(await self._stack.enter_async_context(self._hold()))
        return self

    async def get_tools(self, ctx: RunContext) -> Sequence[Tool]:
        return ()

    async def aclose(self) -> None:
        self._values.clear()
        await self._stack.aclose()
