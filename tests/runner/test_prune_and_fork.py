"""Pruning old sessions, forking one, and reading many runs at once."""

import contextlib
import math
import sqlite3
import time
from datetime import timedelta
from unittest import mock

import attrs
import pytest
import trio

from tests.runner.test_sessions import nesting
from tests.stores.test_contract import cluster, store  # noqa: F401
from tests.support.basics import finish, gist, receipts, scripted, stop_in
from trioagent import (
    Abort,
    AgentTool,
    Detach,
    ModelMessage,
    Rollback,
    RunConflict,
    Runner,
    RunNotFound,
    Session,
    SessionBusy,
    SQLiteStore,
    Text,
    ToolContext,
    Usage,
    UserMessage,
)
from trioagent.runner import _runner
from trioagent.stores.sql import _transaction
from trioagent.testing import audit, call
from trioagent.transactions import _deleting

# ruff: noqa: F811

DAY = 86_400


def aged(name, days, app="agent", turns=1):
    then = {"timestamp": time.time() - days * DAY}
    events = [
        event
        for run_id in (f"{app} {name} {turn}" for turn in range(turns))
        for event in (
            UserMessage(run_id=run_id, author="user", parts=(Text("go"),), **then),
            ModelMessage(run_id=run_id, author="agent", parts=(Text("done"),), **then),
        )
    ]
    return Session(id=name, app=app, user="default", events=tuple(events), state={})


async def left(runner):
    return sorted({record.session_id for record in await runner.runs(limit=None)})


async def test_a_prune_goes_by_the_last_change_and_by_the_app(store):
    async with Runner(scripted("ok"), store=store) as runner:
        for session in aged("old", 9), aged("young", 5), aged("used", 9), aged("other", 9, "b"):
            await runner.import_session(session)
        await runner.import_session(aged("undone", 9, turns=2))
        await runner.stop("agent undone 1", Rollback())
        await runner.run("again", session="used", state={"user:name": "Ann"})
        assert await runner.prune(older_than=timedelta(days=7)) == 1
        assert await left(runner) == ["other", "undone", "used", "young"]
        assert await runner.prune(older_than=DAY) == 1
        async with Runner(None, store=store) as everyones:
            assert await everyones.prune(older_than=0) == 3
        assert await left(runner) == []
        assert (await runner.session("used")).state == {"user:name": "Ann"}


async def test_a_prune_leaves_every_session_with_an_unfinished_run(store, agent, gate):
    async with Runner(agent, store=store) as runner:
        await stop_in(runner, gate, Detach(), session="detached")
        await stop_in(runner, gate, Abort(), session="aborted")
        async with runner.start("go", session="overtaken") as first:
            await gate.entered()
            async with runner.start("late", session="overtaken", busy="queue"):
                pass
            first.stop(Abort())
        await stop_in(runner, gate, Abort(), session="overtaken")
        async with runner.start("go", session="live") as run:
            await gate.entered()
            assert await runner.prune(older_than=0) == 1
            gate.open()
            assert (await run.wait()).status == "completed"
        assert await left(runner) == ["detached", "live", "overtaken"]


async def test_nested_runs_go_with_their_parents_and_not_before(store):
    child = scripted("inner", name="child")
    async with Runner(nesting(child, session="notes"), store=store) as runner:
        await runner.run("go", session="a")
        await runner.run("go", session="b")
        cut = time.time()
        await runner.update_session("b", state={"still": "used"})
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_runner, "time", type("Clock", (), {"time": lambda: cut}))
            assert await runner.prune(older_than=0) == 1
        assert await left(runner) == ["b", "notes"]
        assert await runner.prune(older_than=0) == 1
        # One of its runs had lost its parent before, so it did not go along.
        assert await runner.prune(older_than=0) == 1
        assert await left(runner) == []
    parent = scripted(call("child", request="go"), "done", tools=[AgentTool(child)])
    async with Runner(parent, store=store) as runner:
        await runner.run("go")
        assert (await runner.prune(older_than=0), await left(runner)) == (1, [])


