"""An APP whose tools write to a ledger that neither the store nor Temporal has a hand in."""

import os
from pathlib import Path

import trio

from trioagent import Agent, Runner, ToolContext, current_stop_reason
from trioagent.testing import ScriptedModel, call


def note(what):
    with open("ledger", "a") as ledger:
        ledger.write(f"{os.getpid()} {what}\n")


async def charge(ctx: ToolContext) -> str:
    note(f"charge {ctx.attempt} {ctx.deps}")
    return "charged"


async def ship(ctx: ToolContext) -> str:
    note(f"ship {ctx.attempt}")
    try:
        while not Path("go").exists():  # noqa: ASYNC110
            await trio.sleep(0.05)
    except trio.Cancelled:
        note(f"stopped {type(current_stop_reason()).__name__}")
        raise
    return "shipped"


async def make_deps(record):
    await trio.lowlevel.checkpoint()
    return "on-trio"


model = ScriptedModel([call("charge"), call("ship"), "done"])
agent = Runner(Agent("shop", model=model, tools=[charge, ship]), make_deps=make_deps, lease=6)
