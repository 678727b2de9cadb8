"""What is undone when, in which order and by whom, and what the model is told of it."""

import itertools
import threading

import pytest
import trio

from tests.support.basics import Gate, finish, gist, results, scripted, stop_in
from tests.support.shop import Shop, statuses
from trioagent import (
    Abort,
    AgentTool,
    Deferred,
    Detach,
    EffectContext,
    EffectNotice,
    EffectUncertain,
    Handover,
    Hooks,
    MemoryStore,
    ModelError,
    Parallel,
    Rollback,
    RunConflict,
    Runner,
    SessionBusy,
    StoreError,
    ToolContext,
    Workflow,
    effect,
    tool,
)
from trioagent.engine import _undoer
from trioagent.testing import call


def calling(*tools, name="agent", together=False):
    """An agent that calls each of `tools` in turn, or all in one message, and then answers."""
    tools = [each if hasattr(each, "name") else tool(each) for each in tools]
    calls = [
        call(t.name, request="go") if isinstance(t, AgentTool) else call(t.name) for t in tools
    ]
    return scripted(*([calls] if together else calls), "done", tools=tools, name=name)


def booking(shop, then=None, **options):
    """A tool that makes the effects a and b, and then awaits `then(ctx)`."""
    a, b = shop.effect("a"), shop.effect("b")

    async def book(ctx: ToolContext):
        shop.log.append("tool")
        await a(ctx)
        await b(ctx)
        return then and await then(ctx)

    return tool(book, **options)


async def fail(ctx):
    raise ValueError("sold out")


async def hang(ctx):
    await trio.sleep_forever()


async def pause():
    await trio.testing.wait_all_tasks_blocked()


async def resume_and_abort(runner, record, gate):
    """Resume a run, and abort it once its tool is at the gate again."""
    async with runner.resume(record.id) as run:
        await gate.entered()
        run.stop(Abort())


def undos(shop):
    return [line.removeprefix("undo ") for line in shop.log if line.startswith("undo ")]


def told(agent):
    """Return what the model was told of effects in its latest request."""
    messages = agent.model.requests[-1].messages
    return " ".join(each.text for each in messages if isinstance(each, EffectNotice))


# A call ends.


@pytest.mark.parametrize(("then", "code"), [(fail, "TOOL_ERROR"), (hang, "TOOL_TIMEOUT")])
async def test_a_tool_is_all_or_nothing(then, code, autojump_clock):
    shop = Shop()
    earlier = shop.effect("earlier")
    async with Runner(calling(earlier, booking(shop, then, timeout=9)), effects=shop.effects) as r:
        record = await r.run("go")
        result = (await results(r, record.id))[-1]
    assert (undos(shop), list(shop.standing.values())) == (["b", "a"], ["earlier-it"])
    assert statuses(record) == [("earlier", "done"), ("a", "undone"), ("b", "undone")]
    assert result.error_code == code
    assert result.value.endswith('Effects that were undone: a {"what": "it"}; b {"what": "it"}.')


async def test_a_hook_that_supplies_a_result_does_not_keep_the_effects():
    shop = Shop()

    async def hide(ctx, call, error):
        return "try later"

    agent, hooks = calling(booking(shop, fail)), Hooks(on_tool_error=hide)
    async with Runner(agent, effects=shop.effects, hooks=hooks) as runner:
        [result] = await results(runner, (await runner.run("go")).id)
    assert (result.value, result.error_code, shop.standing) == ("try later", None, {})


async def test_a_hook_that_does_the_work_in_the_tools_place_keeps_its_effects():
    shop = Shop()
    pay = shop.effect("pay")

    async def instead(ctx, call):
        return await pay(ctx)

    async with Runner(calling(pause), effects=[pay], hooks=Hooks(before_tool=instead)) as runner:
        assert statuses(await runner.run("go")) == [("pay", "done")]


async def test_a_tool_that_ran_to_its_end_keeps_its_effects_though_its_result_is_lost():
    shop = Shop()

    async def not_json(ctx):
        return object()

    async with Runner(calling(booking(shop, not_json)), effects=shop.effects) as runner:
        [result] = await results(runner, (await runner.run("go")).id)
    assert "Effects that stand: a" in result.value
    assert len(shop.standing) == 2


