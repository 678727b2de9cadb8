"""This module reads sessions through the methods that every `BaseSessionService` has."""

from typing import Any

from google.adk.events.event import Event
from google.adk.sessions.base_session_service import BaseSessionService
from google.adk.sessions.session import Session

from trioagent import StoreError

from ...into_asyncio._crossing import call_asyncio
from ._source import SessionKey, describe


class ServiceSource:
    """The sessions of one app in a service. It only lists and gets. Call `open` first."""

    def __init__(self, service: BaseSessionService) -> None:
        self._service = service
        self.name = f"the {type(service).__name__}"
        self.sessions: list[SessionKey] = []
        # A service cannot list its users, so a user's keys come only with that user's sessions.
        self.users: set[tuple[str, str]] = set()

    async def open(self, app: str) -> None:
        async def list_sessions() -> list[SessionKey]:
            listed = await self._service.list_sessions(app_name=app, user_id=None)
            return [SessionKey(app, each.user_id, each.id) for each in listed.sessions]

        try:
            self.sessions = await call_asyncio(list_sessions)
        except Exception as error:
            raise StoreError(
                f"{self.name} cannot list the sessions of {app!r} ({describe(error)}): check that "
                "it can be reached, and that its list_sessions takes user_id=None for all users"
            ) from None

    async def read(self, key: SessionKey) -> tuple[list[Event], dict[str, Any]]:
        async def get_session() -> Session | None:
            return await self._service.get_session(
                app_name=key.app, user_id=key.user, session_id=key.id
            )

        try:
            session = await call_asyncio(get_session)
        except Exception as error:
            raise ValueError(describe(error)) from None
        if session is None:
            raise ValueError("the service lists it, but no longer has it")
        state = {k: v for k, v in session.state.items() if not k.startswith("temp:")}
        return session.events, state

    async def shared(self, app: str, user: str) -> dict[str, Any]:
        return {}
