"""This module opens the source that `import_adk` is given: a file, a URI or a service."""

import contextlib
import os
import re
from collections.abc import AsyncIterator
from pathlib import Path

import trio
from google.adk.sessions.base_session_service import BaseSessionService

from trioagent import StoreError

from ...into_asyncio._blocks import hold_asyncio
from ._service import ServiceSource
from ._snapshot import find_source, snapshot_of
from ._source import Source
from ._tables import FileSource

_FILE_URL = re.compile(r"sqlite(\+\w+)?:///")
_URI = re.compile(r"([A-Za-z][\w+.-]*)://")


@contextlib.asynccontextmanager
async def open_source(
    source: BaseSessionService | str | os.PathLike[str], app: str | None, store: Path | None
) -> AsyncIterator[Source]:
    """Give a reader of `source`. `store` is the file that is copied to, if there is one."""
    if isinstance(source, BaseSessionService):
        yield await _reader_of(source, _need_app(app, f"a {type(source).__name__}"))
    elif not isinstance(source, str | os.PathLike):
        raise TypeError(
            "import_adk takes a path, a URI or one of ADK's session services, "
            f"not a {type(source).__name__}"
        )
    elif (uri := _URI.match(name := os.fspath(source))) and not _FILE_URL.match(name):
        # Only the scheme is ever quoted, since the rest may hold a password.
        what = f"the service at this {uri[0]} URL"
        app = _need_app(app, what)
        async with hold_asyncio(_service_at, name, what) as service:
            yield await _reader_of(service, app)
    else:
        path = await trio.to_thread.run_sync(find_source, name, store)
        with contextlib.closing(await trio.to_thread.run_sync(snapshot_of, path)) as db:
            yield await trio.to_thread.run_sync(FileSource, db, path)


def _need_app(app: str | None, what: str) -> str:
    if app is None:
        raise StoreError(
            f"{what} cannot list its apps: name the one to import, with app= or --app. "
            "It is the app_name that ADK's runner was given"
        )
    return app


async def _reader_of(service: BaseSessionService, app: str) -> Source:
    # The class is known by its module, because importing it needs SQLAlchemy, which is optional.
    # A subclass does not count, since it may keep its sessions in a way of its own.
    if type(service).__module__ == "google.adk.sessions.database_session_service":
        from ._database import DatabaseSource

        database = DatabaseSource(service.db_engine)  # type: ignore[attr-defined]
        await database.open(app)
        return database
    reader = ServiceSource(service)
    await reader.open(app)
    return reader


@contextlib.asynccontextmanager
async def _service_at(uri: str, what: str) -> AsyncIterator[BaseSessionService]:
    """Make the service that `adk web --session_service_uri` would, and close it afterwards."""
    from google.adk.cli.service_registry import get_service_registry

    if uri.count("@") > 1:
        # A part of the password would be taken for the host, which errors quote.
        raise StoreError(f"{what} has an @ in its user or password: write that as %40")
    try:
        service = get_service_registry().create_session_service(uri, agents_dir=os.getcwd())
        if service is None:
            from google.adk.sessions.database_session_service import DatabaseSessionService

            service = DatabaseSessionService(uri)
    except Exception as error:
        raise StoreError(f"{what} cannot be opened: {_remedy(error)}") from None
    try:
        yield service
    finally:
        if close := getattr(service, "close", None):
            await close()


def _remedy(error: BaseException) -> str:
    """Say what to do, without the error's own text, which may quote the URI."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ModuleNotFoundError):
            return f"it needs the package {cause.name}, so install that"
        cause = cause.__cause__
    return (
        "give a URI that `adk web --session_service_uri` takes. A database needs an async driver, "
        "as in postgresql+asyncpg://USER:PASSWORD@HOST/NAME, and agentengine:// needs "
        "GOOGLE_CLOUD_PROJECT and GOOGLE_CLOUD_LOCATION"
    )
