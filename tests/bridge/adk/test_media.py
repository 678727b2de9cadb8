"""Media in results, from ADK's tools and ours, on its way to ADK's models and ours."""

import base64
import json
import sys

import pytest
from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.plugins.base_plugin import BasePlugin
from google.adk.tools.computer_use.computer_use_tool import ComputerUseTool
from google.adk.workflow import START, Workflow
from google.genai import types

from tests.bridge.adk import provider_servers
from tests.support.basics import results, scripted
from tests.support.servers.openai_chat import fails, serve, whole
from trioagent import Agent, File, Hooks, Image, ModelError, Runner, ToolResult
from trioagent.testing import call
from trioagent_bridge.adk import from_adk

pytestmark = provider_servers.THEIR_WARNINGS

GEMINI = provider_servers.Gemini()
SHOT, BAD = Image(b"\x89PNG!!"), Image(b"a bad one")
PNG_64, BAD_64 = (base64.b64encode(each.data).decode() for each in (SHOT, BAD))


def part(media):
    return types.Part.from_bytes(data=media.data, mime_type=media.media_type)


def plain(llm, look):
    return Agent("agent", model=from_adk(llm), tools=[from_adk(look)])


def converted(llm, look):
    return from_adk(LlmAgent(name="agent", model=llm, tools=[look]))


def hosted(llm, look):
    agent = LlmAgent(name="agent", model=llm, tools=[look], include_contents="default")
    return from_adk(App(name="app", root_agent=Workflow(name="graph", edges=[(START, agent)])))


every_way = pytest.mark.parametrize("build", [plain, converted, hosted])


async def result_of(their_tool, **options):
    agent = scripted(call("look"), "Seen.", tools=[from_adk(their_tool, **options)])
    async with Runner(agent) as runner:
        [result] = await results(runner, (await runner.run("go")).id)
    return result


async def test_an_adk_tools_parts_become_ours():
    async def look():
        return {"n": 1, "pages": [part(SHOT), File(b"%PDF")]}

    result = await result_of(look)
    assert (result.value["n"], result.parts) == (1, (SHOT, File(b"%PDF")))


async def test_the_screenshot_of_computer_use_is_a_picture():
    async def look():
        return {"image": {"mimetype": "image/png", "data": PNG_64}, "url": "u"}

    class Declared(ComputerUseTool):
        async def process_llm_request(self, *, tool_context, llm_request):
            llm_request.tools_dict[self.name] = self  # Its toolset would do this.

    look = Declared(func=look, screen_size=(10, 10))
    async with serve(GEMINI.thinks_and_calls("look", {}), GEMINI.says("Seen.")) as server:
        async with Runner(hosted(GEMINI.llm(server, None), look)) as runner:
            [result] = await results(runner, (await runner.run("go")).id)
    assert result.parts == (SHOT,)
    assert PNG_64 not in json.dumps(result.value)


MCP_SERVER = """
from mcp.server.mcpserver import Image, MCPServer
server = MCPServer("eye")
server.tool(name="look")(lambda: Image(data=b"\\x89PNG!!", format="png"))
server.run()
"""


@pytest.mark.slow
async def test_a_picture_from_adks_mcp_toolset_is_a_part():
    from google.adk.tools.mcp_tool import McpToolset, StdioConnectionParams
    from mcp import StdioServerParameters

    server = StdioServerParameters(command=sys.executable, args=["-c", MCP_SERVER])
    connection = StdioConnectionParams(server_params=server, timeout=60)
    result = await result_of(McpToolset(connection_params=connection, errlog=sys.__stderr__))
    assert result.parts == (SHOT,)
    assert PNG_64 not in json.dumps(result.value)


async def test_a_plugin_sees_the_media_as_adk_has_it():
    class Censor(BasePlugin):
        async def on_event_callback(self, *, invocation_context, event):
            for response in event.get_function_responses():
                response.parts = [p for p in response.parts if p.inline_data.data != BAD.data]
            return event

    async def look():
        return [part(BAD), part(SHOT)]

    said = {"functionCall": {"name": "look"}}, {"text": "Seen."}
    async with serve(*(whole(provider_servers.parts(p, finish="STOP")) for p in said)) as server:
        agent = LlmAgent(name="agent", model=GEMINI.llm(server, None), tools=[look])
        app = App(name="app", root_agent=agent, plugins=[Censor("censor")])
        async with Runner(from_adk(app)) as runner:
            [result] = await results(runner, (await runner.run("go")).id)
    assert result.parts == (SHOT,)


