"""This module has what ADK's code gets in place of its own context, session service and queue."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn, TypeVar

import attrs
from google.adk.agents.invocation_context import InvocationContext
from google.adk.artifacts.base_artifact_service import BaseArtifactService
from google.adk.auth.credential_service.base_credential_service import BaseCredentialService
from google.adk.events.event import Event
from google.adk.memory.base_memory_service import BaseMemoryService
from google.adk.sessions.base_session_service import BaseSessionService, GetSessionConfig
from google.adk.sessions.session import Session
from google.adk.tools.tool_context import ToolContext as AdkToolContext

from trioagent import Abort, current_stop_reason

from .._refusals import Unsupported
from ._session import recent_events

T = TypeVar("T")


class Context(AdkToolContext):
    """ADK's tool context, which also reports our Abort and explains a missing service."""

    @property
    def is_aborted(self) -> bool:
        # A Detach is not reported, because whatever a tool returned on hearing of it would be
        # stored as its result.
        return isinstance(current_stop_reason(), Abort) or super().is_aborted

    def _require_artifact_service(self) -> BaseArtifactService:
        return _require(self._invocation_context.artifact_service, "artifact_service")

    def _require_credential_service(self) -> BaseCredentialService:
        return _require(self._invocation_context.credential_service, "credential_service")

    def _require_memory_service(self, error_message: str) -> BaseMemoryService:
        return _require(self._invocation_context.memory_service, "memory_service")


class MissingService(Unsupported, ValueError):
    """The error for a service that `from_adk` was not given.

    It is a `ValueError`, as ADK's is, because tools catch that to do without the service.
    """


def _require(service: T | None, name: str) -> T:
    if service is None:
        raise MissingService(f"the tool has no {name}: pass one, as from_adk(part, {name}=...)")
    return service


class OneSession(BaseSessionService):
    """A session service that appends to the session it is handed, and stores no sessions.

    `stored` returns that session without the changes of the code that is running.
    """

    def __init__(self, stored: Callable[[], Session]) -> None:
        self._stored = stored
        self.compactions: list[Event] = []

    async def append_event(self, session: Session, event: Event) -> Event:
        if event.actions.compaction:
            self.compactions.append(event)
        return await super().append_event(session, event)

    async def get_session(
        self,
        *,
        app_name: str,
        user_id: str,
        session_id: str,
        config: GetSessionConfig | None = None,
    ) -> Session:
        ours = self._stored()
        if (app_name, user_id, session_id) != (ours.app_name, ours.user_id, ours.id):
            await self._refuse()
        ours.events[:] = recent_events(ours.events, config)
        return ours

    async def _refuse(self, **arguments: Any) -> NoReturn:
        raise Unsupported(
            "the tool used ADK's session service for more than to read its own session, and "
            "sessions are in trioagent's store: call runner.session(...)"
        )

    create_session = list_sessions = delete_session = get_user_state = _refuse


def take_node_events(
    invocation: InvocationContext, take: Callable[[Event], Awaitable[object]]
) -> None:
    """Give `take` the events that nodes and generator tools would queue for a runner."""
    queue: Any = _Queue(take)
    invocation._event_queue = queue


@attrs.frozen
class _Queue:
    """A stand-in for a runner's event queue, which hands over each event as it is put."""

    _take: Callable[[Event], Awaitable[object]]

    async def put(self, item: tuple[Event | None, asyncio.Event | None]) -> None:
        event, processed = item
        if event is not None:
            await self._take(event)
        if processed is not None:
            processed.set()
