"""The workflow and its activities, in a worker of the user's own, on a real Temporal server."""

import asyncio
import dataclasses
import json
from datetime import timedelta

import pydantic
import pytest
from temporalio.client import Client, WorkflowUpdateFailedError
from temporalio.exceptions import ApplicationError, CancelledError
from temporalio.testing import ActivityEnvironment
from temporalio.worker import Worker

from tests.bridge.temporal.parent import Direct, Parent
from tests.bridge.temporal.rig import dev_server, eventually, on_asyncio
from tests.bridge.temporal.worker import (
    Hold,
    asking,
    failure,
    history,
    latest,
    pending,
    questions,
    refund,
    working,
)
from tests.support.basics import receipts, scripted
from tests.support.cited import ANSWER, Billed, cited_agent
from trioagent import (
    Abort,
    Agent,
    ContextOverflow,
    Deferred,
    Detach,
    Handover,
    LeaseLost,
    MediaRefused,
    MemoryStore,
    ModelError,
    Parallel,
    Runner,
    StoreError,
    ToolContext,
)
from trioagent.testing import ScriptedModel, call
from trioagent_bridge import AsyncioRunner
from trioagent_bridge.temporal import AgentPlugin, AgentRequest, AgentWorkflow

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with dev_server(tmp_path_factory.mktemp("temporal")) as address:
        yield address


@on_asyncio
async def test_the_history_has_the_request_and_the_answer_and_nothing_else(address):
    class Verdict(pydantic.BaseModel):
        paid: bool

    async def look(ctx: ToolContext) -> str:
        return f"the ledger, opened with {ctx.deps} for {ctx.state['plan']}"

    agent = scripted(call("look"), '{"paid": true}', tools=[look], output_type=Verdict)
    async with working(address, agent, make_deps=lambda record: "hunter2") as rig:
        handle = await rig.begin("paid?", run_id=None, session="s", user="u", state={"plan": "pro"})
        result = await handle.result()
        assert (result.status, result.output) == ("completed", {"paid": True})
        assert (result.run_id, result.session_id) == (f"run_{handle.result_run_id}", "s")
        assert "with hunter2 for pro" in repr(await rig.runner.session("s", user="u"))
        stored = await history(handle)
        assert b"paid?" in stored
        assert b"hunter2" not in stored


@on_asyncio
async def test_what_is_too_large_for_temporal_stays_in_the_store(address):
    large = "é" * 1_500_000

    async def ask() -> Deferred:
        return Deferred(large)

    async with working(address, scripted(call("ask"), large, tools=[ask])) as rig:
        [question] = await questions(handle := await rig.begin())
        assert (question["tool"], question["details"]) == ("ask", None)
        await handle.execute_update(AgentWorkflow.answer, {question["call_id"]: 1})
        result = await handle.result()
        assert result.truncated
        assert large.startswith(result.text)
        assert (await rig.runner.get("r")).text == large


@on_asyncio
async def test_a_users_workflow_calls_it_from_the_sandbox(address):
    agent = Agent("echo", model=ScriptedModel(lambda request: request.messages[-1].text))
    async with working(address, agent, [Parent]) as rig:
        texts = await rig.client.execute_workflow(Parent.run, id=rig.queue, task_queue=rig.queue)
        assert texts == ["one", "two"]


@on_asyncio
async def test_a_cancel_aborts_a_live_run(address):
    async with working(address, (hold := Hold()).agent) as rig:
        handle = await rig.begin()
        await hold.entered.get()
        await handle.cancel()
        assert isinstance(await failure(handle), CancelledError)
        record = await rig.runner.get("r")
        assert (record.status, receipts(record)) == ("aborted", [("hold", "cancelled")])
        assert rig.aborts == [await hold.stopped.get()] == [Abort("it was cancelled in Temporal")]


@on_asyncio
async def test_a_cancel_aborts_a_waiting_run(address):
    async with working(address, asking()) as rig:
        await questions(handle := await rig.begin())
        await handle.cancel()
        assert isinstance(await failure(handle), CancelledError)
        assert (await latest(handle)).status == (await rig.runner.get("r")).status == "aborted"
        assert len(rig.aborts) == 1
        assert await handle.query(AgentWorkflow.questions) == []


class Down:
    calls = 0

    async def generate(self, request, emit):
        self.calls += 1
        raise ModelError("the model is down")


