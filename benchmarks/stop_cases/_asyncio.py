"""The stop that every asyncio runtime has."""

import asyncio


async def cancel_midway(stage, work):
    task = asyncio.create_task(work())

    async def wait():
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()

    await stage.stop_midway(wait, task.cancel)
