"""DBOS, which has no agent: a hand-written loop is a workflow, and each call in it is a step.

It has no store in memory. Where the others use memory, it has a SQLite file that is not synced.
"""

import asyncio
import contextlib
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import sqlalchemy
from dbos import DBOS, DBOSPortableJSONSerializer

from . import _disk
from ._by_hand import answer, ask, schemas_of
from ._script import ANSWER, PROMPT


@contextlib.asynccontextmanager
async def _launched(path):
    def stop_syncing(connection, record):
        connection.execute("PRAGMA synchronous = OFF")

    with contextlib.ExitStack() as stack:
        if path is None:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "unsynced.db")
            sqlalchemy.event.listen(sqlalchemy.Engine, "connect", stop_syncing)
            stack.callback(sqlalchemy.event.remove, sqlalchemy.Engine, "connect", stop_syncing)
        stack.enter_context(_disk.kept_in_wal(path))
        url = f"sqlite:///{path}"
        config = {"name": "bench", "system_database_url": url, "log_level": "ERROR"}
        # The rig can read committed results in JSON, and not in the default of encoded pickles.
        DBOS(config={**config, "serializer": DBOSPortableJSONSerializer()})
        DBOS.launch()
        try:
            yield
        finally:
            DBOS.destroy(destroy_registry=True)
            # DBOS has made its own threads the loop's default, and has now shut them down.
            asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor())


@contextlib.asynccontextmanager
async def open_agent(script, path):
    @DBOS.step()
    async def model(last):
        return await script.next_call(last)

    @DBOS.step()
    async def echo(n):
        return await script.echo(n)

    @DBOS.workflow()
    async def run(name):
        last = PROMPT
        while (n := await model(last)) is not None:
            last = await echo(n)
        return ANSWER

    async with _launched(path):
        yield run


@contextlib.asynccontextmanager
async def open_client(script, url):
    from openai import AsyncOpenAI

    # The text goes straight to the reader, as a durable stream would cost a write for each chunk.
    pieces, schemas = [], schemas_of(script.tools)

    @DBOS.step()
    async def model(messages):
        return await ask(client, messages, schemas, pieces.append)

    @DBOS.step()
    async def echo(call):
        return await answer(call, script.echo)

    @DBOS.workflow()
    async def run(prompt):
        messages = [{"role": "user", "content": prompt}]
        while "tool_calls" in (reply := await model(messages)):
            messages += [reply, *[await echo(call) for call in reply["tool_calls"]]]

    async def stream(prompt):
        pieces.clear()
        await run(prompt)
        return pieces

    async with AsyncOpenAI(base_url=url, api_key="unused") as client, _launched(None):
        yield stream
