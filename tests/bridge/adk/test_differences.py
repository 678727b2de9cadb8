"""Where an ADK app does not do the same here, as docs/reference/adk-agents.md lists it.

Each test checks the difference, takes it out, and finds all the rest the same.
"""

import asyncio

import pydantic
import pytest
from google.adk.agents import LlmAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.apps.app import App, EventsCompactionConfig
from google.adk.plugins import BasePlugin
from google.adk.tools import (
    AgentTool,
    FunctionTool,
    LongRunningFunctionTool,
    ToolContext,
    exit_loop,
)
from google.genai import types

from tests.bridge.adk.twins import ADKS_WARNINGS, Reply, assert_same, on_both, says, use

pytestmark = ADKS_WARNINGS


def last_result(request):
    return request["contents"][-1]["parts"][0]["function_response"]


def take_kept_events(seen):
    return [seen.state.pop(key) for key in list(seen.state) if key.startswith("_adk_event:")]


def fail():
    raise LookupError("gone")


def trespass(tool_context: ToolContext):
    tool_context.actions.transfer_to_agent = "nobody"


@pytest.mark.parametrize(("tool", "told"), [(fail, "gone"), (trespass, "nobody")])
async def test_a_tool_that_fails_does_not_fail_the_run(tool, told):
    def app(seen):
        return LlmAgent(name="a", model=seen.model(a=[use(tool.__name__), "Sorry."]), tools=[tool])

    theirs, ours = await on_both(app)
    assert (told in str(theirs.answers.pop().error), ours.answers.pop()) == (True, "Sorry.")
    assert told in last_result(ours.requests["a"].pop())["response"]["error"]
    assert_same(theirs, ours)


async def test_a_call_that_is_unknown_or_declined_has_our_words_and_no_callbacks():
    def app(seen):
        return LlmAgent(
            name="a",
            model=seen.model(a=[[use("nothing")], use("fail"), "Fine."]),
            tools=[FunctionTool(fail, require_confirmation=True)],
            before_tool_callback=lambda tool, args, tool_context: seen.log.append(tool.name),
        )

    theirs, ours = await on_both(app, "go", Reply(False))
    assert (theirs.log, ours.log) == (["nothing", "fail", "fail"], [])
    theirs.log.clear()
    for seen, words in (
        (theirs, ["no tool with that name", "no tool with that name", "is rejected"]),
        (ours, ["no tool named", "no tool named", "user declined"]),
    ):
        parts = [p for r in seen.requests["a"] for c in r["contents"] for p in c["parts"]]
        responses = [p["function_response"] for p in parts if "function_response" in p]
        for response, word in zip(responses, words, strict=True):
            assert word in response["response"].pop("error")
    assert_same(theirs, ours)


async def test_a_call_that_waits_is_not_first_shown_to_the_model_as_pending():
    def app(seen):
        def build(tool_context: ToolContext):
            tool_context.state["job"] = 7
            return {"status": "pending"}

        def reply(callback_context, llm_request):
            response = llm_request.contents[-1].parts[0].function_response
            if response and response.response == {"status": "pending"}:
                seen.log.append("pending")
                return says("Started.")
            return None

        return LlmAgent(
            name="a",
            model=seen.model(a=[use("build"), "Built."]),
            tools=[LongRunningFunctionTool(build)],
            before_model_callback=reply,
        )

    theirs, ours = await on_both(app, "go", Reply({"status": "green"}))
    assert (theirs.log.pop(), theirs.answers.pop(0), ours.answers.pop(0)) == (
        "pending",
        "Started.",
        "",
    )
    assert_same(theirs, ours)


async def test_state_that_is_set_while_asking_for_confirmation_is_not_stored():
    def app(seen):
        def ask(tool_context: ToolContext):
            if tool_context.tool_confirmation is None:
                tool_context.state["asked"] = True
                tool_context.request_confirmation(hint="Sure?")
                tool_context.actions.skip_summarization = True
            return "ok"

        return LlmAgent(name="a", model=seen.model(a=[use("ask"), "Done."]), tools=[ask])

    theirs, ours = await on_both(app, "go", Reply(True))
    assert theirs.state.pop("asked")
    assert_same(theirs, ours)


async def test_a_result_that_skips_summarization_is_the_answer_and_is_not_repeated_as_text():
    def app(seen):
        def table(tool_context: ToolContext):
            tool_context.actions.skip_summarization = True
            return {"rows": 2}

        model = seen.model(a=[use("table"), use("poet", request="?"), "Bye."], poet=["Roses."])
        poet = AgentTool(LlmAgent(name="poet", model=model), skip_summarization=True)
        note = lambda callback_context: seen.log.append(callback_context.state.get("k"))  # noqa: E731
        return LlmAgent(
            name="a", model=model, tools=[table, poet], output_key="k", after_agent_callback=note
        )

    theirs, ours = await on_both(app, "a", "b", "c")
    assert (theirs.answers.pop(0), ours.answers.pop(0)) == ("", '{"rows": 2}')
    assert theirs.requests["a"][2]["contents"][5]["parts"].pop() == {"text": "Roses."}
    assert_same(theirs, ours)
    assert (ours.answers, ours.log) == (["Roses.", "Bye."], [None, "Roses.", "Bye."])


