"""A replica whose runs wait in a tool, and which looks for runs to pick up every second.

It answers with their ids once all wait, and after a further line with the count of its attempts.
"""

import sys

import trio

from trioagent import Agent, Runner, ToolContext
from trioagent.testing import ScriptedModel, call

from . import LEASE, answer

URL, RUNS = sys.argv[1], int(sys.argv[2])
entries, all_wait = [], trio.Event()


async def wait(ctx: ToolContext) -> None:
    entries.append(ctx.run_id)
    if len(entries) == RUNS:
        all_wait.set()
    await trio.sleep_forever()


async def pick_up(runner):
    while True:
        await runner.recover()
        await trio.sleep(1)


async def main():
    agent = Agent("waiter", model=ScriptedModel([call("wait"), "done"]), tools=[wait])
    async with Runner(agent, store=URL, lease=LEASE) as runner, trio.open_nursery() as nursery:
        answer("ready")
        await trio.to_thread.run_sync(input)
        nursery.start_soon(pick_up, runner)
        for _ in range(RUNS):
            nursery.start_soon(runner.run, "go")
        await all_wait.wait()
        answer(entries)
        await trio.to_thread.run_sync(input)
        answer(len(entries))


trio.run(main)
