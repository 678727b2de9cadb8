"""The race kit's outages, freezes and clock steps; and proof that their checks can fail."""

import itertools

import pytest
import trio
from hypothesis import given, settings

from tests.support.ownership_mutants import OWNERSHIP_MUTANTS
from tests.support.programs.builder import build_of
from tests.support.programs.strategies import Nested, Program, Work, programs
from trioagent import Agent, AgentTool
from trioagent.testing import (
    Fault,
    RaceFound,
    Scenario,
    ScenarioError,
    Schedule,
    ScriptedModel,
    call,
    explore,
    schedules,
)

TROUBLES = ["outage", "freeze", "clock"]


def payment(seconds=5, **options):
    """Return the `build` of a payment that has no idempotency key."""

    def build():
        charges = []

        async def pay():
            await trio.sleep(seconds)
            charges.append(None)

        model = ScriptedModel([["Paying.", call("pay")], "paid"])
        agent = Agent("shop", model=model, tools=[pay])
        return Scenario(agent, "buy", check=lambda record: len(charges) == 1, **options)

    return build


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["write", "outage", pytest.param("clock", marks=pytest.mark.slow)])
def test_a_payment_is_made_once_with_the_fault_at_any_step(kind):
    report = explore(payment(), faults=[kind], pairs=False)
    assert report.every_step
    assert report.by_kind.keys() == {kind}


@pytest.mark.slow
def test_a_freeze_repeats_only_a_payment_that_was_made_and_not_yet_stored():
    repeated = []
    for via, step in itertools.product(["run", "taken"], range(12, 28)):
        try:
            explore(payment(), replay=Schedule([Fault("freeze", step, via)]))
        except RaceFound as race:
            repeated.append((via, race.promise, race.timeline))
    assert repeated
    for via, promise, timeline in repeated:
        assert (via, promise) == ("taken", None)
        # Either it had returned, or the step that the freeze came before was its last.
        assert "pay is cancelled" not in timeline


def test_a_worker_that_was_frozen_as_its_claim_was_stored_asks_no_model():
    for step in range(12):
        assert explore(payment(), replay=Schedule([Fault("freeze", step, "taken")])).singles == 1


def test_a_frozen_workers_run_is_aborted_only_where_aborts_are_tried():
    def possible(*faults):
        return explore(payment(), faults=faults, budget=1).possible_singles

    assert 2 * (possible("freeze", "abort") - possible("abort")) == 3 * possible("freeze")


def test_the_token_of_a_trouble_replays():
    with pytest.raises(RaceFound) as found:
        explore(payment(), faults=["freeze"], seeds=[3], budget=30)
    assert "/3/freeze.taken@" in found.value.token
    with pytest.raises(RaceFound, match="whose run is taken meanwhile"):
        explore(payment(), replay=found.value.token)


def test_an_owner_with_a_short_lease_is_back_before_a_newcomer_takes_its_run():
    for lease, step in itertools.product([0.3, 0.5, 0.7], [10, 20]):
        explore(payment(0.05, lease=lease), replay=Schedule([Fault("outage", step)]))


def test_a_run_of_days_needs_a_longer_lease():
    schedule = Schedule([Fault("clock", 14)])
    with pytest.raises(ScenarioError, match="a longer lease="):
        explore(payment(1e5), replay=schedule)
    assert explore(payment(1e5, lease=1e5), replay=schedule).by_kind == {"clock": 1}


@pytest.mark.slow
def test_a_stop_from_a_new_process_gives_a_silent_owner_its_moment():
    for via, gap in itertools.product(["store", "back"], range(4)):
        schedule = Schedule([Fault("clock", 18, via), Fault("detach", gap, "store")])
        assert explore(payment(), replay=schedule).by_kind == {"clock": 1, "detach": 1}


@pytest.mark.slow
def test_an_owner_renews_after_a_step_that_one_of_its_other_runs_has_seen():
    build = build_of(Program([[Nested("AgentTool", []), Work("slow", 21)]]))
    for step in range(20, 36, 2):
        explore(build, replay=Schedule([Fault("clock", step, "back")]))


def family():
    async def pay():
        await trio.sleep(1)

    child = Agent("kid", model=ScriptedModel([call("pay"), "x"]), tools=[pay])
    model = ScriptedModel([[call("pay"), call("kid", request="a")], "Paid."])
    agent = Agent("shop", model=model, tools=[pay, AgentTool(child)])
    return Scenario(agent, "buy", check=lambda record: record.status != "aborted")


@pytest.mark.parametrize(
    ("kind", "resumes", "ends"), [("detach", 55, 92), ("lease", 32, 93), ("crash", 49, 93)]
)
def test_a_token_of_the_first_release_takes_the_steps_that_it_took_there(kind, resumes, ends):
    with pytest.raises(RaceFound) as found:
        explore(family, replay=f"19bb49f0/1/{kind}@24/abort@45")
    lines = found.value.timeline.splitlines()
    [resumed] = [line for line in lines if "resumes the run" in line]
    assert [int(line.split()[0]) for line in (resumed, lines[-1])] == [resumes, ends]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("composed", "share"), [(False, 30), pytest.param(True, 12, marks=pytest.mark.slow)]
)
def test_any_program_keeps_the_promises_through_any_trouble(composed, share):
    kinds = [*TROUBLES, "write", "abort", "detach", "crash"]

    @settings(max_examples=settings.default.max_examples // share)
    @given(
        programs(composed=composed),
        schedules(faults=TROUBLES) | schedules(faults=kinds, max_faults=3),
    )
    def check(program, schedule):
        assert explore(build_of(program), replay=schedule).schedules == 1

    check()


@pytest.mark.slow
@pytest.mark.parametrize("kind", TROUBLES)
def test_a_trouble_in_real_time(kind):
    report = explore(family, realtime=True, replay=Schedule([Fault(kind, 30)]))
    assert report.by_kind == {kind: 1}


def test_every_mutant_still_fits_the_code():
    for _, mutant in OWNERSHIP_MUTANTS:
        with mutant.planted():
            pass


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "mutant"), OWNERSHIP_MUTANTS, ids=[mutant.name for _, mutant in OWNERSHIP_MUTANTS]
)
def test_the_kit_catches_a_planted_fault(kind, mutant):
    def build():
        scenario = payment()()
        scenario.check = None  # The kit's own checks have to see it.
        return scenario

    with mutant.planted(), pytest.raises(RaceFound) as caught:
        explore(build, faults=[kind], pairs=False)
    assert caught.value.promise == mutant.promise, caught.value
