"""What is particular to one kind of ADK model, and what `from_adk` refuses of a model."""

import asyncio
import base64
import json
import subprocess
import sys
import textwrap

import pytest
from google.adk.models import FallbackModel
from google.adk.models.base_llm import BaseLlm
from google.adk.models.google_llm import Gemini
from google.adk.models.llm_response import LlmResponse
from google.adk.tools.function_tool import FunctionTool
from google.adk.tools.google_search_tool import google_search
from google.adk.tools.load_artifacts_tool import load_artifacts_tool
from google.genai import Client, types

from tests.bridge.adk import provider_servers
from tests.bridge.adk.provider_servers import KEY, SIGNATURE, block, parts, root
from tests.support.basics import scripted, until
from tests.support.servers.openai_chat import Reply, calls, fails, serve
from trioagent import (
    Abort,
    Agent,
    File,
    Image,
    ModelError,
    ModelMessage,
    ModelSettings,
    OpenAIChat,
    Runner,
    Sequential,
    Text,
    TextDelta,
    UserMessage,
    current_stop_reason,
)
from trioagent.testing import call
from trioagent_bridge import call_asyncio
from trioagent_bridge.adk import from_adk
from trioagent_bridge.adk._content import from_user_parts, to_content

pytestmark = [provider_servers.THEIR_WARNINGS, pytest.mark.slow]

GEMINI = provider_servers.Gemini()
ANTHROPIC = provider_servers.Anthropic()


def gemini(server, **options):
    return from_adk(GEMINI.llm(server, None), **options)


async def look():
    return {"seen": True}


async def ask(model, message="go", *, store=None):
    async with Runner(Agent("agent", model=model, tools=[look]), store=store) as runner:
        return await runner.run(message, session="s")


def said(text, **fields):
    return LlmResponse(content=types.ModelContent(text), **fields)


class Own(BaseLlm):
    """A user's own model. Its script holds responses, errors and async functions."""

    model: str = "own"
    script: list
    asked: int = 0

    async def generate_content_async(self, llm_request, stream=False):
        self.asked += 1
        for step in self.script:
            if isinstance(step, Exception):
                raise step
            if callable(step):
                await step()
            else:
                yield step


async def test_a_model_of_ones_own_need_not_stream():
    llm = Own(script=[said("All at once.")])
    record = await ask(from_adk(llm))
    assert (record.text, record.usage.input_tokens, llm.asked) == ("All at once.", None, 1)


async def test_a_model_of_ones_own_hears_why_it_is_stopped(loop_kind):
    heard = []

    async def wait():
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError as cancel:
            await asyncio.sleep(0)
            heard.extend([*cancel.args, current_stop_reason()])
            raise

    model = from_adk(Own(script=[said("So", partial=True), wait]))
    async with Runner(Agent("agent", model=model)) as runner, runner.start("go") as run:
        await until(run, TextDelta)
        run.stop(Abort("enough"))
    assert heard == [Abort("enough")] * 2


async def test_an_error_without_a_secret_stays_as_the_cause():
    error = LookupError("a bug")
    with pytest.raises(ModelError, match="LookupError: a bug") as caught:
        await ask(from_adk(Own(script=[error])))
    assert caught.value.__cause__ is error


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ([], "cut off"),
        ([said("So", partial=True)], "cut off"),
        ([LlmResponse(error_code="BUSY", error_message="Later.")], r"BUSY \(Later.\)"),
        ([LlmResponse(error_message="Later.")], "Later."),
    ],
)
async def test_a_model_of_ones_own_with_no_whole_reply_fails(script, words):
    with pytest.raises(ModelError, match=words):
        await ask(from_adk(Own(script=script)))


