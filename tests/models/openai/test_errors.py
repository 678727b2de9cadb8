"""What OpenAIChat makes of each provider's errors, and how it changes a request that is refused."""

import json

import pytest

from tests.support.servers.openai_chat import DONE, Reply, calls, delta, fails, serve, whole
from trioagent import (
    Agent,
    ContextOverflow,
    File,
    Image,
    MediaRefused,
    ModelError,
    ModelMessage,
    ModelSettings,
    OpenAIChat,
    Reasoning,
    Runner,
    Text,
    ToolCall,
    ToolResult,
)

from .scripted import scripted, user

OK = [Text("ok")]


def error(status, message, **fields):
    return whole({"error": {"message": message, **fields}}, status=status)


async def test_an_error_in_a_stream_is_raised_however_it_is_marked():
    async with scripted() as chat:
        for marked in [
            b'error: {"code": 400, "message": "it broke"}\n\n',
            b"error: it broke\n",
            b'event: error\ndata: {"message": "it broke"}\n\n',
            b"data: it broke\nevent: error\n\n",
            b'{"error": {"message": "it broke"}}\n\n',
            {"code": 400, "message": "it broke"},
            {"choices": None, "base_resp": {"status_code": 1013, "status_msg": "it broke"}},
        ]:
            for before in ([], [delta("a")]):
                assert "(it broke)" in str(await chat.ask(Reply(*before, marked, DONE)))
        assert "no cause" in str(await chat.ask(Reply(b"event: error\n\n", DONE)))
        remark = {"message": "queued"}
        assert (await chat.ask(Reply(remark, delta("ok"), DONE))).parts == OK
        assert (await chat.ask(Reply(delta("ok", finish="stop"), remark, DONE))).parts == OK


async def test_a_passing_error_in_a_stream_is_retried_until_text_is_shown():
    async with scripted() as chat:
        for passing in [
            {"code": 429, "message": "later"},
            {"code": "rate_limit_exceeded", "type": "invalid_request_error", "message": "later"},
            {"type": "overloaded_error", "message": "later"},
            {"type": "server_error", "message": "later"},
            "Rate limit reached",
        ]:
            first = Reply(delta("", role="assistant"), {"error": passing}, DONE)
            assert (await chat.ask(first, "ok")).parts == OK
            assert type(await chat.ask(Reply(delta("a"), {"error": passing}), "ok")) is ModelError
        spent = {"error": {"code": "insufficient_quota", "message": "no more"}}
        assert "credit" in str(await chat.ask(Reply(spent), "ok"))


async def test_the_server_says_whether_and_when_to_try_again():
    async with scripted() as chat:
        for script in [
            fails(429, headers={"retry-after-ms": "90000", "retry-after": "1"}),
            fails(429, headers={"x-ms-retry-after-ms": "90000"}),
            fails(429, "Please retry after 90 seconds."),
            fails(429, "Rate limit is exceeded. Try again in 90 seconds."),
            fails(429, "Please try again in 1m30.2s."),
            error(429, "quota", details=[{"retryDelay": "90s"}]),
        ]:
            assert "try again in 90 s" in str(await chat.ask(script, "ok"))
        for script in [
            fails(429, headers={"retry-after-ms": "1", "retry-after": "90"}),
            fails(404, headers={"x-should-retry": "true"}),
            fails(409),
            fails(498),
            fails(429, "Too many tokens, please wait before trying again."),
            fails(429, "Limit of 8 input tokens per minute exceeded"),
            fails(504, "code = DeadlineExceeded desc = context deadline exceeded"),
        ]:
            assert (await chat.ask(script, "ok")).parts == OK
        assert "503" in str(await chat.ask(fails(503, headers={"x-should-retry": "false"}), "ok"))


async def test_the_real_cause_is_found_wherever_a_gateway_has_put_it():
    inner = json.dumps({"type": "error", "error": {"message": "the cause"}})
    async with scripted() as chat:
        for body in [
            {"error": {"message": "Provider returned error", "metadata": {"raw": inner}}},
            {"error": {"message": inner}},
            {"error": {"message": "Bad request", "innererror": {"message": "the cause"}}},
            {"error": "Bad Request", "message": "the cause"},
            {"errors": [{"message": "the cause"}], "success": False},
            {"message": {"detail": [{"loc": ["body"], "msg": "the cause", "input": "too long"}]}},
            [{"error": {"message": "Invalid", "details": [{"description": "the cause"}]}}],
        ]:
            message = str(await chat.ask(whole(body, status=400)))
            assert "the cause" in message
            assert "{" not in message


