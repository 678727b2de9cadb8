"""The SQLite file: sharing it, and all that can be wrong with it."""

import contextlib
import errno
import fcntl
import os
import signal
import sqlite3
import subprocess
import sys
import tempfile
import textwrap
import threading
from pathlib import Path

import pytest
import trio

from tests.stores.test_contract import opened, row
from tests.support.basics import Gate, finish, receipts, scripted, stop_in
from trioagent import Abort, Detach, LeaseLost, Runner, SQLiteStore, StoreError
from trioagent.testing import call


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.db"


@pytest.fixture
def statements(monkeypatch):
    """All the SQL that reaches SQLite."""
    seen, connect = [], sqlite3.connect

    def tracing(*args, **kwargs):
        db = connect(*args, **kwargs)
        db.set_trace_callback(seen.append)
        return db

    monkeypatch.setattr(sqlite3, "connect", tracing)
    return seen


def sql(path, statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


async def nothing(): ...


async def run_once(store, rounds=0):
    agent = scripted(*[call("nothing")] * rounds, "done", tools=[nothing])
    async with Runner(agent, store=store) as runner:
        return await runner.run("go")


def python(program, *args):
    prelude = "import sys, trio\nfrom trioagent import *\nfrom trioagent.testing import *\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(program), *map(str, args)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


async def test_the_file_is_synced_versioned_and_tidy(tmp_path, statements):
    path = tmp_path / "new folder" / "my runs?.db"
    before = set(threading.enumerate())
    await run_once(f"sqlite:///{path}")
    assert "PRAGMA synchronous = FULL" in statements
    assert sorted(p.name for p in path.parent.rglob("*")) == ["my runs?.db", "my runs?.db-owners"]
    assert sql(path, "PRAGMA journal_mode") == [("wal",)]
    assert sql(path, "PRAGMA user_version") == [(1,)]
    for thread in set(threading.enumerate()) - before:
        thread.join()


async def test_a_round_is_two_commits_and_no_event_is_read_back(path, statements):
    await run_once(path)
    statements.clear()
    await run_once(path, rounds=50)
    assert statements.count("COMMIT") == 2 * 50 + 2
    assert not [statement for statement in statements if "FROM events" in statement]


async def test_an_abort_is_one_commit_if_the_tool_unwinds_at_once(path, statements):
    async def park():
        parked.set()
        await trio.sleep_forever()

    async with Runner(scripted(call("park"), tools=[park]), store=path) as runner:
        for _ in range(20):  # The tasks of a run wake in any order.
            parked = trio.Event()
            async with runner.start("go") as run:
                await parked.wait()
                statements.clear()
                run.stop(Abort())
            assert (run.record.status, statements.count("COMMIT")) == ("aborted", 1)


async def test_fields_of_a_later_release_are_passed_over_and_kept(path):
    gate = Gate()
    async with Runner(
        scripted(call(gate.tool.name), "done", tools=[gate.tool]), store=path
    ) as runner:
        record = await stop_in(runner, gate, Detach())
        events = (await runner.session(record.session_id)).events
        for table in ("runs", "events"):
            sql(path, f"UPDATE {table} SET data = json_set(data, '$.later', 7)")
        assert (await runner.session(record.session_id)).events == events
        gate.open()
        assert (await finish(runner, record.id)).text == "done"
    assert sql(path, "SELECT json_extract(data, '$.later') FROM runs") == [(7,)]


async def test_an_event_of_a_later_release_is_not_called_damage(path):
    record = await run_once(path)
    sql(path, "UPDATE events SET data = json_set(data, '$.type', 'Later') WHERE seq = 2")
    async with Runner(None, store=path, app=record.app) as runner:
        with pytest.raises(StoreError, match=r"holds a Later.*upgrade"):
            await runner.session(record.session_id)


async def test_a_file_that_is_migrated_while_open_is_written_no_more(path):
    async with Runner(scripted("done"), store=path) as runner:
        await runner.run("go")
        sql(path, "PRAGMA user_version = 2")
        with pytest.raises(StoreError, match="newer format 2"):
            await runner.run("go")
    assert sql(path, "SELECT count(*) FROM runs") == [(1,)]


async def test_runs_that_wait_together_share_a_commit(path, statements):
    gate = Gate()
    async with Runner(scripted(call("gate"), "done", tools=[gate.tool]), store=path) as runner:
        async with trio.open_nursery() as nursery:
            for _ in range(50):
                nursery.start_soon(runner.run, "go")
                await gate.entered()
            with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as other:
                other.execute("BEGIN IMMEDIATE")
                gate.open()
                await trio.testing.wait_all_tasks_blocked()
                statements.clear()
    results = [i for i, statement in enumerate(statements) if "ToolResult" in statement]
    assert len(results) == 50
    assert statements[results[0] : results[-1]].count("COMMIT") <= 1


async def write_together(db, *jobs):
    """Run the jobs in one batch, and return the ids of the runs that are then stored."""

    def hold(tx):
        is_holding.set()
        assert go_on.wait(60)

    async def write(job):
        with contextlib.suppress(KeyError, StoreError):
            await db.write(job)

    is_holding, go_on = threading.Event(), threading.Event()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(db.write, hold)
        await trio.to_thread.run_sync(is_holding.wait)
        for job in jobs:
            nursery.start_soon(write, job)
            await trio.testing.wait_all_tasks_blocked()
        go_on.set()
    return [run_id for (run_id,) in sql(db.store.path, "SELECT id FROM runs ORDER BY position")]


@pytest.mark.parametrize("has_written", [False, True])
async def test_only_an_error_after_a_write_costs_savepoints(path, statements, has_written):
    def put(run_id):
        return lambda tx: tx.put_run(row(run_id))

    def spoil(tx):
        if has_written:
            tx.put_run(row("spoilt"))
        raise KeyError

    async with opened(SQLiteStore(path)) as db:
        assert await write_together(db, put("a"), spoil, put("b")) == ["a", "b"]
    assert [each.id for each in db.heard] == ["a", "b"]
    assert ("SAVEPOINT request" in statements) == has_written


async def test_no_write_goes_on_outside_a_transaction_that_sqlite_has_ended(path):
    def run_out_of_memory(tx):
        tx._db.execute("ROLLBACK")  # SQLite does this by itself when a statement lacks memory.
        raise MemoryError

    async with opened(SQLiteStore(path)) as db:
        assert await write_together(db, run_out_of_memory, lambda tx: tx.put_run(row("r"))) == []


@pytest.mark.parametrize("interrupt", ["nothing", "a cancel", "Ctrl-C"])
def test_a_write_that_hangs_times_out(path, interrupt):
    async def let_time_pass(scope):
        await trio.testing.wait_all_tasks_blocked()
        if interrupt == "a cancel":
            scope.cancel()
        elif interrupt == "Ctrl-C":
            signal.raise_signal(signal.SIGINT)
        clock.jump(39)
        await trio.testing.wait_all_tasks_blocked()
        seen.append("waits")
        clock.jump(1)

    async def main():
        async with opened(SQLiteStore(path, timeout=10)) as db:
            clock.jump(20)  # The time of the store's first request is up sooner than the write's.
            with contextlib.suppress(KeyboardInterrupt), trio.CancelScope() as scope:
                trio.lowlevel.spawn_system_task(let_time_pass, scope)
                with pytest.raises(StoreError, match="gave no answer in 40 s"):
                    await db.write(lambda tx: go_on.wait(60))
                seen.append("gives up")
                await trio.lowlevel.checkpoint()
                seen.append("goes on")
            go_on.set()

    clock, go_on, seen = trio.testing.MockClock(), threading.Event(), []
    trio.run(main, clock=clock)
    assert seen == ["waits", "gives up", *["goes on"] * (interrupt == "nothing")]


@pytest.mark.parametrize("hangs", [True, False])
def test_a_write_that_outlasts_the_main_task_ends_or_times_out(path, hangs):
    async def hold_the_store(is_open):
        async with opened(SQLiteStore(path, timeout=10)) as db:
            is_open.set()
            try:
                seen.append(await db.write(lambda tx: go_on.wait(60)))
            except StoreError:
                seen.append("gives up")
            go_on.set()

    async def act_once_trio_is_ending():
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.testing.wait_all_tasks_blocked()
            clock.jump(40) if hangs else go_on.set()

    async def main():
        trio.lowlevel.spawn_system_task(act_once_trio_is_ending)
        trio.lowlevel.spawn_system_task(hold_the_store, is_open := trio.Event())
        await is_open.wait()

    clock, go_on, seen = trio.testing.MockClock(), threading.Event(), []
    trio.run(main, clock=clock)
    assert seen == ["gives up" if hangs else True]


async def test_an_owner_whose_first_lock_failed_is_not_taken_for_dead(path, monkeypatch):
    def refuse_the_owners_lock(fd, operation, flock=fcntl.flock):
        if operation == fcntl.LOCK_EX:
            raise OSError(errno.ENOLCK, "No locks available")
        flock(fd, operation)

    async with opened(SQLiteStore(path)) as ours, opened(SQLiteStore(path)) as theirs:
        claim = ours.store._new_claim()
        with monkeypatch.context() as patch, pytest.raises(StoreError):
            patch.setattr(fcntl, "flock", refuse_the_owners_lock)
            await ours.write(lambda tx: tx.put_run(row("r", owner=claim)))
        await ours.write(lambda tx: tx.put_run(row("r", owner=claim)))
        assert await theirs.read(lambda tx: tx.is_alive(claim))


@pytest.mark.slow
def test_many_processes_create_and_share_one_file(path):
    program = """
        async def count(ctx: ToolContext):
            ctx.state[f"app:{ctx.run_id}"] = 1

        agent = Agent("a", model=ScriptedModel([call("count"), "done"]), tools=[count])

        async def main():
            async with Runner(agent, store=sys.argv[1]) as runner, trio.open_nursery() as nursery:
                for _ in range(20):
                    nursery.start_soon(runner.run, "go")

        print(flush=True)
        input()
        trio.run(main)
    """

    async def check():
        async with Runner(None, store=path, app="a") as runner:
            assert len(await runner.runs(status="completed")) == 80
            assert len((await runner.session("any")).state) == 80

    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(python(program, path)) for _ in range(4)]
        for process in processes:
            process.stdout.readline()
        for process in processes:
            print(file=process.stdin, flush=True)
    assert [process.returncode for process in processes] == [0] * 4
    trio.run(check)


