"""A session of many turns, of which a model is shown only a summary and the last few."""

import itertools

from trioagent import Agent, Compaction, Runner
from trioagent.testing import ScriptedModel

from .store import past_session

# Enough for several summaries and checkpoints, so that the dearest kind of turn is among them.
TURNS = 100


async def measure(meter, store, size):
    compaction = Compaction(after_messages=40, model=ScriptedModel(["so far"]))
    agent = Agent("bench", model=ScriptedModel(["done"]), compaction=compaction)

    async def turn(_=None):
        assert (await runner.run("go", session="session 0")).text == "done"

    async def fork(_):
        assert len((await runner.fork("session 0")).events) > 3 * size

    async with Runner(agent, store=store) as runner:
        assert await runner.import_session(past_session(0, turns=size, user="default"))
        await turn()
        with meter.timing("the turn that makes the first checkpoint", 1, "turn"):
            await turn()
        await meter.median("a later turn", turn, unit="turn", times=TURNS)
        marks = [meter.now()]
        for _ in range(TURNS):
            await turn()
            marks.append(meter.now())
        slowest = max(later - earlier for earlier, later in itertools.pairwise(marks))
        meter.note(f"the slowest of {TURNS} turns", "µs per turn", slowest * 1e6)
        await meter.median("`fork`", fork, size, "turn", times=1)
        with meter.timing("`prune`", 2 * size, "turn"):
            assert await runner.prune(older_than=0) == 2
