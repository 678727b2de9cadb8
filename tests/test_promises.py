"""The ten promises, under generated programs and schedules; and proof that the kit can fail."""

import itertools

import attrs
import pytest
from hypothesis import given, settings
from mutants import MUTANTS
from programs import Nested, Program, Work, build_of, programs

from trioagent.testing import Fault, RaceFound, ScenarioError, Schedule, explore, schedules
from trioagent.testing._play import Play
from trioagent.testing._replayable import trace_of


@settings(max_examples=settings.default.max_examples // 2)
@given(programs(), schedules(max_faults=3))
def test_any_program_keeps_them_under_any_schedule(program, schedule):
    assert explore(build_of(program), replay=schedule).schedules == 1


@settings(max_examples=settings.default.max_examples // 6)
@given(programs(), schedules())
def test_a_schedule_replays_step_for_step(program, schedule):
    first, *rest = schedule.faults
    schedule = Schedule([attrs.evolve(first, step=first.step % 60), *rest], schedule.seed)
    plays = [
        Play(build_of(program), schedule, None, realtime=False, verbose=True) for _ in range(4)
    ]
    assert len({repr(trace_of(play)) for play in plays}) == 1


SIBLINGS = Program(
    [[Work("slow", 2, "user:a", replay=False, cleans_up=True), Work("shielded", 1, "user:a")]],
    toolset=True,
)
OVERDUE = Program([[Work("slow to unwind", 21, "a"), Work("quick", 0, "user:a")]], "refunds")
FAMILY = Program([[Nested("by hand", [[Work("slow", 2)]]), Nested("left", [[Work("slow", 2)]])]])
MONITOR = Program([[Work("slow", 3, "a", background=True)], [Work("slow", 1, "a")], ["stop"]])


@pytest.mark.parametrize("program", [SIBLINGS, OVERDUE, FAMILY, MONITOR])
def test_a_detach_or_a_crash_at_every_step(program):
    assert explore(build_of(program), faults=["cancel", "crash"], pairs=False).every_step


@pytest.mark.parametrize("fault", ["crash", "write"])
def test_the_store_fails_as_a_stray_childs_handler_is_due(fault):
    stray = Program([[Nested("left", [[Work("slow", 2)]]), Work("slow", 3)]], "refunds")
    assert explore(build_of(stray), faults=[fault], pairs=False).every_step


@pytest.mark.parametrize("trouble", ["crash", "lease", "write"])
def test_a_child_is_not_sealed_before_its_parents_abort_is_stored(trouble):
    build = build_of(Program([[Nested("AgentTool", [[Work("slow", 2)]])]]))
    for seed, gap in itertools.product(range(3), range(10)):
        schedule = Schedule([Fault("abort", 29), Fault(trouble, gap)], seed)
        assert "abort" in explore(build, replay=schedule).by_kind


# Where each mutant shows soonest, if not in SIBLINGS under all faults.
HINTS = {
    "an Abort after the Detach is stored is ignored": (SIBLINGS, ["rollback"]),
    "a stored Abort loses to the owner's ending": (SIBLINGS, ["abort"]),
    "the first reason stays, however weak": (SIBLINGS, ["detach", "abort"]),
    "a resumed call sees its sibling's shared keys": (OVERDUE, ["detach"]),
    "a later Abort does not reach the children": (FAMILY, ["detach", "abort"]),
    "a result leaves the call's child resumable": (FAMILY, ["abort"]),
    "a resumed call starts a new child": (FAMILY, ["detach"]),
    "the abort handler is not shielded": (OVERDUE, ["abort"]),
    "a tool that outlasts its grace is called cancelled": (OVERDUE, ["detach"]),
    "a receipt forgets the earlier attempts": (OVERDUE, ["cancel"]),
}


@pytest.mark.parametrize("mutant", MUTANTS, ids=lambda mutant: mutant.name)
def test_the_kit_catches_a_planted_fault(mutant):
    program, faults = HINTS.get(mutant.name, (SIBLINGS, None))
    options = {"faults": faults, "budget": 1500} if faults else {"budget": 150}
    with mutant.planted(), pytest.raises((RaceFound, ScenarioError)) as caught:
        explore(build_of(program), **options)
    # The kit cannot see into a toolset, so that is left to the program's check.
    assert ("was not closed" if "toolset" in mutant.name else f"promise {mutant.promise} (") in str(
        caught.value
    ).splitlines()[0]


def test_every_promise_has_a_mutant():
    assert {mutant.promise for mutant in MUTANTS} == set(range(1, 11))
