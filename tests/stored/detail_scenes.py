"""The worker that fills a store with the fields that only rare events and rows have.

It prints a line when it may be killed.
"""

import logging
import os
import sys

import trio

from trioagent import (
    Abort,
    Agent,
    Deferred,
    Detach,
    Hooks,
    Image,
    Linger,
    Loop,
    MediaRefused,
    ModelReply,
    Note,
    Runner,
    Session,
    Text,
    ToolContext,
    Usage,
    UserMessage,
    exit_loop,
    tool,
)
from trioagent.testing import ScriptedModel, call

FIRST, SECOND = Image(b"first"), Image(b"second")
LINGER = Linger(3600, Abort("its client has gone"))


class OnePicture:
    """A model that calls the tools which the user names, and takes one picture at most."""

    def __init__(self):
        self.pictures = []

    async def generate(self, request, emit):
        told = request.transcript()
        self.pictures.append([p for each in told for p in each.parts if isinstance(p, Image)])
        if len(self.pictures[-1]) > 1:
            raise MediaRefused("one at a time")
        asked = [each for each in told if each.author == "user"][-1].text.split()
        return ModelReply([call(asked[request.step]) if request.step < len(asked) else Text("Ok.")])


def runner_of(store, model, hang=trio.lowlevel.checkpoint, **options):
    @tool
    async def nap(ctx: ToolContext):
        for number in range(50):  # These are events that a checkpoint saves reading.
            await ctx.sleep(0, key=str(number))

    @tool(confirm=True)
    async def order():
        return Deferred()

    @tool(background=True, max_result_chars=200)
    async def chatter(ctx: ToolContext):
        for number in range(103):
            ctx.emit(number)
        raise ConnectionError("it has hung up")

    @tool(background=True)
    async def cached_job():
        pass

    @tool
    async def cached(ctx: ToolContext):
        ctx.note_artifact("report.pdf", 2)
        ctx.end_turn()

    @tool
    async def hold():
        await hang()

    def after_tool(ctx, call, value):
        return "from a hook" if call.name.startswith("cached") else None

    def before_agent(ctx):
        ctx.state["turns"] = ctx.state.get("turns", 0) + 1

    tools = [nap, order, chatter, cached_job, cached, hold]
    hooks = Hooks(after_tool=after_tool, before_agent=before_agent)
    return Runner(Agent("odds", model=model, tools=tools, hooks=hooks), store=store, **options)


async def die_in_a_tool(store):
    async def die():
        os._exit(0)

    async with runner_of(store, OnePicture(), die, lease=1) as runner:
        async with runner.start("hold", run_id="survivor", session="s", linger=LINGER) as run:
            await run.wait()


async def finished(runner):
    for turn, message in enumerate([["", FIRST], ["", SECOND], "nap", ""]):
        await runner.run(message, run_id=f"turn {turn}", session="long")
    for name in ("chatter", "cached_job", "cached"):
        await runner.run(name, run_id=name, session=name)

    record = await runner.run("order", run_id="asked twice", session="asked twice")
    for answer in (True, "shipped"):
        async with runner.resume(record.id, answers={record.questions[0].id: answer}) as run:
            record = await run.wait()

    leaver = Agent("leaver", model=ScriptedModel([call("exit_loop")]), tools=[exit_loop])
    async with Runner(Loop("loop", [leaver]), store=runner.store) as looping:
        await looping.run("go", run_id="looped", session="looped")

    fields = {"run_id": "imported", "branch": "//0#lane", "usage": Usage(input_tokens=7)}
    events = (
        UserMessage(run_id="imported", author="user", parts=(Text("go"),)),
        Note(author="odds", model="hosted-2030", **fields),
    )
    await runner.import_session(Session(id="i", app="odds", user="ann", events=events, state={}))


async def main(store):
    entered = trio.Event()

    async def hang():
        entered.set()
        await trio.sleep_forever()

    await trio.run_process([sys.executable, __file__, store, "die"])
    async with runner_of(store, OnePicture(), hang) as runner, trio.open_nursery() as nursery:
        nursery.start_soon(runner.work)
        await entered.wait()
        await finished(runner)
        async with runner.start("", run_id="behind", session="s", busy="queue") as run:
            run.stop(Detach())
        async with runner.resume("behind") as run:
            run.stop(Detach())
        print("ready", flush=True)
        await trio.sleep_forever()


if __name__ == "__main__":
    logging.disable(logging.ERROR)  # The failures are meant.
    trio.run(die_in_a_tool if sys.argv[2:] else main, sys.argv[1])
