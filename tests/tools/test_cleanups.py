"""What a tool holds: its cleanups and its subprocesses."""

import contextlib
import gc
import os
import random
import socket
import sys
import threading
from pathlib import Path

import pytest
import trio

from tests.support.basics import receipts, scripted
from trioagent import (
    Abort,
    Detach,
    Handover,
    ProcessResult,
    Runner,
    StopScope,
    ToolContext,
    current_stop_reason,
    run_process,
    tool,
)
from trioagent.testing import call


@pytest.mark.parametrize("end", ["return", "raise", "timeout", "detach", "abort"])
async def test_cleanups_run_once_in_reverse_however_the_call_ends(autojump_clock, caplog, end):
    async def slow():
        await trio.sleep(2)
        log.append(("slow", type(current_stop_reason())))

    @tool(timeout=100)
    async def work(ctx: ToolContext):
        ctx.add_cleanup(lambda: log.append("first added"))
        ctx.add_cleanup(trio.sleep_forever)
        ctx.add_cleanup(lambda: 1 / 0)
        ctx.add_cleanup(lambda: slow())
        if end in ("detach", "abort"):
            run.stop(Detach() if end == "detach" else Abort())
        if end == "raise":
            raise OSError
        if end != "return":
            await trio.sleep_forever()

    def instruction(ctx):
        log.append("model")
        return ""

    log = []
    agent = scripted(call("work"), "done", tools=[work], instruction=instruction)
    async with Runner(agent, grace=5) as runner, runner.start("go") as run:
        record = await run.wait()
    heard = {"timeout": Abort, "detach": Detach, "abort": Abort}.get(end, type(None))
    assert [entry for entry in log if entry != "model"] == [("slow", heard), "first added"]
    if end in ("return", "raise"):
        assert (log[-1], receipts(record)) == ("model", [("work", "completed")])
    else:  # Together they take longer than one grace.
        assert receipts(record) == [("work", "pending")]
    assert "ZeroDivisionError" in caplog.text
    assert "a cleanup of the tool work overran its 5 s" in caplog.text


async def test_a_slow_cleanup_does_not_cost_a_call_its_result(autojump_clock):
    async def work(ctx: ToolContext):
        ctx.add_cleanup(trio.sleep_forever)
        ctx.add_cleanup(trio.sleep_forever)
        run.stop(Abort())
        return "kept"

    async with Runner(scripted(call("work"), tools=[work])) as runner, runner.start("go") as run:
        assert (receipts(await run.wait()), trio.current_time()) == ([("work", "completed")], 10)


async def test_a_pending_threads_cleanups_run_and_a_late_one_is_not_lost():
    entered, unblock, done = threading.Event(), threading.Event(), threading.Event()
    exited, log = threading.Event(), []

    def work(ctx: ToolContext):
        ctx.add_cleanup(lambda: (log.append(trio.lowlevel.in_trio_run()), unblock.set()))
        entered.set()
        unblock.wait()
        exited.wait()
        try:
            ctx.add_cleanup(lambda: log.append("late"))
        except RuntimeError:
            done.set()

    async with Runner(scripted(call("work"), tools=[work]), grace=1) as runner:
        async with runner.start("go"):
            await trio.to_thread.run_sync(entered.wait)
    exited.set()
    await trio.to_thread.run_sync(done.wait)
    assert log == [False, "late"]


async def test_a_program_gets_its_input_and_no_shell(tmp_path):
    program = "import os, sys; print(input(), sys.argv[1], os.environ['K']); sys.exit(os.getcwd())"
    result = await run_process(
        [sys.executable, "-c", program, "$(x) *;"], stdin="in", cwd=tmp_path, env={"K": "v"}
    )
    assert result == ProcessResult(
        returncode=1, stdout="in $(x) *; v\n", stderr=f"{tmp_path}\n", truncated=False
    )
    with pytest.raises(TypeError, match="there is no shell"):
        await run_process("echo hi")
    with pytest.raises(FileNotFoundError):
        await run_process([tmp_path / "missing"])


async def test_output_is_bounded_and_unread_input_is_no_error():
    command = ["head", "-c", "5000000", "/dev/zero"]
    result = await run_process(command, stdin=bytes(1 << 20), max_output=10)
    assert (result.returncode, result.stdout, result.truncated) == (0, "\0" * 10, True)


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


