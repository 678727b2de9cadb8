"""This module has what the reading and the writing thread share: a connection, and its failures."""

import time
from collections.abc import Callable, Collection, Iterable

import attrs

from ...records._errors import StoreError
from ..sql._holder import Holder
from ..sql._requests import RequestQueue, TransactionRequest
from ..sql._transaction import DamagedRow, Database
from ._backoff import Backoff
from ._begin import ServerClock
from ._connection import Connection, Fault
from ._schema import explain


@attrs.frozen
class WorkerSettings:
    """What the reader and the writer of one open store both need."""

    url: str
    connect: Callable[[], Connection]
    holder: Holder
    clock: ServerClock
    # For how many seconds a writer may hold up others while it does nothing.
    idle_writer_timeout: float


class Worker:
    """A thread that serves one queue, and connects again whenever its connection fails."""

    def __init__(self, settings: WorkerSettings, queue: RequestQueue) -> None:
        self._settings, self._url = settings, settings.url
        self._queue = queue
        self._clock = settings.clock
        self._backoff = Backoff()
        self._db: Connection | None = None

    def _connection(self) -> Connection:
        self._db = self._db or self._settings.connect()
        return self._db

    def _disconnect(self) -> None:
        db, self._db = self._db, None
        if db is not None:
            db.close()

    def _go_idle(self) -> None:
        """Send a ROLLBACK that is still queued, as the next trip may be long in coming."""
        try:
            if self._db is not None:
                self._db.send()
        except Fault:
            self._disconnect()

    def _run(
        self,
        request: TransactionRequest,
        db: Database,
        now: Callable[[], float],
        is_alive: Callable[[str], bool],
        *,
        savepoint: bool = False,
    ) -> None:
        request.run(
            db,
            holder=self._settings.holder,
            other_is_alive=is_alive,
            now=now,
            fatal=Fault,
            savepoint=savepoint,
        )
        if isinstance(request.error, DamagedRow):
            request.fail(explain(self._url, request.error))

    def _pause(self, waiting: Iterable[TransactionRequest]) -> None:
        """Wait before the next try, but not beyond the moment at which a request is due to fail."""
        now = time.monotonic()
        left = [request.deadline - now for request in waiting if request.deadline > now]
        if left:
            time.sleep(min(self._backoff.next_delay(), *left))


def is_transient(error: Fault | StoreError) -> bool:
    return isinstance(error, Fault) and error.is_transient


def holder_is_alive(db: Database, recent: Collection[str], holder: str) -> bool:
    """Return whether a holder still has its row, which it deletes when it closes its store.

    A lost connection would prove nothing, because a restart of the database cuts them all.
    """
    sql = "SELECT 1 FROM holders WHERE id = ?"
    return holder in recent or bool(db.execute(sql, (holder,)).fetchall())
