"""Payloads, histories and activity slots at Temporal's limits, on a real server."""

import asyncio
import contextlib
import datetime
import functools
import gzip
import json
import os
from pathlib import Path

import pytest
from temporalio.api.common.v1 import Payload, WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.client import WorkflowHistory, WorkflowUpdateFailedError
from temporalio.common import RawValue
from temporalio.exceptions import CancelledError
from temporalio.service import RPCError
from temporalio.worker import Replayer

from tests.bridge.temporal.parent import Direct
from tests.bridge.temporal.rig import PATIENCE, SHORT_HISTORIES, dev_server, eventually, on_asyncio
from tests.bridge.temporal.worker import (
    Hold,
    failure,
    job,
    jobs,
    latest,
    pending,
    questions,
    stored_answers,
    working,
)
from tests.support.basics import scripted
from trioagent import (
    Agent,
    Deferred,
    Detach,
    Handover,
    Hooks,
    MemoryStore,
    Parallel,
    Refused,
    Runner,
    ToolContext,
    tool,
)
from trioagent.testing import ScriptedModel, call
from trioagent_bridge import AsyncioRunner, asyncio_tool
from trioagent_bridge.temporal import AgentPlugin, AgentRequest, AgentWorkflow

pytestmark = pytest.mark.slow

ONE_SLOT = {"max_concurrent_activities": 1}
PAYLOAD_LIMIT = 2 * 1024 * 1024


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with dev_server(tmp_path_factory.mktemp("temporal")) as address:
        yield address


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    with dev_server(tmp_path_factory.mktemp("temporal"), SHORT_HISTORIES) as address:
        yield address


async def stored_ids(rig, count):
    async def look():
        asked = (await rig.runner.get("r")).questions
        return len(asked) == count and [question.call_id for question in asked]

    return await eventually(look)


def in_utf8(value):
    """Encode as the clients of other languages do, with no escapes."""
    data = json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()
    return RawValue(Payload(metadata={"encoding": b"json/plain"}, data=data))


async def fill(handle):
    """Send signals that nearly fill a history, at a pace that the workflow keeps up with."""
    for _ in range(11):
        await handle.signal("resume", "x" * 1_900_000)
        await handle.query(AgentWorkflow.latest)


async def has_continued(handle):
    return (await handle.describe()).run_id != handle.first_execution_run_id


@on_asyncio
async def test_large_answers_that_join_all_arrive(address):
    async with working(address, jobs(2, hold := Hold())) as rig:
        handle = await rig.begin()
        await hold.entered.get()
        sent = {call_id: os.urandom(600_000).hex() for call_id in await stored_ids(rig, 2)}
        for call_id, value in sent.items():
            await handle.signal("answer", {call_id: value})
        hold.go.set()
        assert (await handle.result()).text == "done"
        assert dict(await stored_answers(rig)) == sent


@pytest.mark.parametrize(
    ("send", "unit", "count"),
    [
        ("signal", "x", PAYLOAD_LIMIT - 100),
        ("signal", "é", 900_000),
        ("execute_update", "x", PAYLOAD_LIMIT - 17_000),
        ("execute_update", [0], 900_000),
    ],
)
@on_asyncio
async def test_one_answer_that_only_just_fits_arrives(address, send, unit, count):
    async with working(address, jobs(1)) as rig:
        [question] = await questions(handle := await rig.begin())
        sent = {question["call_id"]: unit * count}
        await getattr(handle, send)("answer", in_utf8(sent))
        assert (await handle.result()).text == "done"
        assert dict(await stored_answers(rig)) == sent


@pytest.mark.parametrize("size", [PAYLOAD_LIMIT - 100, 3_000_000])
@on_asyncio
async def test_an_update_that_temporal_could_not_store_is_rejected(address, size):
    async with working(address, jobs(1)) as rig:
        [question] = await questions(handle := await rig.begin())
        with pytest.raises(WorkflowUpdateFailedError) as caught:
            await handle.execute_update("answer", {question["call_id"]: "x" * size})
        assert caught.value.cause.type == "UnprocessedUpdate"
        await handle.execute_update("answer", {question["call_id"]: "x"})
        assert (await handle.result()).text == "done"


