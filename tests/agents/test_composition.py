"""Agents that are made of others, and transfers."""

import collections

import pytest
import trio

from tests.support.basics import Gate, finish, gist, scripted, stop_in
from trioagent import (
    Abort,
    Agent,
    AgentStarted,
    AgentTool,
    Detach,
    Hooks,
    Loop,
    ModelCallLimit,
    ModelError,
    ModelMessage,
    Parallel,
    RunIncompatible,
    Runner,
    Sequential,
    TextDelta,
    ToolContext,
    ToolResult,
    Workflow,
    exit_loop,
    tool,
)
from trioagent.testing import ScriptedModel, audit, call


def says(name, text=None, **options):
    return scripted(text or f"{name} is done", name=name, **options)


def seen_by(agent, request=-1):
    return [(m.author, getattr(m, "text", None)) for m in agent.model.requests[request].messages]


async def test_a_sequence_passes_on_messages_and_state(store):
    writer = says("writer", "a draft", output_key="draft")
    editor = says("editor", "final", instruction=lambda ctx: f"Edit {ctx.state['draft']}.")
    async with Runner(Sequential("desk", [writer, editor]), store=store) as runner:
        record = await runner.run("write", session="s")
        assert (await runner.session("s")).state == {"draft": "a draft"}
    [request] = editor.model.requests
    assert (record.text, record.output, request.instruction) == ("final", "final", "Edit a draft.")
    assert seen_by(editor) == [("user", "write"), ("writer", "a draft")]
    assert gist(request.transcript())[-1] == ("user", "[The agent writer said:] a draft")


def writes(name, seconds, value):
    async def write(ctx: ToolContext):
        before = ctx.state.get("key")
        await trio.sleep(seconds)
        ctx.state["key"] = ctx.state[name] = value
        return before

    return scripted(call("write"), call("write"), f"{name} is done", name=name, tools=[write])


async def test_branches_run_side_by_side_apart_and_join_in_their_order(autojump_clock):
    slow, fast, last = writes("slow", 3, 1), writes("fast", 1, 2), says("last")
    async with Runner(Sequential("all", [Parallel("both", [slow, fast]), last])) as runner:
        began = trio.current_time()
        await runner.run("go", session="s")
        assert trio.current_time() - began == 6
        assert (await runner.session("s")).state == {"key": 2, "slow": 1, "fast": 2}
        assert [author for author, _ in seen_by(last)] == ["user"] + ["slow"] * 5 + ["fast"] * 5
        assert [m.value for m in slow.model.requests[-1].messages[2::2]] == [None, 1]
        await runner.run("again", session="s")
    assert {author for author, _ in seen_by(slow)} == {"user", "slow", "last"}


async def test_the_deltas_of_each_branch_add_up():
    texts = {"a": "one two three", "b": "four five"}
    async with Runner(Parallel("both", [says(*item) for item in texts.items()])) as runner:
        streamed = collections.defaultdict(str)
        async with runner.start("go") as run:
            async for event in run:
                if isinstance(event, TextDelta):
                    streamed[event.author] += event.text
    assert streamed == run.record.output == texts
    assert run.record.text == "one two three\n\nfour five"


async def test_a_loop_ends_at_its_limit_or_by_a_tool_and_only_the_innermost():
    worker = says("worker")
    critic = scripted("not yet", call("exit_loop"), name="critic", tools=[exit_loop])
    after = says("after")
    inner = Loop("inner", [worker, Sequential("review", [critic, after])])
    async with Runner(Loop("outer", [inner], max_iterations=2)) as runner:
        record = await runner.run("go")
    assert [len(each.model.requests) for each in (worker, critic, after)] == [3, 3, 1]
    assert record.text == "worker is done"


