"""Sleeps, questions with deadlines, and answers from any process."""

import contextvars
import datetime
import math
import typing
import uuid

import pydantic
import pytest
import trio

from tests.support.basics import Gate, finish, receipts, results, scripted, stop_in, until
from tests.support.shop import Shop
from trioagent import (
    Abort,
    AgentTool,
    BadAnswer,
    Decline,
    Deferred,
    Detach,
    Expired,
    Handover,
    MemoryStore,
    Parallel,
    Question,
    Resting,
    RunIncompatible,
    Runner,
    SessionBusy,
    Tool,
    ToolContext,
    Workflow,
    current_stop_reason,
    effect,
    tool,
)
from trioagent.testing import call

DAY = 86400


def agent_of(*bodies, name="agent", **options):
    """An agent that makes one call for each of `bodies` side by side, which runs `body(ctx)`."""

    def as_tool(body, number):
        async def work(ctx: ToolContext):
            return await body(ctx)

        return tool(work, name=f"work{number}", **options)

    tools = [as_tool(body, number) for number, body in enumerate(bodies)]
    return scripted([call(each.name) for each in tools], "done", tools=tools, name=name)


def nested(agent):
    return scripted(call(agent.name, request="go"), "done", tools=[AgentTool(agent)], name="outer")


async def values(runner, run_id):
    return [each.error_code or each.value for each in await results(runner, run_id)]


# Sleeping.


async def test_a_short_sleep_stays_in_place(autojump_clock):
    attempts = []

    async def nap(ctx):
        attempts.append(ctx.attempt)
        await ctx.sleep(5)
        return trio.current_time()

    async with Runner(agent_of(nap)) as runner:
        record = await runner.run("go")
        [woke_at] = await values(runner, record.id)
    assert (record.status, attempts) == ("completed", [1])
    assert 5 <= woke_at < 5.01


@pytest.mark.parametrize("wrap", [lambda agent: agent, nested, lambda a: Parallel("all", [a])])
async def test_a_long_sleep_rests_and_ends_once_at_its_time(wrap, autojump_clock):
    shop, log = Shop(), []
    hold = shop.effect("hold")

    async def nap(ctx):
        ctx.add_cleanup(lambda: log.append("cleanup"))
        await hold(ctx)
        try:
            await ctx.sleep(30 * DAY)
        finally:
            log.append(current_stop_reason())
        log.append(trio.current_time())

    async with Runner(wrap(agent_of(nap, timeout=60)), effects=[hold]) as runner:
        record = await runner.run("go", session="s")
        assert (record.status, record.questions) == ("waiting", ())
        assert [status for _, status in receipts(record)] == ["deferred"]
        ahead = record.wakes_at - datetime.datetime.now(datetime.UTC)
        assert ahead.total_seconds() == pytest.approx(30 * DAY, abs=600)
        assert log == [Detach("it waits for an answer"), "cleanup"]
        with pytest.raises(SessionBusy, match="sleeps"):
            await runner.run("Hello?", session="s")
        await trio.sleep(30 * DAY - 1)
        assert await runner.recover() == []
        assert (await finish(runner, record.id)).wakes_at == record.wakes_at
        assert len(log) == 2
        with trio.move_on_after(DAY):
            await runner.work()
        record = await runner.get(record.id)
    assert (record.status, record.wakes_at, shop.log) == ("completed", None, ["hold"])
    assert len(log) == 5
    assert 30 * DAY <= log[3] < 30 * DAY + 0.01


async def test_a_stop_does_not_move_a_deadline(autojump_clock):
    async def nap(ctx):
        await ctx.sleep(4)
        return trio.current_time()

    async with Runner(agent_of(nap)) as runner:
        async with runner.start("go") as run:
            await trio.sleep(3)
        await finish(runner, run.id)
        assert await values(runner, run.id) == [pytest.approx(4, abs=0.01)]


