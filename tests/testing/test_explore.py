"""The race kit as its users meet it."""

import contextlib
import datetime
import math
import random
import socket
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import attrs
import pytest
import trio
from hypothesis import given, settings

from tests.support.basics import Gate, scripted, stop_in
from trioagent import (
    Abort,
    AgentTool,
    Deferred,
    Detach,
    Hooks,
    Loop,
    ModelError,
    OverBudget,
    Runner,
    StopScope,
    StoreError,
    ToolContext,
    cleanup,
    current_stop_reason,
    stop_after,
    tool,
)
from trioagent.testing import (
    Fault,
    RaceFound,
    Scenario,
    ScenarioError,
    Schedule,
    audit,
    call,
    explore,
    reasons,
    schedules,
)


def checkout(keyed=False):
    ledger = {}

    async def charge(ctx: ToolContext):
        ledger[ctx.call_id if keyed else len(ledger)] = 5
        await trio.sleep(1)
        return ctx.call_id

    def check(record):
        assert len(ledger) <= 1, "charged twice"

    return Scenario(scripted(call("charge"), "done", tools=[charge]), "buy", check=check)


def safe_checkout():
    return checkout(keyed=True)


def around(function, **options):
    tools = [tool(function, name="it")]
    return lambda: Scenario(scripted(call("it"), "done", tools=tools), "go", **options)


@pytest.mark.slow
def test_a_race_comes_with_its_simplest_schedule_and_replays_anywhere():
    with pytest.raises(
        RaceFound, match="the check failed: AssertionError: charged twice"
    ) as caught:
        explore(checkout, budget=60)
    race = caught.value
    [fault] = race.schedule.faults
    assert (fault.via, race.promise, type(race.__cause__)) == ("run", None, AssertionError)
    for told in ("tool charge is in charge, at test_explore.py:", "lands on worker 1", "attempt 2"):
        assert told in race.timeline
    assert race.token in str(race)
    explore(checkout, replay=Schedule([Fault(fault.kind, fault.step - 1)]))
    explore(safe_checkout, replay=race.token)
    with pytest.raises(ValueError, match="no longer lands"):
        explore(checkout, replay=race.token + "000")

    program = (
        "import test_explore as t\n"
        f"try: t.explore(t.checkout, replay={race.token!r})\n"
        "except t.RaceFound as race: print(race.timeline)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parent)
    steps = [[line[:15] for line in text.splitlines()] for text in (output.decode(), race.timeline)]
    assert steps[0] == steps[1]


@pytest.mark.slow
def test_the_report_says_what_was_covered():
    built = []

    def build():
        built.append(None)
        return safe_checkout()

    whole = explore(build, faults=["crash", "leave"], seeds=[3, 4])
    assert (whole.every_step, whole.seeds) == (True, (3, 4))
    assert whole.singles == whole.possible_singles >= 4 * (whole.steps - 3)
    assert whole.schedules == 2 + whole.singles + whole.pairs == len(built) - 1
    assert whole.by_kind.keys() == {"crash", "leave"}
    assert "at every step" in str(whole)

    sample = explore(build, budget=20)
    assert (sample.schedules, sample.every_step, sample.pairs) == (20, False, 4)
    assert f"a sample of 15 of the {sample.possible_singles} single faults" in str(sample)
    assert explore(build, budget=20, pairs=False).pairs == 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["detach", "handover", "cancel", "leave", "lease", "crash"])
def test_each_fault_that_leaves_a_run_resumable_finds_the_double_charge(kind):
    with pytest.raises(RaceFound, match="charged twice") as caught:
        explore(checkout, faults=[kind])
    assert [fault.kind for fault in caught.value.schedule.faults] == [kind]


def test_a_write_that_fails_charges_nobody_twice():
    assert explore(checkout, faults=["write"], pairs=False).by_kind["write"] > 0


