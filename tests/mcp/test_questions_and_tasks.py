"""Elicitation and tasks against a scripted server. Each runner stands for a worker of its own."""

import re
import subprocess
import sys
import threading

import pytest

from tests.mcp.rig import MODERN, OLD, Refusal, in_turn, outcome, text
from tests.support.basics import finish, scripted
from trioagent import Abort, AgentTool, Decline, Detach, MemoryStore, Runner, ToolUpdate
from trioagent.testing import Scenario, call, explore

SCHEMA = {
    "type": "object",
    "properties": {"seats": {"type": "integer"}, "row": {"type": "string", "default": "A"}},
    "required": ["seats"],
}
FORM = {"method": "elicitation/create", "params": {"message": "Seats?", "requestedSchema": SCHEMA}}
ACCEPTED = {"q": {"action": "accept", "content": {"row": "A", "seats": 2}}}
BOTH = {"elicitation": True, "tasks": True}


def asks(state, request=FORM):
    return {"resultType": "input_required", "inputRequests": {"q": request}, "requestState": state}


def task(status, **rest):
    return {"taskId": "t1", "status": status, "pollIntervalMs": 1, "pollInterval": 1, **rest}


async def answer(runner, record, value):
    [question] = record.questions
    return await finish(runner, record.id, answers={question.id: value})


@pytest.fixture
def worker(desk):
    """Makes runners that share only their store."""
    store = MemoryStore()
    return lambda agent=None, **options: Runner(agent or desk.agent(**BOTH | options), store=store)


@pytest.fixture
def tasks(desk):
    desk.offers["extensions"] = {"io.modelcontextprotocol/tasks": {}}
    desk.on["tools/call"] = in_turn(task("working", resultType="task"))
    desk.on["tasks/get"] = in_turn(task("working", statusMessage="halfway"))
    desk.on["tasks/cancel"] = desk.on["tasks/update"] = in_turn({})


async def stop_in_the_task(runner, reason):
    async with runner.start("go") as run:
        async for event in run:
            if isinstance(event, ToolUpdate) and event.value["message"] == "halfway":
                run.stop(reason)
    return run.record


async def test_a_question_is_answered_elsewhere_and_its_round_is_not_sent_again(desk, worker):
    desk.on["tools/call"] = in_turn(asks("held"), text("booked"))
    async with worker() as runner:
        record = await runner.run("go")
    assert record.questions[0].details == {"message": "Seats?", "schema": SCHEMA}
    async with worker() as runner:
        for wrong, problem in [("two", "JSON object"), ({"seats": "2"}, "seats: '2' is not")]:
            record = await answer(runner, record, wrong)
            assert problem in record.questions[0].details["problem"]
        record = await answer(runner, record, {"seats": 2})
        assert await outcome(runner, record) == "booked"
    _, second = desk.got("tools/call")
    assert (second["requestState"], second["inputResponses"]) == ("held", ACCEPTED)


async def test_a_state_that_has_expired_costs_no_second_question(desk, worker):
    expired = Refusal(400, code=-32602)
    desk.on["tools/call"] = in_turn(asks("old"), expired, asks("new"), asks("more"), text("booked"))
    async with worker() as runner:
        record = await answer(runner, await runner.run("go"), {"seats": 2})
        # The same words in a later round are a new question.
        assert await outcome(runner, await answer(runner, record, Decline("no"))) == "booked"
    sent = [(p.get("requestState"), p.get("inputResponses")) for p in desk.got("tools/call")]
    declined = {"q": {"action": "decline"}}
    assert sent[1:] == [("old", ACCEPTED), (None, None), ("new", ACCEPTED), ("more", declined)]


async def test_a_background_call_asks_too(desk, worker):
    desk.on["tools/call"] = in_turn(asks("held"), text("booked"))
    async with worker(background=True) as runner:
        record = await answer(runner, await runner.run("go"), {"seats": 2})
    assert record.status == "completed"
    assert desk.got("tools/call")[1]["inputResponses"] == ACCEPTED


