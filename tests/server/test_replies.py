"""How the routes, ours and ADK's, give a reply's model, ending, sources and usage."""

import attrs

from tests.server.adk.script import SESSIONS, said
from tests.server.serving import events_in, serving
from tests.support.cited import Billed, cited_agent
from trioagent import Agent, Runner
from trioagent.testing import call


async def test_our_routes_give_them_as_they_are_described():
    async with serving(Runner(cited_agent())) as client:
        response = await client.post("/runs", json={"message": "go", "run_id": "r"})
        record = (await client.get("/runs/r")).json()
        schemas = (await client.get("/openapi.json")).json()["components"]["schemas"]
    *_, answer = (each for each in events_in(response.text) if each["type"] == "ModelMessage")
    assert (answer["model"], answer["finish"]) == ("desk-v1", "length")
    assert "length" in schemas["ModelMessage"]["properties"]["finish"]["anyOf"][0]["enum"]
    assert set(answer["citations"][0]) == {"type", *schemas["Citation"]["required"]}
    assert set(record["total_usage"]) == set(schemas["Usage"]["required"])
    assert [record[name]["reasoning_tokens"] for name in ("usage", "total_usage")] == [30, 45]


async def test_adks_routes_give_them_in_adks_terms():
    async with serving(Runner(cited_agent(), app="desk")) as client:
        await client.post(SESSIONS, json={"sessionId": "s"})
        *_, answer = (await client.post("/run", json=said("s", "go"))).json()
        assert (await client.get(f"{SESSIONS}/s")).json()["events"][-1] == answer
    assert (answer["modelVersion"], answer["finishReason"]) == ("desk-v1", "MAX_TOKENS")
    assert answer["cacheCreationTokenCount"] == 30
    assert answer["usageMetadata"] == {
        "promptTokenCount": 100,
        "cachedContentTokenCount": 60,
        "candidatesTokenCount": 5,
        "thoughtsTokenCount": 15,
        "totalTokenCount": 120,
    }
    # The é takes two bytes.
    cited = {
        "uri": "https://example.com/coffee",
        "title": "Coffee",
        "startIndex": 6,
        "endIndex": 13,
    }
    assert answer["citationMetadata"]["citations"][1] == cited


async def test_an_empty_reply_that_is_set_aside_has_its_cost_and_no_content():
    async def look():
        pass

    class SilentOnce(Billed):
        asked = 0

        async def generate(self, request, emit):
            self.asked += 1
            reply = await super().generate(request, emit if self.asked != 2 else lambda _: None)
            return attrs.evolve(reply, parts=()) if self.asked == 2 else reply

    agent = Agent("desk", model=SilentOnce([call("look"), "Done."]), tools=[look])
    async with serving(Runner(agent, app="desk")) as client:
        await client.post(SESSIONS, json={"sessionId": "s"})
        _, _, empty, answer = (await client.post("/run", json=said("s", "go"))).json()
    assert (empty.get("content"), empty["usageMetadata"]["totalTokenCount"]) == (None, 120)
    assert answer["content"]["parts"] == [{"text": "Done."}]
