"""Deciding what is to be done about a call, before anything is run."""

import logging

from ..records._errors import RunIncompatible
from ..records._events import change_of
from ..records._history import History
from ..records._lane import Lane
from ..records._parts import ToolCall
from ..records._values import describe_error
from ..tools._context import RunContext
from ._place import Place
from ._toolbox import Bound, Plan, Settled, Toolbox

logger = logging.getLogger("trioagent")

STOPPED = "The model stopped the call"


async def plan_new(place: Place, toolbox: Toolbox, call: ToolCall) -> Plan:
    plan = toolbox.bind(call)
    if isinstance(plan, Bound) and plan.tool.confirm is not False:
        return plan._replace(asks=await _asks(plan, call, place.run_context()))
    return plan


def plan_stored(
    toolbox: Toolbox, call: ToolCall, lane: Lane, history: History, run_id: str
) -> Plan:
    """Plan an unfinished call that needs no answer, or has it."""
    if call.id in lane.jobs.halted:
        return Settled(STOPPED, "TOOL_STOPPED")
    answer = history.answers.get(call.id)
    question = answer and lane.questions[call.id]
    if answer and question and question.kind == "result":
        return Settled(answer.value, None, change_of(question))
    if answer and question and question.kind == "confirm" and not answer.value:
        return Settled("The user declined this call, so it was not made.", "DECLINED")
    plan = toolbox.bind(call)
    if isinstance(plan, Settled):
        raise RunIncompatible(
            f"run {run_id} has an open call to {call.name} that this code cannot make "
            f"({plan.value}): resume it with the code that began it, or abort it",
            run_id=run_id,
        )
    return plan


async def _asks(plan: Bound, call: ToolCall, ctx: RunContext) -> bool:
    try:
        return await plan.tool.needs_confirmation(call.args, ctx)
    except Exception as error:
        text = describe_error(error)
        logger.error("the confirm of %s failed, so it asks: %s", call.name, text, exc_info=error)
        return True
