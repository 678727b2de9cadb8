"""OpenAI's Agents SDK. In memory it has no session, which is its cheapest way to keep a history."""

import contextlib

from agents import (
    Agent,
    Model,
    ModelResponse,
    OpenAIChatCompletionsModel,
    RunConfig,
    Runner,
    SQLiteSession,
    Usage,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI
from openai.types.responses import (
    ResponseFunctionToolCall,
    ResponseOutputMessage,
    ResponseOutputText,
)

from . import _disk
from ._script import ANSWER, PROMPT

set_tracing_disabled(True)


class Scripted(Model):
    def __init__(self, script):
        self.script = script

    async def get_response(self, system_instructions, input, *args, **options):
        n = await self.script.next_call(input[-1].get("output") or input[-1]["content"])
        if n is None:
            text = ResponseOutputText(type="output_text", text=ANSWER, annotations=[])
            item = ResponseOutputMessage(
                type="message", id="answer", role="assistant", status="completed", content=[text]
            )
        else:
            item = ResponseFunctionToolCall(
                type="function_call", call_id=f"call-{n}", name="echo", arguments=f'{{"n": {n}}}'
            )
        return ModelResponse(output=[item], usage=Usage(), response_id=None)

    def stream_response(self, *args, **options):
        raise NotImplementedError


@contextlib.asynccontextmanager
async def open_agent(script, path):
    async def run(name):
        session = SQLiteSession(name, path) if path else None
        try:
            # Runs that share one Agent object are slower side by side.
            result = await Runner.run(
                agent.clone(), PROMPT, session=session, max_turns=10_000, run_config=config
            )
        finally:
            if session is not None:
                session.close()
        return result.final_output

    config = RunConfig(tracing_disabled=True)
    agent = Agent("bench", model=Scripted(script), tools=[function_tool(script.echo)])
    with _disk.kept_in_wal(path) if path else contextlib.nullcontext():
        yield run


@contextlib.asynccontextmanager
async def open_client(script, url):
    async def stream(prompt):
        result = Runner.run_streamed(agent.clone(), prompt, max_turns=10_000)
        return [
            event.data.delta
            async for event in result.stream_events()
            if event.type == "raw_response_event"
            and event.data.type == "response.output_text.delta"
        ]

    async with AsyncOpenAI(base_url=url, api_key="unused") as client:
        model = OpenAIChatCompletionsModel("bench", client)
        agent = Agent("bench", model=model, tools=list(map(function_tool, script.tools)))
        yield stream
