"""Plays one schedule in a Trio run of its own, and says whether it failed.

The scheduler is seeded and the clock is a mock, so the same schedule takes the same steps. A play
that would never end is cut off by a limit on its steps and on its time.
"""

import contextlib
import gc
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import trio
import trio.testing

# Trio offers its seeded scheduler to Hypothesis by these two names, and by no public one.
from trio._core import _run as trio_core

from ._facts import ROOT, Facts, current_worker
from ._own_failures import reading_the_log
from ._promises import Violation
from ._scenario import Scenario, ScenarioError, run_check, wants_session
from ._schedule import Schedule, has_trouble
from ._store import Surroundings
from ._timeline import all_tasks, show_tasks
from ._troubles import STEP_BACK
from ._workers import Workers
from .checks._outcome import Outcome, difference, outcome_of

MAX_STEPS = 10_000
MAX_MOCK_SECONDS = 1e8
MAX_REAL_SECONDS = 30.0
# How late a timer may fire in real time.
_REAL_SLACK = 0.25
# The leases under an outage, a freeze or a clock step, unless the scenario has its own.
_MOCK_LEASE, _REAL_LEASE = 30.0, 3.0


class Failure(NamedTuple):
    """Why a play failed. `promise` is None unless one of the promises was broken."""

    text: str
    promise: int | None = None
    cause: BaseException | None = None


class Play(trio.abc.Instrument):
    """One run of a scenario under one schedule. Making a `Play` plays it to its end.

    `baseline` is the undisturbed play to compare it with. `around` is entered for as long as the
    scenario's own code runs.
    """

    def __init__(
        self,
        build: Callable[[], Scenario],
        schedule: Schedule,
        baseline: "Play | None",
        *,
        realtime: bool,
        verbose: bool = False,
        around: Callable[
            [Scenario], contextlib.AbstractContextManager[object]
        ] = contextlib.nullcontext,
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
        self._with_session: bool = (
            baseline._with_session if baseline else wants_session(scenario.check)
        )
        self.endless: str | None = None
        self.outcome: Outcome | None = None
        self._realtime = realtime
        self._cut_off = trio.CancelScope()
        self._max_steps = MAX_STEPS * (50 if realtime else 1)
        clock = None if realtime else trio.testing.MockClock(autojump_threshold=0)
        began = time.perf_counter()
        now = clock.current_time if clock else lambda: time.perf_counter() - began
        lease = scenario.options.get("lease", _REAL_LEASE if realtime else _MOCK_LEASE)
        surroundings = Surroundings(lease if has_trouble(schedule) else None)
        steps_back = sum(fault.via == "back" for fault in schedule.faults)
        surroundings.store_clock_offset = -STEP_BACK * lease * steps_back
        self.facts = Facts(
            now, verbose or realtime, scenario.options, _REAL_SLACK * realtime, surroundings
        )
        # `_give_up` replaces these with copies, so that cutting a run off adds no failures to them.
        self._violations, self._own_failures = self.facts.violations, self.facts.own_failures
        self.workers = Workers(scenario, schedule, self.facts)
        with (
            _seeded(schedule.seed),
            reading_the_log(self.facts, scenario.tolerate),
            around(scenario),
        ):
            trio.run(
                self._main, baseline.workers if baseline else None, clock=clock, instruments=[self]
            )
        self.seconds = now()
        if isinstance(self.workers.error, ScenarioError) and not self.facts.violations:
            raise self.workers.error
        if self.workers.record is None and self.workers.error is None:
            self.endless = (
                self.endless or f"it was still unfinished after {len(self.workers.started)} workers"
            )
        self.failure = self._find_failure(baseline)

    def _find_failure(self, baseline: "Play | None") -> Failure | None:
        workers, facts = self.workers, self.facts
        if self._violations:
            return Failure(str(self._violations[0]), self._violations[0].promise)
        if self._own_failures:
            logged, cause = self._own_failures[0]
            remedy = f"If that is meant, give the Scenario tolerate={type(cause).__name__}"
            return Failure(
                f"{logged.removesuffix('.')}. No fault explains it. {remedy}", cause=cause
            )
        if self.endless is not None:
            return Failure(f"the run never ends: {self.endless}")
        if workers.error is not None:
            return Failure(f"the run failed: {_describe(workers.error)}", cause=workers.error)
        assert workers.record is not None
        assert workers.session is not None
        check = self.scenario.check
        if error := run_check(
            check, workers.record, workers.session, with_session=self._with_session
        ):
            return Failure(f"the check failed: {_describe(error)}", cause=error)
        if self.scenario.same_outcome and workers.record.status == "completed":
            self.outcome = outcome_of(facts, workers.session.state)
        due = baseline and baseline.outcome
        if self.outcome and due and (text := difference(self.outcome, due)):
            text += ". Make your code give the same on every attempt, or pass same_outcome=False"
            return Failure(str(Violation(promise=5, run_id=ROOT, text=text)), 5)
        return None

    def task_spawned(self, task: trio.lowlevel.Task) -> None:
        # A task that is started while a fault lands inherits the fault's context, which names no
        # worker. It may yet run an undo, so it is given the worker of its parent task.
        above = task.parent_nursery and task.parent_nursery.parent_task.context.get(current_worker)
        if above and current_worker not in task.context:
            task.context.run(current_worker.set, above)

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        if self.workers.playing:
            self.workers.faults.before_step()
            if self.facts.step % self._max_steps == 0:
                self._give_up(
                    f"it took over {self._max_steps:,} scheduler steps, which is the limit"
                )

    async def _main(self, baseline: Workers | None) -> None:
        trio.lowlevel.spawn_system_task(self._watch_the_clock)
        with self._cut_off:
            await self.workers.play(baseline)

    async def _watch_the_clock(self) -> None:
        seconds = MAX_REAL_SECONDS if self._realtime else MAX_MOCK_SECONDS
        while True:
            await trio.sleep(seconds)
            self._give_up(f"it still waits after {seconds:,.0f} s, for what never happens")

    def _give_up(self, why: str) -> None:
        """Cancel an endless play. If that has been tried already, lift every shield."""
        if self.endless is None:
            self.endless, self._violations = why, list(self._violations)
            self._own_failures = list(self._own_failures)
            show_tasks(self.facts)
            self._cut_off.cancel()
            return
        # It is shielded for ever, and Trio has no public way to lift another task's shields.
        for task in all_tasks():
            status: Any = task._cancel_status
            while status is not None:
                status._scope.shield, status = False, status.parent


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


@contextlib.contextmanager
def collecting_between_plays() -> Iterator[None]:
    """Turn the garbage collector off, because it would run finalizers at unrepeatable steps."""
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
