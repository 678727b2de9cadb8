"""This module has the public `SQLiteStore`, which checks its arguments and starts the thread."""

import os
import re
from pathlib import Path

from ..sql._holder import Holder
from ..sql._store import SQLStore, StoreThreads
from ._worker import Worker

# This matches a PostgreSQL URL that is in quotes, behind a prefix or made into a `Path`, and
# libpq's `key=value` form.
_MEANT_FOR_POSTGRES = re.compile(
    r"\bpostgres(ql)?(\+\w+)?:[/\\]|(^|[\s\"'])(host|dbname|password) *=", re.I
)


class SQLiteStore(SQLStore):
    """Keeps runs in the SQLite file at `path`, which is created on first use.

    Every commit is synced to disk. `timeout` is how many seconds to wait for a lock that another
    process holds.
    """

    _poll_interval = 0.1
    _no_answer_remedy = "check its disk"

    def __init__(self, path: str | os.PathLike[str], *, timeout: float = 10.0) -> None:
        if not os.fspath(path) or "\0" in os.fspath(path):
            raise ValueError(f"{path!r} cannot name a store: give the path of a file")
        # Otherwise each replica would quietly get a file of its own, with the password in its name.
        if _MEANT_FOR_POSTGRES.search(os.fspath(path)):
            raise ValueError(
                "this store looks meant for PostgreSQL, but would be a SQLite file: give a string "
                "that begins with postgresql://, with no quotes or spaces in it"
            )
        super().__init__(timeout)
        # Links are resolved so that every process finds the same lock files.
        self._path = Path(os.path.realpath(os.path.expanduser(path)))
        self._location = str(self._path)

    @property
    def path(self) -> Path:
        """The file, with links resolved."""
        return self._path

    def __repr__(self) -> str:
        return f"SQLiteStore({str(self._path)!r})"

    def _start_threads(self, name: str, holder: Holder) -> StoreThreads:
        return Worker(name, self._path, holder, self._watcher, self._on_datagram, self._timeout)