@pytest.mark.parametrize("place", ["message", "branch", "tool", "child of the same call"])
async def test_a_wait_goes_on_while_its_siblings_run(place, autojump_clock):
    times = []

    async def nap(ctx):
        await ctx.sleep(100)
        times.append(trio.current_time())

    async def toil(ctx):
        await trio.sleep(1000)

    async def run_child(body, name):
        async with Runner(agent_of(body, name=name)) as inner:
            await inner.run("go")

    async def both(ctx):
        async with trio.open_nursery() as nursery:
            if place == "tool":
                nursery.start_soon(nap, ctx)
            else:
                nursery.start_soon(run_child, nap, "one")
            nursery.start_soon(run_child, toil, "two")

    agent = {
        "message": agent_of(nap, toil),
        "branch": Parallel("all", [agent_of(nap, name="one"), agent_of(toil, name="two")]),
    }.get(place, agent_of(both))
    async with Runner(agent) as runner:
        assert (await runner.run("go")).status == "completed"
    assert times == [pytest.approx(100, abs=0.01)]


@pytest.mark.parametrize("place", ["tool", "child", "background", "workflow"])
async def test_nothing_rests_while_an_effect_is_running(place, autojump_clock):
    shop = Shop()
    pay = shop.effect("pay")
    shop.hang_in("pay", 50)

    def ask(ctx):
        return ctx.ask("ok?")

    async def ask_in_child(ctx):
        async with Runner(agent_of(ask, name="child")) as inner:
            await inner.run("go")

    async def both(ctx):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ask_in_child if place == "child" else ask, ctx)
            await pay(ctx)
            await pay.keyed("second")(ctx)

    agent = Workflow("flow", both) if place == "workflow" else agent_of(both)
    if place == "background":
        tools = [tool(pay, background=True), *agent_of(ask).tools]
        agent = scripted(call("pay"), call("work0"), "done", tools=tools)
    async with Runner(agent, effects=[pay]) as runner:
        record = await runner.run("go")
    assert (record.status, len(record.questions)) == ("waiting", 1)
    assert [each.status for each in record.effects] == ["done"] * (1 + (place != "background"))


@pytest.mark.parametrize(("seconds", "asked"), [(4, ["a", "b"]), (math.inf, ["a"])])
async def test_a_tools_other_tasks_are_given_time_before_it_rests(seconds, asked, autojump_clock):
    async def both(ctx):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ctx.ask, "a")
            await trio.sleep(seconds)
            await ctx.ask("b", key="b")

    async with Runner(agent_of(both)) as runner:
        assert [each.details for each in (await runner.run("go")).questions] == asked
    assert trio.current_time() == pytest.approx(min(seconds, 5), abs=0.1)


async def test_a_woken_branch_does_not_run_in_the_context_of_whoever_answered():
    who, seen, gate = contextvars.ContextVar("who"), [], Gate()

    async def ask(ctx):
        await ctx.ask("ok?")
        seen.append(who.get())
        gate.open()

    who.set("the caller")
    agent = Parallel("all", [agent_of(ask, name="one"), agent_of(gate.tool, name="two")])
    async with Runner(agent) as runner, runner.start("go") as run:
        await trio.testing.wait_all_tasks_blocked()
        who.set("the webhook")
        await runner.answer(run.id, {run.record.questions[0].id: True})
        await run.wait()
    assert seen == ["the caller"]


async def test_a_background_tool_can_wait(autojump_clock):
    async def nap(ctx):
        await ctx.sleep(DAY)
        return "awake"

    agent = agent_of(nap, background=True)
    async with Runner(agent) as runner:
        record = await runner.run("go")
        assert record.status == "waiting"
        await trio.sleep(DAY + 1)
        assert [each.status for each in await runner.recover()] == ["completed"]
    assert agent.model.requests[-1].messages[-1].value == "awake"


async def test_a_stopped_run_is_not_woken(autojump_clock):
    async with Runner(agent_of(lambda ctx: ctx.sleep(DAY))) as runner:
        record = await runner.stop((await runner.run("go")).id, Abort())
        await trio.sleep(2 * DAY)
        assert (record.wakes_at, await runner.recover()) == (None, [])


