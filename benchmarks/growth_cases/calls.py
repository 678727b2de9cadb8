"""One model message with many calls."""

import trio

from trioagent import Abort, Agent, AgentTool, Detach, MemoryStore, Runner, ToolContext, tool
from trioagent.testing import ScriptedModel, call

from .meter import Parking

FEW_AT_A_TIME = 4


async def measure(meter, store, size):
    store = store or MemoryStore()
    for most in None, FEW_AT_A_TIME:
        await _kinds_of_call(meter, store, size, most)
        await _stops(meter, store, size, most)
    await _resume_of_nested_runs(meter, store, size)


def _runner(store, size, most, function, name, **args):
    model = ScriptedModel([[call(name, **args)] * size, "done"])
    agent = Agent("bench", model=model, tools=[function])
    return Runner(agent, store=store, max_parallel_calls=most)


def _named(what, most):
    return what if most is None else f"{what}, {most} at a time"


def _check(record, size):
    assert record.text == "done"
    assert [receipt.status for receipt in record.receipts] == ["completed"] * size


async def _kinds_of_call(meter, store, size, most):
    async def echo() -> str:
        await trio.lowlevel.checkpoint()
        return "echo"

    async def note(ctx: ToolContext) -> None:
        ctx.state["user:last"] = ctx.call_id

    inner = AgentTool(Agent("inner", model=ScriptedModel(["done"])))
    for what, function, name, args in (
        ("run", echo, "echo", {}),
        ("each sets a `user:` key", note, "note", {}),
        ("each is a nested run", inner, "inner", {"request": "go"}),
    ):
        async with _runner(store, size, most, function, name, **args) as runner:
            with meter.timing(_named(what, most), size, "call"):
                record = await runner.run("go")
        _check(record, size)

    async with _runner(store, size, most, tool(echo, confirm=True), "echo") as runner:
        with meter.timing(_named("each is confirmed", most), size, "call"):
            record = await runner.run("go")
            answers = {question.call_id: True for question in record.questions}
            async with runner.resume(record.id, answers=answers) as run:
                record = await run.wait()
    assert len(answers) == size
    _check(record, size)


async def _stops(meter, store, size, most):
    parking = Parking()

    async def stop(what, reason):
        async with runner.start("go") as run:
            await parking.holds(most or size)
            with meter.timing(_named(what, most), size, "call"):
                run.stop(reason)
                return await run.wait()

    async with _runner(store, size, most, parking.park, "park") as runner:
        record = await stop("Abort", Abort())
        assert (record.status, len(record.receipts)) == ("aborted", size)
        record = await stop("Detach", Detach())
        assert (record.status, len(record.receipts)) == ("detached", size)
        parking.open = True
        with meter.timing(_named("resume", most), size, "call"):
            async with runner.resume(record.id) as run:
                record = await run.wait()
    _check(record, size)


async def _resume_of_nested_runs(meter, store, size):
    """All have started, and they end apart, as they do with a real model."""
    parking = Parking()
    model = ScriptedModel([call("park"), "done"])
    inner = AgentTool(Agent("inner", model=model, tools=[parking.park]))
    async with (
        _runner(store, size, None, inner, "inner", request="go") as runner,
        runner.start("go") as run,
    ):
        await parking.holds(size)
    parking.open = True
    async with _runner(store, size, FEW_AT_A_TIME, inner, "inner", request="go") as runner:
        with meter.timing(_named("resume of nested runs", FEW_AT_A_TIME), size, "call"):
            async with runner.resume(run.id) as run:
                record = await run.wait()
    _check(record, size)
