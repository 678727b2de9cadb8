"""Effects and waits in asyncio code under `trio.run`, on each loop."""

import asyncio
import contextlib
import contextvars
from typing import assert_type

import anyio
import pytest
import trio

from tests.bridge.test_crossing import Signal, forever
from tests.support.basics import finish, receipts, results, scripted
from tests.support.shop import Shop, statuses
from trioagent import (
    NOT_DONE,
    Abort,
    Decline,
    Detach,
    EffectContext,
    EffectFailed,
    Expired,
    Hooks,
    NotDone,
    Retry,
    RunIncompatible,
    Runner,
    ToolContext,
    Workflow,
    current_stop_reason,
    effect,
)
from trioagent.testing import call
from trioagent_bridge import (
    asyncio_effect,
    asyncio_tool,
    call_asyncio,
    hold_asyncio,
    stream_asyncio,
)

pytestmark = pytest.mark.usefixtures("loop_kind")

DAY = 24 * 3600


def runner_of(function, effects=(), *, bridged=True, **options):
    tool = asyncio_tool(function, name="work") if bridged else function
    agent = scripted(call("work"), "done", tools=[tool])
    return Runner(agent, effects=effects, **options)


async def run_once(function, effects=(), **options):
    """Return the record of a run with one call to `function`, and that call's result."""
    async with runner_of(function, effects, **options) as runner:
        record = await runner.run("go")
        return record, next((each.value for each in await results(runner, record.id)), None)


async def stop_once(runner, ready, reason):
    async with runner.start("go") as run:
        await ready()
        run.stop(reason)
    return run.record


def slow_to_stop(entered):
    """Return an effect that is cut off, and has happened all the same."""

    @asyncio_effect
    async def pay(ctx: EffectContext) -> str:
        entered.set()
        with contextlib.suppress(asyncio.CancelledError):
            await forever()
        await asyncio.sleep(0)
        return "paid"

    return pay


async def gather(*jobs):
    return await asyncio.gather(*jobs)


async def in_group(*jobs):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(job) for job in jobs]
    return [task.result() for task in tasks]


async def deeply(first, *others):
    for _ in range(3):
        others = [in_group(gather(each)) for each in others]
    return await gather(first, *others)


side_by_side = pytest.mark.parametrize("together", [gather, in_group, deeply])


# asyncio_effect


@pytest.mark.parametrize("bridged", [False, True])
async def test_an_effect_its_check_and_its_undo_run_on_the_loop(bridged):
    log = []

    async def note(what):
        await asyncio.sleep(0)
        log.append((what, asyncio.get_running_loop()))

    @asyncio_effect(name="charge", retry=Retry(attempts=2, delay=0))
    async def pay(ctx: EffectContext, cents: int) -> int:
        await note(f"attempt {ctx.attempt}")
        if ctx.attempt == 1:
            raise ConnectionError
        return cents

    @pay.check
    async def find(ctx: EffectContext, cents: int) -> int | NotDone:
        await note("check")
        return NOT_DONE

    @pay.undo
    async def refund(ctx: EffectContext, paid: int | None, cents: int) -> None:
        await note(f"undo {paid}")

    async def work(ctx: ToolContext):
        raise ValueError(assert_type(await pay(ctx, 900), int))

    record, result = await run_once(work, [pay], bridged=bridged)
    assert [what for what, _ in log] == ["attempt 1", "check", "attempt 2", "undo 900"]
    assert len({loop for _, loop in log}) == 1
    assert statuses(record) == [("charge", "undone")]
    assert "ValueError: 900" in result


async def test_an_effect_is_cancelled_once_with_the_reason_and_checked_on_resume():
    entered, log = Signal(), []

    @asyncio_effect
    async def work(ctx: EffectContext) -> str:
        entered.set()
        try:
            await forever()
        except asyncio.CancelledError as cancel:
            await asyncio.sleep(0)
            log.append((cancel.args, current_stop_reason()))
            raise

    work.check(lambda ctx: "found")
    async with runner_of(work, bridged=False) as runner:
        record = await stop_once(runner, entered.wait, reason := Detach("later"))
        assert (log, statuses(record)) == ([((reason,), reason)], [("work", "running")])
        assert (await finish(runner, record.id)).effects[0].result == "found"


async def test_a_timeout_cancels_an_effect():
    @asyncio_effect(timeout=0.01)
    async def work(ctx: EffectContext) -> None:
        await forever()

    record, result = await run_once(work, bridged=False)
    assert statuses(record) == [("work", "uncertain")]
    assert "work timed out after 0.01 s" in result


