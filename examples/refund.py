"""An Abort refunds each payment, even one that it has cut off, and the handler notes the sum."""

import trio

from trioagent import Abort, AbortContext, Agent, EffectContext, Runner, effect, stop_after
from trioagent.testing import ScriptedModel, call


class Bank:
    """Each payment has an idempotency key, so making or refunding one twice does no harm."""

    def __init__(self) -> None:
        self.payments: dict[str, int] = {}


@effect
async def pay(ctx: EffectContext, what: str, cents: int) -> str:
    """Pay for a part of the trip."""
    ctx.deps.payments[ctx.key] = cents
    await trio.sleep(60 if what == "hotel" else 0)  # The money has gone, and the answer is slow.
    return "paid"


@pay.undo
async def refund(ctx: EffectContext, result: str | None, what: str, cents: int) -> None:
    ctx.deps.payments.pop(ctx.key, None)


async def note_refunds(state: dict, ctx: AbortContext) -> dict:
    undone = [each for each in ctx.record.effects if each.status == "undone"]
    return {"refunded": sum(each.args["cents"] for each in undone)}


agent = Agent(
    "travel",
    model=ScriptedModel(
        [[call("pay", what="flight", cents=300), call("pay", what="hotel", cents=500)], "Booked."]
    ),
    tools=[pay],
)


async def main() -> None:
    bank = Bank()
    async with Runner(agent, on_abort=note_refunds) as runner:
        with stop_after(1, Abort("the customer left")):
            await runner.run("Book my trip.", session="s", run_id="trip", deps=bank)
        print([receipt.status for receipt in (await runner.get("trip")).receipts])
        print((await runner.session("s")).state, bank.payments)


if __name__ == "__main__":
    trio.run(main)
