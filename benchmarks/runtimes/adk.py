"""Google's ADK: an `LlmAgent` under a `Runner`."""

import contextlib

from google.adk.agents import LlmAgent
from google.adk.agents.run_config import RunConfig, StreamingMode
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_response import LlmResponse
from google.adk.runners import Runner
from google.adk.sessions import InMemorySessionService
from google.adk.tools import FunctionTool
from google.genai import types

from . import _disk
from ._script import ANSWER, PROMPT


class Scripted(BaseLlm):
    script: object

    async def generate_content_async(self, llm_request, stream=False):
        last = llm_request.contents[-1].parts[0]
        n = await self.script.next_call(last.text or last.function_response.response["result"])
        if n is None:
            part = types.Part(text=ANSWER)
        else:
            part = types.Part(function_call=types.FunctionCall(name="echo", args={"n": n}))
        yield LlmResponse(
            content=types.Content(role="model", parts=[part]),
            # Without it, ADK logs a warning for each reply.
            usage_metadata=types.GenerateContentResponseUsageMetadata(
                prompt_token_count=1, candidates_token_count=1, total_token_count=2
            ),
        )


async def _start(runner, name, text, **options):
    session = await runner.session_service.create_session(
        app_name="bench", user_id="user", session_id=name
    )
    message = types.Content(role="user", parts=[types.Part(text=text)])
    return runner.run_async(user_id="user", session_id=session.id, new_message=message, **options)


@contextlib.asynccontextmanager
async def open_agent(script, path):
    async def run(name):
        async for event in await _start(runner, name, PROMPT, run_config=config):
            content = event.content
        return content and content.parts[0].text

    config = RunConfig(max_llm_calls=10_000)
    model = Scripted(model="bench", script=script)
    agent = LlmAgent(name="bench", model=model, tools=[FunctionTool(script.echo)])
    with contextlib.ExitStack() as stack:
        sessions = InMemorySessionService()
        if path:
            from google.adk.sessions.sqlite_session_service import SqliteSessionService

            stack.enter_context(_disk.kept_in_wal(path))
            sessions = SqliteSessionService(str(path))
        async with Runner(app_name="bench", agent=agent, session_service=sessions) as runner:
            yield run


@contextlib.asynccontextmanager
async def open_client(script, url):
    from google.adk.integrations.openai import OpenAILlm
    from openai import AsyncOpenAI

    async def stream(prompt):
        events = await _start(runner, None, prompt, run_config=config)
        return [event.content.parts[0].text or "" async for event in events if event.partial]

    config = RunConfig(streaming_mode=StreamingMode.SSE)
    async with AsyncOpenAI(base_url=url, api_key="unused") as client:
        model = OpenAILlm(model="bench", client=client)
        agent = LlmAgent(name="bench", model=model, tools=list(map(FunctionTool, script.tools)))
        sessions = InMemorySessionService()
        async with Runner(app_name="bench", agent=agent, session_service=sessions) as runner:
            yield stream