async def test_a_cancel_of_work_hands_its_runs_over(autojump_clock):
    gate, store = Gate(), MemoryStore()

    async def nap(ctx):
        await ctx.sleep(10)
        await gate.tool(ctx)

    async with Runner(agent_of(nap), store=store) as runner:
        records = [await runner.run("go") for _ in range(3)]
        with trio.move_on_after(60):
            await runner.work(limit=2)
        stopped = [await runner.get(each.id) for each in records]
        assert sorted(each.status for each in stopped) == ["detached", "detached", "waiting"]
        assert all(isinstance(each.reason, Handover | None) for each in stopped)
        gate.open()
        with trio.move_on_after(60):
            await runner.work(limit=2)
        assert len(await runner.runs(status="completed")) == 3


# Asking.


@pytest.mark.parametrize("wrap", [lambda agent: agent, nested])
async def test_questions_are_answered_by_id_in_any_order_with_no_agent(wrap, store):
    got = {}

    async def ask(ctx):
        async def one(key):
            got[key] = await ctx.ask({"about": key}, key=key)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(one, "a")
            nursery.start_soon(one, "b")

    async with (
        Runner(wrap(agent_of(ask)), store=store) as runner,
        Runner(None, store=store) as bare,
    ):
        record = await runner.run("go")
        ids = {question.details["about"]: question.id for question in record.questions}
        with pytest.raises(BadAnswer, match="no open question 'nope'"):
            await bare.answer(record.id, {ids["b"]: 2, "nope": 1})
        assert [each.id for each in (await bare.answer(record.id, {ids["b"]: 2})).questions] == [
            ids["a"]
        ]
        for again in (
            bare.answer(record.id, {ids["b"]: 3}),
            finish(runner, record.id, answers={ids["b"]: 3}),
        ):
            with pytest.raises(BadAnswer, match="already answered"):
                await again
        [record] = await runner.recover()
        assert (record.status, got, await runner.recover()) == ("waiting", {"b": 2}, [])
        record = await finish(runner, record.id, answers={ids["a"]: Decline("too dear")})
        with pytest.raises(BadAnswer, match="completed"):
            await bare.answer(record.id, {ids["a"]: 1})
    assert got == {"a": Decline("too dear"), "b": 2}
    assert not got["a"]


@pytest.mark.parametrize("kind", ["ask", "confirm", "result"])
@pytest.mark.parametrize("is_nested", [False, True])
async def test_a_live_run_takes_an_answer_at_once(kind, is_nested, store):
    gate, answered = Gate(), trio.Event()

    @tool(confirm=kind == "confirm")
    async def wait(ctx: ToolContext):
        if kind == "result":
            return Deferred()
        return kind == "confirm" or await ctx.ask("ok?")

    agent = scripted([call("wait"), call("gate")], "done", tools=[wait, gate.tool])
    async with Runner(nested(agent) if is_nested else agent, store=store) as runner:
        async with runner.start("go") as run:
            await gate.entered()
            asker = (await runner.runs())[-1].id
            async for event in runner.events(asker):
                if isinstance(event, Question):
                    await runner.answer(run.id, {event.id: True})
                elif getattr(event, "value", None) is True and hasattr(event, "error_code"):
                    answered.set()
                    gate.open()
            assert (await run.wait()).status == "completed"
    assert answered.is_set()
    assert len(gate.attempts) == 1


async def test_many_questions_side_by_side_return_in_the_order_of_their_answers():
    got = []

    async def ask(ctx):
        async def one(number):
            got.append(await ctx.ask(number, key=str(number)))

        async with trio.open_nursery() as nursery:
            for number in range(300):
                nursery.start_soon(one, number)

    async with Runner(agent_of(ask)) as runner:
        record = await runner.run("go")
        answers = {question.id: number for number, question in enumerate(record.questions[::-1])}
        await finish(runner, record.id, answers=answers)
    assert got == list(range(300))


async def test_an_answer_that_comes_while_the_call_unwinds_is_not_lost():
    async def ask(ctx):
        async def answer():
            if ctx.attempt == 1:
                [question] = (await runner.get(ctx.run_id)).questions
                await runner.answer(ctx.run_id, {question.id: "yes"})

        ctx.add_cleanup(answer)
        return await ctx.ask("ok?")

    async with Runner(agent_of(ask)) as runner:
        assert await values(runner, (await runner.run("go")).id) == ["yes"]


