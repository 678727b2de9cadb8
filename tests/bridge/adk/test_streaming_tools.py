"""ADK's async generators: those that stream values run in the background, and the rest do not."""

import asyncio
import functools
from collections.abc import AsyncGenerator

import pydantic
import pytest
import trio
from google.adk.agents import LlmAgent
from google.adk.events import Event
from google.adk.models import BaseLlm, LlmResponse
from google.adk.tools import FunctionTool, LongRunningFunctionTool, ToolContext
from google.adk.tools.base_toolset import BaseToolset
from google.genai import types

from tests.bridge.adk.twins import ADKS_WARNINGS, ON_BOTH_LOOPS, same, use
from tests.support.basics import receipts, results, scripted
from trioagent import (
    Abort,
    Agent,
    Detach,
    Runner,
    ToolReport,
    ToolResult,
    ToolUpdate,
    current_stop_reason,
)
from trioagent.testing import ScriptedModel, call
from trioagent_bridge.adk import from_adk

pytestmark = [*ON_BOTH_LOOPS, *ADKS_WARNINGS]


def stop_streaming(function_name: str):
    """The app's own words."""


class Kit(BaseToolset):
    def __init__(self, *functions, **options):
        super().__init__(**options)
        self.tools = [FunctionTool(function) for function in functions]

    async def get_tools(self, readonly_context=None):
        return self.tools


class Watcher(BaseLlm):
    """Calls the monitor, and stops it on hearing of a price."""

    model: str = "watcher"
    declared: list = pydantic.Field(default_factory=list)

    async def generate_content_async(self, llm_request, stream=False):
        declared = [each for t in llm_request.config.tools for each in t.function_declarations]
        self.declared.append([d.description for d in declared if d.name == "stop_streaming"])
        [name] = [each.name for each in declared if each.name.endswith("monitor")]
        parts = [part for content in llm_request.contents for part in content.parts]
        got = {p.function_response.name: p.function_response for p in parts if p.function_response}
        if "stop_streaming" in got:
            reply = str(got["stop_streaming"].response)
        elif any("GOOG is 300" in (part.text or "") for part in parts):
            reply = use("stop_streaming", function_name=name)
        else:
            reply = "Watching." if got else use(name, symbol="GOOG")
        yield LlmResponse(content=types.ModelContent(reply))


def make_monitor(heard):
    async def monitor(symbol: str) -> AsyncGenerator[str, None]:
        try:
            yield f"{symbol} is 400"
            yield f"{symbol} is 300"
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            heard.append(current_stop_reason())

    return monitor


async def events_of(agent):
    async with Runner(agent) as runner, runner.start("go", session="s") as run:
        events = [event async for event in run]
        return events, (await runner.session("s")).state


def reports(events):
    return [event for event in events if isinstance(event, ToolReport)]


@pytest.mark.parametrize(
    ("tools", "own_stub"),
    [
        (lambda monitor: [monitor], False),
        (lambda monitor: [Kit(monitor, tool_name_prefix="my")], False),
        (lambda monitor: [monitor, FunctionTool(stop_streaming)], True),
        (lambda monitor: [Kit(monitor), stop_streaming], True),
        (lambda monitor: [monitor, Kit(stop_streaming)], True),
        (lambda monitor: [Kit(stop_streaming), Kit(monitor)], True),
    ],
)
async def test_the_model_hears_the_yields_and_stops_the_generator(tools, own_stub):
    heard, model = [], Watcher()
    agent = from_adk(LlmAgent(name="a", model=model, tools=tools(make_monitor(heard))))
    async with Runner(agent) as runner:
        record = await runner.run("go")
    assert record.text == "{'status': 'cancelled'}"
    assert [type(reason) for reason in heard] == [Abort]
    for [description] in model.declared:
        assert (description == "The app's own words.") == own_stub


