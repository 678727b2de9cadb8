"""Stop a small run at a drawn scheduler step, and check promises 1 to 6 and 10."""

import collections

import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st
from support import finish, gist

from trioagent import (
    Abort,
    Agent,
    AgentTool,
    Detach,
    Handover,
    ModelMessage,
    Runner,
    StopScope,
    ToolContext,
    ToolResult,
    cleanup,
    current_stop_reason,
)
from trioagent.testing import ScriptedModel, call

SCRIPTS = {
    "parent": [
        ["Let me see.", call("slow", key="a"), call("quick", key="a"), call("missing")],
        [call("child", request="help"), call("stubborn", key="b")],
        "All is done.",
    ],
    "child": [call("quick", key="c"), call("slow", key="d"), "Helped you."],
}


class World(trio.abc.Instrument):
    """The program, all that its tools and models saw, and the stops to come."""

    def __init__(self, stops):
        self.stops = stops
        self.steps = 0
        self.run = None
        self.outer = StopScope()
        self.plain = trio.CancelScope()
        self.stopped = False
        self.landed = []
        self.entered = collections.Counter()
        self.returned = collections.Counter()
        self.started_after_stop = []
        self.heard = []
        self.requests = {name: {} for name in SCRIPTS}

    def before_task_step(self, task):
        if self.run is None:
            return
        for step, how, reason in self.stops:
            if step == self.steps:
                self.stopped = True
                self.landed.append(Detach() if how == "plain" else reason)
                if how == "plain":
                    self.plain.cancel()
                else:
                    (self.run if how == "run" else self.outer).stop(reason)
        self.steps += 1

    def agent(self):
        async def work(ctx, key, wait):
            self.entered[ctx.call_id] += 1
            if self.stopped:
                self.started_after_stop.append(key)
            ctx.state[key] = [*ctx.state.get(key, []), wait.__name__]
            ctx.state["user:last"] = [ctx.state.get("user:last"), key] if key == "a" else None
            try:
                await wait()
            except trio.Cancelled:
                self.heard.append(current_stop_reason())
                raise
            self.returned[ctx.call_id] += 1
            return ctx.state[key]

        async def nap():
            await trio.sleep(1)

        async def shielded():
            with cleanup(5):
                await trio.sleep(2)

        async def quick(key: str, ctx: ToolContext):
            return await work(ctx, key, trio.lowlevel.checkpoint)

        async def slow(key: str, ctx: ToolContext):
            return await work(ctx, key, nap)

        async def stubborn(key: str, ctx: ToolContext):
            return await work(ctx, key, shielded)

        child = Agent("child", model=self.model("child"), tools=[quick, slow])
        tools = [quick, slow, stubborn, AgentTool(child)]
        return Agent("parent", model=self.model("parent"), tools=tools)

    def model(self, name):
        def reply(request):
            if self.stopped:
                self.started_after_stop.append(name)
            assert_no_dangling_call(request.messages)
            if request.messages[-1].run_id == "next":
                return "Hello again."
            seen = self.requests[name].setdefault(request.step, gist(request.messages))
            assert seen == gist(request.messages)
            return SCRIPTS[name][request.step]

        return ScriptedModel(reply)

    async def play(self):
        async with Runner(self.agent()) as runner:
            with self.plain, self.outer:
                async with runner.start("go", session="s", run_id="r") as self.run:
                    await self.run.wait()
            run, self.run, self.stopped = self.run, None, False
            self.first = run.record
            assert self.first == await runner.get("r")
            self.at_stop = await runner.runs()
            self.entered_at_stop = self.entered.copy()
            self.last = await finish(runner, "r")
            self.records = await runner.runs()
            self.events = {r.id: [e async for e in runner.events(r.id)] for r in self.records}
            self.state = (await runner.session("s")).state
            assert (await runner.run("hi", session="s", run_id="next")).status == "completed"


def assert_no_dangling_call(messages):
    expected = []
    for message in messages:
        if isinstance(message, ToolResult):
            assert message.call_id == expected.pop(0)
        else:
            assert not expected
            expected = [c.id for c in message.calls] if isinstance(message, ModelMessage) else []
    assert not expected


def play(stops):
    world = World(stops)
    trio.run(world.play, clock=trio.testing.MockClock(autojump_threshold=0), instruments=[world])
    return world


UNDISTURBED = play([])

reasons = st.sampled_from([Detach("pause"), Handover("deploy"), Abort("enough")])
ways = st.sampled_from(["run", "outer", "plain"])


@st.composite
def schedules(draw):
    step = draw(st.integers(0, UNDISTURBED.steps))
    stops = [(step, draw(ways), draw(reasons))]
    if draw(st.booleans()):
        stops.append((step + draw(st.integers(1, 25)), draw(ways), draw(reasons)))
    return stops


@given(schedules(), st.random_module())
def test_a_stop_at_any_step_keeps_the_promises(stops, seed):
    world = play(stops)
    aborted = any(isinstance(reason, Abort) for reason in world.landed)
    stored = {
        event.call_id: event
        for events in world.events.values()
        for event in events
        if isinstance(event, ToolResult)
    }

    # 1. No dangling call. The models check what they are sent, too.
    for events in world.events.values():
        calls = [c.id for e in events if isinstance(e, ModelMessage) for c in e.calls]
        assert sorted(calls) == sorted(e.call_id for e in events if isinstance(e, ToolResult))

    # 2. Finished work is kept.
    for call_id, times in world.returned.items():
        assert times == 1
        assert stored[call_id].error_code is None

    # 3. Nothing starts.
    assert world.started_after_stop == []

    # 4. Abort is final, unless the answer was already being stored.
    if aborted and world.first.status != "completed":
        assert world.first.status == "aborted"
        assert world.last == world.first
        assert world.entered == world.entered_at_stop

    # 5. Detach is invisible.
    else:
        assert world.last.status == "completed"
        assert world.last.text == "All is done."
        assert world.requests == UNDISTURBED.requests
        assert world.state == UNDISTURBED.state

    # 6. One reason for the whole tree, and no child left resumable.
    assert None not in world.heard
    assert all(record.status in ("completed", "aborted") for record in world.records)
    if len(world.landed) == 1:
        assert set(world.heard) <= set(world.landed)
        assert {r.reason for r in world.at_stop} <= {None, *world.landed}

    # 10. Receipts are true.
    for receipt in (r for record in world.records for r in record.receipts if r.tool != "child"):
        assert receipt.attempts == world.entered[receipt.call_id]
        if world.returned[receipt.call_id]:
            assert receipt.status == "completed"
        else:
            assert receipt.status == ("cancelled" if receipt.attempts else "not_started")
