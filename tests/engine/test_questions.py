"""Waiting for a person or an outside job."""

import pytest
import trio

from tests.support.basics import Gate, finish, gist, receipts, results, scripted, stop_in
from trioagent import (
    Abort,
    AgentTool,
    BadAnswer,
    Deferred,
    Detach,
    MemoryStore,
    Parallel,
    Runner,
    SessionBusy,
    Tool,
    ToolContext,
    tool,
)
from trioagent.testing import audit, call


class Shop:
    def __init__(self, confirm=True, **options):
        self.refunded = []
        self.tool = tool(self.refund, confirm=confirm, **options)

    async def refund(self, cents: int, currency: str = "EUR"):
        self.refunded.append(cents)
        return "refunded"

    def agent(self, *replies, name="shop", tools=()):
        return scripted(*replies, "done", name=name, tools=[self.tool, *tools])


def refund(cents):
    return call("refund", cents=cents)


def asked(record):
    return [(question.tool, dict(question.args)) for question in record.questions]


async def answer(agent, store, record, *values):
    """Answer the first questions, in a new runner."""
    answers = {q.call_id: value for q, value in zip(record.questions, values, strict=False)}
    async with Runner(agent, store=store) as runner:
        return await finish(runner, record.id, answers=answers)


async def test_a_run_waits_once_its_other_calls_are_stored_and_takes_answers_one_by_one(store):
    async def look():
        await trio.sleep(0.01)
        return "seen"

    shop = Shop(replay=False)
    agent = shop.agent([refund(1), call("look"), refund(2)], tools=[look])
    async with Runner(agent, store=store) as runner:
        record = await runner.run("go")
        assert await runner.get(record.id) == record
        assert await runner.recover() == []
    assert (record.status, record.reason) == ("waiting", None)
    assert asked(record) == [("refund", {"cents": 1}), ("refund", {"cents": 2})]
    assert [status for _, status in receipts(record)] == ["not_started", "completed", "not_started"]

    record = await answer(agent, store, record)
    record = await answer(agent, store, record, True)
    assert (record.status, asked(record), shop.refunded) == (
        "waiting",
        [("refund", {"cents": 2})],
        [1],
    )
    record = await answer(agent, store, record, False)
    assert (record.status, record.questions, shop.refunded) == ("completed", (), [1])
    assert gist(agent.model.requests[-1].messages)[2:] == [
        ("refund", "refunded"),
        ("look", "seen"),
        ("refund", "DECLINED"),
    ]
    assert len(agent.model.requests) == 2
    assert await audit(store) == []


async def over(cents):
    return cents > 100


@pytest.mark.parametrize(
    "predicate",
    [
        over,
        lambda args: args["cents"] > 100,
        lambda **args: args["cents"] > 100,
        lambda ctx, currency, cents: ctx.user == "default" and currency == "EUR" and cents > 100,
        lambda cents: cents > 100 and 1 / 0,
    ],
)
async def test_a_predicate_sees_the_checked_arguments_and_asks_if_it_fails(predicate):
    shop = Shop(predicate)
    async with Runner(shop.agent([refund("5"), refund("500")])) as runner:
        assert asked(await runner.run("go")) == [("refund", {"cents": "500"})]
    assert shop.refunded == [5]


async def test_a_yes_holds_across_a_detach():
    gate = Gate(confirm=True)
    async with Runner(scripted(call("gate"), "done", tools=[gate.tool])) as runner:
        record = await runner.run("go")
        async with runner.resume(record.id, answers={record.questions[0].call_id: True}) as run:
            await gate.entered()
            run.stop(Detach())
        assert run.record.questions == ()
        gate.open()
        assert (await finish(runner, run.id)).status == "completed"


async def test_bad_answers_store_nothing(store):
    shop = Shop()
    async with Runner(shop.agent([refund(1), refund(2)]), store=store) as runner:
        record = await runner.run("go")
        first, second = (question.call_id for question in record.questions)
        for answers, error in (
            ({first: True, "call_x": True}, "no open question 'call_x'"),
            ({first: "no"}, "True or False"),
        ):
            with pytest.raises(BadAnswer, match=error):
                await finish(runner, record.id, answers=answers)
            assert await runner.get(record.id) == record
        for call_id in (first, second):
            await finish(runner, record.id, answers={call_id: False})
            with pytest.raises(BadAnswer, match="already answered"):
                await finish(runner, record.id, answers={call_id: True})
        with pytest.raises(TypeError, match="dict by call id"):
            runner.resume(record.id, answers=[True])
    assert shop.refunded == []
    with pytest.raises(ValueError, match="cannot both"):
        Shop(background=True)


