"""This module has `AdkRunner`, which checks what it is given and hands each request on."""

import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncGenerator
from functools import partial
from typing import Any

from google.adk.agents.base_agent import BaseAgent
from google.adk.agents.live_request_queue import LiveRequestQueue
from google.adk.agents.llm_agent import LlmAgent
from google.adk.agents.run_config import RunConfig
from google.adk.agents.sequential_agent import SequentialAgent
from google.adk.apps.app import App
from google.adk.artifacts.base_artifact_service import BaseArtifactService
from google.adk.auth.credential_service.base_credential_service import BaseCredentialService
from google.adk.events.event import Event
from google.adk.memory.base_memory_service import BaseMemoryService
from google.adk.plugins.base_plugin import BasePlugin
from google.adk.runners import Runner
from google.adk.sessions.base_session_service import BaseSessionService
from google.adk.sessions.in_memory_session_service import InMemorySessionService
from google.adk.sessions.session import Session
from google.adk.workflow import BaseNode, Workflow
from google.genai import types

from trioagent import Store
from trioagent.engine._guest import Hosting
from trioagent.runner._guest_sessions import SessionKey

from ...into_trio._lazy import LazyRunner
from ...into_trio._runner import AsyncioRunner
from .._from_adk import check_service
from .._running import THREADS_VARIABLE
from ..agents._conversion import step_for_whole_app
from ..context._live_runs import LIVE_MESSAGE
from ..context._services import Services
from ._agent import RunnerAgent
from ._answers import responses_in
from ._invocations import Request
from ._mirror import ServiceMirror
from ._relay import Relays
from ._sessions import StoreSessions
from ._store import StoreAccess

_FIXED = {"agent", "app", "app_name", "plugin_manager", "context_cache_config"}
_FIXED |= {"session_service", "artifact_service", "memory_service", "credential_service"}
_FIXED |= {"resumability_config"}


