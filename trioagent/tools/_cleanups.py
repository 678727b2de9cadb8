"""The functions that a tool has asked to have called when its attempt ends."""

import inspect
import logging
import threading
from collections.abc import Callable

import trio

from ..records._values import describe_error
from ..stopping._cleanup import Cleanup
from ._threads import call_anywhere
from ._tool import Via

logger = logging.getLogger("trioagent")

_lock = threading.Lock()


class Cleanups:
    """A sync function runs where it was added: on Trio's thread, or else in a thread."""

    __slots__ = ("_over", "_via", "waiting")

    def __init__(self, via: Via | None) -> None:
        self._via = via
        self.waiting: tuple[tuple[Callable[[], object], bool], ...] = ()
        self._over = False

    def add(self, function: Callable[[], object]) -> None:
        if not callable(function):
            raise TypeError(f"add_cleanup takes a function, not {type(function).__name__}")
        with _lock:
            if not self._over:
                self.waiting += ((function, not trio.lowlevel.in_trio_run()),)
                return
        if not inspect.iscoroutinefunction(function):
            function()
        raise RuntimeError("this call is over, and its cleanups have run: let the tool return")

    async def run(self, seconds: float, tool: str) -> None:
        fatal: BaseException | None = None
        while (next_one := self._pop()) is not None:
            try:
                # Shielded so that a stop cannot leak what the tool held.
                with Cleanup(seconds, f"a cleanup of the tool {tool}"):
                    await (self._via(next_one[0]) if self._via else call_anywhere(*next_one))
            except Exception as error:
                text = describe_error(error)
                logger.warning("a cleanup of the tool %s failed: %s", tool, text, exc_info=error)
            except BaseException as error:
                fatal = fatal or error
        if fatal is not None:
            raise fatal

    def _pop(self) -> tuple[Callable[[], object], bool] | None:
        with _lock:
            if not self.waiting:
                self._over = True
                return None
            last, self.waiting = self.waiting[-1], self.waiting[:-1]
            return last
