"""The worker that fills a store with what the runtime keeps in rows for its own use.

That is checkpoints, followers, points of no return, notes, and claims that a death has left behind.
It prints a line when it may be killed.
"""

import contextlib
import logging
import sys
import threading

import trio

from trioagent import (
    Abort,
    Agent,
    Compaction,
    Detach,
    Linger,
    MemoryStore,
    ModelError,
    ModelReply,
    Runner,
    Text,
    ToolContext,
    Usage,
    effect,
    tool,
)
from trioagent.testing import call

TURNS = 20


class Plain:
    """A model that calls the tools which the user names, and then counts what it was shown."""

    async def generate(self, request, emit):
        asked = [each for each in request.transcript() if each.author == "user"][-1].text.split()
        if asked == ["fail"]:
            raise ModelError("it is down")
        is_call = request.tools and request.step < len(asked)
        part = call(asked[request.step]) if is_call else Text(f"Saw {len(request.messages)}.")
        return ModelReply([part], usage=Usage(input_tokens=10), model="plain-2030")


def runner_of(store, entered, stuck=None):
    """Return a runner that notes its work in `entered`. With `stuck`, some of that never ends."""

    async def hang():
        if stuck is not None:
            stuck.release()
            await trio.sleep_forever()

    @effect
    async def buy(ctx) -> None:
        entered.append("buy")

    @buy.undo
    async def give_back(ctx, result) -> None:
        entered.append("give back")

    @effect
    async def jot(ctx) -> None:
        entered.append("jot")

    jot._is_note = lambda result: True  # Only built-in effects, such as MCP's, are notes.

    @effect
    def slow(ctx) -> None:
        entered.append("slow")
        if stuck is not None:
            trio.from_thread.run_sync(stuck.release)
            threading.Event().wait()

    @tool(max_result_chars=200)
    async def dump(ctx: ToolContext):
        ctx.state["dumps"] = ctx.state.get("dumps", 0) + 1
        return "long " * 50

    @tool
    async def commit(ctx: ToolContext):
        await jot(ctx)
        await buy(ctx)
        await ctx.keep_effects()
        await hang()

    @tool
    async def ask_elsewhere():
        async with Runner(Agent("other", model=Plain()), store=MemoryStore()) as runner:
            return (await runner.run("")).text

    @tool
    async def leave_behind(ctx: ToolContext):
        await slow(ctx)

    @tool
    async def ask(ctx: ToolContext):
        await ctx.ask("Go on?")

    async def on_abort(state, ctx):
        entered.append("handler")
        await hang()

    tools = [dump, commit, ask_elsewhere, leave_behind, ask]
    compaction = Compaction(after_messages=8, keep=4)
    agent = Agent("keeper", model=Plain(), tools=tools, compaction=compaction)
    return Runner(
        agent,
        store=store,
        effects=[buy, jot, slow],
        on_abort=on_abort,
        grace=0.1,
        on_abort_timeout=600,
    )


async def main(store):
    stuck = trio.Semaphore(0)
    async with trio.open_nursery() as nursery, contextlib.AsyncExitStack() as stack:
        runner = await stack.enter_async_context(runner_of(store, [], stuck))
        for turn in range(TURNS):
            await runner.run("dump", run_id=f"turn {turn}", session="long")
        with contextlib.suppress(ModelError):
            await runner.run("fail", run_id="failed", session="failed")

        await runner.run("ask", run_id="handling", session="handling")
        nursery.start_soon(runner.stop, "handling", Abort())
        await stuck.acquire()

        async with runner.start("leave_behind", run_id="left_behind", session="left_behind") as run:
            await stuck.acquire()
            run.stop(Detach())

        message, linger = "ask_elsewhere commit", Linger(3600)
        block = runner.start(message, run_id="kept", session="kept", linger=linger)
        await stack.enter_async_context(block)
        await stuck.acquire()
        follower = await stack.enter_async_context(Runner(None, store=store))
        stack.enter_context(follower.following("kept"))
        await trio.sleep(1)  # The tests check that the follower's sign has been stored.
        print("ready", flush=True)
        await trio.sleep_forever()


if __name__ == "__main__":
    logging.disable(logging.ERROR)  # The failures are meant.
    trio.run(main, sys.argv[1])
