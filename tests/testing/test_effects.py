"""The race kit on scenarios with effects and waits."""

import contextlib
import sqlite3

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
    Runner,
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
    audit,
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


@pytest.mark.parametrize("budget", [4, pytest.param(60, marks=pytest.mark.slow)])
@pytest.mark.parametrize("build", RIGHT)
def test_a_program_that_is_right_passes(build, budget):
    assert explore(build, budget=budget).schedules == budget


# What the kit does to a scenario.


def test_each_request_is_lost_or_delayed_once():
    def check(record, shop):
        ends.add((*shop.standing, *(each.status for each in record.effects)))

    ends = set()
    faults = ["lose_request", "lose_reply", "delay_request"]
    report = explore(lambda: scenario(calling(sells_two), check), faults=faults, pairs=False)
    assert (report.by_kind, report.every_step) == (dict.fromkeys(faults, 2), True)
    assert ends == {("a", "b", "done", "done"), ("failed",)}


@pytest.mark.slow
def test_checks_and_undos_are_made_to_fail_and_are_tried_again():
    def check(record, shop):
        tries.update(each.undo_tries for each in record.effects)
        return record.status == "completed" or not shop.standing

    tries = set()
    faults = ["abort", "fail_check", "fail_undo"]
    report = explore(lambda: scenario(calling(sells_two), check), faults=faults, budget=40)
    assert (report.by_kind.keys(), tries) == (set(faults), {0, 1, 2})


@pytest.mark.slow
def test_a_fault_inside_an_undo_finds_one_that_cannot_be_repeated():
    def build():
        @effect
        async def take(ctx: EffectContext) -> None:
            balance.append(-5)

        @take.undo
        async def give_back(ctx: EffectContext, result: None) -> None:
            balance.append(5 if balance else 0)
            await trio.sleep(1)

        balance = []
        agent = scripted(call("take"), "done", tools=[take])
        return Scenario(agent, "go", check=lambda record: sum(balance) <= 0)

    explore(build, faults=["abort", "crash"], pairs=False)
    with pytest.raises(RaceFound) as caught:
        explore(build, faults=["abort", "crash"])
    assert caught.value.timeline.count("the undo of take is entered") == 2


def test_a_timeout_that_is_too_short_for_the_service_is_found():
    def build():
        return scenario(scripted(call("sell"), "ok", tools=[sale(timeout=1, retry=Retry(2))]))

    with pytest.raises(RaceFound, match="created twice") as caught:
        explore(build, faults=["lose_reply", "delay_request"])
    assert "delay_request strikes" in caught.value.timeline
    with pytest.raises(RaceFound, match="created twice"):
        explore(build, replay=caught.value.token)


@pytest.mark.parametrize(
    ("fault", "result", "seconds"),
    [
        (None, "yes", 21),
        (Fault("answer", 0), "yes", 1.1),
        (Fault("answer", 0, "deadline"), "yes", 31),
        (Fault("expire", 0), "too late", 31),
    ],
)
def test_a_question_is_answered_at_rest_or_live_or_at_its_deadline(fault, result, seconds):
    def build():
        async def asks(ctx: ToolContext):
            await ctx.sleep(1)
            try:
                answer = await ctx.ask("sure?", timeout=30)
            except Expired:
                answer = "too late"
            heard.append((answer, trio.current_time()))

        async def slow():
            await trio.sleep(21)

        agent = scripted([call("asks"), call("slow")], "done", tools=[asks, slow])
        return scenario(agent, answer=lambda question: "yes")

    heard = []
    explore(build, replay=Schedule([fault] if fault else []))
    assert heard[-1] == (result, pytest.approx(seconds, abs=0.01))


async def asks_for_a_day(ctx: ToolContext):
    await ctx.ask("sure?", timeout=86400)


async def asks_for_ever(ctx: ToolContext):
    await ctx.ask("sure?")


def test_a_question_that_gets_no_answer_expires():
    report = explore(lambda: scenario(calling(asks_for_a_day), effects=[]), budget=1)
    assert report.caveats == ("it gets TOOL_ERROR with no fault",)
    with pytest.raises(ScenarioError, match="NO_ANSWER would leave it open"):
        explore(lambda: scenario(calling(asks_for_ever), answer=lambda question: NO_ANSWER))


def test_a_run_that_fails_once_it_is_woken_is_not_passed():
    def build(**options):
        async def flow(ctx):
            await ctx.sleep(3600)
            if failures:
                raise failures.pop()

        failures = [KeyError("once")]
        return Scenario(Workflow("flow", flow), "go", **options)

    with pytest.raises(ScenarioError, match="the run failed: KeyError"):
        explore(build)
    explore(lambda: build(resume_on=KeyError), budget=1)


def test_real_time_takes_effects_in_threads():
    def build():
        @effect
        def put(ctx: EffectContext) -> None:
            things.append(ctx.key)

        @put.check
        def find(ctx: EffectContext) -> NotDone | None:
            return None if ctx.key in things else NOT_DONE

        @put.undo
        def take(ctx: EffectContext, result: None) -> None:
            things[:] = [key for key in things if key != ctx.key]

        things = []
        agent = scripted(call("put"), "done", tools=[put])
        return Scenario(agent, "go", check=lambda r: len(things) == (r.status == "completed"))

    explore(build, realtime=True, faults=["abort", "crash"], budget=12, pairs=False)


def test_bad_input():
    with pytest.raises(TypeError, match="put this one in a list"):
        Scenario(scripted(), "go", effects=a)
    with pytest.raises(TypeError, match="tolerate must be an exception class"):
        Scenario(scripted(), "go", tolerate=[OSError])
    with pytest.raises(ValueError, match="only answer can take"):
        Fault("expire", 0, "deadline")


@pytest.mark.parametrize(
    ("damage", "promise"),
    [
        ("UPDATE shared_state SET data = replace(data, '\"done\"', '\"running\"')", 12),
        ('UPDATE shared_state SET data = replace(data, \'"name":"b"\', \'"name":"a"\')', 11),
        ("UPDATE events SET data = replace(data, 'wait_', 'x') WHERE data LIKE '%TimeUp%'", 13),
    ],
)
async def test_an_audit_knows_effects_and_waits(tmp_path, damage, promise):
    async def it(ctx: ToolContext):
        await ctx.sleep(0)
        await sells_two(ctx)

    async with Runner(calling(it), store=(path := tmp_path / "a"), effects=[a, b]) as runner:
        await runner.run("go", deps=FakeService(latency=0))
    assert await audit(path) == []
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute(damage)
    assert [violation.promise for violation in await audit(path)][:1] == [promise]
