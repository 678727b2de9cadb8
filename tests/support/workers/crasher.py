"""A worker process that kills itself with SIGKILL at a named moment.

Usage: crasher.py STORE MOMENT
"""

import os
import signal
import sys

import trio

from trioagent import Abort, Agent, Runner, ToolContext, ToolResult, cleanup, tool
from trioagent.testing import ScriptedModel, call

entered = []


def die_at(moment):
    if __name__ == "__main__" and sys.argv[2] == moment:
        os.kill(os.getpid(), signal.SIGKILL)


@tool(background=True)
async def monitor(ctx: ToolContext):
    entered.append(ctx.attempt)
    try:
        await trio.sleep_forever()
    finally:
        die_at("before the result")
        with cleanup(600):
            await trio.sleep(600 if sys.argv[2] == "after a pending result" else 0)


def reply(request):
    if request.step == 2:
        die_at("after the result")
        die_at("after a pending result")
    return [call("monitor"), call("stop_streaming", function_name="monitor"), "ok"][request.step]


agent = Agent("crasher", model=ScriptedModel(reply), tools=[monitor])


async def main():
    async with Runner(agent, store=sys.argv[1], on_abort=lambda *_: die_at("handler")) as runner:
        async with runner.start("go", run_id="r", session="s") as run:
            async for event in run:
                if isinstance(event, ToolResult) and sys.argv[2] == "handler":
                    run.stop(Abort("enough"))


if __name__ == "__main__":
    trio.run(main)
