"""Many runs at once, each parked in a tool."""

import trio

from trioagent import Abort, Agent, Handover, MemoryStore, Runner
from trioagent.testing import ScriptedModel, call

from .meter import Parking, resident_kibibytes

# A third of the default lease, so that the window holds one renewal of every lease.
IDLE_SECONDS = 10


async def measure(meter, store, size):
    store, parking = store or MemoryStore(), Parking()
    agent = Agent("bench", model=ScriptedModel([call("park"), "done"]), tools=[parking.park])
    records = []

    async def run(runner, run_id):
        records.append(await runner.run("go", run_id=run_id))

    async def recover(runner):
        records.extend(await runner.recover(limit=size))

    async with Runner(agent, store=store) as runner, trio.open_nursery() as nursery:
        before = resident_kibibytes()
        with meter.timing("start", size, "run"):
            for number in range(size):
                nursery.start_soon(run, runner, f"run {number}")
            await parking.holds(size)
        meter.note("memory", "KiB per run", (resident_kibibytes() - before) / size)
        with meter.timing("idle", size * IDLE_SECONDS, "run and second"):
            await trio.sleep(IDLE_SECONDS)
        with meter.timing("`recover`, with none to take", size, "live run"):
            await recover(runner)
        assert (parking.parked, records) == (size, [])
        with meter.timing("`drain`", size, "run"):
            await runner.drain()
    assert len(records) == size
    assert all(r.status == "detached" and isinstance(r.reason, Handover) for r in records)

    records.clear()
    async with Runner(agent, store=store) as runner, trio.open_nursery() as nursery:
        with meter.timing("`recover` them all", size, "run"):
            nursery.start_soon(recover, runner)
            await parking.holds(size)
        with meter.timing("`stop` each with an Abort", size, "run"):
            async with trio.open_nursery() as stops:
                for number in range(size):
                    stops.start_soon(runner.stop, f"run {number}", Abort("enough"))
    assert len(records) == size
    assert all(r.status == "aborted" and r.receipts[0].attempts == 2 for r in records)