async def test_an_answer_to_a_child_that_is_held_back_comes_up_with_its_question():
    gate = Gate()
    child = agent_of(confirmed, name="child", confirm=True)

    async def both(ctx):
        async with Runner(child) as one, Runner(agent_of(gate.tool, name="other")) as two:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(one.run, "go")
                nursery.start_soon(two.run, "go")

    async with Runner(agent_of(both)) as runner, runner.start("go") as run:
        await trio.testing.wait_all_tasks_blocked()
        [waiting] = await runner.runs(status="waiting")
        await runner.answer(run.id, {waiting.questions[0].id: True})
        gate.open()
        assert (await run.wait()).status == "completed"


async def ask_with_limit(ctx):
    try:
        return await ctx.ask("ok?", timeout=60)
    except Expired:
        return "EXPIRED"


async def defer_with_limit(ctx):
    return Deferred(timeout=60)


async def confirmed(ctx):
    return True


@pytest.mark.parametrize(
    "agent",
    [
        agent_of(ask_with_limit),
        agent_of(defer_with_limit),
        agent_of(confirmed, confirm=True, confirm_timeout=60),
    ],
)
@pytest.mark.parametrize("wrap", [lambda agent: agent, nested])
@pytest.mark.parametrize("by", ["answer", "resume"])
@pytest.mark.parametrize("is_late", [False, True])
async def test_of_an_answer_and_an_expiry_exactly_one_counts(
    agent, wrap, by, is_late, autojump_clock
):
    async with Runner(wrap(agent)) as runner:
        record = await runner.run("go")
        answers = {record.questions[0].id: True}
        await trio.sleep(60.001 if is_late else 59.999)
        give = (
            runner.answer(record.id, answers)
            if by == "answer"
            else finish(runner, record.id, answers=answers)
        )
        if is_late:
            with pytest.raises(BadAnswer, match="expired"):
                await give
        else:
            await give
        await trio.sleep(DAY)
        await runner.recover()
        assert await values(runner, (await runner.runs())[-1].id) == [
            "EXPIRED" if is_late else True
        ]


@pytest.mark.parametrize("agent", [agent_of(confirmed, confirm=True), agent_of(defer_with_limit)])
async def test_a_decline_tells_the_model_why(agent):
    async with Runner(agent) as runner:
        record = await runner.run("go")
        [question] = record.questions
        assert question.id == question.call_id
        await finish(runner, record.id, answers={question.id: Decline("over the budget")})
        [result] = await results(runner, record.id)
    assert result.error_code == "DECLINED"
    assert result.value.endswith("over the budget")


def refunding(default, refunded):
    @tool(confirm=True)
    async def refund(
        cents: int,
        currency: str = default,
        reference: str = pydantic.Field(default_factory=lambda: uuid.uuid4().hex),
        second: int = pydantic.Field(default_factory=lambda: int(trio.current_time())),
    ):
        refunded.append((cents, currency))

    return scripted(call("refund", cents=900), "done", tools=[refund])


@pytest.mark.parametrize("wrap", [lambda agent: agent, nested])
async def test_a_confirmation_holds_only_for_the_arguments_that_were_shown(wrap, store):
    refunded = []
    async with Runner(wrap(refunding("EUR", refunded)), store=store) as runner:
        record = await runner.run("go")
    [question] = record.questions
    assert (question.args, question.full_args) == (
        {"cents": 900},
        {"cents": 900, "currency": "EUR"},
    )
    async with Runner(wrap(refunding("JPY", refunded)), store=store) as runner:
        record = await finish(runner, record.id, answers={question.id: True})
        assert (refunded, record.questions[0].full_args["currency"]) == ([], "JPY")
        assert (await finish(runner, record.id)).status == "waiting"
        late = {"answers": {question.id: True}, "attempts": {question.id: question.attempt}}
        with pytest.raises(BadAnswer, match="attempt 0 of the question"):
            await runner.answer(record.id, **late)
        with pytest.raises(BadAnswer, match="attempt 0 of the question"):
            await finish(runner, record.id, **late)
        with pytest.raises(TypeError, match="attempts must be a dict"):
            await runner.answer(record.id, {question.id: True}, attempts={question.id: "1"})
        assert refunded == []
        await finish(runner, record.id, answers={question.id: True}, attempts={question.id: 1})
    assert refunded == [(900, "JPY")]


