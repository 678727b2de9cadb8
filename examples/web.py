"""trioagent in a FastAPI app: a client that disconnects detaches its run, and a retry resumes it.

SIGTERM hands the runs over, and any other process on the same store picks them up.

uvicorn web:app --app-dir examples
curl -N -X POST 'localhost:8000/runs/one?message=hello'
"""

import asyncio
import contextlib
import logging
import signal

from fastapi import FastAPI
from fastapi.responses import StreamingResponse

from trioagent import Agent, ModelMessage, RunnerClosed, StoreError, ToolContext, ToolUpdate
from trioagent.testing import ScriptedModel, call
from trioagent_bridge import AsyncioRunner, asyncio_tool


@asyncio_tool
async def build_report(ctx: ToolContext) -> str:
    """Build the report, which is slow the first time."""
    ctx.emit("Let me build that.")
    await asyncio.sleep(30 if ctx.attempt == 1 else 0)
    return "built"


model = ScriptedModel([call("build_report"), "Your report is ready."])
runner = AsyncioRunner(Agent("reports", model=model, tools=[build_report]), store="runs.db")


async def pick_up():
    try:
        await runner.recover()  # It lasts as long as the runs that it finds.
    except RunnerClosed:
        pass
    except StoreError as error:
        logging.getLogger("web").warning("cannot pick up runs: %s", error)


async def work_until(leaving, tasks):
    """Look for handed-over runs once a second. Then hand this process's own runs over."""
    while not leaving.is_set():
        tasks.create_task(pick_up())
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(leaving.wait(), 1)
    await runner.drain(finish=2)


@contextlib.asynccontextmanager
async def lifespan(app):
    # uvicorn waits for its requests, and cancels them, before it ends the lifespan. A run takes
    # that cancel for a client's leaving. So the drain has to begin with the signal itself.
    leaving, loop = asyncio.Event(), asyncio.get_running_loop()
    uvicorns_handler = signal.getsignal(signal.SIGTERM)

    def on_sigterm(*args):
        loop.call_soon_threadsafe(leaving.set)
        uvicorns_handler(*args)

    async with runner, asyncio.TaskGroup() as tasks:
        signal.signal(signal.SIGTERM, on_sigterm)
        tasks.create_task(work_until(leaving, tasks))
        yield
        leaving.set()


app = FastAPI(lifespan=lifespan)


@app.post("/runs/{run_id}")
async def start(run_id: str, message: str):
    async def lines():
        async with runner.start(message, run_id=run_id) as run:
            async for event in run:
                match event:
                    case ToolUpdate(value=text) | ModelMessage(text=text) if text:
                        yield f"{text}\n"

    return StreamingResponse(lines(), media_type="text/plain")


@app.get("/runs/{run_id}")
async def wait_for_rest(run_id: str):
    async for _ in runner.events(run_id):
        pass
    record = await runner.get(run_id)
    return {"status": record.status, "attempts": [receipt.attempts for receipt in record.receipts]}
