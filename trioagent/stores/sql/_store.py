"""This module opens and closes a SQL store, and passes its transactions to its threads.

A database's client blocks, so an open store has threads of its own. They are not from Trio's
pool, because stuck tools can use that up. Each opening has new threads and a new holder, and
nothing of it is used again after the close.
"""

import contextlib
import functools
import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import trio

from ...records._errors import StoreError
from ...records._rows import RunRow
from .._datagrams import Transport
from .._store import Store, T, Transaction
from ._holder import Holder
from ._requests import RequestQueue

# How many seconds a transaction may take on top of the store's `timeout`, before its thread counts
# as hung.
_HUNG_AFTER = 30.0


class StoreThreads(ABC):
    """The threads of one open store. `reads` and `writes` may be the same queue."""

    reads: RequestQueue
    writes: RequestQueue
    transport: Transport | None

    def store_opened(self) -> None:  # noqa: B027
        """Take note that the first transaction has succeeded."""

    @abstractmethod
    async def close(self) -> None:
        """End the threads, and wait until the holder's claims are void."""


def start_thread(name: str, serve: Callable[[], None]) -> trio.Event:
    """Run `serve` in a new thread, and return an event that is set once it has ended."""
    ended, token = trio.Event(), trio.lowlevel.current_trio_token()

    def main() -> None:
        with contextlib.suppress(trio.RunFinishedError):
            try:
                serve()
            finally:
                token.run_sync_soon(ended.set)

    threading.Thread(target=main, name=name, daemon=True).start()
    return ended


class SQLStore(Store):
    """The base of `SQLiteStore` and `PostgresStore`."""

    # How errors name the store, and what they advise when it gives no answer.
    _location: str
    _no_answer_remedy: str
    _is_shared = True

    def __init__(self, timeout: float) -> None:
        super().__init__(time.monotonic)
        if not 0 <= timeout < math.inf:
            raise ValueError(f"timeout must be a finite number of seconds, not {timeout!r}")
        self._timeout = self._open_timeout = timeout
        self._transaction_timeout = timeout + _HUNG_AFTER
        self._threads: StoreThreads | None = None

    @abstractmethod
    def _start_threads(self, name: str, holder: Holder) -> StoreThreads: ...

    async def _open(self, watcher: Callable[[Sequence[RunRow]], None]) -> None:
        if self._threads is not None:
            raise StoreError(
                f"{self!r} is open under another trio.run: give each thread an object of its own"
            )
        await super()._open(watcher)
        holder = Holder(self._holder, self._claims, self._disruptions)
        threads = self._threads = self._start_threads(f"trioagent {self!r}", holder)
        try:
            # An empty read connects and checks the format, and like any read it can be cancelled.
            await threads.reads.submit(
                lambda tx: None,
                write=False,
                begin_within=self._open_timeout,
                answer_within=self._transaction_timeout,
                no_answer=self._no_answer,
            )
        except BaseException:
            await self._close()
            raise
        threads.store_opened()
        self._transport = threads.transport

    async def _close(self) -> None:
        threads, self._threads = self._threads, None
        assert threads is not None
        if self._transport is not None:
            self._transport.close()
            self._transport = None
        # Shielded so that the database is let go, and our claims are void, once this has returned.
        with trio.move_on_after(self._transaction_timeout, shield=True):
            await threads.close()

    @trio.lowlevel.enable_ki_protection
    async def _transact(self, job: Callable[[Transaction], T], *, write: bool) -> T:
        threads, disruptions = self._open_threads(), self._disruptions
        disruptions.asked(write=write)
        is_away = False
        try:
            return await (threads.writes if write else threads.reads).submit(
                job,
                write=write,
                begin_within=self._timeout,
                answer_within=self._transaction_timeout,
                no_answer=self._no_answer,
            )
        except StoreError as error:
            is_away = not error._is_refusal
            raise
        finally:
            (disruptions.failed if is_away else disruptions.served)(write=write)

    def _write_blocking(self, job: Callable[[Transaction], T], seconds: float) -> T:
        no_answer = functools.partial(self._no_answer, seconds)
        return self._open_threads().writes.submit_blocking(job, seconds, no_answer)

    def _open_threads(self) -> StoreThreads:
        if self._threads is None:
            raise StoreError(f"{self!r} is closed: use it inside its runner's block")
        return self._threads

    def _no_answer(self, seconds: float | None = None) -> StoreError:
        seconds = seconds or self._transaction_timeout
        return StoreError(
            f"the store {self._location} gave no answer in {seconds:g} s: {self._no_answer_remedy}"
        )