async def test_a_url_that_must_be_visited_first(desk, worker):
    visit = {"mode": "url", "message": "Pay.", "url": f"{desk.origin}/pay", "elicitationId": "e"}
    required = Refusal(200, code=-32042, data={"elicitations": [visit]})
    desk.version, desk.on["tools/call"] = OLD, in_turn(required, text("paid"), required)
    async with worker() as runner:
        record = await runner.run("go")
        assert record.questions[0].details == {"message": "Pay.", "url": visit["url"]}
        assert await outcome(runner, await answer(runner, record, True)) == "paid"
        record = await answer(runner, await runner.run("go"), False)
        assert "the user declined" in await outcome(runner, record)


@pytest.mark.parametrize(
    ("options", "request_", "told"),
    [
        ({"elicitation": False}, FORM, "elicitation=True"),
        ({}, {"method": "roots/list"}, "not supported"),
    ],
)
async def test_what_cannot_be_asked_fails_the_call(desk, worker, options, request_, told):
    desk.on["tools/call"] = in_turn(asks("s", request_))
    async with worker(**options) as runner:
        assert told in await outcome(runner, await runner.run("go"))
    declared = desk.got("tools/call")[0]["_meta"]["io.modelcontextprotocol/clientCapabilities"]
    assert ("elicitation" in declared) == (not options)


async def test_no_effect_is_said_to_stand_for_a_call_that_was_refused(desk, tasks, worker):
    desk.on["tools/call"] = in_turn(asks("held"), Refusal(429))
    async with worker() as runner:
        record = await answer(runner, await runner.run("go"), {"seats": 2})
        assert (await outcome(runner, record)).endswith("The call was not made.")


async def test_another_worker_goes_on_with_a_task(desk, tasks, worker):
    async with worker() as runner:
        record = await stop_in_the_task(runner, Detach())
    assert record.effects[0].result["id"] == "t1"
    asking = task("input_required", inputRequests={"q": FORM})
    done = task("completed", result=text("built"))
    desk.on["tasks/get"] = in_turn(asking, asking, asking, done)
    async with worker() as runner:
        record = await finish(runner, record.id)
    async with worker() as runner:
        record = await answer(runner, record, {"seats": 2})
        assert await outcome(runner, record) == "built"
    assert [(each.status, each.kept) for each in record.effects] == [("done", True)]
    assert [each["inputResponses"] for each in desk.got("tasks/update")] == [ACCEPTED]
    assert (len(desk.got("tools/call")), desk.got("tasks/cancel")) == (1, [])
    assert {h["mcp-name"] for method, _, h in desk.seen if method.startswith("tasks/")} == {"t1"}


async def test_a_task_goes_on_though_its_call_must_not_be_repeated(desk, tasks, worker):
    async with worker(elicitation=False, replay=False) as runner:
        record = await stop_in_the_task(runner, Detach())
        desk.on["tasks/get"] = in_turn(task("completed", result=text("built")))
        assert await outcome(runner, await finish(runner, record.id)) == "built"
    assert (len(desk.got("tools/call")), desk.got("tasks/cancel")) == (1, [])


async def test_a_task_waits_for_its_optional_server(desk, tasks, worker):
    from trioagent.mcp import MCPServerError

    async with worker() as runner:
        record = await stop_in_the_task(runner, Detach())
    desk.guard = in_turn(Refusal(503))
    async with worker(optional=True) as runner:
        with pytest.raises(MCPServerError, match=r"resume the run once that is back.*503"):
            await finish(runner, record.id)
    desk.guard = in_turn(None)
    desk.on["tasks/get"] = in_turn(task("completed", result=text("built")))
    async with worker(optional=True) as runner:
        assert await outcome(runner, await finish(runner, record.id)) == "built"
    assert len(desk.got("tools/call")) == 1


