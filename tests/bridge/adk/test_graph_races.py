"""What ADK runs by itself, under the race kit."""

import os
import sys

import pytest

from tests.support.programs.graphs import WITH_THREADS, build_of, calls_keep_their_ids
from trioagent.testing import explore

from . import graphs
from .twins import ADKS_WARNINGS

pytestmark = [
    *ADKS_WARNINGS,
    pytest.mark.slow,
    pytest.mark.skipif(sys.version_info >= (3, 14), reason="only trio-asyncio's loop replays"),
]
BUDGET = int(os.environ.get("GRAPH_SCHEDULES", "40"))


@pytest.fixture(autouse=True)
def on_trios_thread(monkeypatch):
    monkeypatch.setenv("TRIOAGENT_ASYNCIO_LOOP", "trio-asyncio")


def explored(app, check, **options):
    realtime = app in WITH_THREADS
    budget = BUDGET // 4 if realtime else BUDGET
    build = build_of(app, check)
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
            calls_keep_their_ids(record, world)

    explored(app, check, faults=["detach", "handover", "abort", "cancel"])


@pytest.mark.long
@pytest.mark.parametrize("app", graphs.APPS)
def test_the_promises_hold_under_every_kind_of_fault(app):
    explored(app, calls_keep_their_ids)


def test_a_node_gets_through_though_a_stalled_worker_makes_the_same_try_as_the_next():
    repeats = []

    def check(record, world):
        repeats.append(world.done.count("try 2") > 1)
        assert record.status == "completed"

    assert explore(build_of(graphs.retries, check), faults=["lease"], pairs=False).every_step
    assert any(repeats)
