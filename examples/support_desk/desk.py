"""A support desk: a front agent, a billing specialist, an MCP tool, and a refund to approve.

It needs the `mcp` extra, and no key. With `--no`, the supervisor declines the refund. With
`--model NAME`, a real model takes the place of the scripts. `test_desk.py` looks for races in it.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import trio

from trioagent import (
    AbortContext,
    Agent,
    Hooks,
    ModelMessage,
    ModelRequest,
    OpenAIChat,
    Refused,
    Run,
    Runner,
    RunRecord,
    ToolCall,
    ToolContext,
    ToolResult,
    tool,
)
from trioagent.testing import ScriptedModel, call

COMPLAINT = "The kettle of order A-17 leaks. I want my money back."
APPROVAL_OVER_CENTS = 2000


class Bank:
    """Each refund has an idempotency key, so sending one twice pays once."""

    def __init__(self) -> None:
        self.refunds: dict[str, int] = {}

    async def refund(self, cents: int, *, key: str) -> None:
        self.refunds[key] = cents
        await trio.sleep(0.1)  # The money has gone, and the bank's answer is on its way.


@tool(confirm=lambda cents: cents > APPROVAL_OVER_CENTS)
async def refund(order: str, cents: int, ctx: ToolContext) -> str:
    """Pay an order's price back to the customer."""
    await ctx.deps.refund(cents, key=ctx.call_id)
    ctx.state.setdefault("refunded", {})[order] = cents
    return f"{cents} cents are on their way"


def note_price(ctx: ToolContext, call: ToolCall, order: dict) -> None:
    if call.name == "find_order":
        ctx.state[f"price of {order['number']}"] = order["cents"]


def guard_refund(ctx: ToolContext, call: ToolCall) -> None:
    """Whatever the model says, an order is refunded once, and for no more than its price."""
    if call.name == "refund":
        order = call.args["order"]
        if order in ctx.state.get("refunded", {}):
            raise Refused(f"{order} has been refunded already")
        if int(call.args["cents"]) > ctx.state.get(f"price of {order}", 0):
            raise Refused(f"that is more than {order} is known to have cost: look it up")


async def flag_for_review(state: dict, ctx: AbortContext) -> dict:
    """An Abort may cut a refund off after the money has gone, so someone must look."""
    refunds = [receipt for receipt in ctx.record.receipts if receipt.tool == "refund"]
    return {"review": [r.call_id for r in refunds if r.status not in ("completed", "not_started")]}


def front_script(request: ModelRequest) -> list:
    if request.step == 0:
        return [call("find_order", number="A-17")]
    return ["I am sorry. Billing will help.", call("transfer_to_agent", agent_name="billing")]


def billing_script(request: ModelRequest) -> ToolCall | str:
    results = {event.name: event for event in request.messages if isinstance(event, ToolResult)}
    if "refund" not in results:
        order = results["find_order"].value
        return call("refund", order=order["number"], cents=order["cents"])
    if results["refund"].error_code:
        return "I cannot refund this order."
    return f"Refunded: {results['refund'].value}."


def make_desk(orders, model=None) -> Agent:
    billing = Agent(
        "billing",
        description="Refunds orders.",
        instruction="Refund a faulty item at its price.",
        model=model or ScriptedModel(billing_script),
        tools=[orders, refund],
        hooks=Hooks(before_tool=guard_refund, after_tool=note_price),
    )
    return Agent(
        "front",
        instruction="Look the order up. Leave all that concerns money to billing.",
        model=model or ScriptedModel(front_script),
        tools=[orders],
        sub_agents=[billing],
        hooks=Hooks(after_tool=note_price),
    )


async def show(run: Run) -> RunRecord:
    async for event in run:
        if isinstance(event, ModelMessage) and event.text:
            print(f"{event.author}: {event.text}")
        elif isinstance(event, ToolResult):
            print(f"  {event.name}: {event.error_code or event.value}")
    return await run.wait()


async def main(store: Path, approve: bool, model_name: str | None) -> None:
    from trioagent.mcp import MCPToolset

    server = [sys.executable, str(Path(__file__).with_name("order_server.py"))]
    desk = make_desk(MCPToolset.stdio(server, timeout=30), model_name and OpenAIChat(model_name))
    bank = Bank()
    async with Runner(desk, store=store, on_abort=flag_for_review) as runner:
        async with runner.start(COMPLAINT, session="ticket-1", deps=bank) as run:
            record = await show(run)
        # The run now holds no task and no lease. Any process could go on with it, days later.
        while record.status == "waiting":
            question = record.questions[0]
            print(f"supervisor: {question.tool} {dict(question.args)}? {approve}")
            answers = {question.id: approve}
            async with runner.resume(record.id, answers=answers, deps=bank) as run:
                record = await show(run)
    print(f"{record.status}, and the bank has paid {sum(bank.refunds.values())} cents")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no", action="store_true")
    parser.add_argument("--model")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        trio.run(main, Path(folder) / "desk.db", not args.no, args.model)
