"""Running ADK's code on the shared loop, so that it blocks nothing and a cancel leaks nothing."""

import asyncio
import contextlib
import contextvars
import functools
import sys
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import trio
from google.adk.utils._sync_runner import use_sync_callable_runner

from trioagent import current_stop_reason

from .._crossing import call_asyncio
from .._holding import AsyncioResource

T = TypeVar("T")


async def call_adk(name: str, function: Callable[[], Awaitable[T]]) -> T:
    """Like `call_asyncio`, with ADK's sync callables in threads. `name` is for logs."""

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
    """Awaits `close` on the loop when its last runner leaves. `name` is for logs."""

    def __init__(self, name: str, close: Callable[[], Awaitable[object]]) -> None:
        @contextlib.asynccontextmanager
        async def closing() -> AsyncIterator[None]:
            try:
                yield
            finally:
                await close()

        closing.__qualname__ = name
        super().__init__(closing)


async def see_through(work: Coroutine[Any, Any, T]) -> T:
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
    """Under a stop this waits for the thread, so that its result is kept and its receipt true."""
    await asyncio.sleep(0)  # Lets a cancel that is due land first.
    loop = asyncio.get_running_loop()
    ended = loop.create_future()

    def work() -> Any:
        with use_sync_callable_runner(None):
            return function(**arguments)

    def deliver(outcome: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(ended.set_result, outcome)

    # Not an executor's thread: those are few, and one that is stuck keeps the process alive.
    in_context = functools.partial(contextvars.copy_context().run, work)
    trio.lowlevel.start_thread_soon(in_context, deliver, name="trioagent ADK tool")
    try:
        await asyncio.shield(ended)
    except asyncio.CancelledError:
        if (reason := current_stop_reason()) is None:
            raise
        await asyncio.shield(ended)  # The crossing gives up on this wait when the grace ends.
        if call is None or call is not asyncio.current_task():
            raise  # This was one step of a workflow or a generator, and no other may follow.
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