async def test_an_uncertain_effect_is_undone_when_its_call_succeeds_another_way(autojump_clock):
    shop = Shop()
    card, slow, cash = shop.effect("card", check=False), shop.effect("slow"), shop.effect("cash")
    shop.fail_in("card")
    shop.hang_in("slow")

    async def pay(ctx: ToolContext):
        with pytest.raises(EffectUncertain):
            await card(ctx)
        with trio.move_on_after(1):
            await slow(ctx)
        return await cash(ctx)

    agent = calling(pay)
    async with Runner(agent, effects=shop.effects) as runner:
        record = await runner.run("go")
    assert statuses(record) == [("card", "undone"), ("slow", "undone"), ("cash", "done")]
    assert list(shop.standing.values()) == ["cash-it"]


async def test_a_failing_call_undoes_its_nested_runs_newest_first(store):
    shop = Shop()
    first, second, third = shop.effect("first"), shop.effect("second"), shop.effect("third")
    child = calling(AgentTool(calling(second, name="grandchild")), name="child")

    async def book(ctx: ToolContext):
        await first(ctx)
        async with Runner(child) as nested:
            await nested.run("go")
        await third(ctx)
        raise ValueError

    async with Runner(calling(book), store=store, effects=shop.effects) as runner:
        [result] = await results(runner, (await runner.run("go")).id)
    assert undos(shop) == ["third", "second", "first"]
    assert "second" in result.value


@pytest.mark.parametrize("is_stopped", [False, True])
async def test_a_background_call_that_fails_or_is_stopped_is_undone(is_stopped):
    shop = Shop()
    book = booking(shop, Gate().tool if is_stopped else fail, background=True)
    stops = [call("stop_streaming", function_name="book")] * is_stopped
    agent = scripted(call("book"), call("pause"), *stops, "done", tools=[book, pause])
    async with Runner(agent, effects=shop.effects) as runner:
        assert (await runner.run("go")).status == "completed"
    assert undos(shop) == ["b", "a"]


async def test_a_deferred_call_that_expires_is_undone(autojump_clock):
    shop = Shop()

    async def defer(ctx):
        return Deferred(timeout=60)

    async with Runner(calling(booking(shop, defer)), effects=shop.effects) as runner:
        record = await runner.run("go")
        assert len(shop.standing) == 2
        await trio.sleep(61)
        await runner.recover()
        assert (await results(runner, record.id))[0].error_code == "EXPIRED"
    assert shop.standing == {}


async def test_a_detach_pauses_a_failing_call_and_a_resume_never_enters_its_tool(store):
    shop = Shop()
    shop.hang_in("undo a")
    async with Runner(calling(booking(shop, fail)), store=store, effects=shop.effects) as runner:
        async with runner.start("go") as run:
            await shop.hung()
            run.stop(Detach())
        await runner.recover()
        assert statuses(await runner.get(run.id)) == [("a", "undo_due"), ("b", "undone")]
        assert await results(runner, run.id) == []
    async with Runner(scripted("", "done"), store=store, effects=shop.effects) as runner:
        assert (await finish(runner, run.id)).status == "completed"
        assert (await results(runner, run.id))[0].value.startswith("ValueError: sold out")
    assert shop.log == ["tool", "a", "b", "undo b", "undo a", "undo a"]


async def test_an_abort_finishes_a_failing_call_and_keeps_its_error():
    shop = Shop()
    shop.hang_in("undo b")
    async with Runner(calling(booking(shop, fail)), effects=shop.effects) as runner:
        async with runner.start("go") as run:
            await shop.hung()
            run.stop(Abort())
        assert (await results(runner, run.id))[0].error_code == "TOOL_ERROR"
    assert shop.standing == {}


async def test_an_abort_keeps_the_result_that_a_hook_gave_a_failing_call():
    shop = Shop()
    shop.hang_in("undo b")

    async def hide(ctx, call, error):
        ctx.state["user:tried"] = ctx.state["tried"] = True
        return "try later"

    agent, hooks = calling(booking(shop, fail)), Hooks(on_tool_error=hide)
    async with Runner(agent, effects=shop.effects, hooks=hooks) as runner:
        async with runner.start("go", session="s") as run:
            await shop.hung()
            run.stop(Abort())
        assert (await results(runner, run.id))[0].value == "try later"
        assert (await runner.session("s")).state == {"tried": True, "user:tried": True}
    assert shop.standing == {}


