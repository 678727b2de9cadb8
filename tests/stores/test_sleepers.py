"""What sleeping runs cost a worker, and how workers share those that wake. Work is counted."""

import collections
import contextlib
import functools
import sqlite3
import time

import attrs
import pytest
import trio

from tests.stores.counting import SQLiteCounts, postgres_reads
from tests.stores.test_contract import opened
from tests.support.basics import Gate, scripted, stop_in
from tests.support.servers.postgres import sql
from tests.support.shop import Shop
from trioagent import Abort, Detach, MemoryStore, PostgresStore, Runner, SQLiteStore, ToolContext
from trioagent.runner import _recovery, _work
from trioagent.stores.postgres._connection import Connection
from trioagent.testing import call

MONTH = 30 * 86400
# PostgreSQL changes to a plan for any values once a statement has been run five times.
LOOKS = 12


def sleeper(seconds=MONTH, then=None):
    async def nap(ctx: ToolContext):
        await ctx.sleep(seconds)
        if then is not None:
            await then(ctx)

    return scripted(call("nap"), "done", tools=[nap])


def asker(then, name="ask"):
    async def ask(ctx: ToolContext):
        await ctx.ask("may I?")
        await then(ctx)

    ask.__name__ = name
    return scripted(call(name), "done", tools=[ask])


async def add_sleepers(store, count):
    """Put one run to sleep, and store copies of its row that wake at other times."""
    async with Runner(sleeper(), store=store) as runner:
        run_id = (await runner.run("go")).id

    def copy(tx):
        [sleep] = (row := tx.run(run_id)).questions
        for n in range(1, count):
            later = (attrs.evolve(sleep, deadline=sleep.deadline + n),)
            tx.put_run(row._replace(id=f"{run_id} {n}", session_id=f"s{n}", questions=later))

    async with opened(store) as db:
        await db.write(copy)


async def add_answered(store, agent, count):
    """Leave runs that wait for a worker, because their questions have been answered."""

    async def add():
        record = await runner.run("go")
        await runner.answer(record.id, {record.questions[0].id: True})

    async with Runner(agent, store=store) as runner, trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(add)


async def idle(store, monkeypatch):
    """Have a new runner `work` until it has looked `LOOKS` times."""
    look, looks = _work.look_for_work, iter(range(LOOKS))

    async def counted(*args):
        if next(looks, None) is None:
            nursery.cancel_scope.cancel()
        return await look(*args)

    with monkeypatch.context() as patch:
        patch.setattr(_work, "_LOOK_EVERY", 0.001)
        patch.setattr(_work, "look_for_work", counted)
        async with Runner(sleeper(), store=store) as runner, trio.open_nursery() as nursery:
            await runner.work()


@pytest.mark.parametrize("many", [500, pytest.param(10_000, marks=pytest.mark.slow)])
async def test_sleeping_runs_cost_an_idle_worker_nothing_on_sqlite(tmp_path, monkeypatch, many):
    costs = []
    for count in 10, many:
        await add_sleepers(SQLiteStore(path := tmp_path / f"{count}.db"), count)
        with monkeypatch.context() as patch:
            counts = SQLiteCounts(patch)
            await idle(path, monkeypatch)
        costs.append((len(counts.statements), counts.steps))
    assert costs[0] == costs[1]

    searches = [text for text in counts.statements if "FROM runs" in text]
    assert len(searches) == 4 * LOOKS
    with contextlib.closing(sqlite3.connect(path)) as db:
        plans = {step for text in searches for *_, step in db.execute(f"EXPLAIN QUERY PLAN {text}")}
    reads = {step.partition(" (")[0].replace(" TABLE", "") for step in plans if "runs" in step}
    assert reads == {f"SEARCH runs USING INDEX runs_by_{name}" for name in ("status", "reason")}


@pytest.mark.slow
@pytest.mark.parametrize("has_statistics", [False, True])
async def test_sleeping_runs_cost_an_idle_worker_nothing_on_postgres(
    cluster, monkeypatch, has_statistics
):
    execute, costs = Connection.execute, []
    for count in 10, 10_000:
        await add_sleepers(PostgresStore(url := cluster.new_database()), count)
        sql(url, "ALTER TABLE trioagent.runs SET (autovacuum_enabled = false)")
        if has_statistics:
            sql(url, "ANALYZE")
        await idle(url, monkeypatch)  # These looks may clear away the first run's old entries.
        before, searches = postgres_reads(url), []

        def noting(db, text, *values, searches=searches):
            searches.extend([text] * ("FROM runs" in text))
            return execute(db, text, *values)

        with monkeypatch.context() as patch:
            patch.setattr(Connection, "execute", noting)
            await idle(url, monkeypatch)
        reads = postgres_reads(url) - before
        costs.append((len(searches), {name: n for name, n in reads.items() if "runs" in name}))
    assert costs[0] == costs[1]
    # These are the plans that were really used, and they have read no row.
    assert costs[1][0] == 4 * LOOKS
    assert {name for name in costs[1][1] if "entries" not in name} == {
        "scans of runs_by_status",
        "scans of runs_by_reason",
    }


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
async def test_each_sleeper_wakes_once_among_three_workers(kind, tmp_path, request):
    woken, due, all_woke = collections.defaultdict(list), {}, trio.Event()
    place = tmp_path / "runs.db" if kind == "sqlite" else request.getfixturevalue("url")

    async def note(ctx):
        woken[ctx.run_id].append(time.time())
        if len(woken) == 150:
            all_woke.set()

    async def start():
        record = await runners[0].run("go")
        due[record.id] = record.wakes_at.timestamp()

    async with contextlib.AsyncExitStack() as stack, trio.open_nursery() as nursery:
        agent = sleeper(5.01, note)
        runners = [await stack.enter_async_context(Runner(agent, store=place)) for _ in range(3)]
        for runner in runners:
            nursery.start_soon(functools.partial(runner.work, limit=10))
        for _ in range(150):
            nursery.start_soon(start)
        await all_woke.wait()
        while len(await runners[0].runs(status="completed")) < 150:  # noqa: ASYNC110
            await trio.sleep(0.05)
        for runner in runners:
            await runner.drain()
    assert {run_id: [at >= due[run_id] for at in woken[run_id]] for run_id in due} == {
        run_id: [True] for run_id in due
    }


