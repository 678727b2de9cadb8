"""What a round with one plain tool costs now, and at an earlier revision of this repository.

uv run python -m benchmarks.revisions REVISION
"""

import argparse
import collections
import json
import math
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import trio

from trioagent import Agent, PostgresStore, Runner, SQLiteStore
from trioagent.testing import ScriptedModel, call

ROOT = Path(__file__).parents[1]
ROUNDS = 100


async def add(a: int, b: int) -> int:
    return a + b


async def cpu_of_rounds(store, rounds):
    model = ScriptedModel([*[call("add", a=1, b=2)] * rounds, "done"])
    async with Runner(Agent("adder", model=model, tools=[add]), store=store, lease=1e6) as runner:
        began = time.process_time()
        assert len((await runner.run("go")).receipts) == rounds
        return time.process_time() - began


def count_statements():
    """Return a counter of all statements from now on, by their first word."""
    from trioagent.stores.postgres._connection import Connection

    counts, connect, execute = collections.Counter(), sqlite3.connect, Connection.execute

    def note(text):
        counts[text.split()[0]] += 1

    def traced(*args, **options):
        (db := connect(*args, **options)).set_trace_callback(note)
        return db

    sqlite3.connect = traced
    Connection.execute = lambda db, text, *values: note(text) or execute(db, text, *values)
    return counts


def measure_here(store):
    # The looks for stops come by the clock, and not with the rounds.
    SQLiteStore._poll_interval = PostgresStore._poll_interval = math.inf
    # Other work on the machine only ever adds to a CPU time, so the least is the truest.
    seconds = min(trio.run(cpu_of_rounds, store, ROUNDS) for _ in range(5 if store else 25))
    counts, totals = count_statements(), []
    for rounds in 1, 1 + ROUNDS:
        counts.clear()
        trio.run(cpu_of_rounds, store, rounds)
        totals.append((counts.total(), counts["COMMIT"]))
    statements, commits = ((many - few) / ROUNDS for few, many in zip(*totals, strict=True))
    print(json.dumps([statements, commits, 1e6 * seconds / ROUNDS]))


def measure_apart(source, store):
    command = [sys.executable, __file__, "--one", str(store)]
    return json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": source}))


def compare(revision, repeats):
    from tests.support.servers.postgres import Cluster

    print("| Store | Statements: before, now | Commits | µs of CPU | Ratio: median (range) |")
    print("|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as earlier, Cluster() as cluster:
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", revision, "trioagent"])
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        for kind, new_store in {
            "Memory": lambda: "",
            "SQLite": lambda: Path(tempfile.mkdtemp(dir=earlier), "runs.db"),
            "PostgreSQL": cluster.new_database,
        }.items():
            # The two take turns, as the machine's speed drifts.
            pairs = [
                [measure_apart(source, new_store()) for source in (earlier, str(ROOT))]
                for _ in range(repeats)
            ]
            cells = [
                ", ".join(f"{statistics.median(p[side][n] for p in pairs):,.0f}" for side in (0, 1))
                for n in range(3)
            ]
            ratios = [now[2] / before[2] for before, now in pairs]
            spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"| {kind} | {' | '.join(cells)} | {spread} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("revision", help="as git names it")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--one", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:  # It is then given a store in the place of a revision.
        measure_here(options.revision or None)
    else:
        compare(options.revision, options.repeats)
