"""A scripted OpenAI-compatible server on loopback.

    async with serve(calls(("add", {"a": 1})), "It is 1.") as server:
        model = OpenAIChat("m", base_url=server.url)

A reply is a string, a `Reply`, or a function from the `Request` to either. Each request takes the
next reply, and the last one repeats. `serve_in_thread` is the same for tests that are not async.
"""

import contextlib
import json
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import attrs
import h11
import trio

DONE = b"data: [DONE]\n\n"
HANG = object()  # Send no more, and wait for the client to close.
CUT = object()  # Close the socket without ending the body.


@attrs.frozen
class Request:
    target: str
    headers: dict[str, str]
    json: Any
    client_closed: trio.Event  # Set once the client has closed this request's connection.


class Reply:
    """A response, as steps.

    A dict is one event, and bytes are sent as they are, in a piece of their own. A `trio.Event`
    is waited for, and an async function is called. With `status=None`, not even headers are sent.
    """

    def __init__(self, *steps: Any, status: int | None = 200, headers: dict | None = None) -> None:
        self.steps = steps
        self.status = status
        self.headers = {"content-type": "text/event-stream"} | (headers or {})


def delta(content: Any = None, *, finish: str | None = None, **fields: Any) -> dict:
    if content is not None:
        fields["content"] = content
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


def fragment(name: Any = None, arguments: Any = None, **fields: Any) -> dict:
    """A chunk with one piece of a tool call. `fields` are its `index`, its `id` and the like."""
    return delta(tool_calls=[{**fields, "function": {"name": name, "arguments": arguments}}])


def says(*pieces: str) -> Reply:
    return Reply(*map(delta, pieces), delta(finish="stop"), DONE)


def calls(*named_args: tuple[str, dict]) -> Reply:
    chunks = [
        fragment(name, json.dumps(args), index=index, id=f"srv_{name}_{index}")
        for index, (name, args) in enumerate(named_args)
    ]
    return Reply(*chunks, delta(finish="tool_calls"), DONE)


def whole(body: Any, *, status: int = 200, headers: dict | None = None) -> Reply:
    """A response that is not a stream: a string is sent as HTML, anything else as JSON."""
    kind, text = (
        ("text/html", body) if isinstance(body, str) else ("application/json", json.dumps(body))
    )
    return Reply(text.encode(), status=status, headers={"content-type": kind} | (headers or {}))


def fails(status: int, message: str = "it failed", *, headers: dict | None = None) -> Reply:
    return whole({"error": {"message": message}}, status=status, headers=headers)


Script = str | Reply | Callable[[Request], str | Reply]


class Server:
    def __init__(self, port: int, replies: tuple[Script, ...]) -> None:
        self.url = f"http://127.0.0.1:{port}/v1"
        self.requests: list[Request] = []
        self.connections = 0
        self._replies = replies
        self._arrived = trio.Event()

    async def request(self, index: int = 0) -> Request:
        """Wait for a request to arrive, and return it."""
        while len(self.requests) <= index:
            await self._arrived.wait()
        return self.requests[index]

    async def handle(self, stream: trio.SocketStream) -> None:
        self.connections += 1
        closed = trio.Event()
        # The socket is read all the time, so that a close is seen in the middle of any step.
        send, receive = trio.open_memory_channel[bytes](float("inf"))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._answer_all, stream, receive, closed, nursery.cancel_scope)
            with contextlib.suppress(trio.BrokenResourceError):
                async for data in stream:
                    send.send_nowait(data)
            closed.set()
            nursery.cancel_scope.cancel()

    async def _answer_all(self, stream, incoming, closed, scope) -> None:
        http = h11.Connection(h11.SERVER)
        try:
            while http.our_state is h11.IDLE:
                request = await _read_request(http, incoming, closed)
                reply = self._replies[min(len(self.requests), len(self._replies) - 1)]
                self.requests.append(request)
                self._arrived.set()
                self._arrived = trio.Event()
                reply = reply(request) if callable(reply) else reply
                await _play(says(reply) if isinstance(reply, str) else reply, http, stream)
                if http.our_state is h11.DONE:
                    http.start_next_cycle()
        except trio.BrokenResourceError:
            closed.set()
        except h11.RemoteProtocolError:
            await stream.send_all(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        scope.cancel()


async def _read_request(http: h11.Connection, incoming, closed: trio.Event) -> Request:
    body = bytearray()
    while not isinstance(event := http.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            http.receive_data(await incoming.receive())
        elif isinstance(event, h11.Request):
            head = event
        else:
            body += event.data
    headers = {name.decode(): value.decode() for name, value in head.headers}
    return Request(head.target.decode(), headers, _strict_json(body), closed)


def _strict_json(body: bytearray) -> Any:
    """Parse as the servers that are not written in Python do: no NaN, and no lone surrogate."""
    value = json.loads(body.decode())
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    return value


async def _play(reply: Reply, http: h11.Connection, stream: trio.SocketStream) -> None:
    if reply.status is not None:
        head = h11.Response(status_code=reply.status, headers=list(reply.headers.items()))
        await stream.send_all(http.send(head))
    for step in reply.steps:
        if step is CUT:
            return
        if step is HANG:
            await trio.sleep_forever()
        elif isinstance(step, trio.Event):
            await step.wait()
        elif callable(step):
            await step()
        else:
            data = step if isinstance(step, bytes) else f"data: {json.dumps(step)}\n\n".encode()
            await stream.send_all(http.send(h11.Data(data=data)))
    await stream.send_all(http.send(h11.EndOfMessage()))


@contextlib.asynccontextmanager
async def serve(*replies: Script) -> AsyncIterator[Server]:
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    server = Server(listener.socket.getsockname()[1], replies)
    try:
        async with listener, trio.open_nursery() as nursery:
            await nursery.start(trio.serve_listeners, server.handle, [listener])
            yield server
            nursery.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        raise group.exceptions[0] from None


@contextlib.contextmanager
def serve_in_thread(*replies: Script) -> Iterator[Server]:
    started: Future = Future()

    async def main() -> None:
        with trio.CancelScope() as scope:
            async with serve(*replies) as server:
                started.set_result((server, trio.lowlevel.current_trio_token(), scope))
                await trio.sleep_forever()

    with ThreadPoolExecutor(1) as pool:
        finished = pool.submit(trio.run, main)
        server, token, scope = started.result(timeout=30)
        try:
            yield server
        finally:
            with contextlib.suppress(trio.RunFinishedError):
                token.run_sync_soon(scope.cancel)
            finished.result()
