"""What is particular to PostgreSQL, on a real server. The contract is in test_contract.py."""

import contextlib
import errno
import itertools
import math
import os
import secrets
import selectors
import subprocess
import sys
import threading
import time
import traceback

import pytest
import trio

from tests.stores.test_contract import opened, result, row
from tests.support.basics import Gate, finish, results, scripted
from tests.support.servers.commit_proxy import Proxy
from tests.support.servers.postgres import sql
from trioagent import (
    Abort,
    LeaseLost,
    PostgresStore,
    RunEnded,
    Runner,
    SessionBusy,
    StoreError,
    ToolContext,
)
from trioagent.engine import _lease_keeper
from trioagent.stores._store import Query
from trioagent.testing import audit, call

pytestmark = pytest.mark.slow

TABLES = "SELECT tablename FROM pg_tables WHERE schemaname = 'trioagent' ORDER BY 1"


@contextlib.asynccontextmanager
async def replicas(count, agent, url, **options):
    with trio.fail_after(120):
        async with contextlib.AsyncExitStack() as stack:
            runners = [Runner(agent, store=url, **options) for _ in range(count)]
            yield [await stack.enter_async_context(runner) for runner in runners]


async def enter(store):
    async with Runner(None, store=store):
        pass


def count(tx):
    tx.put_run(counted := row("r", last_seq=(tx.run("r") or row("r")).last_seq + 1))
    return counted.last_seq


def is_direct(tx):
    """Search for a run that was just put, which only a transaction on the server can find."""
    tx.put_run(row("sought", user="sought"))
    found = list(tx.runs(Query(user="sought")))
    tx.delete_runs(["sought"])
    return bool(found)


def python(*args, **options):
    return subprocess.run([sys.executable, *args], capture_output=True, text=True, **options)


def test_psycopg_is_loaded_late_and_its_absence_names_the_extra():
    program = (
        "import sys, trioagent.cli._stores; assert 'psycopg' not in sys.modules;"
        "sys.modules['psycopg'] = None; sys.argv[1:] = ['runs', '--store', 'postgres:///x'];"
        "import runpy; runpy.run_module('trioagent', run_name='__main__')"
    )
    [line] = python("-c", program).stderr.splitlines()
    assert "pip install 'trioagent[postgres]'" in line


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("postgres://ann:hush@127.0.0.1:1/d", "postgres://ann@127.0.0.1:1/d"),
        ("postgresql://:hush%40:hush@[::1]/d", "postgresql://[::1]/d"),
        ("postgresql:///d?p%61ssword=hush&port=1&sslpassword=hush", "postgresql:///d?port=1"),
    ],
)
def test_the_url_is_shown_without_its_password(given, shown):
    store = Runner(None, store=given).store
    assert (store.url, repr(store)) == (shown, f"PostgresStore({shown!r})")


@pytest.mark.parametrize(
    "rest",
    ["a:x@hush@h/d", "a:hush/x@h/d", "a:hush%zz@h", "a:hush", "a:hush@[::1", "h?password=x&hush"],
)
def test_a_malformed_url_is_refused_and_not_quoted(rest):
    with pytest.raises(ValueError, match="percent-encoded") as caught:
        PostgresStore(f"postgresql://{rest}")
    assert "hush" not in str(caught.value)
    assert caught.value.__context__ is None


async def test_a_wrong_password_is_explained_and_not_shown(cluster, url):
    wrong = secrets.token_hex()
    with pytest.raises(StoreError, match="password authentication failed") as caught:
        await enter(PostgresStore(url.replace(cluster.password, wrong), timeout=1e6))
    assert wrong not in "".join(traceback.format_exception(caught.value))


async def test_a_host_name_that_cannot_be_spelled_is_explained():
    with pytest.raises(StoreError, match="cannot be reached"):
        await enter(f"postgresql://{'x' * 64}./d")


async def test_a_store_outlives_a_lack_of_file_descriptors(url, monkeypatch):
    def refuse():
        monkeypatch.undo()
        raise OSError(errno.EMFILE, "Too many open files")

    store, listening = PostgresStore(url), trio.Event()
    store._listener = lambda notice: listening.set()
    async with opened(store) as db:
        await listening.wait()
        monkeypatch.setattr(selectors, "DefaultSelector", refuse)
        assert await db.write(count) == 1
        assert selectors.DefaultSelector is not refuse


async def test_names_and_texts_are_never_taken_for_sql(url):
    names = ["'; DROP TABLE runs; --", "\\'; SELECT 1; --", "? $1 %s", "\0", "\ud800é"]
    for index, setting in enumerate(("on", "off")):
        store = f"{url}?options=-c%20standard_conforming_strings%3D{setting}"
        async with Runner(scripted("hi"), store=store) as runner:
            for name in (f"{index}{name}" for name in names):
                state = {f"user:{name}": name}
                await runner.run(name, session=name, user=name, run_id=name, state=state)
                assert [r.id for r in await runner.runs(session=name, user=name)] == [name]
                assert (await runner.session(name, user=name)).state == state