@every_way
@pytest.mark.parametrize("name", ["gemini-3-pro", "gemini-2.5-pro"])
async def test_only_a_later_gemini_gets_it_inside_the_response(build, name):
    async def look():
        return ["The page:", SHOT]

    async with serve(GEMINI.thinks_and_calls("look", {}), GEMINI.says("Seen.")) as server:
        llm = GEMINI.llm(server, None).model_copy(update={"model": name})
        async with Runner(build(llm, look)) as runner:
            [result] = await results(runner, (await runner.run("go")).id)
    assert result.parts == (SHOT,)
    body = server.requests[-1].json
    assert json.dumps(body).count(PNG_64) == 1
    last = body["contents"][-1]["parts"][-1]
    assert PNG_64 in json.dumps(
        last["functionResponse"]["parts"] if "3" in name else last["inlineData"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Anthropic", "LiteLlm", "LiteLlmToAnthropic"])
async def test_other_models_see_it_and_are_told_of_audio_that_they_cannot_take(kind, monkeypatch):
    async def look():
        return [part(SHOT), part(File(b"RIFF", "audio/wav"))]

    provider = getattr(provider_servers, kind)()
    async with serve(provider.thinks_and_calls("look", {}), provider.says("Seen.")) as server:
        async with Runner(plain(provider.llm(server, monkeypatch), look)) as runner:
            assert (await runner.run("go")).text == "Seen."
    body = server.requests[-1].json
    assert provider.roles(body) == ["user", "model", "user", "model", "user"]
    assert PNG_64 in json.dumps(body["messages"][-1])
    assert ("cannot be sent audio" in json.dumps(body)) == (kind != "LiteLlm")


@every_way
async def test_a_refused_picture_fails_no_run_and_is_not_sent_again(build):
    given = [SHOT, BAD, Image(b"another")]

    async def look():
        return part(given.pop(0))

    def answer(request):
        if BAD_64 in json.dumps(request.json):
            refusals.append(request)
            return fails(400, "Unable to process input image.")
        return GEMINI.thinks_and_calls("look", {}) if given else GEMINI.says("Seen.")

    refusals = []
    async with serve(answer) as server, Runner(build(GEMINI.llm(server, None), look)) as runner:
        for message in ("go", "And now?"):
            assert (await runner.run(message, session="s")).text == "Seen."
    last = json.dumps(server.requests[-1].json)
    assert len(refusals) == 2
    assert PNG_64 in last
    assert "your server did not take it" in last


async def test_in_a_graph_our_hooks_see_media_and_may_replace_it():
    async def look():
        return part(BAD)

    def before_model(ctx, request):
        seen.extend(each.parts for each in request.messages if isinstance(each, ToolResult))

    seen = []
    hooks = Hooks(before_model=before_model, after_tool=lambda *_: SHOT)
    async with serve(GEMINI.thinks_and_calls("look", {}), GEMINI.says("Seen.")) as server:
        async with Runner(hosted(GEMINI.llm(server, None), look), hooks=hooks) as runner:
            await runner.run("go")
    assert seen == [(SHOT,)]
    assert PNG_64 in json.dumps(server.requests[-1].json)


async def test_a_graph_is_resumed_with_its_picture_and_does_not_take_it_again(store):
    given = [SHOT]

    async def look():
        return {"page": part(given.pop())}

    replies = GEMINI.thinks_and_calls("look", {}), fails(401), GEMINI.says("Seen.")
    async with serve(*replies) as server:
        async with Runner(hosted(GEMINI.llm(server, None), look), store=store) as runner:
            with pytest.raises(ModelError):
                await runner.run("go", run_id="r")
        async with Runner(hosted(GEMINI.llm(server, None), look), store=store) as runner:
            assert (await runner.run("go", run_id="r")).text == "Seen."
    assert json.dumps(server.requests[-1].json).count(PNG_64) == 1