class AdkRunner(Runner):
    """A runner for ADK apps, whose invocations are stored, and can be stopped and resumed.

    It is a subclass of ADK's own runner. It takes that runner's arguments, and also the options of
    trioagent's `Runner`. `task.cancel(Detach())` leaves an invocation to be resumed by its id, in
    any process. `task.cancel(Abort())` seals it.

    Args:
        store: Where sessions and runs are kept: a store, the path of a SQLite file, or a URL. By
            default they are kept in memory. If the runner is used in a tool, they are by default in
            the store of that tool's run.
        session_service: An `InMemorySessionService`, which is kept in step with the store, or
            another `AdkRunner`'s `session_service`, whose store is then shared.
        threads: True gives each call of a sync tool a thread, so that a stop need not wait for the
            loop. By default sync tools run on the loop, as under ADK, unless
            `TRIOAGENT_ADK_THREADS` is 1.
    """

    _is_made = False

    def __init__(
        self,
        *,
        app: App | None = None,
        app_name: str | None = None,
        agent: BaseAgent | None = None,
        node: BaseNode | None = None,
        plugins: list[BasePlugin] | None = None,
        artifact_service: BaseArtifactService | None = None,
        session_service: BaseSessionService | None = None,
        memory_service: BaseMemoryService | None = None,
        credential_service: BaseCredentialService | None = None,
        plugin_close_timeout: float = 5.0,
        auto_create_session: bool = False,
        store: Store | str | os.PathLike[str] | None = None,
        threads: bool | None = None,
        **options: Any,
    ) -> None:
        given: dict[str, Any] = {
            "artifact_service": artifact_service,
            "memory_service": memory_service,
            "credential_service": credential_service,
        }
        super().__init__(
            app=app,
            app_name=app_name,
            agent=agent,
            node=node,
            plugins=plugins,
            session_service=InMemorySessionService(),
            plugin_close_timeout=plugin_close_timeout,
            auto_create_session=auto_create_session,
            **given,
        )
        if threads is not None or not os.environ.get(THREADS_VARIABLE, "").strip():
            given["threads"] = False if threads is None else threads
        services = Services(
            agent=self.agent,
            root=self.agent,
            plugins=self.plugin_manager,
            compaction=self.app.events_compaction_config,
            resumability=self.resumability_config,
            context_cache=self.context_cache_config,
            **{name: check_service(name, each) for name, each in given.items() if each is not None},
        )
        self._step, self._has_busy_policy = step_for_whole_app(services), "busy" in options
        # ADK keeps a limit of its own, which is `RunConfig.max_llm_calls`.
        options = {"max_model_calls": sys.maxsize, "app": self.app_name, **options}
        root = Hosting(self.agent.name, self._step, description=self.agent.description)
        self._sessions = _to_sessions(root, options, store, session_service)
        self.session_service = self._step.session_services[self.app_name] = self._sessions
        self._is_made = True

    def __setattr__(self, name: str, value: object) -> None:
        # ADK's runner reads these attributes for each invocation. Ours has copied them into its
        # step, so a new value would be ignored.
        if name in _FIXED and self._is_made and value is not getattr(self, name):
            raise AttributeError(
                f"an AdkRunner's {name} cannot be replaced: pass it when the runner is made"
            )
        super().__setattr__(name, value)

    @property
    def trioagent(self) -> AsyncioRunner:
        """The runner whose runs the invocations are. Use it to `get`, `stop`, `work` or `drain`."""
        return self._sessions.access.lazy

    def as_agent(self) -> BaseAgent:
        """Return an ADK agent that runs each turn on this runner, for ADK's evaluation to call."""
        return RunnerAgent(name=self.agent.name, description=self.agent.description, runner=self)

    async def run_async(
        self,
        *,
        user_id: str,
        session_id: str,
        invocation_id: str | None = None,
        new_message: types.Content | None = None,
        state_delta: dict[str, Any] | None = None,
        run_config: RunConfig | None = None,
        yield_user_message: bool = False,
        abort_signal: asyncio.Event | None = None,
    ) -> AsyncGenerator[Event, None]:
        """Run an invocation, or resume one from where it has got to, and yield its new events.

        If the task is cancelled, the invocation is stored before `CancelledError` goes on. Leaving
        the loop early detaches the invocation, unless its last answer has been yielded.
        """
        _check_request(new_message, invocation_id, run_config)
        events = self._invoke(
            user_id,
            session_id,
            invocation_id=invocation_id,
            abort_signal=abort_signal,
            message=new_message and types.Content(role="user", parts=new_message.parts),
            state_delta=state_delta,
            run_config=run_config,
            wants_user_message=yield_user_message,
        )
        async with contextlib.aclosing(events):
            async for event in events:
                yield event

    async def run_live(
        self,
        *,
        user_id: str | None = None,
        session_id: str | None = None,
        live_request_queue: LiveRequestQueue,
        run_config: RunConfig | None = None,
        session: Session | None = None,
    ) -> AsyncGenerator[Event, None]:
        """Run a live session, and yield its events.

        Everything but its audio and video is stored as it goes. Leaving the loop ends the session.
        After a Detach or a kill, the next live session goes on from the stored history.
        """
        if session is not None:
            user_id, session_id = session.user_id, session.id
        if user_id is None or session_id is None:
            raise ValueError("run_live needs a user_id and a session_id")
        if live_request_queue is None:
            raise ValueError("run_live needs a live_request_queue: pass a LiveRequestQueue()")
        events = self._invoke(
            user_id,
            session_id,
            message=LIVE_MESSAGE,
            requests=live_request_queue,
            run_config=run_config,
        )
        async with contextlib.aclosing(events):
            async for event in events:
                yield event

    async def close(self) -> None:
        """Hand over the live invocations, and close the store, the toolsets and the plugins."""
        async with contextlib.AsyncExitStack() as stack:  # A cancel must not leave either open.
            stack.push_async_callback(super().close)
            stack.push_async_callback(self._sessions.access.lazy.close)
            await self._sessions.relays.wait_for_leavers(None, is_moving_on=True)

    def _invoke(
        self,
        user_id: str,
        session_id: str,
        *,
        invocation_id: str | None = None,
        abort_signal: asyncio.Event | None = None,
        **fields: Any,
    ) -> AsyncGenerator[Event, None]:
        """Yield the events of a run whose `Caller` has these `fields`."""
        return Request(
            sessions=self._sessions,
            step=self._step,
            agent_name=self.agent.name,
            key=SessionKey(self.app_name, user_id, session_id),
            fields=fields,
            is_the_last=None if "requests" in fields else partial(_is_the_last, self.agent),
            invocation_id=invocation_id or None,
            abort_signal=abort_signal,
            makes_the_session=self.auto_create_session,
            has_busy_policy=self._has_busy_policy,
        ).events()


