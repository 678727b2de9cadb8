"""What sleeping runs cost an idle worker, and how late three replicas wake them.

uv run python -m benchmarks.sleepers
"""

import argparse
import collections
import contextlib
import statistics
import tempfile
import time
from pathlib import Path

import trio

from tests.support.servers.postgres import Cluster
from trioagent import Runner

from .growth_cases.meter import side_by_side
from .network import answer_of, workers
from .network_workers.sleepers import agent

STORES = "SQLite", "PostgreSQL"
MONTH = 30 * 86400
# A shorter sleep would stay in place, and need no worker to wake it.
SHORTEST_SLEEP = 6


@contextlib.contextmanager
def new_store(kind):
    """Give the path or the URL of an empty store, and a function for its server's CPU seconds."""
    if kind == "SQLite":
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder, "runs.db"), lambda: 0.0
    else:
        with Cluster() as cluster:
            yield cluster.new_database(), cluster.cpu_seconds


def put_to_sleep(store, times):
    """Start a run for each of these times, and return by their ids when they are to wake."""
    due = {}

    async def main():
        async def start(number):
            record = await runner.run("go", state={"until": times[number]})
            assert record.status == "waiting", "the machine has slowed down: try again"
            due[record.id] = record.wakes_at.timestamp()

        async with Runner(agent, store=store) as runner:
            await side_by_side(start, len(times), 100)

    trio.run(main)
    return due


def results_of(processes):
    for process in processes:
        print(file=process.stdin, flush=True)
    return list(map(answer_of, processes))


def idle(options):
    """The two workers are measured at the same time, so the machine is the same for both."""
    print("| Store | Sleeping runs | The worker, ms of CPU a second | The database |")
    print("|---|--:|--:|--:|")
    for kind in options.stores:
        with contextlib.ExitStack() as stack:
            stores = {count: stack.enter_context(new_store(kind)) for count in (10, options.runs)}
            for count, (store, _) in stores.items():
                put_to_sleep(store, [time.time() + MONTH] * count)
            started = {
                count: (stack.enter_context(workers(1, "sleepers", store)), time.monotonic(), cpu())
                for count, (store, cpu) in stores.items()
            }
            time.sleep(options.seconds)
            for count, (processes, began, before) in started.items():
                [(ours, woken)], theirs = results_of(processes), stores[count][1]() - before
                assert not woken
                ours, theirs = (1000 * each / (time.monotonic() - began) for each in (ours, theirs))
                print(f"| {kind} | {count:,} | {ours:.1f} | {f'{theirs:.1f}' if theirs else ''} |")


def waking(options, *, at_once=False):
    print("| Store | Woken once | Seconds late: median | Worst | Shares | CPU, ms a run |")
    print("|---|--:|--:|--:|--:|--:|")
    count, span = options.runs, 0 if at_once else options.seconds
    for kind in options.stores:
        with new_store(kind) as (store, _), workers(3, "sleepers", store) as processes:
            # A sample tells how long it will take to start them all.
            began = time.time()
            put_to_sleep(store, [began + MONTH] * 500)
            first = time.time() + SHORTEST_SLEEP + 1.5 * (time.time() - began) * count / 500
            due = put_to_sleep(store, [first + span * n / count for n in range(count)])
            time.sleep(max(due.values()) - time.time())
            trio.run(_wait_until_completed, store, count)
            cpu, woken = zip(*results_of(processes), strict=True)
        late = [at - due[run_id] for each in woken for run_id, at in each]
        times = collections.Counter(run_id for each in woken for run_id, _ in each)
        assert min(late) >= 0, "a run woke early"
        once = sum(times[run_id] == 1 for run_id in due)
        shares = ", ".join(f"{len(each):,}" for each in woken)
        cells = f"{once:,} of {count:,} | {statistics.median(late):.2f} | {max(late):.2f}"
        print(f"| {kind} | {cells} | {shares} | {1000 * sum(cpu) / count:.1f} |", flush=True)


def at_once(options):
    waking(options, at_once=True)


async def _wait_until_completed(store, count):
    async with Runner(None, store=store) as runner:
        while True:
            await trio.sleep(3)
            # The sample's runs are the oldest, so any other that still waits would be the newest.
            [newest] = await runner.runs(status="waiting", newest_first=True, limit=1)
            if newest.wakes_at.timestamp() > time.time() + MONTH / 2:
                break
        await trio.sleep(3)
        assert len(await runner.runs(status="completed", limit=None)) == count


if __name__ == "__main__":
    cases = {case.__name__: case for case in (idle, waking, at_once)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases)}; by default all")
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=60, help="to idle, or to spread over")
    parser.add_argument("--stores", nargs="+", choices=STORES, default=STORES)
    options = parser.parse_args()
    if unknown := [name for name in options.cases if name not in cases]:
        parser.error(f"there is no case {unknown[0]}: choose from {', '.join(cases)}")
    for name in options.cases or cases:
        cases[name](options)
        print()
