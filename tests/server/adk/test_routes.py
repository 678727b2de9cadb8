"""ADK's routes with our own agents: guards, refusals, stops and replicas."""

import pytest
import trio

from tests.server.adk.script import SESSIONS, answer_to, body_of, said
from tests.server.serving import events_of, serving
from tests.support.basics import Stalling, scripted
from trioagent import (
    Abort,
    Agent,
    AgentTool,
    Deferred,
    Detach,
    MemoryStore,
    Parallel,
    Runner,
    Sequential,
    ToolContext,
    tool,
)
from trioagent.testing import audit, call

ROUTES = [
    ("GET", SESSIONS, None),
    ("POST", SESSIONS, {}),
    ("GET", f"{SESSIONS}/s", None),
    ("POST", f"{SESSIONS}/t", {}),
    ("PATCH", f"{SESSIONS}/s", {"stateDelta": {"k": 1}}),
    ("POST", "/run", said("s", "hi")),
    ("POST", "/run_sse", said("s", "hi")),
    ("DELETE", f"{SESSIONS}/s", None),
]


@tool(confirm=True)
async def refund(amount: int) -> str:
    return f"paid {amount}"


def desk(agent, **options):
    return Runner(agent, app="desk", **options)


async def run(client, *parts, session="s", **more):
    response = await client.post("/run", json=said(session, *parts, **more))
    assert response.status_code == 200, response.text
    return response.json()


def last_text(events):
    return events[-1]["content"]["parts"][0]["text"]


async def test_a_session_made_on_one_replica_is_run_and_answered_on_others(tmp_path):
    async def plan(ctx: ToolContext):
        return ctx.state["plan"]

    agent = scripted([call("refund", amount=5), call("plan")], "done", tools=[refund, plan])
    store = tmp_path / "runs.db"
    async with serving(desk(agent, store=store)) as one, serving(desk(agent, store=store)) as two:
        await one.post(SESSIONS, json={"sessionId": "s", "state": {"plan": "gold"}})
        asked = await run(two, "hi")
        responses = [part["functionResponse"] for part in asked[-1]["content"]["parts"]]
        assert [each["name"] for each in responses] == ["refund", "plan"]
        assert responses[1]["response"] == {"result": "gold"}
        yes = answer_to(asked, {"confirmed": True, "payload": {"amount": 5}})
        answered = await run(one, yes, invocationId=asked[0]["invocationId"])
        assert last_text(answered) == "done"

        events = (await two.get(f"{SESSIONS}/s")).json()["events"]
        assert [event for event in events if event["author"] != "user"] == asked + answered
        assert (await two.post("/run", json=said("s", yes))).status_code == 400
    assert await audit(store) == []


async def test_the_questions_of_a_nested_run_are_answered_at_the_root():
    async def job():
        return Deferred()

    inner = scripted(
        call("refund", amount=5), call("job"), "inner done", name="inner", tools=[refund, job]
    )
    outer = scripted(call("inner", request="x"), "done", tools=[AgentTool(inner)])
    async with serving(desk(outer)) as client:
        await client.post(f"{SESSIONS}/s")
        events = await run(client, "hi")
        events = await run(client, answer_to(events, {"confirmed": True}))
        assert last_text(await run(client, answer_to(events, {"result": 7}))) == "done"
        assert [each.value for each in inner.model.requests[-1].messages[2::2]] == ["paid 5", 7]
        assert [each["id"] for each in (await client.get(SESSIONS)).json()] == ["s"]


async def test_composed_agents_give_branches_and_state_with_their_answers():
    both = Parallel("both", [scripted(name, name=name, output_key=name) for name in "ab"])
    async with serving(desk(Sequential("all", [both, scripted("end", name="c")]))) as client:
        await client.post(f"{SESSIONS}/s")
        events = await run(client, "hi")
    told = {e["author"]: (e.get("branch"), e["actions"]["stateDelta"]) for e in events}
    assert told == {"a": ("both.a", {"a": "a"}), "b": ("both.b", {"b": "b"}), "c": (None, {})}
    assert (len(events), last_text(events)) == (3, "end")


