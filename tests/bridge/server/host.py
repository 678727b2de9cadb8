"""A FastAPI app that mounts ours, for tests that run it in a process.

A call of its tool waits until the file `go` exists, and leaves `entered-ATTEMPT` as it begins.
"""

import asyncio
import os
from pathlib import Path

from fastapi import FastAPI

from trioagent import Agent, ToolContext
from trioagent.testing import ScriptedModel, call
from trioagent_bridge import AsyncioRunner, asyncio_tool
from trioagent_bridge.server import AsyncioApp


@asyncio_tool
async def wait(ctx: ToolContext) -> str:
    Path(f"entered-{ctx.attempt}").touch()
    while not Path("go").exists():  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    return "went"


agent = Agent("agent", model=ScriptedModel([call("wait"), "done"]), tools=[wait])
runner = AsyncioRunner(agent, store="runs.db")
ours = AsyncioApp(runner, no_auth=True, finish=float(os.environ.get("FINISH", 0)))
app = FastAPI(lifespan=ours.lifespan)
app.mount("/agent", ours)
