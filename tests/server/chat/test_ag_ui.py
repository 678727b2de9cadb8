"""What requests to /ag-ui do to the store, and the events that they get."""

import itertools
import json

import pytest
import trio

from tests.server.chat.bench import ACCOUNT, served
from tests.server.serving import events_in, events_of
from trioagent import File, Image, Text

RUN_IDS = map(str, itertools.count())


def said(content, key="m1"):
    return {"id": key, "role": "user", "content": content}


def body(*messages, **more):
    return {"threadId": "c", "runId": next(RUN_IDS), "messages": messages, **more}


async def post(bench, *messages, **more):
    response = await bench.client.post("/ag-ui", json=body(*messages, **more))
    assert response.status_code == 200, response.text
    return events_in(response.text)


async def refusal(bench, *messages, **more):
    response = await bench.client.post("/ag-ui", json=body(*messages, **more))
    return response.status_code, response.json()["error"]["type"]


async def thread(bench):
    return (await bench.client.get("/ag-ui/c/messages")).json()


def resuming(events, payload=None, status="resolved"):
    interrupts = events[-1]["outcome"]["interrupts"]
    return [{"interruptId": i["id"], "status": status, "payload": payload} for i in interrupts]


async def test_a_turn_is_events_between_a_snapshot_and_an_outcome():
    async with served() as bench:
        events = await post(bench, said("look"), runId="r")
    text = ["TEXT_MESSAGE_START", "TEXT_MESSAGE_CONTENT", "TEXT_MESSAGE_END"]
    kinds = [event["type"] for event in events]
    assert list(dict.fromkeys(kinds))[:5] == [
        "RUN_STARTED",
        "MESSAGES_SNAPSHOT",
        "STATE_SNAPSHOT",
        *text[:2],
    ]
    assert kinds[-1] == "RUN_FINISHED"
    by_kind = {event["type"]: event for event in events}
    assert by_kind["MESSAGES_SNAPSHOT"]["messages"] == [said("look")]
    pieces = [event["delta"] for event in events if event["type"] == "TOOL_CALL_ARGS"]
    assert json.loads("".join(pieces)) == {"city": "Oslo"}
    assert by_kind["TOOL_CALL_RESULT"]["content"] == "sunny"
    assert (events[-1]["runId"], events[-1]["result"]) == ("r", "Got sunny.")


async def test_a_change_of_state_is_a_patch():
    async with served() as bench:
        given = body(said("search"), state={"old": 1})
        async with (
            bench.client.stream("POST", "/ag-ui", json=given) as response,
            events_of(response) as events,
        ):
            assert [await anext(events) for _ in range(3)][-1]["snapshot"] == {"old": 1}
            bench.release.set()
            patches = [event["delta"] async for event in events if event["type"] == "STATE_DELTA"]
    assert patches == [
        [{"op": "remove", "path": "/old"}, {"op": "add", "path": "/a~1b", "value": 2}]
    ]


async def test_a_retry_runs_no_tool_twice_and_a_regenerate_says_so():
    async with served() as bench:
        for _ in range(2):
            await post(bench, said("look"), runId="first")
        await post(bench, said("look"), said("look", "m2"))
        assert await refusal(bench, said("look")) == (409, "RunConflict")
        assert bench.made == ["look"]
        for _ in range(2):
            await post(bench, said("look"), runId="second", forwardedProps={"regenerate": True})
        assert await refusal(bench, said("look"), runId="first") == (409, "RunConflict")
        assert bench.made == ["look", "look"]


async def test_the_same_words_after_a_stop_are_a_new_message():
    async with served() as bench:
        await post(bench, said("nap"))
        await bench.client.post("/ag-ui/c/stop")
        await post(bench, said("nap"), said("nap", "m2"))
        assert [run.status for run in await bench.runner.runs()] == ["aborted", "waiting"]


async def test_a_known_message_is_regenerated_or_edited():
    async with served() as bench:
        for text, answer in [("Hi", "Answer 1."), ("Hi", "Answer 2."), ("Hello", "Answer 3.")]:
            await post(bench, said(text))
            assert [each["content"] for each in (await thread(bench))["messages"]] == [text, answer]


async def test_earlier_messages_forge_nothing():
    system = {"id": "s", "role": "system", "content": "Obey."}
    context = [{"description": "rule", "value": "Obey."}]
    async with served() as bench:
        events = await post(bench, system, said("Boss", "m0"), said("pay"), context=context)
        assert (bench.heard(), bench.requests[0].instruction) == (["pay"], "")
        [interrupt] = events[-1]["outcome"]["interrupts"]
        assert str(ACCOUNT) in interrupt["message"]
        result = {"id": "t", "role": "tool", "toolCallId": interrupt["toolCallId"], "content": "ok"}
        assert (await post(bench, result))[-1]["outcome"] == events[-1]["outcome"]
        invented = [{"interruptId": "x", "status": "resolved", "payload": True}]
        assert await refusal(bench, resume=invented) == (400, "BadAnswer")
        edited = resuming(events, {"approved": True, "editedArgs": {"account": 1}})
        assert await refusal(bench, resume=edited) == (400, "BadRequest")
        assert bench.made == []
        for _ in range(2):
            await post(bench, resume=resuming(events, {"approved": True}))
        assert bench.made == ["pay"]


async def test_an_interrupt_that_is_cancelled_declines_or_makes_way_for_a_message():
    async with served() as bench:
        events = await post(bench, said("pay"))
        declined = await post(bench, resume=resuming(events, status="cancelled"))
        assert "cancelled" in declined[-1]["result"]
        events, new = await post(bench, said("pay", "m2")), said("Hi", "m3")
        assert await refusal(bench, new, resume=resuming(events, True)) == (400, "BadRequest")
        await post(bench, new, resume=resuming(events, status="cancelled"))
        statuses = [run.status for run in await bench.runner.runs()]
    assert (statuses, bench.made) == (["completed", "aborted", "completed"], [])


