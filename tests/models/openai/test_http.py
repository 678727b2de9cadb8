"""OpenAIChat's connections, stops, retries and errors."""

import base64
import email.utils
import gc
import logging
import math
import socket
import subprocess
import sys
import time
import traceback
from contextlib import aclosing

import pytest
import trio
import trio.testing

from tests.support.servers.openai_chat import (
    CUT,
    DONE,
    HANG,
    Reply,
    delta,
    fails,
    fragment,
    serve,
    serve_in_thread,
    whole,
)
from trioagent import ModelError, ModelRequest, OpenAIChat, Text, UserMessage
from trioagent.models.openai_chat import _http
from trioagent.models.wire import _endpoint

KEY = "sk-test/0123456789"
REQUEST = ModelRequest(messages=[UserMessage(run_id="r", author="user", parts=(Text("hi"),))])


@pytest.fixture(autouse=True)
def _isolate(monkeypatch):
    monkeypatch.setattr(_endpoint, "DEFAULT_BASE_URL", "no default in tests")


def connect(url, **options):
    return aclosing(OpenAIChat("m", base_url=url, **options))


async def ask(model, emit=lambda part: None):
    return (await model.generate(REQUEST, emit)).parts


async def error_from(url, **options):
    async with connect(url, **options) as model:
        with pytest.raises(ModelError) as caught:
            await ask(model)
    assert str(caught.value).isprintable()
    return caught.value


async def pass_time(mock_clock, step):
    while True:
        await trio.testing.wait_all_tasks_blocked(0.005)
        mock_clock.jump(step)


SILENCES = {
    "before the headers": Reply(HANG, status=None),
    "before the first event": Reply(HANG),
    "in the middle": Reply(delta("a"), HANG),
    "in an error's body": Reply(b"{", HANG, status=500),
}


@pytest.mark.parametrize("script", SILENCES.values(), ids=SILENCES)
async def test_a_cancel_closes_the_socket_of_a_silent_server(script, mock_clock):
    async with serve(script, "ok") as server, connect(server.url) as model:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ask, model)
            request = await server.request()
            await trio.testing.wait_all_tasks_blocked(0.005)
            nursery.cancel_scope.cancel()
        await request.client_closed.wait()
        assert len(server.requests) == 1
        assert await ask(model) == [Text("ok")]


async def test_an_exception_from_emit_passes_through_and_closes_the_socket():
    def emit(part):
        raise LookupError

    async with serve(Reply(delta("a"), HANG)) as server, connect(server.url) as model:
        with pytest.raises(LookupError):
            await ask(model, emit)
        await server.requests[0].client_closed.wait()
    gc.collect()  # An abandoned generator would warn here.


@pytest.mark.parametrize("marker", [DONE, delta(finish="stop")], ids=["done", "reason"])
async def test_a_body_held_open_after_the_end_is_left(marker, monkeypatch):
    monkeypatch.setattr(_http, "TRAILER_WAIT", 0.01)

    async def chatter():
        await trio.sleep(0.001)

    script = Reply(delta("a"), marker, *[chatter, {"choices": []}] * 10**5, HANG)
    async with serve(script) as server, connect(server.url, idle_timeout=math.inf) as model:
        assert await ask(model) == [Text("a")]
        await server.requests[0].client_closed.wait()


async def test_comments_do_not_reset_the_idle_timeout(mock_clock):
    async def wait():
        await trio.testing.wait_all_tasks_blocked(0.005)
        mock_clock.jump(4)

    async with serve(Reply(*[b": ping\n\n", wait] * 20, delta("a"), DONE)) as server:
        error = await error_from(server.url, idle_timeout=10)
        await server.requests[0].client_closed.wait()
    assert "sent nothing for 10 s" in str(error)
    assert "idle_timeout" in str(error)
    assert len(server.requests) == 1


