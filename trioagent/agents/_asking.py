"""One request to a model, with its hooks and its fallback."""

import inspect
import logging
import time
from typing import Any

import attrs
from trio.lowlevel import disable_ki_protection

from ..models._model import Model
from ..records._errors import ModelCallLimit, ModelError
from ..records._events import ModelMessage, Summary
from ..records._parts import Text, ToolCall, text_of
from ..records._request import ModelReply, ModelRequest
from ..records._values import describe_error
from ._agent import Agent
from ._compaction import Compaction, cut_of, request_for
from ._hooks import first_of
from ._place import Place
from ._probe import probe
from ._reply import Draft, checked
from ._toolbox import Toolbox

logger = logging.getLogger("trioagent")


async def ask(place: Place, agent: Agent, toolbox: Toolbox) -> ModelMessage:
    """Return the next message, not yet queued."""
    host, lane = place.host, place.lane
    if host.log.history.replies >= host.max_model_calls:
        raise ModelCallLimit(
            f"run {host.log.row.id} has had {host.log.history.replies} model calls, which is its "
            "limit: raise max_model_calls and resume it, or abort it"
        )
    instruction = await _instruction(place, agent)
    settings, reply_to = agent.settings, host.log.row.last_seq
    if lane.turn.called and settings.tool_choice not in (None, "auto", "none"):
        settings = attrs.evolve(settings, tool_choice=None)
    request = ModelRequest(
        agent=agent.name,
        instruction=instruction,
        messages=lane.messages,
        tools=toolbox.specs,
        step=lane.step(agent.name),
        settings=settings,
        output_schema=agent._output.schema if agent._output else None,
    )
    for toolset in agent._toolsets:
        request = await _prepared(toolset, request, place)
    fields: dict[str, Any] = {"asked_at": time.time()}
    if host.hooks or agent.hooks:
        reply = await _with_hooks(place, agent, request, reply_to, state := place.state())
        fields |= place.keep(state).as_fields()
    else:
        reply = await _with_fallback(place, agent, request, reply_to)
    # A model may return early because of the stop, so its reply cannot count as whole.
    place.check()
    return place.event(
        ModelMessage, parts=reply.parts, usage=reply.usage, reply_to=reply_to, **fields
    )


async def compact(place: Place, agent: Agent, compaction: Compaction) -> None:
    if cut := cut_of(compaction, place.lane):
        request = request_for(compaction, agent.name, place.lane.settled[:cut])
        if compaction.model is None:
            reply = await _with_fallback(place, agent, request, None)
        else:
            reply = await _generate(place, compaction.model, request, None)
        place.check()
        if not (text := text_of(reply.parts)).strip():
            raise ModelError(
                f"the model of {agent.name} gave an empty summary: resume to ask again"
            )
        place.host.log.add(place.event(Summary, text=text, replaces=cut, usage=reply.usage))
        await place.stored()


async def _with_hooks(
    place: Place, agent: Agent, request: ModelRequest, reply_to: int, state: Any
) -> ModelReply:
    ctx, after = place.step_context(state), place.hooks("after_model")
    for hook in place.hooks("before_model"):
        if isinstance(value := await hook(ctx, request), ModelRequest):
            request = value
        elif value is not None:
            return _to_reply(value, "before_model")
    try:
        # What a hook may yet take back is not shown.
        reply = await _with_fallback(place, agent, request, None if after else reply_to)
    except ModelError as error:
        place.check()
        if (value := await first_of(place.hooks("on_model_error"), ctx, request, error)) is None:
            raise
        reply = _to_reply(value, "on_model_error")
    for hook in after:
        place.check()
        if (value := await hook(ctx, request, reply)) is not None:
            reply = attrs.evolve(_to_reply(value, "after_model"), usage=reply.usage)
    return reply


async def _with_fallback(
    place: Place, agent: Agent, request: ModelRequest, reply_to: int | None
) -> ModelReply:
    try:
        return await _generate(place, agent.model, request, reply_to)
    except ModelError as error:
        if agent.fallback is None:
            raise
        logger.warning("the model of %s failed, so its fallback is asked: %s", agent.name, error)
    return await _generate(place, agent.fallback, request, reply_to)


async def _generate(
    place: Place, model: Model, request: ModelRequest, reply_to: int | None
) -> ModelReply:
    """With None for `reply_to`, readers are shown nothing of the reply."""
    host = place.host
    replies: list[ModelReply] = []
    host.budget.check()
    place.check()
    draft = Draft(host.log.row.id, place.agent.name, place.branch, reply_to or 0)
    host.log.begin_reply(None if reply_to is None else draft)
    try:
        with host.tracer._model(model, request, replies):
            replies.append(checked(await _call(model, request, draft)))
    except Exception as error:
        if not host.stopping and reply_to is not None and (partial := draft.cut()):
            host.log.add(partial)
            await host.stored()
        if isinstance(error, ModelError):
            raise
        raise ModelError(f"the model of {request.agent} failed: {describe_error(error)}") from error
    host.budget.spend(replies[0].usage)
    return replies[0]


@disable_ki_protection
async def _call(model: Model, request: ModelRequest, draft: Draft) -> ModelReply:
    if (listener := probe.get()) is not None:
        return await listener.model(draft, request, lambda: model.generate(request, draft.emit))
    return await model.generate(request, draft.emit)


@disable_ki_protection
async def _instruction(place: Place, agent: Agent) -> str:
    text: Any = agent.instruction
    if not isinstance(text, str):
        text = text(place.run_context())
        text = await text if inspect.isawaitable(text) else text
    if not isinstance(text, str):
        raise TypeError(f"the instruction function of {agent.name} must return a string")
    return text if agent._output is None else f"{text}\n\n{agent._output.instruction}".lstrip()


@disable_ki_protection
async def _prepared(toolset: Any, request: ModelRequest, place: Place) -> ModelRequest:
    prepared = await toolset.prepare(request, place.run_context())
    if not isinstance(prepared, ModelRequest):
        raise TypeError(f"{type(toolset).__name__}.prepare must return a ModelRequest")
    return prepared


def _to_reply(value: object, hook: str) -> ModelReply:
    if isinstance(value, str | ToolCall):
        value = ModelReply([Text(value) if isinstance(value, str) else value])
    if not isinstance(value, ModelReply):
        raise TypeError(f"{hook} may return a string or a ModelReply, not {type(value).__name__}")
    return checked(value)
