"""How long a delta takes to reach a follower in another process, and what it costs its owner.

    python benchmarks/deltas.py [STORE ...]

A store is a path or a URL, and by default a new SQLite file. Its runs are deleted afterwards.
"""

import statistics
import subprocess
import sys
import tempfile
import time

import trio

from trioagent import Agent, ModelReply, Runner, Text, TextDelta

DELTAS = 500
PAUSE = 0.02


class Clock:
    """A model whose words are the times at which it writes them."""

    def __init__(self, count):
        self.count = count

    async def generate(self, request, emit):
        words, began = [], time.process_time()
        for _ in range(self.count):
            await trio.sleep(PAUSE)
            words.append(f"{time.time():.6f} ")
            emit(Text(words[-1]))
        print((time.process_time() - began) / self.count, flush=True)
        return ModelReply([Text("".join(words))])


async def own(store, count):
    runner = Runner(Agent("deltas", model=Clock(count)), store=store)
    async with runner, runner.start("go") as run:
        print(run.id, flush=True)
        await run.wait()


async def measure(store, *, is_followed, count=DELTAS):
    """Return the owner's CPU seconds for each delta, the wait for the first, and the delays."""
    delays, joined_at, first_at = [], None, None
    async with Runner(None, store=store, app="deltas") as runner:
        command = [sys.executable, __file__, "--own", store, str(count)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as owner:  # noqa: ASYNC220
            run_id = (await trio.to_thread.run_sync(owner.stdout.readline)).strip()
            if is_followed:
                joined_at = time.time()
                async for event in runner.events(run_id, deltas=True):
                    if isinstance(event, TextDelta):
                        first_at = first_at or time.time()
                        written = map(float, event.text.split())
                        delays += [time.time() - at for at in written if at > first_at]
            cpu = float(await trio.to_thread.run_sync(owner.stdout.readline))
        await runner.delete_session((await runner.get(run_id)).session_id)
    return cpu, first_at and first_at - joined_at, delays


async def main(stores):
    print("| Store | First delta | Median | 99th percentile | CPU, alone | CPU, followed |")
    print("|---|---|---|---|---|---|")
    for store in stores:
        alone, _, _ = await measure(store, is_followed=False)
        followed, first, delays = await measure(store, is_followed=True)
        times = first, statistics.median(delays), statistics.quantiles(delays, n=100)[98]
        cells = [f"{seconds * 1e3:.0f} ms" for seconds in times]
        cells += [f"{seconds * 1e6:.0f} µs" for seconds in (alone, followed)]
        print(f"| {Runner(None, store=store).store!r} | {' | '.join(cells)} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--own"]:
        trio.run(own, sys.argv[2], int(sys.argv[3]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            trio.run(main, sys.argv[1:] or [f"{folder}/runs.db"])
