"""The promises, under generated programs and schedules; and proof that the kit can fail."""

import itertools

import attrs
import pytest
from hypothesis import given, settings

from tests.support.basics import scripted, stop_in
from tests.support.effect_mutants import EFFECT_MUTANTS
from tests.support.mutants import COMPOSED_MUTANTS, MUTANTS
from tests.support.programs.builder import build_of
from tests.support.programs.strategies import Group, Hook, Leaf, Nested, Program, Work, programs
from trioagent import Handover, Runner
from trioagent.testing import Fault, RaceFound, ScenarioError, Schedule, explore, schedules
from trioagent.testing.races._determinism import trace_of
from trioagent.testing.races._play import Play


@pytest.mark.parametrize(
    ("composed", "share"),
    [
        (False, 15),
        pytest.param(False, 3, marks=pytest.mark.slow),
        pytest.param(True, 8, marks=pytest.mark.slow),
        pytest.param(True, 2, marks=pytest.mark.long),
    ],
)
def test_any_program_keeps_them_under_any_schedule(composed, share):
    @settings(max_examples=settings.default.max_examples // share)
    @given(programs(composed=composed), schedules(max_faults=3))
    def check(program, schedule):
        assert explore(build_of(program), replay=schedule).schedules == 1

    check()


@pytest.mark.slow
@pytest.mark.parametrize("composed", [False, True])
def test_a_schedule_replays_step_for_step(composed):
    @settings(max_examples=settings.default.max_examples // 6)
    @given(programs(composed=composed), schedules())
    def check(program, schedule):
        first, *rest = schedule.faults
        schedule = Schedule([attrs.evolve(first, step=first.step % 60), *rest], schedule.seed)
        plays = [
            Play(build_of(program), schedule, None, realtime=False, verbose=True) for _ in range(4)
        ]
        assert len({repr(trace_of(play)) for play in plays}) == 1

    check()


SIBLINGS = Program(
    [[Work("slow", 2, "user:a", replay=False, cleans_up=True), Work("shielded", 1, "user:a")]],
    toolset=True,
)
OVERDUE = Program([[Work("slow to unwind", 21, "a"), Work("quick", 0, "user:a")]], "refunds")
FAMILY = Program([[Nested("by hand", [[Work("slow", 2)]]), Nested("left", [[Work("slow", 2)]])]])
MONITOR = Program([[Work("slow", 3, "a", background=True)], [Work("slow", 1, "a")], ["stop"]])


@pytest.mark.slow
@pytest.mark.parametrize("program", [SIBLINGS, OVERDUE, FAMILY, MONITOR])
def test_a_detach_or_a_crash_at_every_step(program):
    assert explore(build_of(program), faults=["cancel", "crash"], pairs=False).every_step


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["crash", "write"])
def test_the_store_fails_as_a_stray_childs_handler_is_due(fault):
    stray = Program([[Nested("left", [[Work("slow", 2)]]), Work("slow", 3)]], "refunds")
    assert explore(build_of(stray), faults=[fault], pairs=False).every_step


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["crash", "lease", "write"])
def test_a_child_is_not_sealed_before_its_parents_abort_is_stored(trouble):
    build = build_of(Program([[Nested("AgentTool", [[Work("slow", 2)]])]]))
    for seed, gap in itertools.product(range(3), range(10)):
        schedule = Schedule([Fault("abort", 29), Fault(trouble, gap)], seed)
        assert "abort" in explore(build, replay=schedule).by_kind


@pytest.mark.slow
def test_a_rollback_lands_as_a_block_seals_a_late_abort():
    build = build_of(Program([[Work("quick", 0, asks="yes")]]))
    for step, gap in itertools.product(range(20, 36), range(4, 10)):
        schedule = Schedule([Fault("abort", step, "scope"), Fault("rollback", gap)], 0)
        assert "abort" in explore(build, replay=schedule).by_kind


