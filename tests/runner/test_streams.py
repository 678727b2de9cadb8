"""What a reader gets when it asks for deltas, for arguments or for nested runs."""

import json

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.basics import Gate, finish, scripted, stop_in
from tests.support.streams import Reading, Writer, check_deltas
from trioagent import (
    Abort,
    Agent,
    AgentTool,
    ArgumentsDelta,
    CallStream,
    Detach,
    Hooks,
    ModelMessage,
    ModelReply,
    Runner,
    TextDelta,
    ToolCall,
    ToolContext,
    ToolResult,
    ToolUpdate,
)
from trioagent.records._partial_json import rest_of_json
from trioagent.records._values import to_text
from trioagent.testing import ScriptedModel, call

ALL = {"deltas": True, "nested": True, "arguments": True}


def outline(events):
    return [f"{event.author} {type(event).__name__}" for event in events if event.seq]


def family(gate, **options):
    clerk = scripted(call("gate"), "filed it", name="clerk", tools=[gate.tool])
    aide = scripted(call("clerk", request="file"), "done", name="aide", tools=[AgentTool(clerk)])
    tools = [AgentTool(aide, **options)]
    return scripted(call("aide", request="help"), "all done", name="boss", tools=tools)


WHOLE_FAMILY = [
    *("user UserMessage", "boss ModelMessage"),
    *("user UserMessage", "aide ModelMessage"),
    *("user UserMessage", "clerk ModelMessage", "clerk ToolResult"),
    *("clerk ModelMessage", "clerk RunEnded"),
    *("aide ToolResult", "aide ModelMessage", "aide RunEnded"),
    *("boss ToolResult", "boss ModelMessage", "boss RunEnded"),
]


async def test_nested_events_come_between_a_call_and_its_result(store, gate):
    async with Runner(family(gate), store=store) as runner:
        async with runner.start("go") as run:
            readers = [run.events(nested=True, arguments=True), runner.events(run.id, **ALL)]
            readings = list(map(Reading, readers))
            for reading in readings:
                await reading.until(lambda event: event.author == "clerk" and event.seq == 2)
            gate.open()
            await run.wait()
        for reading in [*readings, Reading(runner.events(run.id, **ALL))]:
            assert outline(events := await reading.rest()) == WHOLE_FAMILY
            assert check_deltas(events, arguments=True)[3:] == ["filed it", "done", "all done"]
        stored = [event async for event in runner.events(run.id, nested=True)]
        assert len(stored) == len(WHOLE_FAMILY)
    assert outline([event async for event in run.events(nested=True)]) == WHOLE_FAMILY


async def test_a_reader_that_asks_for_nothing_gets_nothing_new(gate):
    gate.open()
    async with Runner(family(gate)) as runner, runner.start("go") as run:
        live = [event async for event in run]
        assert [event.seq async for event in runner.events(run.id)] == [1, 2, 3, 4, 5]
    assert {event.run_id for event in live} == {run.id}
    assert {type(event) for event in live if not event.seq} == {TextDelta}


async def test_after_leaves_out_the_runs_of_the_calls_that_had_ended(store, gate):
    gate.open()
    async with Runner(family(gate), store=store) as runner:
        record = await runner.run("go")
        for after, first in ((1, 1), (2, 2), (3, 13), (5, 15)):
            events = [event async for event in runner.events(record.id, after, nested=True)]
            assert outline(events) == WHOLE_FAMILY[first:]


async def test_each_run_of_a_tree_ends_before_its_parent_through_a_pause(gate, autojump_clock):
    async with Runner(family(gate)) as runner:
        async with runner.start("go") as first:
            await gate.entered()
            first.stop(Detach())
        await trio.sleep(1)
        gate.open()
        await finish(runner, first.id)
        paused = [*WHOLE_FAMILY[:6], "clerk RunEnded", "aide RunEnded", "boss RunEnded"]
        events = [event async for event in runner.events(first.id, nested=True)]
        assert outline(events) == paused + WHOLE_FAMILY[6:]
        assert outline([event async for event in first.events(nested=True)]) == paused


async def test_an_abort_ends_the_children_before_their_calls_are_sealed(store, gate):
    async with Runner(family(gate), store=store) as runner:
        record = await stop_in(runner, gate, Abort())
        events = [event async for event in runner.events(record.id, nested=True)]
    ends = [
        f"{who} {what}" for who in ("clerk", "aide", "boss") for what in ("ToolResult", "RunEnded")
    ]
    assert outline(events)[6:] == ends


async def test_the_run_of_a_background_call_is_followed_after_its_result(gate):
    async with Runner(family(gate, background=True)) as runner, runner.start("go") as run:
        reading = Reading(run.events(nested=True))
        await reading.until(lambda event: event.author == "clerk" and event.seq == 2)
        gate.open()
        lines = outline(await reading.rest())
    places = map(lines.index, ["boss ToolResult", "aide ModelMessage", "aide RunEnded"])
    assert sorted(order := [*places, lines.index("boss ToolReport")]) == order


