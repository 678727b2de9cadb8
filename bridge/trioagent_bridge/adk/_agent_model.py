"""The model of a converted `LlmAgent`, and the hook that makes its requests."""

import functools
from collections.abc import Callable
from typing import Any, Self

import attrs
from google.adk.agents.llm_agent import LlmAgent
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest

from trioagent import ModelError, ModelReply, ModelRequest, Reasoning, StepContext, Text

from ._exchange import Exchange
from ._model import AdkModel, Asked, conclude
from ._model_clients import Member
from ._model_request import for_member
from ._plugins import reporting_errors
from ._running import call_adk
from ._services import Services


@attrs.frozen(kw_only=True)
class PreparedRequest(ModelRequest):
    """`listed` names the agent's tools as they were before any hook saw the request."""

    listed: frozenset[str]
    exchange: Exchange | None = attrs.field(default=None, repr=False, eq=False)

    @classmethod
    def of(cls, request: ModelRequest, **changes: Any) -> Self:
        fields = {field.name: getattr(request, field.name) for field in attrs.fields(type(request))}
        listed = frozenset(spec.name for spec in request.tools)
        return cls(**{"listed": listed, **fields, **changes})


async def before_model(
    agent: LlmAgent, services: Services, llm: BaseLlm, ctx: StepContext, request: ModelRequest
) -> ModelRequest | ModelReply:
    async def begin(request: PreparedRequest) -> ModelRequest | ModelReply:
        exchange = Exchange(agent, services, ctx, request)
        async with reporting_errors(exchange.invocation):
            if (given := await exchange.begin(request.listed)) is not None:
                return exchange.finish(conclude(Asked(llm, [given], None), None))
        text = exchange.llm_request.config.system_instruction
        instruction = text if isinstance(text, str) else ""
        return attrs.evolve(request, instruction=instruction, exchange=exchange)

    name = f"{agent.name}.before_model_callback"
    return await call_adk(name, functools.partial(begin, PreparedRequest.of(request)))


class AgentModel(AdkModel):
    """Sends what `before_model` has made, and runs the callbacks that follow the model."""

    async def _answer(
        self, members: list[Member], request: ModelRequest, show: Callable[[Text | Reasoning], None]
    ) -> ModelReply:
        exchange = _exchange_of(request)
        async with reporting_errors(exchange.invocation):
            asked = await self._ask_in_turn(members, request, None if exchange.held_back else show)
            if asked.error is not None and (given := await exchange.recover(asked.error)):
                asked = Asked(asked.llm, [given], None)
            if asked.error is None:
                reviewed = [await exchange.review(response) for response in asked.responses]
                asked = asked._replace(responses=reviewed)
            return exchange.finish(conclude(asked, exchange.llm_request.config))

    async def _to_llm_request(self, request: ModelRequest, llm: BaseLlm) -> LlmRequest:
        made = _exchange_of(request).llm_request
        return for_member(made, request.messages, llm, renamed=made.model != self._llm.model)


def _exchange_of(request: ModelRequest) -> Exchange:
    if not isinstance(request, PreparedRequest) or request.exchange is None:
        raise ModelError(
            f"the model of {request.agent} works only with the hooks that from_adk gave its agent: "
            "keep those, and put yours before them"
        )
    return request.exchange
