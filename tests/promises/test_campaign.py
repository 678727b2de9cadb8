"""The long campaign goes on where it left off, and only on the same source."""

import argparse
import faulthandler
import multiprocessing
import os
import sys
import threading
from types import SimpleNamespace

import pytest

from tests.support import campaign, progress
from tests.support.progress import Progress, Refused


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "ROOT", tmp_path)
    (tmp_path / "trioagent").mkdir()
    (path := tmp_path / "trioagent/engine.py").write_text("before")
    return path


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*is multi-threaded, use of fork")
def test_parts_add_up_to_the_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(campaign, "SCHEDULES_A_PROGRAM", 5)

    def part(name, schedules):
        args = argparse.Namespace(schedules=schedules, seed=2, programs=["plain"], processes=1)
        campaign.run_schedules(args, Progress(tmp_path / name), lambda: False)
        saved = Progress(tmp_path / name)
        return saved.programs, {
            name: n for name, n in saved.counts.items() if "seconds" not in name
        }

    assert part("parts.json", 5)[1]["programs"] == 1
    assert part("parts.json", 10) == part("whole.json", 10)


@pytest.mark.slow
@pytest.mark.skipif(multiprocessing.get_all_start_methods()[0] != "fork", reason="patches a fork")
@pytest.mark.filterwarnings("ignore:.*is multi-threaded, use of fork")
@pytest.mark.parametrize("trouble", ["raises", "crashes", "hangs", "crashes once"])
def test_a_program_that_breaks_is_noted_and_left_behind(tmp_path, source, monkeypatch, trouble):
    def explore(build, *, seeds, budget, faults):
        if seeds == [2] and not (tmp_path / "has crashed").exists():
            if trouble == "raises":
                raise KeyError("the kit's own")
            if trouble == "hangs":
                threading.Event().wait()
            if trouble == "crashes once":
                (tmp_path / "has crashed").touch()
            os._exit(1)
        return SimpleNamespace(schedules=budget, pairs=0, by_kind={})

    def program_of(seed, kind):
        return str(seed), (), None, ()

    def watch(seconds, **options):
        watchdog(0.01 if sys._getframe(1).f_locals["seed"] == 2 else seconds, **options)

    if trouble == "hangs":
        watchdog = faulthandler.dump_traceback_later
        monkeypatch.setattr(faulthandler, "dump_traceback_later", watch)
    monkeypatch.setattr(campaign, "explore", explore)
    monkeypatch.setattr(campaign, "program_of", program_of)
    monkeypatch.setattr(campaign, "PROGRAMS_A_POOL", 4)
    args = argparse.Namespace(schedules=600, seed=0, programs=["plain"], processes=2)
    campaign.run_schedules(args, Progress(tmp_path / "campaign.json"), lambda: False)

    saved = Progress(tmp_path / "campaign.json")
    [failure] = saved.failures
    is_once = trouble == "crashes once"
    assert ("did not do so again" if is_once else "seed 2, plain") in failure
    assert saved.counts["programs"] == 6
    assert saved.counts["schedules"] == 100 * len(saved.programs) == (600 if is_once else 500)


def test_a_soak_that_raises_is_a_failure_and_its_kills_do_not_count(tmp_path, source, monkeypatch):
    def soak(kills, seed, *, store):
        if store == "sqlite":
            raise KeyError("the last worker's")
        return campaign.Report()

    monkeypatch.setitem(campaign.SOAKS, "tools", soak)
    args = argparse.Namespace(stores=["sqlite", "postgres"], kills=5, troubles=0, seed=0)
    campaign.run_soaks(args, Progress(tmp_path / "campaign.json"), lambda: False)

    saved = Progress(tmp_path / "campaign.json")
    [failure] = saved.failures
    assert "the last worker's" in failure
    assert saved.counts == {"postgres: kills": 5}


@pytest.mark.parametrize(("hits", "failures"), [(0, 1), (1, 0)])
def test_a_soak_whose_kills_all_miss_is_a_failure(tmp_path, source, monkeypatch, hits, failures):
    report = campaign.Report()
    report.counts["kills of a worker inside a tool"] = hits
    monkeypatch.setitem(campaign.SOAKS, "tools", lambda kills, seed, store: report)
    args = argparse.Namespace(stores=["sqlite"], kills=campaign.KILLS_A_PART, troubles=0, seed=0)
    campaign.run_soaks(args, Progress(tmp_path / "campaign.json"), lambda: False)
    assert len(Progress(tmp_path / "campaign.json").failures) == failures


def test_parts_from_other_source_or_settings_are_refused(tmp_path, source):
    path = tmp_path / "campaign.json"
    running = Progress(path, seed=0)
    running.counts["schedules"] = 100
    running.save()
    with pytest.raises(Refused, match="whose seed was 0"):
        Progress(path, seed=1)

    source.write_text("after")
    running.counts["schedules"] = 200
    with pytest.raises(Refused, match="has changed while"):
        running.save()
    with pytest.raises(Refused, match="whose source was"):
        Progress(path, seed=0)

    source.write_text("before")
    assert Progress(path, seed=0).counts == {"schedules": 100}
