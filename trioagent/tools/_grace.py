"""Waiting for work that Trio cannot cancel, for as long as its result would still be kept.

A thread or an asyncio task may return its real result after a stop. Whoever awaits it shields that
wait with the `Grace` of the current call, and the engine ends the shield when it gives the call up.
"""

import contextlib
import logging
import math
from collections.abc import Iterator
from contextvars import ContextVar

import attrs
import trio

logger = logging.getLogger("trioagent")

DEFAULT_GRACE = 10.0


@attrs.define(eq=False)
class Grace:
    """How long one attempt at a call may take to unwind, and the waits that rely on that."""

    seconds: float
    # Whether such a wait has given up on work that is still running.
    left_behind: bool = False
    _over: bool = False
    _waits: tuple[trio.CancelScope, ...] = ()

    @contextlib.contextmanager
    def shield(self, seconds: float = math.inf) -> Iterator[trio.CancelScope]:
        """Shield a block until `end`, which comes one grace after a stop at the latest."""
        with trio.move_on_after(0 if self._over else seconds, shield=True) as wait:
            self._waits += (wait,)
            try:
                yield wait
            finally:
                self._waits = tuple(other for other in self._waits if other is not wait)

    def end(self) -> None:
        self._over = True
        for wait in self._waits:
            wait.cancel()


call_grace = ContextVar[Grace | None]("trioagent.call_grace", default=None)


def nested_grace(seconds: float) -> Grace:
    """Return the grace of a new call, which is no longer than that of the call that it is in."""
    outer = call_grace.get()
    return Grace(seconds if outer is None else min(seconds, outer.seconds))


def grace_seconds() -> float:
    grace = call_grace.get()
    return DEFAULT_GRACE if grace is None else grace.seconds


@contextlib.contextmanager
def within_grace(what: str) -> Iterator[trio.CancelScope]:
    """Shield a wait for foreign work that has been told to stop, until the call's grace is over.

    If the block is cut short, `what` is logged as left behind, and the receipt of a call that
    gets no result is `pending`. Outside a tool call it lasts 10 seconds.
    """
    grace = call_grace.get() or Grace(DEFAULT_GRACE)
    with grace.shield(grace.seconds) as wait:
        yield wait
    if wait.cancelled_caught:
        grace.left_behind = True
        logger.warning("%s is still running after its grace, and is left behind", what)
