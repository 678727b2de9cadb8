"""What a guest's own session service needs of the store, beyond a runner's public methods.

Such a service names the app in each request, and stores events of its own between runs. The bridge
is the one user of this module, which is not public.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from ..engine._child_runs import ChildRuns
from ..records._conversation import Messages
from ..records._events import Event, UserMessage
from ..records._history import History
from ..records._limits import MAX_MESSAGE_SIZE
from ..records._parts import UserPart
from ..records._rows import SessionKey
from ..records._values import to_json_value, to_name, to_text
from ..stores._store import Query, Transaction
from ..tools._context import to_change
from ..transactions._lookups import has_session
from ..transactions._reads import read_session, read_states
from ..transactions._sessions import Entry, add_entries
from ._nesting import find_parent
from ._runner import Runner, _delete, _write

__all__ = ["Entry", "SessionKey"]


class StoredSession(NamedTuple):
    """A session that exists, with the conversation that its next run would be given."""

    events: Sequence[Event]
    messages: Messages
    state: dict[str, Any]


@attrs.frozen(eq=False, repr=False)
class EnclosingCall:
    """The tool call that a runner is used under."""

    _children: ChildRuns

    def next_id(self, *names: str | None, parts: Sequence[UserPart] = ()) -> str:
        """Return a new id, which each attempt at the call gets again for the same arguments."""
        message = UserMessage(run_id="", author="user", parts=tuple(parts))
        return self._children.next_id(message, *names)


async def enclosing_call() -> EnclosingCall | None:
    parent = find_parent()
    return None if parent is None else EnclosingCall(parent.children)


async def read(runner: Runner, key: SessionKey) -> StoredSession | None:
    key = _checked(key)
    session = await runner._keeper().read(lambda tx: read_session(tx, key))
    if not session.events:
        return None
    return StoredSession(session.events, History(session.events).main.messages, {**session.state})


async def list_states(
    runner: Runner, app: str, user: str | None
) -> list[tuple[SessionKey, dict[str, Any], float]]:
    """Return an app's sessions, or a user's, each with its state and when it last changed."""
    query = Query(app=to_name(app, "app_name"), user=user, roots=True, newest_of_session=True)

    def job(tx: Transaction) -> list[tuple[SessionKey, dict[str, Any], float]]:
        rows = list(tx.runs(query))
        sessions_of: dict[str, list[str]] = {}
        for row in rows:
            sessions_of.setdefault(row.user, []).append(row.session_id)
        states = {name: read_states(tx, app, name, ids) for name, ids in sessions_of.items()}
        return [(row.session, states[row.user][row.session_id], row.updated_at) for row in rows]

    return await runner._keeper().read(job)


async def shared_state(runner: Runner, app: str, user: str) -> dict[str, Any]:
    app, user = to_name(app, "app_name"), to_name(user, "user_id")
    return await runner._keeper().read(lambda tx: dict(tx.shared(app, user)))


async def add(
    runner: Runner,
    key: SessionKey,
    run_id: str,
    entries: Sequence[Entry],
    state: Mapping[str, Any],
    *,
    is_new: bool | None,
) -> bool:
    """Store notes and a change of the state under `run_id`, unless they are stored already.

    `is_new` says whether the session must be new or must exist, and None allows either. If it does
    not hold, this does nothing and returns False.
    """
    key, change = _checked(key), to_change(state, "state")
    entries = [
        Entry(
            to_text(entry.author),
            to_json_value(entry.data, "an event", 2 * MAX_MESSAGE_SIZE),
            [type(part)(to_text(part.text)) for part in entry.says],
        )
        for entry in entries
    ]

    def job(tx: Transaction) -> bool:
        if is_new == has_session(tx, key) and tx.run(run_id) is None:
            return False
        add_entries(tx, key, run_id, entries, change)
        return True

    return await _write(runner._keeper(), job)


async def delete(runner: Runner, key: SessionKey) -> None:
    await _delete(runner._keeper(), _checked(key))


def _checked(key: SessionKey) -> SessionKey:
    return SessionKey(*map(to_name, key, ("app_name", "user_id", "session_id")))
