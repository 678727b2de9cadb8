"""Adding and changing whole sessions.

A session has no row of its own: it is the runs that name it, and its state is folded from their
events. So a session that is made or updated between messages gets a small run that only changes
the state.
"""

import secrets
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ..records._calls import CallRow
from ..records._checkpoint import to_checkpoint
from ..records._errors import RunConflict, SessionBusy
from ..records._events import (
    AgentEnded,
    AgentStarted,
    Event,
    ModelMessage,
    Note,
    RunEnded,
    UserMessage,
)
from ..records._guests import inner_branch
from ..records._history import ROOT_PATH, History
from ..records._lifecycle import FINAL, RESUMABLE
from ..records._parts import Reasoning, Text
from ..records._rows import RunRow, SessionKey, with_events
from ..records._state import NO_CHANGE, Change, is_shared, is_stored
from ..stores._store import Query, Transaction
from ._effects import notice_after
from ._lookups import has_session, is_owned, recent_rows
from ._pasts import latest_checkpoint
from ._room import check_room

WholeRun: TypeAlias = tuple[RunRow, list[Event], list[CallRow]]


class ImportedSession(NamedTuple):
    """A conversation from elsewhere, checked and ready to be stored as finished runs."""

    key: SessionKey
    runs: list[WholeRun]
    shared: Mapping[str, Any]


class Entry(NamedTuple):
    """A guest's note that is added between runs: its data, and what other agents are shown."""

    author: str
    data: Any
    says: Sequence[Text | Reasoning] = ()


def as_one_session(runs: list[WholeRun]) -> list[WholeRun]:
    """Give finished runs a checkpoint, so that the session's next turn need not read them all."""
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


def add_entries(
    tx: Transaction, key: SessionKey, run_id: str, entries: Sequence[Entry], state: Change
) -> None:
    """Store a guest's notes and a change of the state between runs, unless `run_id` is stored.

    They usually get a finished run of their own. But no run may follow an unfinished one. So if the
    session ends in a guest's run that is at rest, they are added to that run.
    """
    if tx.run(run_id) is not None:
        return
    rows = recent_rows(tx, key)
    host = next((row for row in rows if row.status not in FINAL), None)
    if host is None:
        _add_state_run(tx, key, state, rows, run_id, _step_of(run_id, 0, entries))
        return
    is_at_rest = host.turn and host.status in RESUMABLE and not is_owned(tx, host)
    if not (is_at_rest and any(each.host == ROOT_PATH for each in tx.events(host.id))):
        raise SessionBusy(
            f"session {key.id!r} cannot be added to, as run {host.id} is unfinished: "
            "wait for it, or finish or abort it",
            run_id=host.id,
        )
    check_room(tx, key, state)
    events = _step_of(host.id, host.last_seq, entries, state)
    tx.put_run(with_events(host, events, time.time()))
    tx.add_events(host.id, events)
    tx.change_shared(key.app, key.user, state.only(is_shared))


def _step_of(
    run_id: str, number: int, entries: Sequence[Entry], state: Change = NO_CHANGE
) -> list[Event]:
    """Return the events of a step by "user" that hosts some notes, outside any agent's path."""
    if not (entries or state):
        return []
    path = f"1.{number}"
    events: list[Event] = [AgentStarted(run_id=run_id, author="user", path=path)]
    for entry in entries:
        fields: Any = {"run_id": run_id, "author": entry.author}
        fields["branch"] = inner_branch("", path, "")
        # A guest finds a run's notes by its messages, so the first has one even if it is silent.
        if entry.says or entry is entries[0]:
            events.append(ModelMessage(parts=tuple(entry.says), reply_to=number, **fields))
        events.append(Note(data=entry.data, is_history=True, **fields))
    change = state.only(is_stored).as_fields()
    return [*events, AgentEnded(run_id=run_id, author="user", path=path, **change)]


def _add_state_run(
    tx: Transaction,
    key: SessionKey,
    state: Change,
    recent: list[RunRow],
    run_id: str | None = None,
    first: Sequence[Event] = (),
) -> None:
    """Store a completed run whose last step, the user's, changes the state and says nothing."""
    check_room(tx, key, state)
    run_id, now = run_id or f"run_{secrets.token_hex(10)}", time.time()
    delta = state.only(is_stored).delta
    step = AgentEnded(run_id=run_id, author="user", path=ROOT_PATH, state_delta=delta)
    end = RunEnded(run_id=run_id, author="user", status="completed")
    turn = max((row.turn for row in recent), default=0) + 1
    row = RunRow(run_id, *key, "user", now, now, turn=turn, status="completed")
    row = row._replace(overtaken=(), checkpoint_in=latest_checkpoint(recent))
    row = row._replace(notice=notice_after(tx, recent))
    row = with_events(row, events := [*first, step, end], now)
    tx.put_run(row)
    tx.add_events(run_id, events)
    tx.change_shared(key.app, key.user, state.only(is_shared))
