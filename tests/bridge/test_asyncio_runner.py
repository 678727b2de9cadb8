"""trioagent inside an asyncio application."""

import asyncio
import contextlib
import functools
import inspect
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from pathlib import Path

import anyio
import httpx2
import pytest
import trio

from tests.support.basics import finish, receipts, scripted
from trioagent import (
    Abort,
    Detach,
    Handover,
    Linger,
    ModelError,
    Run,
    Runner,
    RunnerClosed,
    RunNotFound,
    SQLiteStore,
    StoreError,
    TextDelta,
    ToolContext,
    current_stop_reason,
)
from trioagent.testing import call
from trioagent_bridge import AsyncioResource, AsyncioRun, AsyncioRunner, asyncio_tool


def on_asyncio(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 60))
        assert "trio" not in [thread.name for thread in threading.enumerate()]

    return run


class Gate:
    """A bridged tool that waits on its first attempt, and is slow to unwind."""

    def __init__(self, unwind=0.0):
        self.entered, self.unwinding, self.reasons = asyncio.Event(), asyncio.Event(), []
        self._unwind = unwind
        self.agent = scripted(call("gate"), "all done", tools=[asyncio_tool(self.gate)])

    async def gate(self, ctx: ToolContext):
        self.loop = asyncio.get_running_loop()
        if ctx.attempt == 1:
            self.entered.set()
            try:
                await asyncio.Event().wait()
            finally:
                self.unwinding.set()
                await asyncio.sleep(self._unwind)
                self.reasons.append(current_stop_reason())


async def by_run(runner):
    await runner.run("go", run_id="r")


async def by_reading(runner):
    async with runner.start("go", run_id="r") as run:
        async for _ in run:
            pass


async def by_sleeping(runner):
    async with runner.start("go", run_id="r"):
        await asyncio.Event().wait()


WAYS = pytest.mark.parametrize("way", [by_run, by_reading, by_sleeping])


def test_it_has_the_methods_of_runner():
    for ours, theirs in ((AsyncioRunner, Runner), (AsyncioRun, Run)):
        public = {name for name in dir(theirs) if not name.startswith("_")}
        assert public == {name for name in dir(ours) if not name.startswith("_")}
        for name in filter(lambda name: callable(getattr(theirs, name)), public):
            found, due = (inspect.signature(getattr(cls, name)) for cls in (ours, theirs))
            assert list(found.parameters) == list(due.parameters)


@on_asyncio
async def test_a_whole_conversation(store):
    gate = Gate()
    async with AsyncioRunner(gate.agent, store=store) as runner:
        async with runner.start("go", session="s") as run:
            await gate.entered.wait()
            await run.send("and hurry")
        assert run.record.status == "detached"
        assert gate.loop is asyncio.get_running_loop()
        await runner.stop(run.id, Abort())
        events = [event async for event in runner.events(run.id)]
        assert tuple(events) == (await runner.session("s")).events
        assert [record.status for record in await runner.runs()] == ["aborted"]
        with pytest.raises(RunNotFound):
            await runner.get("nothing")
    with pytest.raises(RunnerClosed):
        await runner.run("again")


@WAYS
@pytest.mark.parametrize(
    ("message", "reason", "status"),
    [
        (Abort("user stop"), Abort("user stop"), "aborted"),
        (Detach(), Detach(), "detached"),
        (None, Handover(), "detached"),
        ("some text", Handover(), "detached"),
    ],
    ids=repr,
)
@on_asyncio
async def test_a_cancel_carries_its_reason_and_goes_on_once_stored(way, message, reason, status):
    gate = Gate(unwind=0.01)
    async with AsyncioRunner(gate.agent, plain_cancel=Handover) as runner:
        task = asyncio.create_task(way(runner))
        await gate.entered.wait()
        task.cancel(message)
        with pytest.raises(asyncio.CancelledError):
            await task
        assert gate.reasons == [reason]
        record = await runner.get("r")
        assert (record.status, record.reason) == (status, reason)


@pytest.mark.parametrize(
    ("way", "at_once"), [(by_run, True), (by_reading, True), (by_run, False), (by_sleeping, False)]
)
@on_asyncio
async def test_an_abort_after_a_detach_wins(way, at_once):
    gate = Gate(unwind=0.2)
    async with AsyncioRunner(gate.agent) as runner:
        task = asyncio.create_task(way(runner))
        await gate.entered.wait()
        task.cancel(Detach())
        if not at_once:
            await gate.unwinding.wait()
        task.cancel(Abort())
        await asyncio.wait([task])
        assert task.cancelled()
        assert (await runner.get("r")).status == "aborted"


@WAYS
@on_asyncio
async def test_a_timeout_and_a_task_group_are_plain_cancels(way):
    gate = Gate()

    async def expire():
        await gate.entered.wait()
        timeout.reschedule(0)

    async with AsyncioRunner(gate.agent, plain_cancel=Abort) as runner:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as timeout, asyncio.TaskGroup() as group:
                group.create_task(way(runner))
                group.create_task(expire())
                await asyncio.Event().wait()
        assert (await runner.get("r")).status == "aborted"


