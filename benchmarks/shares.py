"""Where trioagent's time goes in the rows of `speed.py`, by sampling. Prints Markdown tables."""

import collections
import contextlib
import itertools
import linecache
import multiprocessing
import re
import signal
import statistics
import subprocess
import sys
import threading

from runtimes import _measures, _on_trio, _server, ours
from runtimes._script import Script

INTERVAL = 0.001
# By file. Code that matches none, such as `json`, counts for its caller.
LAYERS = {
    "JSON of events and rows": r"trioagent/records/_codec",
    "`records`": r"trioagent/records/",
    "`agents` and `tools`": r"trioagent/(agents|tools)/|/pydantic/",
    "`transactions`": r"trioagent/transactions/",
    "`engine`": r"trioagent/engine/",
    "`runner`": r"trioagent/runner/",
    "`stopping`": r"trioagent/stopping/",
    "`stores`, with SQL": r"trioagent/stores/",
    "`models`": r"trioagent/models/",
    "httpx2": r"/(httpx2|httpcore2?|h11)/",
    "Trio": r"/(trio|outcome)/",
    "The benchmark": r"benchmarks/",
}
COMMIT = "Waiting for a synced commit"

# What a fresh process does, step by step, on its way through a first run.
STEPS = {
    "Python's start": "",
    "Importing Trio": "import trio",
    "Importing trioagent": "from trioagent import Agent, Runner",
    "The first tool's schema, which loads pydantic": """
from trioagent.testing import ScriptedModel, call
async def echo(n: int): return n
agent = Agent("bench", model=ScriptedModel([call("echo", n=1), "done"]), tools=[echo])
""",
    "The run": """
async def main():
    async with Runner(agent) as runner:
        assert (await runner.run("go")).text == "done"
trio.run(main)
""",
}


def layer_of(frame):
    while frame is not None:
        for layer, pattern in LAYERS.items():
            if re.search(pattern, frame.f_code.co_filename):
                return layer
        frame = frame.f_back
    return None


def layer_of_the_store():
    """Return what the store's thread is doing while Trio waits, or None if there is no store."""
    for thread in threading.enumerate():
        if thread.name.startswith("trioagent") and (top := sys._current_frames().get(thread.ident)):
            line = linecache.getline(top.f_code.co_filename, top.f_lineno)
            return COMMIT if '"COMMIT"' in line else layer_of(top)
    return None


@contextlib.contextmanager
def sampling():
    def sample(number, frame):
        waits = frame.f_code.co_name == "get_events"
        counts[layer_of_the_store() if waits else layer_of(frame)] += 1
        signal.setitimer(signal.ITIMER_REAL, INTERVAL)

    counts = collections.Counter()
    signal.signal(signal.SIGALRM, sample)
    signal.setitimer(signal.ITIMER_REAL, INTERVAL)
    try:
        yield counts
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        del counts[None]


async def shares(job, *args):
    await job(ours, Script(_on_trio), *args)  # Imports all that it needs.
    with sampling() as counts:
        while counts.total() < 3 / INTERVAL:
            await job(ours, Script(_on_trio), *args)
    return {layer: count / counts.total() for layer, count in counts.items()}


def column(job):
    return _on_trio.run(shares, *job)


def first_run():
    """Return the share of the CPU time that each of `STEPS` takes."""
    steps = "".join(f"{step}\nprint(time.process_time())\n" for step in STEPS.values())
    printed = subprocess.check_output([sys.executable, "-c", f"import time\n{steps}"])
    ends = list(map(float, printed.split()))
    return [(end - start) / ends[-1] for start, end in itertools.pairwise([0, *ends])]


def main():
    # The samples are taken in another process than the server's.
    with _server.serving() as url, multiprocessing.get_context("spawn").Pool(1) as pool:
        jobs = {
            "A round in memory": (_measures.rounds, "memory", 1, 4000),
            "On SQLite": (_measures.rounds, "sqlite", 1, 1000),
            "100 runs on one file": (_measures.rounds, "sqlite", 100, 10),
            "A chunk at full speed": (_measures.chunks, 20_000, 0, url),
        }
        columns = pool.map(column, jobs.values())
    print(f"| Share of the time, % | {' | '.join(jobs)} |\n|---|{'--:|' * len(jobs)}")
    for layer in [*LAYERS, COMMIT]:
        cells = [f"{100 * each[layer]:.0f}" if layer in each else "" for each in columns]
        print(f"| {layer} | {' | '.join(cells)} |")
    print("\n| Through a first run | Share of the CPU time, % |\n|---|--:|")
    for step, *samples in zip(STEPS, *(first_run() for _ in range(7)), strict=True):
        print(f"| {step} | {100 * statistics.median(samples):.0f} |")


if __name__ == "__main__":
    main()
