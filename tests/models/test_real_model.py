"""Claude and OpenAIResponses against llama.cpp and a small model, from `.ci/real-model`."""

import pytest

from tests.models.openai.test_real_model import CONTEXT, WithExamples, llama  # noqa: F401
from trioagent import Agent, ContextOverflow, ModelMessage, ModelSettings, Runner
from trioagent.anthropic import Claude
from trioagent.openai import OpenAIResponses


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "path"), [(Claude, ""), (OpenAIResponses, "/v1")])
async def test_a_call_a_cut_reply_and_an_overflow(llama, kind, path):  # noqa: F811
    asked = []

    async def get_weather(city: str) -> str:
        """Get the weather in a city."""
        asked.append(city)
        return "foggy"

    async def run(model, message, max_tokens, *tools):
        settings = ModelSettings(temperature=0, max_tokens=max_tokens)
        async with Runner(Agent("a", model=model, tools=tools, settings=settings)) as runner:
            record = await runner.run(message)
            [(_, events)] = await runner.tree(record.id)
        return record, [event for event in events if isinstance(event, ModelMessage)]

    model = kind("smollm2", base_url=llama + path, api_key="")
    question = "What is the weather in Paris?"
    record, (call, answer) = await run(WithExamples(model), question, 64, get_weather)
    assert (asked, call.finish, answer.finish) == (["Paris"], "tool_calls", "stop")
    assert "foggy" in record.text
    assert answer.usage.input_tokens > answer.usage.cache_read_tokens >= call.usage.input_tokens
    assert record.usage.cache_read_tokens >= answer.usage.cache_read_tokens

    record, [story] = await run(model, "Tell a long story.", 4)
    assert (story.finish, story.usage.output_tokens, record.usage.output_tokens) == ("length", 4, 4)
    with pytest.raises(ContextOverflow):
        await run(model, "word " * CONTEXT, 4)
