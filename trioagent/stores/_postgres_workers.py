"""The thread that reads from PostgreSQL, and the one that writes to it.

Writing transactions must be serialisable. A batch of jobs first runs at that isolation level,
beside the batches of other replicas. If it meets one, it runs once more with the store to itself.
PostgreSQL grants that lock in the order of asking, so nobody starves.
"""

import contextlib
import functools
import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

import attrs

from ..records._errors import StoreError
from ._jobs import Job, Jobs
from ._postgres_news import announce
from ._postgres_schema import explain
from ._postgres_wire import Connection, Fault
from ._sql import DamagedRow, SQLTransaction
from ._store import holder_of

# Each job is a subtransaction, and PostgreSQL slows down for everyone beyond 64 of those.
_MOST_JOBS = 60
_PAUSE = 0.1
_NOW = "SELECT date_part('epoch', clock_timestamp())"


@attrs.frozen
class Place:
    """What the threads of one open store share."""

    url: str
    connect: Callable[[], Connection]
    holder: str
    claims: set[str]
    # For how many seconds a writer may hold up others while it does nothing.
    stall: float


class _Worker(ABC):
    def __init__(self, place: Place, jobs: Jobs) -> None:
        self._place = place
        self._jobs = jobs
        self._db: Connection | None = None
        # The number of a commit that was sent and not answered.
        self._in_doubt: int | None = None

    def serve(self) -> None:
        try:
            for batch in self._jobs.batches():
                for start in range(0, len(batch), _MOST_JOBS):
                    self._insist(batch[start : start + _MOST_JOBS])
            self._leave()
        finally:
            self._disconnect()

    @abstractmethod
    def _attempt(self, db: Connection, jobs: list[Job]) -> None: ...

    def _leave(self) -> None:  # noqa: B027
        pass

    def _insist(self, jobs: list[Job]) -> None:
        """Try until each job has an outcome, or has run out of time."""
        self._in_doubt = None
        while jobs := [job for job in jobs if job.waiter or self._in_doubt]:
            try:
                self._db = self._db or self._place.connect()
                self._attempt(self._db, jobs)
            except (Fault, StoreError) as error:
                self._disconnect()
                jobs = self._after(error, jobs)
            else:
                self._jobs.report(jobs)
                return

    def _after(self, error: Fault | StoreError, jobs: list[Job]) -> list[Job]:
        """Return the jobs to try again."""
        passing = isinstance(error, Fault) and error.may_pass
        if not passing and not self._in_doubt and len(jobs) > 1:
            for job in jobs:  # One job's fault must not fail the others.
                self._insist([job])
            return []
        failed = [job for job in jobs if not passing or time.monotonic() >= job.deadline]
        if self._in_doubt and len(failed) < len(jobs):
            failed = []
        for job in failed:
            job.error, job.written = explain(self._place.url, error), ()
            if self._in_doubt:
                job.error = StoreError(f"{job.error}; its last write may have been stored")
        self._jobs.report(failed)
        if rest := [job for job in jobs if job not in failed]:
            time.sleep(_PAUSE)
        return rest

    def _run(self, db: Connection, job: Job, now: float) -> None:
        tx = SQLTransaction(db, functools.cache(functools.partial(self._is_alive, db)), lambda: now)
        job.result, job.error, job.written = None, None, ()
        try:
            job.result = job.function(tx)
            job.written = tx.written
        except Fault:
            raise
        except DamagedRow as error:
            job.error = explain(self._place.url, error)
        except Exception as error:
            job.error = error

    def _is_alive(self, db: Connection, owner: str) -> bool:
        # A lost connection proves nothing, as a restart of the database cuts them all.
        if (holder := holder_of(owner)) == self._place.holder:
            return owner in self._place.claims
        return bool(db.execute("SELECT 1 FROM holders WHERE id = ?", (holder,)).fetchall())

    def _disconnect(self) -> None:
        db, self._db = self._db, None
        if db is not None:
            db.close()


class Reader(_Worker):
    """Reads share a snapshot, and wait for no writer."""

    def _attempt(self, db: Connection, jobs: list[Job]) -> None:
        [(now,)] = (
            db.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY").execute(_NOW).fetchall()
        )
        for job in jobs:
            self._run(db, job, now)
        db.roll_back()


class Writer(_Worker):
    """Writes share a commit."""

    def __init__(self, place: Place, jobs: Jobs) -> None:
        super().__init__(place, jobs)
        self._numbers = itertools.count(1)

    def _attempt(self, db: Connection, jobs: list[Job]) -> None:
        if not self._in_doubt:
            try:
                self._commit(db, jobs, self._begin(db, alone=False))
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
        self._commit(db, jobs, now)

    def _begin(self, db: Connection, *, alone: bool) -> float:
        stall = round(self._place.stall * 1000)
        db.execute("BEGIN" if alone else "BEGIN ISOLATION LEVEL SERIALIZABLE")
        # The server ends the transaction of a replica that is frozen or cut off.
        db.execute("SET LOCAL idle_in_transaction_session_timeout = ?", (stall,))
        # That one does not count while the server waits to send the rest of a long answer.
        db.execute("SET LOCAL tcp_user_timeout = ?", (stall,))
        db.execute("SET LOCAL lock_timeout = ?", (stall * 3 // 2,))
        # Unlike a SELECT of an advisory lock, this waits before the snapshot is taken.
        db.execute(f"LOCK TABLE store_format IN {'EXCLUSIVE' if alone else 'ROW SHARE'} MODE")
        if not alone:  # To wait for a row is to conflict, or to deadlock for a second.
            db.execute("SET LOCAL lock_timeout = 20")
        now: float = db.execute(_NOW).fetchall()[0][0]
        return now

    def _commit(self, db: Connection, jobs: list[Job], now: float) -> None:
        for job in jobs:
            self._run(db.execute("SAVEPOINT job"), job, now)
            if job.error is not None:
                db.execute("ROLLBACK TO job")
            db.execute("RELEASE job")
        announce(db, self._place.holder, [row for job in jobs for row in job.written])
        number = next(self._numbers)
        db.execute(
            "INSERT INTO holders VALUES (?, ?, now()) ON CONFLICT (id) DO UPDATE"
            " SET commit_number = excluded.commit_number, seen_at = excluded.seen_at",
            (self._place.holder, number),
        )
        # The commit takes a lock for NOTIFY, and may wait for the disk.
        db.execute("SET LOCAL lock_timeout = 0")
        try:
            db.execute("COMMIT").fetchall()
        except Fault:
            # If it does, the fault was the server's own refusal.
            self._in_doubt = None if db.still_answers() else number
            raise

    def _was_committed(self, db: Connection, number: int) -> bool:
        sql = "SELECT 1 FROM holders WHERE id = ? AND commit_number = ?"
        return bool(db.execute(sql, (self._place.holder, number)).fetchall())

    def _leave(self) -> None:
        """Tell others that our claims are void, and forget the holders that died long ago."""
        if self._db is not None:
            with contextlib.suppress(Fault):
                self._db.execute(
                    "DELETE FROM holders WHERE id = ? OR seen_at < now() - interval '30 days'",
                    (self._place.holder,),
                ).fetchall()
