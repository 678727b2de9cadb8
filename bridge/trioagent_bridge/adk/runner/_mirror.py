"""This module keeps an app's own `InMemorySessionService` in step with our store.

An app makes its sessions in that service and reads their state from it, whichever runner it has. So
what the app has done there is copied to the store whenever the session is used, and the service is
given each event as it is yielded.
"""

import copy
import hashlib
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
from google.adk.events.event import Event
from google.adk.sessions.in_memory_session_service import InMemorySessionService
from google.adk.sessions.session import Session

from trioagent import MemoryStore, SessionBusy
from trioagent.runner._guest_sessions import SessionKey

from ..context._state import changed
from ._relay import Relays
from ._store import FoundSession, OpenStore


@attrs.define(eq=False, repr=False)
class _Seen:
    """What a service had of one session when it last agreed with the store.

    `state` has only the session's own keys.
    """

    session: weakref.ref[Session]
    store: object
    event_ids: set[str]
    state: dict[str, Any]


@attrs.frozen(eq=False, repr=False)
class _Shared:
    """What all the runners of one service have in common.

    `memory` is the store of those runners that were given none.
    """

    seen: dict[SessionKey, _Seen] = attrs.Factory(dict)
    # The `app:` keys by store and app, and the `user:` keys by user too, as the service had them
    # when it last agreed with that store. A turn of any session may have been the last to set them.
    seen_keys: dict[tuple[object, ...], dict[str, Any]] = attrs.Factory(dict)
    relays: Relays = attrs.Factory(Relays)
    memory: MemoryStore = attrs.Factory(MemoryStore)


_shared = weakref.WeakKeyDictionary[InMemorySessionService, _Shared]()


