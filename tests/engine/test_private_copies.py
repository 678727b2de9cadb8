"""What the user's code does to a value that it is handed reaches nobody else.

Each test scribbles on all that one kind of code is given. It then looks for the mark in the
requests of the model, in what other readers get, and in the store.
"""

import datetime
from collections.abc import Mapping, Sequence

import attrs
import pytest
import trio

from tests.support.basics import results, scripted
from trioagent import (
    Abort,
    Agent,
    AgentTool,
    Deferred,
    Detach,
    Hooks,
    ModelReply,
    Parallel,
    Reasoning,
    Runner,
    Text,
    ToolCall,
    ToolContext,
    ToolReport,
    ToolUpdate,
    Workflow,
    tool,
)
from trioagent.testing import call

MARK = "scribbled"


def inside(value):
    """Yield `value` and all that can be reached from it by items and public fields."""
    if attrs.has(type(value)):
        names = [field.name for field in attrs.fields(type(value)) if field.name[0] != "_"]
        items = [getattr(value, name) for name in names]
    elif isinstance(value, Mapping):
        items = list(value.values())
    else:
        items = list(value) if isinstance(value, Sequence) and not isinstance(value, str) else []
    yield value
    for item in items:
        yield from inside(item)


def scribble(*values):
    for each in list(inside(values)):
        if isinstance(each, dict):
            each[MARK] = MARK
        elif isinstance(each, list):
            each.append(MARK)


def is_marked(*values):
    return any(each == MARK for each in inside(values) if isinstance(each, str))


def data():
    return {"items": [{"n": 1}]}


STATE = {"own": data(), "user:shared": data(), "temp:passing": data()}


class Scenario:
    """A session with dicts and lists in every kind of event, and in every kind of state.

    `hand(where, *values)` is called with what each kind of the user's code is given or has given.
    Afterwards, `witnessed` has copies of what the model and the tools saw.
    """

    def __init__(self, hand):
        self.witnessed = []
        self._hand = hand

        async def work(given: dict, ctx: ToolContext):
            self.witness(given, dict(ctx.state), ctx.messages)
            ctx.state["written"] = written = data()
            ctx.emit(update := data())
            hand("tool", given, ctx.messages, written, update)
            return data()

        async def watch(given: dict, ctx: ToolContext):
            ctx.emit(update := data())
            hand("tool", given, update)
            return data()

        async def ask(given: dict, ctx: ToolContext):
            self.witness(given, ctx.answer)
            if ctx.answer is None:
                return Deferred(data(), call_again=True)
            hand("tool", given, ctx.answer)
            return data()

        def confirm(given, ctx):
            hand("confirm", given, ctx.messages, dict(ctx.state))
            return False

        def instruction(ctx):
            hand("instruction", ctx.messages, dict(ctx.state))
            return ""

        async def flow(ctx):
            hand("workflow", ctx.messages)
            for step in (typed, Parallel("both", [typed]), agent):
                result = await ctx.run(step)
                self.witness(result, dict(ctx.state))
                hand("workflow", result)
            await ctx.run(typed)

        hooks = Hooks(
            before_agent=lambda ctx: hand("hook", ctx.messages),
            after_agent=lambda ctx, text: hand("hook", ctx.messages),
            after_model=lambda ctx, request, reply: hand("hook", ctx.messages, request.messages),
            after_tool=lambda ctx, call, value: hand("hook", ctx.messages, call),
        )
        tools = [tool(work, confirm=confirm), tool(watch, background=True), ask]
        agent = Agent("agent", model=self, tools=tools, instruction=instruction, hooks=hooks)
        typed = scripted('{"items": [{"n": 1}]}', name="typed", output_type=dict, output_key="kept")
        self.root = Workflow("flow", flow, [agent])

    def witness(self, *values):
        self.witnessed.append([each for each in inside(values) if isinstance(each, str)])

    async def generate(self, request, emit):
        self.witness(request.messages)
        await trio.lowlevel.checkpoint()
        script = ["work", "watch", "work", "ask", "work"]
        parts = [Reasoning("hm", extra=data()), Text("done")]
        if request.step < len(script):
            parts[1] = ToolCall(name=script[request.step], args={"given": data()}, extra=data())
        self._hand("model", request.messages, request.transcript())
        return ModelReply(parts)

    async def play(self, store):
        """Run two turns, each with a question and a resume. Return all that is then stored."""
        async with Runner(self.root, store=store) as runner:
            for _ in range(2):
                state = {key: data() for key in STATE}
                async with runner.start("go", session="s", state=state) as run:
                    self._hand("caller", state)
                    (question,) = (await self._read(runner, run)).questions
                answers = {question.call_id: data()}
                async with runner.resume(run.id, answers=answers) as run:
                    self._hand("caller", answers[question.call_id])
                    assert (await self._read(runner, run)).output == data()
            return await runner.session("s"), await runner.runs()

    async def _read(self, runner, run):
        async for event in run:
            self._hand("reader", event)
            self._hand("record", run.record)
        self._hand("record", await run.wait(), await runner.get(run.id), await runner.runs())
        self._hand("stored", await runner.session("s"), [e async for e in runner.events(run.id)])
        self.witness([event async for event in run], run.record, await runner.get(run.id))
        return run.record


@pytest.mark.slow
@pytest.mark.parametrize(
    "who",
    [
        *("reader", "record", "stored", "caller"),
        *("model", "instruction", "hook", "confirm", "tool", "workflow"),
    ],
)
async def test_a_change_reaches_neither_the_run_nor_the_store_nor_another_reader(store, who):
    def hand(where, *values):
        if where == who:
            scribble(*values)
            marked.append(is_marked(*values))

    marked = []
    scenario = Scenario(hand)
    stored = await scenario.play(store)
    assert any(marked)
    assert not is_marked(scenario.witnessed)
    assert not is_marked(stored)


