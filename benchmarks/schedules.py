"""How many schedules the race kit tries in a second, in one process and on every core.

One agent has two plain tools. The other has one tool with three effects.
"""

import statistics
import time

import trio

from trioagent import NOT_DONE, Agent, EffectContext, NotDone, ToolContext, effect
from trioagent.testing import FakeService, Scenario, ScriptedModel, call, explore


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


def build_with_effects():
    service = FakeService()

    @effect(timeout=20)
    async def hold(ctx: EffectContext, what: str) -> str:
        return await service.create(what, key=ctx.key)

    @hold.check
    async def find(ctx: EffectContext, what: str) -> str | NotDone:
        return await service.find(ctx.key) or NOT_DONE

    @hold.undo
    async def release(ctx: EffectContext, booking: str | None, what: str) -> None:
        await service.cancel(ctx.key)

    async def book(ctx: ToolContext) -> list[str]:
        return [await hold.keyed(what)(ctx, what) for what in ("flight", "hotel", "car")]

    def check(record):
        assert service.standing in ([], ["flight", "hotel", "car"])

    agent = Agent("travel", model=ScriptedModel([call("book"), "Done."]), tools=[book])
    return Scenario(agent, "book", effects=[hold], check=check)


def measure(build_scenario, processes):
    rates = []
    for _ in range(5):
        began = time.perf_counter()
        report = explore(build_scenario, processes=processes)
        rates.append(report.schedules / (time.perf_counter() - began))
    print(report)
    print(
        f"{statistics.median(rates):.0f} schedules a second ({min(rates):.0f} to {max(rates):.0f})"
    )


if __name__ == "__main__":
    for name, processes in ("In one process", 1), ("On every core", None):
        print(f"{name}:")
        measure(build, processes)
        measure(build_with_effects, processes)
