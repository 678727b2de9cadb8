"""The processes of the travel soak: workers that book trips, and clerks that abort them."""

import multiprocessing
import random
import zlib
from collections.abc import Callable
from typing import NamedTuple

import trio

from tests.support.servers.bookings import WITHIN, ask
from tests.support.soak.worker import Ledger, noting_logs
from trioagent import (
    NOT_DONE,
    Abort,
    Agent,
    EffectContext,
    NotDone,
    Retry,
    Runner,
    ToolContext,
    effect,
)
from trioagent.testing import ScriptedModel, call

APP = "travel"
ITEMS = "flight", "hotel", "card"
# What an effect can be made to do without, to show that the books then do not balance.
SAFEGUARDS = "check", "undo", "timeout"
# It is short, so that a dead worker's runs go on while its requests are still on their way.
LEASE = 0.6
_RUNS_AT_ONCE = 3
_BACKLOG = 15


class Setup(NamedTuple):
    """What every process is told."""

    make_store: Callable
    port: int
    ledger: Ledger
    without: str | None = None


def is_declined(run_id):
    """Return whether the card of this run is declined. Every process must reckon alike."""
    return zlib.crc32(run_id.encode()) % 10 == 0


def _is_to_be_aborted(run_id):
    return zlib.crc32(run_id.encode()) % 7 < 3


def _make_effect(item, setup):
    async def make(ctx: EffectContext) -> str:
        refuse = item == "card" and is_declined(ctx.run_id)
        return await ask(
            setup.port, "make", ctx.key, traveller=ctx.run_id, item=item, is_declined=refuse
        )

    async def find(ctx: EffectContext) -> str | NotDone:
        return await ask(setup.port, "find", ctx.key) or NOT_DONE

    async def cancel(ctx: EffectContext, number: str | None) -> None:
        await ask(setup.port, "cancel", ctx.key)

    # With so many attempts, only a declined card makes a trip fail.
    retry = Retry(
        100, on=(ConnectionError, TimeoutError, trio.TooSlowError), delay=0.01, max_delay=0.1
    )
    timeout = None if setup.without == "timeout" else WITHIN
    made = effect(make, name=item, retry=retry, timeout=timeout)
    if setup.without != "check":
        made.check(find)
    if setup.without != "undo":
        made.undo(cancel)
    return made


def make_runner(setup):
    flight, hotel, card = effects = [_make_effect(item, setup) for item in ITEMS]

    async def book(ctx: ToolContext):
        return [await flight(ctx), await hotel(ctx), await card(ctx)]

    async def reply(request):
        if request.step == 0:
            return call("book")
        await trio.sleep(random.uniform(0, 0.1))  # An Abort may come after the call has ended.
        return "done"

    agent = Agent(APP, model=ScriptedModel(reply), tools=[book])
    return Runner(agent, store=setup.make_store(), effects=effects, lease=LEASE)


async def _be_worker(setup):
    async def book_trips():
        while True:
            # Runs that have gone down twice are tried one at a time, and would otherwise pile up.
            if len(await runner.runs(status="detached", limit=_BACKLOG)) < _BACKLOG:
                await runner.run("book a trip")
            else:
                await trio.sleep(0.25)

    async with make_runner(setup) as runner, trio.open_nursery() as nursery:
        nursery.start_soon(runner.work)
        for _ in range(_RUNS_AT_ONCE):
            nursery.start_soon(book_trips)


async def _be_clerk(setup, effects):
    async def abort(run_id):
        await trio.sleep(random.uniform(0, 0.3))
        await runner.stop(run_id, Abort("the traveller has changed their mind"))

    runner = Runner(None, store=setup.make_store(), app=APP, effects=effects, lease=LEASE)
    async with runner, trio.open_nursery() as nursery:
        seen = set()
        while True:
            for record in await runner.runs(limit=12, newest_first=True):
                if record.id not in seen and _is_to_be_aborted(record.id):
                    nursery.start_soon(abort, record.id)
                seen.add(record.id)
            await trio.sleep(random.uniform(0.1, 0.6))


ROLES = {
    "worker": _be_worker,
    "clerk": lambda setup: _be_clerk(setup, [_make_effect(item, setup) for item in ITEMS]),
    # It has to leave the undos of a run with no owner to the workers.
    "clerk without effects": lambda setup: _be_clerk(setup, []),
}


def play(role, setup, seed):
    """Be one process of the soak, until it is killed or its driver is."""

    async def main():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ROLES[role], setup)
            await trio.lowlevel.wait_readable(multiprocessing.parent_process().sentinel)
            nursery.cancel_scope.cancel()

    random.seed(seed)
    with noting_logs(setup.ledger):
        trio.run(main)
