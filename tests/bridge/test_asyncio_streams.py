"""An asyncio application asks for deltas, arguments and nested runs as Trio code does."""

from tests.bridge.test_asyncio_runner import on_asyncio
from tests.support.basics import scripted
from tests.support.streams import check_deltas
from trioagent import AgentTool
from trioagent.testing import call
from trioagent_bridge import AsyncioRunner


@on_asyncio
async def test_a_run_and_a_runner_both_give_them():
    aide = AgentTool(scripted("Found it.", name="aide"))
    async with AsyncioRunner(
        scripted(call("aide", request="look"), "Done.", tools=[aide])
    ) as runner:
        async with runner.start("go") as run:
            live = [event async for event in run.events(nested=True, arguments=True)]
        stored = runner.events(run.id, deltas=True, nested=True, arguments=True)
        for events in (live, [event async for event in stored]):
            assert check_deltas(events, arguments=True) == ["", "Found it.", "Done."]
