"""What OpenAIChat makes of each server's replies, and what it sends back."""

import json
import math
import re
from contextlib import aclosing

import attrs
import pytest

from tests.support.servers.openai_chat import (
    CUT,
    DONE,
    Reply,
    calls,
    delta,
    fails,
    fragment,
    says,
    serve,
    whole,
)
from trioagent import (
    File,
    Image,
    ModelError,
    ModelMessage,
    ModelRequest,
    OpenAIChat,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    ToolSpec,
    Usage,
    UserMessage,
)

WHO = {"run_id": "r", "author": "a"}
STOP = delta(finish="stop")


def user(*parts):
    return UserMessage(parts=tuple(Text(p) if isinstance(p, str) else p for p in parts), **WHO)


def said(*parts, interrupted=False):
    return ModelMessage(parts=parts, interrupted=interrupted, **WHO)


def result(call_id, value="ok", error_code=None):
    return ToolResult(call_id=call_id, name="f", value=value, error_code=error_code, **WHO)


def connect(server, name="m", **options):
    return aclosing(OpenAIChat(name, base_url=server.url, api_key="", max_retries=0, **options))


async def ask(model, *history, emit=lambda part: None, **fields):
    return await model.generate(ModelRequest(messages=history or [user("hi")], **fields), emit)


async def reply_to(*steps, emit=lambda part: None):
    script = steps[0] if isinstance(steps[0], Reply) else Reply(*steps)
    async with serve(script) as server, connect(server) as model:
        return await ask(model, emit=emit)


async def sent(*history, **fields):
    async with serve("ok") as server, connect(server) as model:
        await ask(model, *history, **fields)
    return server.requests[0].json


def as_stored(reply, turn=0):
    """The events that the runtime makes of a reply: ids of its own, and `extra` through JSON."""
    parts = []
    for n, part in enumerate(reply.parts):
        if isinstance(part, ToolCall):
            part = attrs.evolve(part, id=f"call_{turn:012x}{n:012x}")
        if not isinstance(part, Text):
            part = attrs.evolve(part, extra=json.loads(json.dumps(part.extra)))
        parts.append(part)
    message = said(*parts)
    return [message, *[result(call.id) for call in message.calls]]


async def converse(*replies):
    """Play the replies in one conversation, and return the messages of each request."""
    history = [user("hi")]
    async with serve(*replies, "ok") as server, connect(server) as model:
        for turn in range(len(replies) + 1):
            history += as_stored(await ask(model, *history), turn)
    return [request.json["messages"] for request in server.requests]


def calls_of(reply):
    return [(p.name, p.args, p.error) for p in reply.parts if isinstance(p, ToolCall)]


def wire_calls(messages):
    return [call for message in messages for call in message.get("tool_calls", ())]


async def test_text_is_emitted_piece_by_piece():
    emitted = []
    reply = await reply_to(says("Hel", "", "lo"), emit=emitted.append)
    assert emitted == [Text("Hel"), Text("lo")]
    assert reply.parts == [Text("Hello")]


A, B = '{"a": 1}', '{"a": 2}'
TWO_CALLS = {
    "no index": [fragment("f", A, id="x"), fragment("f", B, id="y")],
    "no index and no id": [fragment("f", A, id=""), fragment("f", B, id="")],
    "all 0": [fragment("f", A, index=0, id="x"), fragment("f", B, index=0, id="y")],
    "not from 0": [fragment("f", A, index=7), fragment("f", B, index=3)],
    "one id": [fragment("f", A, index=0, id="x"), fragment("f", B, index=1, id="x")],
    "interleaved": [
        fragment("f", '{"a"', index=1, id="x"),
        fragment("f", '{"a"', index=2, id="y"),
        fragment(None, ": 1}", index=1),
        fragment(None, ": 2}", index=2),
    ],
    "a finish reason after each": [
        fragment("f", A, id="x"),
        delta(finish="tool_calls"),
        fragment("f", B, id="y"),
    ],
}


@pytest.mark.parametrize("chunks", TWO_CALLS.values(), ids=TWO_CALLS)
async def test_an_index_is_only_a_label(chunks):
    reply = await reply_to(*chunks, STOP, DONE)
    assert calls_of(reply) == [("f", {"a": 1}, None), ("f", {"a": 2}, None)]


