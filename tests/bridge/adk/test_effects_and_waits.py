"""ADK's parts beside effects, with questions that expire, and as the steps of a workflow."""

import pytest
from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.plugins import BasePlugin
from google.adk.tools import FunctionTool, ToolContext
from google.adk.tools.base_toolset import BaseToolset
from google.adk.workflow import START
from google.adk.workflow import Workflow as Graph

from tests.bridge.adk.twins import ADKS_WARNINGS, Seen, use
from tests.support.basics import results, scripted
from tests.support.shop import Shop
from trioagent import Abort, Agent, Decline, MemoryStore, Runner, Workflow, tool
from trioagent.testing import call
from trioagent_bridge.adk import from_adk

pytestmark = ADKS_WARNINGS


def texts(request):
    return [
        part["text"] for each in request["contents"] for part in each["parts"] if "text" in part
    ]


def pay() -> str:
    """Pay."""
    return "paid"


def pay_if_confirmed(tool_context: ToolContext) -> str:
    """Pay."""
    if tool_context.tool_confirmation is None:
        tool_context.request_confirmation(hint="Sure?")
    return "paid"


class Till(BaseToolset):
    async def get_tools(self, readonly_context=None):
        return [FunctionTool(pay, require_confirmation=True)]


ASKING = pytest.mark.parametrize(
    ("name", "make"),
    [
        ("pay", lambda: FunctionTool(pay, require_confirmation=True)),
        ("pay", Till),
        ("pay_if_confirmed", lambda: pay_if_confirmed),
    ],
)


@ASKING
async def test_a_confirmation_expires(name, make):
    agent = scripted(call(name), "done", tools=[from_adk(make(), confirm_timeout=0)])
    async with Runner(agent) as runner:
        record = await runner.run("go")
        await runner.recover()
        assert [each.error_code for each in await results(runner, record.id)] == ["EXPIRED"]


@ASKING
async def test_an_adk_agent_is_told_why_it_was_declined(name, make):
    seen = Seen()
    agent = LlmAgent(name="desk", model=seen.model(desk=[use(name), "Sorry."]), tools=[make()])
    async with Runner(from_adk(agent)) as runner:
        record = await runner.run("go")
        await runner.answer(record.id, {record.questions[0].id: Decline("too dear")})
        assert [each.text for each in await runner.recover()] == ["Sorry."]
    [part] = seen.requests["desk"][-1]["contents"][-1]["parts"]
    assert "too dear" in part["function_response"]["response"]["error"]


@pytest.mark.parametrize("part", ["agent", "model"])
async def test_the_model_is_told_what_an_abort_has_undone_and_plugins_still_begin_the_run(part):
    shop, seen, store, begun = Shop(), Seen(), MemoryStore(), []

    class Greeter(BasePlugin):
        async def before_run_callback(self, *, invocation_context):
            begun.append(invocation_context.user_content.parts[0].text)

    tools = [shop.effect("hold"), tool(pay, confirm=True)]
    booker = scripted(call("hold"), call("pay"), tools=tools, name="desk")
    async with Runner(booker, store=store) as runner:
        await runner.stop((await runner.run("Book.", session="s")).id, Abort())

    model = seen.model(desk=["No."], summarizer=["No."])
    if part == "agent":
        root = LlmAgent(name="desk", model=model)
        agent = from_adk(App(name="desk", root_agent=root, plugins=[Greeter("greeter")]))
    else:
        agent = Agent("desk", model=from_adk(model))
    async with Runner(agent, store=store) as runner:
        await runner.run("Is it booked?", session="s")
    [[request]] = seen.requests.values()
    assert "Effects that were undone: hold" in texts(request)[-2]
    assert texts(request)[-1] == "Is it booked?"
    assert begun == ["Is it booked?"] * (part == "agent")


async def test_a_step_is_given_the_message_of_its_workflow_across_a_rest():
    seen = Seen()

    def shout(node_input: str) -> str:
        return node_input.upper()

    graph = from_adk(App(name="app", root_agent=Graph(name="graph", edges=[(START, shout)])))
    model = seen.model(clerk=["Filed."])
    clerk = from_adk(LlmAgent(name="clerk", model=model, include_contents="none"))

    async def steps(ctx):
        loud = await ctx.run(graph, "file this")
        await ctx.sleep(0)
        await ctx.ask("sure?")
        await ctx.run(clerk, loud.text)

    async with Runner(Workflow("flow", steps, agents=[graph, clerk])) as runner:
        record = await runner.run("go")
        await runner.answer(record.id, {record.questions[0].id: True})
        assert [each.text for each in await runner.recover()] == ["Filed."]
    assert [texts(request) for request in seen.requests["clerk"]] == [["FILE THIS"]]
