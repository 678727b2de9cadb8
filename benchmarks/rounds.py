"""The cost of a round (one model call, one tool), beside bare Trio. Prints a Markdown table."""

import argparse
import contextlib
import functools
import gc
import statistics
import tempfile
import time
from pathlib import Path

import floor
import trio

from trioagent import Agent, Runner
from trioagent.testing import ScriptedModel, call

# Whether on SQLite, how many runs side by side, and how many rounds each.
CASES = [
    *[(on_disk, 1, rounds) for on_disk in (False, True) for rounds in (10, 100, 1000, 4000)],
    (True, 100, 10),
]


@contextlib.asynccontextmanager
async def bare_trio(path, rounds):
    async with floor.open_log(path) as commit:
        yield functools.partial(floor.run, rounds, commit)


@contextlib.asynccontextmanager
async def trioagent(path, rounds):
    async def run():
        record = await runner.run("go")
        assert record.text == "done"
        return sum(receipt.status == "completed" for receipt in record.receipts)

    model = ScriptedModel(lambda ask: call("echo", n=ask.step) if ask.step < rounds else "done")
    agent = Agent("bench", model=model, tools=[floor.echo])
    async with Runner(agent, store=path, max_model_calls=rounds + 1) as runner:
        yield run


async def seconds_a_round(runtime, path, runs, rounds):
    async def checked():
        assert await run() == rounds

    async with runtime(path, rounds) as run:
        gc.collect()
        began = time.perf_counter()
        async with trio.open_nursery() as nursery:
            for _ in range(runs):
                nursery.start_soon(checked)
        return (time.perf_counter() - began) / (runs * rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    print("| Store | Runs | Rounds each | trioagent, ms a round | Bare Trio | Ratio |")
    print("|---|--:|--:|--:|--:|--:|")
    for on_disk, runs, rounds in CASES:
        samples = {trioagent: [], bare_trio: []}
        for _ in range(repeats):
            for runtime, times in samples.items():
                with tempfile.TemporaryDirectory() as folder:
                    path = Path(folder, "runs.db") if on_disk else None
                    times.append(1000 * trio.run(seconds_a_round, runtime, path, runs, rounds))
        ours, bare = map(statistics.median, samples.values())
        cells = [
            f"{statistics.median(t):.2f} ({min(t):.2f} to {max(t):.2f})" for t in samples.values()
        ]
        store = "SQLite" if on_disk else "memory"
        print(f"| {store} | {runs} | {rounds:,} | {' | '.join(cells)} | {ours / bare:.1f} |")


if __name__ == "__main__":
    main()
