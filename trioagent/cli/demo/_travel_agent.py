"""This module has the travel agent of `trioagent demo`, and the outside world that it changes.

That world is a file, so that it outlives the processes. Like many a real service it takes every
request as new, and can only be asked what it has done.
"""

import json
import os
from pathlib import Path
from typing import NamedTuple

import trio

from ... import NOT_DONE, Agent, EffectContext, NotDone, Runner, ToolContext, effect, tool
from ...testing import ScriptedModel, call

LEDGER_VARIABLE = "TRIOAGENT_DEMO_LEDGER"


class Entry(NamedTuple):
    """One thing that the world has done, at the request of the process `pid`."""

    action: str
    key: str
    pid: int


def read_ledger(path: Path) -> list[Entry]:
    # What follows the last line's end is still being written.
    return [Entry(*json.loads(line)) for line in path.read_text().split("\n")[:-1]]


def _request(action: str, key: str) -> None:
    with open(os.environ[LEDGER_VARIABLE], "a") as ledger:
        ledger.write(json.dumps(Entry(action, key, os.getpid())) + "\n")


@effect
async def hold(ctx: EffectContext, what: str) -> str:
    _request(f"hold {what}", ctx.key)
    return "held"


@hold.undo
async def release(ctx: EffectContext, held: str | None, what: str) -> None:
    _request(f"release {what}", ctx.key)


@effect
async def charge(ctx: EffectContext, cents: int) -> str:
    _request("charge", ctx.key)
    await trio.sleep(60)  # The bank has the money, and its reply is slow.
    return "charged"


@charge.check
async def find_charge(ctx: EffectContext, cents: int) -> str | NotDone:
    entries = read_ledger(Path(os.environ[LEDGER_VARIABLE]))
    if any((entry.action, entry.key) == ("charge", ctx.key) for entry in entries):
        return f"found by process {os.getpid()}"
    return NOT_DONE


@charge.undo
async def refund(ctx: EffectContext, charged: str | None, cents: int) -> None:
    if charged is not None:
        _request("refund", ctx.key)


async def book_trip(ctx: ToolContext) -> str:
    """Hold a flight and a hotel, and pay for both."""
    await hold.keyed("out")(ctx, "flight")
    await hold.keyed("stay")(ctx, "hotel")
    await charge(ctx, 90000)
    return "booked"


@tool(confirm=True)
async def issue_tickets() -> str:
    """Make the booking final."""
    return "issued"


_model = ScriptedModel([call("book_trip"), call("issue_tickets"), "Have a good trip."])
agent = Runner(
    Agent("travel", model=_model, tools=[book_trip, issue_tickets]), effects=[hold, charge]
)