@pytest.mark.parametrize(
    "tools",
    [
        lambda monitor: [from_adk(monitor)],
        lambda monitor: [from_adk(monitor), from_adk(stop_streaming)],
        lambda monitor: [from_adk(Kit(monitor, stop_streaming))],
    ],
)
async def test_one_of_our_agents_can_do_the_same(tools):
    heard = []

    def reply(request):
        assert [spec.name for spec in request.tools] == ["monitor", "stop_streaming"]
        match request.messages[-1]:
            case ToolResult(name="stop_streaming", value=value):
                return value["status"]
            case ToolReport(updates=[*_, "GOOG is 300"]):
                return call("stop_streaming", function_name="monitor")
        return "Watching." if request.step else call("monitor", symbol="GOOG")

    agent = Agent("a", model=ScriptedModel(reply), tools=tools(make_monitor(heard)))
    async with Runner(agent) as runner:
        assert (await runner.run("go")).text == "cancelled"
    assert [type(reason) for reason in heard] == [Abort]


def calling(name, tool, **args):
    model = ScriptedModel(lambda request: "Noted." if request.step else call(name, **args))
    return Agent("a", model=model, tools=[tool])


@pytest.mark.parametrize("reason", [Abort("enough"), Detach("later")])
async def test_a_stop_closes_the_generator_with_its_reason(reason):
    heard = []
    agent = calling("monitor", from_adk(make_monitor(heard)), symbol="GOOG")
    async with Runner(agent) as runner:
        async with runner.start("go") as run:
            async for event in run:
                if isinstance(event, ToolUpdate) and event.value == "GOOG is 300":
                    run.stop(reason)
        assert (heard, receipts(run.record)) == ([reason], [("monitor", "cancelled")])
        if isinstance(reason, Detach):
            async with runner.resume(run.id) as again:
                async for event in again:
                    if isinstance(event, ToolUpdate):
                        again.stop(Abort("again"))
            assert heard == [reason, Abort("again")]


async def test_a_generator_that_never_waits_can_be_stopped():
    heard = []

    async def flood():
        try:
            while True:
                yield "more"
        finally:
            heard.append(current_stop_reason())

    with trio.fail_after(60):
        async with Runner(calling("flood", from_adk(flood))) as runner, runner.start("go") as run:
            async for event in run:
                if isinstance(event, ToolUpdate):
                    run.stop(Abort("enough"))
    assert heard == [Abort("enough")]


class Price(pydantic.BaseModel):
    cents: int


async def test_a_stream_that_ends_gives_its_values_in_order_and_keeps_its_state():
    async def prices(first: Price, tool_context: ToolContext):
        yield first
        yield Event(message="halfway", state={"half": True})
        yield Event(output=[2])
        yield {"cents": 3}
        tool_context.state["done"] = True

    events, state = await events_of(calling("prices", from_adk(prices), first={"cents": 1}))
    updates = [update for report in reports(events) for update in report.updates]
    assert updates == [{"cents": 1}, "halfway", [2], {"cents": 3}]
    assert (reports(events)[-1].status, reports(events)[-1].value) == (
        "completed",
        {"result": None},
    )
    assert state == {"half": True, "done": True}


async def test_a_stream_that_fails_tells_the_model_after_its_values():
    async def prices():
        for cents in (1, 0):
            yield 100 // cents

    told = reports((await events_of(calling("prices", from_adk(prices))))[0])
    assert [update for report in told for update in report.updates] == [100]
    assert told[-1].error_code == "TOOL_ERROR"
    assert "ZeroDivisionError" in told[-1].value


def progress(text):
    return Event(message=text)


async def events_then_a_value():
    for step in range(2):
        yield Event(message=f"step {step}")
    yield "value"


async def events_from_a_helper():
    for step in "ab":
        yield progress(step)
    yield "value"


async def events_in_a_variable():
    from google.adk import events

    event = events.Event(message="step")
    yield event
    yield "value"


async def events_by_annotation() -> "AsyncGenerator[Event | str, None]":
    for event in map(progress, "ab"):
        yield event
    yield "value"


def passing_on(function):
    @functools.wraps(function)
    async def wrapper(**args):
        async for item in function(**args):
            yield item

    return wrapper


def gathering(function):
    @functools.wraps(function)
    async def wrapper():
        return "".join([item async for item in function()])

    return wrapper


