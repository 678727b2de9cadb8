"""An effect is two commits, which concurrent runs share. A run with none pays nothing for them."""

import math

import pytest
import trio

from tests.stores.counting import SQLiteCounts
from tests.stores.test_postgres_trips import link  # noqa: F401
from tests.support.basics import Gate, scripted
from tests.support.servers.postgres import sql
from trioagent import EffectContext, Runner, SQLiteStore, ToolContext, effect
from trioagent.testing import call

EFFECTS = 10


@effect
async def add(ctx: EffectContext, number: int) -> int:
    return number + 1


async def cost_of_effects(store, runs, count):
    """Return by how much `count()` grows while each of some runs makes `EFFECTS` effects."""
    before, after = Gate(), Gate()

    async def make(ctx: ToolContext):
        await before.tool(ctx)
        assert [await add.keyed(str(n))(ctx, n) for n in range(EFFECTS)][-1] == EFFECTS
        await after.tool(ctx)

    agent = scripted(call("make"), "done", tools=[make])
    runner = Runner(agent, store=store, effects=[add], lease=1e6)
    async with runner, trio.open_nursery() as nursery:
        await runner.create_session("so that it has made all of its connections")
        for _ in range(runs):
            nursery.start_soon(runner.run, "go")
        counts = []
        for gate in before, after:
            for _ in range(runs):
                await gate.entered()
            counts.append(count())
            gate.open()
    return counts[1] - counts[0]


async def test_an_effect_is_two_commits_on_sqlite(tmp_path, monkeypatch):
    counts = SQLiteCounts(monkeypatch)
    writes = lambda: counts.statements.count("BEGIN IMMEDIATE")  # noqa: E731
    assert await cost_of_effects(tmp_path / "a.db", 1, writes) == 2 * EFFECTS
    assert await cost_of_effects(tmp_path / "b.db", 20, writes) <= 20 * 2 * EFFECTS / 4


@pytest.mark.slow
async def test_an_effect_is_two_commits_and_two_round_trips_on_postgres(url, link):  # noqa: F811
    def commits():  # They have the odd numbers.
        return sql(url, "SELECT max(commit_number) FROM trioagent.holders")[0][0] // 2

    far = link.reroute(url)
    assert await cost_of_effects(far, 1, commits) == 2 * EFFECTS
    assert await cost_of_effects(far, 1, lambda: link.trips) == 2 * EFFECTS
    assert await cost_of_effects(far, 50, lambda: link.trips) <= 50 * 2 * EFFECTS / 10


async def test_a_run_with_no_effect_never_touches_them(tmp_path, monkeypatch):
    async def echo():
        return "echo"

    async def statements_of(rounds):
        counts.reset()
        agent = scripted(*[call("echo")] * rounds, "done", tools=[echo])
        async with Runner(agent, store=tmp_path / "runs.db", effects=[add], lease=1e6) as runner:
            await runner.get((await runner.run("go")).id)
        assert not [
            text for text in counts.statements if "app = ''" in text or "VALUES (''" in text
        ]
        return counts.statements.count("BEGIN IMMEDIATE"), len(counts.statements)

    monkeypatch.setattr(SQLiteStore, "_poll_interval", math.inf)
    counts = SQLiteCounts(monkeypatch)
    await statements_of(0)  # This makes the tables.
    few, many = await statements_of(1), await statements_of(11)
    # These are the commits and the statements that a round took before there were effects.
    assert [(b - a) / 10 for a, b in zip(few, many, strict=True)] == [2, 16]
