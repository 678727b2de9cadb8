"""`sys.exit` in a tool fails only that call, unless a signal handler has called it."""

import argparse
import functools
import signal
import sys

import pytest
import trio

from tests.support.basics import finish, scripted
from tests.tools.test_tools import outcome
from trioagent import EffectContext, Hooks, MemoryStore, Runner, ToolContext, effect
from trioagent.testing import audit, call


def parse():
    parser = argparse.ArgumentParser()
    parser.add_argument("--count", type=int)
    parser.parse_args(["--count", "many"])


async def parse_on_trio():
    parse()


def leave_together():
    raise BaseExceptionGroup("tasks", [SystemExit(3), ValueError()])


async def leave_in_a_task():
    async with trio.open_nursery() as nursery:
        nursery.start_soon(parse_on_trio)
        await trio.sleep_forever()


@effect
def leave(ctx: EffectContext):
    sys.exit("no config")


@effect
async def leave_on_trio(ctx: EffectContext):
    sys.exit("no config")


@pytest.mark.parametrize(
    ("function", "says"),
    [
        (parse, "invalid int value: 'many'"),
        (parse_on_trio, "invalid int value: 'many'"),
        (leave_together, "sys.exit(3)"),
        (leave_in_a_task, "sys.exit(2)"),
        (leave, "may have happened: RuntimeError: it called sys.exit('no config')"),
        (leave_on_trio, "may have happened: RuntimeError: it called sys.exit('no config')"),
    ],
)
async def test_it_fails_only_that_call(function, says):
    result, _ = await outcome(function)
    assert result.error_code == "TOOL_ERROR"
    assert says in result.value


def add_exit(ctx: ToolContext):
    ctx.add_cleanup(sys.exit)
    return "done"


async def add_exit_on_trio(ctx: ToolContext):
    return add_exit(ctx)


@pytest.mark.parametrize("function", [add_exit, add_exit_on_trio])
async def test_in_a_cleanup_it_is_logged(function, caplog):
    assert (await outcome(function))[0].value == "done"
    assert "sys.exit(None)" in caplog.text


def forgets_its_arguments(number, frame):
    del number, frame
    sys.exit()


def only_once(number, frame):
    signal.signal(number, signal.SIG_IGN)
    sys.exit()


def exits_and_resumes(agent):
    """Check that the exit leaves `trio.run`, and that the run is then completed by a resume."""
    store = MemoryStore()

    async def start():
        async with Runner(agent, store=store) as runner:
            await runner.run("go", run_id="run")

    async def resume():
        async with Runner(agent, store=store) as runner:
            assert (await runner.get("run")).status == "detached"
            assert (await finish(runner, "run")).text == "done"
        assert await audit(store) == []

    with pytest.raises(SystemExit):
        trio.run(start)
    trio.run(resume)


@pytest.mark.parametrize(
    "handler", [forgets_its_arguments, only_once, functools.partial(lambda *_: sys.exit())]
)
def test_from_a_signal_handler_it_ends_the_process(handler):
    async def work(ctx: ToolContext):
        if ctx.attempt == 1:
            signal.raise_signal(signal.SIGTERM)

    before = signal.signal(signal.SIGTERM, handler)
    try:
        exits_and_resumes(scripted(call("work"), "done", tools=[work]))
    finally:
        signal.signal(signal.SIGTERM, before)


def test_from_a_hook_it_ends_the_process():
    exits = [sys.exit]
    hooks = Hooks(before_model=lambda ctx, request: exits.pop()() if exits else None)
    exits_and_resumes(scripted("done", hooks=hooks))
