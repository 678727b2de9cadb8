"""This module has the model of a converted `LlmAgent`, and the hook that prepares its requests."""

import functools
from typing import Any, Self

import attrs
from google.adk.agents.llm_agent import LlmAgent
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest

from trioagent import ModelError, ModelReply, ModelRequest, StepContext
from trioagent.engine._guest import has_ended_badly

from .._running import call_adk
from ..context._plugins import reporting_errors
from ..context._services import Services
from ..models._arguments import Show
from ..models._clients import ReadyModel
from ..models._model import AdkModel, ModelOutcome, reply_or_raise
from ..models._reply import bill_of
from ..models._request import adapt_request
from ._exchange import ModelExchange


@attrs.frozen(kw_only=True)
class PreparedRequest(ModelRequest):
    """A request that carries ADK's version of itself from the hook to the model.

    `listed` names the agent's tools as they were before any hook saw the request.
    """

    listed: frozenset[str]
    exchange: ModelExchange | None = attrs.field(default=None, repr=False, eq=False)

    @classmethod
    def of(cls, request: ModelRequest, **changes: Any) -> Self:
        fields = {field.name: getattr(request, field.name) for field in attrs.fields(type(request))}
        listed = frozenset(spec.name for spec in request.tools)
        return cls(**{"listed": listed, **fields, **changes})


async def before_model(
    agent: LlmAgent, services: Services, llm: BaseLlm, ctx: StepContext, request: ModelRequest
) -> ModelRequest | ModelReply:
    """Have ADK build the request. Return it, or the reply that a callback gives instead."""

    async def begin(request: PreparedRequest) -> ModelRequest | ModelReply:
        exchange = ModelExchange(agent, services, ctx, request)
        async with reporting_errors(exchange.invocation):
            if (given := await exchange.begin(request.listed)) is not None:
                reply = reply_or_raise(ModelOutcome(llm, [given], None), None)
                if has_ended_badly(reply):
                    ending = reply.finish_detail or reply.finish
                    raise ModelError(
                        f"a callback of {agent.name} ended its reply with {ending}: "
                        "try again, or change what it is asked"
                    )
                return exchange.finish(reply)
        text = exchange.llm_request.config.system_instruction
        instruction = text if isinstance(text, str) else ""
        return attrs.evolve(request, instruction=instruction, exchange=exchange)

    name = f"{agent.name}.before_model_callback"
    return await call_adk(name, functools.partial(begin, PreparedRequest.of(request)))


class AgentModel(AdkModel):
    """A model that sends what `before_model` built, and runs the callbacks that follow it."""

    async def _answer(
        self,
        models: list[ReadyModel],
        request: ModelRequest,
        show: Show,
    ) -> ModelReply:
        exchange = _exchange_of(request)
        async with reporting_errors(exchange.invocation):
            outcome = await self._ask_with_fallback(
                models, request, None if exchange.held_back else show
            )
            # A callback that replaces a reply does not undo what that has cost.
            bill = bill_of(outcome.responses) if outcome.responses else {}
            if outcome.error is not None and (given := await exchange.recover(outcome.error)):
                outcome = ModelOutcome(outcome.llm, [given], None)
            if outcome.error is None:
                reviewed = [await exchange.review(response) for response in outcome.responses]
                outcome = outcome._replace(responses=reviewed)
            reply = attrs.evolve(reply_or_raise(outcome, exchange.llm_request.config), **bill)
            return reply if has_ended_badly(reply) else exchange.finish(reply)

    async def _to_llm_request(self, request: ModelRequest, llm: BaseLlm) -> LlmRequest:
        made = _exchange_of(request).llm_request
        return adapt_request(made, request.messages, llm, renamed=made.model != self._llm.model)


def _exchange_of(request: ModelRequest) -> ModelExchange:
    if not isinstance(request, PreparedRequest) or request.exchange is None:
        raise ModelError(
            f"the model of {request.agent} works only with the hooks that from_adk gave its agent: "
            "keep those, and put yours before them"
        )
    return request.exchange
