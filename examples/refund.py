"""An abort handler that refunds exactly the payments that completed."""

import trio

from trioagent import Abort, AbortContext, Agent, Runner, ToolContext, ToolResult, stop_after
from trioagent.testing import ScriptedModel, call


class Bank:
    """Payments are keyed, so making or refunding one twice does no harm."""

    def __init__(self) -> None:
        self.payments: dict[str, int] = {}


async def pay(what: str, cents: int, ctx: ToolContext) -> int:
    """Pay for a part of the trip."""
    await trio.sleep(60 if what == "hotel" else 0)
    ctx.deps.payments[ctx.call_id] = cents
    return cents


async def refund(state: dict, ctx: AbortContext) -> dict:
    paid = [e for e in ctx.events if isinstance(e, ToolResult) and e.error_code is None]
    for result in paid:
        ctx.deps.payments.pop(result.call_id, None)
    return {"refunded": sum(result.value for result in paid)}


agent = Agent(
    "travel",
    model=ScriptedModel(
        [[call("pay", what="flight", cents=300), call("pay", what="hotel", cents=500)], "Booked."]
    ),
    tools=[pay],
)


async def main() -> None:
    bank = Bank()
    async with Runner(agent, on_abort=refund) as runner:
        with stop_after(1, Abort("the customer left")):
            await runner.run("Book my trip.", session="s", run_id="trip", deps=bank)
        print([receipt.status for receipt in (await runner.get("trip")).receipts])
        print((await runner.session("s")).state, bank.payments)


if __name__ == "__main__":
    trio.run(main)
