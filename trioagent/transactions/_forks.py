"""Copying the first runs of a session, to begin another with.

A fork shares nothing with its source, so that either can be deleted or rolled back. It is read in
one transaction and stored in another, like an import, so no writer waits for the reading.
"""

import secrets
from collections.abc import Mapping
from typing import Any

import attrs

from ..records._errors import RunConflict, RunNotFound, SessionBusy
from ..records._events import Session
from ..records._history import History
from ..records._lifecycle import FINAL
from ..records._rows import RunRow, SessionKey, in_order
from ..records._values import copy_json
from ..stores._store import Transaction
from ._effects import notice_after
from ._lookups import existing, session_rows
from ._sessions import ImportedSession, WholeRun, as_one_session


def read_fork(
    tx: Transaction, key: SessionKey, at: str | None
) -> tuple[list[WholeRun], dict[str, Any]]:
    """Return a session's runs up to `at`, or else all that are finished, and the shared keys."""
    whole = session_rows(tx, [key])[key]
    rows = [row for row in in_order(whole) if row.status in FINAL]
    if at is not None:
        _check_end(last := existing(tx, at), key)
        rows = [row for row in rows if row.turn <= last.turn]
    if not rows:
        raise RunNotFound(
            f"the session {key.id!r} of the user {key.user!r} has no finished run to fork at: "
            "check the id and the user, or let its first run end"
        )
    # Effects are not copied, or they could be undone twice. The model is told of them instead.
    rows[-1] = rows[-1]._replace(notice=notice_after(tx, whole, rows[-1]))
    ids = [row.id for row in rows]
    events, calls = tx.events_of(dict.fromkeys(ids)), tx.calls_of(ids)
    return [(row, events[row.id], calls[row.id]) for row in rows], tx.shared(key.app, key.user)


def to_fork(
    key: SessionKey, runs: list[WholeRun], shared: Mapping[str, Any], now: float
) -> tuple[ImportedSession, Session]:
    """Return copies of these runs as a session to be stored, and as it will then read."""
    copies = []
    for turn, (source, events, calls) in enumerate(runs, 1):
        row = _copy(source, key, turn, now)
        copies.append((row, [attrs.evolve(event, run_id=row.id) for event in events], calls))
    whole = tuple(event for _, events, _ in copies for event in events)
    state = copy_json(History(whole).latest_state()) | dict(shared)
    session = Session(id=key.id, app=key.app, user=key.user, events=whole, state=state)
    return ImportedSession(key, as_one_session(copies), shared={}), session


def _check_end(row: RunRow, key: SessionKey) -> None:
    """Raise unless a session's history can be cut at the end of this run."""
    if row.session != key:
        raise RunConflict(
            f"run {row.id} is not in the session {key.id!r} of the user {key.user!r}: "
            "name one of that session's runs",
            run_id=row.id,
        )
    if row.status not in FINAL:
        raise SessionBusy(
            f"session {key.id!r} cannot be forked at run {row.id}, which is unfinished: "
            "finish or abort it, or name an earlier run",
            run_id=row.id,
        )
    if not in_order([row]):
        why = "was rolled back" if row.turn else "ended before its turn"
        raise RunConflict(
            f"run {row.id} {why}, and is no part of its session's history: name another run",
            run_id=row.id,
        )


def _copy(source: RunRow, key: SessionKey, turn: int, now: float) -> RunRow:
    """Return the row of a new root run with the same outcome as `source`, and with no usage."""
    return RunRow(
        f"run_{secrets.token_hex(10)}",
        *key,
        agent=source.agent,
        created_at=source.created_at,
        updated_at=now,  # Otherwise a prune would delete a new fork of an old session.
        started_at=source.started_at,
        turn=turn,
        status=source.status,
        reason=source.reason,
        error=source.error,
        text=source.text,
        reasoning=source.reasoning,
        output=source.output,
        typed_by=source.typed_by,
        last_seq=source.last_seq,
        handler=source.handler,
        notice=source.notice,
    )