@on_asyncio
async def test_it_does_not_spin_under_an_anyio_cancel():
    gate = Gate(unwind=0.1)

    async def work():
        try:
            await by_run(runner)
        finally:
            cancels.append(asyncio.current_task().cancelling())

    cancels = []
    async with AsyncioRunner(gate.agent) as runner, anyio.create_task_group() as group:
        group.start_soon(work)
        await gate.entered.wait()
        group.cancel_scope.cancel()
    assert gate.reasons
    assert cancels[0] < 4


@on_asyncio
async def test_a_cancelled_wait_or_read_leaves_the_run_going():
    gate = Gate()
    async with AsyncioRunner(gate.agent) as runner:
        async with runner.start("go") as run:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(run.wait(), 0.01)
            await gate.entered.wait()
            assert run.record.status == "running"
        async with runner.resume(run.id) as run:
            events, text = aiter(run), ""
            while text != "all done":
                read = asyncio.ensure_future(anext(events))
                await asyncio.sleep(0)
                read.cancel()
                await asyncio.wait([read])
                event = await anext(events) if read.cancelled() else read.result()
                text += event.text if isinstance(event, TextDelta) else ""


@on_asyncio
async def test_errors_leave_as_themselves():
    async with AsyncioRunner(scripted(42)) as runner:
        with pytest.raises(ModelError):
            await runner.run("go")
        with pytest.raises(ModelError):
            async with runner.start("go") as run:
                [event async for event in run]
        with pytest.raises(KeyError):
            async with runner.start("go") as run:
                [event async for event in run]
                raise KeyError
        with pytest.raises(TypeError, match="a message is a string"):
            runner.start(42)


