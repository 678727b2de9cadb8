"""What the command does where the system behaves as Windows does."""

import asyncio
import signal
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_two_pipes_with_no_inode_are_not_taken_for_one(tmp_path):
    program = """
import os, sys
from trioagent.cli import main

fstat = os.fstat
os.fstat = lambda fd: os.stat_result((fstat(fd).st_mode, 0, 0, *fstat(fd)[3:]))
sys.argv = ["trioagent", "show", "nothing"]
sys.exit(main())
"""
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr[:10]) == ("", "trioagent:")


@pytest.mark.slow
def test_the_temporal_worker_hears_a_signal_on_a_loop_without_handlers(monkeypatch):
    from trioagent_bridge.temporal._command import _on_signals

    def refuse(*args):
        raise NotImplementedError

    async def main():
        monkeypatch.setattr(asyncio.get_running_loop(), "add_signal_handler", refuse)
        heard = asyncio.Event()
        with _on_signals(heard.set):
            signal.raise_signal(signal.SIGTERM)
            await heard.wait()

    before = signal.getsignal(signal.SIGTERM)
    asyncio.run(main())
    assert signal.getsignal(signal.SIGTERM) == before
