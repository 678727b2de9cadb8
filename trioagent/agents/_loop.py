"""The model-and-tools loop.

There is one path. Each step follows from the stored history, so a fresh run is a resumed run
whose history ends with the user's message.
"""

import inspect
from collections.abc import Callable

from trio.lowlevel import disable_ki_protection

from ..models._model import ModelReply, ModelRequest
from ..records._errors import ModelCallLimit, ModelError, RunIncompatible
from ..records._events import ModelMessage
from ..records._parts import Reasoning, Text, ToolCall
from ..records._receipts import effect_of, error_result, may_have_started
from ..records._record import CallRow, Receipt
from ..records._values import describe_error
from ..tools._context import RunContext
from ._agent import Agent, load_tools
from ._attempt import Attempt
from ._host import Host, run_context
from ._reply import to_message
from ._toolbox import Bound, Refusal, Toolbox


async def converse(agent: Agent, host: Host) -> ModelMessage | None:
    """Go on until the model answers, and return that answer unstored; or None, at a stop.

    A round is two commits: the model's message, and its results.
    """
    log = host.log
    toolbox = None

    def context() -> RunContext:
        return run_context(log.row, log.history, host.temp, host.deps)

    while not host.stopping:
        toolbox = await load_tools(agent, context, toolbox)
        if host.stopping:
            break
        if calls := log.history.open_calls:
            plans: list[Bound | Refusal] = [rebind(toolbox, call, log.row.id) for call in calls]
        else:
            message = await _ask(agent, host, toolbox, context)
            if message is None or not (calls := list(message.calls)):
                return message
            # Refusals are stored with their message. An open call is thus one that the code
            # once accepted, and `rebind` can blame the code.
            plans = [toolbox.bind(call) for call in calls]
            log.add(message)
        await _make_calls(host, calls, plans)
    return None


def rebind(toolbox: Toolbox, call: ToolCall, run_id: str) -> Bound:
    plan = toolbox.bind(call)
    if isinstance(plan, Refusal):
        raise RunIncompatible(
            f"run {run_id} has an open call to {call.name} that this code cannot make "
            f"({plan.text}): resume it with the code that began it, or abort it",
            run_id=run_id,
        )
    return plan


async def _ask(
    agent: Agent, host: Host, toolbox: Toolbox, context: Callable[[], RunContext]
) -> ModelMessage | None:
    history, row = host.log.history, host.log.row
    if history.replies >= host.max_model_calls:
        raise ModelCallLimit(
            f"run {row.id} has had {history.replies} model calls and no answer yet: "
            "raise max_model_calls and resume it, or abort it"
        )
    request = ModelRequest(
        instruction=await _instruction(agent, context),
        messages=history.messages,
        tools=toolbox.specs,
        step=history.step,
    )
    if host.stopping:
        return None
    try:
        reply = await _generate(agent, request, host.log.begin_reply())
        # A model may return early because of the stop, so its reply cannot count as whole.
        return None if host.stopping else to_message(row, reply)
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"the model of {agent.name} failed: {describe_error(error)}") from error


@disable_ki_protection
async def _generate(
    agent: Agent, request: ModelRequest, emit: Callable[[Text | Reasoning], None]
) -> ModelReply:
    return await agent.model.generate(request, emit)


@disable_ki_protection
async def _instruction(agent: Agent, context: Callable[[], RunContext]) -> str:
    if isinstance(agent.instruction, str):
        return agent.instruction
    text = agent.instruction(context())
    if inspect.isawaitable(text):
        text = await text
    if not isinstance(text, str):
        raise TypeError(f"the instruction function of {agent.name} must return a string")
    return text


async def _make_calls(host: Host, calls: list[ToolCall], plans: list[Bound | Refusal]) -> None:
    log = host.log
    attempts = []
    for call, plan in zip(calls, plans, strict=True):
        before = log.receipts.get(call.id) or Receipt(
            call_id=call.id, tool=call.name, status="not_started"
        )
        if isinstance(plan, Bound) and not plan.tool.replay and may_have_started(before):
            text = f"The call was interrupted, and must not be repeated. {effect_of(before)}"
            plan = Refusal("CALL_INTERRUPTED", text)
        if isinstance(plan, Bound):
            attempts.append(Attempt(host, plan, before))
        else:
            log.add(error_result(log.row, before, *plan))
            host.closed(CallRow(before, open=False))
    await log.flush()
    for attempt in attempts:
        attempt.start()
    await host.wait_quiet()
    for attempt in attempts:
        attempt.temp_change.apply_to(host.temp)
