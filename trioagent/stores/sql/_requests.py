"""This module carries a transaction from a Trio task to a store's thread, and its outcome back.

It keeps three invariants:

- A write is never cancelled, not even by Ctrl-C. It might have been committed all the same, and
  its caller must learn what was stored. The caller gives up only if the thread seems to hang.
- A read can always be cancelled. Its request is then abandoned: the caller goes on at once, and
  the thread drops the work at its next opportunity.
- The store's watcher hears of written rows in the order of their commits, and before any task
  that waits for them goes on.
"""

import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple, cast

import attrs
import trio

from ...records._rows import RunRow
from .._store import T, Transaction
from ._holder import Holder
from ._transaction import Database, Rows, SQLTransaction


@attrs.define(eq=False)
class TransactionRequest:
    """A function that waits to be run in a transaction, and then its outcome."""

    job: Callable[[Transaction], Any]
    write: bool
    # Until when the thread may wait for a lock or for the server, on the monotonic clock.
    deadline: float
    # The caller's task, or the event on which a caller blocks. It is None once the caller has gone.
    waiter: trio.lowlevel.Task | threading.Event | None
    result: Any = None
    error: BaseException | None = None
    written: Sequence[RunRow] = ()
    deleted: bool = False

    @property
    def abandoned(self) -> bool:
        """Whether its caller has stopped waiting, after a cancel or a timeout."""
        return self.waiter is None

    def run(
        self,
        db: Database,
        *,
        holder: Holder,
        other_is_alive: Callable[[str], bool],
        now: Callable[[], float],
        fatal: type[Exception],
        savepoint: bool,
    ) -> None:
        """Run the job in the transaction that is open on `db`, and keep its result or its error.

        An error of the type `fatal` may have ended the whole transaction, so it is raised. With
        `savepoint`, any other error undoes this job's writes and leaves those of earlier jobs.
        """
        seen = db if self.write else _UntilAbandoned(db, self)
        tx = SQLTransaction(seen, holder, other_is_alive, now)
        self.result, self.error, self.written = None, None, ()
        if savepoint:
            db.execute("SAVEPOINT request", ())
        try:
            self.result = self.job(tx)
            self.written, self.deleted = tx.written, tx.deleted
        except fatal:
            raise
        except Exception as error:
            self.error = error
            if savepoint:
                db.execute("ROLLBACK TO request", ())
        # For each savepoint that is not released, SQLite keeps copies of pages in a temporary file.
        if savepoint:
            db.execute("RELEASE request", ())

    def unwrap(self) -> Any:
        """Return the job's result, or raise its error."""
        if self.error is not None:
            raise self.error
        return self.result

    def fail(self, error: BaseException) -> None:
        """Replace the outcome, because the transaction in which the job ran has failed."""
        self.error, self.written = error, ()


class _Abandoned(Exception):
    """Ends the job of a read whose caller has gone. Nobody is left to see it."""


@attrs.frozen
class _UntilAbandoned:
    """The database as a read sees it: once the read is abandoned, its next statement ends it.

    Otherwise a long listing would go on for nobody, and hold up other requests and the close.
    """

    _db: Database
    _request: TransactionRequest

    def execute(self, sql: str, values: Sequence[Any], /) -> Rows:
        if self._request.abandoned:
            raise _Abandoned
        return self._db.execute(sql, values)

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> object:
        return self._db.executemany(sql, rows)


class _Awaited(NamedTuple):
    """The task that waits for a request, and when it gives up, on Trio's clock."""

    task: trio.lowlevel.Task
    until: float