async def test_another_name_begins_another_call():
    reply = await reply_to(fragment("f", "{}"), fragment("g", "{}"), STOP)
    assert calls_of(reply) == [("f", {}, None), ("g", {}, None)]


@pytest.mark.parametrize(
    "later",
    [
        {"name": "", "id": "", "index": 0},
        {"id": "fresh", "index": 0},
        {"name": "f", "index": 0},
        {"name": "f", "id": "x", "index": 0},
        {},
    ],
    ids=str,
)
async def test_later_fragments_join_their_call(later):
    rest = [fragment(arguments=piece, **later) for piece in ('"a":', "{}", "}")]
    reply = await reply_to(fragment("f", "{", index=0, id="x"), *rest, STOP)
    assert calls_of(reply) == [("f", {"a": {}}, None)]
    assert reply.parts[0].extra["id"] == "x"


@pytest.mark.parametrize(
    ("pieces", "args"),
    [
        ([""], {}),
        ([None], {}),
        (["null"], {}),
        ([{"a": 1}], {"a": 1}),
        (['{"a":', "1}", A], {"a": 1}),
        (['{"a":', A], {"a": 1}),
        (["{}", A], {"a": 1}),
        (["{", '{"a"', A], {"a": 1}),
        (['{"a":', A, "}"], {"a": {"a": 1}}),
        (['{"a": "x\ny"}'], {"a": "x\ny"}),
    ],
    ids=str,
)
async def test_arguments_go_back_as_a_json_string(pieces, args):
    chunks = [fragment("f", piece, index=0) for piece in pieces]
    [call] = wire_calls((await converse(Reply(*chunks, STOP)))[1])
    assert json.loads(call["function"]["arguments"]) == args


@pytest.mark.parametrize(
    ("pieces", "finish"),
    [
        (['{"path": "/tm'], "length"),
        (['{"path": "/tm'], "tool_calls"),
        ([""], "length"),
        (['{"filter": ', '{"all": true}'], "tool_calls"),
        (["[1]"], "stop"),
        (['{"a":' * 150 + "1" + "}" * 150], "stop"),
        (['{"a":' * 100_000], "stop"),
    ],
    ids=["length", "tool_calls", "not begun", "inner object", "list", "deep", "very deep"],
)
async def test_unreadable_arguments_are_marked_and_never_sent_back(pieces, finish):
    broken = [fragment("g", piece, index=1) for piece in pieces]
    script = Reply(fragment("f", A, index=0), *broken, delta(finish=finish))
    first, (name, args, error) = calls_of(await reply_to(script))
    assert first == ("f", {"a": 1}, None)
    assert (name, args) == ("g", {})
    assert "arguments" in error
    assert wire_calls((await converse(script))[1])[1]["function"]["arguments"] == "{}"


@pytest.mark.parametrize("finish", ["stop", "tool_calls", "eos_token"])
async def test_the_collected_calls_decide(finish):
    with_call = await reply_to(delta(finish=""), fragment("f", A), delta(finish=finish))
    assert calls_of(with_call) == [("f", {"a": 1}, None)]
    assert (await reply_to(delta("a", finish=""), delta("b", finish=finish))).parts == [Text("ab")]


@pytest.mark.parametrize(("finish", "words"), [("length", "max_tokens"), ("content_filter",) * 2])
async def test_a_reply_that_was_prevented_is_an_error(finish, words):
    with pytest.raises(ModelError, match=words.replace("_", ".")):
        await reply_to(delta(reasoning="hm"), delta(finish=finish))


async def test_an_empty_reply_and_a_refusal_are_replies():
    assert (await reply_to(STOP)).parts == []
    assert (await reply_to(delta(refusal="No."), STOP)).parts == [Text("No.")]


async def test_chunks_with_nothing_in_them_are_skipped():
    reply = await reply_to(
        {"choices": [], "prompt_filter_results": []},
        {"choices": None, "usage": None, "error": None},
        {"choices": [{"content_filter_results": {}}]},
        {"choices": [{"delta": None}]},
        {"choices": [None]},
        delta("a", tool_calls=None, reasoning_content=None),
        delta(tool_calls=[{"index": 0, "function": None}, None]),
        STOP,
    )
    assert reply.parts == [Text("a")]
    assert reply.usage == Usage(input_tokens=None, output_tokens=None)


