"""What an `AdkRunner`'s caller is asked by hooks and nested runs, and how its responses count."""

import json

import pytest
from google.adk.agents import LlmAgent
from google.genai import types

from tests.support.basics import scripted
from trioagent import Deferred, Hooks, Refused, ToolContext, tool
from trioagent.testing import call
from trioagent_bridge import AsyncioRunner
from trioagent_bridge.adk import AdkRunner

from .graphs import World
from .test_runner import asked_in, on_asyncio, respond, turn
from .twins import ADKS_WARNINGS

pytestmark = ADKS_WARNINGS

ANSWER = types.Content(role="model", parts=[types.Part(text="clerk has done 1.")])


def runner_for(world, pay, **options):
    agent = LlmAgent(name="clerk", model=world.model(("pay",)), tools=[pay])
    return AdkRunner(agent=agent, app_name="app", auto_create_session=True, **options)


def running(inner_tool):
    """Return an ADK tool in which a nested run calls one of trioagent's tools."""
    inner = scripted(call(inner_tool.name), "done", tools=[inner_tool])

    async def pay():
        async with AsyncioRunner(inner) as runner:
            return (await runner.run("go")).text

    return pay


@pytest.mark.parametrize(
    ("response", "is_paid"),
    [
        ({"result": True}, True),
        ({"result": False}, False),
        ({"confirmed": False, "reason": "Too dear."}, False),
        ({"confirmed": False}, False),
    ],
)
@on_asyncio
async def test_a_hooks_question_shows_its_details_and_a_no_stays_a_no(response, is_paid):
    async def approve(ctx, call):
        if not await ctx.ask("May I pay?"):
            raise Refused("No.")

    world = World()
    async with runner_for(world, world.tool("pay"), hooks=Hooks(before_tool=approve)) as runner:
        [asked] = asked_in(await turn(runner, "go"))
        await turn(runner, [respond(asked, **response)])
    assert (asked.name, asked.args["message"]) == ("adk_request_input", "May I pay?")
    assert world.done == ["clerk reply 0", *["pay"] * is_paid, "clerk reply 1"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrapped", "is_paid"),
    [
        (json.dumps({"confirmed": True}), True),
        ({"confirmed": True}, True),
        (json.dumps({"confirmed": False, "payload": {"confirmed": True}}), False),
    ],
)
@on_asyncio
async def test_a_confirmation_from_adks_web_page_is_read_as_json(wrapped, is_paid):
    paid = []

    @tool(confirm=True)
    async def charge(amount: int = 5):
        paid.append(amount)

    async with runner_for(World(), running(charge)) as runner:
        [asked] = asked_in(await turn(runner, "go"))
        assert asked.args["originalFunctionCall"]["args"] == {"amount": 5}
        with pytest.raises(ValueError, match="not a JSON object"):
            await turn(runner, [respond(asked, response='"confirmed": true')])
        events = await turn(runner, [respond(asked, response=wrapped)])
    assert (paid, events[-1].content) == ([5] * is_paid, ANSWER)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("details", "name", "response", "answer"),
    [
        ("Which card?", "charge", {"result": False}, False),
        (
            {"hint": "Sure?", "payload": {"days": 2}},
            "adk_request_confirmation",
            {"response": '{"confirmed": true}'},
            {"confirmed": True},
        ),
    ],
)
@on_asyncio
async def test_a_nested_tool_that_asks_for_input_gets_the_bare_answer(
    details, name, response, answer
):
    answers = []

    @tool
    async def charge(ctx: ToolContext):
        if ctx.answer is None:
            return Deferred(details, call_again=True)
        answers.append(ctx.answer)
        return "charged"

    async with runner_for(World(), running(charge)) as runner:
        [asked] = asked_in(await turn(runner, "go"))
        await turn(runner, [respond(asked, **response)])
    assert (asked.name, answers) == (name, [answer])
    if isinstance(details, dict):
        assert asked.args["toolConfirmation"] == {**details, "confirmed": False}
