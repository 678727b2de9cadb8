"""This module opens a SQLite file, waits for its locks, and explains what is wrong with it."""

import contextlib
import random
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path

from ...records._errors import StoreError
from ..sql._schema import FORMAT_VERSION, schema
from ..sql._transaction import DamagedRow
from ._log_lock import LogLock

_APPLICATION_ID = int.from_bytes(b"TRIO")
_jitter = random.Random()

_DAMAGED = "is damaged", "restore it from a backup, or name another file"
_NOT_OURS = "is not a trioagent store", "it is unchanged; name another file"
_UNWRITABLE = "cannot be opened for writing", "check the path, and the rights to it and its folder"
# The cause and the remedy for each of SQLite's primary result codes.
_TROUBLES = {
    sqlite3.SQLITE_BUSY: ("is locked", "close the program that holds it, and try again"),
    sqlite3.SQLITE_NOTADB: _NOT_OURS,
    sqlite3.SQLITE_CORRUPT: _DAMAGED,
    sqlite3.SQLITE_READONLY: ("is read-only", "make it and its folder writable"),
    sqlite3.SQLITE_CANTOPEN: _UNWRITABLE,
    sqlite3.SQLITE_FULL: ("cannot grow, as the disk is full", "free some space, and try again"),
    sqlite3.SQLITE_IOERR: (
        "cannot be read or written",
        "check that the disk is not full or faulty",
    ),
}

FAULTS = (sqlite3.Error, OSError, DamagedRow)


def connect(path: Path, keep_waiting: Callable[[], bool]) -> sqlite3.Connection:
    """Open the store at `path`, or create it. A file that is not ours is left untouched."""
    path.parent.mkdir(parents=True, exist_ok=True)
    db = sqlite3.connect(path, timeout=0, isolation_level=None)
    try:
        is_new = _is_new(db, path, keep_waiting)
        execute_when_free(db, "PRAGMA journal_mode = WAL", keep_waiting)
        execute_when_free(db, "PRAGMA synchronous = FULL", keep_waiting)
        db.execute("PRAGMA fullfsync = ON")  # Without it, macOS only reaches the disk's cache.
        # This is on for every write, because an update also frees the space of what it replaces.
        db.execute("PRAGMA secure_delete = ON")
        if is_new:
            execute_when_free(db, "BEGIN IMMEDIATE", keep_waiting)
            if _is_new(db, path, keep_waiting):  # Another process may have been quicker.
                for statement in schema("INTEGER"):
                    db.execute(statement)
                db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            db.execute("COMMIT")
    except BaseException:
        db.close()
        raise
    return db


def execute_when_free(
    db: sqlite3.Connection, sql: str, keep_waiting: Callable[[], bool]
) -> list[tuple[int, ...]]:
    """Run a statement that takes a lock, and try again for as long as `keep_waiting()`.

    SQLite's own busy timeout does not cover a change of journal mode, and it backs off so far
    that a busy process can starve a quiet one.
    """
    while True:
        try:
            return db.execute(sql).fetchall()
        except sqlite3.OperationalError as error:
            if _code(error) != sqlite3.SQLITE_BUSY or not keep_waiting():
                raise
        _pause()


def take_when_free(lock: LogLock, keep_waiting: Callable[[], bool]) -> None:
    """Take the log's lock. If the wait is given up, raise SQLite's own error for a locked file."""
    while not lock.try_to_take():
        if not keep_waiting():
            error = sqlite3.OperationalError("another process is in a checkpoint")
            error.sqlite_errorcode = sqlite3.SQLITE_BUSY
            raise error
        _pause()


def empty_log(db: sqlite3.Connection, lock: LogLock, deadline: float) -> bool:
    """Move the write-ahead log into the file, and truncate it.

    Return False if that has failed, as when other programs still use the log at the `deadline`.
    """

    def try_once() -> bool:
        try:
            checkpoint = "PRAGMA wal_checkpoint(TRUNCATE)"
            return lock.try_to_take() and not db.execute(checkpoint).fetchall()[0][0]
        finally:
            lock.release()

    with contextlib.suppress(sqlite3.Error):
        while not try_once():
            if time.monotonic() >= deadline:
                return False
            _pause()
        return True
    return False


def check_format(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise StoreError(
            f"the store {path} has the newer format {version}, and this trioagent reads format "
            f"{FORMAT_VERSION}: upgrade trioagent"
        )


def explain(path: Path, error: BaseException) -> StoreError:
    if isinstance(error, StoreError):
        return error
    fallback = _UNWRITABLE if isinstance(error, OSError) else _DAMAGED
    cause, remedy = _TROUBLES.get(_code(error), fallback)
    explained = StoreError(f"the store {path} {cause} ({error}): {remedy}")
    explained.__cause__, explained._is_refusal = error, isinstance(error, DamagedRow)
    return explained


def _pause() -> None:
    """Wait before the next try at a lock, for a random time so that rivals fall out of step."""
    time.sleep(_jitter.uniform(0.0002, 0.002))


def _code(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _is_new(db: sqlite3.Connection, path: Path, keep_waiting: Callable[[], bool]) -> bool:
    [(application_id, version, tables)] = execute_when_free(
        db,
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version",
        keep_waiting,
    )
    if not (application_id or version or tables):
        return True
    if application_id != _APPLICATION_ID:
        raise StoreError(f"the store {path} {_NOT_OURS[0]}: {_NOT_OURS[1]}")
    check_format(path, version)
    return False
