"""`sys.exit` in a sync tool that runs on the asyncio loop."""

import sys

from tests.support.basics import results, scripted
from trioagent import Runner
from trioagent.testing import call
from trioagent_bridge import asyncio_tool


def leave():
    sys.exit("no config")


async def test_it_fails_only_that_call():
    async with Runner(scripted(call("leave"), "done", tools=[asyncio_tool(leave)])) as runner:
        [result] = await results(runner, (await runner.run("go")).id)
    assert result.error_code == "TOOL_ERROR"
    assert "sys.exit('no config')" in result.value