async def test_a_deferred_call_takes_its_answer_as_its_result(store):
    started = []

    @tool(confirm=True, replay=False)
    async def render(ctx: ToolContext):
        started.append(ctx.attempt)
        ctx.state["job"] = ctx.state["user:job"] = 7
        return Deferred({"job": 7})

    agent = scripted(call("render"), "done", tools=[render])
    async with Runner(agent, store=store) as runner:
        record = await answer(agent, store, await runner.run("go", session="s"), True)
        [question] = record.questions
        assert (question.kind, question.details) == ("result", {"job": 7})
        assert (receipts(record), (await runner.session("s")).state) == (
            [("render", "deferred")],
            {},
        )
        with pytest.raises(BadAnswer, match="already answered with a yes"):
            await answer(agent, store, record, True)
        with pytest.raises(BadAnswer, match="not JSON"):
            await answer(agent, store, record, object())
        record = await answer(agent, store, record, {"url": "here"})
        assert (await runner.session("s")).state == {"job": 7, "user:job": 7}
    assert (receipts(record), started) == ([("render", "completed")], [1])
    assert agent.model.requests[-1].messages[-1].value == {"url": "here"}


async def test_a_tool_can_ask_for_input_again_and_again(store):
    @tool(replay=False)
    def guess(ctx: ToolContext):
        return "right" if ctx.answer == 3 else Deferred(f"not {ctx.answer}", call_again=True)

    agent = scripted(call("guess"), "done", tools=[guess])
    async with Runner(agent, store=store) as runner:
        record = await answer(agent, store, await runner.run("go"), 2)
        assert record.questions[0].details == "not 2"
        await answer(agent, store, record, 3)
        assert [result.value for result in await results(runner, record.id)] == ["right"]


def by_hand(agent):
    async def delegate(request: str):
        async with Runner(agent) as runner:
            return (await runner.run(request)).text

    return tool(delegate, name=agent.name)


@pytest.mark.parametrize("wrap", [AgentTool, by_hand])
async def test_questions_of_nested_runs_are_asked_and_answered_at_the_root(store, wrap):
    shop = Shop()
    agent = shop.agent([refund(1), refund(2)], refund(3))
    for name in ("middle", "root"):
        agent = scripted(call(agent.name, request="go"), "done", name=name, tools=[wrap(agent)])
    async with Runner(agent, store=store) as runner:
        record = await runner.run("go")
        runs = await runner.runs()
        assert [(run.status, len(run.questions)) for run in runs] == [("waiting", 2)] * 3
    async with Runner(shop.agent(), store=store) as runner:
        with pytest.raises(BadAnswer, match="answer at the root"):
            await finish(runner, runs[2].id, answers={record.questions[0].call_id: True})
    for value, left in ((True, [2]), (False, [3]), (True, [])):
        record = await answer(agent, store, record, value)
        assert [args["cents"] for _, args in asked(record)] == left
    assert (record.status, shop.refunded) == ("completed", [1, 3])
    assert await audit(store) == []


async def test_an_abort_seals_questions_at_every_depth(store):
    async def start_job():
        return Deferred()

    shop = Shop()
    calls = [refund(1), call("inner", request="go"), call("start_job")]
    agent = shop.agent(calls, tools=[AgentTool(shop.agent(refund(2), name="inner")), start_job])
    async with Runner(agent, store=store) as runner:
        await runner.stop((await runner.run("go")).id, Abort())
        root, inner = await runner.runs()
        texts = [result.value for result in await results(runner, root.id)]
    assert [status for _, status in receipts(root)] == ["not_started", "cancelled", "deferred"]
    assert (inner.status, receipts(inner)) == ("aborted", [("refund", "not_started")])
    assert ["no effect" in text for text in texts] == [True, False, False]
    assert root.questions == inner.questions == ()
    assert await audit(store) == []


async def test_a_waiting_run_keeps_its_session_busy(store):
    shop = Shop()
    async with Runner(shop.agent(refund(1)), store=store) as runner:
        first = await runner.run("go", session="s")
        with pytest.raises(SessionBusy, match="waits for answers"):
            await runner.run("more", session="s")
        async with runner.start("queued", session="s", busy="queue") as queued:
            await finish(runner, first.id, answers={first.questions[0].call_id: True})
            second = await queued.wait()
        assert (second.status, shop.refunded) == ("waiting", [1])
        await runner.run("never mind", session="s", busy="interrupt")
        assert (await runner.get(second.id)).status == "aborted"


async def test_other_branches_finish_before_the_run_waits(store):
    shop = Shop()
    other = scripted("one", name="other")
    both = Parallel(
        "both", [shop.agent(refund(1), name="a"), other, shop.agent(refund(2), name="b")]
    )
    async with Runner(both, store=store) as runner:
        record = await runner.run("go")
    assert sorted(question.author for question in record.questions) == ["a", "b"]
    record = await answer(both, store, await answer(both, store, record, True), True)
    assert (record.status, sorted(shop.refunded), len(other.model.requests)) == (
        "completed",
        [1, 2],
        1,
    )


async def test_a_background_call_is_detached_while_the_run_waits():
    gate, shop = Gate(background=True), Shop()
    agent = shop.agent(call("gate"), refund(1), tools=[gate.tool])
    async with Runner(agent) as runner:
        record = await runner.run("go")
        assert (record.status, [type(reason) for reason in gate.reasons]) == ("waiting", [Detach])
        gate.open()
        answers = {record.questions[0].call_id: True}
        assert (await finish(runner, record.id, answers=answers)).status == "completed"


