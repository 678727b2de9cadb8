"""This module has the thread that reads from PostgreSQL, and the one that writes to it.

Writing transactions must be serialisable. A batch of requests first runs at that isolation level,
beside the batches of other replicas. If it meets one, it runs once more with the store to itself.
PostgreSQL grants that lock in the order of asking, so nobody starves.

A write is applied exactly once. Each commit stores its number in the table `holders`, so when the
answer to a commit is lost, the writer can look up whether it took effect before it tries again.
"""

import contextlib
import functools
import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

import attrs

from ...records._errors import StoreError
from ..sql._holder import Holder
from ..sql._requests import RequestQueue, TransactionRequest
from ..sql._transaction import DamagedRow
from ._connection import Connection, Fault
from ._notices import announce
from ._schema import checked_now, explain

# Each request is a subtransaction, and PostgreSQL slows down for everyone beyond 64 of those.
_MAX_BATCH = 60
_RETRY_DELAY = 0.1


@attrs.frozen
class WorkerSettings:
    """What the reader and the writer of one open store both need."""

    url: str
    connect: Callable[[], Connection]
    holder: Holder
    # For how many seconds a writer may hold up others while it does nothing.
    idle_writer_timeout: float


class _Worker(ABC):
    """A thread that serves one queue, and connects again whenever its connection fails."""

    def __init__(self, settings: WorkerSettings, queue: RequestQueue) -> None:
        self._settings = settings
        self._queue = queue
        self._db: Connection | None = None
        # The number of a commit that was sent and not answered.
        self._in_doubt: int | None = None

    def serve(self) -> None:
        try:
            for batch in self._queue.batches():
                for start in range(0, len(batch), _MAX_BATCH):
                    self._serve_with_retries(batch[start : start + _MAX_BATCH])
            self._sign_off()
        finally:
            self._disconnect()

    @abstractmethod
    def _attempt(self, db: Connection, requests: list[TransactionRequest]) -> None:
        """Give each request its outcome in one transaction, or raise."""

    def _sign_off(self) -> None:  # noqa: B027
        """Do what is left to do before the last disconnect."""

    def _serve_with_retries(self, requests: list[TransactionRequest]) -> None:
        """Try until each request has an outcome, or has run out of time."""
        self._in_doubt = None
        while requests := [each for each in requests if self._in_doubt or not each.abandoned]:
            try:
                self._db = self._db or self._settings.connect()
                self._attempt(self._db, requests)
            except (Fault, StoreError) as error:
                self._disconnect()
                requests = self._handle_failure(error, requests)
            else:
                self._queue.report(requests)
                return

    def _handle_failure(
        self, error: Fault | StoreError, requests: list[TransactionRequest]
    ) -> list[TransactionRequest]:
        """Fail the requests that cannot be tried again, and return the others."""
        transient = isinstance(error, Fault) and error.is_transient
        if not transient and not self._in_doubt and len(requests) > 1:
            for request in requests:  # One request's fault must not fail the others.
                self._serve_with_retries([request])
            return []
        failed = [
            request for request in requests if not transient or time.monotonic() >= request.deadline
        ]
        # The requests of a commit in doubt were stored together or not at all, so they stay
        # together.
        if self._in_doubt and len(failed) < len(requests):
            failed = []
        for request in failed:
            request.fail(explain(self._settings.url, error))
            if self._in_doubt:
                request.fail(StoreError(f"{request.error}; its last write may have been stored"))
        self._queue.report(failed)
        if rest := [request for request in requests if request not in failed]:
            time.sleep(_RETRY_DELAY)
        return rest

    def _now(self, db: Connection) -> float:
        asked_at = time.monotonic()
        now = checked_now(db, self._settings.url)
        self._settings.holder.disruptions.clock_read(now, asked_at)
        return now

    def _run(self, db: Connection, request: TransactionRequest, now: float) -> None:
        @functools.cache
        def has_row(holder: str) -> bool:
            # A lost connection proves nothing, because a restart of the database cuts them all.
            return bool(db.execute("SELECT 1 FROM holders WHERE id = ?", (holder,)).fetchall())

        request.run(
            db,
            holder=self._settings.holder,
            other_is_alive=has_row,
            now=lambda: now,
            fatal=Fault,
            savepoint=request.write,
        )
        if isinstance(request.error, DamagedRow):
            request.fail(explain(self._settings.url, request.error))

    def _disconnect(self) -> None:
        db, self._db = self._db, None
        if db is not None:
            db.close()


