"""The round trips to PostgreSQL do not grow with the number of runs or turns."""

import contextlib
import math

import pytest
import trio

from tests.project.test_growth import past_session
from tests.server.serving import serving
from tests.stores.test_contract import opened, row
from tests.support.basics import Gate, finish, scripted
from tests.support.servers.slow_link import SlowLink
from trioagent import Abort, AgentTool, Compaction, Handover, PostgresStore, Runner
from trioagent.testing import ScriptedModel, call
from trioagent.transactions._recovery import left_behind

pytestmark = pytest.mark.slow

# The larger is more than one statement can name.
SIZES = 6, 600


@pytest.fixture
def link(cluster, monkeypatch):
    monkeypatch.setattr(PostgresStore, "_poll_interval", math.inf)
    # The delay keeps an answer from coming between the pieces of one long request.
    with SlowLink(cluster.port, delay=0.05) as link:
        yield link


class Trips(dict):
    """The round trips that each piece of work has taken."""

    def __init__(self, link):
        self._link = link

    @contextlib.asynccontextmanager
    async def of(self, name):
        before = self._link.trips
        yield
        self[name] = self._link.trips - before


async def at_each_size(link, cluster, count, sizes=SIZES):
    found = []
    for size in sizes:
        url = cluster.emptied_database()
        await count(trips := Trips(link), url, link.reroute(url), size)
        found.append(trips)
    few, many = found
    # A read is closed after its answer, so a count varies by a few trips each time.
    assert {name: (few[name], many[name]) for name in few if many[name] > few[name] + 5} == {}


async def warm_up(runner):
    """Have a runner make all of its connections."""
    await runner.create_session("warm")
    await runner.delete_session("warm")


@pytest.mark.parametrize("is_compacted", [False, True])
async def test_the_turns_of_a_session(link, cluster, is_compacted):
    async def count(trips, url, far, size):
        summary = Compaction(after_messages=8, keep=2, model=ScriptedModel(["so far"]))
        async with Runner(scripted("ok", compaction=summary), store=url) as runner:
            await runner.import_session(past_session("s", size))
            for _ in range(2 * is_compacted):
                await runner.run("go", session="s")
        gate = Gate()
        agent = scripted(call("gate"), "ok", tools=[gate.tool])
        options = {"lease": 1e6, "max_tokens": 99, "on_abort": lambda state, ctx: None}
        async with Runner(agent, store=far, **options) as runner:
            await warm_up(runner)
            async with contextlib.AsyncExitStack() as block, trips.of("start"):
                run = await block.enter_async_context(runner.start("go", session="s"))
                await gate.entered()
            async with contextlib.AsyncExitStack() as block, trips.of("resume"):
                await block.enter_async_context(runner.resume(run.id))
                await gate.entered()
            async with trips.of("abort"):
                assert (await runner.stop(run.id, Abort())).abort_handler == "completed"
            async with trips.of("update"):
                assert await runner.update_session("s", state={"a": 1})
            async with trips.of("session"):
                assert len((await runner.session("s")).events) > 3 * size
            async with trips.of("runs"):
                assert len(await runner.runs(limit=None)) > size
            async with trips.of("delete"):
                assert await runner.delete_session("s")

    await at_each_size(link, cluster, count)


async def test_the_children_of_a_run(link, cluster):
    async def count(trips, url, far, size):
        gate = Gate()
        child = AgentTool(scripted("ok", name="child"))
        calls = [call("child", request="go")] * size
        agent = scripted(calls, call("gate"), "ok", tools=[child, gate.tool])
        async with Runner(agent, store=url) as runner, runner.start("go", session="s") as run:
            await gate.entered()
        seen = []
        options = {"max_tokens": 99, "on_abort": lambda state, ctx: seen.extend(ctx.descendants)}
        async with Runner(agent, store=far, lease=1e6, **options) as runner:
            await warm_up(runner)
            async with trips.of("tree"):
                assert len(await runner.tree(run.id)) == size + 1
            async with contextlib.AsyncExitStack() as block, trips.of("resume"):
                await block.enter_async_context(runner.resume(run.id))
                await gate.entered()
            async with trips.of("abort"):
                await runner.stop(run.id, Abort())
            assert len(seen) == size
            async with trips.of("delete"):
                assert await runner.delete_session("s")

    await at_each_size(link, cluster, count, (3, 60))


