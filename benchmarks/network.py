"""trioagent and DBOS on PostgreSQL across a network, which a delaying proxy stands for.

uv run --isolated --no-dev --group peers python -m benchmarks.network
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import time

import trio

from tests.support.servers.postgres import Cluster, sql
from tests.support.servers.slow_link import SlowLink
from trioagent import Abort, Runner

from .network_workers import AT_ONCE, LEASE
from .offline import OFFLINE

# How many seconds of each live run's lease have gone by, at most.
OLDEST = """
    SELECT count(*), date_part('epoch', now()) - min((data::json ->> 'seen_at')::float)
    FROM trioagent.runs WHERE status = 'running'"""


@contextlib.contextmanager
def database(cluster, delay):
    """Give a new database's own URL, and one that is `delay` seconds away."""
    url = cluster.new_database()
    with SlowLink(cluster.port, delay=delay) as link:
        yield url, link.reroute(url) if delay else url


@contextlib.contextmanager
def workers(count, module, *arguments, on_ready=lambda: None):
    """Start processes, wait until all are ready, and then let them begin."""
    command = [sys.executable, "-m", f"benchmarks.network_workers.{module}", *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        processes = []
        for _ in range(count):
            process = subprocess.Popen(command, env=os.environ | OFFLINE, **pipes)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        for process in processes:
            answer_of(process)
        on_ready()
        for process in processes:
            print(file=process.stdin, flush=True)
        yield processes


def answer_of(process):
    return json.loads(process.stdout.readline() or sys.exit("a worker failed: see above"))


def rounds_a_second(cluster, delay, module, *, replicas=1, at_once=AT_ONCE, rounds=20):
    with (
        database(cluster, delay) as (_, url),
        workers(replicas, module, url, at_once, rounds) as started,
    ):
        slowest = max(seconds for seconds, _ in map(answer_of, started))
    return replicas * at_once * rounds / slowest


def median(options, *args, **kwargs):
    return statistics.median(rounds_a_second(*args, **kwargs) for _ in range(options.repeats))


def beside_dbos(cluster, options):
    print("| Round trip | trioagent | DBOS, threads | DBOS, asyncio | Ratio to the better |")
    print("|---|--:|--:|--:|--:|")
    for delay in 0, 0.002:
        modules = "rounds", "dbos_threads", "dbos_asyncio"
        ours, *theirs = figures = [median(options, cluster, delay, each) for each in modules]
        cells = " | ".join(f"{figure:,.0f}" for figure in figures)
        name = f"{delay * 1000:g} ms" if delay else "Loopback"
        print(f"| {name} | {cells} | {ours / max(theirs):.1f} |")


def cpu_of_a_step(cluster, module, at_once, steps):
    """Return the microseconds of CPU time that a step takes in the worker, and in the database."""

    def note():
        server.append(cluster.cpu_seconds())

    server, count = [], steps if module == "effects" else steps // 2  # DBOS takes two a round.
    with workers(1, module, cluster.new_database(), at_once, count, on_ready=note) as [process]:
        _, seconds = answer_of(process)
        note()
    return [1e6 * each / (at_once * steps) for each in (seconds, server[1] - server[0])]


def effects(cluster, options):
    print("| Runs at once | CPU of | An effect | DBOS, threads | DBOS, asyncio | Ratio |")
    print("|---|---|--:|--:|--:|--:|")
    for at_once, steps in (1, 400), (10, 100), (AT_ONCE, 20):
        samples = {module: [] for module in ("effects", "dbos_threads", "dbos_asyncio")}
        for _ in range(options.repeats):  # They take turns, as the machine's speed drifts.
            for module, taken in samples.items():
                taken.append(cpu_of_a_step(cluster, module, at_once, steps))
        for name, part in ("The worker", lambda pair: pair[0]), ("With the database", sum):
            ours, *theirs = row = [statistics.median(map(part, each)) for each in samples.values()]
            cells = " | ".join(f"{figure:,.0f}" for figure in row)
            print(f"| {at_once} | {name} | {cells} | {ours / min(theirs):.2f} |", flush=True)


def replicas(cluster, options):
    print("| Runs at once on each replica | One replica | Three |\n|---|--:|--:|")
    for at_once, rounds in (1, 200), (AT_ONCE, 20):
        one, three = (
            median(options, cluster, 0.002, "rounds", replicas=n, at_once=at_once, rounds=rounds)
            for n in (1, 3)
        )
        print(f"| {at_once} | {one:,.0f} | {three:,.0f} |")


def live_runs(cluster, options):
    async def watch(url, far, run_ids):
        async def stop_some():
            async with Runner(None, store=far) as runner:
                for run_id in random.sample(run_ids, 30):
                    await trio.sleep(random.uniform(0, LEASE / 10))
                    began = time.monotonic()
                    assert (await runner.stop(run_id, Abort())).status == "aborted"
                    stops.append(time.monotonic() - began)
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(stop_some)
            while True:
                [(count, age)] = await trio.to_thread.run_sync(sql, url, OLDEST)
                assert count >= len(run_ids) - 30
                ages.append(age)
                await trio.sleep(0.5)

    ages, stops, each = [], [], -(-options.runs // 3)
    with database(cluster, 0.02) as (url, far), workers(3, "parked", far, each) as processes:
        began = time.monotonic()
        run_ids = [run_id for process in processes for run_id in answer_of(process)]
        print(f"{len(run_ids):,} runs were in their tools after {time.monotonic() - began:.1f} s.")
        trio.run(watch, url, far, run_ids)
        for process in processes:
            print(file=process.stdin, flush=True)
        entries = sum(map(answer_of, processes))
    print(f"Tools that were entered again: {entries - len(run_ids)}.")
    print(f"The oldest lease seen was {max(ages):.1f} s old, of {LEASE}.")
    print(f"A stop took {statistics.median(stops):.2f} s, and at worst {max(stops):.2f} s.")


if __name__ == "__main__":
    cases = {case.__name__: case for case in (beside_dbos, effects, replicas, live_runs)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases)}; by default all")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--runs", type=int, default=5000, help="for live_runs")
    options = parser.parse_args()
    with Cluster(max_connections=200) as cluster:
        for name in options.cases or cases:
            cases[name](cluster, options)
            print()
