"""The mounted app in a server's own process, which a signal or a reload ends."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx2
import pytest
import trio

from tests.server.serving import events_in
from trioagent import Handover, Runner

pytestmark = pytest.mark.slow


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextlib.contextmanager
def serving(folder, server, *flags, finish=0):
    """Give a process that serves `host.py`, and a client for the mounted app."""
    shutil.copy(Path(__file__).with_name("host.py"), folder)
    log = folder / "log"
    with socket.create_server(("127.0.0.1", 0)) as listener, log.open("w") as output:
        fd, url = listener.fileno(), f"http://127.0.0.1:{listener.getsockname()[1]}/agent"
        bind = f"--fd={fd}" if server == "uvicorn" else f"--bind=fd://{fd}"
        process = subprocess.Popen(
            [sys.executable, "-m", server, "host:app", bind, *flags],
            cwd=folder,
            env={**os.environ, "FINISH": str(finish)},
            pass_fds=[fd],
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        with httpx2.Client(base_url=url, timeout=120, trust_env=False) as client:
            yield process, client
        process.wait(120)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(log.read_text())


@contextlib.contextmanager
def in_mid_call(folder, client):
    with client.stream("POST", "/runs", json={"message": "go", "run_id": "r"}) as response:
        until((folder / "entered-1").exists)
        yield response


def ending_of(response):
    last = events_in(response.read().decode())[-1]
    return last["type"], last["status"], last["reason"]["type"]


def stored(folder):
    async def read():
        async with Runner(None, store=folder / "runs.db") as reader:
            return await reader.get("r")

    return trio.run(read)


@pytest.mark.parametrize(
    ("number", "command"),
    [
        (signal.SIGTERM, ["uvicorn"]),
        (signal.SIGINT, ["uvicorn", "--timeout-graceful-shutdown=60"]),
        (signal.SIGTERM, ["hypercorn", "--workers=0", "--graceful-timeout=600"]),
    ],
)
def test_a_signal_hands_runs_over_and_ends_their_streams(tmp_path, number, command):
    with serving(tmp_path, *command) as (process, client), in_mid_call(tmp_path, client) as stream:
        process.send_signal(number)
        assert ending_of(stream) == ("RunEnded", "detached", "Handover")
    assert "Traceback" not in (tmp_path / "log").read_text()
    assert type(stored(tmp_path).reason) is Handover


def test_workers_hand_runs_over(tmp_path):
    with serving(tmp_path, "uvicorn", "--workers=2") as (process, client):
        until(lambda: (tmp_path / "log").read_text().count("startup complete") == 2)
        with in_mid_call(tmp_path, client) as stream:
            process.terminate()
            assert ending_of(stream) == ("RunEnded", "detached", "Handover")
    assert "Traceback" not in (tmp_path / "log").read_text()
    assert type(stored(tmp_path).reason) is Handover


def test_a_run_goes_on_after_a_reload(tmp_path):
    with serving(tmp_path, "uvicorn", "--reload") as (process, client):
        with in_mid_call(tmp_path, client) as stream:
            # The watcher sees no change that comes before its first look.
            while "Reloading" not in (tmp_path / "log").read_text():
                (tmp_path / "host.py").touch()
                time.sleep(0.3)
            assert ending_of(stream) == ("RunEnded", "detached", "Handover")
        until((tmp_path / "entered-2").exists)
        (tmp_path / "go").touch()
        until(lambda: stored(tmp_path).status == "completed")
        process.terminate()


def test_a_second_ctrl_c_still_leaves_the_run_to_be_picked_up(tmp_path):
    with serving(tmp_path, "uvicorn", finish=600) as (process, client):
        with in_mid_call(tmp_path, client):
            process.send_signal(signal.SIGINT)
            until(lambda: "Waiting for connections" in (tmp_path / "log").read_text())
            process.send_signal(signal.SIGINT)
            process.wait(120)
    record = stored(tmp_path)
    assert (record.status, isinstance(record.reason, Handover)) == ("detached", True)
