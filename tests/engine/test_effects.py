"""Making an effect: it is stored, never repeated, checked when in doubt, and refused when wrong."""

import dataclasses
import datetime
import decimal
import itertools
import threading
import time

import pydantic
import pytest
import trio

from tests.support.basics import Gate, finish, results, scripted, stop_in
from tests.support.shop import Shop, statuses
from trioagent import (
    NOT_DONE,
    Abort,
    AgentTool,
    Detach,
    EffectContext,
    EffectFailed,
    EffectUncertain,
    Hooks,
    MemoryStore,
    Retry,
    RunIncompatible,
    Runner,
    ToolContext,
    effect,
    tool,
)
from trioagent.testing import call


def runner_of(body, effects, **options):
    """A runner whose agent makes one call, which runs `body(ctx)`."""

    async def work(ctx: ToolContext):
        return await body(ctx)

    return Runner(scripted(call("work"), "done", tools=[work]), effects=effects, **options)


async def outcome_of(body, effects, **options):
    """Return the record of a run of `body`, and the result of its call."""
    async with runner_of(body, effects, **options) as runner:
        record = await runner.run("go")
        [result] = await results(runner, record.id)
    return record, result


async def cut_off(runner, shop, reason=None):
    async with runner.start("go") as run:
        await shop.hung()
        run.stop(reason or Detach())
    return run.record


def catching(made):
    async def body(ctx):
        try:
            return await made(ctx)
        except EffectFailed as error:
            return type(error).__name__

    return body


async def test_a_resume_repeats_no_effect_that_is_done(store):
    shop, gate = Shop(), Gate()
    hold, charge = shop.effect("hold"), shop.effect("charge")

    async def book(ctx):
        held = await hold(ctx, "flight")
        await gate.tool(ctx)
        return [held, await charge(ctx, what="card")]

    async with runner_of(book, shop.effects, store=store) as runner:
        stopped = await stop_in(runner, gate, Detach())
        gate.open()
        record = await finish(runner, stopped.id)
        assert (await runner.get(record.id)).effects == record.effects
        assert (await results(runner, record.id))[0].value == ["hold-flight", "charge-card"]
    assert shop.log == ["hold", "charge"]
    first = record.effects[0]
    assert (first.args, first.result, first.attempts) == ({"what": "flight"}, "hold-flight", 1)
    assert first.call_id == record.receipts[0].call_id
    assert set(shop.standing) == {each.key for each in record.effects}


async def test_it_is_stored_before_it_is_entered_and_before_its_result_is_seen(store):
    seen = []

    @effect
    async def pay(ctx: EffectContext, cents: int = 900) -> int:
        [stored] = (await runner.get(ctx.run_id)).effects
        seen.append((stored.status, stored.args, stored.key == ctx.key, ctx.user, ctx.deps))
        return cents

    async def body(ctx):
        await pay(ctx)
        seen.append(statuses(await runner.get(ctx.run_id)))

    async with runner_of(body, [pay], store=store) as runner:
        await runner.run("go", user="ann", deps="bank")
    assert seen == [("running", {"cents": 900}, True, "ann", "bank"), [("pay", "done")]]


async def test_each_call_label_and_run_has_its_own_key():
    shop = Shop()
    pay = shop.effect("pay")

    async def work(ctx: ToolContext):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(pay, ctx)
            nursery.start_soon(pay.keyed("second"), ctx)

    agent = scripted(call("work"), call("work"), "done", tools=[work])
    async with Runner(agent, effects=[pay]) as runner:
        for _ in range(2):
            await runner.run("go", run_id="same", session="s")
            await runner.delete_session("s")
    assert len(shop.standing) == 8


@dataclasses.dataclass
class Leg:
    day: datetime.date
    price: decimal.Decimal


class Ticket(pydantic.BaseModel):
    legs: tuple[Leg, ...] = pydantic.Field(alias="Legs")
    seats: set[str]


async def test_values_come_back_as_their_types_fresh_and_resumed(store):
    gate, got = Gate(), []
    leg = Leg(datetime.date(2030, 1, 2), decimal.Decimal("9.10"))

    @effect
    async def issue(ctx: EffectContext, leg: Leg, loose, /, *, seats: set[str]) -> Ticket:
        got.append((leg, loose))
        return Ticket(Legs=(leg,), seats=seats)

    async def body(ctx):
        got.append(await issue(ctx, leg, (1, "\ud800"), seats={"1A", "1B"}))
        await gate.tool(ctx)

    async with runner_of(body, [issue], store=store) as runner:
        stopped = await stop_in(runner, gate, Detach())
        gate.open()
        await finish(runner, stopped.id)
    ticket = Ticket(Legs=(leg,), seats={"1A", "1B"})
    assert got == [(leg, [1, "\ud800"]), ticket, ticket]


