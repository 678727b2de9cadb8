"""This module starts and ends the three threads of an open PostgreSQL store.

One reads, one writes and one listens for the commits of other replicas. Each has a connection of
its own, so a read never waits behind a write. `_datagrams.py` adds a fourth while it needs one.
"""

import socket
from collections.abc import Callable, Sequence
from typing import Any

import trio

from ...records._rows import RunRow
from .._datagrams import OnDatagram
from .._store import CommitNotice
from ..sql._holder import Holder
from ..sql._requests import RequestQueue
from ..sql._store import StoreThreads, start_thread
from ._begin import ServerClock
from ._connection import Connection
from ._datagrams import PostgresTransport
from ._notices import listen
from ._reader import Reader
from ._schema import set_up
from ._worker import WorkerSettings
from ._writer import Writer

# How many seconds a close waits for a read that was cancelled. A server that answers needs less.
_ABANDONED_READ_TIMEOUT = 0.1


class Threads(StoreThreads):
    """The reader, the writer and the listener of an open PostgreSQL store."""

    def __init__(
        self,
        name: str,
        *,
        url: str,
        parameters: dict[str, Any],
        create: bool,
        idle_writer_timeout: float,
        holder: Holder,
        watcher: Callable[[Sequence[RunRow]], None],
        listener: Callable[[CommitNotice], None],
        on_datagram: OnDatagram,
    ) -> None:
        self.reads, self.writes = RequestQueue(watcher), RequestQueue(watcher)
        self._name, self._url, self._parameters = name, url, parameters
        self._may_create = create
        self._idle_timeout = idle_writer_timeout
        self._holder, self._listener = holder, listener
        self.transport = self._transport = PostgresTransport(name, self._connect, on_datagram)
        # Closing this socket ends the listener.
        self._hang_up: socket.socket | None = None
        clock = ServerClock(holder.disruptions)
        settings = WorkerSettings(url, self._connect_to_tables, holder, clock, idle_writer_timeout)
        self._read_only_ended = [start_thread(name, Reader(settings, self.reads).serve)]
        self._writer = Writer(settings, self.writes)
        self._writer_ended = start_thread(name, self._writer.serve)

    def store_opened(self) -> None:
        self._may_create = False  # If the tables vanish under an open store, that is an error.
        self._hang_up, until = socket.socketpair()
        token = trio.lowlevel.current_trio_token()

        def tell(notice: CommitNotice) -> None:
            self._writer.hear(notice)
            token.run_sync_soon(self._listener, notice)

        def serve() -> None:
            with until:
                listen(self._connect, self._holder.id, tell, self._transport, until)

        self._read_only_ended.append(start_thread(self._name, serve))

    async def close(self) -> None:
        self.reads.close()
        self.writes.close()
        if self._hang_up is not None:
            self._hang_up.close()
        await self._writer_ended.wait()
        # A cancelled read may be stuck in a connect or behind a lock, and to wait for it here would
        # undo the cancel. The reader and the listener hold no claims, so they can be left to end
        # by their own timeouts.
        with trio.CancelScope() as scope:
            if self.reads.is_serving_abandoned:
                scope.relative_deadline = _ABANDONED_READ_TIMEOUT
            for ended in self._read_only_ended:
                await ended.wait()
        await self._transport.wait_closed()

    def _connect(self) -> Connection:
        return Connection(self._parameters, answer_timeout=2 * self._idle_timeout)

    def _connect_to_tables(self) -> Connection:
        db = self._connect()
        try:
            set_up(db, self._url, create=self._may_create)
        except BaseException:
            db.close()
            raise
        return db
