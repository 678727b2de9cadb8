"""Work is counted, never timed: Python's function calls, SQLite's steps, and live objects."""

import contextlib
import gc
import sqlite3
import sys
import weakref

import pytest
import trio

from tests.support.basics import Gate, scripted, stop_in
from trioagent import (
    Abort,
    Agent,
    AgentTool,
    Compaction,
    Deferred,
    Detach,
    MemoryStore,
    ModelMessage,
    Rollback,
    RunEnded,
    Runner,
    Session,
    Text,
    ToolContext,
    UserMessage,
)
from trioagent.testing import ScriptedModel, call

# What a unit of work may cost in a large job, as a multiple of its cost in a small one.
SLACK = 1.25


class Work:
    """Counts the function calls of this thread and the steps of SQLite's machine together."""

    def __init__(self):
        self._calls = self._steps = 0

    @contextlib.contextmanager
    def noted(self, costs, name, units=1):
        before, profiler = self._calls + self._steps, sys.getprofile()
        sys.setprofile(self._call)
        try:
            yield
        finally:
            sys.setprofile(profiler)
        costs[name] = (self._calls + self._steps - before) / units

    def step(self):
        self._steps += 1

    def _call(self, frame, event, arg):
        self._calls += event in ("call", "c_call")


@pytest.fixture
def work(monkeypatch):
    work, connect = Work(), sqlite3.connect

    def counting(*args, **options):
        db = connect(*args, **options)
        db.set_progress_handler(work.step, 1)
        return db

    monkeypatch.setattr(sqlite3, "connect", counting)
    return work


def grown(small, large):
    return {name: (cost, large[name]) for name, cost in small.items() if large[name] > SLACK * cost}


def past_session(name, turns, user="default", app="agent"):
    events = [
        event
        for run_id in (f"{name} {turn}" for turn in range(turns))
        for event in (
            UserMessage(run_id=run_id, author="user", parts=(Text("go"),)),
            ModelMessage(run_id=run_id, author="agent", parts=(Text("done"),)),
            RunEnded(run_id=run_id, author="agent", status="completed"),
        )
    ]
    return Session(id=name, app=app, user=user, events=tuple(events), state={})


@pytest.mark.slow
async def test_a_call_costs_the_same_however_many_other_runs_are_stored(store, work):
    async def costs_after(name, turns):
        await runner.import_session(past_session(f"before {name}", turns))
        await runner.import_session(past_session(name, 3, user=name))
        await runner.import_session(past_session(f"{name} apart", 3, app=name))
        costs = {}
        for filters, expected in [
            ({"session": name}, 3),
            ({"user": name}, 3),
            ({"app": name}, 3),
            ({"parent": f"{name} 0"}, 0),
            ({"after": f"{name} 2"}, 3),
            ({"status": "failed"}, 0),
            ({"app": "agent", "status": "detached"}, 0),
            ({"app": "agent", "user": name, "status": "completed"}, 3),
            ({"app": "agent", "user": "default", "status": "waiting"}, 0),
        ]:
            with work.noted(costs, (*filters, filters.get("status"))):
                assert len(await runner.runs(**filters)) == expected
        with work.noted(costs, "recover"):
            assert await runner.recover() == []
        with work.noted(costs, "delete"):
            assert await runner.delete_session(name, user=name)
        with work.noted(costs, "run"):
            assert (await runner.run("go")).text == "done"
        with work.noted(costs, "a page"):
            assert len(await runner.runs(status="completed", limit=3)) == 3
        return costs

    async with Runner(scripted("done"), store=store) as runner:
        assert not grown(await costs_after("few", 260), await costs_after("many", 740))


async def test_a_round_costs_the_same_however_long_the_session_is(store, work):
    async def echo():
        return "echo"

    async def costs_of(turns):
        costs, gate = {}, Gate()
        agent = scripted(call("gate"), *[call("echo")] * 10, "done", tools=[gate.tool, echo])
        async with Runner(agent, store=store) as runner:
            await runner.import_session(past_session(name := f"s{turns}", turns))
            with work.noted(costs, "session", turns):
                assert len((await runner.session(name)).events) == 3 * turns
            async with runner.start("go", session=name) as run:
                await gate.entered()
                with work.noted(costs, "rounds"):
                    gate.open()
                    assert (await run.wait()).text == "done"
        return costs

    assert not grown(await costs_of(20), await costs_of(200))


