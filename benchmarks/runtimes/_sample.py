"""Takes one sample in this process, and prints its figures as JSON.

Once loaded, it waits until its input is closed. To profile one, in `benchmarks/`:

    python -m cProfile -m runtimes._sample '["ours", "rounds", "memory", 1, 400]'
"""

import importlib
import json
import sys
import time

from . import CLIENT_JOBS, RUNTIMES, NoFigure
from ._script import ANSWER, Script


async def first_run(adapter, script, launched):
    script.rounds = 1
    async with adapter.open_agent(script, None) as run:
        text = await run("first")
        seconds = time.time() - launched
    assert (text, script.calls) == (ANSWER, 1)
    return {"seconds": seconds}


def wait_for_turn():
    print("loaded", flush=True)
    if not sys.stdin.isatty():
        sys.stdin.read()


async def take(name, loop, job, args):
    adapter = importlib.import_module(f".{name}", __package__)
    if job == "first_run":
        figures = await first_run(adapter, Script(loop), *args)
        wait_for_turn()
        return figures

    from . import _measures, _server  # Late, to keep them out of the time of a first run.

    # The runtimes import much on first use.
    if job in CLIENT_JOBS:
        script = Script(loop)
        async with adapter.open_client(script, args[-1]) as stream:
            await _measures.converse(script, stream, _server.Plan(1))
    else:
        await first_run(adapter, Script(loop), 0)
    wait_for_turn()
    try:
        return await getattr(_measures, job)(adapter, Script(loop), *args)
    except NoFigure as why:
        return {"note": str(why)}


if __name__ == "__main__":
    name, job, *args = json.loads(sys.argv[1])
    loop = importlib.import_module(f"._on_{RUNTIMES[name].loop}", __package__)
    print(json.dumps(loop.run(take, name, loop, job, args)), flush=True)