@pytest.mark.parametrize(
    ("chunk", "words"),
    [
        ({"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}}, "PROHIBITED_CONTENT"),
        (parts(finish="MALFORMED_FUNCTION_CALL"), "MALFORMED_FUNCTION_CALL"),
        (parts({"text": "Hm", "thought": True}, finish="MAX_TOKENS"), "max_output_tokens"),
        (parts({"inlineData": {"mimeType": "image/png", "data": "AA=="}}, finish="STOP"), "png"),
        ({"error": {"code": 503, "message": "Overloaded"}}, "Overloaded.*try again later"),
    ],
)
async def test_what_gemini_sends_in_place_of_an_answer_is_named(chunk, words):
    async with serve(Reply(chunk)) as server:
        with pytest.raises(ModelError, match=words):
            await ask(gemini(server))


async def test_all_that_gemini_needs_back_comes_back_from_the_store(tmp_path):
    signature = base64.urlsafe_b64encode(base64.b64decode(SIGNATURE)).decode()
    sent = [
        {"executableCode": {"code": "print(1)", "language": "PYTHON"}},
        {"codeExecutionResult": {"outcome": "OUTCOME_OK", "output": "1"}},
        {"text": "It is 1.", "thoughtSignature": signature},
        {"text": "", "thoughtSignature": signature},
    ]
    async with serve(Reply(*map(parts, sent), parts(finish="STOP")), GEMINI.says("Yes")) as server:
        record = await ask(gemini(server), store=tmp_path / "runs.db")
        await ask(gemini(server), "sure?", store=tmp_path / "runs.db")
    assert (record.text, record.reasoning) == ("It is 1.", "")
    assert server.requests[1].json["contents"][1]["parts"] == sent


async def test_results_go_back_together_as_adk_shapes_them():
    async def count():
        return 3

    names = ["look", "count", "no such"]
    reply = Reply(parts(*({"functionCall": {"name": name}} for name in names), finish="STOP"))
    async with serve(reply, GEMINI.says("Done.")) as server:
        async with Runner(Agent("agent", model=gemini(server), tools=[look, count])) as runner:
            await runner.run("go")
    *_, results = server.requests[1].json["contents"]
    seen, three, unknown = (part["functionResponse"] for part in results["parts"])
    assert (seen["response"], three["response"]) == ({"seen": True}, {"result": 3})
    assert (unknown["name"], list(unknown["response"])) == ("no_such", ["error"])


async def test_another_kind_of_model_gets_no_provider_data(store):
    replies = GEMINI.thinks_and_calls("look", {}), GEMINI.says("One."), calls(("look", {})), "Two."
    async with serve(*replies, GEMINI.says("Three.")) as server:
        await ask(gemini(server), store=store)
        await ask(OpenAIChat("m", base_url=server.url), store=store)
        await ask(gemini(server), store=store)
    assert "Let me see." not in json.dumps(server.requests[2].json)
    assert "Let me see." in json.dumps(server.requests[4].json)
    assert "srv_look" not in json.dumps(server.requests[4].json)


async def test_config_and_the_servers_tools_are_sent_and_sources_are_kept():
    sources = {"webSearchQueries": ["trio"]}
    async with serve(Reply(parts({"text": "Hi"}, finish="STOP", groundingMetadata=sources))) as s:
        config = types.GenerateContentConfig(temperature=0.25)
        model = gemini(s, tools=[google_search], config=config)
        async with Runner(Agent("agent", model=model, tools=[look])) as runner:
            await runner.run("go")
            async with runner.start("go") as run:
                message = await until(run, ModelMessage)
    functions, search = sorted(s.requests[1].json["tools"], key=list)
    assert (functions["functionDeclarations"][0]["name"], search) == ("look", {"googleSearch": {}})
    assert s.requests[1].json["generationConfig"]["temperature"] == 0.25
    assert message.parts[-1].extra["grounding_metadata"] == {"web_search_queries": ["trio"]}


async def test_an_agents_settings_are_sent_over_the_config():
    settings = ModelSettings(
        temperature=0.5,
        max_tokens=9,
        tool_choice="look",
        extra_body={"extra": 1},
        extra_headers={"X-Team": "blue"},
    )
    async with serve(GEMINI.says("Hi")) as server:
        model = gemini(server, config=types.GenerateContentConfig(temperature=0, top_k=2))
        async with Runner(Agent("agent", model=model, tools=[look], settings=settings)) as runner:
            await runner.run("go")
    [request] = server.requests
    sent = request.json["generationConfig"]
    assert (sent["temperature"], sent["maxOutputTokens"], sent["topK"]) == (0.5, 9, 2)
    calling = {"mode": "ANY", "allowedFunctionNames": ["look"]}
    assert request.json["toolConfig"]["functionCallingConfig"] == calling
    assert (request.json["extra"], request.headers["x-team"]) == (1, "blue")


async def test_a_schema_is_sent_and_corrections_and_other_agents_come_as_the_users_text():
    async with serve(GEMINI.says("Many"), GEMINI.says("[3]")) as server:
        first = scripted(call("look"), "I saw three.", name="first", tools=[look])
        second = Agent("second", model=gemini(server), output_type=list[int])
        async with Runner(Sequential("both", [first, second])) as runner:
            assert (await runner.run("go")).output == [3]
    body = server.requests[1].json
    assert body["generationConfig"]["responseJsonSchema"]["items"] == {"type": "integer"}
    assert GEMINI.roles(body) == ["user", "model", "user"]
    assert "first said:] I saw three." in body["contents"][0]["parts"][-1]["text"]
    assert "does not fit" in body["contents"][2]["parts"][0]["text"]


async def test_a_client_that_the_user_made_is_left_open():
    async with serve(GEMINI.says("Hi")) as server:
        options = types.HttpOptions(base_url=root(server))
        client = Client(api_key=KEY, http_options=options)
        await ask(from_adk(Gemini(model="gemini-3-pro", client=client)))
        await ask(from_adk(Gemini(model="gemini-3-pro", client=client)))
        assert server.connections == 1
        await call_asyncio(client.aio.aclose)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"config": {"temperature": 0}}, "GenerateContentConfig"),
        ({"config": types.GenerateContentConfig(response_modalities=["IMAGE"])}, "IMAGE"),
        ({"config": types.GenerateContentConfig(candidate_count=2)}, "candidate_count"),
        ({"config": types.GenerateContentConfig(system_instruction="Hi")}, "system_instruction"),
        ({"config": types.GenerateContentConfig(tools=[types.Tool()])}, "cannot set tools"),
        ({"tools": [look]}, "look is not"),
        ({"tools": [FunctionTool(look)]}, "look is not"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        from_adk(Own(script=[]), **options)


async def test_a_tool_that_turns_out_to_run_here_is_refused_before_any_request():
    llm = Own(script=[said("Hi")])
    with pytest.raises(ModelError, match="load_artifacts"):
        await ask(from_adk(llm, tools=[load_artifacts_tool]))
    assert llm.asked == 0


async def test_each_model_of_a_fallback_gets_only_its_own_signatures(monkeypatch):
    replies = GEMINI.thinks_and_calls("look", {}), fails(503), fails(400, "not for another")
    async with serve(*replies) as first, serve(ANTHROPIC.says("Done.")) as second:
        llms = [GEMINI.llm(first, monkeypatch), ANTHROPIC.llm(second, monkeypatch)]
        model = from_adk(FallbackModel(models=llms))
        assert (await ask(model)).text == "Done."
        with pytest.raises(ModelError, match="not for another"):
            await ask(model)
    [request] = second.requests
    assert GEMINI.signature(first.requests[1].json) == SIGNATURE
    assert [block["type"] for block in request.json["messages"][1]["content"]] == ["tool_use"]
    call_id, result_id = ANTHROPIC.ids(request.json)
    assert call_id == result_id


async def test_anthropics_hidden_thinking_comes_back(monkeypatch):
    hidden = {"type": "redacted_thinking", "data": SIGNATURE}
    steps = *block(0, hidden), *ANTHROPIC.calls(1, "look", "{}"), *ANTHROPIC.ends("stop")
    async with serve(Reply(ANTHROPIC.starts(), *steps), ANTHROPIC.says("Done.")) as server:
        await ask(from_adk(ANTHROPIC.llm(server, monkeypatch)))
    assert server.requests[1].json["messages"][1]["content"][0] == hidden
    assert server.requests[0].json["tool_choice"] == {"type": "auto"}


def test_nothing_waits_for_litellms_import(loop_kind):
    program = """
        import asyncio, sys, threading, trio
        from google.adk.models.lite_llm import LiteLlm
        from trioagent import Abort, Agent, Runner
        from trioagent_bridge import call_asyncio
        from trioagent_bridge.adk import from_adk

        importing = threading.Event()

        def stall(event, args):
            if event == "import" and args[0].startswith("litellm."):
                importing.set()
                threading.Event().wait()

        async def main():
            llm = LiteLlm("openai/test", api_base="http://127.0.0.1:9", api_key="dummy")
            async with Runner(Agent("agent", model=from_adk(llm))) as runner:
                async with runner.start("go") as run:
                    await trio.to_thread.run_sync(importing.wait)
                    await call_asyncio(asyncio.sleep, 0)
                    run.stop(Abort())
            print(run.record.status)

        sys.addaudithook(stall)
        trio.run(main)
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    assert subprocess.check_output(command, text=True, timeout=120) == "aborted\n"


def test_a_users_parts_convert_both_ways():
    ours = [Text("Hi"), Image(b"1"), Image(url="gs://a/b.png"), File(b"2", name="a.pdf")]
    content = to_content(UserMessage(run_id="r", author="user", parts=tuple(ours)))
    assert from_user_parts(content.parts) == ours
    with pytest.raises(ValueError, match="file_data"):
        from_user_parts([types.Part.from_uri(file_uri="gs://a/b.mp4", mime_type="video/mp4")])
