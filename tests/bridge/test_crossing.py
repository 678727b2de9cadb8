"""asyncio code under `trio.run`, on each loop."""

import asyncio
import contextlib
import contextvars
import threading
import traceback
from asyncio import get_running_loop
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
import trio

from tests.support.basics import finish, receipts, results, scripted
from trioagent import (
    Abort,
    Detach,
    Handover,
    Runner,
    RunnerClosed,
    StopScope,
    ToolContext,
    ToolUpdate,
    cleanup,
    current_stop_reason,
    stop_after,
)
from trioagent.testing import call
from trioagent_bridge import (
    AsyncioResource,
    asyncio_tool,
    call_asyncio,
    choose_loop,
    hold_asyncio,
    stream_asyncio,
)

pytestmark = pytest.mark.usefixtures("loop_kind")


class Signal:
    """Set from asyncio code on any loop, and waited for on Trio."""

    def __init__(self):
        self._event, self._token = trio.Event(), trio.lowlevel.current_trio_token()
        self.wait = self._event.wait

    def set(self):
        self._token.run_sync_soon(self._event.set)


async def forever():
    await asyncio.Event().wait()


async def stopped_in(function, entered, reason, tool_options=None, **options):
    """Run one call to `function`, stop it once `entered`, and return its record and results."""
    tool = asyncio_tool(function, name="work", **(tool_options or {}))
    async with Runner(scripted(call("work"), "done", tools=[tool]), **options) as runner:
        async with runner.start("go") as run:
            await entered.wait()
            run.stop(reason)
        return run.record, await results(runner, run.id)


async def test_a_tool_has_its_schema_context_and_options():
    log = []

    async def close():
        await asyncio.sleep(0)
        log.append("closed")

    @asyncio_tool(name="add", replay=False)
    async def plus(a: int, ctx: ToolContext, b: int = 1) -> int:
        """Add two numbers."""
        ctx.add_cleanup(close)
        ctx.add_cleanup(lambda: log.append(get_running_loop() is loop))
        loop = get_running_loop()
        await asyncio.sleep(0)
        ctx.emit("adding")
        ctx.state["sum"] = a + b
        return a + b

    agent = scripted(call("add", a="2"), "done", tools=[plus])
    async with Runner(agent) as runner:
        async with runner.start("go", session="s") as run:
            updates = [event.value async for event in run if isinstance(event, ToolUpdate)]
        assert (await runner.session("s")).state == {"sum": 3}
    [spec] = agent.model.requests[0].tools
    assert (spec.description, list(spec.parameters["properties"])) == ("Add two numbers.", [*"ab"])
    assert (updates, log, plus.replay) == (["adding"], [True, "closed"], False)


async def test_all_calls_share_one_loop_of_the_chosen_kind(loop_kind):
    async def where():
        return get_running_loop(), threading.current_thread()

    first = await call_asyncio(where)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(call_asyncio, where)
    assert await call_asyncio(where) == first
    assert (first[1] is threading.current_thread()) == (loop_kind == "trio-asyncio")


@pytest.mark.parametrize("reason", [Abort("stop"), Detach("pause")], ids=repr)
async def test_a_stop_cancels_once_with_its_reason_and_cleanup_may_await(reason):
    entered, seen = Signal(), []

    async def work():
        entered.set()
        try:
            await forever()
        except asyncio.CancelledError as cancel:
            for _ in range(20):
                await asyncio.sleep(0)
            seen.extend([*cancel.args, current_stop_reason(), asyncio.current_task().cancelling()])
            raise

    record, _ = await stopped_in(work, entered, reason)
    assert seen == [reason, reason, 1]
    assert seen[0] is reason
    assert receipts(record) == [("work", "cancelled")]


async def test_the_reason_answers_inside_a_task_group_and_wait_for():
    entered, seen = Signal(), []

    async def inner():
        seen.append(current_stop_reason())
        entered.set()
        try:
            await forever()
        finally:
            seen.extend([current_stop_reason(), await asyncio.to_thread(current_stop_reason)])

    async def work():
        async with asyncio.TaskGroup() as group:
            group.create_task(asyncio.wait_for(inner(), 100))

    await stopped_in(work, entered, Abort("why"))
    assert seen == [None, Abort("why"), Abort("why")]


async def test_a_plain_cancel_arrives_as_the_runners_reason():
    entered, seen = Signal(), []

    async def work():
        entered.set()
        try:
            await forever()
        except asyncio.CancelledError as cancel:
            seen.extend(cancel.args)
            raise

    agent = scripted(call("work"), "done", tools=[asyncio_tool(work)])
    async with Runner(agent, plain_cancel=Handover) as runner, trio.open_nursery() as nursery:
        nursery.start_soon(runner.run, "go")
        await entered.wait()
        nursery.cancel_scope.cancel()
    assert seen == [Handover()]


async def test_a_result_within_the_grace_is_kept():
    entered = Signal()

    async def work():
        entered.set()
        with contextlib.suppress(asyncio.CancelledError):
            await forever()
        await asyncio.sleep(0.01)
        return "paid"

    record, [result] = await stopped_in(work, entered, Abort())
    assert (record.status, result.value) == ("aborted", "paid")
    assert receipts(record) == [("work", "completed")]


