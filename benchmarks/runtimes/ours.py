"""trioagent, with its defaults but for the limit on model calls."""

import contextlib

from trioagent import Agent, ModelReply, Runner, Text, TextDelta, ToolCall, ToolResult

from ._script import ANSWER, PROMPT


class Scripted:
    def __init__(self, script):
        self.script = script

    async def generate(self, request, emit):
        last = request.messages[-1]
        n = await self.script.next_call(last.value if isinstance(last, ToolResult) else last.text)
        return ModelReply([Text(ANSWER) if n is None else ToolCall(name="echo", args={"n": n})])


@contextlib.asynccontextmanager
async def open_agent(script, path):
    async def run(name):
        return (await runner.run(PROMPT, session=name)).text

    agent = Agent("bench", model=Scripted(script), tools=[script.echo])
    async with Runner(agent, store=path, max_model_calls=10_000) as runner:
        yield run


def open_client(script, url):
    from trioagent import OpenAIChat

    return open_with_model(script, OpenAIChat("bench", base_url=url, api_key="unused"))


@contextlib.asynccontextmanager
async def open_with_model(script, model):
    async def stream(prompt):
        async with runner.start(prompt) as run:
            pieces = [event.text async for event in run if isinstance(event, TextDelta)]
            record = await run.wait()
        assert record.status == "completed", record
        return pieces

    async with Runner(Agent("bench", model=model, tools=script.tools)) as runner:
        yield stream
