"""Adding and changing whole sessions.

A session has no row of its own: it is the runs that name it, and its state is folded from their
events. So a session that is made or updated between messages gets a small run that only changes
the state.
"""

import secrets
import time
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from ..records._calls import CallRow
from ..records._checkpoint import to_checkpoint
from ..records._errors import RunConflict, SessionBusy
from ..records._events import AgentEnded, Event, RunEnded, UserMessage
from ..records._history import ROOT_PATH, History
from ..records._lifecycle import FINAL
from ..records._rows import RunRow, SessionKey, with_events
from ..records._state import Change, is_shared, is_stored
from ..stores._store import Query, Transaction
from ._effects import notice_after
from ._lookups import has_session, recent_rows
from ._pasts import latest_checkpoint
from ._room import check_room

WholeRun: TypeAlias = tuple[RunRow, list[Event], list[CallRow]]


class ImportedSession(NamedTuple):
    """A conversation from elsewhere, checked and ready to be stored as finished runs."""

    key: SessionKey
    runs: list[WholeRun]
    shared: Mapping[str, Any]


def as_one_session(runs: list[WholeRun]) -> list[WholeRun]:
    """Return finished runs with what lets the next turn read only the end of them."""
    rows = [row._replace(overtaken=()) for row, _, _ in runs]
    begun = [at for at, (_, events, _) in enumerate(runs) if isinstance(events[0], UserMessage)]
    for last in begun[-1:]:
        before = [event for _, events, _ in runs[:last] for event in events]
        if checkpoint := to_checkpoint(History(before), before):
            rows[last] = rows[last]._replace(checkpoint=checkpoint)
            rows[last + 1 :] = [r._replace(checkpoint_in=rows[last].id) for r in rows[last + 1 :]]
    return [(row, events, calls) for row, (_, events, calls) in zip(rows, runs, strict=True)]


def add_session(tx: Transaction, imported: ImportedSession) -> bool:
    """Store an imported session unless it exists, and return whether anything was new."""
    app, user, _ = imported.key
    if has_session(tx, imported.key):
        return False
    if taken := tx.ownerships(Query(ids=[row.id for row, _, _ in imported.runs])):
        raise RunConflict(
            f"the store has a run {taken[0].id} in another session: give the events another run_id",
            run_id=taken[0].id,
        )
    for row, events, calls in imported.runs:
        tx.put_run(row)
        tx.add_events(row.id, events)
        tx.put_calls(row.id, calls)
    present = tx.shared(app, user)
    missing = Change(imported.shared).only(lambda name: name not in present)
    tx.change_shared(app, user, missing)
    return bool(imported.runs or missing)


def create_session(tx: Transaction, key: SessionKey, state: Change) -> bool:
    """Store a session with only a state, unless it exists. Return whether it was stored."""
    if has_session(tx, key):
        return False
    _add_state_run(tx, key, state, [])
    return True


def update_session(tx: Transaction, key: SessionKey, state: Change) -> bool:
    """Change the state of a session whose runs are all final. Return whether it exists."""
    if not (rows := recent_rows(tx, key)):
        return False
    for row in rows:
        if row.status not in FINAL:
            raise SessionBusy(
                f"session {key.id!r} cannot be updated, as run {row.id} is unfinished: "
                "finish or abort it",
                run_id=row.id,
            )
    _add_state_run(tx, key, state, rows)
    return True


def _add_state_run(tx: Transaction, key: SessionKey, state: Change, recent: list[RunRow]) -> None:
    """Store a completed run whose one step, the user's, changes the state and says nothing."""
    check_room(tx, key, state)
    run_id, now = f"run_{secrets.token_hex(10)}", time.time()
    delta = state.only(is_stored).delta
    step = AgentEnded(run_id=run_id, author="user", path=ROOT_PATH, state_delta=delta)
    end = RunEnded(run_id=run_id, author="user", status="completed")
    turn = max((row.turn for row in recent), default=0) + 1
    row = RunRow(run_id, *key, "user", now, now, turn=turn, status="completed")
    row = row._replace(overtaken=(), checkpoint_in=latest_checkpoint(recent))
    row = row._replace(notice=notice_after(tx, recent))
    row = with_events(row, events := [step, end], now)
    tx.put_run(row)
    tx.add_events(run_id, events)
    tx.change_shared(key.app, key.user, state.only(is_shared))
