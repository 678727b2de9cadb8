"""A background tool watches a price, until the model has seen enough and stops it."""

import itertools

import trio

from trioagent import Agent, ModelMessage, ModelRequest, Runner, ToolContext, ToolReport, tool
from trioagent.testing import ScriptedModel, call


@tool(background=True)
async def watch_price(symbol: str, ctx: ToolContext) -> None:
    """Report the price of a share whenever it changes."""
    for price in itertools.count(103, -1):
        await trio.sleep(0.05)
        ctx.emit(price)


def decide(request: ModelRequest):
    """What a real model would make of "tell me when it falls below 100"."""
    last = request.messages[-1]
    if request.step == 0:
        return call("watch_price", symbol="TEA")
    if isinstance(last, ToolReport) and last.updates[-1] < 100:
        return call("stop_streaming", function_name="watch_price")
    return "It fell below 100." if last.name == "stop_streaming" else "Watching."


agent = Agent("broker", model=ScriptedModel(decide), tools=[watch_price])


async def main() -> None:
    async with Runner(agent) as runner:
        async with runner.start("Tell me when TEA falls below 100.", session="s") as run:
            async for event in run:
                match event:
                    case ToolReport(updates=prices) if prices:
                        print("price:", *prices)
                    case ModelMessage(text=text) if text:
                        print("model:", text)
        print((await runner.session("s")).state)


if __name__ == "__main__":
    trio.run(main)
