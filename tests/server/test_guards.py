"""What the server refuses, and mounting it."""

import asyncio
import functools
import json

import httpx2
import hypercorn.trio
import pytest
import trio
from starlette.applications import Starlette
from starlette.routing import Mount

from tests.server.serving import client_of, serving
from tests.support.basics import scripted
from trioagent import AgentTool, Handover, MemoryStore, Runner
from trioagent.server import create_app, serve
from trioagent.testing import call

GO = {"message": "go"}


def refusal(response):
    assert "Traceback" not in response.text
    return response.status_code, response.json()["error"]["type"]


async def test_bad_requests_start_nothing():
    bodies = [b"{", b"[]", b"\xff", b"", b'{"message": NaN}', b"[" * 100_000, b"1" * 5000]
    bodies.append(b'{"message": "go", "state": {"a": 1e999}}')
    for fields in (
        {"message": 1},
        {"message": [1]},
        {"message": [{"type": "Image", "data": "*"}]},
        {"message": [{"type": "Text", "txt": "a"}]},
        {"sesion": "s"},
        {"session": "s" * 600},
        *({"run_id": bad} for bad in ("", "a/events", "a/stop", "..", "a\n", "\ud800")),
        {"busy": "maybe"},
        {"on_disconnect": "explode"},
        {"stream": "no"},
        *({"linger": bad} for bad in ("5", True, 0, -1, 3601, 10**400)),
        {"state": json.loads('{"a":' * 64 + "1" + "}" * 64)},
    ):
        bodies.append(json.dumps(GO | fields).encode())
    async with serving(Runner(scripted("ok"))) as client:
        for body in bodies:
            assert refusal(await client.post("/runs", content=body)) == (400, "BadRequest"), body
        for query in ("limit=0", "limit=x", "status=odd", "newest_first=perhaps"):
            assert refusal(await client.get(f"/runs?{query}")) == (400, "BadRequest")
        assert (await client.get("/runs")).json() == {"runs": [], "next": None}
        assert refusal(await client.get("/runs/x/events?after=-1")) == (400, "BadRequest")
        assert refusal(await client.post("/runs/x/stop", json={})) == (400, "BadRequest")
        for path in ("/runs/x", "/runs/x/events", "/runs/x/tree", "/runs/" + "x" * 600):
            assert refusal(await client.get(path)) == (404, "RunNotFound")
        assert refusal(await client.post("/runs/x/resume")) == (404, "RunNotFound")
        assert refusal(await client.get("/page/%2e%2e/_app.py")) == (404, "NotFound")
        assert refusal(await client.put("/runs")) == (405, "MethodNotAllowed")


async def test_a_mistake_is_named_in_plain_words():
    async def told(part):
        response = await client.post("/runs", json={"message": [part]})
        return response.json()["error"]["message"]

    async with serving(Runner(scripted("ok"))) as client:
        assert await told({"type": "Text", "text": 5}) == "message[0].text must be a string"
        assert (
            await told({"type": "Text", "txt": "a"})
            == "the field 'txt' of message[0] is unknown: use type, text"
        )
        assert await told({"type": "Text"}) == "message[0] needs text"
        assert await told({"type": "Image", "data": "*"}) == "message[0].data must be in base64"
        await client.post("/runs", json=GO | {"run_id": "r"})
        for action in ("stop", "resume"):
            response = await client.get(f"/runs/r/{action}")
            assert (response.status_code, response.headers["allow"]) == (405, "POST")


async def test_a_client_that_is_still_sending_gets_its_413():
    async def pieces():
        for _ in range(64):
            yield b" " * 65536

    async with serving(Runner(scripted("ok")), max_body_size=1000) as client:
        for content in (b" " * 1001, b" " * 4_000_000, pieces()):
            assert refusal(await client.post("/runs", content=content)) == (413, "TooLarge")
        assert (await client.post("/runs", content=json.dumps(GO).ljust(1000))).status_code == 200


async def test_conflicts_and_the_limit_on_live_runs(agent, gate):
    async def start(**fields):
        return await client.post("/runs", json=GO | {"stream": False} | fields)

    async with serving(Runner(agent), max_runs=2) as client:
        await start(run_id="r", session="s")
        assert refusal(await start(session="s")) == (409, "SessionBusy")
        assert refusal(await start(run_id="r", message="other")) == (409, "RunConflict")
        assert refusal(await client.post("/runs/r/resume")) == (409, "RunBusy")
        assert (await start()).status_code == 202
        assert refusal(await start()) == (429, "TooManyRuns")
        await client.post("/runs/r/stop", json={"reason": "abort"})
        assert (await start()).status_code == 202