async def test_the_last_usage_wins():
    reply = await reply_to(
        delta("a") | {"usage": {"prompt_tokens": 5, "completion_tokens": 1}},
        STOP,
        {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 2}},
        {"choices": [], "usage": None},
        DONE,
    )
    assert reply.usage == Usage(input_tokens=5, output_tokens=2)


ERROR = {"error": {"message": "out of memory"}}
ERRORS = {
    "then done": Reply(delta("a"), ERROR, DONE),
    "then the end": Reply(ERROR),
    "then a cut": Reply(ERROR, CUT),
    "a string": Reply({"error": "out of memory"}),
    "flat": Reply({"object": "error", "message": "out of memory"}),
    "in the choice": Reply({"choices": [ERROR | {"finish_reason": "error"}]}),
    "bare in a stream": Reply(delta("a"), json.dumps(ERROR, indent=2).encode()),
    "no stream": whole(ERROR),
    "no stream, in a list": whole([ERROR]),
    "no stream, other words": whole({"message": "out of memory"}),
}


@pytest.mark.parametrize("script", ERRORS.values(), ids=ERRORS)
async def test_an_error_under_200_is_raised_in_the_servers_words(script):
    with pytest.raises(ModelError, match=r"\(out of memory\)"):
        await reply_to(script)


async def test_a_whole_completion_stands_in_for_a_stream():
    emitted = []
    call = {"id": "x", "function": {"name": "f", "arguments": A}}
    body = {"choices": [{"message": {"content": "a", "tool_calls": [call]}}]}
    reply = await reply_to(whole(body), emit=emitted.append)
    assert emitted == [Text("a")]
    assert calls_of(reply) == [("f", {"a": 1}, None)]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"], ids=repr)
@pytest.mark.parametrize("size", [1, 1000])
async def test_framing(newline, size):
    text = "é\u2028\x85😀"
    event = json.dumps(delta(text), ensure_ascii=False).replace("[", "\ndata:[")
    stream = f"\ufeff: ping\n\nevent: chunk\nid: 1\ndata:{event}\n\ndata:\n\ndata: [DONE]"
    data = stream.replace("\n", newline).encode()
    pieces = [data[start : start + size] for start in range(0, len(data), size)]
    reply = await reply_to(Reply(*pieces, headers={"content-type": "text/plain; charset=latin-1"}))
    assert reply.parts == [Text(text)]


async def test_a_surrogate_pair_split_across_chunks_is_joined():
    assert (await reply_to(says("\ud83d", "\ude00"))).parts == [Text("😀")]


@pytest.mark.parametrize(
    "end",
    [[STOP], [DONE], [STOP, CUT], [DONE, CUT], [DONE, delta("b")], [STOP, b'data: {"usa', CUT]],
    ids=["reason", "done", "reason, cut", "done, cut", "done, more", "reason, half a chunk"],
)
async def test_either_marker_means_complete(end):
    assert (await reply_to(delta("a"), *end)).parts == [Text("a")]


@pytest.mark.parametrize(
    "end",
    [[], [CUT], [delta(finish="")], [b'data: {"choi']],
    ids=["end", "cut", "empty reason", "half a chunk"],
)
async def test_no_marker_means_cut_off(end):
    with pytest.raises(ModelError, match="cut its reply off"):
        await reply_to(fragment("f", A), *end)


async def test_thinking_among_the_content_stays_out_of_the_answer():
    emitted = []
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}
    script = Reply(delta([thinking, {"type": "text", "text": "a"}]), fragment("f"), STOP)
    reply = await reply_to(script, emit=emitted.append)
    assert emitted == [Reasoning("hm"), Text("a")]
    assert (said(*reply.parts).reasoning, said(*reply.parts).text) == ("hm", "a")
    assert "hm" not in json.dumps((await converse(script))[1])


@pytest.mark.parametrize(
    "fields", [["reasoning_content"], ["reasoning"], ["reasoning", "reasoning_content"]], ids=str
)
@pytest.mark.parametrize("pieces", [["h", "m"], [""]], ids=str)
async def test_reasoning_goes_back_as_it_came(fields, pieces):
    thoughts = [delta(**dict.fromkeys(fields, piece)) for piece in pieces]
    message = (await converse(Reply(*thoughts, fragment("f"), STOP)))[1][1]
    returned = {key: value for key, value in message.items() if key.startswith("reasoning")}
    assert returned == dict.fromkeys(fields, "".join(pieces))


