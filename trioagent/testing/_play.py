"""Running one schedule under a Trio run of its own, seeded, and with an end to it."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import trio
import trio.testing

# Trio offers its seeded scheduler to Hypothesis by these two names, and by no public one.
from trio._core import _run as trio_core

from ._facts import Facts
from ._scenario import Scenario, Schedule
from ._world import World

MAX_STEPS = 20_000
MAX_MOCK_SECONDS = 1e8
MAX_REAL_SECONDS = 30.0
# How late a timer may fire in real time.
_REAL_SLACK = 0.25


class _Stuck(Exception):
    pass


class Play(trio.abc.Instrument):
    """One finished schedule. `endless` says why it had to be cut off, if it was."""

    def __init__(
        self,
        build: Callable[[], Scenario],
        schedule: Schedule,
        baseline: "Play | None",
        *,
        realtime: bool,
        verbose: bool = False,
    ) -> None:
        scenario = build()
        if not isinstance(scenario, Scenario):
            getattr(scenario, "close", lambda: None)()
            raise TypeError(
                f"build must be a sync function that returns a Scenario, not {type(scenario).__name__}"
            )
        self.scenario = scenario
        self.schedule = schedule
        self.endless: str | None = None
        self._realtime = realtime
        self._cut_off = trio.CancelScope()
        self._max_steps = MAX_STEPS * (50 if realtime else 1)
        self._clock = None if realtime else trio.testing.MockClock(autojump_threshold=0)
        began = time.perf_counter()
        now = self._clock.current_time if self._clock else lambda: time.perf_counter() - began
        self.facts = Facts(now, verbose or realtime)
        self.world = World(scenario, schedule, self.facts, _REAL_SLACK if realtime else 0)
        try:
            with _seeded(schedule.seed), _noting_logs(self.facts):
                trio.run(
                    self._main,
                    baseline.world if baseline else None,
                    clock=self._clock,
                    instruments=[self],
                )
        except trio.TrioInternalError as error:
            if not isinstance(error.__cause__, _Stuck):
                raise
        self.seconds = now()
        if self.world.record is None and self.world.error is None:
            self.endless = (
                self.endless or f"it was still unfinished after {len(self.world.turns)} workers"
            )

    @property
    def trouble(self) -> str | None:
        """What went wrong, if anything did."""
        if self.endless is not None and not self.facts.violations:
            return f"the run never ends: {self.endless}"
        if self.facts.violations:
            return str(self.facts.violations[0])
        if (error := self.world.error) is not None:
            what = "the check failed" if self.world.check_failed else "the run failed"
            return f"{what}: {type(error).__name__}: {error}".removesuffix(": ")
        return None

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        if self.world.playing:
            self.world.before_step()
            if self.facts.step == self._max_steps:
                self._give_up(f"it took over {self._max_steps:,} scheduler steps")
            elif self.facts.step == 2 * self._max_steps:
                self._pull_the_plug()

    async def _main(self, baseline: World | None) -> None:
        trio.lowlevel.spawn_system_task(self._watch_the_clock)
        with self._cut_off:
            await self.world.play(baseline)

    async def _watch_the_clock(self) -> None:
        seconds = MAX_REAL_SECONDS if self._realtime else MAX_MOCK_SECONDS
        await trio.sleep(seconds)
        self._give_up(f"it still waits after {seconds:,.0f} s, for something that never happens")
        await trio.sleep(seconds)
        self._pull_the_plug()

    def _give_up(self, why: str) -> None:
        self.endless = self.endless or why
        self.world.show_tasks()
        self._cut_off.cancel()

    def _pull_the_plug(self) -> None:
        """End Trio itself, as the only way out of code that is shielded for ever."""

        def stuck() -> NoReturn:
            raise _Stuck

        clock: Any = self._clock
        if clock is not None:
            clock.current_time = stuck


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    core: Any = trio_core
    before = core._ALLOW_DETERMINISTIC_SCHEDULING, core._r
    core._ALLOW_DETERMINISTIC_SCHEDULING, core._r = True, type(core._r)(seed)
    try:
        yield
    finally:
        core._ALLOW_DETERMINISTIC_SCHEDULING, core._r = before


@contextlib.contextmanager
def _noting_logs(facts: Facts) -> Iterator[None]:
    """Faults make the runtime warn, thousands of times. That belongs in the timeline."""

    def divert(record: logging.LogRecord) -> bool:
        if facts.verbose:
            facts.note(f"log: {record.getMessage()}")
        return False

    logger = logging.getLogger("trioagent")
    logger.addFilter(divert)
    try:
        yield
    finally:
        logger.removeFilter(divert)
