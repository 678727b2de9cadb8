"""Progress, background tools and `stop_streaming`."""

import contextlib
import functools
import time
import tracemalloc

import pytest
import trio

from tests.support.basics import Gate, finish, gist, receipts, results, scripted, stop_in, until
from trioagent import (
    Abort,
    Agent,
    AgentTool,
    Detach,
    Hooks,
    ModelMessage,
    RunIncompatible,
    Runner,
    ToolContext,
    ToolReport,
    ToolResult,
    ToolUpdate,
    cleanup,
    tool,
)
from trioagent.testing import ScriptedModel, call

KEY = "_adk_long_running_tool_cancellations"
STARTED = {"status": "started"}


def stop(name):
    return call("stop_streaming", function_name=name)


def sync_steps(ctx: ToolContext):
    for n in range(3):
        ctx.emit((n,))
    return "end"


async def async_steps(ctx: ToolContext):
    return sync_steps(ctx)


@pytest.mark.parametrize("steps", [sync_steps, async_steps])
async def test_readers_get_updates_before_the_result(store, steps):
    agent = scripted(call("it"), "done", tools=[tool(steps, name="it")])
    async with Runner(agent, store=store) as runner, runner.start("go") as run:
        for _ in ("live", "late"):
            events = [e async for e in run if isinstance(e, ToolUpdate | ToolResult)]
            assert [event.value for event in events] == [[0], [1], [2], "end"]
            assert len({event.call_id for event in events}) == 1
    assert len(agent.model.requests[1].messages) == 3


async def test_an_update_reaches_a_reader_while_the_tool_waits():
    async def work(ctx: ToolContext):
        ctx.emit("begun")
        await trio.sleep_forever()

    async with Runner(scripted(call("work"), tools=[work])) as runner, runner.start("go") as run:
        assert (await until(run, ToolUpdate)).value == "begun"


@pytest.mark.slow
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(("count", "size"), [(20_000, 1000), (100, 500_000)])
async def test_a_fast_emitter_does_not_grow_memory(background, count, size):
    @tool(background=background)
    async def flood(ctx: ToolContext):
        tracemalloc.start()
        try:
            for n in range(count):
                ctx.emit([n, "x" * size])
            kept.append(tracemalloc.get_traced_memory()[0])
        finally:
            tracemalloc.stop()

    kept = []
    async with Runner(scripted(call("flood"), "done", tools=[flood])) as runner:
        async with runner.start("go") as run:
            await run.wait()
    assert kept[0] < 10 << 20 < count * size
    assert [e async for e in run if isinstance(e, ToolUpdate)][-1].value[0] == count - 1
    if background:
        report = await until(run, ToolReport)
        assert report.skipped + len(report.updates) == count


async def test_an_update_must_be_json():
    async def work(ctx: ToolContext):
        ctx.emit(object())

    async with Runner(scripted(call("work"), "done", tools=[work])) as runner:
        [result] = await results(runner, (await runner.run("go")).id)
    assert "an update is not JSON" in result.value


async def test_news_reaches_the_model_merged_and_the_run_waits_for_the_end(autojump_clock):
    @tool(background=True)
    async def feed(ctx: ToolContext):
        for n in range(5):
            await trio.sleep(2)
            ctx.emit(n)
        await trio.sleep(20)
        ctx.state["fed"] = True
        return "over"

    async def reply(request):
        requests.append(request)
        if request.step == 0:
            return call("feed")
        await trio.sleep(5)
        return f"answer {request.step}"

    requests = []
    async with Runner(Agent("a", model=ScriptedModel(reply), tools=[feed])) as runner:
        record = await runner.run("go", session="s")
        assert (await runner.session("s")).state == {"fed": True}
    history = gist(requests[-1].messages)
    assert history[2:5] == [("feed", STARTED), ("model", "answer 1"), ("report", "feed", (0, 1))]
    assert [n for line in history if line[0] == "report" for n in line[2]] == [0, 1, 2, 3, 4]
    assert history[-1] == ("report", "feed", (), "over")
    assert (record.text, receipts(record)) == (
        f"answer {len(requests) - 1}",
        [("feed", "completed")],
    )
    assert [spec.name for spec in requests[0].tools] == ["feed", "stop_streaming"]


