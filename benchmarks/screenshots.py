"""What a session costs once it holds 100 screenshots of 500 KB: CPU, and stalls of the loop.

With `--users`, the user has sent the pictures, and otherwise a tool has returned them. The model's
server is another process, which reads each request and throws it away.
"""

import http.server
import itertools
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time

import attrs
import trio

from tests.support.servers import anthropic_messages, openai_chat, openai_responses
from trioagent import Agent, Image, MemoryStore, OpenAIChat, Runner, SQLiteStore, tool
from trioagent.anthropic import Claude
from trioagent.openai import OpenAIResponses
from trioagent.testing import ScriptedModel, call

PICTURES, SIZE, TIMES = 100, 500_000, 7
REPLIES = {
    "/v1/chat/completions": (openai_chat.calls(("wait", {})), openai_chat.says("Done.")),
    "/v1/messages": (
        anthropic_messages.says(anthropic_messages.use("wait")),
        anthropic_messages.says("Done."),
    ),
    "/v1/responses": (
        openai_responses.responds(openai_responses.calls("wait")),
        openai_responses.responds("Done."),
    ),
}


class Handler(http.server.BaseHTTPRequestHandler):
    """Has the model call a tool and answer, by turns."""

    protocol_version = "HTTP/1.1"
    numbers = itertools.count()

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        steps = REPLIES[self.path][next(self.numbers) % 2].steps
        body = b"".join(
            step if isinstance(step, bytes) else f"data: {json.dumps(step)}\n\n".encode()
            for step in steps
        )
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@attrs.define(eq=False)
class Stalls(trio.abc.Instrument):
    """Finds the longest step of any task, in the CPU time of the loop's thread."""

    longest: float = 0.0
    _began: float | None = None

    def before_task_step(self, task):
        self._began = time.thread_time()

    def after_task_step(self, task):
        if self._began is not None:
            self.longest = max(self.longest, time.thread_time() - self._began)


@tool
async def screenshot():
    """Take a screenshot."""
    return Image(b"\x89PNG" + os.urandom(SIZE - 4))


async def fill(store, by_users):
    script = ["Seen."] if by_users else [call("screenshot"), "Seen."]
    agent = Agent("agent", model=ScriptedModel(script), tools=[screenshot])
    async with Runner(agent, store=store) as runner:
        for _ in range(PICTURES):
            picture = [Image(b"\x89PNG" + os.urandom(SIZE - 4))] * by_users
            await runner.run(["Look.", *picture], session="s")


async def measure(model, store):
    """Return the CPU of a round within a run and of a turn's first, and the longest stall."""
    marks, rounds, firsts, stalls = [], [], [], Stalls()

    @tool
    async def wait():
        """Do nothing."""
        marks.append(time.process_time())

    async with Runner(Agent("agent", model=model, tools=[wait]), store=store) as runner:
        await runner.run("Go on.", session="s")  # This loads the SDK.
        trio.lowlevel.add_instrument(stalls)
        for _ in range(TIMES):
            began = time.process_time()
            await runner.run("Go on.", session="s")
            firsts.append(marks[-1] - began)
            rounds.append(time.process_time() - marks[-1])
        trio.lowlevel.remove_instrument(stalls)
    return statistics.median(rounds), statistics.median(firsts), stalls.longest


async def main(url, folder):
    print("| Store | Model | CPU a round, ms | A turn's first round, ms | Longest stall, ms |")
    print("|---|---|--:|--:|--:|")
    for store in MemoryStore(), SQLiteStore(f"{folder}/runs.db"):
        await fill(store, "--users" in sys.argv)
        for kind in OpenAIChat, Claude, OpenAIResponses:
            model = kind("m", base_url=url, api_key="none")
            figures = " | ".join(f"{each * 1000:.0f}" for each in await measure(model, store))
            print(f"| {type(store).__name__} | {kind.__name__} | {figures} |", flush=True)


if __name__ == "__main__":
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        trio.run(main, f"http://127.0.0.1:{server.server_port}/v1", folder)
