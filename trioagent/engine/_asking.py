"""Getting an agent's next message: making the request, and passing it between the hooks.

A request that is refused for its size or its media is made anew with less in it, so `before_model`
sees each one that is sent. `on_model_error` is told only once nothing more can be tried. Otherwise
a hook that answers every error would leave the session with a history that no model takes.
"""

import functools
import inspect
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import attrs
import trio
from trio.lowlevel import disable_ki_protection

from ..agents._agent import Agent
from ..agents._compaction import cut_of
from ..agents._hooks import first_of
from ..models._bad_endings import error_for, has_ended_badly
from ..models._reply import checked_reply, is_empty
from ..records._errors import ContextOverflow, MediaRefused, ModelError
from ..records._events import ModelMessage, ToolResult
from ..records._parts import Text, ToolCall
from ..records._request import ModelReply, ModelRequest
from ..tools._context import State, StepContext
from ..tools._tool import Toolset
from ._budgets import check_for_endless_loop
from ._fitting import Fitting
from ._sending import Sender
from ._step import Step
from ._summarising import summarise
from ._toolbox import Toolbox

logger = logging.getLogger("trioagent")

# Gets the reply to a request, and streams it if it is given a `reply_to`.
Send: TypeAlias = Callable[[ModelRequest, int | None], Awaitable[ModelReply]]


class _AskAgain(Exception):
    """A request is to be made anew. This is no `ModelError`, so no hook is told of it."""


async def ask(step: Step, agent: Agent, toolbox: Toolbox) -> ModelMessage:
    """Return the agent's next message, which the caller is to queue."""
    journal, compaction, fitting = step.run.journal, agent.compaction, Fitting(step, agent)
    while True:
        if compaction and (cut := fitting.cut or cut_of(compaction, step.conversation, agent.name)):
            await summarise(step, agent, compaction, cut)
            # The tries begin afresh, as they would in a run that is resumed here. That has an end,
            # because each summary leaves fewer messages to summarise.
            fitting = Fitting(step, agent)
            continue
        instruction = await _instruction(step, agent)
        reply_to, request = journal.row.last_seq, _request(step, instruction, toolbox, fitting)
        for toolset in agent._toolsets:
            request = await _prepared(toolset, request, step)
        fields: dict[str, Any] = {"asked_at": time.time(), "reply_to": reply_to}
        try:
            if step.has_hooks:
                send, state = functools.partial(_send, step, agent, fitting), step.state()
                reply = await ask_between_hooks(step, send, request, state, reply_to)
                fields |= step.change_to_store(state).as_fields()
                if step.branch not in journal.awaiting_reply:  # No model was asked.
                    fields["asked_at"] = None
            else:
                reply = await _send(step, agent, fitting, request, reply_to)
            break
        except _AskAgain:
            await trio.lowlevel.checkpoint()  # A model that refuses at once may not have yielded.
        except (ContextOverflow, MediaRefused):
            # The run fails, but an empty message first stores what later runs are to leave out.
            if fitting.trim is not None and not step.stopping:
                refusal = {"parts": (), "interrupted": True, "trim": fitting.trim}
                journal.add(step.event(ModelMessage, **refusal, **fields))
                await step.stored()
            raise
    # A model may return early because of a stop, so after one its reply cannot count as whole.
    step.check_not_stopping()
    return step.event(
        ModelMessage,
        parts=reply.parts,
        usage=reply.usage,
        model=reply.model,
        finish=reply.finish,
        citations=reply.citations,
        trim=fitting.trim,
        **fields,
    )


