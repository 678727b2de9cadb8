"""This module has the public `PostgresStore`, which checks its arguments and starts the threads.

It imports the modules that need psycopg only when a store is made, because `import trioagent`
must work without the `postgres` extra, and must stay quick with it.
"""

from ..._extras import require_extra
from ..sql._holder import Holder
from ..sql._store import SQLStore, StoreThreads
from ._url import without_secrets


class PostgresStore(SQLStore):
    """Keeps runs in the schema `trioagent` of the database at `url`.

    The schema is created on first use, unless `create` is false. Once the store is open,
    `timeout` is for how many seconds a transaction waits for a database that is away.
    """

    _poll_interval = 1.0
    _no_answer_remedy = "check the server"

    def __init__(self, url: str, *, timeout: float = 20.0, create: bool = True) -> None:
        super().__init__(timeout)
        self._location = without_secrets(url)
        require_extra("postgres", "a PostgreSQL store")
        from ._connection import parameters

        self._parameters = parameters(url)
        self._create = create
        # Opening makes one attempt only, because libpq does not tell a wrong password from a
        # server that is down.
        self._open_timeout = 0
        self._idle_writer_timeout = min(max(timeout / 4, 1.0), 10.0)

    @property
    def url(self) -> str:
        """The URL without its password."""
        return self._location

    def __repr__(self) -> str:
        return f"PostgresStore({self.url!r})"

    def _start_threads(self, name: str, holder: Holder) -> StoreThreads:
        from ._threads import Threads

        return Threads(
            name,
            url=self.url,
            parameters=self._parameters,
            create=self._create,
            idle_writer_timeout=self._idle_writer_timeout,
            holder=holder,
            watcher=self._watcher,
            listener=self._listener,
            on_datagram=self._on_datagram,
        )
