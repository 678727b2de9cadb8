"""Budgets, the cap on parallel calls, and compaction."""

import attrs
import pytest
import trio

from tests.support.basics import finish, gist, receipts, scripted, stop_in
from trioagent import (
    Abort,
    Agent,
    AgentTool,
    Compaction,
    MemoryStore,
    ModelMessage,
    OverBudget,
    Parallel,
    Rollback,
    Runner,
    Summary,
    ToolResult,
    Usage,
    current_stop_reason,
    tool,
)
from trioagent.testing import call


class Billed:
    """Makes each reply of an agent's model cost 100 tokens."""

    def __init__(self, model):
        self._model, self.requests = model, model.requests

    async def generate(self, request, emit):
        reply = await self._model.generate(request, emit)
        return attrs.evolve(reply, usage=Usage(input_tokens=90, output_tokens=10))


def billed(*replies, name="agent", **options):
    return Agent(name, model=Billed(scripted(*replies).model), **options)


async def nap(seconds: float = 0):
    await trio.sleep(seconds)


@pytest.mark.parametrize("by_hand", [False, True])
async def test_tokens_count_across_nested_runs_and_resumes(store, by_hand):
    async def child(request: str):
        async with Runner(inner) as runner:
            return (await runner.run(request)).text

    inner = billed(*[call("nap")] * 3, "ok", name="child", tools=[nap])
    boss = billed(
        call("child", request="go"), "done", tools=[child if by_hand else AgentTool(inner)]
    )
    for most, asked in ((250, 2), (250, 2), (400, 3), (600, 4)):
        async with Runner(boss, store=store, max_tokens=most) as runner:
            record = await runner.run("go", run_id="r")
            if most < 600:
                stops = {(run.status, run.reason) for run in await runner.runs()}
                assert stops == {
                    ("detached", OverBudget(f"it has used {asked + 1}00 of {most} tokens"))
                }
        assert len(inner.model.requests) == asked
    assert record.text == "done"


async def test_a_model_that_reports_no_usage_is_noted_once(caplog):
    async with Runner(scripted(call("nap"), "done", tools=[nap]), max_tokens=1) as runner:
        assert (await runner.run("go")).status == "completed"
    assert caplog.text.count("max_tokens cannot count") == 1


async def test_time_counts_while_the_run_is_running_and_reaches_nested_tools(autojump_clock):
    heard = []

    async def wait():
        try:
            await trio.sleep(40)
        finally:
            heard.append(current_stop_reason())

    inner = scripted(call("wait"), call("wait"), "ok", name="child", tools=[wait])
    boss, store = (
        scripted(call("child", request="go"), "done", tools=[AgentTool(inner)]),
        MemoryStore(),
    )
    for most, took, status in ((50, 50, "detached"), (60, 10, "detached"), (101, 40, "completed")):
        async with Runner(boss, store=store, max_seconds=most) as runner:
            began = trio.current_time()
            assert (await runner.run("go", run_id="r")).status == status
            assert trio.current_time() - began == pytest.approx(took, abs=0.01)
            await trio.sleep(1000)
    assert heard == [None, *(OverBudget(f"it has run for {s} s") for s in (50, 60)), None]


async def test_the_cap_holds_across_branches_and_a_timeout_starts_with_its_call(autojump_clock):
    calls = [call("nap", seconds=1)] * 3
    branches = [scripted(calls, "done", name=name, tools=[tool(nap, timeout=1.5)]) for name in "ab"]
    async with Runner(Parallel("both", branches), max_parallel_calls=2) as runner:
        began = trio.current_time()
        assert receipts(await runner.run("go")) == [("nap", "completed")] * 6
    assert trio.current_time() - began == 3


async def test_calls_that_wait_for_room_are_not_started(gate):
    async with Runner(
        scripted([call("gate")] * 3, tools=[gate.tool]), max_parallel_calls=1
    ) as runner:
        record = await stop_in(runner, gate, Abort())
    assert [receipt.status for receipt in record.receipts] == ["cancelled", *["not_started"] * 2]


def paired(messages):
    calls = [call.id for m in messages if isinstance(m, ModelMessage) for call in m.calls]
    return calls == [m.call_id for m in messages if isinstance(m, ToolResult)]


@pytest.mark.parametrize("keep", [1, 2, 3, 4])
async def test_compaction_is_stored_and_never_parts_a_call_from_its_result(store, keep):
    writer = scripted("the gist").model
    compaction = Compaction(after_messages=8, keep=keep, model=writer)
    agent = scripted(*[[call("nap")] * 2] * 9, "done", tools=[nap], compaction=compaction)
    async with Runner(agent, store=store) as runner:
        await runner.run("my order is 42", session="s")
        events = (await runner.session("s")).events
    assert all(paired(r.messages) and len(r.messages) <= 8 for r in agent.model.requests)
    assert sum(isinstance(event, Summary) for event in events) == len(writer.requests) > 1
    assert sum(isinstance(event, ToolResult) for event in events) == 18
    assert "my order is 42" in writer.requests[0].messages[0].text
    assert "the gist" in writer.requests[1].messages[0].text

    async with Runner(later := scripted("hello"), store=store) as runner:
        await runner.run("again", session="s")
    assert later.model.requests[0].messages[:-2] == list(agent.model.requests[-1].messages)
    assert later.model.requests[0].transcript()[0].text.endswith("so far:] the gist")


async def test_compaction_by_tokens_is_billed_and_a_rollback_takes_it_back():
    compaction = Compaction(after_tokens=50, keep=1, model=Billed(scripted("the gist").model))
    async with Runner(agent := billed("hi", compaction=compaction)) as runner:
        await runner.run("one", session="s")
        record = await runner.run("two", session="s")
        assert record.usage == Usage(input_tokens=180, output_tokens=20, model_calls=2)
        assert [m.text for m in agent.model.requests[-1].messages] == ["the gist", "two"]
        await runner.stop(record.id, Rollback())
        await runner.run("three", session="s")
    assert "two" not in compaction.model.requests[-1].messages[0].text


async def test_an_empty_summary_loses_nothing(store):
    compaction = Compaction(after_tokens=1, keep=1, model=scripted(" ").model)
    async with Runner(scripted("hi", compaction=compaction), store=store) as runner:
        await runner.run("one", session="s")
        with pytest.raises(Exception, match="empty summary"):
            await runner.run("two", session="s", run_id="r")
    async with Runner(plain := scripted("hi"), store=store) as runner:
        await finish(runner, "r")
    assert gist(plain.model.requests[0].messages)[0] == ("user", "one")


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: Runner(None, max_tokens=0), "1 or more"),
        (lambda: Runner(None, max_parallel_calls=0), "1 or more"),
        (lambda: Runner(None, max_seconds=-1), "positive number"),
        (lambda: Runner(None, tracing=True), "trioagent.otel.Tracing"),
        (Compaction, "after_messages or after_tokens"),
        (lambda: Compaction(after_messages=4), "less than after_messages"),
    ],
)
def test_bad_input(make, error):
    with pytest.raises((TypeError, ValueError), match=error):
        make()


async def test_compaction_uses_the_fallback_too():
    options = {"fallback": scripted("hi").model, "compaction": Compaction(after_tokens=1, keep=1)}
    async with Runner(scripted(42, **options)) as runner:
        for _ in range(2):
            await runner.run("hello there", session="s")
        assert any(isinstance(event, Summary) for event in (await runner.session("s")).events)
