"""What ADK runs by itself, when its worker is killed."""

import collections
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from . import graphs

# These run beside others. One that has just ended may not have been stored when a sibling dies.
SIDE_BY_SIDE = {
    "line": {"hold", "pay"},
    "joins": {"left", "first", "second"},
    "race": {"a", "b", "ship a", "ship b"},
    "dynamic": {"pack 0", "pack 1"},
}


@pytest.mark.slow
def test_a_kill_in_any_piece_of_work_repeats_none_that_has_finished(tmp_path):
    names = [app.__name__ for app in graphs.APPS]
    done = subprocess.run(
        [sys.executable, "-m", f"{__package__}.graph_killer", tmp_path, *names],
        cwd=Path(__file__).parents[3],
        env={**os.environ, "TRIOAGENT_ASYNCIO_LOOP": "thread"},
        capture_output=True,
        text=True,
        check=True,
    )
    found = dict(map(json.loads, done.stdout.splitlines()))
    assert list(found) == names
    for name, (*killed, whole) in found.items():
        assert len(killed) >= 3
        for play in killed:
            assert play["end"] == [["completed", []]], (name, done.stderr[-3000:])
            assert set(play["done"]) == set(whole["done"]), name
            again = collections.Counter(play["done"]) - collections.Counter(whole["done"])
            assert again.keys() <= SIDE_BY_SIDE.get(name, set()), name
            calls = set(map(tuple, play["calls"]))
            assert len(calls) == len({tool for tool, _ in calls}), name
