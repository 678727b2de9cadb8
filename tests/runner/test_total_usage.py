"""A record gives the usage of its whole tree, whatever has become of the nested runs."""

import contextlib
import json
import sqlite3

import attrs
import pytest

from tests.stores.counting import SQLiteCounts
from tests.support.basics import finish, scripted, stop_in
from trioagent import (
    Abort,
    Agent,
    AgentTool,
    Detach,
    MemoryStore,
    ModelError,
    OverBudget,
    Runner,
    Usage,
)
from trioagent.testing import ScriptedModel, call


def billed(*replies, name, tools=()):
    """An agent whose replies each take 10 tokens in, 4 of them from a cache, and 1 out."""

    class Billed(ScriptedModel):
        async def generate(self, request, emit):
            usage = Usage(input_tokens=10, output_tokens=1, cache_read_tokens=4)
            return attrs.evolve(await super().generate(request, emit), usage=usage)

    return Agent(name, model=Billed(replies), tools=tools)


def of(replies, failed=0):
    return Usage(input_tokens=10 * replies, output_tokens=replies, model_calls=replies + failed)


def three_deep(gate):
    leaf = billed(call("gate"), "leaf", name="leaf", tools=[gate.tool])
    middle = billed(call("leaf", request="go"), "middle", name="middle", tools=[AgentTool(leaf)])
    return billed(call("middle", request="go"), "root", name="root", tools=[AgentTool(middle)])


async def test_a_tree_that_is_live_and_then_resumed(store, gate):
    async with Runner(three_deep(gate), store=store) as runner:
        async with runner.start("go") as run:
            await gate.entered()
            assert run.record.usage == of(1)
            assert run.record.total_usage == (await runner.get(run.id)).total_usage == of(3)
            run.stop(Detach())
        gate.open()
        record = await finish(runner, run.id)
        assert (record.total_usage, record.total_usage.cache_read_tokens) == (of(6), 24)
        assert (await finish(runner, run.id)).total_usage == of(6)
        totals = {each.agent: each.total_usage for each in await runner.runs()}
        assert totals == {"root": of(6), "middle": of(4), "leaf": of(2)}


async def test_a_tree_that_is_aborted(store, gate):
    async with Runner(three_deep(gate), store=store) as runner:
        assert (await stop_in(runner, gate, Abort())).total_usage == of(3)
        at_rest = await stop_in(runner, gate, Detach())
        assert (await runner.stop(at_rest.id, Abort())).total_usage == of(3)


async def test_a_child_that_has_failed(store):
    child = billed(call("unknown"), name="child")
    root = billed(call("child", request="go"), name="root", tools=[AgentTool(child)])
    async with Runner(root, store=store) as runner:
        with pytest.raises(ModelError):
            await runner.run("go", run_id="r")
        assert (await runner.get("r")).total_usage == of(2, failed=2)


async def test_children_in_another_store_count_across_a_resume(store, gate):
    middle, elsewhere = three_deep(gate).tools[0].agent, MemoryStore()

    async def ask():
        async with Runner(middle, store=elsewhere) as runner:
            return (await runner.run("go")).text

    root = billed(call("ask"), "root", name="root", tools=[ask])
    async with Runner(root, store=store, max_tokens=55) as runner:
        record = await stop_in(runner, gate, Detach())
        assert (await runner.get(record.id)).total_usage == of(3)
        gate.open()
        assert isinstance((await finish(runner, record.id)).reason, OverBudget)
    async with Runner(root, store=store, max_tokens=55) as runner:
        assert isinstance((await finish(runner, record.id)).reason, OverBudget)
    async with Runner(root, store=store) as runner:
        assert (await finish(runner, record.id)).total_usage == of(6)
        [listed] = await runner.runs()
        assert (listed.total_usage, listed.total_usage.cache_read_tokens) == (of(6), 24)


@pytest.mark.parametrize("left", [{}, {"childless_at": 1.0}], ids=["begun", "resumed"])
async def test_a_run_that_an_older_release_has_owned(tmp_path, gate, left):
    gate.open()
    async with Runner(three_deep(gate), store=tmp_path / "runs.db") as runner:
        await runner.run("go", run_id="r")
    with contextlib.closing(sqlite3.connect(tmp_path / "runs.db")) as db, db:
        for run_id, data in db.execute("SELECT id, data FROM runs").fetchall():
            row = {key: value for key, value in json.loads(data).items() if key != "childless_at"}
            db.execute("UPDATE runs SET data = ? WHERE id = ?", (json.dumps(row | left), run_id))
    async with Runner(None, store=tmp_path / "runs.db") as runner:
        assert (await runner.get("r")).total_usage == of(6)


async def test_nobody_looks_for_the_children_of_a_run_that_has_none(tmp_path, monkeypatch, gate):
    counts = SQLiteCounts(monkeypatch)
    agent = scripted(call("gate"), "done", tools=[gate.tool])
    async with Runner(agent, store=tmp_path / "runs.db") as runner:
        record = await stop_in(runner, gate, Detach())
        gate.open()
        await finish(runner, record.id)
        counts.reset()
        assert (await runner.get(record.id)).total_usage == Usage(model_calls=2)
        assert len(await runner.runs()) == 1
    assert counts.statements
    assert not [text for text in counts.statements if "parent_id" in text]
