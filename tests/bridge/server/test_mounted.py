"""The server's app, mounted in FastAPI under a uvicorn on the test's own loop."""

import asyncio
import contextlib
import contextvars
import json
import logging
import socket
import types

import httpx2
import pytest
import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.testclient import TestClient

from tests.bridge.test_asyncio_runner import on_asyncio
from tests.server.serving import client_of, events_in
from tests.support.basics import scripted
from trioagent import Detach, Handover, MemoryStore, Runner, ToolContext
from trioagent.server import create_app
from trioagent.testing import call
from trioagent_bridge import AsyncioRunner, asyncio_tool, runner_lifespan
from trioagent_bridge.server import AsyncioApp

GO = {"message": "go", "run_id": "r"}


class Gate:
    """A bridged tool that waits until it is opened."""

    def __init__(self):
        self.entered, self.opened = asyncio.Event(), asyncio.Event()
        self.agent = scripted(call("gate"), "all done", tools=[asyncio_tool(self.gate)])

    async def gate(self, ctx: ToolContext):
        self.entered.set()
        await self.opened.wait()


def mounting(runner, **options):
    ours = AsyncioApp(runner, no_auth="user" not in options, **options)
    app = FastAPI(lifespan=ours.lifespan)
    app.mount("/agent", ours)
    return app


async def until(read, wanted=True):
    while True:
        value = read()
        if (await value if asyncio.iscoroutine(value) else value) == wanted:
            return
        await asyncio.sleep(0.005)


