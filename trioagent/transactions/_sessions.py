"""Adding, changing and deleting whole sessions.

A session has no row of its own: it is the runs that name it, and its state is folded from their
events. So a session that is made or updated between messages gets a small run that only changes
the state.
"""

import secrets
import time
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ..records._calls import CallRow
from ..records._errors import RunConflict, SessionBusy
from ..records._events import AgentEnded, Event, RunEnded
from ..records._history import ROOT_PATH
from ..records._lifecycle import FINAL, inherited
from ..records._rows import RunRow, SessionKey, with_events
from ..records._state import Change, is_shared, is_stored
from ..stopping._reasons import Abort
from ..stores._store import Transaction
from ._lookups import descendants, existing, is_owned, session_rows
from ._room import check_room
from ._stops import request_stop

_ORPHANED = inherited(Abort("its parent's session was deleted"))


class ImportedSession(NamedTuple):
    """A conversation from elsewhere, checked and ready to be stored as finished runs."""

    key: SessionKey
    runs: list[tuple[RunRow, list[Event], list[CallRow]]]
    shared: Mapping[str, Any]


def delete_session(tx: Transaction, key: SessionKey) -> bool:
    """Delete a session's runs and those nested in them, and return whether it had any."""
    own = session_rows(tx, key)
    tree = {each.id: each for row in own for each in (row, *descendants(tx, row))}
    for row in tree.values():
        if hindrance := _hindrance(tx, row, tree):
            run_id, why = hindrance
            raise SessionBusy(
                f"session {key.id!r} cannot be deleted, as run {run_id} {why}", run_id=run_id
            )
    going = _whole_sessions(tx, key, tree.values())
    for row in tree.values():
        if row.id not in going and row.parent_id in going:
            request_stop(tx, existing(tx, row.id), _ORPHANED)
    for run_id in going:
        tx.delete_run(run_id)
    return bool(own)


def add_session(tx: Transaction, imported: ImportedSession) -> bool:
    """Store an imported session unless it exists, and return whether anything was new."""
    app, user, _ = imported.key
    if session_rows(tx, imported.key):
        return False
    for row, events, calls in imported.runs:
        if tx.run(row.id) is not None:
            raise RunConflict(
                f"the store has a run {row.id} in another session: give the events another run_id",
                run_id=row.id,
            )
        tx.put_run(row)
        tx.add_events(row.id, events)
        tx.put_calls(row.id, calls)
    present = tx.shared(app, user)
    missing = Change(imported.shared).only(lambda name: name not in present)
    tx.change_shared(app, user, missing)
    return bool(imported.runs or missing)


def create_session(tx: Transaction, key: SessionKey, state: Change) -> bool:
    """Store a session with only a state, unless it exists. Return whether it was stored."""
    if session_rows(tx, key):
        return False
    _add_state_run(tx, key, state, turn=1)
    return True


def update_session(tx: Transaction, key: SessionKey, state: Change) -> bool:
    """Change the state of a session whose runs are all final. Return whether it exists."""
    if not (rows := session_rows(tx, key)):
        return False
    for row in rows:
        if row.status not in FINAL:
            raise SessionBusy(
                f"session {key.id!r} cannot be updated, as run {row.id} is unfinished: "
                "finish or abort it",
                run_id=row.id,
            )
    _add_state_run(tx, key, state, turn=max(row.turn for row in rows) + 1)
    return True


def _add_state_run(tx: Transaction, key: SessionKey, state: Change, turn: int) -> None:
    """Store a completed run whose one step, the user's, changes the state and says nothing."""
    check_room(tx, key, state)
    run_id, now = f"run_{secrets.token_hex(10)}", time.time()
    delta = state.only(is_stored).delta
    step = AgentEnded(run_id=run_id, author="user", path=ROOT_PATH, state_delta=delta)
    end = RunEnded(run_id=run_id, author="user", status="completed")
    row = RunRow(run_id, *key, "user", now, now, turn=turn, status="completed")
    row = with_events(row, events := [step, end], now)
    tx.put_run(row)
    tx.add_events(run_id, events)
    tx.change_shared(key.app, key.user, state.only(is_shared))


def _hindrance(tx: Transaction, row: RunRow, tree: dict[str, RunRow]) -> tuple[str, str] | None:
    """Return the run that keeps `row` from being deleted, if one does, and why."""
    if is_owned(tx, row):
        return row.id, f"is {row.status}: wait for it, or stop it"
    if row.status == "stopping":
        return row.id, "has an Abort to finish: resume it, or let a worker recover it"
    # A resume of the parent would do the child's finished work again.
    parent = tx.run(row.parent_id) if row.parent_id and row.parent_id not in tree else None
    if parent is not None and parent.status not in FINAL:
        return parent.id, "is unfinished, and has a run nested there: finish or abort it"
    return None


def _whole_sessions(tx: Transaction, key: SessionKey, tree: Collection[RunRow]) -> set[str]:
    """Return the runs that go. A nested one goes only with its parent and all of its session.

    What is left of a session would not fold: a `Summary` counts the messages before it.
    """
    going = {row.id for row in tree}
    nested = {row.session: session_rows(tx, row.session) for row in tree if row.session != key}
    while staying := [
        other
        for other, rows in nested.items()
        if not all(row.id in going and row.parent_id in going for row in rows)
    ]:
        going -= {row.id for other in staying for row in nested.pop(other)}
    return going
