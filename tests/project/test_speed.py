"""The speed benchmark runs, and its checks refuse a runtime that does less than the work."""

import contextlib
import importlib
import json
import sqlite3
import subprocess
import sys
import types
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def rig(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    names = ["_measures", "_on_trio", "_report", "_script", "_server", "floor", "ours"]
    rig = types.SimpleNamespace(
        **{name.lstrip("_"): importlib.import_module(f"runtimes.{name}") for name in names}
    )
    rig.script = rig.script.Script(rig.on_trio)
    return rig


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ours", "floor"])
async def test_each_measure_gives_a_figure(rig, name):
    runtime = getattr(rig, name), rig.script
    assert (await rig.measures.rounds(*runtime, "sqlite", 2, 3))["seconds"] > 0
    with rig.server.serving() as url:
        assert (await rig.measures.chunks(*runtime, 5, 0, url))["cpu"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ours", "ours_responses", "ours_claude", "floor"])
async def test_each_wire_plays_rounds_with_the_server(rig, name):
    runtime = importlib.import_module(f"runtimes.{name}"), rig.script
    with rig.server.serving() as url:
        assert (await rig.measures.client_rounds(*runtime, 2, url))["cpu"] > 0
        assert (await rig.measures.long_history(*runtime, 3, 2, url))["cpu"] > 0


@pytest.mark.parametrize("fault", ["a tool is missing", "the results are cut short"])
async def test_the_server_refuses_a_client_that_sends_less(rig, fault):
    if "tool" in fault:
        rig.script.tools.pop()
    with rig.server.serving() as url:
        async with rig.floor.open_client(rig.script, url) as stream:
            with pytest.raises(AssertionError, match=fault):
                await stream(rig.server.Plan(rounds=0, bulk=5).prompt)


async def test_a_runtime_that_skips_the_tool_is_refused(rig):
    async def run(name):
        return "done"

    idle = types.SimpleNamespace(open_agent=lambda script, path: contextlib.nullcontext(run))
    with pytest.raises(AssertionError, match="0 tool calls"):
        await rig.measures.rounds(idle, rig.script, "memory", 1, 3)


async def test_a_runtime_that_does_not_sync_is_refused(rig):
    @contextlib.asynccontextmanager
    async def open_agent(script, path):
        with contextlib.closing(sqlite3.connect(path)) as db:
            db.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                "CREATE TABLE lax (data); INSERT INTO lax VALUES (1)"
            )
        async with rig.floor.open_agent(script, path) as run:
            yield run

    lax = types.SimpleNamespace(open_agent=open_agent)
    with pytest.raises(AssertionError, match="synchronous"):
        await rig.measures.rounds(lax, rig.script, "sqlite", 1, 3)


def test_a_cell_says_what_became_of_its_samples(rig):
    failed = {"failed": True}
    cells = {
        "ours": [{"seconds": 1}, {"seconds": 2}, {"seconds": 9}],
        "floor": [{"seconds": 1}, failed, {"seconds": 3}],
    }
    samples = {"memory": cells, "sqlite": {"ours": [failed], "floor": [{"note": "no store"}]}}
    printed = rig.report.markdown(samples, ["ours", "floor"])
    assert "| trioagent | 2,000 (1,000 to 9,000) | failed |" in printed
    assert "| Bare Trio | 2,000 (1,000 to 3,000)† | no store |" in printed


@pytest.mark.slow
def test_the_command(tmp_path):
    saved = tmp_path / "samples.json"
    options = [
        "--runtimes",
        "ours",
        "floor",
        "--rows",
        "import",
        "parked",
        "round",
        "--repeats",
        "1",
        "--json",
    ]
    command = [sys.executable, BENCHMARKS / "speed.py", *options, saved]
    assert "| Through the HTTP client | CPU for a round, ms |" in subprocess.check_output(
        command, text=True
    )
    assert json.loads(saved.read_text())["samples"]["parked"]["ours"][0]["bytes"] > 0


@pytest.mark.slow
def test_a_sample_that_fails_does_not_end_the_others(rig, tmp_path, monkeypatch):
    speed = importlib.import_module("speed")
    # The sample's own process does not know this name, and so it fails.
    monkeypatch.setitem(speed.RUNTIMES, "broken", speed.RUNTIMES["floor"])
    figures = speed.sample(["broken", "floor"], ("rounds", "memory", 1, 1), "", str(tmp_path))
    assert figures["broken"] == {"failed": True}
    assert figures["floor"]["seconds"] > 0
