"""A PostgreSQL store across a network: its round trips, slow links, standbys and reconnects."""

import contextlib
import itertools
import math
import time
import types

import pytest
import trio

from benchmarks import network
from tests.stores.test_contract import opened, result, row
from tests.stores.test_postgres import count, is_direct
from tests.support.basics import scripted
from tests.support.servers import postgres
from tests.support.servers.postgres import sql
from tests.support.servers.slow_link import SlowLink
from trioagent import Agent, PostgresStore, Runner, StoreError, ToolContext
from trioagent.stores._store import Query
from trioagent.stores.postgres import _begin, _worker
from trioagent.testing import ScriptedModel, audit, call
from trioagent.transactions._fence import renew

pytestmark = pytest.mark.slow


@pytest.fixture
def link(cluster, monkeypatch):
    monkeypatch.setattr(PostgresStore, "_poll_interval", math.inf)
    with SlowLink(cluster.port, delay=0.02) as link:
        yield link


@contextlib.asynccontextmanager
async def connected(link, url, *, idle_timeout=5):
    """Give an open store whose three connections have all been made."""
    store = PostgresStore(link.reroute(url))
    tell, notices = trio.open_memory_channel(math.inf)
    store._idle_writer_timeout = idle_timeout
    store._listener = tell.send_nowait
    async with opened(store) as db:
        await db.write(lambda tx: None)
        await notices.receive()  # The first says that the store listens.
        db.notices = notices
        yield db


async def trips(link, *jobs, on):
    """Return the round trips that it takes to run these side by side."""
    before = link.trips
    async with trio.open_nursery() as nursery:
        for job in jobs:
            nursery.start_soon(on, job)
    return link.trips - before


async def test_a_round_is_two_trips_a_start_two_and_an_ending_one(link, url):
    async def note(ctx: ToolContext):
        ctx.state["n"] = ctx.state["user:n"] = ctx.state["app:n"] = len(marks)

    def reply(request):
        marks.append(link.trips)
        return call("note") if request.step < 5 else "done"

    marks, agent = [], Agent("a", model=ScriptedModel(reply), tools=[note])
    async with Runner(agent, store=link.reroute(url), lease=1e6) as runner:
        await runner.run("go")  # By its end every connection has been made.
        marks[:] = [link.trips]
        assert (await runner.run("go")).text == "done"
        marks.append(link.trips)
    assert [after - before for before, after in itertools.pairwise(marks)] == [2] * 6 + [1]


async def test_with_no_pooler_a_round_is_prepared_once_even_after_a_fault(url):
    def prepared(tx):
        tx.delete_runs(["none"])  # This makes the job run on the writer's connection.
        return tx._db.execute("SELECT name FROM pg_prepared_statements ORDER BY 1", ()).fetchall()

    async with opened(PostgresStore(url)) as db:
        # The server refuses this in the trip that was to prepare the statements which follow it.
        with pytest.raises(StoreError, match="cannot take this write"):
            await db.write(lambda tx: tx.add_events("r", [result(2**40)]))
        await db.write(count)
        before = await db.write(prepared)
        assert await db.write(count) == 2
        assert await db.write(prepared) == before != []


async def test_runs_share_their_trips_from_start_to_end(link, url):
    async def tool():
        pass

    agent = scripted(*[call("tool")] * 3, "done", tools=[tool])
    async with Runner(agent, store=link.reroute(url), lease=1e6) as runner:
        await runner.run("go")
        # Each of them needs 9 by itself.
        assert await trips(link, *["go"] * 200, on=runner.run) < 100
    assert await audit(url) == []


@pytest.mark.parametrize(("is_told", "expected"), [(True, [2, 1]), (False, [3, 1])])
async def test_the_trips_of_a_write_whose_row_has_changed(link, url, is_told, expected):
    def write(tx):
        tx.put_run(row("r", last_seq=(tx.run("r") or row("r")).last_seq + 1, owner=claim))

    async with connected(link, url) as db, opened(PostgresStore(url)) as other:
        claim = db.store._new_claim()
        await db.write(write)
        if is_told:
            await other.write(count)
            await db.notices.receive()
        else:
            sql(url, """UPDATE trioagent.runs SET data = replace(data, 'seq":1', 'seq":2')""")
        assert [await trips(link, write, on=db.write) for _ in range(2)] == expected
        assert await other.write(count) == 5