@pytest.mark.parametrize("by", ["stop", "timeout"])
async def test_a_task_that_ignores_the_cancel_is_pending_and_holds_nothing_up(by, caplog):
    entered = Signal()

    async def work():
        entered.set()
        while True:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(0.001)

    if by == "stop":
        record, _ = await stopped_in(work, entered, Abort(), grace=0.05)
    else:
        agent = scripted(call("work"), "done", tools=[asyncio_tool(work, timeout=0.1)])
        async with Runner(agent, grace=0.05) as runner:
            record = await runner.run("go")
    assert receipts(record) == [("work", "pending")]
    assert "the asyncio task work is still running" in caplog.text


async def test_a_cancel_that_nobody_asked_for_is_the_tools_error():
    async def work():
        task = asyncio.create_task(forever())
        task.cancel()
        await task

    async with Runner(scripted(call("work"), "done", tools=[asyncio_tool(work)])) as runner:
        record = await runner.run("go")
        [result] = await results(runner, record.id)
    assert (record.status, result.error_code) == ("completed", "TOOL_ERROR")
    assert "was cancelled, and not by a stop" in result.value


async def test_a_detached_call_runs_again_on_resume():
    entered = Signal()

    async def work(ctx: ToolContext):
        entered.set()
        return ctx.attempt if ctx.attempt > 1 else await forever()

    async with Runner(scripted(call("work"), "done", tools=[asyncio_tool(work)])) as runner:
        async with runner.start("go") as run:
            await entered.wait()
        await finish(runner, run.id)
        assert [result.value for result in await results(runner, run.id)] == [2]


async def test_nothing_starts_under_a_cancel():
    started = []

    async def work():
        started.append(True)

    await call_asyncio(asyncio.sleep, 0)
    with StopScope() as scope:
        scope.stop(Abort())
        await call_asyncio(work)
    await call_asyncio(asyncio.sleep, 0)
    assert (scope.cancelled_caught, started) == (True, [])


@pytest.mark.parametrize("kind", [ValueError, SystemExit])
async def test_an_exception_keeps_its_traceback_and_spares_the_loop(kind):
    async def deep_inside():
        raise kind("bad")

    async def work():
        await asyncio.create_task(deep_inside())

    with pytest.raises(kind) as caught:
        await call_asyncio(work)
    assert "deep_inside" in "".join(traceback.format_exception(caught.value))
    assert await call_asyncio(asyncio.sleep, 0, "alive") == "alive"


async def test_context_variables_cross():
    variable = contextvars.ContextVar("variable")

    async def read():
        return variable.get()

    variable.set("from Trio")
    assert await call_asyncio(read) == "from Trio"


async def test_the_loop_behaves_as_a_stock_one(caplog):
    async def work():
        loop = get_running_loop()
        loop.call_soon(lambda: 1 / 0)
        loop.call_later(-1, (late := asyncio.Event()).set)
        await late.wait()
        with ThreadPoolExecutor(1) as pool:
            return await loop.run_in_executor(pool, asyncio.run, asyncio.to_thread(abs, -3))

    assert await call_asyncio(work) == 3
    assert "ZeroDivisionError" in caplog.text


class Client:
    def __init__(self, log):
        self.log = log

    async def __aenter__(self):
        self.task = asyncio.current_task()
        return self

    async def __aexit__(self, kind, error, traceback):
        await asyncio.sleep(0.01)
        self.log.append((kind, current_stop_reason(), asyncio.current_task() is self.task))
        return kind is KeyError


async def test_a_held_manager_is_left_in_its_task_and_hears_how_the_block_ended():
    log = []
    async with hold_asyncio(Client, log) as client:
        assert client.log is log
    async with hold_asyncio(Client, log):
        raise KeyError
    with pytest.raises(OSError, match="kept"):
        async with hold_asyncio(Client, log):
            raise OSError("kept")
    for waits in (True, False):
        with StopScope() as scope:
            async with hold_asyncio(Client, log):
                scope.stop(Abort())
                if waits:
                    await trio.sleep_forever()
    assert log == [
        (None, None, True),
        (KeyError, None, True),
        (OSError, None, True),
        (asyncio.CancelledError, Abort(), True),
        (None, Abort(), True),
    ]


async def test_a_manager_that_has_ended_by_itself_does_not_swallow_the_blocks_error():
    ended = Signal()

    @contextlib.asynccontextmanager
    async def brief():
        with anyio.move_on_after(0):
            yield
        ended.set()

    with pytest.raises(OSError, match="kept"):
        async with hold_asyncio(brief):
            await ended.wait()
            raise OSError("kept")


