"""This module nests an `AdkRunner` that is used in a graph's node, or in a custom agent's code.

Only a call can have nested runs, so each invocation there is made a call of the run around it. The
node's code runs again from its top after a stop. So each invocation is a unit of the pass, and one
that has ended gives back its events. The id of a session that the code has created is stored and
given back in the same way.
"""

import hashlib
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import attrs
from google.adk.agents.base_agent import BaseAgent
from google.adk.agents.llm_agent import LlmAgent
from google.adk.events.event import Event
from google.genai import types

from trioagent import Note, ToolCall, ToolContext
from trioagent.engine._guest import Change, InnerTool, Report

from ...into_asyncio._crossing import call_asyncio
from .._content import text_of
from .._refusals import Unsupported
from ..context._notes import event_from_json, event_to_json, opened, to_json
from ..hosting._calls import OneCallTool
from ..hosting._recorder import Recorder, current_unit
from ..hosting._units import Unit
from ._store import call_around, live_crossing

Work = Callable[[], Awaitable[Sequence[Event]]]


@attrs.frozen(eq=False, repr=False)
class Node:
    """The node or the custom agent whose code is running, and its pass."""

    _recorder: Recorder
    _unit: Unit

    async def session_id(self, chosen: str) -> str | None:
        """Return the id that an earlier try has given the code's next session.

        If there is none, store `chosen` as that id, and return None.
        """
        recorder = self._recorder
        with recorder.unit(self._unit, "a session") as unit:
            if stored := recorder.stored_end(unit):
                async with recorder.giving(unit, stored.data):
                    return str(stored.data["value"])
            await recorder.turns.take(unit, await recorder.store_end(unit, {}, value=chosen))
            return None

    async def invoke(
        self, app: str, user: str, message: types.Content | None, work: Work
    ) -> list[Event] | None:
        """Do `work` in a call, and return None.

        If an earlier try has finished that work, return its stored events instead.
        """
        recorder = self._recorder
        with recorder.unit(self._unit, _digest(app, user, to_json(message))) as unit:
            if stored := recorder.stored_end(unit):
                async with recorder.giving(unit, stored.data):
                    return list(map(event_from_json, stored.data["events"]))
            await recorder.may_begin(unit)
            call_id = f"adk-{_digest(recorder.guest.host, unit.key)}"
            call = ToolCall(id=call_id, name=app, args={"message": text_of(message)})
            tool = _Invoke(recorder, unit, app, work)
            # The node goes on between the events, and may make calls of its own.
            inner = InnerTool(tool, tool.report, lambda: False, is_background=True)
            note = await recorder.guest.call(unit.author, call, inner)
            if not isinstance(note, Note):
                await recorder.park(unit, note)
            if tool.error is not None:
                raise tool.error
            if "done" not in (data := opened(note)):
                value = recorder.guest.result_of(data["call"]).value
                raise Unsupported(f"the call that runs the app {app} was not made: {value}")
            async with recorder.giving(unit, data):
                return None


async def node_around() -> Node | None:
    """Return the node or the custom agent whose own code is running, if there is one.

    Code inside a tool's call does not count. Nor do callbacks and plugins, because they often leave
    a task behind to do their work.
    """
    if (found := current_unit.get()) is None or live_crossing() is None:
        return None
    recorder, unit = found
    if unit.parent is None or unit not in unit.parent.children or _is_adks_agent(recorder, unit):
        return None
    return Node(recorder, unit) if await call_around() is None else None


class _Invoke(OneCallTool):
    """The tool of the call that has a nested invocation."""

    def __init__(self, recorder: Recorder, unit: Unit, app: str, work: Work) -> None:
        super().__init__(app)
        self._recorder, self._unit, self._work = recorder, unit, work
        self._events: list[dict[str, Any]] | None = None
        self.error: Exception | None = None

    def bind(self, args: Mapping[str, Any]) -> Callable[[ToolContext], Awaitable[Any]]:
        return lambda ctx: call_asyncio(self._run)

    def report(self, call_id: str, from_hook: bool, asked: Change) -> Report:
        if self._events is None:
            return Report({"call": call_id})
        return self._recorder.report_end(self._unit, {}, call=call_id, events=self._events)

    async def _run(self) -> str:
        try:
            events = await self._work()
        except Exception as error:
            self.error = error
            # This text is stored, and a model's own error may show its key.
            raise RuntimeError(f"{self.name} has raised {type(error).__name__}") from None
        self._events = list(map(event_to_json, events))
        return text_of(events[-1].content) if events else ""


def _is_adks_agent(recorder: Recorder, unit: Unit) -> bool:
    """Return whether a unit is that of one of ADK's own agents, in which only callbacks run."""
    nodes, around = list[object](), unit
    while around.parent is not None:
        nodes.append(getattr(around.context, "node", None))
        around = around.parent
    if nodes[0] is not None and not isinstance(nodes[0], BaseAgent):
        return False
    trees = (each for each in (*nodes, recorder.services.root) if isinstance(each, BaseAgent))
    agent = next(filter(None, (tree.find_agent(unit.author) for tree in trees)), None)
    return isinstance(agent, LlmAgent) or type(agent).__module__.startswith("google.adk.")


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]
