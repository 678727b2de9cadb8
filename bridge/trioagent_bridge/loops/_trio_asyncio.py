"""This module runs trio-asyncio's loop on Trio's own thread.

It patches that loop to behave as a stock one does, and keeps the library from breaking other loops.
To do so it uses the library's private names, which is why its version is pinned.
"""

import asyncio
import functools
import importlib
import sys
import threading
import types
import warnings
from collections.abc import Callable, Coroutine, Generator
from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

from ._loop import SHUTDOWN_SECONDS, Loop, shut_down

_importing = threading.Lock()


async def run_trio_asyncio_loop(started: Callable[[Loop], None]) -> None:
    """Start the loop, give it to `started`, and shut it down when this task is cancelled."""
    with _importing:
        trio_asyncio = _import()
    async with trio_asyncio.open_loop() as raw:
        _patch(raw, trio_asyncio)
        await raw.synchronize()  # This waits out the iteration that began before the patches.
        loop = Loop(raw, on_trios_thread=True)
        try:
            started(loop)
            await trio.sleep_forever()
        finally:
            # Shielded so that tasks unwind. `open_loop` itself would wait for them without limit.
            with trio.move_on_after(2 * SHUTDOWN_SECONDS + 1, shield=True):
                done = trio.Event()
                raw.create_task(shut_down(loop.tasks)).add_done_callback(lambda _: done.set())
                await done.wait()
            for task in asyncio.all_tasks(raw):
                asyncio._unregister_task(task)


def _import() -> Any:
    """Import trio-asyncio, and undo those of its patches that would break `asyncio.run`."""
    if "trio_asyncio" in sys.modules:
        return importlib.import_module("trio_asyncio")
    stock = asyncio.get_event_loop_policy()
    with warnings.catch_warnings():  # From Python 3.12 on, its child watcher is deprecated.
        warnings.simplefilter("ignore", DeprecationWarning)
        import trio_asyncio

    # Outside Trio, trio-asyncio is to use the policy that the application has set since, if any.
    chosen = trio_asyncio._loop._faked_policy
    type(chosen).policy = stock
    policy: Any = asyncio.get_event_loop_policy()
    loop_or_none = policy.get_event_loop
    policy.get_event_loop = lambda: loop_or_none() or asyncio.get_running_loop()
    policy.new_event_loop = lambda: (chosen.policy or stock).new_event_loop()
    return trio_asyncio


def _patch(raw: Any, trio_asyncio: Any) -> None:
    stock = asyncio.BaseEventLoop
    # trio-asyncio's exception handler crashes the Trio run, and its `run_in_executor` refuses every
    # executor but its own.
    raw.set_exception_handler(stock.default_exception_handler)
    raw._default_executor = None
    raw.run_in_executor = functools.partial(stock.run_in_executor, raw)
    raw.set_default_executor = functools.partial(stock.set_default_executor, raw)
    # trio-asyncio's own `call_later` refuses a delay below zero.
    raw.call_later = functools.partial(stock.call_later, raw)

    # Ctrl-C must reach the main task. If it were raised in one of the loop's tasks, it would be
    # lost or would end the loop.
    enable_ki_protection(type(raw)._main_loop)
    enable_ki_protection(trio_asyncio._handles.AsyncHandle._run)
    iterate, watch = raw._main_loop_one, raw._io_task
    outer = trio_asyncio._loop._orig_run_get()  # The loop that `trio.run` was called under, if any.

    @enable_ki_protection
    async def one_iteration(no_wait: bool = False) -> None:
        try:
            await _as_running(raw, outer, iterate(no_wait))
        except (SystemExit, KeyboardInterrupt) as error:
            # A task that raises one of these has it as its result, for whoever awaits it.
            if isinstance(error, trio_asyncio._base.TrioAsyncioExit):
                raise

    @enable_ki_protection
    async def io_task(*args: object) -> None:
        trio_asyncio.current_loop.set(raw)
        await _as_running(raw, outer, watch(*args))

    raw._main_loop_one, raw._io_task = one_iteration, io_task


@types.coroutine
def _as_running(
    raw: asyncio.AbstractEventLoop,
    outer: asyncio.AbstractEventLoop | None,
    coroutine: Coroutine[Any, Any, None],
) -> Generator[Any, Any, None]:
    """Run a coroutine, with `raw` set as asyncio's running loop during each of its steps.

    trio-asyncio only patches `asyncio.get_running_loop`. Code that has imported that function
    earlier, as anyio has, keeps the original, and would find no loop.
    """
    answer = None
    while True:
        asyncio._set_running_loop(raw)
        try:
            trap = coroutine.send(answer)
        except StopIteration:
            return
        finally:
            asyncio._set_running_loop(outer)
        answer = yield trap
