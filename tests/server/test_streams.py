"""Deltas, arguments and nested runs over HTTP."""

import contextlib
import json

from tests.runner.test_streams import WHOLE_FAMILY, family
from tests.server.serving import events_in, events_of, serving
from tests.support.basics import scripted
from tests.support.streams import Writer
from trioagent import Agent, AgentTool, Runner
from trioagent.testing import call


def outline(events):
    return [f"{event['author']} {event['type']}" for event in events if event["seq"]]


def with_ids(text):
    blocks = [block.split("\n") for block in text.split("\n\n") if block.startswith("id: ")]
    return [(id[4:], json.loads(data[6:])) for id, data in blocks]


async def test_another_replica_gives_text_as_it_is_written(tmp_path):
    agent = Agent("agent", model=(model := Writer()))
    async with contextlib.AsyncExitStack() as stack:
        one, two = [
            await stack.enter_async_context(serving(Runner(agent, store=tmp_path / "db")))
            for _ in range(2)
        ]
        await one.post("/runs", json={"message": "go", "run_id": "r", "stream": False})
        await model.finish("Old.", calls=[call("unknown")])
        await model.say("New", "er")
        async with two.stream("GET", "/runs/r/events") as response, events_of(response) as events:
            first = [await anext(events) for _ in range(4)]
            assert [(event["seq"], event.get("text")) for event in first] == [
                *((1, "go"), (2, "Old."), (3, None), (None, "Newer"))
            ]
            await model.say("!")
            assert (await anext(events))["text"] == "!"
            await model.finish()
            assert [event["type"] async for event in events] == ["ModelMessage", "RunEnded"]


async def test_the_stream_of_a_post_has_what_it_asks_for(gate):
    gate.open()
    async with serving(Runner(family(gate))) as client:
        body = {"message": "go", "run_id": "r", "nested": True, "arguments": True}
        for _ in range(2):  # The second is a retry.
            events = events_in((await client.post("/runs", json=body)).text)
            assert outline(events) == WHOLE_FAMILY
            pieces = [event for event in events if event["type"] == "ArgumentsDelta"]
            assert [json.loads(piece["text"]) for piece in pieces] == [
                *({"request": "help"}, {"request": "file"}, {})
            ]
        plain = events_in((await client.post("/runs", json={"message": "go"})).text)
        assert {event["author"] for event in plain} == {"user", "boss"}


async def test_a_client_resumes_exactly_from_any_id_of_a_nested_stream(gate):
    gate.open()
    aides = [AgentTool(family(gate), name=name) for name in ("a", "b")]
    top = scripted([call("a", request="1"), call("b", request="2")], "end", name="top", tools=aides)
    async with serving(Runner(top)) as client:
        live = await client.post("/runs", json={"message": "go", "run_id": "r", "nested": True})
        stored = await client.get("/runs/r/events?nested=true")
        for whole in map(with_ids, (live.text, stored.text)):
            keys = [(event["run_id"], event["seq"]) for _, event in whole]
            assert (len(keys), whole[-1][0]) == (2 * len(WHOLE_FAMILY) + 6, "6")
            for index, (id, _) in list(enumerate(whole))[::5]:
                again = await client.get("/runs/r/events?nested=1", headers={"last-event-id": id})
                rest = [event for _, event in with_ids(again.text)]
                assert sorted((e["run_id"], e["seq"]) for e in rest) == sorted(keys[index + 1 :])
                texts = [e["text"] for e in events_in(again.text) if e["type"] == "TextDelta"]
                said = [e["text"] for e in rest if e["type"] == "ModelMessage"]
                assert "".join(texts) == "".join(said)
        refused = await client.get("/runs/r/events", headers={"last-event-id": "2;x"})
        assert refused.status_code == 400
        assert "Last-Event-ID must be" in refused.text


async def test_the_nested_runs_of_another_user_stay_hidden(gate):
    async def consult():
        async with Runner(family(gate)) as runner:
            await runner.run("private", user="bob")
        async with Runner(scripted("mine", name="own")) as runner:
            await runner.run("go")

    gate.open()
    agent = scripted(call("consult"), "done", tools=[consult])
    async with serving(Runner(agent), user=lambda request: "ann") as client:
        posted = await client.post("/runs", json={"message": "go", "nested": True})
        path = f"/runs/{posted.headers['x-run-id']}/events?nested=true"
        for response in (posted, await client.get(path), await client.get(f"{path}&follow=false")):
            assert {e["author"] for e in events_in(response.text)} == {"user", "agent", "own"}
            assert "private" not in response.text
