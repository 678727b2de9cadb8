"""Two layers of ADK's own runners in a tool. A Detach pauses both, and a new process resumes them.

It needs the adk extra, and keeps its two databases in a temporary folder.
"""

import asyncio
import contextlib
import logging
import sys
import tempfile
import warnings

import trio
from google import adk
from google.adk.apps import App, ResumabilityConfig
from google.adk.models import BaseLlm, LlmResponse
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.genai import types

from trioagent import AbortContext, Agent, Detach, Runner, ToolContext, ToolUpdate
from trioagent.testing import ScriptedModel, call
from trioagent_bridge import asyncio_tool, call_asyncio
from trioagent_bridge.adk import detachable

# ADK warns that resuming is experimental, and logs each open call that it finds on a resume.
warnings.filterwarnings("ignore", r"\[EXPERIMENTAL\]")
logging.getLogger("google_adk").setLevel(logging.ERROR)


class Relay(BaseLlm):
    """Stands in for a model: it calls the tool that it is named after, and repeats the result."""

    async def generate_content_async(self, llm_request, stream=False):
        if result := llm_request.contents[-1].parts[0].function_response:
            part = types.Part(text=str(result.response["result"]))
        else:
            part = types.Part.from_function_call(name=self.model, args={})
        yield LlmResponse(content=types.ModelContent([part]))


async def answer(sessions, name: str, key: str) -> str | None:
    session = await sessions.get_session(app_name=name, user_id="u", session_id=key)
    for event in session.events if session else ():
        if event.author == name and event.content and event.is_final_response():
            return event.content.parts[0].text
    return None


async def ask(sessions, name: str, tool, key: str) -> str | None:
    """Run an ADK agent. A later call with the same `key` resumes the same invocation."""
    # A stop may have come just after the answer was stored, and ADK would ask the model again.
    if (text := await answer(sessions, name, key)) is not None:
        return text
    agent = adk.Agent(name=name, model=Relay(model=tool.__name__), tools=[tool])
    app = App(
        name=name, root_agent=agent, resumability_config=ResumabilityConfig(is_resumable=True)
    )
    async with adk.Runner(app=app, session_service=sessions, auto_create_session=True) as runner:
        message = types.UserContent("What is there on tides?")
        events = runner.run_async(
            user_id="u", session_id=key, invocation_id=key, new_message=message
        )
        async with contextlib.aclosing(events):
            async for _ in events:
                pass
    return await answer(sessions, name, key)


def make_runner() -> Runner:
    sessions = detachable(SqliteSessionService("adk.db"))

    @asyncio_tool
    async def edit(ctx: ToolContext) -> str:
        """Ask the editor, who asks the researcher, who searches."""

        async def search() -> str:
            """Search the archive."""
            if ctx.attempt == 1:
                ctx.emit("searching")
                await asyncio.Event().wait()
            return f"three papers, found at attempt {ctx.attempt}"

        async def research(tool_context: adk.Context) -> str:
            """Ask the researcher."""
            return await ask(sessions, "researcher", search, tool_context.function_call_id)

        return await ask(sessions, "editor", research, ctx.call_id)

    async def seal(call_id: str) -> None:
        for sealed in await sessions.seal(app_name="editor", user_id="u", session_id=call_id):
            await sessions.seal(app_name="researcher", user_id="u", session_id=sealed.id)

    async def on_abort(state: dict, ctx: AbortContext) -> None:
        """If the run is aborted while it is detached, no tool is there to hear of it."""
        for receipt in ctx.record.receipts:
            await call_asyncio(seal, receipt.call_id)

    model = ScriptedModel(lambda asked: asked.messages[-1].value if asked.step else call("edit"))
    return Runner(Agent("desk", model=model, tools=[edit]), store="runs.db", on_abort=on_abort)


async def start() -> None:
    async with make_runner() as runner, runner.start("What should I read?") as run:
        async for event in run:
            if isinstance(event, ToolUpdate):
                run.stop(Detach("moving to another process"))
    print("first process:", run.record.status, flush=True)
    await trio.run_process([sys.executable, __file__, run.id])


async def resume(run_id: str) -> None:
    async with make_runner() as runner, runner.resume(run_id) as run:
        record = await run.wait()
    print(f"second process: {record.status}, {record.text}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        trio.run(resume, sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            trio.run(start)
