"""A session that moves between models, each of which gets only what it can read."""

import base64
import json

import pytest
from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.models import FallbackModel
from google.adk.workflow import START, Workflow

from tests.bridge.adk import provider_servers
from tests.bridge.adk.provider_servers import KEY, SIGNATURE, parts
from tests.support.servers.openai_chat import Reply, calls, fails, serve
from trioagent import (
    Agent,
    ContextOverflow,
    Image,
    MediaRefused,
    MemoryStore,
    ModelError,
    ModelMessage,
    OpenAIChat,
    Runner,
)
from trioagent_bridge.adk import from_adk

pytestmark = provider_servers.THEIR_WARNINGS

GEMINI = provider_servers.Gemini()
ANTHROPIC = provider_servers.Anthropic()
SKIP = b"skip_thought_signature_validator"


async def look():
    return {"seen": True}


def signatures(request):
    said = [part for content in request.json["contents"] for part in content["parts"]]
    sent = [part.get("thoughtSignature", "") for part in said if "functionCall" in part]
    return list(map(base64.urlsafe_b64decode, sent))


def graph(llm):
    agent = LlmAgent(name="agent", model=llm, tools=[look], include_contents="default")
    return from_adk(App(name="app", root_agent=Workflow(name="graph", edges=[(START, agent)])))


@pytest.mark.parametrize(("name", "first"), [("gemini-3-pro", SKIP), ("gemini-2.5-pro", b"")])
async def test_gemini_takes_over_in_mid_turn(name, first):
    replies = calls(("look", {}), ("look", {})), fails(400), GEMINI.says("Done.")
    async with serve(*replies) as server:
        gemini = from_adk(GEMINI.llm(server, None).model_copy(update={"model": name}))
        chat = OpenAIChat("m", base_url=server.url)
        async with Runner(Agent("agent", model=chat, fallback=gemini, tools=[look])) as runner:
            assert (await runner.run("go")).text == "Done."
    assert signatures(server.requests[2]) == [first, b""]


async def test_a_converted_agent_marks_only_the_calls_that_gemini_has_not_signed():
    replies = calls(("look", {})), "One.", GEMINI.thinks_and_calls("look", {}), GEMINI.says("Two.")
    store = MemoryStore()
    async with serve(*replies) as server:
        ours = Agent("agent", model=OpenAIChat("m", base_url=server.url), tools=[look])
        theirs = LlmAgent(name="agent", model=GEMINI.llm(server, None), tools=[look])
        for agent in (ours, from_adk(theirs)):
            async with Runner(agent, app="app", store=store) as runner:
                await runner.run("go", session="s")
    assert signatures(server.requests[3]) == [SKIP, base64.b64decode(SIGNATURE)]


@pytest.mark.slow
async def test_claude_gets_nothing_of_geminis_in_a_converted_agents_fallback(monkeypatch):
    searched = {"toolCall": {"id": "t", "toolType": "GOOGLE_SEARCH_WEB", "args": {"q": "private"}}}
    first = Reply(parts(searched), *GEMINI.thinks_and_calls("look", {}).steps)
    async with serve(first, fails(503), ANTHROPIC.says("Done.")) as server:
        llms = [GEMINI.llm(server, monkeypatch), ANTHROPIC.llm(server, monkeypatch)]
        agent = LlmAgent(name="agent", model=FallbackModel(models=llms), tools=[look])
        async with Runner(from_adk(agent)) as runner:
            assert (await runner.run("go")).text == "Done."
    assert "private" in json.dumps(server.requests[1].json)
    said = server.requests[2].json["messages"][1]["content"]
    assert [block["type"] for block in said] == ["tool_use"]


