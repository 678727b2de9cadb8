"""This module makes each call that ADK comes to into a call of our run, or gives back its result.

ADK offers every call to its plugins first, and takes a value from them in the tool's place. So the
plugin manager of a pass makes the whole call there, ADK's callbacks included. The tool thereby runs
inside an attempt, where a stop's reason reaches it and the runs that it starts.
"""

import hashlib
import weakref
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from google.adk.agents.invocation_context import InvocationContext
from google.adk.agents.llm_agent import LlmAgent
from google.adk.events.event import Event
from google.adk.models.llm_response import LlmResponse
from google.adk.plugins.plugin_manager import PluginManager
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.tool_context import ToolContext as AdkToolContext

from trioagent import Deferred, Note, Tool, ToolCall, ToolContext, current_stop_reason
from trioagent.engine._guest import Change, InnerTool, Report

from ...into_asyncio._crossing import call_asyncio
from .._content import wrapped
from .._exits import run_tool
from .._private_api import NodeInterruptedError, NodeTool, apply_confirmation_gate
from .._refusals import adk_classes
from .._results import decoded, holds_media, stored_for_adk, with_adks_media, with_our_media
from .._running import call_adk, finish_despite_stop
from ..context._callbacks import ToolCallbacks
from ..context._notes import opened, readable, to_json
from ._actions import actions_to_json, ask_again, asked_by_hooks
from ._recorder import Recorder, unit_around
from ._units import Unit
from ._values import pack, pack_error, unpack_error

# If a plugin returns None, ADK takes it that the tool is yet to run. So when a tool that is a node
# returns None, ADK is given this instead, and `_nodes.py` turns it back into None.
NO_RESULT = {"trioagent: the tool has returned None": True}


def has_own_runner(tool: BaseTool) -> bool:
    """Return whether ADK runs a tool's agent in a session of its own, which it throws away."""
    return isinstance(tool, AgentTool) and "_SingleTurnAgentTool" not in adk_classes(tool)


class PassPlugins(PluginManager):
    """A plugin manager that makes the calls of a pass. All else is left to the app's plugins."""

    def __init__(self, theirs: PluginManager) -> None:
        vars(self).update(vars(theirs))
        self._theirs = theirs
        self._made = weakref.WeakSet[AdkToolContext]()

    async def run_before_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: AdkToolContext
    ) -> Any:
        found = unit_around(tool_context._invocation_context)
        # If the model calls an unknown tool, ADK passes a bare `BaseTool`, and answers the call
        # itself.
        if found is None or type(tool) is BaseTool:
            return await self._theirs.run_before_tool_callback(
                tool=tool, tool_args=tool_args, tool_context=tool_context
            )
        self._made.add(tool_context)
        return await _Call(*found, tool, tool_args, tool_context, self._theirs).give()

    async def run_after_tool_callback(
        self,
        *,
        tool: BaseTool,
        tool_args: dict[str, Any],
        tool_context: AdkToolContext,
        result: dict[str, Any],
    ) -> Any:
        # The callbacks have already seen this result, and returning a value makes ADK skip them.
        if tool_context in self._made:
            return result
        return await self._theirs.run_after_tool_callback(
            tool=tool, tool_args=tool_args, tool_context=tool_context, result=result
        )

    async def run_after_model_callback(
        self, *, callback_context: AdkToolContext, llm_response: LlmResponse
    ) -> LlmResponse | None:
        if (found := unit_around(callback_context._invocation_context)) is not None:
            found[1].model_responses.append(llm_response.model_copy())
        return await self._theirs.run_after_model_callback(
            callback_context=callback_context, llm_response=llm_response
        )

    async def run_on_event_callback(
        self, *, invocation_context: InvocationContext, event: Event
    ) -> Event | None:
        # During a stop the event is one of ADK's seals, which are not stored, so no plugin is shown
        # it.
        if current_stop_reason() is not None:
            return None
        return await self._theirs.run_on_event_callback(
            invocation_context=invocation_context, event=event
        )


class OneCallTool(Tool):
    """A base for the tool that our attempt at one inner call enters. No model is offered it."""

    via = staticmethod(call_asyncio)
    description = ""
    parameters: Mapping[str, Any] = {}

    def __init__(self, name: str, *, replay: bool = True) -> None:
        super().__init__("call", replay=replay)
        self.name = name  # It is set afterwards, because ADK allows names that we would refuse.