def _request(step: Step, instruction: str, toolbox: Toolbox, fitting: Fitting) -> ModelRequest:
    agent, conversation = step.agent, step.conversation
    assert isinstance(agent, Agent)
    settings = agent.settings
    if conversation.progress.has_called and settings.tool_choice not in (None, "auto", "none"):
        # A model that is always forced to call a tool could never answer.
        settings = attrs.evolve(settings, tool_choice=None)
    return ModelRequest(
        agent=agent.name,
        instruction=instruction,
        messages=fitting.messages(),
        tools=toolbox.specs,
        step=conversation.replies_of(agent.name),
        settings=settings,
        output_schema=agent._output.schema if agent._output else None,
    )


async def _send(
    step: Step, agent: Agent, fitting: Fitting, request: ModelRequest, reply_to: int | None
) -> ModelReply:
    """Get a whole reply. If the model says nothing to a tool's result, ask it once more."""
    sender = Sender(step, request, reply_to)
    try:
        reply = await sender.whole_reply(agent.model, agent.fallback)
        while _ignores_a_result(reply, request):
            if step.conversation.progress.has_had_empty_reply:
                logger.warning(
                    "the model of %s has twice said nothing after a tool's result, so its answer "
                    "in run %s is empty",
                    agent.name,
                    step.run.id,
                )
                break
            await sender.set_aside(attrs.evolve(reply, finish="stop"))
            reply = await sender.whole_reply(agent.model, agent.fallback)
    except (ContextOverflow, MediaRefused) as error:
        step.check_not_stopping()
        fitting.plan_next_try(error)
        raise _AskAgain from None
    except ModelError:
        # No reply has shown that the trim helps, so it must not be stored with a hook's reply.
        fitting.trim = None
        raise
    return reply


def _ignores_a_result(reply: ModelReply, request: ModelRequest) -> bool:
    if not is_empty(reply) or reply.finish == "refusal":
        return False
    return bool(request.messages) and isinstance(request.messages[-1], ToolResult)


async def ask_between_hooks(
    step: Step, send: Send, request: ModelRequest, state: State, reply_to: int | None = None
) -> ModelReply:
    """Get one reply, from `send` or a hook. The hooks make their changes in `state`."""
    ctx, after = StepContext(**step.context_fields(state)), step.hooks("after_model")
    for hook in step.hooks("before_model"):
        if isinstance(value := await hook(ctx, request), ModelRequest):
            request = value
        elif value is not None:
            check_for_endless_loop(step.run, step.run.journal.history.other_replies, "replies")
            return _to_reply(value, "before_model")
    try:
        # A reply that a hook may yet take back is not streamed, so it is given no `reply_to`.
        reply = await send(request, None if after else reply_to)
    except ModelError as error:
        step.check_not_stopping()
        if (value := await first_of(step.hooks("on_model_error"), ctx, request, error)) is None:
            raise
        reply = _to_reply(value, "on_model_error")
    for hook in after:
        step.check_not_stopping()
        if (value := await hook(ctx, request, reply)) is not None:
            reply = _replaced(reply, _to_reply(value, "after_model"))
    return _checked_again(reply) if after else reply


def _replaced(reply: ModelReply, other: ModelReply) -> ModelReply:
    """Return a hook's reply, which keeps the cost of the model's, and a cut or a refusal."""
    finish = other.finish or (reply.finish if reply.finish in ("length", "refusal") else None)
    return attrs.evolve(other, usage=reply.usage, model=reply.model, finish=finish)


def _checked_again(reply: ModelReply) -> ModelReply:
    """Copy a reply that hooks may have kept, or changed in place. Its calls keep their ids."""
    ids = (part.id for part in reply.parts if isinstance(part, ToolCall))
    checked = checked_reply(reply).parts
    parts = [attrs.evolve(p, id=next(ids)) if isinstance(p, ToolCall) else p for p in checked]
    return attrs.evolve(reply, parts=tuple(parts))


# These two call the user's code, so Ctrl-C may be raised in them.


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
    # A hook may hand on the reply of a model that it has asked itself.
    if has_ended_badly(reply := checked_reply(value)) and hook != "after_model":
        raise error_for(reply, f"the model whose reply {hook} returned")
    return reply
