"""What spans and metrics say about a reply, however it has ended."""

import contextlib

import pytest
from opentelemetry.trace import StatusCode

from tests.otel.test_metrics import Meter
from tests.support.cited import USAGE
from trioagent import Agent, ModelError, ModelReply, Runner, Text
from trioagent.otel import Tracing


async def run(finish, tracing, text="So far"):
    class Model:
        name, provider = "small", "acme"

        async def generate(self, request, emit):
            return ModelReply([Text(text)], usage=USAGE, model="small-v1", finish=finish)

    async with Runner(Agent("a", model=Model()), tracing=tracing) as runner:
        with contextlib.suppress(ModelError):
            await runner.run("go")


@pytest.mark.parametrize(
    ("finish", "status"), [("length", StatusCode.UNSET), ("content_filter", StatusCode.ERROR)]
)
async def test_a_span_has_the_model_the_ending_and_the_breakdown(provider, finish, status):
    await run(finish, Tracing(provider))
    span = provider.spans()[0]
    wanted = "gen_ai.response.", "gen_ai.usage."
    assert {key: value for key, value in span.attributes.items() if key.startswith(wanted)} == {
        "gen_ai.response.model": "small-v1",
        "gen_ai.response.finish_reasons": (finish,),
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.output_tokens": 20,
        "gen_ai.usage.cache_read.input_tokens": 60,
        "gen_ai.usage.cache_creation.input_tokens": 30,
        "gen_ai.usage.reasoning.output_tokens": 15,
    }
    assert span.status.status_code is status


@pytest.mark.parametrize(
    ("finish", "text", "error"),
    [
        ("context_overflow", "So far", "ContextOverflow"),
        ("error", "So far", "ModelError"),
        ("length", "", "ModelError"),
    ],
)
async def test_a_span_names_the_error_of_a_bad_ending(provider, finish, text, error):
    await run(finish, Tracing(provider), text)
    span = provider.spans()[0]
    assert (span.name, span.attributes["error.type"]) == ("chat small", error)


async def test_the_metrics_count_a_filtered_reply_and_no_token_twice():
    await run("content_filter", (meter := Meter()).tracing)

    def sums(name):
        return {point.attributes["gen_ai.token.type"]: point.sum for point in meter.points(name)}

    assert sums("gen_ai.client.token.usage") == {"input": 100, "output": 20}
    parts = {"cache_read": 60, "cache_creation": 30, "reasoning": 15}
    assert sums("trioagent.token.usage.breakdown") == parts
    [replies] = meter.points("trioagent.model.replies")
    assert replies.attributes["gen_ai.response.finish_reasons"] == "content_filter"
    assert (replies.attributes["gen_ai.response.model"], replies.value) == ("small-v1", 1)
