"""Running one schedule under a Trio run of its own, seeded, and with an end to it."""

import contextlib
import gc
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

import trio
import trio.testing

# Trio offers its seeded scheduler to Hypothesis by these two names, and by no public one.
from trio._core import _run as trio_core

from ._facts import Facts
from ._scenario import Scenario, Schedule
from ._world import World, all_tasks

MAX_STEPS = 10_000
MAX_MOCK_SECONDS = 1e8
MAX_REAL_SECONDS = 30.0
# How late a timer may fire in real time.
_REAL_SLACK = 0.25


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
        gc.collect(0)
        scenario = build()
        if not isinstance(scenario, Scenario):
            getattr(scenario, "close", lambda: None)()
            raise TypeError(
                f"build must be a sync function that returns a Scenario, "
                f"not {type(scenario).__name__}"
            )
        self.scenario = scenario
        self.schedule = schedule
        self.endless: str | None = None
        self._realtime = realtime
        self._cut_off = trio.CancelScope()
        self._max_steps = MAX_STEPS * (50 if realtime else 1)
        clock = None if realtime else trio.testing.MockClock(autojump_threshold=0)
        began = time.perf_counter()
        now = clock.current_time if clock else lambda: time.perf_counter() - began
        self.facts = Facts(now, verbose or realtime)
        self.world = World(scenario, schedule, self.facts, _REAL_SLACK if realtime else 0)
        with _seeded(schedule.seed), _noting_logs(self.facts):
            trio.run(
                self._main, baseline.world if baseline else None, clock=clock, instruments=[self]
            )
        self.seconds = now()
        if self.world.record is None and self.world.error is None:
            self.endless = (
                self.endless or f"it was still unfinished after {len(self.world.turns)} workers"
            )

    @property
    def trouble(self) -> str | None:
        """What went wrong, if anything did."""
        if self.endless is not None:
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
            if self.facts.step % self._max_steps == 0:
                self._give_up(f"it took over {self._max_steps:,} scheduler steps")

    async def _main(self, baseline: World | None) -> None:
        trio.lowlevel.spawn_system_task(self._watch_the_clock)
        with self._cut_off:
            await self.world.play(baseline)

    async def _watch_the_clock(self) -> None:
        seconds = MAX_REAL_SECONDS if self._realtime else MAX_MOCK_SECONDS
        while True:
            await trio.sleep(seconds)
            self._give_up(f"it still waits after {seconds:,.0f} s, for what never happens")

    def _give_up(self, why: str) -> None:
        if self.endless is None:
            self.endless = why
            self.world.show_tasks()
            self._cut_off.cancel()
            return
        # It is shielded for ever, and Trio has no public way to lift another task's shields.
        for task in all_tasks():
            status: Any = task._cancel_status
            while status is not None:
                status._scope.shield, status = False, status.parent


@contextlib.contextmanager
def collecting_between_plays() -> Iterator[None]:
    """Within a play, a collection would run finalizers, at another step each time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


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
