"""Many effects in one call, and in the calls of one run, and their undos."""

import trio

from trioagent import Abort, Agent, Detach, EffectContext, MemoryStore, Runner, ToolContext, effect
from trioagent.testing import ScriptedModel, call

from .meter import Parking


async def measure(meter, store, size):
    store, standing, parking = store or MemoryStore(), set(), Parking()

    @effect(timeout=60)
    async def hold(ctx: EffectContext, seat: int) -> int:
        standing.add(ctx.key)
        return seat

    @hold.undo
    async def release(ctx: EffectContext, result: int | None, seat: int) -> None:
        standing.remove(ctx.key)

    async def in_a_row(ctx: ToolContext, then: str = "return") -> None:
        for seat in range(size):
            await hold.keyed(str(seat))(ctx, seat)
        if then == "park":
            await parking.park()
        elif then == "time out":
            with trio.fail_after(0):
                await trio.sleep_forever()

    async def side_by_side(ctx: ToolContext) -> None:
        async with trio.open_nursery() as nursery:
            for seat in range(size):
                nursery.start_soon(hold.keyed(str(seat)), ctx, seat)

    async def one(ctx: ToolContext, keep: bool = False) -> None:
        await hold(ctx, 1)
        if keep:
            await ctx.keep_effects()

    def runner_of(*replies):
        tools = [in_a_row, side_by_side, one]
        agent = Agent("bench", model=ScriptedModel([*replies, "done"]), tools=tools)
        return Runner(agent, store=store, effects=[hold], max_model_calls=size + 1)

    def check(record, status):
        assert [each.status for each in record.effects] == [status] * size
        assert len(standing) == size * (status == "done")
        standing.clear()

    for what, replies, status in (
        ("in a row", [call("in_a_row")], "done"),
        ("side by side", [call("side_by_side")], "done"),
        ("made, and undone as their tool fails", [call("in_a_row", then="time out")], "undone"),
        ("each in a call of one message", [[call("one")] * size], "done"),
        ("each in a round", [call("one")] * size, "done"),
        ("each in a round, and kept", [call("one", keep=True)] * size, "done"),
    ):
        async with runner_of(*replies) as runner:
            with meter.timing(what, size, "effect"):
                record = await runner.run("go")
        check(record, status)

    async with runner_of(call("in_a_row", then="park")) as runner:
        async with runner.start("go") as run:
            await parking.holds(1)
            run.stop(Detach())
        with meter.timing("given back on a resume", size, "effect"):
            async with runner.resume(run.id) as run:
                await parking.holds(1)
        with meter.timing("undone by an Abort", size, "effect"):
            record = await runner.stop(run.id, Abort())
    check(record, "undone")
