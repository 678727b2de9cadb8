"""This module runs one node of a graph as a unit, or gives back what it gave in an earlier try."""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import Any

from google.adk.agents.base_agent import BaseAgent
from google.adk.agents.context import Context
from google.adk.agents.llm_agent import LlmAgent
from google.adk.events.event import Event
from google.adk.workflow import BaseNode, FunctionNode, Workflow

from trioagent import current_stop_reason
from trioagent.engine._guest import Report

from ...into_asyncio._exits import exit_as_error
from .._private_api import DynamicNodeFailError
from .._refusals import adk_classes
from .._running import keeping_sync_result
from ..context._notes import event_from_json, event_to_json
from ._calls import NO_RESULT
from ._numbering import digest_of
from ._recorder import Recorder
from ._timers import Timer
from ._units import Unit
from ._values import pack, pack_error, unpack_error

Events = AsyncGenerator[Event, None]


async def run_node(
    recorder: Recorder,
    parent: Unit,
    node: BaseNode,
    ctx: Context,
    node_input: object,
    events: Events,
) -> Events:
    """Yield what `events` does, which is ADK's run of the node, unless the node has finished."""
    is_a_container = isinstance(node, BaseAgent | Workflow)
    with recorder.unit(parent, ctx.node_path.rpartition("/")[2], node.name) as unit:
        unit.context, unit.runs_own_code = ctx, not is_a_container
        if parent.runs_own_code:
            unit.trail += f" {digest_of(node_input)}"
        recorder.note_node(ctx.node_path, unit)
        if node.timeout is not None:
            unit.timer = Timer(node.name, node.timeout)
            events = unit.timer.limit(events)
        if stored := recorder.stored_end(unit):
            given = _give_back(recorder, unit, ctx, stored.data)
        elif is_a_container:
            given = _pass_through(recorder, unit, node, events)
        elif unit.sessions is recorder.sessions and recorder.earlier_passes.take_quiet(
            ctx.node_path + unit.trail
        ):
            return
        else:
            given = _LiveNode(recorder, unit, node, ctx, events).run()
        async with (
            _noting_a_cancel(recorder, parent, unit),
            contextlib.aclosing(events),
            contextlib.aclosing(given),
        ):
            async for event in given:
                yield event


@contextlib.asynccontextmanager
async def _noting_a_cancel(recorder: Recorder, parent: Unit, unit: Unit) -> AsyncIterator[None]:
    """Store a note if the app's code cancels the node in this block, as `asyncio.wait_for` does.

    That code may then do the work in another way, such as paying with another card. In a later try
    the node might finish in time, and the work would be done twice. So the node then waits to be
    cancelled again.
    """
    now = asyncio.get_running_loop().time
    began = now()
    if (seconds := recorder.earlier.seconds_until_cancelled(unit.key)) is not None:
        unit.cancel_is_due = began + seconds
    elif unit.key in recorder.earlier.cancels and not recorder.stored_end(unit):
        # It runs again, so what ends from now on has not followed that cancel.
        await recorder.guest.store(parent.lane, Report({"forgets": [unit.key]}))
    try:
        yield
    except asyncio.CancelledError:
        is_by_code = parent.runs_own_code and parent.is_under_way and current_stop_reason() is None
        if is_by_code and seconds is None:
            # Under a tool, the parent is only there to give the node its number.
            code = parent if parent.context else parent.parent or parent
            note = {"cancels": unit.key, "unit": code.key, "seconds": now() - began}
            note["turn"] = recorder.turns.number_for(unit)
            await recorder.guest.store(parent.lane, Report(note))
        raise


async def _pass_through(recorder: Recorder, unit: Unit, node: BaseNode, events: Events) -> Events:
    """Run a graph or an agent. Its own outcome is stored only if it is a timeout."""
    try:
        while (event := await recorder.next_of(unit, events)) is not None:
            yield event
    except Exception as error:
        if unit.timer and error is unit.timer.error and current_stop_reason() is None:
            recorder.failures.add(unit.key, error)
            fields = {"events": [], "outputs": [], "error": pack_error(error, str(error))}
            async with recorder.turns.taking(unit, await recorder.store_end(unit, {}, **fields)):
                raise
        if isinstance(node, LlmAgent) and node.output_schema and isinstance(error, ValueError):
            recorder.failures.add(unit.key, error, blames_the_reply=True)
        raise


async def _give_back(
    recorder: Recorder, unit: Unit, ctx: Context, data: Mapping[str, Any]
) -> Events:
    async with recorder.giving(unit, data):
        outputs = await recorder.restored(unit, data, "outputs")
        for each, output in zip(data["events"], outputs, strict=True):
            event = event_from_json(each)
            event.output = output
            recorder.give_back_inside(unit, before=event.id)
            yield event
        if "error" in data:
            recorder.failures.add(unit.key, error := unpack_error(data["error"]))
            raise error
        recorder.give_back_inside(unit, with_its_events=False)
        # ADK makes one last event of whatever the node has set and no event has carried.
        delta = await recorder.restored(unit, data, "state") or {}
        ctx.state.update({key: delta[key] for key in data.get("unsent", ()) if key in delta})
        ctx.actions.artifact_delta.update(data.get("artifacts", {}))
        if ctx.output is None:
            ctx.output = await recorder.restored(unit, data, "output")
        if ctx.route is None and "route" in data:
            ctx.route = data["route"]


