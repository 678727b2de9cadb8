"""Pydantic AI. In memory it has no store: the run keeps its own messages."""

import contextlib

from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart, UsageLimits
from pydantic_ai.models import Model

from . import NoFigure
from ._script import ANSWER, PROMPT


class Scripted(Model):
    """Not a `FunctionModel`, which goes over the whole history at each call."""

    model_name = "bench"
    system = "scripted"

    def __init__(self, script):
        super().__init__()
        self.script = script

    async def request(self, messages, model_settings, model_request_parameters):
        n = await self.script.next_call(messages[-1].parts[-1].content)
        part = TextPart(ANSWER) if n is None else ToolCallPart("echo", {"n": n}, f"call-{n}")
        return ModelResponse(parts=[part])


@contextlib.asynccontextmanager
async def open_agent(script, path):
    async def run(name):
        return (await agent.run(PROMPT, usage_limits=limits)).output

    if path:
        # pydantic-ai-harness, a package apart, has one.
        raise NoFigure("no SQLite store in its core")
    limits = UsageLimits(request_limit=None)
    async with Agent(Scripted(script), name="bench", tools=[script.echo]) as agent:
        yield run


@contextlib.asynccontextmanager
async def open_client(script, url):
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async def stream(prompt):
        pieces = []
        async with agent.iter(prompt, usage_limits=UsageLimits(request_limit=None)) as run:
            async for node in run:
                if agent.is_model_request_node(node):
                    async with node.stream(run.ctx) as reply:
                        pieces += [
                            text async for text in reply.stream_text(delta=True, debounce_by=None)
                        ]
        return pieces

    model = OpenAIChatModel("bench", provider=OpenAIProvider(base_url=url, api_key="unused"))
    async with Agent(model, name="bench", tools=script.tools) as agent:
        yield stream
