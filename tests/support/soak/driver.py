"""Real workers on one SQLite file, under random SIGKILL, SIGTERM and SIGSTOP.

    python tests/support/soak/driver.py --kills 500 --seed 1

The seed fixes the random choices but not the operating system's timing, so pass `--keep` to have
the store and the ledger of a failure.
"""

import argparse
import collections
import contextlib
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import attrs
import trio

from tests.support.soak.worker import LEASE, Ledger, Worker, content, make_agent
from trioagent import Runner, SQLiteStore, ToolResult
from trioagent.testing import audit

WORKERS = 3
SIGNALS = {signal.SIGKILL: 7, signal.SIGTERM: 1, signal.SIGSTOP: 2}
# Seconds that a worker may take to drain, and the last worker to finish what is left.
PATIENCE = 60


@attrs.define
class Report:
    counts: collections.Counter = attrs.Factory(collections.Counter)
    violations: list[str] = attrs.Factory(list)

    def __str__(self):
        counts = {**self.counts, "violations": len(self.violations)}
        return "\n".join([*(f"{name}: {n}" for name, n in counts.items()), *self.violations])


@attrs.define
class Stored:
    """What the store holds at the end. `states` has the session state of each root run."""

    records: list
    results: dict[str, ToolResult]
    states: dict[str, dict]


def soak(kills, seed=0, folder=None):
    """Soak until `kills` workers have been killed, and return a `Report`.

    It forks, so call it with no other thread, Trio loop or open store in the process.
    """
    with contextlib.ExitStack() as stack:
        folder = Path(folder or stack.enter_context(tempfile.TemporaryDirectory()))
        began, report = time.monotonic(), Report()
        store, ledger = SQLiteStore(folder / "runs.db"), Ledger(folder / "ledger")
        agent = make_agent(ledger)
        with contextlib.closing(_Fleet(agent, store, ledger, seed, report)) as fleet:
            fleet.harass(kills, deadline=began + PATIENCE + kills)
        trio.run(_finish_all, Worker(agent, store, ledger, "last"), report)
        lines, stored = ledger.read(), trio.run(read_store, store)
        report.violations += [*check(lines, stored), *map(str, trio.run(audit, store))]
        report.counts.update(_count(lines, stored), seconds=round(time.monotonic() - began))
    return report


class _Fleet:
    def __init__(self, agent, store, ledger, seed, report):
        self._setup, self._ledger, self._report = (agent, store, ledger), ledger, report
        self._random = random.Random(seed)
        self._started = 0
        self._awake = []
        self._frozen = {}  # To when each is continued.
        self._draining = []
        report.counts.update(dict.fromkeys((each.name for each in SIGNALS), 0))

    def harass(self, kills, deadline):
        while self._report.counts["SIGKILL"] < kills:
            if time.monotonic() > deadline:
                self._report.violations.append("the soak ran out of time")
                break
            while len(self._awake) + len(self._frozen) < WORKERS:
                self._fork()
            time.sleep(self._random.uniform(0.02, 0.3))
            if self._awake:
                [which] = self._random.choices(list(SIGNALS), list(SIGNALS.values()))
                self._hit(self._awake.pop(self._random.randrange(len(self._awake))), which)
            self._thaw(time.monotonic())
            for process in [each for each in self._draining if not each.is_alive()]:
                self._reap_drained(process)
        self._thaw(float("inf"))
        while self._awake:
            self._hit(self._awake.pop(), signal.SIGTERM)
        for process in list(self._draining):
            self._reap_drained(process)

    def close(self):
        for process in (*self._awake, *self._frozen, *self._draining):
            process.kill()
            process.join()

    def _fork(self):
        self._started += 1
        worker = Worker(*self._setup, name=self._started)
        process = multiprocessing.get_context("fork").Process(
            target=worker.main, args=(self._random.random(), os.getpid())
        )
        process.start()
        self._awake.append(process)

    def _hit(self, process, which):
        if not process.is_alive():
            self._died(process)
            return
        os.kill(process.pid, which)
        if which == signal.SIGKILL:
            process.join()
            self._ledger.note("killed", worker=process.pid)
        elif which == signal.SIGTERM:
            self._draining.append(process)
        else:
            self._frozen[process] = time.monotonic() + LEASE * self._random.uniform(1.5, 3)
        self._report.counts[which.name] += 1

    def _thaw(self, now):
        for process in [each for each, until in self._frozen.items() if until <= now]:
            if process.is_alive():
                os.kill(process.pid, signal.SIGCONT)
            del self._frozen[process]
            self._awake.append(process)

    def _reap_drained(self, process):
        process.join(PATIENCE)
        if process.is_alive():
            self._report.violations.append(f"worker {process.pid} did not drain")
            process.kill()
            process.join()
        elif process.exitcode == -signal.SIGTERM:
            # Right only if it was not yet listening, which the ledger knows.
            self._ledger.note("terminated", worker=process.pid)
        elif process.exitcode:
            self._died(process)
        self._draining.remove(process)

    def _died(self, process):
        self._report.violations.append(f"worker {process.pid} ended with {process.exitcode}")


async def _finish_all(worker, report):
    async with worker.runner as runner:
        with trio.move_on_after(PATIENCE):
            while await runner.recover():
                pass
            # `recover` rightly gives up on a run whose workers were hit three times in a row.
            failed = [r for r in await runner.runs(status="failed") if "no progress" in r.error]
            report.counts["runs that recover gave up on, resumed at the end"] = len(failed)
            for record in failed:
                async with runner.resume(record.id) as run:
                    await run.wait()


