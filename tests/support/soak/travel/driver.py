"""Real workers book trips with a service that does not deduplicate, under SIGKILLs and Aborts.

    python tests/support/soak/travel/driver.py --kills 300 --store postgres
    python tests/support/soak/travel/driver.py --kills 20 --without check

A trip is one tool with three effects. The service says when a request comes, so most kills are
aimed at the process that is waiting for it: inside an effect, a check or an undo. Two other
processes abort runs at random. At the end the service's books must agree with the store.

The seed fixes the random choices but not the operating system's timing, so pass `--keep` to have
the log of a failure, and its SQLite file.
"""

import argparse
import collections
import contextlib
import random
import re
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import trio

from tests.support.servers.bookings import BookingService
from tests.support.soak.driver import LOGGED_OF_SIGNALS, PATIENCE, PROCESSES, Report
from tests.support.soak.sites import SITES
from tests.support.soak.travel.agency import SAFEGUARDS, Setup, make_runner, play
from tests.support.soak.travel.books import check_books, outcome_of
from tests.support.soak.worker import Ledger, noting_logs
from trioagent.testing import audit

STAFF = *["worker"] * 4, "clerk", "clerk without effects"
INSIDE = {"make": "an effect", "find": "a check", "cancel": "an undo"}
# What the runtime rightly logs when a request is lost, a card is declined, or a lease lapses.
LOGGED = (
    f"{LOGGED_OF_SIGNALS}|has hung up|timed out after|TooSlowError|was declined|is left due"
    "|no longer owned here|stood still"
)


def soak(kills, seed=0, folder=None, *, store="sqlite", without=None):
    """Soak until `kills` processes have been killed, and return a `Report`."""
    with contextlib.ExitStack() as stack:
        folder = Path(folder or stack.enter_context(tempfile.TemporaryDirectory()))
        began, report = time.monotonic(), Report()
        site, ledger = SITES[store](folder, stack), Ledger(folder / "ledger")
        ledger.path.touch()
        with BookingService(seed) as service:
            setup = Setup(site.make_store, service.port, ledger, without)
            with contextlib.closing(_Staff(setup, service, seed, report)) as staff:
                for _ in range(kills):
                    staff.kill_one()
            service.calm_down()  # Each failure doubles the pause before an undo's next try.
            with noting_logs(ledger):
                records = trio.run(_finish_all, setup, report)
        report.violations += check_books(records, service.bookings)
        report.violations += map(str, trio.run(audit, site.make_store()))
        logged = (line["text"] for line in ledger.read() if line["kind"] == "warning")
        report.violations += [f"logged: {text}" for text in logged if not re.search(LOGGED, text)]
        report.counts.update(_count(records, service), seconds=round(time.monotonic() - began))
    return report


class _Staff:
    """The processes, each of which is replaced as soon as it has been killed."""

    def __init__(self, setup, service, seed, report):
        self._setup, self._service, self._report = setup, service, report
        self._random = random.Random(seed)
        self._at_work = {}
        report.counts.update({"SIGKILL": 0} | {f"kills inside {at}": 0 for at in INSIDE.values()})
        for role in STAFF:
            self._hire(role)

    def kill_one(self):
        # The pause lets runs get on, since `recover` gives up on those that never do.
        time.sleep(self._random.uniform(0.1, 0.5))
        aim = self._random.choice([*INSIDE, None])
        pid = aim and self._service.next_sender(aim, timeout=2)
        if pid not in self._at_work:
            pid = self._random.choice(list(self._at_work))
        # By then the request may be on its way, applied, or answered and not yet stored.
        time.sleep(self._random.uniform(0, 0.04))
        with self._service.paused() as under_way:
            role = self._kill(pid)
        actions = {request["action"] for request in under_way if request["pid"] == pid}
        self._report.counts.update(["SIGKILL", *(f"kills inside {INSIDE[a]}" for a in actions)])
        self._hire(role)

    def close(self):
        for pid in list(self._at_work):
            self._kill(pid)

    def _hire(self, role):
        process = PROCESSES.Process(target=play, args=(role, self._setup, self._random.random()))
        process.start()
        self._at_work[process.pid] = process, role

    def _kill(self, pid):
        process, role = self._at_work.pop(pid)
        if not process.is_alive():
            self._report.violations.append(f"a {role} ended by itself, with {process.exitcode}")
        process.kill()
        process.join()
        return role


async def _finish_all(setup, report):
    """Be the last worker until nothing is left to do, and return the records of all runs."""

    async def resume(run_id):
        async with runner.resume(run_id) as run:
            await run.wait()

    async def is_work_left():
        for status in "running", "detached", "stopping", "failed":
            if await runner.runs(status=status, limit=1):
                return True
        return bool(await runner.runs(undo_due=True))

    async def step_in(start_soon):
        """Do what an operator would, where the runtime rightly gives up or waits for long."""
        for record in await runner.runs(status="failed"):
            if "no progress" in record.error and record.id not in given_up:
                given_up.add(record.id)
                start_soon(resume, record.id)
        soon = datetime.now(UTC) + timedelta(seconds=10)
        for record in await runner.runs(undo_due=True):
            is_far = any(each.undo_at and each.undo_at > soon for each in record.effects)
            # The service may drop this try as it does any other, and it then needs another.
            tries = sum(each.undo_tries for each in record.effects)
            if is_far and hurried.get(record.id) != tries:
                hurried[record.id] = tries
                start_soon(runner.try_undos, record.id)

    given_up, hurried = set(), {}
    async with make_runner(setup) as runner:
        with trio.move_on_after(3 * PATIENCE):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(runner.work)
                while await is_work_left() or await is_work_left():  # A run may change lists.
                    await step_in(nursery.start_soon)
                    await trio.sleep(0.25)
                await runner.drain()
        report.counts["runs that recover gave up on, resumed at the end"] = len(given_up)
        report.counts["runs whose undos were far off, tried at the end"] = len(hurried)
        return await runner.runs(limit=None)


def _count(records, service):
    effects = [effect for record in records for effect in record.effects]
    return {
        **collections.Counter(f"runs {outcome_of(record)}" for record in records),
        "bookings made": len(service.bookings),
        "bookings cancelled": sum(not booking.stands for booking in service.bookings),
        "effects entered more than once": sum(effect.attempts > 1 for effect in effects),
        "undos tried more than once": sum(effect.undo_tries > 1 for effect in effects),
        **dict(sorted(service.counts.items())),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=300)
    parser.add_argument("--store", choices=SITES, default="sqlite")
    parser.add_argument("--without", choices=SAFEGUARDS, help="take this from every effect")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a new folder for the store and the log")
    options = parser.parse_args()
    if options.kills < 1:
        parser.error("--kills must be at least 1")
    if options.keep is not None:
        if options.keep.exists():
            parser.error(f"{options.keep} exists: name a new folder")
        options.keep.mkdir(parents=True)
    report = soak(
        options.kills, options.seed, options.keep, store=options.store, without=options.without
    )
    print(report)
    return 1 if report.violations else 0


if __name__ == "__main__":
    sys.exit(main())
