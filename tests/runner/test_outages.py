"""A living owner keeps its work when its store is away, and when a clock steps."""

import contextlib
import sqlite3
import time

import pytest
import trio

from tests.support.basics import Gate, Stalling, finish, receipts, results, scripted
from trioagent import (
    Abort,
    Agent,
    AgentTool,
    Detach,
    Handover,
    MemoryStore,
    ModelMessage,
    Rollback,
    RunBusy,
    Runner,
    SessionBusy,
    SQLiteStore,
    StoreError,
    ToolContext,
)
from trioagent.testing import ScriptedModel, call


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.db"


def impatient(path):
    return SQLiteStore(path, timeout=0.02)


@pytest.fixture
def lock(path):
    """Call it to take the file's write lock, as another program would. It returns the release."""
    with contextlib.ExitStack() as stack:

        def take():
            db = sqlite3.connect(path, isolation_level=None)
            stack.callback(db.close)
            db.execute("BEGIN IMMEDIATE")
            return db.close

        yield take


class Shop:
    """A payment during which the store goes away."""

    def __init__(self, go_away):
        self.charges, self.come_back, self._go_away = 0, None, go_away
        self.agent = scripted(call("pay"), "paid", name="shop", tools=[self.pay])

    async def pay(self, ctx: ToolContext):
        self.charges += 1
        ctx.state["paid"] = ctx.state["user:paid"] = True
        self.come_back = self.come_back or self._go_away()
        return "receipt"


async def at_rest(runner, run_id):
    async for _ in runner.events(run_id):
        pass
    return await runner.get(run_id)


@pytest.mark.parametrize("depth", [0, 1, 2])
async def test_a_result_is_stored_once_the_store_is_back_and_the_run_handed_over(path, lock, depth):
    shop = Shop(lock)
    agent = shop.agent
    for level in range(depth):
        ask = call(agent.name, request="go")
        agent = scripted(ask, "paid", name=f"level{level}", tools=[AgentTool(agent)])
    async with Runner(agent, store=impatient(path)) as owner, Runner(agent, store=path) as other:
        with pytest.raises(StoreError, match="is locked"):
            await owner.run("go", run_id="r", session="s")
        assert await other.recover() == []
        shop.come_back()
        assert type((await at_rest(other, "r")).reason) is Handover
        assert [record.text for record in await other.recover()] == ["paid"]
        assert (await other.session("s")).state == {"paid": True, "user:paid": True}
    assert (shop.charges, len(shop.agent.model.requests)) == (1, 2)


async def test_a_runner_that_leaves_waits_for_its_store(path, lock, caplog):
    shop = Shop(lock)

    async def come_back_after_a_failed_try():
        while "is kept in memory" not in caplog.text:  # noqa: ASYNC110
            await trio.sleep(0.01)
        shop.come_back()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(come_back_after_a_failed_try)
        with pytest.raises(StoreError):
            async with Runner(shop.agent, store=impatient(path)) as runner:
                await runner.run("go")
    async with Runner(shop.agent, store=path) as runner:
        assert [record.text for record in await runner.recover()] == ["paid"]
    assert shop.charges == 1


@pytest.mark.parametrize("last", [False, True])
async def test_a_reply_is_not_paid_for_twice(path, lock, last):
    releases, asked, gate = [], [], Gate()
    gate.open()

    def reply(request):
        asked.append(request.step)
        if request.step == last:
            releases.append(lock())
        return "done" if request.step else ["Let me see.", call("gate")]

    agent = Agent("agent", model=ScriptedModel(reply), tools=[gate.tool])
    async with Runner(agent, store=impatient(path)) as runner:
        with pytest.raises(StoreError):
            await runner.run("go", run_id="r")
        releases[0]()
        record = await finish(runner, "r")
        said = [e.text async for e in runner.events("r") if isinstance(e, ModelMessage)]
    assert (asked, said) == ([0, 1], ["Let me see.", "done"])
    assert [receipt.attempts for receipt in record.receipts] == [1]


