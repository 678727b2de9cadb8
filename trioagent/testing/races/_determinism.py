"""Finds out whether a scenario does the same every time, and names what keeps it from that.

Shrinking and replay both depend on it, so a scenario is checked before any fault is tried.
"""

import contextlib
import hashlib
import random
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import trio

from ... import ModelMessage, Runner
from ._facts import ROOT
from ._play import Play
from ._scenario import Scenario, ScenarioError
from ._schedule import Schedule
from ._timeline import is_user_code

_THREADS = {"to_thread_run_sync", "start_thread_soon", "Thread.start", "ThreadPoolExecutor.submit"}
_SOCKETS = {"socket.connect", "socket.connect_ex", "socket.bind", "socket.sendto"}
_CLOCKS = {"time", "time_ns", "monotonic", "monotonic_ns", "perf_counter", "perf_counter_ns"}
_DATES = {"datetime.now", "datetime.utcnow", "datetime.today", "date.today"}
_DIFFERS = "it differs from one run to the next, by chance or by state that `build` does not renew"
_REMEDY = "put a fake in its place, or explore with realtime=True"


class _OutsideDetector:
    """Notes the first use of a thread, process, socket or clock.

    It is a profiler function, because nothing else sees a clock being read.
    """

    def __init__(self) -> None:
        self.outside: str | None = None
        self.clock: str | None = None

    def __call__(self, frame: FrameType, event: str, arg: Any) -> None:
        if event == "call":
            name = frame.f_code.co_qualname
            if name in _THREADS:
                self.outside = self.outside or f"a thread{_origin(frame)}"
            elif name in ("Popen.__init__", "_open_process"):
                self.outside = self.outside or f"a subprocess{_origin(frame)}"
            elif name in ("wait_readable", "wait_writable", "socketpair") and _innermost_user_frame(
                frame
            ):
                self.outside = self.outside or f"a socket{_origin(frame)}"
        elif event == "c_call":
            name = getattr(arg, "__qualname__", "")
            if name in _SOCKETS:
                self.outside = self.outside or f"a socket{_origin(frame)}"
            elif (name in _CLOCKS or name in _DATES) and is_user_code(frame):
                self.clock = self.clock or f"the wall clock{_origin(frame)}"


def watched_play(
    build: Callable[[], Scenario], schedule: Schedule, baseline: Play | None
) -> tuple[Play, str | None]:
    """Play a schedule, and say where it read a clock. Raise if it reaches outside Trio."""
    detector = _OutsideDetector()

    @contextlib.contextmanager
    def watching(scenario: Scenario) -> Iterator[None]:
        before, random_state = sys.getprofile(), random.getstate()
        sys.setprofile(detector)
        try:
            yield
        finally:
            # cProfile's profiler is an object, which only its own `enable` can put back.
            getattr(before, "enable", lambda: sys.setprofile(before))()
        if random.getstate() != random_state:
            detector.outside = detector.outside or "the `random` module"

    play = Play(build, schedule, baseline, realtime=False, verbose=True, around=watching)
    if used := detector.outside or (play.endless and detector.clock):
        raise ScenarioError(f"the scenario cannot be replayed, as it uses {used}: {_REMEDY}")
    return play, detector.clock


def checked_baseline(
    build: Callable[[], Scenario], seed: int, *, realtime: bool
) -> tuple[Play, str | None]:
    """Play the scenario undisturbed, and raise `ScenarioError` unless it can be explored."""

    def build_and_check() -> Scenario:
        scenario = build()
        if isinstance(scenario, Scenario):  # A bad option is an error of its own, not of the run.
            Runner(scenario.agent, **scenario.options).start(scenario.message, state=scenario.state)
        return scenario

    schedule, clock = Schedule(seed=seed), None
    if realtime:
        first = Play(build_and_check, schedule, None, realtime=True)
    else:
        first, clock = watched_play(build_and_check, schedule, None)
    if first.failure is not None:
        tail = "\n".join(first.facts.timeline[-12:])
        raise ScenarioError(
            f"the scenario fails with no fault at all, so mend that first: "
            f"{first.failure.text}\n{tail}"
        ) from first.failure.cause
    if realtime:
        return first, None
    second = Play(build, schedule, None, realtime=False, verbose=True)
    if trace_of(first) != trace_of(second) or first.outcome != second.outcome:
        cause = f"it uses {clock}" if clock else _DIFFERS
        only_values = trace_of(first) == trace_of(second)
        remedy = _REMEDY + "; as only its values differ, pass same_outcome=False" * only_values
        raise ScenarioError(f"the scenario cannot be replayed, as {cause}: {remedy}")
    return first, clock


def fingerprint_of(undisturbed: Play) -> str:
    """Tell scenarios apart by what their root is asked and calls, which a fix leaves alone."""
    messages = [e for e in undisturbed.facts.events[ROOT] if isinstance(e, ModelMessage)]
    calls = sorted({call.name for message in messages for call in message.calls})
    scenario = undisturbed.scenario
    identity = ascii((scenario.agent.name, scenario.message, calls))
    return hashlib.sha256(identity.encode()).hexdigest()[:8]


def trace_of(play: Play) -> object:
    """Return the course of a verbose play: the steps and times at which things happened."""
    return play.facts.step, [line[:15] for line in play.facts.timeline]


def _innermost_user_frame(frame: FrameType | None) -> FrameType | None:
    """Return the innermost frame of the user's in the task that is running."""
    while frame is not None and frame.f_code.co_name not in ("unrolled_run", "setup_runner"):
        if is_user_code(frame):
            return frame
        frame = frame.f_back
    return None


def _origin(frame: FrameType) -> str:
    if users := _innermost_user_frame(frame):
        return f", in {users.f_code.co_name} at {users.f_code.co_filename}:{users.f_lineno}"
    task = trio.lowlevel.current_task().name if trio.lowlevel.in_trio_task() else ""
    return f" for the sync {task}" if task.startswith("tool ") else f", in {task or 'Trio'}"
