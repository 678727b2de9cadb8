"""Starting, following, stopping and resuming runs over HTTP."""

import base64
import contextlib

import pydantic
import pytest
import trio

from tests.server.serving import client_of, events_in, events_of, serving
from tests.support.basics import scripted
from tests.support.servers.openai_chat import HANG, Reply, delta, fails, fragment, serve
from trioagent import Agent, AgentTool, Deferred, Image, OpenAIChat, Runner, ToolContext, tool
from trioagent.testing import call


def talking_to(server):
    return Agent("agent", model=OpenAIChat("m", base_url=server.url))


async def until(events, kind):
    while (event := await anext(events))["type"] != kind:
        pass
    return event


async def post(client, path="/runs", **body):
    return events_in((await client.post(path, json=body)).text)


async def test_a_run_streams_with_ids_on_stored_events_only():
    async with serving(Runner(scripted("It is paid."))) as client:
        response = await client.post("/runs", json={"message": "Paid?", "state": {"a": 1}})
        events = events_in(response.text)
        record = (await client.get(f"/runs/{response.headers['x-run-id']}")).json()
        session = (await client.get(f"/sessions/{record['session_id']}")).json()
    assert response.headers["content-type"].startswith("text/event-stream")
    assert "".join(e["text"] for e in events if e["type"] == "TextDelta") == "It is paid."
    ids = [line for line in response.text.split("\n") if line.startswith("id:")]
    assert ids == ["id: 1", "id: 2", "id: 3"]
    assert (events[-1]["type"], events[-1]["status"]) == ("RunEnded", "completed")
    assert (record["status"], record["text"]) == ("completed", "It is paid.")
    assert session["state"] == {"a": 1}


@pytest.mark.parametrize(
    ("policy", "status"), [(None, "detached"), ("detach", "detached"), ("abort", "aborted")]
)
async def test_a_disconnect_closes_a_silent_models_socket(policy, status):
    body = {"message": "go", "run_id": "r", "on_disconnect": policy}
    async with serve(Reply(delta("So far"), HANG)) as model:
        async with serving(Runner(talking_to(model))) as client:
            async with client.stream("POST", "/runs", json=body) as response:
                async with events_of(response) as events:
                    await until(events, "TextDelta")
            await model.requests[0].client_closed.wait()
            ending = events_in((await client.get("/runs/r/events")).text)[-1]
            record = (await client.get("/runs/r")).json()
    assert ending["status"] == record["status"] == status
    assert (record["text"], record["reason"]["message"]) == ("So far", "its client disconnected")


async def test_neither_continue_nor_a_follower_that_leaves_stops_a_run(agent, gate):
    body = {"message": "go", "run_id": "r", "on_disconnect": "continue"}
    async with serving(Runner(agent)) as client:
        async with client.stream("POST", "/runs", json=body):
            await gate.entered()
        async with client.stream("GET", "/runs/r/events"):
            pass
        assert (await client.get("/runs/r")).json()["status"] == "running"
        gate.open()
        assert events_in((await client.get("/runs/r/events")).text)[-1]["status"] == "completed"


@pytest.mark.parametrize("after", [0, 1, 2, 3])
async def test_a_follower_gets_what_it_missed_and_the_text_so_far(after):
    async def look() -> str:
        return "seen"

    first = Reply(delta("Earlier"), fragment("look", "{}", index=0), delta(finish="tool_calls"))
    async with serve(first, Reply(delta("So far"), HANG)) as model:
        agent = Agent("agent", model=OpenAIChat("m", base_url=model.url), tools=[look])
        async with serving(Runner(agent)) as client:
            started = await client.post("/runs", json={"message": "go", "stream": False})
            assert started.status_code == 202
            path = f"/runs/{started.json()['id']}"
            await model.request(1)
            headers = {"Last-Event-ID": str(after)}
            async with client.stream("GET", f"{path}/events", headers=headers) as response:
                async with events_of(response) as events:
                    seen = [await anext(events) for _ in range(4 - after)]
                    stopped = await client.post(f"{path}/stop", json={"reason": "abort"})
                    seen += [event async for event in events]
    assert [e["seq"] or e["text"] for e in seen] == [*range(after + 1, 4), "So far", 4, 5]
    assert (stopped.json()["status"], stopped.json()["text"]) == ("aborted", "So far")


