"""Scenarios for the race kit, of the apps that ADK runs by itself."""

from tests.bridge.adk import graphs
from trioagent.testing import Scenario

# A converted agent readies its model in a thread, and ADK runs code in one.
WITH_THREADS = (graphs.mixed, graphs.single_turn, graphs.code)
REPLAYABLE = [app for app in graphs.APPS if app not in WITH_THREADS]


def calls_keep_their_ids(record, world):
    assert len(set(world.call_ids)) == len({name for name, _ in world.call_ids})


def build_of(app, check=calls_keep_their_ids):
    def build():
        world = graphs.World(seconds=0.005 if app in WITH_THREADS else 1)
        agent = graphs.agent_of(app(world), threads=False)
        # The branches of one race for the last word, and the other notes the time in its state.
        same = app not in (graphs.race, graphs.code)
        return Scenario(
            agent,
            "go",
            answer=graphs.answer,
            same_outcome=same,
            check=lambda record: check(record, world),
        )

    return build
