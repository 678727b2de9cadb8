"""How many schedules the race kit tries in a second, for a two-tool agent, on one core."""

import statistics
import time

import trio

from trioagent import Agent, ToolContext
from trioagent.testing import Scenario, ScriptedModel, call, explore


def build():
    ledger = {}

    async def charge(cents: int, ctx: ToolContext) -> str:
        await trio.sleep(1)
        ledger[ctx.call_id] = cents
        return "charged"

    async def ship() -> str:
        await trio.sleep(1)
        return "shipped"

    def check(record):
        assert len(ledger) <= 1

    model = ScriptedModel([call("charge", cents=5), call("ship"), "Done."])
    return Scenario(Agent("shop", model=model, tools=[charge, ship]), "buy", check=check)


def main():
    rates = []
    for _ in range(5):
        began = time.perf_counter()
        report = explore(build)
        rates.append(report.schedules / (time.perf_counter() - began))
    print(report)
    print(
        f"{statistics.median(rates):.0f} schedules a second ({min(rates):.0f} to {max(rates):.0f})"
    )


if __name__ == "__main__":
    main()
