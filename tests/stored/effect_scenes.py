"""The worker that fills a store with effects and waits. It prints a line when it may be killed."""

import contextlib
import logging
import sys

import trio

from tests.stored.effect_agents import World
from tests.stored.scenes import start
from trioagent import Abort, Decline, Detach, Runner


async def rest(world, store, name):
    """Take a run as far as it goes by itself."""
    async with world.runner(name, store) as runner, start(runner) as run:
        return await run.wait()


async def finished(world, store, bare):
    for name in ("booked", "refused", "undo_due"):
        await rest(world, store, name)
    [effect] = (await rest(world, store, "dismissed")).effects
    await bare.dismiss_undo("dismissed", effect.key)

    await rest(world, store, "told")
    async with world.runner("told", store) as runner:
        await runner.stop("told", Abort())
        await runner.fork("told", new_id="yet to be told")
        await runner.run("And now?", run_id="told again", session="told")
        await runner.stop("told again", Abort())

    await rest(world, store, "aborted_elsewhere")
    await bare.stop("aborted_elsewhere", Abort("by a process that has no effects"))


async def detached(world, store):
    for name in ("cut_off", "held_back"):
        async with world.runner(name, store) as runner, start(runner) as run:
            await world.stuck.acquire()
            run.stop(Detach())


async def waiting(world, store, bare):
    for name in ("sleeping", "hibernating", "expiring", "workflow"):
        await rest(world, store, name)

    await rest(world, store, "withdrawn")
    world.stuck.acquire_nowait()  # This raises if the effect was given up before it was entered.

    [question] = (await rest(world, store, "asking")).questions
    answers = {question.id: Decline("not yet")}
    async with world.runner("asking", store) as runner:
        async with runner.resume("asking", answers=answers) as run:
            await run.wait()

    for name, answer in ("answered", True), ("declined", Decline("too dear")):
        questions = (await rest(world, store, name)).questions
        await bare.answer(name, {question.id: answer for question in questions})


async def live(world, store, stack, nursery):
    """Leave runs in an effect and in undos, with their blocks open on `stack`."""
    for name in ("crashed", "step_undoing"):
        runner = await stack.enter_async_context(world.runner(name, store))
        await stack.enter_async_context(start(runner))
        await world.stuck.acquire()

    await rest(world, store, "undoing")
    runner = await stack.enter_async_context(world.runner("undoing", store))
    nursery.start_soon(runner.stop, "undoing", Abort("killed in an undo"))
    await world.stuck.acquire()


async def main(store):
    world = World(making=True)
    async with trio.open_nursery() as nursery, contextlib.AsyncExitStack() as stack:
        bare = await stack.enter_async_context(Runner(None, store=store))
        await finished(world, bare.store, bare)
        await detached(world, bare.store)
        await waiting(world, bare.store, bare)
        await live(world, bare.store, stack, nursery)
        print("ready", flush=True)
        await trio.sleep_forever()


if __name__ == "__main__":
    logging.disable(logging.ERROR)  # The failures are meant.
    trio.run(main, sys.argv[1])
