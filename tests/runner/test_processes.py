"""Runs that move between real processes."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from tests.support.basics import finish, receipts, results, scripted
from tests.support.workers import crasher
from trioagent import Abort, Detach, LeaseLost, RunBusy, RunEnded, Runner, SessionBusy


class Workers:
    def __init__(self, folder):
        self.folder = folder
        self.child_store = "runs.db"
        self.started = []

    def spawn(self, *command):
        script = Path(crasher.__file__).with_name("nested.py")
        process = subprocess.Popen(
            [sys.executable, script, self.folder, self.child_store, *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.started.append(process)
        return process

    def start(self):
        process = self.spawn("start")
        assert process.stdout.readline() == "waiting\n"
        return process

    def finish(self, *command):
        return self.spawn(*command).communicate()[0].strip()

    def reader(self, name="runs.db"):
        return Runner(None, store=self.folder / name, app="parent")

    async def child(self):
        async with self.reader(self.child_store) as runner:
            [record] = await runner.runs(parent="top")
            return record

    def ledger(self):
        return [tuple(line.split()) for line in (self.folder / "ledger").read_text().splitlines()]


@pytest.fixture
def workers(tmp_path):
    workers = Workers(tmp_path)
    yield workers
    for process in workers.started:
        with process:
            process.kill()


@pytest.mark.slow
@pytest.mark.parametrize("child_first", [False, True], ids=["parent first", "child first"])
@pytest.mark.parametrize("child_store", ["runs.db", "child.db"])
@pytest.mark.parametrize("how", ["detach", "kill"])
async def test_a_second_process_finishes_parent_and_child(workers, how, child_store, child_first):
    workers.child_store = child_store
    first = workers.start()
    if how == "detach":
        assert first.communicate("detach\n")[0].split() == ["Detach(message='asked')", "detached"]
    else:
        first.kill()
        assert first.stdout.read() == ""  # Dead, and on purpose not yet reaped.

    while (child := await workers.child()).status == "running":
        pass
    assert child.reason == (Detach("asked") if how == "detach" else LeaseLost())
    left = "cancelled" if how == "detach" else "unknown"
    assert receipts(child) == [("charge", "completed"), ("ship", left)]

    if child_first:
        assert workers.finish("resume-child", child.id) == "completed shipped"
    assert workers.finish("resume", "top") == "completed shipped"

    async with workers.reader() as runner:
        [order] = (await runner.get("top")).receipts
    after = await workers.child()
    assert (after.id, after.status) == (child.id, "completed")
    charge, ship = child.receipts
    assert sorted(workers.ledger()) == [
        ("charge", charge.call_id, "1"),
        ("order", order.call_id, "1"),
        ("order", order.call_id, "2"),
        ("ship", ship.call_id, "1"),
        ("ship", ship.call_id, "2"),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["by its owner", "live", "after a detach", "after a kill"])
async def test_an_abort_seals_parent_and_child(workers, how):
    first = workers.start()
    if how == "by its owner":
        first.communicate("abort\n")
    elif how == "after a detach":
        first.communicate("detach\n")
    elif how == "after a kill":
        first.kill()
        first.wait()
    async with workers.reader() as runner:
        assert (await runner.stop("top", Abort("asked"))).status == "aborted"
        for record in await runner.runs():
            assert (record.status, record.reason) == ("aborted", Abort("asked"))
            assert (await results(runner, record.id))[-1].error_code == "INVOCATION_ABORTED"
    if how == "live":
        assert first.stdout.read().split() == ["Abort(message='asked')", "aborted"]
    assert workers.finish("resume", "top") == "aborted"
    assert len(workers.ledger()) == 3


async def test_a_live_run_is_followed_and_detached_from_another_process(workers):
    async def follow():
        events.extend([event async for event in runner.events("top")])

    events = []
    workers.start()
    async with Runner(scripted(name="parent"), store=workers.folder / "runs.db") as runner:
        with pytest.raises(RunBusy):
            await finish(runner, "top")
        with pytest.raises(SessionBusy):
            await runner.run("me too", session="s")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(follow)
            record = await runner.stop("top", Detach("from afar"))
    assert (record.status, receipts(record)) == ("detached", [("order", "cancelled")])
    assert events[-1] == RunEnded(
        run_id="top", author="parent", seq=3, status="detached", reason=Detach("from afar")
    )


@pytest.mark.slow
@pytest.mark.parametrize("toucher", ["stop", "resume", "resume-child", "recover", "message"])
async def test_an_abort_survives_its_owners_death(workers, toucher):
    first = workers.start()
    child = await workers.child()
    async with Runner(scripted("hi", name="parent"), store=workers.folder / "runs.db") as runner:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(runner.stop, "top", Abort("linger"))
            await trio.to_thread.run_sync(first.stdout.readline)
            if toucher != "stop":
                nursery.cancel_scope.cancel()
                await trio.lowlevel.cancel_shielded_checkpoint()
            first.kill()
            first.wait()
        if toucher != "stop":
            assert (await runner.get("top")).status == "stopping"
        if toucher == "resume":
            await finish(runner, "top")
        elif toucher == "resume-child":
            assert workers.finish("resume-child", child.id) == "aborted"
        elif toucher == "recover":
            await runner.recover()
        elif toucher == "message":
            await runner.run("hello", session="s")
        for record in (await runner.runs())[toucher == "resume-child" : 2]:
            assert (record.reason, record.receipts[-1].status) == (Abort("linger"), "unknown")
            assert record.status == "aborted"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("busy", "first"), [("queue", "aborted"), ("interrupt", "aborted"), ("rollback", "rolled_back")]
)
async def test_a_busy_policy_reaches_a_run_in_another_process(workers, busy, first):
    process = workers.start()
    agent = scripted("hi", name="parent")
    async with Runner(agent, store=workers.folder / "runs.db") as runner:
        async with runner.start("second", session="s", busy=busy) as run:
            if busy == "queue":
                assert (await runner.get(run.id)).status == "queued"
                print("abort", file=process.stdin, flush=True)
            assert (await run.wait()).text == "hi"
    assert process.stdout.read().split()[-1] == first
    assert len(agent.model.requests[0].messages) == (1 if busy == "rollback" else 4)


def crash(path, moment):
    done = subprocess.run([sys.executable, crasher.__file__, path, moment])
    assert done.returncode == -signal.SIGKILL


async def test_a_kill_between_the_seal_and_the_handlers_update(tmp_path):
    def handler(state, ctx):
        return {"refunds": state.get("refunds", 0) + 1}

    crash(path := tmp_path / "runs.db", "handler")
    async with Runner(crasher.agent, store=path, on_abort=handler) as runner:
        record, session = await runner.get("r"), await runner.session("s")
        assert (record.status, record.abort_handler, session.state) == ("stopping", "due", {})
        assert session.events[-1].error_code == "INVOCATION_ABORTED"
        assert [record.status for record in await runner.recover()] == ["aborted"]
        assert await runner.recover() == []
        after = await runner.session("s")
    assert (after.events[:-1], after.state) == (session.events, {"refunds": 1})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("moment", "stored"),
    [
        ("before the result", None),
        ("after the result", "cancelled"),
        ("after a pending result", "pending"),
    ],
)
async def test_a_kill_on_either_side_of_a_stop_streaming_result(tmp_path, moment, stored):
    async def outcomes():
        state = (await runner.session("s")).state.get("_adk_long_running_tool_cancellations", {})
        return state.get("monitor"), [r.value["status"] for r in await results(runner, "r")][1:]

    crash(path := tmp_path / "runs.db", moment)
    async with Runner(crasher.agent, store=path) as runner:
        assert await outcomes() == (stored, [stored] if stored else [])
        assert (await finish(runner, "r")).text == "ok"
        assert await outcomes() == ("cancelled", [stored or "cancelled"])
    assert crasher.entered == []