@pytest.mark.parametrize(
    ("options", "where", "log", "outcome"),
    [
        ({}, "pay", ["pay", "check pay"], "pay-it"),
        ({}, "before pay", ["check pay", "pay"], "pay-it"),
        ({"replay": False}, "before pay", ["check pay", "pay"], "pay-it"),
        ({"check": False}, "pay", ["pay", "pay"], "pay-it"),
        ({"check": False, "replay": False}, "pay", ["pay", "undo pay"], "EffectUncertain"),
    ],
)
async def test_what_follows_an_attempt_that_was_cut_off(options, where, log, outcome):
    shop = Shop()
    pay = shop.effect("pay", **options)
    shop.hang_in(where)
    async with runner_of(catching(pay), [pay]) as runner:
        stopped = await cut_off(runner, shop)
        assert statuses(stopped) == [("pay", "running")]
        await finish(runner, stopped.id)
        assert (await results(runner, stopped.id))[0].value == outcome
    assert shop.log == log


async def test_not_done_counts_only_once_a_request_can_no_longer_land(autojump_clock):
    shop = Shop()
    pay = shop.effect("pay", timeout=20)
    shop.hang_in("before pay")
    async with runner_of(pay, [pay]) as runner:
        stopped = await cut_off(runner, shop)
        async with runner.resume(stopped.id) as run:
            await trio.sleep(19.9)
            shop.standing[stopped.effects[0].key] = "landed late"
            record = await run.wait()
    assert shop.log == ["check pay", "check pay"]
    assert record.effects[0].result == "landed late"


async def test_a_step_of_the_stores_clock_does_not_make_not_done_count_early(tmp_path, monkeypatch):
    shop, real = Shop(), time.time
    pay = shop.effect("pay", timeout=600)
    shop.hang_in("before pay")
    shop.hang_in("check pay", 0)
    async with runner_of(pay, [pay], store=tmp_path / "runs.db") as runner:
        stopped = await cut_off(runner, shop)
        monkeypatch.setattr(time, "time", lambda: real() + 3600)
        async with runner.resume(stopped.id):
            await shop.hung()
            await trio.sleep(0.1)
    assert shop.log == ["check pay"]


class ReadTimeout(Exception):
    """A client's own error for a request that it has given up on."""


def caused_by(cause):
    error = OSError("the request failed")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "waits"),
    [
        (ReadTimeout(), True),
        (caused_by(ConnectionResetError()), True),
        (caused_by(ConnectionRefusedError()), False),
    ],
)
async def test_a_request_that_its_client_has_lost_sight_of_counts_as_cut_off(
    error, waits, autojump_clock
):
    shop = Shop()
    pay = shop.effect("pay", timeout=20, retry=Retry(2, delay=0))
    shop.fail_in("before pay", error)
    await outcome_of(pay, [pay])
    assert (trio.current_time() >= 20) is waits
    assert shop.log[-2:] == ["check pay", "pay"]


@pytest.mark.parametrize(
    ("options", "troubles", "log", "outcome", "status"),
    [
        ({}, {"pay": 1}, "pay check", "pay-it", "done"),
        ({}, {"before pay": 1}, "check", "EffectFailed", "failed"),
        ({"check": False}, {"before pay": 1}, "undo", "EffectUncertain", "undone"),
        ({"undo": False}, {"pay": 1, "check pay": 1}, "pay check", "EffectUncertain", "uncertain"),
        ({"retry": Retry(3)}, {"before pay": 2}, "check check pay", "pay-it", "done"),
        ({"retry": Retry(3)}, {"before pay": 3}, "check check check", "EffectFailed", "failed"),
        ({"retry": Retry(3, on=KeyError)}, {"before pay": 1}, "check", "EffectFailed", "failed"),
        ({"retry": Retry(3), "check": False}, {"pay": 2}, "pay pay pay", "pay-it", "done"),
        (
            {"retry": Retry(3)},
            {"before pay": 1, "check pay": 1},
            "check check pay",
            "pay-it",
            "done",
        ),
        (
            {"retry": Retry(3), "undo": False},
            {"before pay": 1, "check pay": 2},
            "check check",
            "EffectUncertain",
            "uncertain",
        ),
    ],
)
async def test_what_follows_an_error(options, troubles, log, outcome, status, autojump_clock):
    shop = Shop()
    pay = shop.effect("pay", **options)
    for step, times in troubles.items():
        shop.fail_in(step, times=times)
    record, result = await outcome_of(catching(pay), [pay])
    assert [line.split()[0] for line in shop.log] == log.split()
    assert (result.value, statuses(record)) == (outcome, [("pay", status)])