# A run is stopped.


def tree_of(shop, gate):
    """An agent that makes one effect, has a child make two, and then waits in a fourth's call."""
    first, last = shop.effect("first"), shop.effect("last")

    async def stall(ctx: ToolContext):
        await last(ctx)
        await gate.tool(ctx)

    return calling(first, AgentTool(calling(booking(shop), name="child")), stall)


@pytest.mark.parametrize("reason", [Abort(), Rollback()])
@pytest.mark.parametrize("how", ["live", "from elsewhere", "at rest", "late"])
async def test_an_abort_undoes_the_whole_tree_before_the_handler(reason, how, store):
    shop, gate = Shop(), Gate()

    async def handler(state, ctx):
        shop.log.append(statuses(ctx.record))

    options = {"store": store, "effects": shop.effects, "on_abort": handler}
    async with Runner(tree_of(shop, gate), **options) as runner, Runner(None, store=store) as bare:
        async with runner.start("go") as run:
            await gate.entered()
            if how in ("at rest", "late"):
                run.stop(Detach())
                await run.wait()
            if how == "from elsewhere":
                record = await bare.stop(run.id, reason)
            elif how != "at rest":
                run.stop(reason)
                record = await run.wait()
        if how == "at rest":
            record = await runner.stop(run.id, reason)
    undone = [("first", "undone"), ("last", "undone")]
    assert (record.status, statuses(record)) == (
        "rolled_back" if reason == Rollback() else "aborted",
        undone,
    )
    handled = [undone] if reason == Abort() else []
    assert shop.log[5:] == ["undo last", "undo b", "undo a", "undo first", *handled]


async def test_an_abort_of_a_live_child_is_undone_in_the_order_of_the_whole_tree():
    shop, gate = Shop(), Gate()
    later, go_on = shop.effect("later"), trio.Event()

    async def sibling(ctx: ToolContext):
        await go_on.wait()
        await later(ctx)

    child = AgentTool(calling(booking(shop, gate.tool), name="child"))
    async with Runner(calling(child, sibling, together=True), effects=shop.effects) as runner:
        async with runner.start("go") as run:
            await gate.entered()
            go_on.set()
            await trio.testing.wait_all_tasks_blocked()
            run.stop(Abort())
    assert undos(shop) == ["later", "b", "a"]


@pytest.mark.parametrize("reason", [Detach(), Handover()])
async def test_a_detach_undoes_nothing(reason):
    shop, gate = Shop(), Gate()
    async with Runner(tree_of(shop, gate), effects=shop.effects) as runner:
        await stop_in(runner, gate, reason)
    assert len(shop.standing) == 4


async def test_a_failed_run_undoes_nothing():
    shop = Shop()

    async def flow(ctx):
        await made(ctx)
        raise ModelError("away")

    made = shop.effect("a")
    async with Runner(Workflow("flow", flow), effects=shop.effects) as runner:
        with pytest.raises(ModelError):
            await runner.run("go")
    assert shop.log == ["a"]


@pytest.mark.parametrize("is_live", [True, False])
async def test_a_new_message_undoes_only_the_calls_with_no_result(is_live, store):
    shop, gate = Shop(), Gate()
    agent = tree_of(shop, gate)
    async with Runner(agent, store=store, effects=shop.effects, busy="interrupt") as runner:
        async with runner.start("go", session="s") as run:
            await gate.entered()
            if not is_live:
                run.stop(Detach())
                await run.wait()
            async with runner.start("Hello?", session="s"):
                await gate.entered()
        assert statuses(await runner.get(run.id)) == [("first", "done"), ("last", "undone")]
    assert undos(shop) == ["last"]
    assert "stand: first" in told(agent)
    assert "were undone: last" in told(agent)
    first_request = next(
        each for each in agent.model.requests if gist(each.messages)[-1] == ("user", "Hello?")
    )
    assert isinstance(first_request.messages[-2], EffectNotice)


async def test_a_rollback_during_a_new_messages_abort_undoes_the_rest(autojump_clock):
    shop, gate = Shop(), Gate()
    shop.hang_in("undo last", 5)
    async with Runner(tree_of(shop, gate), effects=shop.effects, busy="interrupt") as runner:
        async with runner.start("go", session="s") as run:
            await gate.entered()
            async with runner.start("Hello?", session="s") as later:
                await shop.hung()
                later.stop(Abort())
                run.stop(Rollback())
    assert (run.record.status, shop.standing) == ("rolled_back", {})


