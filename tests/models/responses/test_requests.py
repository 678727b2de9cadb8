"""What OpenAIResponses sends, and which options it refuses."""

import math
import subprocess
import sys

import openai
import pytest

from tests.models.openai.scripted import user
from tests.models.responses.scripted import TOOL, kinds, said, scripted
from tests.support.servers.openai_responses import item, refuses, responds, searches, thinks
from trioagent import File, Image, ModelError, ModelSettings, ToolSpec
from trioagent.openai import OpenAIResponses

OK = responds("ok")
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}


async def test_the_request():
    async with scripted(api_key="sk-key", reasoning={"effort": "low", "summary": "auto"}) as api:
        settings = ModelSettings(
            temperature=0,
            max_tokens=50,
            tool_choice="f",
            extra_body={"reasoning": {"effort": "high"}, "include": ["more"], "seed": 1},
        )
        await api.ask(OK, instruction="Be brief.", tools=[TOOL], settings=settings)
    [request] = api.requests
    assert (request.target, request.headers["authorization"]) == ("/v1/responses", "Bearer sk-key")
    function = {"name": "f", "description": "Do it.", "parameters": TOOL.parameters}
    assert request.json == {
        "model": "m",
        "stream": True,
        "store": False,
        "include": ["reasoning.encrypted_content", "more"],
        "instructions": "Be brief.",
        "input": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "hi"}]}
        ],
        "tools": [{"type": "function", **function, "strict": False}],
        "tool_choice": {"type": "function", "name": "f"},
        "reasoning": {"effort": "high", "summary": "auto"},
        "temperature": 0,
        "max_output_tokens": 50,
        "seed": 1,
    }


async def test_media_and_awkward_values():
    message = user(
        "a\ud800",
        Image(b"png"),
        Image(url="https://example.com/a.png"),
        File(b"pdf"),
        File(b"wav", "audio/wav"),
        File(b"a,b", "text/csv", name="t.csv"),
    )
    pair = {"type": "array", "prefixItems": [{"type": "number", "maximum": math.inf}] * 2}
    union = {"anyOf": [{"type": "object", "properties": {"pair": pair}}, SCHEMA]}
    async with scripted() as api:
        tools = [ToolSpec(name="f", description="", parameters=union)]
        await api.ask(OK, messages=[message], tools=tools)
    [request] = api.requests
    assert "authorization" not in request.headers
    assert request.json["input"][0]["content"] == [
        {"type": "input_text", "text": "a\ufffd"},
        {"type": "input_image", "image_url": "data:image/png;base64,cG5n", "detail": "auto"},
        {"type": "input_image", "image_url": "https://example.com/a.png", "detail": "auto"},
        {
            "type": "input_file",
            "filename": "file.pdf",
            "file_data": "data:application/pdf;base64,cGRm",
        },
        {"type": "input_audio", "audio_url": "data:audio/wav;base64,d2F2"},
        {"type": "input_text", "text": "t.csv:\na,b"},
    ]
    parameters = request.json["tools"][0]["parameters"]
    assert "anyOf" not in parameters
    assert "items" in parameters["properties"]["pair"]


async def test_a_format_is_given_up_only_when_it_is_the_cause():
    async with scripted(extra_body={"text": {"verbosity": "low"}}) as api:
        assert "400" in str(await api.ask(refuses("Bad temperature."), output_schema=SCHEMA))
        [request] = api.requests
        form = {"type": "json_schema", "name": "answer", "schema": SCHEMA, "strict": False}
        assert request.json["text"] == {"format": form, "verbosity": "low"}

        await api.ask(
            refuses("Invalid schema.", param="text.format.schema"), OK, output_schema=SCHEMA
        )
        assert ["format" in each.json["text"] for each in api.requests] == [True, False]
        for schema, tools, expected in [
            (SCHEMA, [], False),
            (TOOL.parameters, [], True),
            (TOOL.parameters, [TOOL], False),
        ]:
            await api.ask(OK, output_schema=schema, tools=tools)
            assert ["format" in each.json["text"] for each in api.requests] == [expected]


