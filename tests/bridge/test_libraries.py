"""Real asyncio libraries as tools, and what many stops leave behind."""

import asyncio
import contextlib
import gc
import os
import random
import subprocess
import sys
import textwrap
import threading

import aiohttp
import aiosqlite
import pytest
import trio

from tests.support.basics import receipts, results, scripted
from trioagent import Abort, Runner, ToolContext, stop_after
from trioagent.testing import RaceFound, Scenario, call, explore
from trioagent_bridge import AsyncioResource, asyncio_tool, call_asyncio

with_trio_asyncio = pytest.mark.skipif(
    sys.version_info >= (3, 14), reason="trio-asyncio needs Python 3.13 or older"
)


@contextlib.asynccontextmanager
async def http_server():
    """It answers /fast, and stays silent on any other path until the client has gone."""

    async def serve(stream):
        with contextlib.suppress(trio.BrokenResourceError):
            async for request in stream:
                if request.startswith(b"GET /fast"):
                    await stream.send_all(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi")
                else:
                    serve.silent.set()
        serve.closed.append(stream)
        serve.gone.set()

    serve.silent, serve.gone, serve.closed = trio.Event(), trio.Event(), []
    async with trio.open_nursery() as nursery:
        listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
        await nursery.start(trio.serve_listeners, serve, listeners)
        serve.port = listeners[0].socket.getsockname()[1]
        yield serve
        nursery.cancel_scope.cancel()


async def test_aiohttp_keeps_its_connection_and_a_stop_closes_it(loop_kind):
    http = AsyncioResource(aiohttp.ClientSession)

    @asyncio_tool
    async def get(path: str):
        async with http.value.get(f"http://127.0.0.1:{server.port}{path}") as response:
            return await response.text()

    calls = [call("get", path=path) for path in ("/fast", "/fast", "/silent")]
    async with http_server() as server, Runner(scripted(*calls, tools=[http, get])) as runner:
        async with runner.start("go") as run:
            await server.silent.wait()
            assert not server.closed
            run.stop(Abort())
            await server.gone.wait()
        assert [result.value for result in await results(runner, run.id)][:2] == ["hi", "hi"]
    assert len(server.closed) == 1


async def test_aiosqlite(loop_kind, tmp_path):
    db = AsyncioResource(aiosqlite.connect, tmp_path / "shop.db")

    @asyncio_tool
    async def sql(query: str):
        async with db.value.execute(query) as cursor:
            return await cursor.fetchall()

    queries = "CREATE TABLE t (n)", "INSERT INTO t VALUES (7)", "SELECT n FROM t"
    agent = scripted(*(call("sql", query=query) for query in queries), "done", tools=[db, sql])
    async with Runner(agent) as runner:
        assert (await results(runner, (await runner.run("go")).id))[-1].value == [[7]]


async def test_a_subprocess_is_run_and_is_ended_in_a_finally_block(loop_kind):
    codes = []

    @asyncio_tool
    async def shell(script: str, ctx: ToolContext):
        process = await asyncio.create_subprocess_shell(script, stdout=subprocess.PIPE)
        try:
            ctx.emit(script)
            return (await process.communicate())[0].decode()
        finally:
            if process.returncode is None:
                process.kill()
                await process.communicate()
            codes.append(process.returncode)

    calls = call("shell", script="echo hi"), call("shell", script="exec sleep 100")
    async with Runner(scripted(*calls, tools=[shell])) as runner:
        async with runner.start("go") as run:
            async for event in run:
                if getattr(event, "value", None) == "exec sleep 100":
                    run.stop(Abort())
        assert (await results(runner, run.id))[0].value == "hi\n"
    assert receipts(run.record) == [("shell", "completed"), ("shell", "cancelled")]
    assert codes == [0, -9]


@pytest.mark.slow
async def test_a_thousand_cancelled_calls_leave_nothing(loop_kind, caplog):
    async def work(port):
        _, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            await asyncio.Event().wait()
        finally:
            writer.close()
            await writer.wait_closed()

    async def tasks():
        return len(asyncio.all_tasks())

    async def census():
        return await call_asyncio(tasks), set(threading.enumerate()), len(os.listdir("/dev/fd"))

    async def worker(rng):
        for _ in range(50):
            with stop_after(rng.uniform(0, 0.01), Abort()) as scope:
                await call_asyncio(work, server.port)
            assert scope.cancelled_caught

    gc.collect()
    async with http_server() as server:
        await census()
        before = await census()
        async with trio.open_nursery() as nursery:
            for seed in range(20):
                nursery.start_soon(worker, random.Random(seed))
        with trio.fail_after(20):  # The server has yet to see the last connections close.
            while (after := await census())[2] > before[2]:  # noqa: ASYNC110
                await trio.sleep(0.01)
    gc.collect()
    assert server.closed
    assert after[0] == before[0]
    assert after[1] <= before[1]
    assert not caplog.records


def checkout(keyed):
    ledger = {}

    @asyncio_tool
    async def charge(ctx: ToolContext):
        ledger[ctx.call_id if keyed else ctx.attempt] = True
        try:
            await asyncio.sleep(0.005)
        finally:
            await asyncio.sleep(0.001)
        ctx.state["paid"] = True

    @asyncio_tool(replay=False)
    async def mail():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(0.003)
        return "sent"

    agent = scripted([call("charge"), call("mail")], "done", tools=[charge, mail])
    return Scenario(agent, "buy", check=lambda record: len(ledger) <= 1)


@pytest.mark.slow
def test_the_race_kit_passes_in_real_time_and_finds_a_double_charge(loop_kind):
    assert explore(lambda: checkout(keyed=True), realtime=True, budget=60).schedules == 60
    with pytest.raises(RaceFound, match="the check failed"):
        explore(lambda: checkout(keyed=False), realtime=True, faults=["detach"], budget=300)


def python(program):
    command = [sys.executable, "-W", "error", "-c", textwrap.dedent(program)]
    return subprocess.run(command, capture_output=True, text=True, timeout=100)


def test_the_default_loop_is_loaded_late_and_leaves_asyncio_working():
    done = python("""
        import asyncio, sys, trio
        from asyncio import get_running_loop
        from trioagent_bridge import call_asyncio

        async def work():
            process = await asyncio.create_subprocess_exec("true")
            await process.wait()
            loop = get_running_loop()
            await loop.run_in_executor(None, print, type(loop).__module__)

        assert "trio_asyncio" not in sys.modules
        trio.run(call_asyncio, work)
        asyncio.run(work())
    """)
    first = "trio_asyncio" if sys.version_info < (3, 14) else "asyncio.unix_events"
    assert (done.stdout.split(), done.stderr) == ([first, "asyncio.unix_events"], "")


@pytest.mark.slow
@pytest.mark.parametrize("chosen", [False, True])
def test_trio_run_inside_a_task_as_in_a_notebook(chosen, monkeypatch):
    if chosen and sys.version_info < (3, 14):
        monkeypatch.setenv("TRIOAGENT_ASYNCIO_LOOP", "trio-asyncio")
    done = python("""
        import asyncio, trio
        from trioagent_bridge import call_asyncio

        async def cell():
            print(trio.run(call_asyncio, asyncio.sleep, 0.001, "inner"))
            print(await asyncio.sleep(0.001, "outer"))

        asyncio.run(cell())
    """)
    assert (done.stdout.split(), done.stderr) == (["inner", "outer"], "")


def test_first_calls_in_several_threads_at_once():
    done = python("""
        import asyncio, trio
        from concurrent.futures import ThreadPoolExecutor
        from trioagent_bridge import call_asyncio

        with ThreadPoolExecutor(4) as pool:
            print(*pool.map(lambda n: trio.run(call_asyncio, asyncio.sleep, 0, n), range(4)))
    """)
    assert (done.stdout, done.stderr) == ("0 1 2 3\n", "")


@with_trio_asyncio
def test_the_applications_loop_and_policy_still_count_after_a_bridged_call():
    done = python("""
        import asyncio, trio
        from trioagent_bridge import call_asyncio

        class Policy(asyncio.DefaultEventLoopPolicy):
            def new_event_loop(self):
                print("mine")
                return super().new_event_loop()

        asyncio.set_event_loop(loop := asyncio.new_event_loop())
        trio.run(call_asyncio, asyncio.sleep, 0)
        print(asyncio.get_event_loop() is loop)
        loop.close()
        asyncio.set_event_loop_policy(Policy())
        asyncio.run(asyncio.sleep(0))
    """)
    assert (done.stdout.split(), done.stderr) == (["True", "mine"], "")


@with_trio_asyncio
def test_the_applications_own_trio_asyncio_loop_is_used():
    done = python("""
        import asyncio, trio, warnings
        warnings.filterwarnings("ignore", "'AbstractChildWatcher' is deprecated")
        import trio_asyncio
        from trioagent_bridge import call_asyncio

        async def where():
            return asyncio.get_running_loop()

        async def main():
            async with trio_asyncio.open_loop() as loop:
                print(await call_asyncio(where) is loop)

        trio.run(main)
    """)
    assert (done.stdout, done.stderr) == ("True\n", "")


@pytest.mark.slow
@pytest.mark.parametrize("twice", [False, True])
def test_ctrl_c_unwinds_the_task_and_leaves_as_itself(loop_kind, twice):
    done = python(f"""
        import asyncio, os, signal, trio
        from trioagent_bridge import call_asyncio

        async def work():
            os.kill(os.getpid(), signal.SIGINT)
            try:
                await asyncio.Event().wait()
            finally:
                await asyncio.sleep(0.01)
                print("unwound")
                if {twice}:
                    os.kill(os.getpid(), signal.SIGINT)
                    await asyncio.Event().wait()

        try:
            trio.run(call_asyncio, work)
        except KeyboardInterrupt:
            print("interrupted")
    """)
    assert (done.stdout.split(), done.stderr) == (["unwound", "interrupted"], "")
