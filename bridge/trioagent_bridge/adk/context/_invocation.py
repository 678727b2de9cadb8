"""This module builds the invocation context that ADK's code sees, and reads back what it changed.

Each use gets a fresh context with a copy of the state, so nothing that ADK's code does reaches the
run until it is applied. Only the objects under `temp:` keys are shared.
"""

import asyncio
import contextvars
import copy
from collections.abc import MutableMapping
from typing import Any

from google.adk.agents.base_agent import BaseAgent
from google.adk.agents.invocation_context import InvocationContext
from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.agents.run_config import RunConfig
from google.adk.events.event import Event
from google.adk.events.event_actions import EventActions

from trioagent import DurableContext, RunContext, StepContext, ToolContext

from .._content import ANY_MODEL, text_of
from .._private_api import get_agent_to_run
from .._refusals import Unsupported, check_context
from ..generators._streaming import declaring_stop_streaming
from ._forwarding import artifact_service_of
from ._sealed import credentials_in, seal_credentials, with_credentials
from ._services import Services
from ._session import keep_event, to_session, user_event
from ._stand_ins import Context, OneSession, take_node_events
from ._state import apply_delta, changed, remove_key, to_adk_state

_METADATA = "temp:adk-custom-metadata"
_FOR_CALLS = ("escalate", "render_ui_widgets", "skip_summarization", "transfer_to_agent")

# The loop that ADK's code was begun on, for the threads of its sync tools to find.
loop_of_adk = contextvars.ContextVar[asyncio.AbstractEventLoop | None](
    "trioagent.loop_of_adk", default=None
)


