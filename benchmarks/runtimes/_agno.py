"""What the two Agno adapters share. They differ only in when a run is stored."""

import contextlib
import dataclasses

from agno.agent import Agent
from agno.models.base import Model
from agno.models.response import ModelResponse
from agno.run.agent import RunContentEvent
from agno.tools import tool

from ._script import ANSWER, PROMPT


@dataclasses.dataclass
class Scripted(Model):
    id: str = "bench"
    script: object = None

    async def ainvoke(self, messages, **options):
        n = await self.script.next_call(messages[-1].content)
        if n is None:
            return ModelResponse(role="assistant", content=ANSWER)
        function = {"name": "echo", "arguments": f'{{"n": {n}}}'}
        call = {"id": f"call-{n}", "type": "function", "function": function}
        return ModelResponse(role="assistant", tool_calls=[call])

    # Agno declares these abstract, and an async run that does not stream calls none of them.
    invoke = invoke_stream = ainvoke_stream = None
    _parse_provider_response = _parse_provider_response_delta = None


@contextlib.contextmanager
def _open_db(path, checkpoint):
    if path:
        # This blocks the event loop as it writes, but it is faster than `AsyncSqliteDb`.
        from agno.db.sqlite import SqliteDb

        with contextlib.closing(SqliteDb(db_file=str(path))) as db:
            yield db
    elif checkpoint:
        from agno.db.in_memory import InMemoryDb

        yield InMemoryDb()
    else:
        yield None


def _agent(model, tools, db, checkpoint):
    tools = list(map(tool, tools))
    return Agent(model=model, tools=tools, db=db, checkpoint=checkpoint, telemetry=False)


@contextlib.asynccontextmanager
async def open_agent(script, path, *, checkpoint=None):
    async def run(name):
        return (await agent.arun(PROMPT, session_id=name)).content

    with _open_db(path, checkpoint) as db:
        agent = _agent(Scripted(script=script), [script.echo], db, checkpoint)
        yield run


@contextlib.asynccontextmanager
async def open_client(script, url, *, checkpoint=None):
    from agno.models.openai import OpenAIChat
    from openai import AsyncOpenAI

    async def stream(prompt):
        events = agent.arun(prompt, stream=True)
        return [each.content or "" async for each in events if isinstance(each, RunContentEvent)]

    async with AsyncOpenAI(base_url=url, api_key="unused") as client:
        with _open_db(None, checkpoint) as db:
            model = OpenAIChat(id="bench", async_client=client)
            agent = _agent(model, script.tools, db, checkpoint)
            yield stream
