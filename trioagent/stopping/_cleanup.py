"""Shielded cleanup that always has a deadline.

A shield without a deadline turns one stuck cleanup into a process that cannot be stopped. So a
`cleanup` block takes its seconds up front, and says in the log when it overruns them.
"""

import logging
import math
import sys
from contextlib import AbstractContextManager
from types import TracebackType

import trio
from trio.lowlevel import enable_ki_protection

from ._tree import Block

logger = logging.getLogger("trioagent")


class Cleanup(Block):
    """A shield with a deadline. A run that is started inside it is a root, and nobody's child."""

    __slots__ = ("_scope", "_seconds", "_what")

    def __init__(self, seconds: float, what: str | None) -> None:
        """An overrun is logged under the name `what`, if there is one."""
        super().__init__()
        self._scope = trio.CancelScope(shield=True, relative_deadline=seconds)
        self._seconds = seconds
        self._what = what

    @enable_ki_protection
    def __enter__(self) -> trio.CancelScope:
        self._enter(self._scope)
        return self._scope

    @enable_ki_protection
    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        self._detach()
        try:
            return self._scope.__exit__(exc_type, exc, traceback)
        finally:
            overran = self._scope.cancelled_caught and trio.current_time() >= self._scope.deadline
            if overran and self._what:
                logger.warning("%s overran its %g s and was cut short", self._what, self._seconds)


def cleanup(seconds: float) -> AbstractContextManager[trio.CancelScope, bool]:
    """Shield a `with` block from every enclosing stop and cancel, for at most `seconds`.

    A block that overruns is cancelled and logged, and the code after it goes on.
    `current_stop_reason` still answers inside. A run started inside is a new root, and ignores
    the stop behind the shield.
    """
    if not 0 <= seconds < math.inf:
        raise ValueError(f"cleanup({seconds!r}) needs a finite number of seconds, 0 or more")
    caller = sys._getframe(1)
    return Cleanup(seconds, f"cleanup at {caller.f_code.co_filename}:{caller.f_lineno}")
