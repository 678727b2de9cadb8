"""This module keeps the artifacts of an `AgentTool`'s agent in its caller's session, as ADK does.

That agent runs in a session of its own, where no user or later turn would find them.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

from google.adk.agents.invocation_context import InvocationContext
from google.adk.artifacts.base_artifact_service import BaseArtifactService
from google.adk.events.event_actions import EventActions

from ._services import Services

# A nested run's tasks inherit this from the call that runs it, which sets it again on a resume.
_callers = contextvars.ContextVar[BaseArtifactService | None](
    "trioagent_bridge.callers_artifacts", default=None
)


def artifact_service_of(services: Services) -> BaseArtifactService | None:
    forwarded = _callers.get() if services.nested else None
    return services.artifact_service if forwarded is None else forwarded


@contextlib.contextmanager
def forwarding_artifacts(caller: InvocationContext, actions: EventActions) -> Iterator[None]:
    """Have the nested runs of this block use the caller's artifacts, and add to its `actions`."""
    service = caller.artifact_service
    token = _callers.set(None if service is None else _Forwarded(service, caller, actions))
    try:
        yield
    finally:
        _callers.reset(token)


class _Forwarded(BaseArtifactService):
    """A service that puts the caller's session in place of the one that it is asked about."""

    def __init__(
        self, service: BaseArtifactService, caller: InvocationContext, actions: EventActions
    ) -> None:
        self._service = service
        self._session: dict[str, Any] = {"session_id": caller.session.id}
        self._actions = actions

    async def save_artifact(self, **given: Any) -> int:
        version = await self._service.save_artifact(**given | self._session)
        self._actions.artifact_delta[given["filename"]] = version
        return version

    async def load_artifact(self, **given: Any) -> Any:
        return await self._service.load_artifact(**given | self._session)

    async def list_artifact_keys(self, **given: Any) -> Any:
        return await self._service.list_artifact_keys(**given | self._session)

    async def delete_artifact(self, **given: Any) -> None:
        await self._service.delete_artifact(**given | self._session)

    async def list_versions(self, **given: Any) -> Any:
        return await self._service.list_versions(**given | self._session)

    async def list_artifact_versions(self, **given: Any) -> Any:
        return await self._service.list_artifact_versions(**given | self._session)

    async def get_artifact_version(self, **given: Any) -> Any:
        return await self._service.get_artifact_version(**given | self._session)