@on_asyncio
async def test_a_cancel_aborts_a_run_between_attempts(address):
    async with working(address, Agent("agent", model=Down())) as rig:
        handle = await rig.begin()
        await pending(handle, lambda activity: activity.attempt > 2)
        await handle.cancel()
        assert isinstance(await failure(handle), CancelledError)
        assert (await rig.runner.get("r")).status == "aborted"
        assert len(rig.aborts) == 1


@pytest.mark.parametrize("cancel", [False, True])
@on_asyncio
async def test_the_run_of_another_request_is_neither_shown_nor_aborted(address, cancel):
    async with working(address, asking()) as rig:
        await rig.runner.run("go", run_id="r", user="someone else")
        handle = await rig.begin()
        if cancel:
            await handle.cancel()
        error = await failure(handle)
        assert cancel or error.type == "RunConflict"
        assert (await rig.runner.get("r")).status == "waiting"


@on_asyncio
async def test_a_pause_is_a_detach_and_a_reset_a_handover(address):
    async with working(address, (hold := Hold()).agent) as rig:
        handle = await rig.begin(heartbeat_timeout=5)
        await hold.entered.get()
        await rig.control("pause", handle)
        assert await hold.stopped.get() == Detach("its Temporal activity was paused")
        await pending(handle, lambda activity: activity.HasField("last_failure"))
        assert await rig.runner.recover() == []
        await rig.control("unpause", handle)
        assert await hold.entered.get() == 2
        await rig.control("reset", handle)
        assert type(await hold.stopped.get()) is Handover
        hold.go.set()
        assert (await handle.result()).text == "done"


@on_asyncio
async def test_a_terminated_workflow_leaves_its_run_handed_over(address):
    async with working(address, (hold := Hold()).agent) as rig:
        handle = await rig.begin()
        await hold.entered.get()
        await handle.terminate()
        assert type(await hold.stopped.get()) is Handover
        hold.go.set()
        assert (await (await rig.begin()).result()).text == "done"


@on_asyncio
async def test_an_activity_timeout_is_a_handover(address):
    async with working(address, (hold := Hold()).agent, [Direct]) as rig:
        handle = await rig.client.start_workflow(Direct.run, 2, id=rig.queue, task_queue=rig.queue)
        assert type(await hold.stopped.get()) is Handover
        hold.go.set()
        assert await handle.result() == "done"
        assert len(await rig.runner.runs()) == 1


@on_asyncio
async def test_a_cancel_of_the_activity_alone_is_an_abort(address):
    async with working(address, (hold := Hold()).agent, [Direct]) as rig:
        handle = await rig.client.start_workflow(Direct.run, 99, id=rig.queue, task_queue=rig.queue)
        await hold.entered.get()
        await handle.cancel()
        assert isinstance(await failure(handle), CancelledError)
        assert rig.aborts == [await hold.stopped.get()] == [Abort("it was cancelled in Temporal")]


@on_asyncio
async def test_stops_through_the_store(address):
    async with working(address, (hold := Hold()).agent) as rig:
        handle = await rig.begin()
        await hold.entered.get()
        await handle.signal(AgentWorkflow.resume)  # Too early to count.
        await rig.runner.stop("r", Handover())
        assert await hold.entered.get() == 2

        await rig.runner.stop("r", Detach("lunch"))
        assert (await latest(handle)).reason == "lunch"
        await pending(handle, lambda a: a.activity_type.name == "trioagent.watch" and a.attempt > 1)
        assert hold.entered.empty()
        await handle.signal(AgentWorkflow.resume)
        assert await hold.entered.get() == 3

        await rig.runner.stop("r", Abort("enough"))
        result = await handle.result()
        assert (result.status, result.reason) == ("aborted", "enough")


@on_asyncio
async def test_a_retry_does_not_undo_a_detach(address):
    async with working(address, (hold := Hold()).agent) as rig:
        async with rig.runner.start("go", run_id="r"):
            await hold.entered.get()
            handle = await rig.begin()
            await pending(handle, lambda activity: activity.HasField("heartbeat_details"))
        assert (await latest(handle)).status == "detached"
        assert hold.entered.empty()


@pytest.mark.parametrize("status", ["aborted", "completed"])
@on_asyncio
async def test_a_waiting_run_that_is_ended_elsewhere_ends_its_workflow(address, status):
    async with working(address, asking()) as rig:
        [question] = await questions(handle := await rig.begin())
        if status == "aborted":
            await rig.runner.stop("r", Abort())
        else:
            async with rig.runner.resume("r", answers={question["call_id"]: True}) as run:
                await run.wait()
        assert (await handle.result()).status == status


