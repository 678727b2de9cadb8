"""Hooks around agents, models and tools."""

import attrs
import pytest
import trio

from tests.support.basics import finish, gist, receipts, results, scripted, stop_in
from trioagent import (
    Abort,
    AgentTool,
    Detach,
    Hooks,
    Loop,
    Refused,
    Runner,
    Sequential,
    TextDelta,
    ToolContext,
    tool,
)
from trioagent.testing import call

NAMES = "before_agent before_model after_model before_tool after_tool after_agent"


def noting(log, mark=""):
    def note(name):
        return lambda ctx, *args: log.append(f"{name}{mark}")

    return Hooks(**{name: note(name) for name in NAMES.split()})


async def add(a: int, ctx: ToolContext):
    ctx.state["added"] = True
    return 10 // a


async def outcome(agent, **options):
    async with Runner(agent, **options) as runner:
        record = await runner.run("go", session="s")
        return record, await results(runner, record.id), (await runner.session("s")).state


async def test_the_runners_go_first_and_only_what_was_not_stored_runs_again(gate):
    log = []
    agent = scripted(call("gate"), "done", tools=[gate.tool], hooks=noting(log, "!"))
    async with Runner(agent, hooks=[noting(log)]) as runner:
        record = await stop_in(runner, gate, Detach())
        assert log == [name + mark for name in NAMES.split()[:4] for mark in ("", "!")]
        log.clear()
        gate.open()
        await finish(runner, record.id)
    assert log[::2] == ["before_tool", "after_tool", "before_model", "after_model", "after_agent"]


async def test_the_runners_reach_every_agent():
    seen = []
    inner = scripted("ok", name="inner")
    outer = scripted(call("inner", request="go"), "done", name="outer", tools=[AgentTool(inner)])
    await outcome(
        Sequential("all", [outer]), hooks=Hooks(before_agent=lambda ctx: seen.append(ctx.agent))
    )
    assert seen == ["all", "outer", "inner"]


async def test_each_can_change_the_state_and_sees_the_changes_before_it(store):
    def note(name):
        async def hook(ctx, *args):
            await trio.lowlevel.checkpoint()
            ctx.state["log"] = [*ctx.state.get("log", ()), name]

        return hook

    hooks = Hooks(**{name: note(name) for name in NAMES.split()})
    _, _, state = await outcome(
        scripted(call("add", a=1), "done", tools=[add], hooks=hooks), store=store
    )
    first = NAMES.split()
    assert state == {"added": True, "log": first[:5] + first[1:3] + first[5:]}


async def test_agent_hooks_answer_in_place_or_after_and_can_end_a_loop():
    skipped = scripted(
        "never", name="skipped", output_key="a", hooks=Hooks(before_agent=lambda ctx: "cached")
    )

    def sign(ctx, text):
        ctx.end_loop()
        return f"{text}, after {ctx.state['a']} and {ctx.state['b']}"

    signed = scripted("hello", name="signed", output_key="b", hooks=Hooks(after_agent=sign))
    record, _, state = await outcome(Loop("loop", [skipped, signed]))
    assert skipped.model.requests == []
    assert state == {"a": "cached", "b": record.text}
    assert record.text == "hello, after cached and hello"


async def test_model_hooks_change_the_request_or_replace_the_reply_unseen():
    hooks = Hooks(
        before_model=lambda ctx, request: attrs.evolve(request, instruction="Changed."),
        after_model=lambda ctx, request, reply: reply.parts[0].text.replace("1234", "****"),
    )
    async with Runner(agent := scripted("the PIN is 1234", hooks=hooks)) as runner:
        async with runner.start("go") as run:
            streamed = "".join([event.text async for event in run if isinstance(event, TextDelta)])
    assert streamed == run.record.text == "the PIN is ****"
    assert agent.model.requests[0].instruction == "Changed."

    record, _, _ = await outcome(scripted(42, hooks=Hooks(before_model=lambda ctx, request: "hit")))
    assert (record.text, record.usage.model_calls) == ("hit", 0)
    sorry = Hooks(on_model_error=lambda ctx, request, error: type(error).__name__)
    assert (await outcome(scripted(42, hooks=sorry)))[0].text == "ModelError"


def refuse(*args):
    raise Refused("not allowed")