async def test_the_undo_of_an_effect_that_outlives_its_grace_stays_due(caplog):
    entered, go = Signal(), asyncio.Event()

    @asyncio_effect
    async def work(ctx: EffectContext) -> None:
        entered.set()
        with contextlib.suppress(asyncio.CancelledError):
            await forever()
        await go.wait()

    async def let_go():
        go.set()
        await asyncio.sleep(0)

    work.undo(lambda ctx, result: None)
    async with runner_of(work, bridged=False, grace=0.01) as runner:
        record = await stop_once(runner, entered.wait, Abort())
        assert (receipts(record), statuses(record)) == (
            [("work", "pending")],
            [("work", "undo_due")],
        )
        await call_asyncio(let_go)
        assert statuses(await runner.try_undos(record.id)) == [("work", "undone")]
    assert "the asyncio task work is still running" in caplog.text


@pytest.mark.parametrize("bridged", [False, True])
@pytest.mark.parametrize(
    ("declare", "pause", "remedy"),
    [
        (effect, asyncio.sleep, "is asyncio code, and was run on Trio: declare the effect with"),
        (asyncio_effect, trio.sleep, "is Trio code, and was run on asyncio: use it without"),
    ],
)
async def test_code_on_the_wrong_loop_is_told_the_remedy(declare, pause, remedy, bridged, caplog):
    async def wrong(ctx, result=None):
        await pause(0.001)

    async def pay(ctx):
        await pause(0.001)

    async def work(ctx: ToolContext):
        with contextlib.suppress(EffectFailed):
            await checked(ctx)
        await undone(ctx)

    checked, undone = declare(pay, name="checked"), declare(pay, name="undone")
    checked.check(wrong)
    undone.undo(wrong)
    record, result = await run_once(work, [checked, undone], bridged=bridged)
    assert f"undone {remedy}" in result
    assert f"the check of checked {remedy}" in record.effects[0].error
    assert f"the undo of undone {remedy}" in record.effects[1].undo_error


# Effects in bridged tools


@side_by_side
async def test_a_tool_makes_effects_of_every_kind_side_by_side(together):
    tenant = contextvars.ContextVar("tenant")
    second = trio.Event()

    @effect
    async def on_trio(ctx: EffectContext) -> str:
        await second.wait()
        return tenant.get()

    @effect
    def in_thread(ctx: EffectContext) -> str:
        trio.from_thread.run_sync(second.set)
        return tenant.get()

    @asyncio_effect
    async def on_loop(ctx: EffectContext) -> str:
        return tenant.get()

    async def work(ctx: ToolContext):
        tenant.set("ann")
        return await together(on_trio(ctx), in_thread(ctx), on_loop(ctx))

    record, result = await run_once(work, [on_trio, in_thread, on_loop])
    assert repr(result).count("ann") == 3
    assert [each.status for each in record.effects] == ["done"] * 3


@pytest.mark.parametrize("together", [gather, in_group])
async def test_a_failure_cuts_off_the_effect_beside_it_and_all_are_undone(together):
    shop = Shop()
    hold, hang = shop.effect("hold"), shop.effect("hang")
    shop.hang_in("hang")

    @effect
    async def fail(ctx: EffectContext) -> None:
        await shop.hung()
        raise ConnectionError

    async def work(ctx: ToolContext):
        await hold(ctx)
        await together(hang(ctx), fail(ctx))

    record, _ = await run_once(work, [*shop.effects, fail])
    assert dict(statuses(record)) == {"hold": "undone", "hang": "undone", "fail": "uncertain"}
    assert not shop.standing


@side_by_side
async def test_a_stop_is_one_cancel_with_its_reason(together):
    shop, log = Shop(), []
    hold, hang = shop.effect("hold"), shop.effect("hang")
    shop.hang_in("hang")

    asleep = Signal()

    async def sleep(ctx):
        asleep.set()
        await ctx.sleep(DAY)

    async def both_have_begun():  # A stop before that would leave coroutines never awaited.
        await shop.hung()
        await asleep.wait()

    async def work(ctx: ToolContext):
        await hold(ctx)
        try:
            await together(hang(ctx), sleep(ctx))
        except Exception:
            log.append("caught")
        finally:
            for _ in range(50):
                await asyncio.sleep(0)
            log.append(current_stop_reason())
            try:
                await hold.keyed("late")(ctx)
            except asyncio.CancelledError as cancel:
                log.extend(cancel.args)
                raise

    async with runner_of(work, shop.effects) as runner:
        record = await stop_once(runner, both_have_begun, reason := Abort("no"))
    assert log == [reason, reason]
    assert receipts(record) == [("work", "cancelled")]
    assert statuses(record) == [("hold", "undone"), ("hang", "undone")]