async def test_foreign_hosts_and_origins_are_refused():
    options = {"hosts": ["agent.example"], "origins": ["https://shop.example"]}
    async with serving(Runner(scripted("ok")), **options) as client:
        for host in ("evil.example", "localhost.evil.example", "evil.example@localhost", "["):
            response = await client.post("/runs", json=GO, headers={"host": host})
            assert refusal(response) == (403, "ForeignHost")
        for origin in ("https://evil.example", "null", "http://127.0.0.1:1"):
            response = await client.post("/runs", json=GO, headers={"origin": origin})
            assert refusal(response) == (403, "ForeignOrigin")
        assert (await client.get("/runs")).json()["runs"] == []
        for host in ("localhost:1", "[::1]:2", "Agent.example"):
            headers = {"host": host, "origin": f"https://{host}"}
            assert (await client.post("/runs", json=GO, headers=headers)).status_code == 200
        asking = {"origin": "https://shop.example", "access-control-request-method": "POST"}
        response = await client.options("/runs", headers=asking)
        assert response.headers["access-control-allow-origin"] == "https://shop.example"


async def test_the_token_guards_all_but_the_page_and_the_health_check():
    async with serving(Runner(scripted("ok")), token="secret") as client:
        for given in (b"", b"Bearer", b"Bearer secre", b"Basic secret", b"Bearer \xff"):
            for path in ("/runs", "/sessions", "/list-apps"):
                response = await client.get(path, headers={b"authorization": given})
                assert refusal(response) == (401, "Unauthorized")
        assert (await client.get("/runs", headers={"authorization": "Bearer secret"})).is_success
        assert (await client.get("/health")).json() == {"status": "ok", "app": "agent"}
        assert "default-src 'none'" in (await client.get("/")).headers["content-security-policy"]


@pytest.mark.parametrize(
    ("options", "no_auth"), [({"token": "t"}, False), ({"user": str}, False), ({}, True)]
)
async def test_another_address_needs_a_token_a_hook_or_the_flag(options, no_auth):
    # This spelling is not taken for loopback, though it reaches nothing else.
    start = functools.partial(serve, host="127.1", port=0, until=trio.lowlevel.checkpoint)
    with pytest.raises(PermissionError, match="no_auth"):
        await start(create_app(Runner(scripted("ok"))))
    await start(create_app(Runner(scripted("ok")), **options), no_auth=no_auth)


async def test_a_user_cannot_tell_anothers_runs_from_none(gate):
    async def user(request):
        return request.headers.get("x-user")

    child = scripted(call("gate"), "ok", name="child", tools=[gate.tool])
    agent = scripted(call("child", request="x"), "done", tools=[AgentTool(child)])
    body = GO | {"run_id": "r", "session": "s", "stream": False}
    async with (
        serving(Runner(agent), user=user) as nobody,
        client_of(nobody.base_url, headers={"x-user": "ann"}) as ann,
        client_of(nobody.base_url, headers={"x-user": "bob"}) as bob,
    ):
        assert refusal(await nobody.post("/runs", json=body)) == (401, "Unauthorized")
        await ann.post("/runs", json=body)
        await gate.entered()
        ids = [run["id"] for run in (await ann.get("/runs")).json()["runs"]]
        assert len(ids) == 2
        for method, path, sent in (
            ("GET", "/runs/{}", None),
            ("GET", "/runs/{}/events", None),
            ("GET", "/runs/{}/tree", None),
            ("GET", "/runs?parent={}", None),
            ("GET", "/runs?after={}", None),
            ("GET", "/sessions?after={}", None),
            ("POST", "/runs/{}/resume", None),
            ("POST", "/runs/{}/stop", {"reason": "abort"}),
            ("POST", "/runs/{}/answer", {"answers": {"id": True}}),
            ("POST", "/runs/{}/try-undos", None),
            ("POST", "/runs/{}/dismiss-undo", {"key": "key"}),
        ):
            unknown = await bob.request(method, path.format("unknown"), json=sent)
            assert unknown.status_code == 404
            for run_id in ids:
                response = await bob.request(method, path.format(run_id), json=sent)
                assert response.text == unknown.text.replace("unknown", run_id)
        assert (await bob.get("/runs")).json()["runs"] == []
        assert (await bob.get("/sessions")).json()["sessions"] == []
        assert (await bob.delete("/sessions/s")).status_code == 404
        for path in ("/runs", "/sessions", "/sessions/s"):
            assert refusal(await bob.get(f"{path}?user=ann")) == (403, "Forbidden")
        for fields in ({"user": "ann"}, {"state": {"app:price": 0}}):
            assert refusal(await bob.post("/runs", json=GO | fields)) == (403, "Forbidden")
        for run_id in ("r", *ids):
            started = await bob.post("/runs", json=body | {"run_id": run_id, "session": run_id})
            assert (started.status_code, started.json()["user"]) == (202, "bob")
        assert refusal(await ann.post("/runs", json=body)) == (409, "RunBusy")
        stopped = (await ann.post("/runs/r/stop", json={"reason": "detach"})).json()
        assert (stopped["id"], stopped["status"]) == (ids[0], "detached")


