"""How OpenAIChat's replies end, what they cost, what they cite, and where their thinking goes."""

import attrs
import pytest

from tests.support.servers.openai_chat import DONE, Reply, delta, fragment, says, serve
from trioagent import (
    Agent,
    Citation,
    Compaction,
    ContextOverflow,
    ModelError,
    ModelMessage,
    OpenAIChat,
    Reasoning,
    Runner,
    Text,
    ToolCall,
    ToolSpec,
)

from .scripted import scripted, user

STOP = delta(finish="stop")
USAGE = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 2}}
FINISHES = {
    "stop": ["stop", "eos", "end_turn", "tool_calls", "other"],
    "length": ["length", "MAX_TOKENS", "max_length"],
    "content_filter": ["content-filter", "content_filter: RECITATION", "sensitive", "SAFETY"],
    "context_overflow": ["model_context_window_exceeded", "model_length"],
    "error": ["error", "network_error", "insufficient_system_resource", "abort", "OTHER"],
}


def ending(reason, **fields):
    return {"choices": [{"delta": {}, "finish_reason": reason, **fields}]}


async def test_a_reply_says_how_it_ended_and_what_gave_it():
    start = [{"model": "", "choices": []}, delta("The dose is 1") | {"model": "m-2030"}]
    async with scripted() as chat:
        for finish, reasons in FINISHES.items():
            for reason in reasons:
                reply = await chat.ask(Reply(*start, ending(reason), STOP, USAGE, DONE))
                assert (reply.finish, reply.model, reply.usage.tokens) == (finish, "m-2030", 9)
                assert reply.parts == [Text("The dose is 1")]
                assert reply.finish_detail == ("" if finish == "stop" else reason)
        assert (await chat.ask(Reply(fragment("f", "{}"), STOP))).finish == "tool_calls"
        assert (await chat.ask(Reply(delta(refusal="No."), STOP))).finish == "refusal"
        assert (await chat.ask(Reply(delta("a", refusal=None), DONE))).finish == "stop"


async def test_a_bad_ending_has_the_servers_words_and_no_secret():
    filters = {"hate": {"filtered": False}, "violence": {"filtered": True}}
    cases = [
        (ending("stop", native_finish_reason="refusal"), "content_filter", "refusal"),
        (
            ending("content_filter", content_filter_results=filters),
            "content_filter",
            "content_filter: violence",
        ),
    ]
    async with scripted(api_key="sk-secret") as chat:
        for chunk, *expected in cases:
            reply = await chat.ask(Reply(delta("a"), chunk, USAGE, DONE))
            assert [reply.finish, reply.finish_detail, reply.usage.tokens] == [*expected, 9]
        lost = ending("error") | {"error": {"message": "lost sk-secret"}}
        assert "an error (lost ***)" in str(await chat.ask(Reply(delta("a"), lost, USAGE, DONE)))


async def test_a_bad_ending_before_any_text_is_one_that_can_be_mended():
    async with scripted() as chat:
        assert (await chat.ask(Reply(ending("network_error")), "ok")).parts == [Text("ok")]
        error = await chat.ask(Reply(ending("model_context_window_exceeded")))
        assert type(error) is ContextOverflow
        error = await chat.ask(Reply(delta("a"), {"error": "prompt is too long"}))
        assert type(error) is ModelError


async def test_a_reply_with_no_answer_fails_its_run_and_is_paid_for():
    async with scripted() as chat:
        for reason, words in ("length", "raise max_tokens"), ("content_filter", "content filter"):
            await chat.ask(Reply(delta(reasoning="hm"), delta("\n"), ending(reason), USAGE, DONE))
            async with Runner(Agent("a", model=chat.model)) as runner:
                with pytest.raises(ModelError, match=words):
                    await runner.run("go", run_id="r")
                assert (await runner.get("r")).usage.tokens == 9


@pytest.mark.parametrize("usage", [[], [USAGE]])
async def test_a_summary_that_is_all_thinking_has_another_try_and_none_has_tool_fields(usage):
    cut = Reply(delta(reasoning="hm"), ending("length"), *usage, DONE)
    async with serve(says("hi"), cut, says("They talked."), says("hi")) as server:
        model = OpenAIChat("m", base_url=server.url, extra_body={"parallel_tool_calls": False})
        agent = Agent("a", model=model, compaction=Compaction(after_messages=2, keep=1))
        async with Runner(agent) as runner:
            for message in "one", "two":
                assert (await runner.run(message, session="s")).text == "hi"
    sent = ["parallel_tool_calls" in each.json for each in server.requests]
    assert sent == [True, False, False, True]


def counts(prompt, completion, total=None, **more):
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": total, **more}


CACHED = {"prompt_tokens_details": {"cached_tokens": 60}}
THOUGHT = {"completion_tokens_details": {"reasoning_tokens": 20}}
# The counts are of the input, the output, the cache's reads and writes, and the reasoning.
USAGES = [
    (counts(100, 25, 125), (100, 25, None, None, None)),
    (counts(100, 25, 125, **CACHED, **THOUGHT), (100, 25, 60, None, 20)),
    (counts(100, 25, 25_125), (100, 25_025, None, None, 25_000)),
    (counts(100, 25, 145, **THOUGHT), (100, 45, None, None, 20)),
    (counts(100, 5, **THOUGHT), (100, 25, None, None, 20)),
    (counts(100, None, 125), (100, 25, None, None, None)),
    (counts(100, 25, 0), (100, 25, None, None, None)),
    (counts(100, 25, 125, prompt_cache_hit_tokens=64), (100, 25, 64, None, None)),
    (counts(100, 25, prompt_tokens_details={"cache_write_tokens": 9}), (100, 25, None, 9, None)),
    (counts(100, 25, 185, cache_read_input_tokens=60), (160, 25, 60, None, None)),
    (counts(4, 25, 29, cache_creation_input_tokens=60), (64, 25, None, 60, None)),
    (counts("1", -1, True, prompt_tokens_details=[]), (None,) * 5),
]