@gathering
async def in_pieces():
    yield "val"
    yield "ue"


async def content_then_a_value():
    yield types.ModelContent("step")
    yield
    yield "value"


async def one_of_several(kind: int = 0) -> AsyncGenerator[str, None]:
    def inner():
        yield 1
        yield 2

    if kind == 1:
        yield "early"
        return
    match kind:
        case 2:
            yield "two"
        case _:
            try:
                yield "value"
            except OSError:
                yield "failed"


async def with_retries():
    for _ in range(3):
        try:
            yield "value"
            break
        except OSError:
            continue
    else:
        yield "gave up"


@pytest.mark.parametrize(
    "function",
    [
        events_then_a_value,
        events_from_a_helper,
        events_in_a_variable,
        events_by_annotation,
        content_then_a_value,
        one_of_several,
        with_retries,
        passing_on(with_retries),
        in_pieces,
    ],
)
async def test_a_generator_of_one_value_gives_it_as_the_result(function):
    tool = from_adk(function)
    async with Runner(scripted(call(tool.name), "done", tools=[tool])) as runner:
        [result] = await results(runner, (await runner.run("go")).id)
    assert result.value == {"result": "value"}


async def test_an_agent_with_no_stream_is_as_under_adk_and_keeps_its_own_stop_streaming():
    def app(seen):
        def stop_streaming(function_name: str):
            seen.log.append(function_name)
            return "stopped"

        model = seen.model(a=[use("with_retries"), use("stop_streaming", function_name="tv"), "Ok"])
        return LlmAgent(name="a", model=model, tools=[with_retries, stop_streaming, Kit()])

    assert (await same(app)).log == ["tv"]


async def twice(word: str = "tick"):
    yield word
    yield word


async def in_a_loop():
    stop = asyncio.Event()
    while not stop.is_set():
        request = types.UserContent("How many?")
        if count := len(request.parts):
            yield count


class Feed:
    async def __call__(self):
        """A docstring
with a line that is not indented."""  # fmt: skip
        yield 1
        yield 2

    async def method(self):
        async for item in self():
            yield item


@pytest.mark.parametrize(
    "function",
    [
        twice,
        passing_on(twice),
        in_a_loop,
        Feed(),
        Feed().method,
        functools.partial(twice, word="tock"),
    ],
)
def test_a_generator_that_can_yield_two_values_is_a_background_tool(function):
    assert from_adk(function).background


@pytest.mark.parametrize(
    "make",
    [
        lambda: from_adk(twice, background=False),
        lambda: from_adk(twice, confirm=lambda: False),
        lambda: from_adk(FunctionTool(twice, require_confirmation=lambda: False)),
        lambda: from_adk(LongRunningFunctionTool(twice)),
    ],
)
async def test_a_second_value_in_the_foreground_is_an_error_that_names_the_remedies(make):
    async with Runner(scripted(call("twice"), "done", tools=[make()])) as runner:
        [result] = await results(runner, (await runner.run("go")).id)
    assert result.error_code == "TOOL_ERROR"
    assert "twice yielded a second value" in result.value


async def test_code_that_cannot_be_read_streams_only_when_asked_to():
    names = {}
    exec("async def hidden():\n yield 1\n yield 2", names)
    assert not from_adk(names["hidden"]).background
    events, _ = await events_of(calling("hidden", from_adk(names["hidden"], background=True)))
    assert [update for report in reports(events) for update in report.updates] == [1, 2]


async def test_a_lone_value_in_the_background_is_the_result_too():
    tool = from_adk(events_then_a_value, background=True)
    events, _ = await events_of(calling(tool.name, tool))
    assert reports(events)[-1].value == {"result": "value"}


async def test_an_agent_with_a_tool_for_live_input_loads_and_refuses_its_calls():
    async def video_monitor(symbol: str, input_stream):
        while True:
            yield await input_stream.get()

    agent = from_adk(LlmAgent(name="a", model=Watcher(), tools=[video_monitor]))
    async with Runner(agent) as runner:
        [result] = await results(runner, (await runner.run("go")).id)
    assert "reads an input_stream" in result.value
