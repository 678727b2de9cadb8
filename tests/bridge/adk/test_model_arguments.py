"""ADK's models show a call's arguments while the server is still sending them."""

import json

import pytest
import trio
from google.adk.agents import LlmAgent

from tests.bridge.adk import provider_servers
from tests.bridge.adk.provider_servers import parts
from tests.support.servers import anthropic_messages as claude
from tests.support.servers.openai_chat import Reply, serve
from tests.support.streams import Reading, check_deltas
from trioagent import Agent, ArgumentsDelta, ModelMessage, Runner
from trioagent_bridge.adk import from_adk

pytestmark = provider_servers.THEIR_WARNINGS

ARGS = {"n": 2, "to": [{"x": None, "y z": True}, {"x": 1.5}], "note": 'say "hi" twice'}
START = json.dumps(ARGS).removesuffix(' twice"}')


async def check(agent, go_on):
    async with Runner(agent) as runner, runner.start("go") as run:
        reading = Reading(run.events(arguments=True))
        await reading.has(START, ArgumentsDelta)
        go_on.set()
        message = await reading.until(lambda event: isinstance(event, ModelMessage))
    check_deltas(reading.seen, arguments=True)
    assert {e.call_id for e in reading.seen if isinstance(e, ArgumentsDelta)} == {
        message.calls[0].id
    }
    assert message.calls[0].args == ARGS


@pytest.mark.parametrize("is_adk_agent", [False, True])
async def test_gemini(monkeypatch, is_adk_agent):
    def more(path, **value):
        return parts(
            {"functionCall": {"partialArgs": [{"jsonPath": path, **value}], "willContinue": True}}
        )

    gemini, go_on = provider_servers.Gemini(), trio.Event()
    reply = Reply(
        parts({"functionCall": {"name": "f", "willContinue": True}}),
        more("$.n", numberValue=2),
        more("$.to[0].x", nullValue="NULL_VALUE"),
        more("$.to[0]['y z']", boolValue=True),
        more("$.to[1].x", numberValue=1.5),
        more("$.note", stringValue="say ", willContinue=True),
        more("$.note", stringValue='"hi"', willContinue=True),
        go_on,
        more("$.note", stringValue=" twice"),
        parts({"functionCall": {}}),
        *gemini.ends("stop"),
    )
    async with serve(reply) as server:
        llm = gemini.llm(server, monkeypatch)
        own = Agent("agent", model=from_adk(llm))
        await check(from_adk(LlmAgent(name="agent", model=llm)) if is_adk_agent else own, go_on)


@pytest.mark.slow
async def test_anthropic(monkeypatch):
    go_on, [whole] = trio.Event(), claude.says(claude.use("f")).steps
    cut = whole.index(b"event: content_block_stop")
    first, last = (
        claude.delta(0, "input_json_delta", partial_json=text) for text in (START, ' twice"}')
    )
    async with serve(Reply(whole[:cut], first, go_on, last, whole[cut:])) as server:
        llm = provider_servers.Anthropic().llm(server, monkeypatch)
        await check(Agent("agent", model=from_adk(llm)), go_on)
