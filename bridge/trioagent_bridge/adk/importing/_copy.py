"""This module has `import_adk`, which copies each session and reports what was lost."""

import collections
import contextlib
import os
import secrets
from pathlib import Path

import attrs
import pydantic
import trio

from trioagent import (
    RunConflict,
    Runner,
    Session,
    SQLiteStore,
    Store,
    StoreError,
)

from ._events import to_session
from ._parts import without_credentials
from ._snapshot import find_source, snapshot_of
from ._tables import AdkTables, SessionKey


@attrs.frozen(kw_only=True)
class ImportReport:
    """A count of the `sessions` and `runs` that were stored, and of the sessions `skipped`.

    `notes` are lines for the user: why sessions were skipped, and what could not be carried.
    """

    sessions: int
    runs: int
    skipped: int
    notes: tuple[str, ...]


async def import_adk(
    source: str | os.PathLike[str],
    store: Store | str | os.PathLike[str],
    *,
    app: str | None = None,
) -> ImportReport:
    """Copy the sessions of ADK's SQLite file `source` into `store`, or only those of `app`.

    The source is never changed, and nothing in the store is overwritten. Each session is one
    transaction, so after a cancel a second call copies the rest.
    """
    runner = Runner(None, store=store)
    target = runner.store.path if isinstance(runner.store, SQLiteStore) else None
    path = await trio.to_thread.run_sync(find_source, source, target)
    with contextlib.closing(await trio.to_thread.run_sync(snapshot_of, path)) as db:
        tables = await trio.to_thread.run_sync(AdkTables, db, path)
        _check_app(path, tables, app)
        async with runner:
            return await _copy(tables, runner, app)


def _check_app(path: Path, tables: AdkTables, app: str | None) -> None:
    apps = sorted({key.app for key in tables.sessions} | {name for name, _ in tables.users})
    if app is not None and app not in apps:
        choice = f"choose from {', '.join(map(repr, apps))}" if apps else "it has none at all"
        raise StoreError(f"{path} has no sessions of the app {app!r}: {choice}")


async def _copy(tables: AdkTables, runner: Runner, app: str | None) -> ImportReport:
    sessions = runs = skipped = 0
    failures: list[str] = []
    losses = collections.Counter[str]()
    keys = [key for key in tables.sessions if app in (None, key.app)]
    for key in keys:
        try:
            session, lost = await trio.to_thread.run_sync(_read, tables, key)
            is_new = await runner.import_session(session)
        except (TypeError, ValueError, RunConflict) as error:
            skipped += 1
            name = f"session {key.id!r} of the user {key.user!r} in {key.app!r}"
            failures.append(f"Skipped {name}: {_why(error)}")
            continue
        count = len(await runner.runs(session=key.id, user=key.user, app=key.app, limit=None))
        if is_new and count:
            sessions, runs = sessions + 1, runs + count
            losses.update(lost)
        else:
            skipped += 1
            losses[f"Skipped, as {'already in the store' if count else 'empty'}"] += 1

    # A user's `user:` keys are copied even if that user has no session left.
    for name, user in sorted(tables.users - {(key.app, key.user) for key in keys}):
        if app in (None, name):
            try:
                state = await trio.to_thread.run_sync(tables.shared, name, user)
                state = without_credentials(state, set())
                unused = secrets.token_hex(10)
                await runner.import_session(
                    Session(id=unused, app=name, user=user, events=(), state=state)
                )
            except (TypeError, ValueError) as error:
                failures.append(f"Skipped the state of the user {user!r} in {name!r}: {error}")

    notes = [f"{what} ({n} session{'s' * (n != 1)})" for what, n in sorted(losses.items())]
    return ImportReport(sessions=sessions, runs=runs, skipped=skipped, notes=(*failures, *notes))


def _read(tables: AdkTables, key: SessionKey) -> tuple[Session, set[str]]:
    return to_session(key, tables.events(key), tables.state(key))


def _why(error: Exception) -> str:
    if not isinstance(error, pydantic.ValidationError):
        return str(error)
    # The text of pydantic's error is not used, because it quotes the event, which may hold a
    # secret.
    place = ".".join(map(str, error.errors()[0]["loc"])) or "the top"
    return f"the installed ADK cannot read one of its events, at {place}"
