"""Deploys: letting work finish, and new code that cannot continue an old run."""

import signal

import pytest
import trio

from tests.support.basics import Gate, finish, receipts, scripted, stop_in
from trioagent import (
    Abort,
    Agent,
    AgentTool,
    Detach,
    Handover,
    Loop,
    MemoryStore,
    Parallel,
    RunIncompatible,
    Runner,
    RunnerClosed,
    Sequential,
    SQLiteStore,
    Workflow,
    drain_on_sigterm,
    tool,
)
from trioagent.testing import ScriptedModel, call


class Log(list):
    """The calls and the requests that began, each of which takes some seconds."""

    def agent(self, name, *tools_by_round, tools=()):
        log = self

        class Slow(ScriptedModel):
            async def generate(self, request, emit):
                log.append(f"{name} {request.step}")
                await trio.sleep(2)
                return await super().generate(request, emit)

        return Agent(name, model=Slow([*tools_by_round, "done"]), tools=[self.work, *tools])

    async def work(self, label: str, seconds: float = 4):
        self.append(label)
        await trio.sleep(seconds)


def work(label, **more):
    return call("work", label=label, **more)


def plain(log):
    return log.agent("a", work("x"), [work("y"), work("z", seconds=1)])


def delegating(log):
    asks = [call("a", request="go"), work("beside", seconds=9)]
    return log.agent("top", asks, tools=[AgentTool(plain(log))])


def nesting(log):
    async def pay_and_ask():
        log.append("pay")
        await trio.sleep(1)
        async with Runner(plain(log)) as inner:
            return (await inner.run("go")).text

    return log.agent("top", call("pay_and_ask"), tools=[pay_and_ask])


def in_the_background(log):
    long = tool(log.work, name="long", background=True)
    return log.agent("a", call("long", label="long", seconds=3), work("x"), tools=[long])


def composed(log):
    both = Parallel("both", [plain(log), log.agent("b", work("w", seconds=7))])
    return Sequential("all", [both, log.agent("c")])


@pytest.mark.parametrize("build", [plain, delegating, nesting, in_the_background, composed])
@pytest.mark.parametrize("at", [0.5, 2.5, 4.5, 6.5, 8.5, 9.5])
@pytest.mark.parametrize("cap", [None, 1])
async def test_a_drain_with_time_to_finish_repeats_nothing(autojump_clock, build, at, cap):
    async with Runner(build(undisturbed := Log()), max_parallel_calls=cap) as runner:
        await runner.run("go")
    log = Log()
    async with Runner(build(log), store=":memory:", max_parallel_calls=cap) as old:
        async with old.start("go") as run:
            await trio.sleep(at)
            began, before = trio.current_time(), len(log)
            await old.drain(finish=60)
        assert trio.current_time() - began < 20
        assert len(log) == before or build is nesting  # That call needs its child to go on.
        assert run.record.status == "completed" or type(run.record.reason) is Handover
        async with old.with_store(old.store) as new:
            await new.recover()
            assert (await new.get(run.id)).status == "completed"
    assert sorted(log) == sorted(undisturbed)


async def test_what_outlasts_finish_is_handed_over_even_if_the_drain_is_cancelled(
    autojump_clock, gate, agent
):
    async with Runner(agent, busy="queue", max_seconds=100) as runner:
        async with (
            runner.start("go", session="s") as run,
            runner.start("go", session="s") as queued,
        ):
            await gate.entered()
            with trio.move_on_after(1):
                await runner.drain(finish=5)
            assert type(queued.record.reason) is Handover
            with pytest.raises(RunnerClosed):
                await runner.run("new")
            record = await run.wait()
    assert (trio.current_time(), type(record.reason)) == (5, Handover)
    assert receipts(record) == [("gate", "cancelled")]


@pytest.mark.parametrize("finish", [-1, float("inf"), float("nan")])
async def test_finish_is_checked(agent, finish):
    async with Runner(agent) as runner:
        with pytest.raises(ValueError, match="finish must be"):
            await runner.drain(finish=finish)


async def test_sigterm_lets_the_runs_in_its_block_finish(gate, agent):
    async with Runner(agent) as runner:
        async with drain_on_sigterm(runner, finish=60) as scope, trio.open_nursery() as nursery:
            nursery.start_soon(runner.run, "go")
            await gate.entered()
            signal.raise_signal(signal.SIGTERM)
            while True:
                with trio.move_on_after(0.05) as waited:
                    await runner.recover()
                if waited.cancelled_caught:
                    gate.open()
        [record] = await runner.runs()
    assert (record.reason, receipts(record)) == (scope.reason, [("gate", "completed")])


def step(name, gate=None):
    if gate is None:
        return scripted(f"{name} is done", name=name)
    return scripted(call("gate"), "done", name=name, tools=[gate.tool])