@pytest.mark.slow
async def test_gemini_in_a_graph_gets_nothing_of_claudes(monkeypatch):
    replies = ANTHROPIC.thinks_and_calls("look", {}), ANTHROPIC.says("One."), GEMINI.says("Two.")
    store = MemoryStore()
    async with serve(*replies) as server:
        claude = Agent("agent", model=from_adk(ANTHROPIC.llm(server, monkeypatch)), tools=[look])
        for agent in (claude, graph(GEMINI.llm(server, None))):
            async with Runner(agent, app="app", store=store) as runner:
                await runner.run("go", session="s")
    assert signatures(server.requests[2]) == [SKIP]
    assert "Let me see." not in json.dumps(server.requests[2].json)


async def test_in_a_graph_a_blocked_reply_is_paid_for_and_is_no_answer():
    replies = GEMINI.says("The safe dose is 1", ending="blocked"), GEMINI.says("Ask a doctor.")
    async with serve(*replies) as server, Runner(graph(GEMINI.llm(server, None))) as runner:
        with pytest.raises(ModelError, match="SAFETY"):
            await runner.run("go", run_id="r")
        record = await runner.run("go", run_id="r")
        [(_, events)] = await runner.tree("r")
    said = [(each.text, each.interrupted) for each in events if isinstance(each, ModelMessage)]
    assert said == [("The safe dose is 1", True), ("Ask a doctor.", False)]
    assert (record.usage.model_calls, record.usage.tokens) == (2, 36)
    assert record.usage.reasoning_tokens == 6


@pytest.mark.parametrize(
    ("broken", "words"),
    [
        (Reply(*GEMINI.begins("The safe dose is 1")), "a stream that was cut off"),
        (Reply(parts({"text": "Hm", "thought": True})), "a stream that was cut off"),
        (GEMINI.cuts_a_call("look"), "a call that max_output_tokens has cut off"),
    ],
    ids=["text", "thought", "call"],
)
async def test_in_a_graph_what_is_cut_off_is_neither_an_answer_nor_a_call(broken, words):
    async with serve(broken, GEMINI.says("Whole.")) as server:
        async with Runner(graph(GEMINI.llm(server, None))) as runner:
            with pytest.raises(ModelError, match=words):
                await runner.run("go", run_id="r")
            assert (await runner.run("go", run_id="r")).text == "Whole."
    assert server.requests[1].json["contents"] == server.requests[0].json["contents"]


async def test_in_a_graph_a_request_that_is_turned_down_is_classified():
    too_long = fails(400, "The input token count (9) exceeds the maximum")
    async with serve(too_long, fails(400, "Unable to process input image.")) as server:
        async with Runner(graph(GEMINI.llm(server, None))) as runner:
            for kind in (ContextOverflow, MediaRefused):
                with pytest.raises(kind):
                    await runner.run(["See.", Image(b"picture!!")])


async def test_in_a_graph_a_refused_picture_fails_only_the_run_that_brought_it():
    good, bad = Image(b"a good one"), Image(b"a bad one")

    def sent(request):
        said = [part for content in request.json["contents"] for part in content["parts"]]
        return [base64.b64decode(p["inlineData"]["data"]) for p in said if "inlineData" in p]

    def answer(request):
        return fails(400, "Bad image.") if bad.data in sent(request) else GEMINI.says("Hi.")

    async with serve(answer) as server, Runner(graph(GEMINI.llm(server, None))) as runner:
        await runner.run(["See.", good], session="s")
        for _ in ("run", "resume"):
            with pytest.raises(MediaRefused):
                await runner.run(["See.", bad], session="s", run_id="r")
        assert (await runner.run("Hello?", session="s")).text == "Hi."
    assert sent(server.requests[-1]) == [good.data]
    assert "Left out here" in json.dumps(server.requests[-1].json)


async def test_in_a_graph_geminis_error_holds_no_key():
    async with serve(fails(401, f"We do not know {KEY}")) as server:
        async with Runner(graph(GEMINI.llm(server, None))) as runner:
            with pytest.raises(ModelError, match=r"We do not know \*\*\*"):
                await runner.run("go", run_id="r")
            assert KEY not in repr(await runner.tree("r"))