async def test_a_worker_that_is_behind_reads_only_a_part_of_the_backlog_and_does_not_wait(
    tmp_path, monkeypatch
):
    at_work, most_at_work, done, all_done = set(), 0, [], trio.Event()

    async def note(ctx):
        nonlocal most_at_work
        at_work.add(ctx.run_id)
        most_at_work = max(most_at_work, len(at_work))
        await trio.sleep(0.01)
        at_work.remove(ctx.run_id)
        done.append(ctx.run_id)
        if len(done) == 30:
            all_done.set()

    def noting(*args, **options):
        sizes.append(len((look := left_behind(*args, **options)).runs))
        return look

    await add_answered(path := tmp_path / "runs.db", asker(note), 30)
    left_behind, sizes = _recovery.left_behind, []
    monkeypatch.setattr(_recovery, "left_behind", noting)
    monkeypatch.setattr(_work, "_LOOK_EVERY", 1e6)  # So only the room that it gains makes it look.
    async with Runner(asker(note), store=path) as runner, trio.open_nursery() as nursery:
        nursery.start_soon(functools.partial(runner.work, limit=3))
        await all_done.wait()
        await runner.drain()
    assert (len(set(done)), max(sizes)) == (30, 24)
    assert most_at_work <= 3


async def test_due_runs_that_a_worker_cannot_continue_hide_no_others(autojump_clock, caplog):
    gate, store = Gate(), MemoryStore()
    await add_answered(store, asker(gate.tool, name="gone"), 20)
    await add_answered(store, asker(gate.tool), 1)
    gate.open()
    tries = []
    async with Runner(asker(gate.tool), store=store, make_deps=tries.append) as runner:
        with trio.move_on_after(19):
            await runner.work(limit=1)
        [completed] = await runner.runs(status="completed")
    # It has looked twice a second, and has tried each of the others only every ten seconds.
    times = collections.Counter(record.id for record in tries if record.id != completed.id)
    assert list(times.values()) == [2] * 20
    assert caplog.text.count("could not recover") == 20


async def test_an_abort_handler_that_is_due_hides_no_undo(autojump_clock):
    shop, gate, store = Shop(), Gate(), MemoryStore()
    agent = scripted(call("hold"), call("gate"), "done", tools=[shop.effect("hold"), gate.tool])
    async with Runner(agent, store=store, on_abort=lambda state, ctx: None) as runner:
        record = await stop_in(runner, gate, Detach())
    async with Runner(None, store=store) as runner:
        assert (await runner.stop(record.id, Abort())).status == "stopping"
    async with Runner(None, store=store, effects=shop.effects) as runner:
        await runner.recover()
    assert shop.log == ["hold", "undo hold"]


async def test_suspects_that_wait_for_their_trials_leave_room_for_other_runs(autojump_clock):
    async def hang_if_suspect(ctx):
        if ctx.run_id in suspects:
            await gate.tool(ctx)

    gate, store, agent = Gate(), MemoryStore(), asker(hang_if_suspect)
    await add_answered(store, agent, 6)

    def kill_twice(tx):
        for row in map(tx.run, suspects):
            owner = {"owner": "dead.1", "lease": 3000.0, "seen_at": tx.now(), "started_at": 0.0}
            deaths = {"recoveries": 1, "recovered_at": row.progress}
            tx.put_run(row._replace(status="running", **owner, **deaths))

    async with Runner(agent, store=store) as runner:
        suspects = [record.id for record in await runner.runs()]
    await trio.sleep(3000)  # Their last worker has lived so long, so each trial is as long.
    async with opened(store) as db:
        await db.write(kill_twice)
    async with Runner(agent, store=store) as runner, trio.open_nursery() as nursery:
        nursery.start_soon(functools.partial(runner.work, limit=4))
        await trio.sleep(10)
        record = await runner.run("go")
        await runner.answer(record.id, {record.questions[0].id: True})
        await trio.sleep(10)
        assert ((await runner.get(record.id)).status, len(gate.attempts)) == ("completed", 1)
        gate.open()
        await trio.sleep(10)
        assert len(await runner.runs(status="completed")) == 7
        await runner.drain()