@pytest.mark.parametrize("reason", [Detach("asked"), Abort("asked")])
async def test_a_stop_during_the_outage_is_kept_with_the_result(path, lock, reason):
    handled = []

    async def pay():
        releases.append(lock())
        run.stop(reason)
        return "receipt"

    releases, agent = [], scripted(call("pay"), tools=[pay])
    store, handler = impatient(path), lambda state, ctx: handled.append(receipts(ctx.record))
    async with Runner(agent, store=store, on_abort=handler) as runner:
        with pytest.raises(StoreError):
            async with runner.start("go") as run:
                await run.wait()
        releases[0]()
        await runner.recover()
        assert (await runner.get(run.id)).reason == reason
        assert [result.value for result in await results(runner, run.id)] == ["receipt"]
    assert handled == [[("pay", "completed")]] * isinstance(reason, Abort)


async def test_an_abort_handler_is_not_run_again_for_an_outage(path, lock, gate, agent):
    releases = []

    async def refund(state, ctx):
        releases.append(lock())
        return {"refunded": True}

    async with Runner(agent, store=impatient(path), on_abort=refund) as runner:
        async with runner.start("go", session="s") as run:
            await gate.entered()
        with pytest.raises(StoreError):
            await runner.stop(run.id, Abort())
        releases[0]()
        assert (await runner.stop(run.id, Abort())).abort_handler == "completed"
        assert ((await runner.session("s")).state, len(releases)) == ({"refunded": True}, 1)


class Unsteady(MemoryStore):
    """A store whose writes fail in one of the ways that SQLite's cannot be made to."""

    way = None

    async def _transact(self, job, *, write):
        if not write or self.way is None:
            return await super()._transact(job, write=write)
        if self.way == "answer lost":
            await super()._transact(job, write=write)
            self.way = None
        raise StoreError("the store is away")


async def test_a_write_whose_answer_was_lost_is_stored_once():
    store = Unsteady()
    shop = Shop(lambda: setattr(store, "way", "answer lost") or True)
    async with Runner(shop.agent, store=store) as runner:
        with pytest.raises(StoreError):
            await runner.run("go", run_id="r")
        assert (await finish(runner, "r")).text == "paid"
        assert (len(await results(runner, "r")), shop.charges) == (1, 1)


async def test_a_store_that_never_comes_back_holds_the_runner_for_ten_seconds(
    autojump_clock, caplog
):
    store = Unsteady()
    shop = Shop(lambda: setattr(store, "way", "away") or True)
    with pytest.raises(StoreError):
        async with Runner(shop.agent, store=store) as runner:
            await runner.run("go", run_id="r")
    assert trio.current_time() == 10
    assert "run r is left as after a crash" in caplog.text


async def test_an_outage_that_outlasts_the_lease_is_not_a_death(path, lock):
    shop = Shop(lock)
    async with (
        Runner(shop.agent, store=impatient(path), lease=0.6) as owner,
        Runner(shop.agent, store=impatient(path)) as other,
    ):
        with pytest.raises(StoreError):
            await owner.run("go", run_id="r")
        await trio.sleep(0.6)
        with pytest.raises(StoreError, match="is locked"):
            await other.recover()
        shop.come_back()
        while not await other.recover():  # noqa: ASYNC110
            await trio.sleep(0.01)
    assert shop.charges == 1


@pytest.mark.parametrize("step", [60, -60, 1e8])
async def test_a_step_of_the_clock_costs_no_owner_its_run(path, monkeypatch, gate, agent, step):
    real = time.time
    async with (
        Runner(agent, store=path) as owner,
        Runner(agent, store=path) as other,
        owner.start("go", session="s") as run,
    ):
        await gate.entered()
        assert await other.recover() == []
        monkeypatch.setattr(time, "time", lambda: real() + step)
        for runner in (other, owner):
            assert (await runner.get(run.id)).status == "running"
            assert await runner.recover() == []
            with pytest.raises(SessionBusy):
                await runner.run("hello?", session="s")
        gate.open()
        assert (await run.wait()).status == "completed"
    assert len(gate.attempts) == 1


async def test_a_process_that_starts_just_after_a_step_takes_nothing(
    path, monkeypatch, gate, agent
):
    real = time.time
    async with Runner(agent, store=path, lease=1.5) as owner, owner.start("go") as run:
        await gate.entered()
        monkeypatch.setattr(time, "time", lambda: real() + 60)
        async with Runner(agent, store=path) as other:
            with pytest.raises(RunBusy):
                await finish(other, run.id)


