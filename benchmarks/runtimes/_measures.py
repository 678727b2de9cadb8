"""The work that is measured. Each function checks its runs, and returns its figures by name."""

import contextlib
import gc
import inspect
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from . import NoFigure, _disk, _server
from ._script import ANSWER, result_of

WARM_UP_RUNS, WARM_UP_ROUNDS, WARM_UP_CHUNKS = 3, 5, 50
SEAL = "Invocation was aborted"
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


async def abort(adapter, script, times):
    """Time from the abort of a parked run until it returns, with its call's seal committed."""
    samples = []
    async with _warm_agent(adapter, script, "sqlite") as (run, path):
        own_abort = "on_start" in inspect.signature(run).parameters
        for number in range(times):
            aborts, tool = [], _Parking(script.loop)
            script.in_tool = tool.park
            async with script.loop.open_tasks() as start:
                cancel = start(run, f"abort-{number}", *[aborts.append] * own_abort)
                await tool.settled()
                before = _disk.committed(path)
                began = time.perf_counter()
                (aborts[0] if own_abort else cancel)()
            samples.append(time.perf_counter() - began)
            after = _disk.committed(path)
            assert tool.left > began
            if after.count(SEAL) == before.count(SEAL):
                assert not own_abort, "the abort returned before its seal was committed"
                await script.loop.sleep(SETTLE)
                wrote = _disk.committed(path) != before
                raise NoFigure("writes, but no seal" if wrote else "writes nothing")
    return {"seconds": statistics.median(samples)}


async def cancel(adapter, script, times):
    """Time from a cancel of the task that awaits a run until its parked tool wakes."""

    async def run_into(park, number):
        script.in_tool = park
        await run(f"cancel-{number}")

    async with _warm_agent(adapter, script, "memory") as (run, _):
        return await _cancels(script.loop, run_into, times)


async def bare_cancel(adapter, script, times):
    """Time the same with no runtime between: the event loop's own share."""
    return await _cancels(script.loop, lambda park, number: park(number), times)


async def chunks(adapter, script, count, gap, url):
    async with adapter.open_stream(url) as stream:
        for _ in range(WARM_UP_RUNS):
            await stream(_server.ask_for(WARM_UP_CHUNKS, 0))
        gc.collect()
        began = time.process_time()
        pieces = await stream(_server.ask_for(count, gap))
        cpu = time.process_time() - began
    assert "".join(pieces) == "".join(_server.words(count))
    return {"cpu": cpu / count, "pieces": sum(map(bool, pieces))}


class _Parking:
    def __init__(self, loop):
        self._loop = loop
        self._entered = loop.Event()
        self.left = 0

    async def park(self, n):
        self._entered.set()
        try:
            await self._loop.Event().wait()
        finally:
            self.left = time.perf_counter()

    async def settled(self):
        await self._entered.wait()
        await self._loop.sleep(SETTLE)


async def _cancels(loop, run_into, times):
    samples = []
    for number in range(times):
        tool = _Parking(loop)
        async with loop.open_tasks() as start:
            cancel = start(run_into, tool.park, number)
            await tool.settled()
            began = time.perf_counter()
            cancel()
        if not tool.left:
            await loop.sleep(SETTLE)  # A run may return before its tool has woken.
        assert tool.left > began
        samples.append(tool.left - began)
    return {"seconds": statistics.median(samples)}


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
        opener = adapter.open_agent
        if store == "none":
            opener = getattr(adapter, "open_agent_with_no_store", opener)
        async with opener(script, path) as run:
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
