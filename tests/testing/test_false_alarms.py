"""Narrow races in which the runtime is right, and faults beside them that the kit must still see.

Each fault is aimed by a line of the timeline, and each test checks that its race has come about.
"""

import contextlib

import pytest
import trio

from tests.support.basics import scripted
from tests.support.mutants import Mutant
from tests.testing.test_effects import a, asks_for_a_day, asks_for_ever, calling, scenario
from trioagent import AgentTool, Runner, ToolContext, Workflow
from trioagent.records import _questions
from trioagent.testing import Fault, RaceFound, Scenario, ScenarioError, Schedule, call, explore
from trioagent.testing.races._play import Play
from trioagent.transactions import _claims, _lookups, _undos


def timeline_of(build, *faults):
    """Play some faults, which have to pass, and return what has happened."""
    play = Play(build, Schedule(faults), None, realtime=False, verbose=True)
    timeline = "\n".join(play.facts.timeline)
    assert play.failure is None, timeline
    return timeline


def step_of(text, build, *faults):
    """Return how many steps after the last of the faults the timeline first has a text."""
    line = next(line for line in timeline_of(build, *faults).splitlines() if text in line)
    return int(line.split()[0]) - sum(fault.step for fault in faults)


def one_sale():
    return scenario(scripted(call("a"), "done", tools=[a]))


@pytest.mark.parametrize("via", ["run", "scope"])
def test_a_rollback_may_be_refused_once_the_run_has_completed(via):
    late = Fault("rollback", step_of("as completed", one_sale) + 1, via)
    timeline = timeline_of(one_sale, late)
    assert "rollback lands" in timeline
    assert "undo" not in timeline


def test_a_failed_step_is_undone_though_a_message_keeps_its_end_from_being_stored():
    def build():
        async def hangs():
            await trio.sleep(100)

        async def flow(ctx):
            agent = scripted(call("a"), call("hangs"), "done", tools=[a, hangs])
            await ctx.run(agent, "try", timeout=50, on_error="return")

        return scenario(Workflow("flow", flow))

    timeline = timeline_of(build, Fault("crash", step_of("a as undo_due", build), "message"))
    assert "a as undone" in timeline
    assert "the end of agent" not in timeline


def test_a_runtime_that_takes_a_late_answer_is_caught():
    def build():
        return scenario(calling(asks_for_a_day), answer=lambda question: "yes")

    late = Fault("expire", 0)
    assert "the answer is refused" in timeline_of(build, late)
    mutant = Mutant(13, "takes it", _questions.to_answers, "question.deadline <= now", "False")
    with mutant.planted(), pytest.raises(RaceFound, match="had expired, and took an answer"):
        explore(build, replay=Schedule([late]))


def test_a_crash_as_a_nested_run_comes_to_rest_is_no_failure_of_the_users():
    def build():
        async def sleeps(ctx: ToolContext):
            await ctx.sleep(3600)

        tools = [AgentTool(calling(sleeps, "child"))]
        return scenario(scripted(call("child", request="go"), "done", tools=tools))

    crash = Fault("crash", step_of("child as waiting", build) - 2)
    assert "log: run run raised while it was stopping" in timeline_of(build, crash)


def test_a_stalled_worker_and_the_next_each_undo_what_their_own_check_has_found():
    abort = Fault("abort", step_of("is sent create", one_sale))
    stall = Fault("lease", step_of("the check of a is entered", one_sale, abort))
    before_any_undo_has_ended = timeline_of(one_sale, abort, stall).split("has cancelled")[0]
    assert before_any_undo_has_ended.count("the undo of a is entered") == 2


def test_a_worker_may_find_that_another_process_has_just_sent_its_answer(monkeypatch):
    def build():
        return scenario(calling(asks_for_ever), answer=lambda question: "yes")

    @contextlib.asynccontextmanager
    async def resume_slowly(*args, resume=Runner.resume, **options):
        await trio.sleep(1)
        async with resume(*args, **options) as run:
            yield run

    monkeypatch.setattr(Runner, "resume", resume_slowly)
    timeline = timeline_of(build, Fault("answer", step_of("worker 2 resumes", build) - 1))
    assert "worker 3 answers" in timeline
    assert "worker 4 stores the user's answer" in timeline


def test_recover_leaves_an_undo_to_the_living_worker_that_is_in_it():
    rollback = Fault("rollback", step_of("a as done", one_sale), "scope")
    # The freeze comes as the worker asks for the lease of the undos, which it then gets.
    freeze = Fault("freeze", step_of("as stopping", one_sale, rollback) + 6, "aborted")
    timeline = timeline_of(one_sale, rollback, freeze)
    assert timeline.index("looks for what is due") < timeline.index("worker 1 stores a as undone")


