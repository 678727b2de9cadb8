"""What the server keeps for clients that stop reading, or that have gone."""

import contextlib
import gc
import math
import socket
import struct
import tempfile
import tracemalloc

import h2.connection
import httpx2
import pytest
import trio

from tests.server.adk.script import SESSIONS, said
from tests.server.serving import events_in, serving
from tests.support.basics import scripted
from trioagent import Runner, tool
from trioagent.server import App
from trioagent.testing import call

MIB = 2**20
# This is more than the system buffers for a client that reads nothing.
SIZE = 6 * MIB


@tool
async def big(size: int = SIZE):
    return "x" * size


def desk(*replies, tools=(), **options):
    agent = scripted(*replies or [call("big")], "done", tools=[big, *tools])
    return Runner(agent, app="desk", **options)


async def begin(client):
    await client.post("/runs", json={"message": "go", "run_id": "r", "session": "s", "user": "ann"})


@contextlib.contextmanager
def memory_kept():
    """Give a function that returns how many of the bytes allocated in the block are in use."""

    def kept():
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        yield kept
    finally:
        tracemalloc.stop()


@contextlib.asynccontextmanager
async def stalled(client, path, body=None):
    """Read a response until a large value begins. Give a function that returns all of it."""
    async with client.stream("POST" if body else "GET", path, json=body) as response:
        pieces, data = response.aiter_raw(), bytearray()
        while b"xxxx" not in data:
            data += await anext(pieces)

        async def read_on():
            async for piece in pieces:
                data.extend(piece)
            return data.decode().replace(": keep-alive\n\n", "")  # A slow machine is sent these.

        try:
            yield read_on
        finally:
            with trio.CancelScope() as scope:  # See `events_of`.
                scope.cancel()
                await read_on()


@pytest.mark.slow
@pytest.mark.parametrize(
    "path",
    [
        "/runs/r/events",
        "/runs/r/events?follow=false",
        "/runs/r/tree",
        "/sessions/s?user=ann",
        f"{SESSIONS}/s",
    ],
)
async def test_stalled_readers_keep_little_memory_and_lose_nothing(path, tmp_path):
    runner = desk(call("big"), call("big"), store=tmp_path / "runs.db")
    async with serving(runner) as client, contextlib.AsyncExitStack() as stack:
        await begin(client)
        whole = (await client.get(path)).text.replace(": keep-alive\n\n", "")
        with memory_kept() as kept:
            readers = [await stack.enter_async_context(stalled(client, path)) for _ in range(10)]
            assert kept() < 48 * MIB
        for read_on in (readers[0], readers[-1]):
            assert (await read_on() == whole) is True


@pytest.mark.slow
async def test_stalled_followers_of_a_live_run_keep_little_memory(tmp_path, gate):
    runner = desk(call("big"), call("gate"), tools=[gate.tool], store=tmp_path / "runs.db")
    async with serving(runner) as client, contextlib.AsyncExitStack() as stack:
        await client.post("/runs", json={"message": "go", "run_id": "r", "stream": False})
        await gate.entered()
        with memory_kept() as kept:
            for _ in range(10):
                read_on = await stack.enter_async_context(stalled(client, "/runs/r/events"))
            assert kept() < 48 * MIB
        gate.open()
        assert events_in(await read_on())[-1]["status"] == "completed"


@pytest.mark.slow
@pytest.mark.parametrize("path", ["/runs", "/run_sse", "/run"])
async def test_a_stalled_client_does_not_keep_the_run_that_it_began(path, tmp_path):
    runner = desk(store=tmp_path / "runs.db")
    async with serving(runner) as client, contextlib.AsyncExitStack() as stack:
        with memory_kept() as kept:
            for name in "abcdefghij":
                await client.post(f"{SESSIONS}/{name}", json={})
                body = {"message": "go"} if path == "/runs" else said(name, "go")
                read_on = await stack.enter_async_context(stalled(client, path, body))
            while await runner.runs(status="running"):
                pass
            await trio.testing.wait_all_tasks_blocked()
            runner.agent.model.requests.clear()
            assert kept() < 54 * MIB
        assert '"text": "done"' in await read_on()


@pytest.mark.parametrize("path", ["/runs/r/events", "/runs/r/tree"])
async def test_a_full_backlog_cuts_off_a_stalled_reader(path, caplog):
    async with serving(desk(), max_backlog=2 * SIZE + MIB) as client:
        await begin(client)
        async with (
            stalled(client, path) as first,
            stalled(client, path) as second,
            stalled(client, path) as third,
        ):
            # The system's buffers decide which of the first two was the last to take anything.
            sizes = []
            for read_on in (first, second):
                with contextlib.suppress(httpx2.RemoteProtocolError):
                    sizes.append(len(await read_on()))
            assert sizes == [len(await third())]
            assert sizes[0] > SIZE
    assert caplog.text.count("max_backlog") == 1


