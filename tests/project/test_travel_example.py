"""The travel booking in examples/: as a program, under the race kit, and with parts left out."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from trioagent import ToolContext, effect
from trioagent.testing import RaceFound, explore

FOLDER = Path(__file__).parents[2] / "examples" / "travel"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return runpy.run_path(FOLDER / "trip.py") | runpy.run_path(FOLDER / "test_trip.py")


@pytest.mark.slow
def test_it_runs(tmp_path):
    command = [sys.executable, FOLDER / "trip.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    assert [line.strip() for line in done.stdout.splitlines() if line.startswith(" ")] == [
        "detached: hold_flight done, hold_room done, charge running",
        "standing: ['TP 533', 'Alfama', 90000]",
        "completed: hold_flight done, hold_room done, charge done",
        "standing: ['TP 533', 'Alfama', 90000]",
        "aborted: hold_flight undone, hold_room undone, charge undone",
        "standing: []",
        "completed: hold_flight undone, hold_room undone, charge failed",
        "standing: []",
    ]


@pytest.mark.slow
def test_a_sample_of_its_schedules(example):
    assert explore(example["build"], budget=100).schedules == 100


@pytest.mark.long
def test_its_own_test(example, capsys):
    example["test_a_trip_is_booked_once_or_not_at_all"]()
    assert "at every step" in capsys.readouterr().out


@pytest.mark.parametrize(("fault", "says"), [("crash", "asked twice"), ("abort", "half a trip")])
def test_the_same_booking_without_effects_is_caught(example, fault, says):
    async def book(flight: str, hotel: str, cents: int, ctx: ToolContext):
        await ctx.deps.airline.create(flight, key=ctx.call_id)
        await ctx.deps.hotel.create(hotel, key=ctx.call_id)
        await ctx.deps.bank.create(cents, key=ctx.call_id)

    with pytest.raises(RaceFound, match=says):
        explore(lambda: example["build"](book, []), faults=[fault])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lacks", "fault", "says"),
    [
        ("check", "lose_reply", "bank was asked twice"),
        ("timeout", "delay_request", "bank was asked twice"),
        ("check", "crash", "bank was asked twice"),
        ("undo", "abort", r"half a trip stands: \[90000\]"),
    ],
)
def test_a_charge_that_lacks_a_part_is_caught(example, lacks, fault, says):
    async def pay(ctx, cents: int) -> str:
        return await ctx.deps.bank.create(cents, key=ctx.key)

    timeout = None if lacks == "timeout" else example["TIMEOUT"]
    charge = effect(pay, retry=example["RETRY"], timeout=timeout)
    if lacks != "check":
        charge.check(example["find_charge"])
    if lacks != "undo":
        charge.undo(example["refund"])
    hold_flight, hold_room, _ = example["EFFECTS"]

    async def book(flight: str, hotel: str, cents: int, ctx: ToolContext):
        await hold_flight(ctx, flight)
        await hold_room(ctx, hotel)
        await charge(ctx, cents)

    with pytest.raises(RaceFound, match=says):
        explore(lambda: example["build"](book, [hold_flight, hold_room, charge]), faults=[fault])