async def test_events_reset_the_idle_timeout(mock_clock):
    seen = trio.Semaphore(0)

    async def wait():
        await seen.acquire()
        mock_clock.jump(9)

    script = Reply(*[delta("a"), wait] * 3, DONE)
    async with serve(script) as server, connect(server.url, idle_timeout=10) as model:
        assert await ask(model, lambda part: seen.release()) == [Text("aaa")]


async def test_a_connection_is_used_again_until_aclose(mock_clock):
    async with serve("ok") as server, connect(server.url) as model:
        await ask(model)
        await ask(model)
        assert server.connections == 1
        with trio.CancelScope() as scope:
            scope.cancel()
            await model.aclose()
        await server.requests[0].client_closed.wait()
        assert await ask(model) == [Text("ok")]
        assert server.connections == 2


def test_a_model_outlives_a_trio_run():
    async def main():
        async with aclosing(model):
            return await ask(model)

    with serve_in_thread("one", "two") as server:
        model = OpenAIChat("m", base_url=server.url)
        assert [trio.run(main), trio.run(main)] == [[Text("one")], [Text("two")]]


async def test_requests_do_not_queue_for_a_connection():
    everyone = trio.Event()
    async with serve(Reply(everyone, DONE)) as server, connect(server.url) as model:
        async with trio.open_nursery() as nursery:
            for _ in range(110):
                nursery.start_soon(ask, model)
            await server.request(109)
            everyone.set()
        assert server.connections == 110


def test_no_http_client_is_loaded_before_the_first_request():
    code = "import sys, trioagent; trioagent.OpenAIChat('m'); sys.exit('httpx2' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


PASSING = {
    **{str(status): fails(status) for status in (408, 429, 500, 503, 529)},
    "no response": Reply(CUT, status=None),
    "half a call": Reply(fragment("f", "{"), CUT),
    "no marker": Reply(delta("", role="assistant")),
}


@pytest.mark.parametrize("failure", PASSING.values(), ids=PASSING)
async def test_a_passing_failure_is_retried(failure):
    async with serve(failure, failure, "ok") as server, connect(server.url) as model:
        assert await ask(model) == [Text("ok")]
    assert [request.json for request in server.requests] == [server.requests[0].json] * 3


@pytest.mark.parametrize(("options", "requests"), [({}, 4), ({"max_retries": 0}, 1)])
async def test_retries_are_bounded(options, requests):
    async with serve(fails(503, "overloaded")) as server:
        assert "503 (overloaded): try again" in str(await error_from(server.url, **options))
    assert len(server.requests) == requests


@pytest.mark.parametrize("shown", [delta("a"), delta(reasoning="hm")], ids=["text", "reasoning"])
async def test_nothing_is_retried_once_something_was_shown(shown):
    async with serve(Reply(shown, CUT), "ok") as server:
        assert "cut its reply off" in str(await error_from(server.url))
    assert len(server.requests) == 1


@pytest.mark.parametrize("as_date", [False, True])
async def test_retry_after_is_obeyed(as_date, mock_clock):
    value = email.utils.formatdate(time.time() + 55, usegmt=True) if as_date else "20"
    first = fails(429, headers={"retry-after": value})
    async with (
        serve(first, lambda request: str(mock_clock.current_time())) as server,
        connect(server.url, idle_timeout=math.inf) as model,
        trio.open_nursery() as nursery,
    ):

        async def after_the_first():
            await server.request()
            await pass_time(mock_clock, 5)

        nursery.start_soon(after_the_first)
        [part] = await ask(model)
        nursery.cancel_scope.cancel()
    assert float(part.text) >= 20


async def test_a_long_retry_after_is_reported_and_not_waited_for():
    async with serve(fails(429, headers={"retry-after": "3600"})) as server:
        assert "try again in 3600 s" in str(await error_from(server.url))
    assert len(server.requests) == 1


