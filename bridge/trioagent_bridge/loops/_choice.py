"""This module decides on which loop a Trio run's asyncio code runs.

If the application has a loop of its own that can be used, that one is chosen. Otherwise one loop is
started at the first bridged call, and it lasts until the Trio run ends.
"""

import asyncio
import contextvars
import importlib.util
import logging
import os
import sys
from typing import Literal

import trio

from ._loop import Loop
from ._thread import run_thread_loop
from ._trio_asyncio import run_trio_asyncio_loop

logger = logging.getLogger("trioagent")


_VARIABLE = "TRIOAGENT_ASYNCIO_LOOP"
_RUNNERS = {"trio-asyncio": run_trio_asyncio_loop, "thread": run_thread_loop}

_chosen: str | None = None
# The loop of the application that this Trio run serves, if any.
host_loop = trio.lowlevel.RunVar[Loop | None]("trioagent_bridge.host_loop", default=None)
# If this Trio run serves several loops, this is the loop whose code has started the running task.
callers_loop = contextvars.ContextVar[Loop | None]("trioagent_bridge.callers_loop", default=None)
_own = trio.lowlevel.RunVar["_OwnLoop | None"]("trioagent_bridge.own_loop", default=None)


def choose_loop(kind: Literal["trio-asyncio", "thread"] | None) -> None:
    """Choose the asyncio loop on which bridged code runs.

    The choice holds for the whole process. Make it before a Trio run's first bridged call.

    Args:
        kind: "trio-asyncio" runs the loop on Trio's own thread, and "thread" runs a stock loop in a
            thread of its own. None goes back to the default.
    """
    global _chosen
    if kind is not None:
        _check(kind, "choose_loop")
    own = _own.get() if trio.lowlevel.in_trio_run() else None
    if own is not None and kind not in (None, own.kind):
        raise RuntimeError(
            f"this Trio run already has a {own.kind} loop: choose before the first bridged call"
        )
    _chosen = kind


async def current_loop() -> Loop:
    """Return this Trio run's loop, and start one first if there is none."""
    await trio.lowlevel.checkpoint_if_cancelled()
    if (host := host_loop.get()) is not None:
        return host
    if (caller := callers_loop.get()) and caller.token is trio.lowlevel.current_trio_token():
        return caller
    if (own := _own.get()) is None:
        kind = _chosen or os.environ.get(_VARIABLE)
        if not kind and (running := asyncio._get_running_loop()) is not None:
            if asyncio.current_task(running) is None:
                # Trio is a guest of that loop, or inside the application's own `open_loop`.
                return Loop(running, on_trios_thread=True)
            kind = "thread"  # A task, such as a notebook's cell, blocks that loop in `trio.run`.
        kind = kind or ("trio-asyncio" if _has_trio_asyncio() else "thread")
        _own.set(own := _OwnLoop(_check(kind, _VARIABLE)))
    if not own.ready.is_set():
        await own.ready.wait()
        await trio.lowlevel.checkpoint_if_cancelled()
    if own.loop is None:
        raise RuntimeError(
            f"the {own.kind} loop is not running: see the log, and try the other with choose_loop"
        )
    return own.loop


class _OwnLoop:
    """A loop that the bridge has started, and the Trio system task that keeps it running."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.loop: Loop | None = None
        self.ready = trio.Event()
        trio.lowlevel.spawn_system_task(
            self._run, name="asyncio loop", context=contextvars.Context()
        )

    def _started(self, loop: Loop) -> None:
        self.loop = loop
        self.ready.set()

    async def _run(self) -> None:
        try:
            await _RUNNERS[self.kind](self._started)
        except* Exception:  # Anything that left a system task would crash Trio.
            logger.exception("the %s loop failed", self.kind)
        finally:
            self.loop = None
            self.ready.set()


def _has_trio_asyncio() -> bool:
    return sys.version_info < (3, 14) and importlib.util.find_spec("trio_asyncio") is not None


def _check(kind: str, where: str) -> str:
    if kind not in _RUNNERS:
        raise ValueError(f"{where} names no loop with {kind!r}: choose {' or '.join(_RUNNERS)}")
    if kind == "trio-asyncio" and not _has_trio_asyncio():
        raise ValueError(
            "trio-asyncio is not installed, and needs Python 3.13 or older: use thread"
        )
    return kind
