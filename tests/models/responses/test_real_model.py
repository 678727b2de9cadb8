"""OpenAIResponses against llama.cpp serving a small model. `.ci/real-model` sets both up."""

import pytest

from tests.models.openai.test_real_model import CONTEXT, WithExamples, llama  # noqa: F401
from trioagent import Agent, ContextOverflow, ModelMessage, ModelSettings, Runner
from trioagent.openai import OpenAIResponses


@pytest.mark.slow
async def test_a_call_a_cut_reply_and_an_overflow(llama):  # noqa: F811
    asked = []

    async def get_weather(city: str) -> str:
        """Get the weather in a city."""
        asked.append(city)
        return "foggy"

    async def run(model, message, max_tokens, *tools):
        settings = ModelSettings(temperature=0, max_tokens=max_tokens)
        async with Runner(Agent("a", model=model, tools=tools, settings=settings)) as runner:
            record = await runner.run(message, session="s")
            events = (await runner.session("s")).events
        return record, [e.finish for e in events if isinstance(e, ModelMessage)]

    model = OpenAIResponses("smollm2", base_url=f"{llama}/v1", api_key="")
    record, finishes = await run(
        WithExamples(model), "What is the weather in Paris?", 64, get_weather
    )
    assert (asked, finishes) == (["Paris"], ["tool_calls", "stop"])
    assert "foggy" in record.text
    assert record.usage.cache_read_tokens > 0

    record, finishes = await run(model, "Tell a long story.", 4)
    assert (finishes, record.usage.output_tokens) == (["length"], 4)
    with pytest.raises(ContextOverflow):
        await run(model, "word " * CONTEXT, 4)