@on_asyncio
async def test_large_updates_that_come_together_are_taken_a_few_at_a_time(address):
    async def send(call_id, value):
        try:
            await handle.execute_update("answer", {call_id: value}, id=call_id)
        except WorkflowUpdateFailedError as error:
            if error.cause.type != "UnprocessedUpdate":
                raise
            await send(call_id, value)

    async with working(address, jobs(5)) as rig:
        asked = await questions(handle := await rig.begin())
        sent = {question["call_id"]: "x" * 1_900_000 for question in asked}
        await asyncio.gather(*(send(*each) for each in sent.items()))
        assert (await handle.result()).text == "done"
        assert dict(await stored_answers(rig)) == sent


@on_asyncio
async def test_a_request_that_only_just_fits_is_run_and_can_be_cancelled(address):
    async with working(address, (hold := Hold()).agent) as rig:
        handle = await rig.begin_raw(in_utf8({"message": "é" * 1_000_000, "run_id": "r"}))
        await hold.entered.get()
        assert (await anext(rig.runner.events("r", follow=False))).text == "é" * 1_000_000
        await handle.cancel()
        assert isinstance(await failure(handle), CancelledError)
        assert (await latest(handle)).status == "aborted"


@on_asyncio
async def test_a_refused_answer_takes_no_other_with_it(address):
    async with working(address, jobs(2, hold := Hold())) as rig:
        handle = await rig.begin()
        await hold.entered.get()
        good, bad = await stored_ids(rig, 2)
        await handle.signal("answer", {good: 1})
        await handle.signal("answer", {bad: json.loads("[" * 700 + "]" * 700)})
        hold.go.set()
        assert [question["call_id"] for question in await questions(handle)] == [bad]
        assert await stored_answers(rig) == [(good, 1)]
        with pytest.raises(WorkflowUpdateFailedError) as caught:
            await handle.execute_update("answer", {"\0" * 300_000: 1})
        assert caught.value.cause.type == "BadAnswer"
        assert len(caught.value.cause.message) < 1000


@on_asyncio
async def test_an_error_too_long_for_temporal_keeps_its_type(address):
    def refuse(ctx, request):
        raise Refused("no " * 1_000_000)

    async with working(address, scripted("done", hooks=Hooks(before_model=refuse))) as rig:
        assert (await failure(await rig.begin())).type == "Refused"


@pytest.mark.long
@on_asyncio
async def test_questions_that_do_not_fit_a_result_are_listed_later(address):
    name = "j" * 64
    calls, tools = [call(name) for _ in range(2500)], [tool(job, name=name)]
    branches = [scripted(calls, "done", name=branch, tools=tools) for branch in ("a", "b")]
    async with working(address, Parallel("both", branches)) as rig:
        handle, counts = await rig.begin(), []
        while sum(counts) < 5000:
            asked = await questions(handle)
            await handle.execute_update("answer", {each["call_id"]: 1 for each in asked})
            counts.append(len(asked))
        assert (await handle.result()).status == "completed"
        assert len(counts) == 2
        assert counts[0] >= 4096


@on_asyncio
async def test_a_cancel_needs_no_slot(address):
    hold = Hold()
    model = ScriptedModel(lambda request: call(request.messages[-1].text))
    agent = Agent("agent", model=model, tools=[job, *hold.agent.tools])
    async with working(address, agent, settings=ONE_SLOT) as rig:
        await questions(waiting := await rig.begin("job", run_id="waiting"))
        live = await rig.begin("hold", run_id="live")
        await hold.entered.get()
        queued = await rig.begin("hold", run_id="queued")
        await rig.begin("hold", run_id="next")  # This takes the slot as soon as it is free.
        for handle in (waiting, queued, live):
            await handle.cancel()
            assert isinstance(await failure(handle), CancelledError)
        records = await rig.runner.runs(status="aborted")
        assert {record.id for record in records} == {"waiting", "live"}


