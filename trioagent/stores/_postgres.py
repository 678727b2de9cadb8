"""A store in a PostgreSQL database, which replicas on many machines can share."""

import contextlib
import math
import socket
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import trio

from .._extras import require_extra
from ..records._errors import StoreError
from ..records._record import RunRow
from ._errands import Errands
from ._postgres_url import without_secrets
from ._store import CommitNotice, Store, T, Transaction

if TYPE_CHECKING:
    from ._postgres_wire import Connection

# What a last attempt may take on top of `timeout`, before the thread counts as hung.
_LAST_ATTEMPT = 30.0


class PostgresStore(Store):
    """Keeps runs in the schema `trioagent` of the database at `url`.

    The schema is created on first use, unless `create` is false. Once the store is open,
    `timeout` is for how many seconds a transaction outwaits a database that is away.
    """

    _poll_interval = 1.0

    def __init__(self, url: str, *, timeout: float = 20.0, create: bool = True) -> None:
        super().__init__()
        if not 0 <= timeout < math.inf:
            raise ValueError(f"timeout must be a finite number of seconds, not {timeout!r}")
        self._url = without_secrets(url)
        require_extra("postgres", "a PostgreSQL store")
        from ._postgres_wire import parameters

        self._parameters = parameters(url)
        self._create = create
        self._timeout = timeout
        self._stall = min(max(timeout / 4, 1.0), 10.0)
        self._transaction_timeout = timeout + _LAST_ATTEMPT
        self._threads: _Threads | None = None

    @property
    def url(self) -> str:
        """The URL without its password."""
        return self._url

    def __repr__(self) -> str:
        return f"PostgresStore({self._url!r})"

    async def _open(self, watcher: Callable[[Sequence[RunRow]], None]) -> None:
        if self._threads is not None:
            raise StoreError(
                f"{self!r} is open under another trio.run: give each thread an object of its own"
            )
        await super()._open(watcher)
        self._threads = _Threads(self)
        try:
            # One attempt only: libpq does not tell a wrong password from a server that is down.
            await self._submit(lambda tx: None, write=False, seconds=0)
        except BaseException:
            await self._close()
            raise
        self._threads.listen()

    async def _close(self) -> None:
        threads, self._threads = self._threads, None
        assert threads is not None
        # Shielded so that the connections are closed, and our claims void, once it has returned.
        with trio.move_on_after(self._transaction_timeout, shield=True):
            await threads.end()

    async def _transact(self, job: Callable[[Transaction], T], *, write: bool) -> T:
        return await self._submit(job, write=write, seconds=self._timeout)

    @trio.lowlevel.enable_ki_protection
    async def _submit(self, job: Callable[[Transaction], T], *, write: bool, seconds: float) -> T:
        if self._threads is None:
            raise StoreError(f"{self!r} is closed: use it inside its runner's block")
        return await (self._threads.writes if write else self._threads.reads).submit(
            job,
            write=write,
            timeout=seconds,
            patience=self._transaction_timeout,
            no_answer=self._no_answer,
            shield=write,
        )

    def _no_answer(self) -> StoreError:
        seconds = self._transaction_timeout
        return StoreError(
            f"the store {self._url} gave no answer in {seconds:g} s: check the server"
        )


class _Threads:
    """One to read, one to write and one to listen, each with a connection of its own."""

    def __init__(self, store: PostgresStore) -> None:
        from ._postgres_workers import Reader, Shared, Writer

        self.reads, self.writes = Errands(store._watcher), Errands(store._watcher)
        self._store = store
        self._token = trio.lowlevel.current_trio_token()
        self._ended: list[trio.Event] = []
        self._hang_up: socket.socket | None = None
        shared = Shared(
            store.url, self._connect_to_tables, store._holder, store._claims, store._stall
        )
        self._start(Reader(shared, self.reads).serve)
        self._start(Writer(shared, self.writes).serve)

    def listen(self) -> None:
        from ._postgres_news import listen

        self._hang_up, until = socket.socketpair()
        holder, listener = self._store._holder, self._store._listener

        def tell(news: CommitNotice) -> None:
            self._token.run_sync_soon(listener, news)

        def serve() -> None:
            with until:
                listen(self._connect, holder, tell, until)

        self._start(serve)

    async def end(self) -> None:
        self.reads.end()
        self.writes.end()
        if self._hang_up is not None:
            self._hang_up.close()
        for ended in self._ended:
            await ended.wait()

    def _start(self, serve: Callable[[], None]) -> None:
        self._ended.append(ended := trio.Event())

        def main() -> None:
            with contextlib.suppress(trio.RunFinishedError):
                try:
                    serve()
                finally:
                    self._token.run_sync_soon(ended.set)

        threading.Thread(target=main, name=f"trioagent {self._store!r}", daemon=True).start()

    def _connect(self) -> "Connection":
        from ._postgres_wire import Connection

        return Connection(self._store._parameters, silence=2 * self._store._stall)

    def _connect_to_tables(self) -> "Connection":
        from ._postgres_schema import set_up

        db = self._connect()
        try:
            # Tables that vanish under an open store are not made anew.
            set_up(db, self._store.url, create=self._store._create and self._hang_up is None)
        except BaseException:
            db.close()
            raise
        return db
