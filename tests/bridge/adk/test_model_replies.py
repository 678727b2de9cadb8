"""What a reply of one of ADK's models says about itself, and what its failures are."""

import base64
import json

import pytest
from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_response import LlmResponse
from google.adk.tools.google_search_tool import google_search
from google.adk.tools.tool_context import ToolContext
from google.adk.workflow import START, Workflow
from google.genai import types

from tests.bridge.adk import provider_servers
from tests.bridge.adk.provider_servers import KEY, event, parts
from tests.bridge.adk.test_models import HELLO
from tests.otel.conftest import provider as tracer_provider  # noqa: F401
from tests.support.cited import cited_agent
from tests.support.servers.openai_chat import DONE, Reply, delta, fails, serve, whole
from trioagent import (
    Agent,
    Citation,
    Compaction,
    ContextOverflow,
    File,
    Image,
    MediaRefused,
    ModelError,
    ModelMessage,
    ModelRequest,
    Runner,
    Usage,
    UserMessage,
)
from trioagent.otel import Tracing
from trioagent_bridge.adk import from_adk

pytestmark = provider_servers.THEIR_WARNINGS

GEMINI = provider_servers.Gemini()


def on(*names):
    """Run a test for these providers. All but Gemini take seconds to import."""
    marked = [pytest.param(n, marks=() if n == "Gemini" else pytest.mark.slow) for n in names]
    return pytest.mark.parametrize("provider", marked, indirect=True)


on_all = on("Gemini", "Anthropic", "LiteLlm", "LiteLlmToAnthropic")


@pytest.fixture
def provider(request):
    return getattr(provider_servers, request.param)()


async def generate(llm, *media):
    message = UserMessage(run_id="r", author="user", parts=(*HELLO.messages[0].parts, *media))
    model = from_adk(llm)
    try:
        return await model.generate(ModelRequest(messages=[message]), lambda piece: None)
    finally:
        await model.aclose()


async def replies_in(runner, run_id):
    [(_, events)] = await runner.tree(run_id)
    return [event for event in events if isinstance(event, ModelMessage)]


def billed(provider):
    """Say "Hi" as served-v1, for 100 tokens in, of which 60 are cached, and 20 out."""
    if isinstance(provider, provider_servers.Gemini):
        usage = {"promptTokenCount": 100, "cachedContentTokenCount": 60, "totalTokenCount": 120}
        usage |= {"candidatesTokenCount": 5, "thoughtsTokenCount": 15}
        return Reply(
            parts({"text": "Hi"}, finish="STOP")
            | {"usageMetadata": usage, "modelVersion": "served-v1"}
        )
    if isinstance(provider, provider_servers.LiteLlm):
        usage = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}
        usage["prompt_tokens_details"] = {"cached_tokens": 60}
        usage["completion_tokens_details"] = {"reasoning_tokens": 15}
        chunks = delta("Hi"), delta(finish="stop"), {"choices": [], "usage": usage}
        return Reply(*(chunk | {"model": "served-v1"} for chunk in chunks), DONE)
    usage = {"input_tokens": 10, "cache_read_input_tokens": 60, "cache_creation_input_tokens": 30}
    message = {"id": "m", "type": "message", "role": "assistant", "model": "served-v1"}
    message |= {"content": [], "usage": usage | {"output_tokens": 1}}
    usage |= {"output_tokens": 20, "output_tokens_details": {"thinking_tokens": 15}}
    return Reply(
        event("message_start", message=message),
        *provider.begins("Hi")[1:],
        event("message_delta", delta={"stop_reason": "end_turn"}, usage=usage),
        event("message_stop"),
    )


@on_all
async def test_a_reply_and_its_span_have_the_model_and_the_breakdown(
    provider,
    monkeypatch,
    tracer_provider,  # noqa: F811
):
    async with serve(billed(provider)) as server:
        agent = Agent("agent", model=from_adk(llm := provider.llm(server, monkeypatch)))
        async with Runner(agent, tracing=Tracing(tracer_provider)) as runner:
            [reply] = await replies_in(runner, (await runner.run("go")).id)
    name, cache_writes = {
        "Gemini": ("gcp.gen_ai", None),
        "LiteLlm": ("openai", None),
    }.get(type(provider).__name__, ("anthropic", 30))
    usage = reply.usage
    assert (reply.finish, usage) == ("stop", Usage(input_tokens=100, output_tokens=20))
    assert (usage.cache_read_tokens, usage.cache_write_tokens) == (60, cache_writes)
    # In a stream, LiteLLM gives the name that it has asked for.
    assert (reply.model, usage.reasoning_tokens) == (llm.model.partition("/")[2] or "served-v1", 15)
    span = tracer_provider.spans()[0]
    assert (span.name, span.attributes["gen_ai.provider.name"]) == (f"chat {llm.model}", name)


