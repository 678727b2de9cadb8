"""The race kit on scenarios with effects and waits."""

import contextlib

import pytest
import trio

from tests.support.basics import scripted
from trioagent import (
    NOT_DONE,
    AgentTool,
    Decline,
    Deferred,
    EffectContext,
    EffectFailed,
    Expired,
    NotDone,
    Parallel,
    Retry,
    ToolContext,
    Workflow,
    effect,
    tool,
)
from trioagent.testing import (
    NO_ANSWER,
    FakeService,
    Fault,
    RaceFound,
    Scenario,
    ScenarioError,
    Schedule,
    call,
    explore,
)


def sale(name="sell", *, check=True, undo=True, **options):
    """Return an effect that creates a thing in the service that is its deps."""

    async def make(ctx: EffectContext, what: str = name) -> str:
        return await ctx.deps.create(what, key=ctx.key)

    async def find(ctx: EffectContext, what: str) -> str | NotDone:
        return await ctx.deps.find(ctx.key) or NOT_DONE

    async def cancel(ctx: EffectContext, result: str | None, what: str) -> None:
        await ctx.deps.cancel(ctx.key)

    made = effect(make, name=name, **{"timeout": 10, **options})
    if check:
        made.check(find)
    if undo:
        made.undo(cancel)
    return made


a, b, c = sale("a"), sale("b", retry=Retry(2)), sale("c", replay=False, check=False)


def calling(function, name="agent", **options):
    return scripted(call("it"), "done", tools=[tool(function, name="it", **options)], name=name)


def scenario(agent, check=None, **options):
    """`check` gets the record and the service. Nothing may ever be created twice."""
    service = FakeService()

    def checks(record):
        assert len(service.created) == len(set(service.created)), "created twice"
        return check and check(record, service)

    options = {"effects": [a, b, c], "deps": service, **options}
    return Scenario(agent, "go", check=checks, **options)


# Programs that are right. Each has to pass under every fault.


async def sells_two(ctx: ToolContext):
    return [await a(ctx), await b(ctx)]


def a_tool_that_fails():
    async def it(ctx: ToolContext):
        await sells_two(ctx)
        raise OSError

    return scenario(calling(it), lambda record, shop: not shop.standing, on_abort=lambda *_: None)


def side_by_side():
    async def it(ctx: ToolContext):
        async with trio.open_nursery() as nursery:
            for each in (a, b, c):
                nursery.start_soon(each, ctx)

    return scenario(calling(it), lambda record, shop: len(shop.standing) in (0, 3))


def a_point_of_no_return():
    async def it(ctx: ToolContext):
        await b(ctx)
        await ctx.keep_effects()
        await c(ctx)
        await trio.sleep(100)

    agent = scripted(call("a"), call("it"), "done", tools=[a, tool(it, timeout=50)])
    return scenario(agent, lambda record, shop: "c" not in shop.standing)


def another_way_to_pay():
    async def it(ctx: ToolContext):
        try:
            await c(ctx)
        except EffectFailed:
            await b(ctx)

    return scenario(calling(it), lambda record, shop: len(shop.standing) <= 1)


def a_child_that_sleeps_and_asks():
    async def it(ctx: ToolContext):
        await a(ctx)
        await ctx.sleep(3600)
        return await ctx.ask("sure?", timeout=60)

    tools = [AgentTool(calling(it, "child"))]
    agent = scripted(call("child", request="go"), "done", tools=tools)
    return scenario(agent, answer=lambda question: "yes")


def a_question_beside_a_slow_call():
    async def asks(ctx: ToolContext):
        await ctx.sleep(1)
        try:
            return await ctx.ask("sure?", timeout=30)
        except Expired:
            return "too late"

    async def slow():
        await trio.sleep(20)

    agent = scripted([call("asks"), call("slow")], "done", tools=[asks, slow])
    return scenario(agent, answer=lambda question: "yes")


def a_question_that_races_a_sleep():
    async def it(ctx: ToolContext):
        async def first(wait, *args):
            await wait(*args)
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(first, ctx.ask, "sure?")
            nursery.start_soon(first, ctx.sleep, 600)
        await b(ctx)

    return scenario(calling(it), answer=lambda question: NO_ANSWER)


def approvals_that_expire():
    async def defers(ctx: ToolContext):
        await a(ctx)
        return Deferred(timeout=100)

    async def confirms(n: int): ...

    def answer(question):
        return Decline("no") if question.tool == "defers" else question.args["n"] or NO_ANSWER

    tools = [defers, tool(confirms, confirm=True, confirm_timeout=50)]
    agent = scripted([call("confirms", n=0), call("defers")], "done", tools=tools)
    return scenario(agent, lambda record, shop: not shop.standing, answer=answer)


def a_workflow():
    async def hangs(ctx: ToolContext):
        await b(ctx)
        await trio.sleep(100)

    async def flow(ctx):
        with contextlib.suppress(EffectFailed):
            await a(ctx)
        await ctx.sleep(86400)
        both = Parallel("both", [calling(hangs, "one"), scripted("hi", name="two")])
        failed = await ctx.run(both, "try", timeout=50, on_error="return")
        await ctx.keep_effects()
        await ctx.ask("go on?")
        await ctx.run(scripted("bye", name="last"), "finish")
        return bool(failed.error)

    return scenario(
        Workflow("flow", flow), lambda record, shop: "b" not in shop.standing, answer=lambda q: 1
    )


RIGHT = [
    a_tool_that_fails,
    side_by_side,
    a_point_of_no_return,
    another_way_to_pay,
    a_child_that_sleeps_and_asks,
    a_question_beside_a_slow_call,
    a_question_that_races_a_sleep,
    approvals_that_expire,
    a_workflow,
]


@pytest.mark.parametrize("budget", [12, pytest.param(300, marks=pytest.mark.slow)])
@pytest.mark.parametrize("build", RIGHT)
def test_a_program_that_is_right_passes(build, budget):
    assert explore(build, budget=budget).schedules == budget
