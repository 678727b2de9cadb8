"""The two stores that a soak can run on, and the real ways in which each goes away.

An outage is a context manager that takes the workers' process ids, and lasts for its block.
"""

import contextlib
import functools
import multiprocessing
import resource
import sqlite3

from tests.support.servers.postgres import Cluster, sql
from tests.support.servers.slow_link import SlowLink
from trioagent import PostgresStore, SQLiteStore

# Built-in functions cannot be redefined, but they can be moved aside. The offset is kept in a
# sequence, because reading one conflicts with no transaction.
_STEPPABLE = """
    ALTER FUNCTION pg_catalog.{0}() RENAME TO true_{0};
    CREATE FUNCTION pg_catalog.{0}() RETURNS timestamptz LANGUAGE sql {1} AS
        'SELECT true_{0}() + last_value * interval ''1 second'' FROM public.clock_offset';"""


def make_clock_steppable(url):
    """Let `set_server_clock` move the time in one database of a throwaway cluster."""
    sql(url, "CREATE SEQUENCE public.clock_offset MINVALUE -1000000 START 0")
    sql(url, _STEPPABLE.format("now", "STABLE") + _STEPPABLE.format("clock_timestamp", "VOLATILE"))


def set_server_clock(url, offset):
    sql(url, f"SELECT setval('public.clock_offset', {offset:d})")


class _Site:
    def __init__(self):
        # How many seconds the workers' wall clocks are ahead.
        self.wall_clock = multiprocessing.RawValue("d", 0.0)

    def set_wall_clock(self, offset):
        self.wall_clock.value = offset


class SQLiteSite(_Site):
    def __init__(self, folder, stack):
        super().__init__()
        self._path = folder / "runs.db"
        self.make_store = functools.partial(SQLiteStore, self._path)
        self.outages = {"lock": self._locked}
        if hasattr(resource, "prlimit"):  # Only Linux can limit another process.
            self.outages["full disk"] = self._full
        self.clocks = {"wall clock": self.set_wall_clock}

    @contextlib.contextmanager
    def _locked(self, pids):
        with contextlib.closing(sqlite3.connect(self._path, 60, isolation_level=None)) as db:
            db.execute("BEGIN IMMEDIATE")
            yield

    @contextlib.contextmanager
    def _full(self, pids):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        for pid in pids:
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, before[1]))
        yield
        for pid in pids:
            resource.prlimit(pid, resource.RLIMIT_FSIZE, before)


class PostgresSite(_Site):
    def __init__(self, folder, stack):
        super().__init__()
        self._cluster = stack.enter_context(Cluster(fsync="off"))
        url = self._cluster.new_database()
        make_clock_steppable(url)
        self._link = stack.enter_context(SlowLink(self._cluster.port))
        self.make_store = functools.partial(PostgresStore, self._link.reroute(url))
        self.outages = {
            "server crash": self._down,
            "cut link": functools.partial(self._cut, silently=False),
            "silent link": functools.partial(self._cut, silently=True),
        }
        self.clocks = {
            "server's clock": functools.partial(set_server_clock, url),
            "wall clock": self.set_wall_clock,
        }

    @contextlib.contextmanager
    def _down(self, pids):
        self._cluster.stop("immediate")
        yield
        self._cluster.start()

    @contextlib.contextmanager
    def _cut(self, pids, *, silently):
        self._link.cut(silently=silently)
        yield
        self._link.restore()


SITES = {"sqlite": SQLiteSite, "postgres": PostgresSite}
