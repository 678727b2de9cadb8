"""An object that ADK's code puts under a `temp:` key stays that object."""

import gc
import weakref

import pydantic
import pytest
from google.adk.agents import LlmAgent
from google.adk.tools import ToolContext
from google.adk.tools.agent_tool import AgentTool

import trioagent
from tests.bridge.adk.twins import ADKS_WARNINGS, ON_BOTH_LOOPS, Seen, same, use
from tests.support.basics import results, scripted
from trioagent import Runner
from trioagent.testing import call
from trioagent_bridge.adk import from_adk

pytestmark = [*ON_BOTH_LOOPS, *ADKS_WARNINGS]


class Client:
    """Like a connection it cannot be copied, and like an array it cannot be compared."""

    __hash__ = None

    def __reduce__(self):
        raise TypeError("a Client cannot be copied")

    def __eq__(self, other):
        raise ValueError("a Client cannot be compared")


class Order(pydantic.BaseModel):
    item: str


async def values_of(*calls, tools, **options):
    async with Runner(scripted(*calls, "done", tools=tools)) as runner:
        record = await runner.run("go", **options)
        return [result.value for result in await results(runner, record.id)]


@pytest.mark.parametrize(
    "make", [Client, lambda: Order(item="fig"), lambda: {"in": Client()}, lambda: [1], lambda: {1}]
)
async def test_callbacks_and_tools_get_the_same_object_until_the_turn_ends(make):
    def app(seen):
        kept = make()

        def begin(callback_context):
            seen.log.append("temp:it" in callback_context.state)
            callback_context.state["temp:it"] = kept

        def look(tool_context: ToolContext):
            state = tool_context.state
            seen.log.append((state["temp:it"] is kept, list(state.to_dict())))

        def end(callback_context):
            seen.log.append(callback_context.state["temp:it"] is kept)

        return LlmAgent(
            name="a",
            model=seen.model(a=[use("look"), use("look"), "One.", "Two."]),
            tools=[look],
            before_agent_callback=begin,
            after_agent_callback=end,
        )

    seen = await same(app, "one", "two")
    assert seen.log == [False, (True, ["temp:it"]), (True, ["temp:it"]), True, False, True]
    assert seen.state == {}


async def test_objects_go_into_a_nested_run_and_come_out_of_it():
    given, made, found = Client(), Client(), []

    def put(tool_context: ToolContext):
        tool_context.state.update({"temp:given": given, "temp:swapped": given})

    def inside(tool_context: ToolContext):
        found.append(tool_context.state["temp:given"])
        tool_context.state.update({"temp:made": made, "temp:swapped": made})

    def after(tool_context: ToolContext):
        found.extend(tool_context.state[f"temp:{key}"] for key in ("given", "made", "swapped"))

    model = Seen().model(
        outer=[use("put"), use("inner", request="go"), use("after"), "Done."],
        inner=[use("inside"), "In."],
    )
    inner = LlmAgent(name="inner", model=model, tools=[inside])
    outer = LlmAgent(name="outer", model=model, tools=[put, AgentTool(inner), after])
    async with Runner(from_adk(outer)) as runner:
        await runner.run("go")
    assert list(map(id, found)) == list(map(id, [given, given, made, made]))


async def test_an_object_is_not_stored_and_is_freed_with_its_run(tmp_path):
    refs = []

    def put(tool_context: ToolContext):
        tool_context.state["temp:client"] = client = Client()
        tool_context.state["temp:order"] = Order(item="hush")
        refs.append(weakref.ref(client))

    def alive():
        gc.collect()
        return refs[0]() is not None

    agent = scripted(call("put"), call("alive"), "done", tools=[from_adk(put), alive])
    async with Runner(agent, store=tmp_path / "runs.db") as runner:
        async with runner.start("go") as run:
            await run.wait()
        assert (await results(runner, run.id))[1].value is True
        assert not alive()
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("runs.db*") if path.is_file())
    assert b"alive" in stored
    assert b"hush" not in stored
    assert b"temp:" not in stored


async def test_our_tools_see_json_and_what_they_write_replaces_the_object():
    def put(tool_context: ToolContext):
        tool_context.state.update(
            {"temp:order": Order(item="fig"), "temp:client": Client(), "temp:list": [1]}
        )

    def grow(tool_context: ToolContext):
        tool_context.session.state["temp:list"].append(2)
        tool_context.session.state["temp:given"].append(2)

    def ours(ctx: trioagent.ToolContext):
        seen = [ctx.state[f"temp:{key}"] for key in ("order", "client", "list", "given")]
        ctx.state["temp:order"] = {"item": "pear"}
        del ctx.state["temp:client"]
        return seen

    def theirs(tool_context: ToolContext):
        return tool_context.state.to_dict()

    *_, seen, left = await values_of(
        *map(call, ["put", "grow", "ours", "theirs"]),
        tools=[from_adk(put), from_adk(grow), ours, from_adk(theirs)],
        state={"temp:given": [1]},
    )
    assert seen == [{"item": "fig"}, "<Client object>", [1, 2], [1, 2]]
    assert left == {"temp:order": {"item": "pear"}, "temp:list": [1, 2], "temp:given": [1, 2]}


async def test_a_call_that_only_reads_an_object_does_not_undo_its_replacement():
    def put(item: str, tool_context: ToolContext):
        tool_context.state["temp:order"] = Order(item=item)

    def read(tool_context: ToolContext):
        return tool_context.state["temp:order"].item

    values = await values_of(
        call("put", item="fig"),
        [call("put", item="pear"), call("read")],
        call("read"),
        tools=[from_adk(put), from_adk(read)],
    )
    assert values[-1] == {"result": "pear"}


async def test_our_own_tools_still_may_not_put_an_object_there():
    def put(ctx: trioagent.ToolContext):
        ctx.state["temp:client"] = Client()

    [value] = await values_of(call("put"), tools=[put])
    assert "state['temp:client'] is not JSON" in value
