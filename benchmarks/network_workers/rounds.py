"""Runs of some rounds each, side by side. It answers with how long they have taken."""

import sys

import trio

from trioagent import Agent, Runner
from trioagent.testing import ScriptedModel, call

from . import answer, clocks

URL, AT_ONCE, ROUNDS = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])


async def add(a: int, b: int) -> int:
    return a + b


async def main():
    async def run():
        record = await runner.run("go")
        assert (record.text, len(record.receipts)) == ("done", ROUNDS)

    model = ScriptedModel([*[call("add", a=1, b=2)] * ROUNDS, "done"])
    async with Runner(Agent("adder", model=model, tools=[add]), store=URL) as runner:
        await run()
        answer("ready")
        await trio.to_thread.run_sync(input)
        began = clocks()
        async with trio.open_nursery() as nursery:
            for _ in range(AT_ONCE):
                nursery.start_soon(run)
        answer(clocks(since=began))


trio.run(main)
