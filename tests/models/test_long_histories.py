"""A request converts and encodes only what is new, and is as a fresh start would make it."""

import json
from typing import Annotated

import attrs
import numpy
import pytest
from pydantic import Field

from tests.models.test_media import _no_certificates  # noqa: F401
from tests.support.servers import anthropic_messages, openai_chat, openai_responses
from trioagent import Agent, Compaction, Hooks, Image, OpenAIChat, Runner, ToolResult, tool
from trioagent import _schemas as schemas
from trioagent.anthropic import Claude
from trioagent.models.wire import _content, _forms
from trioagent.openai import OpenAIResponses
from trioagent.records._conversation import memo_of
from trioagent.testing import ScriptedModel

# For each model, a reply that calls the tool and one that answers.
REPLIES = {
    OpenAIChat: (lambda _: openai_chat.calls(("look", {})), "Seen."),
    Claude: (
        lambda _: anthropic_messages.says(anthropic_messages.use("look")),
        anthropic_messages.says(anthropic_messages.text("Seen.")),
    ),
    OpenAIResponses: (
        lambda _: openai_responses.responds(openai_responses.calls("look")),
        openai_responses.responds("Seen."),
    ),
}
every_model = pytest.mark.parametrize("kind", REPLIES)
ROUNDS = 6


def counted(monkeypatch, holder, name):
    """Return the list of what a function returns from now on."""
    results, function = [], getattr(holder, name)
    monkeypatch.setattr(holder, name, lambda *a: results.append(function(*a)) or results[-1])
    return results


@every_model
async def test_each_result_and_schema_is_converted_and_encoded_once(kind, monkeypatch):
    async def look(where: str = "everywhere") -> dict:
        return {"found": f"needle {len(server.requests)}"}

    def read(ctx, request):
        assert all(message.run_id for message in request.messages)
        memos.append(memo_of(request.messages))
        sizes.append(len(memos[-1]))

    converted = counted(monkeypatch, _forms, "to_readable")
    encoded = counted(monkeypatch, _content, "to_bytes")
    rewritten = counted(monkeypatch, schemas, "_Rewriter")
    (calls, answers), memos, sizes = REPLIES[kind], [], []
    async with openai_chat.serve(*[calls] * ROUNDS, answers) as server:
        model = kind("m", base_url=server.url)
        agent = Agent("a", model=model, tools=[look], hooks=Hooks(before_model=read))
        async with Runner(agent) as runner:
            await runner.run("go")
    assert len(converted) == ROUNDS
    # Claude's mark for the cache stands on a message in two requests, and then moves on.
    assert sum(b"needle 1" in each for each in encoded) == (3 if kind is Claude else 1)
    assert len(rewritten) <= 1
    if kind is not Claude:  # With no instruction, its last tool has a mark too.
        assert sum(b"everywhere" in each for each in encoded) <= 1
    assert (sizes, memos[-1]) == ([0] + [1] * ROUNDS, {})


@attrs.frozen
class AlsoAfresh:
    """Asks twice: first with a plain list of the messages, of which nothing is kept."""

    model: object

    async def generate(self, request, emit):
        await self.model.generate(attrs.evolve(request, messages=list(request.messages)), emit)
        return await self.model.generate(request, emit)

    async def aclose(self):
        await self.model.aclose()


@every_model
async def test_what_is_kept_never_changes_what_is_sent(kind):
    def meddle(ctx, request):
        results = [each for each in request.messages if isinstance(each, ToolResult)]
        if request.step == 2:
            results[0].value["count"] = True  # This equals the 1 that was there.
        request.tools[0].parameters["default"] = True if request.step == 3 else 1
        return attrs.evolve(request, tools=()) if request.step == 4 else None

    look = tool(lambda: {"count": 1, "shot": Image(b"\x89PNG"), "text": "x" * 400}, name="look")
    calls, answers = REPLIES[kind]
    compaction = Compaction(after_messages=12, keep=2, model=ScriptedModel(["In short."]))
    async with openai_chat.serve(*[calls] * 2 * (ROUNDS + 2), answers) as server:
        model = AlsoAfresh(kind("m", base_url=server.url))
        hooks = Hooks(before_model=meddle)
        agent = Agent("a", model=model, tools=[look], hooks=hooks, compaction=compaction)
        async with Runner(agent) as runner:
            await runner.run("go")
    bodies = [json.dumps(request.json) for request in server.requests]
    assert bodies[1::2] == bodies[::2]
    assert [n for n, body in enumerate(bodies[1::2]) if r"\"count\": true" in body] == [2]
    assert [n for n, body in enumerate(bodies[1::2]) if '"default": true' in body] == [3]
    assert "In short." in bodies[-1]


@every_model
async def test_a_body_that_goes_in_blocks_arrives_whole(kind):
    texts = ["é" * 300_000, "short", "\U0001f600" * 200_000]
    calls, answers = REPLIES[kind]
    async with openai_chat.serve(*[calls] * 3, answers) as server:
        look = tool(lambda: texts[len(server.requests) - 1], name="look")
        async with Runner(Agent("a", model=kind("m", base_url=server.url), tools=[look])) as runner:
            await runner.run("go")
    last = json.dumps(server.requests[-1].json, ensure_ascii=False)
    assert [last.count(f'"{text}"') for text in texts] == [1, 1, 1]


async def test_claudes_moving_marks_leave_the_other_results_of_a_message_encoded(monkeypatch):
    encoded = counted(monkeypatch, _content, "to_bytes")
    calls, answers = REPLIES[Claude]
    both = anthropic_messages.says(*(anthropic_messages.use("look", n=n) for n in (1, 2)))
    async with openai_chat.serve(both, calls, calls, answers) as server:
        look = tool(lambda n=0: f"needle {n}", name="look")
        model = Claude("m", base_url=server.url)
        async with Runner(Agent("a", model=model, tools=[look])) as runner:
            await runner.run("go")
    assert [sum(b"needle %d" % n in each for each in encoded) for n in (1, 2)] == [1, 3]


@every_model
async def test_a_schema_may_hold_a_number_from_numpy(kind):
    def look(zoom: Annotated[float, Field(le=numpy.float64(2.5))]):
        """Look."""

    async with openai_chat.serve(REPLIES[kind][1]) as server:
        async with Runner(Agent("a", model=kind("m", base_url=server.url), tools=[look])) as runner:
            await runner.run("go")
    assert '"maximum": 2.5' in json.dumps(server.requests[0].json)
