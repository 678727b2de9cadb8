"""What each of our models sends of a result's media, and what that costs in a long session."""

import base64
import json
import re

import pytest

from tests.support.basics import scripted
from tests.support.servers import anthropic_messages, openai_responses
from tests.support.servers.openai_chat import fails, serve
from trioagent import Agent, File, Hooks, Image, ModelReply, OpenAIChat, Runner, tool
from trioagent.anthropic import Claude
from trioagent.models.wire import _content
from trioagent.openai import OpenAIResponses
from trioagent.records import _codec
from trioagent.testing import call

SHOT, PDF = Image(b"\x89PNG!!"), File(b"%PDF!!", name="a.pdf")
PNG_64, PDF_64 = "iVBORyEh", "JVBERiEh"
LABEL = "[Image: image/png, 6 bytes]"
SCRIPTS = {
    OpenAIChat: lambda: "Seen.",
    Claude: lambda: anthropic_messages.Strict([anthropic_messages.text("Seen.")]),
    OpenAIResponses: lambda: openai_responses.responds("Seen."),
}
every_model = pytest.mark.parametrize("kind", SCRIPTS)


@pytest.fixture(autouse=True)
def _no_certificates(monkeypatch, tmp_path):
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))


async def sent(kind, *values, first=(), client=None):
    """Return the requests of a model that takes over once its tools have returned `values`."""
    look = tool(lambda n: values[int(n)], name="look")
    calls = [call("look", n=n) for n in range(len(values))]
    hooks = Hooks(before_model=lambda ctx, request: None if request.step else ModelReply(calls))
    async with serve(*first, SCRIPTS[kind]()) as server:
        options = {"client": client(server.url)} if client else {"base_url": server.url}
        model = kind("m", **options)
        async with Runner(Agent("a", model=model, tools=[look], hooks=hooks)) as runner:
            assert (await runner.run("go")).text == "Seen."
        if client:
            await options["client"].close()
    return server.requests


async def test_chat_attaches_media_after_all_the_results():
    notes = File(b"A note.", "text/plain", name="n.txt")
    [request] = await sent(OpenAIChat, ["The page:", SHOT, notes], PDF)
    *_, first, second, between, attached = request.json["messages"]
    assert [each["role"] for each in (first, second, between)] == ["tool", "tool", "assistant"]
    assert first["content"].startswith(f"The page:\n{LABEL}\n")
    assert first["content"].endswith("n.txt:\nA note.")
    whose, shot, _, pdf = attached["content"]
    assert first["tool_call_id"] in whose["text"]
    assert shot["image_url"] == {"url": f"data:image/png;base64,{PNG_64}"}
    assert pdf["file"]["file_data"] == f"data:application/pdf;base64,{PDF_64}"


async def test_claude_has_it_in_the_result_and_is_told_what_it_cannot_read():
    [request] = await sent(Claude, [SHOT, "Then:", PDF, Image(b"II*", "image/tiff")])
    blocks = request.json["messages"][-1]["content"][0]["content"]
    assert [b["type"] for b in blocks[:5]] == ["text", "image", "text", "text", "document"]
    assert [b["source"]["data"] for b in blocks if "source" in b] == [PNG_64, PDF_64]
    assert "only PNG, JPEG, GIF, WebP and PDF: an image (image/tiff)" in blocks[-1]["text"]


async def test_responses_has_it_in_the_output_but_no_audio():
    link = Image(url='https://a.example/"é')
    [request] = await sent(OpenAIResponses, [SHOT, PDF, link], File(b"RIFF", "audio/wav"))
    media, audio = (item["output"] for item in request.json["input"][-2:])
    assert [part.get("image_url") or part["file_data"] for part in media[1::2]] == [
        f"data:image/png;base64,{PNG_64}",
        f"data:application/pdf;base64,{PDF_64}",
        link.url,
    ]
    assert "you cannot be sent audio" in audio


@every_model
async def test_a_server_that_refuses_it_is_asked_again_with_words(kind):
    refused, taken = await sent(kind, SHOT, first=[fails(400, "image input is not supported")])
    assert PNG_64 in json.dumps(refused.json)
    assert PNG_64 not in json.dumps(taken.json)
    assert "did not take it: an image (image/png)" in json.dumps(taken.json)


def clients(name):
    def make(url):
        import anthropic
        import openai

        if name == "azure":
            return openai.AsyncAzureOpenAI(base_url=url, api_key="dummy-key", api_version="1")
        if name == "openai":
            return openai.AsyncOpenAI(base_url=url, api_key="dummy-key")
        return anthropic.AsyncAnthropic(base_url=url.removesuffix("/v1"), api_key="dummy-key")

    return make


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "client"),
    [
        *((kind, None) for kind in SCRIPTS),
        *((OpenAIResponses, clients(name)) for name in ("openai", "azure")),
        (Claude, clients("anthropic")),
    ],
)
async def test_a_large_picture_goes_just_as_a_small_one_does(kind, client):
    async def request_for(data):
        value = [float("nan"), "half \ud83d", Image(data)]
        [request] = await sent(kind, value, client=client)
        body = json.dumps(request.json, sort_keys=True).replace(f"{len(data):,} bytes", "N")
        body = re.sub(r'"[0-9a-f]{9}"', '"ID"', body)  # The ids of calls are random.
        before, after = body.split(base64.b64encode(data).decode())
        headers = {k: v for k, v in request.headers.items() if k not in ("content-length", "host")}
        return request.target, headers, len(before), after

    assert await request_for(SHOT.data * 200_000) == await request_for(SHOT.data)


@every_model
async def test_a_long_session_encodes_each_picture_once_and_decodes_none(kind, store, monkeypatch):
    counts = {"encoded": 0, "decoded": 0, "json": 0}

    def counting(name, function, size=lambda result: 1):
        def counted(*args):
            counts[name] += size(result := function(*args))
            return result

        return counted

    pack, unpack = _codec._NOT_JSON["data"]
    monkeypatch.setitem(_codec._NOT_JSON, "data", (pack, counting("decoded", unpack)))
    monkeypatch.setattr(_content, "_encode", counting("encoded", _content._encode))
    monkeypatch.setattr(_content, "to_bytes", counting("json", _content.to_bytes, len))
    shots = [Image(f"{kind} {store} {n}".encode().ljust(20_000)) for n in range(4)]
    look = tool(lambda: shots[1:], name="look")
    async with serve(SCRIPTS[kind]()) as server:
        async with Runner(scripted(call("look"), "Seen.", tools=[look]), store=store) as first:
            await first.run(["See.", shots[0]], session="s")
            async with Runner(
                Agent("agent", model=kind("m", base_url=server.url)), store=store
            ) as runner:
                for _ in range(3):
                    await runner.run("And?", session="s")
    last = json.dumps(server.requests[-1].json)
    assert all(base64.b64encode(shot.data).decode() in last for shot in shots)
    assert (counts["encoded"], counts["decoded"]) == (4, 0)
    assert counts["json"] < 20_000