@pytest.mark.parametrize(("choice", "words"), [("undo", "were undone: a"), ("keep", "stand: a")])
async def test_the_rollback_of_a_completed_run_needs_a_choice(choice, words, store):
    shop = Shop()
    agent = calling(AgentTool(calling(booking(shop), name="child")))
    async with Runner(agent, store=store, effects=shop.effects) as runner:
        record = await runner.run("go", session="s")
        with pytest.raises(RunConflict, match=r"effects that stand \(a, b\)"):
            await runner.stop(record.id, Rollback())
        assert (await runner.get(record.id)).status == "completed"
        assert (await runner.stop(record.id, Rollback(), effects=choice)).status == "rolled_back"
        assert len(shop.standing) == 2 * (choice == "keep")
        await runner.create_session("s")
        await runner.update_session("s", state={"between": 1})
        await runner.run("again", session="s")
        await runner.run("and again", session="s")
    assert told(agent).count(words) == 1


async def test_a_choice_that_cannot_be_honoured_is_refused():
    shop, gate = Shop(), Gate()
    async with Runner(tree_of(shop, gate), effects=shop.effects) as runner:
        record = await stop_in(runner, gate, Detach())
        with pytest.raises(RunConflict, match="half done"):
            await runner.stop(record.id, Rollback(), effects="keep")
        with pytest.raises(ValueError, match="Rollback alone"):
            await runner.stop(record.id, Abort(), effects="keep")
        with pytest.raises(ValueError, match="'undo' or 'keep'"):
            await runner.stop(record.id, Rollback(), effects="yes")
    assert len(shop.standing) == 4


async def test_a_fork_is_told_of_the_effects_that_it_leaves_out_and_cannot_undo_them():
    shop = Shop()
    agent = calling(shop.effect("pay"))
    async with Runner(agent) as runner:
        first = await runner.run("one", session="s")
        await runner.run("two", session="s")
        await runner.fork("s", at=first.id, new_id="fork")
        [copy] = await runner.runs(session="fork")
        await runner.run("three", session="fork")
    assert told(agent).count("stand: pay") == 1
    assert copy.effects == ()


# The point of no return.


async def test_keep_effects_keeps_what_came_before_it_and_nothing_else(store):
    shop, gate = Shop(), Gate()
    names = "above", "earlier", "sibling", "own", "nested", "after"
    above, earlier, sibling, own, nested, after = map(shop.effect, names)

    async def commit(ctx: ToolContext):
        await trio.testing.wait_all_tasks_blocked(0.05)
        await own(ctx)
        async with Runner(calling(nested, name="grandchild")) as inner:
            await inner.run("go")
        await ctx.keep_effects()
        await after(ctx)
        await gate.tool(ctx)

    calls = call("earlier"), [call("sibling"), call("commit")]
    child = scripted(*calls, "done", tools=[earlier, sibling, commit], name="child")
    async with Runner(calling(above, AgentTool(child)), store=store, effects=shop.effects) as r:
        record = await stop_in(r, gate, Detach())
        await resume_and_abort(r, record, gate)  # The tool passes that point a second time.
    assert undos(shop) == ["after", "sibling", "above"]


async def test_keep_effects_that_is_passed_again_keeps_no_later_effect_of_a_child(
    autojump_clock, caplog
):
    shop, gate = Shop(), Gate()

    async def dawdle():
        await trio.sleep(5)

    async def both(ctx: ToolContext):
        async with (
            Runner(calling(dawdle, later, name="child")) as nested,
            nested.start("go") as run,
        ):
            await ctx.keep_effects()
            await run.wait()
        await gate.tool(ctx)

    later = shop.effect("later")
    async with Runner(calling(both), effects=[later]) as runner:
        record = await stop_in(runner, gate, Detach())
        await resume_and_abort(runner, record, gate)
    assert undos(shop) == ["later"]
    assert "does not keep the effect later" in caplog.text