@pytest.mark.parametrize(("kind", "status"), [("abort", "aborted"), ("rollback", "rolled_back")])
def test_the_check_gets_the_final_record(kind, status):
    async def check(record):
        statuses.add(record.status)

    statuses = set()
    explore(around(trio.lowlevel.checkpoint, check=check), faults=[kind], budget=40)
    assert statuses == {"completed", status}


def test_a_new_message_ends_the_run_and_is_kept_from_the_scenario():
    def build():
        async def charge(ctx: ToolContext):
            charges.append(ctx.attempt)
            await trio.sleep(1)

        def check(record, session):
            assert {event.run_id for event in session.events} == {record.id}
            ends.append((record.status, list(charges), list(handled), session.state))

        def handler(state, ctx):
            handled.append(ctx.deps)
            return {"refunded": True}

        charges, handled = [], []
        return around(charge, check=check, on_abort=handler, deps="db")()

    ends = []
    report = explore(build, replay=Schedule([Fault("crash", 13, "message")]))
    assert ends[-1] == ("aborted", [1], ["db"], {"refunded": True})
    assert report.by_kind == {"crash": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "sends"),
    [
        ({"faults": ["abort", "crash"]}, True),
        ({"faults": ["abort", "crash"], "pairs": False}, False),
        ({"faults": ["rollback", "crash"]}, False),
    ],
)
def test_a_new_message_comes_only_where_the_check_expects_an_abort(options, sends):
    def check(record):
        said.add(record.reason and record.reason.message)

    said = set()
    report = explore(around(trio.lowlevel.checkpoint, check=check), budget=100, **options)
    assert ("a new message came in its session" in said) == sends
    assert (report.schedules, report.by_kind.keys()) == (100, set(options["faults"]))


@pytest.mark.parametrize(
    ("options", "sends"), [({}, True), ({"max_faults": 1}, False), ({"faults": ["crash"]}, False)]
)
def test_drawn_schedules_have_new_messages_on_the_same_terms(options, sends):
    @settings(max_examples=30)
    @given(schedules(**options))
    def note(schedule):
        vias.update(fault.via for fault in schedule.faults)

    vias = set()
    note()
    assert ("message" in vias) == sends


@pytest.mark.slow
def test_some_races_take_two_faults():
    def build():
        async def flaky(ctx: ToolContext):
            attempts.append(ctx.attempt)
            await trio.sleep(1)

        def check(record):
            assert len(attempts) < 3

        attempts = []
        return around(flaky, check=check)()

    assert explore(build, faults=["cancel"], pairs=False).every_step
    with pytest.raises(RaceFound) as caught:
        explore(build, faults=["cancel"], budget=200)
    assert len(caught.value.schedule.faults) == 2


def test_a_scenario_takes_options_deps_and_state():
    async def look(ctx: ToolContext):
        seen.add((ctx.deps, ctx.state["n"]))

    def handler(state, ctx):
        seen.add(ctx.deps)

    seen = set()
    build = around(look, deps="db", state={"n": 1}, plain_cancel=Abort, on_abort=handler)
    explore(build, faults=["cancel"])
    assert seen == {("db", 1), "db"}


def test_a_tool_that_hides_its_childs_stop_breaks_a_promise():
    async def ask():
        with contextlib.suppress(trio.Cancelled):
            async with Runner(scripted("a long answer")) as runner:
                return (await runner.run("help")).text
        return "nothing"

    with pytest.raises(RaceFound, match="with its child cut off") as caught:
        explore(around(ask), faults=["detach"])
    assert caught.value.promise == 6


@pytest.mark.slow
def test_a_resume_must_end_as_the_undisturbed_run_does():
    async def create(ctx: ToolContext):
        if ctx.attempt > 1:
            raise FileExistsError
        await trio.sleep(1)
        ctx.state["made"] = True
        return {2: "feb", 10: "oct"}

    with pytest.raises(RaceFound, match="the result of it is TOOL_ERROR, where undisturbed"):
        explore(around(create), faults=["detach"])
    assert explore(around(create, same_outcome=False), faults=["cancel"]).every_step
    with pytest.raises(RaceFound, match="the check failed"):
        explore(
            around(create, check=lambda record, session: "made" in session.state), faults=["detach"]
        )


