"""What the rig needs of Trio. `_on_asyncio.py` has the same names."""

import contextlib

import trio

Event, run, sleep, pause = trio.Event, trio.run, trio.sleep, trio.lowlevel.checkpoint


@contextlib.asynccontextmanager
async def open_tasks():
    """Give `start(function, *args)`, which returns a function that cancels the new task."""

    async def within(scope, function, args):
        with scope:
            await function(*args)

    def start(function, *args):
        scope = trio.CancelScope()
        nursery.start_soon(within, scope, function, args)
        return scope.cancel

    async with trio.open_nursery() as nursery:
        yield start
