"""Deciding what is to be done about a call, before anything is run."""

import logging
from collections.abc import Sequence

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


async def add_confirmations(place: Place, calls: Sequence[ToolCall], plans: list[Plan]) -> None:
    """Have each call ask first if its tool wants that, unless it was started or asked about."""
    for index, plan in enumerate(plans):
        if isinstance(plan, Bound) and plan.tool.confirm is not False:
            call = calls[index]
            receipt = place.host.log.receipts.get(call.id)
            started = receipt is not None and may_have_started(receipt)
            if call.kind == "plain" and not started and call.id not in place.lane.questions:
                plans[index] = plan._replace(asks=await asks(plan.tool, call, place.run_context()))
                place.check()


def plan_stored(
    toolbox: Toolbox, call: ToolCall, lane: Lane, history: History, run_id: str
) -> Plan:
    """Plan an unfinished call that needs no answer, or has it."""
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