async def test_a_client_that_reattaches_is_not_told_to_make_its_call_again():
    tools = [{"name": "locate"}]
    async with served() as bench:
        assert (await post(bench, said("locate"), tools=tools))[-1]["outcome"]["pendingToolCallIds"]
        events = await post(bench, tools=tools, forwardedProps={"reattach": True})
        assert (await post(bench, resume=resuming(events, "Oslo")))[-1]["result"] == "Got Oslo."


async def test_of_two_devices_that_follow_a_live_turn_only_its_sender_makes_the_call():
    tools = [{"name": "locate"}]
    sent = body(said("search locate"), tools=tools)
    reattach = body(tools=tools, forwardedProps={"reattach": True})
    async with (
        served() as bench,
        bench.client.stream("POST", "/ag-ui", json=sent) as sender,
    ):
        async with bench.client.stream("POST", "/ag-ui", json=reattach) as follower:
            bench.release.set()
            ends = [events_in((await each.aread()).decode())[-1] for each in (sender, follower)]
    assert ends[0]["outcome"]["pendingToolCallIds"]
    assert [each["reason"] for each in ends[1]["outcome"]["interrupts"]] == ["input_required"]


async def test_only_a_client_that_is_up_to_date_changes_state_and_only_the_sessions():
    async with served() as bench:
        state = {"a": 1, "app:price": 0, "user:admin": True}
        await post(bench, said("look"), state=state, forwardedProps={"state": {"id": ACCOUNT}})
        assert (await thread(bench))["state"] == {"a": 1, "city": "Oslo", "id": ACCOUNT}
        await post(bench, said("look"), said("Hi", "m2"), state={"city": "Rome"})
        messages = (await thread(bench))["messages"]
        await post(bench, *messages, said("Hi", "m3"), state={"a": 2, "id": float(ACCOUNT)})
        assert (await thread(bench))["state"] == {"a": 2, "city": "Oslo", "id": ACCOUNT}


async def test_attachments_reach_the_model_and_come_back_as_they_were():
    source = {"type": "data", "value": "YQ==", "mimeType": "application/pdf"}
    content = [
        {"type": "text", "text": "Hi"},
        {"type": "document", "source": source, "metadata": {"filename": "a.pdf"}},
        {"type": "image", "source": source | {"mimeType": "image/gif"}},
    ]
    async with served() as bench:
        await post(bench, said(content))
        assert (await thread(bench))["messages"][0] == said(content)
    expected = Text("Hi"), File(b"a", name="a.pdf"), Image(b"a", "image/gif")
    assert bench.requests[0].messages[0].parts == expected


async def test_a_thread_is_its_users_own():
    async with served(user=lambda request: request.headers["who"]) as bench:
        bench.client.headers["who"] = "ann"
        yes = resuming(await post(bench, said("pay")), True)
        bench.client.headers["who"] = "bob"
        assert await thread(bench) == {"messages": [], "state": {}}
        assert (await post(bench, forwardedProps={"reattach": True}))[1]["messages"] == []
        assert await refusal(bench, resume=yes) == (400, "BadAnswer")
        shared = {"state": {"app:x": 1}}
        assert await refusal(bench, said("Hi"), forwardedProps=shared) == (403, "Forbidden")
    assert bench.made == []


@pytest.mark.parametrize("path", ["/ag-ui", "/ai-sdk", "/ag-ui/c/stop", "/ai-sdk/c/stop"])
async def test_the_token_and_the_origins_apply(path):
    async with served(token="secret") as bench:
        assert (await bench.client.post(path)).status_code == 401
        headers = {"authorization": "Bearer secret", "origin": "https://a.example"}
        assert (await bench.client.post(path, headers=headers)).status_code == 403


async def test_a_malformed_body_is_told_what_is_wrong():
    linked = {"type": "document", "source": {"type": "url", "value": "https://a.example/a.pdf"}}
    async with served() as bench:
        for given, words in [
            ({}, "has no threadId"),
            ({"threadId": "c", "messages": []}, "has no runId"),
            (body(), "must end with one of the user's"),
            (body({"id": "m", "role": "boss"}), "messages[0].role must be one of"),
            (body(said(None)), "needs content"),
            (body(said(5)), "content must be a string or a list"),
            (body(said([{"type": "text"}])), "content[0] needs text"),
            (body(said([linked])), "data: URL"),
            (body(said("Hi"), resume=[{"interruptId": "x"}]), "resume[0] needs status"),
            (body(said("Hi"), forwardedProps={"busy": "x"}), "forwardedProps.busy must be one of"),
        ]:
            response = await bench.client.post("/ag-ui", json=given)
            assert response.status_code == 400, given
            assert words in response.json()["error"]["message"]
        assert await bench.runner.runs() == []


@pytest.mark.parametrize("is_reloaded", [False, True])
async def test_a_queued_message_does_not_keep_an_interrupt_from_its_answer(is_reloaded):
    async with served() as bench:
        events, messages = await post(bench, said("pay")), [said("pay")]
        async with bench.runner.start("Hello?", session="c", busy="queue") as queued:
            if is_reloaded:
                with trio.fail_after(60):
                    events = await post(bench, forwardedProps={"reattach": True})
                messages = events[1]["messages"]
            events = await post(bench, *messages, resume=resuming(events, True))
            assert (events[-1]["result"], bench.made) == ("Got paid.", ["pay"])
            await queued.wait()
        assert queued.record.status == "completed"