@pytest.mark.parametrize("goes_on", [False, True])
async def test_a_result_within_the_grace_is_given_and_the_cancel_comes_next(goes_on):
    pay, log = slow_to_stop(entered := Signal()), []

    async def work(ctx: ToolContext):
        log.append(await pay(ctx))
        if goes_on:
            await forever()
        return "booked"

    async with runner_of(work, [pay]) as runner:
        record = await stop_once(runner, entered.wait, Detach())
    assert (log, statuses(record)) == (["paid"], [("pay", "done")])
    assert receipts(record) == [("work", "cancelled" if goes_on else "completed")]


async def test_a_result_within_the_grace_is_stored_though_gather_has_left():
    pay = slow_to_stop(entered := Signal())

    async def work(ctx: ToolContext):
        await asyncio.gather(pay(ctx), forever())

    async with runner_of(work, [pay]) as runner:
        record = await stop_once(runner, entered.wait, Detach())
    assert (receipts(record), statuses(record)) == ([("work", "cancelled")], [("pay", "done")])


@contextlib.asynccontextmanager
async def by_timeout(entered):
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(None) as timeout:
            entered.add_done_callback(lambda _: timeout.reschedule(0))
            yield


@contextlib.asynccontextmanager
async def by_anyio(entered):
    with anyio.CancelScope() as scope:
        entered.add_done_callback(lambda _: scope.cancel())
        yield


@pytest.mark.parametrize("limited", [by_timeout, by_anyio])
@pytest.mark.parametrize("how", ["is cut off", "returns", "returns, and the block goes on"])
async def test_the_tools_own_cancel_reaches_an_effect_and_stays_in_its_block(limited, how):
    @asyncio_effect
    async def pay(ctx: EffectContext) -> str:
        entered.set_result(None)
        with contextlib.suppress(*[asyncio.CancelledError] * (how != "is cut off")):
            await forever()
        return "paid"

    async def work(ctx: ToolContext):
        nonlocal entered
        entered, paid = asyncio.get_running_loop().create_future(), "unpaid"
        async with limited(entered):
            paid = await pay(ctx)
            if how == "returns, and the block goes on":
                await forever()
        for _ in range(5):
            await asyncio.sleep(0)
        return paid, asyncio.current_task().cancelling()

    entered = None
    record, result = await run_once(work, [pay])
    expected = ("unpaid", "uncertain") if how == "is cut off" else ("paid", "done")
    assert (*result, record.effects[0].status) == (expected[0], 0, expected[1])


@pytest.mark.parametrize("limited", [by_timeout, by_anyio])
async def test_a_stop_that_follows_the_tools_own_cancel_is_not_lost(limited):
    unwinding = Signal()

    @asyncio_effect
    async def pay(ctx: EffectContext) -> None:
        entered.set_result(None)
        with contextlib.suppress(asyncio.CancelledError):
            await forever()
        unwinding.set()
        while current_stop_reason() is None:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        await asyncio.sleep(0.005)

    async def work(ctx: ToolContext):
        nonlocal entered
        entered = asyncio.get_running_loop().create_future()
        async with limited(entered):
            await pay(ctx)
        await forever()

    entered = None
    async with runner_of(work, [pay]) as runner:
        record = await stop_once(runner, unwinding.wait, Detach())
    assert (receipts(record), statuses(record)) == ([("work", "cancelled")], [("pay", "done")])


async def test_changed_arguments_cannot_be_caught():
    shop, amounts, caught = Shop(), ["900", "901"], []
    charge = shop.effect("charge")

    async def work(ctx: ToolContext):
        try:
            await charge(ctx, amounts.pop(0))
            await ctx.ask("sure?")
        except Exception as error:
            caught.append(error)

    async with runner_of(work, shop.effects) as runner:
        [question] = (record := await runner.run("go")).questions
        await runner.answer(record.id, {question.id: True})
        with pytest.raises(RunIncompatible, match="901"):
            await finish(runner, record.id)
    assert (caught, shop.log) == ([], ["charge"])


async def test_keep_effects_keeps():
    shop = Shop()
    first, second = shop.effect("first"), shop.effect("second")

    async def work(ctx: ToolContext):
        await first(ctx)
        await ctx.keep_effects()
        await second(ctx)
        raise ValueError

    record, _ = await run_once(work, shop.effects)
    assert statuses(record) == [("first", "done"), ("second", "undone")]