async def test_a_resource_lasts_as_long_as_its_runners_and_closes_under_a_stop():
    log, seen = [], []
    client = AsyncioResource(Client, log)

    async def work():
        seen.append(client.value)

    agent = scripted(call("work"), "done", tools=[client, asyncio_tool(work)])
    with StopScope() as scope:
        async with Runner(agent) as runner:
            await runner.run("one")
            await runner.run("two")
            scope.stop(Detach("bye"))
    assert seen[0] is seen[1]
    assert log == [(None, Detach("bye"), True)]
    with pytest.raises(RunnerClosed, match="among the agent's tools"):
        client.value  # noqa: B018


async def test_a_stream_is_read_in_one_task_one_item_ahead_and_closed():
    made, tasks = [], set()

    async def numbers(count):
        try:
            for number in range(count):
                tasks.add(asyncio.current_task())
                made.append(number)
                yield number
        finally:
            await asyncio.sleep(0.01)
            made.append("closed")

    async with stream_asyncio(numbers, 100) as items:
        assert [await anext(items), await anext(items)] == [0, 1]
    assert (made, len(tasks)) == ([0, 1, "closed"], 1)

    async def opened():
        return numbers(3)

    async with stream_asyncio(opened) as items:
        assert [item async for item in items] == [0, 1, 2]


async def test_a_cancelled_read_loses_no_item_and_an_error_comes_in_its_place():
    async def slow(gate):
        await gate.wait()
        yield "late"
        raise OSError("broken")

    async def release():
        gate.set()

    async with stream_asyncio(slow, gate := asyncio.Event()) as items:
        with trio.move_on_after(0.01):
            await anext(items)
        await call_asyncio(release)
        assert await anext(items) == "late"
        with pytest.raises(OSError, match="broken"):
            await anext(items)


def test_the_end_of_the_trio_run_ends_the_loop_and_what_is_left_on_it():
    log, kept = [], []

    async def stray():
        try:
            await forever()
        finally:
            await asyncio.sleep(0)
            log.append("unwound")

    async def work():
        kept.append(asyncio.create_task(stray()))
        await asyncio.sleep(0)
        return get_running_loop()

    assert trio.run(call_asyncio, work).is_closed()
    assert log == ["unwound"]
    assert "asyncio loop" not in [thread.name for thread in threading.enumerate()]


def test_a_task_that_is_started_as_the_loop_ends_is_ended_too():
    log, kept = [], []

    async def stray(heirs):
        try:
            await forever()
        finally:
            if heirs:
                kept.append(asyncio.create_task(stray(heirs - 1)))
            await asyncio.sleep(0)
            log.append(heirs)

    async def work():
        kept.append(asyncio.create_task(stray(1)))
        await asyncio.sleep(0)

    trio.run(call_asyncio, work)
    assert log == [1, 0]


@pytest.mark.parametrize("seconds", [0, 0.01])
async def test_asyncio_code_as_a_plain_tool_is_pointed_to_the_bridge(seconds, caplog):
    async def work():
        await asyncio.sleep(seconds)

    async with Runner(scripted(call("work"), "done", tools=[work])) as runner:
        [result] = await results(runner, (await runner.run("go")).id)
    assert "asyncio_tool" in result.value
    assert "no running event loop" not in result.value
    assert "asyncio_tool" in caplog.text


async def in_a_nursery():
    async with trio.open_nursery() as nursery:
        nursery.start_soon(trio.lowlevel.checkpoint)


@pytest.mark.parametrize("trio_code", [trio.lowlevel.checkpoint, trio.sleep_forever, in_a_nursery])
async def test_trio_code_as_an_asyncio_tool_is_named_as_such(trio_code):
    @asyncio_tool
    async def work():
        await trio_code()

    async with Runner(scripted(call("work"), "done", tools=[work])) as runner:
        [result] = await results(runner, (await runner.run("go")).id)
    assert result.error_code == "TOOL_ERROR"
    assert "work is Trio code, and was run on asyncio" in result.value


@pytest.mark.parametrize("scope", [lambda: cleanup(0), lambda: stop_after(0, Abort())])
async def test_a_scope_is_refused_in_asyncio_code_and_the_loop_lives_on(scope, loop_kind):
    async def work():
        with scope():
            await asyncio.sleep(0)

    with pytest.raises(RuntimeError):
        await call_asyncio(work)
    assert await call_asyncio(asyncio.sleep, 0, "alive") == "alive"


async def test_bad_input(monkeypatch, loop_kind):
    with pytest.raises(TypeError, match="pass the function and then its arguments"):
        await call_asyncio(asyncio.sleep(0))
    with pytest.raises(TypeError, match="no option 'retries'"):
        asyncio_tool(forever, retries=3)
    with pytest.raises(ValueError, match="choose trio-asyncio or thread"):
        choose_loop("uvloop")
    with monkeypatch.context() as patch:
        patch.setenv("TRIOAGENT_ASYNCIO_LOOP", "fast")
        with pytest.raises(ValueError, match="TRIOAGENT_ASYNCIO_LOOP names no loop"):
            await call_asyncio(asyncio.sleep, 0)
    await call_asyncio(asyncio.sleep, 0)
    if loop_kind != "thread":
        with pytest.raises(RuntimeError, match="before the first bridged call"):
            choose_loop("thread")