async def test_an_end_that_comes_during_a_reply_is_seen_after_it(store):
    job = Gate("job", background=True)

    async def reply(request):
        seen.append(gist(request.messages))
        if len(seen) > 3:
            return "hello"
        if request.step == 1:
            job.open()
            await until(run, ToolReport)
        return [call("job"), "begun", "finished"][request.step]

    seen = []
    async with Runner(
        Agent("a", model=ScriptedModel(reply), tools=[job.tool]), store=store
    ) as runner:
        async with runner.start("go", session="s") as run:
            assert (await run.wait()).text == "finished"
        await runner.run("again", session="s")
    assert seen[2][3:] == [("model", "begun"), ("report", "job", (), "through")]
    assert seen[3][:5] == seen[2]


async def test_a_background_call_sees_the_state_of_its_message_and_spares_open_calls():
    job, gate = Gate("job"), Gate()

    @tool(background=True)
    async def late(ctx: ToolContext):
        await job.tool(ctx)
        ctx.state["n"] += 10

    async def bump(ctx: ToolContext):
        ctx.state["n"] += 1

    async def look(ctx: ToolContext):
        await gate.tool(ctx)
        return ctx.state["n"]

    agent = scripted(call("late"), call("bump"), call("look"), "done", tools=[late, bump, look])
    async with Runner(agent) as runner, runner.start("go", session="s", state={"n": 0}) as run:
        await gate.entered()
        job.open()
        await until(run, ToolReport)
        gate.open()
        assert (await results(runner, run.id))[-1].value == 1
        assert (await runner.session("s")).state == {"n": 10}


@pytest.mark.parametrize("replay", [True, False])
async def test_a_detach_stops_it_and_a_resume_starts_it_again(store, replay):
    job = Gate("job", background=True, replay=replay)
    agent = scripted(call("job"), "ok", tools=[job.tool])
    async with Runner(agent, store=store) as runner:
        record = await stop_in(runner, job, Detach())
        assert (receipts(record), job.reasons) == ([("job", "cancelled")], [Detach()])
        async with Runner(scripted(), store=store) as changed:
            with pytest.raises(RunIncompatible):
                await finish(changed, record.id)
        job.open()
        record = await finish(runner, record.id)
        assert len(await results(runner, record.id)) == 1
    assert [ctx.attempt for ctx in job.attempts] == ([1, 2] if replay else [1])
    assert receipts(record) == [("job", "completed" if replay else "cancelled")]
    end = "through" if replay else "CALL_INTERRUPTED"
    assert ("report", "job", (), end) in gist(agent.model.requests[-1].messages)


@pytest.mark.parametrize("first", [Abort(), Detach()])
async def test_an_abort_ends_it_and_the_next_turn_is_told(store, first):
    job = Gate("job", background=True)
    agent = scripted(call("job"), "ok", tools=[job.tool])
    async with Runner(agent, store=store) as runner:
        record = await runner.stop((await stop_in(runner, job, first, session="s")).id, Abort())
    async with Runner(after := scripted("hello"), store=store) as runner:
        await runner.run("next", session="s")
    assert (receipts(record), len(job.attempts)) == ([("job", "cancelled")], 1)
    assert gist(after.model.requests[0].messages)[-2] == ("report", "job", (), "INVOCATION_ABORTED")


