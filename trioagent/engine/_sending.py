"""Sending one request to a model or its fallback, and judging how the reply has ended.

Every request passes through `Sender.send`. That is where the limits are checked, and where a known
stop keeps the request from being sent, so nothing is billed after a stop.

A reply that is cut off or set aside is stored as interrupted, without its calls, and never counts
as whole. A resume asks again. What it has cost is stored with it, even if it has no text.
"""

import logging

import attrs
from trio.lowlevel import disable_ki_protection

from ..models._bad_endings import bill_in, error_for, has_ended_badly
from ..models._model import Model
from ..models._reply import Draft, checked_reply
from ..records._errors import ContextOverflow, MediaRefused, ModelError
from ..records._request import ModelReply, ModelRequest
from ..records._values import describe_error
from ._budgets import check_tokens, reserve_model_call, spend_tokens
from ._fitting import with_less_media_of_tools
from ._probe import probe
from ._step import Step
from ._tracer import NO_SPAN

logger = logging.getLogger("trioagent")


class Sender:
    """One request, which may be sent more than once. With no `reply_to`, nothing is streamed."""

    __slots__ = ("_draft", "_reply_to", "_request", "_step")

    def __init__(self, step: Step, request: ModelRequest, reply_to: int | None) -> None:
        self._step, self._request, self._reply_to = step, request, reply_to

    async def whole_reply(self, model: Model, fallback: Model | None) -> ModelReply:
        """Return a reply that has ended well, from `model` or else its fallback.

        After `ContextOverflow` or `MediaRefused` the caller sends less, and the history stays that
        way. A mere outage of `model` must not shorten the history, so those two errors are raised
        only if `model` itself has given them.
        """
        name = self._step.agent.name
        try:
            reply = await self.send(model)
            has_another_try = self._request.is_summary and reply.finish == "length"
            if has_ended_badly(reply) and not has_another_try:
                await self.set_aside(reply)
                raise error_for(reply, f"the model of {self._request.agent}")
            return reply
        except ModelError as error:
            if fallback is None:
                raise
            logger.warning("the model of %s failed, so its fallback is asked: %s", name, error)
            first = error
        try:
            if isinstance(first, ContextOverflow | MediaRefused):
                return await self.whole_reply(fallback, None)
            return await self._reply_in_an_outage(fallback)
        except ModelError as error:
            if isinstance(first, ContextOverflow | MediaRefused):
                logger.warning("the fallback of %s failed too: %s", name, error)
                raise first from first.__cause__
            if isinstance(error, ContextOverflow | MediaRefused):
                text = f"the model of {name} failed ({first}), and so did its fallback: {error}"
                raise ModelError(text) from error
            raise

    async def _reply_in_an_outage(self, fallback: Model) -> ModelReply:
        """Ask the fallback. If it refuses, leave out the tools' media, for this request only."""
        whole = self._request
        smaller = with_less_media_of_tools(whole)
        try:
            while True:
                try:
                    return await self.whole_reply(fallback, None)
                except (ContextOverflow, MediaRefused) as error:
                    if (request := next(smaller, None)) is None:
                        raise
                    text = "the fallback of %s is asked again with less of its tools' media: %s"
                    logger.warning(text, self._step.agent.name, error)
                    self._request = request
        finally:
            self._request = whole

    async def send(self, model: Model) -> ModelReply:
        """Return the model's reply, however that has ended."""
        step, request, reply_to = self._step, self._request, self._reply_to
        run, journal = step.run, step.run.journal
        await reserve_model_call(step)
        check_tokens(run)
        step.check_may_begin_more()
        draft = self._draft = Draft(run.id, step.agent.name, step.branch, reply_to or 0)
        journal.begin_request(None if reply_to is None else draft)
        replies: list[ModelReply] = []  # The span looks in here as it ends.
        try:
            with run.tracer._model(model, request, replies) if run.tracer else NO_SPAN:
                replies.append(checked_reply(await _call(model, request, draft), draft.calls))
        except Exception as error:
            # Readers have seen this much, so it is stored. Under a stop, the supervisor does that.
            if not run.stopping and reply_to is not None and (partial := draft.cut()):
                journal.add(partial)
                await journal.stored()
            if isinstance(error, ModelError):
                raise
            text = f"the model of {request.agent} failed: {describe_error(error)}"
            raise ModelError(text) from error
        spend_tokens(run, replies[0].usage)
        return replies[0]

    async def set_aside(self, reply: ModelReply) -> None:
        """Store the latest reply as interrupted, because it is paid for and is not to be used."""
        step, journal = self._step, self._step.run.journal
        step.check_not_stopping()
        message = self._draft.cut_at_end(reply)
        if self._reply_to is None:
            # Its text is not to be shown, because it is a summary or has not passed `after_model`.
            message = attrs.evolve(message, parts=(), reply_to=journal.row.last_seq)
        journal.add(message)
        await step.stored()


@disable_ki_protection
async def _call(model: Model, request: ModelRequest, draft: Draft) -> ModelReply:
    try:
        if (listener := probe.get()) is not None:
            return await listener.model(draft, request, lambda: model.generate(request, draft.emit))
        return await model.generate(request, draft.emit)
    except ModelError as error:
        if (reply := bill_in(error)) is None:
            raise
        return reply