class Invocation:
    """The context for one use of an ADK tool, toolset, callback or node.

    `who` is what errors call that code. Make it and use it on the asyncio loop.
    """

    def __init__(
        self, ctx: RunContext, services: Services, who: str, *, is_hosted: bool = False
    ) -> None:
        loop_of_adk.set(asyncio.get_running_loop())
        self._who = who
        # Whether this use has had a sign-in, whose credentials are then kept encrypted.
        self.has_signed_in = False
        self._in_a_tree = services.agent is not None
        self._before = _session_state(ctx)
        self._metadata = ctx.state.get(_METADATA, {})
        origin = ANY_MODEL if self._in_a_tree else None
        self._session = to_session(ctx, _session_state(ctx), services.branches, origin)
        for key, value in credentials_in(self._session.events if is_hosted else ()).items():
            if key not in self._before:
                self.set_temporary(key, value)
        self._sessions = OneSession(
            lambda: to_session(ctx, _stored_state(ctx), services.branches, origin)
        )
        asked, plugins = user_event(ctx), services.plugins
        self.asked, self._ctx = asked, ctx
        # Our `stop_streaming` is declared only to the model of a converted agent. Inside a call or
        # a hosted step ADK makes the calls itself, and has no background tools.
        if self._in_a_tree and not (is_hosted or isinstance(ctx, DurableContext)):
            plugins = declaring_stop_streaming(plugins)
        self.adk = InvocationContext(
            invocation_id=ctx.run_id,
            # The agent is made without validation, because ADK accepts only identifiers as names.
            agent=services.agent or BaseAgent.model_construct(name=ctx.agent),
            branch=services.branches.get(ctx.agent),
            user_content=asked.content if asked else None,
            session=self._session,
            session_service=self._sessions,
            run_config=RunConfig(),
            plugin_manager=plugins,
            resumability_config=services.resumability if is_hosted else None,
            events_compaction_config=services.compaction,
            artifact_service=artifact_service_of(services),
            memory_service=services.memory_service,
            credential_service=services.credential_service,
            credential_by_key=dict(services.credentials),
        )
        self.readonly = ReadonlyContext(self.adk)
        if isinstance(ctx, ToolContext):
            take_node_events(self.adk, self._take)
            self.context = Context(
                self.adk, function_call_id=ctx.call_id, attempt_count=ctx.attempt
            )
        else:
            self.context = Context(self.adk)
        self.context.custom_metadata.update(copy.deepcopy(self._metadata))

    def event(self, **fields: Any) -> Event:
        """Return an event of the agent's, whose actions are those of this use."""
        adk = self.adk
        blank = Event(
            invocation_id=adk.invocation_id, author=self.context.agent_name, branch=adk.branch
        )
        return blank.model_copy(update={"actions": self.context.actions, **fields})

    def merge_actions(self, actions: EventActions) -> None:
        """Add an event's actions to those of this use."""
        ours = self.context.actions
        for field, value in actions if actions is not ours else ():
            if value and isinstance(value, dict) and getattr(ours, field) is not None:
                getattr(ours, field).update(value)
            elif value:
                setattr(ours, field, value)

    def set_temporary(self, key: str, value: object) -> None:
        """Put a value in the state for this use alone."""
        self._before[key] = self._session.state[key] = value

    def apply_actions(self, ctx: StepContext) -> None:
        """Carry out what was asked of the context, or raise `Unsupported` if it cannot be."""
        check_context(self.context, self._who)
        actions = self.context.actions
        if actions.render_ui_widgets and not isinstance(ctx, ToolContext):
            raise Unsupported(f"{self._who} rendered a widget outside a call: do it in a tool")
        if target := actions.transfer_to_agent:
            if self._in_a_tree:
                get_agent_to_run(self.adk, target)  # Raises where ADK forbids the transfer.
            ctx.transfer(target)
        if actions.escalate:
            ctx.end_loop()
        for name, version in actions.artifact_delta.items():
            ctx.note_artifact(name, version)
        self.write(ctx)
        if isinstance(ctx, ToolContext):
            if actions.skip_summarization:
                ctx.end_turn()
            for widget in actions.render_ui_widgets or ():
                ctx.emit({"ui_widget": widget})

    def write(self, ctx: StepContext) -> None:
        """Apply the changes to the state, but none of the other actions."""
        seal_credentials(ctx, self.delta(), has_signed_in=self.has_signed_in)
        try:
            self._write(ctx.state)
        except (TypeError, ValueError) as error:
            raise Unsupported(
                f"{self._who} ran, but the state's values have to be JSON: {error}"
            ) from error
        for event in self._sessions.compactions:
            keep_event(ctx, event)

    def reload(self, ctx: StepContext) -> None:
        """Read the state again, to see what others have changed since this use called `write`."""
        self._before = _session_state(ctx)
        self.context.actions.state_delta.clear()
        self._session.state.clear()
        self._session.state.update(_session_state(ctx))

    def check_unchanged(self) -> None:
        """Raise `Unsupported` if this use has changed the state or asked for an action.

        Call it after a use outside any call, because there is then no result to store a change
        with.
        """
        check_context(self.context, self._who)
        written: dict[str, Any] = {}
        apply_delta(self.delta(), written)
        # Tokens and other `temp:` values have served this use, and are made again for the next.
        if keys := [key for key in written if not key.startswith("temp:")]:
            raise Unsupported(
                f"{self._who} set {', '.join(keys)} in the state outside a call, but state is "
                "stored only with a result: set it in a tool, or in runner.start(state=...)"
            )
        if asked := [k for k in _FOR_CALLS if getattr(self.context.actions, k)]:
            raise Unsupported(f"{self._who} set {', '.join(asked)} outside a call: do it in a tool")

    def report(self, event: Event) -> None:
        """If this use is a call, show readers the text of an event from one of its nodes."""
        if isinstance(self._ctx, ToolContext) and (text := text_of(event.content)):
            self._ctx.emit(text)

    async def _take(self, event: Event) -> None:
        await self._sessions.append_event(self.adk.session, event)
        self.report(event)

    def delta(self) -> dict[str, Any]:
        """Return the changes that this use has made to the state."""
        delta = self.context.actions.state_delta
        return {**changed(self._before, self._session.state), **delta}

    def _write(self, state: MutableMapping[str, Any]) -> None:
        for key in self._before.keys() - self._session.state.keys():
            remove_key(key, state)
        apply_delta(self.delta(), state, is_noted=False)
        metadata = dict(self.context.custom_metadata)
        # ADK puts MCP's HTTP traffic here when it logs at DEBUG, and that is not kept.
        metadata.pop("http_debug_info", None)
        if metadata != self._metadata:
            state[_METADATA] = metadata


def _session_state(ctx: RunContext) -> dict[str, Any]:
    state = with_credentials(ctx, to_adk_state(ctx.state))
    state.pop(_METADATA, None)
    return state


def _stored_state(ctx: RunContext) -> dict[str, Any]:
    return {k: v for k, v in _session_state(ctx).items() if not k.startswith("temp:")}
