"""What Claude sends: options, media, formats and marks for the cache."""

import base64
import json
import math

import pydantic
import pytest

from tests.models.claude.common import SEARCH, ask, connect, exchange, failure, said, user
from tests.support.servers.anthropic_messages import (
    Strict,
    fails,
    says,
    search,
    text,
    unmarked,
    use,
)
from tests.support.servers.openai_chat import serve
from trioagent import (
    File,
    Image,
    MediaRefused,
    ModelError,
    ModelSettings,
    Text,
    ToolResult,
    ToolSpec,
)
from trioagent.anthropic import Claude

JPEG = b"\xff\xd8\xff\xe0"
ADD = ToolSpec(name="add", description="Add.", parameters={"type": "object", "properties": {}})


async def sent(**arguments):
    _, [body] = await exchange(Strict([text("Yes.")]), **arguments)
    return body


async def test_an_agents_settings_go_over_the_models():
    options = {"extra_body": {"max_tokens": 9, "service_tier": "auto", "top_p": 1}}
    settings = ModelSettings(max_tokens=7, tool_choice="required", extra_body={"top_p": 0.5})
    body = await sent(options=options, settings=settings, instruction="Be kind.", tools=[ADD])
    assert unmarked(body) == {
        "model": "m",
        "stream": True,
        "system": [text("Be kind.")],
        "messages": [{"role": "user", "content": [text("hi")]}],
        "tools": [{"name": "add", "description": "Add.", "input_schema": ADD.parameters}],
        "tool_choice": {"type": "any"},
        "max_tokens": 7,
        "service_tier": "auto",
        "top_p": 0.5,
    }
    body = await sent(settings=ModelSettings(tool_choice="add"), tools=[ADD])
    assert body["tool_choice"] == {"type": "tool", "name": "add"}
    serial = {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}
    assert "tool_choice" in await sent(options={"extra_body": serial}, tools=[ADD])
    assert "tool_choice" not in await sent(options={"extra_body": serial})


async def test_a_setting_that_the_server_refuses_is_not_dropped():
    refusal = fails(400, "`temperature` is not supported with thinking.")
    error, count = await failure(refusal, settings=ModelSettings(temperature=0))
    assert ("temperature" in str(error), count) == (True, 1)
    error, count = await failure(says("Hi."), settings=ModelSettings(extra_body={"tools": []}))
    assert ("server_tools" in str(error), count) == (True, 0)
    error, count = await failure(says("Hi."), settings=ModelSettings(tool_choice="required"))
    assert ("tool_choice" in str(error), count) == (True, 0)
    error, _ = await failure(fails(400, "system.0.cache_control: Extra inputs are not permitted"))
    assert "cache=False" in str(error)