async def test_a_check_of_runs_that_rest_in_their_children(link, cluster):
    async def count(trips, url, far, size):
        gate = Gate()
        child = AgentTool(scripted(call("gate"), "ok", name="child", tools=[gate.tool]))
        agent = scripted(call("child", request="go"), "ok", tools=[child])
        async with Runner(agent, store=url) as runner, trio.open_nursery() as nursery:
            for _ in range(size):
                nursery.start_soon(runner.run, "go")
            for _ in range(size):
                await gate.entered()
            await runner.drain()
        without_gate = scripted("ok", tools=[AgentTool(scripted("ok", name="child"))])
        async with Runner(without_gate, store=far) as runner:
            await warm_up(runner)
            async with trips.of("check"):
                assert len(await runner.check()) == size
            async with trips.of("detached"):
                assert len(await runner.runs(status="detached")) == 2 * size
        gate.open()
        async with Runner(agent, store=url) as runner:
            assert (await finish(runner, (await runner.runs(limit=1))[0].id)).text == "ok"

    await at_each_size(link, cluster, count, (2, 40))


async def test_the_listings_of_a_server_and_a_prune(link, cluster, monkeypatch):
    monkeypatch.setattr("trioagent.server._service._SECONDS_BETWEEN_PICKUPS", 1e6)

    async def count(trips, url, far, size):
        async with Runner(None, store=url) as runner, trio.open_nursery() as nursery:
            for number in range(size):
                nursery.start_soon(runner.import_session, past_session(str(number), 5))
        async with serving(runner := Runner(scripted("ok"), store=far)) as client:
            await warm_up(runner)
            async with trips.of("/sessions"):
                page = (await client.get("/sessions", params={"limit": size // 2})).json()
            async with trips.of("its next page"):
                rest = (await client.get("/sessions", params={"after": page["next"]})).json()
            assert len({each["id"] for each in page["sessions"] + rest["sessions"]}) == size
            async with trips.of("/conversations"):
                found = (await client.get("/conversations?search=default")).json()
            assert len(found["conversations"]) == size
            async with trips.of("/runs"):
                assert len((await client.get("/runs?limit=1000")).json()["runs"]) == 5 * size
            async with trips.of("ADK's sessions"):
                assert len((await client.get("/apps/agent/users/default/sessions")).json()) == size
            async with trips.of("ADK's session"):
                assert (await client.get("/apps/agent/users/default/sessions/0")).is_success
            async with trips.of("a batch of a prune"):
                assert await runner.prune(older_than=0) == size

    await at_each_size(link, cluster, count, (4, 80))


async def test_a_look_for_runs_to_pick_up(link, cluster):
    async def count(trips, url, far, size):
        def fill(tx):
            for n in range(size):
                lease = {"owner": f"{other.store._holder}.{n}", "lease": 1e6, "seen_at": tx.now()}
                tx.put_run(row(f"live {n}", **lease))
                tx.put_run(row(f"dead {n}", **lease | {"seen_at": 1.0}, recoveries=1))
                tx.put_run(row(f"child {n}", parent_id=f"dead {n}", status="completed"))
                tx.put_run(row(f"left {n}", status="detached", reason=Handover(), recoveries=1))

        async with opened(PostgresStore(url)) as other, opened(PostgresStore(far)) as db:
            await other.write(fill)
            await db.read(lambda tx: None)
            async with trips.of("look"):
                assert len((await db.read(lambda tx: left_behind(tx, "app"))).runs) == 2 * size

    await at_each_size(link, cluster, count)