def freeze_once_running(build, via):
    # A play has more steps if its schedule has a trouble, even one that never lands.
    never = Fault("clock", 10_000)
    return Fault("freeze", step_of("as running", build, never) + never.step + 1, via)


def with_a_slow_handler():
    async def handler(state, ctx):
        await trio.sleep(1)

    return Scenario(scripted("done"), "go", on_abort=handler)


def taking_back():
    """Return faults by which a worker wakes as its handler ends, and is first to claim it again."""
    seal = freeze_once_running(with_a_slow_handler, "aborted")
    return seal, Fault("freeze", step_of("as aborted", with_a_slow_handler, seal) - 2, "aborted")


def test_a_resume_may_be_refused_because_a_woken_worker_has_taken_the_run_back():
    timeline = timeline_of(with_a_slow_handler, *taking_back())
    assert "worker 7 is refused, because worker 4 has taken the run back" in timeline
    assert timeline.endswith("worker 4 stores agent as aborted")
    assert timeline.count("resumes the run") == 2


def test_a_runtime_that_refuses_that_resume_with_another_error_is_caught():
    schedule = Schedule(taking_back())
    mutant = Mutant(
        8, "misnames it", _claims.check_free, "raise RunBusy(", "raise KeyError from RunBusy("
    )
    with mutant.planted(), pytest.raises(RaceFound, match="KeyError"):
        explore(with_a_slow_handler, replay=schedule)


def test_a_runtime_that_refuses_that_resume_after_the_woken_worker_has_crashed_is_caught():
    faults = taking_back()
    faults += (Fault("crash", step_of("worker 7 resumes", with_a_slow_handler, *faults) - 10),)
    assert "crash lands on worker 4" in timeline_of(with_a_slow_handler, *faults)
    alive = "tx.is_alive(row.owner)"
    mutant = Mutant(8, "refuses", _lookups.is_owned, alive, "row.owner != 'rival.claim'")
    with mutant.planted(), pytest.raises(RaceFound, match="RunBusy"):
        explore(with_a_slow_handler, replay=Schedule(faults))


def test_a_runtime_that_refuses_the_run_of_a_dead_rival_is_caught():
    taken = freeze_once_running(one_sale, "taken")
    assert "as completed" in timeline_of(one_sale, taken)
    mutant = Mutant(8, "refuses", _claims._take_over, "is_owned(tx, row)", "bool(row.owner)")
    with mutant.planted(), pytest.raises(RaceFound, match="RunBusy"):
        explore(one_sale, replay=Schedule([taken]))


def test_a_recover_that_leaves_an_undo_to_a_dead_worker_is_caught():
    faults = [Fault("fail_undo", 0), Fault("abort", step_of("the result of a", one_sale))]
    again = step_of("the undo of a is entered, attempt 2", one_sale, *faults)
    faults.append(Fault("crash", again))
    assert "a as undone" in timeline_of(one_sale, *faults)
    mutant = Mutant(12, "waits", _undos.take_lease, "if has_undoer(", "if (lambda _, r: r.undoer)(")
    with mutant.planted(), pytest.raises(RaceFound, match="`recover` does not try it"):
        explore(one_sale, replay=Schedule(faults))


def test_a_point_without_a_key_need_not_keep_what_another_task_had_at_that_number():
    async def sell(ctx: ToolContext):
        async def make_and_keep():
            await trio.sleep(2)
            await a(ctx)
            await ctx.keep_effects()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(make_and_keep)
            await ctx.sleep(2.5)
            await ctx.keep_effects()
            nursery.cancel_scope.cancel()
        raise OSError

    def build():
        return scenario(calling(sell))

    done = step_of("a as done", build)
    timelines = [timeline_of(build, Fault("detach", done + n)) for n in range(6)]
    assert any("a as undone" in timeline for timeline in timelines)


@pytest.mark.parametrize("key", ["a", ""])
def test_an_effect_that_is_left_standing_for_want_of_a_key_is_caught(key):
    async def sell(ctx: ToolContext):
        async def keep():
            await trio.sleep(1)
            await ctx.keep_effects(key)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(keep)
            await ctx.sleep(3)
            await a(ctx)
        await ctx.sleep(3600, key="a rest")
        raise OSError

    def build():
        return scenario(calling(sell))

    if key:
        assert "a as undone" in timeline_of(build)
    else:
        with pytest.raises((RaceFound, ScenarioError), match="a is left done"):
            explore(build, budget=1)
