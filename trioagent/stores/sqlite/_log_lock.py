"""This module keeps a store clear of SQLite's WAL-reset bug, which can corrupt the file.

The bug strikes if one connection begins a checkpoint just as another one's commit resets the
write-ahead log. The checkpoint then records that commit as copied, so it never reaches the file:
see https://sqlite.org/wal.html#walresetbug. SQLite's write lock does not prevent this, because the
automatic checkpoint after a commit runs without it. So on a version with the bug, each store holds
a second lock while it writes or checkpoints. The checkpoint at a close needs none, because SQLite
makes it only when no other connection is open.

That lock is an `flock` on the log file. SQLite takes no lock on that file, so closing it here drops
none of SQLite's, as closing the database file would.
"""

import contextlib
import functools
import logging
import os
import sqlite3
import sys
from pathlib import Path

if sys.platform != "win32":
    import fcntl

logger = logging.getLogger("trioagent")


def has_wal_reset_bug(version: tuple[int, int, int]) -> bool:
    first_mended = {(3, 44): (3, 44, 6), (3, 50): (3, 50, 7)}.get(version[:2], (3, 51, 3))
    return version < first_mended


class LogLock:
    """The lock on the log of one database. It does nothing if SQLite does not have the bug.

    Take it only on an open database, and close it first, because SQLite deletes the log file when
    the last connection closes.
    """

    def __init__(self, database: Path) -> None:
        self._log = database.with_name(f"{database.name}-wal")
        self._is_needed = has_wal_reset_bug(sqlite3.sqlite_version_info)
        self._fd: int | None = None
        self._is_held = False

    def try_to_take(self) -> bool:
        if not self._is_needed:
            return True
        if sys.platform == "win32":
            _warn_once()
            return True
        if self._fd is None:
            try:
                self._fd = os.open(self._log, os.O_RDONLY)
            except FileNotFoundError:  # The database is not in WAL mode.
                return True
            _open_locks.add(self)
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        self._is_held = True
        return True

    def release(self) -> None:
        # If locking has failed, unlocking would raise too, and keep the caller from rolling back.
        if self._is_held and self._fd is not None and sys.platform != "win32":
            self._is_held = False
            fcntl.flock(self._fd, fcntl.LOCK_UN)

    def close(self) -> None:
        _open_locks.discard(self)
        if (fd := self._fd) is not None:
            self._fd = None
            os.close(fd)


_open_locks: set[LogLock] = set()


def _close_in_a_child() -> None:
    """Close a forked child's copies, which would keep a lock held if the parent died with it."""
    for lock in list(_open_locks):
        with contextlib.suppress(OSError):
            lock.close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_in_a_child)


@functools.cache
def _warn_once() -> None:
    logger.warning(
        "SQLite %s has a rare bug that can corrupt a file to which two processes or stores write "
        "at once: open the file only once, or use a Python with SQLite 3.51.3 or later",
        sqlite3.sqlite_version,
    )