@on_asyncio
async def test_a_stop_that_cannot_be_stored_is_raised_in_place_of_the_cancel(tmp_path):
    gate, store = Gate(), SQLiteStore(tmp_path / "runs.db", timeout=0.05)
    async with AsyncioRunner(gate.agent, store=store) as runner:
        task = asyncio.create_task(by_run(runner))
        await gate.entered.wait()
        with contextlib.closing(sqlite3.connect(store.path, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            task.cancel(Abort())
            with pytest.raises(StoreError):
                await task


@on_asyncio
async def test_deps_and_the_abort_handler_are_asyncio_code(store):
    async def on_abort(state, ctx):
        await asyncio.sleep(0)
        return {"same loop": ctx.deps is asyncio.get_running_loop()}

    gate = Gate()
    options = {"on_abort": on_abort, "make_deps": lambda record: asyncio.get_running_loop()}
    async with AsyncioRunner(gate.agent, store=store, **options) as runner:
        async with runner.start("go", session="s") as run:
            await gate.entered.wait()
            run.stop(Abort())
        async with AsyncioRunner(gate.agent, store=store) as other:
            assert (await other.session("s")).state == {"same loop": True}


@on_asyncio
async def test_an_async_abort_handler_waits_for_no_thread(monkeypatch):
    async def on_abort(state, ctx):
        return {"handled": True}

    gate = Gate()
    async with AsyncioRunner(gate.agent, on_abort=on_abort) as runner:
        async with runner.start("go", session="s") as run:
            await gate.entered.wait()
            monkeypatch.delattr("trio.to_thread.run_sync")
            run.stop(Abort())
        assert (await runner.session("s")).state == {"handled": True}


def test_the_end_of_asyncio_run_detaches_a_run_that_is_still_going(tmp_path):
    async def serve(gate):
        async with AsyncioRunner(gate.agent, store=tmp_path / "runs.db") as runner:
            await by_reading(runner)

    async def main():
        gate = Gate()
        main.task = asyncio.create_task(serve(gate))
        await gate.entered.wait()

    async def look():
        async with Runner(None, store=tmp_path / "runs.db") as runner:
            return await runner.get("r")

    asyncio.run(main())
    assert receipts(trio.run(look)) == [("gate", "cancelled")]


def test_the_end_of_asyncio_run_closes_a_resource_without_an_error(caplog):
    closed = []

    @contextlib.asynccontextmanager
    async def client():
        try:
            yield
        finally:
            closed.append(await asyncio.sleep(0, True))

    async def serve(ready):
        async with AsyncioRunner(scripted("done", tools=[AsyncioResource(client)])) as runner:
            await runner.run("go")
            ready.set()
            await asyncio.Event().wait()

    async def main():
        main.task = asyncio.create_task(serve(ready := asyncio.Event()))
        await ready.wait()

    asyncio.run(main())
    assert (closed, caplog.records) == ([True], [])


@on_asyncio
async def test_a_call_is_answered_at_any_turn_of_the_runners_exit():
    for turns in range(40):
        runner = await AsyncioRunner(scripted("done")).__aenter__()
        leaving = asyncio.create_task(runner.__aexit__(None, None, None))
        for _ in range(turns % 8):
            time.sleep(0.001)  # noqa: ASYNC251  Trio's thread gets ahead of the loop.
            await asyncio.sleep(0)
        with contextlib.suppress(RunnerClosed):
            await runner.runs()
        await leaving


@on_asyncio
async def test_a_stopped_tool_may_read_from_the_runner_as_it_unwinds():
    gate, seen = Gate(), []

    async def work(ctx: ToolContext):
        try:
            await gate.gate(ctx)
        finally:
            seen.append((await runner.get(ctx.run_id)).id)

    async with AsyncioRunner(scripted(call("work"), tools=[asyncio_tool(work)])) as runner:
        async with runner.start("go", run_id="r"):
            await gate.entered.wait()
    assert seen == ["r"]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="eager tasks came with Python 3.12")
@on_asyncio
async def test_a_loop_with_eager_tasks():
    async def at_once():
        return 1

    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    agent = scripted(call("at_once"), "done", tools=[asyncio_tool(at_once)])
    async with AsyncioRunner(agent) as runner:
        assert receipts(await runner.run("go")) == [("at_once", "completed")]


@pytest.mark.parametrize("reason", [Abort("no"), Detach("later")], ids=repr)
async def test_a_runner_inside_a_bridged_tool_starts_a_child(loop_kind, reason):
    gate, cancels = Gate(), []

    @asyncio_tool
    async def delegate():
        try:
            async with AsyncioRunner(gate.agent) as runner:
                return (await runner.run("help")).text
        finally:
            cancels.append(asyncio.current_task().cancelling())

    async with Runner(scripted(call("delegate"), "done", name="boss", tools=[delegate])) as runner:
        async with runner.start("go") as run:
            while not gate.entered.is_set():  # noqa: ASYNC110
                await trio.sleep(0.001)
            run.stop(reason)
        [child] = await runner.runs(parent=run.id)
        assert (child.reason, gate.reasons, cancels) == (reason, [reason], [1])
        if isinstance(reason, Detach):
            await finish(runner, run.id)
            assert [record.status for record in await runner.runs()] == ["completed"] * 2


@contextlib.contextmanager
def under_uvicorn(folder):
    """Give a process that serves the FastAPI example, and a client for it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd, url = listener.fileno(), f"http://127.0.0.1:{listener.getsockname()[1]}"
        examples = Path(__file__).parents[2] / "examples"
        command = [sys.executable, "-m", "uvicorn", "web:app", "--app-dir", examples, f"--fd={fd}"]
        command += ["--timeout-graceful-shutdown=10"]
        server = subprocess.Popen(
            command, cwd=folder, pass_fds=[fd], stderr=subprocess.PIPE, text=True
        )
    try:
        with httpx2.Client(base_url=url, timeout=60) as client:
            yield server, client
    finally:
        server.terminate()
        log = server.communicate()[1]
    assert "Traceback" not in log
    assert "Application shutdown complete" in log


@pytest.mark.slow
def test_a_fastapi_app_under_uvicorn_whose_client_disconnects(tmp_path):
    with under_uvicorn(tmp_path) as (_, client):
        with client.stream("POST", "/runs/one", params={"message": "hi"}) as response:
            assert next(response.iter_lines()).startswith("Let")
        assert client.get("/runs/one").json() == {"status": "detached", "attempts": [1]}
        assert client.post("/runs/one", params={"message": "hi"}).text.endswith("ready.\n")
        assert client.get("/runs/one").json() == {"status": "completed", "attempts": [2]}


@pytest.mark.slow
def test_a_fastapi_app_under_uvicorn_hands_its_runs_over(tmp_path):
    with under_uvicorn(tmp_path) as (old, client), under_uvicorn(tmp_path) as (_, new):
        with client.stream("POST", "/runs/one", params={"message": "hi"}) as response:
            assert next(lines := response.iter_lines()).startswith("Let")
            old.terminate()
            assert list(lines) == []
        old.wait()
        for _ in range(600):
            if (record := new.get("/runs/one").json())["status"] == "completed":
                break
            time.sleep(0.1)
        assert record == {"status": "completed", "attempts": [2]}


def test_an_asyncio_follower_keeps_a_lingering_run_going(agent):
    async def main():
        async with AsyncioRunner(agent) as runner, contextlib.AsyncExitStack() as follower:
            await follower.enter_async_context(runner.following("r"))
            async with runner.start("go", run_id="r", linger=Linger(0.05)) as run:
                await asyncio.sleep(0.2)
                assert (await runner.get("r")).status == "running"
                await follower.aclose()
                assert (await run.wait()).status == "detached"

    asyncio.run(main())


def test_the_hosts_asyncio_is_not_patched():
    program = """if True:
        import asyncio, sys
        from trioagent import Agent
        from trioagent.testing import ScriptedModel, call
        from trioagent_bridge import AsyncioRunner, asyncio_tool

        async def look():
            seen.append((dict(vars(asyncio)), dict(vars(asyncio.events)), sys.get_asyncgen_hooks()))

        async def main():
            await look()
            model = ScriptedModel([call("look"), "done"])
            async with AsyncioRunner(Agent("a", model=model, tools=[asyncio_tool(look)])) as runner:
                await runner.run("go")

        seen = []
        asyncio.run(main())
        assert seen[0] == seen[1] and "trio_asyncio" not in sys.modules
    """
    assert subprocess.run([sys.executable, "-W", "error", "-c", program]).returncode == 0