async def test_a_tree_that_is_detached_at_every_tool_runs_each_finished_step_once(store):
    finished, pause = collections.Counter(), []

    def leaf(name):
        async def work(ctx: ToolContext):
            if ctx.attempt == 1:
                pause[-1].stop(Detach())
                await trio.sleep_forever()
            finished[name] += 1
            ctx.state[name] = ctx.state.get(name, 0) + 1

        def reply(request):
            last = request.messages[-1]
            return "done" if isinstance(last, ToolResult) and last.author == name else call("work")

        return Agent(name, model=ScriptedModel(reply), tools=[work])

    def tree():
        fan = Parallel("fan", [leaf("b"), Sequential("pair", [leaf("c"), leaf("d")])])
        return Sequential("all", [leaf("a"), Loop("twice", [fan, leaf("e")], max_iterations=2)])

    while not pause or pause[-1].record.status == "detached":
        async with Runner(tree(), store=store) as runner:
            async with runner.start("go", run_id="r", session="s") as run:
                pause.append(run)
                await run.wait()
            state = (await runner.session("s")).state
    assert finished == state == {"a": 1, "b": 2, "c": 2, "d": 2, "e": 2}
    assert (run.record.status, len(pause) > 7) == ("completed", True)
    assert await audit(store) == []


async def test_an_abort_seals_every_branch_and_the_next_turn_is_valid(store):
    gates = Gate(), Gate()
    left, right = (
        scripted(call("gate"), name=n, tools=[g.tool]) for n, g in zip("lr", gates, strict=True)
    )
    async with Runner(Parallel("both", [left, right]), store=store) as runner:
        async with runner.start("go", session="s") as run:
            for gate in gates:
                await gate.entered()
        await runner.stop(run.id, Abort())
    async with Runner(after := says("after"), store=store, app="both") as runner:
        await runner.run("and now?", session="s")
    seals = [m for m in after.model.requests[0].messages if isinstance(m, ToolResult)]
    assert [(m.author, m.error_code) for m in seals] == [(n, "INVOCATION_ABORTED") for n in "lr"]


async def test_a_branch_that_fails_stops_the_others_and_a_resume_goes_on(gate):
    async def flaky(request):
        if not gate.reasons:
            await gate.entered()
            raise OSError("down")
        return "up"

    waits = scripted(call("gate"), "through", name="waits", tools=[gate.tool])
    async with Runner(
        Parallel("both", [Agent("flaky", model=ScriptedModel(flaky)), waits])
    ) as runner:
        with pytest.raises(ModelError, match="down"):
            await runner.run("go", run_id="r")
        gate.open()
        assert (await finish(runner, "r")).output == {"flaky": "up", "waits": "through"}


async def test_steering_reaches_live_branches_and_later_steps_once(gate):
    waits, last = scripted(call("gate"), "ok", name="waits", tools=[gate.tool]), says("last")
    async with Runner(Sequential("all", [Parallel("p", [waits, says("b")]), last])) as runner:
        async with runner.start("go") as run:
            await gate.entered()
            await run.send("hurry")
            gate.open()
            await run.wait()
    for agent in (waits, last):
        assert seen_by(agent).count(("user", "hurry")) == 1


def transfer(name):
    return call("transfer_to_agent", agent_name=name)


async def test_a_transfer_holds_for_the_next_turn_and_can_go_back(store):
    def desk():
        def billing(request):
            return transfer("desk") if request.messages[-1].text == "bye" else "billing here"

        def front(request):
            return transfer("billing") if getattr(request.messages[-1], "text", "") else "desk here"

        def guarded(request):
            return (
                "billing here" if isinstance(request.messages[-1], ToolResult) else billing(request)
            )

        peer = says("tech", description="Fixes things.")
        specialist = Agent("billing", model=ScriptedModel(guarded))
        return Agent("desk", model=ScriptedModel(front), sub_agents=[specialist, peer])

    texts = []
    for message in ("my bill", "and more", "bye"):
        async with Runner(desk(), store=store) as runner:
            record = await runner.run(message, session="s")
            texts.append((record.text, record.usage.model_calls))
    assert texts == [("billing here", 2), ("billing here", 1), ("desk here", 2)]