async def test_a_step_of_the_clock_is_no_running_time(path, monkeypatch):
    real, model = time.time, Stalling()
    async with Runner(Agent("agent", model=model), store=path, max_seconds=600) as runner:
        async with runner.start("go") as run:
            await model.stalled.wait()
            monkeypatch.setattr(time, "time", lambda: real() + 3600)
        assert (await finish(runner, run.id)).status == "completed"


@pytest.mark.parametrize("reason", [Abort("cancel"), Rollback("cancel")])
@pytest.mark.parametrize("store_is_back", [False, True])
async def test_an_abort_after_the_failed_write_is_not_lost(path, lock, reason, store_is_back):
    shop = Shop(lock)
    async with Runner(shop.agent, store=impatient(path)) as runner:
        async with runner.start("go") as run:
            with pytest.raises(StoreError):
                await run.wait()
            if store_is_back:
                shop.come_back()
                await at_rest(runner, run.id)
            run.stop(reason)
        shop.come_back()
        assert await runner.recover() == []
        record = await runner.get(run.id)
    assert (record.reason, receipts(record)) == (reason, [("pay", "completed")])


@pytest.mark.slow
async def test_running_calls_outlast_an_outage_that_is_shorter_than_the_lease(
    path, lock, gate, agent
):
    async with Runner(agent, store=impatient(path), lease=3) as runner, runner.start("go") as run:
        await gate.entered()
        await trio.sleep(0.8)  # The first renewal is nearly due.
        come_back = lock()
        await trio.sleep(2.7)
        come_back()
        gate.open()
        assert receipts(await run.wait()) == [("gate", "completed")]


def silence(path, seconds):
    """Make every run look as it does just after an outage of that length."""
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.execute(f"UPDATE runs SET data = json_set(data, '$.seen_at', {time.time() - seconds})")


async def test_a_new_message_waits_for_a_silent_owner(path, gate, agent):
    async with Runner(agent, store=path, lease=1.5) as owner, owner.start("go", session="s") as run:
        await gate.entered()
        await trio.sleep(0.25)
        silence(path, 100)
        async with Runner(agent, store=path) as new, new.start("hello?", session="s") as second:
            await trio.sleep(0.7)
            assert second.record.status == "queued"
            gate.open()
            assert (await run.wait()).status == (await second.wait()).status == "completed"


@pytest.mark.slow
async def test_one_failed_write_does_not_hold_every_lease_for_ever(path, lock, gate, agent):
    async with Runner(agent, store=impatient(path)) as other:
        come_back = lock()
        with pytest.raises(StoreError):
            await other.run("go")
        come_back()
        async with Runner(agent, store=path, lease=0.6) as owner, owner.start("go") as run:
            await gate.entered()
            await trio.sleep(2.8)
            statuses = set()
            for _ in range(5):  # The owner may renew in between.
                silence(path, 100)
                statuses.add((await other.get(run.id)).status)
    assert "detached" in statuses


async def test_an_abort_at_rest_whose_own_write_fails_is_kept(path, lock, gate, agent):
    async with Runner(agent, store=impatient(path)) as runner:
        with pytest.raises(StoreError):
            async with runner.start("go") as run:
                await gate.entered()
                run.stop(Handover())
                await run.wait()
                come_back = lock()
                run.stop(Abort())
        come_back()
        gate.open()
        assert await runner.recover() == []
        assert (await runner.get(run.id)).status == "aborted"


async def test_a_queued_run_whose_read_meets_an_outage_is_handed_over(
    autojump_clock, monkeypatch, gate, agent
):
    async def away(job, *, write):
        raise StoreError("the store is away")

    store = MemoryStore()
    async with Runner(agent, store=store, busy="queue") as runner, runner.start("go", session="s"):
        await gate.entered()
        with monkeypatch.context() as patch, pytest.raises(StoreError):
            async with runner.start("next", session="s") as queued:
                patch.setattr(store, "_transact", away)
                await queued.wait()
        gate.open()
        assert [(r.id, r.status) for r in await runner.recover()] == [(queued.id, "completed")]