def scramble(path):
    path.write_bytes(path.read_bytes()[:4096].ljust(path.stat().st_size, b"\xa5"))


def foreign(path):
    path.unlink()
    sql(path, "CREATE TABLE runs (theirs)")


@pytest.mark.parametrize(
    ("spoil", "says"),
    [
        (lambda path: path.write_text("name,total\n" * 50), "is not a trioagent store"),
        (foreign, "is not a trioagent store"),
        (scramble, "is damaged.*restore it"),
        (lambda path: os.truncate(path, 5000), "is damaged"),
        (lambda path: sql(path, "UPDATE runs SET data = '{'"), "is damaged"),
        (lambda path: sql(path, "PRAGMA user_version = 99"), "newer format 99.*upgrade trioagent"),
    ],
    ids=["text", "foreign", "scrambled", "truncated", "edited", "newer"],
)
async def test_a_bad_file_is_named_and_left_as_it_is(path, spoil, says):
    await run_once(path)
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(StoreError, match=says) as caught:
        async with Runner(None, store=path) as runner:
            await runner.runs()
    assert str(path) in str(caught.value)
    assert path.read_bytes() == before


async def test_a_path_that_cannot_be_a_file(tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "file" / "runs.db"):
        with pytest.raises(StoreError, match="check the path"):
            await run_once(path)


