"""Real workers on one store, under random signals, or under outages, freezes and clock steps.

    python tests/support/soak/driver.py --kills 500 --seed 1
    python tests/support/soak/driver.py --troubles 16 --store postgres

With `--kills` they get SIGKILL, SIGTERM and SIGSTOP in quick succession. With `--troubles` nobody
dies, so the ledger must show that nothing was paid for twice.

The seed fixes the random choices but not the operating system's timing, so pass `--keep` to have
the ledger of a failure, and its SQLite file.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import multiprocessing
import os
import random
import re
import signal
import sys
import tempfile
import time
from pathlib import Path

import attrs
import trio

from tests.support.soak.payments import check_payments, displaced_owners
from tests.support.soak.sites import SITES
from tests.support.soak.worker import (
    UNDER_KILLS,
    UNDER_TROUBLES,
    Ledger,
    Worker,
    content,
    noting_logs,
    work,
)
from trioagent import Runner, ToolResult
from trioagent.testing import audit

WORKERS = 3
SIGNALS = {signal.SIGKILL: 7, signal.SIGTERM: 1, signal.SIGSTOP: 2}
# Seconds that a worker may take to drain, and the last worker to finish what is left.
PATIENCE = 60
# What the runtime rightly logs after deaths and freezes, and what only while its store is away.
LOGGED_OF_SIGNALS = "has gone down with|with no progress"
LOGGED_OF_TROUBLES = "is kept in memory|no longer owned here|cannot keep up|stood still"
# The driver has threads, so the workers are forked from a process that has none.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["tests.support.soak.preload"])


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


def soak(kills=0, seed=0, folder=None, *, troubles=0, store="sqlite"):
    """Soak until `kills` workers have been killed, or for so many `troubles`. Return a `Report`."""
    with contextlib.ExitStack() as stack:
        folder = Path(folder or stack.enter_context(tempfile.TemporaryDirectory()))
        began, report = time.monotonic(), Report()
        site, ledger = SITES[store](folder, stack), Ledger(folder / "ledger")
        pace = UNDER_TROUBLES if troubles else UNDER_KILLS
        with (
            ledger.through_a_pipe() as piped,
            contextlib.closing(_Fleet(site, piped, pace, seed, report)) as fleet,
        ):
            if troubles:
                fleet.trouble(troubles, ledger)
            else:
                fleet.harass(kills, deadline=began + PATIENCE + kills)
            fleet.drain()
        with noting_logs(ledger):
            trio.run(_finish_all, Worker(site.make_store(), ledger, "last", pace), report)
        lines, stored = ledger.read(), trio.run(read_store, site.make_store())
        report.violations += check(lines, stored, troubled=bool(troubles))
        report.violations += map(str, trio.run(audit, site.make_store()))
        if troubles:
            woken = [each for each in displaced_owners(lines).values() if each]
            report.counts["owners that woke to find their run taken"] = len(woken)
        report.counts.update(_count(lines, stored), seconds=round(time.monotonic() - began))
    return report


class _Fleet:
    def __init__(self, site, ledger, pace, seed, report):
        self._site, self._ledger, self._pace, self._report = site, ledger, pace, report
        self._random = random.Random(seed)
        self._started = 0
        self._awake = []
        self._frozen = {}  # To when each is continued.
        self._draining = []
        report.counts.update(dict.fromkeys((each.name for each in SIGNALS), 0))

    def trouble(self, count, ledger):
        """Cause the site's troubles in turn. As each ends, a new worker replaces an old one."""
        site, offsets = self._site, collections.Counter()

        def outage(name):
            with site.outages[name]([process.pid for process in self._awake]):
                time.sleep(1.25 * self._pace.lease)

        def freeze(name):
            self._hit(self._awake.pop(self._random.randrange(WORKERS)), signal.SIGSTOP)
            time.sleep(1.75 * self._pace.lease)
            self._thaw(float("inf"))

        def step(name, seconds):
            offsets[name] += seconds
            site.clocks[name](offsets[name])

        troubles = [(name, "outages", outage) for name in site.outages]
        troubles += [("a worker", "freezes", freeze)]
        for seconds, way in (60, "steps forward"), (-60, "steps back"):
            troubles += [
                (name, way, functools.partial(step, seconds=seconds)) for name in site.clocks
            ]
        for _ in range(WORKERS):
            self._fork()
        for name, kind, cause in itertools.islice(itertools.cycle(troubles), count):
            self._wait_until_at_work(ledger)
            time.sleep(self._random.uniform(0, self._pace.tool_seconds))
            self._ledger.note("trouble", text=f"{kind} ({name})")
            cause(name)
            self._report.counts[f"{kind} ({name})"] += 1
            self._fork()
            # The newcomer has had its chance to take a run too early once it has waited so long.
            time.sleep(self._pace.lease / 3)
            self._wait_until_at_work(ledger)
            self._hit(self._awake.pop(0), signal.SIGTERM)
            for process in list(self._draining):
                self._reap_drained(process)
        site.set_wall_clock(0)  # The last worker has the true time.

    def _wait_until_at_work(self, ledger):
        """Wait until each worker has entered a tool anew."""
        since, deadline = len(ledger.read()), time.monotonic() + PATIENCE
        while idle := {process.pid for process in self._awake if process.is_alive()} - {
            line["pid"] for line in ledger.read(since) if line["kind"] == "enter"
        }:
            if time.monotonic() > deadline:
                self._report.violations.append(f"the workers {idle} never got back to work")
                break
            time.sleep(0.1)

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

    def drain(self):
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
        site, seed = self._site, self._random.random()
        args = site.make_store, site.wall_clock, self._ledger, self._started, self._pace, seed
        process = PROCESSES.Process(target=work, args=args)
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
            self._ledger.note("frozen", worker=process.pid)
            self._frozen[process] = time.monotonic() + self._pace.lease * self._random.uniform(
                1.5, 3
            )
        self._report.counts[which.name] += 1

    def _thaw(self, now):
        for process in [each for each, until in self._frozen.items() if until <= now]:
            self._ledger.note("thawed", worker=process.pid)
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
            # PostgreSQL cannot tell that a worker was killed, until its lease has lapsed. If that
            # happens just after `recover` has looked, the runs read as detached, not as running.
            while await runner.recover() or await _has_runs_to_recover(runner):  # noqa: ASYNC110
                await trio.sleep(0.05)
            # `recover` rightly gives up on a run whose workers were hit three times in a row.
            failed = [r for r in await runner.runs(status="failed") if "no progress" in r.error]
            report.counts["runs that recover gave up on, resumed at the end"] = len(failed)
            for record in failed:
                async with runner.resume(record.id) as run:
                    await run.wait()