async def test_who_can_be_transferred_to_and_who_keeps_the_turn():
    closed = says("closed", transfer_to_parent=False, transfer_to_peers=False)
    open_ = says("open", description="Takes anything.")
    root = scripted(transfer("nobody"), transfer("closed"), name="root", sub_agents=[closed, open_])
    async with Runner(root) as runner:
        for _ in range(2):
            assert (await runner.run("go", session="s")).text == "closed is done"
    [spec] = root.model.requests[0].tools
    assert "- closed\n- open: Takes anything." in spec.description
    assert root.model.requests[1].messages[-1].error_code == "INVALID_ARGUMENTS"
    assert (len(root.model.requests), closed.model.requests[0].tools) == (4, ())


async def test_a_resume_goes_on_with_the_agent_that_was_transferred_to(store, gate):
    def build(*more):
        return scripted(transfer("helper"), name="root", sub_agents=more)

    helper = scripted(call("gate"), "helped", name="helper", tools=[gate.tool])
    async with Runner(build(helper), store=store) as runner:
        record = await stop_in(runner, gate, Detach())
    async with Runner(build(says("other")), store=store) as runner:
        with pytest.raises(RunIncompatible, match="helper"):
            await finish(runner, record.id)
        assert await runner.get(record.id) == record
    gate.open()
    async with Runner(root := build(helper), store=store) as runner:
        assert (await finish(runner, record.id)).text == "helped"
    assert root.model.requests == []


async def test_a_tool_can_transfer_or_end_the_turn_and_background_calls_then_stop(gate):
    async def route(to: str, ctx: ToolContext):
        ctx.transfer(to)

    async def lookup(ctx: ToolContext):
        ctx.end_turn()
        return {"total": 3}

    clerk = scripted(call("lookup"), name="clerk", tools=[lookup])
    calls = call("gate"), call("route", to="nobody"), call("route", to="clerk")
    root = scripted(*calls, tools=[route, tool(gate.tool, background=True)], sub_agents=[clerk])
    async with Runner(root) as runner:
        record = await runner.run("go")
    assert (record.output, record.text) == ({"total": 3}, '{"total": 3}')
    assert "no agent named 'nobody'" in root.model.requests[2].messages[-1].value
    assert record.receipts[0].status == "cancelled"


async def test_a_workflow_branches_on_the_state_as_it_was_and_repeats_no_step(store, gate):
    async def spoil(ctx: ToolContext):
        ctx.state["tone"] = ctx.state["user:mood"] = "fine"

    judge = says("judge", "harsh", output_key="tone")
    soften = scripted(call("spoil"), "softer", name="soften", tools=[spoil])
    send = scripted(call("gate"), "sent", name="send", tools=[gate.tool])

    async def flow(ctx):
        verdict = await ctx.run(judge)
        ctx.state["visits"] = ctx.state.get("visits", 0) + 1
        if ctx.state["tone"] == verdict.text == "harsh" and "user:mood" not in ctx.state:
            await ctx.run(soften)
        return f"{(await ctx.run(send)).text} after {ctx.state['visits']}"

    workflow = Workflow("mail", flow, [judge, soften])
    async with Runner(workflow, store=store) as runner:
        record = await stop_in(runner, gate, Detach(), session="s")
    gate.open()
    async with Runner(workflow, store=store) as runner:
        async with runner.resume(record.id) as run:
            said = [event.text async for event in run if isinstance(event, ModelMessage)]
        assert (await runner.session("s")).state["visits"] == 1
    assert said == ["sent", "sent after 1"]
    assert (run.record.text, len(judge.model.requests), len(soften.model.requests)) == (
        "sent after 1",
        1,
        2,
    )


async def test_a_workflow_that_takes_another_way_is_told_and_stays_resumable(gate):
    steps = [says("first"), scripted(call("gate"), "done", name="second", tools=[gate.tool])]

    async def flow(ctx):
        for agent in way:
            await ctx.run(agent)

    way = steps
    async with Runner(Workflow("flow", flow)) as runner:
        record = await stop_in(runner, gate, Detach())
        for way in (steps[::-1], steps[:1]):  # noqa: B007
            with pytest.raises(RunIncompatible, match="the code that began it"):
                await finish(runner, record.id)
        way = steps
        gate.open()
        assert (await finish(runner, record.id)).text == "done"


