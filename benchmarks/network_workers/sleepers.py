"""A replica that only calls `work`, for an agent whose tool sleeps until a time that it is given.

After a further line it answers with its CPU seconds, and with when each of its runs woke.
"""

import sys
import time

import trio

from trioagent import Agent, Runner, ToolContext
from trioagent.testing import ScriptedModel, call

from . import answer

woken = []


async def nap(ctx: ToolContext) -> None:
    await ctx.sleep(max(0.0, ctx.state["until"] - time.time()))
    woken.append((ctx.run_id, time.time()))


agent = Agent("sleeper", model=ScriptedModel([call("nap"), "done"]), tools=[nap])


async def main(store):
    async with Runner(agent, store=store) as runner, trio.open_nursery() as nursery:
        answer("ready")
        await trio.to_thread.run_sync(input)
        began = time.process_time()
        nursery.start_soon(runner.work)
        await trio.to_thread.run_sync(input)
        answer([time.process_time() - began, woken])
        await runner.drain()


if __name__ == "__main__":
    trio.run(main, sys.argv[1])