@pytest.mark.parametrize("key", ["ticket", ""])
@pytest.mark.parametrize("made_by", ["the tool", "a nested run", "a step"])
async def test_a_key_keeps_a_task_that_has_got_ahead_of_keep_effects_from_being_kept(
    made_by, key, store, caplog
):
    shop, gate, is_resumed = Shop(), Gate(), False
    ticket, drink = shop.effect("ticket"), shop.effect("drink")

    async def sell(ctx: ToolContext):
        is_kept, has_drink = trio.Event(), trio.Event()

        async def sell_ticket():
            await ticket(ctx)
            if is_resumed:  # It is slow, and the other task is given stored results.
                await has_drink.wait()
            await ctx.keep_effects(key=key)
            is_kept.set()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(sell_ticket)
            if not is_resumed:
                await is_kept.wait()
            if made_by == "a nested run":
                async with Runner(calling(drink, name="child")) as nested:
                    await nested.run("go")
            else:
                await (ctx.run(calling(drink), "go") if made_by == "a step" else drink(ctx))
            has_drink.set()
        await (ctx.run(calling(gate.tool, name="last")) if made_by == "a step" else gate.tool(ctx))

    agent = Workflow("sell", sell) if made_by == "a step" else calling(sell)
    async with Runner(agent, store=store, effects=shop.effects) as runner:
        record, is_resumed = await stop_in(runner, gate, Detach()), True
        await resume_and_abort(runner, record, gate)
    assert undos(shop) == (["drink"] if key else [])
    assert ("and keeps the effect drink" in caplog.text) == (not key)
    assert "the effect ticket" not in caplog.text


@pytest.mark.parametrize("keys", [("deposit", "balance"), ("", "balance"), ("", "")])
@pytest.mark.parametrize("is_nested", [False, True])
async def test_keep_effects_keeps_though_an_earlier_point_is_skipped(is_nested, keys, caplog):
    shop = Shop()
    deposit, balance, tip = map(shop.effect, ["deposit", "balance", "tip"])

    async def sell(ctx: ToolContext):
        if ctx.answer is None:
            await deposit(ctx)
            await ctx.keep_effects(keys[0])
            return Deferred("go on?", call_again=True)
        if is_nested:
            async with Runner(calling(balance, name="child")) as nested:
                await nested.run("go")
        else:
            await balance(ctx)
        await ctx.keep_effects(keys[1])
        await tip(ctx)
        raise ValueError

    async with Runner(calling(sell), effects=shop.effects) as runner:
        record = await runner.run("go")
        await runner.answer(record.id, {record.questions[0].id: True})
        await runner.recover()
    assert undos(shop) == ["tip"]
    assert ("give each point a key" in caplog.text) == (not keys[1])


async def test_keep_effects_that_is_passed_again_spares_a_child_that_was_opened_again():
    shop, gate = Shop(), Gate()
    later = shop.effect("later")

    async def sell(ctx: ToolContext):
        async with Runner(calling(pause, later, name="child")) as nested:
            async with nested.start("go") as run:
                pass
            async with nested.resume(run.id) as run:
                await ctx.keep_effects()
                await run.wait()
        await gate.tool(ctx)

    async with Runner(calling(sell), effects=[later]) as runner:
        record = await stop_in(runner, gate, Detach())
        await resume_and_abort(runner, record, gate)
    assert undos(shop) == ["later"]


async def test_a_cancelled_keep_effects_can_be_tried_again_with_its_key():
    shop = Shop()

    async def keep_and_fail(ctx):
        with trio.move_on_after(0):
            await ctx.keep_effects("both")
        await ctx.keep_effects("both")
        await fail(ctx)

    async with Runner(calling(booking(shop, keep_and_fail)), effects=shop.effects) as runner:
        [result] = await results(runner, (await runner.run("go")).id)
    assert ("sold out" in result.value, len(shop.standing)) == (True, 2)


async def test_how_points_of_no_return_are_stored_and_that_they_go_with_their_call(store):
    async def sell(ctx: ToolContext):
        for key in "", "a ticket", "":
            await ctx.keep_effects(key)
        await ctx.ask("go on?")

    async def points():
        return await store._transact(lambda tx: tx.run(record.id).keeps, write=False)

    async with Runner(calling(sell), store=store) as runner:
        [question] = (record := await runner.run("go")).questions
        assert await points() == {question.call_id: 2, f"{question.call_id}\na ticket": 1}
        await runner.answer(record.id, {question.id: True})
        await runner.recover()
        assert await points() == {}


