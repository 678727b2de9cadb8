"""The support desk in examples/: as a program with its MCP server, and under the race kit."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from trioagent.testing import RaceFound, explore

FOLDER = Path(__file__).parents[2] / "examples" / "support_desk"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return runpy.run_path(FOLDER / "test_desk.py")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "answer", "cents"),
    [
        ([], "Refunded: 4900 cents are on their way.", 4900),
        pytest.param(["--no"], "I cannot refund this order.", 0, marks=pytest.mark.slow),
    ],
)
def test_it_runs_against_its_mcp_server(tmp_path, options, answer, cents):
    command = [sys.executable, FOLDER / "desk.py", *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    assert "'item': 'kettle'" in done.stdout
    assert done.stdout.splitlines()[-2:] == [
        f"billing: {answer}",
        f"completed, and the bank has paid {cents} cents",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("approve", [True, False])
def test_a_sample_of_its_schedules(example, approve):
    assert explore(lambda: example["build"](approve), budget=30).schedules == 30


@pytest.mark.long
def test_its_own_tests(example, capsys):
    example["test_an_approved_refund_is_paid_once"]()
    example["test_a_declined_refund_is_never_paid"]()
    assert capsys.readouterr().out.count("at every step") == 2


@pytest.mark.slow
def test_a_bank_without_keys_is_found_out(example):
    class Careless(example["Bank"]):
        async def refund(self, cents, *, key):
            await super().refund(cents, key=str(len(self.refunds)))

    with pytest.raises(RaceFound, match="refunded twice"):
        explore(lambda: example["build"](make_bank=Careless), faults=["crash"])
