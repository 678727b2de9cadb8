"""The race kit passes no code that has failed by itself, and names what it has not reached."""

import asyncio
import logging
import re

import pytest
import trio

from tests.support.basics import scripted
from tests.testing.test_effects import calling, sale, scenario
from trioagent import Hooks, ToolContext, Toolset, cleanup, effect, tool
from trioagent.testing import FakeService, RaceFound, ScenarioError, call, explore


async def naps():
    await trio.sleep(1)


async def crashes(*args):
    raise KeyError("oops")


async def hangs(*args):
    await trio.sleep_forever()


async def is_for_asyncio(state, ctx):
    await asyncio.sleep(1)


def with_cleanup(function):
    async def it(ctx: ToolContext):
        ctx.add_cleanup(function)

    return calling(it)


def when_stopped(function):
    async def it(*args):
        try:
            await trio.sleep(1)
        except trio.Cancelled:
            with cleanup(5):
                await function()
            raise

    return it


def unwinding(function):
    async def it():
        await when_stopped(function)()

    return calling(it)


class Closes(Toolset):
    def __init__(self, function):
        self.function = function

    async def get_tools(self, ctx):
        return []

    async def aclose(self):
        await self.function()


def with_effect(*, check=None, undo=None, **options):
    async def asks(ctx, what):
        return await check()

    async def undoes(ctx, result, what):
        await undo()

    made = sale(check=not check, undo=not undo)
    if check:
        made.check(asks)
    if undo:
        made.undo(undoes)
    return scenario(scripted(call("sell"), "done", tools=[made]), effects=[], **options)


def with_a_forgotten_effect():
    async def it(ctx: ToolContext):
        await sale()(ctx)

    return scenario(calling(it))


def with_a_result_that_is_not_json():
    async def odd(ctx):
        return object()

    return scenario(scripted(call("odd"), "done", tools=[effect(odd)]))


def with_handler(handler, **options):
    return scenario(calling(naps), on_abort=handler, **options)


FAILURES = {
    "abort handler .* failed: RuntimeError: no running": lambda: with_handler(is_for_asyncio),
    "abort handler .* failed: TypeError": lambda: with_handler(lambda state, ctx: 5),
    "abort handler .* did not finish": lambda: with_handler(hangs),
    "a cleanup of the tool it failed: KeyError": lambda: scenario(with_cleanup(crashes)),
    "a cleanup of the tool it overran": lambda: scenario(with_cleanup(hangs)),
    "the tool it .* while it was stopping: KeyError": lambda: scenario(unwinding(crashes)),
    "cleanup at .* overran its 5 s": lambda: scenario(unwinding(hangs)),
    "run run raised while it was stopping: KeyError": lambda: scenario(
        scripted("hi", hooks=Hooks(before_model=when_stopped(crashes)))
    ),
    "Closes failed: KeyError": lambda: scenario(scripted("hi", tools=[Closes(crashes)])),
    "Closes took over 10 s": lambda: scenario(scripted("hi", tools=[Closes(hangs)])),
    "the confirm of it failed": lambda: scenario(
        calling(naps, confirm=crashes), answer=lambda question: True
    ),
    "the check of sell .* raised: KeyError": lambda: with_effect(check=crashes),
    "the check of sell timed out": lambda: with_effect(check=hangs),
    "the check of sell must return": lambda: with_effect(check=naps),
    "the undo of the effect sell .* KeyError": lambda: with_effect(undo=crashes),
    "the undo of sell timed out": lambda: with_effect(undo=hangs),
    "the effect sell is unknown to the runner": with_a_forgotten_effect,
    "the effect odd .* ran, but": with_a_result_that_is_not_json,
}


@pytest.mark.parametrize(
    "says",
    [
        pytest.param(says, marks=[pytest.mark.slow] * bool(re.search("sell|stopping|5 s", says)))
        for says in FAILURES
    ],
)
def test_code_that_fails_by_itself_is_reported(says):
    fault = "cancel" if "check of" in says else "abort"
    with pytest.raises((RaceFound, ScenarioError), match=f"{says}.*No fault explains it"):
        explore(FAILURES[says], faults=[fault], pairs=False)


def test_it_is_reported_though_the_log_is_silenced():
    logging.disable()
    try:
        with pytest.raises(RaceFound, match="tolerate=KeyError") as caught:
            explore(lambda: with_handler(crashes), faults=["abort"])
        assert logging.root.manager.disable == logging.CRITICAL
    finally:
        logging.disable(logging.NOTSET)
    assert (type(caught.value.__cause__), caught.value.promise) == (KeyError, None)


@pytest.mark.slow
def test_a_failure_that_is_meant_can_be_tolerated():
    def build(kind):
        return with_effect(undo=crashes, on_abort=crashes, tolerate=kind)

    report = explore(lambda: build(KeyError), faults=["abort"], budget=15)
    assert not [each for each in report.caveats if each.endswith("never called")]
    with pytest.raises(RaceFound, match="KeyError"):
        explore(lambda: build(OSError), faults=["abort"], budget=15)


def test_a_failure_that_the_test_has_planned_is_not_reported():
    def build():
        async def cancels():
            await service.cancel("k")

        service = FakeService()
        service.lose_request()
        return scenario(with_cleanup(cancels))

    explore(build, budget=1)


@pytest.mark.slow
def test_a_tool_may_fail_as_it_is_stopped():
    async def fails():
        with cleanup(5):
            await trio.sleep(1)
        raise OSError

    async def translates():
        try:
            await trio.sleep(1)
        except trio.Cancelled as cancel:
            raise OSError from cancel

    agent = scripted([call("fails"), call("translates")], "done", tools=[fails, tool(translates)])
    explore(lambda: scenario(agent), faults=["cancel"], pairs=False)


def test_the_report_names_what_no_schedule_has_reached():
    report = explore(lambda: with_effect(undo=crashes, on_abort=crashes), faults=["lose_request"])
    assert report.caveats == (
        "the abort handler was never called",
        "the undo of sell was never called",
    )


def test_the_report_names_an_undo_that_has_always_had_a_result():
    def build():
        bank = FakeService()

        @effect(timeout=10)
        async def charge(ctx, cents: int) -> str:
            return await bank.create(cents, key=ctx.key)

        @charge.undo
        async def refund(ctx, receipt, cents):
            await bank.cancel(ctx.key)

        async def it(ctx: ToolContext):
            await charge(ctx, 900)
            raise LookupError("sold out")

        return scenario(calling(it), effects=[charge], same_outcome=False)

    caveat = "the undo of charge was never called with None"
    assert caveat in explore(build, faults=["fail_undo"], pairs=False).caveats
    assert caveat not in explore(build, faults=["lose_reply"], pairs=False).caveats


def test_faults_that_cannot_land_are_no_pass():
    with pytest.raises(ScenarioError, match="fail_undo would find nothing to strike"):
        explore(with_effect, faults=["fail_undo"])
