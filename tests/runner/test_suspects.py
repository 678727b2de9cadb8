"""A run that kills its workers fails, and the runs beside it do not."""

import contextlib
import subprocess
import sys

import pytest
import trio
import trio.testing

from tests.support.basics import Gate, last_error, scripted
from trioagent import MemoryStore, Runner, StoreError
from trioagent.testing import call

WORKER = """
import logging, os, sys, trio
from trioagent import Agent, Runner, ToolContext
from trioagent.testing import ScriptedModel, call

path, order, healthy_seconds, culprit_seconds = sys.argv[1], sys.argv[2], *map(float, sys.argv[3:])
entered = []

async def work(ctx: ToolContext):
    entered.append(ctx.run_id)
    if ctx.run_id != "culprit":
        return await trio.sleep(healthy_seconds if ctx.attempt > 2 else 60)
    # In its first two lives it takes all the others down with it.
    while ctx.attempt <= 2 and len(entered) < 6:
        await trio.sleep(0.01)
    await trio.sleep(culprit_seconds)
    os._exit(9)

async def main():
    agent = Agent("agent", model=ScriptedModel([call("work"), "done"]), tools=[work])
    async with Runner(agent, store=path) as runner:
        if await runner.runs():
            return await runner.recover()
        ids = [f"healthy{n}" for n in range(5)]
        ids.insert(0 if order == "first" else 5, "culprit")
        async with trio.open_nursery() as nursery:
            for run_id in ids:
                nursery.start_soon(lambda run_id=run_id: runner.run("go", run_id=run_id))
                while run_id not in entered:
                    await trio.sleep(0.01)

logging.basicConfig(level=logging.ERROR)
trio.run(main)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("order", "healthy", "culprit"), [("first", 0.1, 0), ("last", 8, 0), ("last", 0.1, 1.5)]
)
def test_only_the_culprit_fails_and_that_is_logged(tmp_path, order, healthy, culprit):
    path = tmp_path / "runs.db"
    command = [sys.executable, "-c", WORKER, path, order, str(healthy), str(culprit)]
    lives = [subprocess.run(command, capture_output=True, text=True) for _ in range(5)]
    assert [life.returncode for life in lives] == [9, 9, 9, 9, 0], lives[-1].stderr

    async def statuses():
        async with Runner(None, store=path) as runner:
            return {record.id: record.status for record in await runner.runs()}

    assert trio.run(statuses) == {"culprit": "failed"} | {
        f"healthy{n}": "completed" for n in range(5)
    }
    assert "run culprit has failed, because it was recovered 3 times" in lives[-1].stderr


OTHER_CULPRITS = """
import os, sys, trio
from trioagent import Abort, Agent, Runner, ToolContext, tool
from trioagent.testing import ScriptedModel, call

path, how = sys.argv[1:]

async def work(ctx: ToolContext):
    await trio.sleep(0.1 if ctx.attempt > 2 else 60)

async def kill(*_):
    await trio.sleep(0.5)
    os._exit(9)

async def poison():
    await kill()

def reply(request):
    if request.messages[0].text == "the model calls it again":
        return call("poison")
    return "done" if request.step else call("work")

async def main():
    agent = Agent("agent", model=ScriptedModel(reply), tools=[work, tool(poison, replay=False)])
    async with Runner(agent, store=path, on_abort=kill) as runner:
        if await runner.runs():
            return await runner.recover()
        async with runner.start("go", run_id="one"), runner.start("go", run_id="two"):
            async with runner.start(how, run_id="culprit") as run:
                if how == "its abort handler":
                    run.stop(Abort())
                await run.wait()

trio.run(main)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "ending"),
    [("the model calls it again", ("failed", None)), ("its abort handler", ("aborted", "failed"))],
)
def test_a_culprit_is_found_however_it_comes_to_kill(tmp_path, how, ending):
    command = [sys.executable, "-c", OTHER_CULPRITS, tmp_path / "runs.db", how]
    assert [subprocess.run(command).returncode for _ in range(5)] == [9, 9, 9, 9, 0]

    async def endings():
        async with Runner(None, store=tmp_path / "runs.db") as runner:
            return [(record.status, record.abort_handler) for record in await runner.runs()]

    assert trio.run(endings) == [("completed", None), ("completed", None), ending]


async def test_a_run_that_gets_on_between_deaths_never_fails(monkeypatch):
    """Each life stores a reply and a result, and loses two calls that must not be repeated."""
    store, once = MemoryStore(), Gate("once", replay=False)

    async def dead(job, *, write):
        raise last_error("dead")

    async def quick():
        pass

    async def work(runner):
        with contextlib.suppress(StoreError):
            await (runner.recover() if await runner.runs() else runner.run("go"))

    agent = scripted([call("quick"), call("once"), call("once")], tools=[quick, once.tool])
    for life in range(1, 7):
        with monkeypatch.context() as patch:
            async with Runner(agent, store=store) as runner, trio.open_nursery() as nursery:
                nursery.start_soon(work, runner)
                await trio.testing.wait_all_tasks_blocked()
                assert len(once.attempts) == 2 * life
                patch.setattr(store, "_transact", dead)
                await runner.drain()
