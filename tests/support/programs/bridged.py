"""The parts of a generated program that run on asyncio, behind the bridge.

They need trio-asyncio's loop, which shares Trio's thread and its mock clock.
"""

import asyncio
import contextlib
import copy
import functools

from trioagent import Runner, StopReason, Text, Toolset, current_stop_reason
from trioagent.engine._probe import probe
from trioagent.testing.races._facts import current_worker
from trioagent_bridge import AsyncioResource, call_asyncio, stream_asyncio
from trioagent_bridge.into_trio._runner import wrap_runner
from trioagent_bridge.loops._choice import current_loop


class Queued(Toolset):
    """Has each crossing wait in a queue, as it does when the loop is in a thread of its own."""

    async def __aenter__(self):
        (await current_loop())._direct = False
        return self

    async def get_tools(self, ctx):
        return []

    async def aclose(self):
        pass


class Held:
    """Counts what is open on the loop."""

    def __init__(self):
        self.open = 0

    @contextlib.asynccontextmanager
    async def _slow_to_close(self):
        self.open += 1
        try:
            yield
        finally:
            await asyncio.sleep(1)
            self.open -= 1

    def resource(self):
        return AsyncioResource(self._slow_to_close)


class BridgedModel:
    """Gives the replies of `model`, each by way of a "call" to asyncio or a "stream" from it."""

    def __init__(self, model, how, held):
        self.model, self.how, self.held = model, how, held

    async def generate(self, request, emit):
        if self.how == "call":
            return await call_asyncio(asyncio.sleep, 0, await self.model.generate(request, emit))
        reply = await self.model.generate(request, id)
        async with stream_asyncio(self.texts, reply) as texts:
            async for text in texts:
                emit(text)
        return reply

    async def texts(self, reply):
        self.held.open += 1
        try:
            for part in reply.parts:
                await asyncio.sleep(0)
                if isinstance(part, Text):
                    yield part
        finally:
            self.held.open -= 1


def on_the_loop(function):
    """Make a Trio function of an asyncio one."""

    async def crossing(*args):
        return await call_asyncio(function, *args)

    return crossing


def witnessed(function):
    """Have the kit judge an asyncio tool by what it does on the loop.

    The kit itself stands on Trio's side, and would take the bridge's word for it.
    """

    @functools.wraps(function)
    async def watched(ctx, **args):
        observer, worker = probe.get(), current_worker.get()
        facts, entries = observer.facts, observer.facts.entries[ctx.call_id]
        at = max(index for index, entry in enumerate(entries) if entry.worker is worker)
        observer.check_start(worker, ctx.run_id, f"{entries[at].tool} began on the loop")
        if entries[at].end is not None:
            facts.broken(3, ctx.run_id, f"{entries[at].tool} began after its call had left it")
        on_trio = entries[at]
        entry = entries[at] = copy.copy(on_trio)
        facts.tools_running += 1
        try:
            return observer.returned(entry, ctx, await function(ctx, **args))
        except (Exception, asyncio.CancelledError) as error:
            # A task that is left behind keeps the reason that Trio's side was judged by.
            if on_trio.end is not None and current_stop_reason():
                observer._end(entry, "raised" if isinstance(error, Exception) else "cancelled")
            else:
                observer.raised(entry, error)
            raise

    return watched


async def wait(ctx, how, seconds):
    """Wait as a Trio tool does. To be "shielded" is here to swallow the cancel, and go on."""
    facts, now = probe.get().facts, asyncio.get_running_loop().time
    end = now() + seconds
    try:
        await asyncio.sleep(0 if how == "quick" else seconds / 2)
        told = current_worker.get().reason
        if how != "quick":
            await asyncio.sleep(seconds / 2)
            if told is not None:
                facts.broken(6, ctx.run_id, f"{told} never reached an asyncio tool")
    except asyncio.CancelledError as cancel:
        if not isinstance(next(iter(cancel.args), None), StopReason):
            facts.broken(6, ctx.run_id, "an asyncio tool was cancelled, and not told why")
        try:
            if more := {"shielded": end - now(), "slow to unwind": seconds}.get(how):
                await asyncio.sleep(more)
        except asyncio.CancelledError:
            facts.broken(7, ctx.run_id, "an asyncio tool was cancelled again as it unwound")
        if how != "shielded":
            raise


async def run_child(child, request, options, *, leave):
    # Given the handler itself, an AsyncioRunner would call it in a thread, which does not replay.
    async with wrap_runner(Runner(child, **options)) as runner, runner.start(request) as run:
        await asyncio.sleep(1) if leave else await run.wait()
    return run.record.status
