"""Spans, as the real SDK exports them."""

import json

import pytest
from opentelemetry.trace import SpanKind, StatusCode

from tests.support.basics import scripted, stop_in
from trioagent import (
    Abort,
    Agent,
    AgentTool,
    ModelError,
    ModelReply,
    ModelSettings,
    Parallel,
    Runner,
    Text,
    Usage,
)
from trioagent.otel import Tracing
from trioagent.testing import call


def outline(spans, parent=None, depth=0):
    below = [span for span in spans if (span.parent and span.parent.span_id) == parent]
    return [
        line
        for span in sorted(below, key=lambda span: span.name)
        for line in (" " * depth + span.name, *outline(spans, span.context.span_id, depth + 1))
    ]


async def test_spans_nest_as_runs_and_steps_do(provider):
    async def by_hand():
        with provider.get_tracer("app").start_as_current_span("mine"):
            async with Runner(scripted("ok", name="inner")) as runner:
                await runner.run("go")

    left = scripted(call("by_hand"), "done", name="left", tools=[by_hand])
    with provider.get_tracer("app").start_as_current_span("request"):
        both = Parallel("both", [left, scripted("done", name="right")])
        async with Runner(both, tracing=Tracing(provider)) as runner:
            await runner.run("go")
    assert outline(provider.spans()) == [
        "request",
        " invoke_agent both",
        "  invoke_agent left",
        "   chat ScriptedModel",
        "   chat ScriptedModel",
        "   execute_tool by_hand",
        "    mine",
        "     invoke_agent inner",
        "      chat ScriptedModel",
        "  invoke_agent right",
        "   chat ScriptedModel",
    ]


async def test_a_stop_is_on_every_span_that_it_reached_and_is_no_error(provider, agent, gate):
    boss = scripted(call("agent", request="go"), name="boss", tools=[AgentTool(agent)])
    async with Runner(boss, tracing=Tracing(provider)) as runner:
        record = await stop_in(runner, gate, Abort("enough"))
    stopped = {
        span.name: span.attributes
        for span in provider.spans()
        if span.attributes.get("trioagent.stop.reason") == "Abort"
    }
    assert sorted(stopped) == [
        f"{operation} {name}"
        for operation, names in (("execute_tool", "agent gate"), ("invoke_agent", "agent boss"))
        for name in names.split()
    ]
    assert stopped["execute_tool gate"]["trioagent.receipt.status"] == "cancelled"
    assert stopped["invoke_agent boss"] == {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": "boss",
        "gen_ai.conversation.id": record.session_id,
        "trioagent.run.id": record.id,
        "trioagent.run.status": "aborted",
        "trioagent.stop.reason": "Abort",
        "trioagent.stop.message": "enough",
    }
    assert {span.status.status_code for span in provider.spans()} == {StatusCode.UNSET}


async def test_a_model_span_has_the_request_and_the_usage(provider):
    class Counted:
        name, provider = "small", "acme"

        async def generate(self, request, emit):
            return ModelReply([Text("hi")], usage=Usage(input_tokens=7, output_tokens=2))

    agent = Agent("a", model=Counted(), settings=ModelSettings(temperature=0.5))
    async with Runner(agent, tracing=Tracing(provider)) as runner:
        await runner.run("go")
    span = provider.spans()[0]
    assert (span.name, span.kind) == ("chat small", SpanKind.CLIENT)
    assert span.attributes == {
        "gen_ai.operation.name": "chat",
        "gen_ai.agent.name": "a",
        "gen_ai.provider.name": "acme",
        "gen_ai.request.model": "small",
        "gen_ai.request.temperature": 0.5,
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.input_tokens": 7,
        "gen_ai.usage.output_tokens": 2,
    }


@pytest.mark.parametrize("content", [False, True])
async def test_content_and_error_texts_are_there_only_if_asked_for(provider, content):
    async def look(key: str):
        if key == "secret 2":
            raise KeyError("secret 3")
        return "secret 4"

    calls = [call("look", key="secret 1"), call("look", key="secret 2")]
    agent = scripted(calls, ["secret 5", 42], instruction="secret 6", tools=[look])
    async with Runner(agent, tracing=Tracing(provider, content=content)) as runner:
        with pytest.raises(ModelError):
            await runner.run("secret 0")
    exported = "".join(span.to_json() for span in provider.spans())
    assert [f"secret {n}" in exported for n in (0, 1, 2, 3, 4, 6)] == [content] * 6
    failed = [span for span in provider.spans() if span.status.status_code is StatusCode.ERROR]
    assert [span.attributes["error.type"] for span in failed] == ["TOOL_ERROR", *["ModelError"] * 2]
    assert "trioagent.stop.reason" not in failed[-1].attributes
    if content:
        messages = json.loads(failed[1].attributes["gen_ai.input.messages"])
        assert [message["role"] for message in messages] == ["user", "assistant", "tool", "tool"]
