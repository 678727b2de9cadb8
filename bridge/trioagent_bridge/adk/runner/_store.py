"""This module reads and writes ADK's sessions in our store, from wherever an `AdkRunner` is used.

In a tool call it goes through a runner that is entered under that call. Runs that begin there are
then the call's children, which stop with it and are found again when it is resumed.
"""

import asyncio
import contextlib
import functools
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

import attrs
from google.adk.events.event import Event
from google.adk.sessions.session import Session

from trioagent import RunnerClosed, current_stop_reason
from trioagent.engine._guest import notes_of
from trioagent.runner import _guest_sessions as core
from trioagent.runner._guest_sessions import EnclosingCall, Entry, SessionKey

from ...into_asyncio._crossing import Crossing, current_crossing
from ...into_trio._lazy import LazyRunner, is_their_trio_run
from ...into_trio._runner import AsyncioRunner, call_on_trio, unentered_copy
from ...into_trio._tasks import TrioSide
from .._content import ANY_MODEL
from ..context._notes import event_to_json, protected
from ..context._session import events_kept_in, to_events
from ..context._state import apply_delta, is_credential, to_adk_state
from ..models._reply import pieces_of


class FoundSession:
    """A session of the store. `stored` are our own events of it."""

    def __init__(self, key: SessionKey, read: core.StoredSession) -> None:
        self._key, self._read, self.stored = key, read, read.events

    @functools.cached_property
    def session(self) -> Session:
        """The session in ADK's terms, which take time to make."""
        key, state, messages = self._key, self._read.state, self._read.messages
        kept = events_kept_in(state, key.id)
        session = _to_session(key, state, self.stored[-1].timestamp or 0.0)
        session.events = to_events(messages, notes_of(messages), kept, {}, ANY_MODEL)
        return session


@attrs.frozen(eq=False, repr=False)
class OpenStore:
    """The store as one piece of code reaches it. `call` is the tool call around that code."""

    runner: AsyncioRunner
    call: EnclosingCall | None
    # Whether it is that call's store, because the `AdkRunner` was given none.
    is_borrowed: bool = False

    async def read(self, key: SessionKey) -> FoundSession | None:
        stored = await call_on_trio(self.runner, lambda r: core.read(r, key))
        return None if stored is None else FoundSession(key, stored)

    async def sessions(self, app: str, user: str | None) -> list[Session]:
        found = await call_on_trio(self.runner, lambda r: core.list_states(r, app, user))
        return [_to_session(*each) for each in sorted(found, key=lambda each: each[2])]

    async def shared_state(self, app: str, user: str) -> dict[str, Any]:
        return await call_on_trio(self.runner, lambda r: core.shared_state(r, app, user))

    async def add(
        self,
        key: SessionKey,
        events: Sequence[Event],
        state: Mapping[str, Any],
        *,
        is_new: bool | None = None,
        run_id: str | None = None,
    ) -> bool:
        """Store events and state between runs, and return whether that was done.

        If `is_new` is True the session must not exist yet, and if it is False it must exist.
        """
        add = functools.partial(
            core.add,
            key=key,
            run_id=run_id or new_run_id(),
            entries=[_to_entry(event) for event in events],
            state=storable(state),
            is_new=is_new,
        )
        return await call_on_trio(self.runner, add)

    async def delete(self, key: SessionKey) -> None:
        await call_on_trio(self.runner, lambda r: core.delete(r, key))


@attrs.frozen(eq=False, repr=False)
class StoreAccess:
    """The ways to one `AdkRunner`'s store.

    `for_calls` has the store as it was given, if one was, and is copied for each use in a call.
    """

    lazy: LazyRunner
    for_calls: AsyncioRunner

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[OpenStore]:
        if (crossing := live_crossing()) is None or (call := await call_around()) is None:
            yield OpenStore(self.lazy, None)
            return
        is_borrowed = self.for_calls.store is None
        # A store object serves one Trio run, so a call in another cannot share the open one.
        shares = is_their_trio_run(crossing.loop) and not is_borrowed
        async with unentered_copy(self.lazy if shares else self.for_calls) as runner:
            yield OpenStore(runner, call, is_borrowed)


def live_crossing() -> Crossing | None:
    """Return the crossing that the running code was called by, unless that is over."""
    crossing = current_crossing.get()
    if crossing is None or crossing.nursery is None:
        return None
    return crossing if crossing.loop.raw is asyncio.get_running_loop() else None


async def call_around() -> EnclosingCall | None:
    """Return the tool call that the running code is a part of."""
    task = asyncio.current_task()
    try:
        call = await TrioSide().call(core.enclosing_call)
    except (asyncio.CancelledError, RunnerClosed):
        # The crossing may end at any time under a task that its code has left behind.
        if live_crossing() or current_stop_reason() or (task and task.cancelling()):
            raise
        return None
    return call if live_crossing() else None


def new_run_id() -> str:
    return f"run_{secrets.token_hex(10)}"


def storable(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the part of ADK's state that is stored, which has no credentials."""
    ours: dict[str, Any] = {}
    apply_delta({k: v for k, v in state.items() if not k.startswith("temp:")}, ours)
    return {key: value for key, value in ours.items() if not key.startswith("temp:")}


def _to_session(key: SessionKey, state: Mapping[str, Any], changed_at: float) -> Session:
    return Session(
        app_name=key.app,
        user_id=key.user,
        id=key.id,
        state=to_adk_state(state),
        last_update_time=changed_at,
    )


def _to_entry(event: Event) -> Entry:
    secret_keys = [k for k, v in event.actions.state_delta.items() if is_credential(k, v)]
    data = protected({"event": event_to_json(event), "unit": ""}, secret_keys)
    says = [] if event.author == "user" else list(pieces_of(event))
    return Entry(event.author or "user", data, says)
