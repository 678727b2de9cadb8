"""The thread that reads from PostgreSQL, and the one that writes to it.

Writing transactions must be serialisable. A batch of errands first runs at that isolation level,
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
from ._errands import Errand, Errands
from ._postgres_news import announce
from ._postgres_schema import checked_now, explain
from ._postgres_wire import Connection, Fault
from ._sql import DamagedRow, SQLTransaction
from ._store import holder_of

# Each errand is a subtransaction, and PostgreSQL slows down for everyone beyond 64 of those.
_MOST_ERRANDS = 60
_PAUSE = 0.1


@attrs.frozen
class Shared:
    """What the threads of one open store share."""

    url: str
    connect: Callable[[], Connection]
    holder: str
    claims: set[str]
    # For how many seconds a writer may hold up others while it does nothing.
    stall: float


class _Worker(ABC):
    def __init__(self, shared: Shared, errands: Errands) -> None:
        self._shared = shared
        self._errands = errands
        self._db: Connection | None = None
        # The number of a commit that was sent and not answered.
        self._in_doubt: int | None = None

    def serve(self) -> None:
        try:
            for batch in self._errands.batches():
                for start in range(0, len(batch), _MOST_ERRANDS):
                    self._insist(batch[start : start + _MOST_ERRANDS])
            self._leave()
        finally:
            self._disconnect()

    @abstractmethod
    def _attempt(self, db: Connection, errands: list[Errand]) -> None: ...

    def _leave(self) -> None:  # noqa: B027
        pass

    def _insist(self, errands: list[Errand]) -> None:
        """Try until each errand has an outcome, or has run out of time."""
        self._in_doubt = None
        while errands := [errand for errand in errands if errand.waiter or self._in_doubt]:
            try:
                self._db = self._db or self._shared.connect()
                self._attempt(self._db, errands)
            except (Fault, StoreError) as error:
                self._disconnect()
                errands = self._after(error, errands)
            else:
                self._errands.report(errands)
                return

    def _after(self, error: Fault | StoreError, errands: list[Errand]) -> list[Errand]:
        """Return the errands to try again."""
        passing = isinstance(error, Fault) and error.may_pass
        if not passing and not self._in_doubt and len(errands) > 1:
            for errand in errands:  # One errand's fault must not fail the others.
                self._insist([errand])
            return []
        failed = [
            errand for errand in errands if not passing or time.monotonic() >= errand.deadline
        ]
        if self._in_doubt and len(failed) < len(errands):
            failed = []
        for errand in failed:
            errand.error, errand.written = explain(self._shared.url, error), ()
            if self._in_doubt:
                errand.error = StoreError(f"{errand.error}; its last write may have been stored")
        self._errands.report(failed)
        if rest := [errand for errand in errands if errand not in failed]:
            time.sleep(_PAUSE)
        return rest

    def _run(self, db: Connection, errand: Errand, now: float) -> None:
        tx = SQLTransaction(db, functools.cache(functools.partial(self._is_alive, db)), lambda: now)
        errand.result, errand.error, errand.written = None, None, ()
        try:
            errand.result = errand.function(tx)
            errand.written = tx.written
        except Fault:
            raise
        except DamagedRow as error:
            errand.error = explain(self._shared.url, error)
        except Exception as error:
            errand.error = error

    def _is_alive(self, db: Connection, owner: str) -> bool:
        # A lost connection proves nothing, as a restart of the database cuts them all.
        if (holder := holder_of(owner)) == self._shared.holder:
            return owner in self._shared.claims
        return bool(db.execute("SELECT 1 FROM holders WHERE id = ?", (holder,)).fetchall())

    def _disconnect(self) -> None:
        db, self._db = self._db, None
        if db is not None:
            db.close()


class Reader(_Worker):
    """Reads share a snapshot, and wait for no writer."""

    def _attempt(self, db: Connection, errands: list[Errand]) -> None:
        db.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
        now = checked_now(db, self._shared.url)
        for errand in errands:
            self._run(db, errand, now)
        db.roll_back()


class Writer(_Worker):
    """Writes share a commit."""

    def __init__(self, shared: Shared, errands: Errands) -> None:
        super().__init__(shared, errands)
        self._numbers = itertools.count(1)

    def _attempt(self, db: Connection, errands: list[Errand]) -> None:
        if not self._in_doubt:
            try:
                self._commit(db, errands, self._begin(db, alone=False))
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
        self._commit(db, errands, now)

    def _begin(self, db: Connection, *, alone: bool) -> float:
        stall = round(self._shared.stall * 1000)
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
        return checked_now(db, self._shared.url)

    def _commit(self, db: Connection, errands: list[Errand], now: float) -> None:
        for errand in errands:
            self._run(db.execute("SAVEPOINT errand"), errand, now)
            if errand.error is not None:
                db.execute("ROLLBACK TO errand")
            db.execute("RELEASE errand")
        announce(db, self._shared.holder, [row for errand in errands for row in errand.written])
        number = next(self._numbers)
        db.execute(
            "INSERT INTO holders VALUES (?, ?, now()) ON CONFLICT (id) DO UPDATE"
            " SET commit_number = excluded.commit_number, seen_at = excluded.seen_at",
            (self._shared.holder, number),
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
        return bool(db.execute(sql, (self._shared.holder, number)).fetchall())

    def _leave(self) -> None:
        """Tell others that our claims are void, and forget the holders that died long ago."""
        if self._db is not None:
            with contextlib.suppress(Fault):
                self._db.execute(
                    "DELETE FROM holders WHERE id = ? OR seen_at < now() - interval '30 days'",
                    (self._shared.holder,),
                ).fetchall()