@on_all
async def test_each_ending_is_told(provider, monkeypatch):
    replies = (
        provider.thinks_and_calls("look", {}),
        provider.says("So far", ending="length"),
        provider.says("The safe dose is 1", ending="blocked"),
    )
    async with serve(*replies) as server:
        llm = provider.llm(server, monkeypatch)
        called, cut = await generate(llm), await generate(llm)
        async with Runner(Agent("a", model=from_adk(llm))) as runner:
            with pytest.raises(ModelError, match="SAFETY"):
                await runner.run("go", run_id="r")
            [blocked] = await replies_in(runner, "r")
    assert [called.finish, cut.finish, blocked.finish] == ["tool_calls", "length", "content_filter"]
    assert (blocked.parts[0].text, blocked.usage.tokens) == ("The safe dose is 1", 18)


async def test_a_converted_agent_pays_for_a_blocked_reply_and_saves_none_of_it():
    async with serve(GEMINI.says("The safe dose is 1", ending="blocked")) as server:
        agent = LlmAgent(name="agent", model=GEMINI.llm(server, None), output_key="dose")
        async with Runner(from_adk(agent)) as runner:
            with pytest.raises(ModelError, match="SAFETY"):
                await runner.run("go", run_id="r", session="s")
            [reply] = await replies_in(runner, "r")
            assert (await runner.get("r")).usage.tokens == 18
            assert (await runner.session("s")).state == {}
    assert (reply.interrupted, reply.finish) == (True, "content_filter")


async def test_a_reply_that_a_callback_replaces_is_still_paid_for():
    def censor(callback_context, llm_response):
        return LlmResponse(content=types.ModelContent("No."))

    whole = json.dumps(billed(GEMINI).steps[0]).encode()
    async with serve(Reply(whole, headers={"content-type": "application/json"})) as server:
        agent = LlmAgent(name="agent", model=GEMINI.llm(server, None), after_model_callback=censor)
        async with Runner(from_adk(agent)) as runner:
            [reply] = await replies_in(runner, (await runner.run("go")).id)
    assert (reply.text, reply.model, reply.usage.tokens) == ("No.", "served-v1", 120)


async def test_the_detail_of_a_bad_ending_holds_no_key():
    class Own(BaseLlm):
        api_key: str = KEY

        async def generate_content_async(self, llm_request, stream=False):
            message = f"Bad call\nfor {self.api_key}"
            yield LlmResponse(error_code="MALFORMED_FUNCTION_CALL", error_message=message)

    with pytest.raises(ModelError) as caught:
        await generate(Own(model="own"))
    assert "an error (MALFORMED_FUNCTION_CALL (Bad call for ***))" in str(caught.value)


async def test_geminis_sources_are_citations_that_count_characters():
    grounding = {
        "groundingChunks": [
            {"web": {"uri": "https://a.example", "title": "A"}},
            {"retrievedContext": {"title": "B", "text": "Milk is white."}},
            {"web": {"uri": "https://unused.example"}},
        ],
        "groundingSupports": [
            {"segment": {"endIndex": 6}, "groundingChunkIndices": [0, 7]},
            {"segment": {"endIndex": 5, "text": "Milk."}, "groundingChunkIndices": [1]},
        ],
    }
    recited = {"citationSources": [{"startIndex": 7, "endIndex": 12, "uri": "https://c.example"}]}
    last = parts({"text": "Milk."}, finish="STOP", groundingMetadata=grounding)
    async with serve(Reply(parts({"text": "Café. "}, citationMetadata=recited), last)) as server:
        reply = await generate(GEMINI.llm(server, None))
    assert set(reply.citations) == {
        Citation(url="https://a.example", title="A", start=0, end=5),
        Citation(title="B", quote="Milk is white.", start=6, end=11),
        Citation(url="https://unused.example"),
        Citation(url="https://c.example", start=6, end=11),
    }