async def test_a_server_that_sends_reasoning_content_gets_it_beside_every_call():
    thinks = Reply(delta(reasoning_content="hm"), fragment("f"), STOP)
    messages = (await converse(thinks, calls(("f", {}))))[2]
    assert [m["reasoning_content"] for m in messages if "tool_calls" in m] == ["hm", ""]


async def test_reasoning_details_go_back_as_whole_blocks():
    text = {"type": "reasoning.text", "index": 0}
    secret = {"type": "reasoning.encrypted", "index": 0, "data": "AA=="}
    script = Reply(
        delta(reasoning_details=[text | {"text": "h", "signature": ""}]),
        delta(reasoning_details=[text | {"text": "m"}]),
        delta(reasoning_details=[text | {"signature": "sig"}]),
        delta(reasoning_details=[text | {"text": "!"}, secret, secret]),
        fragment("f"),
        STOP,
    )
    assert (await reply_to(script)).parts[0].text == "hm!"
    assert (await converse(script))[1][1]["reasoning_details"] == [
        text | {"text": "hm", "signature": "sig"},
        text | {"text": "!"},
        secret,
        secret,
    ]


async def test_reasoning_that_its_own_server_refuses_is_left_out():
    def refuses(request):
        if any("reasoning" in message for message in request.json["messages"]):
            return fails(400, "property 'reasoning' is unsupported")
        return Reply(delta(reasoning="hm"), fragment("f"), STOP)

    async with serve(refuses) as server, connect(server) as model:
        history = [user("hi"), *as_stored(await ask(model))]
        await ask(model, *history)
        await ask(model, *history)
    assert ["reasoning" in r.json["messages"][1] for r in server.requests[1:]] == [1, 0, 0]


SIGNATURE = {"google": {"thought_signature": "c2ln+/=="}}
LONG_ID = "call_1__thought__" + "c2ln" * 50
SIGNED = Reply(
    delta(reasoning_content="hm"),
    fragment("f", A, id=LONG_ID, extra_content=SIGNATURE),
    fragment("f", B, id="y"),
    STOP,
)


async def test_signatures_go_back_unchanged():
    first, second = wire_calls((await converse(SIGNED))[1])
    assert (first["id"], first["extra_content"]) == (LONG_ID, SIGNATURE)
    assert "extra_content" not in second


@pytest.mark.parametrize("other", ["model", "server"])
async def test_nothing_bound_to_an_origin_goes_elsewhere(other):
    async with serve(SIGNED, "ok") as origin, serve("ok") as second:
        async with connect(origin) as model:
            history = [user("hi"), *as_stored(await ask(model))]
        server, name = (origin, "other") if other == "model" else (second, "m")
        async with connect(server, name) as model:
            await ask(model, *history)
    messages = server.requests[-1].json["messages"]
    assert not re.search("c2ln|reasoning|extra_content", json.dumps(messages))
    assert [bool(re.fullmatch("[a-z0-9]{9}", c["id"])) for c in wire_calls(messages)] == [1, 1]


@pytest.mark.parametrize("server_id", ["", None, "call_0"], ids=repr)
async def test_ids_on_the_wire_are_unique_and_stable(server_id):
    turn = Reply(*[fragment("f", A, index=index, id=server_id) for index in (0, 1)], STOP)
    _, earlier, later = await converse(turn, turn)
    ids = [call["id"] for call in wire_calls(later)]
    assert len(set(ids)) == 4
    assert ids == [message["tool_call_id"] for message in later if message["role"] == "tool"]
    assert later[: len(earlier)] == earlier
    assert ids[0] == server_id or not server_id
    assert all(re.fullmatch("[a-z0-9]{9}", each) for each in ids if each != server_id)


CALL = ToolCall(id="c", name="f")
ORDERS = {
    "two user messages": ([user("a"), user("b")], ["user: a\n\nb"]),
    "an empty reply": ([user("a"), said(), user("b")], ["user: a\n\nb"]),
    "a blank reply": ([user("a"), said(Text("\n")), user("b")], ["user: a\n\nb"]),
    "only reasoning": (
        [user("a"), said(Reasoning("hm"), interrupted=True), user("b")],
        ["user: a\n\nb"],
    ),
    "partial text": (
        [user("a"), said(Text("x"), interrupted=True), user("b")],
        ["user: a", "assistant: x", "user: b"],
    ),
    "two replies": (
        [user("a"), said(Text("x")), said(Text("y")), user("b")],
        ["user: a", "assistant: x\n\ny", "user: b"],
    ),
    "a user after a result": (
        [user("a"), said(CALL), result("c"), said(interrupted=True), user("b")],
        ["user: a", "assistant: None", "tool: ok", "assistant: (No reply was given.)", "user: b"],
    ),
}