async def _has_runs_to_recover(runner):
    roots = [record for record in await runner.runs(limit=None) if record.parent_id is None]
    return any(record.status in ("running", "detached") for record in roots)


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


def check(lines, stored, *, troubled=False):
    """Return what is wrong between the ledger's lines and the store."""
    found = [*_check_ledger(lines, stored), *_check_runs(lines, stored)]
    for line in lines:
        expected = LOGGED_OF_TROUBLES if troubled else LOGGED_OF_SIGNALS
        if line["kind"] == "warning" and not re.search(expected, line["text"]):
            found.append(f"a worker logged: {line['text']}")
        elif line["kind"] == "store error" and not troubled:
            found.append(f"a worker's store failed: {line['text']}")
    return found + (check_payments(lines, stored) if troubled else [])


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
        "runs kept in memory": sum("is kept in memory" in line.get("text", "") for line in lines),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--kills", type=int, default=500)
    length.add_argument("--troubles", type=int, default=0)
    parser.add_argument("--store", choices=SITES, default="sqlite")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a new folder for the store and the ledger")
    options = parser.parse_args()
    if options.kills < 1 or options.troubles < 0:
        parser.error("--kills and --troubles must be at least 1")
    if options.keep is not None:
        if options.keep.exists():
            parser.error(f"{options.keep} exists: name a new folder")
        options.keep.mkdir(parents=True)
    report = soak(
        options.kills, options.seed, options.keep, troubles=options.troubles, store=options.store
    )
    print(report)
    return 1 if report.violations else 0


if __name__ == "__main__":
    sys.exit(main())
