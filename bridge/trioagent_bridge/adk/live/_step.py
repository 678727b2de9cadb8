"""This module is the step that has ADK run a live session, or that ends one which was cut off."""

import asyncio
import contextlib
import functools
import inspect
import logging
from typing import Any

from google.adk.agents.base_agent import BaseAgent
from google.adk.agents.invocation_context import InvocationContext
from google.adk.agents.llm_agent import LlmAgent
from google.adk.events.event import Event
from google.adk.plugins.plugin_manager import PluginManager
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.tool_context import ToolContext

from trioagent import StepContext, Text, WorkflowContext, current_stop_reason
from trioagent.engine._guest import Guest, Lane, Report

from .._running import call_adk
from ..context._invocation import Invocation
from ..context._live_runs import is_live_run, moved_to_their_calls
from ..context._notes import event_from_json, event_to_json, kept_events, protected
from ..generators._streaming import STOP_STREAMING
from ..hosting._calls import PassPlugins
from ..hosting._hosts import HostedStep
from ..hosting._passes import PassSessions
from ..hosting._programs import Caller, CallerLeft, PassRunner
from ..hosting._recorder import check_not_stopping
from ..hosting._seams import wrap_adk_methods
from ..models._errors import to_model_error
from ._calls import LiveCall
from ._guest import LiveGuest
from ._recorder import LiveRecorder, said_in
from ._seals import seals_for
from ._streams import StopStreaming, Stream, WatchedQueue

logger = logging.getLogger("trioagent")


class AppStep(HostedStep):
    """The one step of an `AdkRunner`'s app, whose run may be that of a live session."""

    async def __call__(self, ctx: WorkflowContext) -> object:
        if not is_live_run(ctx.run_id):
            return await super().__call__(ctx)
        guest, lane = LiveGuest(ctx), Lane("", ctx.agent)
        failure = None
        # With no caller there is nobody to talk to, so all that is left is to end the run.
        if (caller := self.callers.get(ctx.run_id)) and caller.requests is not None:
            talk = functools.partial(self._talk, guest, guest.context(), caller)
            failure = await call_adk(ctx.agent, talk, threads=self._services.threads)
        await guest.finish(lane, None)  # This gives each call that is open its result.
        events = [event_from_json(data["event"]) for _, data in kept_events(guest.notes)]
        for seal in seals_for(events, guest.results):
            data = protected({"event": event_to_json(seal), "unit": ""})
            await guest.store(lane, Report(data), is_history=True)
        if failure is not None:
            raise failure
        said = (
            "".join(piece.text for piece in said_in(event) if isinstance(piece, Text))
            for event in reversed(events)
            if event.author != "user"
        )
        return await guest.finish(lane, next(filter(None, said), None))

    async def _talk(self, guest: Guest, seen: StepContext, caller: Caller) -> Exception | None:
        """Run the session on the asyncio loop. Return the error that is to fail the run, if any."""
        assert self._app is not None
        assert caller.requests is not None
        if guest.has_hooks("before_model") or guest.has_hooks("after_model"):
            logger.warning(
                "a live session makes no requests, so the runner's model hooks do not see it: "
                "screen it with ADK's before_model_callback and after_model_callback"
            )
        wrap_adk_methods()
        invocation = Invocation(seen, self._services, seen.agent, is_hosted=True)
        session, sessions = invocation.adk.session, PassSessions()
        caller.session, session.id = session, caller.session_id or session.id
        session.events[:] = moved_to_their_calls(session.events, _is_a_response)
        recorder = LiveRecorder(guest, self._services, session, sessions)
        sessions.recorder, requests = recorder, WatchedQueue(caller.requests)
        runner = PassRunner.of(self._app, recorder, invocation)
        plugins = _LivePlugins(invocation.adk.plugin_manager, recorder, requests)
        runner.plugin_manager = plugins
        events = runner.run_live(
            user_id=session.user_id,
            session_id=session.id,
            live_request_queue=requests,
            run_config=caller.run_config,
        )
        try:
            async with contextlib.aclosing(plugins), contextlib.aclosing(events):
                async for event in events:
                    if not event.partial:
                        await recorder.count(event)
                    await caller.take(event)
        except CallerLeft:
            pass
        except Exception as error:
            if current_stop_reason() is not None:
                raise
            caller.error = error
            if plugins.agent is None or error is plugins.tool_error:
                return error
            # The error of a connection may show its key, and this text is stored.
            return to_model_error(error, plugins.agent.canonical_live_model, caller.run_config)
        await check_not_stopping()
        await guest.store(Lane("", seen.agent), Report({}, recorder.changes.the_rest()))
        return None


def _is_a_response(event: Event) -> bool:
    return bool(event.get_function_responses())


class _LivePlugins(PassPlugins):
    """A plugin manager that makes the calls of a live session, and sees each to its end."""

    def __init__(
        self, theirs: PluginManager, recorder: LiveRecorder, requests: WatchedQueue
    ) -> None:
        super().__init__(theirs)
        self._recorder, self._requests = recorder, requests
        self._tasks: set[asyncio.Task[Any]] = set()
        self._streams: list[Stream] = []
        # The agent that was the last to begin, and the last error that a tool has raised.
        self.agent: LlmAgent | None = None
        self.tool_error: Exception | None = None

    async def run_before_agent_callback(self, *, agent: BaseAgent, callback_context: Any) -> Any:
        self.agent = agent if isinstance(agent, LlmAgent) else self.agent
        return await super().run_before_agent_callback(
            agent=agent, callback_context=callback_context
        )

    async def run_on_event_callback(
        self, *, invocation_context: InvocationContext, event: Event
    ) -> Event | None:
        other = await super().run_on_event_callback(
            invocation_context=invocation_context, event=event
        )
        # A piece of text is shown here, and not when ADK yields it. ADK stores events before it
        # yields them, so the piece could otherwise be shown after its whole message.
        if (shown := other or event).partial and current_stop_reason() is None:
            await self._recorder.show(shown.model_copy(update={"author": event.author}))
        return other

    async def run_before_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext
    ) -> Any:
        # If the model calls an unknown tool, ADK passes a bare `BaseTool`, and answers the call
        # itself.
        if type(tool) is BaseTool:
            return await self._theirs.run_before_tool_callback(
                tool=tool, tool_args=tool_args, tool_context=tool_context
            )
        self._made.add(tool_context)
        details = self._recorder, tool, tool_args, tool_context, self._theirs
        call: LiveCall
        if tool.name == STOP_STREAMING and "function_name" in tool_args:
            call = StopStreaming(self._streams, *details)
        elif inspect.isasyncgenfunction(getattr(tool, "func", None)):
            call = Stream(self._streams, self._requests, *details)
        else:
            call = LiveCall(*details)
        self._tasks.add(call.task)
        call.task.add_done_callback(self._tasks.discard)
        try:
            return await call.give()
        except Exception as error:
            self.tool_error = error
            raise

    async def aclose(self) -> None:
        """Stop the calls that are left, and wait for them. Each has no more than its grace."""
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)
