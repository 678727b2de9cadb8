"""A workflow's own work must not grow with the values in a payload, as it has only two seconds.

Work is counted in calls, because seconds depend on the machine.
"""

import gc
import hashlib
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from temporalio import workflow
from temporalio.exceptions import CancelledError

from tests.bridge.temporal.rig import dev_server, on_asyncio
from tests.bridge.temporal.worker import failure, jobs, latest, questions, stored_answers, working
from tests.support.basics import scripted
from trioagent import Answer, Deferred, MemoryStore
from trioagent.testing import call
from trioagent_bridge.temporal import _history, _signals, _workflow

pytestmark = pytest.mark.slow

# The first goes inline, and the second in a parcel.
COUNTS = [20_000, 50_000]


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with dev_server(tmp_path_factory.mktemp("temporal")) as address:
        yield address


class Counter(ThreadPoolExecutor):
    """Runs a worker's workflow tasks, and notes the most calls that one of them has made."""

    most = 0

    def submit(self, task, *args):
        return super().submit(self.count, task, *args)

    def count(self, task, *args):
        calls = 0

        def note(frame, event, arg):
            nonlocal calls
            calls += event == "call"

        sys.setprofile(note)
        try:
            return task(*args)
        finally:
            sys.setprofile(None)
            self.most = max(self.most, calls)


@pytest.fixture
def counter():
    with Counter() as counter:
        yield counter
    assert gc.isenabled()


def rows(count):
    return [[0, {"a": []}]] * (count // 2)


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("send", ["signal", "execute_update"])
@on_asyncio
async def test_an_answer_costs_no_call_for_each_value(address, counter, send, count):
    async with working(address, jobs(1), settings={"workflow_task_executor": counter}) as rig:
        [question] = await questions(handle := await rig.begin())
        sent = {question["call_id"]: rows(count)}
        await getattr(handle, send)("answer", sent)
        assert (await handle.result()).text == "done"
        assert dict(await stored_answers(rig)) == sent
    assert 0 < counter.most < 10_000


@pytest.mark.parametrize("count", COUNTS)
@on_asyncio
async def test_a_request_costs_no_call_for_each_value(address, counter, count):
    async with working(address, jobs(1), settings={"workflow_task_executor": counter}) as rig:
        await questions(handle := await rig.begin(state={"rows": rows(count)}))
        await handle.cancel()
        assert isinstance(await failure(handle), CancelledError)
    assert 0 < counter.most < 10_000


@on_asyncio
async def test_a_question_costs_no_call_for_each_value(address, counter):
    async def check(rows: list) -> Deferred:
        return Deferred()

    agent = scripted(call("check", rows=rows(15_000)), "done", tools=[check])
    async with working(address, agent, settings={"workflow_task_executor": counter}) as rig:
        [question] = (await latest(await rig.begin())).questions
        assert question["args"] == {"rows": rows(15_000)}
    assert 0 < counter.most < 10_000


@pytest.mark.parametrize("continues", [False, True])
@on_asyncio
async def test_answers_that_queued_up_are_spread_over_tasks(address, monkeypatch, continues):
    def to_held(answers, real=_workflow.to_held):
        if not workflow.unsafe.is_replaying():
            tasks.append((workflow.info().run_id, workflow.info().get_current_history_length()))
        return real(answers)

    monkeypatch.setattr(_signals, "_VALUES_A_TASK", 1000)
    monkeypatch.setattr(_workflow, "to_held", to_held)
    if continues:
        monkeypatch.setattr(_history, "_MAX_SIZE", 300_000)
    tasks, large = [], "," * 2000
    options = {"store": MemoryStore(), "settings": {"max_cached_workflows": 0}}
    async with working(address, jobs(3), **options) as rig:
        handle = await rig.begin()
        first, second, third = (each["id"] for each in await questions(handle))
    await handle.signal("answer", {first: large})
    await handle.signal("answer", args=[{second: large}, "ignored" * 50_000])
    await handle.signal("decline", {third: "no"})
    async with working(address, jobs(3), queue=rig.queue, **options) as rig:
        rig.handles.append(handle)
        assert (await handle.result()).text == "done"
        answers = [each async for each in rig.runner.events("r") if isinstance(each, Answer)]
        assert (len(await rig.histories(handle)) > 1) == continues
    assert {each.id: each.declined or [each.value] for each in answers} == {
        first: [large],
        second: [large],
        third: "no",
    }
    assert len(set(tasks)) >= 3


@on_asyncio
async def test_a_parcel_has_the_digest_that_the_first_release_gave_it(address):
    """Otherwise an activity that is pending during an upgrade could never read its parcel."""
    async with working(address, jobs(1)) as rig:
        [question] = await questions(handle := await rig.begin())
        seen, value = (await latest(handle)).updated_at, {"a": ["é", 1e-7, None] * 20_000}
        await handle.execute_update("answer", {question["call_id"]: value})
        await handle.result()
        [*_, parcel] = [
            json.loads(scheduled.input.payloads[0].data)
            for event in (await handle.fetch_history()).events
            if (scheduled := event.activity_task_scheduled_event_attributes).input.payloads
        ]
    reply = {"call_id": question["call_id"], "attempt": question["attempt"], "value": value}
    target = {"run_id": "r", "request": None, "replies": [reply], "seen": seen}
    text = json.dumps(target, separators=(",", ":"))
    assert parcel["digest"] == hashlib.sha256(text.encode()).hexdigest()
