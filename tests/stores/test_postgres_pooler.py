"""A PostgreSQL store behind a real PgBouncer, whose connections the user's queries share."""

import contextlib
import functools
import threading

import pytest
import trio
import trio.testing

from tests.stores.test_contract import opened, result, row
from tests.stores.test_postgres import count, is_direct, replicas
from tests.support.basics import scripted
from tests.support.servers.pgbouncer import pooled
from tests.support.servers.postgres import sql
from trioagent import Abort, PostgresStore, Runner, StoreError, ToolContext
from trioagent.stores.postgres._connection import Connection, parameters
from trioagent.stores.postgres._notices import _has_own_session
from trioagent.testing import audit, call

pytestmark = pytest.mark.slow

SESSION = """
    SELECT name, setting FROM pg_settings WHERE name <> 'application_name'
    UNION ALL SELECT 'listens', channel FROM pg_listening_channels() channel
    UNION ALL SELECT 'prepared', name FROM pg_prepared_statements
    UNION ALL SELECT 'lock', objid::text FROM pg_locks WHERE locktype = 'advisory'
    UNION ALL SELECT 'mine', x FROM runs
    ORDER BY 1, 2"""


async def test_nothing_leaks_into_the_connections_of_the_user(cluster, agent, gate):
    url = cluster.new_database()
    sql(url, "CREATE TABLE runs AS SELECT 'my own table' AS x")
    with pooled(cluster, url, default_pool_size=1) as through:
        before = sql(through, SESSION)
        async with replicas(2, agent, through) as (a, b):
            async with a.start("x" * 100_000) as run:
                await gate.entered()
                # With no LISTEN, this reaches the owner by polling.
                assert (await b.stop(run.id, Abort())).status == "aborted"
            assert await trio.to_thread.run_sync(sql, through, SESSION) == before
        assert sql(through, SESSION) == before
    assert await audit(url) == []


async def test_replicas_work_though_each_transaction_gets_a_clean_session(cluster, url):
    async def note(ctx: ToolContext):
        ctx.state["app:last"] = ctx.run_id

    async def converse(runner, session):
        for _ in range(2):
            texts.append((await runner.run("go", session=session)).text)

    texts, agent = [], scripted(call("note"), call("note"), "done", tools=[note])
    settings = {"default_pool_size": 3, "server_round_robin": 1, "server_reset_query_always": 1}
    with pooled(cluster, url, **settings) as through:
        async with replicas(3, agent, through) as runners, trio.open_nursery() as nursery:
            for number, runner in enumerate(runners * 10):
                nursery.start_soon(converse, runner, str(number))
        assert await audit(through) == []
    assert texts == ["done"] * 60


async def test_large_writes_and_refused_ones_pass_through(cluster, url):
    events = [result(seq, "x" * 20_000) for seq in range(1, 50)]
    with pooled(cluster, url, default_pool_size=2, server_round_robin=1) as through:
        async with opened(PostgresStore(through)) as db:
            await db.write(lambda tx: tx.add_events("a", events))
            await db.write(lambda tx: (is_direct(tx), tx.add_events("b", events)))
            with pytest.raises(StoreError, match="cannot take this write"):
                await db.write(lambda tx: tx.put_run(row(str(list(range(20_000))))))
            assert await db.write(count) == 1
            assert await db.read(lambda tx: tx.events("a") + tx.events("b")) == events * 2


@pytest.mark.parametrize("size", [2, 3, 4])
def test_a_pooler_that_lends_its_connections_in_turn_is_not_listened_through(cluster, url, size):
    with pooled(cluster, url, default_pool_size=size, server_round_robin=1) as through:
        connect = functools.partial(Connection, parameters(through), 30)
        with contextlib.ExitStack() as stack:
            clients = [stack.enter_context(contextlib.closing(connect())) for _ in range(size)]
            # Transactions side by side make the pooler open all of its connections.
            for statement in "BEGIN", "COMMIT":
                for client in clients:
                    client.execute(statement).fetchall()
            assert not _has_own_session(clients[0], connect)


async def test_nothing_is_run_outside_its_transaction_after_a_commit_has_failed(url):
    # This refuses the first commit that adds an event, as a conflict would.
    refuse = """
        CREATE SEQUENCE public.commits;
        CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF nextval('public.commits') = 1 THEN RAISE serialization_failure; END IF;
            RETURN NULL; END $$;
        CREATE CONSTRAINT TRIGGER refuse AFTER INSERT ON trioagent.events
            INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION refuse()"""
    # Outside its transaction, a statement would find this in the place of the store's table.
    lookalike = """
        CREATE SEQUENCE public.reads;
        CREATE VIEW public.shared_state AS SELECT * FROM trioagent.shared_state
            WHERE (SELECT nextval('public.reads')) > 0"""

    def read_much(tx):
        return [tx.run(f"{n:040}") for n in range(1000)], tx.shared("app", "ann")

    def hold(tx):
        is_holding.set()
        assert go_on.wait(60)

    is_holding, go_on = threading.Event(), threading.Event()
    async with opened(PostgresStore(url)) as db, trio.open_nursery() as nursery:
        sql(url, f"{refuse}; {lookalike}")
        nursery.start_soon(db.write, hold)
        await trio.to_thread.run_sync(is_holding.wait)
        nursery.start_soon(db.write, lambda tx: tx.add_events("r", [result(1)]))
        nursery.start_soon(db.write, read_much)
        await trio.testing.wait_all_tasks_blocked()
        go_on.set()
    assert sql(url, "SELECT nextval('commits'), nextval('reads')") == [(3, 1)]


async def test_notices_still_come_through_a_pooler_in_session_mode(cluster, url):
    with pooled(cluster, url, pool_mode="session") as through:
        store, listening = PostgresStore(through), trio.Event()
        store._listener = lambda notice: listening.set()
        async with opened(store):
            with trio.fail_after(60):
                await listening.wait()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("DROP TABLE trioagent.events", "is damaged"),
        ("ALTER TABLE trioagent.events ADD CHECK (seq < 0)", "has reported an error"),
    ],
)
async def test_only_a_damaged_store_is_called_damaged(url, change, words):
    async with Runner(scripted("hi"), store=url) as runner:
        sql(url, change)
        with pytest.raises(StoreError, match=words):
            await runner.run("go")
