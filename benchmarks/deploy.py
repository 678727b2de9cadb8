"""Three replicas on PostgreSQL carry live runs through a deploy, a kill and a database restart."""

import collections
import json
import tempfile
import time
from pathlib import Path

import trio
from fleet import LEASE, ROUNDS, SECONDS_A_CALL, fleet

from tests.support.servers.postgres import Cluster
from trioagent import Runner, ToolResult
from trioagent.testing import audit

RUNS = 300
PAUSE = 2 * SECONDS_A_CALL

Entry = collections.namedtuple("Entry", "run_id call_id attempt pid time")


async def disturb(cluster, store, ledger, runner):
    """Return each signal, with its replica's pid and its time."""
    signals = []
    async with fleet("working", store, LEDGER=str(ledger)) as (start, client):
        replicas = [await start() for _ in range(3)]
        for number in range(RUNS):
            body = {"message": "go", "stream": False}
            (await client.post(f"{replicas[number % 3].url}/runs", json=body)).raise_for_status()

        for number, old in enumerate(replicas):
            await trio.sleep(PAUSE)
            signals.append(("SIGTERM", old.process.pid, time.time()))
            old.process.terminate()
            assert await old.process.wait() == 0
            replicas[number] = await start()

        await trio.sleep(PAUSE)
        owners = collections.Counter({e.run_id: e.pid for e in read(ledger)}.values())
        victim = max(replicas, key=lambda replica: owners[replica.process.pid])
        signals.append(("kill -9", victim.process.pid, time.time()))
        victim.process.kill()
        await start()

        await trio.sleep(LEASE + PAUSE)
        assert not await runner.runs(status="completed"), "the runs must outlast the trouble"
        began = time.monotonic()
        await trio.to_thread.run_sync(cluster.stop, "immediate")
        await trio.sleep(2)
        await trio.to_thread.run_sync(cluster.start)
        print(f"PostgreSQL was down for {time.monotonic() - began:.1f} s")

        with trio.fail_after(2 * ROUNDS * SECONDS_A_CALL):
            while len(await runner.runs(status="completed")) < RUNS:  # noqa: ASYNC110
                await trio.sleep(2)
    return signals


def read(ledger):
    return [Entry(*json.loads(line)) for line in ledger.read_text().split("\n")[:-1]]


async def main(cluster, ledger):
    store = cluster.new_database()
    async with Runner(None, store=store) as runner:
        signals = await disturb(cluster, store, ledger, runner)
        events = [e for record in await runner.runs() async for e in runner.events(record.id)]
    results = {event.call_id: event for event in events if isinstance(event, ToolResult)}
    entries = read(ledger)

    print("| Signal | Runs moved | Seconds until the last went on elsewhere |\n|---|--:|--:|")
    for name, pid, when in signals:
        owners = {entry.run_id: entry.pid for entry in entries if entry.time < when}
        moved = {e.run_id: e.time for e in entries[::-1] if e.time > when and e.pid != pid}
        waits = [moved[run_id] - when for run_id, owner in owners.items() if owner == pid]
        print(f"| {name} | {len(waits)} | {max(waits, default=0):.1f} |")

    # A result is the number of the attempt that gave it.
    again = [
        entry
        for entry in entries
        if entry.attempt > (result := results[entry.call_id]).value or entry.time > result.timestamp
    ]
    violations = await audit(store)
    print(f"{RUNS} runs completed, with {len(results):,} results from {len(entries):,} attempts.")
    print(f"Calls run again after their result: {len(again)}. Broken promises: {len(violations)}.")
    assert (len(results), again, violations) == (RUNS * ROUNDS, [], [])


if __name__ == "__main__":
    with Cluster() as cluster, tempfile.TemporaryDirectory() as folder:
        trio.run(main, cluster, Path(folder, "ledger"))
