"""The work that is measured. Each function checks its runs, and returns its figures by name."""

import contextlib
import gc
import os
import subprocess
import tempfile
import time
from pathlib import Path

from . import NoFigure, _disk
from ._script import ANSWER, result_of
from ._server import Plan

WARM_UP_RUNS, WARM_UP_ROUNDS = 3, 5
# Long enough for the writes and the tasks that trail a run's entry into its tool.
SETTLE = 0.02


async def rounds(adapter, script, store, runs, count):
    async with _warm_agent(adapter, script, store) as (run, path):
        before = path and _disk.size(path)
        gc.collect()
        began, cpu = time.perf_counter(), time.process_time()
        await _play(script, run, "timed", runs, count)
        seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
        grown = _disk.size(path) - before if path else 0
    done = runs * count
    return {
        "seconds": seconds / done,
        "cpu": cpu / done,
        "rate": done / seconds,
        "bytes": grown / done,
    }


async def parked(adapter, script, runs):
    all_in, release = script.loop.Event(), script.loop.Event()

    async def park(n):
        if script.calls == runs:
            all_in.set()
        await release.wait()

    async with _warm_agent(adapter, script, "memory") as (run, _):
        script.in_tool = park
        before = _resident()
        async with script.loop.open_tasks() as start:
            start(_play, script, run, "parked", runs, 1)
            await all_in.wait()
            await script.loop.sleep(SETTLE)
            grown = _resident() - before
            release.set()
    return {"bytes": grown / runs}


async def client_rounds(adapter, script, count, url):
    """Take the CPU time of a whole run through the runtime's HTTP client, for each round."""
    async with _warm_client(adapter, script, url) as stream:
        return {"cpu": await converse(script, stream, Plan(count)) / count}


async def long_history(adapter, script, bulk, count, url):
    """Fill the history with `bulk` results, and take the CPU time of a round after that."""
    marks = []

    async def mark(n):
        if n >= bulk:
            marks.append(time.process_time())
        await script.loop.pause()

    async with _warm_client(adapter, script, url) as stream:
        script.in_tool = mark
        await converse(script, stream, Plan(count + 1, bulk))
    return {"cpu": (marks[-1] - marks[0]) / count}


async def chunks(adapter, script, count, gap, url):
    async with _warm_client(adapter, script, url) as stream:
        return {"cpu": await converse(script, stream, Plan(0, words=count, gap=gap)) / count}


async def converse(script, stream, plan):
    """Play `plan` with the server, check the run, and return the CPU time that it took."""
    script.calls, script.size_of_result = 0, plan.size_of_result
    began = time.process_time()
    pieces = await stream(plan.prompt)
    cpu = time.process_time() - began
    calls = plan.bulk + plan.rounds
    assert script.calls == calls, f"{script.calls} tool calls, not {calls}"
    assert "".join(pieces).split() == plan.whole_text.split(), "the reader saw other text"
    return cpu


@contextlib.asynccontextmanager
async def _warm_client(adapter, script, url):
    async with adapter.open_client(script, url) as stream:
        await converse(script, stream, Plan(WARM_UP_ROUNDS))
        gc.collect()
        yield stream


async def _play(script, run, label, runs, count):
    texts = []

    async def one(name):
        texts.append(await run(name))

    script.rounds, script.calls = count, 0
    async with script.loop.open_tasks() as start:
        for number in range(runs):
            start(one, f"{label}-{number}")
    assert texts == [ANSWER] * runs
    assert script.calls == runs * count, f"{script.calls} tool calls, not {runs * count}"


@contextlib.asynccontextmanager
async def _warm_agent(adapter, script, store):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "runs.db") if store == "sqlite" else None
        if path:
            await _check_durability(adapter, script, Path(folder, "checked.db"))
        async with adapter.open_agent(script, path) as run:
            await _play(script, run, "warm", WARM_UP_RUNS, WARM_UP_ROUNDS)
            yield run, path


async def _check_durability(adapter, script, path):
    """Play an untimed run, to see that its rounds are committed as it goes, and synced."""
    seen = []

    async def look(n):
        seen.append(n == 0 or result_of(n - 1) in _disk.committed(path))

    usual, script.in_tool = script.in_tool, look
    with _disk.settings_of_writers() as settings:
        async with adapter.open_agent(script, path) as run:
            await _play(script, run, "checked", 1, WARM_UP_ROUNDS)
    script.in_tool = usual
    assert settings == {_disk.WAL_AND_FULL}, f"journal mode and synchronous are {settings}"
    assert result_of(WARM_UP_ROUNDS - 1) in _disk.committed(path)
    if not all(seen):
        raise NoFigure("does not commit each round")


def _resident():
    gc.collect()
    return 1024 * int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())]))