@pytest.fixture
def between_batches(monkeypatch):
    """Makes batches small, and awaits each function in its list before the write of one."""
    hooks, write = [], _runner._write

    async def hooked(keeper, job):
        if hooks and getattr(job, "func", None) is _deleting.prune:
            await hooks.pop(0)()
        return await write(keeper, job)

    monkeypatch.setattr(_deleting, "_SESSIONS_A_BATCH", 3)
    monkeypatch.setattr(_deleting, "_RUNS_A_BATCH", 2)
    monkeypatch.setattr(_runner, "_write", hooked)
    return hooks


async def test_a_session_that_a_message_has_just_reached_is_kept(store, between_batches):
    async with Runner(scripted("ok"), store=store) as runner:
        for number in range(10):
            await runner.import_session(aged(str(number), 1 if number in (3, 4, 5, 6) else 9))
        between_batches.append(lambda: runner.run("hello", session="0"))
        assert await runner.prune(older_than=2 * DAY) == 5
        assert await left(runner) == ["0", "3", "4", "5", "6"]
        assert len(await runner.runs(session="0")) == 2


async def test_a_cancel_ends_a_prune_between_batches(store, between_batches):
    async def cancel():
        scope.cancel()

    async with Runner(scripted("ok"), store=store) as runner:
        for number in range(5):
            await runner.import_session(aged(str(number), 9))
        between_batches += [trio.lowlevel.checkpoint, cancel]
        with trio.CancelScope() as scope:
            await runner.prune(older_than=DAY)
        assert scope.cancelled_caught
        assert await left(runner) == ["2", "3", "4"]


@pytest.mark.parametrize("shape", ["long", "nested"])
async def test_a_prune_does_not_read_all_sessions_again_for_each_batch(
    tmp_path, monkeypatch, shape
):
    tools = [AgentTool(scripted("inner", name="child"))]
    agent = scripted([call("child", request=str(n)) for n in range(3)], "done", tools=tools)
    async with Runner(agent, store=tmp_path / "runs.db") as runner:
        for name in map(str, range(16)):
            if shape == "long":
                await runner.import_session(aged(name, 9, turns=4))
            else:
                await runner.run("go", session=name)
        assert len(await runner.runs()) == 64
        monkeypatch.setattr(_deleting, "_RUNS_A_BATCH", 4)
        decode = mock.Mock(wraps=_transaction.decode_row)
        monkeypatch.setattr(_transaction, "decode_row", decode)
        assert await runner.prune(older_than=0) == 16
        assert 64 <= decode.call_count < 5 * 64
        assert await left(runner) == []


async def test_a_prune_waits_for_another_programs_read_only_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(_deleting, "_SESSIONS_A_BATCH", 1)
    path = tmp_path / "runs.db"
    async with Runner(scripted("ok"), store=SQLiteStore(path, timeout=0.2)) as runner:
        for name in "abc":
            await runner.import_session(aged(name, 9))
        with contextlib.closing(sqlite3.connect(path)) as reader:
            reader.execute("BEGIN")
            reader.execute("SELECT * FROM runs").fetchall()
            assert await runner.prune(older_than=DAY) == 3
    assert caplog.text.count("deleted text is still in the files") == 1


@pytest.mark.parametrize("age", [-1, math.nan, math.inf, timedelta(days=-1), "7d", None, True])
async def test_a_prune_refuses_what_is_no_age(age):
    async with Runner(scripted("ok")) as runner:
        await runner.run("go")
        with pytest.raises((TypeError, ValueError), match="older_than"):
            await runner.prune(older_than=age)
        assert len(await runner.runs()) == 1


def counting():
    async def count(ctx: ToolContext):
        ctx.state["n"] = ctx.state["user:n"] = ctx.state.get("n", 0) + 1

    return scripted(call("count"), "done", tools=[count])