async def test_a_confirmation_holds_for_the_defaults_inside_an_argument_too():
    def paying(default):
        class Money(pydantic.BaseModel):
            cents: int
            currency: str = default

        async def pay(sums: list[Money | None]): ...

        return scripted(call("pay", sums=[{"cents": 9}]), "done", tools=[tool(pay, confirm=True)])

    store = MemoryStore()
    async with Runner(paying("EUR"), store=store) as old, Runner(paying("JPY"), store=store) as new:
        record = await old.run("go")
        record = await finish(new, record.id, answers={record.questions[0].id: True})
    assert record.questions[0].full_args == {"sums": [{"cents": 9, "currency": "JPY"}]}


@pytest.mark.parametrize(
    ("given", "shown"),
    [({"kind": "bank"}, "EUR"), ({"number": 1}, "USD"), ({"number": 1, "iban": "x"}, None)],
)
async def test_a_confirmation_shows_the_defaults_of_a_unions_own_member(given, shown):
    class Card(pydantic.BaseModel):
        kind: typing.Literal["card"] = "card"
        number: int
        currency: str = "USD"

    class Bank(pydantic.BaseModel):
        kind: typing.Literal["bank"] = "bank"
        iban: str
        currency: str = "EUR"

    async def pay(by: Card | Bank): ...

    by = given | ({"number": 1, "iban": "x"} if "kind" in given else {})
    async with Runner(scripted(call("pay", by=by), tools=[tool(pay, confirm=True)])) as runner:
        [question] = (await runner.run("go")).questions
    assert question.full_args["by"]["currency"] == (shown or {"one of": ["USD", "EUR"]})


@pytest.mark.parametrize(
    ("schema", "shown"),
    [
        ({"properties": None}, {"to": {}}),
        ({"properties": {"a": {"default": 1}}, "required": ["a"]}, {"to": {}, "a": 1}),
        (
            {
                "properties": {"to": {"$ref": "#/definitions/To"}},
                "definitions": {"To": {"properties": {"a": {"default": 1}}}},
            },
            {"to": {"a": 1}},
        ),
    ],
)
async def test_a_confirmation_shows_the_defaults_of_any_schema(schema, shown):
    class Foreign(Tool):
        description, parameters = "", {"type": "object", **schema}

        def bind(self, args):
            return confirmed

    agent = scripted(call("send", to={}), tools=[Foreign("send", confirm=True)])
    async with Runner(agent) as runner:
        assert (await runner.run("go")).questions[0].full_args == shown


async def test_a_tool_that_is_called_again_may_take_up_an_effect_that_it_gave_up(autojump_clock):
    shop = Shop()
    pay = shop.effect("pay")
    shop.hang_in("pay")

    async def try_to_pay(ctx):
        with trio.move_on_after(5):
            return await pay(ctx)
        return Deferred("Try again?", call_again=True)

    async with Runner(agent_of(try_to_pay), effects=[pay]) as runner:
        record = await runner.run("go")
        await finish(runner, record.id, answers={record.questions[0].id: "yes"})
        assert await values(runner, record.id) == ["pay-it"]


async def test_a_question_from_a_child_in_another_store_can_be_answered():
    elsewhere = MemoryStore()

    async def both(ctx):
        async with Runner(scripted("helped", name="helper")) as helper:
            await helper.run("go")
        async with Runner(agent_of(ask_with_limit, name="asker"), store=elsewhere) as asker:
            await asker.run("go")

    async with Runner(agent_of(both)) as runner:
        record = await runner.run("go")
        await runner.answer(record.id, {record.questions[0].id: True})
        assert [each.status for each in await runner.recover()] == ["completed"]


async def test_an_answer_that_comes_while_the_run_comes_to_rest_wakes_it(autojump_clock):
    async def linger(seconds: int):
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(seconds)

    tools = [tool(linger, background=True), *agent_of(confirmed, confirm=True).tools]
    calls = [call("linger", seconds=2), call("linger", seconds=4)], call("work0")
    async with Runner(scripted(*calls, "done", tools=tools)) as runner:
        async with runner.start("go") as run:
            await trio.sleep(1)
            await runner.answer(run.id, {run.record.questions[0].id: True})
            assert (await run.wait()).status == "waiting"
        with trio.move_on_after(60):
            await runner.work()
        assert True in await values(runner, run.id)