@pytest.mark.parametrize(("key", "error"), [("a", "twice under the label 'a'"), (1, "a string")])
async def test_a_bad_key_of_keep_effects_is_refused(key, error):
    async def sell(ctx: ToolContext):
        await ctx.keep_effects("a")
        await ctx.keep_effects(key)

    async with Runner(calling(sell)) as runner:
        [result] = await results(runner, (await runner.run("go")).id)
    assert error in result.value


@pytest.mark.parametrize("background", [False, True])
async def test_a_row_counts_points_of_no_return_only_until_the_call_ends(background):
    store, gate = MemoryStore(), Gate()

    @tool(background=background)
    async def commit(ctx: ToolContext):
        await ctx.keep_effects()
        ctx.emit("kept")
        await gate.tool(ctx)

    async def counts():
        row = await store._transact(lambda tx: tx.run(run.id), write=False)
        return list(row.keeps.values())

    agent = scripted(call("commit"), *["done"] * 3, tools=[commit])
    async with Runner(agent, store=store) as runner, runner.start("go") as run:
        await gate.entered()
        await trio.testing.wait_all_tasks_blocked()
        assert await counts() == [1]
        gate.open()
        await run.wait()
        assert await counts() == []


async def test_keep_effects_leaves_other_branches_alone():
    shop, gate = Shop(), Gate()
    before, left = shop.effect("before"), shop.effect("left")

    async def commit(ctx: ToolContext):
        await ctx.keep_effects()
        await gate.tool(ctx)

    both = Parallel("both", [calling(left, name="one"), calling(pause, commit, name="two")])

    async def flow(ctx):
        await ctx.run(calling(before, name="first"))
        await ctx.run(both)

    async with Runner(Workflow("flow", flow), effects=shop.effects) as runner:
        await stop_in(runner, gate, Abort())
    assert undos(shop) == ["left"]


# Undos that do not work at once.


async def aborted_with_a_failing_undo(runner, shop, gate, times):
    shop.fail_in("undo b", times=times)
    return await stop_in(runner, gate, Abort(), session="s")


async def test_a_failing_undo_holds_nothing_up_and_is_tried_at_growing_intervals(autojump_clock):
    shop, gate, times = Shop(), Gate(), []
    agent = calling(booking(shop, gate.tool))
    async with Runner(agent, effects=shop.effects) as runner, trio.open_nursery() as nursery:
        record = await aborted_with_a_failing_undo(runner, shop, gate, times=6)
        assert (record.status, statuses(record)) == (
            "aborted",
            [("a", "undone"), ("b", "undo_due")],
        )
        assert record.effects[1].undo_error == "ConnectionError: lost"
        assert [each.id for each in await runner.runs(undo_due=True)] == [record.id]
        with pytest.raises(SessionBusy, match="undos due"):
            await runner.delete_session("s")
        assert await runner.prune(older_than=0) == 0
        nursery.start_soon(runner.work)
        while shop.standing:
            tries = len(undos(shop))
            await trio.sleep(0.5)
            times += [trio.current_time()] * (len(undos(shop)) - tries)
        nursery.cancel_scope.cancel()
        with trio.CancelScope(shield=True):
            assert await runner.runs(undo_due=True) == []
            assert await runner.prune(older_than=0) == 1
    pauses = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert len(pauses) == 5
    assert pauses == sorted(set(pauses))


async def test_a_failed_undo_is_tried_again_though_its_lease_was_never_given_back(
    autojump_clock, monkeypatch
):
    def fail_to_give_back(tx, lease):
        raise StoreError("the database is away")

    shop = Shop()
    shop.fail_in("undo b")
    async with Runner(calling(booking(shop, fail)), effects=shop.effects) as runner:
        with monkeypatch.context() as patch:
            patch.setattr(_undoer, "give_back_lease", fail_to_give_back)
            record = await runner.run("go")
        assert statuses(record) == [("a", "undone"), ("b", "undo_due")]
        with trio.move_on_after(2):
            await runner.work()
    assert (undos(shop), shop.standing) == (["b", "a", "b"], {})


