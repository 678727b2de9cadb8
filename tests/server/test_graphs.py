"""The server's own routes, for a run in which ADK stores notes."""

import pytest

from tests.server.serving import events_in, serving
from tests.support.graph_apps import load
from trioagent import Runner

pytestmark = pytest.mark.slow


async def test_notes_are_sent_without_their_data_and_a_stream_resumes_after_any():
    async with serving(Runner(load("shop"))) as client:
        events = events_in((await client.post("/runs", json={"message": "order"})).text)
        stored = [event for event in events if event["seq"] is not None]
        assert [event["seq"] for event in stored] == list(range(1, len(stored) + 1))
        notes = [event for event in stored if event["type"] == "Note"]
        for note in notes:
            assert (note["host"], "data" in note) == ("0", False)
            path = f"/runs/{note['run_id']}/events"
            rest = await client.get(path, headers={"last-event-id": str(note["seq"])})
            assert events_in(rest.text) == stored[note["seq"] :]
    assert {"paid": 5} in [note["state_delta"] for note in notes]
    assert [note["usage"]["input_tokens"] for note in notes if note["usage"]] == [7, 7]
    assert "host" not in stored[0]


async def test_nothing_of_a_sign_in_is_sent():
    async with serving(runner := Runner(load("shop"))) as client:
        await client.post("/runs", json={"message": "key", "run_id": "r", "session": "s"})
        [question] = (await runner.get("r")).questions
        sent = [await client.post("/runs/r/resume", json={"answers": {question.id: "sesame"}})]
        sent += [
            await client.get(path) for path in ("/runs/r/events", "/runs/r/tree", "/sessions/s")
        ]
    for response in sent:
        assert "The key has 6 letters." in response.text
        assert "sesame" not in response.text
        assert "sealed" not in response.text
