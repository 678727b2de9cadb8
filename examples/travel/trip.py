"""Book a trip with one tool: hold a flight, hold a hotel, and charge a card. All three, or none.

Run it with `python trip.py`. It needs no key, because the model is scripted and the three services
are stand-ins. None of them honours an idempotency key, so a request that is sent twice is carried
out twice. But each can say what it holds under a key, which is what the effects' checks ask.
"""

import logging
from dataclasses import dataclass, field

import trio

from trioagent import (
    NOT_DONE,
    Abort,
    Agent,
    Detach,
    EffectContext,
    NotDone,
    Retry,
    Runner,
    RunRecord,
    ToolContext,
    effect,
)
from trioagent.testing import FakeService, ScriptedModel, call

WISH = "Book me three nights in Lisbon."
# A request lands within this many seconds, or never. So an effect with a longer timeout is not
# repeated or undone while its request may still be on its way.
SLOWEST, TIMEOUT = 0.5, 1.0
RETRY = Retry(attempts=3, on=(ConnectionError, TimeoutError), delay=0.1)


@dataclass
class Services:
    airline: FakeService = field(default_factory=lambda: FakeService("airline", slowest=SLOWEST))
    hotel: FakeService = field(default_factory=lambda: FakeService("hotel", slowest=SLOWEST))
    bank: FakeService = field(default_factory=lambda: FakeService("bank", slowest=SLOWEST))

    def standing(self) -> list[str | int]:
        return self.airline.standing + self.hotel.standing + self.bank.standing


@effect(retry=RETRY, timeout=TIMEOUT)
async def hold_flight(ctx: EffectContext, flight: str) -> str:
    return await ctx.deps.airline.create(flight, key=ctx.key)


@hold_flight.check
async def find_flight(ctx: EffectContext, flight: str) -> str | NotDone:
    return await ctx.deps.airline.find(ctx.key) or NOT_DONE


@hold_flight.undo
async def release_flight(ctx: EffectContext, booking: str | None, flight: str) -> None:
    await ctx.deps.airline.cancel(ctx.key)


@effect(retry=RETRY, timeout=TIMEOUT)
async def hold_room(ctx: EffectContext, hotel: str) -> str:
    return await ctx.deps.hotel.create(hotel, key=ctx.key)


@hold_room.check
async def find_room(ctx: EffectContext, hotel: str) -> str | NotDone:
    return await ctx.deps.hotel.find(ctx.key) or NOT_DONE


@hold_room.undo
async def release_room(ctx: EffectContext, booking: str | None, hotel: str) -> None:
    await ctx.deps.hotel.cancel(ctx.key)


@effect(retry=RETRY, timeout=TIMEOUT)
async def charge(ctx: EffectContext, cents: int) -> str:
    return await ctx.deps.bank.create(cents, key=ctx.key)


@charge.check
async def find_charge(ctx: EffectContext, cents: int) -> str | NotDone:
    return await ctx.deps.bank.find(ctx.key) or NOT_DONE


@charge.undo
async def refund(ctx: EffectContext, receipt: str | None, cents: int) -> None:
    await ctx.deps.bank.cancel(ctx.key)


EFFECTS = [hold_flight, hold_room, charge]


async def book(flight: str, hotel: str, cents: int, ctx: ToolContext) -> dict[str, str]:
    """Book a flight and a hotel, and pay for both."""
    return {
        "flight": await hold_flight(ctx, flight),
        "hotel": await hold_room(ctx, hotel),
        "receipt": await charge(ctx, cents),
    }


def make_agent(tool=book) -> Agent:
    def reply(request):
        if request.step == 0:
            return call("book", flight="TP 533", hotel="Alfama", cents=90000)
        return "Sorry, nothing is booked." if request.messages[-1].error_code else "It is booked."

    return Agent("travel", model=ScriptedModel(reply), tools=[tool])


def show(title: str, record: RunRecord, services: Services) -> None:
    effects = ", ".join(f"{each.name} {each.status}" for each in record.effects)
    print(f"{title}\n  {record.status}: {effects}\n  standing: {services.standing()}")


async def stop_while_charging(runner: Runner, services: Services, reason) -> RunRecord:
    """Stop a new run when the bank has taken the money, and its reply is on the way."""
    async with runner.start(WISH, deps=services) as run:
        while not services.bank.standing:  # noqa: ASYNC110
            await trio.sleep(0.01)
        run.stop(reason)
    return run.record


async def main() -> None:
    async with Runner(make_agent(), effects=EFFECTS) as runner:
        record = await stop_while_charging(runner, services := Services(), Detach())
        show("A Detach cuts the charge off.", record, services)
        async with runner.resume(record.id, deps=services) as run:
            record = await run.wait()
        show("The resume finds it by its check, and does not charge again.", record, services)

        record = await stop_while_charging(runner, services := Services(), Abort())
        show("An Abort at the same point undoes all three.", record, services)

        services = Services()
        for _ in range(RETRY.attempts):
            services.bank.lose_request("create")
        record = await runner.run(WISH, deps=services)
        show("The bank is out of reach, so the tool fails and is undone.", record, services)


if __name__ == "__main__":
    logging.getLogger("trioagent").setLevel(logging.ERROR)  # Each lost request is a warning.
    trio.run(main)
