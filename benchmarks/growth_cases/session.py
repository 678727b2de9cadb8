"""A session with a long history."""

import itertools
import statistics

from trioagent import Agent, Runner
from trioagent.testing import ScriptedModel, call

from .store import past_session

ROUNDS = 200


async def one_long_run(meter, store, size):
    async def fill(runner):
        rounds = size // 2
        with meter.timing("a round, as it is made", rounds, "round"):
            assert len((await runner.run(str(rounds), session="session 0")).receipts) == rounds

    await _go_on(meter, store, size, fill)


async def many_turns(meter, store, size):
    async def fill(runner):
        assert await runner.import_session(past_session(0, turns=size // 3, user="default"))

    await _go_on(meter, store, size, fill)


async def _go_on(meter, store, size, fill):
    """A message says how many rounds its run is to take."""
    rounds, asked_at = 0, []

    async def echo(n: int) -> int:
        return n

    def reply(request):
        nonlocal rounds
        if request.step == 0:
            rounds = int(request.messages[-1].text)
        asked_at.append(meter.now())
        return call("echo", n=request.step) if request.step < rounds else "done"

    async def read(_):
        assert len((await runner.session("session 0")).events) >= size

    async def turn(_):
        assert (await runner.run("0", session="session 0")).text == "done"

    agent = Agent("bench", model=ScriptedModel(reply), tools=[echo])
    async with Runner(agent, store=store, max_model_calls=size + ROUNDS) as runner:
        await fill(runner)
        await turn(0)
        await meter.median("`session`", read, size, "event", times=5)
        await meter.median("the next turn", turn, size, "earlier event", times=5)
        asked_at.clear()
        assert len((await runner.run(str(ROUNDS), session="session 0")).receipts) == ROUNDS
    gaps = [later - earlier for earlier, later in itertools.pairwise(asked_at)]
    meter.note("a round in the next turn", "µs per round", statistics.median(gaps) * 1e6)
