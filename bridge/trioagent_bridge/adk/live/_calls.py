"""This module makes a call of a live session into a call of our run.

As in `hosting/_calls.py`, the whole call is made where ADK offers it to its plugins. It differs in
that it is made only once: it cannot wait for an answer, and a cancel by ADK ends it for good.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from google.adk.agents.llm_agent import LlmAgent
from google.adk.plugins.plugin_manager import PluginManager
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.tool_context import ToolContext as AdkToolContext

from trioagent import Note, ToolCall, ToolContext, current_stop_reason
from trioagent.engine._guest import Change, InnerTool, Report

from .._content import wrapped
from .._exits import run_tool
from .._private_api import apply_confirmation_gate
from .._results import stored_for_adk, with_our_media
from .._running import call_adk, finish_despite_stop
from ..context._callbacks import ToolCallbacks
from ..context._notes import to_json
from ..hosting._actions import asked_by_hooks
from ..hosting._calls import OneCallTool, has_own_runner
from ._media import without_media
from ._recorder import LiveRecorder


class LiveCall(OneCallTool):
    """One call that ADK wants to make. It is also the tool that our attempt at the call enters."""

    is_background = False

    def __init__(
        self,
        recorder: LiveRecorder,
        tool: BaseTool,
        args: dict[str, Any],
        context: AdkToolContext,
        plugins: PluginManager,
    ) -> None:
        super().__init__(tool.name, replay=False)
        self._recorder, self._tool, self._args, self._context = recorder, tool, args, context
        self._invocation = context._invocation_context
        agent = self._invocation.agent
        self._agent = agent if isinstance(agent, LlmAgent) else None
        self._callbacks = ToolCallbacks(tool, args, context, plugins, self._agent)
        self._call = ToolCall(
            id=context.function_call_id or self.name, name=self.name, args=to_json(args)
        )
        # The context goes on writing here, even once its actions have been stored in an event.
        self._delta = context.actions.state_delta
        # What the tool has returned or raised. It goes back to ADK as the object that it is.
        self._values: list[object] = []
        self.error: Exception | None = None
        self._is_from_hook = self._was_held = False
        self._why_cancelled = "The live agent has ended, or has handed over to another"
        self.task = asyncio.create_task(self._make(), name=f"live call of {self.name}")

    async def give(self) -> Any:
        """Return what ADK is to take for the call's result, or raise its error."""
        return await self.task

    async def _make(self) -> Any:
        recorder = self._recorder
        inner = InnerTool(
            self,
            self._report,
            lambda: self._was_held,
            is_background=self.is_background,
            why_cancelled=lambda: self._why_cancelled,
        )
        author = self._agent.name if self._agent else None
        with recorder.unit(recorder.root, self._call.id.replace("/", "."), author) as unit:
            await recorder.may_begin(unit)
            # The agent of an `AgentTool` is not live, so its replies and calls are units.
            unit.sessions = None
            with recorder.inside(unit) if has_own_runner(self._tool) else contextlib.nullcontext():
                note = await recorder.guest.call(unit.author, self._call, inner)
        assert isinstance(note, Note)  # A tool with `replay=False` is never put off.
        self._context.session.state.update(self._delta)
        if self.error is not None and not self._is_from_hook:
            raise self.error
        if self._values and not self._is_from_hook:
            value = self._values[0]
        else:
            value = stored_for_adk(recorder.guest.result_of(note.data["call"]), to_json)
        if value is not None:
            return value
        # To ADK, None from a plugin means that the tool is yet to run.
        return {} if self._tool.is_long_running else wrapped(None)

    # These run on Trio.

    def bind(self, args: Mapping[str, Any]) -> Callable[[ToolContext], Awaitable[Any]]:
        async def invoke(ctx: ToolContext) -> object:
            if args != self._call.args:  # A hook has changed them.
                self._args.clear()
                self._args.update(args)
            return await call_adk(self.name, self._run, threads=self._recorder.services.threads)

        return invoke

    def _report(self, call_id: str, from_hook: bool, asked: Change) -> Report:
        self._is_from_hook = from_hook
        asked_by_hooks(asked, self._context.actions)
        self._delta.update(self._context.actions.state_delta)
        # A value that cannot be stored fails the event that sets it, and must not cost the result.
        return self._recorder.changes.report({"call": call_id}, dict(self._delta), is_strict=False)

    # These run on the asyncio loop.

    async def _run(self) -> object:
        try:
            value, failure = await self._callbacks.before(), None
            try:
                value = await self._pass_the_gate() if value is None else value
            except Exception as error:
                if current_stop_reason() is not None:
                    raise
                failure = error
            self._values.append(await finish_despite_stop(self._finish(value, failure)))
        except Exception as error:
            self.error = error
            raise
        return without_media(with_our_media(wrapped(self._values[0]), to_json))

    async def _pass_the_gate(self) -> object:
        # Live mode has no way to ask for a confirmation, so ADK only tells the model of the need.
        held = await apply_confirmation_gate(self._tool, self._args, self._context)
        self._was_held = held is not None
        return held if self._was_held else await self._enter()

    async def _enter(self) -> object:
        config = self._invocation.run_config
        if config is None or (pool := config.tool_thread_pool_config) is None:
            return await run_tool(self._tool, self._args, self._context)
        # No cancel reaches a thread, so a stop has to wait for it if the receipt is to be true.
        return await finish_despite_stop(
            run_tool(self._tool, self._args, self._context, pool_size=pool.max_workers)
        )

    async def _finish(self, value: object, failure: Exception | None) -> object:
        if failure is not None:
            value = await self._callbacks.recover(failure)
        return await self._callbacks.after(value)
