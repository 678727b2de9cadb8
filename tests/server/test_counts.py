"""Bodies that are small enough, but hold too many things."""

import json

from tests.server.adk.script import SESSIONS, answer_to, said
from tests.server.serving import serving
from tests.support.basics import scripted
from trioagent import Deferred, Runner, tool
from trioagent.testing import call


async def test_each_route_refuses_too_many_parts_keys_and_values():
    def with_state(state):
        return [
            ("POST", "/runs", {"message": "go", "state": state}),
            ("POST", SESSIONS, {"state": state}),
            ("POST", f"{SESSIONS}/t", state),
            ("PATCH", f"{SESSIONS}/s", {"stateDelta": state}),
            ("POST", "/run_sse", said("s", "go", stateDelta=state)),
        ]

    parts = ["a"] * 10_001
    with_parts = [("POST", "/runs", {"message": parts}), ("POST", "/run", said("s", *parts))]
    with_answers = [("POST", "/runs/r/resume", {"answers": {"a": [0] * 2**19, "b": 0}})]
    async with serving(Runner(scripted("ok"), app="desk")) as client:
        await client.post(f"{SESSIONS}/s", json={})
        for requests, status, problem in (
            (with_parts, 400, "10,001 parts, over the limit of 10,000"),
            (with_state({f"user:{n}": 0 for n in range(10_001)}), 400, "limit of 10,000"),
            (with_state({"a": [[]] * 2**17}), 413, "lists and objects, over the limit of 131,072"),
            (with_answers, 413, "524,289 values, over the limit of 524,288"),
        ):
            for method, path, body in requests:
                response = await client.request(method, path, json=body)
                assert (response.status_code, problem in response.text) == (status, True), path
        assert len((await client.get("/runs")).json()["runs"]) == 1
        assert (await client.post("/runs", json={"message": parts[1:]})).status_code == 200


async def test_punctuation_inside_strings_is_not_counted():
    async with serving(Runner(scripted("ok"))) as client:
        message = ["\\", '\\"', '"' + ",[{" * 600_000]
        assert (await client.post("/runs", json={"message": message})).status_code == 200
        body = {"message": message[:2], "state": {"a": [0] * 2**19}}
        assert (await client.post("/runs", json=body)).status_code == 413


async def test_a_larger_body_may_have_more_values():
    async with serving(Runner(scripted("ok")), max_body_size=8 * 2**20) as client:
        body = {"message": "go", "state": {"a": [0] * 2**19}, "stream": False}
        assert (await client.post("/runs", json=body)).status_code == 202


async def test_json_inside_a_confirmation_has_the_limits_of_a_body():
    ask = tool(name="ask")(lambda: Deferred({"hint": "?", "payload": None}, call_again=True))
    async with serving(Runner(scripted(call("ask"), "done", tools=[ask]), app="desk")) as client:
        await client.post(f"{SESSIONS}/s", json={})
        events = (await client.post("/run", json=said("s", "go"))).json()
        for payload, status in (([0] * 2**19, 413), (float("nan"), 400)):
            inner = json.dumps({"confirmed": True, "payload": payload})
            answer = answer_to(events, {"response": inner})
            assert (await client.post("/run", json=said("s", answer))).status_code == status