async def defers():
    return Deferred()


@pytest.mark.slow
def test_each_question_is_answered_once_whatever_befalls_the_answer():
    def build():
        def answer(question):
            asked.append(question.args["n"])
            return question.args["n"] == 1

        async def pay(n: int):
            paid.add(n)

        def check(record):
            assert (asked, paid) == ([0, 1], {1})

        asked, paid = [], set()
        calls = [call("pay", n=0), call("pay", n=1)]
        agent = scripted(calls, "done", tools=[tool(pay, confirm=True)])
        return Scenario(agent, "go", answer=answer, check=check)

    assert explore(build, faults=["crash"], pairs=False).every_step


def test_questions_do_not_count_against_the_limit_on_workers():
    async def count(ctx: ToolContext):
        return "enough" if ctx.answer == 20 else Deferred(ctx.answer or 0, call_again=True)

    explore(around(count, answer=lambda question: question.details + 1), budget=1)


def test_a_run_that_is_over_its_budget_is_checked_as_it_is():
    def build():
        async def nap():
            await trio.sleep(1)

        def check(record):
            assert (record.status, type(record.reason)) == ("detached", OverBudget)

        agent = Loop("for_ever", [scripted(call("nap"), tools=[nap])])
        return Scenario(agent, "go", check=check, max_seconds=2.5)

    explore(build, faults=["detach", "crash"], budget=15)


def test_a_failure_that_is_expected_is_resumed():
    def build(**options):
        def instruction(ctx):
            if failures:
                raise failures.pop()
            return ""

        failures = [ModelError("down")]
        return Scenario(scripted("done", instruction=instruction), "go", **options)

    explore(lambda: build(resume_on=ModelError), budget=10)
    with pytest.raises(ScenarioError, match="the run failed: ModelError"):
        explore(lambda: build(resume_on=OSError))


@pytest.mark.parametrize(
    ("hook", "says"),
    [("before_model", "the model of agent is shown"), ("after_agent", "answer is")],
)
def test_a_resume_must_show_the_model_the_same_and_answer_the_same(hook, says):
    def build():
        async def counts(ctx, given):
            seen.append(None)
            await trio.sleep(1)
            count = str(len(seen))
            return count if hook == "after_agent" else attrs.evolve(given, instruction=count)

        seen = []
        return Scenario(scripted("done", hooks=Hooks(**{hook: counts})), "go")

    with pytest.raises(RaceFound, match=f"{says}.*'2', where undisturbed .*'1'"):
        explore(build, faults=["cancel"])


def test_the_report_names_a_tool_that_never_ran():
    async def charge(cents: int): ...

    assert "Mind that it gets INVALID_ARGUMENTS" in str(explore(around(charge), budget=2))


def test_a_child_under_a_deadline_replays():
    async def ask():
        with stop_after(1, Abort()):
            async with Runner(scripted(call("gate"), tools=[Gate().tool])) as runner:
                await runner.run("go")

    assert [explore(around(ask), budget=1).schedules for _ in range(10)] == [1] * 10


def test_a_hang_that_only_a_fault_brings_on_is_a_race():
    def build():
        lock = trio.Semaphore(1)

        async def work():
            await lock.acquire()
            await trio.sleep(1)
            lock.release()

        return around(work)()

    with pytest.raises(RaceFound, match="the run never ends") as caught:
        explore(build, faults=["detach"])
    assert "tool it is in work" in caught.value.timeline


@pytest.mark.slow
def test_hypothesis_finds_and_shrinks_a_race():
    @settings(max_examples=200)
    @given(schedules(faults=["detach", "abort"]))
    def check(schedule):
        explore(checkout, replay=schedule)

    with pytest.raises(RaceFound) as caught:
        check()
    assert [fault.kind for fault in caught.value.schedule.faults] == ["detach"]


@settings(max_examples=20)
@given(reasons())
def test_a_drawn_reason_stops_a_scope(reason):
    async def main():
        with StopScope() as scope:
            scope.stop(reason)
            return current_stop_reason()

    assert trio.run(main) is reason


