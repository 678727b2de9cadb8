"""This module reads a SQLite file of ADK's `SqliteSessionService` or `DatabaseSessionService`."""

import sqlite3
from pathlib import Path
from typing import Any

import trio
from google.adk.events.event import Event

from trioagent import StoreError

from ._snapshot import explain
from ._source import COLUMNS, SessionKey, check_not_pickled, check_version, to_event, to_state


class FileSource:
    """The sessions of every app in a snapshot. Making one blocks, so it is done in a thread."""

    def __init__(self, db: sqlite3.Connection, path: Path) -> None:
        self._db = db
        self._path = path
        self.name = str(path)
        self._check_schema()
        order = "ORDER BY create_time, rowid"
        rows = self._query(f"SELECT app_name, user_id, id FROM sessions {order}")
        self.sessions = [SessionKey(*map(str, row)) for row in rows]
        # The pairs of app and user that have `user:` keys.
        rows = self._query("SELECT app_name, user_id FROM user_states")
        self.users = {(str(app), str(user)) for app, user in rows}
        # Older files have no index that finds a session's events.
        self._query("CREATE INDEX trioagent_by_session ON events (app_name, user_id, session_id)")

    async def read(self, key: SessionKey) -> tuple[list[Event], dict[str, Any]]:
        return await trio.to_thread.run_sync(lambda: (self._events(key), self._whole_state(key)))

    async def shared(self, app: str, user: str) -> dict[str, Any]:
        return await trio.to_thread.run_sync(self._shared, app, user)

    def _events(self, key: SessionKey) -> list[Event]:
        rows = self._query(
            "SELECT CAST(event_data AS BLOB) FROM events WHERE app_name = ? AND user_id = ?"
            " AND session_id = ? AND event_data IS NOT NULL ORDER BY timestamp, rowid",
            *key,
        )
        return [to_event(data) for (data,) in rows]

    def _whole_state(self, key: SessionKey) -> dict[str, Any]:
        own = self._state("sessions WHERE app_name = ? AND user_id = ? AND id = ?", "", *key)
        return own | self._shared(key.app, key.user)

    def _shared(self, app: str, user: str) -> dict[str, Any]:
        of_user = self._state("user_states WHERE app_name = ? AND user_id = ?", "user:", app, user)
        return self._state("app_states WHERE app_name = ?", "app:", app) | of_user

    def _state(self, where: str, prefix: str, *values: str) -> dict[str, Any]:
        rows = self._query(f"SELECT CAST(state AS BLOB) FROM {where}", *values)
        return to_state(rows[0][0], prefix) if rows else {}

    def _check_schema(self) -> None:
        found = {
            table: {name for (name,) in self._query("SELECT name FROM pragma_table_info(?)", table)}
            for table in (*COLUMNS, "adk_internal_metadata")
        }
        check_not_pickled(self.name, found)
        if not all(columns <= found[table] for table, columns in COLUMNS.items()):
            raise StoreError(
                f"{self._path} is not a file of ADK's sessions: name the one that "
                "SqliteSessionService or DatabaseSessionService was given"
            )
        sql = "SELECT value FROM adk_internal_metadata WHERE key = 'schema_version'"
        if found["adk_internal_metadata"]:
            check_version(self.name, [version for (version,) in self._query(sql)])

    def _query(self, sql: str, *values: str) -> list[Any]:
        try:
            return self._db.execute(sql, values).fetchall()
        except sqlite3.Error as error:
            raise explain(self._path, error) from error