def test_the_command_line_hints_without_the_password(cluster, url, tmp_path):
    (tmp_path / "app.py").write_text(
        "from trioagent import Agent, Runner, tool\n"
        "from trioagent.testing import ScriptedModel, call\n"
        "def pay(): pass\n"
        "model = ScriptedModel([call('pay'), 'paid'])\n"
        "agent = Agent('a', model=model, tools=[tool(pay, confirm=True)])\n"
        "runner = Runner(agent, on_abort=lambda ctx: None)\n"
    )
    shown = PostgresStore(url).url

    def command(*words, store=url, **options):
        done = python(
            "-m", "trioagent", *words, "--store", store, cwd=tmp_path, input="", **options
        )
        assert cluster.password not in done.stdout + done.stderr
        return done.stdout + done.stderr

    assert "there is no store" in command("runs")
    assert sql(url, TABLES) == []
    assert f"--store {shown}" in command("run", "app.py:runner", "go", "--run-id", "r1")
    assert f"--store {shown}" in command("stop", "r1", "--abort")
    assert "r1" in command("runs", store=shown, env=os.environ | {"PGPASSWORD": cluster.password})


async def test_replicas_that_start_together_create_the_schema_once(cluster):
    for url in (cluster.emptied_database() for _ in range(3)):
        async with trio.open_nursery() as nursery:
            for _ in range(8):
                nursery.start_soon(enter, url)
        assert sql(url, "SELECT * FROM trioagent.store_format") == [(1,)]


async def test_a_role_needs_only_an_empty_schema_of_its_own(cluster, url):
    sql(url, f"CREATE ROLE guest LOGIN PASSWORD '{cluster.password}'")
    with pytest.raises(StoreError, match="closed to this role"):
        await enter(as_guest := url.replace("trio:", "guest:"))
    sql(url, "CREATE SCHEMA trioagent AUTHORIZATION guest; CREATE TABLE public.runs (x int)")
    async with Runner(scripted("hi"), store=as_guest) as runner:
        assert (await runner.run("go")).text == "hi"


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("CREATE TABLE runs (x int)", "not a trioagent store"),
        ("CREATE TABLE store_format AS SELECT 'mine'", "not a trioagent store"),
        ("CREATE TABLE store_format AS SELECT 2", "has format 2"),
    ],
)
async def test_other_tables_are_refused_and_left_alone(url, statement, words):
    sql(url, f"CREATE SCHEMA trioagent; SET search_path = trioagent; {statement}")
    before = sql(url, TABLES)
    with pytest.raises(StoreError, match=words):
        await enter(url)
    assert sql(url, TABLES) == before


async def test_a_store_that_is_migrated_while_open_is_used_no_more(url):
    async with Runner(scripted("done"), store=url) as runner:
        record = await runner.run("go")
        sql(url, "UPDATE trioagent.store_format SET version = 2")
        with pytest.raises(StoreError, match=r"has format 2.*upgrade"):
            await runner.run("go")
        with pytest.raises(StoreError, match=r"has format 2.*upgrade"):
            await runner.get(record.id)
    assert sql(url, "SELECT count(*) FROM trioagent.runs") == [(1,)]


async def test_an_audit_creates_nothing(url):
    with pytest.raises(StoreError, match="there is no store"):
        await audit(url)
    assert sql(url, TABLES) == []


async def test_a_damaged_row_is_explained(url):
    async with Runner(scripted("hi"), store=url) as runner:
        record = await runner.run("go")
        sql(url, "UPDATE trioagent.runs SET data = '{'")
        with pytest.raises(StoreError, match="is damaged"):
            await runner.get(record.id)


async def test_a_write_that_the_server_refuses_fails_no_other(url):
    async def refused():
        with pytest.raises(StoreError, match="use a shorter id"):
            await db.write(lambda tx: tx.put_run(row(secrets.token_hex(3000))))

    async with opened(PostgresStore(url)) as db, trio.open_nursery() as nursery:
        for _ in range(10):
            nursery.start_soon(refused)
            nursery.start_soon(db.write, count)
    assert [r.last_seq for r in db.heard] == list(range(1, 11))


async def test_leases_go_by_the_clock_of_the_database(url, agent, gate, monkeypatch):
    async with replicas(2, agent, url) as (a, b), a.start("go") as run:
        await gate.entered()
        tomorrow = time.time() + 86400
        monkeypatch.setattr(time, "time", lambda: tomorrow)
        assert (await b.get(run.id)).status == "running"
        async with opened(PostgresStore(url)) as db:
            assert await db.write(lambda tx: tx.now()) < tomorrow - 80000


