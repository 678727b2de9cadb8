"""OpenAIResponses and its connection: failures, retries, secrets, stops and a caller's client."""

import logging
import traceback

import openai
import pytest
import trio

from tests.models.openai.scripted import user
from tests.models.responses.scripted import scripted
from tests.support.servers.openai_chat import CUT, DONE, HANG, Reply, fails, serve, whole
from tests.support.servers.openai_responses import events, item, refuses, responds, says
from trioagent import (
    Agent,
    ContextOverflow,
    Image,
    MediaRefused,
    ModelError,
    ModelRequest,
    ModelSettings,
    Runner,
    Text,
)
from trioagent.openai import OpenAIResponses

OK = responds("ok")
BEGUN = list(events(says("Half")))[:-1]


def failed(code, message="It failed.", *output):
    return responds(*output, status="failed", error={"code": code, "message": message}, usage=None)


async def test_what_is_asked_again():
    async with scripted() as api:
        for first in [
            fails(429, headers={"retry-after-ms": "1"}),
            fails(503),
            failed("server_error"),
            failed("rate_limit_exceeded"),
            Reply({"type": "error", "code": "rate_limit_exceeded", "message": "Slow down."}),
            Reply({"type": "error", "error": {"type": "server_error", "message": "Oh."}}),
            Reply(b'error: {"code": 503, "message": "Loading."}\n\n', DONE),
            Reply(*events(), CUT),
            Reply(*events(), DONE),
        ]:
            assert (await api.ask(first, OK)).parts == [Text("ok")]
            assert (len(api.requests), api.emitted) == (2, [Text("ok")])
        assert "503" in str(await api.ask(fails(503)))
        assert len(api.requests) == 4


async def test_what_is_not():
    too_long = "Your input exceeds the context window of this model."
    sent_mail = item("mcp_call", "mcp", name="send_mail")
    cases = [
        (refuses(too_long, code="context_length_exceeded"), ContextOverflow, too_long),
        (failed("context_length_exceeded", too_long), ContextOverflow, too_long),
        (fails(413), ContextOverflow, "413"),
        (refuses("No.", status=429, code="insufficient_quota"), ModelError, "credit"),
        (fails(401), ModelError, "OPENAI_API_KEY"),
        (fails(404), ModelError, "model's name"),
        (whole("", status=307, headers={"location": "/else"}), ModelError, "redirects"),
        (whole("<title>Log in</title>"), ModelError, "Log in"),
        (whole({"choices": []}), ModelError, "not a response"),
        (failed("invalid_prompt"), ModelError, "content filter"),
        (Reply(*BEGUN, CUT), ModelError, "cut its reply off"),
        (Reply(*BEGUN), ModelError, "cut its reply off"),
        (Reply(*events(sent_mail), CUT), ModelError, "cut its reply off"),
    ]
    async with scripted() as api:
        for played, kind, words in cases:
            error = await api.ask(played, OK)
            assert (type(error), len(api.requests)) == (kind, 1)
            assert words in str(error)


async def test_refused_media():
    async with scripted() as api:
        for played in (refuses("Not a valid image.", param="input"), failed("invalid_image")):
            assert type(await api.ask(played, messages=[user(Image(b""))])) is MediaRefused
            assert type(await api.ask(played)) is ModelError


async def test_silence():
    async with scripted(idle_timeout=0.05) as api:
        assert "sent nothing for 0.05 s" in str(await api.ask(Reply(HANG)))


async def test_a_cancel_closes_the_socket():
    async with scripted() as api:
        for played in (Reply(HANG, status=None), Reply(HANG), Reply(*BEGUN, HANG)):
            count = len(api.server.requests)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(api.ask, played)
                request = await api.server.request(count)
                while len(played.steps) > 1 and not api.emitted:  # noqa: ASYNC110
                    await trio.sleep(0.001)
                nursery.cancel_scope.cancel()
            await request.client_closed.wait()
        await api.ask(OK)
        await api.ask(OK)
        assert api.server.connections == 4