async def test_the_pauses_between_attempts_grow_up_to_their_limit(autojump_clock):
    times, attempts = [], []

    @effect(retry=Retry(7, delay=1, max_delay=10))
    async def flaky(ctx: EffectContext):
        times.append(trio.current_time())
        attempts.append(ctx.attempt)
        raise ConnectionError

    await outcome_of(catching(flaky), [flaky])
    pauses = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert attempts == [1, 2, 3, 4, 5, 6, 7]
    assert 1 <= pauses[0] < pauses[1] < pauses[2] < pauses[3]
    assert max(pauses) <= 10
    assert pauses[4] != pauses[5]


async def test_a_stored_failure_is_given_back_and_a_resume_gets_no_new_attempts(autojump_clock):
    shop, gate, errors = Shop(), Gate(), []
    pay = shop.effect("pay", retry=Retry(2))
    shop.fail_in("before pay", times=2)

    async def body(ctx):
        with pytest.raises(EffectFailed) as caught:
            await pay(ctx)
        errors.append((caught.value.error_type, str(caught.value)))
        await gate.tool(ctx)

    async with runner_of(body, [pay]) as runner:
        stopped = await stop_in(runner, gate, Detach())
        gate.open()
        await finish(runner, stopped.id)
    assert (
        errors == [("ConnectionError", "the effect pay did not happen: ConnectionError: lost")] * 2
    )
    assert shop.log == ["check pay"] * 2


async def test_its_timeout_cuts_an_attempt_off(autojump_clock):
    shop = Shop()
    pay = shop.effect("pay", timeout=5, retry=Retry(2, delay=0))
    shop.hang_in("before pay")
    record, _ = await outcome_of(pay, [pay])
    assert (shop.log, record.effects[0].attempts) == (["check pay", "pay"], 2)


async def test_one_that_returns_within_the_grace_is_done_and_so_is_its_call(store):
    entered, release = threading.Event(), threading.Event()

    @effect
    def pay(ctx: EffectContext) -> str:
        entered.set()
        release.wait(30)
        return "paid"

    async with Runner(scripted(call("pay"), "done", tools=[pay]), store=store) as runner:
        async with runner.start("go") as run:
            await trio.to_thread.run_sync(entered.wait)
            run.stop(Detach())
            await trio.testing.wait_all_tasks_blocked()
            release.set()
        assert (run.record.status, statuses(run.record)) == ("detached", [("pay", "done")])
        assert (await results(runner, run.id))[0].value == "paid"


async def test_nothing_is_entered_again_while_a_thread_of_it_runs_on(store):
    entered, release, log = threading.Event(), threading.Event(), []

    @effect
    def pay(ctx: EffectContext) -> str:
        entered.set()
        release.wait(30)
        log.append("paid")
        return "paid"

    @pay.check
    async def find(ctx):
        checked.set()
        return "found" if log else NOT_DONE

    checked = trio.Event()
    async with runner_of(pay, [pay], store=store, grace=0) as runner:
        async with runner.start("go") as run:
            await trio.to_thread.run_sync(entered.wait)
            run.stop(Detach())
        async with runner.resume(run.id) as run:
            await checked.wait()
            await trio.sleep(0.1)
            release.set()
            record = await run.wait()
    assert (log, record.effects[0].result, record.effects[0].attempts) == (["paid"], "found", 1)


async def test_one_that_a_stop_has_kept_from_being_entered_is_not_recorded():
    shop = Shop()
    pay = shop.effect("pay")

    async def body(ctx):
        run.stop(Abort())
        await pay(ctx)

    async with runner_of(body, [pay]) as runner, runner.start("go") as run:
        await run.wait()
    assert (shop.log, run.record.effects) == ([], ())


async def test_an_effect_is_a_tool_that_can_be_confirmed():
    @effect
    async def refund(ctx: EffectContext, cents: int, currency: str = "EUR") -> str:
        """Give money back.

        Args:
            cents: How much.
        """
        return f"{cents} {currency}"

    agent = scripted(call("refund", cents=900), "done", tools=[tool(refund, confirm=True)])
    async with Runner(agent) as runner:
        record = await runner.run("go")
        record = await finish(runner, record.id, answers={record.questions[0].id: True})
    [spec] = agent.model.requests[0].tools
    assert (spec.description, list(spec.parameters["properties"])) == (
        "Give money back.",
        ["cents", "currency"],
    )
    assert record.effects[0].result == "900 EUR"