async def test_a_background_child_asks_once_its_parent_has_nothing_else_to_do(store):
    shop = Shop()
    helper = AgentTool(shop.agent(refund(1)), background=True)
    agent = scripted(call("shop", request="go"), "meanwhile", "done", tools=[helper])
    async with Runner(agent, store=store) as runner:
        record = await runner.run("go")
    assert (record.status, record.text) == ("waiting", "meanwhile")
    assert ((await answer(agent, store, record, True)).text, shop.refunded) == ("done", [1])


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("stop", [call("stop_streaming", function_name="job"), call("finish")])
async def test_a_background_call_that_is_stopped_asks_no_more(autojump_clock, nested, stop):
    async def job(request: str):
        return Deferred()

    async def nap():
        await trio.sleep(1)

    async def finish(ctx: ToolContext):
        ctx.end_turn()

    child = AgentTool(Shop().agent(refund(1), name="job"), background=True)
    tools = [child if nested else tool(job, background=True), nap, finish]
    agent = scripted(call("job", request="go"), call("nap"), stop, "done", tools=tools)
    async with Runner(agent, store=(store := MemoryStore())) as runner:
        record = await runner.run("go")
        assert (record.status, record.questions) == ("completed", ())
        assert (await results(runner, record.id))[-1].value in (None, {"status": "cancelled"})
    assert await audit(store) == []


async def test_a_report_leaves_the_other_questions_of_its_call_open(autojump_clock, gate):
    shop = Shop()

    @tool(background=True)
    async def job(ctx: ToolContext):
        if ctx.attempt > 1:
            ctx.emit("back")
            await trio.sleep_forever()
        async with Runner(shop.agent([refund(1), refund(2)])) as runner:
            await runner.run("go")

    agent = scripted(call("job"), "meanwhile", call("gate"), tools=[job, gate.tool])
    async with Runner(agent) as runner:
        first, second = (record := await runner.run("go")).questions
        async with runner.resume(record.id, answers={first.call_id: True}) as run:
            await gate.entered()
    assert run.record.questions == (second,)


@pytest.mark.parametrize("reads", [False, True])
async def test_a_childs_question_does_not_cut_off_its_siblings_work(autojump_clock, reads):
    log = []

    @tool(confirm=True, replay=False)
    async def pay():
        await trio.sleep(5)
        log.append("paid")

    async def child(*replies):
        async with Runner(scripted(*replies, "ok", tools=[pay])) as runner:
            async with runner.start(f"{len(replies)} payments") as run:
                [event async for event in run] if reads else await run.wait()
            assert run.record.status == "completed"

    async def fan_out():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(child, call("pay"))
            nursery.start_soon(child, call("pay"), call("pay"))

    async with Runner(scripted(call("fan_out"), "done", tools=[fan_out])) as runner:
        record = await runner.run("go")
        assert len(record.questions) == 2
        while record.questions:
            record = await finish(runner, record.id, answers={record.questions[0].call_id: True})
        assert [result.error_code for result in await results(runner, record.id)] == [None]
    assert log == ["paid"] * 3


class Declared(Tool):
    description = ""
    parameters = {"properties": {"force": {"type": "boolean", "default": True}}}  # noqa: RUF012

    def bind(self, args):
        return self._call

    async def _call(self, ctx):
        return "dropped"


@pytest.mark.parametrize(
    ("predicate", "args", "asks"),
    [
        (lambda force: force is True, {"force": False}, False),
        (lambda force: force is True, {}, True),
        (lambda force: force is True, {"force": "true"}, True),
        (lambda forced: forced is True, {"force": False}, True),
        (lambda ctx, **args: args["force"], {"force": False}, False),
    ],
)
async def test_a_predicate_that_cannot_be_trusted_asks(predicate, args, asks):
    agent = scripted(call("drop", **args), "done", tools=[Declared("drop", confirm=predicate)])
    async with Runner(agent) as runner:
        assert bool((await runner.run("go")).questions) == asks


async def test_a_yes_is_not_the_input_that_the_tool_asks_for(store):
    @tool(confirm=True)
    async def send(ctx: ToolContext):
        return [ctx.confirmed, ctx.answer] if ctx.answer else Deferred(call_again=True)

    agent = scripted(call("send"), "done", tools=[send])
    async with Runner(agent, store=store) as runner:
        record = await answer(agent, store, await runner.run("go"), True)
        await answer(agent, store, record, "1234")
    assert agent.model.requests[-1].messages[-1].value == [True, "1234"]


async def test_a_call_that_has_not_started_asks_if_the_code_now_wants_that(store, gate):
    def build(shop):
        return shop.agent([call("gate"), refund(1)], tools=[gate.tool])

    async with Runner(build(Shop(False)), store=store, max_parallel_calls=1) as runner:
        record = await stop_in(runner, gate, Detach())
    gate.open()
    assert asked(await answer(build(Shop()), store, record)) == [("refund", {"cents": 1})]
