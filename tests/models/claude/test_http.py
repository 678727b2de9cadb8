"""Claude's connections, clients, stops, retries and secrets."""

import base64
import gc
import json
import logging
import socket
import struct
import subprocess
import sys
import traceback
import zlib
from contextlib import aclosing

import anthropic
import pytest
import trio

from tests.models.claude.common import ask, connect, failure
from tests.support.servers.anthropic_messages import delta, event, fails, says, start
from tests.support.servers.openai_chat import CUT, HANG, Reply, serve, whole
from trioagent import ContextOverflow, ModelError, ModelSettings, Text
from trioagent.anthropic import Claude

KEY = "sk-ant-test/0123456789"
HELLO = says("Hello.")


async def test_the_server_and_key_come_from_the_environment(monkeypatch):
    async with serve(HELLO) as server:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url.removesuffix("/v1"))
        monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
        for options in ({}, {"api_key": ""}, {"headers": {"X-Api-Key": "the gateway's"}}):
            async with aclosing(Claude("m", **options)) as model:
                await ask(model)
    assert {request.target for request in server.requests} == {"/v1/messages"}
    assert [KEY in str(request.headers) for request in server.requests] == [True, False, False]
    assert "authorization" not in server.requests[1].headers


async def test_anthropics_own_server_needs_a_key(monkeypatch):
    async with serve(HELLO) as server:
        url = server.url.removesuffix("/v1")
        monkeypatch.setattr("trioagent.anthropic._api.DEFAULT_BASE_URL", url)
        with pytest.raises(ModelError, match=r"no API key .* set ANTHROPIC_API_KEY"):
            await ask(Claude("m"))


async def test_a_token_that_has_expired_is_fetched_again():
    tokens = iter(["old", "new"])
    async with serve(fails(401, "expired", "authentication_error"), HELLO) as server:
        async with connect(server.url, headers=lambda: {"X-Token": next(tokens)}) as model:
            await ask(model, settings=ModelSettings(extra_headers={"Anthropic-Beta": "b"}))
    sent = [(each.headers["x-token"], each.headers["anthropic-beta"]) for each in server.requests]
    assert sent == [("old", "b"), ("new", "b")]


async def test_a_connection_is_used_again_and_the_model_outlives_aclose():
    async with serve(HELLO) as server, connect(server.url) as model:
        await ask(model)
        await ask(model)
        assert server.connections == 1
        await model.aclose()
        await server.requests[0].client_closed.wait()
        assert (await ask(model)).parts == [Text("Hello.")]


@pytest.mark.parametrize("when", ["before the headers", "in silence", "in emit"])
async def test_a_cancel_closes_the_socket(when):
    piece = delta(0, "text_delta", text="Hi")
    reply = Reply(HANG, status=None) if when == "before the headers" else Reply(piece, HANG)
    seen = trio.Event()
    async with serve(reply) as server, connect(server.url) as model:
        async with trio.open_nursery() as nursery:
            emit = nursery.cancel_scope.cancel if when == "in emit" else seen.set
            nursery.start_soon(lambda: ask(model, emit=lambda part: emit()))
            await (server.request() if when == "before the headers" else seen.wait())
            nursery.cancel_scope.cancel()
        with trio.fail_after(30):
            await server.requests[0].client_closed.wait()


async def test_a_flood_lets_a_cancel_in():
    pieces = []
    flood = Reply(delta(0, "text_delta", text="x") * 20_000, HANG)
    async with serve(flood) as server, connect(server.url) as model:
        with trio.CancelScope() as scope:
            await ask(model, emit=lambda part: (pieces.append(part), scope.cancel()))
    assert 0 < len(pieces) < 200


async def test_an_error_in_a_stream_closes_the_socket_and_leaves_no_generator():
    error = event("error", error={"type": "invalid_request_error", "message": "no"})
    async with serve(Reply(start(), error, HANG)) as server, connect(server.url) as model:
        with pytest.raises(ModelError, match=r"reported an error \(no\)"):
            await ask(model)
        gc.collect(1)
        with trio.fail_after(30):
            await server.requests[0].client_closed.wait()


SPEND_CAP = "You have reached your API usage limits."


@pytest.mark.parametrize(
    ("reply", "words", "requests"),
    [
        (fails(529, "Overloaded", "overloaded_error"), "529 (Overloaded)", 3),
        (fails(429, "Slow", "rate_limit_error", {"retry-after": "90"}), "again in 90 s", 1),
        (fails(429, SPEND_CAP, "rate_limit_error"), "credit", 1),
        (fails(400, "Your credit balance is too low"), "credit", 1),
        (fails(401, "no key", "authentication_error"), "set ANTHROPIC_API_KEY", 1),
        (fails(404, "model: m", "not_found_error"), "check the model's name", 1),
        (whole("", status=307, headers={"location": "/elsewhere"}), "not followed", 1),
        (whole("<title>Sign in</title>"), "not a message of Anthropic's API", 1),
        (Reply(b'error: {"message": "no slot"}\n\ndata: [DONE]\n\n'), "no slot", 1),
        (Reply(start()), "cut its reply off", 3),
        (Reply(CUT, status=None), "cut its reply off", 3),
    ],
)
async def test_a_failure_names_its_cause(reply, words, requests):
    error, count = await failure(reply, options={"max_retries": 2})
    assert words in str(error)
    assert (type(error), count) == (ModelError, requests)


@pytest.mark.parametrize(
    "reply",
    [
        fails(400, "prompt is too long: 210000 tokens > 200000 maximum"),
        fails(400, "input length and `max_tokens` exceed context limit: 190000 + 32000 > 200000"),
        fails(413, "Request exceeds the maximum size", "request_too_large"),
    ],
)
async def test_an_overflow(reply):
    error, count = await failure(reply)
    assert (type(error), count) == (ContextOverflow, 1)


