"""What `rounds.py` does, as async DBOS workflows. The model and the tool are a step each."""

import asyncio
import sys

from dbos import DBOS

from . import answer, clocks

URL, AT_ONCE, ROUNDS = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
DBOS(config={"name": "adder", "system_database_url": URL, "log_level": "ERROR"})


@DBOS.step()
async def model():
    return {"a": 1, "b": 2}


@DBOS.step()
async def add(a, b):
    return a + b


@DBOS.workflow()
async def run():
    return sum([await add(**await model()) for _ in range(ROUNDS)])


async def main():
    DBOS.launch()
    await run()
    answer("ready")
    await asyncio.to_thread(input)
    began = clocks()
    assert await asyncio.gather(*(run() for _ in range(AT_ONCE))) == [3 * ROUNDS] * AT_ONCE
    answer(clocks(since=began))


asyncio.run(main())