async def test_stops_and_events_travel_with_no_polling(url, agent, gate, monkeypatch):
    monkeypatch.setattr(PostgresStore, "_poll_interval", math.inf)
    monkeypatch.setattr(_lease_keeper, "_LONGEST_WAIT", math.inf)
    seen = []

    async def follow(run_id):
        async for event in c.events(run_id):
            seen.append(event)

    async with replicas(3, agent, url, lease=1e6) as (a, b, c), trio.open_nursery() as nursery:
        for listeners_are_cut in (False, True):
            async with a.start("go") as run:
                await gate.entered()
                nursery.start_soon(follow, run.id)
                if listeners_are_cut:
                    assert sql(
                        url,
                        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
                        " WHERE datname = current_database() AND query LIKE 'LISTEN%'",
                    )
                assert (await b.stop(run.id, Abort("enough"))).status == "aborted"
    assert gate.reasons == [Abort("enough")] * 2
    assert sum(isinstance(event, RunEnded) for event in seen) == 2


async def test_polling_catches_a_stop_whose_news_is_lost(url, agent, gate, monkeypatch):
    monkeypatch.setattr(_lease_keeper.LeaseKeeper, "_heard", lambda self, news: None)
    async with replicas(2, agent, url, lease=1e6) as (a, b), a.start("go") as run:
        await gate.entered()
        assert (await b.stop(run.id, Abort())).status == "aborted"


async def test_news_too_long_for_one_notification_arrives(url):
    ids = {secrets.token_hex(100) for _ in range(100)}
    send, receive = trio.open_memory_channel(math.inf)
    hearer = PostgresStore(url)
    hearer._listener = send.send_nowait
    async with opened(hearer), opened(PostgresStore(url)) as db:
        with trio.fail_after(60):
            assert (await receive.receive()).run_ids is None
            await db.write(lambda tx: [tx.put_run(row(run_id)) for run_id in ids])
            while ids:
                ids -= set((await receive.receive()).run_ids)


async def test_writers_on_several_replicas_are_serialised(url):
    async def keep_counting(db):
        for _ in range(40):
            counts.append(await db.write(count))

    counts = []
    async with contextlib.AsyncExitStack() as stack, trio.open_nursery() as nursery:
        for db in [await stack.enter_async_context(opened(PostgresStore(url))) for _ in range(3)]:
            nursery.start_soon(keep_counting, db)
            nursery.start_soon(keep_counting, db)
    assert sorted(counts) == list(range(1, 241))


async def test_a_session_admits_one_of_the_runs_that_race_for_it(url, agent):
    async def race(runner, session):
        try:
            async with runner.start("go", session=session):
                outcomes.append(session)
                await settle()
        except SessionBusy:
            outcomes.append(None)
            await settle()

    async def settle():
        if len(outcomes) == 3:
            all_in.set()
        await all_in.wait()

    async with replicas(3, agent, url) as runners:
        for session in map(str, range(15)):
            outcomes, all_in = [], trio.Event()
            async with trio.open_nursery() as nursery:
                for runner in runners:
                    nursery.start_soon(race, runner, session)
            assert outcomes.count(session) == 1


async def test_a_frozen_writer_holds_up_others_only_for_a_while(url):
    frozen, thaw = threading.Event(), threading.Event()

    def freeze(tx):
        count(tx)
        if is_direct(tx):  # The search sends the write, which locks the row.
            frozen.set()
            thaw.wait(60)

    async with opened(PostgresStore(url, timeout=8)) as a, opened(PostgresStore(url)) as b:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(a.write, freeze)
            await trio.to_thread.run_sync(frozen.wait)
            assert await b.write(count) == 1
            thaw.set()
        assert (await b.read(lambda tx: tx.run("r"))).last_seq == 2


