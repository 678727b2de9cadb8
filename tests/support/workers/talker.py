"""A process that begins a reply in the store that it is given, and never ends it."""

import sys

import trio

from tests.support.basics import Stalling
from trioagent import Agent, Runner


async def main(store):
    async with Runner(Agent("agent", model=Stalling("It is ", "rain")), store=store) as runner:
        async with runner.start("go", run_id="r") as run:
            print("started", flush=True)
            await run.wait()


trio.run(main, sys.argv[1])