class _LiveNode:
    """A node that runs, with what it has yielded so far."""

    def __init__(
        self, recorder: Recorder, unit: Unit, node: BaseNode, ctx: Context, events: Events
    ) -> None:
        self._recorder, self._unit, self._node = recorder, unit, node
        self._ctx, self._events = ctx, events
        self._yielded: list[dict[str, Any]] = []
        self._outputs: list[Any] = []
        self._has_given_a_result = False
        # The changes to the state that go with events that may not have been stored.
        self._delta: dict[str, Any] = {}

    async def run(self) -> Events:
        await self._recorder.may_begin(self._unit)
        # Under ADK, sync functions end in the order in which they begin. In threads they would
        # race, so each one's turn is reserved as it begins.
        is_sync = _yields_once(self._node) and _is_sync(self._node)
        with self._recorder.turns.kept_for(self._unit) if is_sync else contextlib.nullcontext():
            async with contextlib.aclosing(self._run()) as events:
                async for event in events:
                    yield event

    async def _run(self) -> Events:
        last: list[Event] = []
        try:
            if _yields_once(self._node):
                # Its end is stored before its event, so that no stop can come between the two.
                with keeping_sync_result():
                    while (event := await self._next()) is not None:
                        last.append(event)
            else:
                while (event := await self._next()) is not None:
                    try:
                        yield event
                    except GeneratorExit:
                        await self._end_if_only_the_stop_is_left(event)
                        raise
                    self._delta.clear()
                    await self._recorder.catch_up(self._unit)
        except Exception as error:
            if not isinstance(error, DynamicNodeFailError) and current_stop_reason() is None:
                self._recorder.failures.add(self._unit.key, error)
                turn = await self._store(error=pack_error(error, str(error)))
                async with self._recorder.turns.taking(self._unit, turn):
                    raise
            raise
        if self._ctx.interrupt_ids - self._own_interrupts():  # A node under it has to wait.
            for event in last:
                yield event
            return
        async with self._recorder.turns.taking(self._unit, await self._store_success()):
            for event in last:
                yield event

    async def _next(self) -> Event | None:
        with exit_as_error():
            event = await self._recorder.next_of(self._unit, self._events)
        if event is not None and not event.partial:
            if isinstance(event.output, dict) and event.output.keys() == NO_RESULT.keys():
                event.output = None
            # ADK adds what the node has set through its context to the next event.
            self._delta |= event.actions.state_delta | self._ctx.actions.state_delta
            artifacts = event.actions.artifact_delta | self._ctx.actions.artifact_delta
            update = {"state_delta": dict(self._delta), "artifact_delta": artifacts}
            whole = {"actions": event.actions.model_copy(update=update), "output": None}
            self._yielded.append(event_to_json(event.model_copy(update=whole)))
            self._outputs.append(pack(event.output))
            self._has_given_a_result |= _is_a_result(event)
        return event

    async def _end_if_only_the_stop_is_left(self, event: Event) -> None:
        """Count a node as finished if it has given its result, and ends with no further wait."""
        if current_stop_reason() is None or (event.output is None and event.actions.route is None):
            return
        with contextlib.suppress(Exception):
            async with asyncio.timeout(0):
                has_ended = await self._next() is None
            if has_ended:
                self._recorder.turns.drop(await self._store_success())

    async def _store_success(self) -> int:
        ctx = self._ctx
        fields: dict[str, Any] = {}
        # A node may have made another's output its own.
        output = getattr(ctx, "_delegated_output", None) if ctx.output is None else ctx.output
        if output is not None and not any(each is not None for each in self._outputs):
            fields["output"] = pack(output)
        if ctx.route is not None:
            fields["route"] = ctx.route
        if not (_yields_once(self._node) and self._yielded):
            fields["unsent"] = list(ctx.actions.state_delta)
            fields["artifacts"] = dict(ctx.actions.artifact_delta)
        if self._is_quiet() and not fields.keys() & {"output", "route"}:
            fields["quiet"] = ctx.node_path + self._unit.trail
        return await self._store(**fields)

    def _is_quiet(self) -> bool:
        """Return whether no event tells ADK that the node has finished."""
        has_result = self._has_given_a_result or self._ctx.interrupt_ids
        is_in_our_session = self._unit.sessions is self._recorder.sessions
        return is_in_our_session and not (has_result or self._node.wait_for_output)

    async def _store(self, **fields: Any) -> int:
        delta = self._delta | self._ctx.actions.state_delta
        return await self._recorder.store_end(
            self._unit, delta, events=self._yielded, outputs=self._outputs, **fields
        )

    def _own_interrupts(self) -> set[str]:
        return {key for event in self._yielded for key in event.get("longRunningToolIds", ())}


def _is_a_result(event: Event) -> bool:
    actions = event.actions
    if event.output is not None or actions.route is not None or actions.transfer_to_agent:
        return True
    return bool(event.long_running_tool_ids or event.node_info.message_as_output)


def _yields_once(node: BaseNode) -> bool:
    """Return whether a node has done all its work by the time that it yields."""
    if isinstance(node, FunctionNode):
        function = node._unwrapped_func
        return not (inspect.isasyncgenfunction(function) or inspect.isgeneratorfunction(function))
    return adk_classes(node)[0] in ("_ToolNode", "JoinNode", "_ParallelWorker")


def _is_sync(node: BaseNode) -> bool:
    return isinstance(node, FunctionNode) and not inspect.iscoroutinefunction(node._unwrapped_func)