async def test_a_response_is_not_cut_off_to_make_room_for_its_own_rest():
    runner = desk(call("big"), call("big"))
    async with serving(runner, max_backlog=SIZE + MIB) as client:
        async with stalled(client, "/runs", {"message": "go", "run_id": "r"}) as read_on:
            async for _ in runner.events("r"):
                pass
            await trio.testing.wait_all_tasks_blocked()
            assert events_in(await read_on())[-1]["status"] == "completed"


@pytest.mark.slow
async def test_with_no_temporary_folder_responses_wait_in_memory(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    async with (
        serving(desk(), max_backlog=8 * SIZE) as client,
        contextlib.AsyncExitStack() as stack,
    ):
        await begin(client)
        for _ in range(6):
            read_on = await stack.enter_async_context(stalled(client, "/runs/r/tree"))
        assert len(await read_on()) > SIZE
    assert "check TMPDIR" in caplog.text


def server_side_of(stream):
    """Return the socket at the other end of a connection to a server in this process."""
    for each in gc.get_objects():
        if isinstance(each, socket.socket):
            with contextlib.suppress(OSError):
                if each.getpeername() == stream.socket.getsockname():
                    return each
    raise LookupError


async def ask(client, path, *, http2):
    """Send a request, and read only the beginning of its response."""
    stream = await trio.open_tcp_stream("127.0.0.1", client.base_url.port)
    request = f"GET {path} HTTP/1.1\r\nhost: localhost\r\n\r\n".encode()
    if http2:
        connection = h2.connection.H2Connection()
        connection.initiate_connection()
        head = {":method": "GET", ":path": path, ":scheme": "http", ":authority": "localhost"}
        connection.send_headers(1, list(head.items()), end_stream=True)
        request = connection.data_to_send()
    await stream.send_all(request)
    while b'{"' not in await stream.receive_some():
        pass
    await trio.testing.wait_all_tasks_blocked(0.01)
    return stream


@pytest.mark.slow
@pytest.mark.parametrize("http2", [False, True])
async def test_a_client_that_resets_leaves_no_socket(gate, http2):
    runner = desk(call("big", size=MIB), call("gate"), tools=[gate.tool])
    async with serving(runner) as client:
        await client.post("/runs", json={"message": "go", "run_id": "r", "stream": False})
        await gate.entered()
        for path in ("/runs/r/events?after=3", "/runs/r/events", "/runs/r/tree", "/health"):
            async with await ask(client, path, http2=http2) as stream:
                other_end = server_side_of(stream)
                stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            with trio.fail_after(30):  # This is well short of the idle timeout.
                while other_end.fileno() != -1:  # noqa: ASYNC110
                    await trio.sleep(0.01)


@pytest.mark.slow
async def test_stalled_http2_readers_keep_little_memory():
    async with serving(desk()) as client, contextlib.AsyncExitStack() as stack:
        await begin(client)
        with memory_kept() as kept:
            for _ in range(10):
                await stack.enter_async_context(await ask(client, "/runs/r/tree", http2=True))
            assert kept() < 48 * MIB


@pytest.mark.parametrize("path", ["/runs/r/events", "/runs/r/tree"])
async def test_an_http2_stream_that_is_reset_ends_its_request(path, monkeypatch):
    """A proxy does this when its own client leaves, and goes on using the connection."""
    handle, (ended, endings) = App.__call__, trio.open_memory_channel(math.inf)

    async def noting_the_end(app, scope, receive, send):
        await handle(app, scope, receive, send)
        ended.send_nowait(scope["path"])

    monkeypatch.setattr(App, "__call__", noting_the_end)
    async with serving(desk(call("big", size=MIB))) as client:
        await begin(client)
        assert await endings.receive() == "/runs"
        proxy = h2.connection.H2Connection()
        proxy.initiate_connection()
        proxy.increment_flow_control_window(MIB)
        head = {":method": "GET", ":path": path, ":scheme": "http", ":authority": "localhost"}
        async with await trio.open_tcp_stream("127.0.0.1", client.base_url.port) as stream:
            for stream_id in (1, 3):
                proxy.send_headers(stream_id, list(head.items()), end_stream=True)
                await stream.send_all(proxy.data_to_send())
                while proxy.remote_flow_control_window(stream_id):
                    proxy.receive_data(await stream.receive_some())
                proxy.reset_stream(stream_id)
                await stream.send_all(proxy.data_to_send())
                with trio.fail_after(30):
                    assert await endings.receive() == path