OVERFLOWS = [
    error(400, "No.", code="context_length_exceeded"),
    error(400, "the request exceeds the available context size, try increasing it"),
    error(400, "Provider returned error", metadata={"raw": "prompt is too long: 9 tokens > 8"}),
    error(400, "The input token count (9) exceeds the maximum number of tokens allowed (8)."),
    error(400, "'max_tokens' is too large: 9. This model's maximum context length is 8 tokens"),
    error(429, "Request too large for m on tokens per min (TPM): Limit 8, Requested 9."),
    error(400, "Request payload size exceeds the limit: 20971520 bytes."),
    error(400, "Invalid 'messages': array too long. Expected an array with maximum length 2048"),
    error(400, "too many tokens: total number of tokens in the prompt cannot exceed 8"),
    error(400, "max_tokens must be at least 1, got -9."),
    error(500, "Input is too long for requested model."),
    whole("<title>Request Entity Too Large</title>", status=413),
    Reply(b'error: {"code": 400, "type": "exceed_context_size_error"}\n\n', DONE),
]


async def test_an_overflow_is_named_and_not_asked_again():
    async with scripted() as chat:
        for script in OVERFLOWS:
            failed = await chat.ask(script, "ok", settings=ModelSettings(max_tokens=9))
            assert type(failed) is ContextOverflow, script.steps
        echo = {"detail": [{"loc": ["body"], "msg": "bad", "input": "prompt is too long"}]}
        assert type(await chat.ask(whole(echo, status=422))) is ModelError


async def test_a_refusal_that_may_be_of_a_picture_is_named():
    with_picture = {"messages": [user("look", Image(b"img"))]}
    with_text = {"messages": [user("look", File(b"1,2", "text/csv"))]}
    async with scripted(max_retries=0) as chat:
        for script in [
            error(400, "You uploaded an unsupported image.", code="image_parse_error"),
            error(400, "messages[0].content must be a string", param="messages[0].content"),
            error(400, "Bad request"),
            error(404, "No endpoints found that support image input"),
            error(500, "image input is not supported - hint: provide the mmproj"),
        ]:
            assert type(await chat.ask(script, **with_picture)) is MediaRefused, script.steps
            assert type(await chat.ask(script, **with_text)) is ModelError
        for script in [
            error(400, "Unsupported value", param="seed"),
            error(400, "API key not valid."),
            error(400, "Your credit balance is too low."),
            error(404, "The model m-vision does not exist"),
            error(429, "Rate limit reached for images"),
            error(500, "it failed"),
        ]:
            assert type(await chat.ask(script, **with_picture)) is ModelError, script.steps


async def test_audio_goes_as_audio():
    files = [File(b"abc", kind) for kind in ("audio/mpeg", "audio/x-wav", "audio/ogg; codecs=opus")]
    async with scripted() as chat:
        await chat.ask("ok", messages=[user(*files)])
    assert chat.requests[0].json["messages"][0]["content"] == [
        {"type": "input_audio", "input_audio": {"data": "YWJj", "format": format}}
        for format in ("mp3", "wav", "ogg")
    ]


def refusing(field, words):
    return lambda request: fails(400, words) if field in request.json else "ok"


async def test_one_unrelated_400_does_not_end_the_asking_for_usage():
    async with scripted() as chat:
        await chat.ask(error(400, "Unsupported value", param="seed"), "ok")
        assert chat.had("stream_options") == [True]
        await chat.ask(fails(400, "the upstream hiccuped"), "ok")
        await chat.ask("ok")
        assert chat.had("stream_options") == [True]


async def test_stream_options_are_given_up_after_two_refusals_that_name_nothing():
    async with scripted() as chat:
        for expected in ([True, False], [True, False], [False]):
            assert (await chat.ask(refusing("stream_options", "Bad request"))).parts == OK
            assert chat.had("stream_options") == expected


async def test_a_field_that_the_user_has_set_is_never_left_out():
    async with scripted() as chat:
        for field in ("response_format", "stream_options", "reasoning"):
            settings = ModelSettings(extra_body={field: {}})
            failed = await chat.ask(refusing(field, f"{field} is unknown"), settings=settings)
            assert f"{field} is unknown" in str(failed)


