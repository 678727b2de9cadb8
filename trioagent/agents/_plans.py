"""Deciding what is to be done about a call, before anything is run."""

import logging

from ..records._errors import RunIncompatible
from ..records._events import change_of
from ..records._history import History
from ..records._lane import Lane
from ..records._parts import ToolCall
from ..records._receipts import may_have_started
from ..records._values import describe_error
from ..tools._context import RunContext
from ..tools._tool import Tool
from ._place import Place
from ._toolbox import Bound, Plan, Settled, Toolbox

logger = logging.getLogger("trioagent")

STOPPED = "The model stopped the call"


async def with_confirmation(place: Place, call: ToolCall, plan: Plan) -> Plan:
    """Have a call ask first if its tool wants that, unless it has been started or asked about."""
    if not isinstance(plan, Bound) or plan.tool.confirm is False or call.id in place.lane.questions:
        return plan
    receipt = place.host.log.receipts.get(call.id)
    if call.kind != "plain" or (receipt is not None and may_have_started(receipt)):
        return plan
    return plan._replace(asks=await asks(plan.tool, call, place.run_context()))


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


async def asks(tool: Tool, call: ToolCall, ctx: RunContext) -> bool:
    try:
        return await tool.needs_confirmation(call.args, ctx)
    except Exception as error:
        text = describe_error(error)
        logger.error("the confirm of %s failed, so it asks: %s", call.name, text, exc_info=error)
        return True
