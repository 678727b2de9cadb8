"""Getting a model's next reply: within the run's limits, between its hooks, with its fallback.

Every request to a model passes through `_request`. That is where the limits are checked, and where
a known stop keeps the request from being sent, so nothing is billed after a stop.

A reply that is cut off is stored as interrupted, and never counts as whole. A resume asks again.
"""

import inspect
import logging
import time
from typing import Any

import attrs
import trio
from trio.lowlevel import disable_ki_protection

from ..agents._agent import Agent
from ..agents._compaction import Compaction, cut_of, request_for
from ..agents._hooks import first_of
from ..models._model import Model
from ..models._reply import Draft, checked_reply
from ..records._errors import ModelCallLimit, ModelError
from ..records._events import ModelMessage, Summary, Usage, text_of
from ..records._limits import STEPS_A_MODEL_CALL
from ..records._parts import Text, ToolCall
from ..records._request import ModelReply, ModelRequest
from ..records._values import describe_error
from ..stopping._reasons import OverBudget
from ..tools._context import State, StepContext
from ..tools._tool import Toolset
from ._live_run import LiveRun
from ._probe import probe
from ._step import Paused, Step
from ._toolbox import Toolbox
from ._tracer import NO_SPAN

logger = logging.getLogger("trioagent")


async def ask(step: Step, agent: Agent, toolbox: Toolbox) -> ModelMessage:
    """Return the agent's next message, which the caller is to queue."""
    journal, conversation = step.run.journal, step.conversation
    instruction = await _instruction(step, agent)
    settings, reply_to = agent.settings, journal.row.last_seq
    if conversation.progress.has_called and settings.tool_choice not in (None, "auto", "none"):
        settings = attrs.evolve(settings, tool_choice=None)  # Or it could never answer.
    request = ModelRequest(
        agent=agent.name,
        instruction=instruction,
        messages=conversation.messages,
        tools=toolbox.specs,
        step=conversation.replies_of(agent.name),
        settings=settings,
        output_schema=agent._output.schema if agent._output else None,
    )
    for toolset in agent._toolsets:
        request = await _prepared(toolset, request, step)
    fields: dict[str, Any] = {"asked_at": time.time()}
    if step.has_hooks:
        reply = await ask_between_hooks(
            step, agent.model, request, state := step.state(), agent.fallback, reply_to
        )
        fields |= step.change_to_store(state).as_fields()
        if step.branch not in journal.awaiting_reply:  # A hook has replied, and no model was asked.
            fields["asked_at"] = None
    else:
        reply = await _request(step, agent.model, agent.fallback, request, reply_to)
    # A model may return early because of a stop, so after one its reply cannot count as whole.
    step.check_not_stopping()
    return step.event(
        ModelMessage,
        parts=reply.parts,
        usage=reply.usage,
        model=reply.model,
        finish=reply.finish,
        citations=reply.citations,
        reply_to=reply_to,
        **fields,
    )


async def compact(step: Step, agent: Agent, compaction: Compaction) -> None:
    """Have the conversation's older messages summarised, if there are too many."""
    if not (cut := cut_of(compaction, step.conversation)):
        return
    request = request_for(compaction, agent.name, step.conversation.placed[:cut])
    if compaction.model is None:
        reply = await _request(step, agent.model, agent.fallback, request, None)
    else:
        reply = await _request(step, compaction.model, None, request, None)
    step.check_not_stopping()
    if not (text := text_of(reply.parts)).strip():
        raise ModelError(f"the model of {agent.name} gave an empty summary: resume to ask again")
    summary = step.event(Summary, text=text, replaces=cut, usage=reply.usage, model=reply.model)
    step.run.journal.add(summary)
    await step.stored()


async def ask_between_hooks(
    step: Step,
    model: Model,
    request: ModelRequest,
    state: State,
    fallback: Model | None = None,
    reply_to: int | None = None,
) -> ModelReply:
    """Get one reply, from a model or a hook. The hooks make their changes in `state`."""
    ctx, after = StepContext(**step.context_fields(state)), step.hooks("after_model")
    for hook in step.hooks("before_model"):
        if isinstance(value := await hook(ctx, request), ModelRequest):
            request = value
        elif value is not None:
            check_for_endless_loop(step.run, step.run.journal.history.other_replies, "replies")
            return _to_reply(value, "before_model")
    try:
        # A reply that a hook may yet take back is not streamed, so it is given no `reply_to`.
        streams_to = None if after else reply_to
        reply = await _request(step, model, fallback, request, streams_to)
    except ModelError as error:
        step.check_not_stopping()
        if (value := await first_of(step.hooks("on_model_error"), ctx, request, error)) is None:
            raise
        reply = _to_reply(value, "on_model_error")
    for hook in after:
        step.check_not_stopping()
        if (value := await hook(ctx, request, reply)) is not None:
            paid: dict[str, Any] = {"usage": reply.usage, "model": reply.model}
            reply = attrs.evolve(_to_reply(value, "after_model"), **paid)
    return _checked_again(reply) if after else reply


def _checked_again(reply: ModelReply) -> ModelReply:
    """Copy a reply that hooks may have kept, or changed in place. Its calls keep their ids."""
    ids = (part.id for part in reply.parts if isinstance(part, ToolCall))
    checked = checked_reply(reply).parts
    parts = [attrs.evolve(p, id=next(ids)) if isinstance(p, ToolCall) else p for p in checked]
    return attrs.evolve(reply, parts=tuple(parts))