@pytest.mark.parametrize(
    ("thinking", "expected", "limit"),
    [
        (True, {"type": "adaptive", "display": "summarized"}, 32_000),
        (False, {"type": "disabled"}, 32_000),
        (40_000, {"type": "enabled", "budget_tokens": 40_000}, 48_000),
        ({"type": "between_tools"}, {"type": "between_tools"}, 32_000),
    ],
)
async def test_thinking(thinking, expected, limit):
    body = await sent(options={"thinking": thinking})
    assert (body["thinking"], body["max_tokens"]) == (expected, limit)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"thinking": 5}, "1024"),
        ({"thinking": "high"}, "thinking must be"),
        ({"thinking": True, "extra_body": {"thinking": {}}}, "give it once"),
        ({"server_tools": [print]}, "give functions to the agent"),
        ({"server_tools": [{"type": "bash_20250124", "name": "bash"}]}, "does not run"),
        ({"cache": "2h"}, "cache must be"),
        ({"extra_body": {"system": "x"}}, "cannot set 'system'"),
        ({"headers": {"a": "b\nc"}}, "one line"),
        ({"idle_timeout": 0}, "idle_timeout"),
        ({"api_key": 5}, "api_key must be a string"),
        ({"client": object()}, "async client"),
    ],
)
def test_a_bad_option_is_refused_where_it_is_written(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        Claude("m", **options)


async def test_the_cache_is_marked_where_the_last_request_ended_too():
    messages = [user("1"), said(Text("a")), user("2"), said(Text("b")), user("3", "4")]
    body = await sent(messages=messages, instruction="Be kind.", options={"cache": "1h"})
    blocks = [*body["system"], *(b for message in body["messages"] for b in message["content"])]
    marks = {block["text"]: block["cache_control"] for block in blocks if "cache_control" in block}
    assert marks == dict.fromkeys(["Be kind.", "2", "4"], {"type": "ephemeral", "ttl": "1h"})  # noqa: RUF024

    assert (await sent(tools=[ADD]))["tools"][0]["cache_control"] == {"type": "ephemeral"}
    assert "cache_control" not in json.dumps(await sent(tools=[ADD], options={"cache": False}))


async def test_a_summary_is_asked_for_without_tools_and_is_not_cached():
    extra_body = {"mcp_servers": [], "tool_choice": {"type": "any"}, "service_tier": "auto"}
    body = await sent(options={"server_tools": [SEARCH], "extra_body": extra_body}, is_summary=True)
    assert body.keys() == {"model", "stream", "messages", "max_tokens", "service_tier"}
    assert body == unmarked(body)


async def test_pictures_and_files():
    data = base64.b64encode(JPEG).decode()
    jpeg = {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": data}}
    notes = File(b"Milk.", "text/markdown", name="notes.md")
    message = user(
        Image(JPEG),
        Image(url=f"data:image/jpeg;base64,{data}"),
        File(JPEG, "image/jpg"),
        Image(url="https://a.example/a.png"),
        File(b"%PDF", name="a.pdf"),
        notes,
    )
    pdf = {"type": "base64", "media_type": "application/pdf", "data": "JVBERg=="}
    assert unmarked(await sent(messages=[message]))["messages"][0]["content"] == [
        *[jpeg] * 3,
        {"type": "image", "source": {"type": "url", "url": "https://a.example/a.png"}},
        {"type": "document", "source": pdf, "title": "a.pdf"},
        text("notes.md:\nMilk."),
    ]
    body = await sent(messages=[user(notes)], options={"cite_files": True})
    [document] = body["messages"][0]["content"]
    assert (document["source"]["data"], document["citations"]) == ("Milk.", {"enabled": True})


@pytest.mark.parametrize(
    ("part", "requests"),
    [(File(b"RIFF", "audio/wav"), 0), (Image(b"BM", "image/bmp"), 0), (Image(b"junk"), 1)],
)
async def test_media_that_claude_cannot_read(part, requests):
    error, count = await failure(fails(400, "Could not process image"), messages=[user(part)])
    assert (type(error), count) == (MediaRefused, requests)


async def test_a_schema_is_put_in_a_form_that_the_server_takes():
    field = {"type": "number", "default": math.nan}
    union = {"anyOf": [{"type": "object", "properties": {name: field}} for name in "ab"]}
    body = await sent(tools=[ToolSpec(name="t", description="\ud800", parameters=union)])
    assert list(body["tools"][0]["input_schema"]["properties"]) == ["a", "b"]


async def test_parameters_go_under_names_that_the_server_takes():
    names = ["$top", "_top", "größe", "x" * 70, ""]
    schema = {"type": "object", "properties": dict.fromkeys(names, {}), "required": names}  # noqa: RUF024
    tools = [ToolSpec(name="t", description="", parameters=schema)]

    def call_with_all(request):
        [tool] = request.json["tools"]
        assert list(tool["input_schema"]["properties"]) == tool["input_schema"]["required"]
        given.append(use("t", **{n: i for i, n in enumerate(tool["input_schema"]["required"])}))
        return Strict(given[-1:])(request)

    given = []
    async with serve(call_with_all) as server, connect(server.url) as model:
        [call] = (await ask(model, tools=tools)).parts
        result = ToolResult(run_id="r", author="a", call_id=call.id, name="t", value="ok")
        await ask(model, user("hi"), said(call), result, tools=tools)
    assert call.args == {name: index for index, name in enumerate(names)}
    assert given[0]["input"]["_top"] == 1
    assert server.requests[1].json["messages"][1]["content"] == given[:1]


class Rating(pydantic.BaseModel):
    stars: int = pydantic.Field(ge=1)


async def test_an_answer_is_held_to_its_schema_until_the_server_refuses_that():
    schema, effort = Rating.model_json_schema(), {"effort": "low"}
    refusal = fails(400, "output_config.format.schema: too complex")
    unrelated = fails(400, "output_config.task_budget: not today")
    async with serve(unrelated, unrelated, refusal, says("{}")) as server:
        async with connect(server.url, extra_body={"output_config": effort}) as model:
            with pytest.raises(ModelError, match="not today"):
                await ask(model, output_schema=schema)
            await ask(model, output_schema=schema)
            await ask(model, output_schema=schema)
    first, *later = [request.json["output_config"] for request in server.requests[2:]]
    assert first["effort"] == "low"
    assert first["format"]["schema"]["additionalProperties"] is False
    assert "minimum" not in first["format"]["schema"]["properties"]["stars"]
    assert later == [effort, effort]


@pytest.mark.parametrize(
    ("kind", "tools"), [(dict[str, int], []), (tuple[int, str], []), (list, []), (Rating, [ADD])]
)
async def test_no_format_is_forced_that_would_change_the_answer(kind, tools):
    schema = pydantic.TypeAdapter(kind).json_schema()
    assert "output_config" not in await sent(output_schema=schema, tools=tools)


async def test_results_that_the_server_will_not_take_back_stay_out():
    stale = fails(400, "messages.1.content.1: Invalid `encrypted_content` in `search_result` block")
    script = (says(*search(), "Blue."), stale, says("Yes."))
    async with serve(*script) as server, connect(server.url, server_tools=[SEARCH]) as model:
        messages = [user("hi")]
        for _ in range(3):
            messages += [said(*(await ask(model, *messages)).parts), user("Sure?")]
    replies = [request.json["messages"][1]["content"] for request in server.requests[1:]]
    assert [len(blocks) for blocks in replies] == [3, 1, 1]