def test_the_strategies_name_their_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "hypothesis", None)
    with pytest.raises(ImportError, match=r"install 'trioagent\[testing\]'"):
        schedules()


async def uses_a_thread():
    await trio.to_thread.run_sync(int)


async def uses_a_socket():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))


async def uses_a_process():
    await trio.run_process(["true"])


async def returns_the_time():
    return datetime.datetime.now()


async def waits_by_the_clock():
    end = time.monotonic() + 60
    while time.monotonic() < end:  # noqa: ASYNC110
        await trio.sleep(0.001)


async def has_jitter():
    random.random()


async def uses_a_thread_when_stopped():
    try:
        await trio.sleep(1)
    except trio.Cancelled:
        with cleanup(5):
            await trio.to_thread.run_sync(time.sleep, 0.05)
        raise


async def rolls_dice():
    await trio.sleep(random.SystemRandom().uniform(1, 1000))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "says"),
    [
        (lambda: None, "a thread for the sync tool it"),
        (uses_a_thread, "a thread, in uses_a_thread at .*test_explore.py"),
        (uses_a_socket, "a socket, in uses_a_socket"),
        (uses_a_process, "a subprocess, in uses_a_process"),
        (returns_the_time, "the wall clock, in returns_the_time"),
        (waits_by_the_clock, "the wall clock, in waits_by_the_clock"),
        (rolls_dice, "differs from one run to the next"),
        (has_jitter, "the `random` module"),
        (uses_a_thread_when_stopped, "a thread, in uses_a_thread_when_stopped"),
    ],
)
def test_what_cannot_be_replayed_is_named(function, says):
    with pytest.raises(ScenarioError, match=f"cannot be replayed.*{says}.*realtime=True"):
        explore(around(function))


@pytest.mark.slow
def test_real_time_takes_threads():
    def build(keyed):
        def charge(ctx: ToolContext):
            ledger.add(ctx.call_id if keyed else len(ledger))
            time.sleep(0.005)

        def check(record):
            assert len(ledger) <= 1

        ledger = set()
        return around(charge, check=check)()

    report = explore(lambda: build(True), realtime=True)
    assert (report.schedules, report.every_step) == (100, False)
    with pytest.raises(RaceFound) as caught:
        explore(lambda: build(False), realtime=True, faults=["crash"], budget=5000)
    assert explore(lambda: build(True), replay=caught.value.token).schedules == 1


async def spins():
    while True:
        await trio.lowlevel.checkpoint()


async def waits_shielded():
    with trio.CancelScope(shield=True, deadline=math.inf):
        await trio.sleep_forever()


def broken_model():
    def instruction(ctx):
        raise ModelError("down")

    return Scenario(scripted(instruction=instruction), "go")


@pytest.mark.parametrize(
    ("build", "says"),
    [
        (around(trio.sleep_forever), "never ends: it still waits"),
        (around(waits_shielded), "never ends: it still waits"),
        (around(spins), "never ends: it took over 10,000"),
        (around(trio.lowlevel.checkpoint, check=lambda record: False), "it returned False"),
        (broken_model, "the run failed: ModelError: down"),
        (around(trio.lowlevel.checkpoint, check=lambda record: pytest.fail("no")), "check failed"),
    ],
)
def test_a_scenario_must_pass_undisturbed(build, says):
    with pytest.raises(ScenarioError, match=f"fails with no fault at all.*{says}"):
        explore(build)