@on_asyncio
async def test_a_cancel_of_the_activity_alone_does_not_wait_for_its_heartbeat_timeout(address):
    async with working(address, (hold := Hold()).agent, [Direct], ONE_SLOT) as rig:
        handle = await rig.client.start_workflow(
            Direct.run, 10 * PATIENCE, id=rig.queue, task_queue=rig.queue
        )
        await hold.entered.get()
        await handle.cancel()
        assert isinstance(await failure(handle), CancelledError)


@on_asyncio
async def test_a_worker_that_shuts_down_leaves_an_abort_to_another(address):
    entered, stopped, may_end = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def stubborn() -> None:
        entered.set()
        try:
            await may_end.wait()
        finally:
            stopped.set()
            await may_end.wait()

    agent, store = scripted(call("stubborn"), tools=[asyncio_tool(stubborn)]), MemoryStore()
    async with (
        AsyncioRunner(agent, store=store, grace=2 * PATIENCE) as owner,
        owner.start("go", run_id="r"),
    ):
        try:
            await entered.wait()
            async with working(address, agent, store=store) as rig:
                await (handle := await rig.begin()).cancel()
                await stopped.wait()
        finally:
            may_end.set()
    async with working(address, agent, store=store, queue=rig.queue):
        assert isinstance(await failure(handle), CancelledError)
        assert (await latest(handle)).status == "aborted"


async def ask_again(ctx: ToolContext) -> Deferred | str:
    return "over" if ctx.answer == "end" else Deferred(call_again=True)


@pytest.mark.parametrize(("server", "size", "rounds"), [("short", 1, 8), ("address", 1_900_000, 9)])
@on_asyncio
async def test_rounds_of_answers_go_on_in_new_executions(short, address, server, size, rounds):
    agent = scripted(call("ask_again"), "done", tools=[ask_again])
    async with working(short if server == "short" else address, agent) as rig:
        handle = await rig.begin()
        sent = [*(f"{number}".ljust(size) for number in range(rounds)), "end"]
        for value in sent:
            [question] = await questions(handle)
            await handle.execute_update("answer", {question["call_id"]: value})
        assert (await handle.result()).text == "done"
        assert [value for _, value in await stored_answers(rig)] == sent
        assert len(await rig.histories(handle)) > 2


@on_asyncio
async def test_answers_that_race_with_continuing_all_arrive(short):
    async with working(short, jobs(60)) as rig:
        asked = await questions(handle := await rig.begin())
        sent = {question["call_id"]: number for number, question in enumerate(asked)}
        for call_id, number in sent.items():
            send = handle.execute_update if number % 3 else handle.signal
            await send("answer", {call_id: number})
            await handle.signal("answer", {call_id: "a second answer"})
        assert (await handle.result()).text == "done"
        assert dict(await stored_answers(rig)) == sent
        assert len(await rig.histories(handle)) > 1


@on_asyncio
async def test_a_cancel_that_comes_with_the_signal_that_makes_it_continue_is_kept(short):
    async with working(short, jobs(1), store=(store := MemoryStore())) as rig:
        await questions(handle := await rig.begin())
    # With no worker, all of these reach the workflow at once.
    for _ in range(30):
        await handle.signal("answer", None)
    await handle.cancel()
    async with working(short, jobs(1), store=store, queue=rig.queue) as rig:
        assert isinstance(await failure(handle), CancelledError)
        assert (await rig.runner.get("r")).status == "aborted"


# So many signals take a minute on a busy machine.
@pytest.mark.long
@functools.partial(on_asyncio, patience=3 * PATIENCE)
async def test_a_live_run_outlasts_the_signals_that_an_execution_may_have(address):
    async def send():
        for _ in range(20):
            await handle.signal("resume")

    async def flood():
        for _ in range(51):
            await asyncio.gather(*(send() for _ in range(10)))
            # No workflow can outlast signals that come faster than its worker takes them. A query
            # is answered only after those before it, and may time out on a busy machine. Temporal
            # refuses one that overlaps another, and the client then pauses before it tries again.
            with contextlib.suppress(RPCError):
                await handle.query(AgentWorkflow.latest)

    async with working(address, jobs(1, hold := Hold())) as rig:
        # A task that times out makes the worker replay 9,000 events, which a busy machine cannot do
        # within Temporal's 10 s either.
        request = AgentRequest("go", run_id="r")
        handle = await rig.begin_raw(request, task_timeout=datetime.timedelta(minutes=2))
        await hold.entered.get()
        [call_id] = await stored_ids(rig, 1)
        await handle.signal("answer", {call_id: "early"})
        await flood()
        hold.go.set()
        assert (await handle.result()).text == "done"
        assert await stored_answers(rig) == [(call_id, "early")]


