"""Finding out whether a scenario does the same every time, and naming what keeps it from that."""

import contextlib
import hashlib
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import trio

from .. import ModelMessage, Runner, ToolResult
from ._facts import ROOT
from ._play import Play
from ._scenario import Scenario, ScenarioError, Schedule

_OURS = os.path.dirname(os.path.dirname(__file__))
_TRIO = os.path.dirname(trio.__file__)
_STDLIB = sysconfig.get_path("stdlib")
_THREADS = {"to_thread_run_sync", "start_thread_soon", "Thread.start", "ThreadPoolExecutor.submit"}
_SOCKETS = {"socket.connect", "socket.connect_ex", "socket.bind", "socket.sendto"}
_CLOCKS = {"time", "time_ns", "monotonic", "monotonic_ns", "perf_counter", "perf_counter_ns"}
_DATES = {"datetime.now", "datetime.utcnow", "datetime.today", "date.today"}
_IDS = re.compile(r"(call|run|session)_[0-9a-f]{20,}")
_REMEDY = "put a fake in its place, or explore with realtime=True"


class _Watcher:
    """A profiler, as nothing else sees a clock being read."""

    def __init__(self) -> None:
        self.outside: str | None = None
        self.clock: str | None = None

    def __call__(self, frame: FrameType, event: str, arg: Any) -> None:
        if event == "call":
            name = frame.f_code.co_qualname
            if name in _THREADS:
                self.outside = self.outside or f"a thread{_culprit(frame)}"
            elif name in ("Popen.__init__", "_open_process"):
                self.outside = self.outside or f"a subprocess{_culprit(frame)}"
            elif name in ("wait_readable", "wait_writable", "socketpair") and _users(frame):
                self.outside = self.outside or f"a socket{_culprit(frame)}"
        elif event == "c_call":
            name = getattr(arg, "__qualname__", "")
            if name in _SOCKETS:
                self.outside = self.outside or f"a socket{_culprit(frame)}"
            elif (name in _CLOCKS or name in _DATES) and _is_users(frame):
                self.clock = self.clock or f"the wall clock{_culprit(frame)}"


def checked_baseline(build: Callable[[], Scenario], seed: int, *, realtime: bool) -> Play:
    """Play the scenario undisturbed, and raise `ScenarioError` unless it can be explored."""
    watcher = _Watcher()

    def build_then_watch() -> Scenario:
        scenario = build()
        if isinstance(scenario, Scenario):  # A bad option is an error of its own, not of the run.
            Runner(scenario.agent, **scenario.options).start(scenario.message, state=scenario.state)
        if not realtime:
            sys.setprofile(watcher)
        return scenario

    with _profiler_restored():
        first = Play(
            build_then_watch,
            Schedule(seed=seed),
            None,
            realtime=realtime,
            verbose=True,
        )
    if watcher.outside or (watcher.clock and first.endless):
        used = watcher.outside or watcher.clock
        raise ScenarioError(f"the scenario cannot be replayed, as it uses {used}: {_REMEDY}")
    _refuse_trouble(first)
    if not realtime:
        second = Play(build, Schedule(seed=seed), None, realtime=False, verbose=True)
        if _trace(first) != _trace(second):
            cause = (
                f"it uses {watcher.clock}"
                if watcher.clock
                else (
                    "it differs from one run to the next, through random numbers, or state that "
                    "`build` does not make afresh"
                )
            )
            raise ScenarioError(f"the scenario cannot be replayed, as {cause}: {_REMEDY}")
    return first


def _refuse_trouble(undisturbed: Play) -> None:
    if trouble := undisturbed.trouble:
        tail = "\n".join(undisturbed.facts.timeline[-12:])
        raise ScenarioError(
            f"the scenario fails with no fault at all, so mend that first: {trouble}\n{tail}"
        ) from undisturbed.world.error


def mark_of(undisturbed: Play) -> str:
    """Tell scenarios apart by what their root is asked and calls, which a fix leaves alone."""
    messages = [e for e in undisturbed.facts.events[ROOT] if isinstance(e, ModelMessage)]
    calls = sorted({call.name for message in messages for call in message.calls})
    scenario = undisturbed.scenario
    identity = ascii((scenario.agent.name, scenario.message, calls))
    return hashlib.sha256(identity.encode()).hexdigest()[:8]


def _trace(play: Play) -> str:
    stored = [event for events in play.facts.events.values() for event in events]
    values = [(event.value, event.state_delta) for event in stored if isinstance(event, ToolResult)]
    steps = [line[:15] for line in play.facts.timeline]
    return _IDS.sub("", repr((play.facts.step, steps, values)))


@contextlib.contextmanager
def _profiler_restored() -> Iterator[None]:
    before: Any = sys.getprofile()
    try:
        yield
    finally:
        if before is None or callable(before):
            sys.setprofile(before)
        else:  # cProfile's.
            before.enable()


def _is_users(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    in_stdlib = path.startswith((_STDLIB, "<frozen")) and "site-packages" not in path
    return not (in_stdlib or path.startswith((_OURS, _TRIO, "<attrs")))


def _users(frame: FrameType | None) -> FrameType | None:
    """Return the innermost frame of the user's in the task that is running."""
    while frame is not None and frame.f_code.co_name not in ("unrolled_run", "setup_runner"):
        if _is_users(frame):
            return frame
        frame = frame.f_back
    return None


def _culprit(frame: FrameType) -> str:
    if users := _users(frame):
        return f", in {users.f_code.co_name} at {users.f_code.co_filename}:{users.f_lineno}"
    task = trio.lowlevel.current_task().name if trio.lowlevel.in_trio_task() else ""
    return f" for the sync {task}" if task.startswith("tool ") else f", in {task or 'Trio'}"
