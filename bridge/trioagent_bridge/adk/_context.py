"""The invocation that an ADK part sees: made afresh from our context, and read back afterwards."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NoReturn, TypeVar

import attrs
from google.adk.agents.base_agent import BaseAgent
from google.adk.agents.invocation_context import InvocationContext
from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.agents.run_config import RunConfig
from google.adk.artifacts.base_artifact_service import BaseArtifactService
from google.adk.auth.auth_credential import AuthCredential
from google.adk.auth.credential_service.base_credential_service import BaseCredentialService
from google.adk.events.event import Event
from google.adk.memory.base_memory_service import BaseMemoryService
from google.adk.sessions.base_session_service import BaseSessionService
from google.adk.tools.tool_context import ToolContext as AdkToolContext

from trioagent import Abort, RunContext, ToolContext, current_stop_reason

from ._refusals import Unsupported, check_context
from ._session import to_session, user_content
from ._state import apply_delta, changed, to_adk_state

T = TypeVar("T")

_METADATA = "temp:adk-custom-metadata"


@attrs.frozen(kw_only=True, repr=False)
class Services:
    """What an ADK runner would supply. `credentials` are those of the tool's toolset, by key."""

    artifact_service: BaseArtifactService | None = None
    memory_service: BaseMemoryService | None = None
    credential_service: BaseCredentialService | None = None
    credentials: Mapping[str, AuthCredential] = attrs.field(factory=dict)


class Invocation:
    """One use of an ADK part, which `who` names in errors. Make and use it on the loop."""

    def __init__(self, ctx: RunContext, services: Services, who: str) -> None:
        self._who = who
        self._before = to_adk_state(ctx.state)
        self._metadata = self._before.pop(_METADATA, {})
        self._session = to_session(ctx, copy.deepcopy(self._before))
        invocation = InvocationContext(
            invocation_id=ctx.run_id,
            # Unchecked, as ADK takes only identifiers for names.
            agent=BaseAgent.model_construct(name=ctx.agent),
            user_content=user_content(ctx),
            session=self._session,
            session_service=_OneSession(),
            run_config=RunConfig(),
            artifact_service=services.artifact_service,
            memory_service=services.memory_service,
            credential_service=services.credential_service,
            credential_by_key=dict(services.credentials),
        )
        self.readonly = ReadonlyContext(invocation)
        if isinstance(ctx, ToolContext):
            nodes: Any = _NodeEvents(invocation, ctx.emit)
            invocation._event_queue = nodes
            self.context = _Context(
                invocation, function_call_id=ctx.call_id, attempt_count=ctx.attempt
            )
        else:
            self.context = _Context(invocation)
        self.context.custom_metadata.update(copy.deepcopy(self._metadata))

    def lend(self, key: str, value: object) -> None:
        """Put a value in the state for this use alone."""
        self._before[key], self._session.state[key] = copy.deepcopy(value), value

    def settle(self, ctx: ToolContext) -> None:
        """Carry out what a call asked of its context, or raise `Unsupported` and do none of it."""
        check_context(self.context, self._who)
        self._write(ctx.state)
        for widget in self.context.actions.render_ui_widgets or ():
            ctx.emit({"ui_widget": widget})

    def check_unchanged(self) -> None:
        """Raise `Unsupported` if a use outside a call, where nothing is stored, asked for more."""
        check_context(self.context, self._who)
        written: dict[str, Any] = {}
        apply_delta(self._delta(), written)
        # Tokens and other `temp:` values have served this use, and are made again for the next.
        if keys := [key for key in written if not key.startswith("temp:")]:
            raise Unsupported(
                f"{self._who} set {', '.join(keys)} in the state outside a call, but state is "
                "stored only with a result: set it in a tool, or in runner.start(state=...)"
            )
        if self.context.actions.render_ui_widgets:
            raise Unsupported(f"{self._who} rendered a widget outside a call: do it in a tool")

    def _delta(self) -> dict[str, Any]:
        delta = self.context.actions.state_delta
        return {**changed(self._before, self._session.state), **delta}

    def _write(self, state: MutableMapping[str, Any]) -> None:
        for key in self._before.keys() - self._session.state.keys():
            state.pop(key, None)
        apply_delta(self._delta(), state)
        metadata = dict(self.context.custom_metadata)
        metadata.pop("http_debug_info", None)  # MCP's traffic, where ADK logs at DEBUG.
        if metadata != self._metadata:
            state[_METADATA] = metadata


class _Context(AdkToolContext):
    @property
    def is_aborted(self) -> bool:
        # Not for a Detach: what a tool returned on hearing it would be stored as its result.
        return isinstance(current_stop_reason(), Abort) or super().is_aborted

    def _require_artifact_service(self) -> BaseArtifactService:
        return _require(self._invocation_context.artifact_service, "artifact_service")

    def _require_credential_service(self) -> BaseCredentialService:
        return _require(self._invocation_context.credential_service, "credential_service")

    def _require_memory_service(self, error_message: str) -> BaseMemoryService:
        return _require(self._invocation_context.memory_service, "memory_service")


class MissingService(Unsupported, ValueError):
    """A `ValueError`, since tools catch that of ADK to do without the service."""


def _require(service: T | None, name: str) -> T:
    if service is None:
        raise MissingService(f"the tool has no {name}: pass one, as from_adk(part, {name}=...)")
    return service


class _OneSession(BaseSessionService):
    """Appends to the session that it is handed, and keeps none."""

    async def _refuse(self, **arguments: Any) -> NoReturn:
        raise Unsupported(
            "the tool used ADK's session service, and sessions are in trioagent's store: "
            "read tool_context.session, or call runner.session(...)"
        )

    create_session = get_session = list_sessions = delete_session = get_user_state = _refuse


@attrs.frozen
class _NodeEvents:
    """Stands for the queue by which nodes and generator tools give their events to a runner."""

    _invocation: InvocationContext
    _emit: Callable[[object], None]

    async def put(self, item: tuple[Event | None, Any]) -> None:
        event, processed = item
        if event is not None:
            await self._invocation.session_service.append_event(self._invocation.session, event)
            parts = event.content.parts if event.content else None
            if text := "".join(part.text for part in parts or () if part.text and not part.thought):
                self._emit(text)
        if processed is not None:
            processed.set()