@on_asyncio
async def test_answers_by_update_and_by_signal(address, caplog):
    agent = scripted([call("refund", cents=1), call("refund", cents=2)], "done", tools=[refund])
    async with working(address, agent) as rig:
        asked = await questions(handle := await rig.begin())
        assert [(q["kind"], q["args"]["cents"]) for q in asked] == [("confirm", 1), ("confirm", 2)]
        one, two = (question["call_id"] for question in asked)
        for bad in ({one: "yes"}, {one: True, "other": True}, {}, [one], None):
            with pytest.raises(WorkflowUpdateFailedError):
                await handle.execute_update("answer", bad)
            await handle.signal("answer", bad)
        await handle.signal("answer", args=[1, 2])
        await eventually(lambda: caplog.text.count("an answer was dropped") == 6)
        assert await questions(handle) == asked

        await handle.execute_update(AgentWorkflow.answer, {one: True})
        with pytest.raises(WorkflowUpdateFailedError) as caught:
            await handle.execute_update(AgentWorkflow.answer, {one: False})
        assert caught.value.cause.type == "BadAnswer"
        await handle.signal(AgentWorkflow.send_answer, {two: False})
        assert (await handle.result()).text == "done"
        assert [r.status for r in (await rig.runner.get("r")).receipts] == [
            "completed",
            "not_started",
        ]


@on_asyncio
async def test_a_signal_may_come_before_the_workflow_knows_the_question(address):
    hold = Hold()
    agent = scripted(
        [call("refund", cents=1), call("hold")], "done", tools=[refund, *hold.agent.tools]
    )
    async with working(address, agent) as rig:
        handle = await rig.begin()
        await hold.entered.get()

        async def stored():
            return (await rig.runner.get("r")).questions

        [question] = await eventually(stored)
        await handle.signal(AgentWorkflow.send_answer, {question.call_id: True})
        hold.go.set()
        assert (await handle.result()).text == "done"


@on_asyncio
async def test_a_retry_gives_no_answer_twice_and_the_store_may_refuse_one(address, caplog):
    got = []

    async def ask(ctx: ToolContext) -> Deferred:
        got.append(ctx.answer)
        return Deferred(len(got), call_again=True)

    async with working(address, scripted(call("ask"), tools=[ask])) as rig:
        [question] = await questions(handle := await rig.begin())
        too_deep = json.loads("[" * 120 + "]" * 120)
        await handle.execute_update(AgentWorkflow.answer, {question["call_id"]: too_deep})
        assert await questions(handle) == [question]
        assert "was not answered" in caplog.text

        await handle.execute_update(AgentWorkflow.answer, {question["call_id"]: "first"})
        [again] = await questions(handle)
        events = (await handle.fetch_history()).events
        [*_, sent] = (
            scheduled.input.payloads
            for event in events
            if (scheduled := event.activity_task_scheduled_event_attributes).activity_type.name
            == "trioagent.resume"
        )
        # The same input once more, as after a worker that died before it could report.
        repeat = await rig.client.execute_activity(
            "trioagent.resume",
            args=await rig.client.data_converter.decode(sent),
            id=rig.queue,
            task_queue=rig.queue,
            start_to_close_timeout=timedelta(minutes=1),
        )
        assert repeat["questions"] == [again]
        assert got == [None, "first"]


@on_asyncio
async def test_errors_that_no_retry_can_mend_fail_the_workflow(address):
    async def spin() -> None:
        pass

    async with working(address, scripted(call("spin"), tools=[spin]), max_model_calls=2) as rig:
        for options, kind in [
            ({}, "ModelCallLimit"),
            ({"run_id": ""}, "ValueError"),
            ({"run_id": "other", "user": ""}, "ValueError"),
        ]:
            error = await failure(await rig.begin(**options))
            assert (error.type, error.non_retryable) == (kind, True)
        for args in ([], ["text"], [{"message": 5}], [{"message": "go", "heartbeat_timeout": 0}]):
            await failure(await rig.begin_raw(*args))
        rig.handles.clear()


@on_asyncio
async def test_a_foreign_error_is_retried_and_its_text_kept_from_temporal(address):
    def make_deps(record):
        if not mended:
            raise ConnectionError("no database for me:hunter2")

    mended = False
    async with working(address, scripted("done"), make_deps=make_deps) as rig:
        handle = await rig.begin()
        failed = await pending(handle, lambda activity: activity.HasField("last_failure"))
        assert "ConnectionError" in str(failed)
        assert "hunter2" not in str(failed)
        mended = True
        assert (await handle.result()).text == "done"