@pytest.mark.parametrize("trouble", [None, "a run was taken", "it runs directly"])
async def test_the_trips_of_a_renewal_do_not_grow_with_the_runs(link, url, trouble):
    def renewal(tx):
        if trouble == "it runs directly":
            tx._db.execute("DELETE FROM events WHERE run_id = ''", ())
        lost[:] = renew(tx, owners)

    async with connected(link, url) as db, opened(PostgresStore(url)) as other:
        lost, owners = [], [(str(n), db.store._new_claim()) for n in range(300)]
        await db.write(lambda tx: [tx.put_run(row(i, owner=owner)) for i, owner in owners])
        if trouble == "a run was taken":
            await other.write(lambda tx: tx.put_run(row("7", owner="other.1")))
        # So much is sent in several pieces, and on a busy machine an answer can come between them.
        assert await trips(link, renewal, on=db.write) < 15
        assert lost == ([owners[7][1]] if trouble == "a run was taken" else [])
        rows = await other.read(lambda tx: list(tx.runs(Query())))
        assert sum(each.seen_at > 0 for each in rows) == 300 - len(lost)


@pytest.mark.parametrize("kind", ["read", "write"])
async def test_jobs_share_their_trips_and_is_alive_costs_none(link, url, kind):
    def look(run_id):
        return lambda tx: seen.append((run_id, (r := tx.run(run_id)) and tx.is_alive(r.owner)))

    async with connected(link, url) as db:
        async with opened(PostgresStore(url)) as gone:
            await gone.write(count)
        async with opened(PostgresStore(url)) as other:
            seen, stores = [], (gone.store, other.store)
            rows = [row(str(n), owner=stores[n % 2]._new_claim()) for n in range(100)]
            await other.write(lambda tx: list(map(tx.put_run, rows)))
            assert await trips(link, *(look(r.id) for r in rows), on=getattr(db, kind)) < 25
    assert dict(seen) == {str(n): n % 2 == 1 for n in range(100)}


@pytest.mark.parametrize("direct", [False, True])
async def test_six_megabytes_go_both_ways_at_ten_megabits(link, url, direct):
    def store(tx):
        if direct:
            is_direct(tx)
        tx.add_events("r", [event])

    event = result(1, "x" * 6_000_000)
    async with connected(link, url, idle_timeout=1) as db:
        link.bits_per_second = 10e6
        await db.write(store)
        assert await (db.write if direct else db.read)(lambda tx: tx.events("r")) == [event]
    assert link.connections == 3


async def test_a_read_of_many_runs_may_take_its_time(link, url):
    def read(tx):
        found = list(tx.runs(Query(ids=[f"run_{n:020}" for n in range(1500)])))
        time.sleep(1)  # A long session takes its time to be decoded.
        return found + tx.events("r")

    async with connected(link, url, idle_timeout=0.5) as db:
        db.store._timeout = 0
        assert await db.read(read) == []


async def test_a_writer_that_is_cut_off_in_a_large_write_lets_others_go_on(link, url):
    def store(tx):
        count(tx)
        tx.add_events("r", [result(1, "x" * 100_000)])

    async with connected(link, url, idle_timeout=1) as a, opened(PostgresStore(url)) as b:
        link.bits_per_second = 100e3
        async with trio.open_nursery() as nursery:
            nursery.start_soon(a.write, store)
            while not sql(url, "SELECT 1 FROM pg_locks WHERE mode = 'RowShareLock'"):  # noqa: ASYNC110
                await trio.sleep(0.01)
            link.cut(silently=True)
            # This waits for the transaction of `a`, which only the server can now end.
            lock = "BEGIN; SET lock_timeout = '60s'; LOCK trioagent.store_format; COMMIT"
            await trio.to_thread.run_sync(sql, url, lock)
            assert await b.write(count) == 1
            link.bits_per_second = None
            link.restore()
        assert await a.write(count) == 3


