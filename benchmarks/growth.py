"""What a unit of work costs at the usual size of a job, and at ten times it.

Prints a Markdown table. A ratio near 1 means that the cost grows no faster than the job.
"""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import trio
from growth_cases import calls, chunks, finished, parked, session, store
from growth_cases.meter import Meter

BOTH = "memory", "SQLite"


class Case(NamedTuple):
    measure: Callable
    # Ten times the usual size.
    size: int
    counts: str
    stores: tuple[str, ...] = BOTH


CASES = {
    "parked": Case(parked.measure, 10_000, "parked runs"),
    "store": Case(store.measure, 100_000, "stored runs", (*BOTH, "PostgreSQL")),
    "long-run": Case(session.one_long_run, 10_000, "events in one run"),
    "turns": Case(session.many_turns, 10_000, "events in short turns"),
    "calls": Case(calls.measure, 1_000, "calls in one message"),
    "chunks": Case(chunks.measure, 100_000, "chunks", ("memory",)),
    "finished": Case(finished.measure, 100_000, "finished runs", ("SQLite",)),
}


def measure_here(name, kind, size, url):
    # What a database server does is in no CPU time of ours.
    meter = Meter(wall=kind == "PostgreSQL")
    with tempfile.TemporaryDirectory() as folder:
        place = {"memory": None, "SQLite": Path(folder, "runs.db"), "PostgreSQL": url}[kind]
        trio.run(CASES[name].measure, meter, place, int(size))
    print(json.dumps(meter.rows))


def measure_apart(name, kind, size, url):
    words = [sys.executable, __file__, "--one", name, kind, str(size)]
    # The URL may hold a password, which must not show in a list of processes.
    done = subprocess.run(words, input=url or "", stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout)


def on_postgres(measure, url):
    """Measure in a database of its own on that server, and drop it."""
    from growth_cases.postgres import scratch_database

    with scratch_database(url) as scratch:
        return measure(scratch)


def rows_of(name, kind, sizes, args):
    samples = {size: [] for size in sizes}
    for _ in range(args.repeats):
        for size, found in samples.items():
            measure = functools.partial(measure_apart, name, kind, size)
            found.append(on_postgres(measure, args.postgres) if kind not in BOTH else measure(None))
    for what, (unit, _) in samples[sizes[0]][0].items():
        usual, large = (statistics.median(each[what][1] for each in samples[s]) for s in sizes)
        ratio = f"{large / usual:.1f}" if usual > 0 else ""
        job = f"{sizes[1]:,} {CASES[name].counts}"
        yield f"| {job} | {kind} | {what} | {unit} | {show(usual)} | {show(large)} | {ratio} |"


def show(number):
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--repeats", type=int, default=1, help="take the median of this many")
    parser.add_argument("--stores", nargs="+", choices=[*BOTH, "PostgreSQL"])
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
    if args.scale < 0.1 or args.repeats < 1:
        parser.error("--scale must be at least 0.1, and --repeats at least 1")
    stores = args.stores or [*BOTH, *["PostgreSQL"] * bool(args.postgres)]
    if "PostgreSQL" in stores and not args.postgres:
        parser.error("PostgreSQL needs a server: give --postgres URL")

    print("| Job | Store | What | Unit | At a tenth | At that size | Ratio |")
    print("|---|---|---|---|--:|--:|--:|")
    for name in args.cases or CASES:
        usual = round(CASES[name].size * args.scale / 10)
        for kind in CASES[name].stores:
            if kind in stores:
                print(*rows_of(name, kind, (usual, 10 * usual), args), sep="\n", flush=True)


if __name__ == "__main__":
    main()