async def test_the_wait_before_a_retry_can_be_cancelled(mock_clock, caplog):
    caplog.set_level(logging.INFO, "trioagent")
    async with (
        serve(fails(429, headers={"retry-after": "30"})) as server,
        connect(server.url) as model,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(ask, model)
        while "retrying in 30.0 s" not in caplog.text:
            await trio.testing.wait_all_tasks_blocked(0.005)
        nursery.cancel_scope.cancel()
    assert len(server.requests) == 1


@pytest.mark.parametrize(("status", "words"), [(400, "unknown: stream_options"), (422, "invalid")])
async def test_refused_stream_options_are_dropped_for_good(status, words):
    def answer(request):
        return fails(status, words) if "stream_options" in request.json else "ok"

    async with serve(answer) as server, connect(server.url, max_retries=0) as model:
        assert [await ask(model), await ask(model)] == [[Text("ok")]] * 2
    assert ["stream_options" in r.json for r in server.requests] == [True, False, False]


async def test_stream_options_are_not_blamed_for_another_fault():
    bad = fails(400, "too long")
    async with serve(bad, bad, "ok", bad) as server, connect(server.url) as model:
        with pytest.raises(ModelError, match="too long"):
            await ask(model)
        await ask(model)
        with pytest.raises(ModelError, match="too long"):
            await ask(model)
    assert ["stream_options" in r.json for r in server.requests] == [True, False, True, True]


PAGE = "<!doctype html>\n<title>Dashboard</title>\n" + "<p>filler</p>\n" * 10_000
LASTING = {
    "no key": (fails(401), "", ["401", "needs an API key", "OPENAI_API_KEY"]),
    "wrong key": (fails(401, "bad\nkey\x1b"), KEY, ["401 (bad key?)", "check api_key"]),
    "not found": (whole({"detail": "Not Found"}, status=404), "", ["404 (Not Found)", "/v1"]),
    "a page": (whole(PAGE), "", ["an HTML page, Dashboard", "OPENAI_BASE_URL"]),
    "a page, 404": (whole(PAGE, status=404), "", ["an HTML page, Dashboard", "OPENAI_BASE_URL"]),
    "other JSON": (whole({"x": "y" * 10_000}), "", ["not a chat completion", "OPENAI_BASE_URL"]),
    "other events": (Reply(b"data: hello\n\n"), "", ["not a chat completion (hello)"]),
    "redirect": (Reply(status=308, headers={"location": "/v2"}), "", ["308 (/v2)", "base_url"]),
    "no credit": (whole({"error": {"code": "insufficient_quota"}}, status=429), KEY, ["credit"]),
}


@pytest.mark.parametrize(("script", "key", "words"), LASTING.values(), ids=LASTING)
async def test_a_lasting_failure_names_cause_and_remedy_at_once(script, key, words):
    async with serve(script) as server:
        message = str(await error_from(server.url, api_key=key))
    assert [word for word in [server.url, *words] if word not in message] == []
    assert len(message) < 800
    assert len(server.requests) == 1


async def test_a_refused_connection():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}/v1"
        message = str(await error_from(url))
    assert f"{url} cannot be reached (the connection was refused): start it" in message


async def test_an_unknown_host_is_looked_up_only_twice():
    lookups = []

    class Resolver:
        async def getaddrinfo(self, host, *args):
            lookups.append(host)
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    trio.socket.set_custom_hostname_resolver(Resolver())
    assert "host name is unknown" in str(await error_from("http://model.invalid", max_retries=9))
    assert len(lookups) == 2


async def test_https_to_a_plain_server():
    async with serve("ok") as server:
        message = str(await error_from(server.url.replace("http", "https")))
    assert "TLS handshake" in message
    assert server.connections == 1


@pytest.mark.parametrize(
    "url",
    [
        "127.0.0.1:{port}/v1",
        "ftp://me:hunter2@127.0.0.1:{port}",
        "http://",
        "http://[::1",
        "http://127.0.0.1:port",
        "http://127.0.0.1:99999",
        "http://127.0.0.1:{port}/a b",
        "http://127.0.0.1:{port}/\0",
        "http://127.0.0.1:{port}/hunter2@127.0.0.1:{port}",
    ],
)
async def test_a_malformed_url(url):
    async with serve("ok") as server:
        port = server.url.removesuffix("/v1").rpartition(":")[2]
        message = str(await error_from(url.format(port=port)))
    assert "malformed" in message
    assert "hunter2" not in message
    assert server.connections == 0


