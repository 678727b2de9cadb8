"""This module runs ADK's code on the asyncio loop.

Sync callables are moved to threads so that they do not block the loop, unless the app has chosen
ADK's way. A cancel leaves no half-made MCP connection behind.
"""

import asyncio
import contextlib
import contextvars
import functools
import logging
import re
import sys
import threading
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from typing import Any, TypeVar

import trio

from trioagent import current_stop_reason

from ..into_asyncio._blocks import AsyncioResource
from ..into_asyncio._crossing import call_asyncio
from ._private_api import use_sync_callable_runner

T = TypeVar("T")

logger = logging.getLogger("trioagent")

THREADS_VARIABLE = "TRIOAGENT_ADK_THREADS"

_keeps_result = contextvars.ContextVar[asyncio.Task[Any] | None](
    "trioagent.keeps_result", default=None
)

_SQLITE_THREADS = re.compile(r"was created in thread id (\d+) and this is thread id (\d+)\.$")
_NO_LOOP = re.compile(r"(no running event loop|There is no current event loop in thread '.*'\.)$")
_USE_THE_LOOP = (
    "Sync tools run in threads here. To run them on the loop, as ADK does, pass "
    f"from_adk(..., threads=False), or for a folder put {THREADS_VARIABLE}=0 in its .env."
)
_MOVE_THE_LOOP = (
    "The asyncio loop is not on the thread that opened this connection: open it with "
    "check_same_thread=False, or run the agent from that thread with AsyncioRunner or on the "
    "trio-asyncio loop."
)


async def call_adk(
    name: str,
    function: Callable[[], Awaitable[T]],
    *,
    threads: bool = True,
    pool: asyncio.Semaphore | None = None,
) -> T:
    """Call ADK's code as `call_asyncio` does. `name` is what logs call it.

    With `threads`, each sync callable of the app runs in a thread. With a `pool` it does so
    whatever `threads` says, and holds one of the pool's places while it runs.
    """

    async def guarded() -> T:
        runner = SyncRunner(name, pool)
        try:
            with use_sync_callable_runner(runner) if threads or pool else contextlib.nullcontext():
                return await function()
        except asyncio.CancelledError as cancel:
            await _close_half_made_connection(cancel)
            raise
        except Exception as error:
            _explain_wrong_thread(error, name, left_the_loop=runner.has_run)
            raise

    guarded.__qualname__ = name
    return await call_asyncio(guarded)


class SyncRunner:
    """The function that ADK is given to run sync callables with, each in a thread.

    Make it in the task of the call, because a stop lets only that task keep a callable's result.
    """

    def __init__(self, name: str, pool: asyncio.Semaphore | None) -> None:
        self._name, self._pool, self._call = name, pool, asyncio.current_task()
        self.has_run = False

    async def __call__(self, target: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        self.has_run = True
        try:
            async with self._pool or contextlib.nullcontext():
                return await _in_thread(self._call, target, arguments)
        except Exception as error:
            # An error callback or a node's retry may keep the error from getting further.
            _explain_wrong_thread(error, self._name, left_the_loop=True)
            raise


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


@contextlib.contextmanager
def keeping_sync_result() -> Iterator[None]:
    """Have a sync callable in this block keep its result under a stop, as a tool does.

    Use it only where that callable is all of the work, so that nothing else begins after the stop.
    """
    token = _keeps_result.set(asyncio.current_task())
    try:
        yield
    finally:
        _keeps_result.reset(token)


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
        if (task := asyncio.current_task()) is None or task not in (call, _keeps_result.get()):
            # The callable was one piece of a workflow or a generator, and no other piece may follow
            # it.
            raise
        # The cancel is put off, and lands only if the call has more to wait for.
        task.uncancel()
        loop.call_soon(task.cancel, reason)
    return ended.result().unwrap()


def _explain_wrong_thread(error: Exception, name: str, *, left_the_loop: bool) -> None:
    """Add the remedy to an error that comes of the thread that code ran in, and log it.

    The error itself is changed, because the app's error callbacks may go by its class.
    """
    if len(error.args) != 1 or not isinstance(text := error.args[0], str):
        return
    remedies = []
    if found := _SQLITE_THREADS.search(text):
        opened_on_loop, used_on_loop = (int(n) == threading.get_ident() for n in found.groups())
        if left_the_loop and not used_on_loop:
            remedies.append(_USE_THE_LOOP)
        if (remedies or used_on_loop) and not opened_on_loop:
            remedies.append(_MOVE_THE_LOOP)
    elif left_the_loop and isinstance(error, RuntimeError) and _NO_LOOP.match(text):
        remedies.append(_USE_THE_LOOP)
    if remedies:
        # Both patterns match only at the end of the text, so no error is explained twice.
        error.args = (" ".join([f"{text.removesuffix('.')}.", *remedies]),)
        logger.error("%s failed: %s", name, error)


async def _close_half_made_connection(cancel: asyncio.CancelledError) -> None:
    """End an MCP connect that was cut off, and with it the server's process.

    ADK connects in a task of its own and forgets it on a cancel, so only the traceback still leads
    there. A shield around the connect would hold up a stop for as long as a server hangs.
    """
    if module := sys.modules.get("google.adk.tools.mcp_tool.session_context"):
        for frame, _ in traceback.walk_tb(cancel.__traceback__):
            if frame.f_code is module.SessionContext.start.__code__:
                await frame.f_locals["self"].close()
