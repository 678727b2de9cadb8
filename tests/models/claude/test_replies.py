"""What Claude makes of a response: its parts, its ending and its cost."""

import attrs
import pytest

from tests.models.claude.common import SEARCH, ask, connect, exchange, said, user
from tests.support.servers.anthropic_messages import (
    Strict,
    block_events,
    delta,
    event,
    fails,
    redacted,
    says,
    search,
    start,
    text,
    thinking,
    unmarked,
    use,
)
from tests.support.servers.openai_chat import CUT, Reply, serve, whole
from trioagent import Citation, ModelError, Reasoning, Text, ToolCall, Usage

WITH_SEARCH = {"server_tools": [SEARCH]}


def shown(parts):
    return [(type(p), p.text) for p in parts if not isinstance(p, ToolCall) and p.text]


def calls(reply):
    return [(p.name, p.error or p.args) for p in reply.parts if isinstance(p, ToolCall)]


async def test_thinking_text_and_parallel_calls_are_streamed():
    pieces = []
    blocks = [thinking("Hmm."), redacted(), "Wait\u2028.", use("add", a=1), use("now")]
    reply, _ = await exchange(says(*blocks), emit=pieces.append)
    assert pieces == [Reasoning("Hm"), Reasoning("m."), Text("Wa"), Text("it\u2028.")]
    assert shown(reply.parts) == [(Reasoning, "Hmm."), (Text, "Wait\u2028.")]
    assert calls(reply) == [("add", {"a": 1}), ("now", {})]
    assert (reply.model, reply.finish) == ("m-dated", "tool_calls")


async def test_usage_includes_the_cache_and_what_the_server_leaves_out_of_its_totals():
    counts = {"input_tokens": 3, "cache_read_input_tokens": 100, "cache_creation_input_tokens": 20}
    last = {
        "input_tokens": 0,
        "output_tokens": 50,
        "output_tokens_details": {"thinking_tokens": 40},
        "iterations": [
            {"type": "compaction", "input_tokens": 1000, "output_tokens": 200},
            {"type": "message", "input_tokens": 3, "output_tokens": 50},
        ],
    }
    ending = event("message_delta", delta={"stop_reason": "end_turn"}, usage=last)
    reply, _ = await exchange(Reply(start(**counts), ending, event("message_stop")))
    assert attrs.astuple(reply.usage) == (1123, 250, 0, 100, 20, 40)
    assert (reply.parts, reply.finish) == ([], "stop")

    # After the server has compacted, the first counts are those of that step.
    last = {"input_tokens": 7, "cache_read_input_tokens": 0, "cache_creation_input_tokens": 0}
    ending = event("message_delta", delta={"stop_reason": "end_turn"}, usage=last)
    reply, _ = await exchange(Reply(start(**counts), ending, event("message_stop")))
    assert reply.usage.input_tokens == 7


@pytest.mark.parametrize(
    ("stop", "finish"),
    [
        ("stop_sequence", "stop"),
        ("max_tokens", "length"),
        ("refusal", "content_filter"),
        ("model_context_window_exceeded", "context_overflow"),
        ("schema_enforcement_failed", "error"),
        ("network_error", "error"),
    ],
)
async def test_how_a_reply_ends(stop, finish):
    details = {"category": "bio", "explanation": "No, sk-0123456789."}
    reply, _ = await exchange(
        says("The safe dose is 1", stop=stop, stop_details=details),
        options={"api_key": "sk-0123456789"},
    )
    assert (reply.parts, reply.finish) == ([Text("The safe dose is 1")], finish)
    assert reply.usage == Usage(input_tokens=10, output_tokens=5)
    assert reply.finish_detail == ("" if finish in ("stop", "length") else f"{stop}: bio: No, ***.")


@pytest.mark.parametrize(
    ("raw", "stop", "error"),
    [
        ('{"path": "a', "max_tokens", "token limit"),
        ("", "max_tokens", "token limit"),
        ('{"a": 1}{"a": 2}', "tool_use", "not one JSON object"),
    ],
)
async def test_arguments_that_are_not_whole_are_never_run(raw, stop, error):
    reply, _ = await exchange(says(use("first", a=1), use("rm") | {"input": raw}, stop=stop))
    first, (_, problem) = calls(reply)
    assert first == ("first", {"a": 1})
    assert error in problem


async def test_think_tags_are_reasoning():
    reply, _ = await exchange(says("<think>Hmm.</think>\n42 <think>"))
    assert shown(reply.parts) == [(Reasoning, "Hmm."), (Text, "42 <think>")]
    reply, _ = await exchange(says("<th", use("add")))
    assert shown(reply.parts) == [(Text, "<th")]


async def test_servers_that_only_resemble_anthropics():
    message = {"type": "message", "content": [text("Hi."), use("add", a=1)], "usage": {}}
    reply, _ = await exchange(whole(message))
    assert (reply.parts[0], calls(reply)) == (Text("Hi."), [("add", {"a": 1})])
    assert reply.usage == Usage()

    ending = event("message_delta", delta={"stop_reason": "end_turn"})
    bare = Reply(delta(0, "text_delta", text="Hi."), event("unheard_of"), ending, CUT)
    reply, bodies = await exchange(bare)
    assert (reply.parts, reply.finish, len(bodies)) == ([Text("Hi.")], "stop", 1)


