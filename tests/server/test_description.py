"""/openapi.json is valid, real responses fit it, and it agrees with the checks of input."""

import json

import jsonschema
import openapi_spec_validator
import pytest

from tests.server.serving import events_in, serving
from tests.support.basics import scripted
from tests.support.cited import cited_agent
from trioagent import EffectContext, Image, Runner, ToolContext, effect, tool
from trioagent.testing import call

GO = {"message": "go"}


class Described:
    """A client that checks each response against the description of its route."""

    def __init__(self, client, description):
        self.client, self.description, self.types = client, description, set()
        # A field that is sent and not described must fail too.
        for schema in description["components"]["schemas"].values():
            if "properties" in schema:
                schema["additionalProperties"] = False

    def fits(self, value, schema):
        whole = schema | {"components": self.description["components"]}
        return jsonschema.Draft202012Validator(whole).is_valid(value)

    async def ask(self, method, path, name="r", **options):
        response = await self.client.request(method, path.format(id=name), **options)
        responses = self.description["paths"][path][method]["responses"]
        described = responses[str(response.status_code) if response.is_success else "default"]
        media = described["content"][response.headers["content-type"].partition(";")[0]]
        if "x-data-schema" not in media:
            assert self.fits(response.json(), media["schema"]), response.text
            return response.json()
        for event in events_in(response.text):
            assert self.fits(event, media["x-data-schema"]), event
            self.types.add(event["type"])
        return None


async def described(client):
    return Described(client, (await client.get("/openapi.json")).json())


@pytest.mark.slow
async def test_it_is_valid_openapi():
    async with serving(Runner(scripted("ok"))) as client:
        openapi_spec_validator.validate((await client.get("/openapi.json")).json())


async def test_real_responses_fit_it():
    @effect
    async def charge(ctx: EffectContext, cents: int) -> str:
        return "charge-1"

    @charge.undo
    async def refund(ctx: EffectContext, result: str | None, cents: int) -> None:
        pass

    @tool(confirm=True)
    async def pay(ctx: ToolContext) -> list:
        ctx.emit("paying")
        ctx.state["paid"] = await charge(ctx, 5)
        return ["receipt", Image(b"png")]

    parts = ["go", {"type": "File", "data": "AAAA"}, {"type": "Image", "url": "http://localhost/a"}]
    runner = Runner(scripted(call("pay"), "paid", tools=[pay]), effects=[charge])
    async with serving(runner) as client:
        api = await described(client)
        start = {"message": parts, "run_id": "r", "session": "r", "linger": 60}
        await api.ask("post", "/runs", json=start)
        [question] = (await api.ask("get", "/runs/{id}"))["questions"]
        await api.ask("post", "/runs/{id}/resume", json={"answers": {question["id"]: True}})
        for path in ("/runs", "/runs/{id}/events", "/runs/{id}/tree", "/health", "/conversations"):
            await api.ask("get", path)
        assert (await api.ask("get", "/sessions"))["sessions"]
        assert (await api.ask("get", "/sessions/{id}"))["state"] == {"paid": "charge-1"}
        undo = {"reason": "rollback", "effects": "undo"}
        assert (await api.ask("post", "/runs/{id}/stop", json=undo))["effects"]
        await api.ask("post", "/runs/{id}/try-undos")
        assert "status" in await api.ask("post", "/runs", json=GO | {"stream": False})
        assert "error" in await api.ask("get", "/runs/{id}", "unknown")
    assert api.types >= {"UserMessage", "Question", "Answer", "ToolUpdate", "ToolResult"}
    async with serving(Runner(cited_agent())) as client:
        await (await described(client)).ask("post", "/runs", json=GO)


async def test_a_body_is_taken_if_and_only_if_it_fits():
    changes = [{}, {"linger": 3600}, {"linger": 3601}, {"linger": 0}, {"linger": True}]
    changes += [{"busy": "queue"}, {"busy": "maybe"}, {"user": None}, {"user": 1}, {"sesion": "s"}]
    changes += [
        {"message": [part]} for part in ({"type": "File"}, {"type": "File", "data": "AA=="})
    ]
    async with serving(Runner(scripted("ok"))) as client:
        api = await described(client)
        content = api.description["paths"]["/runs"]["post"]["requestBody"]["content"]
        for change in changes:
            status = (await client.post("/runs", json=GO | change)).status_code
            fits = api.fits(GO | change, content["application/json"]["schema"])
            assert status == (200 if fits else 400), change


async def test_a_refusal_names_the_first_fault_and_echoes_little():
    long = "x" * 100_000
    cases = [
        ("/runs", {}, 'the body has no message: send {"message": "Hello"}'),
        ("/runs", {"message": 1}, "message must be a string or a list"),
        ("/runs", {"message": [1] * 10_000}, "message[0] must be a string or an object"),
        ("/runs", {"message": [{"type": long}]}, "message[0].type must be one of Text, Image"),
        ("/runs", GO | {"busy": long}, "busy must be one of reject, queue, interrupt, rollback"),
        ("/runs", GO | {"linger": 3601}, "linger must be less than or equal to 3600"),
        ("/runs/r/stop", {long: 1, "other": 1}, "is unknown: use reason, message, effects"),
        ("/runs", GO | {"\ud800": 1}, "is unknown"),
        ("/runs/r/answer", {"declines": dict.fromkeys(range(10_000), 1)}, "reason as a string"),
    ]
    async with serving(Runner(scripted("ok"))) as client:
        for path, body, expected in cases:
            response = await client.post(path, content=json.dumps(body))
            assert response.status_code == 400
            assert expected in response.json()["error"]["message"]
            assert len(response.text) < 400
        told = (await client.get("/runs?limit=x")).json()["error"]["message"]
        assert told == "limit must be a whole number from 1 to 1000"
        to_adk = {"userId": "u", "sessionId": "s", "newMessage": {"\ud800": 1}}
        assert (await client.post("/run", content=json.dumps(to_adk))).status_code == 400


async def test_nulls_lone_surrogates_and_a_header_in_place_of_a_parameter_are_taken():
    part = {"type": "Text", "text": "\ud800"}
    body = {"message": [part], "run_id": "r", "stream": None, "linger": None, "busy": None}
    async with serving(Runner(scripted("ok"))) as client:
        assert (await client.post("/runs", content=json.dumps(body))).status_code == 200
        response = await client.get(
            "/runs/r/events?after=x&follow=", headers={"last-event-id": "1"}
        )
        assert events_in(response.text)[0]["seq"] == 2
