"""`explore(processes=...)` gives what one process gives, whatever becomes of the others."""

import os
import signal
import threading

import pytest
import trio

from trioagent import Agent
from trioagent.testing import RaceFound, Scenario, ScriptedModel, call, explore
from trioagent.testing.races import _search

PARENT = os.getpid()


def shop(check=lambda charges: None):
    def build():
        charges = []

        async def charge():
            charges.append(5)
            await trio.sleep(1)

        agent = Agent("shop", model=ScriptedModel([call("charge"), "Done."]), tools=[charge])
        return Scenario(agent, "buy", check=lambda record: check(charges))

    return build


@pytest.fixture
def forked(monkeypatch):
    """The ids of the processes that were forked. None may be left, not even to be reaped."""
    pids, fork = [], os.fork
    monkeypatch.setattr(os, "fork", lambda: pids.append(fork()) or pids[-1])
    yield pids
    assert pids
    for pid in pids:
        with pytest.raises(ChildProcessError):
            os.waitpid(pid, os.WNOHANG)


def is_forked():
    return os.getpid() != PARENT


def test_the_report_is_the_same(forked):
    played_here = []
    report = explore(shop(played_here.append), budget=12, processes=2)
    assert len(played_here) == 2  # These are the undisturbed plays.
    assert report == explore(shop(), budget=12)


def test_the_first_race_is_the_same(forked):
    class Twice(Exception):  # It cannot be pickled.
        pass

    def check(charges):
        if len(charges) > 1:
            raise Twice

    races = []
    for processes in (1, 3):
        with pytest.raises(RaceFound) as found:
            explore(shop(check), faults=["detach"], budget=16, processes=processes)
        assert isinstance(found.value.__cause__, Twice)
        races.append((found.value.token, found.value.args[0]))
    assert races[0] == races[1]


def test_a_race_that_does_not_come_again_is_not_lost(forked):
    with pytest.raises(RaceFound, match="passed when it was run again"):
        explore(shop(lambda charges: not is_forked()), budget=4, processes=2)


def test_ctrl_c_ends_the_processes(forked, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr("multiprocessing.connection.Connection.poll", interrupt)
    with pytest.raises(KeyboardInterrupt):
        explore(shop(lambda _: not is_forked() or threading.Event().wait()), budget=4, processes=2)


@pytest.mark.parametrize("fate", ["dies", "hangs"])
def test_the_work_of_a_failed_process_is_done_here(forked, monkeypatch, caplog, fate):
    def check(charges):
        if is_forked() and fate == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if is_forked():
            threading.Event().wait()

    if fate == "hangs":
        monkeypatch.setattr(_search, "_FORKED_PLAY_TIMEOUT", 0)
    assert explore(shop(check), budget=4, processes=2) == explore(shop(), budget=4)
    assert "goes on in one process" in caplog.text


def test_without_fork_it_uses_one_process(monkeypatch):
    monkeypatch.delattr(os, "fork")
    played_here = []
    report = explore(shop(played_here.append), budget=4, processes=None)
    assert len(played_here) == report.schedules + 1


@pytest.mark.parametrize("processes", [0, True, "2"])
def test_a_bad_number_of_processes(processes):
    with pytest.raises(ValueError, match="processes must be 1 or more"):
        explore(shop(), processes=processes)