@pytest.mark.skipif(sys.platform != "linux", reason="tcp_user_timeout is Linux's")
async def test_a_writer_that_is_cut_off_in_a_long_answer_lets_others_go_on(cluster, url, nursery):
    def read_much(tx):
        count(tx)
        if is_direct(tx) and not proxy.clogged.is_set():
            tx._db.execute("SELECT repeat('x', 1000000) FROM generate_series(1, 50)", ()).fetchall()

    await nursery.start((proxy := Proxy(cluster.port)).serve)
    proxy.clog = b"x" * 100
    store = PostgresStore(url.replace(f":{cluster.port}/", f":{proxy.port}/"))
    store._idle_writer_timeout = 1.0
    async with opened(store) as a, opened(PostgresStore(url)) as b:
        async with trio.open_nursery() as writers:
            writers.start_soon(a.write, read_much)
            await proxy.clogged.wait()
            await b.write(count)
        assert await b.write(count) == 3


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("way", Proxy.WAYS)
async def test_a_commit_in_doubt_is_applied_once(cluster, url, way, direct, nursery):
    def job(tx):
        if direct:
            is_direct(tx)
        return count(tx)

    await nursery.start((proxy := Proxy(cluster.port)).serve)
    store = PostgresStore(url.replace(f":{cluster.port}/", f":{proxy.port}/"))
    store._idle_writer_timeout = 1.0
    async with opened(store) as db:
        for expected in (1, 2):
            proxy.spoil = way
            assert (await db.write(job), proxy.spoil) == (expected, None)
        assert await db.write(count) == 3
    assert [r.last_seq for r in db.heard if r.id == "r"] == [1, 2, 3]


async def test_a_commit_that_arrives_after_it_was_given_up_is_refused(cluster, url, nursery):
    def job(tx):
        tx.add_events("r", [result(next(numbers))])  # No check of a row would catch a second one.

    numbers = itertools.count(1)
    await nursery.start((proxy := Proxy(cluster.port)).serve)
    async with opened(PostgresStore(url.replace(f":{cluster.port}/", f":{proxy.port}/"))) as db:
        proxy.spoil = "request too late"
        await db.write(job)
        await proxy.deliver_late_request()
        assert await db.read(lambda tx: tx.events("r")) == [result(2)]


async def test_a_run_does_not_notice_lost_answers(cluster, url, nursery):
    def spoil():
        proxy.spoil = "answer lost"

    await nursery.start((proxy := Proxy(cluster.port)).serve)
    through = url.replace(f":{cluster.port}/", f":{proxy.port}/")
    async with Runner(scripted(call("spoil"), "done", tools=[spoil]), store=through) as runner:
        spoil()
        record = await runner.run("go")
        assert (record.text, proxy.spoil) == ("done", None)
        assert len(await results(runner, record.id)) == 1
    assert await audit(url) == []


@pytest.mark.parametrize("mode", ["fast", "immediate"])
async def test_three_hundred_runs_on_three_replicas_outlive_a_restart(cluster, url, mode):
    async def work(ctx: ToolContext):
        ctx.state["app:last"] = ctx.run_id
        calls.append(ctx.call_id)

    async def run(runner):
        records.append(await runner.run("go"))

    gate, calls, records = Gate(), [], []
    agent = scripted(call("gate"), call("work"), call("work"), "done", tools=[gate.tool, work])
    async with replicas(3, agent, url, lease=60) as runners, trio.open_nursery() as nursery:
        for runner in runners * 100:
            nursery.start_soon(run, runner)
        for _ in range(300):
            await gate.entered()
        gate.open()
        await trio.to_thread.run_sync(cluster.stop, mode)
        await trio.sleep(2)
        await trio.to_thread.run_sync(cluster.start)
    assert [record.status for record in records] == ["completed"] * 300
    assert (len(gate.attempts), len(calls), len(set(calls))) == (300, 600, 600)
    assert await audit(url) == []


async def test_a_long_outage_is_an_error_and_the_run_can_be_resumed(cluster, url, agent, gate):
    async with Runner(agent, store=PostgresStore(url, timeout=0.5), lease=2) as runner:
        try:
            with pytest.raises(StoreError, match="cannot be reached") as caught:
                async with runner.start("go") as run:
                    await gate.entered()
                    await trio.to_thread.run_sync(cluster.stop)
                    await run.wait()
        finally:
            await trio.to_thread.run_sync(cluster.start)
        assert cluster.password not in str(caught.value)
        assert [type(reason) for reason in gate.reasons] == [LeaseLost]
        gate.open()
        assert (await finish(runner, run.id)).text == "done"


async def test_a_read_can_be_cancelled_while_the_database_is_away(cluster, url):
    async with Runner(None, store=url) as runner:
        await trio.to_thread.run_sync(cluster.stop)
        try:
            with trio.move_on_after(0.2) as scope:
                await runner.runs()
        finally:
            await trio.to_thread.run_sync(cluster.start)
        assert scope.cancelled_caught
        assert await runner.runs() == []


async def test_leaving_ends_every_thread_and_voids_the_claims(url):
    async with opened(PostgresStore(url)) as other:
        before = set(threading.enumerate())
        async with opened(PostgresStore(url)) as db:
            claim = db.store._new_claim()
            await db.write(count)
            assert await other.read(lambda tx: tx.is_alive(claim))
            threads = set(threading.enumerate()) - before
        assert not await other.read(lambda tx: tx.is_alive(claim))
    for thread in threads:
        thread.join(10)
        assert not thread.is_alive()