@on_asyncio
async def test_a_run_that_keeps_failing_is_given_up():
    plugin = AgentPlugin(Runner(Agent("agent", model=Down()), store=MemoryStore()))
    environment, errors = ActivityEnvironment(), []

    async def attempts(worker):
        for attempt in range(1, 6):
            environment.info = dataclasses.replace(environment.info, attempt=attempt)
            with pytest.raises(ApplicationError, match="the model is down") as caught:
                await environment.run(plugin.activities[0], AgentRequest("go"))
            errors.append(caught.value)

    await plugin.run_worker(None, attempts)
    assert [error.non_retryable for error in errors] == [False] * 4 + [True]
    assert [error.next_retry_delay.seconds for error in errors[:4]] == [1, 4, 16, 64]


@on_asyncio
async def test_a_request_that_the_model_will_never_take_is_not_retried():
    class Refuses:
        async def generate(self, request, emit):
            raise kinds[request.messages[0].text]("no")

    kinds = {kind.__name__: kind for kind in (ContextOverflow, MediaRefused)}
    plugin = AgentPlugin(Runner(Agent("agent", model=Refuses()), store=MemoryStore()))

    async def attempts(worker):
        for kind in kinds:
            with pytest.raises(ApplicationError) as caught:
                await ActivityEnvironment().run(
                    plugin.activities[0], AgentRequest(kind, run_id=kind)
                )
            assert (caught.value.type, caught.value.non_retryable) == (kind, True)

    await plugin.run_worker(None, attempts)


@on_asyncio
async def test_a_run_that_keeps_losing_its_worker_is_given_up():
    runner = AsyncioRunner((hold := Hold()).agent, store=MemoryStore())
    plugin, environment = AgentPlugin(runner), ActivityEnvironment()

    async def attempt(number):
        environment.info = dataclasses.replace(environment.info, attempt=number)
        return await environment.run(plugin.activities[0], AgentRequest("go", run_id="r"))

    async def attempts(worker):
        for _ in range(5):
            async with runner.start("go", run_id="r") as run:
                await hold.entered.get()
                run.stop(LeaseLost())
        hold.go.set()
        with pytest.raises(ApplicationError, match="no progress") as caught:
            await attempt(6)
        assert caught.value.non_retryable
        assert (await attempt(1)).text == "done"

    async with runner:
        await plugin.run_worker(None, attempts)


@on_asyncio
async def test_a_store_that_cannot_be_opened_ends_the_worker(address, tmp_path):
    plugin = AgentPlugin(Runner(scripted("done"), store=tmp_path))
    with pytest.raises(StoreError):
        async with Worker(await Client.connect(address), task_queue="none", plugins=[plugin]):
            await asyncio.Event().wait()


def test_what_is_refused_before_temporal_hears_of_it():
    with pytest.raises(ValueError, match="make_deps"):
        AgentRequest("go", state={"temp:token": "hunter2"})
    with pytest.raises(TypeError, match="is a string"):
        AgentRequest(["go"])
    with pytest.raises(ValueError, match="no store"):
        AgentPlugin(Runner(scripted("done")))
    with pytest.raises(TypeError, match="has an agent"):
        AgentPlugin(scripted("done"))


@on_asyncio
async def test_a_sign_in_is_kept_out_of_the_history(address):
    async def adk_request_credential():
        return Deferred()

    agent = scripted(call("adk_request_credential"), "done", tools=[adk_request_credential])
    async with working(address, agent) as rig:
        [question] = await questions(handle := await rig.begin())
        with pytest.raises(WorkflowUpdateFailedError) as caught:
            await handle.execute_update("answer", {question["call_id"]: "a-one-time-code"})
        assert "runner.answer" in caught.value.cause.message
        await rig.runner.answer("r", {question["call_id"]: "a-one-time-code"})
        assert (await handle.result()).text == "done"
        events = (await handle.fetch_history()).events
        assert not any(b"a-one-time-code" in event.SerializeToString() for event in events)


@on_asyncio
async def test_a_result_says_what_its_text_is_from_and_what_it_has_cost(address):
    both = Parallel("both", [Agent("first", model=Billed(["Tea."])), cited_agent()])
    async with working(address, both) as rig:
        result = await (await rig.begin()).result()
    assert (result.text, result.model, result.finish) == (f"Tea.\n\n{ANSWER}", "desk-v1", "length")
    cited = result.citations[1]
    assert (cited["title"], result.text[cited["start"] : cited["end"]]) == ("Coffee", "au lait")
    assert (result.usage["cache_read_tokens"], result.total_usage["cache_read_tokens"]) == (
        180,
        240,
    )