# Code that has changed.


async def detached_after(pay, store):
    gate = Gate()

    async def body(ctx):
        await pay(ctx, "900")
        await gate.tool(ctx)

    async with runner_of(body, [pay], store=store) as runner:
        return await stop_in(runner, gate, Detach())


async def test_other_arguments_make_the_run_incompatible_whatever_is_caught(store):
    shop = Shop()
    pay, other = shop.effect("pay"), shop.effect("other")
    stopped = await detached_after(pay, store)

    async def changed(ctx):
        try:
            await pay(ctx, "1000")
        except BaseException:
            with pytest.raises(trio.Cancelled):
                await other(ctx)
            return "went on"

    async def hide(ctx, call, error):
        return "hidden"

    hooks = Hooks(on_tool_error=hide)
    async with runner_of(changed, shop.effects, store=store, hooks=hooks) as runner:
        with pytest.raises(RunIncompatible, match=r"900.*1000"):
            await finish(runner, stopped.id)
        assert await results(runner, stopped.id) == []
    async with runner_of(lambda ctx: pay(ctx, "900"), [pay], store=store) as runner:
        assert (await finish(runner, stopped.id)).status == "completed"
    assert shop.log == ["pay"]


async def with_new_default(ctx, what: str, currency: str = "JPY") -> str: ...
async def with_other_type(ctx, what: list[str]) -> str: ...
async def with_other_result(ctx, what: str) -> int: ...


@pytest.mark.parametrize("function", [None, with_new_default, with_other_type, with_other_result])
async def test_an_open_calls_effect_must_still_be_there_and_fit(function, store):
    stopped = await detached_after(Shop().effect("pay"), store)
    effects = [effect(function, name="pay")] if function else []
    async with runner_of(None, effects, store=store) as runner:
        with pytest.raises(RunIncompatible, match="pay"):
            await finish(runner, stopped.id)
        assert await runner.get(stopped.id) == stopped
        assert [error.run_id for error in await runner.check()] == [stopped.id]


# Bad input.


async def noop(ctx: EffectContext, value=None):
    return value


class Card(pydantic.BaseModel):
    number: pydantic.SecretStr


@dataclasses.dataclass
class Paid:
    reference: str


@dataclasses.dataclass
class Declined:
    reference: str


async def either(ctx: EffectContext, outcomes: list[Paid | Declined]): ...


async def typed(ctx: EffectContext, cents: int = 0, card: Card | None = None): ...


async def twice(ctx, made):
    await made(ctx)
    await made(ctx)


async def too_many(ctx, made):
    for number in range(1001):
        await made.keyed(str(number))(ctx)


@pytest.mark.parametrize(
    ("function", "use", "error", "entered"),
    [
        (noop, lambda ctx, made: made(ctx, object()), "argument value of noop is not JSON", 0),
        (noop, lambda ctx, made: made(ctx, "x" * 2**20), "over the limit of 1 MiB", 0),
        (noop, lambda ctx, made: made(ctx, 1, 2), "called wrongly", 0),
        (noop, lambda ctx, made: made(None), "takes the context of a tool", 0),
        (noop, lambda ctx, made: made.keyed(1)(ctx), "must be a string", 0),
        (noop, lambda ctx, made: effect(noop, name="new")(ctx), r"Runner\(effects=", 0),
        (noop, lambda ctx, made: effect(noop)(ctx), "has the name of another", 0),
        (noop, twice, r"twice.*noop.keyed\(label\)", 1),
        (noop, too_many, "1,000 effects and waits", 1000),
        (either, lambda ctx, made: made(ctx, [Declined("x")]), "come back from JSON as a Paid", 0),
        (typed, lambda ctx, made: made(ctx, "nine"), "argument cents of typed", 0),
        (typed, lambda ctx, made: made(ctx, card=Card(number="4242")), "holds a secret", 0),
    ],
)
async def test_a_wrong_use_is_refused_before_it_is_entered(function, use, error, entered):
    made = effect(function)

    async def body(ctx):
        with pytest.raises((TypeError, ValueError, RuntimeError), match=error):
            await use(ctx, made)
        return "refused"

    record, result = await outcome_of(body, [made])
    assert (result.value, len(record.effects)) == ("refused", entered)


