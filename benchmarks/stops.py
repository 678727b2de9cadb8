"""How long a stop takes to reach a tool, and to be stored, on SQLite. Prints a Markdown table."""

import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import trio

from trioagent import Abort, Agent, Runner
from trioagent.testing import ScriptedModel, call

STOPS = 50


def waiting_agent(say):
    async def wait():
        say("in the tool")
        try:
            await trio.sleep_forever()
        finally:
            say(time.time())

    return Agent("bench", model=ScriptedModel([call("wait")]), tools=[wait])


async def own(path):
    async with Runner(waiting_agent(lambda line: print(line, flush=True)), store=path) as runner:
        for number in range(STOPS):
            await runner.run("go", run_id=f"far {number}")


async def from_another_process(path):
    samples = []
    with subprocess.Popen([sys.executable, __file__, path], stdout=subprocess.PIPE) as owner:  # noqa: ASYNC220
        async with Runner(None, store=path) as runner:
            for number in range(STOPS):
                owner.stdout.readline()
                await trio.sleep(random.uniform(0, 0.2))  # Anywhere between two of its looks.
                began = time.time()
                assert (await runner.stop(f"far {number}", Abort())).status == "aborted"
                ended = time.time()
                samples.append((float(owner.stdout.readline()) - began, ended - began))
    return samples


async def from_its_block(path):
    samples = []
    send, lines = trio.open_memory_channel(2)
    async with Runner(waiting_agent(send.send_nowait), store=path) as runner:
        for _ in range(STOPS):
            async with runner.start("go") as run:
                await lines.receive()
                began = time.time()
                run.stop(Abort())
                assert (await run.wait()).status == "aborted"
                ended = time.time()
            samples.append((await lines.receive() - began, ended - began))
    return samples


def main():
    print("| An Abort from | Tool cancelled, ms: median (worst) | Sealed and returned |")
    print("|---|--:|--:|")
    for name, measure in ("its block", from_its_block), ("another process", from_another_process):
        with tempfile.TemporaryDirectory() as folder:
            columns = zip(*trio.run(measure, Path(folder, "runs.db")), strict=True)
        cells = [f"{1000 * statistics.median(c):.1f} ({1000 * max(c):.1f})" for c in columns]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    trio.run(own, sys.argv[1]) if sys.argv[1:] else main()
