"""trio-asyncio's loop, made to behave as a stock one does, and kept from breaking other loops.

This reaches into that library, which is why its version is pinned.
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

from ._loop import WIND_UP_SECONDS, Loop, wind_up

_importing = threading.Lock()


async def keep_trio_loop(started: Callable[[Loop], None]) -> None:
    with _importing:
        trio_asyncio = _import()
    async with trio_asyncio.open_loop() as raw:
        _mend(raw, trio_asyncio)
        await raw.synchronize()  # The turn that began before the mending is now over.
        loop = Loop(raw, on_trios_thread=True)
        try:
            started(loop)
            await trio.sleep_forever()
        finally:
            # Shielded so that tasks unwind. `open_loop` itself would wait for them without limit.
            with trio.move_on_after(2 * WIND_UP_SECONDS + 1, shield=True):
                done = trio.Event()
                raw.create_task(wind_up(loop.tasks)).add_done_callback(lambda _: done.set())
                await done.wait()
            for task in asyncio.all_tasks(raw):
                asyncio._unregister_task(task)


def _import() -> Any:
    """Import it, and take back the patches that would break `asyncio.run` in this process."""
    if "trio_asyncio" in sys.modules:
        return importlib.import_module("trio_asyncio")
    stock = asyncio.get_event_loop_policy()
    with warnings.catch_warnings():  # From Python 3.12 on, its child watcher is deprecated.
        warnings.simplefilter("ignore", DeprecationWarning)
        import trio_asyncio

    # Outside Trio it defers to the policy that the application has set since, if there is one.
    chosen = trio_asyncio._loop._faked_policy
    type(chosen).policy = stock
    policy: Any = asyncio.get_event_loop_policy()
    loop_or_none = policy.get_event_loop
    policy.get_event_loop = lambda: loop_or_none() or asyncio.get_running_loop()
    policy.new_event_loop = lambda: (chosen.policy or stock).new_event_loop()
    return trio_asyncio


def _mend(raw: Any, trio_asyncio: Any) -> None:
    stock = asyncio.BaseEventLoop
    # Its own handler crashes the Trio run, and its executor refuses every other.
    raw.set_exception_handler(stock.default_exception_handler)
    raw._default_executor = None
    raw.run_in_executor = functools.partial(stock.run_in_executor, raw)
    raw.set_default_executor = functools.partial(stock.set_default_executor, raw)
    raw.call_later = functools.partial(stock.call_later, raw)  # It refuses a delay below zero.

    # Ctrl-C is for the main task. Raised in one of the loop's, it would be lost or end the loop.
    enable_ki_protection(type(raw)._main_loop)
    enable_ki_protection(trio_asyncio._handles.AsyncHandle._run)
    turn, watch = raw._main_loop_one, raw._io_task
    outer = trio_asyncio._loop._orig_run_get()  # The loop that `trio.run` was called under, if any.

    @enable_ki_protection
    async def one_turn(no_wait: bool = False) -> None:
        try:
            await _as_running(raw, outer, turn(no_wait))
        except (SystemExit, KeyboardInterrupt) as error:
            # A task that raises one of these has it as its result, for whoever awaits it.
            if isinstance(error, trio_asyncio._base.TrioAsyncioExit):
                raise

    @enable_ki_protection
    async def io_task(*args: object) -> None:
        trio_asyncio.current_loop.set(raw)
        await _as_running(raw, outer, watch(*args))

    raw._main_loop_one, raw._io_task = one_turn, io_task


@types.coroutine
def _as_running(
    raw: asyncio.AbstractEventLoop,
    outer: asyncio.AbstractEventLoop | None,
    coroutine: Coroutine[Any, Any, None],
) -> Generator[Any, Any, None]:
    """Make each step with `raw` as the running loop, for code that was imported before the patches.

    `from asyncio import get_running_loop`, as anyio has it, keeps the original function.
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
