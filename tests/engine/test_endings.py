"""Replies that end badly, say nothing, or decline, and summaries that are cut short."""

import contextlib
import re

import attrs
import pytest

from tests.support.basics import finish, gist
from trioagent import (
    Agent,
    Compaction,
    ContextOverflow,
    Hooks,
    InvalidOutput,
    MemoryStore,
    ModelError,
    ModelMessage,
    ModelReply,
    ModelSettings,
    OverBudget,
    Reasoning,
    Runner,
    Summary,
    Text,
    TextDelta,
    Usage,
)
from trioagent.testing import Scenario, ScriptedModel, call, explore

COST = Usage(input_tokens=90, output_tokens=10)


def ending(how, *parts):
    parts = [Text(part) if isinstance(part, str) else part for part in parts]
    return ModelReply(parts, usage=COST, model="m-1", finish=how, finish_detail="in its words")


def in_turn(*replies):
    """A model that gives one reply to each request, and then the last again."""

    def reply(request):
        model.requests.append(request)
        return replies[min(len(model.requests), len(replies)) - 1]

    model = ScriptedModel(reply)
    model.requests = []
    return model


async def look():
    return "seen"


async def stored(runner, kind):
    return [event for event in (await runner.session("s")).events if isinstance(event, kind)]


@pytest.mark.parametrize(
    ("how", "kind", "words"),
    [
        ("content_filter", ModelError, r"content filter \(in its words\): reword"),
        ("error", ModelError, r"with an error \(in its words\): resume"),
        ("context_overflow", ContextOverflow, "Give the agent a Compaction.*in its words"),
    ],
)
async def test_a_bad_ending_fails_the_run_and_is_paid_for(store, how, kind, words):
    model = in_turn(ending(how, "The safe dose is 1", call("look")), "The safe dose is 10 mg.")
    async with Runner(Agent("a", model=model, tools=[look]), store=store) as runner:
        with pytest.raises(kind, match=words):
            await runner.run("go", session="s", run_id="r")
        record, [cut] = await runner.get("r"), await stored(runner, ModelMessage)
        assert (record.status, record.receipts, record.usage.tokens) == ("failed", (), 100)
        assert (cut.parts, cut.interrupted) == ((Text("The safe dose is 1"),), True)
        assert (cut.finish, cut.model, cut.usage) == (how, "m-1", COST)
        assert (await finish(runner, "r")).text == "The safe dose is 10 mg."
    assert gist(model.requests[1].messages) == [("user", "go")]


async def test_the_fallback_answers_and_readers_see_where_the_first_reply_ended():
    agent = Agent("a", model=in_turn(ending("content_filter", "No")), fallback=in_turn("Yes"))
    async with Runner(agent, max_model_calls=1) as runner, runner.start("go") as run:
        seen = [event async for event in run if isinstance(event, TextDelta | ModelMessage)]
    assert [(e.text, getattr(e, "interrupted", None)) for e in seen] == [
        *[("No", None), ("No", True)],
        *[("Yes", None), ("Yes", False)],
    ]
    assert run.record.usage == Usage(input_tokens=90, output_tokens=10, model_calls=2)


async def test_a_bad_ending_counts_for_the_budget_also_after_a_resume():
    agent = Agent("a", model=in_turn(ending("error")), fallback=in_turn("Yes"))
    async with Runner(agent, max_tokens=100) as runner:
        assert isinstance((record := await runner.run("go")).reason, OverBudget)
        assert isinstance((await finish(runner, record.id)).reason, OverBudget)
    assert (len(agent.model.requests), agent.fallback.requests) == (1, [])


@pytest.mark.parametrize(
    ("how", "words"), [("length", "ran out of tokens.*max_tokens"), ("content_filter", "filter")]
)
async def test_a_reply_that_ends_before_any_answer_fails_and_is_paid_for(how, words):
    model = in_turn(ending(how, Reasoning("Let me see"), "\n"))
    async with Runner(Agent("a", model=model), max_tokens=100) as runner:
        with pytest.raises(ModelError, match=words):
            await runner.run("go", session="s", run_id="r")
        [cut] = await stored(runner, ModelMessage)
        assert (cut.reasoning, cut.interrupted, cut.finish) == ("Let me see", True, how)
        assert isinstance((await finish(runner, "r")).reason, OverBudget)
    assert len(model.requests) == 1


