"""Each of `ModelSettings` reaches the server of one of ADK's models, or is refused."""

import pytest
from google.genai import types

from tests.bridge.adk import provider_servers
from tests.support.servers.openai_chat import serve
from trioagent import Agent, ModelError, ModelSettings, Runner
from trioagent_bridge.adk import from_adk

pytestmark = [provider_servers.THEIR_WARNINGS, pytest.mark.slow]

SETTINGS = {
    "temperature": 0.25,
    "top_p": 0.75,
    "max_tokens": 4321,
    "tool_choice": "look",
    "extra_body": {"service_tier": "auto"},
    "extra_headers": {"X-Team": "blue"},
}
THINKING = types.GenerateContentConfig(thinking_config=types.ThinkingConfig(thinking_budget=1024))


async def look():
    pass


async def other():
    pass


async def ask(model, **settings):
    agent = Agent("agent", model=model, tools=[look, other], settings=ModelSettings(**settings))
    async with Runner(agent) as runner:
        await runner.run("go")


def was_sent(name, request):
    body = request.json
    fields = body | body.get("generationConfig", {})
    if name == "extra_headers":
        return request.headers.get("x-team") == "blue"
    if name == "extra_body":
        return body.get("service_tier") == "auto"
    if name != "tool_choice":
        return SETTINGS[name] in fields.values()
    if "toolConfig" in body:
        return body["toolConfig"]["functionCallingConfig"]["allowedFunctionNames"] == ["look"]
    offered = [tool.get("function", tool)["name"] for tool in body["tools"]]
    is_required = body["tool_choice"] in ("required", {"type": "any"})
    return body["tool_choice"] == {"type": "tool", "name": "look"} or (
        is_required and offered == ["look"]
    )


@pytest.mark.parametrize(
    ("provider", "config", "refused"),
    [
        ("Gemini", THINKING, ""),
        ("Anthropic", None, "temperature top_p extra_body extra_headers"),
        ("Anthropic", THINKING, "temperature top_p tool_choice extra_body extra_headers"),
        ("LiteLlm", None, ""),
        ("LiteLlmToAnthropic", None, "extra_body"),
        ("LiteLlmToAnthropic", THINKING, "temperature top_p extra_body"),
    ],
    ids=lambda value: "thinking" if value is THINKING else None,
)
async def test_no_setting_is_dropped(provider, config, refused, monkeypatch):
    provider, outcomes = getattr(provider_servers, provider)(), {}
    async with serve(provider.says("Hi")) as server:
        model = from_adk(provider.llm(server, monkeypatch), config=config)
        for name, value in SETTINGS.items():
            try:
                await ask(model, **{name: value})
                request = server.requests[-1]
                outcomes[name] = "sent" if was_sent(name, request) else request.json
            except ModelError as error:
                outcomes[name] = "refused" if name in str(error) else error
    assert outcomes == {name: "refused" if name in refused.split() else "sent" for name in SETTINGS}


async def test_an_agents_extra_body_goes_beside_that_of_a_litellm():
    from google.adk.models.lite_llm import LiteLlm

    async with serve(provider_servers.LiteLlm().says("Hi")) as server:
        llm = LiteLlm("openai/m", api_base=server.url, api_key="k", extra_body={"a": 1, "b": 1})
        await ask(from_adk(llm), extra_body={"b": 2})
    assert [server.requests[0].json[name] for name in "ab"] == [1, 2]


@pytest.mark.parametrize("name", ["tool_choice", "extra_body"])
async def test_what_the_interactions_api_is_not_sent_is_refused(name):
    async with serve("unused") as server:
        llm = provider_servers.Gemini().llm(server, None)
        llm.use_interactions_api = True
        with pytest.raises(ModelError, match=f"cannot honour {name} .*Interactions API"):
            await ask(from_adk(llm), **{name: SETTINGS[name]})
    assert not server.requests
