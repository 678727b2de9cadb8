"""Handing a transaction to a store's own thread, and hearing back."""

import queue
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import attrs
import trio

from ..records._record import RunRow
from ._store import T, Transaction


@attrs.define(eq=False)
class Errand:
    function: Callable[[Transaction], Any]
    write: bool
    # On the monotonic clock.
    deadline: float
    waiter: trio.lowlevel.Task | None
    result: Any = None
    error: BaseException | None = None
    written: Sequence[RunRow] = ()
    deleted: bool = False


class Errands:
    """The queue of one thread. It is not one of Trio's, so stuck tools cannot starve it."""

    def __init__(self, watcher: Callable[[Sequence[RunRow]], None]) -> None:
        self._queue: queue.SimpleQueue[Errand | None] = queue.SimpleQueue()
        self._watcher = watcher
        self._token = trio.lowlevel.current_trio_token()

    @trio.lowlevel.enable_ki_protection
    async def submit(
        self,
        function: Callable[[Transaction], T],
        *,
        write: bool,
        timeout: float,  # noqa: ASYNC109
        patience: float,
        no_answer: Callable[[], Exception],
        shield: bool = True,
    ) -> T:
        """The thread has `timeout` seconds to begin, and is given up on after `patience`."""
        errand = Errand(function, write, time.monotonic() + timeout, trio.lowlevel.current_task())

        def give_up(raise_cancel: object) -> trio.lowlevel.Abort:
            if shield and not limit.cancel_called:  # Ctrl-C, which Trio delivers again later.
                return trio.lowlevel.Abort.FAILED
            errand.waiter = None
            return trio.lowlevel.Abort.SUCCEEDED

        # Shielded because a write that was cancelled might have been committed all the same.
        with trio.move_on_after(patience, shield=shield) as limit:
            self._queue.put(errand)
            await trio.lowlevel.wait_task_rescheduled(give_up)
        if limit.cancelled_caught:
            raise no_answer()
        if errand.error is not None:
            raise errand.error
        return cast(T, errand.result)

    def end(self) -> None:
        self._queue.put(None)

    def batches(self) -> Iterator[list[Errand]]:
        """For the thread: yield all that is waiting, again and again until `end`."""
        closing = False
        while not closing:
            batch = [self._queue.get()]
            while not self._queue.empty():
                batch.append(self._queue.get())
            closing = None in batch
            yield [errand for errand in batch if errand and errand.waiter]

    def report(self, errands: list[Errand]) -> None:
        """For the thread: wake those who wait for these errands."""
        self._token.run_sync_soon(self._wake, errands)

    def _wake(self, errands: list[Errand]) -> None:
        # Waiters wake in any order, so the watcher is told here, in the order of the commit.
        for errand in errands:
            if errand.written:
                self._watcher(errand.written)
            if errand.waiter is not None:
                trio.lowlevel.reschedule(errand.waiter)