@pytest.mark.parametrize("hook", ["before_model", "on_model_error"])
async def test_a_bad_ending_that_a_hook_hands_on_is_no_answer(hook):
    hooks = Hooks(**{hook: lambda *_: ending("content_filter", "The safe dose is 1")})
    async with Runner(Agent("a", model=in_turn(ModelError("away")), hooks=hooks)) as runner:
        with pytest.raises(ModelError, match=f"{hook} returned was stopped by a content filter"):
            await runner.run("go")


async def test_a_hook_replies_to_a_bad_ending_and_text_that_no_hook_has_passed_is_not_stored():
    hooks = Hooks(on_model_error=lambda ctx, request, error: "Sorry", after_model=lambda *_: None)
    agent = Agent("a", model=in_turn(ending("content_filter", "a secret")), hooks=hooks)
    async with Runner(agent) as runner:
        record = await runner.run("go", session="s")
        assert [message.text for message in await stored(runner, ModelMessage)] == ["", "Sorry"]
    assert (record.text, record.usage.tokens) == ("Sorry", 100)


@pytest.mark.parametrize(("second", "is_logged"), [("It is there.", False), ("", True)])
async def test_nothing_after_a_result_is_asked_for_once_more(caplog, second, is_logged):
    model = in_turn(call("look"), ending("stop"), ending("stop", second))
    async with Runner(Agent("a", model=model, tools=[look]), max_model_calls=2) as runner:
        record = await runner.run("go")
    assert (record.status, record.text) == ("completed", second)
    assert record.usage == Usage(input_tokens=180, output_tokens=20, model_calls=3)
    assert model.requests[1] == model.requests[2]
    assert ("twice said nothing" in caplog.text) == is_logged


@pytest.mark.parametrize("how", ["stop", "length"])
async def test_what_the_servers_own_tool_has_made_is_an_answer(how):
    picture = Reasoning("", extra={"picture": "iVBOR"})
    model = in_turn(call("look"), attrs.evolve(ending(how, picture), has_server_output=True))
    async with Runner(Agent("a", model=model, tools=[look])) as runner:
        assert (await runner.run("draw it", session="s")).usage.model_calls == 2
        assert (await stored(runner, ModelMessage))[-1].parts == (picture,)


async def test_a_resume_remembers_the_first_empty_reply(store):
    model = in_turn(call("look"), "", ModelError("away"), "")
    async with Runner(Agent("a", model=model, tools=[look]), store=store) as runner:
        with pytest.raises(ModelError, match="away"):
            await runner.run("go", run_id="r")
        assert (await finish(runner, "r")).status == "completed"
    assert len(model.requests) == 4


async def test_each_round_has_its_second_try_and_nothing_to_the_user_stands_at_once():
    model = in_turn(call("look"), "", call("look"), "", "done", "")
    async with Runner(Agent("a", model=model, tools=[look])) as runner:
        assert (await runner.run("go", session="s")).text == "done"
        assert (await runner.run("thanks", session="s")).usage.model_calls == 1


async def test_a_refusal_to_a_typed_agent_is_one_request():
    model = in_turn(ending("refusal", "I cannot help with that."), "7")
    async with Runner(Agent("a", model=model, output_type=int)) as runner:
        with pytest.raises(InvalidOutput, match=r"declined to answer \('I cannot help with that"):
            await runner.run("go", run_id="r")
        assert len(model.requests) == 1
        assert (await finish(runner, "r")).output == 7


async def test_a_typed_answer_that_is_cut_names_the_token_limit():
    model = in_turn(ending("length", "[1, 2"))
    async with Runner(Agent("a", model=model, output_type=list[int])) as runner:
        with pytest.raises(InvalidOutput, match="cut off at the limit of max_tokens"):
            await runner.run("go")
    assert "cut off" in model.requests[1].messages[-1].text


@pytest.mark.parametrize("how", ["refusal", "length"])
async def test_a_plain_agents_answer_stands_and_says_how_it_ended(how):
    async with Runner(Agent("a", model=in_turn(ending(how, "I")))) as runner:
        assert (await runner.run("go", session="s")).text == "I"
        assert [message.finish for message in await stored(runner, ModelMessage)] == [how]