async def test_usage_is_broken_down_and_hidden_thinking_counts():
    async with scripted() as chat:
        for usage, expected in USAGES:
            reply = await chat.ask(Reply(delta("a"), STOP, {"usage": usage}, DONE))
            first, second, _, *parts = attrs.astuple(reply.usage)
            assert (first, second, *parts) == expected, usage
        usage = {"usage": counts(7, 2)}
        for last in (STOP | {"x_groq": usage}, ending("stop", **usage)):
            assert (await chat.ask(Reply(delta("a"), last))).usage.tokens == 9


def cites(url, start, end, **more):
    source = {"url": url, "start_index": start, "end_index": end, **more}
    return delta(annotations=[{"type": "url_citation", "url_citation": source}, {"type": "file"}])


async def test_citations_are_kept():
    results = [{"url": "b", "title": "B", "snippet": "so"}]
    lists = {"citations": ["a", "b"], "search_results": results}
    listed = [Citation(url="a"), Citation(url="b", title="B", quote="so")]
    cases = [
        ([cites("a", 0, 2, title="A")] * 2, [Citation(url="a", title="A", start=0, end=2)]),
        ([cites("a", 0, 0, content="so")], [Citation(url="a", quote="so")]),
        ([delta("") | lists] * 2, listed),
        ([{"search_results": results}], listed[1:]),
        ([delta(context={"citations": [{"filepath": "a.md"}]})], [Citation(title="a.md")]),
        ([delta(annotations=None) | {"citations": [None]}], []),
    ]
    async with scripted() as chat:
        for chunks, expected in cases:
            assert (await chat.ask(Reply(delta("Yes."), *chunks, STOP))).citations == expected
        reply = await chat.ask(Reply(delta("<think>hm</think> Yes."), cites("a", 18, 21), STOP))
        assert reply.citations == [Citation(url="a", start=0, end=3)]


def joined(parts):
    return tuple("".join(p.text for p in parts if type(p) is kind) for kind in (Reasoning, Text))


TEXTS = {
    "<think>a < b</think>\n\n{}": ("a < b", "{}"),
    "\n<think>\nhm</thin</think>a </think>": ("hm</thin", "a </think>"),
    "<think>\n\n</think>\n\na": ("", "a"),
    "<think>hm</th": ("hm</th", ""),
    " <thinker>": ("", " <thinker>"),
    " <thi": ("", " <thi"),
    "Use <think>hm</think>": ("", "Use <think>hm</think>"),
}


async def test_think_tags_at_the_start_are_reasoning_however_they_are_split():
    async with scripted() as chat:
        for text, expected in TEXTS.items():
            for size in (1, 3, 100):
                pieces = [text[start : start + size] for start in range(0, len(text), size)]
                reply = await chat.ask(says(*pieces))
                assert joined(reply.parts) == joined(chat.emitted) == expected, pieces


async def test_tagged_thinking_goes_back_beside_calls_alone():
    async with scripted() as chat:
        for more, expected in ([fragment("f")], "<think>\nhm</think>\n\na"), ([], "a"):
            reply = await chat.ask(Reply(delta("<think>hm</think>a"), *more, STOP))
            said = ModelMessage(run_id="r", author="a", parts=tuple(reply.parts))
            await chat.ask("ok", messages=[user("hi"), said])
            assert chat.requests[0].json["messages"][1]["content"] == expected


A, B = '{"a": 1}', '{"a": 2}'


async def test_two_different_objects_are_not_one_calls_arguments():
    async with scripted() as chat:
        for pieces in ([A, B], [A + B], ['{"a"', ": 1}\n", B], [A, B, A]):
            rest = [fragment(None, piece, index=0) for piece in pieces]
            [call] = (await chat.ask(Reply(fragment("f", index=0, id="x"), *rest, STOP))).parts
            assert "2 different JSON objects, so nothing ran" in call.error
        for arguments in (A + A, A + "{}"):
            [call] = (await chat.ask(Reply(fragment("f", arguments), STOP))).parts
            assert (call.args, call.error) == ({"a": 1}, None)


NAMES = [
    (["get_all"], [("get_", ""), ("a", ""), ("ll", A)], ["get_all"]),
    (["get_all"], [("get_", '{"a"'), ("all", ": 1}")], ["get_all"]),
    (["get_all"], [("get_", ""), ("get_all", A)], ["get_all"]),
    (["get", "get_all"], [("get", ""), ("_all", A)], ["get_all"]),
    (["gogo"], [("go", ""), ("go", A)], ["gogo"]),
    ([], [("made_", ""), ("up", A)], ["made_up"]),
    (["f", "g", "fg"], [("f", ""), ("g", A)], ["f", "g"]),
    (["f"], [("f", ""), ("made_up", A)], ["f", "made_up"]),
]


async def test_a_name_in_fragments_is_one_call():
    async with scripted() as chat:
        for names, pieces, expected in NAMES:
            tools = [ToolSpec(name=name, description="", parameters={}) for name in names]
            chunks = [fragment(*piece, index=0) for piece in pieces]
            parts = (await chat.ask(Reply(*chunks, STOP), tools=tools)).parts
            assert [part.name for part in parts if isinstance(part, ToolCall)] == expected
            assert parts[-1].args == {"a": 1}
