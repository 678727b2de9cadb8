"""What `max_model_calls` counts: the whole replies of one run's models."""

import pytest
import trio

from tests.support.basics import Stalling, finish, scripted
from trioagent import (
    Agent,
    AgentTool,
    Compaction,
    Detach,
    Hooks,
    Loop,
    ModelCallLimit,
    ModelError,
    ModelMessage,
    Parallel,
    Runner,
    Sequential,
    Summary,
    ToolResult,
    Workflow,
    tool,
)
from trioagent.testing import ScriptedModel, call


async def look():
    return "seen"


async def dawdle(*args):
    await trio.lowlevel.checkpoint()


def crowd(size, **options):
    return [scripted("one two three", name=f"a{n}", **options) for n in range(size)]


def asked(*agents):
    return sum(len(agent.model.requests) for agent in agents)


async def stored(runner, kind=ModelMessage):
    return [event async for event in runner.events("r") if isinstance(event, kind)]


async def run_to_the_limit(runner, calls):
    with pytest.raises(ModelCallLimit, match=f"has had {calls} model calls"):
        await runner.run("go", run_id="r")


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("hooks", [(), Hooks(after_model=dawdle)])
async def test_branches_share_the_limit_and_no_reply_is_lost(store, nested, hooks):
    agents = crowd(20)
    groups = [Parallel(f"group{n}", agents[n::4]) for n in range(4)]
    root = Parallel("all", groups if nested else agents)
    async with Runner(root, store=store, max_model_calls=2, hooks=hooks) as runner:
        await run_to_the_limit(runner, 2)
        assert asked(*agents) == (await runner.get("r")).usage.model_calls == 2
        replies = [(message.text, message.interrupted) for message in await stored(runner)]
    assert replies == [("one two three", False)] * 2


async def test_the_limit_waits_for_a_slow_reply_that_is_being_paid_for(autojump_clock):
    async def slowly(request):
        await trio.sleep(100)
        return "at last"

    slow, quick = Agent("slow", model=ScriptedModel(slowly)), scripted(call("look"), tools=[look])
    async with Runner(Parallel("both", [slow, quick]), max_model_calls=4) as runner:
        await run_to_the_limit(runner, 4)
        assert (await stored(runner))[-1].text == "at last"
    assert asked(quick) == 3


@pytest.mark.parametrize("in_a_workflow", [False, True])
async def test_the_limit_lets_the_calls_of_another_branch_finish(autojump_clock, in_a_workflow):
    @tool(replay=False)
    async def pay():
        await trio.sleep(4)
        return "paid"

    async def flow(ctx):
        await ctx.run(quick)

    payer = scripted(call("pay"), "done", name="payer", tools=[pay])
    quick = scripted(call("look"), tools=[look])
    root = Parallel("both", [payer, Workflow("flow", flow, [quick]) if in_a_workflow else quick])
    async with Runner(root, max_model_calls=3, grace=5) as runner:
        await run_to_the_limit(runner, 3)
        assert (await stored(runner, ToolResult))[-1].value == "paid"


@pytest.mark.parametrize(("background", "seconds"), [(False, 5), (True, 0)])
async def test_a_call_that_never_ends_cannot_hold_up_the_limit(autojump_clock, background, seconds):
    @tool(background=background)
    async def watch():
        await trio.sleep_forever()

    watcher = scripted(call("watch"), "watching", name="watcher", tools=[watch])
    root = Parallel("both", [watcher, scripted(call("look"), tools=[look])])
    async with Runner(root, max_model_calls=9, grace=5) as runner:
        began = trio.current_time()
        await run_to_the_limit(runner, 9)
        assert trio.current_time() - began == seconds


async def test_a_branch_gets_the_place_that_a_summary_gives_back(autojump_clock):
    async def summary(request):
        await trio.sleep(10)
        return "the gist"

    async def late(ctx):
        await trio.sleep(5)

    first = scripted(
        call("look"),
        name="first",
        tools=[look],
        compaction=Compaction(after_messages=2, keep=1, model=ScriptedModel(summary)),
        hooks=Hooks(before_model=lambda ctx, request: "from code" if request.step else None),
    )
    second = scripted("done", name="second", hooks=Hooks(before_agent=late))
    async with Runner(Parallel("both", [first, second]), max_model_calls=2) as runner:
        record = await runner.run("go", run_id="r")
        assert record.output == {"first": "from code", "second": "done"}
        assert len(await stored(runner, Summary)) == 1


async def test_the_limit_holds_across_resumes_and_its_last_call_can_be_used(store):
    root = Parallel("all", agents := crowd(6))
    for limit, calls in ((2, 2), (2, 2), (1, 2), (5, 5)):
        async with Runner(root, store=store, max_model_calls=limit) as runner:
            await run_to_the_limit(runner, calls)
        assert asked(*agents) == calls
    async with Runner(root, store=store, max_model_calls=6) as runner:
        assert (await finish(runner, "r")).status == "completed"
    assert [asked(agent) for agent in agents] == [1] * 6