async def test_the_hook_holds_on_adks_routes():
    def user(request):
        return request.headers.get("x-user")

    anns = "/apps/agent/users/ann/sessions"
    said = {"appName": "agent", "sessionId": "s", "newMessage": {"parts": [{"text": "go"}]}}
    async with (
        serving(Runner(scripted("ok")), user=user) as nobody,
        client_of(nobody.base_url, headers={"x-user": "ann"}) as ann,
        client_of(nobody.base_url, headers={"x-user": "bob"}) as bob,
    ):
        await ann.post(f"{anns}/s", json={})
        [event] = (await ann.post("/run", json=said | {"userId": "ann"})).json()
        before = (await ann.get(f"{anns}/s")).json()
        for method, path, sent in (
            ("GET", anns, None),
            ("POST", anns, {}),
            ("GET", f"{anns}/s", None),
            ("POST", f"{anns}/t", {}),
            ("PATCH", f"{anns}/s", {"stateDelta": {"a": 1}}),
            ("DELETE", f"{anns}/s", None),
            ("POST", "/run", said | {"userId": "ann"}),
            ("POST", "/run_sse", said | {"userId": "ann"}),
            ("POST", "/apps/agent/users/bob/sessions/s", {"app:price": 0}),
        ):
            assert (await nobody.request(method, path, json=sent)).status_code == 401
            assert (await bob.request(method, path, json=sent)).status_code == 403
        await bob.post("/apps/agent/users/bob/sessions/s", json={})
        resume = {"userId": "bob", "newMessage": None, "invocationId": event["invocationId"]}
        assert (await bob.post("/run", json=said | resume)).status_code == 404
        assert (await ann.get(f"{anns}/s")).json() == before


async def test_the_runs_of_another_app_are_not_served():
    store = MemoryStore()
    async with Runner(scripted("ok", name="other"), store=store) as other:
        await other.run("go", run_id="r")
        async with serving(Runner(scripted("ok"), store=store)) as client:
            assert refusal(await client.get("/runs/r")) == (404, "RunNotFound")
            assert (await client.get("/runs")).json()["runs"] == []


async def test_a_crash_is_logged_and_not_told(caplog):
    def user(request):
        raise OSError("the password is hunter2")

    async with serving(Runner(scripted("ok")), user=user) as client:
        response = await client.get("/runs")
    assert refusal(response) == (500, "InternalError")
    assert "hunter2" not in response.text
    assert "hunter2" in caplog.text


@pytest.mark.parametrize("mounted", [False, True])
async def test_under_hypercorn_itself_a_shutdown_hands_runs_over(agent, gate, mounted):
    store, done, config = MemoryStore(), trio.Event(), hypercorn.Config()
    config.bind, config.graceful_timeout, config.errorlog = ["127.0.0.1:0"], 0, None
    app = create_app(Runner(agent, store=store))
    root = Starlette(routes=[Mount("/agent", app)], lifespan=app.lifespan) if mounted else app
    start = functools.partial(hypercorn.trio.serve, root, config, shutdown_trigger=done.wait)
    async with trio.open_nursery() as nursery:
        [url] = await nursery.start(start)
        async with client_of(url + "/agent" * mounted) as client:
            assert refusal(await client.get("/runs/r")) == (404, "RunNotFound")
            async with client.stream("POST", "/runs", json=GO | {"run_id": "r"}) as response:
                await gate.entered()
                done.set()
                with pytest.raises(httpx2.RemoteProtocolError):
                    await response.aread()
    async with Runner(None, store=store) as reader:
        assert isinstance((await reader.get("r")).reason, Handover)


async def ask(app):
    async with client_of("http://localhost", transport=httpx2.ASGITransport(app)) as client:
        return await client.get("/health")


async def test_a_mount_without_the_lifespan_says_so():
    assert refusal(await ask(create_app(Runner(scripted("ok"))))) == (503, "NotStarted")


def test_an_asyncio_server_is_told_what_to_use():
    app, sent = create_app(Runner(scripted("ok"))), []

    async def receive():
        return {"type": "lifespan.startup"}

    async def send(message):
        sent.append(message)

    asyncio.run(app({"type": "lifespan"}, receive, send))
    assert sent[0]["type"] == "lifespan.startup.failed"
    assert "--worker-class trio" in sent[0]["message"]
    assert "trioagent_bridge.server.AsyncioApp" in sent[0]["message"]
    assert refusal(asyncio.run(ask(app))) == (500, "NeedsTrio")
