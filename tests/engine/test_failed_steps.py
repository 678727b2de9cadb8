"""A workflow's steps with a message, a time limit, and a failure that the workflow gets back."""

import pytest
import trio

from tests.support.basics import Gate, Stalling, finish, gist, results, scripted, stop_in
from tests.support.shop import Shop, statuses
from trioagent import (
    Abort,
    Agent,
    AgentTool,
    Detach,
    EffectNotice,
    EffectUncertain,
    Hooks,
    ModelCallLimit,
    ModelError,
    Parallel,
    Runner,
    Toolset,
    Workflow,
    tool,
)
from trioagent.testing import ScriptedModel, call


def failing_after(*calls, tools=(), name="inner"):
    """An agent that makes `calls` in turn, and whose model then fails."""

    def reply(request):
        if request.step == len(calls):
            raise ModelError("the model is away")
        return calls[request.step]

    return Agent(name, model=ScriptedModel(reply), tools=tools)


def trying(inner, **options):
    """A workflow that tries `inner`, has `flow.last` go on, and answers with the error."""
    last = scripted("went on", name="last")

    async def flow(ctx):
        error = (await ctx.run(inner, on_error="return", **options)).error
        await ctx.run(last)
        return error or "no error"

    return Workflow("flow", flow, agents=[inner, last]), last


async def test_a_step_is_given_its_message_once_and_only_in_its_branch():
    gate = Gate()
    inner = scripted(call("gate"), "done", tools=[gate.tool], name="inner")
    other = scripted(call("gate"), "done", tools=[gate.tool], name="other")

    async def flow(ctx):
        await ctx.run(inner, "only for you")

    async with Runner(Parallel("both", [Workflow("flow", flow), other])) as runner:
        async with runner.start("go") as run:
            await gate.entered()
            await gate.entered()
        gate.open()
        await finish(runner, run.id)
    assert gist(inner.model.requests[-1].messages)[:3] == [
        ("user", "go"),
        ("user", "only for you"),
        ("model", "", "gate"),
    ]
    assert ("user", "only for you") not in gist(other.model.requests[-1].messages)


async def test_a_step_that_times_out_fails_the_run_and_can_be_resumed(autojump_clock):
    gate = Gate()

    async def flow(ctx):
        await ctx.run(scripted(call("gate"), "done", tools=[gate.tool]), timeout=5)

    async with Runner(Workflow("flow", flow)) as runner:
        with pytest.raises(TimeoutError, match="agent timed out after 5 s"):
            await runner.run("go", run_id="r")
        gate.open()
        assert (await finish(runner, "r")).text == "done"


async def test_a_failed_step_is_sealed_and_undone_and_the_next_is_told(store):
    shop, gate = Shop(), Gate(background=True)
    own, nested = shop.effect("own"), shop.effect("nested")
    child = AgentTool(scripted(call("nested"), "done", tools=[nested], name="child"))
    calls = call("own"), call("child", request="go"), call("gate")
    flow, last = trying(failing_after(*calls, tools=[own, child, gate.tool]))
    async with Runner(flow, store=store) as runner:
        record = await runner.run("go")
    assert (record.status, record.text) == ("completed", "ModelError: the model is away")
    assert shop.log == ["own", "nested", "undo nested", "undo own"]
    [notice] = [m for m in last.model.requests[0].messages if isinstance(m, EffectNotice)]
    assert "were undone: own" in notice.text


async def test_a_failure_in_one_branch_ends_the_whole_step_and_no_more(autojump_clock):
    gate, stalling, shop = Gate(), Stalling("half a"), Shop()

    async def confirm():
        raise AssertionError

    async def pause():
        await trio.sleep(1)

    async def napping(ctx):
        await ctx.ask("ok?")

    branches = [
        failing_after(call("pause"), tools=[pause]),
        scripted(call("gate"), "", tools=[gate.tool], name="busy"),
        scripted(call("confirm"), "", tools=[tool(confirm, confirm=True)], name="asking"),
        Agent("talking", model=stalling),
        Workflow("napping", napping),
    ]
    flow, _ = trying(Parallel("all", branches))
    beside = scripted(call("pause"), call("pay"), "paid", tools=[pause, shop.effect("pay")])
    async with Runner(Parallel("top", [flow, beside])) as runner:
        record = await runner.run("go")
        codes = {each.name: each.error_code for each in await results(runner, record.id)}
    assert (record.status, record.questions, statuses(record)) == (
        "completed",
        (),
        [("pay", "done")],
    )
    assert codes["gate"] == codes["confirm"] == "INVOCATION_ABORTED"
    assert isinstance(gate.reasons[0], Abort)


async def test_a_step_that_was_being_given_up_is_never_taken_again(store):
    shop = Shop()
    inner = failing_after(call("pay"), tools=[shop.effect("pay")])
    shop.hang_in("undo pay")
    async with Runner(trying(inner)[0], store=store) as runner, runner.start("go") as run:
        await shop.hung()
        run.stop(Detach())
    healthy = scripted("fine now", name="inner")
    async with Runner(trying(healthy)[0], store=store, effects=shop.effects) as runner:
        record = await finish(runner, run.id)
    assert (record.text, shop.standing) == ("ModelError: the model is away", {})
    assert healthy.model.requests == []


