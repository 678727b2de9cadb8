"""Timers, answers and undos under the workflow, on a real Temporal server."""

import asyncio
from datetime import datetime

import pytest
from temporalio.client import WorkflowUpdateFailedError
from temporalio.exceptions import CancelledError

from tests.bridge.temporal.rig import SHORT_HISTORIES, dev_server, eventually, on_asyncio
from tests.bridge.temporal.worker import (
    asking,
    failure,
    history,
    latest,
    pending,
    questions,
    working,
)
from tests.support.basics import results, scripted
from tests.support.shop import statuses
from trioagent import (
    Abort,
    AgentTool,
    Decline,
    EffectContext,
    Expired,
    MemoryStore,
    TimeUp,
    ToolContext,
    tool,
)
from trioagent.testing import call
from trioagent_bridge import AsyncioRunner, asyncio_effect, asyncio_tool
from trioagent_bridge.temporal import AgentWorkflow

pytestmark = pytest.mark.slow

DAY = 24 * 3600


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with dev_server(tmp_path_factory.mktemp("temporal")) as address:
        yield address


def agent_of(function, name="agent"):
    return scripted(call("work"), "done", tools=[asyncio_tool(function, name="work")], name=name)


async def values(rig):
    return [each.value for each in await results(rig.runner, "r")]


async def events_of(handle, kind):
    field = f"{kind}_event_attributes"
    events = (await handle.fetch_history()).events
    return [getattr(event, field) for event in events if event.HasField(field)]


async def undo_workflow(rig, handle):
    [child] = await events_of(handle, "child_workflow_execution_started")
    rig.handles.append(
        rig.client.get_workflow_handle(
            child.workflow_execution.workflow_id,
            first_execution_run_id=child.workflow_execution.run_id,
        )
    )
    return rig.handles[-1]


async def refusal(handle, update, answers):
    with pytest.raises(WorkflowUpdateFailedError) as caught:
        await handle.execute_update(update, answers)
    assert caught.value.cause.type == "BadAnswer"
    return caught.value.cause.message


class Bank:
    """An effect whose undo fails until the bank is open."""

    def __init__(self, *, is_open=False):
        self.is_open, self.log = is_open, []

        @asyncio_effect
        async def charge(ctx: EffectContext) -> str:
            self.log.append("charge")
            return "receipt-77"

        @charge.undo
        async def refund(ctx: EffectContext, receipt: str | None) -> None:
            if not self.is_open:
                raise ConnectionError("closed")
            self.log.append(f"refund {receipt}")

        self.charge = charge


@on_asyncio
async def test_a_timer_wakes_a_nested_sleep_on_another_worker(address):
    bank, store = Bank(), MemoryStore()

    async def work(ctx: ToolContext):
        await bank.charge(ctx)
        await ctx.sleep(5.1)

    child = AgentTool(agent_of(work, "child"))
    agent = scripted(call("child", request="?"), "woke", tools=[child])
    options = {"store": store, "effects": [bank.charge], "settings": {"max_cached_workflows": 0}}
    async with working(address, agent, **options) as rig:
        rest = await latest(handle := await rig.begin())
        wakes_at = (await rig.runner.get("r")).wakes_at
        assert (rest.status, datetime.fromisoformat(rest.wakes_at)) == ("waiting", wakes_at)
    async with working(address, agent, queue=rig.queue, **options) as rig:
        rig.handles.append(handle)
        assert (await handle.result()).text == "woke"
        [woke] = [each async for each in rig.runner.events("r") if isinstance(each, TimeUp)]
    assert woke.timestamp >= wakes_at.timestamp()
    assert await events_of(handle, "timer_fired")
    assert bank.log == ["charge"]
    assert b"receipt-77" not in await history(handle)


@on_asyncio
async def test_a_confirmation_expires(address):
    @tool(confirm=True, confirm_timeout=0.5)
    async def refund(cents: int, currency: str = "EUR") -> None:
        pass

    async with working(address, scripted(call("refund", cents=5), "done", tools=[refund])) as rig:
        assert (await (await rig.begin()).result()).text == "done"
        assert [each.error_code for each in await results(rig.runner, "r")] == ["EXPIRED"]


