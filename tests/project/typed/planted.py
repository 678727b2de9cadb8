"""A small shop with types. Each line that ends in `# bug` has one, and no other line has."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Optional, Protocol, assert_type

import pydantic

from trioagent import (
    Abort,
    AbortContext,
    Agent,
    EffectContext,
    Hooks,
    Run,
    RunContext,
    Runner,
    RunRecord,
    Sequential,
    StepContext,
    ToolContext,
    Workflow,
    WorkflowContext,
    effect,
    tool,
)
from trioagent.testing import ScriptedModel
from trioagent_bridge import AsyncioRun, AsyncioRunner, asyncio_effect, asyncio_tool

model = ScriptedModel([])


class HasPrices(Protocol):
    prices: dict[str, int]


@dataclass
class Shop:
    prices: dict[str, int]


class FakeShop(Shop):
    pass


class Bank:
    pass


class Invoice(pydantic.BaseModel):
    cents: int


# Contexts


def price(ctx: ToolContext[Shop], item: str) -> int:
    print(ctx.deps.costs)  # bug
    return ctx.deps.prices[item]


def greeting(ctx: RunContext[HasPrices]) -> str:
    print(ctx.deps.costs)  # bug
    return f"We sell {len(ctx.deps.prices)} things."


def before_agent(ctx: StepContext[Shop]) -> None:
    print(greeting(ctx))
    print(ctx.deps.costs)  # bug


def on_abort(state: dict[str, Any], ctx: AbortContext[Shop]) -> None:
    print(ctx.deps.costs)  # bug


def on_banks_abort(state: dict[str, Any], ctx: AbortContext[Bank]) -> None:
    pass


# Effects


@effect
async def charge(ctx: EffectContext[Shop], cents: int) -> Invoice:
    print(ctx.deps.costs)  # bug
    return Invoice(cents=cents)


@effect(timeout=5)
def count(ctx: EffectContext[HasPrices], item: str) -> int:
    return ctx.deps.prices[item]


@asyncio_effect(timeout=5)
async def wire(ctx: EffectContext[Bank], cents: int) -> str:
    return "wired"


@effect
async def note(ctx: EffectContext, details: dict[str, Any]) -> dict[str, Any]:
    return details


async def buy(ctx: ToolContext[Shop], banks: ToolContext[Bank]) -> None:
    assert_type(await charge(ctx, 5), Invoice)
    assert_type(await count.keyed("again")(ctx, item="tea"), int)
    assert_type(await wire(banks, 5), str)
    await charge(ctx, "five")  # bug
    await charge(ctx)  # bug
    await charge.keyed("tip")(ctx, pence=5)  # bug
    await count(ctx, 5)  # bug
    await note(ctx, 5)  # bug
    await wire(banks, "five")  # bug
    await wire(ctx, 5)  # bug
    await charge.keyed("tip")(banks, 5)  # bug


# Tools


@tool
def double(number: int) -> int:
    return 2 * number


@tool(timeout=5)
async def spell(number: int) -> str:
    return str(number)


@asyncio_tool
async def fetch(page: int) -> str:
    return str(page)


@asyncio_tool(timeout=5)
async def fetch_soon(page: int) -> str:
    return str(page)


class Till:
    @tool(confirm=True)
    def pay(self, cents: int) -> bool:
        return True


async def call_tools() -> None:
    assert_type(double(1), int)
    assert_type(await spell(1), str)
    assert_type(await fetch(1), str)
    assert_type(await fetch_soon(page=1), str)
    assert_type(Till().pay(5), bool)
    assert_type(Till.pay(Till(), 5), bool)
    double("one")  # bug
    await spell(digit=1)  # bug
    await fetch("one")  # bug
    await fetch_soon("one")  # bug
    Till().pay("five")  # bug
    tool(double, timeout="soon")  # bug
    asyncio_tool(fetch, time_out=5)  # bug


# Agents

clerk = Agent[Shop, Invoice](
    "clerk",
    model=model,
    instruction=greeting,
    tools=[price, double, charge, Till().pay],
    hooks=Hooks(before_agent=before_agent),
    output_type=Invoice,
)
declared: Agent[Shop, Invoice] = Agent("declared", model=model, output_type=Invoice)
teller = Agent[Bank]("teller", model=model)
greeter = Agent("greeter", model=model, instruction=greeting)

assert_type(teller, Agent[Bank, Any])
assert_type(greeter, Agent[HasPrices, Any])
assert_type(Agent("a", model=model), Agent[Any, Any])
assert_type(Agent("a", model=model, output_type=Invoice), Agent[Any, Invoice])
assert_type(Agent("a", model=model, output_type=list[Invoice]), Agent[Any, list[Invoice]])
assert_type(Agent("a", model=model, output_type=int | str), Agent[Any, Any])
assert_type(Agent("a", model=model, output_type=Invoice | None), Agent[Any, Any])
assert_type(Agent("a", model=model, output_type=Literal["yes", "no"]), Agent[Any, Any])
Agent("a", model=model, output_type=Optional[int])  # noqa: UP045
Agent("a", model=model, output_type=Annotated[int, "in cents"])
Agent[Shop, int | str]("a", model=model, output_type=int | str)
Agent[Shop]("a", model=model, sub_agents=[clerk, greeter])
Agent[Shop]("a", model=model, sub_agents=[teller])  # bug
Agent[Bank]("a", model=model, instruction=greeting)  # bug
Agent("a", model=model, output_retries="two")  # bug
both = Sequential[Shop, Invoice]("both", [greeter, clerk])
Sequential[Shop]("a", [clerk, teller])  # bug


async def steps(ctx: WorkflowContext[Shop]) -> None:
    print(ctx.deps.costs)  # bug
    await ctx.run(greeter)
    await ctx.run(teller)  # bug
    assert_type((await ctx.run(clerk)).output, Invoice)
    assert_type(await charge(ctx, 5), Invoice)


assert_type(Workflow("steps", steps, [greeter, clerk]), Workflow[Shop, Any])


# Runners


def make_shop(record: RunRecord) -> Shop:
    return Shop({})


async def open_shop(record: RunRecord) -> Shop:
    return Shop({})


def make_bank(record: RunRecord) -> Bank:
    return Bank()


async def on_trio() -> None:
    Runner(clerk, make_deps=make_bank)  # bug
    Runner(clerk, on_abort=on_banks_abort)  # bug
    assert_type(Runner(clerk, make_deps=make_shop), Runner[Shop, Invoice])
    assert_type(Runner(both).with_store("shop.db"), Runner[Shop, Invoice])
    async with Runner(clerk, make_deps=open_shop, on_abort=on_abort, effects=[charge]) as runner:
        record = await runner.run("Tea, please.", deps=FakeShop({}))
        assert_type(record, RunRecord[Invoice])
        print(record.output.cents)
        print(record.output.pence)  # bug
        await runner.run("Tea, please.", deps=Bank())  # bug
        runner.start("Tea, please.", deps=Bank())  # bug
        runner.resume("run", deps=Bank())  # bug
        await runner.stop("run", Abort(), deps=Bank())  # bug
        await runner.try_undos("run", deps=Bank())  # bug
        async with runner.start("Tea, please.") as run:
            assert_type(run, Run[Invoice])
            print((await run.wait()).output.pence)  # bug
        print(run.record.output.pence)  # bug
        assert_type(await runner.recover(), list[RunRecord[Invoice]])
        assert_type(await runner.get("any run in the store"), RunRecord[Any])


async def on_asyncio() -> None:
    AsyncioRunner(clerk, grace="long")  # bug
    AsyncioRunner(clerk, busy="wait")  # bug
    AsyncioRunner(clerk, max_calls=5)  # bug
    AsyncioRunner(clerk, make_deps=make_bank)  # bug
    AsyncioRunner(clerk, on_abort=on_banks_abort)  # bug
    async with AsyncioRunner(clerk, store="a.db", make_deps=open_shop, on_abort=on_abort) as runner:
        record = await runner.run("Tea, please.", deps=Shop({}))
        print(record.output.pence)  # bug
        await runner.run("Tea, please.", deps=Bank())  # bug
        runner.start("Tea, please.", deps=Bank())  # bug
        await runner.stop("run", Abort(), deps=Bank())  # bug
        await runner.try_undos("run", deps=Bank())  # bug
        await runner.get(5)  # bug
        async with runner.resume("run") as run:
            assert_type(run, AsyncioRun[Invoice])
            print((await run.wait()).output.pence)  # bug
        assert_type(await runner.recover(), list[RunRecord[Invoice]])
        assert_type(await runner.get("any run in the store"), RunRecord[Any])
