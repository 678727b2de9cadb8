"""Record histories that every later version must replay: `python record.py FOLDER`.

Run it with the released packages on `PYTHONPATH`. A folder in `histories/` is never made again.
"""

import asyncio
import contextlib
import gzip
import sys
import tempfile
from pathlib import Path

from rig import SHORT_HISTORIES, dev_server, eventually
from temporalio.client import Client, WorkflowFailureError
from temporalio.worker import Worker

from trioagent import Agent, Deferred, Detach, MemoryStore, ToolContext
from trioagent.testing import ScriptedModel, call
from trioagent_bridge import AsyncioRunner, asyncio_tool
from trioagent_bridge.temporal import AgentPlugin, AgentRequest, AgentWorkflow


async def record(address, folder):
    entered = asyncio.Queue()

    async def ask(ctx: ToolContext) -> Deferred | str:
        if ctx.answer == "hold":
            entered.put_nowait(None)
            await asyncio.Event().wait()
        return "over" if ctx.answer == "end" else Deferred(call_again=True)

    async def answer(handle, value, send="execute_update"):
        [question] = await eventually(lambda: handle.query("questions"))
        await getattr(handle, send)("answer", {question["call_id"]: value})

    async def long(handle):
        for value in (1, "x" * 1_200_000, 3, 4):
            await answer(handle, value)
        await handle.signal("answer", {"unknown": 1})
        await handle.signal("resume")
        await answer(handle, "end", "signal")

    async def cancelled_at_rest(handle):
        await eventually(lambda: handle.query("questions"))
        await handle.cancel()

    async def cancelled_at_work(handle):
        await answer(handle, "hold")
        await entered.get()
        await handle.cancel()

    async def detached_and_flooded(handle):
        await answer(handle, "hold")
        await entered.get()
        for _ in range(12):
            await handle.signal("answer", {"unknown": "x" * 1_900_000})
            await handle.query("latest")
        await runner.stop(handle.id, Detach())
        await handle.signal("resume")
        await entered.get()
        await handle.cancel()

    agent = Agent("agent", model=ScriptedModel([call("ask"), "done"]), tools=[asyncio_tool(ask)])
    runner = AsyncioRunner(agent, store=MemoryStore())
    client = await Client.connect(address, identity="recorder")
    async with runner, Worker(client, task_queue="q", plugins=[AgentPlugin(runner)]):
        for story in (long, cancelled_at_rest, cancelled_at_work, detached_and_flooded):
            name = story.__name__
            request = AgentRequest("go", run_id=name)
            handle = await client.start_workflow(
                AgentWorkflow.run, request, id=name, task_queue="q"
            )
            await story(handle)
            with contextlib.suppress(WorkflowFailureError):
                await handle.result()
            text = (await handle.fetch_history()).to_json()
            (folder / f"{name}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


if __name__ == "__main__":
    (target := Path(sys.argv[1])).mkdir(parents=True)
    with tempfile.TemporaryDirectory() as home, dev_server(Path(home), SHORT_HISTORIES) as server:
        asyncio.run(record(server, target))