async def test_an_answer_that_does_not_fit_its_schema_is_asked_for_again():
    class City(pydantic.BaseModel):
        name: str

    def app(seen):
        model = seen.model(a=["Rome", '{"name": "Rome"}'])
        return LlmAgent(name="a", model=model, output_schema=City, output_key="city")

    theirs, ours = await on_both(app)
    assert isinstance(theirs.answers.pop().error, pydantic.ValidationError)
    assert (ours.answers.pop(), ours.state.pop("city")) == ('{"name": "Rome"}', {"name": "Rome"})
    assert "does not fit" in ours.requests["a"].pop()["contents"][-1]["parts"][0]["text"]
    assert_same(theirs, ours)


async def test_branches_keep_their_state_apart_and_join_in_the_order_of_the_list():
    def app(seen):
        written = asyncio.Event()

        async def wait(callback_context):
            await written.wait()

        model = seen.model(slow=["Slow.", "Slow."], fast=["Fast.", "Fast."], last=["Last."])
        slow = LlmAgent(name="slow", model=model, instruction="{k?}", before_agent_callback=wait)
        fast = LlmAgent(name="fast", model=model, output_key="k")
        fast.after_agent_callback = lambda callback_context: written.set()
        fan = ParallelAgent(name="fan", sub_agents=[slow, fast])
        return SequentialAgent(name="all", sub_agents=[fan, LlmAgent(name="last", model=model)])

    theirs, ours = await on_both(app)
    [slow], [last] = theirs.requests["slow"], theirs.requests["last"]
    assert slow["instruction"].startswith("Fast.\n\n")
    slow["instruction"] = slow["instruction"].removeprefix("Fast.\n\n")
    last["contents"][1:] = reversed(last["contents"][1:])
    assert_same(theirs, ours)


async def test_an_escalation_lets_the_other_branches_end_and_all_of_them_answer():
    def app(seen):
        model = seen.model(quits=[use("exit_loop")], a=[use("wait"), "A."], b=[use("wait"), "B."])

        async def wait(tool_context: ToolContext):
            if tool_context.invocation_id.startswith("e-"):  # On ADK's runner.
                await asyncio.Event().wait()

        branches = [LlmAgent(name=name, model=model, tools=[wait]) for name in "ab"]
        branches.append(LlmAgent(name="quits", model=model, tools=[exit_loop]))
        return LoopAgent(name="loop", sub_agents=[ParallelAgent(name="fan", sub_agents=branches)])

    theirs, ours = await on_both(app)
    assert (theirs.answers.pop(), ours.answers.pop()) == ("", "A.\n\nB.")
    del ours.requests["a"][1], ours.requests["b"][1]
    assert_same(theirs, ours)


async def test_in_a_pipeline_an_agents_turn_ends_before_that_of_the_one_it_transfers_to():
    def app(seen):
        def after(callback_context):
            seen.log.append(callback_context.agent_name)

        model = seen.model(a=[use("transfer_to_agent", agent_name="b")], b=["B."])
        b = LlmAgent(name="b", after_agent_callback=after)
        a = LlmAgent(name="a", model=model, sub_agents=[b], after_agent_callback=after)
        return SequentialAgent(name="all", sub_agents=[a])

    theirs, ours = await on_both(app)
    assert ours.log == ["a", "b"]
    theirs.log.reverse()
    assert_same(theirs, ours)


@pytest.mark.parametrize(
    "trigger",
    [
        {"compaction_interval": 2, "overlap_size": 1},
        {"token_threshold": 500, "event_retention_size": 1},
    ],
)
async def test_compaction_is_adks_own_and_its_summaries_are_in_the_state(trigger):
    def app(seen):
        def look():
            return "seen"

        replies = ["One.", use("look"), "Two.", "Three.", "Four.", "Five."]
        model = seen.model(a=replies, summarizer=[f"Summary {n}." for n in range(9)])
        return App(
            name="app",
            root_agent=LlmAgent(name="a", model=model, tools=[look]),
            events_compaction_config=EventsCompactionConfig(**trigger),
        )

    theirs, ours = await on_both(app, *"abcde")
    assert len(take_kept_events(ours)) == len(theirs.requests["summarizer"]) > 0
    assert_same(theirs, ours)


async def test_a_plugins_message_is_in_the_state_and_its_answer_is_the_agents():
    class Door(BasePlugin):
        async def on_user_message_callback(self, *, invocation_context, user_message):
            if user_message.parts[0].text == "secret":
                return types.UserContent("***")
            return None

        async def before_run_callback(self, *, invocation_context):
            if invocation_context.user_content.parts[0].text == "knock":
                return types.ModelContent("Closed.")
            return None

    def app(seen):
        root = LlmAgent(name="a", model=seen.model(a=["One.", "Two."]))
        return App(name="app", root_agent=root, plugins=[Door("door")])

    theirs, ours = await on_both(app, "secret", "knock", "hello")
    assert ["***" in event for event in take_kept_events(ours)] == [True]
    assert "[model] said" in theirs.requests["a"][1]["contents"].pop(3)["parts"][1]["text"]
    assert ours.requests["a"][1]["contents"].pop(3)["parts"] == [{"text": "Closed."}]
    assert_same(theirs, ours)


async def test_plugins_get_an_event_for_each_result_of_one_message():
    class Counter(BasePlugin):
        async def on_event_callback(self, *, invocation_context, event):
            if responses := event.get_function_responses():
                self.log.append(len(responses))

    def app(seen):
        def look():
            return "seen"

        plugin = Counter("counter")
        plugin.log = seen.log
        root = LlmAgent(name="a", model=seen.model(a=[[use("look")] * 2, "Done."]), tools=[look])
        return App(name="app", root_agent=root, plugins=[plugin])

    theirs, ours = await on_both(app)
    assert (theirs.log, ours.log) == ([2], [1, 1])
    theirs.log = ours.log
    assert_same(theirs, ours)