@pytest.mark.parametrize("path", ["/run", "/run_sse"])
async def test_a_client_that_leaves_aborts_the_run_while_the_model_is_silent(path):
    model = Stalling("Half")
    runner = desk(Agent("a", model=model))
    async with serving(runner) as client:
        await client.post(f"{SESSIONS}/s")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: client.post(path, json=said("s", "hi")))
            await model.stalled.wait()
            assert (await client.post("/run", json=said("s", "too"))).status_code == 409
            assert (await client.delete(f"{SESSIONS}/s")).status_code == 409
            nursery.cancel_scope.cancel()
        run_id = (await runner.runs())[-1].id
        ended = [event async for event in runner.events(run_id)][-1]
        assert ended.reason == Abort("its client disconnected")
        events = (await client.get(f"{SESSIONS}/s")).json()["events"]
        assert (last_text(events), events[-1]["interrupted"]) == ("Half", True)


@pytest.mark.parametrize(
    ("reason", "code"), [(Abort("no"), "INVOCATION_ABORTED"), (Detach("no"), "INVOCATION_DETACHED")]
)
async def test_a_stream_tells_of_a_stop_and_a_detached_run_resumes_by_its_id(reason, code):
    runner = desk(Agent("a", model=Stalling("Half")))
    async with serving(runner) as client:
        await client.post(f"{SESSIONS}/s")
        await client.post(f"{SESSIONS}/other")
        body = said("s", "hi", streaming=True)
        async with client.stream("POST", "/run_sse", json=body) as response:
            events = events_of(response)
            first = await anext(events)
            assert (last_text([first]), first["partial"]) == ("Half", True)
            await runner.stop(run_id := first["invocationId"], reason)
            assert [event async for event in events][-1]["errorCode"] == code
        elsewhere = await client.post("/run", json=said("other", invocationId=run_id))
        assert elsewhere.status_code == 404
        last = (await run(client, invocationId=run_id))[-1]
        if isinstance(reason, Abort):
            assert last["errorCode"] == code
        else:
            assert last_text([last]) == "the whole answer"


async def test_state_is_patched_after_a_failure_and_not_under_a_question():
    async with serving(desk(scripted(call("refund", amount=1), 0, tools=[refund]))) as client:
        await client.post(f"{SESSIONS}/s")
        patch = {"stateDelta": {"k": 1}}
        yes = answer_to(await run(client, "hi"), {"confirmed": True})
        assert (await client.patch(f"{SESSIONS}/s", json=patch)).status_code == 409
        assert (await client.post("/run", json=said("s", yes))).status_code == 500
        assert (await client.patch(f"{SESSIONS}/s", json=patch)).json()["state"] == {"k": 1}


async def test_the_guards_hold_on_every_route():
    runner = desk(scripted("done"))
    options = {"token": "key", "user": lambda request: request.headers.get("who")}
    ann = {"authorization": "Bearer key", "who": "ann"}
    async with serving(runner, max_body_size=500, **options) as client:
        await client.post(f"{SESSIONS}/s", headers=ann)
        before = await runner.runs()
        for method, path, body in ROUTES:
            for headers, status in (
                ({"who": "ann"}, 401),
                (ann | {"who": "bob"}, 403),
                (ann | {"origin": "http://other.example"}, 403),
                (ann | {"host": "other.example"}, 403),
            ):
                response = await client.request(method, path, json=body, headers=headers)
                assert response.status_code == status, (method, path, headers)
            if body is not None:
                large = {**body, "k": "x" * 500}
                response = await client.request(method, path, json=large, headers=ann)
                assert (response.status_code, list(response.json())) == (413, ["detail"])
        shared = {"app:k": 1}
        for method, path, body in (
            ("POST", SESSIONS, {"state": shared}),
            ("POST", f"{SESSIONS}/t", shared),
            ("PATCH", f"{SESSIONS}/s", {"stateDelta": shared}),
            ("POST", "/run", said("s", "hi", stateDelta=shared)),
        ):
            assert (await client.request(method, path, json=body, headers=ann)).status_code == 403
        assert (await client.get("/list-apps")).status_code == 401
        assert await runner.runs() == before

        bob, theirs = ann | {"who": "bob"}, "/apps/desk/users/bob/sessions"
        assert (await client.get(theirs, headers=bob)).json() == []
        assert (await client.get(f"{theirs}/s", headers=bob)).status_code == 404
        await client.post(f"{theirs}/s", headers=bob)
        body = said("s", userId="bob", invocationId=before[0].id)
        assert (await client.post("/run", json=body, headers=bob)).status_code == 404
        for method, path, body in ROUTES:
            assert (await client.request(method, path, json=body, headers=ann)).status_code == 200


