"""What OpenAIResponses makes of a response: its parts, its ending, its cost and its sources."""

from tests.models.openai.scripted import user
from tests.models.responses.scripted import TOOL, said, scripted
from tests.support.servers.openai_chat import DONE, Reply, whole
from tests.support.servers.openai_responses import (
    calls,
    events,
    item,
    refuses,
    responds,
    response,
    says,
    searches,
    thinks,
)
from trioagent import Citation, ModelSettings, Text, ToolCall, Usage


def text_and_reasoning(parts):
    message = said(*parts)
    return message.text, message.reasoning


def cut(reason):
    return {"status": "incomplete", "incomplete_details": {"reason": reason}}


def failed(code, message):
    return {"status": "failed", "error": {"code": code, "message": message}}


async def test_what_is_shown_is_what_is_returned():
    raw = thinks(content=[{"type": "reasoning_text", "text": "In full."}], encrypted_content="")
    cases = [
        (["Hello, there."], ("Hello, there.", "")),
        ([thinks("One.", "Two."), searches(), thinks("3."), "A"], ("A", "One.\n\nTwo.\n\n3.")),
        ([raw, "A"], ("A", "In full.")),
        ([says("Wait.", phase="commentary"), searches(), "So."], ("Wait.\n\nSo.", "")),
        (["<think>Hm, yes.</think>\n\nA <think>"], ("A <think>", "Hm, yes.")),
        ([], ("", "")),
    ]
    async with scripted() as api:
        for output, expected in cases:
            reply = await api.ask(responds(*output))
            assert text_and_reasoning(reply.parts) == text_and_reasoning(api.emitted) == expected
            assert (reply.model, reply.finish) == ("m-2030", "stop")
        assert (await api.ask(responds("Plain."))).parts == [Text("Plain.")]


async def test_commentary_stays_out_of_a_typed_answer_and_goes_back_with_its_phase():
    output = says("Let me see.", phase="commentary"), says("[1]", phase="final_answer")
    async with scripted() as api:
        reply = await api.ask(responds(*output), output_schema={"type": "array"})
        assert text_and_reasoning(reply.parts) == ("[1]", "Let me see.")
        assert text_and_reasoning(api.emitted) == ("[1]", "Let me see.")
        untyped = await api.ask(responds(*output))
        for parts in (reply.parts, untyped.parts):
            await api.ask(responds("ok"), messages=[user("a"), said(*parts), user("b")])
            sent = api.requests[0].json["input"][1:3]
            assert [(each["content"], each["phase"]) for each in sent] == [
                ("Let me see.", "commentary"),
                ("[1]", "final_answer"),
            ]


async def test_the_forms_that_a_response_comes_in():
    output = thinks("Hm."), says("Both."), calls("f", a=1), calls("f", a=2)
    last = {"type": "response.completed", "response": response(*output)}
    without_indexes = [{k: v for k, v in e.items() if k != "output_index"} for e in events(*output)]
    no_output = last | {"response": response()}
    async with scripted() as api:
        expected = await api.ask(responds(*output))
        assert [call.args for call in said(*expected.parts).calls] == [{"a": 1}, {"a": 2}]
        assert expected.finish == "tool_calls"
        for form in [
            whole(response(*output)),
            Reply(last, DONE),
            Reply(*events(*output), no_output),
            Reply(*without_indexes, no_output),
            Reply({"type": "keepalive"}, {"type": None}, {"type": "response.refusal.delta"}, last),
        ]:
            assert await api.ask(form) == expected


