"""What one pass through a tool or a workflow has under way, and so whether it may rest.

"The code" in this file is that tool or workflow. It may have several tasks, and each of them is in
an effect, in a wait, or at work on something of its own.

While any of them is in a wait, one task of the run watches over them all. It lets the waits that
have ended return one at a time, in the order in which they ended, so that a race between them has
the same winner on every pass. When the code has nothing left but open waits, that task unwinds it.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import trio
from trio.lowlevel import enable_ki_protection

from ..records._questions import EndedWait, is_awaited
from ..stopping._tree import has_deadline_inside, tasks_at_work
from ._live_run import Work

# The code's other tasks may be on their way to an effect or a wait, and a rest would cancel them.
# So they get this many seconds after the code's last effect or wait.
_SECONDS_FOR_OTHER_TASKS = 5.0
# Trio does not tell when those tasks end, so they are looked at this often.
_LOOK_AT_THEM_EVERY = 0.05


class _InWait(NamedTuple):
    """A task of the code that is in a wait."""

    task: trio.lowlevel.Task
    # Whether the wait keeps the code from resting.
    stays_in_place: bool
    # The event that is set when the wait may return, or when nobody watches over it any more.
    turn: trio.Event


class Activity:
    """The waits that some code is in, and all else that keeps it from resting.

    It calls `rest_if_idle` when the code may have only open waits left. That function unwinds the
    code, unless `is_busy` is true or it knows of other work, such as a nested run. `on_end` is
    called whenever something that kept the code busy has ended.
    """

    def __init__(
        self, work: Work[Any], rest_if_idle: Callable[[], None], on_end: Callable[[], None]
    ) -> None:
        self._work, self._rest_if_idle, self._on_end = work, rest_if_idle, on_end
        self._in_waits: dict[str, _InWait] = {}
        # The keys of the waits that this pass has come to.
        self._reached: set[str] = set()
        # How many callers of `staying_awake` or `wait_for_code` keep the code from resting.
        self._kept_awake = 0
        # How many of those are callers of `wait_for_code`, which also keep waits from returning.
        self._catching_up = 0
        # When the code last began a wait, or ended a wait or an effect.
        self._moved_at = -math.inf
        self._is_watching = self._is_on_another_loop = False

    @property
    def waits(self) -> tuple[str, ...]:
        return tuple(self._in_waits)

    @property
    def is_busy(self) -> bool:
        """Whether a rest would cut off an effect, a short or ended wait, or another task."""
        open_waits = self._work.run.journal.history.questions.open
        return (
            self._kept_awake > 0
            or any(w.stays_in_place or key not in open_waits for key, w in self._in_waits.items())
            or self._has_other_tasks
        )

    @property
    def _has_other_tasks(self) -> bool:
        """Whether one task of the code is in a wait, and another is still to be given time."""
        is_recent = trio.current_time() < self._moved_at + _SECONDS_FOR_OTHER_TASKS
        if not (self._in_waits and is_recent) or self._is_on_another_loop:
            return False
        waiting = {each.task for each in self._in_waits.values()}
        return not waiting.issuperset(tasks_at_work(self._work.scope))

    @property
    def has_own_deadline(self) -> bool:
        """Whether the code has put a deadline around the present task, which a rest would lose."""
        return has_deadline_inside(self._work.scope._scope)

    @contextlib.contextmanager
    def staying_awake(self) -> Iterator[None]:
        """Keep the code from resting for the length of a block."""
        self._kept_awake += 1
        try:
            yield
        finally:
            self._kept_awake -= 1
            self._something_ended()

    def wait_for_code(self) -> Callable[[], None]:
        """Neither rest nor let a wait return, until the function that this returns is called.

        It is for code on another event loop, whose tasks Trio does not know. Such code needs some
        turns of its loop to act on what it was given.
        """

        def go_on() -> None:
            self._kept_awake -= 1
            self._catching_up -= 1
            self._something_ended()

        self._is_on_another_loop = True
        self._kept_awake += 1
        self._catching_up += 1
        return go_on

    @contextlib.contextmanager
    def in_wait(self, key: str, *, is_short: bool) -> Iterator[trio.Event]:
        """Count the present task as being in a wait. Give an event for when that may return."""
        stays, run = is_short or self.has_own_deadline, self._work.run
        entry = self._in_waits[key] = _InWait(trio.lowlevel.current_task(), stays, trio.Event())
        self._reached.add(key)
        self._moved_at = trio.current_time()
        if not self._is_watching:
            self._is_watching = True
            run.start_task(self._watch, f"waits of {self._work.key}")
        run.journal.wake()
        try:
            yield entry.turn
        finally:
            del self._in_waits[key]
            self._something_ended()

    def _something_ended(self) -> None:
        self._moved_at = trio.current_time()
        for run in self._work.run.with_ancestors():  # This may have kept any of them from resting.
            run.journal.wake()
        self._on_end()

    @enable_ki_protection
    async def _watch(self) -> None:
        journal = self._work.run.journal
        try:
            while True:
                # This lets the code's tasks reach their next waits, or leave cancelled ones.
                await trio.lowlevel.checkpoint()
                # This is read first, because the time of the other tasks may run out meanwhile.
                pause = _LOOK_AT_THEM_EVERY if self._has_other_tasks else math.inf
                if not (self._let_one_return() or self._work.stopping) and self._in_waits:
                    self._rest_if_idle()
                if self._work.stopping or not self._in_waits:
                    return
                with trio.move_on_after(pause) as look:
                    await journal.changed()
                if look.cancelled_caught:
                    # A nested run or a paused step may be waiting for the other tasks too.
                    journal.wake()
        finally:
            self._is_watching = False
            # A wait that is under a shield does not get the stop's cancel, and has to be woken.
            for entry in self._in_waits.values():
                entry.turn.set()

    def _let_one_return(self) -> bool:
        """Give its turn to the wait that has ended first, and return whether any has ended."""
        ended = self._work.run.journal.history.questions.ended
        keys = [key for key in self._in_waits if key in ended]
        if keys and not self._catching_up:
            first = min((ended[key] for key in keys), key=lambda each: each.number)
            if not (self._has_other_tasks and self._is_ahead_of_its_turn(first)):
                self._in_waits[first.wait.id].turn.set()
        return bool(keys)

    def _is_ahead_of_its_turn(self, wanted: EndedWait) -> bool:
        """Return whether the code has yet to come to a wait of its own that has ended earlier."""
        questions = self._work.run.journal.history.questions
        return any(
            number < wanted.number and wait.call_id == self._work.key and is_awaited(wait)
            for key, (wait, _, number) in questions.ended.items()
            if not (key in self._reached or key in questions.withdrawn or wait.under)
        )