async def test_another_replica_follows_stops_and_resumes(agent, gate, tmp_path):
    async with (
        serving(Runner(agent, store=tmp_path / "db")) as one,
        serving(Runner(agent, store=tmp_path / "db")) as two,
    ):
        await one.post("/runs", json={"message": "go", "run_id": "a/b", "stream": False})
        await gate.entered()
        async with two.stream("GET", "/runs/a%2Fb/events") as response:
            body = {"reason": "detach", "message": "later"}
            record = (await two.post("/runs/a%2Fb/stop", json=body)).json()
            followed = events_in((await response.aread()).decode())
        assert record["reason"] == followed[-1]["reason"] == {"type": "Detach", "message": "later"}
        gate.open()
        resumed = await post(two, "/runs/a%2Fb/resume")
        assert (resumed[0]["seq"], resumed[-1]["status"]) == (len(followed) + 1, "completed")
        undone = await one.post("/runs/a%2Fb/stop", json={"reason": "rollback"})
        assert undone.json()["status"] == "rolled_back"


async def test_a_follower_stays_while_a_replica_picks_the_run_up(agent, gate, tmp_path):
    async with serving(Runner(agent, store=tmp_path / "db")) as stays:
        async with contextlib.AsyncExitStack() as stack:
            async with serving(Runner(agent, store=tmp_path / "db")) as leaves:
                await leaves.post("/runs", json={"message": "go", "run_id": "r", "stream": False})
                await gate.entered()
                response = await stack.enter_async_context(stays.stream("GET", "/runs/r/events"))
            gate.open()
            events = events_in((await response.aread()).decode())
    endings = [e["reason"] and e["reason"]["type"] for e in events if e["type"] == "RunEnded"]
    assert endings == ["Handover", None]
    seqs = [e["seq"] for e in events if e["type"] != "TextDelta"]
    assert seqs == list(range(1, len(seqs) + 1))


async def test_every_stream_of_a_finished_run_ends_with_its_status():
    async with serve("Once.") as model, serving(Runner(talking_to(model))) as client:
        first = await post(client, message="go", run_id="r")
        again = await post(client, message="go", run_id="r")
        resumed = await post(client, "/runs/r/resume")
        late = events_in((await client.get("/runs/r/events?after=3")).text)
    assert again == [event for event in first if event["seq"]]
    assert [(e["status"], e["seq"]) for e in resumed + late] == [("completed", None)] * 2
    assert len(model.requests) == 1


async def test_a_failed_run_ends_its_stream_and_spares_the_server():
    async with serve(fails(401), "Fine.") as model, serving(Runner(talking_to(model))) as client:
        assert (await post(client, message="go", run_id="r"))[-1]["status"] == "failed"
        assert (await post(client, "/runs/r/resume"))[-1]["status"] == "completed"


async def test_answers_and_the_tree():
    @tool(confirm=True)
    async def refund() -> str:
        return "refunded"

    child = scripted(call("refund"), "ok", name="child", tools=[refund])
    agent = scripted(call("child", request="x"), "done", tools=[AgentTool(child)])
    async with serving(Runner(agent)) as client:
        assert (await post(client, message="go", run_id="r"))[-1]["status"] == "waiting"
        [question] = (await client.get("/runs/r")).json()["questions"]
        wrong = await client.post("/runs/r/resume", json={"answers": {"nope": True}})
        assert (wrong.status_code, wrong.json()["error"]["type"]) == (400, "BadAnswer")
        await post(client, "/runs/r/resume", answers={question["call_id"]: True})
        tree = (await client.get("/runs/r/tree")).json()["runs"]
        sessions = (await client.get("/sessions")).json()["sessions"]
    assert [(n["record"]["agent"], n["events"][-1]["status"]) for n in tree] == [
        ("agent", "completed"),
        ("child", "completed"),
    ]
    assert [session["id"] for session in sessions] == [tree[0]["record"]["session_id"]]


async def test_parts_go_in_and_a_typed_output_comes_out():
    class Verdict(pydantic.BaseModel):
        paid: bool

    runner = Runner(scripted('{"paid": true}', output_type=Verdict))
    image = {"type": "Image", "data": base64.b64encode(b"\xff").decode()}
    async with serving(runner) as client:
        await post(client, message=["Look", image], run_id="r", session="s")
        assert (await client.get("/runs/r")).json()["output"] == {"paid": True}
        assert (await runner.session("s")).events[0].parts[1] == Image(b"\xff")