async def test_endings():
    refusal = says("", content=[{"type": "refusal", "refusal": "I can't."}])
    approval = item("mcp_approval_request", "mcpr")
    cases = [
        (whole(response(says("A"), status="complete")), "stop", "A", ""),
        (whole(response(status="queued")), "error", "", "queued"),
        (responds(refusal), "refusal", "I can't.", ""),
        (responds("1, 2", **cut("max_output_tokens")), "length", "1, 2", ""),
        (responds("Take 1", **cut("content_filter")), "content_filter", "Take 1", "content_filter"),
        (responds(**cut("content_filter")), "content_filter", "", "content_filter"),
        (responds("A", **cut("max_messages")), "error", "A", "incomplete: max_messages"),
        (responds("A", status="cancelled"), "error", "A", "cancelled"),
        (responds("A", output=[], **failed("server_error", "Oh.")), "error", "A", "Oh."),
        (responds("A", **failed("bio_policy", "No.")), "content_filter", "A", "No."),
        (
            responds("A", **failed("context_length_exceeded", "Big.")),
            "context_overflow",
            "A",
            "Big",
        ),
        (responds(**failed("other", "Paid for.")), "error", "", "Paid for."),
        (responds(thinks("Hm."), **cut("max_output_tokens")), "length", "", ""),
        (responds(approval), "error", "", "mcp_approval_request"),
    ]
    async with scripted() as api:
        for played, finish, text, detail in cases:
            reply = await api.ask(played)
            assert (reply.finish, said(*reply.parts).text) == (finish, text)
            assert detail in reply.finish_detail
            assert (reply.usage.tokens, len(api.requests)) == (9, 1)

        # This is llama.cpp, which has no word for the limit.
        for limit, finish in [(2, "length"), (3, "stop")]:
            reply = await api.ask(responds("1, 2"), settings=ModelSettings(max_tokens=limit))
            assert reply.finish == finish


async def test_a_text_that_was_never_done_is_kept():
    *begun, _ = events(says("The safe dose is 1"))
    last = {"type": "response.incomplete", "response": response(**cut("content_filter"))}
    async with scripted() as api:
        reply = await api.ask(Reply(*begun, last))
    assert (reply.parts, reply.finish) == ([Text("The safe dose is 1")], "content_filter")


async def test_a_call_that_cannot_be_read_has_an_error():
    rejected = refuses("Failed to call a function.", code="tool_use_failed")
    cases = [
        (responds(calls("f", '{"a": 1}{"a": 2}')), "nothing ran"),
        (responds(calls("f", '{"a": '), **cut("max_output_tokens")), "token limit"),
        (responds(calls("f", ""), **cut("max_output_tokens")), "token limit"),
        (responds(calls("f", "[]")), "not a JSON object"),
        (rejected, "the server rejected the call"),
    ]
    async with scripted() as api:
        for played, words in cases:
            [call] = (await api.ask(played, tools=[TOOL])).parts
            assert isinstance(call, ToolCall)
            assert (call.name, words in call.error) == ("f", True)


async def test_usage():
    usage = {
        "input_tokens": 100,
        "input_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 30},
        "output_tokens": 20,
        "output_tokens_details": {"reasoning_tokens": 15},
        "total_tokens": 120,
    }
    hidden = {"input_tokens": 100, "output_tokens": 25, "total_tokens": 25_125}
    async with scripted() as api:
        got = (await api.ask(responds("A", usage=usage))).usage
        assert got == Usage(input_tokens=100, output_tokens=20)
        assert (got.cache_read_tokens, got.cache_write_tokens, got.reasoning_tokens) == (60, 30, 15)
        assert (await api.ask(responds("A", usage=hidden))).usage.tokens == 25_125
        assert (await api.ask(responds("A", usage=None))).usage == Usage()


async def test_citations_point_into_the_whole_text():
    page = {"type": "url_citation", "url": "https://example.com", "title": "Page"}
    file = {"type": "file_citation", "file_id": "file-1", "filename": "a.pdf", "index": 6}
    answer = says("It is sunny.", annotations=[page | {"start_index": 6, "end_index": 11}, file])
    async with scripted() as api:
        reply = await api.ask(responds("Wait.", searches(), answer))
    assert reply.citations == [
        Citation(url="https://example.com", title="Page", start=13, end=18),
        Citation(title="a.pdf", start=13, end=13),
    ]
    assert said(*reply.parts).text[13:18] == "sunny"


async def test_a_picture_is_an_answer_and_a_search_is_none():
    picture = item("image_generation_call", "ig", result="cG5n")
    async with scripted() as api:
        assert (await api.ask(responds(picture))).has_server_output
        assert not (await api.ask(responds(searches()))).has_server_output