@pytest.mark.long
@pytest.mark.parametrize("first", [task("working", resultType="task"), asks("held")])
def test_the_race_kit_agrees(desk, tasks, first):
    desk.on["tools/call"] = lambda params: text("booked") if "requestState" in params else first
    desk.on["tasks/get"] = in_turn(task("completed", result=text("built")))

    def build():
        return Scenario(desk.agent(**BOTH), "go", answer=lambda _: {"seats": 2}, same_outcome=False)

    explore(build, realtime=True, budget=60)


@pytest.mark.parametrize("how", ["live", "at rest", "nested"])
async def test_an_abort_cancels_the_task(desk, tasks, worker, how):
    def agent():
        if how != "nested":
            return desk.agent(tasks=True)
        return scripted(
            call("agent", request="go"), name="boss", tools=[AgentTool(desk.agent(tasks=True))]
        )

    async with worker(agent()) as runner, runner.start("go") as run:
        await desk.gets("tasks/get")
        run.stop(Abort() if how == "live" else Detach())
    async with worker(agent()) as runner:
        record = await runner.stop(run.id, Abort())
    assert record.status == "aborted"
    assert [each["taskId"] for each in desk.got("tasks/cancel")] == ["t1"]


WORKER = """
import sys, trio
from trioagent import Agent, Runner
from trioagent.mcp import MCPToolset
from trioagent.testing import ScriptedModel, call

async def main(url, store):
    tools = [MCPToolset.http(url, tasks=True)]
    agent = Agent("agent", model=ScriptedModel([call("act")]), tools=tools)
    async with Runner(agent, store=store) as runner:
        await runner.run("go")

trio.run(main, *sys.argv[1:])
"""


@pytest.mark.slow
async def test_a_task_outlives_a_worker_that_is_killed(desk, tasks, tmp_path):
    store = tmp_path / "runs.db"
    with subprocess.Popen([sys.executable, "-c", WORKER, desk.url, store]) as process:
        try:
            await desk.gets("tasks/get")
        finally:
            process.kill()
    desk.on["tasks/get"] = in_turn(task("completed", result=text("built")))
    async with Runner(desk.agent(tasks=True), store=store) as runner:
        [record] = await runner.recover()
        assert await outcome(runner, record) == "built"
    assert len(desk.got("tools/call")) == 1


async def test_a_cancel_that_fails_stays_due(desk, tasks, worker):
    desk.on["tasks/cancel"] = in_turn(Refusal(503), {})
    async with worker() as runner:
        record = await stop_in_the_task(runner, Abort())
        assert [each.status for each in record.effects] == ["undo_due"]
        assert [each.status for each in (await runner.try_undos(record.id)).effects] == ["undone"]


async def test_other_users_toolsets_do_not_keep_a_task_from_being_cancelled(desk, tasks):
    def guard(headers):
        if headers["mcp-method"] == "tasks/cancel" and headers["user"] != "owner":
            raise Refusal(403)

    desk.guard = guard
    others = [desk.toolset(headers={"user": "other"}, tools=[]) for _ in range(4)]
    own = desk.toolset(headers={"user": "owner"}, tasks=True)
    async with Runner(scripted(call("act"), tools=[*others, own])) as runner:
        record = await stop_in_the_task(runner, Abort())
    assert [each.status for each in record.effects] == ["undone"]


async def test_a_detach_waits_for_the_id_of_a_task_that_is_starting(desk, tasks, worker):
    stopped = threading.Event()
    desk.on["tools/call"] = lambda params: stopped.wait() and task("working", resultType="task")
    desk.on["tasks/get"] = in_turn(task("completed", result=text("built")))
    async with worker() as runner:
        async with runner.start("go") as run:
            await desk.gets("tools/call")
            run.stop(Detach())
            stopped.set()
        assert await outcome(runner, await finish(runner, run.id)) == "built"
    assert len(desk.got("tools/call")) == 1


