"""This module reads the tables of ADK's `SqliteSessionService` and `DatabaseSessionService`."""

import json
import sqlite3
from pathlib import Path
from typing import Any, NamedTuple

from google.adk.events.event import Event

from trioagent import StoreError

from ._snapshot import explain

_COLUMNS = {
    "sessions": {"app_name", "user_id", "id", "state", "create_time"},
    "events": {"app_name", "user_id", "session_id", "timestamp", "event_data"},
    "app_states": {"app_name", "state"},
    "user_states": {"app_name", "user_id", "state"},
}


class SessionKey(NamedTuple):
    """The primary key of a session in ADK's tables."""

    app: str
    user: str
    id: str


class AdkTables:
    """A reader of the tables in a snapshot.

    Its methods block, and raise `ValueError` for a row that is not what ADK writes.
    """

    def __init__(self, db: sqlite3.Connection, path: Path) -> None:
        self._db = db
        self._path = path
        self._check_schema()
        order = "ORDER BY create_time, rowid"
        rows = self._query(f"SELECT app_name, user_id, id FROM sessions {order}")
        self.sessions = [SessionKey(*map(str, row)) for row in rows]
        # The pairs of app and user that have `user:` keys.
        rows = self._query("SELECT app_name, user_id FROM user_states")
        self.users = {(str(app), str(user)) for app, user in rows}
        # Older files have no index that finds a session's events.
        self._query("CREATE INDEX trioagent_by_session ON events (app_name, user_id, session_id)")

    def events(self, key: SessionKey) -> list[Event]:
        rows = self._query(
            "SELECT CAST(event_data AS BLOB) FROM events WHERE app_name = ? AND user_id = ?"
            " AND session_id = ? AND event_data IS NOT NULL ORDER BY timestamp, rowid",
            *key,
        )
        return [Event.model_validate(_to_object(data, "one of its events")) for (data,) in rows]

    def state(self, key: SessionKey) -> dict[str, Any]:
        own = self._state("sessions WHERE app_name = ? AND user_id = ? AND id = ?", "", *key)
        return own | self.shared(key.app, key.user)

    def shared(self, app: str, user: str) -> dict[str, Any]:
        of_user = self._state("user_states WHERE app_name = ? AND user_id = ?", "user:", app, user)
        return self._state("app_states WHERE app_name = ?", "app:", app) | of_user

    def _state(self, where: str, prefix: str, *values: str) -> dict[str, Any]:
        return {
            prefix + name: value
            for (data,) in self._query(f"SELECT CAST(state AS BLOB) FROM {where}", *values)
            for name, value in _to_object(data, f"the {prefix and prefix + ' '}state").items()
        }

    def _check_schema(self) -> None:
        found = {
            table: {name for (name,) in self._query("SELECT name FROM pragma_table_info(?)", table)}
            for table in (*_COLUMNS, "adk_internal_metadata")
        }
        if found["sessions"] and found["events"] & {"actions", "event_data"} == {"actions"}:
            raise StoreError(
                f"{self._path} has ADK's old pickle schema (v0), which can run code when it is "
                "read: convert it with `adk migrate session --source_db_url sqlite:///OLD.db "
                "--dest_db_url sqlite:///NEW.db`, and import the new file"
            )
        if not all(columns <= found[table] for table, columns in _COLUMNS.items()):
            raise StoreError(
                f"{self._path} is not a file of ADK's sessions: name the one that "
                "SqliteSessionService or DatabaseSessionService was given"
            )
        sql = "SELECT value FROM adk_internal_metadata WHERE key = 'schema_version'"
        for (version,) in self._query(sql) if found["adk_internal_metadata"] else ():
            if str(version) != "1":
                raise StoreError(
                    f"{self._path} has ADK's schema {version!r}, and this trioagent reads schema "
                    "1: upgrade trioagent"
                )

    def _query(self, sql: str, *values: str) -> list[Any]:
        try:
            return self._db.execute(sql, values).fetchall()
        except sqlite3.Error as error:
            raise explain(self._path, error) from error


def _to_object(data: bytes | None, what: str) -> dict[str, Any]:
    try:
        value = json.loads(data or b"")
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ValueError(f"{what} is not a JSON object")
    return value