@pytest.mark.parametrize(
    ("build", "options", "error", "says"),
    [
        (scripted, {}, TypeError, "returns a Scenario, not Agent"),
        (returns_the_time, {}, TypeError, "sync function"),
        (checkout(), {}, TypeError, "afresh"),
        (lambda: Scenario(scripted(), "go", store="x.db"), {}, TypeError, "takes no store"),
        (lambda: Scenario(scripted(), "go", grase=1), {}, TypeError, "grase"),
        (lambda: Scenario(scripted(), "go", answer=True), {}, TypeError, "from a Question"),
        (lambda: Scenario(scripted(), "go", answer=spins), {}, TypeError, "sync function"),
        (lambda: Scenario(scripted(), "go", resume_on="x"), {}, TypeError, "exception class"),
        (around(defers), {}, ScenarioError, "waits for an answer to it: give the Scenario answer="),
        (around(defers, answer=lambda q: object()), {}, ScenarioError, "BadAnswer: .*not JSON"),
        (around(defers, answer=lambda q: 1 / 0), {}, ScenarioError, "ZeroDivisionError"),
        (checkout, {"faults": ["quake"]}, ValueError, "choose from detach"),
        (checkout, {"faults": []}, ValueError, "at least one kind"),
        (checkout, {"seeds": 0}, ValueError, "seeds"),
        (checkout, {"seeds": 1.5}, ValueError, "seeds"),
        (checkout, {"budget": 0}, ValueError, "budget"),
        (checkout, {"replay": "nonsense"}, ValueError, "is no token"),
        (checkout, {"replay": "00000000/0/quake@1"}, ValueError, "is no token"),
        (checkout, {"replay": "00000000/0/abort@1"}, ValueError, "from another scenario"),
    ],
)
def test_bad_input(build, options, error, says):
    with pytest.raises(error, match=says):
        explore(build, **options)


async def test_explore_refuses_to_run_under_trio():
    with pytest.raises(RuntimeError, match="sync test"):
        explore(checkout)


async def fill(store):
    gate = Gate()
    child = scripted(call("gate"), name="child", tools=[gate.tool])
    agent = scripted(call("child", request="go"), tools=[AgentTool(child)])
    async with Runner(agent, store=store) as runner:
        await stop_in(runner, gate, Abort(), run_id="aborted")
        await stop_in(runner, gate, Detach(), run_id="detached")
        async with runner.start("go"):
            await gate.entered()
            assert await audit(store) == []


async def test_a_sound_store_passes_its_audit_while_it_is_in_use(store):
    await fill(store)


@pytest.mark.parametrize(
    ("damage", "promise"),
    [
        ("DELETE FROM events WHERE run_id = 'aborted' AND seq = 3", 1),
        ("UPDATE runs SET data = replace(data, 'us\":\"aborted', 'us\":\"detached')", 4),
        (
            "UPDATE runs SET data = replace(data, 'us\":\"aborted', 'us\":\"failed')"
            " WHERE parent_id = 'aborted'",
            6,
        ),
        ("DELETE FROM events WHERE run_id = 'detached' AND seq = 1", 9),
        ("UPDATE calls SET status = 'completed' WHERE run_id = 'detached'", 10),
    ],
)
async def test_an_audit_finds_damage(tmp_path, damage, promise):
    await fill(path := tmp_path / "runs.db")
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute(damage)
    assert promise in [violation.promise for violation in await audit(path)]


@pytest.mark.parametrize(
    ("damage", "says"),
    [
        ("UPDATE calls SET status = 'cancelled', attempts = 1", "has had no yes"),
        ("UPDATE calls SET status = 'deferred', attempts = 1", "the receipt deferred"),
        ("UPDATE events SET data = replace(data, '0.1\"', '0.0\"')", "a second time"),
        ("DELETE FROM events WHERE data LIKE '%Question%'", "asks nothing"),
    ],
)
async def test_an_audit_knows_steps_and_questions(tmp_path, damage, says):
    asks = scripted(call("gate"), name="asks", tools=[Gate(confirm=True).tool])
    async with Runner(
        Loop("all", [scripted("hi"), asks]), store=(path := tmp_path / "a")
    ) as runner:
        await runner.run("go")
    assert await audit(path) == []
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute(damage)
    assert says in str(await audit(path))


async def test_an_audit_does_not_pass_a_store_that_is_not_there(tmp_path):
    with pytest.raises(StoreError, match="there is no store"):
        await audit(tmp_path / "typo.db")
    assert list(tmp_path.iterdir()) == []
