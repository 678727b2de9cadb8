"""Finding out which of a dead worker's runs has killed it.

A death counts against every run that the worker had, because nothing tells which one caused it.
After the first, they are all picked up together, as most deaths are nobody's fault. Those that go
down again with no progress are **suspects**, and a worker takes them one at a time.

Each run that is picked up after a death is on **trial** until it has ended, or has outlived its
last worker by a margin. A suspect waits for all the trials before it, and is not claimed
meanwhile. So further deaths count only against the run on trial, and only the culprit fails.
"""

import contextlib
from collections.abc import AsyncIterator

import attrs
import trio

from ..engine._live_run import LiveRun
from ..records._lifecycle import PHASES
from ..transactions._recovery import LeftRun

# A trial lasts this many times as long as the run's last worker did, and some seconds more.
_MARGIN, _EXTRA_SECONDS = 1.5, 1.0


@attrs.define(eq=False)
class Trial:
    """One run's trial, from before its claim."""

    _seconds: float
    _run: LiveRun | None = None
    _progress: int = 0
    _began_at: float = 0.0
    # Set once the run is claimed, or is not going to be.
    _admitted: trio.Event = attrs.Factory(trio.Event)

    def begin(self, run: LiveRun) -> None:
        self._run, self._progress = run, run.journal.row.progress
        self._began_at = trio.current_time()
        self._admitted.set()

    async def _wait_until_over(self, at_least: float) -> None:
        """Wait until the trial is over.

        If the run makes progress, its trial ends early. It still lasts `at_least` seconds, because
        a culprit may make some progress before it kills its worker.
        """
        await self._admitted.wait()
        if (run := self._run) is None:
            return
        with trio.move_on_at(self._began_at + self._seconds) as timer:
            while not run.stopping:
                if run.journal.row.progress > self._progress:
                    timer.deadline = min(timer.deadline, self._began_at + at_least)
                await run.journal.changed()
        # It is still at work. The next death must not count as one more in a row against it.
        if not run.stopping and PHASES[run.phase].takes_messages:
            run.journal.batch.is_acquitted = True
            await run.journal.stored()


class Trials:
    """The trials that are under way in one worker."""

    def __init__(self) -> None:
        self._under_way: dict[Trial, None] = {}
        self._next_suspect = trio.Lock()

    @contextlib.asynccontextmanager
    async def of(self, left: LeftRun) -> AsyncIterator[Trial]:
        """Wait until a run may be picked up, and give its trial, which the caller is to begin."""
        shortest, longest = (_MARGIN * each + _EXTRA_SECONDS for each in left.last_worker_lived)
        trial = Trial(longest)
        if left.is_suspect:
            async with self._next_suspect:
                while (earlier := next(iter(self._under_way), None)) is not None:
                    await earlier._wait_until_over(at_least=shortest)
                    self._under_way.pop(earlier, None)
        if left.deaths:
            self._under_way[trial] = None
        try:
            yield trial
        finally:
            trial._admitted.set()
            self._under_way.pop(trial, None)
