"""This module has the three ways in which ADK does the work of a pass.

A whole app is run by ADK's own `Runner`. An agent inside a converted tree, or a tool that runs
nodes, is run directly, because the hooks of that tree do what a runner would.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

import attrs
from google.adk.agents.base_agent import BaseAgent
from google.adk.agents.invocation_context import InvocationContext
from google.adk.agents.live_request_queue import LiveRequestQueue
from google.adk.agents.run_config import RunConfig
from google.adk.apps.app import App
from google.adk.events.event import Event
from google.adk.runners import Runner
from google.adk.sessions.session import Session
from google.adk.tools.base_tool import BaseTool
from google.genai import types

from .._private_api import NodeInterruptedError, use_sync_callable_runner
from .._running import SyncRunner
from ..context._invocation import Invocation
from ..context._plugins import show_to_plugins
from ..context._stand_ins import take_node_events
from ._calls import PassPlugins, has_own_runner
from ._messages import whole_message
from ._recorder import Recorder


@attrs.define(kw_only=True, eq=False, repr=False)
class Caller:
    """The code that has called an `AdkRunner`: what it has passed, and how it is given events."""

    # The message that begins its run, or the one that answers that run's questions.
    message: types.Content | None = None
    responses: types.Content | None = None
    state_delta: dict[str, Any] | None = None
    run_config: RunConfig | None = None
    wants_user_message: bool = False
    # For a live session, the queue that it speaks through.
    requests: LiveRequestQueue | None = None
    # This hands an event to the caller. It raises `CallerLeft` if the caller wants no more.
    take: Callable[[Event], Awaitable[None]]
    # The id that ADK's code is to know the session by, and that session once a pass has begun.
    session_id: str | None = None
    session: Session | None = None
    # The error of ADK's own that has failed the run, or with which it has turned an answer down.
    error: Exception | None = None


class CallerLeft(Exception):
    """The caller has had its answer and wants no more events, so the pass ends where it is."""


class PassRunner(Runner):
    """ADK's runner for one pass, whose new invocation has the id that it is given."""

    invocation_id: str

    def _new_invocation_context(self, session: Any, **options: Any) -> InvocationContext:
        options["invocation_id"] = options.get("invocation_id") or self.invocation_id
        return super()._new_invocation_context(session, **options)

    @classmethod
    def of(cls, app: App, recorder: Recorder, invocation: Invocation) -> "PassRunner":
        adk, host = invocation.adk, recorder.guest.host
        runner = cls(
            app=app,
            app_name=adk.app_name,
            session_service=recorder.sessions,
            artifact_service=adk.artifact_service,
            memory_service=adk.memory_service,
            credential_service=adk.credential_service,
        )
        runner.plugin_manager = PassPlugins(adk.plugin_manager)
        # ADK knows finished nodes by their invocation, so each step of a run needs its own.
        runner.invocation_id = adk.invocation_id + ("" if host == "0" else f".{host}")
        return runner


async def run_app(
    app: App,
    invocation: Invocation,
    caller: Caller | None,
    run_config: RunConfig,
    state_delta: dict[str, Any] | None,
    recorder: Recorder,
    responses: types.Content | None,
) -> None:
    runner, session = PassRunner.of(app, recorder, invocation), recorder.session
    message, is_in_the_session = _first_message(runner, recorder, invocation)
    if responses is None and caller is not None and caller.message is not None:
        message = caller.message
    recorder.shows_replies = caller is None
    if caller is not None:
        caller.session, session.id = session, caller.session_id or session.id
    events = runner.run_async(
        user_id=session.user_id,
        session_id=session.id,
        run_config=run_config,
        state_delta=state_delta,
        yield_user_message=bool(caller and caller.wants_user_message),
        new_message=responses or message,
        invocation_id=runner.invocation_id if is_in_the_session else None,
    )
    with contextlib.ExitStack() as stack:
        # No stop waits for a thread of ADK's own pool, so what ran there would be run again.
        if (config := run_config.tool_thread_pool_config) is not None:
            recorder.pool = asyncio.Semaphore(config.max_workers)
            stack.enter_context(use_sync_callable_runner(SyncRunner(app.name, recorder.pool)))
        await pass_on(events, recorder, caller)