CHANGES = {
    "a step in front": lambda a, b: Sequential("top", [step("new"), a, b]),
    "another order": lambda a, b: Sequential("top", [b, a]),
    "a step moved down": lambda a, b: Sequential("top", [a, Sequential("inner", [b])]),
    "a loop that is shorter": lambda a, b: Loop("top", [a], max_iterations=1),
    "the same steps side by side": lambda a, b: Parallel("top", [a, b]),
    "branches in another order": lambda a, b: Parallel("top", [b, a]),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("nested", [False, True])
async def test_new_steps_leave_an_old_run_as_it_is(store, gate, caplog, change, nested):
    def root(agent):
        return (
            scripted(call("top", request="go"), "done", tools=[AgentTool(agent)])
            if nested
            else agent
        )

    a, b = step("a"), step("b", gate)
    async with (
        Runner(root(Sequential("top", [a, b])), store=store) as old,
        Runner(root(CHANGES[change](a, b)), store=store) as new,
    ):
        record = await stop_in(old, gate, Handover())
        before = await old.runs()
        assert await old.check() == []
        assert [error.run_id for error in await new.check()] == [record.id]
        assert await new.recover() == []
        with pytest.raises(RunIncompatible):
            await finish(new, record.id)
        assert (await old.runs(), record.id in caplog.text) == (before, True)
        gate.open()
        assert [record.status for record in await old.recover()] == ["completed"]


@pytest.mark.parametrize("nested", [False, True])
async def test_a_workflow_that_takes_another_way_gives_the_run_back(store, gate, nested):
    def workflow(*agents):
        async def flow(ctx):
            for agent in agents:
                await ctx.run(agent)

        top = Workflow("top", flow)
        return (
            scripted(call("top", request="go"), "done", tools=[AgentTool(top)]) if nested else top
        )

    a, b = step("a"), step("b", gate)
    async with (
        Runner(workflow(a, b), store=store) as old,
        Runner(workflow(step("new"), a, b), store=store) as new,
    ):
        record = await stop_in(old, gate, Handover())
        assert await new.recover() == []
        given_back = await old.runs()
        assert type(given_back[0].reason) is Handover
        assert (await new.recover(), await old.runs()) == ([], given_back)
        gate.open()
        assert [(r.id, r.status) for r in await old.recover()] == [(record.id, "completed")]
        assert {r.status for r in await old.runs()} == {"completed"}


async def test_check_sees_live_paused_and_waiting_runs_and_writes_nothing(tmp_path, gate):
    asking = Gate("asking", confirm=True)
    model = ScriptedModel(lambda request: call(request.messages[0].text))
    store = SQLiteStore(tmp_path / "runs.db")
    async with Runner(
        Agent("agent", model=model, tools=[gate.tool, asking.tool]), store=store
    ) as old:
        await stop_in(old, gate, Detach(), "gate", run_id="paused")
        await old.run("asking", run_id="waiting")
        async with (
            old.start("gate", run_id="live"),
            Runner(Agent("agent", model=model), store=store) as new,
        ):
            await gate.entered()
            before = await old.runs()
            errors = await new.check()
            assert await old.runs() == before
    assert [error.run_id for error in errors] == ["paused", "waiting", "live"]
    assert "open call to asking" in str(errors[1])


@pytest.mark.parametrize("kind", [Sequential, Workflow])
async def test_a_queued_run_does_not_abort_one_that_this_code_cannot_continue(
    autojump_clock, gate, kind
):
    passes = []

    def top(*agents):
        async def flow(ctx):
            passes.append(None)
            for agent in agents:
                await ctx.run(agent)

        return kind("top", flow if kind is Workflow else agents)

    a, b, store = step("a"), step("b", gate), MemoryStore()
    old = Runner(top(a, b), store=store, busy="queue")
    async with (
        old,
        old.start("1", session="s"),
        old.start("2", session="s"),
        old.start("3", session="s"),
    ):
        await gate.entered()
        await old.drain()
    async with Runner(top(step("new"), a, b), store=store) as new:
        for _ in range(3):
            await new.recover()
            await trio.sleep(60)
        assert [type(record.reason) for record in await new.runs()] == [Handover] * 3
    assert len(passes) <= 3
    gate.open()
    async with old:
        assert [record.status for record in await old.recover()] == ["completed"] * 3


async def test_a_pickup_needs_no_time_on_a_clock_that_stands_still(mock_clock, store, gate, agent):
    async with Runner(agent, store=store) as runner:
        for _ in range(2):
            await stop_in(runner, gate, Handover())
        gate.open()
        assert len(await runner.recover()) == 2


async def test_a_drain_does_not_wait_for_branches_at_the_limit_on_model_calls(autojump_clock):
    log = Log()
    branches = [log.agent(name, work(name, seconds=3)) for name in "abc"]
    async with Runner(Parallel("all", branches), max_model_calls=4) as runner, runner.start("go"):
        await trio.sleep(3)
        await runner.drain(finish=60)
    assert trio.current_time() == 5


@pytest.mark.parametrize(("around_root", "reason"), [(100, Abort), (5, Handover)])
async def test_a_tool_still_times_its_own_child_out_during_finish(
    autojump_clock, gate, agent, around_root, reason
):
    children = []

    async def impatient():
        async with Runner(agent, plain_cancel=Abort) as inner:
            with trio.move_on_after(10):
                async with inner.start("go") as child:
                    children.append(child)
                    await child.wait()

    async with Runner(scripted(call("impatient"), "done", name="top", tools=[impatient])) as runner:
        with trio.move_on_after(around_root):
            async with runner.start("go") as run:
                await gate.entered()
                await runner.drain(finish=60)
    assert (type(run.record.reason), type(children[0].record.reason)) == (Handover, reason)
