"""The model-and-tools loop.

There is one path. Each step follows from the stored history, so a fresh run is a resumed run
whose history ends with the user's message.
"""

import inspect
from collections.abc import Callable

from trio.lowlevel import disable_ki_protection

from ..records._errors import ModelCallLimit, ModelError, RunIncompatible
from ..records._events import ModelMessage
from ..records._history import History
from ..records._parts import Reasoning, Text, ToolCall
from ..records._request import ModelReply, ModelRequest
from ..records._values import describe_error
from ..tools._context import RunContext
from ._agent import Agent, load_tools, prepare
from ._attempt import Bound
from ._calls import STOPPED, make_calls
from ._host import Host, run_context
from ._probe import probe
from ._reply import to_message
from ._toolbox import Refusal, Toolbox


async def converse(agent: Agent, host: Host) -> bool:
    """Go on until the model has answered and no tool is live, and return True; or until a stop.

    A round is two commits: the model's message, and its results. The last answer may be left
    queued, to be stored with the run's end.
    """
    log, history = host.log, host.log.history
    toolbox = None

    def context() -> RunContext:
        return run_context(log.row, history, host.temp, host.deps)

    while True:
        while any(attempt.closed for attempt in host.attempts.values()):  # Cleanups are running.
            await host.changed()
        for attempt in host.attempts.values():
            attempt.report()
        if not log.idle:
            await host.stored()
        if host.stopping:
            return False
        calls = [call for call in history.unfinished_calls if call.id not in host.attempts]
        if history.answered and not calls:
            if not host.attempts:
                return True
            if not any(attempt.has_news for attempt in host.attempts.values()):
                await host.changed()
            continue

        toolbox = await load_tools(agent, context, toolbox)
        if host.stopping:
            return False
        if calls:
            plans = [rebind(toolbox, call, history, log.row.id) for call in calls]
            await make_calls(host, calls, plans)
        elif (message := await _ask(agent, host, toolbox, context)) is None:
            return False
        elif calls := list(message.calls):
            # Refusals are stored with their message. An open call is thus one that the code
            # once accepted, and `rebind` can blame the code.
            plans = [toolbox.bind(call) for call in calls]
            log.add(message := toolbox.classify(message, plans))
            await make_calls(host, message.calls, plans)
        else:
            nothing_new = log.idle and log.row.last_seq == message.reply_to and not host.attempts
            log.add(message)
            if nothing_new:
                return True


def rebind(toolbox: Toolbox, call: ToolCall, history: History, run_id: str) -> Bound | Refusal:
    """Plan an unfinished call of an earlier owner's."""
    if call.id in history.jobs.halted:
        return Refusal("TOOL_STOPPED", STOPPED)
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
    history = host.log.history
    if history.replies >= host.max_model_calls:
        raise ModelCallLimit(
            f"run {host.log.row.id} has had {history.replies} model calls, which is its limit: "
            "raise max_model_calls and resume it, or abort it"
        )
    request = ModelRequest(
        instruction=await _instruction(agent, context),
        messages=history.messages,
        tools=toolbox.specs,
        step=history.step,
    )
    row = host.log.row
    if agent._toolsets:
        request = await prepare(agent, request, context())
    if host.stopping:
        return None
    try:
        reply = await _generate(agent, row.id, request, host.log.begin_reply())
        # A model may return early because of the stop, so its reply cannot count as whole.
        return None if host.stopping else to_message(row, reply)
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"the model of {agent.name} failed: {describe_error(error)}") from error


@disable_ki_protection
async def _generate(
    agent: Agent, run_id: str, request: ModelRequest, emit: Callable[[Text | Reasoning], None]
) -> ModelReply:
    if (listener := probe.get()) is not None:
        return await listener.model(run_id, request, lambda: agent.model.generate(request, emit))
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