async def test_a_model_that_cannot_encrypt_is_asked_to_only_once():
    refusal = refuses("Encrypted content is not supported with this model.", param="include")
    async with scripted() as api:
        assert "not supported" in str(await api.ask(refusal))
        await api.ask(refusal, OK)
        assert api.had("include") == [True, False]
        await api.ask(OK)
        assert api.had("include") == [False]


async def test_the_items_of_server_tools_go_back():
    tools = [{"type": "web_search"}, {"type": "code_interpreter", "container": {"type": "auto"}}]
    search = searches()
    code = item("code_interpreter_call", "ci", code="1", container_id="c", outputs=None)
    picture = item("image_generation_call", "ig", result="cG5n")
    sent_only = {"action": "generate", "revised_prompt": "A cat."}
    output = thinks(), search | {"created_by": "x"}, code, picture | sent_only, ""
    async with scripted(server_tools=tools) as api:
        reply = await api.ask(responds(*output), settings=ModelSettings(tool_choice="web_search"))
        first = api.requests[0].json
        await api.ask(OK, messages=[user("a"), said(*reply.parts), user("b")])
    assert (first["tools"], first["tool_choice"]) == (tools, {"type": "web_search"})
    assert "code_interpreter_call.outputs" in first["include"]
    assert api.requests[0].json["input"][2:5] == [search, code, picture]
    assert kinds(api.requests[0])[5:] == ["assistant*", "user"]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"extra_body": {"previous_response_id": "r"}}, ValueError, "history is in the store"),
        ({"extra_body": {"background": True}}, ValueError, "a stop could not"),
        ({"extra_body": {"tools": []}}, ValueError, "server_tools"),
        ({"extra_body": []}, TypeError, "must be a dict"),
        ({"reasoning": "high"}, TypeError, "effort"),
        ({"reasoning": {}, "extra_body": {"reasoning": {}}}, ValueError, "give it once"),
        ({"server_tools": ["web_search"]}, TypeError, "list of dicts"),
        ({"server_tools": [{"type": "computer"}]}, ValueError, "does not run"),
        ({"server_tools": [{"type": "shell"}]}, ValueError, "does not run"),
        ({"server_tools": [{"type": "mcp"}]}, ValueError, "require_approval"),
        ({"headers": {"a": "b\n"}}, ValueError, "one line"),
        ({"idle_timeout": 0}, ValueError, "idle_timeout"),
        ({"api_key": 1}, TypeError, "api_key"),
        ({"client": "sk-key"}, TypeError, "AsyncOpenAI"),
    ],
)
def test_a_bad_option(options, error, words):
    with pytest.raises(error, match=words):
        OpenAIResponses("m", **options)


async def test_a_bad_client():
    with openai.OpenAI(api_key="k") as sync, pytest.raises(TypeError, match="not OpenAI"):
        OpenAIResponses("m", client=sync)
    async with openai.AsyncOpenAI(api_key="k") as client:
        with pytest.raises(ValueError, match="to the client"):
            OpenAIResponses("m", client=client, api_key="k")


async def test_a_setting_that_cannot_be_honoured_sends_nothing():
    async with scripted() as api:
        for words, settings in [
            ("conversation", ModelSettings(extra_body={"conversation": "c"})),
            ("tool_choice", ModelSettings(tool_choice="required")),
        ]:
            error = await api.ask(OK, settings=settings)
            assert isinstance(error, ModelError)
            assert (words in str(error), api.requests) == (True, [])


async def test_a_summary_is_asked_for_without_tools():
    options = {"server_tools": [{"type": "web_search"}], "extra_body": {"tool_choice": "required"}}
    async with scripted(**options) as api:
        for is_summary in (False, True):
            await api.ask(OK, is_summary=is_summary)
            assert api.had("tools") == api.had("tool_choice") == [not is_summary]


@pytest.mark.slow
def test_the_sdk_is_loaded_late_and_named_when_it_is_missing():
    def run(code):
        return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)

    made = "import sys, trioagent.openai as o; o.OpenAIResponses('m')"
    assert run(f"{made}; print('openai' in sys.modules)").stdout == "False\n"
    missing = run("import sys; sys.modules['openai'] = None; import trioagent.openai")
    assert missing.stderr.splitlines()[-1].endswith("pip install 'trioagent[openai]'")
