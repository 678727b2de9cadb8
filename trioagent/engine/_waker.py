"""Ending the waits of a live run on time, while its other work goes on.

Every write of an owner also ends those of its waits that are answered or due. So all that is needed
here is to cause a write at the earliest deadline, and whenever the keeper hears of an answer. No
task is started for a run that has neither a deadline nor an answer.
"""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterator

import trio
from trio.lowlevel import enable_ki_protection

from ..records._questions import earliest_deadline
from ._journal import Journal

# If a deadline has passed here and not yet by the store's clock, it is looked at again this soon.
_SHORTEST_PAUSE = 0.001


class Waker:
    """The timer of one live run's waits, and those who want to know when a holder can go on."""

    __slots__ = (
        "_deadline",
        "_journal",
        "_listeners",
        "_start_task",
        "_stopping",
        "_timer",
        "_wakings",
    )

    def __init__(
        self,
        journal: Journal,
        start_task: Callable[[Callable[[], Awaitable[None]], str], None],
        stopping: Callable[[], bool],
    ) -> None:
        self._journal, self._start_task, self._stopping = journal, start_task, stopping
        self._listeners: tuple[Callable[[], None], ...] = ()
        self._deadline: float | None = None
        self._timer: trio.CancelScope | None = None

    def start(self) -> None:
        journal = self._journal
        journal.on_waits, journal.lease.on_answers = self._look, self._answers_came
        self._wakings = journal.history.questions.wakings
        if journal.row.questions:
            self._look()
            self._answers_came()

    @contextlib.contextmanager
    def listening(self, listener: Callable[[], None]) -> Iterator[None]:
        """Have `listener` called whenever a call or a workflow that was at rest can go on."""
        self._listeners += (listener,)
        try:
            yield
        finally:
            self._listeners = tuple(each for each in self._listeners if each is not listener)

    async def take_in_answers(self) -> None:
        """Store the answers that this process has heard of, if it has."""
        if self._journal.lease.has_answers:
            await self._write()

    def _answers_came(self) -> None:
        if self._journal.lease.has_answers and not self._stopping():
            self._start_task(self.take_in_answers, "answers")

    def _look(self) -> None:
        """Tell the listeners if a holder has woken, and move the timer to the next deadline."""
        journal = self._journal
        if self._stopping():
            return
        if (wakings := journal.history.questions.wakings) != self._wakings:
            self._wakings = wakings
            for listener in self._listeners:
                listener()
        if (deadline := earliest_deadline(journal.row.questions)) != self._deadline:
            if self._timer is not None:
                self._timer.cancel()
            self._deadline, self._timer = deadline, None
            if deadline is not None:
                seconds = deadline - journal.store_time
                at = trio.current_time() + (seconds if seconds > 0 else _SHORTEST_PAUSE)
                self._timer = trio.CancelScope()
                self._start_task(
                    functools.partial(self._write_at, at, self._timer), "timer of waits"
                )

    @enable_ki_protection
    async def _write_at(self, at: float, timer: trio.CancelScope) -> None:
        with timer:
            await trio.sleep_until(at)
        if self._timer is timer:
            self._deadline = self._timer = None
            await self._write()

    @enable_ki_protection
    async def _write(self) -> None:
        if not self._stopping():
            self._journal.lease.has_answers = False
            await self._journal.committed()
