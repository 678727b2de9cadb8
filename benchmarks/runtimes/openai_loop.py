"""A hand-written loop on the `openai` package. It stores nothing, and checks no arguments."""

import contextlib

from openai import AsyncOpenAI

from ._by_hand import answer, ask, schemas_of


@contextlib.asynccontextmanager
async def open_client(script, url):
    async def stream(prompt):
        messages, pieces = [{"role": "user", "content": prompt}], []
        while True:
            messages.append(reply := await ask(client, messages, schemas, pieces.append))
            if "tool_calls" not in reply:
                return pieces
            messages += [await answer(call, script.echo) for call in reply["tool_calls"]]

    schemas = schemas_of(script.tools)
    async with AsyncOpenAI(base_url=url, api_key="unused") as client:
        yield stream
