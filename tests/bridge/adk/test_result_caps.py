"""`max_result_chars` holds for the tools that the bridge makes."""

import pytest
from google.adk.agents import LlmAgent
from google.adk.tools import AgentTool, FunctionTool

from tests.bridge.adk import provider_servers
from tests.support.servers.openai_chat import serve
from trioagent import Agent, Runner, ToolResult
from trioagent.testing import ScriptedModel, call
from trioagent_bridge import asyncio_tool
from trioagent_bridge.adk import from_adk

pytestmark = provider_servers.THEIR_WARNINGS

LONG = "word " * 999 + "end"


async def read(request: str):
    return LONG


class EditsRequests(FunctionTool):
    """Such a tool becomes a toolset."""

    async def process_llm_request(self, **given):
        await super().process_llm_request(**given)


async def test_a_model_sees_only_so_much_and_the_store_keeps_all():
    gemini = provider_servers.Gemini()
    async with serve(gemini.says(LONG)) as server:
        tools = [
            asyncio_tool(read, max_result_chars=200),
            *(
                from_adk(part, max_result_chars=200)
                for part in (
                    read,
                    EditsRequests(read),
                    AgentTool(LlmAgent(name="read", model=gemini.llm(server, None))),
                )
            ),
        ]
        for each in tools:
            model = ScriptedModel(
                lambda r: str(r.messages[-1].value) if r.step else call("read", request="it")
            )
            async with Runner(Agent("agent", model=model, tools=[each])) as runner:
                record = await runner.run("go")
                (_, events), *_ = await runner.tree(record.id)
            assert len(record.text) <= 200
            assert "characters are left out" in record.text
            [result] = (event for event in events if isinstance(event, ToolResult))
            assert result.value in (LONG, {"result": LONG})


def test_a_bad_cap_is_refused_at_once():
    for part in (read, EditsRequests(read)):
        with pytest.raises(ValueError, match="max_result_chars"):
            from_adk(part, max_result_chars=5)