async def test_lists_are_paged_and_a_session_can_be_deleted():
    async def pages(path, key, **params):
        page = (await client.get(path, params=params)).json()
        rest = await pages(path, key, **params | {"after": page["next"]}) if page["next"] else []
        return ["".join(item["id"] for item in page[key]), *rest]

    async with serving(Runner(scripted("ok"))) as client:
        for run_id, session in zip("12345", "abcab", strict=True):
            await post(client, message="go", run_id=run_id, session=session)
        assert await pages("/runs", "runs", limit=2) == ["12", "34", "5"]
        assert await pages("/runs", "runs", limit=1, session="a", newest_first=True) == ["4", "1"]
        assert await pages("/sessions", "sessions", limit=2) == ["ba", "c"]
        assert (await client.delete("/sessions/a")).status_code == 204
        assert (await client.get("/sessions/a")).status_code == 404
        assert await pages("/runs", "runs") == ["235"]


async def test_a_quiet_stream_gets_comments(agent):
    async with serving(Runner(agent), keep_alive=0.01) as client:
        async with client.stream("POST", "/runs", json={"message": "go"}) as response:
            async with events_of(response) as events:
                while await events.line() != ": keep-alive":
                    pass


async def test_a_client_that_pipelined_is_missed_when_a_comment_fails(agent, gate):
    body = b'{"message": "go", "run_id": "r"}'
    head = b"POST /runs HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body)
    async with serving(Runner(agent), keep_alive=0.01) as client:
        async with await trio.open_tcp_stream("127.0.0.1", client.base_url.port) as stream:
            await stream.send_all(head + body + b"GET /health HTTP/1.1\r\n")
            await gate.entered()
        assert events_in((await client.get("/runs/r/events")).text)[-1]["status"] == "detached"


@pytest.mark.slow
async def test_a_stalled_reader_holds_up_neither_its_run_nor_the_exit():
    body = b'{"message": "go", "run_id": "r"}'
    runner = Runner(
        scripted(call("big"), "done", tools=[tool(name="big")(lambda: "x" * 8_000_000)])
    )
    with trio.socket.socket() as stalled:
        stalled.setsockopt(trio.socket.SOL_SOCKET, trio.socket.SO_RCVBUF, 4096)
        async with serving(runner) as client:
            await stalled.connect(("127.0.0.1", client.base_url.port))
            head = b"POST /runs HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
            await stalled.send(head % len(body) + body)
            assert await stalled.recv(12) == b"HTTP/1.1 200"
            async for _ in runner.events("r"):
                pass
            assert (await client.get("/runs/r")).json()["status"] == "completed"


@pytest.mark.slow
async def test_other_requests_on_an_http2_connection_do_not_cut_a_stream(agent, gate):
    async with (
        serving(Runner(agent)) as plain,
        client_of(plain.base_url, http1=False, http2=True) as client,
        client.stream("POST", "/runs", json={"message": "go"}) as response,
    ):
        for _ in range(1010):
            await client.get("/health")
        gate.open()
        assert events_in((await response.aread()).decode())[-1]["status"] == "completed"


async def test_the_description_names_routes_that_exist():
    async with serving(Runner(scripted("ok"))) as client:
        await post(client, message="go", run_id="x", session="x")
        described = (await client.get("/openapi.json")).json()
        record = (await client.get("/runs/x")).json()
        for path, item in described["paths"].items():
            for method in [key for key in item if key != "parameters"]:
                response = await client.request(method, path.replace("{id}", "x"))
                assert response.status_code in (200, 204, 400), (method, path)
    assert {"type", *described["components"]["schemas"]["RunRecord"]["required"]} == set(record)


async def test_an_answer_can_be_bound_to_the_asking_that_was_read():
    async def interview(ctx: ToolContext):
        return Deferred(f"After {ctx.answer}?", call_again=True)

    async with serving(Runner(scripted(call("interview"), tools=[interview]))) as client:
        await client.post("/runs", json={"message": "go", "run_id": "r"})
        [first] = (await client.get("/runs/r")).json()["questions"]
        body = {"answers": {first["id"]: "yes"}, "attempts": {first["id"]: first["attempt"]}}
        assert (await client.post("/runs/r/resume", json=body)).status_code == 200
        for route in ("resume", "answer"):
            again = await client.post(f"/runs/r/{route}", json=body)
            assert (again.status_code, again.json()["error"]["type"]) == (400, "BadAnswer")
        malformed = await client.post("/runs/r/answer", json=body | {"attempts": {"a": "1"}})
        assert malformed.json()["error"]["type"] == "BadRequest"
        [second] = (await client.get("/runs/r")).json()["questions"]
        assert (second["id"], second["details"]) == (first["id"], "After yes?")
