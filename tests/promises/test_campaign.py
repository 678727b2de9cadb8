"""The long campaign goes on where it left off, and only on the same source."""

import argparse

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
