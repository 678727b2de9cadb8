"""A short slice of the soak, and proof that its checks can fail."""

import copy
import subprocess
import sys

import attrs
import pytest
import trio

from tests.support.soak import driver
from tests.support.soak.worker import Ledger, Worker, make_agent


@pytest.mark.slow
def test_workers_under_random_signals_break_no_promise(tmp_path):
    # In a process of its own, because it forks and pytest has threads.
    command = [
        sys.executable,
        driver.__file__,
        "--kills=25",
        "--seed=1",
        f"--keep={tmp_path / 's'}",
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    counts = dict(line.split(": ") for line in done.stdout.splitlines())
    assert (counts["SIGKILL"], counts["violations"]) == ("25", "0")
    for name in ("SIGTERM", "SIGSTOP", "kills of a worker with a live run", "replays"):
        assert int(counts[name]) > 0, done.stdout


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("soak")
    ledger, path = Ledger(folder / "ledger"), folder / "runs.db"

    async def run_once():
        async with Worker(make_agent(ledger), path, ledger, "only").runner as runner:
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

    def violations(self):
        return driver.check(self.lines, self.stored)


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
}


@pytest.mark.parametrize("complaint", FALSIFIED)
def test_the_checks_can_fail(evidence, complaint):
    assert evidence.violations() == []
    FALSIFIED[complaint](evidence)
    assert any(complaint in violation for violation in evidence.violations())


def test_a_frozen_owner_may_still_enter_the_attempt_that_it_had_committed(evidence):
    late = evidence.replace_owner()
    evidence.lines.append(late)
    assert evidence.violations() == []