def crash(*args):
    raise OSError("bug")


@pytest.mark.parametrize("name", ["before_agent", "before_model", "after_model", "after_agent"])
async def test_a_refusal_around_an_agent_or_a_model_fails_the_run(name):
    async with Runner(scripted("done", hooks=Hooks(**{name: refuse}))) as runner:
        with pytest.raises(Refused, match="not allowed"):
            await runner.run("go", run_id="r")
        assert (await runner.get("r")).status == "failed"


@pytest.mark.parametrize(
    ("a", "hooks", "value", "code", "receipt"),
    [
        (
            1,
            {"before_tool": lambda ctx, call: attrs.evolve(call, args={"a": 5})},
            2,
            None,
            "completed",
        ),
        (1, {"before_tool": lambda ctx, call: "cached"}, "cached", None, "not_started"),
        (1, {"before_tool": refuse}, "not allowed", "REFUSED", "not_started"),
        (1, {"before_tool": crash}, "OSError: bug", "TOOL_ERROR", "not_started"),
        (1, {"after_tool": lambda ctx, call, value: value + 1}, 11, None, "completed"),
        (1, {"after_tool": refuse}, "not allowed", "REFUSED", "completed"),
        (
            1,
            {"after_tool": crash},
            "The tool ran, but a hook failed: OSError: bug",
            "TOOL_ERROR",
            "completed",
        ),
        (0, {"on_tool_error": lambda ctx, call, error: "infinity"}, "infinity", None, "completed"),
        (
            0,
            {"on_tool_error": lambda ctx, call, error: None},
            "ZeroDivisionError",
            "TOOL_ERROR",
            "completed",
        ),
    ],
)
async def test_tool_hooks(a, hooks, value, code, receipt):
    agent = scripted(call("add", a=a), "done", tools=[add], hooks=Hooks(**hooks))
    record, [result], _ = await outcome(agent)
    assert str(result.value).startswith(str(value))
    assert (result.error_code, receipts(record)) == (code, [("add", receipt)])


@pytest.mark.parametrize(("seconds", "value"), [(5, "redacted"), (50, "TOOL_ERROR")])
async def test_a_stop_in_an_after_hook_keeps_the_call_and_never_stores_it_raw(
    autojump_clock, seconds, value
):
    async def redact(ctx, call, value):
        run.stop(Abort())
        await trio.sleep(seconds)
        return "redacted"

    async with Runner(
        scripted(call("add", a=1), tools=[add], hooks=Hooks(after_tool=redact))
    ) as runner:
        async with runner.start("go") as run:
            await run.wait()
        assert gist(await results(runner, run.id)) == [("add", value)]
    assert receipts(run.record) == [("add", "completed")]


async def test_a_stop_in_a_before_hook_leaves_the_tool_unstarted():
    async def slow(ctx, call):
        run.stop(Abort())

    async with Runner(
        scripted(call("add", a=1), tools=[add], hooks=Hooks(before_tool=slow))
    ) as runner:
        async with runner.start("go") as run:
            assert receipts(await run.wait()) == [("add", "not_started")]


async def test_bad_input():
    with pytest.raises(TypeError, match="before_tool must be a function"):
        Hooks(before_tool="check")
    with pytest.raises(TypeError, match="hooks takes a Hooks"):
        Runner(None, hooks=[print])
    with pytest.raises(TypeError, match="before_model may return a string or a ModelReply"):
        await outcome(scripted("x", hooks=Hooks(before_model=lambda ctx, request: 42)))


@pytest.mark.parametrize(
    ("edit", "outcome_"),
    [
        (lambda ctx, call: call.args.update(a=5), 2),
        (lambda ctx, call: call.args.update(a=10), "REFUSED"),
        (lambda ctx, call: attrs.evolve(call, name="other"), "TOOL_ERROR"),
    ],
)
async def test_an_edit_in_place_counts_and_none_gets_past_a_confirmation(edit, outcome_):
    tools = [tool(add, confirm=lambda a: a > 9)]
    agent = scripted(call("add", a=1), "done", tools=tools, hooks=Hooks(before_tool=edit))
    assert gist((await outcome(agent))[1]) == [("add", outcome_)]
    assert agent.model.requests[-1].messages[1].calls[0].args == {"a": 1}