async def test_the_limit_of_live_runs_holds(gate, agent):
    async with serving(desk(agent), max_runs=1) as client:
        for name in "st":
            await client.post(f"{SESSIONS}/{name}")
        async with client.stream("POST", "/run_sse", json=said("s", "hi")):
            await gate.entered()
            response = await client.post("/run", json=said("t", "hi"))
            assert (response.status_code, response.headers["retry-after"]) == (429, "1")


async def test_what_cannot_be_honoured_is_refused_by_name_and_stores_nothing():
    runner = desk(scripted(call("refund", amount=5), "done", tools=[refund]), store=MemoryStore())
    async with serving(runner) as client:
        await client.post(f"{SESSIONS}/s")
        asked = await run(client, "hi")
        yes, before = answer_to(asked, {"confirmed": True}), await runner.runs()
        link = {"fileUri": "gs://bucket/a.pdf", "mimeType": "application/pdf"}
        for body, status, named in (
            (said("s", "hi", custom_metadata={"k": 1}), 400, "customMetadata"),
            (said("s", "hi", serviceTier="flex"), 400, "serviceTier"),
            (said("s", "hi", invocationId="e-1"), 400, "invocationId"),
            (said("s", {"fileData": link}), 400, "fileData"),
            (said("s", {"executableCode": {"code": "1"}}), 400, "executableCode"),
            (said("s", {"text": "hi", "thoughtSignature": "AA=="}), 400, "thoughtSignature"),
            (said("s", newMessage={"role": "model", "parts": [{"text": "hi"}]}), 400, "role"),
            (said("s"), 400, "newMessage"),
            (said("s", "hi", yes), 400, "functionResponse"),
            (said("s", yes, stateDelta={"k": 1}), 400, "stateDelta"),
            (
                said("s", answer_to(asked, {"confirmed": True, "payload": {"amount": 9}})),
                400,
                "pay",
            ),
            (said("s", answer_to(asked, {"response": "{"})), 400, "JSON"),
            (said("s", answer_to(asked, {"confirmed": "no"})), 422, "confirmed"),
            (said("s", {"inlineData": {"data": "é!"}}), 422, "base64"),
            (said("s", 5), 422, "parts"),
            (said("s", "hi", stateDelta=[]), 422, "stateDelta"),
            (said("", "hi"), 400, "session"),
            (said("s", "hi", userId=""), 400, "userId"),
        ):
            response = await client.post("/run_sse", json=body)
            assert response.status_code == status, body
            assert named in str(body_of(response)["detail"])
        for path, body, status, named in (
            (SESSIONS, {"events": [{"author": "user"}]}, 400, "events"),
            (SESSIONS, {"options": {"ttl": "1s"}}, 400, "options"),
            (SESSIONS, {"sessionId": "a/b"}, 400, "sessionId"),
            ("/apps/other/users/ann/sessions", {}, 404, "other"),
            (f"{SESSIONS}/s/rewind", {}, 501, "rewind"),
            (f"{SESSIONS}/s/artifacts", {}, 501, "artifacts"),
        ):
            response = await client.post(path, json=body)
            assert (response.status_code, named in response.json()["detail"]) == (status, True)
        assert await runner.runs() == before