@pytest.mark.slow
@pytest.mark.parametrize("stop", [None, "abort", "rollback"])
def test_a_crash_and_then_a_new_message(stop):
    build = build_of(Program([[Work("slow", 1, "a"), Work("quick", 0, "user:a")]], "refunds"))
    for step in range(0, 48, 2):
        faults = [Fault(stop, 20)] if stop else []
        faults.append(Fault("crash", step // 2 if stop else step, "message"))
        assert "crash" in explore(build, replay=Schedule(faults)).by_kind


async def test_a_run_that_cannot_be_recovered_is_logged_once(store, agent, gate, caplog):
    async with Runner(agent, store=store) as runner:
        await stop_in(runner, gate, Handover())
    async with Runner(scripted("it has no tools"), store=store) as runner:
        assert [await runner.recover() for _ in range(3)] == [[]] * 3
    assert caplog.text.count("could not recover run") == 1


# Where each mutant shows soonest, if not in SIBLINGS under all faults.
HINTS = {
    "a new run sees the turn of a dead owner's Rollback": (OVERDUE, ["abort", "rollback", "crash"]),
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


# Until its schedule has been shrunk, this one breaks another promise first.
NEEDS_SHRINKING = "the first reason stays, however weak"
FOUND_LATE = (
    "a new run sees the turn of a dead owner's Rollback",
    "a later Abort does not reach the children",
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "mutant",
    [pytest.param(each, marks=[pytest.mark.long] * (each.name in FOUND_LATE)) for each in MUTANTS],
    ids=lambda mutant: mutant.name,
)
def test_the_kit_catches_a_planted_fault(mutant, request):
    if mutant.name != NEEDS_SHRINKING:
        request.getfixturevalue("_first_failure")
    program, faults = HINTS.get(mutant.name, (SIBLINGS, None))
    options = {"faults": faults, "budget": 1500} if faults else {"budget": 150}
    with mutant.planted(), pytest.raises((RaceFound, ScenarioError)) as caught:
        explore(build_of(program), **options)
    # The kit cannot see into a toolset, so that is left to the program's check.
    assert ("was not closed" if "toolset" in mutant.name else f"promise {mutant.promise} (") in str(
        caught.value
    ).splitlines()[0]


def asks(kind, **options):
    return Work(asks=kind, **options)


ADDS = [[Work("slow", 1, "a")]]
QUESTIONS = Program([[asks("yes"), asks("no")], [asks("result", key="a")]])
DEEP = Program([[Nested("AgentTool", [[Nested("by hand", [[asks("both"), asks("input")]])]])]])
FAN = Program(
    Group("Loop", [Group("Parallel", [[[Work(key="a")], *ADDS], ADDS, []])]),
    cap=1,
)
FLOW = Program(Group("Workflow", [Leaf(ADDS, output_key="b"), Leaf([], then=Leaf([]))]))
LONG = Program(Leaf(ADDS * 2, misfits=1, keep=1, flaky="fallback"))
TYPED = Program(Leaf([], misfits=2))
SPENDS = Program([[Nested("AgentTool", ADDS)], *ADDS * 2], "refunds", max_tokens=35)
HOOKED = Program(
    Leaf(
        [[Work("slow", 1, "a", cleans_up=True), asks("input", replay=False)]],
        hooks=(Hook("before_tool", None, 1, "a"), Hook("after_tool", "replace", 21, "a")),
    ),
    hooks=(Hook("before_agent", "raise", 1, "a"), Hook("after_model", None, 1, "user:a")),
)
REFUSES = Program(
    Group(
        "Sequential",
        [
            Leaf(ADDS, hooks=(Hook(when, does),))
            for when in ("before_tool", "after_tool")
            for does in ("refuse", "raise")
        ],
    )
)
COMPOSED = {
    "questions": QUESTIONS,
    "deep": DEEP,
    "fan": FAN,
    "flow": FLOW,
    "long": LONG,
    "spends": SPENDS,
    "hooked": HOOKED,
    "refuses": REFUSES,
}


@pytest.mark.long
@pytest.mark.parametrize("name", COMPOSED)
def test_a_composed_program_is_resumable_at_every_step(name):
    assert explore(build_of(COMPOSED[name]), faults=["cancel", "crash"], pairs=False).every_step


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPOSED)
def test_a_composed_program_is_resumable_at_a_sample_of_its_steps(name):
    assert explore(build_of(COMPOSED[name]), faults=["cancel", "crash"], budget=60).schedules == 60


def test_the_error_of_a_hook_is_told_from_that_of_its_tool():
    explore(build_of(REFUSES), budget=1)


@pytest.mark.slow
def test_an_abort_from_afar_finds_a_run_over_its_budget():
    program = Program([[Work("slow", 3)]], "refunds", max_seconds=2.5)
    assert explore(build_of(program), faults=["abort"], pairs=False).every_step


# By a word of each mutant's name, the program in which it shows.
SHOWS_IN = {
    "child": DEEP,
    "nested": DEEP,
    "branch": FAN,
    "step": FLOW,
    "workflow": FLOW,
    "summary": LONG,
    "corrections": TYPED,
    "tokens": SPENDS,
    "hook": HOOKED,
}


@pytest.mark.slow
@pytest.mark.parametrize("mutant", COMPOSED_MUTANTS, ids=lambda mutant: mutant.name)
@pytest.mark.usefixtures("_first_failure")
def test_the_kit_catches_a_fault_planted_in_composition_or_questions(mutant):
    program = next((SHOWS_IN[word] for word in SHOWS_IN if word in mutant.name), QUESTIONS)
    with mutant.planted(), pytest.raises((RaceFound, ScenarioError)) as caught:
        explore(build_of(program), faults=["detach"], budget=150)
    # A workflow that takes another way is stopped by the runtime itself.
    says = "RunIncompatible" if "workflow" in mutant.name else f"promise {mutant.promise} ("
    assert says in str(caught.value).splitlines()[0]


def test_every_mutant_still_fits_the_code():
    for mutant in [*MUTANTS, *COMPOSED_MUTANTS]:
        with mutant.planted():
            pass


def test_every_promise_has_a_mutant():
    mutants = [*MUTANTS, *(case.mutant for case in EFFECT_MUTANTS)]
    assert {mutant.promise for mutant in mutants} == set(range(1, 14))