async def read_store(store):
    async with Runner(None, store=store, app="shop") as runner:
        stored = Stored(await runner.runs(limit=None), {}, {})
        for record in stored.records:
            async for event in runner.events(record.id, follow=False):
                if isinstance(event, ToolResult):
                    stored.results[event.call_id] = event
            if record.parent_id is None:
                stored.states[record.id] = (await runner.session(record.session_id)).state
    return stored


def check(lines, stored):
    """Return what is wrong between the ledger's lines and the store."""
    return [*_check_ledger(lines, stored), *_check_runs(lines, stored)]


def _check_ledger(lines, stored):
    """A worker that froze once its attempt was committed may wake, and enter the tool, after
    another has stored the result. That is no repeat: its claim came before the result, and its
    attempt has a number of its own, which the receipt had counted by then. Nothing else passes.
    """
    counted = {r.call_id: r.attempts for record in stored.records for r in record.receipts}
    first_seen, claimed, ready = {}, {}, set()
    entered = collections.defaultdict(dict)
    for position, line in enumerate(lines):
        match line:
            case {"kind": "claim", "owner": owner}:
                claimed[owner] = position
            case {"kind": "saw", "call": call, "result": seen}:
                first_seen.setdefault(call, position)
                if call not in stored.results:
                    yield f"the result of {call} was seen, and is lost"
                elif content(stored.results[call]) != seen:
                    yield f"the result of {call} was seen, and has changed"
            case {"kind": "enter", "call": call, "attempt": attempt, "owner": owner}:
                if line["tool"] == "charge" and entered[call]:
                    yield f"{call} has replay=False, and ran twice"
                if attempt in entered[call]:
                    yield f"attempt {attempt} of {call} was entered twice"
                if attempt > counted.get(call, 0):
                    yield f"attempt {attempt} of {call} was entered, and its receipt omits it"
                if claimed[owner] > first_seen.get(call, position):
                    yield f"{call} was entered by an owner that came after its result"
                entered[call][attempt] = owner
            case {"kind": "ready", "pid": pid}:
                ready.add(pid)
            case {"kind": "terminated", "worker": pid} if pid in ready:
                yield f"worker {pid} died of SIGTERM, and did not drain"
            case {"kind": "warning", "text": text}:
                yield f"a worker logged: {text}"

    for call, result in stored.results.items():
        if result.error_code is not None:
            if (result.name, result.error_code) != ("charge", "CALL_INTERRUPTED"):
                yield f"{call} ended with {result.error_code}: {result.value}"
        elif result.name != "clerk":
            last = counted[call]
            if result.value != {"attempt": last, "owner": entered[call].get(last)}:
                yield f"the result of {call} is not that of its last attempt"


def _check_runs(lines, stored):
    for line in lines:
        if line["kind"] == "begin" and line["run"] not in stored.states:
            yield f"{line['run']} was begun, and is lost"
    roots = {record.id: record.parent_id or record.id for record in stored.records}
    states = collections.defaultdict(dict)
    for call, result in stored.results.items():
        if result.error_code is None and result.name != "clerk":
            states[roots[result.run_id]][call] = result.value
    sizes = collections.Counter(roots.values())
    for record in stored.records:
        if record.status != "completed":
            yield f"{record.id} is {record.status}: {record.error or record.reason}"
    for run_id, state in stored.states.items():
        if state != states[run_id]:
            yield f"the state of {run_id} is not that of its results"
        if sizes[run_id] != 2:
            yield f"{run_id} has {sizes[run_id] - 1} children, and not one"


def _count(lines, stored):
    in_run, in_tool = collections.Counter(), collections.Counter()
    entries, seen = collections.Counter(), set()
    hit_run = hit_tool = late = 0
    for line in lines:
        kind, pid = line["kind"], line["pid"]
        in_run[pid] += (kind == "begin") - (kind == "end")
        in_tool[pid] += (kind == "enter") - (kind == "leave")
        if kind == "killed":
            tools, runs = in_tool.pop(line["worker"], 0), in_run.pop(line["worker"], 0)
            hit_run += bool(tools or runs)
            hit_tool += bool(tools)
        elif kind == "saw":
            seen.add(line["call"])
        elif kind == "enter":
            entries[line["call"]] += 1
            late += line["call"] in seen
    return {
        "kills of a worker with a live run": hit_run,
        "kills of a worker inside a tool": hit_tool,
        "runs, nested ones included": len(stored.records),
        "calls": len(stored.results),
        "results seen by a reader": len(seen),
        "replays": entries.total() - len(entries),
        "replay=False calls interrupted": sum(
            result.error_code == "CALL_INTERRUPTED" for result in stored.results.values()
        ),
        "committed attempts entered late by a stale owner": late,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a new folder for the store and the ledger")
    options = parser.parse_args()
    if options.kills < 1:
        parser.error("--kills must be at least 1")
    if options.keep is not None:
        if options.keep.exists():
            parser.error(f"{options.keep} exists: name a new folder")
        options.keep.mkdir(parents=True)
    report = soak(options.kills, options.seed, options.keep)
    print(report)
    return 1 if report.violations else 0


if __name__ == "__main__":
    sys.exit(main())