def test_a_read_only_file():
    program = """
        import os
        agent = Agent("a", model=ScriptedModel(["done"]))

        async def main():
            async with Runner(agent, store=sys.argv[1]) as runner:
                await runner.run("go")

        trio.run(main)
        os.chmod(sys.argv[1], 0o444)
        os.chmod(sys.argv[1] + "-owners", 0o777)
        if os.geteuid() == 0:  # Nothing is read-only to root.
            os.setuid(65534)
        try:
            trio.run(main)
        except StoreError as error:
            print(error)
    """
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        with python(program, Path(folder, "runs.db")) as process:
            assert "is read-only" in process.stdout.read()


async def test_a_locked_file_fails_the_write_and_the_result_is_kept(path):
    gate = Gate()
    agent = scripted(call("gate"), "done", tools=[gate.tool])
    async with Runner(agent, store=SQLiteStore(path, timeout=0.05)) as runner:
        with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as other:
            with pytest.raises(StoreError, match=r"is locked.*try again"):
                async with runner.start("go") as run:
                    await gate.entered()
                    other.execute("BEGIN IMMEDIATE")
                    gate.open()
            with pytest.raises(StoreError, match="is locked"):
                await runner.run("another")
            with pytest.raises(StoreError, match="is locked"):
                await finish(runner, run.id)
            assert [record.status for record in await runner.runs()] == ["running"]
        assert (run.record.reason, receipts(run.record)) == (LeaseLost(), [("gate", "unknown")])
        assert (await finish(runner, run.id)).status == "completed"
    assert len(gate.attempts) == 1


async def test_an_owner_that_cannot_renew_its_lease_stops(path, caplog):
    gate = Gate()
    agent = scripted(call("gate"), tools=[gate.tool])
    async with Runner(agent, store=SQLiteStore(path, timeout=0), lease=0.1) as runner:
        with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as other:
            async with runner.start("go") as run:
                await gate.entered()
                other.execute("BEGIN IMMEDIATE")
                with pytest.raises(StoreError):
                    await run.wait()
    assert isinstance(gate.reasons[0], LeaseLost)
    assert "cannot keep up the leases" in caplog.text


@pytest.mark.slow  # Its runner waits for room before it leaves.
async def test_a_full_disk_loses_nothing_stored(path):
    program = """
        import resource

        async def nothing():
            return "x" * 50_000

        agent = Agent("agent", model=ScriptedModel(lambda _: call("nothing")), tools=[nothing])

        async def main():
            async with Runner(agent, store=sys.argv[1]) as runner:
                async with runner.start("go", run_id="r") as run:
                    async for event in run:
                        seen = event.seq
                    print(seen)

        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        try:
            trio.run(main)
        except StoreError as error:
            print(error)
    """
    with python(program, path) as process:
        seen, error = process.stdout.read().splitlines()
    assert "disk is not full" in error
    agent = scripted(*["done"] * 100, tools=[nothing])
    async with Runner(agent, store=path) as runner:
        assert len([event async for event in runner.events("r")]) == int(seen) > 2
        assert [record.status for record in await runner.recover()] == ["completed"]