async def test_a_branchs_background_effect_is_not_cut_off_when_the_last_branch_pauses(
    autojump_clock,
):
    shop = Shop()
    pay = shop.effect("pay")
    shop.hang_in("pay", 50)

    async def later(ctx: ToolContext):
        await trio.sleep(1)
        await pay(ctx)

    async def slow(ctx):
        await trio.sleep(2)
        await ctx.ask("ok?")

    tools = [tool(later, background=True), *agent_of(confirmed, confirm=True).tools]
    one = scripted(call("later"), call("work0"), "done", tools=tools, name="one")
    async with Runner(Parallel("all", [one, agent_of(slow)]), effects=[pay]) as runner:
        assert (await runner.run("go")).effects[0].status == "done"


async def test_an_answered_step_goes_on_beside_its_workflows_other_task(autojump_clock):
    async def flow(ctx):
        async def poll():
            for number in range(300):
                await ctx.sleep(5, key=str(number))

        async with trio.open_nursery() as nursery:
            nursery.start_soon(poll)
            await ctx.run(agent_of(confirmed, confirm=True))
            nursery.cancel_scope.cancel()

    async with Runner(Workflow("flow", flow)) as runner, runner.start("go") as run:
        await trio.sleep(1)
        await runner.answer(run.id, {run.record.questions[0].id: True})
        assert (await run.wait()).status == "completed"
    assert trio.current_time() < 2


async def test_an_answer_does_not_count_for_other_details():
    store = MemoryStore()
    async with Runner(agent_of(lambda ctx: ctx.ask("900 EUR?")), store=store) as runner:
        record = await runner.run("go")
        await runner.answer(record.id, {record.questions[0].id: True})
        async with Runner(agent_of(lambda ctx: ctx.ask("900 JPY?")), store=store) as deployed:
            with pytest.raises(RunIncompatible, match=r"EUR.*JPY"):
                await finish(deployed, record.id)
        await finish(runner, record.id)
        assert await values(runner, record.id) == [True]


async def test_a_wait_that_the_tool_has_left_ends_with_its_call(autojump_clock):
    async def impatient(ctx):
        with trio.move_on_after(1):
            await ctx.sleep(3)

    async with Runner(agent_of(impatient)) as runner:
        record = await runner.run("go")
    assert (record.status, record.wakes_at, trio.current_time()) == ("completed", None, 1)


@pytest.mark.parametrize("in_workflow", [False, True])
@pytest.mark.parametrize("first", ["paid", "late"])
@pytest.mark.parametrize("is_woken_in_between", [False, True])
async def test_a_race_of_waits_has_the_same_winner_on_every_pass(
    in_workflow, first, is_woken_in_between, autojump_clock
):
    winners = []

    async def race(ctx):
        async def contend(name):
            if name == first and winners:  # On a later pass the other has a head start.
                await trio.sleep(1)
            await ctx.ask(name, key=name)
            winners.append(name)
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(contend, "paid")
            nursery.start_soon(contend, "late")
        for number in range(5):
            await ctx.sleep(DAY, key=str(number))

    async with Runner(Workflow("flow", race) if in_workflow else agent_of(race)) as runner:
        record = await runner.run("go")
        winner, loser = sorted(record.questions, key=lambda each: each.details != first)
        await runner.answer(record.id, {winner.id: 1})
        if is_woken_in_between:
            assert (await runner.recover())[0].questions == ()
        else:
            await runner.answer(record.id, {loser.id: 1})
        with trio.move_on_after(10 * DAY):
            await runner.work()
    assert winners == [first] * 6


async def test_an_effect_that_the_tool_has_given_up_on_stays_given_up(autojump_clock):
    shop = Shop()
    card, cash = shop.effect("card"), shop.effect("cash")
    shop.hang_in("card")

    async def pay(ctx):
        with trio.move_on_after(100) as limit:
            await card(ctx)
        if limit.cancelled_caught:
            await cash(ctx)
        await ctx.ask("receipt?")

    async with Runner(agent_of(pay), effects=shop.effects) as runner:
        record = await runner.run("go")
        await finish(runner, record.id, answers={record.questions[0].id: True})
    assert shop.log == ["card", "cash", "check card", "undo card"]


