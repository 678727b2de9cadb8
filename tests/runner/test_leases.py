"""Owners: their leases, the fence, draining and recovery."""

import contextlib
import signal
import threading
import time

import pytest
import trio

from tests.support.basics import Gate, finish, scripted, stop_in
from trioagent import (
    Abort,
    Agent,
    AgentTool,
    Detach,
    Handover,
    LeaseLost,
    ModelError,
    RunBusy,
    Runner,
    RunnerClosed,
    ToolContext,
    cleanup,
    drain_on_sigterm,
)
from trioagent.testing import ScriptedModel, call


async def test_a_lease_is_renewed_while_a_tool_waits(autojump_clock, gate, agent):
    async with Runner(agent, lease=3) as runner, runner.start("go") as run:
        await trio.sleep(100)
        assert (await runner.get(run.id)).status == "running"
        with pytest.raises(RunBusy):
            await finish(runner, run.id)


@pytest.mark.slow
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("last_act", ["return", "abort", "wait"])
def test_a_worker_that_lost_its_lease_cannot_write(tmp_path, nested, last_act):
    """The first worker's whole event loop freezes, while a second takes its run."""
    path, runs = tmp_path / "runs.db", []

    async def pay(ctx: ToolContext):
        ctx.state["payer"] = ctx.state["user:payer"] = ctx.deps
        if ctx.deps == "first":
            thread = threading.Thread(target=trio.run, args=(second,))
            thread.start()
            thread.join()
            if last_act == "abort":
                runs[0].stop(Abort())
            if last_act != "return":
                await trio.sleep_forever()
        else:
            runs[1].stop(Detach("the second worker's"))
        return ctx.deps

    agent = scripted(call("pay"), "done", name="payer", tools=[pay])
    if nested:
        agent = scripted(call("payer", request="go"), "done", tools=[AgentTool(agent)])

    async def everything(runner):
        records = await runner.runs()
        return records, [await runner.session(record.session_id) for record in records]

    async def second():
        async with Runner(agent, store=path) as runner:
            while (record := await runner.get("r")).status == "running":
                time.sleep(0.01)  # noqa: ASYNC251
            assert (record.reason, record.receipts[0].status) == (LeaseLost(), "unknown")
            async with runner.resume("r", deps="second") as run:
                runs.append(run)
                await run.wait()
            runs.append(await everything(runner))

    async def first():
        async with Runner(agent, store=path, lease=0.3) as runner:
            async with runner.start("go", run_id="r", deps="first") as run:
                runs.append(run)
                record = await run.wait()
            assert (record.status, record.reason) == ("detached", LeaseLost())
            assert await everything(runner) == runs[2]

    trio.run(first)
    assert runs[2][1][-1].state == {"payer": "second", "user:payer": "second"}


async def test_drain_hands_over_and_refuses_new_runs(store, gate, agent):
    async with Runner(agent, store=store) as runner, trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(runner.run, "go")
            await gate.entered()
        await runner.drain()
        assert [type(record.reason) for record in await runner.runs()] == [Handover] * 3
        with pytest.raises(RunnerClosed, match="draining"):
            await runner.run("go")


async def test_recover_takes_handed_over_roots_side_by_side(store, gate, agent):
    parent = scripted(call("agent", request="go"), "done", name="top", tools=[AgentTool(agent)])

    async def open_when_both_are_in():
        await gate.entered()
        await gate.entered()
        gate.open()

    async with Runner(parent, store=store) as runner, Runner(parent, store=store, app="b") as other:
        for run_id, reason in zip("abcd", [Handover(), Detach(), Handover(), Handover()]):  # noqa: B905
            await stop_in(runner, gate, reason, run_id=run_id)
        await stop_in(other, gate, Handover())
        async with trio.open_nursery() as nursery:
            nursery.start_soon(open_when_both_are_in)
            records = await runner.recover(limit=2)
        assert [(record.id, record.status) for record in records] == [
            ("a", "completed"),
            ("c", "completed"),
        ]
        assert [record.id for record in await runner.recover()] == ["d"]
        assert await runner.recover() == []


async def test_two_workers_recover_each_run_once(store, gate, agent):
    async def recover():
        async with Runner(agent, store=store) as runner:
            taken.extend(record.id for record in await runner.recover())

    taken = []
    async with Runner(agent, store=store) as runner:
        ids = [(await stop_in(runner, gate, Handover())).id for _ in range(5)]
    gate.open()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(recover)
        nursery.start_soon(recover)
    assert (sorted(taken), len(gate.attempts)) == (sorted(ids), 10)


async def test_recover_spares_the_others_when_one_fails(store, gate, caplog):
    def reply(request):
        if request.step and request.messages[0].text == "bad":
            raise ModelError("down")
        return "done" if request.step else call("gate")

    old = Gate("old")
    async with Runner(scripted(call("old"), tools=[old.tool]), store=store) as runner:
        stranded = await stop_in(runner, old, Handover())
    agent = Agent("agent", model=ScriptedModel(reply), tools=[gate.tool])
    async with Runner(agent, store=store) as runner:
        for message in ("bad", "good"):
            await stop_in(runner, gate, Handover(), message)
        gate.open()
        assert [r.status for r in await runner.recover(limit=2)] == ["failed", "completed"]
        assert await runner.get(stranded.id) == stranded
    assert stranded.id in caplog.text


@pytest.mark.parametrize("progress", [False, True])
async def test_handovers_do_not_count_against_a_run(store, progress):
    async def step(ctx: ToolContext):
        if ctx.attempt == 1 or not progress:
            await runner.stop("r", Handover())

    child = scripted(*[call("step")] * 5, "done", name="child", tools=[step])
    agent = scripted(call("child", request="go"), "done", tools=[AgentTool(child)])
    async with Runner(agent, store=store) as runner:
        await runner.run("go", run_id="r")
        seen = [record.status for _ in range(5) for record in await runner.recover()]
        if progress:
            assert seen == ["detached"] * 4 + ["completed"]
        else:
            assert seen == ["detached"] * 5


@pytest.mark.parametrize("end", ["sigterm", "error", "cancel"])
async def test_drain_on_sigterm(gate, agent, end):
    before = signal.getsignal(signal.SIGTERM)
    async with Runner(agent) as runner, trio.open_nursery() as elsewhere:
        elsewhere.start_soon(runner.run, "go")
        await gate.entered()
        with contextlib.suppress(KeyError), trio.CancelScope() as outer:
            async with drain_on_sigterm(runner) as scope:
                if end == "error":
                    raise KeyError
                for _ in range(2):
                    signal.raise_signal(signal.SIGTERM) if end == "sigterm" else outer.cancel()
                await trio.sleep_forever()
        [record] = await runner.runs()
        assert (record.status, record.reason) == (
            ("detached", scope.reason) if end == "sigterm" else ("running", None)
        )
        gate.open()
    assert (outer.cancelled_caught, signal.getsignal(signal.SIGTERM)) == (end == "cancel", before)


async def test_a_worker_loop_that_sigterm_ends_gets_no_error(agent):
    async with Runner(agent) as runner, drain_on_sigterm(runner) as scope:
        with cleanup(60):
            signal.raise_signal(signal.SIGTERM)
            while scope.reason is None:
                await trio.lowlevel.checkpoint()
        await runner.recover()
    assert scope.cancelled_caught
