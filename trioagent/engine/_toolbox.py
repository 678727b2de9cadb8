"""The tools that an agent has on offer, and the plan for each call to them.

Planning runs no tool and stores nothing. It is done before a model's message is stored, so that a
call with an unknown tool or bad arguments has its error in the same transaction. A stored call
that is still open was therefore once accepted. If a resume cannot make it, the code has changed,
and the run is left as it is for code that can.
"""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
from trio.lowlevel import disable_ki_protection

from ..agents._agent import STOP_STREAMING, Agent, Lineage, spec_of, specs_of, transfer_tools
from ..records._calls import ErrorCode
from ..records._errors import RunIncompatible
from ..records._events import Answer, Question, change_of
from ..records._parts import ToolCall
from ..records._questions import Questions
from ..records._state import NO_CHANGE, Change
from ..records._values import copy_json, describe_error, dumps
from ..tools._context import RunContext
from ..tools._function import to_tool
from ..tools._slips import without_slips
from ..tools._tool import InvalidArguments, Tool
from ._attempt import Invoke
from ._resources import revive
from ._stop_streaming import StopStreaming

logger = logging.getLogger("trioagent")

_STOP_TOOL = StopStreaming()


class ReadyCall(NamedTuple):
    """The plan for a call that can be made, though it may have to be confirmed first."""

    tool: Tool
    invoke: Invoke
    asks_first: bool = False


class SkippedCall(NamedTuple):
    """The plan for a call that gets its result with no attempt. With a `code`, that is an error."""

    value: Any
    code: ErrorCode | None
    change: Change = NO_CHANGE
    max_chars: int | None = None


Plan: TypeAlias = ReadyCall | SkippedCall


class Toolbox:
    """An agent's tools at one moment: its own, the built-in ones, and those of its toolsets."""

    __slots__ = ("_lineage", "_tools", "_toolsets", "specs")

    def __init__(self, lineage: Lineage, from_toolsets: Sequence[Tool] = ()) -> None:
        agent = lineage[-1]
        assert isinstance(agent, Agent)
        self._lineage, self._toolsets = lineage, agent._toolsets
        # Most agents have only their fixed tools, so all their steps share these two.
        self._tools, self.specs = agent._fixed_tools, agent._fixed_specs
        if more := [*transfer_tools(lineage), *from_toolsets]:
            tools = [*self._tools.values(), *more]
            self._tools, self.specs = {t.name: t for t in tools}, specs_of(agent.name, tools)
        if any(tool.background for tool in self._tools.values()):
            self._tools = {**self._tools, STOP_STREAMING: _STOP_TOOL}
            self.specs += (spec_of(_STOP_TOOL),)

    @disable_ki_protection
    async def refreshed(self, ctx: RunContext) -> "Toolbox":
        """Return the toolbox with what the agent's toolsets offer now.

        A schema is slow to build, so a tool that is on offer again is used again.
        """
        tools = []
        for toolset in self._toolsets:
            await revive(toolset)
            for tool in map(to_tool, await toolset.get_tools(ctx)):
                known = self._tools.get(tool.name)
                tools.append(known if known is not None and known == tool else tool)
        return Toolbox(self._lineage, tools)

    def plan_new(self, calls: tuple[ToolCall, ...]) -> tuple[tuple[ToolCall, ...], list[Plan]]:
        """Plan the calls that a model has just made, and return them as they are to be stored.

        A slip of form is corrected in the call itself. So hooks, a person who confirms the call and
        a later worker all see the arguments that the tool gets. The `kind` of each call is set too,
        so that a history can be read without the agent's code.
        """
        plans = list(map(self.plan, calls))
        if SkippedCall in map(type, plans):
            planned = list(map(self._corrected, calls, plans))
            calls, plans = tuple(call for call, _ in planned), [plan for _, plan in planned]
        if STOP_STREAMING in self._tools:
            calls = tuple(map(_with_kind, calls, plans))
        return calls, plans

    def _corrected(self, call: ToolCall, plan: Plan) -> tuple[ToolCall, Plan]:
        tool = self._tools.get(call.name)
        if isinstance(plan, ReadyCall) or tool is None or call.error is not None:
            return call, plan
        corrected = attrs.evolve(call, args=without_slips(call.args, tool.parameters))
        if dumps(corrected.args) == dumps(dict(call.args)):
            return call, plan
        # If that is refused too, the model is told only of what is still wrong.
        plan = self.plan(corrected)
        return corrected if isinstance(plan, ReadyCall) else call, plan

    def plan(self, call: ToolCall) -> Plan:
        """Plan a call with its arguments as they stand."""
        # A stored request to stop is carried out even if no background tool is left on offer.
        tool = _STOP_TOOL if call.kind == "stop" else self._tools.get(call.name)
        if tool is None:
            known = ", ".join(self._tools) or "none"
            text = f"There is no tool named {call.name!r}. The tools are: {known}."
            return SkippedCall(text, "UNKNOWN_TOOL")
        try:
            if call.error is not None:
                raise InvalidArguments(call.error)
            # The tool gets a copy, or by changing its arguments it would change the history.
            return ReadyCall(tool, tool.bind(copy_json(call.args)))
        except InvalidArguments as error:
            return SkippedCall(f"Invalid arguments for {call.name}: {error}", "INVALID_ARGUMENTS")

    def plan_stored(self, call: ToolCall, questions: Questions, run_id: str) -> Plan:
        """Plan a stored call that is unfinished, and waits for no answer."""
        asked, answer, _ = questions.ended.get(call.id, (None, None, 0))
        if isinstance(asked, Question) and (skipped := _as_answered(asked, answer)):
            tool = self._tools.get(call.name)
            return skipped._replace(max_chars=tool.max_result_chars) if tool else skipped
        if isinstance(plan := self.plan(call), SkippedCall):
            if plan.code == "UNKNOWN_TOOL":
                # A worker gives up on a run that its code does not fit, and an outage passes.
                for toolset in self._toolsets:
                    toolset._raise_if_down()
            raise RunIncompatible(
                f"run {run_id} has an open call to {call.name} that this code cannot make "
                f"({plan.value}): resume it with the code that began it, or abort it",
                run_id=run_id,
            )
        return plan


def _as_answered(asked: Question, answer: Answer | None) -> SkippedCall | None:
    """Return the plan of a call whose question has ended, or None if its tool is to be called.

    `answer` is None if the question has expired.
    """
    is_confirm = asked.kind == "confirm"
    rest = ", so it was not made." if is_confirm else ". Its tool had started."
    if answer is None:
        return SkippedCall(f"This call got no answer within {asked.timeout:g} s{rest}", "EXPIRED")
    if answer.declined is not None or (is_confirm and not answer.value):
        why = f" The reason given: {answer.declined}" if answer.declined else ""
        return SkippedCall(f"The user declined this call{rest}{why}", "DECLINED")
    return SkippedCall(answer.value, None, change_of(asked)) if asked.kind == "result" else None


def _with_kind(call: ToolCall, plan: Plan) -> ToolCall:
    if isinstance(plan, SkippedCall):
        return call
    if plan.tool is _STOP_TOOL:
        return attrs.evolve(call, kind="stop")
    return attrs.evolve(call, kind="background") if plan.tool.background else call


async def needs_confirmation(tool: Tool, call: ToolCall, ctx: RunContext) -> bool:
    """Return whether a call must wait for a yes. If the tool cannot tell, it must."""
    try:
        return await tool.needs_confirmation(copy_json(call.args), ctx)
    except Exception as error:
        text = describe_error(error)
        logger.error("the confirm of %s failed, so it asks: %s", call.name, text, exc_info=error)
        return True
