"""A worker that looks for runs to pick up, while another has many that are live."""

import trio

from trioagent import Agent, Runner
from trioagent.testing import ScriptedModel, call

from .meter import Parking


async def measure(meter, store, size):
    parking = Parking()
    agent = Agent("bench", model=ScriptedModel([call("park"), "done"]), tools=[parking.park])

    async def look(_):
        assert await other.recover() == []

    # The lease is long, so that no renewal falls into the measurement.
    async with Runner(agent, store=store, lease=3600) as owner, trio.open_nursery() as nursery:
        for _ in range(size):
            nursery.start_soon(owner.run, "go")
        await parking.holds(size)
        async with Runner(agent, store=store) as other:
            await meter.median("`recover`", look, size, "live run")
        await owner.drain()
