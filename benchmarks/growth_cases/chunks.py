"""One long answer, streamed over loopback to `OpenAIChat` from a process of its own."""

import contextlib
import http.server
import json
import multiprocessing
import os

import trio

from trioagent import Agent, OpenAIChat, Runner, TextDelta

WORD = "word "
# Seconds that a slow reader takes over each event.
SLOWNESS = 0.02


def _event(delta, finish=None):
    chunk = {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}
    return f"data: {json.dumps(chunk)}\n\n".encode()


def _arguments(piece, **more):
    return _event({"tool_calls": [{"index": 0, "function": {"arguments": piece, **more}}]})


class _Handler(http.server.BaseHTTPRequestHandler):
    """The message is "text N" or "arguments N". A tool's result is said back."""

    def do_POST(self):
        last = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]
        kind, _, count = last["content"].partition(" ")
        if last["role"] == "tool":
            events = [_event({"content": last["content"]})]
        elif kind == "text":
            events = [_event({"content": WORD})] * int(count)
        else:
            events = [_arguments('{"text": "', name="length"), *[_arguments(WORD)] * int(count)]
            events.append(_arguments('"}'))
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in *events, _event({}, "stop"), b"data: [DONE]\n\n":
            self.wfile.write(event)

    def log_message(self, *args):
        pass


def _serve(pipe):
    server = http.server.HTTPServer(("127.0.0.1", 0), _Handler)
    pipe.send(server.server_port)
    server.serve_forever()


@contextlib.contextmanager
def _server():
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=[theirs], daemon=True)
    process.start()
    theirs.close()
    try:
        yield f"http://127.0.0.1:{ours.recv()}/v1"
    finally:
        process.kill()
        process.join()


async def measure(meter, store, size):
    async def length(text: str) -> int:
        return len(text)

    async def read(pause):
        pieces = []
        async with runner.start(f"text {size}") as run:
            async for event in run:
                if isinstance(event, TextDelta):
                    pieces.append(event.text)
                if pause:
                    await trio.sleep(pause)
        assert "".join(pieces) == run.record.text == WORD * size

    async def unread(_):
        assert (await runner.run(f"text {size}")).text == WORD * size

    async def arguments(_):
        assert (await runner.run(f"arguments {size}")).text == str(len(WORD) * size)

    os.environ["no_proxy"] = "127.0.0.1"
    with _server() as url:
        agent = Agent("bench", model=OpenAIChat("m", base_url=url, api_key="none"), tools=[length])
        async with Runner(agent, store=store) as runner:
            await runner.run("arguments 1")  # The first request imports the HTTP client.
            for what, action in (
                ("a fast reader", lambda _: read(0)),
                ("a slow reader", lambda _: read(SLOWNESS)),
                ("no reader", unread),
                ("a tool's arguments", arguments),
            ):
                await meter.median(what, action, size, "chunk", times=1)
