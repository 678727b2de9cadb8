"""An ADK client is asked for a sign-in, and answers it, however the tool is run."""

import pytest
from google.adk.agents import LlmAgent
from google.adk.tools import AgentTool

from tests.bridge.adk import oauth_server
from tests.bridge.adk.sign_in_app import InTurn, Mail
from tests.bridge.adk.twins import ADKS_WARNINGS
from tests.server.adk.script import SESSIONS, said
from tests.server.serving import serving
from trioagent import Runner

pytestmark = [*ADKS_WARNINGS, pytest.mark.filterwarnings("ignore:This method is deprecated")]


def sign_ins(events, kind):
    parts = (part for event in events for part in event.get("content", {}).get("parts", ()))
    return [p[kind] for p in parts if p.get(kind, {}).get("name") == "adk_request_credential"]


@pytest.mark.parametrize("way", ["wrapped", "converted", "nested", "graph"])
async def test_a_sign_in_is_a_long_running_call(way):
    with oauth_server.serve() as provider:
        mail = Mail(provider.url)
        if way == "nested":
            inner = LlmAgent(name="inner", model=InTurn(names=["managed"]), tools=mail.tools())
            agent = mail.agent("converted", "inner", more=[AgentTool(inner)])
        else:
            agent = mail.agent(way, "managed")
        async with serving(Runner(agent, app="desk")) as client:
            await client.post(f"{SESSIONS}/s")
            events = (await client.post("/run", json=said("s", "hi"))).json()
            [call] = sign_ins(events, "functionCall")
            assert any(call["id"] in each.get("longRunningToolIds", ()) for each in events)
            assert sign_ins(events, "functionResponse") == []
            response = provider.sign_in(call.pop("args")["authConfig"])
            answer = said("s", {"functionResponse": call | {"response": response}})
            done, session = (
                await client.post("/run", json=answer),
                await client.get(f"{SESSIONS}/s"),
            )
    assert done.json()[-1]["content"]["parts"][0]["text"]
    assert provider.posts == ["/token"]
    assert len(sign_ins(session.json()["events"], "functionCall")) == 1
    assert "hush" not in done.text + session.text