def _to_sessions(
    root: Hosting, options: dict[str, Any], store: Any, service: BaseSessionService | None
) -> StoreSessions:
    for_calls = AsyncioRunner(root, store=store, **options)
    if isinstance(service, StoreSessions):
        if store is not None:
            raise TypeError("another AdkRunner's session_service has its store: leave out store=")
        lazy = LazyRunner(root, store=service.access.lazy.store, **options)
        for_calls = AsyncioRunner(root, store=service.access.for_calls.store, **options)
        return StoreSessions(StoreAccess(lazy, for_calls), service.mirror, service.relays)
    if service is None and store is not None:
        lazy = LazyRunner(root, store=store, **options)
        return StoreSessions(StoreAccess(lazy, for_calls), None, Relays())
    service = InMemorySessionService() if service is None else service
    if type(service) is not InMemorySessionService:
        raise TypeError(
            f"an AdkRunner keeps sessions in its store, and cannot keep a {type(service).__name__} "
            "in step with that: copy the sessions with `trioagent import-adk` or import_adk, pass "
            "store= in place of session_service=, and use runner.session_service from then on"
        )
    mirror = ServiceMirror(service)
    lazy = LazyRunner(root, store=mirror.memory if store is None else store, **options)
    return StoreSessions(StoreAccess(lazy, for_calls), mirror, mirror.relays)


def _check_request(
    message: types.Content | None, invocation_id: str | None, config: RunConfig | None
) -> None:
    """Refuse what ADK would refuse only once a run had been stored, and what cannot be honoured."""
    if config is not None and config.support_cfc:
        raise ValueError(
            "RunConfig.support_cfc has the model's server make the calls, over a live connection "
            "that cannot be resumed: leave it off"
        )
    if message is None:
        if not invocation_id:
            raise ValueError("run_async needs a new_message, or the invocation_id to resume")
    elif not isinstance(message, types.Content):
        raise TypeError(f"new_message takes a types.Content, not {type(message).__name__}")
    elif not message.parts:
        raise ValueError("new_message has no parts: give it at least one")
    elif any(part.function_call for part in message.parts):
        raise ValueError("new_message has a function call, which only a model can make")
    elif responses_in(message) and any(part.text for part in message.parts):
        raise ValueError(
            "new_message has both function responses and text: send them one after the other"
        )


def _is_the_last(root: BaseNode, event: Event) -> bool:
    """Return whether an event is an answer or a question after which no other agent is to run."""
    if event.partial or event.author == "user" or not event.is_final_response():
        return False
    if event.long_running_tool_ids:
        return True
    if not (event.content or event.output is not None or event.error_code):
        return False
    if isinstance(root, Workflow):
        names = [step.partition("@")[0] for step in event.node_info.path.split("/")]
        edges = root.graph.edges if root.graph else ()
        return len(names) == 2 and not any(edge.from_node.name == names[1] for edge in edges)
    agent = root.find_agent(event.author) if isinstance(root, BaseAgent) else None
    if not isinstance(agent, LlmAgent):  # Only its own code knows what another agent does next.
        return False
    below: BaseAgent = agent
    while below is not root and (above := below.parent_agent) is not None:
        is_last_step = isinstance(above, SequentialAgent) and above.sub_agents[-1] is below
        is_a_transfer = (
            isinstance(above, LlmAgent) and getattr(below, "mode", None) != "single_turn"
        )
        if not (is_last_step or is_a_transfer):
            return False
        below = above
    return True