async def test_a_fork_has_the_history_and_state_of_its_moment_and_outlives_its_source(store):
    async with Runner(agent := counting(), store=store) as runner:
        runs = [await runner.run(text, session="s", user="ann") for text in ("1", "2", "3")]
        fork = await runner.fork("s", at=runs[1].id, user="ann")
        assert fork == await runner.session(fork.id, user="ann")
        assert fork.state == {"n": 2, "user:n": 3}
        copies = await runner.runs(session=fork.id)
        assert [(each.text, receipts(each), each.usage) for each in copies] == [
            ("done", [("count", "completed")], Usage())
        ] * 2
        assert {event.run_id for event in fork.events} == {each.id for each in copies}

        for run in runs[::-1]:
            await runner.stop(run.id, Rollback())
        await runner.delete_session("s", user="ann")
        await runner.run("other", session=fork.id, user="ann")
        turn = [("model", "", "count"), ("count", None), ("model", "done")]
        shown = gist(agent.model.requests[-2].messages)
        assert shown == [("user", "1"), *turn, ("user", "2"), *turn, ("user", "other")]
        assert (await runner.session(fork.id, user="ann")).state["n"] == 3
    assert await audit(store) == []


async def test_a_fork_is_by_default_at_the_latest_finished_run(store, agent, gate):
    async with Runner(agent, store=store) as runner:
        await runner.import_session(aged("s", 9))
        await stop_in(runner, gate, Abort(), session="s")
        await stop_in(runner, gate, Rollback(), session="s")
        async with runner.start("live", session="s"):
            await gate.entered()
            assert (await runner.fork("s", new_id="copy")).id == "copy"
        copies = await runner.runs(session="copy")
        assert [each.status for each in copies] == ["completed", "aborted"]
        await runner.fork("s", at="agent s 0", new_id="young")
        assert await runner.prune(older_than=DAY) == 0
        assert (await finish(runner, copies[0].id)).text == "done"


async def test_a_fork_of_a_nested_session_outlives_the_parent(store):
    async with Runner(nesting(scripted("in", name="c"), session="notes"), store=store) as runner:
        await runner.run("go", session="s")
        await runner.fork("notes", new_id="copy")
        await runner.delete_session("s")
        assert await left(runner) == ["copy"]


async def test_a_fork_says_what_is_wrong(agent, gate):
    async with Runner(agent) as runner:
        await runner.import_session(aged("s", 0))
        await runner.import_session(aged("t", 0))
        undone = await stop_in(runner, gate, Rollback(), session="s")
        async with runner.start("go", session="s") as live:
            await gate.entered()
            async with runner.start("late", session="s", busy="queue") as queued:
                queued.stop(Abort())
        for options, error, words in [
            ({"user": "bob"}, RunNotFound, "has no finished run"),
            ({"at": "nope"}, RunNotFound, "there is no run"),
            ({"at": "agent t 0"}, RunConflict, "is not in the session"),
            ({"at": undone.id}, RunConflict, "was rolled back"),
            ({"at": queued.id}, RunConflict, "ended before its turn"),
            ({"at": live.id}, SessionBusy, "is unfinished"),
            ({"new_id": "t"}, RunConflict, "exists"),
            ({"new_id": ""}, ValueError, "new_id"),
        ]:
            with pytest.raises(error, match=words):
                await runner.fork("s", **options)
        assert await left(runner) == ["s", "t"]


async def test_a_tree_the_newest_run_of_each_session_and_their_states(store):
    leaf = AgentTool(scripted("leaf", name="leaf"))
    middle = AgentTool(scripted(call("leaf", request="go"), "middle", name="middle", tools=[leaf]))
    steps = call("middle", request="go"), call("leaf", request="go"), "top"
    async with Runner(scripted(*steps, tools=[middle, leaf]), store=store) as runner:
        runs = [await runner.run("go", session=s, state={"at": n}) for n, s in enumerate("aba")]
        tree = await runner.tree(runs[0].id)
        assert [record.text for record, _ in tree] == ["top", "middle", "leaf", "leaf"]
        for record, events in tree:
            assert record == await runner.get(record.id)
            assert list(events) == [event async for event in runner.events(record.id)]
        with pytest.raises(RunNotFound):
            await runner.tree("nope")
        assert await runner.runs(per_session=True) == runs[1:]
        assert await runner.runs(per_session=True, newest_first=True, after=runs[2].id) == [runs[1]]
        await runner.import_session(attrs.evolve(aged("c", 0), state={"app:x": 1}))
        assert await runner.states(["a", "b", "none"]) == {
            "a": {"at": 2, "app:x": 1},
            "b": {"at": 1, "app:x": 1},
            "none": {"app:x": 1},
        }
        with pytest.raises(TypeError, match="list"):
            await runner.states("a")
