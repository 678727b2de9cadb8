"""A worker that has stood still asks the store before its tools go on."""

import signal
import sqlite3
import subprocess
import sys
import time

import pytest
import trio

from tests.support.basics import scripted
from trioagent import (
    Abort,
    LeaseLost,
    MemoryStore,
    Runner,
    SQLiteStore,
    StoreError,
    current_stop_reason,
)
from trioagent.testing import call

WORKER = """
import asyncio, os, sys, trio
from trioagent import Agent, Runner, tool
from trioagent.testing import ScriptedModel, call
from trioagent_bridge import asyncio_tool

async def charge():
    print("entered", flush=True)
    await trio.sleep(1)
    print("charged", flush=True)

async def in_a_task_of_its_own():
    async with trio.open_nursery() as nursery:
        nursery.start_soon(charge)

async def on_asyncio():
    print("entered", flush=True)
    await asyncio.sleep(1)
    print("charged", flush=True)

async def main():
    os.environ["TRIOAGENT_ASYNCIO_LOOP"] = "thread"
    wrap = asyncio_tool if sys.argv[2] == "on_asyncio" else tool
    tools = [wrap(globals()[sys.argv[2]], name="pay", replay=False)]
    agent = Agent("agent", model=ScriptedModel([call("pay"), "done"]), tools=tools)
    async with Runner(agent, store=sys.argv[1], lease=0.6) as runner:
        async with trio.open_nursery() as nursery:
            for _ in range(10):
                nursery.start_soon(runner.run, "go")

trio.run(main)
"""


async def abort_all(store):
    async with Runner(None, store=store) as runner:
        for record in await runner.runs():
            assert (await runner.stop(record.id, Abort())).status == "aborted"


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["charge", "in_a_task_of_its_own", "on_asyncio"])
@pytest.mark.parametrize("aborted", [True, False])
def test_a_frozen_worker_charges_only_for_runs_that_are_still_its_own(tmp_path, tool, aborted):
    path = tmp_path / "runs.db"

    command = [sys.executable, "-c", WORKER, path, tool]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
        assert [worker.stdout.readline() for _ in range(10)] == ["entered\n"] * 10
        # With the lock in hand, the worker cannot be frozen while it holds it.
        lock = sqlite3.connect(path, isolation_level=None)
        lock.execute("BEGIN IMMEDIATE")
        worker.send_signal(signal.SIGSTOP)
        try:
            time.sleep(1.2)
            lock.close()
            if aborted:
                trio.run(abort_all, path)
        finally:
            worker.send_signal(signal.SIGCONT)
        assert worker.stdout.read().count("charged") == (0 if aborted else 10)
    assert worker.returncode == 0


async def test_a_lone_worker_whose_loop_was_blocked_goes_on(store):
    async def block():
        time.sleep(0.3)  # noqa: ASYNC251
        await trio.lowlevel.checkpoint()
        assert await runner.recover() == []
        return "on"

    async with Runner(
        scripted(call("block"), "done", tools=[block]), store=store, lease=0.2
    ) as runner:
        record = await runner.run("go")
    assert [(each.status, each.attempts) for each in record.receipts] == [("completed", 1)]


@pytest.mark.slow
async def test_a_worker_that_wakes_and_cannot_ask_stops_its_tools(tmp_path):
    heard = []

    async def block():
        lock.execute("BEGIN IMMEDIATE")
        time.sleep(0.3)  # noqa: ASYNC251
        try:
            await trio.lowlevel.checkpoint()
        except trio.Cancelled:
            heard.append(current_stop_reason())
            raise

    store = SQLiteStore(tmp_path / "runs.db", timeout=0.1)
    async with Runner(scripted(call("block"), tools=[block]), store=store, lease=0.2) as runner:
        lock = sqlite3.connect(store.path, isolation_level=None)
        with pytest.raises(StoreError):
            await runner.run("go")
        lock.close()
    assert [type(reason) for reason in heard] == [LeaseLost]


class CutOff(MemoryStore):
    """A shared store that can be cut off. A write then waits for long before it fails."""

    _is_shared, is_cut, frozen_for = True, False, 0.0

    def __init__(self):
        super().__init__()
        self._wall_clock = lambda: trio.current_time() + self.frozen_for

    async def _transact(self, job, *, write):
        if self.is_cut:
            with trio.CancelScope(shield=write):
                await trio.sleep(60)
            if self.is_cut:
                raise StoreError("it is cut off")
        return await super()._transact(job, write=write)

    def _write_blocking(self, job, seconds):
        raise StoreError("it is cut off")


async def test_a_worker_that_wakes_cut_off_stops_its_tools_before_a_rival_may_act(
    autojump_clock, gate, agent
):
    store = CutOff()
    async with Runner(agent, store=store, lease=30) as runner, runner.start("go"):
        await gate.entered()
        store.is_cut, store.frozen_for = True, 20
        await trio.sleep(40.1)
        heard, store.is_cut = list(gate.reasons), False
    assert [type(reason) for reason in heard] == [LeaseLost]
