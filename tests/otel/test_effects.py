"""Effects, checks, undos and waits in spans and metrics, as the real SDK exports them."""

import pytest
import trio
from opentelemetry.trace import StatusCode

from tests.otel.test_metrics import Meter
from tests.otel.test_otel import outline
from tests.support.basics import finish, scripted
from tests.support.shop import Shop, statuses
from trioagent import (
    AgentTool,
    Decline,
    Detach,
    EffectContext,
    Expired,
    Retry,
    Runner,
    ToolContext,
    effect,
)
from trioagent.otel import Tracing
from trioagent.testing import call

_KIND_AND_OUTCOME = "trioagent.wait.kind", "trioagent.wait.outcome"
_ENDS = ("sleep", "woken"), ("input", "expired"), ("input", "withdrawn"), ("input", "declined")


def troubled_booking(tracing):
    """The first charge is lost on its way, the tool then raises, and the first undo fails."""
    shop = Shop()
    charge = shop.effect("charge", retry=Retry(attempts=2))
    shop.fail_in("before charge", ConnectionError("secret error"))
    shop.fail_in("undo charge")

    async def book(ctx: ToolContext):
        await charge(ctx, "secret card")
        raise ValueError("sold out")

    agent = scripted(call("book"), "sorry", tools=[book])
    return Runner(agent, effects=[charge], tracing=tracing)


def values(span, *names):
    return tuple(span.attributes.get(f"trioagent.effect.{name}") for name in names)


@pytest.mark.parametrize("content", [False, True])
async def test_each_attempt_check_and_undo_is_a_span(provider, content):
    async with troubled_booking(Tracing(provider, content=content)) as runner:
        record = await runner.run("go")
        await runner.try_undos(record.id)
    spans = [span for span in provider.spans() if span.name.endswith(" charge")]
    assert [(span.name, *values(span, "attempt", "outcome")) for span in spans] == [
        ("effect charge", 1, "raised"),
        ("check charge", 1, "not_done"),
        ("effect charge", 2, "returned"),
        ("undo charge", 1, "raised"),
        ("undo charge", 2, "returned"),
    ]
    failed = [span.status.status_code is StatusCode.ERROR for span in spans]
    assert failed == [True, False, False, True, False]
    ids = {(*values(span, "key"), span.attributes["trioagent.run.id"]) for span in spans}
    assert ids == {(record.effects[0].key, record.id)}
    assert outline(provider.spans())[3:] == [
        " execute_tool book",
        "  check charge",
        "  effect charge",
        "  effect charge",
        " undo charge",
        "undo charge",
    ]
    assert ("secret" in "".join(span.to_json() for span in provider.spans())) == content
    if content:
        told = values(spans[2], "arguments", "result")
        assert told == ('{"what":"secret card"}', '"charge-secret card"')


async def test_an_effect_that_a_stop_cuts_off_is_no_error(provider):
    shop = Shop()
    shop.hang_in("charge")
    agent = scripted(call("charge"), "paid", tools=[shop.effect("charge")])
    async with Runner(agent, tracing=Tracing(provider)) as runner:
        async with runner.start("go") as run:
            await shop.hung()
            run.stop(Detach())
        await finish(runner, run.id)
    first, second = (span for span in provider.spans() if values(span, "name") == ("charge",))
    assert values(first, "role", "outcome") == ("effect", "cut_off")
    assert first.attributes["trioagent.stop.reason"] == "Detach"
    assert first.status.status_code is StatusCode.UNSET
    assert values(second, "role", "outcome") == ("check", "returned")


async def test_a_result_that_is_no_json_is_left_out_and_still_counts_as_run(provider):
    @effect
    async def odd(ctx: EffectContext):
        return object()

    agent = scripted(call("odd"), "done", tools=[odd])
    async with Runner(agent, tracing=Tracing(provider, content=True)) as runner:
        record = await runner.run("go")
    assert record.effects[0].error.startswith("it ran")
    [span] = (span for span in provider.spans() if span.name == "effect odd")
    assert values(span, "outcome", "result") == ("returned", None)


async def test_a_failed_undo_shows_in_the_metrics():
    meter = Meter()
    async with troubled_booking(meter.tracing) as runner:
        assert statuses(await runner.run("go")) == [("charge", "undo_due")]
    [left] = meter.points("trioagent.effects.unsettled")
    assert (left.value, *values(left, "name", "status")) == (1, "charge", "undo_due")
    calls = meter.points("trioagent.effect.duration")
    assert {values(point, "role", "outcome"): point.count for point in calls} == {
        ("effect", "raised"): 1,
        ("check", "not_done"): 1,
        ("effect", "returned"): 1,
        ("undo", "raised"): 1,
    }


async def wait_in_every_way(tracing):
    async def patient(ctx: ToolContext):
        await ctx.sleep(60)
        with pytest.raises(Expired):
            await ctx.ask("secret question", timeout=60)
        with trio.move_on_after(1):
            await ctx.ask(None, key="briefly")
        await ctx.ask(None, key="again")

    child = scripted(call("patient"), "ok", name="child", tools=[patient])
    agent = scripted(call("child", request="x"), "done", tools=[AgentTool(child)])
    async with Runner(agent, tracing=tracing) as runner:
        record = await runner.run("go")
        for _ in range(2):
            await trio.sleep(61)
            [record] = await runner.recover()
        await runner.answer(record.id, {record.questions[0].id: Decline("secret reason")})
        assert [each.status for each in await runner.recover()] == ["completed"]


@pytest.mark.parametrize("content", [False, True])
async def test_a_wait_begins_and_ends_once_in_the_spans_of_its_own_run(
    provider, content, autojump_clock
):
    await wait_in_every_way(Tracing(provider, content=content))
    told = [
        (span.name, event.name, *map(event.attributes.get, _KIND_AND_OUTCOME))
        for span in provider.spans()
        for event in span.events
    ]
    assert told == [
        ("invoke_agent child", f"trioagent.wait.{name}", kind, outcome if name == "ended" else None)
        for kind, outcome in _ENDS
        for name in ("began", "ended")
    ]
    roots = [span.attributes for span in provider.spans() if span.name == "invoke_agent agent"]
    assert [
        ("trioagent.run.wakes_at" in root, root.get("trioagent.run.open_questions"))
        for root in roots
    ] == [(True, None), (True, 1), (False, 1), (False, None)]
    exported = "".join(span.to_json() for span in provider.spans())
    assert ["secret question" in exported, "secret reason" in exported] == [content] * 2


async def test_waits_are_counted_and_a_waking_is_no_lapsed_lease(autojump_clock):
    await wait_in_every_way((meter := Meter()).tracing)
    ended = meter.points("trioagent.waits.ended")
    assert {
        tuple(map(p.attributes.get, _KIND_AND_OUTCOME)): p.value for p in ended
    } == dict.fromkeys(_ENDS, 1)
    assert sum(point.count for point in meter.points("trioagent.waits.lateness")) == 2
    assert meter.total("trioagent.leases.lapsed") == meter.total("trioagent.runs.pickups") == 0