async def test_keep_effects_with_a_key_keeps_no_task_that_has_got_ahead_of_it():
    shop, is_resumed = Shop(), False
    ticket, drink = shop.effect("ticket"), shop.effect("drink")

    async def work(ctx: ToolContext):
        is_kept, has_drink = asyncio.Event(), asyncio.Event()

        async def sell_ticket():
            await ticket(ctx)
            if is_resumed:
                await has_drink.wait()
            await ctx.keep_effects(key="ticket")
            is_kept.set()

        async def sell_drink():
            if not is_resumed:
                await is_kept.wait()
            await drink(ctx)
            has_drink.set()

        await gather(sell_ticket(), sell_drink())
        await ctx.ask("with ice?")
        raise ValueError

    async with runner_of(work, shop.effects) as runner:
        [question] = (record := await runner.run("go")).questions
        is_resumed = True
        await runner.answer(record.id, {question.id: True})
        [record] = await runner.recover()
    assert statuses(record) == [("ticket", "done"), ("drink", "undone")]


@pytest.mark.parametrize("bridged", [False, True])
@pytest.mark.parametrize("how", ["its own context", "the tool's", "in a task", "a sleep"])
async def test_an_effect_inside_another_is_refused(bridged, how):
    shop, contexts = Shop(), []
    inner = shop.effect("inner")

    @asyncio_effect
    async def outer(ctx: EffectContext) -> None:
        [tools] = contexts
        if how == "a sleep":
            await tools.sleep(DAY)
        job = inner(ctx if how == "its own context" else tools)
        await (asyncio.create_task(job) if how == "in a task" else job)

    async def work(ctx: ToolContext):
        contexts.append(ctx)
        await outer(ctx)

    _, result = await run_once(work, [inner, outer], bridged=bridged)
    assert "was awaited inside" in result
    assert not shop.log


async def test_a_task_that_outlives_its_tool_is_cut_off_and_then_refused():
    shop, tasks = Shop(), []
    hang, late = shop.effect("hang"), shop.effect("late")
    shop.hang_in("hang")

    @effect
    async def until_hung(ctx: EffectContext) -> None:
        await shop.hung()

    async def linger(ctx):
        with contextlib.suppress(asyncio.CancelledError):
            await hang(ctx)
        await late(ctx)

    async def work(ctx: ToolContext):
        tasks.append(asyncio.create_task(linger(ctx)))
        await until_hung(ctx)

    record, _ = await run_once(work, [*shop.effects, until_hung])
    assert dict(statuses(record)) == {"hang": "undone", "until_hung": "done"}
    with pytest.raises(RuntimeError, match="has outlived the call"):
        await call_asyncio(lambda: tasks[0])


async def test_an_effect_on_a_loop_of_the_tools_own_is_refused():
    shop = Shop()
    hold = shop.effect("hold")

    async def work(ctx: ToolContext):
        with contextlib.closing(asyncio.SelectorEventLoop()) as other:
            await asyncio.to_thread(other.run_until_complete, hold(ctx))

    _, result = await run_once(work, shop.effects)
    assert "on another loop than that of its tool" in result
    assert not shop.log


# Waits


async def test_a_tool_rests_by_a_cancel_and_goes_on_from_its_top():
    shop, log = Shop(), []
    hold = shop.effect("hold")

    async def work(ctx: ToolContext):
        await hold(ctx)
        await ctx.sleep(0.001)
        with pytest.raises(Expired):
            await ctx.ask("quick!", timeout=0, key="quick")
        try:
            return (await ctx.ask("sure?")).why
        except Exception:
            log.append("caught")
        finally:
            await asyncio.sleep(0)
            log.append("unwound")

    async with runner_of(work, shop.effects) as runner:
        record = await runner.run("go")
        assert (record.status, receipts(record)) == ("waiting", [("work", "deferred")])
        await runner.answer(record.id, {record.questions[0].id: Decline("too dear")})
        await runner.recover()
        assert (await results(runner, record.id))[0].value == "too dear"
    assert (log, shop.log) == (["unwound"] * 2, ["hold"])


@side_by_side
async def test_a_tool_rests_only_when_all_its_tasks_wait(together):
    shop = Shop()
    step = shop.effect("step")

    async def chain(ctx, name):
        await step.keyed(f"{name} 1")(ctx)
        await ctx.keep_effects()
        await gather(step.keyed(f"{name} 2")(ctx))
        await ctx.ask(name, key=name)
        await in_group(step.keyed(f"{name} 3")(ctx))
        await step.keyed(f"{name} 4")(ctx)

    async def work(ctx: ToolContext):
        await together(ctx.sleep(DAY), chain(ctx, "a"), chain(ctx, "b"))

    async with runner_of(work, shop.effects) as runner:
        record = await runner.run("go")
        asked = {each.details: each.id for each in record.questions}
        assert (sorted(asked), len(shop.log)) == (["a", "b"], 4)
        await runner.answer(record.id, {asked["b"]: True})
        [record] = await runner.recover()
    assert record.status == "waiting"
    assert [each.label for each in record.effects[4:]] == ["b 3", "b 4"]


