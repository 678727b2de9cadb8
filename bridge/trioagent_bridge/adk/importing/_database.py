"""This module reads the tables of a `DatabaseSessionService` through its engine.

The service's own methods are not used. They create tables and indexes before they read, they
unpickle the old schema, and they list every session's state at once.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import sqlalchemy
from google.adk.events.event import Event
from sqlalchemy.ext.asyncio import AsyncEngine

from trioagent import StoreError

from ...into_asyncio._crossing import call_asyncio
from ._source import (
    COLUMNS,
    SessionKey,
    check_not_pickled,
    check_version,
    describe,
    to_event,
    to_state,
)

T = TypeVar("T")

_METADATA = "adk_internal_metadata"
_OF_USER = "app_name = :app AND user_id = :user"


class DatabaseSource:
    """The sessions of one app in a database. It only ever selects. Call `open` first."""

    def __init__(self, engine: AsyncEngine) -> None:
        # This option is ADK's. Without it, a transaction on SQLite takes the write lock.
        self._engine = engine.execution_options(read_only=True)
        url = engine.url
        self._secrets = [url.password or "", *url.normalized_query.get("password", ())]
        self.name = f"the {url.get_backend_name()} database"
        self.sessions: list[SessionKey] = []
        self.users: set[tuple[str, str]] = set()

    async def open(self, app: str) -> None:
        await self._check_schema()
        sql = "SELECT user_id, id FROM sessions WHERE app_name = :app ORDER BY create_time, id"
        self.sessions = [SessionKey(app, *row) for row in await self._select(sql, app=app)]
        rows = await self._select("SELECT user_id FROM user_states WHERE app_name = :app", app=app)
        self.users = {(app, user) for (user,) in rows}

    async def read(self, key: SessionKey) -> tuple[list[Event], dict[str, Any]]:
        rows = await self._select(
            f"SELECT event_data FROM events WHERE {_OF_USER} AND session_id = :id"
            " AND event_data IS NOT NULL ORDER BY events.timestamp, events.id",
            **key._asdict(),
        )
        own = await self._state(f"sessions WHERE {_OF_USER} AND id = :id", "", **key._asdict())
        return [to_event(data) for (data,) in rows], own | await self.shared(key.app, key.user)

    async def shared(self, app: str, user: str) -> dict[str, Any]:
        of_user = await self._state(f"user_states WHERE {_OF_USER}", "user:", app=app, user=user)
        return await self._state("app_states WHERE app_name = :app", "app:", app=app) | of_user

    async def _state(self, where: str, prefix: str, **values: str) -> dict[str, Any]:
        rows = await self._select(f"SELECT state FROM {where}", **values)
        return to_state(rows[0][0], prefix) if rows else {}

    async def _check_schema(self) -> None:
        found = await self._connected(_columns)
        check_not_pickled(self.name, found)
        if not all(columns <= found[table] for table, columns in COLUMNS.items()):
            raise StoreError(
                f"{self.name} has no tables of ADK's sessions: name the one that "
                "DatabaseSessionService was given"
            )
        if found[_METADATA]:
            # The statement is built, because some databases need quotes round these names.
            table = sqlalchemy.table(_METADATA, *map(sqlalchemy.column, ("key", "value")))
            select = sqlalchemy.select(table.c.value).where(table.c.key == "schema_version")
            check_version(self.name, await self._connected(lambda db: db.scalars(select).all()))

    async def _select(self, sql: str, **values: str) -> list[Any]:
        return await self._connected(lambda db: list(db.execute(sqlalchemy.text(sql), values)))

    async def _connected(self, work: Callable[[sqlalchemy.Connection], T]) -> T:
        async def read_adk_database() -> T:
            async with self._engine.connect() as db:
                return await db.run_sync(work)

        try:
            return await call_asyncio(read_adk_database)
        except Exception as error:
            cause = describe(getattr(error, "orig", None) or error, self._secrets)
            raise StoreError(
                f"{self.name} cannot be read ({cause}): check its URL, and that its server is up"
            ) from None


def _columns(db: sqlalchemy.Connection) -> dict[str, set[str]]:
    inspector = sqlalchemy.inspect(db)
    return {
        table: {column["name"] for column in inspector.get_columns(table)}
        if inspector.has_table(table)
        else set()
        for table in (*COLUMNS, _METADATA)
    }
