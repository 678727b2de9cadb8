"""This module is how ADK's nodes, agents and requests come to the pass that they run in.

ADK's plugins hear nothing of a node or of a run of code, and cannot give back the events of an
agent or the several responses of a model. Nor can the objects be wrapped one by one, because code
makes new ones as it runs. So four of ADK's methods are wrapped, once, when the first pass begins.
Outside a pass each wrapper returns ADK's own generator, untouched.
"""

import functools
from collections.abc import AsyncGenerator, Callable
from typing import Any

from google.adk.agents.base_agent import BaseAgent
from google.adk.agents.context import Context
from google.adk.agents.invocation_context import InvocationContext
from google.adk.events.event import Event
from google.adk.flows.llm_flows.base_llm_flow import BaseLlmFlow
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.workflow import BaseNode

from ._agents import run_agent
from ._calls import PassPlugins
from ._nodes import run_node
from ._recorder import unit_around
from ._replies import Reply, run_code

Method = Callable[..., AsyncGenerator[Any, None]]


@functools.cache
def open_seams() -> None:
    """Wrap the four methods, unless that has been done."""
    _wrap(BaseNode, "run", _node)
    _wrap(BaseAgent, "run_async", _agent)
    _wrap(BaseLlmFlow, "_call_llm_async", _reply)
    _wrap(BaseLlmFlow, "_postprocess_run_processors_async", _code)


def _wrap(owner: type, name: str, wrapper: Method) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(self: object, /, *args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        return wrapper(functools.partial(original, self), self, *args, **kwargs)

    setattr(owner, name, method)


def _node(
    run: Method, node: BaseNode, *, ctx: Context, node_input: Any
) -> AsyncGenerator[Any, None]:
    events = run(ctx=ctx, node_input=node_input)
    if (found := unit_around(ctx._invocation_context)) is None:
        return events
    _take_calls(ctx._invocation_context)
    return run_node(*found, node, ctx, events)


def _agent(
    run: Method, agent: BaseAgent, parent_context: InvocationContext
) -> AsyncGenerator[Any, None]:
    events = run(parent_context)
    if (found := unit_around(parent_context)) is None:
        return events
    _take_calls(parent_context)
    return run_agent(*found, agent, parent_context, events)


def _reply(
    ask: Method,
    flow: BaseLlmFlow,
    invocation_context: InvocationContext,
    llm_request: LlmRequest,
    model_response_event: Event,
) -> AsyncGenerator[Any, None]:
    def ask_in(invocation: InvocationContext) -> AsyncGenerator[LlmResponse, None]:
        return ask(invocation, llm_request, model_response_event)

    if (found := unit_around(invocation_context)) is None:
        return ask_in(invocation_context)
    return Reply(*found, invocation_context, llm_request, model_response_event, ask_in).give()


def _code(
    process: Method,
    flow: BaseLlmFlow,
    invocation_context: InvocationContext,
    llm_response: LlmResponse,
) -> AsyncGenerator[Any, None]:
    events = process(invocation_context, llm_response)
    runs_code = (
        getattr(invocation_context.agent, "code_executor", None) and not llm_response.partial
    )
    if not runs_code or (found := unit_around(invocation_context)) is None:
        return events
    return run_code(*found, llm_response, events)


def _take_calls(invocation: InvocationContext) -> None:
    if not isinstance(invocation.plugin_manager, PassPlugins):
        invocation.plugin_manager = PassPlugins(invocation.plugin_manager)