async def test_a_turn_costs_the_same_however_long_a_compacted_session_is(store, work):
    async def costs_of(turns):
        costs, gate, name = {}, Gate(), f"s{turns}"
        compaction = Compaction(after_messages=20, keep=2, model=ScriptedModel(["so far"]))
        agent = scripted(call("gate"), "done", tools=[gate.tool], compaction=compaction)
        async with Runner(agent, store=store, on_abort=lambda state, ctx: None) as runner:
            await runner.import_session(past_session(name, turns))
            for _ in range(2):  # One makes the summary, and the next the checkpoint.
                await stop_in(runner, gate, Abort(), session=name)
            with work.noted(costs, "update"):
                await runner.update_session(name, state={"a": 1})
            with work.noted(costs, "start"):
                record = await stop_in(runner, gate, Detach(), session=name)
            with work.noted(costs, "resume and abort"):
                async with runner.resume(record.id) as run:
                    await gate.entered()
                    run.stop(Abort())
            with work.noted(costs, "roll back"):
                await runner.stop(record.id, Rollback())
            with work.noted(costs, "state"):
                assert await runner.states([name]) == {name: {"a": 1}}
        return costs

    assert not grown(await costs_of(40), await costs_of(400))


@pytest.mark.parametrize("most", [None, 4])
async def test_a_call_costs_the_same_however_many_its_message_has(work, most):
    async def costs_of(count):
        costs, gate = {}, Gate()
        agent = scripted([call("gate")] * count, "done", tools=[gate.tool])
        async with Runner(agent, max_parallel_calls=most) as runner:
            with work.noted(costs, "start and stop", count):
                async with runner.start("go") as run:
                    for _ in range(most or count):
                        await gate.entered()
            gate.open()
            with work.noted(costs, "resume", count):
                async with runner.resume(run.id) as run:
                    assert len((await run.wait()).receipts) == count
        return costs

    assert not grown(await costs_of(30), await costs_of(300))


async def test_a_run_costs_the_same_however_many_are_live(work):
    async def costs_of(count):
        costs, gate, store = {}, Gate(), MemoryStore()
        agent = scripted(call("gate"), "done", tools=[gate.tool])
        async with Runner(agent, store=store) as runner, trio.open_nursery() as nursery:
            with work.noted(costs, "start", count):
                for _ in range(count):
                    nursery.start_soon(runner.run, "go")
                    await gate.entered()
            with work.noted(costs, "drain", count):
                await runner.drain()
        async with Runner(agent, store=store) as runner:
            ids = [record.id for record in await runner.runs(status="detached")]
            async with trio.open_nursery() as nursery:
                with work.noted(costs, "recover", count):
                    nursery.start_soon(lambda: runner.recover(limit=count))
                    for _ in range(count):
                        await gate.entered()
                with work.noted(costs, "stop", count):
                    async with trio.open_nursery() as stops:
                        for run_id in ids:
                            stops.start_soon(runner.stop, run_id, Abort())
            assert len(await runner.runs(status="aborted")) == count
        return costs

    assert not grown(await costs_of(10), await costs_of(100))


@pytest.mark.slow
async def test_a_runner_holds_nothing_of_the_runs_that_it_has_finished(tmp_path):
    entered, parks = trio.Semaphore(0), True

    async def park():
        if parks:
            entered.release()
            await trio.sleep_forever()

    async def objects_after(count):
        nonlocal parks
        for number in range(count):
            parks = True
            async with runner.start("go") as run:
                await entered.acquire()
                await runner.stop(run.id, Abort() if number % 2 else Detach())
            parks = False
            async with runner.resume(run.id) as run:
                assert (await run.wait()).status == ("aborted" if number % 2 else "completed")
        gc.collect()
        # Trio keeps up to 1,000 spent deadlines in a list, and sqlite3 some dead references.
        spent = trio.CancelScope, tuple, list, weakref.ref
        kept = [each for each in gc.get_objects() if type(each) not in spent]
        return len(kept) + sum(len(each) for each in kept if type(each) in (dict, set))

    inner = Agent("inner", model=ScriptedModel([call("park"), "done"]), tools=[park])
    model = ScriptedModel([call("inner", request="go"), "done"])
    agent = Agent("outer", model=model, tools=[AgentTool(inner)])
    async with Runner(agent, store=tmp_path / "runs.db") as runner:
        before = await objects_after(4)
        # One object or entry kept for each run of either kind would be 20.
        assert await objects_after(40) - before < 20


async def test_calls_of_one_message_that_each_set_a_shared_key(work):
    async def note(n: int, ctx: ToolContext):
        ctx.state["user:last"] = n

    async def costs_of(count):
        agent, costs = scripted([call("note", n=n) for n in range(count)], "ok", tools=[note]), {}
        async with Runner(agent) as runner:
            with work.noted(costs, "a call", count):
                await runner.run("go", session="s")
            assert (await runner.session("s")).state == {"user:last": count - 1}
        return costs

    assert not grown(await costs_of(50), await costs_of(500))


async def test_a_deferred_call_costs_the_same_however_many_wait_already(work):
    async def job():
        return Deferred()

    async def costs(calls):
        model, costs = ScriptedModel([[call("job")] * calls]), {}
        async with Runner(Agent("agent", model=model, tools=[job])) as runner:
            with work.noted(costs, "a call", calls):
                assert len((await runner.run("go")).questions) == calls
        return costs

    assert not grown(await costs(40), await costs(400))