async def test_adks_code_sees_them_on_the_events_of_any_models_replies(store):
    seen = []

    async def look(tool_context: ToolContext):
        seen.extend(tool_context.session.events)

    async with Runner(cited_agent(), app="a", store=store) as first:
        await first.run("go", session="s")
        async with serve(GEMINI.thinks_and_calls("look", {}), GEMINI.says("Done.")) as server:
            agent = LlmAgent(name="desk", model=GEMINI.llm(server, None), tools=[look])
            async with Runner(from_adk(agent), app="a", store=store) as second:
                await second.run("more", session="s")
    answer = seen[3]
    assert (answer.model_version, answer.finish_reason) == ("desk-v1", "MAX_TOKENS")
    assert answer.usage_metadata.model_dump(exclude_none=True) == {
        "prompt_token_count": 100,
        "cached_content_token_count": 60,
        "candidates_token_count": 5,
        "thoughts_token_count": 15,
        "total_token_count": 120,
    }
    assert answer.cache_creation_token_count == 30
    cited = answer.citation_metadata.citations[1]
    assert (cited.title, cited.start_index, cited.end_index) == ("Coffee", 6, 13)


TOO_LONG = {
    "Gemini": "The input token count (9) exceeds the maximum number of tokens allowed (8).",
    "LiteLlm": "This model's maximum context length is 8 tokens.",
}


@on_all
async def test_a_request_that_is_turned_down_is_classified(provider, monkeypatch):
    too_long = TOO_LONG.get(type(provider).__name__, "prompt is too long: 9 tokens > 8 maximum")
    picture = Image(b"picture!!")
    cases = [
        (fails(400, too_long), [picture], ContextOverflow),
        (fails(413, "request_too_large"), [], ContextOverflow),
        (fails(400, "Unable to process that."), [picture], MediaRefused),
        (fails(404, "No endpoints found that support image input"), [picture], MediaRefused),
        (fails(400, "Unable to process that."), [], ModelError),
        (fails(400, "API key not valid."), [picture], ModelError),
        (fails(403, "Not for you."), [picture], ModelError),
    ]
    async with serve(*(reply for reply, _, _ in cases)) as server:
        llm = provider.llm(server, monkeypatch)
        for _, media, kind in cases:
            with pytest.raises(ModelError) as caught:
                await generate(llm, *media)
            assert type(caught.value) is kind, caught.value


@on("Gemini", "LiteLlm")
async def test_audio_goes_as_audio(provider, monkeypatch):
    async with serve(provider.says("Heard.")) as server:
        await generate(provider.llm(server, monkeypatch), File(b"sound!", "audio/wav"))
    body, data = server.requests[0].json, base64.b64encode(b"sound!").decode()
    if "contents" in body:
        blob = body["contents"][0]["parts"][1]["inlineData"]
        assert set(blob.values()) == {data, "audio/wav"}
    else:
        assert body["messages"][0]["content"][1]["input_audio"] == {"data": data, "format": "wav"}


@on("Anthropic", "LiteLlmToAnthropic")
async def test_audio_that_a_model_cannot_take_is_refused(provider, monkeypatch):
    async with serve(provider.says("I hear nothing.")) as server:
        with pytest.raises(MediaRefused) as caught:
            await generate(provider.llm(server, monkeypatch), File(b"sound!", "audio/wav"))
    assert not server.requests
    assert "sound!" not in str(caught.value)


async def test_a_converted_agent_goes_on_without_a_picture_that_was_refused():
    async with serve(fails(400, "Unable to process input image."), GEMINI.says("Hi.")) as server:
        async with Runner(from_adk(LlmAgent(name="a", model=GEMINI.llm(server, None)))) as runner:
            with pytest.raises(MediaRefused):
                await runner.run(["See.", Image(b"picture!!")], session="s")
            assert (await runner.run("Hello?", session="s")).text == "Hi."
    assert ["inlineData" in json.dumps(each.json) for each in server.requests] == [True, False]


async def test_thinking_that_used_up_the_token_limit_is_counted():
    thought = parts({"text": "Hm", "thought": True})
    async with serve(Reply(thought, *GEMINI.ends("length"))) as server:
        async with Runner(Agent("agent", model=from_adk(GEMINI.llm(server, None)))) as runner:
            with pytest.raises(ModelError, match="raise max_output_tokens"):
                await runner.run("go", run_id="r")
            assert (await runner.get("r")).usage.reasoning_tokens == 3