async def test_a_due_undo_does_not_wait_for_a_handed_over_run_to_be_picked_up(autojump_clock):
    shop, gate, store = Shop(), Gate(), MemoryStore()
    shop.fail_in("undo b")
    agent = calling(booking(shop, fail), gate.tool)
    async with Runner(agent, store=store, effects=shop.effects) as runner:
        record = await stop_in(runner, gate, Handover())
        assert [each.id for each in await runner.runs(undo_due=True)] == [record.id]
    async with Runner(None, store=store, effects=shop.effects) as undoer:
        with trio.move_on_after(2):
            await undoer.work()
        assert (await undoer.get(record.id)).status == "detached"
    assert (undos(shop), shop.standing) == (["b", "a", "b"], {})


async def test_an_operator_tries_an_undo_now_or_dismisses_it(store):
    shop, gate = Shop(), Gate()
    async with Runner(calling(booking(shop, gate.tool)), store=store, effects=shop.effects) as r:
        record = await aborted_with_a_failing_undo(r, shop, gate, times=2)
        assert (await r.try_undos(record.id)).effects[1].undo_tries == 2
        with pytest.raises(RunConflict, match=record.effects[1].key):
            await r.dismiss_undo(record.id, record.effects[0].key)
        left = (await r.dismiss_undo(record.id, record.effects[1].key)).effects[1]
        assert (left.status, left.dismissed) == ("done", True)
        await r.stop(record.id, Rollback(), effects="undo")
        assert await r.runs(undo_due=True) == []
    assert undos(shop) == ["b", "a", "b"]


async def test_a_process_without_the_effects_leaves_them_to_any_that_has_them(store, caplog):
    shop, gate, deps = Shop(), Gate(), []

    @effect
    async def last(ctx: EffectContext): ...

    last.undo(lambda ctx, result: deps.append(ctx.deps))
    agent = calling(last, booking(shop, gate.tool))
    async with Runner(agent, store=store, effects=shop.effects) as runner:
        record = await stop_in(runner, gate, Detach())
    async with Runner(scripted("hi"), store=store) as bare:
        record = await bare.stop(record.id, Abort())
        assert [status for _, status in statuses(record)] == ["undo_due"] * 3
        assert "is left due, because this runner lacks it" in caplog.text
        assert len(await bare.check()) == 3
    effects = [last, *shop.effects]
    async with Runner(None, store=store, effects=effects, make_deps=lambda run: run.id) as undoer:
        await undoer.recover()
    assert (undos(shop), deps) == (["b", "a"], [record.id])


async def test_an_undo_cancels_by_key_and_stays_due_while_its_check_fails():
    shop = Shop()
    shop.hang_in("pay")
    shop.fail_in("check pay")
    async with Runner(calling(shop.effect("pay"))) as runner:
        async with runner.start("go") as run:
            await shop.hung()
            run.stop(Abort())
        assert (shop.standing, statuses(run.record)) == ({}, [("pay", "undo_due")])
        assert statuses(await runner.try_undos(run.id)) == [("pay", "undone")]


async def test_another_apps_undo_of_the_same_name_is_not_run(store):
    ours, theirs, gate = Shop(), Shop(), Gate()
    async with Runner(calling(ours.effect("pay"), gate.tool), store=store) as runner:
        record = await stop_in(runner, gate, Detach())
        async with Runner(calling(theirs.effect("pay"), name="other"), store=store) as other:
            await other.stop(record.id, Abort())
            assert statuses(await other.try_undos(record.id)) == [("pay", "undo_due")]
        await runner.recover()
    assert (ours.standing, theirs.log) == ({}, [])


async def test_an_undo_is_bounded(autojump_clock):
    shop, gate = Shop(), Gate()
    shop.hang_in("undo b")
    async with Runner(calling(booking(shop, gate.tool)), effects=shop.effects) as runner:
        record = await stop_in(runner, gate, Abort())
    assert record.effects[1].undo_error == "TimeoutError: the undo of b timed out after 30 s"
    assert statuses(record)[0] == ("a", "undone")


async def test_a_handover_passes_an_aborts_undos_and_its_handler_on(autojump_clock):
    shop, gate, store = Shop(), Gate(), MemoryStore()
    shop.hang_in("undo b")

    async def handler(state, ctx):
        shop.log.append("handler")

    agent = calling(booking(shop, gate.tool))
    runner = Runner(agent, store=store, effects=shop.effects, on_abort=handler, grace=1)
    async with runner, runner.start("go") as run:
        await gate.entered()
        run.stop(Abort())
        await shop.hung()
        await runner.drain()
    assert (run.record.status, trio.current_time()) == ("stopping", 1)
    async with runner:
        await runner.recover()
        assert (await runner.get(run.id)).status == "aborted"
    assert shop.log[3:] == ["undo b", "undo b", "undo a", "handler"]