@on_asyncio
async def test_a_late_answer_is_rejected_while_the_run_goes_on(address):
    expired, go = asyncio.Event(), asyncio.Event()

    async def work(ctx: ToolContext):
        with pytest.raises(Expired):
            await ctx.ask("quick", timeout=0.5)
        expired.set()
        await go.wait()

    async with working(address, agent_of(work)) as rig:
        handle = await rig.begin()
        await expired.wait()
        rest = await handle.query(AgentWorkflow.latest)
        # On a very slow machine the question expires before the run has come to rest.
        for question in rest.questions if rest else ():
            assert "expired at" in await refusal(handle, "answer", {question["id"]: 1})
        assert await handle.query(AgentWorkflow.questions) == []
        go.set()
        assert (await handle.result()).text == "done"


@on_asyncio
async def test_questions_of_one_call_are_answered_and_declined_by_id(address):
    async def work(ctx: ToolContext):
        asked = (ctx.ask(name, timeout=DAY if name == "a" else None, key=name) for name in "abcd")
        return [repr(each) for each in await asyncio.gather(*asked)]

    async with working(address, agent_of(work)) as rig:
        asked = await questions(handle := await rig.begin())
        ids = {each["details"]: each["id"] for each in asked}
        assert [each["details"] for each in asked if each["deadline"]] == ["a"]
        assert "no open question" in await refusal(handle, "answer", {asked[0]["call_id"]: 1})
        assert "must be a string" in await refusal(handle, "decline", {ids["b"]: 1})
        await handle.signal(AgentWorkflow.send_decline, ["not a dict"])
        await handle.execute_update(AgentWorkflow.answer, {ids["a"]: 1})
        await handle.execute_update(AgentWorkflow.decline, {ids["b"]: "too dear"})
        await handle.signal(AgentWorkflow.send_answer, {ids["c"]: 3})
        await handle.signal(AgentWorkflow.send_decline, {ids["d"]: "too late"})
        await handle.result()
        expected = [1, Decline("too dear"), 3, Decline("too late")]
        assert await values(rig) == [[repr(each) for each in expected]]


@on_asyncio
async def test_a_confirmation_shows_its_defaults_and_is_declined_with_a_reason(address):
    @tool(confirm=True)
    async def refund(cents: int, currency: str = "EUR") -> None:
        pass

    async with working(address, scripted(call("refund", cents=5), "done", tools=[refund])) as rig:
        [question] = await questions(handle := await rig.begin())
        assert question["full_args"] == {"cents": 5, "currency": "EUR"}
        await handle.execute_update(AgentWorkflow.decline, {question["id"]: "too dear"})
        await handle.result()
        assert "too dear" in (await values(rig))[0]


@on_asyncio
async def test_an_answer_through_the_store_is_followed(address):
    async with working(address, asking()) as rig:
        [question] = await questions(handle := await rig.begin())
        await pending(handle, lambda activity: activity.HasField("last_failure"))
        async with AsyncioRunner(None, store=rig.runner.store) as webhook:
            await webhook.answer("r", {question["id"]: True})
        assert (await handle.result()).text == "done"
        assert await values(rig) == ["refunded"]


@on_asyncio
async def test_an_answer_reaches_its_call_while_a_sibling_runs(address):
    working_on, second_answered = asyncio.Event(), asyncio.Event()

    async def first(ctx: ToolContext):
        await ctx.ask("first")
        working_on.set()
        await second_answered.wait()

    async def second(ctx: ToolContext):
        await ctx.ask("second")
        second_answered.set()

    tools = [asyncio_tool(first), asyncio_tool(second)]
    agent = scripted([call("first"), call("second")], "done", tools=tools)
    async with working(address, agent, settings={"max_concurrent_activities": 1}) as rig:
        asked = await questions(handle := await rig.begin())
        ids = {each["details"]: each["id"] for each in asked}
        await handle.execute_update("answer", {ids["first"]: 1})
        await working_on.wait()
        await handle.execute_update("answer", {ids["second"]: 2})
        assert (await handle.result()).text == "done"


@on_asyncio
async def test_timers_go_on_across_executions(tmp_path):
    async def work(ctx: ToolContext):
        for number in range(4):
            with pytest.raises(Expired):
                await ctx.ask(number, timeout=0.4, key=str(number))
        return await ctx.ask("last", timeout=100 * 365 * DAY)

    async def last():
        return [each for each in await questions(handle) if each["details"] == "last"]

    with dev_server(tmp_path, SHORT_HISTORIES) as short:
        async with working(short, agent_of(work)) as rig:
            handle = await rig.begin()
            [question] = await eventually(last)
            await handle.execute_update("answer", {question["id"]: "yes"})
            await handle.result()
            assert await values(rig) == ["yes"]
            assert len(await rig.histories(handle)) > 1