async def test_a_step_can_time_out_or_fail_before_its_start(autojump_clock):
    async def refuse(ctx):
        raise ValueError("no")

    for inner, error in [
        (Agent("inner", model=Stalling("half")), "TimeoutError: inner timed out after 5 s"),
        (scripted("", name="inner", hooks=Hooks(before_agent=refuse)), "ValueError: no"),
        (scripted("fine", name="inner"), "no error"),
    ]:
        async with Runner(trying(inner, timeout=5)[0]) as runner:
            assert (await runner.run("go")).text == error


async def test_a_step_that_fails_after_a_transfer_stays_failed_and_can_be_imported():
    passes = []

    async def flow(ctx):
        first = scripted(
            call("transfer_to_agent", agent_name="inner"), sub_agents=[failing_after()]
        )
        passes.append((await ctx.run(first, "try it", on_error="return")).error)
        await ctx.sleep(0)
        return await ctx.ask("and now?", timeout=1000)

    async with Runner(Workflow("flow", flow)) as runner, Runner(None, app="flow") as elsewhere:
        record = await runner.run("go", session="s")
        await finish(runner, record.id, answers={record.questions[0].id: "stop"})
        session = await runner.session("s")
        await elsewhere.import_session(session)
        assert await elsewhere.session("s") == session
        assert [each.status for each in await elsewhere.runs()] == ["completed"]
    assert passes == ["ModelError: the model is away"] * 2


async def test_a_step_that_has_succeeded_cannot_fail_on_a_later_pass():
    shop, opened = Shop(), []
    pay = shop.effect("pay")

    class OnlyOnce(Toolset):
        async def __aenter__(self):
            opened.append(self)
            assert len(opened) == 1
            return self

        async def get_tools(self, ctx):
            return []

        async def aclose(self): ...

    async def flow(ctx):
        inner = scripted(call("pay"), "paid", tools=[pay, OnlyOnce()])
        result = await ctx.run(inner, on_error="return")
        await ctx.ask("and now?")
        return result.text

    async with Runner(Workflow("flow", flow), effects=[pay]) as runner:
        record = await runner.run("go")
        record = await finish(runner, record.id, answers={record.questions[0].id: "stop"})
    assert (record.text, shop.log) == ("paid", ["pay"])


async def test_a_new_message_undoes_a_step_that_was_being_given_up(autojump_clock):
    shop = Shop()

    async def stubborn():
        with trio.CancelScope(shield=True):
            await trio.sleep(8)

    inner = scripted(call("pay"), call("stubborn"), "", tools=[shop.effect("pay"), stubborn])
    async with Runner(trying(inner, timeout=5)[0], busy="interrupt") as runner:
        async with runner.start("go", session="s") as run:
            await trio.sleep(6)
            async with runner.start("Hello?", session="s"):
                await run.wait()
        assert statuses(run.record) == [("pay", "undone")]


async def test_a_failed_steps_undo_that_this_runner_lacks_is_left_to_others(store):
    shop, gate = Shop(), Gate()
    inner = scripted(call("pay"), call("gate"), "", tools=[shop.effect("pay"), gate.tool])
    async with Runner(trying(inner)[0], store=store) as runner:
        record = await stop_in(runner, gate, Detach())
    gate.open()
    deployed = failing_after(None, None, tools=[gate.tool], name="agent")
    async with Runner(trying(deployed)[0], store=store) as runner:
        assert statuses(await finish(runner, record.id)) == [("pay", "undo_due")]
    async with Runner(None, store=store, effects=shop.effects) as undoer:
        await undoer.recover()
    assert shop.standing == {}


async def test_a_limit_of_the_run_is_no_failure_of_a_step():
    async def flow(ctx):
        while True:
            await ctx.run(scripted("again"), on_error="return")

    async with Runner(Workflow("flow", flow), max_model_calls=3) as runner:
        with pytest.raises(ModelCallLimit):
            await runner.run("go")


async def test_a_workflows_uncertain_effects_are_undone_at_its_end_and_its_kept_ones_never():
    shop, gate = Shop(), Gate()
    card, cash, tip = shop.effect("card", check=False), shop.effect("cash"), shop.effect("tip")
    shop.fail_in("card")

    async def pay(ctx):
        with pytest.raises(EffectUncertain):
            await card(ctx)
        await cash(ctx)

    async def flow(ctx):
        await ctx.run(Workflow("pay", pay))
        await ctx.keep_effects()
        await tip(ctx)
        await gate.tool(ctx)

    async with Runner(Workflow("flow", flow), effects=shop.effects) as runner:
        async with runner.start("go") as run:
            await gate.entered()
            assert shop.log == ["card", "cash", "undo card", "tip"]
            run.stop(Abort())
    assert list(shop.standing.values()) == ["cash-it"]
    assert [(each.call_id, each.step) for each in run.record.effects][-1] == (None, "0")


@pytest.mark.parametrize("options", [{"on_error": "ignore"}, {"timeout": -1}, {"message": 5}])
async def test_wrong_options_are_refused(options):
    async def flow(ctx):
        await ctx.run(scripted("hi"), **options)

    async with Runner(Workflow("flow", flow)) as runner:
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            await runner.run("go")
