"""What the rig needs of Trio. `_on_asyncio.py` has the same names."""

import contextlib

import trio

Event, run, sleep, pause = trio.Event, trio.run, trio.sleep, trio.lowlevel.checkpoint


@contextlib.asynccontextmanager
async def open_tasks():
    """Give `start(function, *args)`, and wait for the tasks that it has started."""
    async with trio.open_nursery() as nursery:
        yield nursery.start_soon
