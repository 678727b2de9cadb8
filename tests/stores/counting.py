"""Counts what a store asks of its database, as the database itself tells it."""

import collections
import sqlite3
import time

from tests.support.servers.postgres import sql

_OTHERS = """
    SELECT count(*) FROM pg_stat_activity
    WHERE datname = current_database() AND backend_type = 'client backend'
        AND pid <> pg_backend_pid()"""
_READS = """
    SELECT 'scans of ' || indexrelname, idx_scan FROM pg_stat_user_indexes
    UNION ALL SELECT 'entries of ' || indexrelname, idx_tup_read FROM pg_stat_user_indexes
    UNION ALL SELECT 'rows of ' || relname, seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables
        WHERE idx_tup_fetch IS NOT NULL"""


class SQLiteCounts:
    """The statements of all SQLite connections that are made from now on, and their steps."""

    def __init__(self, monkeypatch):
        self.statements, self.steps, connect = [], 0, sqlite3.connect

        def counting(*args, **options):
            db = connect(*args, **options)
            db.set_trace_callback(lambda text: self.statements.append(" ".join(text.split())))
            db.set_progress_handler(self._step, 1)
            return db

        monkeypatch.setattr(sqlite3, "connect", counting)

    def reset(self):
        self.statements, self.steps = [], 0

    def _step(self):
        self.steps += 1


def postgres_reads(url):
    """Return how often each index was used so far, and how many entries and rows were read."""
    while sql(url, _OTHERS) != [(0,)]:  # A connection hands in its counts as it ends.
        time.sleep(0.01)
    return collections.Counter(dict(sql(url, _READS)))