async def test_an_update_is_each_readers_own_and_the_model_is_told_what_was_emitted():
    async def watch(ctx: ToolContext):
        ctx.emit(data())
        await seen.wait()

    async def wait():
        await seen.wait()

    seen = trio.Event()
    tools = [tool(watch, background=True), wait]
    agent = scripted([call("watch"), call("wait")], "done", tools=tools)
    async with Runner(agent) as runner, runner.start("go") as run:
        async for event in run:
            if isinstance(event, ToolUpdate):
                scribble(event)
                seen.set()
        assert [event.value async for event in run if isinstance(event, ToolUpdate)] == [data()]
    reports = [m for m in agent.model.requests[-1].messages if isinstance(m, ToolReport)]
    assert [update for report in reports for update in report.updates] == [data()]


async def test_a_change_that_before_model_makes_in_place_lasts_for_that_request_alone(store):
    async def work():
        return data()

    def redact(ctx, request):
        if request.step == 1:
            scribble(request.messages)

    agent = scripted(*[call("work")] * 2, "done", tools=[work], hooks=Hooks(before_model=redact))
    async with Runner(agent, store=store) as runner:
        await runner.run("go", session="s")
        assert not is_marked(await runner.session("s"))
    assert [is_marked(request.messages) for request in agent.model.requests] == [False, True, False]


async def test_a_change_that_before_tool_makes_in_place_reaches_the_tool_alone(store):
    async def work(given: dict):
        received.append(given)

    received, hooks = [], Hooks(before_tool=lambda ctx, call: scribble(call.args["given"]))
    agent = scripted(call("work", given=data()), "done", tools=[work], hooks=hooks)
    async with Runner(agent, store=store) as runner:
        await runner.run("go", session="s")
        assert not is_marked(await runner.session("s"), agent.model.requests[-1].messages)
    assert is_marked(received)


@pytest.mark.parametrize("kept", ["generate", "before_model", "after_model", "result", "state"])
async def test_a_value_that_is_kept_and_changed_later_is_not_the_historys(store, kept):
    def keep(where, value):
        held.setdefault(where, []).append(value)
        return value

    class Model:
        async def generate(self, request, emit):
            seen.append(is_marked(request.messages))
            last = Text("done") if request.step == 3 else call("work", given=data())
            return keep("generate", ModelReply([Reasoning("hm", extra=data()), last]))

    async def work(given: dict, ctx: ToolContext):
        scribble(*held.get(kept, ()))
        seen.append(is_marked(dict(ctx.state)))
        ctx.state[ctx.call_id] = data()
        keep("state", ctx.state[ctx.call_id])
        return keep("result", data())

    def before_model(ctx, request):
        return None if request.step else keep("before_model", call("work", given=data()))

    def after_model(ctx, request, reply):
        keep("after_model", reply)

    held, seen = {}, []
    hooks = Hooks(before_model=before_model, after_model=after_model)
    async with Runner(Agent("a", model=Model(), tools=[work], hooks=hooks), store=store) as runner:
        await runner.run("go", session="s")
        assert not is_marked(await runner.session("s"))
    assert is_marked(held[kept])
    assert seen == [False] * 6


async def test_a_change_that_after_model_makes_in_place_is_stored_as_json(store):
    async def work(given: list):
        return given

    def add_a_date(ctx, request, reply):
        if request.step == 0:
            reply.parts[0].args["given"] = (datetime.date(2030, 1, 2),)
            ids.append(reply.parts[0].id)

    ids = []
    agent = scripted(call("work"), "done", tools=[work], hooks=Hooks(after_model=add_a_date))
    async with Runner(agent, store=store) as runner:
        (result,) = await results(runner, (await runner.run("go", session="s")).id)
        stored = (await runner.session("s")).events[1]
    assert ([result.call_id], result.value) == (ids, ["2030-01-02"])
    assert agent.model.requests[-1].messages[1] == stored


async def test_the_result_of_an_agent_tool_is_not_the_childs_output(store):
    child = AgentTool(Parallel("child", [scripted("[1]", name="typed", output_type=list[int])]))
    hooks = Hooks(after_tool=lambda ctx, call, value: scribble(value))
    boss = scripted(call("child", request="go"), "done", tools=[child], hooks=hooks)
    async with Runner(boss, store=store) as runner:
        await runner.run("go")
        assert (await runner.runs())[1].output == {"typed": [1]}


@pytest.mark.parametrize("live", [True, False])
async def test_an_abort_handler_changes_nothing_but_by_what_it_returns(store, gate, live):
    async def work(given: dict):
        return data()

    async def ask():
        return Deferred(data())

    async def handler(state, ctx):
        scribble(state, ctx)
        marked.extend([is_marked(state), is_marked(ctx.events)])
        return update

    marked, update = [], {"undone": data()}
    replies = call("work", given=data()), [call("ask"), call("gate")]
    agent = scripted(*replies, tools=[work, ask, gate.tool])
    async with Runner(agent, store=store, on_abort=handler) as runner:
        async with runner.start("go", session="s", state=STATE) as run:
            await gate.entered()
            run.stop(Abort() if live else Detach())
            await run.wait()
            assert (await runner.stop(run.id, Abort())).abort_handler == "completed"
        scribble(update)
        session = await runner.session("s")
        assert not is_marked(session, run.record, [event async for event in run])
    assert marked == [True, True]
    assert session.state == {"own": data(), "user:shared": data(), "undone": data()}
