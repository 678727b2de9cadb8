"""The spans and metrics of what ADK runs by itself."""

import pytest

from tests.otel.test_metrics import Meter
from tests.support.graph_apps import load
from trioagent import Runner
from trioagent.otel import Tracing

pytestmark = pytest.mark.slow


async def test_the_replies_and_calls_of_a_graph_are_in_its_runs_trace(provider):
    async with Runner(load("shop"), tracing=Tracing(provider, content=True)) as runner:
        await runner.run("order")
    *inner, step, run = provider.spans()
    assert [span.name for span in inner] == ["chat caller-1", "execute_tool pay", "chat caller-1"]
    assert {span.parent.span_id for span in inner} == {step.context.span_id}
    assert (step.name, step.parent.span_id) == ("invoke_agent shop", run.context.span_id)
    assert inner[0].attributes["gen_ai.agent.name"] == "cashier"
    assert inner[0].attributes["gen_ai.usage.input_tokens"] == 7


async def test_each_reply_counts_its_tokens_once_although_the_run_is_resumed():
    meter = Meter()
    async with Runner(load("shop"), tracing=meter.tracing) as runner:
        record = await runner.run("refund")
        async with runner.resume(record.id, answers={record.questions[0].id: True}) as run:
            await run.wait()
    points = meter.points("gen_ai.client.token.usage")
    assert {p.attributes["gen_ai.token.type"]: p.sum for p in points} == {"input": 14, "output": 4}
