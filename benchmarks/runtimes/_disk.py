"""Looking at a runtime's SQLite file from outside, whatever its tables are."""

import contextlib
import functools
import sqlite3

WAL_AND_FULL = ("wal", 2)


def committed(path):
    """Return every row that another connection can see, as text."""
    with contextlib.closing(sqlite3.connect(path)) as db:
        tables = db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        return repr([db.execute(f'SELECT * FROM "{name}"').fetchall() for (name,) in tables])


def size(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        [(used,)] = db.execute(
            "SELECT (page_count - freelist_count) * page_size"
            " FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        )
        return used


@contextlib.contextmanager
def kept_in_wal(path):
    """Put the file in WAL mode, and keep an idle connection to it.

    SQLite folds the log into the file whenever the last connection closes, which would tax a
    runtime that connects for each write or each session.
    """
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("SELECT * FROM sqlite_master").fetchall()
        yield


@contextlib.contextmanager
def settings_of_writers():
    """Give a set of the journal mode and `synchronous` of each connection that wrote and closed."""
    settings = set()

    class Watched(sqlite3.Connection):
        def close(self):
            with contextlib.suppress(sqlite3.ProgrammingError):  # It may be closed twice.
                if self.total_changes:
                    [row] = self.execute("SELECT * FROM pragma_journal_mode, pragma_synchronous")
                    settings.add(tuple(row))
            super().close()

    connect = sqlite3.connect
    # SQLAlchemy uses the second name.
    sqlite3.connect = sqlite3.dbapi2.connect = functools.partial(connect, factory=Watched)
    try:
        yield settings
    finally:
        sqlite3.connect = sqlite3.dbapi2.connect = connect
