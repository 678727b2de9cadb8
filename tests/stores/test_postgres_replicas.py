"""Replicas that write to one PostgreSQL store at once, the released version among them."""

import contextlib
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import psycopg
import pytest
import trio
import trio.testing

from tests.stores.test_contract import opened, receipt, result, row
from tests.stores.test_postgres import count, is_direct, replicas
from tests.support.basics import scripted
from tests.support.servers.postgres import sql
from trioagent import PostgresStore, StoreError
from trioagent.records._state import Change
from trioagent.stores._store import Query
from trioagent.testing import audit, call

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
RELEASE = "1cd758595fb9fd4a06391dad0816d84e4a7bed29"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A folder with the source of the first release."""
    folder = tmp_path_factory.mktemp("release")
    found = subprocess.run(["git", "archive", RELEASE, "trioagent"], cwd=ROOT, capture_output=True)
    if found.returncode:
        pytest.skip("this checkout lacks the release's commit: run `git fetch --unshallow`")
    subprocess.run(["tar", "x"], cwd=folder, input=found.stdout, check=True)
    return folder


def test_writes_are_serialised_beside_the_released_version(url, release):
    program = ROOT / "tests" / "support" / "contender.py"
    with contextlib.ExitStack() as stack:
        processes = []
        for name, source in ("a", release), ("b", ROOT), ("c", ROOT):
            process = subprocess.Popen(
                [sys.executable, "-P", program, url, name],
                env=os.environ | {"PYTHONPATH": str(source)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
            assert Path(process.stdout.readline().strip()).is_relative_to(source)
        for process in processes:
            process.stdin.close()
        outcomes = [json.loads(process.stdout.read()) for process in processes]
    for kind in outcomes[0]:
        numbers = sorted(number for outcome in outcomes for number in outcome[kind])
        assert numbers == list(range(1, len(numbers) + 1)), kind


async def test_the_runs_of_different_replicas_do_not_conflict(cluster):
    async def tool():
        # Starts and endings search an index, whose pages can conflict, so those are not counted.
        if not started.is_set():
            entered.release()
            await started.wait()

    async def last():
        entered.release()
        await counted.wait()

    def rollbacks():
        """A failed commit leaves the number of its transaction behind, as aborted."""
        [(last,)] = sql(url, "SELECT txid_current()")
        among = f"generate_series({first}, {last}) n WHERE txid_status(n) = 'aborted'"
        return sql(url, f"SELECT count(*) FROM {among}")[0][0]

    url, entered, started = cluster.new_database(), trio.Semaphore(0), trio.Event()
    counted = trio.Event()
    agent = scripted(*[call("tool")] * 10, call("last"), "done", tools=[tool, last])
    async with replicas(3, agent, url) as runners, trio.open_nursery() as nursery:
        for runner in runners * 20:
            nursery.start_soon(runner.run, "go")
        for _ in range(60):
            await entered.acquire()
        [(first,)] = sql(url, "SELECT txid_current()")
        started.set()
        for _ in range(60):
            await entered.acquire()
        assert rollbacks() == 0
        counted.set()
    assert await audit(url) == []


async def test_a_conflict_over_one_run_holds_up_no_other(url):
    def hold(tx):
        count(tx)
        # The first try goes by the cache, and the server refuses it.
        if tx.run("r").last_seq == 3:
            holding.set()
            assert release.wait(60)

    holding, release = threading.Event(), threading.Event()
    stores = [PostgresStore(url) for _ in range(2)]
    stores[0]._idle_writer_timeout = 600
    async with opened(stores[0]) as a, opened(stores[1]) as b, trio.open_nursery() as nursery:
        claim = a.store._new_claim()
        await a.write(lambda tx: tx.put_run(row("r", last_seq=1, owner=claim)))
        await b.write(count)
        nursery.start_soon(a.write, hold)
        await trio.to_thread.run_sync(holding.wait)
        await b.write(lambda tx: tx.put_run(row("another")))
        release.set()


async def test_a_write_that_waits_for_a_row_holds_up_no_other_of_its_replica(url):
    async def write(name):
        await db.write(lambda tx: tx.put_run(row(name, last_seq=1, owner=claim)))
        written.release()

    written, names = trio.Semaphore(0), ["a", "b", "r", "c"]
    async with opened(PostgresStore(url, timeout=10)) as db, trio.open_nursery() as nursery:
        claim = db.store._new_claim()
        await db.write(lambda tx: [tx.put_run(row(name, owner=claim)) for name in names])
        # This stands for another replica whose large write is still on its way.
        with psycopg.connect(url) as other:
            other.execute("SELECT FROM trioagent.runs WHERE id = 'r' FOR UPDATE")
            for name in names:
                nursery.start_soon(write, name)
            for _ in range(3):
                await written.acquire()
            await write("later")
    assert [each.id for each in db.heard[-2:]] == ["later", "r"]


async def test_a_run_that_two_replicas_make_at_once_is_no_damage(url):
    def create(tx):
        is_new = tx.run("r") is None
        if is_direct(tx) and not made.is_set():
            has_looked.set()
            assert made.wait(60)
        if is_new:
            tx.add_events("r", [result(1)])
            tx.put_run(row("r"))
        return is_new

    async def write():
        assert not await a.write(create)

    has_looked, made = threading.Event(), threading.Event()
    stores = [PostgresStore(url) for _ in range(2)]
    stores[0]._idle_writer_timeout = 600
    async with opened(stores[0]) as a, opened(stores[1]) as b, trio.open_nursery() as nursery:
        nursery.start_soon(write)
        await trio.to_thread.run_sync(has_looked.wait, 60)
        await b.write(lambda tx: (tx.put_run(row("r")), tx.add_events("r", [result(1)])))
        made.set()


async def test_an_event_that_is_there_with_no_rival_is_damage(url):
    async with opened(PostgresStore(url)) as db:
        await db.write(lambda tx: tx.add_events("r", [result(1)]))
        with pytest.raises(StoreError, match="is damaged"):
            await db.write(lambda tx: tx.add_events("r", [result(1)]))


async def test_a_stale_write_that_was_given_up_fails_no_other(url):
    def hold(tx):
        is_holding.set()
        assert go_on.wait(60)

    def given_up(tx):
        count(tx)
        assert has_given_up.wait(60)

    is_holding, go_on, has_given_up = (threading.Event() for _ in range(3))
    async with opened(PostgresStore(url)) as db:
        claim = db.store._new_claim()
        await db.write(lambda tx: tx.put_run(row("r", owner=claim)))
        sql(url, "UPDATE trioagent.runs SET data = data || ' '")
        async with trio.open_nursery() as nursery:
            # The writer is held, so that the two writes after this one share a transaction.
            nursery.start_soon(db.write, hold)
            await trio.to_thread.run_sync(is_holding.wait)
            nursery.start_soon(db.write, lambda tx: tx.add_events("other", [result(1)]))
            await trio.testing.wait_all_tasks_blocked()
            threading.Timer(0.1, go_on.set).start()
            with pytest.raises(StoreError, match="gave no answer"):
                db.store._write_blocking(given_up, 1)
            has_given_up.set()
        assert await db.read(lambda tx: tx.events("other")) == [result(1)]


CHANGES = {
    "its row": lambda tx: tx.put_run(tx.run("r")._replace(last_seq=9)),
    "its calls": lambda tx: (tx.put_calls("r", [receipt("c", "completed")]), count(tx)),
    "it is deleted": lambda tx: tx.delete_runs(["r"]),
    "a key is set": lambda tx: tx.change_shared("app", "ann", Change({"user:k": 2})),
    "a key is added": lambda tx: tx.change_shared("app", "ann", Change({"app:new": 1})),
    "a key is removed": lambda tx: tx.change_shared("app", "ann", Change({}, ("user:k",))),
}


@pytest.mark.parametrize("ending", ["returns", "writes", "raises"])
@pytest.mark.parametrize("change", CHANGES)
async def test_an_owner_sees_what_another_replica_has_changed(url, change, ending):
    def view(tx):
        return tx.run("r"), tx.calls("r"), tx.shared("app", "ann")

    def fill(tx):
        tx.put_run(row("r", owner=claim))
        tx.put_calls("r", [receipt("c", "running")])
        tx.change_shared("app", "ann", Change({"user:k": 1}))
        return view(tx)

    def job(tx):
        seen = view(tx)
        if ending != "returns":
            tx.put_run(row("r", last_seq=100))
        if ending == "raises":
            raise LookupError(seen)
        return seen

    async with opened(PostgresStore(url)) as owner, opened(PostgresStore(url)) as other:
        claim = owner.store._new_claim()
        before = await owner.write(fill)
        await other.write(CHANGES[change])
        expected = await other.read(view)
        try:
            seen = await owner.write(job)
        except LookupError as error:
            [seen] = error.args
        assert seen == expected != before
        stored = await other.read(lambda tx: tx.run("r"))
        assert stored == (row("r", last_seq=100) if ending == "writes" else expected[0])


async def test_the_jobs_of_one_batch_find_what_those_before_them_wrote(url):
    async def join(name):
        def job(tx):
            tx.put_run(row(name, turn=len(list(tx.runs(Query(session_id="s")))) + 1))
            tx.add_events("log", [result(len(tx.events("log")) + 1)])

        await db.write(job)

    async with opened(PostgresStore(url)) as db:
        async with trio.open_nursery() as nursery:
            for number in range(80):
                nursery.start_soon(join, str(number))
        rows = await db.read(lambda tx: list(tx.runs(Query())))
        assert [each.turn for each in rows] == [each.turn for each in db.heard] == [*range(1, 81)]
        assert len(await db.read(lambda tx: tx.events("log"))) == 80