async def cancels(ctx, agent):
    with trio.move_on_after(1):
        await ctx.run(agent)


async def doubles(ctx, agent):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(ctx.run, agent)
        nursery.start_soon(ctx.run, agent)


async def catches(ctx, agent):
    try:
        await ctx.run(scripted(42))
    except Exception:
        await ctx.run(agent)


@pytest.mark.parametrize(
    ("flow", "error"),
    [(cancels, "cannot be left halfway"), (doubles, "run a Parallel"), (catches, "not 42")],
)
async def test_what_a_workflow_cannot_do_fails_the_run(autojump_clock, agent, flow, error):
    async with Runner(Workflow("flow", lambda ctx: flow(ctx, agent))) as runner:
        with pytest.raises(Exception):  # noqa: B017, PT011
            await runner.run("go", run_id="r")
        assert error in (await runner.get("r")).error


async def test_a_workflow_that_runs_itself_reaches_a_limit():
    async def flow(ctx):
        await ctx.run(endless)

    async with Runner(endless := Workflow("endless", flow)) as runner:
        with pytest.raises(RecursionError, match="keeps running itself"):
            await runner.run("go")


async def test_a_composed_agent_is_a_tool_too():
    team = Sequential("team", [says("a"), says("b", output_key="result")])
    boss = scripted(call("team", request="go"), "done", tools=[AgentTool(team)])
    async with Runner(boss) as runner:
        await runner.run("go", session="s")
        assert (await runner.session("s")).state == {"result": "b is done"}
    assert boss.model.requests[-1].messages[-1].value == "b is done"


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: Sequential("s", [says("a"), Loop("l", [says("a")])]), "a is used twice"),
        (lambda: says("a", sub_agents=[says("b", sub_agents=[says("a")])]), "a is used twice"),
        (lambda: Parallel("p", []), "nothing to run"),
        (lambda: Sequential("s", says("a")), r"write \[...\]"),
        (lambda: Sequential("s", ["a"]), "is not an agent"),
        (lambda: Loop("l", [says("a")], max_iterations=0), "over 0"),
        (lambda: Workflow("w", 42), "async function"),
        (lambda: Loop("l", [says("a")], hooks=Hooks(before_tool=print)), "would never run"),
    ],
)
def test_bad_input(make, error):
    with pytest.raises((TypeError, ValueError), match=error):
        make()


def test_a_list_that_is_changed_later_makes_no_cycle():
    agents = [says("a")]
    agents.append(loop := Loop("loop", agents))
    assert len(loop.agents) == 1


async def test_a_workflow_keeps_its_messages_and_changes_in_place_across_a_resume(store, gate):
    waits = scripted(call("gate"), "second", name="waits", tools=[gate.tool])

    async def flow(ctx):
        drafts = ctx.state.setdefault("drafts", [ctx.messages[-1].text])
        for agent in (says("first"), waits) if ctx.messages[-1].text == "go" else ():
            drafts.append((await ctx.run(agent)).text)

    async with Runner(Workflow("flow", flow), store=store) as runner:
        record = await stop_in(runner, gate, Detach(), session="s", state={"user:big": "x" * 99})
        gate.open()
        await finish(runner, record.id)
        session = await runner.session("s")
    assert session.state["drafts"] == ["go", "first is done", "second"]
    assert [bool(e._shared) for e in session.events if isinstance(e, AgentStarted)] == [
        False,
        True,
        False,
    ]


async def test_a_loop_that_asks_no_model_still_ends():
    idle = says("idle", hooks=Hooks(before_agent=lambda ctx: ctx.end_turn()))
    async with Runner(Loop("spin", [idle]), max_model_calls=1) as runner:
        with pytest.raises(ModelCallLimit, match="whether a loop never ends"):
            await runner.run("go")
