"""A store in one SQLite file, which many processes can share."""

import contextlib
import logging
import math
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import trio

from ..records._errors import StoreError
from ..records._record import RunRow
from ._errands import Errand, Errands
from ._liveness import Liveness
from ._postgres_url import is_meant_for_postgres
from ._sql import SQLTransaction
from ._sqlite_file import FAULTS, check_format, connect, empty_log, execute_when_free, explain
from ._store import Store, T, Transaction, holder_of

logger = logging.getLogger("trioagent")

# What a transaction may take on top of its wait for the lock, before the disk counts as hung.
_DISK_PATIENCE = 30.0
# How long a delete waits for others to leave the log. All of this object's errands wait with it.
_LOG_PATIENCE = 1.0


class SQLiteStore(Store):
    """Keeps runs in the SQLite file at `path`, which is created on first use.

    Every commit is synced to disk. `timeout` is how many seconds to wait for a lock that another
    process holds.
    """

    _poll_interval = 0.1

    def __init__(self, path: str | os.PathLike[str], *, timeout: float = 10.0) -> None:
        super().__init__()
        if not os.fspath(path) or "\0" in os.fspath(path):
            raise ValueError(f"{path!r} cannot name a store: give the path of a file")
        # Or each replica would quietly get a file of its own, with the password in its name.
        if is_meant_for_postgres(os.fspath(path)):
            raise ValueError(
                "this store looks meant for PostgreSQL, but would be a SQLite file: give a string "
                "that begins with postgresql://, with no quotes or spaces in it"
            )
        if not 0 <= timeout < math.inf:
            raise ValueError(f"timeout must be a finite number of seconds, not {timeout!r}")
        # Resolved, so that every process finds the same lock files.
        self._path = Path(os.path.realpath(os.path.expanduser(path)))
        self._timeout = timeout
        self._transaction_timeout = timeout + _DISK_PATIENCE
        self._worker: _Worker | None = None

    @property
    def path(self) -> Path:
        """The file, with links resolved."""
        return self._path

    def __repr__(self) -> str:
        return f"SQLiteStore({str(self._path)!r})"

    async def _open(self, watcher: Callable[[Sequence[RunRow]], None]) -> None:
        if self._worker is not None:
            raise StoreError(
                f"{self!r} is open under another trio.run: give each thread an object of its own"
            )
        await super()._open(watcher)
        self._worker = _Worker(self)
        try:
            await self._transact(lambda tx: None, write=False)
        except BaseException:
            await self._close()
            raise

    async def _close(self) -> None:
        worker, self._worker = self._worker, None
        assert worker is not None
        worker.errands.end()
        # Shielded so that the file is closed, and its lock free, when the runner has left.
        with trio.move_on_after(self._transaction_timeout, shield=True):
            await worker.closed.wait()

    @trio.lowlevel.enable_ki_protection
    async def _transact(self, job: Callable[[Transaction], T], *, write: bool) -> T:
        if self._worker is None:
            raise StoreError(f"{self!r} is closed: use it inside its runner's block")
        return await self._worker.errands.submit(
            job,
            write=write,
            timeout=self._timeout,
            patience=self._transaction_timeout,
            no_answer=self._no_answer,
        )

    def _no_answer(self) -> StoreError:
        seconds = self._transaction_timeout
        return StoreError(f"the store {self._path} gave no answer in {seconds:g} s: check its disk")


class _Worker:
    """The one thread that touches the file. All errands that are waiting share a commit."""

    def __init__(self, store: SQLiteStore) -> None:
        self.errands = Errands(store._watcher)
        self.closed = trio.Event()
        self._store = store
        self._db: sqlite3.Connection | None = None
        self._log_holds_deleted = False
        self._liveness = Liveness(store.path, store._holder)
        self._token = trio.lowlevel.current_trio_token()
        threading.Thread(target=self._serve, name=f"trioagent {store!r}", daemon=True).start()

    def _serve(self) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            try:
                for batch in self.errands.batches():
                    self._serve_batch(batch)
            finally:
                if self._db is not None:
                    self._db.close()
                self._liveness.release()
            self._token.run_sync_soon(self.closed.set)

    def _serve_batch(self, errands: list[Errand]) -> None:
        # Reads go first, and apart: they need not wait for the write lock, or fail with it.
        for write in (False, True):
            if group := [errand for errand in errands if errand.write == write]:
                try:
                    self._commit(group, write)
                except (*FAULTS, StoreError) as error:
                    for errand in group:
                        errand.error, errand.written = self._explain(error), ()
                self.errands.report(group)

    def _commit(self, errands: list[Errand], write: bool) -> None:
        deadline = max(errand.deadline for errand in errands)
        if self._db is None:
            self._db = connect(self._store.path, deadline)
        db = self._db
        try:
            execute_when_free(db, "BEGIN IMMEDIATE" if write else "BEGIN", deadline)
            # Each time, as a later release may migrate the file. It also takes a read's snapshot.
            [(version,)] = execute_when_free(db, "PRAGMA user_version", deadline)
            check_format(self._store.path, version)
            if write and self._store._claims:
                self._liveness.hold()
            for errand in errands:
                self._run(db, errand, alone=len(errands) == 1 or not write)
            if write and db.in_transaction:
                db.execute("COMMIT")
        finally:
            if db.in_transaction:
                db.execute("ROLLBACK")
        if write:
            self._erase(db, just_deleted=any(errand.deleted for errand in errands))

    def _erase(self, db: sqlite3.Connection, *, just_deleted: bool) -> None:
        """Get deleted text out of the log, and of the pages of the file that the log overrides."""
        if just_deleted or self._log_holds_deleted:
            patience = min(_LOG_PATIENCE, self._store._timeout) * just_deleted
            self._log_holds_deleted = not empty_log(db, time.monotonic() + patience)
        if just_deleted and self._log_holds_deleted:
            logger.warning(
                "deleted text is still in the files of %s, as its log could not be emptied: "
                "a later write erases it, once no other program is reading",
                self._store.path,
            )

    def _run(self, db: sqlite3.Connection, errand: Errand, *, alone: bool) -> None:
        tx = SQLTransaction(db, self._is_alive)
        if not alone:
            db.execute("SAVEPOINT errand")
        try:
            errand.result = errand.function(tx)
            errand.written, errand.deleted = tx.written, tx.deleted
        except sqlite3.Error:
            raise  # SQLite may have undone the whole transaction.
        except Exception as error:
            errand.error = self._explain(error) if isinstance(error, FAULTS) else error
            if errand.write:
                db.execute("ROLLBACK" if alone else "ROLLBACK TO errand")
        if not alone:  # Or SQLite keeps a copy of each page for each errand, in a temporary file.
            db.execute("RELEASE errand")

    def _explain(self, error: BaseException) -> BaseException:
        return error if isinstance(error, StoreError) else explain(self._store.path, error)

    def _is_alive(self, owner: str) -> bool:
        if holder_of(owner) == self._store._holder:
            return owner in self._store._claims
        return self._liveness.is_alive(holder_of(owner))
