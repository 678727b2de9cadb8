"""This module has the thread that reads from PostgreSQL.

The reads of a batch share a snapshot, and wait for no writer. They share round trips too: a job is
broken off when it first needs an answer that has not come, the statements of all jobs are sent
together, and the jobs run again.
"""

import functools
import time
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from ...records._errors import StoreError
from ..sql._requests import TransactionRequest
from ..sql._transaction import Rows
from ._begin import Begun, begin_read
from ._connection import Answer, Connection, Fault
from ._schema import explain
from ._worker import Worker, holder_is_alive, is_transient

# A job that needs more trips goes on by itself, because each shared trip makes it start again.
_SHARED_TRIPS = 4

# The requests that have no outcome yet, as an ordered set.
_Waiting: TypeAlias = dict[TransactionRequest, None]


class _NotYet(BaseException):
    """Breaks a job off until the next trip has been made."""


class _OnItsWay:
    """An answer that the next trip will bring. The job may ask more before it needs this one."""

    def fetchall(self) -> list[Any]:
        raise _NotYet


class _Snapshot:
    """The database as the jobs of one batch see it."""

    def __init__(self, db: Connection, begun: Begun) -> None:
        self.is_sharing = True
        self._db, self._begun = db, begun
        self._answers: dict[tuple[Any, ...], Answer] = {}
        self.is_alive = functools.cache(self._is_alive)

    def execute(self, sql: str, values: Sequence[Any], /) -> Rows:
        answer = self._answers.get(key := (sql, *values)) or self._db.execute(sql, values)
        if self.is_sharing and answer.rows is None:
            self._answers[key] = answer
            return _OnItsWay()
        return answer

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> None:
        self._db.executemany(sql, rows)

    def now(self) -> float:
        if self._begun.first.rows is None:
            raise _NotYet
        return self._begun.now()

    def _is_alive(self, holder: str) -> bool:
        self.now()
        return holder_is_alive(self, self._begun.recent_holders(), holder)


class Reader(Worker):
    """The thread that reads."""

    def serve(self) -> None:
        try:
            for batch in self._queue.batches():
                self._serve(batch)
                if self._queue.is_empty:
                    self._go_idle()
        finally:
            self._disconnect()

    def _serve(self, batch: list[TransactionRequest]) -> None:
        """Try until each request has an outcome, or has run out of time."""
        while waiting := dict.fromkeys(request for request in batch if not request.abandoned):
            try:
                self._attempt(self._connection(), waiting)
                self._backoff.reset()
            except (Fault, StoreError) as error:
                self._disconnect()
                if not is_transient(error) and len(waiting) > 1:
                    for request in waiting:  # One request's fault must not fail the others.
                        self._serve([request])
                    return
                now = time.monotonic()
                failed = [r for r in waiting if not is_transient(error) or now >= r.deadline]
                for request in failed:
                    request.fail(explain(self._url, error))
                self._report(failed, waiting)
                self._pause(waiting)
            batch = list(waiting)

    def _attempt(self, db: Connection, waiting: _Waiting) -> None:
        begun = begin_read(db, self._url, self._clock)
        snapshot = _Snapshot(db, begun)
        for _ in range(_SHARED_TRIPS):
            done = [request for request in waiting if self._completes(request, snapshot)]
            begun.now()  # Nothing is reported until the format has been checked.
            self._report(done, waiting)
            db.send()
            if len(waiting) <= 1:
                break
        snapshot.is_sharing = False
        for request in list(waiting):
            self._completes(request, snapshot)
            self._report([request], waiting)
        db.roll_back()

    def _completes(self, request: TransactionRequest, snapshot: _Snapshot) -> bool:
        try:
            self._run(request, snapshot, snapshot.now, snapshot.is_alive)
        except _NotYet:
            return False
        return True

    def _report(self, done: list[TransactionRequest], waiting: _Waiting) -> None:
        self._queue.report(done)
        for request in done:
            del waiting[request]