async def pass_on(
    events: AsyncGenerator[Event, None], recorder: Recorder, caller: Caller | None
) -> None:
    """Read a runner's events. Readers are shown the partial ones, and the caller all new ones."""
    async with contextlib.aclosing(events):
        async for event in events:
            if event.partial:
                await recorder.show(event)
            if caller is not None and (event.partial or not recorder.was_shown_before(event)):
                try:
                    await caller.take(event)
                except CallerLeft:
                    return


def _first_message(
    runner: PassRunner, recorder: Recorder, invocation: Invocation
) -> tuple[types.Content | None, bool]:
    """Return the message of the run or of the step, and whether it stays in the session.

    If nothing has been said since that message, it is taken out of the session, because ADK's
    runner adds it again after its plugins have seen it.
    """
    events, asked = recorder.session.events, invocation.asked
    assert asked is not None
    place = next((at for at, event in enumerate(events) if event.id == asked.id), None)
    if place is not None and place < recorder.events_before_guest - 1:
        events[place].invocation_id = runner.invocation_id
        return whole_message(asked.content), True
    if place is not None:
        del events[place]
    if len(events) < recorder.events_before_guest:
        recorder.message_to_replace = int(asked.id.rpartition("-")[2])
    return whole_message(asked.content), False


async def run_agent_directly(
    agent: BaseAgent, invocation: Invocation, recorder: Recorder, responses: types.Content | None
) -> None:
    """Run an agent until it ends, or transfers to one that is not under it."""
    take, first = await _take_over(invocation, recorder, responses), agent
    adk = invocation.adk
    if responses is not None and not adk.is_resumable:  # ADK goes straight to whoever has asked.
        call = _call_answered_by(responses, recorder)
        first = agent.find_agent(call.author) or agent
        adk.branch = adk.branch if first is agent else call.branch
    elif adk.is_resumable:
        adk.populate_invocation_agent_states()
    async with contextlib.aclosing(first.run_async(adk)) as events:
        async for event in events:
            target = (await take(event)).actions.transfer_to_agent
            if target and event.author == agent.name and not agent.find_agent(target):
                return


async def run_hosted_tool(
    tool: BaseTool,
    run: Callable[[], Awaitable[object]],
    values: list[object],
    invocation: Invocation,
    recorder: Recorder,
    responses: types.Content | None,
) -> None:
    """Run a tool, and add its value to `values` unless one of its nodes has to wait."""
    await _take_over(invocation, recorder, responses)
    if has_own_runner(tool):
        recorder.root.sessions = None
    with contextlib.suppress(NodeInterruptedError):
        values.append(await run())


async def _take_over(
    invocation: Invocation, recorder: Recorder, responses: types.Content | None
) -> Callable[[Event], Awaitable[Event]]:
    """Do what ADK's runner would before it runs an agent.

    Return a function that does what that runner would with each event.
    """
    adk = invocation.adk

    async def take(event: Event) -> Event:
        event = await show_to_plugins(invocation, event)
        await (recorder.show(event) if event.partial else recorder.take(event))
        invocation.report(event)
        return event

    adk.session_service, adk.plugin_manager = recorder.sessions, PassPlugins(adk.plugin_manager)
    take_node_events(adk, take)
    if responses is not None:
        call = _call_answered_by(responses, recorder)
        place: dict[str, Any] = {"branch": call.branch, "isolation_scope": call.isolation_scope}
        await recorder.take(
            Event(invocation_id=adk.invocation_id, author="user", content=responses, **place)
        )
    return take


def _call_answered_by(responses: types.Content, recorder: Recorder) -> Event:
    ids = {part.function_response.id for part in responses.parts or () if part.function_response}
    events = reversed(recorder.session.events)
    return next(e for e in events if any(call.id in ids for call in e.get_function_calls()))
