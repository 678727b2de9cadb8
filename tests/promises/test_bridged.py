"""The promises where tools, models, hooks and runners are asyncio code."""

import sys

import attrs
import pytest
from hypothesis import given, settings

from tests.support.programs.builder import build_of
from tests.support.programs.strategies import Hook, Leaf, Nested, Program, Work, bridged_programs
from trioagent.testing import RaceFound, Schedule, explore, schedules
from trioagent.testing.races._determinism import trace_of
from trioagent.testing.races._play import Play
from trioagent_bridge.into_asyncio._crossing import Crossing

pytestmark = pytest.mark.skipif(sys.version_info >= (3, 14), reason="it needs trio-asyncio")


@pytest.fixture(autouse=True)
def _on_trios_clock(monkeypatch):
    monkeypatch.setenv("TRIOAGENT_ASYNCIO_LOOP", "trio-asyncio")


@pytest.mark.parametrize("share", [30, pytest.param(8, marks=pytest.mark.slow)])
def test_any_bridged_program_keeps_them_under_any_schedule(share):
    @settings(max_examples=settings.default.max_examples // share)
    @given(bridged_programs(), schedules(max_faults=3))
    def check(program, schedule):
        assert explore(build_of(program), replay=schedule).schedules == 1

    check()


@pytest.mark.slow
def test_a_bridged_schedule_replays_step_for_step():
    @settings(max_examples=settings.default.max_examples // 15)
    @given(bridged_programs(), schedules())
    def check(program, schedule):
        first, *rest = schedule.faults
        schedule = Schedule([attrs.evolve(first, step=first.step % 120), *rest], schedule.seed)
        build = build_of(program)
        plays = [Play(build, schedule, None, realtime=False, verbose=True) for _ in range(3)]
        assert len({repr(trace_of(play)) for play in plays}) == 1

    check()


def work(*args, **options):
    return Work(*args, bridged=True, **options)


TOOLS = [[work("shielded", 1, "a", cleans_up=True), work("slow to unwind", 21)]]
HOOK = Hook("after_tool", None, 1, "a", bridged=True)
EVERYTHING = Leaf([[Nested("by hand", TOOLS, bridged=True)]], hooks=(HOOK,), bridged="stream")


@pytest.mark.long
@pytest.mark.parametrize(("bridge", "fault"), [("direct", "crash"), ("queued", "cancel")])
def test_a_bridged_program_is_resumable_at_every_step(bridge, fault):
    build = build_of(Program(EVERYTHING, toolset=True, bridge=bridge))
    assert explore(build, faults=[fault], pairs=False).every_step


def drop_a_late_result(result):
    def planted(self, interruption=None):
        if interruption:
            raise interruption
        return result(self)

    return planted


def never_wait(unwind):
    async def planted(self, *, cancel_after_grace=False):
        self.cancel()

    return planted


@pytest.mark.slow
@pytest.mark.parametrize(
    ("promise", "method", "plant"),
    [
        (2, "result", drop_a_late_result),
        (6, "_cancel", lambda cancel: lambda self, reason: cancel(self, None)),
        (10, "unwind", never_wait),
    ],
)
def test_the_kit_catches_a_fault_planted_in_the_bridge(promise, method, plant, monkeypatch):
    monkeypatch.setattr(Crossing, method, plant(getattr(Crossing, method)))
    build = build_of(Program([[work("shielded", 1)]], bridge="direct"))
    with pytest.raises(RaceFound) as caught:
        explore(build, faults=["detach"], pairs=False)
    assert caught.value.promise == promise
