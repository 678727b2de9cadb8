"""This module turns signals into stop reasons, at whatever moment they come.

SIGTERM is a Handover, the first Ctrl-C a Detach, and the second an Abort.
"""

import contextlib
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator
from types import FrameType
from typing import TypeVar

import trio

from .. import Abort, Detach, Handover, StopReason, StopScope
from ._outcomes import Interrupted

T = TypeVar("T")

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SIGPIPE = 13  # Windows has no name for it.


class StopRequests:
    """The stops that this command has been asked for, by signals or by a closed output."""

    def __init__(self) -> None:
        self._asked: list[tuple[int, StopReason]] = []
        self._target: tuple[trio.lowlevel.TrioToken, StopScope] | None = None
        self._raising = False

    @property
    def signalled(self) -> bool:
        return any(number in _SIGNALS for number, _ in self._asked)

    @property
    def ctrl_c(self) -> bool:
        return any(number == signal.SIGINT for number, _ in self._asked)

    def interruption(self) -> Interrupted:
        return Interrupted(self._asked[0][0] if self._asked else signal.SIGINT)

    def output_closed(self) -> None:
        # A SIGTERM that also ended the reader must stay a handover.
        if not self.signalled:
            self._ask(_SIGPIPE, Detach("its output was closed"))

    def run(self, function: Callable[[], Awaitable[T]]) -> T:
        """Run `function` under the stops. If they cancel it, raise `Interrupted`."""

        async def stoppable() -> T:
            with StopScope() as scope:
                self._target = trio.lowlevel.current_trio_token(), scope
                self._deliver(scope)
                await trio.lowlevel.checkpoint()
                return await function()
            raise self.interruption()

        return trio.run(stoppable)

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Let a signal break into sync code, and raise `Interrupted` whatever that code does."""
        try:
            self._raising = True
            if self.signalled:
                raise KeyboardInterrupt
            yield
        finally:
            self._raising = False
            self.install()  # The code may have set handlers of its own.
            if self.signalled:
                raise self.interruption() from None

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGTERM:
            self._ask(number, Handover("SIGTERM"))
        elif not self.ctrl_c:
            self._ask(number, Detach("Ctrl-C"))
        else:
            self._ask(number, Abort("Ctrl-C twice"))
            # A third Ctrl-C kills the process, which is the way out of code that never yields.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        if self._raising:
            self._raising = False
            raise KeyboardInterrupt

    def _ask(self, number: int, reason: StopReason) -> None:
        self._asked.append((number, reason))
        if self._target is not None:
            token, scope = self._target
            # A handler can run in the middle of Trio's own code, where a cancel is not safe.
            with contextlib.suppress(trio.RunFinishedError):
                token.run_sync_soon(self._deliver, scope)

    def _deliver(self, scope: StopScope) -> None:
        for _, reason in self._asked:
            scope.stop(reason)


@contextlib.contextmanager
def catch_signals(*, restore: bool) -> Iterator[StopRequests]:
    before = {number: signal.getsignal(number) for number in _SIGNALS}
    stops = StopRequests()
    stops.install()
    try:
        yield stops
    finally:
        if restore and threading.current_thread() is threading.main_thread():
            for number, handler in before.items():
                signal.signal(number, handler)
