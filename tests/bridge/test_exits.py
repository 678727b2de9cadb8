"""`sys.exit` in a sync tool that runs on the asyncio loop."""

import signal
import sys

import pytest

from tests.support.basics import results, scripted
from trioagent import Runner
from trioagent.testing import call
from trioagent_bridge import asyncio_tool
from trioagent_bridge.into_asyncio._exits import exit_as_error


def leave():
    sys.exit("no config")


async def test_it_fails_only_that_call():
    async with Runner(scripted(call("leave"), "done", tools=[asyncio_tool(leave)])) as runner:
        [result] = await results(runner, (await runner.run("go")).id)
    assert result.error_code == "TOOL_ERROR"
    assert "sys.exit('no config')" in result.value


def only_once(number, frame):
    signal.signal(number, signal.SIG_IGN)
    sys.exit()


@pytest.mark.parametrize("handler", [lambda *_: sys.exit(), only_once])
def test_an_exit_from_a_signal_handler_still_means_the_process(handler):
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(SystemExit), exit_as_error():
            signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)
