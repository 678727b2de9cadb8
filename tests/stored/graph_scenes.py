"""The worker that fills a store with ADK's graphs. It prints a line when it may be killed."""

import os
import sys

import trio

from tests.support.graph_apps import load, until_shipping
from trioagent import Abort, Runner

# The stored sign-in is encrypted with this, and guards nothing.
SECRET_KEY = "the key of the stores in format-1-graphs"


async def main(store):
    async with Runner(load("shop"), store=store) as runner:
        for name in ("order", "ask", "refund", "key"):
            record = await runner.run(name, run_id=name, session=name)
        await runner.answer("key", {record.questions[0].id: "sesame"})
        async with runner.start("ship", run_id="aborted", session="aborted") as run:
            await until_shipping(runner)
            run.stop(Abort())
    async with Runner(load("clerk"), store=store) as runner:
        await runner.run("go", run_id="as_a_tool", session="as_a_tool")
    async with Runner(load("shop"), store=store) as runner:
        async with runner.start("ship", run_id="killed", session="killed"):
            await until_shipping(runner)
            print("ready", flush=True)
            await trio.sleep_forever()


if __name__ == "__main__":
    os.environ.update(SHOP_IS_SHUT="1", TRIOAGENT_SECRET_KEY=SECRET_KEY, NO_GCE_CHECK="true")
    trio.run(main, sys.argv[1])
