"""This module takes a snapshot of a SQLite file that may be in use, without changing it.

Its functions block, so they are called in a thread.
"""

import contextlib
import os
import re
import shutil
import sqlite3
import tempfile
import urllib.parse
from pathlib import Path

from trioagent import StoreError

_LOCK_TIMEOUT = 10.0
_TRIES = 5

_UNREADABLE = "cannot be read", "check the rights to it and its folder"
_TROUBLES = {
    sqlite3.SQLITE_BUSY: ("is locked", "close the program that holds it, and try again"),
    sqlite3.SQLITE_NOTADB: ("is not a SQLite file", "name the file of ADK's session service"),
    sqlite3.SQLITE_CANTOPEN: _UNREADABLE,
    sqlite3.SQLITE_FULL: ("cannot be copied", "free some space in the temporary folder"),
}


def find_source(name: str, store: Path | None) -> Path:
    """Return the file that a path or one of ADK's URLs names."""
    if url := re.fullmatch(r"sqlite(?:\+\w+)?:///([^?]*).*", name):
        name = urllib.parse.unquote(url[1])
    name = os.path.expanduser(name)
    if not os.path.isfile(name):
        raise StoreError(
            f"there is no file at {name}: name the SQLite file of ADK's session service, such as "
            "AGENT_FOLDER/.adk/session.db"
        )
    if store is not None and os.path.exists(store) and os.path.samefile(name, store):
        raise StoreError(f"{name} is both the source and the store: name another file as the store")
    # SQLite would delete a write-ahead log that lay beside an empty file.
    if not os.path.getsize(name):
        raise StoreError(f"{name} is empty: name the file of ADK's session service")
    return Path(os.path.realpath(name))


def snapshot_of(path: Path) -> sqlite3.Connection:
    """Return a private copy of the database, which is gone once it is closed."""
    copy = sqlite3.connect("", check_same_thread=False)
    try:
        if not any(_try_to_copy(path, copy) for _ in range(_TRIES)):
            raise StoreError(f"{path} keeps changing as it is read: stop ADK, and try again")
        [(verdict,)] = copy.execute("PRAGMA quick_check(1)").fetchall()
        if verdict != "ok":
            raise sqlite3.DatabaseError(" ".join(verdict.split()))
    except BaseException as error:
        copy.close()
        if isinstance(error, sqlite3.Error | OSError):
            raise explain(path, error) from error
        raise
    return copy


def explain(path: Path, error: Exception) -> StoreError:
    damaged = "is damaged", "restore it from a backup"
    fallback = _UNREADABLE if isinstance(error, OSError) else damaged
    cause, remedy = _TROUBLES.get(_code(error) & 0xFF, fallback)
    return StoreError(f"{path} {cause} ({error}): {remedy}")


def _try_to_copy(path: Path, copy: sqlite3.Connection) -> bool:
    """Copy the database, and return False if it changed while it was read without a lock.

    Even a read-only connection creates a missing log or index, and it cannot undo a crashed write.
    A file in such a state is open nowhere, and only then is it read without SQLite. That matters
    because closing a file drops all of this process's locks on it.
    """
    before = _file_stats(path)
    if "-wal" in before and "-shm" in before:
        _back_up(path, "mode=ro&readonly_shm=1", copy)
        return True
    if "-wal" in before:
        _recover_elsewhere(path, copy)
    elif _is_in_wal_mode(path):
        _back_up(path, "immutable=1", copy)
    else:
        try:
            _back_up(path, "mode=ro", copy)
            return True
        except sqlite3.OperationalError as error:
            if _code(error) != sqlite3.SQLITE_READONLY_ROLLBACK:
                raise
        _recover_elsewhere(path, copy)
    return _file_stats(path) == before


def _file_stats(path: Path) -> dict[str, tuple[int, int]]:
    stats = {}
    for suffix in ("", "-wal", "-shm", "-journal"):
        with contextlib.suppress(FileNotFoundError):
            found = os.stat(f"{path}{suffix}")
            stats[suffix] = found.st_size, found.st_mtime_ns
    return stats


def _is_in_wal_mode(path: Path) -> bool:
    """Return whether the file is in WAL mode, without creating a log.

    With locks turned off, SQLite refuses such a file before it has created anything.
    """
    with contextlib.closing(_connect(path, "mode=ro&nolock=1")) as db:
        try:
            db.execute("PRAGMA schema_version")
        except sqlite3.Error as error:
            return _code(error) == sqlite3.SQLITE_CANTOPEN
    return False


def _recover_elsewhere(path: Path, copy: sqlite3.Connection) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for suffix in ("", "-wal", "-journal"):
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(f"{path}{suffix}", Path(folder, f"copy{suffix}"))
        _back_up(Path(folder, "copy"), "mode=rw", copy)


def _back_up(path: Path, options: str, copy: sqlite3.Connection) -> None:
    with contextlib.closing(_connect(path, options)) as db:
        # The lock is taken here, as `backup` would wait for it without end.
        db.execute("BEGIN")
        db.execute("PRAGMA schema_version").fetchall()
        db.backup(copy)


def _connect(path: Path, options: str) -> sqlite3.Connection:
    uri = f"{path.as_uri()}?{options}"
    return sqlite3.connect(uri, uri=True, timeout=_LOCK_TIMEOUT, isolation_level=None)


def _code(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0)