async def wait_until_gone(*pids):
    """A killed process closes its pipes a moment before it is gone."""
    with trio.fail_after(30):
        while any(map(is_running, pids)):
            await trio.lowlevel.checkpoint()


needs_proc = pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs Linux's /proc")


@needs_proc
@pytest.mark.parametrize("on_term", ["echo bye > said; exit", ""], ids=["obeys", "ignores TERM"])
async def test_a_stop_ends_the_whole_process_group(tmp_path, on_term):
    async def build():
        script = f"sleep 600 & a=$!; trap '{on_term}' TERM; sleep 600 & echo $$ $a $! >pids; wait"
        await run_process(["sh", "-c", script], cwd=tmp_path)

    pids = tmp_path / "pids"
    async with Runner(scripted(call("build"), tools=[build]), grace=60 if on_term else 2) as runner:
        async with runner.start("go") as run:
            while not (pids.exists() and pids.read_text()):  # noqa: ASYNC110
                await trio.sleep(0.01)
    assert receipts(run.record) == [("build", "cancelled")]
    await wait_until_gone(*pids.read_text().split())
    assert (tmp_path / "said").exists() == bool(on_term)


@needs_proc
async def test_what_a_program_leaves_behind_is_ended_too():
    result = await run_process(["sh", "-c", "sleep 600 & echo $!"])
    await wait_until_gone(int(result.stdout))
    assert result.returncode == 0


@needs_proc
@pytest.mark.long
async def test_a_thousand_cancelled_runs_leave_nothing_behind(tmp_path):
    rng, in_threads, entered = random.Random(0), set(), set()

    async def hold(ctx: ToolContext):
        entered.add("files")
        for thing in (*socket.socketpair(), open(os.devnull)):  # noqa: ASYNC230, SIM115
            ctx.add_cleanup(thing.close)
        await trio.sleep_forever()

    def block(ctx: ToolContext):
        entered.add("thread")
        in_threads.add(ctx.call_id)
        try:
            ctx.add_cleanup(open(os.devnull).close)  # noqa: SIM115
            while current_stop_reason() is None:
                threading.Event().wait(0.02)
        finally:
            in_threads.remove(ctx.call_id)

    async def spawn():
        entered.add("process")
        await run_process(["sleep", "600"])

    async def one():
        async with slots:
            with StopScope() as scope, trio.CancelScope() as plain:
                async with runner.start("go") as run:
                    for _ in range(rng.randrange(20)):
                        await trio.sleep(rng.choice([0, 0, 0.003]))
                    reason = rng.choice([Abort(), Detach(), Handover(), None])
                    plain.cancel() if reason is None else rng.choice([scope, run]).stop(reason)

    def tasks(task):
        return 1 + sum(tasks(child) for n in task.child_nurseries for child in n.child_tasks)

    def held():
        children = "".join(p.read_text() for p in Path("/proc/self/task").glob("*/children"))
        return len(os.listdir("/proc/self/fd")), tasks(trio.lowlevel.current_root_task()), children

    gc.collect()
    slots, before = trio.Semaphore(10), held()
    agent = scripted([call("hold"), call("block"), call("spawn")], tools=[hold, block, spawn])
    async with Runner(agent, store=tmp_path / "runs.db", grace=60) as runner:
        async with trio.open_nursery() as nursery:
            for _ in range(1000):
                nursery.start_soon(one)
        records = await runner.runs()
    seen = {status for record in records for _, status in receipts(record)}
    assert (len(records), entered) == (1000, {"files", "thread", "process"})
    assert {"cancelled", "not_started"} <= seen <= {"cancelled", "not_started", "completed"}
    assert (held(), in_threads) == (before, set())


async def test_a_cleanup_may_return_any_awaitable():
    async def numbers():
        try:
            yield 1
        finally:
            closed.append(True)

    async def work(ctx: ToolContext):
        ctx.add_cleanup((stream := numbers()).aclose)
        await anext(stream)

    closed = []
    async with Runner(scripted(call("work"), "done", tools=[work])) as runner:
        await runner.run("go")
    assert closed == [True]