async def test_no_secret_is_in_an_error_or_a_log(caplog):
    caplog.set_level(logging.DEBUG)
    mcp = {
        "type": "mcp",
        "require_approval": "never",
        "authorization": "SECRET-oauth",
        "headers": {"X-Key": "Token SECRET-tool"},
    }

    def echo(request):
        return f"{request.headers} {request.json['tools']} SECRET-tool"

    options = {"api_key": "SECRET-key", "headers": {"X-Own": "SECRET-own"}, "server_tools": [mcp]}
    settings = ModelSettings(extra_headers={"X-Agent": "SECRET-agent"})
    async with scripted(max_retries=1, **options) as api:
        error = await api.ask(lambda request: fails(500, echo(request)[-450:]), settings=settings)
        reply = await api.ask(lambda request: failed("other", echo(request), "A"))
    assert api.requests[0].json["tools"] == [mcp]
    assert api.requests[0].headers["x-own"] == "SECRET-own"
    assert (error.__cause__, error.__context__) == (None, None)
    assert "retrying" in caplog.text
    for text in ("".join(traceback.format_exception(error)), reply.finish_detail, caplog.text):
        assert "***" in text
        assert "SECRET" not in text


async def test_headers_that_expire(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for-another-server")
    tokens = iter(["old", "new"])
    async with scripted(api_key=None, headers=lambda: {"api-key": next(tokens)}) as api:
        await api.ask(fails(401), OK)
    assert [each.headers["api-key"] for each in api.requests] == ["old", "new"]
    assert not any("authorization" in each.headers for each in api.requests)


async def test_a_url_with_a_login_a_query_and_the_whole_path():
    async with serve(OK) as server:
        url = server.url.replace("//", "//me:SECRET@") + "/responses?version=1"
        async with Runner(Agent("a", model=OpenAIResponses("m", base_url=url))) as runner:
            assert (await runner.run("hi")).text == "ok"
    [request] = server.requests
    assert request.target == "/v1/responses?version=1"
    assert request.headers["authorization"] == "Basic bWU6U0VDUkVU"


async def test_a_callers_client_is_used_and_left_open():
    async def token():
        return "SECRET-token"

    def echo(request):
        return fails(503, request.headers["authorization"])

    async with serve(echo, OK) as server:
        async with openai.AsyncAzureOpenAI(
            azure_endpoint=server.url.removesuffix("/v1"),
            api_version="2025-04-01-preview",
            azure_ad_token_provider=token,
            default_headers={"X-Team": "a"},
        ) as client:
            model = OpenAIResponses("m", client=client, headers={"x-team": "b"}, max_retries=0)
            try:
                await model.generate(ModelRequest(messages=[user("hi")]), print)
            except ModelError as error:
                words = str(error)
            assert ("Bearer ***" in words, len(server.requests)) == (True, 1)
            async with Runner(Agent("a", model=model)) as runner:
                assert (await runner.run("hi")).text == "ok"
            assert not client.is_closed()
    request = server.requests[1]
    assert request.target == "/openai/responses?api-version=2025-04-01-preview"
    assert (request.headers["authorization"], request.headers["x-team"]) == (
        "Bearer SECRET-token",
        "b",
    )


async def test_the_words_of_a_clients_own_error_are_kept_only_if_they_hold_no_value():
    def whole_token():
        return {"token": "SECRET-token"}  # The SDK wants a string, and version 2 quotes this.

    def signed_out():
        raise RuntimeError("Sign in first.")

    async with serve(OK) as server:
        for provider, words in [(whole_token, "ValueError"), (signed_out, "Sign in first.")]:
            async with openai.AsyncAzureOpenAI(
                base_url=server.url, api_version="1", azure_ad_token_provider=provider
            ) as client:
                async with Runner(Agent("a", model=OpenAIResponses("m", client=client))) as runner:
                    with pytest.raises(ModelError, match=words):
                        await runner.run("hi", run_id="r")
                    assert "SECRET" not in repr(await runner.tree("r"))
