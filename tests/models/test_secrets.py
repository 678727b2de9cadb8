"""No model's key follows a redirect, or reaches the log of the library that sends it."""

import logging
from contextlib import aclosing

import httpx2
import openai
import pytest

from tests.models.openai.scripted import user
from tests.support.servers.openai_chat import Reply, fails, serve
from trioagent import ModelError, ModelRequest, OpenAIChat
from trioagent.anthropic import Claude
from trioagent.openai import OpenAIResponses

KEY = "hunter2-hunter2"


async def ask(model, text="hi"):
    async with aclosing(model):
        await model.generate(ModelRequest(messages=[user(text)]), print)


@pytest.mark.parametrize("text", ["hi", "x" * 2**20], ids=["through create", "posted as bytes"])
async def test_a_callers_client_follows_no_redirect_for_us_and_still_does_for_its_owner(text):
    async with (
        serve(fails(400, "followed")) as other,
        serve(Reply(status=307, headers={"location": other.url})) as server,
        openai.AsyncOpenAI(base_url=server.url, api_key=KEY) as client,
    ):
        with pytest.raises(ModelError, match="redirects are not followed"):
            await ask(OpenAIResponses("m", client=client, headers={"api-key": KEY}), text)
        assert not other.requests
        with pytest.raises(openai.BadRequestError, match="followed"):
            await client.responses.create(model="m", input="hi")


@pytest.mark.parametrize("kind", [OpenAIChat, OpenAIResponses, Claude])
async def test_a_key_in_the_url_is_sent_and_not_logged(kind, caplog):
    caplog.set_level(logging.INFO)
    async with serve(fails(400, "bad temperature")) as server:
        with pytest.raises(ModelError, match="bad temperature"):
            await ask(kind("m", base_url=f"{server.url}?key={KEY}/+x", api_key=""))
        assert KEY in server.requests[0].target
        assert "HTTP Request" in caplog.text
        assert KEY not in caplog.text
        # The program's own requests are logged as ever.
        async with httpx2.AsyncClient(verify=False) as client:
            await client.post(f"{server.url}?key={KEY}/+x", json={})
        assert KEY in caplog.text


async def test_a_key_in_the_query_of_a_callers_client_is_not_logged(caplog):
    caplog.set_level(logging.INFO)
    async with (
        serve(fails(400, "bad temperature")) as server,
        openai.AsyncOpenAI(base_url=server.url, api_key="k", default_query={"key": KEY}) as client,
    ):
        with pytest.raises(ModelError, match="bad temperature"):
            await ask(OpenAIResponses("m", client=client))
    assert "/responses?*** " in caplog.text
    assert KEY not in caplog.text


async def test_a_cookie_of_the_server_is_sent_back():
    refusal = Reply(status=400, headers={"set-cookie": "node=7"})
    async with serve(refusal) as server, aclosing(OpenAIChat("m", base_url=server.url)) as model:
        for _ in range(2):
            with pytest.raises(ModelError):
                await model.generate(ModelRequest(messages=[user("hi")]), print)
    assert server.requests[-1].headers["cookie"] == "node=7"
