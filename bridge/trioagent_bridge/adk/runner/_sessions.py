"""This module is an `AdkRunner`'s session service, whose sessions are those of our store."""

import uuid
from typing import Any

from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events.event import Event
from google.adk.sessions.base_session_service import (
    BaseSessionService,
    GetSessionConfig,
    ListSessionsResponse,
)
from google.adk.sessions.session import Session

from trioagent import Abort
from trioagent.runner._guest_sessions import SessionKey

from .._releases import append_events
from ..context._session import recent_events
from ._mirror import ServiceMirror
from ._nodes import node_around
from ._relay import Relays
from ._store import FoundSession, OpenStore, StoreAccess

UNFINISHED = ("queued", "running", "stopping", "detached", "failed", "waiting")


class StoreSessions(BaseSessionService):
    """A session service on our store.

    A runner that was given no store always has a `mirror`. If such a runner is used in a tool's
    call, its sessions are only in the mirror's service, so they last as long as they would under
    ADK.
    """

    def __init__(self, access: StoreAccess, mirror: ServiceMirror | None, relays: Relays) -> None:
        self.access, self.mirror, self.relays = access, mirror, relays

    async def create_session(
        self,
        *,
        app_name: str,
        user_id: str,
        state: dict[str, Any] | None = None,
        session_id: str | None = None,
    ) -> Session:
        if (node := await node_around()) is not None:
            chosen = (session_id or "").strip() or str(uuid.uuid4())
            earlier = await node.session_id(chosen)
            session_id = session_id or earlier or chosen
            names = {"app_name": app_name, "user_id": user_id, "session_id": session_id}
            if session_id == earlier and (made := await self.get_session(**names, config=None)):
                return made
        async with self.access.open() as store:
            return await self.create(store, app_name, user_id, state, session_id)

    async def create(
        self,
        store: OpenStore,
        app: str,
        user: str,
        state: dict[str, Any] | None,
        session_id: str | None,
    ) -> Session:
        if own := self._service_in_a_call(store):
            return await own.create_session(
                app_name=app, user_id=user, state=state, session_id=session_id
            )
        session_id = (session_id or "").strip()
        # A call that is made again is given the session that it has made before.
        run_id = store.call.next_id("a session", app, user, session_id) if store.call else None
        made_up = run_id.replace("run_", "session_") if run_id else str(uuid.uuid4())
        key = SessionKey(app, user, session_id or made_up)
        if self.mirror is not None:
            await self.mirror.settle(store, key)
        if not await store.add(key, [], state or {}, is_new=True, run_id=run_id):
            raise AlreadyExistsError(f"Session with id {key.id} already exists.")
        found = await self.find(store, key)
        assert found is not None
        return found.session

    async def get_session(
        self,
        *,
        app_name: str,
        user_id: str,
        session_id: str,
        config: GetSessionConfig | None = None,
    ) -> Session | None:
        async with self.access.open() as store:
            if own := self._service_in_a_call(store):
                return await own.get_session(
                    app_name=app_name, user_id=user_id, session_id=session_id, config=config
                )
            found = await self.find(store, SessionKey(app_name, user_id, session_id))
        if found is None:
            return None
        found.session.events = recent_events(found.session.events, config)
        return found.session

    async def list_sessions(
        self, *, app_name: str, user_id: str | None = None
    ) -> ListSessionsResponse:
        async with self.access.open() as store:
            if own := self._service_in_a_call(store):
                return await own.list_sessions(app_name=app_name, user_id=user_id)
            await self._settle_all(store, app_name, user_id)
            return ListSessionsResponse(sessions=await store.sessions(app_name, user_id))

    async def delete_session(self, *, app_name: str, user_id: str, session_id: str) -> None:
        key = SessionKey(app_name, user_id, session_id)
        await self.relays.wait_for_leavers(key, is_moving_on=True)
        async with self.access.open() as store:
            if not store.is_borrowed:
                await store.delete(key)
        if self.mirror is not None:
            await self.mirror.forget(key)

    async def get_user_state(self, *, app_name: str, user_id: str) -> dict[str, Any]:
        async with self.access.open() as store:
            if own := self._service_in_a_call(store):
                return await own.get_user_state(app_name=app_name, user_id=user_id)
            await self._settle_all(store, app_name, user_id)
            shared = await store.shared_state(app_name, user_id)
        return {k.removeprefix("user:"): v for k, v in shared.items() if k.startswith("user:")}

    async def append_event(self, session: Session, event: Event) -> Event:
        return (await self.append_events(session, [event]))[0]

    async def append_events(self, session: Session, events: list[Event]) -> list[Event]:
        """Store events from outside a run, all or none."""
        key = SessionKey(session.app_name, session.user_id, session.id)
        whole = [event for event in events if not event.partial]
        async with self.access.open() as store:
            if own := self._service_in_a_call(store):
                return await append_events(own, session, events)
            if whole:
                await self._add(store, key, whole)
        for event in whole:
            await super().append_event(session, event)
            session.last_update_time = event.timestamp
        return events

    async def find(self, store: OpenStore, key: SessionKey) -> FoundSession | None:
        """Return a session, once the invocations that have lost their callers are stored."""
        await self.relays.wait_for_leavers(key)
        return await (self.mirror.settle(store, key) if self.mirror else store.read(key))

    async def _add(self, store: OpenStore, key: SessionKey, events: list[Event]) -> None:
        await self.relays.wait_for_leavers(key, is_writing=True)
        if self.mirror is not None:
            await self.mirror.settle(store, key)
        if any(event.actions.rewind_before_invocation_id for event in events):
            newest = {"session": key.id, "user": key.user, "app": key.app, "newest_first": True}
            for run in await store.runner.runs(limit=1, **newest):  # type: ignore[arg-type]
                if run.status in UNFINISHED:
                    await store.runner.stop(run.id, Abort("its session was rewound"))
        delta = {k: v for event in events for k, v in event.actions.state_delta.items()}
        if not await store.add(key, events, delta, is_new=False):
            raise SessionNotFoundError(f"Session {key.id} not found.")
        if self.mirror is not None:
            await self.mirror.settle(store, key)

    async def _settle_all(self, store: OpenStore, app: str, user: str | None) -> None:
        for key in self.mirror.keys(app, user) if self.mirror else ():
            await self.find(store, key)

    def _service_in_a_call(self, store: OpenStore) -> BaseSessionService | None:
        return self.mirror.service if self.mirror and store.is_borrowed else None
