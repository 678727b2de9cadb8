"""The limits on how many parts and keys there may be, on each way in."""

import pytest

from tests.support.basics import scripted
from trioagent import (
    Agent,
    Hooks,
    ModelError,
    ModelReply,
    Reasoning,
    RunConflict,
    Runner,
    Session,
    Text,
    ToolContext,
    ToolResult,
    Workflow,
)
from trioagent.testing import call


def keys(count, prefix=""):
    return {f"{prefix}{number}": 0 for number in range(count)}


class Replying:
    def __init__(self, parts):
        self.parts = parts

    async def generate(self, request, emit):
        return ModelReply(self.parts)


async def results_of(runner, record):
    return [event async for event in runner.events(record.id) if isinstance(event, ToolResult)]


async def test_a_message_has_at_most_ten_thousand_parts(agent, gate):
    too_many = "10,001 parts, over the limit of 10,000: join its texts"
    async with Runner(agent) as runner:
        with pytest.raises(ValueError, match=too_many):
            runner.start(["a"] * 10_001)
        async with runner.start(["a"] * 10_000) as run:
            with pytest.raises(ValueError, match=too_many):
                run.send(["a"] * 10_001)
            gate.open()
            assert (await run.wait()).status == "completed"


@pytest.mark.parametrize(
    ("count", "prefix", "problem"),
    [
        (50_001, "", "state has 50,001 keys, over the limit of 50,000: put them in a dict"),
        (10_001, "user:", "user: keys would come to 10,001 keys, over the limit of 10,000: have"),
        (10_001, "app:", "app: keys would come to 10,001 keys"),
    ],
)
async def test_a_state_with_too_many_keys_is_refused(count, prefix, problem):
    state = keys(count, prefix)
    async with Runner(scripted("ok")) as runner:
        with pytest.raises(ValueError, match=problem):
            runner.start("go", state=state)
        for change in (runner.create_session, runner.update_session):
            with pytest.raises(ValueError, match=problem):
                await change("s", state=state)
        assert await runner.runs() == []
        state.popitem()
        assert await runner.create_session("s", state=state)


async def test_a_tool_that_sets_too_many_keys_runs_to_its_end_once():
    ends = []

    async def pay(ctx: ToolContext):
        ctx.state.update(keys(50_001))
        ends.append(ctx.attempt)

    async with Runner(scripted(call("pay"), "done", tools=[pay])) as runner:
        record = await runner.run("go", session="s")
        [result] = await results_of(runner, record)
        assert (await runner.session("s")).state == {}
    assert (record.status, ends, result.error_code) == ("completed", [1], "TOOL_ERROR")
    assert result.value.startswith("The tool ran, but the change to the state has 50,001 keys")


async def test_a_hook_that_sets_too_many_keys_fails_its_run():
    def remember(ctx, request):
        ctx.state.update(keys(10_001, "app:"))

    async with Runner(scripted("ok"), hooks=Hooks(before_model=remember)) as runner:
        with pytest.raises(ValueError, match="app: keys would come to 10,001 keys"):
            await runner.run("go", session="s")
        assert (await runner.session("s")).state == {}


@pytest.mark.parametrize(
    ("full", "unit"),
    [
        (lambda: keys(10_000, "user:"), "keys"),
        pytest.param(
            lambda: {"user:0": 0, "user:1": [0] * 999_998}, "values", marks=pytest.mark.slow
        ),
        pytest.param(
            lambda: {"user:0": 0, "user:1": "x" * (2**24 - 20), "user:2": "x" * (2**24 - 20)},
            "bytes of JSON",
            marks=pytest.mark.slow,
        ),
    ],
)
async def test_tools_cannot_pile_up_shared_keys(full, unit):
    async def add(key: str, ctx: ToolContext):
        ctx.state[key] = 1

    async def swap(ctx: ToolContext):
        del ctx.state["user:1"]
        ctx.state["user:new"] = 1

    calls = [call("add", key=key) for key in ("user:new", "user:0", "app:new")]
    async with Runner(scripted([*calls, call("swap")], "done", tools=[add, swap])) as runner:
        await runner.create_session("s", state=full())
        results = await results_of(runner, await runner.run("go"))
    [refused] = [result for result in results if result.error_code]
    assert refused.value.startswith("The tool ran, but the user: keys would come to")
    assert f"{unit}, over the limit" in refused.value