async def test_each_run_of_a_session_and_each_nested_run_has_its_own_count(store):
    child = scripted(call("look"), "ok", name="child", tools=[look])
    boss = scripted(call("child", request="go"), "done", tools=[AgentTool(child)])
    async with Runner(boss, store=store, max_model_calls=2) as runner:
        for _ in range(2):
            assert (await runner.run("go", session="s")).text == "done"
    assert (asked(boss), asked(child)) == (4, 4)


async def own_answer(ctx):
    return "from code"


@pytest.mark.parametrize(
    "without_a_model",
    [
        lambda name: Workflow(name, own_answer),
        lambda name: scripted(name=name, hooks=Hooks(before_agent=own_answer)),
        lambda name: scripted(name=name, hooks=Hooks(before_model=lambda *_: "from code")),
    ],
    ids=["workflow", "before_agent", "before_model"],
)
async def test_answers_that_no_model_gave_do_not_count(store, without_a_model):
    first, second = crowd(2)
    root = Sequential("all", [*map(without_a_model, "xyz"), first, without_a_model("w"), second])
    async with Runner(root, store=store, max_model_calls=1) as runner:
        await run_to_the_limit(runner, 1)
    assert (asked(first), asked(second)) == (1, 0)
    async with Runner(root, store=store, max_model_calls=2) as runner:
        assert (await finish(runner, "r")).usage.model_calls == 2
        assert [message.text for message in await stored(runner)].count("from code") == 4


@pytest.mark.parametrize("hook", ["after_model", "after_agent"])
async def test_a_reply_that_a_hook_replaces_counts_once(hook):
    agents = crowd(3, hooks=Hooks(**{hook: lambda *_: "replaced"}))
    async with Runner(Sequential("all", agents), max_model_calls=2) as runner:
        await run_to_the_limit(runner, 2)
    assert [asked(agent) for agent in agents] == [1, 1, 0]


@pytest.mark.parametrize("limit", [2, 3, 4, 5])
async def test_summaries_do_not_count_and_none_is_paid_for_at_the_limit(store, limit):
    writer = scripted("the gist")
    compaction = Compaction(after_messages=2, keep=1, model=writer.model)
    agent = scripted(call("look"), tools=[look], compaction=compaction)
    for _ in range(2):
        async with Runner(agent, store=store, max_model_calls=limit) as runner:
            await run_to_the_limit(runner, limit)
            assert len(await stored(runner, Summary)) == asked(writer) == limit - 1
        assert asked(agent) == limit


@pytest.mark.parametrize("limit", [1, 2])
async def test_a_loop_of_replies_from_a_hook_is_bounded(limit):
    agent = scripted(tools=[look], hooks=Hooks(before_model=lambda *_: call("look")))
    async with Runner(agent, max_model_calls=limit) as runner:
        for _ in range(2):
            with pytest.raises(ModelCallLimit, match="whether a loop never ends"):
                await runner.run("go", run_id="r")
            assert len(await stored(runner)) == 64 * limit
    assert asked(agent) == 0


async def test_a_loop_of_workflows_is_bounded():
    async with Runner(Loop("spin", [Workflow("flow", own_answer)]), max_model_calls=2) as runner:
        with pytest.raises(ModelCallLimit, match="128 steps"):
            await runner.run("go")


async def test_a_loop_of_replies_in_place_of_a_failing_model_is_bounded():
    agent = scripted(42, tools=[look], hooks=Hooks(on_model_error=lambda *_: call("look")))
    async with Runner(agent, max_model_calls=3) as runner:
        await run_to_the_limit(runner, 3)
    assert asked(agent) == 3


@pytest.mark.parametrize("pieces", [(), ("half an",)])
async def test_a_request_that_was_cut_off_does_not_count(store, pieces):
    model = Stalling(*pieces)
    async with Runner(Agent("agent", model=model), store=store, max_model_calls=1) as runner:
        async with runner.start("go") as run:
            await model.stalled.wait()
            run.stop(Detach())
        assert (await finish(runner, run.id)).text == "the whole answer"


@pytest.mark.parametrize("reply", [42, ["half an answer", 42]], ids=["at once", "halfway"])
async def test_a_request_that_failed_does_not_count(store, reply):
    async with Runner(scripted(reply), store=store, max_model_calls=1) as runner:
        with pytest.raises(ModelError):
            await runner.run("go", run_id="r")
    agent = scripted(reply, fallback=scripted("from the fallback").model)
    async with Runner(agent, store=store, max_model_calls=1) as runner:
        assert (await finish(runner, "r")).text == "from the fallback"


async def test_a_failure_ends_the_branches_that_wait_at_the_limit(store):
    broken = [scripted(["half an answer", 42], name=f"a{n}") for n in range(3)]
    async with Runner(Parallel("all", broken), store=store, max_model_calls=1) as runner:
        with pytest.raises(ModelError, match="a scripted reply"):
            await runner.run("go", run_id="r")
    assert asked(*broken) == 1
    async with Runner(Parallel("all", crowd(3)), store=store, max_model_calls=3) as runner:
        assert (await finish(runner, "r")).status == "completed"
