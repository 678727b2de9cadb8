"""The headers that an OpenAIChat has of its own."""

import itertools
import logging
import threading
import traceback

import pytest
import trio

from tests.support.servers.openai_chat import fails, serve
from trioagent import Agent, ModelError, ModelSettings, OpenAIChat, Runner, Text

from .scripted import scripted


async def test_a_key_in_headers_goes_to_its_own_server_alone(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for-another-server")
    async with serve(fails(404)) as azure, serve("ok") as other:
        model = OpenAIChat("m", base_url=azure.url, headers={"API-Key": "secret", "X-Team": "a"})
        fallback = OpenAIChat("m", base_url=other.url)
        settings = ModelSettings(extra_headers={"x-team": "b"})
        async with Runner(Agent("a", model=model, fallback=fallback, settings=settings)) as runner:
            assert (await runner.run("hi")).text == "ok"
    sent = [
        [server.requests[0].headers.get(name) for name in ("api-key", "authorization", "x-team")]
        for server in (azure, other)
    ]
    assert sent == [["secret", None, "b"], [None, "Bearer for-another-server", "b"]]


@pytest.mark.parametrize("kind", ["sync", "async", "awaitable"])
async def test_a_function_gives_each_attempt_a_new_token(kind, caplog):
    numbers, threads = itertools.count(), set()

    def make():
        threads.add(threading.current_thread())
        return {"Authorization": f"Bearer tok{next(numbers)}"}

    async def make_async():
        return make()

    def expired(request):
        return fails(401, f"{request.headers['authorization']} has expired")

    caplog.set_level(logging.DEBUG, "trioagent")
    headers = {"sync": make, "async": make_async, "awaitable": lambda: make_async()}[kind]
    async with scripted(headers=headers, api_key="unused") as chat:
        assert (await chat.ask(expired, "ok")).parts == [Text("ok")]
        assert [r.headers["authorization"] for r in chat.requests] == ["Bearer tok0", "Bearer tok1"]
        error = await chat.ask(expired)
    assert len(chat.requests) == 2
    assert "(Bearer *** has expired): check headers" in str(error)
    assert "tok0" not in caplog.text
    assert (threading.current_thread() in threads) == (kind != "sync")


def broken():
    raise KeyError("hunter" + "2")


@pytest.mark.parametrize(
    ("headers", "words"),
    [
        (broken, "raised KeyError"),
        (lambda: "hunter2", "headers must be a dict, not str"),
        (lambda: {"api-key": "hunter2\r\nx: y"}, "api-key must be one line"),
        (trio.sleep_forever, "has not returned in 300 s"),
    ],
)
async def test_a_function_that_fails_is_named_without_its_secret(headers, words, mock_clock):
    if headers is trio.sleep_forever:
        mock_clock.autojump_threshold = 0
    async with scripted(headers=headers) as chat:
        error = await chat.ask("ok")
    assert (type(error), chat.requests) == (ModelError, [])
    assert words in str(error)
    assert "hunter2" not in "".join(traceback.format_exception(error))


@pytest.mark.parametrize("headers", ["hunter2", {"a b": "hunter2"}, {"a": "hunter2\n"}])
def test_bad_headers_are_refused_at_once(headers):
    with pytest.raises((TypeError, ValueError), match=r"\bheaders?\b") as caught:
        OpenAIChat("m", headers=headers)
    assert "hunter2" not in str(caught.value)
