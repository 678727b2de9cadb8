"""Claude in whole runs: resumes, stops, fallbacks and bad endings."""

import sys

import pytest
import trio

from tests.models.claude.common import SEARCH
from tests.support.servers import openai_chat
from tests.support.servers.anthropic_messages import (
    Strict,
    block_events,
    fails,
    prompt,
    redacted,
    says,
    search,
    start,
    text,
    thinking,
    use,
)
from tests.support.servers.openai_chat import HANG, Reply, serve
from trioagent import (
    Abort,
    Agent,
    File,
    ModelError,
    ModelMessage,
    OpenAIChat,
    Runner,
    SQLiteStore,
    TextDelta,
)
from trioagent.anthropic import Claude


async def add(b: int, a: int) -> dict:
    """Add two numbers."""
    return {"sum": a + b, "exact": True}


def agent_at(url):
    return Agent("a", model=Claude("m", base_url=url, thinking=2000), tools=[add])


async def resume(url, path):
    async with Runner(agent_at(url), store=SQLiteStore(path)) as runner, runner.resume("r") as run:
        await run.wait()
    assert run.record.text == "It is 3."


RESUME = f"import sys, trio, {__name__} as test; trio.run(test.resume, *sys.argv[1:])"


@pytest.mark.parametrize("where", ["here", pytest.param("elsewhere", marks=pytest.mark.slow)])
async def test_a_resumed_run_sends_the_same_request(where, tmp_path):
    blocks = [thinking("Hm é."), redacted(), *search(), use("add", b=2, a=1), use("add", a=0, b=0)]
    script = Strict(blocks, fails(400, "not now"), [text("It is 3.")])
    path = tmp_path / "runs.db"
    async with serve(script) as server:
        async with Runner(agent_at(server.url), store=SQLiteStore(path)) as runner:
            with pytest.raises(ModelError, match="not now"):
                await runner.run("Add.", run_id="r")
        if where == "elsewhere":
            await trio.run_process([sys.executable, "-c", RESUME, server.url, path])
        else:
            await resume(server.url, path)
    first, failed, resumed = script.accepted
    assert repr(resumed) == repr(failed)
    assert prompt(resumed)[:3] == prompt(first)
    assert [block["type"] for block in resumed["messages"][1]["content"]] == [
        block["type"] for block in blocks
    ]
    assert not script.refusals


async def test_claude_goes_on_thinking_as_a_fallback_in_mid_turn_and_hands_back():
    down = openai_chat.fails(400, "down")
    others = (openai_chat.calls(("add", {"a": 1, "b": 2})), down, down, "It is 6.")
    script = Strict([thinking("Hm."), use("add", a=3, b=0)], [use("add", a=3, b=3)])
    async with serve(*others) as other, serve(script) as server:
        first = OpenAIChat("o", base_url=other.url)
        second = Claude("m", base_url=server.url, thinking=2000)
        async with Runner(Agent("a", model=first, fallback=second, tools=[add])) as runner:
            assert (await runner.run("Add.")).text == "It is 6."
    assert not script.refusals
    assert all(body["thinking"]["type"] == "enabled" for body in script.accepted)
    before, after = map(prompt, script.accepted)
    assert after[: len(before)] == before
    assert "Hm." not in str(other.requests[-1].json)


async def test_thinking_that_a_new_instruction_has_made_stale_is_refused_once():
    script = Strict([thinking("Hm."), text("Yes.")])
    async with serve(script) as server:
        instructions = iter(["Old.", "New.", "New."])
        model = Claude("m", base_url=server.url, thinking=True)
        agent = Agent("a", model=model, instruction=lambda ctx: next(instructions))
        async with Runner(agent) as runner:
            for _ in range(3):
                await runner.run("Well?", session="s")
    assert len(script.refusals) == 1
    assert [len(m["content"]) for m in script.accepted[-1]["messages"][1::2]] == [1, 2]


async def test_a_session_goes_on_after_an_abort():
    cut = Reply(start(), *block_events(0, thinking("Hm.")), *block_events(1, text("Hi"))[:2], HANG)
    script = Strict(cut, [thinking("Hm."), text("Yes.")])
    async with serve(script) as server, Runner(agent_at(server.url)) as runner:
        async with runner.start("One.", session="s") as run:
            async for event in run:
                if isinstance(event, TextDelta):
                    run.stop(Abort("enough"))
        await server.requests[0].client_closed.wait()
        assert (await runner.run("Two.", session="s")).text == "Yes."
    assert script.accepted[1]["messages"][1]["content"] == [text("Hi")]


async def test_a_reply_that_a_classifier_cuts_is_no_answer():
    cut = says("The safe dose is 1", use("add", a=1, b=2), stop="refusal")
    async with serve(cut) as server, Runner(agent_at(server.url)) as runner:
        with pytest.raises(ModelError, match="refusal"):
            await runner.run("Dose?", run_id="r")
        [(record, events)] = await runner.tree("r")
    [message] = [event for event in events if isinstance(event, ModelMessage)]
    assert (message.text, message.interrupted, message.calls) == ("The safe dose is 1", True, ())
    assert record.usage.input_tokens == 10


async def test_audio_does_not_kill_a_session():
    async with serve(says("Yes.")) as server, Runner(agent_at(server.url)) as runner:
        with pytest.raises(ModelError, match="audio/wav"):
            await runner.run(["Listen.", File(b"RIFF", "audio/wav")], session="s")
        assert (await runner.run("Never mind.", session="s")).text == "Yes."


async def test_a_typed_answer_is_what_follows_the_last_search():
    blocks = [text("I will look."), *search(), text("Once more."), *search(), text("[1]")]
    script = Strict(blocks)
    async with serve(script) as server:
        model = Claude("m", base_url=server.url, server_tools=[SEARCH])
        async with Runner(Agent("a", model=model, output_type=list[int])) as runner:
            async with runner.start("Count.", session="s") as run:
                shown = "".join([each.text async for each in run if isinstance(each, TextDelta)])
            assert (run.record.output, run.record.text, shown) == ([1], "[1]", "[1]")
            assert run.record.reasoning == "I will look.Once more."
            await runner.run("Again.", session="s")
    assert script.accepted[1]["messages"][1]["content"] == blocks


async def test_thinking_that_uses_every_token_fails_the_run_and_is_paid_for():
    async with serve(says(thinking("Hm."), *search(), stop="max_tokens")) as server:
        async with Runner(agent_at(server.url)) as runner:
            with pytest.raises(ModelError, match="raise max_tokens"):
                await runner.run("Well?", run_id="r")
            [(record, _)] = await runner.tree("r")
    assert record.usage.output_tokens == 5
