"""This module runs ADK's code on the asyncio loop.

Sync callables are moved to threads so that they do not block the loop, and a cancel leaves no
half-made MCP connection behind.
"""

import asyncio
import contextlib
import contextvars
import functools
import sys
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import trio

from trioagent import current_stop_reason

from ..into_asyncio._blocks import AsyncioResource
from ..into_asyncio._crossing import call_asyncio
from ._private_api import use_sync_callable_runner

T = TypeVar("T")


async def call_adk(name: str, function: Callable[[], Awaitable[T]]) -> T:
    """Do as `call_asyncio` does, with ADK's sync callables in threads. `name` is for logs."""

    async def guarded() -> T:
        try:
            with use_sync_callable_runner(functools.partial(_in_thread, asyncio.current_task())):
                return await function()
        except asyncio.CancelledError as cancel:
            await _close_half_made_connection(cancel)
            raise

    guarded.__qualname__ = name
    return await call_asyncio(guarded)


class Closer(AsyncioResource[None]):
    """A resource that awaits `close` on the loop when its last runner leaves.

    `name` is for logs.
    """

    def __init__(self, name: str, close: Callable[[], Awaitable[object]]) -> None:
        @contextlib.asynccontextmanager
        async def closing() -> AsyncIterator[None]:
            try:
                yield
            finally:
                await close()

        closing.__qualname__ = name
        super().__init__(closing)


async def finish_despite_stop(work: Coroutine[Any, Any, T]) -> T:
    """Let `work` end in spite of a stop, so that a tool that has returned keeps its result."""
    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        if current_stop_reason() is None:
            task.cancel()
        return await task  # The crossing gives up on this wait when the grace ends.


async def _in_thread(
    call: asyncio.Task[Any] | None, function: Callable[..., Any], arguments: dict[str, Any]
) -> Any:
    """Run a sync callable in a thread.

    Under a stop this waits for the thread, so that its result is kept and its receipt is true.
    """
    await asyncio.sleep(0)  # This lets a cancel that is already due land before the thread starts.
    loop = asyncio.get_running_loop()
    ended = loop.create_future()

    def work() -> Any:
        with use_sync_callable_runner(None):
            return function(**arguments)

    def deliver(outcome: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(ended.set_result, outcome)

    # An executor is not used, because it has few threads, and one that is stuck keeps the process
    # alive.
    in_context = functools.partial(contextvars.copy_context().run, work)
    trio.lowlevel.start_thread_soon(in_context, deliver, name="trioagent ADK tool")
    try:
        await asyncio.shield(ended)
    except asyncio.CancelledError:
        if (reason := current_stop_reason()) is None:
            raise
        await asyncio.shield(ended)  # The crossing gives up on this wait when the grace ends.
        if call is None or call is not asyncio.current_task():
            # The callable was one piece of a workflow or a generator, and no other piece may follow
            # it.
            raise
        # The cancel is put off, and lands only if the call has more to wait for.
        call.uncancel()
        loop.call_soon(call.cancel, reason)
    return ended.result().unwrap()


async def _close_half_made_connection(cancel: asyncio.CancelledError) -> None:
    """End an MCP connect that was cut off, and with it the server's process.

    ADK connects in a task of its own and forgets it on a cancel, so only the traceback still leads
    there. A shield around the connect would hold up a stop for as long as a server hangs.
    """
    if module := sys.modules.get("google.adk.tools.mcp_tool.session_context"):
        for frame, _ in traceback.walk_tb(cancel.__traceback__):
            if frame.f_code is module.SessionContext.start.__code__:
                await frame.f_locals["self"].close()