async def _request(
    step: Step, model: Model, fallback: Model | None, request: ModelRequest, reply_to: int | None
) -> ModelReply:
    """Get one reply, from `model` or else its fallback. With no `reply_to`, nothing is streamed."""
    await _reserve_model_call(step)
    try:
        return await _generate(step, model, request, reply_to)
    except ModelError as error:
        if fallback is None:
            raise
        name = step.agent.name
        logger.warning("the model of %s failed, so its fallback is asked: %s", name, error)
    return await _generate(step, fallback, request, reply_to)


async def _generate(
    step: Step, model: Model, request: ModelRequest, reply_to: int | None
) -> ModelReply:
    run, journal = step.run, step.run.journal
    _check_tokens(run)
    step.check_may_begin_more()
    draft = Draft(run.id, step.agent.name, step.branch, reply_to or 0)
    journal.begin_request(None if reply_to is None else draft)
    replies: list[ModelReply] = []  # The span looks in here as it ends.
    try:
        with run.tracer._model(model, request, replies) if run.tracer else NO_SPAN:
            replies.append(checked_reply(await _call(model, request, draft)))
    except Exception as error:
        # Readers have seen this much, so it is stored. Under a stop, the supervisor does that.
        if not run.stopping and reply_to is not None and (partial := draft.cut()):
            journal.add(partial)
            await journal.stored()
        if isinstance(error, ModelError):
            raise
        raise ModelError(f"the model of {request.agent} failed: {describe_error(error)}") from error
    _spend_tokens(run, replies[0].usage)
    return replies[0]


# The limits.


async def _reserve_model_call(step: Step) -> None:
    """Take one of the run's `max_model_calls`, or raise `ModelCallLimit` if none is left.

    Replies that are on their way count too, or every branch of a `Parallel` would take the same
    last one. A reservation lasts until its reply is stored. If none comes, the run is ending.
    A summary needs one too, so that none is paid for at the limit, and gives it back.
    """
    run, journal, history = step.run, step.run.journal, step.run.journal.history
    while history.model_calls < run.settings.max_model_calls:
        if step.winding_down:  # A reservation that is never used would hold up other branches.
            raise Paused
        if history.model_calls + len(journal.awaiting_reply) < run.settings.max_model_calls:
            journal.awaiting_reply.add(step.branch)
            return
        await journal.changed()
    # Failing at once would cut off the calls of the last replies just as they start. The wait has
    # an end, because a tool may be waiting for something that this branch was to do.
    with trio.move_on_after(run.settings.grace):
        while history.has_calls_to_finish:
            await journal.changed()
    raise ModelCallLimit(
        f"run {run.id} has had {history.model_calls} model calls, which is its limit: "
        "raise max_model_calls and resume it, or abort it"
    )


def check_for_endless_loop(run: LiveRun, count: int, what: str) -> None:
    """Raise `ModelCallLimit` if a run has taken too many steps or replies that need no model."""
    if count >= STEPS_A_MODEL_CALL * run.settings.max_model_calls:
        raise ModelCallLimit(
            f"run {run.id} has taken {count:,} {what}, which is the limit for its "
            "max_model_calls: check whether a loop never ends"
        )


def spend_and_check_tokens(run: LiveRun, usage: Usage) -> None:
    """Count a reply that came unasked. No request follows to check the limit, so this does."""
    _spend_tokens(run, usage)
    _check_tokens(run)


def _check_tokens(run: LiveRun) -> None:
    """Stop this run, or one that it is nested in, if that has used up its `max_tokens`."""
    if run.parent is not None:
        _check_tokens(run.parent)
    limit = run.settings.max_tokens
    if limit is not None and run.has_own_budget and run.tokens_spent >= limit:
        run.scope.stop(OverBudget(f"it has used {run.tokens_spent:,} of {limit:,} tokens"))


def _spend_tokens(run: LiveRun, usage: Usage) -> None:
    """Count a reply's tokens for this run, and for each one that it is nested in."""
    run.tokens_spent += usage.tokens
    if run.settings.max_tokens is not None and run.has_own_budget and not run.warned_of_no_usage:
        run.warned_of_no_usage = usage.input_tokens is None and usage.output_tokens is None
        if run.warned_of_no_usage:
            logger.warning("a model has reported no usage, so max_tokens cannot count its reply")
    if run.parent is not None:
        _spend_tokens(run.parent, usage)


# The user's code, in which Ctrl-C may be raised.


@disable_ki_protection
async def _call(model: Model, request: ModelRequest, draft: Draft) -> ModelReply:
    if (listener := probe.get()) is not None:
        return await listener.model(draft, request, lambda: model.generate(request, draft.emit))
    return await model.generate(request, draft.emit)


@disable_ki_protection
async def _instruction(step: Step, agent: Agent) -> str:
    text: Any = agent.instruction
    if not isinstance(text, str):
        text = text(step.run_context())
        text = await text if inspect.isawaitable(text) else text
    if not isinstance(text, str):
        raise TypeError(f"the instruction function of {agent.name} must return a string")
    return text if agent._output is None else f"{text}\n\n{agent._output.instruction}".lstrip()


@disable_ki_protection
async def _prepared(toolset: Toolset, request: ModelRequest, step: Step) -> ModelRequest:
    prepared = await toolset.prepare(request, step.run_context())
    if not isinstance(prepared, ModelRequest):
        raise TypeError(f"{type(toolset).__name__}.prepare must return a ModelRequest")
    return prepared


def _to_reply(value: object, hook: str) -> ModelReply:
    if isinstance(value, str | ToolCall):
        value = ModelReply([Text(value) if isinstance(value, str) else value])
    if not isinstance(value, ModelReply):
        raise TypeError(f"{hook} may return a string or a ModelReply, not {type(value).__name__}")
    return checked_reply(value)