async def test_a_reply_that_a_hook_rewrites_is_still_known_to_be_cut():
    hooks = Hooks(after_model=lambda ctx, request, reply: "The dose is *")
    model = in_turn(ending("length", "The dose is 1"))
    async with Runner(Agent("a", model=model, hooks=hooks)) as runner:
        await runner.run("go", session="s")
        [message] = await stored(runner, ModelMessage)
    assert (message.text, message.finish, message.model) == ("The dose is *", "length", "m-1")


@pytest.mark.parametrize(("how", "paid"), [("length", 300), ("refusal", 100), ("error", 100)])
async def test_what_is_no_whole_summary_never_replaces_a_history(how, paid):
    compaction = Compaction(after_messages=2, keep=1, model=in_turn(ending(how, "They tal")))
    model, store = in_turn("hi"), MemoryStore()
    async with Runner(Agent("a", model=model, compaction=compaction), store=store) as runner:
        await runner.run("one", session="s")
        with pytest.raises(ModelError, match="resume"):
            await runner.run("two", session="s", run_id="r")
        assert (await runner.get("r")).usage.tokens == paid
    async with Runner(Agent("a", model=model), store=store) as runner:
        await runner.run("three", session="s")
    assert [each.text for each in model.requests[-1].messages] == ["one", "hi", "two", "three"]


@pytest.mark.parametrize("cut", ["They tal", Reasoning("Let me see")])
async def test_a_summary_that_is_cut_by_the_agents_limit_is_asked_for_without_that(cut):
    model = in_turn("hi", ending("length", cut), ending("stop", "They talked."), "hi")
    compaction, settings = Compaction(after_messages=2, keep=1), ModelSettings(max_tokens=2)
    async with Runner(Agent("a", model=model, compaction=compaction, settings=settings)) as runner:
        await runner.run("one", session="s")
        assert (await runner.run("two", session="s")).usage.tokens == 200
        [summary] = await stored(runner, Summary)
    assert (summary.text, summary.model, summary.usage) == ("They talked.", "m-1", COST)
    assert [request.settings.max_tokens for request in model.requests] == [2, 2, None, 2]
    assert [request.is_summary for request in model.requests] == [False, True, True, False]


@pytest.mark.parametrize(("last", "is_stored"), [("stop", True), ("length", False)])
async def test_a_summary_that_is_always_cut_is_asked_of_the_fallback_once(last, is_stored):
    cut = ending("length", Reasoning("Let me see"))
    model = in_turn("hi", cut, cut, cut, "hi")
    fallback, compaction = (
        in_turn(ending(last, "They talked.")),
        Compaction(after_messages=2, keep=1),
    )
    async with Runner(Agent("a", model=model, fallback=fallback, compaction=compaction)) as runner:
        await runner.run("one", session="s")
        with contextlib.nullcontext() if is_stored else pytest.raises(ModelError, match="limit"):
            await runner.run("two", session="s")
        assert len(await stored(runner, Summary)) == is_stored
    assert (sum(each.is_summary for each in model.requests), len(fallback.requests)) == (3, 1)


async def test_a_summary_that_its_own_request_leaves_no_room_for_is_made_of_fewer_messages():
    def write(request):
        text = request.messages[0].text
        return ending("length", "They") if len(text) > 3000 else " ".join(re.findall(r"#\d", text))

    compaction = Compaction(after_messages=8, keep=1, model=ScriptedModel(write))
    async with Runner(Agent("a", model=(model := in_turn("ok")), compaction=compaction)) as runner:
        for number in range(5):
            await runner.run(f"#{number} " + "y" * 800, session="s")
    shown = " ".join(message.text for message in model.requests[-1].messages)
    assert isinstance(model.requests[-1].messages[0], Summary)
    assert re.findall(r"#(\d)", shown) == list("01234")


@pytest.mark.slow
def test_races():
    def build():
        model = ScriptedModel([ending("content_filter", "I will", call("look")), ending("stop")])
        fallback = ScriptedModel([call("look")])
        return Scenario(Agent("a", model=model, fallback=fallback, tools=[look]), "go")

    explore(build, faults=["abort", "detach", "crash", "write"], budget=150)