async def test_an_effect_stays_given_up_if_a_nested_run_has_paid_in_its_place(autojump_clock):
    shop, gate = Shop(), Gate()
    card, bank = shop.effect("card"), shop.effect("bank")
    shop.hang_in("card")
    child = scripted(call("bank"), call("gate"), "paid", tools=[bank, gate.tool], name="child")

    async def pay(ctx):
        with trio.move_on_after(5):
            return await card(ctx)
        async with Runner(child) as inner:
            return (await inner.run("go")).text

    async with Runner(agent_of(pay), effects=shop.effects) as runner:
        record = await stop_in(runner, gate, Handover())
        gate.open()
        await finish(runner, record.id)
    assert list(shop.standing.values()) == ["bank-it"]


async def test_an_effect_that_outlasts_its_cancel_does_so_on_every_pass(autojump_clock):
    shop = Shop()
    card, bank = shop.effect("card"), shop.effect("bank")

    @effect
    async def quote(ctx) -> int:
        with trio.CancelScope(shield=True):
            await trio.sleep(7)
        return 900

    async def pay(ctx):
        with trio.move_on_after(5) as limit:
            prices.append(await quote(ctx))
            await card(ctx)
        if limit.cancelled_caught:
            await bank(ctx)
        await ctx.ask("receipt?")

    prices = []
    async with Runner(agent_of(pay), effects=[quote, *shop.effects]) as runner:
        record = await runner.run("go")
        await finish(runner, record.id, answers={record.questions[0].id: True})
    assert (shop.log, prices) == (["bank"], [900, 900])


async def test_a_late_worker_lets_the_waits_return_in_the_order_of_their_ends(autojump_clock):
    async def flow(ctx):
        async def approve():
            await ctx.ask("first?")
            for number in range(3):
                await ctx.run(scripted("ok", name=f"step{number}"))
            await ctx.ask("second?", key="second")
            winners.append("approved")
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(approve)
            await ctx.sleep(DAY)
            winners.append("too late")
            nursery.cancel_scope.cancel()

    winners = []
    async with Runner(Workflow("flow", flow)) as runner:
        record = await runner.run("go")
        record = await finish(runner, record.id, answers={record.questions[0].id: True})
        await runner.answer(record.id, {record.questions[0].id: True})
        await trio.sleep(2 * DAY)
        assert (await finish(runner, record.id)).status == "completed"
    assert winners == ["approved"]


async def test_a_question_that_a_child_has_left_is_gone_from_its_parent_too(autojump_clock):
    gate = Gate()

    async def veto(ctx):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ctx.ask, "veto?")
            await ctx.sleep(DAY)
            nursery.cancel_scope.cancel()
        await ctx.sleep(0, key="goes on")
        await gate.tool(ctx)
        await ctx.sleep(DAY, key="again")

    async with Runner(nested(agent_of(veto))) as runner:
        record = await runner.run("go")
        await trio.sleep(DAY + 1)
        async with runner.resume(record.id) as run:
            await gate.entered()
            with pytest.raises(BadAnswer):
                await runner.answer(record.id, {record.questions[0].id: True})
            gate.open()
            assert (await run.wait()).questions == ()


async def test_a_parent_goes_on_when_the_child_that_asks_is_aborted(store):
    async with Runner(nested(agent_of(lambda ctx: ctx.ask("ok?"))), store=store) as runner:
        record = await runner.run("go")
        await runner.stop((await runner.runs(parent=record.id))[0].id, Abort())
        assert [each.status for each in await runner.recover()] == ["completed"]
        assert await values(runner, record.id) == ["TOOL_ERROR"]


async def test_a_tools_own_deadline_is_seen_behind_an_earlier_one_of_its_caller(autojump_clock):
    async def impatient(ctx):
        with trio.move_on_after(600):
            await ctx.ask("ok?")

    async with Runner(agent_of(impatient)) as runner:
        with trio.move_on_after(300):
            await runner.run("go", run_id="r")
        assert (await runner.get("r")).status == "detached"
        assert (await finish(runner, "r")).status == "completed"