@pytest.mark.parametrize(("history", "expected"), ORDERS.values(), ids=ORDERS)
async def test_role_order_is_repaired(history, expected):
    messages = (await sent(*history))["messages"]
    assert [f"{message['role']}: {message['content']}" for message in messages] == expected
    assert all(message.get("tool_calls") != [] for message in messages)


async def test_the_request():
    schema = {"type": "object", "properties": {}}
    tools = [ToolSpec(name="f", description="Do it.", parameters=schema)]
    async with serve("ok") as server, connect(server, extra_body={"temperature": 0}) as model:
        await ask(model, instruction="Be {brief}.", tools=tools)
        await ask(model)
    assert server.requests[0].json == {
        "model": "m",
        "stream": True,
        "stream_options": {"include_usage": True},
        "temperature": 0,
        "messages": [
            {"role": "system", "content": "Be {brief}."},
            {"role": "user", "content": "hi"},
        ],
        "tools": [
            {
                "type": "function",
                "function": {"name": "f", "description": "Do it.", "parameters": schema},
            }
        ],
    }
    assert "tools" not in server.requests[1].json


async def test_images_and_files():
    parts = [
        Image(b"img", "image/jpeg"),
        Image(url="https://example.invalid/a.png"),
        File(b"pdf", name="a.pdf"),
        File(b"1,2", "text/csv", name="a.csv"),
    ]
    [message] = (await sent(user("look"), user(*parts)))["messages"]
    pdf = {"filename": "a.pdf", "file_data": "data:application/pdf;base64,cGRm"}
    assert message["content"] == [
        {"type": "text", "text": "look"},
        {"type": "image_url", "image_url": {"url": "data:image/jpeg;base64,aW1n"}},
        {"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}},
        {"type": "file", "file": pdf},
        {"type": "text", "text": "a.csv:\n1,2"},
    ]


@pytest.mark.parametrize(
    ("value", "code", "content"),
    [
        ("a\0é\ud800", None, "a\0é\ufffd"),
        ("", None, '""'),
        (None, None, "null"),
        ({"é": [math.nan, "\udc00"]}, None, '{"é": [NaN, "\ufffd"]}'),
        ("it broke", "TOOL_ERROR", '{"error": "it broke", "error_code": "TOOL_ERROR"}'),
    ],
    ids=ascii,
)
async def test_results(value, code, content):
    body = await sent(user("a"), said(CALL), result("c", value, code))
    assert body["messages"][-1]["content"] == content


async def test_what_a_strict_server_could_not_read_is_made_readable():
    call = ToolCall(id="c", name="no such.tool", args={"a": math.nan})
    schema = {"type": "object", "properties": {}, "maximum": math.inf}
    tools = [ToolSpec(name="f", description="", parameters=schema)]
    body = await sent(user("a"), said(call), result("c"), tools=tools)
    [wire] = wire_calls(body["messages"])
    assert wire["function"] == {"name": "no_such_tool", "arguments": '{"a": null}'}
    assert body["tools"][0]["function"]["parameters"] == schema | {"maximum": None}


MEGABYTE = "x" * 2**20
FLOODS = {
    "text": (delta(MEGABYTE), 33, "32 MiB in one reply"),
    "blanks": (delta(" " * 2**20), 33, "32 MiB in one reply"),
    "arguments": (fragment("f", MEGABYTE), 33, "32 MiB in one reply"),
    "details": (delta(reasoning_details=[{"data": MEGABYTE}]), 33, "32 MiB in one reply"),
    "one line": (MEGABYTE.encode(), 65, "64 MiB in one event"),
    "calls": (delta(tool_calls=[{"index": n, "id": "x"} for n in range(4097)]), 1, "4,096 tool"),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", FLOODS)
async def test_a_reply_is_bounded(kind):
    step, count, words = FLOODS[kind]
    with pytest.raises(ModelError, match=words):
        await reply_to(*[step] * count, STOP)
