"""This module has the agents of `trioagent demo`. Only their models are scripted."""

import os

import trio

from ... import Agent, AgentTool, ToolContext
from ...testing import ScriptedModel, call


async def charge_card() -> str:
    """Take the payment, which must not happen twice."""
    return f"charged by process {os.getpid()}"


async def ship_parcel(ctx: ToolContext) -> str:
    """Send the parcel. Given an event as deps, set it and wait to be stopped."""
    if isinstance(ctx.deps, trio.Event):
        ctx.deps.set()
        await trio.sleep_forever()
    return f"shipped by process {os.getpid()}"


warehouse = Agent(
    "warehouse",
    model=ScriptedModel([call("charge_card"), call("ship_parcel"), "Paid and shipped."]),
    tools=[charge_card, ship_parcel],
)
agent = Agent(
    "shop",
    model=ScriptedModel([call("warehouse", request="Send order 42."), "It is on its way."]),
    tools=[AgentTool(warehouse)],
)