async def test_its_error_or_timeout_reaches_the_model(autojump_clock):
    @tool(background=True)
    def broken():
        raise OSError

    slow = Gate("slow", background=True, timeout=5)
    agent = scripted([call("broken"), call("slow")], "ok", tools=[broken, slow.tool])
    async with Runner(agent, grace=1e9, lease=1e9) as runner:
        autojump_clock.autojump_threshold = float("inf")
        async with runner.start("go") as run:
            await until(run, ToolReport)
            autojump_clock.jump(5)
            await run.wait()
    reports = [line for line in gist(agent.model.requests[-1].messages) if line[0] == "report"]
    assert [line[-1] for line in reports] == ["TOOL_ERROR", "TOOL_TIMEOUT"]


async def test_its_nested_run_lives_as_long_as_it_does():
    gate = Gate()
    child = scripted(call("gate"), "found", name="child", tools=[gate.tool])

    @tool(background=True)
    async def research():
        async with Runner(child) as runner:
            return (await runner.run("look")).text

    async with Runner(scripted(call("research"), "ok", tools=[research])) as runner:
        record = await stop_in(runner, gate, Detach())
        gate.open()
        await finish(runner, record.id)
        assert [record.text for record in await runner.runs()] == ["ok", "found"]


async def test_only_an_agent_with_a_background_tool_is_offered_stop_streaming():
    agent = scripted(stop("x"), "ok", tools=[AgentTool(scripted(name="child"))])
    async with Runner(agent) as runner:
        [result] = await results(runner, (await runner.run("go")).id)
    assert result.error_code == "UNKNOWN_TOOL"


@pytest.mark.parametrize("before", [{"old": "cancelled"}, "not a dict"])
async def test_parallel_stops_keep_each_others_outcomes(store, before):
    a, b = Gate("a", background=True), Gate("b", background=True)
    starts, stops = [call("a"), call("a"), call("b")], [stop("a"), stop("b"), stop("c")]
    agent = scripted(starts, stops, "stopped", tools=[a.tool, b.tool])
    async with Runner(agent, store=store) as runner:
        record = await runner.run("go", session="s", state={KEY: before})
        state = (await runner.session("s")).state
    outcomes = {"a": "cancelled", "b": "cancelled", "c": "not_found"}
    assert state == {KEY: outcomes | (before if isinstance(before, dict) else {})}
    assert gist(agent.model.requests[2].messages)[-3:] == [
        ("stop_streaming", {"status": status}) for status in outcomes.values()
    ]
    assert [status for _, status in receipts(record)] == ["cancelled"] * 3 + ["completed"] * 3
    assert [type(reason) for reason in a.reasons] == [Abort] * 2


async def test_a_hook_may_replace_the_result_of_a_stop():
    gate = Gate("a", background=True)
    agent = scripted(call("a"), stop("a"), "stopped", tools=[gate.tool])
    async with Runner(agent, hooks=Hooks(after_tool=lambda *args: "redacted")) as runner:
        await runner.run("go", session="s")
        assert (await runner.session("s")).state == {KEY: {"a": "cancelled"}}


async def test_a_whole_reply_that_waits_for_a_cleanup_is_not_also_cut_off(autojump_clock):
    @tool(background=True)
    async def watch(ctx: ToolContext):
        ctx.add_cleanup(functools.partial(trio.sleep, 5))
        await trio.sleep(1)

    async def reply(request):
        await trio.sleep(2 * request.step)
        return "all done" if request.step else call("watch")

    agent = Agent("a", model=ScriptedModel(reply), tools=[watch])
    async with Runner(agent) as runner:
        for _ in range(40):
            async with runner.start("go") as run:
                await trio.sleep(6)  # The cleanup ends now too, and the two wake in any order.
                run.stop(Detach())
            said = [event async for event in run if isinstance(event, ModelMessage)]
            assert [message.interrupted for message in said] == [False, False]


def slow_to_unwind(seconds, attempts):
    @tool(background=True)
    async def monitor(ctx: ToolContext):
        attempts.append(ctx.attempt)
        try:
            await trio.sleep_forever()
        finally:
            with cleanup(1000):
                await trio.sleep(seconds)

    return scripted(call("monitor"), stop("monitor"), "stopped", tools=[monitor])