class CutAfterAnError(SlowLink):
    """A link that delivers the server's first error, and is cut before the rest of that answer."""

    has_cut = False

    def _deliver(self, on_the_way, target, note):
        def get():
            item = on_the_way.get()
            if item is not None and b"SERROR\0" in item[1] and not self.has_cut:
                self.has_cut = True
                target.sendall(item[1].partition(b"Z\0\0\0\5")[0])  # That is ReadyForQuery.
                return None
            return item

        super()._deliver(types.SimpleNamespace(get=get), target, note)


@pytest.mark.parametrize("adds_event", [False, True])
async def test_a_failed_check_whose_answer_is_cut_short_is_tried_again(cluster, url, adds_event):
    def write(tx):
        seq = (tx.run("r") or row("r")).last_seq + 1
        tx.put_run(row("r", last_seq=seq, owner=claim))
        tx.add_events("r", [result(seq)] * adds_event)
        return seq

    with CutAfterAnError(cluster.port) as link:
        async with opened(PostgresStore(link.reroute(url))) as db:
            claim = db.store._new_claim()
            await db.write(write)
            sql(url, """UPDATE trioagent.runs SET data = replace(data, 'seq":1', 'seq":2')""")
            sql(url, "INSERT INTO trioagent.events VALUES ('r', 2, '')")
            assert (await db.write(write), link.has_cut) == (3, True)


async def test_a_url_with_a_standby_first_reaches_the_primary(cluster, url):
    with postgres.Cluster(fsync="off") as standby:
        password = f"ALTER ROLE trio PASSWORD '{cluster.password}'"
        sql(standby.url("postgres"), password)
        standby.password = cluster.password
        name = url.rpartition("/")[2]
        sql(standby.url("postgres"), f"CREATE DATABASE {name}")
        async with Runner(None, store=standby.url(name)):
            standby.become_standby()
        async with Runner(scripted("hi"), store=PostgresStore(standby.url(name), timeout=0)) as one:
            assert await one.runs() == []
            with pytest.raises(StoreError, match="is read-only"):
                await one.run("go")
        both = url.replace("@", f"@127.0.0.1:{standby.port},")
        async with Runner(scripted("hi"), store=both) as runner:
            assert (await runner.run("go")).text == "hi"


async def test_reconnects_back_off_with_jitter_up_to_a_second(link, url, monkeypatch):
    def sleep(seconds):
        pauses.append(seconds)
        if len(pauses) == 12:
            link.restore()

    pauses = []
    async with connected(link, url) as db:
        clock = types.SimpleNamespace(monotonic=time.monotonic, sleep=sleep)
        monkeypatch.setattr(_worker, "time", clock)
        link.cut()
        assert await db.write(count) == 1
    assert pauses[0] <= 0.1
    assert all(0.5 <= pause <= 1 for pause in pauses[4:])
    assert len(set(pauses)) == 12


@pytest.mark.parametrize("step", [-600, 600])
async def test_no_write_goes_by_a_clock_that_has_since_been_stepped(url, monkeypatch, step):
    async with opened(PostgresStore(url)) as db:
        await db.write(count)
        # The server's clock cannot be stepped here, so ours is, the other way.
        clock = types.SimpleNamespace(monotonic=lambda: time.monotonic() - step)
        monkeypatch.setattr(_begin, "time", clock)
        assert abs(await db.write(lambda tx: tx.now()) - time.time()) < 60


def test_the_benchmark_still_runs(cluster, monkeypatch, pytestconfig):
    monkeypatch.chdir(pytestconfig.rootpath)
    assert network.rounds_a_second(cluster, 0.002, "rounds", at_once=2, rounds=2) > 0
