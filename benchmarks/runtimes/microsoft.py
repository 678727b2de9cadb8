"""Microsoft's Agent Framework: an `Agent` with no session, which is its cheapest."""

import contextlib

from agent_framework import (
    Agent,
    BaseChatClient,
    ChatResponse,
    Content,
    FunctionInvocationLayer,
    Message,
    tool,
)

from . import NoFigure
from ._script import ANSWER, PROMPT

LIMITS = {"max_iterations": 10_000}


class Scripted(FunctionInvocationLayer, BaseChatClient):
    def __init__(self, script):
        super().__init__(function_invocation_configuration=LIMITS)
        self.script = script

    async def _inner_get_response(self, *, messages, **options):
        last = messages[-1].contents[-1]
        n = await self.script.next_call(last.text or last.result)
        if n is None:
            content = Content.from_text(ANSWER)
        else:
            content = Content.from_function_call(f"call-{n}", "echo", arguments={"n": n})
        return ChatResponse(messages=[Message("assistant", [content])])


@contextlib.asynccontextmanager
async def open_agent(script, path):
    async def run(name):
        return (await agent.run(PROMPT)).text

    if path:
        # It keeps histories and checkpoints in plain files, or in services such as Redis.
        raise NoFigure("no SQLite store in its core")
    agent = Agent(Scripted(script), tools=[tool(script.echo)])
    yield run


@contextlib.asynccontextmanager
async def open_client(script, url):
    from agent_framework.openai import OpenAIChatCompletionClient
    from openai import AsyncOpenAI

    async def stream(prompt):
        return [update.text async for update in agent.run(prompt, stream=True)]

    async with AsyncOpenAI(base_url=url, api_key="unused") as client:
        model = OpenAIChatCompletionClient(
            "bench", async_client=client, function_invocation_configuration=LIMITS
        )
        agent = Agent(model, tools=list(map(tool, script.tools)))
        yield stream
