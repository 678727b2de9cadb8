"""What an attempt makes of a store that is away, or that will never take a write."""

import asyncio
import contextlib
import os
import sqlite3

import pytest
from temporalio.exceptions import CancelledError

from tests.bridge.temporal.rig import dev_server, on_asyncio
from tests.bridge.temporal.worker import failure, latest, pending, working
from tests.support.basics import receipts, scripted
from tests.support.servers import postgres
from trioagent import Detach, SQLiteStore, StoreError, ToolContext
from trioagent.testing import call
from trioagent_bridge import asyncio_tool

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with dev_server(tmp_path_factory.mktemp("temporal")) as address:
        yield address


@pytest.fixture(scope="module")
def cluster():
    yield from postgres.cluster_for_tests()


@pytest.mark.parametrize("source", ["tool", "request"])
@on_asyncio
async def test_a_write_that_the_store_will_never_take_is_not_retried(address, cluster, source):
    too_long, charges = {f"user:{os.urandom(8000).hex()}": 1}, []

    async def pay(ctx: ToolContext):
        charges.append(ctx.attempt)
        ctx.state.update(too_long)

    agent = scripted(call("pay"), "done", tools=[pay])
    async with working(address, agent, store=cluster.emptied_database()) as rig:
        error = await failure(await rig.begin(state=too_long if source == "request" else None))
    assert (error.type, error.non_retryable) == ("StoreError", True)
    assert charges == ([1] if source == "tool" else [])


@pytest.mark.parametrize("meanwhile", ["nothing", "detach", "cancel"])
@on_asyncio
async def test_a_retry_waits_for_what_the_last_attempt_has_kept(address, tmp_path, meanwhile):
    path, charges, entered = tmp_path / "runs.db", [], asyncio.Event()

    async def pay(ctx: ToolContext):
        charges.append(ctx.attempt)
        entered.set()
        if meanwhile == "detach":
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.Event().wait()
        other_program.execute("BEGIN IMMEDIATE")
        return "receipt"

    def is_retrying(activity):
        beat, began = activity.last_heartbeat_time, activity.last_started_time
        return activity.attempt > 1 and beat.ToNanoseconds() > began.ToNanoseconds() > 0

    agent = scripted(call("pay"), "done", tools=[asyncio_tool(pay)])
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as other_program:
        async with working(address, agent, store=SQLiteStore(path, timeout=1)) as rig:
            handle = await rig.begin()
            await entered.wait()
            if meanwhile == "detach":
                with pytest.raises(StoreError):
                    await rig.runner.stop("r", Detach("asked"))
            await pending(handle, is_retrying)
            if meanwhile == "cancel":
                await handle.cancel()
                await pending(handle, lambda each: each.activity_type.name == "trioagent.abort")
            other_program.rollback()
            if meanwhile == "cancel":
                assert isinstance(await failure(handle), CancelledError)
            result = await latest(handle)
            assert receipts(await rig.runner.get("r")) == [("pay", "completed")]
    expected = {"nothing": "completed", "detach": "detached", "cancel": "aborted"}
    assert (result.status, charges) == (expected[meanwhile], [1])