@pytest.mark.parametrize(
    ("takes", "ends_at", "outcome", "status"),
    [(3, 3, "cancelled", "cancelled"), (50, 10, "pending", "pending")],
)
async def test_pending_becomes_cancelled_when_the_tool_has_unwound(
    autojump_clock, takes, ends_at, outcome, status
):
    async with Runner(agent := slow_to_unwind(takes, [])) as runner:
        async with runner.start("go", session="s") as run:
            await trio.sleep(2)
            assert agent.model.requests[2].messages[-1].value == {"status": "pending"}
            assert (await runner.session("s")).state == {KEY: {"monitor": "pending"}}
            record = await run.wait()
            assert (trio.current_time(), receipts(record)[0]) == (ends_at, ("monitor", status))
        assert (await runner.session("s")).state == {KEY: {"monitor": outcome}}
    assert (record.text, len(agent.model.requests)) == ("stopped", 3)


@pytest.mark.parametrize("detach_at", [0.5, 2])
async def test_a_stopped_tool_does_not_come_back_on_resume(autojump_clock, detach_at):
    attempts = []
    async with Runner(slow_to_unwind(3, attempts)) as runner:
        async with runner.start("go", session="s") as run:
            await trio.sleep(detach_at)
        assert (await finish(runner, run.id)).text == "stopped"
        assert (await runner.session("s")).state == {KEY: {"monitor": "cancelled"}}
    assert attempts == [1]


async def test_a_result_that_a_stopped_tool_still_returns_is_kept():
    @tool(background=True)
    async def monitor():
        with contextlib.suppress(trio.Cancelled):
            await trio.sleep_forever()
        return "last price"

    agent = scripted(call("monitor"), stop("monitor"), "ok", tools=[monitor])
    async with Runner(agent) as runner:
        assert receipts(await runner.run("go"))[0] == ("monitor", "completed")
    assert gist(agent.model.requests[2].messages)[-1] == ("report", "monitor", (), "last price")


async def test_a_tool_that_is_stopped_in_its_own_message_never_starts():
    job = Gate("job", background=True)
    async with Runner(scripted([call("job"), stop("job")], "ok", tools=[job.tool])) as runner:
        async with runner.start("go") as run:
            assert receipts(await run.wait())[0] == ("job", "not_started")
    assert [c.kind for c in (await until(run, ModelMessage)).calls] == ["background", "stop"]


async def test_a_stopped_call_is_cancelled_only_once_its_cleanups_have_run(autojump_clock):
    @tool(background=True)
    async def monitor(ctx: ToolContext):
        ctx.add_cleanup(functools.partial(trio.sleep, 3))
        await trio.sleep_forever()

    agent = scripted(call("monitor"), stop("monitor"), "ok", tools=[monitor])
    async with Runner(agent) as runner:
        record = await runner.run("go", session="s")
        assert (await results(runner, record.id))[1].value == {"status": "pending"}
        assert (await runner.session("s")).state == {KEY: {"monitor": "cancelled"}}


async def test_a_sync_monitor_that_only_emits_can_be_stopped():
    @tool(background=True)
    def monitor(ctx: ToolContext):
        while True:
            ctx.emit(1)
            time.sleep(0.001)

    async with Runner(scripted(call("monitor"), "ok", tools=[monitor]), grace=600) as runner:
        async with runner.start("go") as run:
            await until(run, ToolUpdate)
    assert receipts(run.record) == [("monitor", "cancelled")]


async def test_an_agent_tool_can_run_in_the_background():
    helper = AgentTool(scripted("found", name="helper"), background=True)
    agent = scripted(call("helper", request="look"), "ok", tools=[helper])
    async with Runner(agent) as runner:
        await runner.run("go")
    assert ("report", "helper", (), "found") in gist(agent.model.requests[-1].messages)