class RequestQueue:
    """The requests that wait for one thread, which calls `batches`, `newcomers` and `report`."""

    def __init__(self, watcher: Callable[[Sequence[RunRow]], None]) -> None:
        self._queue: queue.SimpleQueue[TransactionRequest | None] = queue.SimpleQueue()
        self._current_batch: Sequence[TransactionRequest] = ()
        # Trio's thread sets the first of these in `close`. The other thread then sets the second.
        self._is_closing = self._is_closed = False
        # The requests that a task waits for, oldest first. Only Trio's thread touches this.
        self._awaited: dict[TransactionRequest, _Awaited] = {}
        # The scope of the task that times those requests out, while there is such a task.
        self._timer: trio.CancelScope | None = None
        self._watcher = watcher
        self._token = trio.lowlevel.current_trio_token()

    @property
    def is_empty(self) -> bool:
        return self._queue.empty()

    @property
    def is_serving_abandoned(self) -> bool:
        """Whether the thread is still busy with a request whose caller has gone."""
        return any(request.abandoned for request in self._current_batch)

    @trio.lowlevel.enable_ki_protection
    async def submit(
        self,
        job: Callable[[Transaction], T],
        *,
        write: bool,
        begin_within: float,
        answer_within: float,
        no_answer: Callable[[], Exception],
    ) -> T:
        """Have the thread run `job`, and return its result or raise its error.

        The thread tries for `begin_within` seconds to begin the transaction. If there is no
        outcome after `answer_within` seconds, the thread counts as hung and `no_answer()` is
        raised. All requests of one queue have the same `answer_within`.
        """
        task = trio.lowlevel.current_task()
        request = TransactionRequest(job, write, time.monotonic() + begin_within, task)

        def abandon(raise_cancel: object) -> trio.lowlevel.Abort:
            if write:  # Trio delivers the cancel, or the Ctrl-C, again at the next checkpoint.
                return trio.lowlevel.Abort.FAILED
            request.waiter = None
            self._stop_awaiting(request)
            return trio.lowlevel.Abort.SUCCEEDED

        if self._timer is None:
            self._timer = trio.CancelScope(shield=True)
            trio.lowlevel.spawn_system_task(self._time_out, self._timer, name="trioagent timeouts")
        self._awaited[request] = _Awaited(task, trio.current_time() + answer_within)
        self._queue.put(request)
        await trio.lowlevel.wait_task_rescheduled(abandon)
        if request.abandoned:
            raise no_answer()
        return cast(T, request.unwrap())

    async def _time_out(self, scope: trio.CancelScope) -> None:
        """Wake the callers whose time is up, for as long as any caller waits.

        A cancel scope around each wait would not do. Trio tries only once to abort a wait, so after
        a write had refused a Ctrl-C, its scope could no longer end it.

        Trio cancels system tasks when the main task ends, but the one that holds the store may
        still be writing then. So this task is shielded, and it is `close` that ends it early.
        """
        with scope:
            while self._awaited:
                await trio.sleep_until(next(iter(self._awaited.values())).until)
                self._abandon_overdue()
        self._timer = None

    def _abandon_overdue(self) -> None:
        now = trio.current_time()
        for request in list(takewhile(lambda r: self._awaited[r].until <= now, self._awaited)):
            request.waiter = None
            trio.lowlevel.reschedule(self._stop_awaiting(request))

    def _stop_awaiting(self, request: TransactionRequest) -> trio.lowlevel.Task:
        """Forget that a task waits for this request, and return that task."""
        task = self._awaited.pop(request).task
        self._end_timer_if_done()
        return task

    def _end_timer_if_done(self) -> None:
        if self._is_closing and not self._awaited and self._timer is not None:
            self._timer.cancel()

    def submit_blocking(
        self, job: Callable[[Transaction], T], seconds: float, no_answer: Callable[[], Exception]
    ) -> T:
        """Have the thread run `job` as a write, and block for its outcome for at most `seconds`."""
        request = TransactionRequest(
            job, True, time.monotonic() + seconds, done := threading.Event()
        )
        self._queue.put(request)
        if not done.wait(seconds):
            request.waiter = None
            raise no_answer()
        return cast(T, request.unwrap())

    def close(self) -> None:
        """Let the thread end once it has served the requests that are already waiting."""
        self._queue.put(None)
        self._is_closing = True
        self._end_timer_if_done()

    def batches(self) -> Iterator[list[TransactionRequest]]:
        """Yield all the requests that are waiting, again and again until the queue is closed."""
        while not self._is_closed:
            # The batch is published before it is filtered, so that `is_serving_abandoned` cannot
            # miss a request that is abandoned in between.
            self._current_batch = batch = self._take([self._queue.get()])
            yield [request for request in batch if not request.abandoned]
            self._current_batch = ()

    def newcomers(self) -> list[TransactionRequest]:
        """Return the requests that have come since the last batch, so that they can join it."""
        return self._take([])

    def _take(self, items: list[TransactionRequest | None]) -> list[TransactionRequest]:
        while not self._queue.empty():
            items.append(self._queue.get())
        self._is_closed |= None in items
        return [item for item in items if item is not None]

    def report(self, requests: list[TransactionRequest]) -> None:
        """Wake the callers of requests that have their outcomes."""
        self._token.run_sync_soon(self._wake, requests)
        for request in requests:
            if isinstance(waiter := request.waiter, threading.Event):
                waiter.set()

    def _wake(self, requests: list[TransactionRequest]) -> None:
        # Waiters wake in any order, so the watcher is told here, in the order of the commit.
        for request in requests:
            if request.written:
                self._watcher(request.written)
            if request in self._awaited:
                trio.lowlevel.reschedule(self._stop_awaiting(request))
