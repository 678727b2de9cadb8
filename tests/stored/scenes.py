"""The worker that fills a store. It prints a line when it is ready to be killed."""

import contextlib
import sys

import attrs
import trio

from tests.stored.agents import AGENTS, AWKWARD, Failing, Stalling, World
from trioagent import (
    Abort,
    AgentEnded,
    Detach,
    File,
    Handover,
    Image,
    ModelError,
    ModelMessage,
    Rollback,
    Runner,
    TextDelta,
    ToolReport,
)


async def reach(world, run, *, stuck=1, completed=0):
    """Wait until so many calls are stuck, and so many have their results stored."""
    for _ in range(stuck):
        await world.stuck.acquire()
    while sum(receipt.status == "completed" for receipt in run.record.receipts) < completed:  # noqa: ASYNC110
        await trio.sleep(0.01)


def start(runner, **options):
    name = runner.agent.name
    return runner.start("go", run_id=name, session=name, **options)


async def finished(world, store):
    async with world.runner("odd", store) as runner:
        picture, link = Image(b"\x89PNG\0\xff"), Image(url="https://example.com/a.png")
        message = [AWKWARD, picture, link, File(b"%PDF\0", name=AWKWARD)]
        state = {"old": 1, "app:old": 2}
        await runner.run(message, run_id=AWKWARD, session=AWKWARD, user=AWKWARD, state=state)
    async with world.runner("chat", store) as runner:
        await runner.create_session("chat", state={"plan": "free", "user:name": "Ann"})
        for word in ("one", "two", "three"):
            await runner.run(word, run_id=f"chat {word}", session="chat")
    async with world.runner("triage", store) as runner, start(runner) as run:
        await run.wait()


async def stopped(world, store):
    for name, reason, completed, state in [
        ("detached", Detach(AWKWARD), 2, {"user:seen": 1}),
        ("handed_over", Handover("a deploy"), 0, None),
        ("aborted", Abort("no"), 2, None),
        ("rolled_back", Rollback("undo"), 2, {"app:kept": 1}),
        ("desk", Detach(), 3, None),
        ("composed", Detach(), 3, None),
        ("workflow", Detach(), 1, {"user:pages": 0}),
    ]:
        async with world.runner(name, store) as runner, start(runner, state=state) as run:
            await reach(world, run, completed=completed)
            await children_reach(runner, run)
            if name == "composed":
                await until(run, lambda e: e.author == "quick" and isinstance(e, AgentEnded))
            run.stop(reason)
    async with world.runner("detached", store) as runner:
        # The open call must not be shown this key, as it came after its model message.
        await runner.create_session("later", state={"user:later": 1})
    async with world.runner("pending", store, grace=0.05) as runner, start(runner) as run:
        await reach(world, run)
        run.stop(Detach())
    async with world.runner("over_budget", store, max_tokens=5) as runner, start(runner) as run:
        await run.wait()


async def cut_short(store):
    stalling = attrs.evolve(AGENTS["partial"], model=Stalling())
    async with Runner(stalling, store=store) as runner, start(runner) as run:
        await until(run, lambda event: isinstance(event, TextDelta))
    failing = attrs.evolve(AGENTS["failed"], model=Failing())
    async with Runner(failing, store=store) as runner, start(runner) as run:
        with contextlib.suppress(ModelError):
            await run.wait()


async def waiting(world, store):
    for name in ("deferred", "asks_below", "confirm"):
        async with world.runner(name, store) as runner, start(runner) as run:
            await run.wait()
    calls = {question.args["cents"]: question.call_id for question in run.record.questions}
    async with runner, runner.resume(run.id, answers={calls[1]: True, calls[2]: False}) as run:
        await run.wait()


async def live(world, store, stack):
    """Leave runs in the midst of their work, with their blocks open on `stack`."""

    async def begin(name, **counts):
        options = {"grace": 600, "on_abort_timeout": 600}
        runner = await stack.enter_async_context(world.runner(name, store, **options))
        run = await stack.enter_async_context(start(runner))
        await reach(world, run, **counts)
        await children_reach(runner, run)
        return runner, run

    runner, _ = await begin("crashed", stuck=2)
    queued = runner.start("next", run_id="queued", session="crashed", busy="queue")
    await stack.enter_async_context(queued)

    await begin("nested")

    _, run = await begin("background")
    report = await until(run, lambda event: isinstance(event, ToolReport))
    await until(run, lambda event: isinstance(event, ModelMessage) and event.reply_to >= report.seq)

    _, run = await begin("handling", completed=2)
    run.stop(Abort("killed in the handler"))
    await world.stuck.acquire()

    runner, run = await begin("stopping")
    run.stop(Abort("killed before the seals"))
    while (await runner.get(run.id)).status != "stopping":  # noqa: ASYNC110
        await trio.sleep(0.01)


async def children_reach(runner, run):
    """Wait until a stuck child has stored the result of the call beside the stuck one."""
    for child in await runner.runs(parent=run.id, status="running"):
        await until(runner.events(child.id), lambda event: getattr(event, "value", None) == "b")


async def until(events, fits):
    async for event in events:
        if fits(event):
            return event
    raise AssertionError("the run ended too soon")


async def main(store):
    world = World(making=True)
    async with contextlib.AsyncExitStack() as stack:
        # One store object for all, so that PostgreSQL's connections are few.
        store = (await stack.enter_async_context(Runner(None, store=store))).store
        await finished(world, store)
        await stopped(world, store)
        await cut_short(store)
        await waiting(world, store)
        await live(world, store, stack)
        print("ready", flush=True)
        await trio.sleep_forever()


if __name__ == "__main__":
    trio.run(main, sys.argv[1])