@pytest.mark.parametrize(
    ("hints", "replay", "told", "sent"),
    [
        ({}, True, "was not made again", 1),
        ({"idempotentHint": True}, True, "plain", 2),
        ({"idempotentHint": True}, False, "must not be repeated", 1),
    ],
)
async def test_a_start_that_is_cut_off(desk, tasks, worker, monkeypatch, hints, replay, told, sent):
    monkeypatch.setattr("trioagent.mcp._call._WAIT_FOR_A_TASK_ID", 0)
    stopped, desk.tool["annotations"] = threading.Event(), hints
    desk.on["tools/call"] = lambda params: stopped.wait() and text("plain")
    async with worker(elicitation=False, replay=replay) as runner:
        async with runner.start("go") as run:
            await desk.gets("tools/call")
        stopped.set()
        record = await finish(runner, run.id)
        assert told in await outcome(runner, record)
    assert len(desk.got("tools/call")) == sent
    assert [(each.status, each.kept) for each in record.effects] == [("done", True)] * sent


@pytest.mark.parametrize("version", [OLD, MODERN])
async def test_by_default_a_call_is_plain_and_the_server_may_not_ask(desk, tasks, version, caplog):
    desk.version, desk.offers["tasks"] = version, {"requests": {"tools": {"call": {}}}}
    desk.tool["execution"] = {"taskSupport": "optional"}
    desk.on["tools/call"] = in_turn(text("plain"), Refusal(200, "Elicitation not supported"))
    async with Runner(desk.agent()) as runner:
        record = await runner.run("go")
        assert (await outcome(runner, record), record.effects) == ("plain", ())
        assert not re.search("elicitation|task", str([params for _, params, _ in desk.seen]))
        assert (await runner.run("go")).status == "completed"
    assert "give its toolset elicitation=True" in caplog.text


def test_a_call_that_is_never_entered_again_cannot_ask(desk):
    with pytest.raises(ValueError, match="replay=False forbids"):
        desk.toolset(elicitation=True, replay=False)


async def test_each_end_of_a_task(desk, tasks, worker, monkeypatch):
    monkeypatch.setattr("trioagent.mcp._tasks._USUAL_POLL", 0.01)
    async with worker() as runner:
        for states, told in [
            ([Refusal(503), task("completed", result=text("built"))], "built"),
            ([task("failed", error={"code": 1, "message": "no disk"})], "ToolError: no disk"),
            ([task("cancelled")], "its task was cancelled"),
            ([Refusal(400, code=-32602)], "no longer has the call's task"),
        ]:
            desk.on["tasks/get"] = in_turn(*states)
            assert told in await outcome(runner, await runner.run("go"))
        assert (len(desk.got("tools/call")), desk.got("tasks/cancel")) == (4, [])
        desk.on["tasks/get"] = in_turn(task("dancing"))
        assert "malformed" in await outcome(runner, await runner.run("go"))
        assert len(desk.got("tasks/cancel")) == 1


async def test_an_old_task_is_found_in_its_session(desk, tasks, worker):
    desk.version, desk.offers["tasks"] = OLD, {"requests": {"tools": {"call": {}}}}
    desk.tool["execution"] = {"taskSupport": "optional"}
    desk.on["tools/call"] = in_turn({"task": task("working")})
    async with worker() as runner:
        record = await stop_in_the_task(runner, Detach())
    assert not desk.got("DELETE")
    assert record.effects[0].result == {"id": "t1", "server": desk.origin, "prefix": ""}
    desk.on["tasks/get"] = in_turn(task("completed"))
    desk.on["tasks/result"] = in_turn(text("built"))
    async with worker() as runner:
        assert await outcome(runner, await finish(runner, record.id)) == "built"
    assert [each["task"] for each in desk.got("tools/call")] == [{}]
    assert {h["mcp-session-id"] for method, _, h in desk.seen if "tasks/" in method} == {"s1"}