async def test_one_refused_schema_does_not_end_the_format_for_others():
    picky = refusing("response_format", "Invalid schema for response_format 'answer'")
    async with scripted() as chat:
        for script, expected in ((picky, [True, False]), ("ok", [True])):
            await chat.ask(script, output_schema={"type": "object"})
            assert chat.had("response_format") == expected


async def test_the_limit_goes_under_the_name_that_the_server_takes():
    old, new = "max_tokens", "max_completion_tokens"
    settings = ModelSettings(max_tokens=9)
    async with scripted() as chat:

        async def limits(script):
            await chat.ask(script, settings=settings)
            return [{k: v for k, v in r.json.items() if k in (old, new)} for r in chat.requests]

        for fault in ("is too large: 9", "must be between 1 and 8", "is above the maximum of 8"):
            assert await limits(refusing(old, f"{old} {fault}")) == [{old: 9}]
        assert await limits(fails(400, f"no {old}, and no {new}")) == [{old: 9}, {new: 9}]
        azure = refusing(old, f"'{old}' is not supported with this model. Use '{new}' instead.")
        assert await limits(azure) == [{old: 9}, {new: 9}]
        assert await limits(azure) == [{new: 9}]
        assert await limits(refusing(new, f"Unrecognized argument: {new}")) == [{new: 9}, {old: 9}]


def rejected(message="Failed to call a function."):
    generation = '<function=add>{"a": "x"}'
    return {"message": message, "code": "tool_use_failed", "failed_generation": generation}


async def add(a: int) -> int:
    return a + 1


@pytest.mark.parametrize(
    "rejection",
    [
        whole({"error": rejected()}, status=400),
        Reply(delta(reasoning="hm"), {"error": rejected()}),
        Reply(delta(finish="function_call_filter: MALFORMED_FUNCTION_CALL")),
    ],
    ids=["status", "stream", "finish"],
)
async def test_a_model_whose_call_the_server_rejects_tries_again(rejection):
    async with serve(rejection, calls(("add", {"a": 1})), "2", rejection) as server:
        agent = Agent("a", model=OpenAIChat("m", base_url=server.url, max_retries=0), tools=[add])
        async with Runner(agent) as runner:
            assert (await runner.run("go")).text == "2"
            assert "nothing ran" in server.requests[1].json["messages"][-1]["content"]
            with pytest.raises(ModelError, match="use another model"):
                await runner.run("go")
    assert len(server.requests) == 3 + 4


async def test_a_rejection_that_is_of_no_call_is_retried():
    async with scripted() as chat:
        for code in ("json_validate_failed", "tool_use_failed"):
            assert (await chat.ask(error(400, "Failed.", code=code), "ok")).parts == OK
            assert chat.had("stream_options") == [True, True]


def history_of_another_model():
    who, extra = {"run_id": "r", "author": "a"}, {"origin": "claude at elsewhere"}
    parts = (
        Reasoning("hm", extra=extra | {"signature": "c2ln"}),
        Reasoning("", extra=extra | {"block": {"type": "server_tool_use"}}),
        Text("Let me "),
        Text("see."),
        *(ToolCall(id=id, name="f", extra=extra | {"id": f"toolu_{id}"}) for id in "xy"),
    )
    results = [ToolResult(call_id=id, name="f", value="ok", **who) for id in "xy"]
    return [user("hi"), ModelMessage(parts=parts, **who), *results]


async def test_another_models_turn_is_given_what_this_server_wants():
    def answer(request):
        message = request.json["messages"][1]
        if "extra_content" not in message["tool_calls"][0]:
            return fails(400, "Function call is missing a thought_signature in functionCall parts.")
        if not message.get("reasoning_content"):
            return fails(400, "reasoning_content is missing in assistant tool call message")
        return "ok"

    async with scripted() as chat:
        assert (await chat.ask(answer, messages=history_of_another_model())).parts == OK
        _, first, *results = chat.requests[0].json["messages"]
        assert (first.keys(), first["content"]) == (
            {"role", "content", "tool_calls"},
            "Let me see.",
        )
        assert [call["id"] for call in first["tool_calls"]] == [r["tool_call_id"] for r in results]
        await chat.ask(answer, messages=history_of_another_model())
    [request] = chat.requests
    assert "skip_thought_signature_validator" in json.dumps(request.json)