@pytest.mark.parametrize("live", [False, True])
@on_asyncio
async def test_a_cancel_undoes(address, live):
    bank, charged = Bank(is_open=True), asyncio.Event()

    async def work(ctx: ToolContext):
        await bank.charge(ctx)
        charged.set()
        await (asyncio.Event().wait() if live else ctx.sleep(DAY))

    async with working(address, agent_of(work), effects=[bank.charge]) as rig:
        handle = await rig.begin()
        await (charged.wait() if live else latest(handle))
        await handle.cancel()
        assert isinstance(await failure(handle), CancelledError)
        assert statuses(await rig.runner.get("r")) == [("charge", "undone")]
    assert bank.log == ["charge", "refund receipt-77"]
    assert not await events_of(handle, "child_workflow_execution_started")


@pytest.mark.parametrize("end", ["cancel", "abort elsewhere", "completion", "failure"])
@on_asyncio
async def test_an_undo_that_stays_due_is_retried_after_the_workflow_has_ended(address, end):
    bank = Bank()

    async def work(ctx: ToolContext):
        await bank.charge(ctx)
        if end in ("completion", "failure"):
            raise ValueError("no room")
        await ctx.sleep(DAY)

    child = AgentTool(agent_of(work, "child"))
    agent = scripted(call("child", request="?"), "sorry", tools=[child])
    options = {"max_model_calls": 1} if end == "failure" else {}
    async with working(address, agent, effects=[bank.charge], **options) as rig:
        handle = await rig.begin()
        if end == "cancel":
            await latest(handle)
            await handle.cancel()
        elif end == "abort elsewhere":
            await latest(handle)
            async with AsyncioRunner(None, store=rig.runner.store) as bare:
                await bare.stop("r", Abort())
        if end in ("cancel", "failure"):
            await failure(handle)
        else:
            assert (await handle.result()).undos_due == 1
        undoer = await undo_workflow(rig, handle)
        waiting = await pending(undoer, lambda activity: activity.HasField("last_failure"))
        assert waiting.last_failure.application_failure_info.type == "UndoDue"
        bank.is_open = True
        await undoer.result()
        assert await rig.runner.runs(undo_due=True) == []
    assert bank.log == ["charge", "refund receipt-77"]


@on_asyncio
async def test_a_dismissal_ends_the_retries(address):
    bank = Bank()

    async def work(ctx: ToolContext):
        raise ValueError(await bank.charge(ctx))

    async with working(address, agent_of(work), effects=[bank.charge]) as rig:
        await (handle := await rig.begin()).result()
        await rig.runner.dismiss_undo("r", (await rig.runner.get("r")).effects[0].key)
        await (await undo_workflow(rig, handle)).result()
    assert bank.log == ["charge"]


@on_asyncio
async def test_an_undo_is_retried_while_its_run_sleeps(address):
    bank = Bank()

    async def work(ctx: ToolContext):
        raise ValueError(await bank.charge(ctx))

    async def nap(ctx: ToolContext):
        await ctx.sleep(DAY)

    agent = scripted(call("work"), call("nap"), tools=[asyncio_tool(work), nap])
    async with working(address, agent, effects=[bank.charge]) as rig:
        assert (await latest(await rig.begin())).undos_due == 1
        bank.is_open = True
        await eventually(lambda: bank.log[1:])
        assert (await rig.runner.get("r")).status == "waiting"


@on_asyncio
async def test_an_answer_that_names_its_attempt_is_for_that_attempt_alone(address):
    async with working(address, asking()) as rig:
        [question] = await questions(handle := await rig.begin())
        key, attempt = question["id"], question["attempt"]
        stale, current = f"{key}@{attempt - 1}", f"{key}@{attempt}"
        assert "is not open" in await refusal(handle, "answer", {stale: False})
        assert "is not open" in await refusal(handle, "decline", {stale: "too dear"})
        assert "twice" in await refusal(handle, "answer", {key: False, current: False})
        await handle.signal("answer", {stale: False})
        await handle.signal("answer", {current: True})
        assert (await handle.result()).text == "done"
        assert await values(rig) == ["refunded"]