class Reader(_Worker):
    """The thread that reads. The reads of a batch share a snapshot, and wait for no writer."""

    def _attempt(self, db: Connection, requests: list[TransactionRequest]) -> None:
        db.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
        now = self._now(db)
        for request in requests:
            self._run(db, request, now)
        db.roll_back()


class Writer(_Worker):
    """The thread that writes. The writes of a batch share a commit."""

    def __init__(self, settings: WorkerSettings, queue: RequestQueue) -> None:
        super().__init__(settings, queue)
        self._numbers = itertools.count(1)

    def _attempt(self, db: Connection, requests: list[TransactionRequest]) -> None:
        if not self._in_doubt:
            try:
                self._commit(db, requests, self._begin(db, alone=False))
                return
            except Fault:
                if not db.still_answers():
                    raise
        now = self._begin(db, alone=True)
        # Being alone, we know that the transaction in doubt has ended, one way or the other.
        if self._in_doubt and self._was_committed(db, self._in_doubt):
            db.roll_back()
            return
        self._in_doubt = None
        self._commit(db, requests, now)

    def _begin(self, db: Connection, *, alone: bool) -> float:
        idle_ms = round(self._settings.idle_writer_timeout * 1000)
        db.execute("BEGIN" if alone else "BEGIN ISOLATION LEVEL SERIALIZABLE")
        # The server ends the transaction of a replica that is frozen or cut off.
        db.execute("SET LOCAL idle_in_transaction_session_timeout = ?", (idle_ms,))
        # That timeout does not run while the server waits to send the rest of a long answer.
        db.execute("SET LOCAL tcp_user_timeout = ?", (idle_ms,))
        db.execute("SET LOCAL lock_timeout = ?", (idle_ms * 3 // 2,))
        # Unlike a SELECT of an advisory lock, this waits before the snapshot is taken.
        db.execute(f"LOCK TABLE store_format IN {'EXCLUSIVE' if alone else 'ROW SHARE'} MODE")
        if not alone:
            # A wait for a row would end in a conflict, or in a deadlock that lasts a second.
            db.execute("SET LOCAL lock_timeout = 20")
        return self._now(db)

    def _commit(self, db: Connection, requests: list[TransactionRequest], now: float) -> None:
        for request in requests:
            self._run(db, request, now)
        announce(
            db, self._settings.holder.id, [row for request in requests for row in request.written]
        )
        number = next(self._numbers)
        db.execute(
            "INSERT INTO holders VALUES (?, ?, now()) ON CONFLICT (id) DO UPDATE"
            " SET commit_number = excluded.commit_number, seen_at = excluded.seen_at",
            (self._settings.holder.id, number),
        )
        # The commit takes a lock for NOTIFY, and may wait for the disk.
        db.execute("SET LOCAL lock_timeout = 0")
        try:
            db.execute("COMMIT").fetchall()
        except Fault:
            # If the server still answers, it has refused the commit, and there is no doubt.
            self._in_doubt = None if db.still_answers() else number
            raise

    def _was_committed(self, db: Connection, number: int) -> bool:
        sql = "SELECT 1 FROM holders WHERE id = ? AND commit_number = ?"
        return bool(db.execute(sql, (self._settings.holder.id, number)).fetchall())

    def _sign_off(self) -> None:
        """Tell others that our claims are void, and forget the holders that died long ago."""
        if self._db is not None:
            with contextlib.suppress(Fault):
                self._db.execute(
                    "DELETE FROM holders WHERE id = ? OR seen_at < now() - interval '30 days'",
                    (self._settings.holder.id,),
                ).fetchall()
