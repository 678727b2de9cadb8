"""Takes one sample in this process, and prints its figures as JSON."""

import importlib
import json
import sys
import time

from . import RUNTIMES, NoFigure
from ._script import ANSWER, Script


async def first_run(adapter, script, launched):
    script.rounds = 1
    async with adapter.open_agent(script, None) as run:
        text = await run("first")
        seconds = time.time() - launched
    assert (text, script.calls) == (ANSWER, 1)
    return {"seconds": seconds}


def take(name, job, *args):
    loop = importlib.import_module(f"._on_{RUNTIMES[name].loop}", __package__)
    if job == "first_run":  # Kept apart, so that the rest of the rig is not in the time.
        measure = first_run
    else:
        measure = getattr(importlib.import_module("._measures", __package__), job)
    adapter = None if job == "bare_cancel" else importlib.import_module(f".{name}", __package__)
    try:
        return loop.run(measure, adapter, Script(loop), *args)
    except NoFigure as why:
        return {"note": str(why)}


if __name__ == "__main__":
    print(json.dumps(take(*json.loads(sys.argv[1]))))
