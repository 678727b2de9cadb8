"""A run ignores the stops behind a shield, whether that is `cleanup` or Trio's own."""

import pytest
import trio

from tests.support.basics import finish, gist, receipts, scripted
from trioagent import (
    Abort,
    Detach,
    ModelError,
    Rollback,
    Runner,
    StopScope,
    ToolResult,
    cleanup,
    current_stop_reason,
    stop_after,
)
from trioagent.testing import call


def in_cleanup():
    return cleanup(60)


def in_trios_shield():
    return trio.CancelScope(shield=True)


each_shield = pytest.mark.parametrize("shield", [in_cleanup, in_trios_shield])
each_reason = pytest.mark.parametrize("reason", [Detach("x"), Abort("x"), Rollback("x")], ids=repr)
STATUS = {Detach: "detached", Abort: "aborted", Rollback: "rolled_back"}


def listener(heard, before=lambda: None):
    """An agent whose tool calls `before`, and then notes the stop reason in `heard`."""

    async def listen():
        before()
        await trio.lowlevel.checkpoint()
        heard.append(current_stop_reason())

    return scripted(call("listen"), "done", name="listener", tools=[listen])


@each_shield
@each_reason
@pytest.mark.parametrize("when", ["before", "during", "after"])
async def test_a_run_completes_whenever_the_stop_comes(store, shield, reason, when):
    def stop_if(now):
        if now == when:
            scope.stop(reason)

    heard = []
    async with Runner(listener(heard, lambda: stop_if("during")), store=store) as runner:
        with StopScope() as scope, shield():
            stop_if("before")
            async with runner.start("go", session="s") as run:
                await run.wait()
                stop_if("after")
                heard.append(current_stop_reason())
        record = await runner.get(run.id)
        assert (record.status, record.reason) == ("completed", None)
        assert gist((await runner.session("s")).events)[-1] == ("model", "done")
    # The block's own code is no part of the run, so it sees through the shield.
    assert heard == [None, reason]


@each_shield
@pytest.mark.parametrize("reason", [Abort(), Rollback()], ids=repr)
@pytest.mark.parametrize("how", ["run.stop", "scope", "cancel", "leave"])
async def test_a_weaker_stop_inside_the_shield_is_the_runs(gate, agent, shield, reason, how):
    async with Runner(agent) as runner:
        with StopScope() as outer, shield(), StopScope() as inner, trio.CancelScope() as plain:
            outer.stop(reason)
            async with runner.start("go") as run:
                await gate.entered()
                if how == "cancel":
                    plain.cancel()
                elif how != "leave":
                    (run if how == "run.stop" else inner).stop(Detach())
        assert (run.record.status, type(run.record.reason)) == ("detached", Detach)
        assert gate.reasons == [run.record.reason]
        gate.open()
        assert (await finish(runner, run.id)).status == "completed"


@each_shield
async def test_a_failed_run_stays_resumable(shield):
    async with Runner(scripted(42)) as runner:
        with StopScope() as scope, shield(), pytest.raises(ModelError, match="a scripted reply"):
            scope.stop(Abort())
            await runner.run("go", run_id="r")
        assert (await runner.get("r")).status == "failed"


@each_shield
async def test_a_deadline_behind_the_shield_is_ignored(autojump_clock, shield):
    async def nap():
        await trio.sleep(10)

    async with Runner(scripted(call("nap"), "done", tools=[nap])) as runner:
        with stop_after(1, Rollback()), shield():
            await runner.run("go", run_id="r")
        assert (await runner.get("r")).status == "completed"


@each_shield
async def test_the_shield_may_be_in_a_task_above(shield):
    heard = []
    async with Runner(listener(heard)) as runner:
        with StopScope() as scope, shield():
            scope.stop(Rollback())
            async with trio.open_nursery() as nursery:
                nursery.start_soon(runner.run, "go")
        assert [record.status for record in await runner.runs()] == ["completed"]
    assert heard == [None]


@each_reason
async def test_a_shield_that_is_lowered_lets_the_stop_in(gate, agent, reason):
    async with Runner(agent) as runner:
        with StopScope() as scope, trio.CancelScope(shield=True) as shield:
            scope.stop(reason)
            async with runner.start("go") as run:
                await gate.entered()
                shield.shield = False
                await run.wait()
    assert (run.record.status, run.record.reason) == (STATUS[type(reason)], reason)
    assert gate.reasons == [reason]


@each_reason
async def test_a_shield_that_is_raised_keeps_the_stop_out(gate, agent, reason):
    async with Runner(agent) as runner:
        with StopScope() as scope, trio.CancelScope() as shield:
            async with runner.start("go") as run:
                await gate.entered()
                shield.shield = True
                scope.stop(reason)
                gate.open()
                await run.wait()
        assert (await runner.get(run.id)).status == "completed"


async def test_a_shield_that_was_lowered_lets_a_rollback_reach_a_completed_run(gate, agent):
    async with Runner(agent) as runner:
        with StopScope() as scope, trio.CancelScope(shield=True) as shield:
            async with runner.start("go") as run:
                await gate.entered()
                shield.shield = False
                gate.open()
                assert (await run.wait()).status == "completed"
                scope.stop(Rollback())
        assert (await runner.get(run.id)).status == "rolled_back"


@each_shield
@each_reason
async def test_a_run_that_a_tool_shields_completes_and_gives_its_result(store, shield, reason):
    async def work():
        with shield():
            async with Runner(child, store=store) as inner:
                record = await inner.run("help", run_id="child")
            heard.append(current_stop_reason())
        return record.status, record.text

    heard = []
    child = listener(heard, lambda: run.stop(reason))
    async with Runner(scripted(call("work"), tools=[work]), store=store) as runner:
        async with runner.start("go") as run:
            record = await run.wait()
            values = [event.value async for event in run if isinstance(event, ToolResult)]
        assert (record.status, receipts(record)) == (STATUS[type(reason)], [("work", "completed")])
        nested = await runner.get("child")
    assert (values, heard) == ([["completed", "done"]], [None, reason])
    # Only `cleanup` makes a new root. A Rollback takes back a run's children with it, in the store.
    assert nested.parent_id == (None if shield is in_cleanup else run.id)
    taken_back = nested.parent_id is not None and isinstance(reason, Rollback)
    assert nested.status == ("rolled_back" if taken_back else "completed")


@each_shield
@each_reason
async def test_a_shield_inside_a_tool_hides_no_reason_from_that_tool(shield, reason):
    async def work():
        with shield():
            scope.stop(reason)
            heard.append(current_stop_reason())
            heard.append(await trio.to_thread.run_sync(current_stop_reason))

    heard = []
    async with Runner(scripted(call("work"), tools=[work])) as runner:
        with StopScope() as scope:
            await runner.run("go")
    assert heard == [reason, reason]


@each_shield
async def test_a_sync_tool_hears_no_reason_from_behind_the_shield(shield):
    def listen():
        heard.append(current_stop_reason())

    heard = []
    async with Runner(scripted(call("listen"), "done", tools=[listen])) as runner:
        with StopScope() as scope, shield():
            scope.stop(Abort())
            await runner.run("go")
    assert heard == [None]