async def test_a_summary_that_is_all_thinking_has_another_try_and_none_has_a_search():
    cut = Reply(parts({"text": "Hm", "thought": True}), *GEMINI.ends("length"))
    hi = GEMINI.says("hi")
    async with serve(hi, cut, GEMINI.says("They talked."), hi) as server:
        model = from_adk(GEMINI.llm(server, None), tools=[google_search])
        agent = Agent("a", model=model, compaction=Compaction(after_messages=2, keep=1))
        async with Runner(agent) as runner:
            for message in "one", "two":
                assert (await runner.run(message, session="s")).text == "hi"
    assert ["tools" in each.json for each in server.requests] == [True, False, False, True]


@on("LiteLlm")
async def test_an_ending_that_litellm_calls_a_stop_is_told(provider, monkeypatch):
    bad = [
        (provider.says("1", ending="network_error"), ModelError, "an error.*network_error"),
        (provider.says("1", ending="model_context_window_exceeded"), ContextOverflow, "model_"),
        (Reply(b"error: it broke\n\n", DONE), ModelError, "an error.*no reply"),
    ]
    good = [provider.says("1", ending="eos"), provider.says()]
    async with serve(*(reply for reply, _, _ in bad), *good) as server:
        for _, kind, words in bad:
            with pytest.raises(kind, match=words):
                await generate(provider.llm(server, monkeypatch))
        for _ in good:
            assert (await generate(provider.llm(server, monkeypatch))).finish == "stop"


SOURCE = {"url": "https://a.example", "title": "A"}
ANNOTATION = {"type": "url_citation", "url_citation": SOURCE | {"start_index": 3, "end_index": 5}}


@on("LiteLlm", "LiteLlmToAnthropic")
async def test_the_sources_that_litellm_has_are_citations(provider, monkeypatch):
    cited, place = delta(annotations=[ANNOTATION]), {"start": 3, "end": 5}
    if isinstance(provider, provider_servers.Anthropic):
        citation = {"type": "web_search_result_location", "cited_text": "So."} | SOURCE
        piece = {"type": "citations_delta", "citation": citation}
        cited, place = event("content_block_delta", index=0, delta=piece), {}
    async with serve(Reply(*provider.begins("Café."), cited, *provider.ends("stop"))) as server:
        reply = await generate(provider.llm(server, monkeypatch))
    assert reply.citations == (Citation(**SOURCE, **place),)


@on("LiteLlm")
async def test_so_it_is_when_litellm_does_not_stream(provider, monkeypatch):
    message = {"role": "assistant", "content": "Café.", "annotations": [ANNOTATION]}
    replies = (
        whole({"choices": [{"index": 0, "message": message, "finish_reason": reason}]})
        for reason in ("stop", "network_error")
    )
    async with serve(*replies) as server:
        llm = provider.llm(server, monkeypatch)
        agent = LlmAgent(name="a", model=llm, after_model_callback=lambda **given: None)
        async with Runner(from_adk(agent)) as runner:
            [reply] = await replies_in(runner, (await runner.run("go", session="s")).id)
            assert reply.citations == (Citation(**SOURCE, start=3, end=5),)
            with pytest.raises(ModelError, match="network_error"):
                await runner.run("go", session="s")
    assert server.requests[1].json["messages"][-2] == {"role": "assistant", "content": "Café."}


@on("LiteLlm", "Anthropic")
async def test_a_schema_is_sent_in_a_form_that_the_provider_takes(provider, monkeypatch):
    async def move(to: tuple[int, int]):
        pass

    # In a graph the clients are ADK's own, which it never closes.
    async with serve(Reply(*provider.says("Hi").steps, headers={"connection": "close"})) as server:
        llm = provider.llm(server, monkeypatch)
        theirs = LlmAgent(name="a", model=llm, tools=[move])
        graph = App(name="app", root_agent=Workflow(name="graph", edges=[(START, theirs)]))
        ours = Agent("a", model=from_adk(llm), tools=[move])
        for agent in (ours, from_adk(theirs), from_adk(graph)):
            async with Runner(agent) as runner:
                await runner.run("go")
            [sent] = server.requests[-1].json["tools"]
            to = (sent.get("input_schema") or sent["function"]["parameters"])["properties"]["to"]
            assert (to["items"], to.get("prefixItems")) == ({"type": "integer"}, None)
