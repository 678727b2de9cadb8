"""This module has `import_adk`, which copies each session and reports what was lost."""

import collections
import os
import secrets

import attrs
import trio
from google.adk.sessions.base_session_service import BaseSessionService

from trioagent import (
    RunConflict,
    Runner,
    Session,
    SQLiteStore,
    Store,
    StoreError,
)

from ._events import to_session
from ._opening import open_source
from ._parts import without_credentials
from ._source import Source, why_unreadable


@attrs.frozen(kw_only=True)
class ImportReport:
    """What `import_adk` has copied, and what it has left out.

    Attributes:
        sessions: How many sessions were stored.
        runs: How many runs those sessions have.
        skipped: How many sessions were not stored.
        notes: Lines for the user, which say why sessions were skipped, and what could not be
            copied.
    """

    sessions: int
    runs: int
    skipped: int
    notes: tuple[str, ...]


async def import_adk(
    source: BaseSessionService | str | os.PathLike[str],
    store: Store | str | os.PathLike[str],
    *,
    app: str | None = None,
) -> ImportReport:
    """Copy ADK's sessions into a store.

    The source is never changed, and nothing in the store is overwritten. Each session is one
    transaction, so after a cancel a second call copies the rest.

    Args:
        source: A SQLite file, a session service, or a URI as `adk web --session_service_uri` takes
            it. A service is called on the bridge's loop, and is left open.
        store: The store to copy to, or its path or URL.
        app: The one app whose sessions are copied. It is needed for any source but a file.
    """
    runner = Runner(None, store=store)
    target = runner.store.path if isinstance(runner.store, SQLiteStore) else None
    async with open_source(source, app, target) as reader:
        _check_app(reader, app)
        async with runner:
            return await _copy(reader, runner, app)


def _check_app(source: Source, app: str | None) -> None:
    apps = sorted({key.app for key in source.sessions} | {name for name, _ in source.users})
    if app is not None and app not in apps:
        choice = f"choose from {', '.join(map(repr, apps))}" if apps else "check both names"
        raise StoreError(f"{source.name} has no sessions of the app {app!r}: {choice}")


async def _copy(source: Source, runner: Runner, app: str | None) -> ImportReport:
    sessions = runs = skipped = 0
    failures: list[str] = []
    losses = collections.Counter[str]()
    keys = [key for key in source.sessions if app in (None, key.app)]
    for key in keys:
        try:
            session, lost = await trio.to_thread.run_sync(to_session, key, *await source.read(key))
            is_new = await runner.import_session(session)
        except (TypeError, ValueError, RunConflict) as error:
            skipped += 1
            name = f"session {key.id!r} of the user {key.user!r} in {key.app!r}"
            failures.append(f"Skipped {name}: {why_unreadable(error)}")
            continue
        count = len(await runner.runs(session=key.id, user=key.user, app=key.app, limit=None))
        if is_new and count:
            sessions, runs = sessions + 1, runs + count
            losses.update(lost)
        else:
            skipped += 1
            losses[f"Skipped, as {'already in the store' if count else 'empty'}"] += 1

    # A user's `user:` keys are copied even if that user has no session left.
    for name, user in sorted(source.users - {(key.app, key.user) for key in keys}):
        if app in (None, name):
            try:
                state = without_credentials(await source.shared(name, user), set())
                unused = secrets.token_hex(10)
                await runner.import_session(
                    Session(id=unused, app=name, user=user, events=(), state=state)
                )
            except (TypeError, ValueError) as error:
                failures.append(f"Skipped the state of the user {user!r} in {name!r}: {error}")

    notes = [f"{what} ({n} session{'s' * (n != 1)})" for what, n in sorted(losses.items())]
    return ImportReport(sessions=sessions, runs=runs, skipped=skipped, notes=(*failures, *notes))
