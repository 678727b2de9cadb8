"""This module runs the streaming tools of a live session, and serves `stop_streaming`.

ADK would run a generator in a bare task, outside any call of ours. So it is run here, inside an
attempt that lasts as long as it does, and ADK is only told of the task.
"""

import asyncio
import contextlib
import inspect
import logging
from collections.abc import AsyncIterator, Mapping, MutableMapping, Sequence
from typing import Any

from google.adk.agents.live_request_queue import LiveRequest, LiveRequestQueue
from google.adk.events.event import Event
from google.genai import types

from trioagent.engine._guest import OUTCOMES_KEY, Change, Report

from .._private_api import (
    ActiveBackgroundTool,
    build_function_response_content,
    emit_streaming_tool_event,
)
from .._refusals import reads_input_stream
from ..context._live_runs import STILL_RUNNING
from ..hosting._recorder import check_not_stopping
from ._calls import LiveCall

logger = logging.getLogger("trioagent")

_SECONDS_TO_UNWIND = 1.0


class WatchedQueue(LiveRequestQueue):
    """A wrapper of the caller's queue, which notices when the model is sent a call's response."""

    def __init__(self, theirs: LiveRequestQueue) -> None:
        self._theirs = theirs
        self.awaited: dict[str | None, asyncio.Event] = {}

    @property
    def closed(self) -> bool:
        return self._theirs.closed

    def close(self) -> None:
        self._theirs.close()

    def send_content(self, content: types.Content, partial: bool = False) -> None:
        self._theirs.send_content(content, partial)
        for part in content.parts or ():
            if part.function_response and part.function_response.id in self.awaited:
                self.awaited.pop(part.function_response.id).set()

    def send(self, req: LiveRequest) -> None:
        self._theirs.send(req)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._theirs, name)


class Stream(LiveCall):
    """A call of an async generator. `streams` has those of the session that may still run."""

    is_background = True

    def __init__(self, streams: list["Stream"], requests: WatchedQueue, *call: Any) -> None:
        super().__init__(*call)
        self._streams, self._requests = streams, requests
        streams[:] = [*(each for each in streams if each.may_run), self]
        self._first_response = asyncio.get_running_loop().create_future()
        self._model_is_answered = asyncio.Event()
        self.is_in_tool = self.is_told_to_stop = False

    @property
    def may_run(self) -> bool:
        return self.is_in_tool or not self.task.done()

    def stop(self) -> None:
        if not self.is_told_to_stop:
            self.is_told_to_stop, self._why_cancelled = True, "The model has stopped it"
            self.task.cancel()

    async def give(self) -> Any:
        try:
            ends = [self._first_response, self.task]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            self.task.cancel()
            raise
        if self._first_response.done():
            return self._first_response.result()
        await check_not_stopping()
        return {"error": f"{self._why_cancelled}."} if self.task.cancelled() else self.task.result()

    async def _make(self) -> Any:
        try:
            value = await super()._make()
        except Exception:
            if not self._first_response.done():
                raise
            # As under ADK, the model is not shown the error's own text.
            logger.exception("the streaming tool %s has failed", self.name)
            await self._send({"error": f"{self.name} has failed with an internal error."})
            return None
        if self._first_response.done() and self._is_from_hook:
            await self._send(value)
        return value

    def _report(self, call_id: str, from_hook: bool, asked: Change) -> Report:
        # Other calls may have changed its keys since it did.
        state = self._context.session.state
        self._delta.update({key: state[key] for key in list(self._delta) if key in state})
        report = super()._report(call_id, from_hook, asked)
        was_pending = self.is_told_to_stop and _outcomes_in(state).get(self.name) == "pending"
        if was_pending and _have_unwound(self.name, self._streams):
            return _with_outcome(report, state, self.name, "cancelled")
        return report

    async def _run(self) -> object:
        self.is_in_tool = True
        try:
            return await super()._run()
        finally:
            self.is_in_tool = False

    async def _enter(self) -> object:
        if not inspect.isasyncgen(values := await self._open()):
            return values  # ADK has found fault with the arguments.
        async with contextlib.aclosing(values):
            first = await self._callbacks.after(dict(STILL_RUNNING))
            self._requests.awaited[self._context.function_call_id] = self._model_is_answered
            self._first_response.set_result(first)
            return await self._pass_on(values)

    async def _open(self) -> object:
        """Make the generator, and have ADK feed its `input_stream` and cancel it at a transfer."""
        invocation, key = self._invocation, self._call.id
        theirs = (invocation._active_background_tools or {}).get(key)
        queue = theirs.input_stream if theirs else None
        entry = ActiveBackgroundTool(
            tool_name=self.name,
            function_call_id=key,
            task=self.task,
            input_stream=queue or (LiveRequestQueue() if reads_input_stream(self._tool) else None),
            is_generator=True,
        )
        invocation._add_background_tool(entry)
        entries = invocation._active_background_tools or {}
        try:
            return await self._tool.run_async(args=self._args, tool_context=self._context)
        finally:
            # The tool has found its queue by the call's id. ADK drops that key with its own task.
            entries.pop(key, None)
            entry.function_call_id = f"stream {id(self)}"
            entries[entry.function_call_id] = entry
            self.task.add_done_callback(lambda _: entries.pop(entry.function_call_id, None))

    async def _pass_on(self, values: AsyncIterator[object]) -> object:
        result: dict[str, object] = {"status": "finished"}
        async for value in values:
            await check_not_stopping()  # The generator may have swallowed the cancel.
            if isinstance(value, Event):
                await emit_streaming_tool_event(
                    value,
                    tool=self._tool,
                    tool_context=self._context,
                    invocation_context=self._invocation,
                )
            else:
                await self._send(value, partial=True)
                result["last"] = value
        await check_not_stopping()
        return result

    async def _finish(self, value: object, failure: Exception | None) -> object:
        if not self._first_response.done():
            return await super()._finish(value, failure)
        if failure is not None:  # ADK's callbacks have had their part in this call.
            raise failure
        return value

    async def _send(self, value: object, *, partial: bool = False) -> None:
        await self._model_is_answered.wait()
        call_id = self._context.function_call_id
        content = build_function_response_content(self._tool, value, call_id)
        self._requests.send_content(content, partial=partial)


