"""State: who sees what, and when it is stored."""

import datetime

import pytest
import trio

from tests.support.basics import Gate, finish, results, scripted, until
from trioagent import Detach, Runner, ToolContext, ToolResult
from trioagent.testing import call


async def put(key: str, value, ctx: ToolContext):
    ctx.state[key] = value


async def look(ctx: ToolContext):
    return dict(ctx.state)


async def test_keys_are_shared_by_their_prefix(store):
    state = {"own": 1, "user:u": 2, "app:a": 3, "temp:t": 4}
    agent = scripted(call("look"), "done", tools=[look])

    async def seen(runner, **options):
        return (await results(runner, (await runner.run("go", **options)).id))[0].value

    async with Runner(agent, store=store) as runner, Runner(agent, store=store, app="b") as other:
        assert await seen(runner, session="s", state=state) == state
        assert await seen(runner, session="s") == {"own": 1, "user:u": 2, "app:a": 3}
        assert await seen(runner) == {"user:u": 2, "app:a": 3}
        assert await seen(runner, session="s", user="bob") == {"app:a": 3}
        assert await seen(other, session="s") == {}


async def test_temp_keys_last_for_the_run_and_are_never_stored(tmp_path):
    async def remember(ctx: ToolContext):
        ctx.state["temp:b"] = ctx.state["temp:a"] + "2"

    def instruction(ctx):
        return ctx.state.get("temp:b", "")

    agent = scripted(call("remember"), "done", tools=[remember], instruction=instruction)
    async with Runner(agent, store=tmp_path / "runs.db") as runner:
        await runner.run("go", state={"temp:a": "hunter"})
    assert agent.model.requests[1].instruction == "hunter2"
    assert b"hunter" not in (tmp_path / "runs.db").read_bytes()


@pytest.mark.parametrize("key", ["k", "user:k"])
@pytest.mark.parametrize("detach", [False, True])
async def test_calls_see_their_messages_state_and_apply_in_call_order(store, key, detach):
    gate = Gate()

    async def first(ctx: ToolContext):
        await gate.tool(ctx)
        seen, ctx.state[key] = ctx.state[key], "first"
        return seen

    calls = [call("first"), call("put", key=key, value="second")]
    agent = scripted(calls, call("look"), "done", tools=[first, put, look])
    async with Runner(agent, store=store) as runner:
        async with runner.start("go", session="s", state={key: "start"}) as run:
            await until(run, ToolResult)
            assert (await runner.session("s")).state == {key: "second"}
            run.stop(Detach()) if detach else gate.open()
            await run.wait()
        gate.open()
        await finish(runner, run.id)
        assert [r.value for r in await results(runner, run.id)] == [None, "start", {key: "second"}]
        assert (await runner.session("s")).state == {key: "second"}


async def test_a_run_sees_what_other_sessions_share(store):
    gate = Gate()
    waiting = scripted(call("gate"), call("look"), "done", tools=[gate.tool, look])
    async with Runner(waiting, store=store) as runner, runner.start("go") as run:
        await gate.entered()
        async with Runner(scripted("done"), store=store) as other:
            await other.run("go", state={"app:news": 1})
        gate.open()
        assert (await results(runner, run.id))[1].value == {"app:news": 1}


async def test_changes_in_place_and_removals_are_stored_as_json(store):
    def edit(ctx: ToolContext):
        ctx.state["cart"].append(datetime.date(2030, 1, 2))
        ctx.state.setdefault("new", []).append(1)
        ctx.state["pair"] = (1, 2)
        del ctx.state["old"], ctx.state["user:old"]
        return ctx.state["pair"] == [1, 2], ctx.state["read"], "old" in ctx.state

    state = {"cart": [], "old": 1, "user:old": 1, "read": {}}
    async with Runner(scripted(call("edit"), "done", tools=[edit]), store=store) as runner:
        [result] = await results(runner, (await runner.run("go", session="s", state=state)).id)
        changed = {"cart": ["2030-01-02"], "new": [1], "pair": [1, 2]}
        assert (result.value, result.state_delta) == ([True, {}, False], changed)
        assert (await runner.session("s")).state == {**changed, "read": {}}


async def test_a_call_without_a_real_result_changes_nothing(store):
    async def fails(ctx: ToolContext):
        ctx.state["cart"].append("fails")
        ctx.state["bad"] = object()

    async def sneaks(ctx: ToolContext):
        ctx.state["cart"].append(object())

    async def is_stopped(ctx: ToolContext):
        ctx.state["cart"].append("stopped")
        run.stop(Detach())
        await trio.sleep_forever()

    tools = [fails, sneaks, is_stopped]
    agent = scripted([call("fails"), call("sneaks")], call("is_stopped"), tools=tools)
    async with Runner(agent, store=store) as runner:
        async with runner.start("go", session="s", state={"cart": []}) as run:
            await run.wait()
        assert (await runner.session("s")).state == {"cart": []}
    bad, sneaked = agent.model.requests[1].messages[2:]
    assert "state['bad'] is not JSON" in bad.value
    assert "state['cart'] is not JSON" in sneaked.value


async def test_an_instruction_function_may_be_async_and_cannot_write():
    async def instruction(ctx):
        with pytest.raises(TypeError):
            ctx.state["name"] = "x"
        return f"Help {ctx.state['name']}, who is {ctx.user}, with {ctx.deps}."

    agent = scripted("done", instruction=instruction)
    async with Runner(agent) as runner:
        await runner.run("go", user="ann", state={"name": "Ann"}, deps="tea")
    assert agent.model.requests[0].instruction == "Help Ann, who is ann, with tea."