@on_asyncio
async def test_continuing_neither_cuts_off_a_tool_nor_undoes_a_detach(short):
    async with working(short, (hold := Hold()).agent) as rig:
        handle = await rig.begin()
        await hold.entered.get()
        for _ in range(40):
            await handle.signal("answer", {"unknown": 1})
        await handle.query(AgentWorkflow.latest)
        await rig.runner.stop("r", Detach("lunch"))
        assert await hold.stopped.get() == Detach("lunch")
        await latest(handle)
        await handle.signal("answer", None)
        await eventually(lambda: has_continued(handle))
        await pending(handle, lambda activity: activity.activity_type.name == "trioagent.watch")
        assert hold.entered.empty()
        hold.go.set()
        await handle.signal("resume")
        assert (await handle.result()).text == "done"


@pytest.mark.long
@on_asyncio
async def test_more_early_answers_than_a_history_holds_all_arrive(address):
    async with working(address, jobs(30, hold := Hold())) as rig:
        handle = await rig.begin()
        await hold.entered.get()
        sent = {call_id: call_id[-1] * 1_900_000 for call_id in await stored_ids(rig, 30)}
        for number, (call_id, value) in enumerate(sent.items()):
            await handle.signal("answer", {call_id: value})
            await handle.query(AgentWorkflow.latest)
            if number == 12:
                assert type(await hold.stopped.get()) is Handover
        hold.go.set()
        assert (await handle.result()).text == "done"
        assert dict(await stored_answers(rig)) == sent


@on_asyncio
async def test_a_question_is_open_again_if_temporal_deletes_its_answer(address, caplog):
    async with working(address, jobs(1, hold := Hold())) as rig:
        handle = await rig.begin()
        rig.handles.clear()
        await hold.entered.get()
        [call_id] = await stored_ids(rig, 1)
        await handle.signal("answer", {call_id: "x" * 1_000_000})
        await fill(handle)
        await eventually(lambda: has_continued(handle))
        first = WorkflowExecution(workflow_id=handle.id, run_id=handle.first_execution_run_id)
        await rig.client.workflow_service.delete_workflow_execution(
            DeleteWorkflowExecutionRequest(namespace="default", workflow_execution=first)
        )

        async def is_gone():
            try:
                await rig.client.get_workflow_handle(handle.id, run_id=first.run_id).describe()
            except RPCError:
                return True

        await eventually(is_gone)
        hold.go.set()
        await eventually(lambda: "send it again" in caplog.text)
        handle = rig.client.get_workflow_handle(handle.id)
        await handle.execute_update("answer", {call_id: 1})
        assert (await handle.result())["text"] == "done"


@on_asyncio
async def test_an_abort_outlasts_a_history(address):
    began, may_end = asyncio.Event(), asyncio.Event()

    async def on_abort(record, ctx):
        began.set()
        await may_end.wait()

    async with working(address, jobs(1), on_abort=on_abort, on_abort_timeout=PATIENCE) as rig:
        await questions(handle := await rig.begin())
        await handle.cancel()
        await began.wait()
        try:
            for _ in range(12):
                await handle.signal("resume", "x" * 1_900_000)
            await eventually(lambda: has_continued(handle))
        finally:
            may_end.set()
        assert isinstance(await failure(handle), CancelledError)
        assert (await rig.runner.get("r")).status == "aborted"


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).with_name("histories").glob("*/*")), ids=lambda path: path.name
)
@on_asyncio
async def test_what_a_released_version_began_replays(path):
    plugin = AgentPlugin(Runner(scripted("done"), store=MemoryStore()))
    history = WorkflowHistory.from_json("old", gzip.decompress(path.read_bytes()).decode())
    await Replayer(workflows=[], plugins=[plugin]).replay_workflow(history)
