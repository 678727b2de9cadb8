"""Taking a run out of its session."""

import pytest
import trio

from tests.support.basics import finish, gist, last_error, receipts, scripted, stop_in
from trioagent import (
    Abort,
    AgentTool,
    Detach,
    Rollback,
    RunConflict,
    Runner,
    StoreError,
    ToolContext,
    cleanup,
    current_stop_reason,
)
from trioagent.testing import call


async def count(ctx: ToolContext):
    ctx.state["n"] = ctx.state.get("n", 0) + 1
    ctx.state["user:n"] = ctx.state.get("user:n", 0) + 1


@pytest.fixture
def agent(gate):
    return scripted(call("count"), call("gate"), "done", tools=[count, gate.tool])


@pytest.mark.parametrize(
    "when", ["live", "live, by the store", "detached", "aborted", "completed", "in its block"]
)
async def test_the_session_is_as_it_was_and_the_record_stays(store, gate, agent, when):
    async with Runner(scripted(call("count"), "hi", tools=[count]), store=store) as runner:
        await runner.run("first", session="s")
        before = await runner.session("s")
    async with Runner(agent, store=store) as runner:
        async with runner.start("second", session="s", state={"extra": 1}) as run:
            await gate.entered()
            if when in ("completed", "in its block"):
                gate.open()
                await run.wait()
            if when == "live, by the store":
                await runner.stop(run.id, Rollback("undo"))
            elif when in ("live", "in its block"):
                run.stop(Rollback("undo"))
                assert (await run.wait()).status == "rolled_back"
            elif when == "aborted":
                run.stop(Abort())
        record = await runner.stop(run.id, Rollback("undo"))
        assert (record.status, record.reason) == ("rolled_back", Rollback("undo"))
        assert receipts(record)[0] == ("count", "completed")
        assert await finish(runner, run.id) == await runner.stop(run.id, Abort()) == record
        assert await runner.run("second", run_id=run.id) == record
        seqs = [event.seq async for event in runner.events(run.id)]
        assert seqs == list(range(1, len(seqs) + 1))

        after = await runner.session("s")
        assert (after.events, after.state) == (before.events, {"n": 1, "user:n": 2})
        gate.open()
        await runner.run("third", session="s")
    assert [line for line in gist(agent.model.requests[-1].messages) if line[0] == "user"] == [
        ("user", "first"),
        ("user", "third"),
    ]


@pytest.mark.parametrize("busy", ["reject", "queue", "interrupt", "rollback"])
async def test_a_new_message_finishes_the_rollback_of_a_dead_owner(store, monkeypatch, busy):
    entered, dead, seen = trio.Event(), trio.Event(), []

    async def linger():
        entered.set()
        with cleanup(60):
            await dead.wait()

    async def look(ctx: ToolContext):
        seen.append(dict(ctx.state))

    async def refuse(job, *, write):
        raise last_error("this owner is dead")

    async with Runner(scripted(call("count"), "hi", tools=[count]), store=store) as runner:
        await runner.run("first", session="s")
        before = await runner.session("s")
    doomed = scripted(call("count"), call("linger"), tools=[count, linger])
    with monkeypatch.context() as patch, pytest.raises(StoreError, match="this owner is dead"):
        async with Runner(doomed, store=store) as runner:
            async with runner.start("second", session="s", state={"extra": 1}) as run:
                await entered.wait()
                run.stop(Rollback())
                while (await runner.get(run.id)).status != "stopping":
                    await trio.lowlevel.checkpoint()
                patch.setattr(store, "_transact", refuse)
                dead.set()
                await run.wait()

    agent = scripted(call("look"), "done", tools=[look])
    async with Runner(agent, store=store) as runner:
        assert (await runner.get(run.id)).status == "stopping"
        await runner.run("third", session="s", busy=busy)
        assert (await runner.get(run.id)).status == "rolled_back"
    assert gist(agent.model.requests[0].messages) == [*gist(before.events), ("user", "third")]
    assert seen == [{"n": 1, "user:n": 2}]


async def test_only_the_latest_run_can_be_rolled_back(store):
    async with Runner(scripted("hi"), store=store) as runner:
        first, second = [await runner.run("go", session="s") for _ in range(2)]
        with pytest.raises(RunConflict, match=f"roll back run {second.id} first"):
            await runner.stop(first.id, Rollback())
        assert await runner.runs() == [first, second]
        for record in (second, first):
            await runner.stop(record.id, Rollback())
        assert (await runner.session("s")).events == ()


async def test_a_block_that_is_no_longer_the_latest_says_so():
    async with Runner(scripted("hi")) as runner:
        with pytest.raises(RunConflict):
            async with runner.start("go", session="s") as run:
                await run.wait()
                await runner.run("next", session="s")
                run.stop(Rollback())
        assert [record.status for record in await runner.runs()] == ["completed"] * 2


@pytest.mark.parametrize("first", [Rollback(), Detach()])
async def test_it_takes_its_children_with_it(store, gate, agent, first):
    tools = [AgentTool(scripted("hi", name="quick")), AgentTool(agent)]
    calls = call("quick", request="go"), call("agent", request="go")
    async with Runner(scripted(*calls, name="top", tools=tools), store=store) as runner:
        await runner.stop((await stop_in(runner, gate, first)).id, Rollback())
        records = await runner.runs()
        assert [record.status for record in records] == ["rolled_back"] * 3
        for record in records:
            assert (await runner.session(record.session_id)).events == ()
    assert gate.reasons == [first]


async def test_a_child_stays_in_a_session_that_another_run_has_built_on(store):
    async def consult():
        async with Runner(scripted("hi", name="expert")) as runner:
            for _ in range(2):
                await runner.run("go", session="shared")

    async with Runner(scripted(call("consult"), "done", tools=[consult]), store=store) as runner:
        first, second = await runner.run("go"), await runner.run("go")
        for parent, left in [(first, 4), (second, 2)]:
            await runner.stop(parent.id, Rollback())
            assert len(await runner.runs(session="shared", status="completed")) == left


async def test_such_a_child_stays_too_if_its_call_returns_during_the_rollback(store):
    child, has_nested = scripted("noted", name="child"), trio.Semaphore(0)

    async def nest():
        async with Runner(child) as nested:
            await nested.run("first", session="notes")
        has_nested.release()
        try:
            await trio.sleep_forever()
        except trio.Cancelled:
            if not isinstance(current_stop_reason(), Rollback):
                raise

    async with Runner(scripted(call("nest"), "done", tools=[nest]), store=store) as runner:
        async with runner.start("go") as run:
            await has_nested.acquire()
        async with Runner(child, store=store, app="agent") as other:
            await other.run("second", session="notes")
        # The result of a second attempt stops whatever the first has left.
        async with runner.resume(run.id) as run:
            await has_nested.acquire()
            run.stop(Rollback())
        assert run.record.status == "rolled_back"
        assert [each.status for each in await runner.runs(session="notes")] == ["completed"] * 2
