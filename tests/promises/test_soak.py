"""A short slice of the soak, and proof that its checks can fail."""

import copy
import os
import subprocess
import sys

import attrs
import pytest
import trio

from tests.support.servers import postgres
from tests.support.soak import driver
from tests.support.soak.worker import UNDER_KILLS, Ledger, Worker


def soak(tmp_path, store, length):
    if store == "postgres" and postgres.programs() is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(postgres.MISSING)
    options = [length, f"--store={store}", "--seed=1", f"--keep={tmp_path / 's'}"]
    command = [sys.executable, driver.__file__, *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    counts = dict(line.split(": ") for line in done.stdout.splitlines())
    assert counts["violations"] == "0"
    return {name: int(count) for name, count in counts.items()}


@pytest.mark.slow
@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_workers_under_random_signals_break_no_promise(tmp_path, store):
    counts = soak(tmp_path, store, "--kills=25")
    assert counts["SIGKILL"] == 25
    for name in ("SIGTERM", "SIGSTOP", "kills of a worker with a live run", "replays"):
        assert counts[name] > 0, counts


@pytest.mark.slow
@pytest.mark.parametrize(("store", "troubles"), [("sqlite", 4), ("postgres", 5)])
def test_nothing_is_paid_for_twice_under_outages_freezes_and_clock_steps(tmp_path, store, troubles):
    counts = soak(tmp_path, store, f"--troubles={troubles}")
    assert {name.partition(" (")[0] for name in counts} >= {"outages", "freezes", "steps forward"}
    assert counts["runs kept in memory"] > 0, counts


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("soak")
    ledger, path = Ledger(folder / "ledger"), folder / "runs.db"

    async def run_once():
        async with Worker(path, ledger, "only", UNDER_KILLS).runner as runner:
            await runner.run("buy")
        return await driver.read_store(path)

    stored = trio.run(run_once)
    return ledger.read(), stored


@attrs.define
class Evidence:
    """The ledger and the store of one sound run, to be falsified."""

    lines: list
    stored: driver.Stored

    def entry(self, tool):
        return next(line for line in self.lines if line.get("tool") == tool)

    def change_result(self, tool, **fields):
        call = self.entry(tool)["call"]
        self.stored.results[call] = attrs.evolve(self.stored.results[call], **fields)

    def enter_again(self, tool, **fields):
        self.lines.append(self.entry(tool) | fields)

    def replace_owner(self):
        """Make the first fetch one that a second owner finished, before the first had entered."""
        first = self.entry("fetch")
        late, value = dict(first), {"attempt": 2, "owner": "second"}
        first.update(value)
        self.lines.insert(0, {"kind": "claim", "owner": "second"})
        self.change_result("fetch", value=value)
        for line in self.lines:
            if (line["kind"], line.get("call")) == ("saw", first["call"]):
                line["result"][2] = value
        [state] = self.stored.states.values()
        state[first["call"]] = value
        for index, record in enumerate(self.stored.records):
            receipts = [
                attrs.evolve(receipt, attempts=2) if receipt.call_id == first["call"] else receipt
                for receipt in record.receipts
            ]
            self.stored.records[index] = attrs.evolve(record, receipts=tuple(receipts))
        return late

    def enter_under_a_later_claim(self):
        late = self.replace_owner()
        self.lines += [{"kind": "claim", "owner": "third"}, late | {"owner": "third"}]

    def leave_unfinished(self):
        self.stored.records[0] = attrs.evolve(self.stored.records[0], status="detached")

    def pay_again(self, kind, **fields):
        self.lines.append(next(line for line in self.lines if line["kind"] == kind) | fields)

    def wake_displaced(self, *kinds):
        """Have a run taken from its frozen worker, which then does these things in it."""
        pid, run = self.lines[0]["pid"], {"run": "other", "call": "other/0"}
        old, new = run | {"pid": pid, "owner": "old"}, run | {"pid": 0, "owner": "new"}
        self.lines += [old | {"kind": "claim"}, {"kind": "frozen", "pid": 1, "worker": pid}]
        self.lines += [new | {"kind": kind} for kind in ("claim", "ask", "replied")]
        self.lines += [{"kind": "thawed", "pid": 1}, *(old | {"kind": kind} for kind in kinds)]

    def violations(self):
        return driver.check(self.lines, self.stored, troubled=True)


@pytest.fixture
def evidence(undisturbed):
    return Evidence(*copy.deepcopy(undisturbed))


FALSIFIED = {
    "is lost": lambda e: e.stored.results.pop(e.entry("fetch")["call"]),
    "has changed": lambda e: e.change_result("fetch", seq=99),
    "ran twice": lambda e: e.enter_again("charge", attempt=2),
    "entered twice": lambda e: e.enter_again("fetch"),
    "its receipt omits it": lambda e: e.enter_again("fetch", attempt=2),
    "an owner that came after its result": Evidence.enter_under_a_later_claim,
    "not that of its last attempt": lambda e: e.change_result("fetch", value={"attempt": 0}),
    "not that of its results": lambda e: next(iter(e.stored.states.values())).popitem(),
    "is detached": Evidence.leave_unfinished,
    "/0 was paid for 2 times": lambda e: e.pay_again("replied"),
    "was paid for, and is not stored": lambda e: e.pay_again("paid", attempt=2),
    "a run that it had lost": lambda e: e.wake_displaced("replied", "ask"),
}


@pytest.mark.parametrize("complaint", FALSIFIED)
def test_the_checks_can_fail(evidence, complaint):
    assert evidence.violations() == []
    FALSIFIED[complaint](evidence)
    assert any(complaint in violation for violation in evidence.violations())


def test_a_frozen_owner_may_still_enter_the_attempt_that_it_had_committed(evidence):
    late = evidence.replace_owner()
    evidence.lines.append(late)
    assert driver.check(evidence.lines, evidence.stored) == []


def test_a_frozen_owner_may_finish_the_step_that_it_was_frozen_in(evidence):
    evidence.wake_displaced("replied")
    assert evidence.violations() == []