async def test_a_child_streams_its_text_and_its_updates(store):
    async def work(ctx: ToolContext):
        ctx.emit("half")
        await trio.sleep_forever()

    model = Writer()
    aide = Agent("aide", model=model, tools=[work])
    boss = scripted(call("aide", request="help"), tools=[AgentTool(aide)])
    async with Runner(boss, store=store) as runner, runner.start("go") as run:
        reading = Reading(run.events(nested=True))
        for text in ("a", "ab"):
            await model.say(text[-1])
            await reading.has(text)
        await model.finish(calls=[call("work")])
        update = await reading.until(lambda event: isinstance(event, ToolUpdate))
        assert (update.author, update.value) == ("aide", "half")


async def test_a_reader_that_comes_back_gets_the_message_in_progress_from_its_beginning(store):
    model, gate = Writer(), Gate()
    gate.open()
    async with Runner(Agent("agent", model=model, tools=[gate.tool]), store=store) as runner:
        async with runner.start("go") as run:
            await model.finish("First.", calls=[call("gate")])
            await model.say("Sec", "ond")
            reading = Reading(runner.events(run.id, 3, deltas=True))
            await reading.has("Second")
            await model.finish(".")
            assert check_deltas(await reading.rest()) == ["Second."]


async def test_a_cancelled_read_loses_nothing(gate):
    gate.open()
    async with Runner(family(gate)) as runner:
        events, seen = runner.events((await runner.run("go")).id, **ALL), []
        while len(outline(seen)) < len(WHOLE_FAMILY):
            async with trio.open_nursery() as nursery:

                async def cancel():
                    nursery.cancel_scope.cancel()

                nursery.start_soon(cancel)
                seen.append(await anext(events))
    assert outline(seen) == WHOLE_FAMILY
    assert len(check_deltas(seen, arguments=True)) == 6


async def test_a_scripted_model_streams_arguments_under_the_id_of_the_stored_call(gate):
    gate.open()
    model = ScriptedModel([call("gate", note="a b c"), "done"], stream_arguments=True)
    async with Runner(Agent("agent", model=model)) as runner, runner.start("go") as run:
        events = [event async for event in run.events(arguments=True)]
    pieces = [event for event in events if isinstance(event, ArgumentsDelta)]
    [result] = [event for event in events if isinstance(event, ToolResult)]
    assert [piece.text for piece in pieces] == ['{"note": ', '"a ', "b ", 'c"}']
    assert {(piece.call_id, piece.name) for piece in pieces} == {(result.call_id, "gate")}


@pytest.mark.parametrize(("name", "shown"), [("f", '{"a": 2'), ("f", "{}"), ("g", '{"a": 1')])
async def test_a_call_that_is_not_as_it_was_shown_gets_another_id(name, shown):
    model = Writer()
    async with Runner(Agent("agent", model=model)) as runner, runner.start("go") as run:
        await model.say()
        (stream := CallStream(model.emit, name)).write(shown)
        reading = Reading(run.events(arguments=True))
        await reading.has(shown, ArgumentsDelta)
        await model.finish(calls=[ToolCall(id=stream.id, name="f", args={"a": 1})])
        message = await reading.until(lambda event: isinstance(event, ModelMessage))
    assert message.calls[0].id != stream.id
    check_deltas(reading.seen, arguments=True)


async def test_a_model_cannot_give_one_id_to_two_calls():
    class Twice:
        async def generate(self, request, emit):
            made = ToolCall(id=CallStream(emit, "f").id, name="f")
            return ModelReply([] if request.step else [made, made])

    async with Runner(Agent("agent", model=Twice())) as runner:
        assert len({receipt.call_id for receipt in (await runner.run("go")).receipts}) == 2


async def test_arguments_that_a_hook_may_replace_are_not_shown():
    model = ScriptedModel([call("f", key="secret")], stream_arguments=True)
    hooks = Hooks(after_model=lambda ctx, request, reply: "no")
    async with Runner(Agent("agent", model=model), hooks=hooks) as runner:
        async with runner.start("go") as run:
            assert "secret" not in repr([event async for event in run.events(arguments=True)])


def test_a_call_stream_does_nothing_with_another_emit_and_refuses_what_is_no_text():
    (stream := CallStream((seen := []).append, "f")).write("{}")
    assert (stream.id, seen) == ("", [])
    with pytest.raises(TypeError, match="as a string"):
        stream.write({"a": 1})
    with pytest.raises(TypeError, match="and then a tool's name"):
        CallStream("f", seen.append)


TEXTS = st.text('a"\\/\n é😀', max_size=4)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | TEXTS
VALUES = st.recursive(SCALARS, lambda v: st.lists(v) | st.dictionaries(TEXTS, v), max_leaves=4)


@settings(max_examples=30)
@given(st.dictionaries(TEXTS, VALUES, max_size=3), st.booleans(), st.sampled_from([None, 1]))
def test_arguments_that_are_cut_anywhere_are_completed(args, is_ascii, indent):
    text = json.dumps(args, ensure_ascii=is_ascii, indent=indent).replace("/", "\\/")
    for start in (text[:end] for end in range(len(text) + 1)):
        assert json.loads(to_text(start + rest_of_json(start, args))) == args
