"""Effects, undos and waits inside an asyncio application."""

import asyncio
import contextlib

import pytest

from tests.bridge.test_asyncio_runner import on_asyncio
from tests.support.basics import results, scripted
from tests.support.shop import Shop, statuses
from trioagent import (
    Abort,
    BadAnswer,
    EffectContext,
    Expired,
    Handover,
    Rollback,
    RunConflict,
    ToolContext,
    Workflow,
    effect,
)
from trioagent.testing import call
from trioagent_bridge import AsyncioRunner, asyncio_effect, asyncio_tool, call_asyncio


def agent_of(function):
    return scripted(call("work"), "done", tools=[asyncio_tool(function, name="work")])


@asyncio_effect
async def charge(ctx: EffectContext) -> None:
    await ctx.deps.put(("charge", asyncio.get_running_loop()))


@charge.undo
async def refund(ctx: EffectContext, result: None) -> None:
    await ctx.deps.put(("refund", asyncio.get_running_loop()))


@on_asyncio
async def test_a_cancel_with_an_abort_undoes_on_the_applications_loop_before_it_goes_on(tmp_path):
    bank, loop = asyncio.Queue(), asyncio.get_running_loop()

    async def work(ctx: ToolContext):
        await charge(ctx)
        await asyncio.Event().wait()

    options = {"effects": [charge], "make_deps": lambda record: bank, "store": tmp_path / "runs.db"}
    async with AsyncioRunner(agent_of(work), **options) as runner:
        task = asyncio.create_task(runner.run("go", run_id="r"))
        assert await bank.get() == ("charge", loop)
        task.cancel(Abort())
        await asyncio.wait([task])
        assert bank.get_nowait() == ("refund", loop)
        assert statuses(await runner.get("r")) == [("charge", "undone")]


@on_asyncio
async def test_work_wakes_runs_that_are_due_or_answered_and_ends_with_the_runner():
    went_on = asyncio.Queue()

    async def steps(ctx):
        answer = await ctx.ask("sure?")
        with pytest.raises(Expired):
            await ctx.ask("quick!", timeout=0.05, key="quick")
        went_on.put_nowait(answer)

    async with AsyncioRunner(Workflow("flow", lambda ctx: call_asyncio(steps, ctx))) as runner:
        worker = asyncio.create_task(runner.work())
        [question] = (record := await runner.run("go")).questions
        await runner.answer(record.id, {question.id: "yes"})
        with pytest.raises(BadAnswer):
            await runner.answer(record.id, {question.id: "no"})
        assert await went_on.get() == "yes"
    await worker


@on_asyncio
async def test_a_cancel_of_work_hands_its_runs_over():
    woke = asyncio.Event()

    async def work(ctx: ToolContext):
        await ctx.ask("sure?")
        woke.set()
        await asyncio.Event().wait()

    async with AsyncioRunner(agent_of(work)) as runner:
        record = await runner.run("go")
        await runner.answer(record.id, {record.questions[0].id: True})
        worker = asyncio.create_task(runner.work())
        await woke.wait()
        worker.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await worker
        assert type((await runner.get(record.id)).reason) is Handover


@on_asyncio
async def test_due_undos_are_listed_tried_and_dismissed():
    shop = Shop()
    first, second = shop.effect("first"), shop.effect("second")
    shop.fail_in("undo first")
    shop.fail_in("undo second", times=2)

    async def work(ctx: ToolContext):
        await first(ctx)
        await second(ctx)

    async with AsyncioRunner(agent_of(work), effects=shop.effects) as runner:
        run_id = (await runner.run("go")).id
        with pytest.raises(RunConflict):
            await runner.stop(run_id, Rollback())
        await runner.stop(run_id, Rollback(), effects="undo")
        assert [each.id for each in await runner.runs(undo_due=True)] == [run_id]
        record = await runner.try_undos(run_id)
        assert statuses(record) == [("first", "undone"), ("second", "undo_due")]
        await runner.dismiss_undo(run_id, record.effects[1].key)
        assert await runner.runs(undo_due=True) == []


@on_asyncio
async def test_a_plain_effect_that_is_asyncio_code_is_told_the_remedy():
    @effect
    async def work(ctx: EffectContext) -> None:
        await asyncio.sleep(0.001)

    async with AsyncioRunner(scripted(call("work"), "done", tools=[work])) as runner:
        [result] = await results(runner, (await runner.run("go")).id)
    assert "trioagent_bridge.asyncio_effect" in result.value


@on_asyncio
async def test_a_nested_run_that_waits_and_the_effects_beside_it_both_go_as_far_as_they_can():
    shop = Shop()
    step = shop.effect("step")

    async def ask(ctx: ToolContext):
        await step(ctx)
        await ctx.ask("sure?")

    async def chain(ctx):
        for number in range(8):
            await step.keyed(str(number))(ctx)

    async def work(ctx: ToolContext):
        async with AsyncioRunner(agent_of(ask)) as nested:
            await asyncio.gather(nested.run("go"), chain(ctx))

    async with AsyncioRunner(agent_of(work), effects=shop.effects) as runner:
        record = await runner.run("go")
        assert (record.status, len(shop.standing)) == ("waiting", 9)
        await runner.stop(record.id, Abort())
    assert not shop.standing