async def test_the_first_of_two_waits_to_end_wins():
    async def work(ctx: ToolContext):
        sleep, ask = map(asyncio.create_task, [ctx.sleep(DAY), ctx.ask("sure?")])
        await asyncio.wait([sleep, ask], return_when=asyncio.FIRST_COMPLETED)
        sleep.cancel()
        await asyncio.wait([sleep])
        return ask.result()

    async with runner_of(work) as runner:
        record = await runner.run("go")
        await runner.answer(record.id, {record.questions[0].id: "yes"})
        [record] = await runner.recover()
        assert (record.status, record.wakes_at) == ("completed", None)
        assert (await results(runner, record.id))[0].value == "yes"


@pytest.mark.parametrize("order", ["ab", "ba"])
async def test_a_race_goes_to_the_earlier_answer_in_every_pass(order):
    winners = []

    async def work(ctx: ToolContext):
        asked = [gather(ctx.ask("a", key="a")), in_group(gather(ctx.ask("b", key="b")))]
        tasks = {asyncio.create_task(each): name for each, name in zip(asked, "ab", strict=True)}
        done, others = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        winners.append([tasks[each] for each in done])
        for each in others:
            each.cancel()
        await ctx.ask("c")

    async with runner_of(work) as runner:
        record = await runner.run("go")
        ids = {each.details: each.id for each in record.questions}
        for name in order:
            await runner.answer(record.id, {ids[name]: True})
        [record] = await runner.recover()
        await runner.answer(record.id, {record.questions[0].id: True})
        assert [each.status for each in await runner.recover()] == ["completed"]
    assert winners == [[order[0]]] * 2


# Other asyncio code


@side_by_side
async def test_a_workflow_takes_steps_makes_effects_and_waits(together):
    shop = Shop()
    hold = shop.effect("hold")

    async def confirm(ctx: ToolContext):
        return await ctx.ask("inner")

    clerk = scripted(call("confirm"), "filed", tools=[confirm], name="clerk")

    async def steps(ctx):
        await ctx.ask("outer")
        step, _ = await together(ctx.run(clerk, "File it."), hold(ctx))
        return step.text

    flow = Workflow("flow", lambda ctx: call_asyncio(steps, ctx), agents=[clerk])
    async with Runner(flow, effects=shop.effects) as runner:
        record = await runner.run("go")
        for details, made in (("outer", []), ("inner", ["hold"])):
            [question] = record.questions
            assert (question.details, shop.log) == (details, made)
            await runner.answer(record.id, {question.id: True})
            [record] = await runner.recover()
    assert (record.text, shop.log) == ("filed", ["hold"])


async def test_a_hook_makes_an_effect_and_asks():
    shop = Shop()
    audit = shop.effect("audit")

    async def before_tool(ctx, call):
        await audit(ctx)
        ctx.state["by"] = await ctx.ask("by whom?")

    async def work(ctx: ToolContext):
        return ctx.state["by"]

    hooks = Hooks(before_tool=before_tool, via=call_asyncio)
    async with runner_of(work, shop.effects, hooks=hooks) as runner:
        record = await runner.run("go")
        await runner.answer(record.id, {record.questions[0].id: "this"})
        await runner.recover()
        assert ((await results(runner, record.id))[0].value, shop.log) == ("this", ["audit"])


async def test_a_stream_and_a_context_manager_make_effects_and_wait():
    shop = Shop()
    hold, charge = shop.effect("hold"), shop.effect("charge")

    @contextlib.asynccontextmanager
    async def booking(ctx):
        yield await hold(ctx)
        await charge(ctx)

    async def answers(ctx):
        yield await ctx.ask("sure?")

    async def work(ctx: ToolContext):
        async with hold_asyncio(booking, ctx) as held, stream_asyncio(answers, ctx) as items:
            return [held, *[item async for item in items]]

    async with runner_of(work, shop.effects, bridged=False) as runner:
        record = await runner.run("go")
        await runner.answer(record.id, {record.questions[0].id: "yes"})
        await runner.recover()
        assert (await results(runner, record.id))[0].value == ["hold-it", "yes"]
    assert shop.log == ["hold", "charge"]
