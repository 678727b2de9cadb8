"""On a SQLite with the WAL-reset bug, no two stores write or checkpoint at the same time."""

import contextlib
import errno
import fcntl
import sqlite3

import pytest

from tests.support.basics import scripted
from trioagent import Runner, SQLiteStore, StoreError
from trioagent.stores.sqlite._log_lock import has_wal_reset_bug


def test_the_versions_that_have_the_bug():
    broken = [(3, 40, 1), (3, 44, 5), (3, 45, 7), (3, 50, 6), (3, 51, 2)]
    mended = [(3, 44, 6), (3, 50, 7), (3, 51, 3), (3, 53, 0)]
    assert [each for each in broken + mended if has_wal_reset_bug(each)] == broken


def is_locked(path):
    with open(f"{path}-wal") as log:
        try:
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


@pytest.mark.parametrize(("version", "locks"), [((3, 51, 2), True), ((3, 51, 3), False)])
async def test_writes_and_checkpoints_hold_the_lock(tmp_path, monkeypatch, version, locks):
    path, seen, connect = tmp_path / "runs.db", set(), sqlite3.connect

    def note(statement):
        if statement.startswith(("INSERT", "PRAGMA wal_checkpoint")):
            seen.add((statement.split()[0], is_locked(path)))

    def tracing(*args, **kwargs):
        db = connect(*args, **kwargs)
        db.set_trace_callback(note)
        return db

    monkeypatch.setattr(sqlite3, "connect", tracing)
    monkeypatch.setattr(sqlite3, "sqlite_version_info", version)
    async with Runner(scripted("done"), store=path) as runner:
        await runner.run("go", session="gone")
        await runner.delete_session("gone")
    assert seen == {("INSERT", locks), ("PRAGMA", locks)}


async def test_no_write_begins_during_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 51, 2))
    path = tmp_path / "runs.db"
    async with Runner(scripted("done"), store=path) as keeper:
        await keeper.run("go", session="kept")
        async with Runner(scripted(), store=SQLiteStore(path, timeout=0.1)) as hasty:
            with open(f"{path}-wal") as log:  # noqa: ASYNC230
                fcntl.flock(log, fcntl.LOCK_EX)
                with pytest.raises(StoreError):
                    await hasty.delete_session("kept")
        assert (await keeper.session("kept")).events


async def test_a_lock_that_fails_leaves_no_transaction_open(tmp_path, monkeypatch):
    def refuse(fd, operation):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 51, 2))
    async with Runner(scripted("done"), store=tmp_path / "runs.db") as runner:
        await runner.run("go", session="kept")
        with monkeypatch.context() as patch:
            patch.setattr(fcntl, "flock", refuse)
            with pytest.raises(StoreError):
                await runner.delete_session("kept")
        with contextlib.closing(sqlite3.connect(tmp_path / "runs.db", timeout=0)) as other:
            other.execute("BEGIN IMMEDIATE")
        assert (await runner.session("kept")).events
