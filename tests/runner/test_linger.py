"""A run with a `Linger` stops when nobody follows it, whichever worker has it."""

from datetime import timedelta

import pytest
import trio
import trio.testing

from tests.support.basics import finish, stop_in
from trioagent import Abort, Detach, Handover, Linger, MemoryStore, Runner

GONE = Abort("its client has gone")


async def test_it_counts_from_the_last_follower(autojump_clock, agent):
    async with Runner(agent) as runner, runner.start("go", linger=Linger(10, GONE)) as run:
        await trio.sleep(9)
        with runner.following(run.id):
            await trio.sleep(100)
        assert (await run.wait()).reason == GONE
    assert trio.current_time() == 119


async def test_a_pickup_keeps_it_and_a_resume_replaces_it(autojump_clock, gate, agent):
    async with Runner(agent, store=MemoryStore()) as runner:
        run = await stop_in(runner, gate, Handover(), linger=Linger(10))
        assert [record.reason for record in await runner.recover()] == [Detach("nobody follows it")]
        assert trio.current_time() == 10
        with trio.move_on_after(100) as outlived:
            await finish(runner, run.id)
        assert outlived.cancelled_caught


@pytest.mark.slow
@pytest.mark.parametrize("how", ["stream", "polls"])
async def test_a_follower_in_another_process_counts(tmp_path, agent, how):
    path = tmp_path / "runs.db"
    async with Runner(agent, store=path) as owner, Runner(None, store=path) as other:
        async with owner.start("go", linger=Linger(1, GONE)) as run:
            for _ in range(1 if how == "stream" else 10):
                with other.following(run.id):
                    await trio.sleep(3 if how == "stream" else 0)
                await trio.sleep(0 if how == "stream" else 0.3)
            assert run.record.status == "running"
            assert (await run.wait()).reason == GONE


@pytest.mark.slow
@pytest.mark.parametrize("exists", [False, True])
async def test_a_follower_counts_that_came_before_the_linger(tmp_path, gate, agent, exists):
    path, linger = tmp_path / "runs.db", Linger(600)
    async with Runner(agent, store=path) as owner, Runner(None, store=path) as other:
        if exists:
            await stop_in(owner, gate, Detach(), run_id="r")
        with other.following("r"):
            await trio.testing.wait_all_tasks_blocked()
            await other.runs()  # Reads go in order, so the follower has now seen no `Linger`.
            async with owner.start("go", run_id="r", linger=linger):
                keeper = other._keeper()
                with trio.fail_after(30):
                    while not (await keeper.read(lambda tx: tx.run("r"))).follows:
                        await keeper.wait_for_change(keeper.change_event("r"))


async def test_a_drain_is_not_undone_by_followers_that_it_drives_away(autojump_clock, gate, agent):
    async with Runner(agent) as runner, runner.start("go", linger=Linger(1, GONE)) as run:
        await gate.entered()
        await runner.drain(finish=5)
    assert type(run.record.reason) is Handover


@pytest.mark.parametrize("seconds", [0, -1, True, float("inf"), float("nan")])
def test_its_seconds_are_checked(seconds):
    with pytest.raises(ValueError, match="finite, positive"):
        Linger(seconds)


def test_it_takes_no_timedelta():
    with pytest.raises(TypeError, match="number of seconds, not timedelta"):
        Linger(timedelta(seconds=5))
