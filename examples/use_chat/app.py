"""The AI SDK's `useChat` in front of a FastAPI app, with a stop button, an approval and reloads.

It needs the `server` extra, `fastapi`, `uvicorn` and Node, but no key. In this folder:

    npm install && npm run build
    uvicorn app:app

Then open http://localhost:8000. Reload the page or restart uvicorn while the agent counts.
"""

import asyncio
import hashlib
import secrets
from pathlib import Path

import trio
from fastapi import FastAPI, Request
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from trioagent import Agent, ModelReply, Text, ToolResult
from trioagent.testing import call
from trioagent_bridge import AsyncioRunner, asyncio_tool
from trioagent_bridge.server import AsyncioApp

HERE = Path(__file__).parent
if not (HERE / "dist").is_dir():
    raise SystemExit(f"the page is not built: run `npm install && npm run build` in {HERE}")


@asyncio_tool(confirm=True)
async def refund(order: int) -> str:
    """Refund an order."""
    await asyncio.sleep(0.2)
    return f"Order {order} is refunded."


class DemoModel:
    """Asks for a refund if you do, and otherwise counts. Put a real model in its place."""

    async def generate(self, request, emit):
        last = request.messages[-1]
        if isinstance(last, ToolResult):
            words = ["I have left it as it is." if last.error_code else last.value]
        elif "refund" in last.text.lower():
            return ModelReply([call("refund", order=42)])
        else:
            words = [f"{number} " for number in range(1, 3001)]
        for word in words:
            emit(Text(word))
            await trio.sleep(0.1)  # Models run on Trio.
        return ModelReply([Text("".join(words))])


def visitor(request: Request) -> str | None:
    """Make each browser a user. Your own sign-in goes here."""
    secret = request.cookies.get("visitor")
    return secret and hashlib.sha256(secret.encode()).hexdigest()[:32]


runner = AsyncioRunner(Agent("shop", model=DemoModel(), tools=[refund]), store="runs.db")
chat = AsyncioApp(runner, user=visitor)

app = FastAPI(lifespan=chat.lifespan)
app.mount("/agent", chat)
app.mount("/dist", StaticFiles(directory=HERE / "dist"))


@app.get("/")
async def page(request: Request) -> FileResponse:
    response = FileResponse(HERE / "index.html", headers={"cache-control": "no-store"})
    if "visitor" not in request.cookies:
        response.set_cookie("visitor", secrets.token_urlsafe(), httponly=True)
    return response