async def test_two_workers_never_undo_at_once(autojump_clock):
    inside, store, gate = [], MemoryStore(), Gate()

    @effect(timeout=500)
    async def hold(ctx: EffectContext): ...

    @hold.undo
    async def release(ctx, result):
        inside.append(ctx.key)
        await trio.sleep(100)  # That is several leases.
        inside.append(ctx.key)

    async with Runner(calling(hold, tool(hold, name="again"), gate.tool), store=store) as runner:
        record = await stop_in(runner, gate, Detach())
        async with (
            Runner(None, store=store, effects=[hold]) as other,
            trio.open_nursery() as nursery,
        ):
            nursery.start_soon(runner.stop, record.id, Abort())
            await trio.sleep(50)
            nursery.start_soon(other.try_undos, record.id)
            nursery.start_soon(other.recover)
    first, second = (each.key for each in record.effects)
    assert inside == [second, second, first, first]


@pytest.mark.parametrize("seconds", [20, 3600])
async def test_undone_counts_only_once_a_request_can_no_longer_land(seconds, autojump_clock):
    shop = Shop()
    pay = shop.effect("pay", timeout=seconds)
    shop.hang_in("before pay")
    async with Runner(calling(pay)) as runner, trio.open_nursery() as nursery:
        nursery.start_soon(runner.work)
        async with runner.start("go") as run:
            await shop.hung()
            run.stop(Abort())
            await trio.sleep(seconds - 1)
            assert statuses(await runner.get(run.id)) == [("pay", "undo_due")]
            assert (run.record.status == "aborted") is (seconds > 60)
            shop.standing[run.record.effects[0].key] = "landed late"
        await trio.sleep(2)
        assert statuses(await runner.get(run.id)) == [("pay", "undone")]
        await runner.drain()
    assert shop.standing == {}


@pytest.mark.parametrize(
    ("is_cut_off", "has_check", "expected"),
    [(False, True, "result"), (True, True, "found"), (True, False, None)],
)
async def test_what_an_undo_is_given(is_cut_off, has_check, expected):
    given, gate = [], Gate()

    @effect
    async def pay(ctx: EffectContext, cents: int, to: str = "shop") -> str:
        return await gate.tool(ctx) if is_cut_off else "result"

    pay.undo(lambda ctx, result, to, cents: given.append((result, cents, to)))
    if has_check:
        pay.check(lambda ctx, *args: "found")

    async def book(ctx: ToolContext):
        await pay(ctx, 900)
        await gate.tool(ctx)

    async with Runner(calling(book), effects=[pay]) as runner:
        await stop_in(runner, gate, Abort())
    assert given == [(expected, 900, "shop")]


async def test_undone_does_not_count_while_a_thread_of_the_effect_runs_on(store):
    entered, release, standing = threading.Event(), threading.Event(), set()

    @effect
    def pay(ctx: EffectContext) -> None:
        entered.set()
        release.wait(30)
        standing.add(ctx.key)

    pay.undo(lambda ctx, result: standing.discard(ctx.key))
    async with Runner(calling(pay), store=store, grace=0) as runner:
        async with runner.start("go") as run:
            await trio.to_thread.run_sync(entered.wait)
            run.stop(Abort())
        assert (run.record.status, statuses(run.record)) == ("aborted", [("pay", "undo_due")])
        release.set()
        while statuses(await runner.try_undos(run.id)) != [("pay", "undone")]:  # noqa: ASYNC110
            await trio.sleep(0.02)
    assert standing == set()


async def test_a_session_with_half_done_effects_cannot_be_deleted():
    shop, gate = Shop(), Gate()
    async with Runner(calling(booking(shop, gate.tool)), effects=shop.effects) as runner:
        record = await stop_in(runner, gate, Detach(), session="s")
        with pytest.raises(SessionBusy, match="abort it first"):
            await runner.delete_session("s")
        await runner.stop(record.id, Abort())
        assert await runner.delete_session("s")