class _Call(OneCallTool):
    """One call that ADK wants to make. It is also the tool that our attempt at the call enters."""

    def __init__(
        self,
        recorder: Recorder,
        parent: Unit,
        tool: BaseTool,
        args: dict[str, Any],
        context: AdkToolContext,
        plugins: PluginManager,
    ) -> None:
        super().__init__(tool.name)
        self._recorder, self._parent, self._tool, self._args = recorder, parent, tool, args
        self._context, self._is_a_node = context, parent.context is context
        agent = None if self._is_a_node else context._invocation_context.agent
        self._callbacks = ToolCallbacks(
            tool, args, context, plugins, agent if isinstance(agent, LlmAgent) else None
        )
        # What the live tool has returned or raised. It goes back to ADK as the object that it is.
        self._values: list[object] = []
        self._error: BaseException | None = None
        self.was_held = False

    async def give(self) -> Any:
        """Return what ADK is to take for the call's result, or raise its error."""
        recorder, context = self._recorder, self._context
        # ADK would give a node's call a new id in each try, so we derive one that stays the same.
        if self._is_a_node:
            place = f"{context.invocation_id} {recorder.guest.host} {self._parent.key}"
            context.function_call_id = f"adk-{hashlib.sha256(place.encode()).hexdigest()[:32]}"
        name = f"{self.name}:{context.function_call_id}".replace("/", ".")
        with recorder.unit(self._parent, name) as self._unit:
            self._unit.runs_own_code = not isinstance(self._tool, AgentTool | NodeTool)
            if not self._is_a_node:
                self._unit.trail += f" {context.function_call_id}"
            stored = recorder.stored_end(self._unit)
            note = stored.note if stored else await self._make()
            data = opened(note)
            async with recorder.giving(self._unit, data):
                if stored:
                    recorder.give_back_inside(self._unit)
                    delta = await recorder.restored(self._unit, data, "state")
                    context.actions.state_delta.update(delta or {})
                    ask_again(data["actions"], context.actions)
                else:
                    context.session.state.update(context.actions.state_delta)
                value = await self._value(data, is_live=not stored)
        if value is not None:
            return value
        return NO_RESULT if self._is_a_node else {} if self._tool.is_long_running else wrapped(None)

    async def _make(self) -> Note:
        recorder, unit, context = self._recorder, self._unit, self._context
        await recorder.may_begin(unit)
        if has_own_runner(self._tool):
            unit.sessions = None
        call = ToolCall(id=context.function_call_id or "", name=self.name, args=to_json(self._args))
        self._call_args = call.args
        with recorder.inside(unit):
            ending = await recorder.guest.call(
                unit.author, call, InnerTool(self, self._report, lambda: self.was_held)
            )
        if not isinstance(ending, Note):
            await recorder.park(unit, ending)
        if isinstance(self._error, NodeInterruptedError):
            raise self._error
        return ending

    async def _value(self, data: Mapping[str, Any], *, is_live: bool) -> object:
        if "error" in data:
            error = self._error if isinstance(self._error, Exception) else None
            self._recorder.failures.add(
                self._unit.key, error := error or unpack_error(data["error"])
            )
            raise error
        if "value" in data or "is_the_result" in data:
            if is_live:
                return self._values[0]
            if "value" in data:
                return await self._recorder.restored(self._unit, data, "value")
        return stored_for_adk(self._recorder.guest.result_of(data["call"]), to_json)

    # These run on Trio.

    def bind(self, args: Mapping[str, Any]) -> Callable[[ToolContext], Awaitable[Any]]:
        async def invoke(ctx: ToolContext) -> object:
            if args != self._call_args:  # A hook has changed them.
                self._args.clear()
                self._args.update(args)
            threads, pool = self._recorder.services.threads, self._recorder.pool
            return await call_adk(self.name, self._run, threads=threads, pool=pool)

        return invoke

    def _report(self, call_id: str, from_hook: bool, asked: Change) -> Report:
        # A node under the tool waits for input, so the call has not ended. ADK makes it again
        # later.
        if isinstance(self._error, NodeInterruptedError):
            return Report({})
        actions, fields = self._context.actions, dict[str, Any](call=call_id)
        asked_by_hooks(asked, actions)
        if from_hook:
            pass  # What the hook has replaced must not be stored.
        elif isinstance(self._error, Exception):
            fields["error"] = pack_error(self._error, str(self._error))
        elif self._values:
            value = pack(self._values[0])
            is_the_result = isinstance(value, dict) and value == to_json(readable(self._values[0]))
            is_the_result &= not holds_media(decoded(self._tool, self._values[0]))
            fields |= (
                {"is_the_result": True}
                if is_the_result and not (self._asks or self.was_held)
                else {"value": value}
            )
        fields["actions"] = actions_to_json(actions)
        return self._recorder.report_end(self._unit, actions.state_delta, **fields)

    # These run on the asyncio loop.

    @property
    def _asks(self) -> bool:
        actions = self._context.actions
        return bool(actions.requested_tool_confirmations or actions.requested_auth_configs)

    async def _run(self) -> object:
        try:
            value, failure = await self._callbacks.before(), None
            try:
                value = await self._enter() if value is None else value
            except Exception as error:
                if current_stop_reason() is not None:
                    raise
                failure = error
            self._values.append(await finish_despite_stop(self._finish(value, failure)))
        except NodeInterruptedError as interruption:
            self._error = interruption
            return Deferred()
        except Exception as error:
            self._error = error
        failures = self._recorder.failures
        if isinstance(self._error, Exception):  # What is raised here is stored.
            raise failures.told(self._error)
        if self._asks:
            return Deferred()
        value = wrapped(decoded(self._tool, readable(self._values[0])))
        return with_our_media(value, lambda rest: failures.without_keys(to_json(rest)))

    async def _enter(self) -> object:
        context = self._context
        if (held := await apply_confirmation_gate(self._tool, self._args, context)) is None:
            return await run_tool(self._tool, self._args, context)
        self.was_held = True
        if context.tool_confirmation is None and not self._is_a_node:
            context.actions.skip_summarization = True
        return held

    async def _finish(self, value: object, failure: Exception | None) -> object:
        if failure is not None:
            value = await self._callbacks.recover(failure)
        if not (self._asks and self._is_a_node):
            value = await self._callbacks.after(value)
        # Media is converted only for a model. A node's output goes to the next node as it is, and
        # an `AdkRunner` gives exactly what ADK would.
        if self._is_a_node or not self._recorder.shows_replies or readable(value) is not value:
            return value
        return with_adks_media(decoded(self._tool, value))