async def test_a_tool_may_clear_more_keys_than_it_may_set():
    async def forget(ctx: ToolContext):
        ctx.state["set before"] = 1
        ctx.state.clear()
        ctx.state["set after"] = 1

    async with Runner(scripted(call("forget"), "done", tools=[forget])) as runner:
        await runner.create_session("s", state=keys(50_000))
        await runner.run("go", session="s", state={"one more": 0})
        assert (await runner.session("s")).state == {"set after": 1}


async def test_a_reply_with_a_part_for_each_token_is_joined():
    signed = Reasoning("c", extra={"signature": "s"})
    parts = [*[Reasoning("a")] * 6000, signed, *[Text("b")] * 6000]
    async with Runner(Agent("agent", model=Replying(parts))) as runner:
        await runner.run("go", session="s")
        message = (await runner.session("s")).events[1]
    assert message.parts == (Reasoning("a" * 6000), signed, Text("b" * 6000))


@pytest.mark.parametrize(
    ("parts", "problem"),
    [
        ([Reasoning("a"), Text("b")] * 5001, "over 10,000 parts"),
        ([Reasoning("a", extra={"signature": "s" * 2**20})] * 33, "over the limit of 32 MiB"),
    ],
)
async def test_a_reply_that_cannot_be_made_to_fit_is_refused(parts, problem):
    async with Runner(Agent("agent", model=Replying(parts))) as runner:
        with pytest.raises(ModelError, match=problem):
            await runner.run("go")


async def test_a_reader_gets_large_and_small_events_in_order(store):
    async def echo(size: int):
        return "x" * size

    sizes = [1, 300_000, 300_000, 1, 1, 200_000, 100_000, 1]
    agent = scripted(*(call("echo", size=size) for size in sizes), "done", tools=[echo])
    async with Runner(agent, store=store) as runner:
        record = await runner.run("go", session="s")
        events = tuple([event async for event in runner.events(record.id)])
        assert events == (await runner.session("s")).events


@pytest.mark.slow
async def test_callers_cannot_pile_up_shared_keys(store):
    full = "user: keys would come to 10,001 keys"
    async with Runner(scripted("ok"), store=store) as runner:
        await runner.create_session("s", state=keys(9_999, "user:"))
        await runner.run("go", state={"user:last": 0})
        with pytest.raises(RunConflict, match=full):
            await runner.run("go", state={"user:new": 0})
        with pytest.raises(RunConflict, match=full):
            await runner.create_session("t", state={"user:new": 0})
        with pytest.raises(RunConflict, match=full):
            await runner.update_session("s", state={"user:new": 0})
        assert len(await runner.runs()) == 2
        await runner.run("go", user="another", state={"user:new": 0})


async def test_an_import_may_have_any_number_of_keys_and_goes_on():
    state = keys(50_001) | keys(10_001, "user:")
    session = Session(id="s", app="agent", user="default", events=(), state=state)
    async with Runner(scripted("ok")) as runner:
        assert await runner.import_session(session)
        await runner.run("go", session="s", state={"user:0": 1})
        assert (await runner.session("s")).state == state | {"user:0": 1}


async def test_a_workflows_stored_change_is_not_counted_again(agent, gate, monkeypatch):
    async def flow(ctx):
        ctx.state.update(keys(10_001, "user:"))
        await ctx.run(agent)

    async with Runner(Workflow("flow", flow, agents=[agent])) as runner:
        with monkeypatch.context() as as_released:
            as_released.setattr("trioagent.records._state._SHARED_LIMITS", [])
            async with runner.start("go") as run:
                await gate.entered()
        gate.open()
        async with runner.resume(run.id) as run:
            assert (await run.wait()).status == "completed"
