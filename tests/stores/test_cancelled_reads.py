"""A read that waits for its store can be cancelled, and a write cannot.

No test measures time. Each shows that the cancel was caught while the store was still blocked.
"""

import contextlib
import functools
import signal
import socket
import sqlite3
import threading

import pytest
import trio
import trio.testing

from tests.support.basics import scripted
from tests.support.servers import postgres
from trioagent import PostgresStore, Runner, SQLiteStore

# The stores outwait every test, so only a cancel can end a wait while an obstacle stands.
TIMEOUT = 600
# After this many seconds an obstacle goes by itself, so that a failing test does not hang.
GIVE_UP = 10


@contextlib.contextmanager
def obstacle(remove):
    """Check that the block ends while the obstacle still stands, and then `remove` it."""
    gave_up = threading.Event()
    timer = threading.Timer(GIVE_UP, lambda: (gave_up.set(), remove()))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        remove()
    assert not gave_up.is_set(), "the cancel had to wait for the store"


class SQLite:
    def __init__(self, path):
        self.store = SQLiteStore(path, timeout=TIMEOUT)

    def locked(self, *, against_opening=False):
        db = sqlite3.connect(self.store.path, isolation_level=None, check_same_thread=False)
        if against_opening:
            db.execute("PRAGMA locking_mode = EXCLUSIVE")
        db.execute("BEGIN EXCLUSIVE")
        return obstacle(db.close)


class Postgres:
    def __init__(self, url):
        self.store, self._url = PostgresStore(url, timeout=TIMEOUT), url

    def locked(self, *, against_opening=False):
        import psycopg

        db = psycopg.connect(self._url)
        db.execute("LOCK TABLE trioagent.store_format")
        return obstacle(db.close)


@pytest.fixture(scope="module")
def cluster():
    yield from postgres.cluster_for_tests()


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def database(request, tmp_path):
    """A database that holds the finished run "r", in the session "s"."""
    if request.param == "sqlite":
        database = SQLite(tmp_path / "runs.db")
    else:
        database = Postgres(request.getfixturevalue("cluster").emptied_database())

    async def fill():
        async with runner_on(database.store) as runner:
            await runner.run("go", run_id="r", session="s")

    trio.run(fill)
    return database


def runner_on(store):
    return Runner(scripted("done"), store=store)


def once_blocked(action):
    async def wait_and_act():
        await trio.testing.wait_all_tasks_blocked(0.05)
        action()

    trio.lowlevel.spawn_system_task(wait_and_act)


async def by_cancel(wait):
    with trio.CancelScope() as scope:
        once_blocked(scope.cancel)
        await wait()
    assert scope.cancelled_caught


async def by_ctrl_c(wait):
    """Ctrl-C goes to the main task, so the tests that use this call `trio.run` themselves."""
    once_blocked(lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        await wait()


in_both_ways = pytest.mark.parametrize("interrupt", [by_cancel, by_ctrl_c])


def in_the_main_task(test):
    @functools.wraps(test)
    def run(**fixtures):
        trio.run(functools.partial(test, **fixtures))

    return run


async def resume(runner):
    async with runner.resume("r"):
        pass


async def enter(store):
    async with runner_on(store):
        pass


READS = {
    "get": lambda runner: runner.get("r"),
    "runs": lambda runner: runner.runs(),
    "session": lambda runner: runner.session("s"),
    "events": lambda runner: anext(runner.events("r")),
    "recover": lambda runner: runner.recover(),
    "resume": resume,
}


@in_both_ways
@pytest.mark.parametrize("read", READS)
@in_the_main_task
async def test_a_read_behind_a_waiting_write(database, read, interrupt):
    async def keep_reading():
        while True:  # The first read may get ahead of the write.
            await READS[read](runner)

    async with runner_on(database.store) as runner:
        async with trio.open_nursery() as nursery:
            with database.locked():
                nursery.start_soon(runner.create_session, "new")
                await interrupt(keep_reading)
                assert nursery.child_tasks
        assert not await runner.create_session("new")
        assert (await runner.get("r")).text == "done"


@in_both_ways
@in_the_main_task
async def test_entering_a_runner(database, interrupt):
    with database.locked(against_opening=True):
        await interrupt(lambda: enter(database.store))
    async with runner_on(database.store) as runner:
        assert (await runner.get("r")).text == "done"


@in_both_ways
@in_the_main_task
async def test_a_read_after_the_runner_has_left(database, interrupt):
    async with runner_on(database.store) as runner:
        events = runner.events("r")
    with database.locked(against_opening=True):
        await interrupt(lambda: anext(events))
    assert (await anext(events)).seq == 1


@in_both_ways
@in_the_main_task
async def test_a_write_is_not_cancelled(database, interrupt):
    async def write():
        outcomes.append(await runner.create_session("new"))
        await trio.lowlevel.checkpoint()

    async def unlock_later():
        with database.locked():
            locked.set()
            await trio.testing.wait_all_tasks_blocked(0.1)  # The interrupt comes first.
            outcomes.append("unlocked")

    outcomes, locked = [], trio.Event()
    async with runner_on(database.store) as runner, trio.open_nursery() as nursery:
        nursery.start_soon(unlock_later)
        await locked.wait()
        await interrupt(write)
    assert outcomes == ["unlocked", True]


@pytest.mark.slow
@in_both_ways
@in_the_main_task
async def test_leaving_a_runner_does_not_wait_for_a_cancelled_read(cluster, interrupt):
    database = Postgres(cluster.emptied_database())
    with contextlib.ExitStack() as stack:
        async with runner_on(database.store) as runner:
            stack.enter_context(database.locked())
            await interrupt(runner.runs)


@pytest.mark.slow
@in_both_ways
@in_the_main_task
async def test_entering_a_runner_whose_server_is_silent(interrupt):
    server = socket.create_server(("127.0.0.1", 0))
    url = f"postgresql://127.0.0.1:{server.getsockname()[1]}/d?connect_timeout={TIMEOUT}"
    with obstacle(server.close):
        await interrupt(lambda: enter(url))


async def test_a_cancelled_listing_reads_no_further(tmp_path, monkeypatch):
    def pause_at_a_run(statement):
        if listing and "FROM calls" in statement:
            runs_read.append(statement)
            token.run_sync_soon(listing[0].cancel)
            cancelled.wait(GIVE_UP)

    def tracing(*args, **kwargs):
        db = connect(*args, **kwargs)
        db.set_trace_callback(pause_at_a_run)
        return db

    listing, runs_read, cancelled = [], [], threading.Event()
    connect, token = sqlite3.connect, trio.lowlevel.current_trio_token()
    monkeypatch.setattr(sqlite3, "connect", tracing)
    async with runner_on(tmp_path / "runs.db") as runner:
        for _ in range(3):
            await runner.run("go")
        with trio.CancelScope() as scope:
            listing.append(scope)
            await runner.runs()
        cancelled.set()
    assert (scope.cancelled_caught, len(runs_read)) == (True, 1)
