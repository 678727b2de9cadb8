"""trioagent, with its defaults but for the limit on model calls."""

import contextlib

from trioagent import Abort, Agent, ModelReply, Runner, Text, TextDelta, ToolCall, ToolResult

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
    async def run(name, on_start=None):
        async with runner.start(PROMPT, session=name) as started:
            if on_start:
                on_start(lambda: started.stop(Abort()))
            return (await started.wait()).text

    agent = Agent("bench", model=Scripted(script), tools=[script.echo])
    async with Runner(agent, store=path, max_model_calls=10_000) as runner:
        yield run


@contextlib.asynccontextmanager
async def open_stream(url):
    from trioagent import OpenAIChat

    async def stream(prompt):
        async with runner.start(prompt) as run:
            return [event.text async for event in run if isinstance(event, TextDelta)]

    model = OpenAIChat("bench", base_url=url, api_key="unused")
    async with Runner(Agent("bench", model=model)) as runner:
        yield stream
