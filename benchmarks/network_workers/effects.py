"""Runs side by side, each with one call that makes effects. It answers as `rounds.py` does."""

import sys

import trio

from trioagent import Agent, EffectContext, Runner, ToolContext, effect
from trioagent.testing import ScriptedModel, call

from . import answer, clocks

URL, AT_ONCE, STEPS = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])


@effect(timeout=20)
async def add(ctx: EffectContext, a: int, b: int) -> int:
    return a + b


@add.undo
async def take_back(ctx: EffectContext, result: int | None, a: int, b: int) -> None:
    raise AssertionError("nothing is given up here")


async def add_up(ctx: ToolContext) -> None:
    assert sum([await add.keyed(str(n))(ctx, 1, 2) for n in range(STEPS)]) == 3 * STEPS


async def main():
    async def run():
        record = await runner.run("go")
        assert [receipt.status for receipt in record.receipts] == ["completed"]
        assert [each.status for each in record.effects] == ["done"] * STEPS

    agent = Agent("adder", model=ScriptedModel([call("add_up"), "done"]), tools=[add_up])
    async with Runner(agent, store=URL, effects=[add]) as runner:
        await run()
        answer("ready")
        await trio.to_thread.run_sync(input)
        began = clocks()
        async with trio.open_nursery() as nursery:
            for _ in range(AT_ONCE):
                nursery.start_soon(run)
        answer(clocks(since=began))


trio.run(main)
