"""What ADK runs by itself, under the race kit."""

import os
import sys

import pytest

from trioagent.testing import Scenario, explore

from . import graphs
from .twins import ADKS_WARNINGS

pytestmark = [
    *ADKS_WARNINGS,
    pytest.mark.slow,
    pytest.mark.skipif(sys.version_info >= (3, 14), reason="only trio-asyncio's loop replays"),
]
# A converted agent readies its model in a thread, and ADK runs code in one.
WITH_THREADS = (graphs.mixed, graphs.single_turn, graphs.code)
BUDGET = int(os.environ.get("GRAPH_SCHEDULES", "40"))


@pytest.fixture(autouse=True)
def on_trios_thread(monkeypatch):
    monkeypatch.setenv("TRIOAGENT_ASYNCIO_LOOP", "trio-asyncio")


def explored(app, check, **options):
    realtime = app in WITH_THREADS

    def build():
        world = graphs.World(seconds=0.005 if realtime else 1)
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

    budget = BUDGET // 4 if realtime else BUDGET
    assert explore(build, budget=budget, realtime=realtime, **options).schedules == budget


@pytest.mark.parametrize("app", graphs.APPS)
def test_no_stop_repeats_or_loses_work(app):
    undisturbed = []

    def check(record, world):
        # A model's last words may come just after a stop, where real time is at work.
        done = [each for each in world.done if not (app in WITH_THREADS and "reply" in each)]
        undisturbed[:] = undisturbed or done
        assert len(set(done)) == len(done), done
        if record.status == "completed":
            assert sorted(done) == sorted(undisturbed)
            assert len(set(world.call_ids)) == len({name for name, _ in world.call_ids})

    explored(app, check, faults=["detach", "handover", "abort", "cancel"])


@pytest.mark.long
@pytest.mark.parametrize("app", graphs.APPS)
def test_the_promises_hold_under_every_kind_of_fault(app):
    def check(record, world):
        assert len(set(world.call_ids)) == len({name for name, _ in world.call_ids})

    explored(app, check)