async def test_a_silent_server_and_one_that_is_not_there():
    error, _ = await failure(Reply(start(), HANG), options={"idle_timeout": 0.02})
    assert "sent nothing for 0.02 s" in str(error)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        async with connect(f"http://127.0.0.1:{unused.getsockname()[1]}") as model:
            with pytest.raises(ModelError, match=r"refused.*ANTHROPIC_BASE_URL"):
                await ask(model)


@pytest.mark.parametrize("way", ["key", "url", "client"])
@pytest.mark.parametrize("status", [200, 500])
async def test_no_secret_is_in_an_error_or_a_log(way, status, caplog):
    caplog.set_level(logging.DEBUG, "trioagent")
    if way == "key":  # The SDK logs a URL's query, and its client for Foundry other headers.
        caplog.set_level(logging.DEBUG, "anthropic")

    def echo(request):
        seen = [request.target, *map(request.headers.get, ["authorization", "x-tenant"])]
        seen += request.json["mcp_servers"]
        return whole({"error": {"type": "api_error", "message": str(seen)}}, status=status)

    async with serve(echo) as server:
        client = anthropic.AsyncAnthropicFoundry(
            base_url=server.url, azure_ad_token_provider=lambda: KEY
        )
        url = server.url.replace("//", "//me:p0123456789@") + "?key=q0123456789"
        options = {
            "key": {"base_url": server.url, "api_key": KEY},
            "url": {"base_url": url},
            "client": {"client": client},
        }[way]
        mcp_server = {
            "url": "https://a.example/u-0123456789",
            "authorization_token": "m-0123456789",
        }
        options["headers"] = {"x-tenant": "t-0123456789"}
        options["extra_body"] = {"mcp_servers": [mcp_server]}
        async with client, aclosing(Claude("m", max_retries=1, **options)) as model:
            with pytest.raises(ModelError) as caught:
                await ask(model)
    assert str(server.requests[0]).count("0123456789") == 4
    assert caught.value.__context__ is None
    everything = "".join([*traceback.format_exception(caught.value), caplog.text, repr(model)])
    assert "***" in caplog.text
    assert "0123456789" not in everything
    assert base64.b64encode(b"me:p0123456789").decode() not in everything


def aws_frame(data):
    """Wrap one event as Bedrock does."""
    payload = json.dumps({"bytes": base64.b64encode(data).decode()}).encode()
    headers = b"".join(
        struct.pack(f">B{len(name)}sBH{len(value)}s", len(name), name, 7, len(value), value)
        for name, value in [(b":event-type", b"chunk"), (b":message-type", b"event")]
    )
    head = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    frame = head + struct.pack(">I", zlib.crc32(head)) + headers + payload
    return frame + struct.pack(">I", zlib.crc32(frame))


CLIENTS = {
    "AsyncAnthropic": ({"api_key": KEY}, "/v1/messages"),
    "AsyncAnthropicFoundry": ({"api_key": KEY}, "/v1/messages"),
    "AsyncAnthropicVertex": (
        {"access_token": KEY, "project_id": "p", "region": "r"},
        "/projects/p/locations/r/publishers/anthropic/models/m:streamRawPredict",
    ),
    "AsyncAnthropicBedrock": (
        {"aws_access_key": "AKIATEST", "aws_secret_key": KEY, "aws_region": "us-east-1"},
        "/model/m/invoke-with-response-stream",
    ),
}


@pytest.mark.parametrize(
    "name", [*list(CLIENTS)[:-1], pytest.param("AsyncAnthropicBedrock", marks=pytest.mark.slow)]
)
async def test_a_callers_client_is_used_cancelled_and_never_closed(name, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    (credentials, target), [stream] = CLIENTS[name], HELLO.steps
    events = [each + b"\n\n" for each in stream.split(b"\n\n")[:-1]]
    if "Bedrock" in name:
        events = [aws_frame(each.partition(b"data: ")[2]) for each in events]
    moved = Reply(status=307, headers={"location": "/elsewhere"})
    script = (fails(503, "busy"), Reply(*events), Reply(*events[:4], HANG), moved, fails(400, "no"))
    async with serve(*script) as server:
        url = server.url.removesuffix("/v1")
        async with getattr(anthropic, name)(base_url=url, **credentials) as client:
            async with aclosing(Claude("m", client=client, max_retries=0)) as model:
                with pytest.raises(ModelError, match="busy"):
                    await ask(model)
                assert (await ask(model)).parts == [Text("Hello.")]
                with trio.CancelScope() as scope:
                    await ask(model, emit=lambda part: scope.cancel())
                with trio.fail_after(30):
                    await server.requests[2].client_closed.wait()
                with pytest.raises(ModelError, match="redirects are not followed"):
                    await ask(model)
            assert not client.is_closed()
            with pytest.raises(ValueError, match="give the base URL and the key to the client"):
                Claude("m", client=client, api_key=KEY)
    assert [request.target for request in server.requests] == [target] * 4


@pytest.mark.slow
def test_the_sdk_is_loaded_late_and_its_absence_is_one_line():
    program = (
        "import sys, trioagent.anthropic as a; a.Claude('m')\n"
        "assert 'anthropic' not in sys.modules\n"
        "del sys.modules['trioagent.anthropic']; sys.modules['anthropic'] = None\n"
        "import trioagent.anthropic"
    )
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert errors.endswith("needs the anthropic extra: pip install 'trioagent[anthropic]'\n")
