"""On PostgreSQL a living owner keeps its work through outages and clock steps, but not a freeze."""

import contextlib
import signal
import subprocess
import sys
import time

import pytest
import trio

from tests.runner.test_freezes import WORKER, abort_all
from tests.runner.test_outages import Shop
from tests.support.basics import finish, results
from tests.support.servers.slow_link import SlowLink
from tests.support.soak.sites import make_clock_steppable, set_server_clock
from trioagent import Abort, Detach, LeaseLost, PostgresStore, RunBusy, Runner, StoreError

pytestmark = pytest.mark.slow

LEASE = 6


@pytest.mark.parametrize("newcomer_does", ["recover", "stop"])
async def test_a_payment_outlasts_a_server_that_is_down_for_longer_than_the_lease(
    cluster, url, newcomer_does
):
    def go_down():
        link.cut()
        cluster.stop("immediate")
        return cluster.start

    def runner(url):
        return Runner(shop.agent, store=PostgresStore(url, timeout=0.2), lease=LEASE)

    async def keep_looking(replica):
        while True:
            with contextlib.suppress(StoreError):
                await replica.recover()
            await trio.sleep(0.05)

    async def restore_link():
        await trio.sleep(0.2)  # So the owner is the last to be back.
        link.restore()

    shop = Shop(go_down)
    with SlowLink(cluster.port) as link:
        async with (
            runner(link.reroute(url)) as owner,
            runner(url) as replica,
            trio.open_nursery() as nursery,
        ):
            nursery.start_soon(keep_looking, replica)
            try:
                with pytest.raises(StoreError, match="cannot be reached"):
                    await owner.run("go", run_id="r")
                await trio.sleep(LEASE)
            finally:
                shop.come_back()
            nursery.start_soon(restore_link)
            async with runner(url) as newcomer:
                if newcomer_does == "stop":
                    await newcomer.stop("r", Detach())
                    await finish(newcomer, "r")
                while (await newcomer.get("r")).status != "completed":
                    await newcomer.recover()
                    await trio.sleep(0.05)
                assert [result.value for result in await results(newcomer, "r")] == ["receipt"]
            nursery.cancel_scope.cancel()
    assert (shop.charges, len(shop.agent.model.requests)) == (1, 2)


@pytest.mark.parametrize("step", [60, -60])
async def test_a_step_of_the_servers_clock_costs_no_owner_its_run(cluster, gate, agent, step):
    make_clock_steppable(url := cluster.new_database())
    async with (
        Runner(agent, store=url) as owner,
        Runner(agent, store=url) as replica,
        owner.start("go") as run,
    ):
        await gate.entered()
        assert await replica.recover() == []
        set_server_clock(url, step)
        assert (await replica.get(run.id)).status == "running"
        assert await replica.recover() == []
        async with Runner(agent, store=url) as newcomer:
            with pytest.raises(RunBusy):
                await finish(newcomer, run.id)
        gate.open()
        assert (await run.wait()).status == "completed"
    assert len(gate.attempts) == 1


@pytest.mark.parametrize("aborted", [True, False])
def test_a_frozen_worker_charges_only_for_runs_that_are_still_its_own(url, aborted):
    command = [sys.executable, "-c", WORKER, url, "charge"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
        assert [worker.stdout.readline() for _ in range(10)] == ["entered\n"] * 10
        worker.send_signal(signal.SIGSTOP)
        try:
            time.sleep(1.2)
            if aborted:
                trio.run(abort_all, url)
        finally:
            worker.send_signal(signal.SIGCONT)
        assert worker.stdout.read().count("charged") == (0 if aborted else 10)
    assert worker.returncode == 0


async def test_an_owner_that_is_cut_off_stops_its_tools_before_its_run_is_taken(
    cluster, url, gate, agent
):
    """Its renewals fail after 11 s and after 18 s, so only a timer can stop the tool at 16 s."""

    async def own():
        with contextlib.suppress(StoreError):
            await owner.run("go", run_id="r")

    with SlowLink(cluster.port) as link:
        store = PostgresStore(link.reroute(url), timeout=7)
        async with (
            Runner(agent, store=store, lease=12) as owner,
            Runner(None, store=url) as rival,
            trio.open_nursery() as nursery,
        ):
            nursery.start_soon(own)
            await gate.entered()
            link.cut()
            try:
                assert (await rival.stop("r", Abort())).status == "aborted"
                assert [type(reason) for reason in gate.reasons] == [LeaseLost]
            finally:
                link.restore()