class ServiceMirror:
    """The link between one `InMemorySessionService` and the store.

    A session has the same key in both, unless a method is given another key as `stored_as`.
    """

    def __init__(self, service: InMemorySessionService) -> None:
        self.service = service
        shared = _shared.setdefault(service, _Shared())
        self._seen, self.relays, self.memory = shared.seen, shared.relays, shared.memory
        self._seen_keys = shared.seen_keys

    def keys(self, app: str, user: str | None) -> list[SessionKey]:
        """Return the sessions that the service has, or has had."""
        users = self.service.sessions.get(app, {})
        present = [SessionKey(app, name, id) for name, ids in users.items() for id in ids]
        found = dict.fromkeys([*self._seen, *present])
        return [key for key in found if key.app == app and user in (None, key.user)]

    def has(self, key: SessionKey) -> bool:
        return self._session(key) is not None

    async def settle(
        self, store: OpenStore, key: SessionKey, stored_as: SessionKey | None = None
    ) -> FoundSession | None:
        """Bring the service and the store to agree on a session, and return it."""
        ours, theirs = stored_as or key, self._session(key)
        seen = None if stored_as else self._seen.get(key)
        if seen is not None and (theirs is None or seen.session() is not theirs):
            await store.delete(ours)  # The app has deleted it, and may have made it anew.
            self._seen.pop(key, None)
            seen = None
        found = await store.read(ours)
        if found is None and seen is not None and seen.store is store.runner.store:
            await self.forget(key)  # It has been deleted in the store.
            return None
        copied = None
        # The app may append more while the store is written to, and that must not be overwritten.
        while theirs is not None and copied != len(theirs.events):
            copied = len(theirs.events)
            events, state = self._news(theirs, found, seen, store.runner.store)
            if events or state or found is None:
                # Two tasks may find the same events, and the id has them stored once.
                ids = repr([ours, *(event.id for event in events)]).encode()
                run_id = f"run_{hashlib.sha256(ids).hexdigest()[:20]}" if events else None
                try:
                    await store.add(ours, events, state, run_id=run_id)
                except SessionBusy:
                    return found  # They are copied once the run is over.
                found = await store.read(ours)
        if found is not None:
            theirs = self._overwrite(key, found.session)
            if stored_as is None:
                known = {event.id for event in theirs.events}
                self._seen[key] = _Seen(weakref.ref(theirs), store.runner.store, known, {})
                self._see(key, self._state(theirs))
        return found

    def follow(self, key: SessionKey, events: Sequence[Event], *, is_stored: bool) -> None:
        """Give the service the new events of a live invocation, and their changes to the state.

        `is_stored` says that the store has them under this key. If it does not, a later `settle`
        copies them there.
        """
        if (theirs := self._session(key)) is None:
            return
        seen, present = self._seen.get(key), {event.id for event in theirs.events}
        for event in [each for each in events if each.id not in present]:
            theirs.events.append(event.model_copy(deep=True))
            theirs.last_update_time = event.timestamp
            self._set_state(theirs, event.actions.state_delta)
            if seen is not None and is_stored:
                seen.event_ids.add(event.id)
                self._see(key, event.actions.state_delta)

    async def forget(self, key: SessionKey) -> None:
        self._seen.pop(key, None)
        await self.service.delete_session(app_name=key.app, user_id=key.user, session_id=key.id)

    def _news(
        self, theirs: Session, found: FoundSession | None, seen: _Seen | None, store: object
    ) -> tuple[list[Event], dict[str, Any]]:
        """Return the events and the changes of state that the app has made in the service."""
        whose = (store, theirs.app_name), (store, theirs.app_name, theirs.user_id)
        agreed = {k: v for each in whose for k, v in self._seen_keys.get(each, {}).items()}
        state = changed(agreed, self._state(theirs))
        if found is None:
            return list(theirs.events), state
        known = {event.id for event in found.session.events} | (seen.event_ids if seen else set())
        events = [event for event in theirs.events if event.id not in known]
        if seen is not None:
            return events, changed(found.session.state, changed(seen.state, state))
        # The app has made the session again after a restart, so what is stored is newer.
        set_since = {key for event in events for key in event.actions.state_delta}
        stored = found.session.state
        return events, {k: v for k, v in state.items() if k not in stored or k in set_since}

    def _see(self, key: SessionKey, state: Mapping[str, Any]) -> None:
        """Note that the service and the store agree on these keys."""
        seen = self._seen[key]
        places = {
            "app:": self._seen_keys.setdefault((seen.store, key.app), {}),
            "user:": self._seen_keys.setdefault((seen.store, key.app, key.user), {}),
            "": seen.state,
        }
        for name, value in state.items():
            places[next(filter(name.startswith, places))][name] = copy.deepcopy(value)

    def _overwrite(self, key: SessionKey, ours: Session) -> Session:
        sessions = self.service.sessions.setdefault(key.app, {}).setdefault(key.user, {})
        theirs = sessions.setdefault(key.id, Session(app_name=key.app, user_id=key.user, id=key.id))
        present = {event.id: event for event in theirs.events}
        theirs.events = [present.get(e.id) or e.model_copy(deep=True) for e in ours.events]
        theirs.last_update_time = ours.last_update_time
        self._set_state(theirs, ours.state)
        return theirs

    def _session(self, key: SessionKey) -> Session | None:
        return self.service.sessions.get(key.app, {}).get(key.user, {}).get(key.id)

    def _shared(self, session: Session) -> dict[str, dict[str, Any]]:
        app, service = session.app_name, self.service
        return {
            "app:": service.app_state.setdefault(app, {}),
            "user:": service.user_state.setdefault(app, {}).setdefault(session.user_id, {}),
        }

    def _state(self, session: Session) -> dict[str, Any]:
        shared = self._shared(session).items()
        return session.state | {prefix + k: v for prefix, keys in shared for k, v in keys.items()}

    def _set_state(self, session: Session, delta: Mapping[str, Any]) -> None:
        places = {**self._shared(session), "": session.state}
        for key, value in delta.items():
            prefix = next(each for each in places if key.startswith(each))
            places[prefix][key.removeprefix(prefix)] = copy.deepcopy(value)
