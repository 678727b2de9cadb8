"""A worker process for the tests: a parent whose plain tool runs a child, both on SQLite.

Usage: nested.py FOLDER CHILD_STORE start | resume | resume-child RUN_ID

The child's second tool prints "waiting" and waits, on its first attempt. A line on stdin then
stops the run: "detach" or "abort".
"""

import sys
from pathlib import Path

import trio

from trioagent import Abort, Agent, Detach, Runner, ToolContext, cleanup, current_stop_reason
from trioagent.testing import ScriptedModel, call

folder, child_store, command = Path(sys.argv[1]), sys.argv[2], sys.argv[3]


def note(*words):
    with open(folder / "ledger", "a") as ledger:
        print(*words, file=ledger)


async def charge(ctx: ToolContext):
    note("charge", ctx.call_id, ctx.attempt)
    ctx.state["charged"] = True


async def ship(ctx: ToolContext):
    note("ship", ctx.call_id, ctx.attempt)
    if ctx.attempt == 1:
        try:
            print("waiting", flush=True)
            await trio.sleep_forever()
        finally:
            print(current_stop_reason(), flush=True)
            if current_stop_reason().message == "linger":
                with cleanup(600):
                    await trio.sleep_forever()
    return "shipped"


async def order(ctx: ToolContext):
    note("order", ctx.call_id, ctx.attempt)
    async with Runner(child, store=folder / child_store) as runner:
        return (await runner.run("one parcel")).text


def relay(*calls):
    return ScriptedModel(lambda request: (calls[request.step :] or [request.messages[-1].value])[0])


child = Agent("child", model=relay(call("charge"), call("ship")), tools=[charge, ship])
parent = Agent("parent", model=relay(call("order")), tools=[order])


async def obey(run):
    line = await trio.to_thread.run_sync(sys.stdin.readline, abandon_on_cancel=True)
    if line:
        run.stop({"detach": Detach, "abort": Abort}[line.strip()]("asked"))


async def main():
    agent, store = (child, child_store) if command == "resume-child" else (parent, "runs.db")
    async with Runner(agent, store=folder / store, grace=600) as runner:
        if command == "start":
            block = runner.start("buy", run_id="top", session="s")
        else:
            block = runner.resume(sys.argv[4])
        async with block as run, trio.open_nursery() as nursery:
            if command == "start":
                nursery.start_soon(obey, run)
            record = await run.wait()
            nursery.cancel_scope.cancel()
    print(record.status, record.text, flush=True)


trio.run(main)