async def test_a_wait_that_an_error_has_cancelled_goes_on_after_a_resume():
    errors = [ValueError("once")]

    async def flow(ctx):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ctx.ask, "ok?")
            await ctx.sleep(0)
            if errors:
                raise errors.pop()

    async with Runner(Workflow("flow", flow)) as runner:
        with pytest.raises(ExceptionGroup):
            await runner.run("go", run_id="r")
        assert len((await finish(runner, "r")).questions) == 1


async def test_a_wait_that_is_no_longer_cancelled_is_asked_again(autojump_clock):
    async def fickle(ctx):
        with trio.move_on_after(1 if ctx.attempt == 1 else math.inf):
            return await ctx.ask("ok?")
        return await ctx.sleep(DAY)

    async with Runner(agent_of(fickle)) as runner:
        with trio.fail_after(2 * DAY):  # This deadline is not the tool's own.
            assert (await runner.run("go")).questions == ()
            await trio.sleep(DAY + 1)
            [record] = await runner.recover()
        await finish(runner, record.id, answers={record.questions[0].id: "yes"})
        assert await values(runner, record.id) == ["yes"]


async def test_a_workflow_waits_and_is_not_run_again_until_it_can_go_on(autojump_clock):
    passes = []

    async def flow(ctx):
        passes.append(1)
        await ctx.run(scripted("one", name="first"))
        await ctx.sleep(DAY)
        return await ctx.ask("and now?")

    async with Runner(Workflow("flow", flow)) as runner:
        async with runner.start("go") as run:
            await until(run, Resting)
            await run.wait()
        await finish(runner, run.id)
        await trio.sleep(DAY + 1)
        [record] = await runner.recover()
        [question] = record.questions
        record = await finish(runner, run.id, answers={question.id: "stop"})
    assert (question.tool, record.text, len(passes)) == ("flow", "stop", 3)


async def twice(ctx):
    await ctx.sleep(0)
    await ctx.sleep(0)


@pytest.mark.parametrize(
    ("body", "options", "error"),
    [
        (lambda ctx: ctx.sleep(-1), {}, "from 0 seconds"),
        (lambda ctx: ctx.sleep(math.nan), {}, "not nan"),
        (lambda ctx: ctx.sleep(math.inf), {}, "100 years"),
        (lambda ctx: ctx.sleep("5"), {}, "number of seconds"),
        (lambda ctx: ctx.ask("ok?", timeout=-1), {}, "timeout of a question"),
        (lambda ctx: ctx.ask(object()), {}, "not JSON"),
        (lambda ctx: ctx.ask("ok?", key=1), {}, "must be a string"),
        (lambda ctx: Deferred(timeout=math.nan), {}, "timeout of a Deferred"),
        (twice, {}, "key=label"),
        (lambda ctx: ctx.sleep(1), {"replay": False}, "replay=False"),
    ],
)
async def test_a_wrong_wait_is_refused(body, options, error):
    async with Runner(agent_of(body, **options)) as runner:
        [result] = await results(runner, (await runner.run("go")).id)
    assert result.error_code == "TOOL_ERROR"
    assert error in result.value


def test_a_wrong_confirm_timeout_is_refused():
    with pytest.raises(ValueError, match="confirm=True"):
        tool(confirmed, confirm_timeout=5)
    with pytest.raises(ValueError, match="confirm_timeout"):
        tool(confirmed, confirm=True, confirm_timeout=-5)


async def test_an_attempt_that_outlasts_its_rest_leaves_the_next_alone(autojump_clock):
    entered = []

    async def slow_to_unwind(ctx: ToolContext):
        entered.append(ctx.attempt)
        try:
            await ctx.sleep(10)
        except trio.Cancelled:
            with trio.CancelScope(shield=True):
                await trio.sleep(20)
            raise
        await trio.sleep(30)
        return "paid"

    async def sibling():
        await trio.sleep(100)

    calls = [call("slow_to_unwind"), call("sibling")]
    agent = scripted(calls, "done", tools=[slow_to_unwind, sibling])
    async with Runner(agent, grace=1) as runner:
        record = await runner.run("go")
        assert [each.value for each in await results(runner, record.id)] == ["paid", None]
    assert (record.status, entered) == ("completed", [1, 2])