@pytest.mark.parametrize(("value", "for_undo"), [(object(), None), (42, 42)])
async def test_a_result_that_does_not_fit_is_never_reported_as_not_run(value, for_undo):
    undone = []

    @effect(retry=Retry(3))
    async def pay(ctx: EffectContext) -> str:
        return value

    pay.undo(lambda ctx, result: undone.append(result))

    async def body(ctx):
        with pytest.raises(EffectUncertain, match="it ran, but the result of pay is not JSON"):
            await pay(ctx)

    record, result = await outcome_of(body, [pay])
    assert (result.error_code, record.effects[0].attempts, undone) == (None, 1, [for_undo])


async def test_a_check_that_forgets_not_done_finds_nothing():
    @effect
    async def pay(ctx: EffectContext) -> str:
        raise ConnectionError

    pay.check(lambda ctx: None)
    record, result = await outcome_of(pay, [pay])
    assert statuses(record) == [("pay", "uncertain")]
    assert "the check of pay must return that effect's result or NOT_DONE" in result.value


@pytest.mark.parametrize("with_tools_context", [True, False])
async def test_an_effect_cannot_be_awaited_inside_another(with_tools_context):
    inner, contexts = effect(noop), []

    @effect
    async def outer(ctx: EffectContext):
        await inner(contexts[0] if with_tools_context else ctx)

    async def body(ctx):
        contexts.append(ctx)
        await outer(ctx)

    record, result = await outcome_of(body, [inner, outer])
    assert "awaited inside" in result.value
    assert statuses(record) == [("outer", "uncertain")]


async def test_a_sync_tool_is_told_that_it_cannot_make_an_effect():
    made = effect(noop)

    def work(ctx: ToolContext):
        made(ctx)

    async with Runner(scripted(call("work"), "done", tools=[work]), effects=[made]) as runner:
        [result] = await results(runner, (await runner.run("go")).id)
    assert "make the tool async" in result.value


@pytest.mark.parametrize("own_store", [False, True])
async def test_a_childs_effect_is_known_to_the_root_and_undone_in_its_store(own_store):
    shop = Shop()
    pay = shop.effect("pay")
    child = scripted(call("pay"), "paid", tools=[pay], name="child")

    async def body(ctx):
        async with Runner(child, store=MemoryStore() if own_store else None) as nested:
            return (await results(nested, (await nested.run("go")).id))[0].value

    assert "unknown to the runner of the root" in (await outcome_of(body, []))[1].value
    assert ("no store of its own" in (await outcome_of(body, [pay]))[1].value) is own_store
    assert len(shop.standing) == (not own_store)
    async with Runner(scripted(call("child", request="go"), "ok", tools=[AgentTool(child)])) as r:
        await r.run("go")
    assert len(shop.standing) == 1 + (not own_store)


def test_a_wrong_declaration_is_refused_at_once():
    async def pay(ctx, cents: int, currency: str): ...
    async def without_context(flight: str): ...
    async def any_args(ctx, *args): ...
    async def not_json(ctx, lock: threading.Thread): ...

    for declare, error in [
        (lambda: effect(lambda: None, name="x"), "first parameter"),
        (lambda: effect(lambda ctx: None), "cannot name an effect"),
        (lambda: effect(without_context), "first parameter, and takes flight: str"),
        (lambda: effect("pay"), "by keyword"),
        (lambda: effect(any_args), "name each parameter"),
        (lambda: effect(pay, timeout=float("nan")), "positive number"),
        (lambda: effect(pay, retry=3), r"Retry\("),
        (lambda: effect(pay, retries=3), "no option 'retries'"),
        (lambda: Retry(0), "1 or more"),
        (lambda: Retry(on="ConnectionError"), "exception class"),
        (lambda: Retry(delay=-1), "delay must be"),
        (lambda: effect(pay).undo(lambda ctx, cents, currency: 0), "ctx, result, cents, currency"),
        (lambda: effect(pay).undo(lambda ctx, result: 0), "does not fit"),
        (lambda: effect(pay).check(lambda ctx, currency, amount: 0), "does not fit"),
        (lambda: Runner(None, effects=[effect(pay), effect(pay)]), "two effects are named pay"),
        (lambda: Runner(None, effects=[pay]), "@effect"),
        (lambda: Runner(None, effects=effect(pay)), "in a list"),
        (lambda: Runner(None, effects=[effect(not_json)]), "ctx.deps"),
        (lambda: Runner(None, effects=[effect(pay, replay=False, retry=Retry())]), "pay.check"),
    ]:
        with pytest.raises((TypeError, ValueError), match=error):
            declare()
