"""One runner that finishes run after run, and must hold no more for it."""

import gc
import sys

import trio

from trioagent import Abort, Agent, AgentTool, Detach, Runner, ToolContext
from trioagent.testing import ScriptedModel, call

from .meter import resident_kibibytes, side_by_side

WIDTH = 50
# Of this many root runs, one each calls a tool, has a nested run, is aborted from outside while
# in its nested run, and is detached there and resumed. The rest only answer.
CYCLE = 20
RUNS_A_CYCLE = CYCLE + 3


async def echo() -> str:
    return "echo"


async def wait(ctx: ToolContext) -> None:
    if ctx.deps is not None:
        ctx.deps.set()
        await trio.sleep_forever()


def _reply(request):
    name = request.messages[0].text
    if request.step or name == "answer":
        return "done"
    return call("inner", request="go") if name == "inner" else call(name)


def make_runner(store):
    inner = Agent("inner", model=ScriptedModel([call("wait"), "done"]), tools=[wait])
    agent = Agent("bench", model=ScriptedModel(_reply), tools=[echo, AgentTool(inner)])
    return Runner(agent, store=store, on_abort=_on_abort)


async def _on_abort(state, ctx):
    return {"aborted": True}


async def finish_one(runner, number):
    kind = number % CYCLE
    if kind < 2:
        async with runner.start("inner", deps=(parked := trio.Event())) as run:
            await parked.wait()
            record = await runner.stop(run.id, Abort() if kind else Detach())
        if kind:
            assert (record.status, record.abort_handler) == ("aborted", "completed")
            return
        assert record.status == "detached"
        async with runner.resume(run.id) as run:
            record = await run.wait()
    else:
        record = await runner.run({2: "inner", 3: "echo"}.get(kind, "answer"))
    assert (record.status, record.text) == ("completed", "done")


async def measure(meter, store, size):
    roots = -(-size // RUNS_A_CYCLE) * CYCLE
    async with make_runner(store) as runner:
        with meter.timing("a run", size, "run"):
            await side_by_side(lambda number: finish_one(runner, number), roots, WIDTH)
        await trio.sleep(0.2)
        meter.note("resident memory", "MiB in all", resident_kibibytes() / 1024)
        meter.note("objects that the collector tracks", "in all", len(gc.get_objects()))
        meter.note("blocks that Python has allocated", "in all", sys.getallocatedblocks())
        assert await runner.runs(status="running") == []