async def test_a_search_is_cited_and_goes_back_as_it_came():
    source = {"url": "https://a.example", "title": "A", "cited_text": "Blue."}
    cite = {"type": "web_search_result_location", "encrypted_index": "i", **source}
    blocks = [text("I will look."), *search(), text("It is "), text("blue", cite), text(".")]
    pieces = []
    async with serve(says(*blocks)) as server, connect(server.url, **WITH_SEARCH) as model:
        reply = await ask(model, emit=pieces.append)
        await ask(model, user("hi"), message := said(*reply.parts), user("Sure?"))
    assert message.text == "".join(p.text for p in pieces) == "I will look.\n\nIt is blue."
    assert reply.citations == [
        Citation(url=source["url"], title="A", quote="Blue.", start=20, end=24)
    ]
    assert message.text[20:24] == "blue"
    assert server.requests[1].json["messages"][1]["content"] == blocks
    assert unmarked(server.requests[1].json["tools"]) == [SEARCH]


async def test_a_paused_turn_is_continued_in_the_same_container():
    asked, found = search()
    box = {"id": "box", "expires_at": "2999-01-01T00:00:00Z"}
    paused = says("Wait.", asked, stop="pause_turn", container=box)
    overloaded = fails(529, "Overloaded", "overloaded_error")
    gone = fails(400, "The container has expired.")
    script = (paused, overloaded, says(found, "Blue."), gone, says("Yes."))
    async with serve(*script) as server, connect(server.url, **WITH_SEARCH) as model:
        reply = await ask(model)
        await ask(model, user("hi"), message := said(*reply.parts), user("More."))
    assert (message.text, reply.finish) == ("Wait.\n\nBlue.", "stop")
    assert reply.usage == Usage(input_tokens=20, output_tokens=10)
    bodies = [request.json for request in server.requests]
    assert bodies[1] == bodies[2]
    assert bodies[1]["messages"][-1] == {"role": "assistant", "content": [text("Wait."), asked]}
    assert [body.get("container") for body in bodies] == [None, "box", "box", "box", None]


async def test_pauses_have_an_end_and_are_paid_for():
    reply, bodies = await exchange(Strict([search()[0]]), options=WITH_SEARCH)
    assert (reply.finish, len(bodies), reply.usage.input_tokens) == ("error", 11, 110)
    assert "max_uses" in reply.finish_detail

    too_long = fails(400, "prompt is too long: 250000 tokens > 200000 maximum")
    reply, _ = await exchange(Strict([search()[0]], too_long), options=WITH_SEARCH)
    assert (reply.finish, reply.usage.input_tokens) == ("context_overflow", 10)


async def test_overloaded_in_mid_stream_is_retried_only_before_any_text():
    error = event("error", error={"type": "overloaded_error", "message": "Overloaded"})
    reply, bodies = await exchange(Reply(start(), error), says("Hi."))
    assert (reply.parts, len(bodies)) == ([Text("Hi.")], 2)

    for ending, cause in ((error, "Overloaded"), (CUT, "cut its reply off")):
        reply, bodies = await exchange(Reply(start(), *block_events(0, text("Hal"))[:-1], ending))
        assert (reply.parts, reply.finish, len(bodies)) == ([Text("Hal")], "error", 1)
        assert cause in reply.finish_detail
        assert reply.usage.input_tokens == 10


async def test_a_call_to_an_mcp_server_is_not_made_twice():
    call = {"type": "mcp_tool_use", "id": "mcptoolu_1", "name": "pay", "input": {}}
    reply, bodies = await exchange(Reply(start(), *block_events(0, call), CUT))
    assert (reply.finish, len(bodies)) == ("error", 1)
    # Nor does the runtime take the reply for empty, and ask again.
    reply, _ = await exchange(says(call))
    assert reply.has_server_output


async def test_a_reply_cannot_grow_without_end(monkeypatch):
    monkeypatch.setattr("trioagent.anthropic._reply.MAX_MESSAGE_SIZE", 200)
    with pytest.raises(ModelError, match="sent over"):
        await exchange(says(use("add", a="x" * 200)))


async def test_the_calls_of_a_model_that_the_server_has_replaced_never_run():
    handover = {"type": "fallback", "from": {"model": "m"}, "to": {"model": "other"}}
    blocks = [thinking("Hm."), text("So"), use("rm"), handover, thinking("Ah."), use("ls")]
    steps = [
        {"type": "message", "model": "m", "input_tokens": 100, "output_tokens": 20},
        {"type": "fallback_message", "model": "other", "input_tokens": 10, "output_tokens": 5},
    ]
    async with serve(says(*blocks, usage={"iterations": steps})) as server:
        async with connect(server.url) as model:
            reply = await ask(model)
            await ask(model, user("hi"), said(*reply.parts))
    assert (calls(reply), reply.model) == ([("ls", {})], "other")
    assert reply.usage == Usage(input_tokens=110, output_tokens=25)
    assert server.requests[1].json["messages"][1]["content"] == [blocks[1], *blocks[3:]]
