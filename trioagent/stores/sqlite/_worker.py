"""This module has the one thread that touches an open SQLite store's file.

All the writes that are waiting share one commit, and a job that raises undoes only its own writes.
The thread waits for a lock only while some caller still waits for the thread, so a cancelled read
holds up neither later requests nor the close.
"""

import logging
import os
import sqlite3
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from ...records._errors import StoreError
from ...records._rows import RunRow
from .._datagrams import OnDatagram
from ..sql._holder import Holder
from ..sql._requests import RequestQueue, TransactionRequest
from ..sql._store import StoreThreads, start_thread
from ._file import (
    FAULTS,
    check_format,
    connect,
    empty_log,
    execute_when_free,
    explain,
    take_when_free,
)
from ._liveness import Liveness
from ._log_lock import LogLock
from ._pipes import PipeTransport

logger = logging.getLogger("trioagent")

# How many seconds a delete waits for other programs to leave the write-ahead log. It is short,
# because all of this store's requests wait with it.
_EMPTY_LOG_TIMEOUT = 1.0


class Worker(StoreThreads):
    """The thread of an open SQLite store, with its connection and its lock file."""

    def __init__(
        self,
        name: str,
        path: Path,
        holder: Holder,
        watcher: Callable[[Sequence[RunRow]], None],
        on_datagram: OnDatagram,
        timeout: float,
    ) -> None:
        self.transport = PipeTransport(path, on_datagram) if hasattr(os, "mkfifo") else None
        self.reads = self.writes = self._queue = RequestQueue(watcher)
        self._path = path
        self._holder = holder
        self._timeout = timeout
        self._db: sqlite3.Connection | None = None
        self._log_holds_deleted = False
        self._liveness = Liveness(path, holder.id)
        self._log_lock = LogLock(path)
        self._ended = start_thread(name, self._serve)

    async def close(self) -> None:
        self._queue.close()
        await self._ended.wait()

    def _serve(self) -> None:
        try:
            for batch in self._queue.batches():
                self._serve_batch(batch)
        finally:
            self._log_lock.close()
            if self._db is not None:
                self._db.close()
            self._liveness.release()

    def _serve_batch(self, batch: list[TransactionRequest]) -> None:
        # Reads go first, in a transaction of their own, so that they do not wait for the write
        # lock or fail with it.
        for write in (False, True):
            if requests := [request for request in batch if request.write == write]:
                try:
                    self._transact(requests, write)
                except (*FAULTS, StoreError) as error:
                    for request in requests:
                        request.fail(explain(self._path, error))
                self._queue.report(requests)

    def _transact(self, requests: list[TransactionRequest], write: bool) -> None:
        # A savepoint for each job is costly, and is needed only if a job raises after it has
        # written. That is rare, so the jobs first run without. A lone job never needs one.
        if not self._attempt(requests, write, savepoints=False) and len(requests) > 1:
            self._attempt(requests, write, savepoints=True)
        if write:
            self._erase_deleted(just_deleted=any(request.deleted for request in requests))

    def _attempt(
        self, requests: list[TransactionRequest], write: bool, *, savepoints: bool
    ) -> bool:
        """Run the jobs in one transaction. Return False if one job's error has undone them all."""

        def keep_waiting() -> bool:
            now = time.monotonic()
            return any(now < request.deadline and not request.abandoned for request in requests)

        if self._db is None:
            self._db = connect(self._path, keep_waiting)
        db = self._db
        try:
            execute_when_free(db, "BEGIN IMMEDIATE" if write else "BEGIN", keep_waiting)
            if write:  # This lock is held through the commit, which may end with a checkpoint.
                take_when_free(self._log_lock, keep_waiting)
            # The format is checked each time, because a later release may migrate the file. This
            # statement also takes a read's snapshot.
            [(version,)] = execute_when_free(db, "PRAGMA user_version", keep_waiting)
            check_format(self._path, version)
            if write and self._holder.claims:
                self._liveness.hold()
            now = self._read_clock()
            for request in requests:
                changes = db.total_changes
                self._run(db, request, now, savepoints)
                if request.error is None or savepoints:
                    continue
                # With a `MemoryError`, SQLite may have rolled the transaction back by itself.
                if db.total_changes != changes or not db.in_transaction:
                    return False
            if write:
                db.execute("COMMIT")
            return True
        finally:
            if write:
                self._log_lock.release()
            if db.in_transaction:
                db.execute("ROLLBACK")

    def _run(
        self, db: sqlite3.Connection, request: TransactionRequest, now: float, savepoint: bool
    ) -> None:
        request.run(
            db,
            holder=self._holder,
            other_is_alive=self._liveness.is_alive,
            now=lambda: now,
            fatal=sqlite3.Error,
            savepoint=savepoint,
        )
        if isinstance(request.error, FAULTS):
            request.fail(explain(self._path, request.error))

    def _read_clock(self) -> float:
        asked_at, now = time.monotonic(), time.time()
        self._holder.disruptions.clock_read(now, asked_at)
        return now

    def _erase_deleted(self, *, just_deleted: bool) -> None:
        """Empty the log, because until then deleted text stays in it and in the file's pages."""
        db = self._db
        assert db is not None
        # We wait for another program's reader only once. Otherwise each batch of a prune would.
        is_first = just_deleted and not self._log_holds_deleted
        if just_deleted or self._log_holds_deleted:
            seconds = min(_EMPTY_LOG_TIMEOUT, self._timeout) if is_first else 0
            self._log_holds_deleted = not empty_log(db, self._log_lock, time.monotonic() + seconds)
        if is_first and self._log_holds_deleted:
            logger.warning(
                "deleted text is still in the files of %s, as its log could not be emptied: "
                "a later write erases it, once no other program is reading",
                self._path,
            )
