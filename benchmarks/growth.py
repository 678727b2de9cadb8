"""What a unit of work costs at the usual size of a job, and at ten times it.

Prints a Markdown table. A ratio near 1 means that the cost grows no faster than the job.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import trio
from growth_cases import calls, chunks, compacted, effects, finished, look, parked, session, store
from growth_cases.meter import Meter
from growth_cases.postgres import scratch_database

BOTH = "memory", "SQLite"
POSTGRES = "PostgreSQL"


class Case(NamedTuple):
    measure: Callable
    # Ten times the usual size.
    size: int
    counts: str
    stores: tuple[str, ...] = BOTH


CASES = {
    "finished": Case(finished.measure, 100_000, "finished runs", ("SQLite",)),
    "parked": Case(parked.measure, 10_000, "parked runs"),
    "store": Case(store.measure, 100_000, "stored runs", (*BOTH, POSTGRES)),
    "long-run": Case(session.one_long_run, 10_000, "events in one run"),
    "turns": Case(session.many_turns, 10_000, "events in short turns"),
    "compacted": Case(compacted.measure, 5_000, "compacted turns", (*BOTH, POSTGRES)),
    "look": Case(look.measure, 5_000, "runs live elsewhere", ("SQLite", POSTGRES)),
    "calls": Case(calls.measure, 1_000, "calls in one message"),
    "effects": Case(effects.measure, 1_000, "effects", (*BOTH, POSTGRES)),
    "chunks": Case(chunks.measure, 100_000, "chunks", ("memory",)),
}


def measure_here(name, kind, size, url):
    # What a database server does is in no CPU time of ours.
    meter = Meter(wall=kind == POSTGRES)
    with tempfile.TemporaryDirectory() as folder:
        place = {"memory": None, "SQLite": Path(folder, "runs.db"), POSTGRES: url}[kind]
        trio.run(CASES[name].measure, meter, place, int(size))
    print(json.dumps(meter.rows))


def measure_apart(name, kind, size, server):
    words = [sys.executable, __file__, "--one", name, kind, str(size)]
    with scratch_database(server) if kind == POSTGRES else contextlib.nullcontext("") as url:
        # The URL may hold a password, which must not show in a list of processes.
        done = subprocess.run(words, input=url, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout)


def rows_of(name, kind, args):
    usual = round(CASES[name].size * args.scale / 10)
    samples = [
        [measure_apart(name, kind, size, args.postgres) for size in (usual, 10 * usual)]
        for _ in range(args.repeats)
    ]
    job, rows = f"{10 * usual:,} {CASES[name].counts}", []
    for what, (unit, _) in samples[0][0].items():
        small, large = (statistics.median(pair[n][what][1] for pair in samples) for n in (0, 1))
        ratio = f"{large / small:.1f}" if small > 0 else ""
        cells = job, kind, what, unit, show(small), show(large), ratio
        rows.append(f"| {' | '.join(cells)} |")
    return "\n".join(rows)


def show(number):
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--repeats", type=int, default=1, help="take the median of this many")
    parser.add_argument("--jobs", type=int, default=2, help="how many processes measure at once")
    parser.add_argument("--stores", nargs="+", choices=[*BOTH, POSTGRES])
    parser.add_argument(
        "--postgres", metavar="URL", help="a server on which to make and drop scratch databases"
    )
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        measure_here(*args.one, sys.stdin.read())
        return
    if unknown := [name for name in args.cases if name not in CASES]:
        parser.error(f"there is no case {unknown[0]}: choose from {', '.join(CASES)}")
    if args.scale < 0.02 or min(args.repeats, args.jobs) < 1:
        parser.error("--scale must be at least 0.02, and --repeats and --jobs at least 1")
    stores = args.stores or [*BOTH, *[POSTGRES] * bool(args.postgres)]
    if POSTGRES in stores and not args.postgres:
        parser.error("PostgreSQL needs a server: give --postgres URL")

    print("| Job | Store | What | Unit | At a tenth | At that size | Ratio |")
    print("|---|---|---|---|--:|--:|--:|")
    work = [(n, kind) for n in args.cases or CASES for kind in CASES[n].stores if kind in stores]
    with ThreadPoolExecutor(args.jobs) as pool:
        local = [each for each in work if each[1] != POSTGRES]
        for rows in pool.map(lambda each: rows_of(*each, args), local):
            print(rows, flush=True)
    # Alone, as these go by the clock.
    for name, kind in work:
        if kind == POSTGRES:
            print(rows_of(name, kind, args))


if __name__ == "__main__":
    main()