@contextlib.asynccontextmanager
async def serving(app, prefix="/agent", **settings):
    """Give a running server and a client. Leaving waits for the server's end."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", **settings))
    server.capture_signals = contextlib.nullcontext
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16384)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}{prefix}"
        server.task = asyncio.create_task(server.serve([listener]))
        try:
            await until(lambda: server.started)
            async with client_of(url) as client:
                yield server, client
        finally:
            server.should_exit = True
            await server.task


async def status_of(runner):
    return (await runner.get("r")).status


async def stored(store):
    async with AsyncioRunner(None, store=store) as reader:
        return await reader.get("r")


@pytest.fixture(autouse=True)
def no_errors_are_logged(caplog):
    yield
    assert not [each for each in caplog.get_records("call") if each.levelno >= logging.ERROR]


@on_asyncio
async def test_the_hook_and_the_tools_run_on_the_hosts_loop_with_its_context():
    loop, tenant, seen = asyncio.get_running_loop(), contextvars.ContextVar("tenant"), []

    @asyncio_tool
    async def look():
        seen.append((asyncio.get_running_loop() is loop, tenant.get()))

    async def user(request):
        await asyncio.sleep(0)
        seen.append((asyncio.get_running_loop() is loop, tenant.get(), request.scope["plan"]))
        if request.state.name in request.app.state.banned:
            raise HTTPException(403, {"why": "banned"})
        return request.state.name

    runner = AsyncioRunner(scripted(call("look"), "done", tools=[look]))
    app = mounting(runner, user=user)
    app.state.banned = {"eve"}

    @app.middleware("http")
    async def sign_in(request: Request, call_next):
        request.state.name, request.scope["plan"] = request.headers.get("x-user"), "gold"
        tenant.set("acme")
        return await call_next(request)

    @app.get("/mine")
    async def mine():
        return [(record.user, record.text) for record in await runner.runs()]

    async with serving(app) as (_, client):
        response = await client.post("/runs", json=GO, headers={"x-user": "ann"})
        assert events_in(response.text)[-1]["status"] == "completed"
        assert seen == [(True, "acme", "gold"), (True, "acme")]
        assert (await client.get(client.base_url.join("/mine"))).json() == [["ann", "done"]]
        assert (await client.get("/runs/r")).status_code == 401
        assert (await client.get("/runs/r", headers={"x-user": "bob"})).status_code == 404
        refused = await client.get("/runs/r", headers={"x-user": "eve"})
        assert (refused.status_code, refused.json()["error"]["type"]) == (403, "Forbidden")
        assert "<html" in (await client.get("/")).text
        assert (await client.get("/openapi.json")).json()["servers"] == [{"url": "/agent"}]


@pytest.mark.parametrize("has_middleware", [False, True])
@on_asyncio
async def test_a_client_that_leaves_a_silent_run_is_noticed(has_middleware):
    runner = AsyncioRunner((gate := Gate()).agent)
    app = mounting(runner)
    if has_middleware:
        app.middleware("http")(lambda request, call_next: call_next(request))
    async with serving(app) as (_, client):
        async with client.stream("POST", "/runs", json=GO):
            await gate.entered.wait()
        await until(lambda: status_of(runner), "detached")
        assert type((await runner.get("r")).reason) is Detach


@pytest.mark.parametrize("way", ["should_exit", "max_requests"])
@on_asyncio
async def test_a_shutdown_with_no_signal_hands_runs_over_to_another_replica(way):
    store, gate = MemoryStore(), Gate()
    old, new = (AsyncioRunner(gate.agent, store=store) for _ in range(2))
    async with serving(mounting(old), limit_max_requests=1) as (server, client):
        async with client.stream("POST", "/runs", json=GO) as response:
            await gate.entered.wait()
            if way == "should_exit":
                server.should_exit = True
            else:
                await client.get("/health")
            ending = events_in((await response.aread()).decode())[-1]
        assert (ending["status"], ending["reason"]["type"]) == ("detached", "Handover")
        await server.task
    gate.opened.set()
    async with serving(AsyncioApp(new, no_auth=True), prefix=""):
        await until(lambda: status_of(new), "completed")


@on_asyncio
async def test_another_release_of_uvicorn_still_hands_runs_over(caplog):
    gate = Gate()
    async with serving(mounting(AsyncioRunner(gate.agent))) as (server, client):
        async with client.stream("POST", "/runs", json=GO) as response:
            await gate.entered.wait()
            [real] = server.servers
            server.servers = [types.SimpleNamespace(close=real.close, wait_closed=real.wait_closed)]
            await until(lambda: "does not know this release of uvicorn" in caplog.text)
            server.should_exit = True
            ending = events_in((await response.aread()).decode())[-1]
    assert (ending["status"], ending["reason"]["type"]) == ("detached", "Handover")


@on_asyncio
async def test_one_servers_shutdown_leaves_another_on_the_same_loop_alone():
    first, second = (mounting(AsyncioRunner(scripted("ok"))) for _ in range(2))
    async with serving(first) as (server, _), serving(second) as (_, client):
        server.should_exit = True
        await server.task
        assert (await client.get("/health")).status_code == 200


@on_asyncio
async def test_a_call_may_finish_before_the_handover():
    store, gate = MemoryStore(), Gate()
    app = mounting(runner := AsyncioRunner(gate.agent, store=store), finish=600)

    async def is_draining():
        async with client_of("http://localhost", transport=httpx2.ASGITransport(app)) as inside:
            return (await inside.get("/agent/health")).status_code == 503

    async with serving(app) as (server, client):
        async with client.stream("POST", "/runs", json=GO) as response:
            await gate.entered.wait()
            server.should_exit = True
            await until(is_draining)
            assert await status_of(runner) == "running"
            gate.opened.set()
            kinds = [event["type"] for event in events_in((await response.aread()).decode())]
    assert kinds[-2:] == ["ToolResult", "RunEnded"]
    record = await stored(store)
    assert (type(record.reason), record.receipts[0].status) == (Handover, "completed")


@pytest.mark.parametrize("mounted", [False, True])
@on_asyncio
async def test_the_hosts_own_run_is_handed_over_within_uvicorns_timeout(mounted, caplog):
    store, gate = MemoryStore(), Gate()
    runner = AsyncioRunner(gate.agent, store=store)
    if mounted:
        app = mounting(runner, finish=600)
    else:
        app = FastAPI(lifespan=lambda app: runner_lifespan(runner, finish=600))

    @app.post("/own")
    async def own():
        return (await runner.run("go", run_id="r")).status

    async with serving(app, prefix="", timeout_graceful_shutdown=1) as (server, client):
        assert "finish=600 is cut to 0 s" in caplog.text
        asking = asyncio.create_task(client.post("/own"))
        await gate.entered.wait()
        server.should_exit = True
        await asyncio.wait([asking, server.task])
        asking.exception()
    assert type((await stored(store)).reason) is Handover
    caplog.clear()  # On a slow machine uvicorn has cancelled the request, and has said so.


@pytest.mark.parametrize("way", ["cancel", "close"])
@on_asyncio
async def test_the_hosts_own_run_is_handed_over_if_its_client_leaves_during_finish(way):
    store, gate = MemoryStore(), Gate()

    async def stream():
        async with runner.start("go", run_id="r") as run:
            yield
            await run.wait()

    async with AsyncioRunner(gate.agent, store=store) as runner:
        await anext(response := stream())
        await gate.entered.wait()
        draining = asyncio.create_task(runner.drain(finish=600))
        await until(lambda: runner._runner._entered().draining)
        if way == "close":
            await response.aclose()
        else:
            with pytest.raises(asyncio.CancelledError):
                await response.athrow(asyncio.CancelledError())
        await draining
    assert type((await stored(store)).reason) is Handover


@on_asyncio
async def test_a_stalled_client_holds_back_its_stream_and_not_the_shutdown():
    @asyncio_tool
    async def large():
        return "x" * 3_000_000

    runner = AsyncioRunner(scripted(call("large"), "done", tools=[large]))
    async with serving(mounting(runner)) as (server, client):
        body, loop = json.dumps(GO).encode(), asyncio.get_running_loop()
        head = b"POST /agent/runs HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
        with socket.socket() as stalled:
            stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            stalled.setblocking(False)
            await loop.sock_connect(stalled, ("127.0.0.1", client.base_url.port))
            await loop.sock_sendall(stalled, head % len(body) + body)
            connections = server.server_state.connections
            await until(lambda: any(each.flow.write_paused for each in connections))
            await until(lambda: status_of(runner), "completed")
            assert sum(each.transport.get_write_buffer_size() for each in connections) < 200_000
            server.should_exit = True
            await server.task


def test_fastapis_test_client_runs_it_again_and_again(tmp_path):
    gate = Gate()
    app = mounting(AsyncioRunner(gate.agent, store=tmp_path / "runs.db"))
    assert TestClient(app).get("/agent/health").json()["error"]["type"] == "NotStarted"
    with TestClient(app) as client:
        assert client.post("/agent/runs", json=GO | {"stream": False}).status_code == 202
        client.portal.call(gate.entered.wait)
    assert type(asyncio.run(stored(tmp_path / "runs.db")).reason) is Handover
    gate.opened.set()
    with TestClient(app) as client:
        client.portal.call(until, lambda: _status_over_http(app), "completed")


async def _status_over_http(app):
    async with client_of("http://localhost", transport=httpx2.ASGITransport(app)) as client:
        return (await client.get("/agent/runs/r")).json()["status"]


def test_it_needs_a_token_a_hook_or_the_flag():
    runner = AsyncioRunner(scripted("ok"))
    with pytest.raises(PermissionError, match=r"dependencies skip a mount.*no_auth=True"):
        AsyncioApp(runner, token=None, hosts=["shop.example"])
    with TestClient(AsyncioApp(runner, token="t")) as client:
        assert client.get("/runs").status_code == 401
        assert client.get("/runs", headers={"authorization": "Bearer t"}).status_code == 200


@on_asyncio
async def test_a_cancel_of_the_lifespan_hands_runs_over():
    store, gate = MemoryStore(), Gate()
    app = AsyncioApp(AsyncioRunner(gate.agent, store=store), no_auth=True)

    async def live():
        async with app.lifespan():
            async with client_of("http://localhost", transport=httpx2.ASGITransport(app)) as client:
                await client.post("/runs", json=GO | {"stream": False})
            await asyncio.Event().wait()

    task = asyncio.create_task(live())
    await gate.entered.wait()
    task.cancel("quit")
    with pytest.raises(asyncio.CancelledError, match="quit"):
        await task
    assert type((await stored(store)).reason) is Handover


@on_asyncio
async def test_a_lifespan_that_fails_or_ends_at_once_leaves_nothing_behind():
    runner = AsyncioRunner(scripted("ok"))
    for lifespan in (AsyncioApp(runner, no_auth=True).lifespan, lambda: runner_lifespan(runner)):
        async with lifespan():
            pass
        with pytest.raises(KeyError):
            async with lifespan():
                raise KeyError
    async with runner:
        assert (await runner.run("go")).text == "ok"


@on_asyncio
async def test_mistakes_name_their_remedy():
    runner = AsyncioRunner(scripted("ok"))
    with pytest.raises(TypeError, match="pass AsyncioRunner"):
        AsyncioApp(Runner(scripted("ok")))
    with pytest.raises(TypeError, match="AsyncioApp"):
        create_app(runner)
    with pytest.raises(ValueError, match="finish must be"):
        AsyncioApp(runner, finish=-1)
    app = AsyncioApp(runner, no_auth=True)
    for outer, remedy in ((runner, "leave that to the app's"), (app.lifespan(), "only once")):
        async with outer:
            with pytest.raises(RuntimeError, match=remedy):
                async with app.lifespan():
                    pass
