"""Replicas as real processes on loopback, and the apps that they serve."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import httpx2
import trio

from trioagent import Agent, OpenAIChat, Runner, ToolContext
from trioagent.testing import ScriptedModel, call

ROUNDS = 24
SECONDS_A_CALL = 3
LEASE = 10


async def work(ctx: ToolContext) -> int:
    entry = [ctx.run_id, ctx.call_id, ctx.attempt, os.getpid(), time.time()]
    with open(os.environ["LEDGER"], "a") as ledger:  # noqa: ASYNC230
        ledger.write(json.dumps(entry) + "\n")
    await trio.sleep(SECONDS_A_CALL)
    return ctx.attempt


script = ScriptedModel([*[call("work")] * ROUNDS, "done"])
working = Runner(Agent("worker", model=script, tools=[work]), lease=LEASE)
talking = Runner(Agent("talker", model=OpenAIChat("m")))


class Replica:
    def __init__(self, process, url):
        self.process = process
        self.url = url

    @property
    def kibibytes(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmRSS:")[2].split()[0])


@contextlib.asynccontextmanager
async def fleet(app, store, **variables):
    """Give a function that starts one more replica, and an HTTP client."""
    processes = []

    async def start():
        words = "--json", "serve", f"{__file__}:{app}", "--store", store, "--port", "0"
        process = await trio.lowlevel.open_process(
            [sys.executable, "-m", "trioagent", *words],
            stdout=subprocess.PIPE,
            env=os.environ | {"no_proxy": "127.0.0.1"} | variables,
        )
        processes.append(process)
        return Replica(process, json.loads(await process.stdout.receive_some())["url"])

    try:
        async with httpx2.AsyncClient(timeout=120, trust_env=False) as client:
            yield start, client
    finally:
        for process in processes:
            process.kill()
            with trio.move_on_after(10, shield=True):
                await process.wait()
                await process.stdout.aclose()
