"""trioagent in a FastAPI app: a client that disconnects detaches its run, and a retry resumes it.

SIGTERM hands the runs over, and any other process on the same store picks them up. It needs
`fastapi` and `uvicorn`:

    uvicorn web:app --app-dir examples
    curl -N -X POST 'localhost:8000/runs/one?message=hello'
"""

import asyncio

from fastapi import FastAPI
from fastapi.responses import StreamingResponse

from trioagent import Agent, ModelMessage, ToolContext, ToolUpdate
from trioagent.testing import ScriptedModel, call
from trioagent_bridge import AsyncioRunner, asyncio_tool, runner_lifespan


@asyncio_tool
async def build_report(ctx: ToolContext) -> str:
    """Build the report, which is slow the first time."""
    ctx.emit("Let me build that.")
    await asyncio.sleep(30 if ctx.attempt == 1 else 0)
    return "built"


model = ScriptedModel([call("build_report"), "Your report is ready."])
runner = AsyncioRunner(Agent("reports", model=model, tools=[build_report]), store="runs.db")
app = FastAPI(lifespan=lambda app: runner_lifespan(runner, finish=2))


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
