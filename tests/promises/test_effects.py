"""The promises under generated programs with effects and waits; and proof that the kit can fail."""

import contextlib
import itertools

import attrs
import pytest
import trio
import trio.testing
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.effect_mutants import EFFECT_MUTANTS
from tests.support.programs.effects.builder import build_of
from tests.support.programs.effects.strategies import (
    Ask,
    Child,
    Deal,
    Flow,
    Make,
    Nap,
    Plan,
    Race,
    Take,
    Team,
    Together,
    Within,
    plans,
)
from trioagent import BadAnswer, RunBusy, Runner
from trioagent.testing import (
    NO_ANSWER,
    Fault,
    RaceFound,
    ScenarioError,
    Schedule,
    explore,
    schedules,
)
from trioagent.testing.races._determinism import trace_of
from trioagent.testing.races._facts import Facts
from trioagent.testing.races._play import Play
from trioagent.testing.races._schedule import TROUBLES, WORKER_KINDS

# The programs have a service of their own, so the faults of the kit's stand-in are left out.
FAULTS = [*WORKER_KINDS, "fail_check", "fail_undo", "answer", "expire"]


@pytest.mark.parametrize("share", [25, pytest.param(3, marks=pytest.mark.long)])
def test_any_program_keeps_them_under_any_schedule(share):
    @settings(max_examples=settings.default.max_examples // share)
    @given(plans(), schedules(faults=FAULTS, max_faults=3))
    def check(plan, schedule):
        assert explore(build_of(plan), replay=schedule).schedules == 1

    check()


@pytest.mark.slow
def test_any_program_keeps_them_through_any_trouble():
    @settings(max_examples=settings.default.max_examples // 10)
    @given(plans(), schedules(faults=[*TROUBLES, "abort", "crash"]))
    def check(plan, schedule):
        assert explore(build_of(plan, lands_late=False), replay=schedule).schedules == 1

    check()


@pytest.mark.slow
def test_a_schedule_replays_step_for_step():
    @settings(max_examples=settings.default.max_examples // 10)
    @given(plans(), schedules(faults=FAULTS))
    def check(plan, schedule):
        first, *rest = schedule.faults
        schedule = Schedule([attrs.evolve(first, step=first.step % 120), *rest], schedule.seed)
        build = build_of(plan)
        plays = [Play(build, schedule, None, realtime=False, verbose=True) for _ in range(3)]
        assert len({repr(trace_of(play)) for play in plays}) == 1

    check()


async def run_beside_a_worker(scenario, pause):
    """Run a scenario as a user would. Return its record and session, once it has ended."""

    async def take(block):
        with contextlib.suppress(RunBusy, scenario.resume_on):
            async with block as run:
                await run.wait()

    async with Runner(scenario.agent, **scenario.options) as runner, trio.open_nursery() as nursery:
        nursery.start_soon(runner.work)
        nursery.start_soon(take, runner.start("go", run_id="run", session="s"))
        with trio.fail_after(3600):
            while True:
                await trio.sleep(pause)
                record = await runner.get("run")
                if record.status == "failed":
                    nursery.start_soon(take, runner.resume("run"))
                for question in record.questions:
                    if (answer := scenario.answer(question)) is not NO_ANSWER:
                        with contextlib.suppress(BadAnswer):  # It has just expired.
                            await runner.answer("run", {question.id: answer})
                if record.status == "completed" and not await runner.runs(undo_due=True):
                    break
        session = await runner.session("s")
        nursery.cancel_scope.cancel()
    return record, session


@pytest.mark.parametrize("share", [15, pytest.param(1, marks=pytest.mark.long)])
def test_a_worker_takes_any_program_to_its_end(share):
    @settings(max_examples=settings.default.max_examples // share)
    @given(plans(), st.sampled_from([0.5, 1, 2, 7]))
    def check(plan, pause):
        scenario, clock = build_of(plan)(), trio.testing.MockClock(autojump_threshold=0)
        scenario.check(*trio.run(run_beside_a_worker, scenario, pause, clock=clock))

    check()


FAILS = [Make(), "fail"]
# Each has shown a fault in the runtime, under the fault that stands beside it.
FOUND = {
    "a rescued call is aborted as it undoes": (
        Plan([[Deal(FAILS, rescued=True)]], undo_seconds=1),
        "abort",
    ),
    "a step times out as its call undoes": (
        Plan(Flow([Take([[Deal(FAILS)]], timeout=0.5, on_error="return")]), undo_seconds=1),
        "handover",
    ),
    "a step times out as its end is being stored": (
        Plan(Flow([Take([], timeout=4.5, on_error="return")])),
        "outage",
    ),
    "a call times out as its child is being claimed": (
        Plan([[Deal([Nap(1, stored=False), Child([])], timeout=4.5)]]),
        "outage",
    ),
    "a Rollback comes as the run completes": (Plan(Flow([Make()])), "rollback"),
    "an answer wakes a branch": (
        Plan(Team("Parallel", [[[Deal([Ask()])]], [[Make(seconds=1)]]])),
        "answer",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FOUND)
def test_a_program_that_has_shown_a_fault(name):
    plan, fault = FOUND[name]
    assert explore(build_of(plan), faults=[fault], pairs=False).every_step


@pytest.mark.slow
@pytest.mark.parametrize(
    "acts",
    [
        [Within([Make(timeout=3, seconds=2), Nap(1)], 0.5), Nap(6)],
        [Race([Nap(2), Ask("never", 60, caught=True)]), Nap(6)],
        [Together([[Child([[Deal([Nap(6), Make()])]])], [Make(seconds=2), "keep"]]), "fail"],
    ],
    ids=["a deadline of its own", "a race", "a nested run beside a keep"],
)
def test_a_tool_that_rests_is_resumable_at_every_step(acts):
    assert explore(build_of(Plan([[Deal(acts)]])), faults=["crash"], pairs=False).every_step


@pytest.mark.slow
def test_an_undo_that_has_failed_is_tried_again_wherever_its_undoer_dies():
    build = build_of(Plan([[Deal([Make(), Make(), "fail"])]]))
    fails = Fault("fail_undo", 0)
    for step in range(explore(build, replay=Schedule([fails])).steps):
        assert explore(build, replay=Schedule([fails, Fault("crash", step)])).schedules == 1


def test_every_mutant_still_fits_the_code():
    for case in EFFECT_MUTANTS:
        with case.mutant.planted():
            pass


def first_line_of_failure(case, build):
    with case.mutant.planted(), pytest.raises((RaceFound, ScenarioError)) as caught:
        if case.sends_message:
            for step, seed in itertools.product(range(40, 70, 5), range(2)):
                explore(build, replay=Schedule([Fault(case.faults[0], step, "message")], seed))
        else:
            explore(build, faults=case.faults, budget=200)
    return str(caught.value).splitlines()[0]


@pytest.mark.slow
@pytest.mark.parametrize("case", EFFECT_MUTANTS, ids=lambda case: case.mutant.name)
@pytest.mark.usefixtures("_first_failure")
def test_the_kit_catches_a_planted_fault(case):
    build = build_of(case.plan, with_oracle=False)
    assert f"promise {case.mutant.promise} (" in first_line_of_failure(case, build)


# By a mutant's name, what the world outside shows of it.
SHOWS_OUTSIDE = {
    "an effect that was cut off is repeated without its check": "has happened 2 times",
    "NOT_DONE counts while a request may be on its way": "has happened 2 times",
    "a failed call keeps the effects of its nested run": "should have been undone",
    "a failed step keeps its effects": "should have been undone",
    "an undo counts while a request may be on its way": "should have been undone",
    "an Abort undoes what was kept": "should stand",
    "a new message undoes the calls that have finished": "should stand",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SHOWS_OUTSIDE)
@pytest.mark.usefixtures("_first_failure")
def test_the_oracle_catches_a_planted_fault_without_the_kits_checks(name, monkeypatch):
    monkeypatch.setattr(Facts, "broken", lambda *args: None)
    [case] = [case for case in EFFECT_MUTANTS if case.mutant.name == name]
    assert SHOWS_OUTSIDE[name] in first_line_of_failure(case, build_of(case.plan))
