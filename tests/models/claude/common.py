"""What the tests of Claude share."""

from contextlib import aclosing

import pytest

from tests.support.servers.openai_chat import serve
from trioagent import ModelError, ModelMessage, ModelRequest, Text, UserMessage
from trioagent.anthropic import Claude

SEARCH = {"type": "web_search_20250305", "name": "web_search"}


def user(*parts):
    parts = tuple(Text(part) if isinstance(part, str) else part for part in parts)
    return UserMessage(run_id="r", author="user", parts=parts)


def said(*parts, **fields):
    return ModelMessage(run_id="r", author="a", parts=tuple(parts), **fields)


def connect(url, **options):
    return aclosing(Claude("m", base_url=url, **options))


async def ask(model, *messages, emit=lambda part: None, **fields):
    return await model.generate(ModelRequest(messages=messages or [user("hi")], **fields), emit)


async def exchange(*replies, messages=(), options=None, **fields):
    """Ask once, and return the reply and the bodies that were sent."""
    async with serve(*replies) as server, connect(server.url, **options or {}) as model:
        reply = await ask(model, *messages, **fields)
    return reply, [request.json for request in server.requests]


async def failure(*replies, messages=(), options=None, **fields):
    """Ask once, and return the error and the number of requests."""
    async with serve(*replies) as server, connect(server.url, **options or {}) as model:
        with pytest.raises(ModelError) as caught:
            await ask(model, *messages, **fields)
    assert str(caught.value).isprintable()
    return caught.value, len(server.requests)
