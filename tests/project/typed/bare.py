"""A program that names no type argument, as all did once. No line of it has a bug."""

import dataclasses
from typing import Annotated, Any, Literal, NewType, TypedDict, assert_type

import attrs
import pydantic

from trioagent import (
    AbortContext,
    Agent,
    AgentTool,
    BaseAgent,
    Effect,
    EffectContext,
    Loop,
    Parallel,
    Run,
    RunContext,
    Runner,
    RunRecord,
    Sequential,
    Tool,
    ToolContext,
    Toolset,
    Workflow,
    WorkflowContext,
    effect,
    tool,
)
from trioagent.testing import ScriptedModel
from trioagent_bridge import AsyncioRunner

model = ScriptedModel([])
Cents = NewType("Cents", int)


class Invoice(pydantic.BaseModel):
    cents: int


class Row(TypedDict):
    cents: int


@effect
async def charge(ctx: EffectContext, cents: int) -> str:
    return str(ctx.deps.anything)


@effect
async def shrug(ctx: object) -> None:
    pass


async def buy(ctx: ToolContext) -> str:
    await shrug(ctx)
    assert_type(await charge(ctx, 5), str)
    return await charge(ctx, ctx.deps.anything)


def instruction(ctx: RunContext) -> str:
    return str(ctx.deps.anything)


def on_abort(state: dict[str, Any], ctx: AbortContext) -> None:
    print(ctx.deps.anything, ctx.record.output.anything)


async def steps(ctx: WorkflowContext) -> None:
    print(ctx.deps.anything, (await ctx.run(plain)).output.anything)


def make_deps(record: RunRecord) -> int:
    return 1


class Shelf(Toolset):
    @tool
    @staticmethod
    def unbound(number: int) -> int:
        return 2 * number

    async def get_tools(self, ctx: RunContext) -> list[Tool]:
        return [tool(buy), tool(charge), self.unbound]

    async def aclose(self) -> None:
        print(self.unbound(1))


class Preset(Agent):
    def __init__(self, cents: int) -> None:
        super().__init__("preset", model=model, output_type=Invoice)


@attrs.frozen(eq=False, kw_only=True)
class Tagged(Agent):
    tag: str


class OwnRunner(Runner):
    def __init__(self) -> None:
        super().__init__(Preset(5), make_deps=make_deps)


def answering(kind: type, anything: object) -> list[Agent]:
    return [Agent("a", model=model, output_type=each) for each in (kind, anything)]


plain = Agent("plain", model=model, instruction=instruction, tools=[buy, charge, Shelf()])
typed = Agent("typed", model=model, output_type=Invoice, instruction=lambda ctx: ctx.deps.anything)
listed = [typed, Agent("number", model=model, output_type=int)]
mixed = [plain, typed, Loop("loop", listed), Workflow("steps", steps)]
root = Agent("root", model=model, sub_agents=mixed, tools=[AgentTool(typed)])
composed = Sequential(
    "all", [Parallel("both", listed), Tagged("tagged", model=model, sub_agents=[plain], tag="x")]
)
short = Workflow("short", lambda ctx: ctx.run(ctx.deps.anything), agents=[plain, typed])
changed = attrs.evolve(typed, instruction="Be brief.", output_type=int | str)
renamed = attrs.evolve(composed, name="renamed", description="All.")
ping = effect(lambda ctx: ctx.deps.anything, name="ping")
effects: list[Effect[..., Any]] = [charge, shrug, ping]
agents: dict[str, BaseAgent] = {each.name: each for each in mixed}
print(typed.output_type.model_json_schema(), agents["plain"].description)

Agent("a", model=model, output_type=None)
Agent("a", model=model, output_type=Row)
Agent("a", model=model, output_type=Cents)
Agent("a", model=model, output_type=Any)
Agent("a", model=model, output_type=tuple[int, str])
Agent("a", model=model, output_type=Literal["yes"] | None)
Agent("a", model=model, output_type=Annotated[list[int], pydantic.Field(min_length=1)])
Agent("a", model=model, output_type=pydantic.PositiveInt)
Agent("a", model=model, output_type=pydantic.create_model("Made"))
Agent("a", model=model, output_type=dataclasses.make_dataclass("Made", []))


def show(record: RunRecord, run: Run, runner: Runner) -> None:
    print(record.output.anything, run.record.output.anything)


async def main(options: dict[str, Any]) -> None:
    for agent in (plain, root, composed, short, *mixed):
        async with Runner(agent, make_deps=make_deps, on_abort=on_abort) as runner:
            await runner.run("Hello.", deps=2)
    assert_type((await Runner(plain).run("Hello.", deps=1)).output, Any)
    assert_type((await Runner(composed).run("Hello.", deps=1)).output, Any)
    assert_type((await OwnRunner().run("Hello.", deps="anything")).output, Any)
    await Runner(plain, make_deps=lambda record: record.output.anything).run("Hello.", deps=1)
    await Runner(plain, on_abort=lambda state, ctx: ctx.deps.anything).run("Hello.", deps=1)
    await Runner(None, effects=effects).try_undos("run", deps="anything")
    await AsyncioRunner(plain, make_deps=make_deps).run("Hello.", deps=2)
    await AsyncioRunner(None, **options).try_undos("run", deps="anything")
    async with Runner(typed, **options) as other, other.start("Hello.", deps=1) as run:
        show(await run.wait(), run, other)
        print(run.record.output.cents, (await other.get("a nested run")).output.anything)