async def test_the_default_server_is_not_asked_without_a_key(monkeypatch):
    async with serve("ok") as server:
        monkeypatch.setattr(_endpoint, "DEFAULT_BASE_URL", server.url)
        assert "no API key" in str(await error_from(None))
    assert server.connections == 0


async def test_a_key_that_cannot_be_a_header():
    async with serve("ok") as server:
        message = str(await error_from(server.url, api_key="hunter2\nhunter2"))
    assert "API key" in message
    assert "hunter2" not in message


async def test_a_broken_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "absent.pem"))
    async with serve("ok") as server:
        assert "check SSL_CERT_FILE" in str(await error_from(server.url))


@pytest.mark.parametrize(
    ("suffix", "key", "target", "authorization"),
    [
        ("", None, "/v1/chat/completions", f"Bearer {KEY}"),
        ("/", "other", "/v1/chat/completions", "Bearer other"),
        ("/chat/completions", "", "/v1/chat/completions", None),
        ("?api-version=1", "", "/v1/chat/completions?api-version=1", None),
    ],
)
async def test_settings(suffix, key, target, authorization, monkeypatch):
    async with serve("ok") as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url + suffix)
        monkeypatch.setenv("OPENAI_API_KEY", KEY + "\n")
        async with connect(None, api_key=key) as model:
            await ask(model)
    [request] = server.requests
    assert (request.target, request.headers.get("authorization")) == (target, authorization)


ECHOES = {
    "status": lambda text: fails(401, text),
    "retried": lambda text: fails(500, text),
    "at the cut": lambda text: fails(401, "x " * 240 + text),
    "in the stream": lambda text: Reply({"error": text}),
    "page": lambda text: whole(f"<title>{text}</title>"),
    "redirect": lambda text: Reply(status=302, headers={"location": text}),
}


@pytest.mark.parametrize("echo", ECHOES.values(), ids=ECHOES)
@pytest.mark.parametrize("login", ["", "someone:hunter%402@"], ids=["key", "login"])
async def test_secrets_stay_out_of_errors_logs_and_reprs(echo, login, caplog):
    def answer(request):
        decoded = " someone hunter@2" if login else ""
        return echo(f"{request.headers['authorization']} {request.target}{decoded}")

    caplog.set_level(logging.DEBUG, "trioagent")
    async with serve(answer) as server:
        url = server.url.replace("//", f"//{login}") + "?token=in-the-query"
        error = await error_from(url, api_key=KEY)
    token = base64.b64encode(b"someone:hunter@2").decode()
    expected = f"Basic {token}" if login else f"Bearer {KEY}"
    assert server.requests[0].headers["authorization"] == expected
    assert error.__context__ is None
    shown = "".join(traceback.format_exception(error))
    shown += caplog.text + repr(OpenAIChat("m", base_url=url, api_key=KEY))
    assert "***" in shown
    secrets = [KEY[:7], token[:7], "someone", "hunter", "in-the-query"]
    assert [secret for secret in secrets if secret in shown] == []


async def test_a_short_key_does_not_garble_the_message():
    async with serve(fails(401, "key x expired")) as server:
        assert "(key *** expired)" in str(await error_from(server.url, api_key="x"))


@pytest.mark.parametrize(
    "options",
    [
        {"idle_timeout": 0},
        {"idle_timeout": math.nan},
        {"idle_timeout": None},
        {"max_retries": -1},
        {"extra_body": {"stream": False}},
        {"extra_body": {"a": object()}},
        {"extra_body": [1]},
        {"api_key": b"key"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_bad_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        OpenAIChat("m", **options)
