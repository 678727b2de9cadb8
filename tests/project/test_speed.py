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
    assert (await rig.measures.abort(*runtime, 1))["seconds"] > 0
    with rig.server.serving() as url:
        assert (await rig.measures.chunks(*runtime, 5, 0, url))["pieces"] > 0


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


def test_the_verdict_is_against_the_best_peer(rig):
    def cells(figure, **values):
        return {name: [{figure: value} for value in taken] for name, taken in values.items()}

    samples = {
        "abort": cells("seconds", ours=[1, 2, 9], adk=[3], floor=[1])
        | {"openai_agents": [{"note": "writes nothing"}]},
        "side-by-side": cells("rate", ours=[2000], adk=[50], openai_agents=[100], floor=[4000]),
    }
    printed = rig.report.markdown(samples, ["ours", "floor"], 3)
    assert "| 2,000 (1,000 to 9,000) |" in printed
    assert "| ADK | 1.50 times better | 2 times | missed |" in printed
    assert "| OpenAI Agents | 20.00 times better | 15 times | met |" in printed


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
        "cancel",
        "--repeats",
        "1",
        "--json",
    ]
    command = [sys.executable, BENCHMARKS / "speed.py", *options, saved]
    assert "| Work | trioagent | Bare Trio |" in subprocess.check_output(command, text=True)
    assert json.loads(saved.read_text())["samples"]["parked"]["ours"][0]["bytes"] > 0


def test_only_a_peer_that_is_far_behind_gets_fewer_samples(rig):
    speed = importlib.import_module("speed")
    seconds = {"ours": 9, "adk": 5, "openai_agents": 3, "pydantic_agent": 2}
    for count, spared in (2, []), (3, ["adk"]):
        cells = {name: [{"seconds": value}] * count for name, value in seconds.items()}
        assert [n for n in cells if not speed.is_due(n, speed.ROWS["sqlite"], cells)] == spared