class StopStreaming(LiveCall):
    """A call of the app's `stop_streaming`. As under ADK, the app's function is not entered."""

    is_background = True

    def __init__(self, streams: list[Stream], *call: Any) -> None:
        super().__init__(*call)
        self._streams = streams
        # The name of the tool, and how stopping it has come out.
        self._outcome: tuple[str, str] | None = None

    async def _enter(self) -> object:
        if not isinstance(name := self._args.get("function_name"), str):
            return {"error": "stop_streaming takes the name of a function, as function_name."}
        hit = [each for each in self._streams if each.name == name and each.may_run]
        for each in hit:
            each.stop()
        if hit:
            await asyncio.wait([each.task for each in hit], timeout=_SECONDS_TO_UNWIND)
        is_pending = any(each.is_in_tool for each in hit)
        if is_pending:  # A stop of the run ends those tasks at once, and cuts this call off too.
            await check_not_stopping()
        status = "pending" if is_pending else "cancelled" if hit else "not_found"
        self._outcome = name, status
        return {"status": status}

    async def _make(self) -> Any:
        value = await super()._make()
        if self._outcome is not None:
            self._delta[OUTCOMES_KEY] = self._context.session.state[OUTCOMES_KEY]
        return value

    def _report(self, call_id: str, from_hook: bool, asked: Change) -> Report:
        report, state = super()._report(call_id, from_hook, asked), self._context.session.state
        if self._outcome is None:
            return report
        name, status = self._outcome
        if status == "pending" and _have_unwound(name, self._streams):
            status = "cancelled"
        return _with_outcome(report, state, name, status)


def _have_unwound(name: str, streams: Sequence[Stream]) -> bool:
    return not any(s.name == name and s.is_told_to_stop and s.is_in_tool for s in streams)


def _outcomes_in(state: Mapping[str, Any]) -> Mapping[str, Any]:
    found = state.get(OUTCOMES_KEY)
    return found if isinstance(found, dict) else {}


def _with_outcome(report: Report, adk_state: dict[str, Any], name: str, status: str) -> Report:
    """Return a report that also sets one tool's outcome, and set that in ADK's state.

    This runs on Trio as a result is queued, so ADK's state changes in the order that ours does.
    """
    outcomes = adk_state[OUTCOMES_KEY] = {**_outcomes_in(adk_state), name: status}

    def edit(state: MutableMapping[str, Any]) -> None:
        if report.edit is not None:
            report.edit(state)
        state[OUTCOMES_KEY] = dict(outcomes)

    return report._replace(edit=edit)
