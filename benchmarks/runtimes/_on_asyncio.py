"""What the rig needs of asyncio. `_on_trio.py` has the same names."""

import asyncio
import contextlib
import functools

Event, sleep, pause = asyncio.Event, asyncio.sleep, functools.partial(asyncio.sleep, 0)


def run(function, *args):
    return asyncio.run(function(*args))


@contextlib.asynccontextmanager
async def open_tasks():
    """Give `start(function, *args)`, and wait for the tasks that it has started."""
    async with asyncio.TaskGroup() as group:
        yield lambda function, *args: group.create_task(function(*args))
