"""This module wraps ADK's methods, so that each node, agent and request becomes a unit.

ADK's plugins hear nothing of a node or of a run of code, and cannot give back the events of an
agent or the several responses of a model. Nor can the objects be wrapped one by one, because code
makes new ones as it runs. So some of ADK's methods are wrapped, once, when the first pass begins.
Outside a pass each wrapper returns what ADK's own method does, untouched.
"""

import copy
import functools
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

from google.adk.agents.base_agent import BaseAgent
from google.adk.agents.context import Context
from google.adk.agents.invocation_context import InvocationContext
from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.events.event import Event
from google.adk.flows.llm_flows.base_llm_flow import BaseLlmFlow
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.workflow import BaseNode

from trioagent import Abort, current_stop_reason

from .._private_api import DynamicNodeScheduler, NodeRunner
from .._refusals import adk_classes
from ._agents import call_back_before, run_agent
from ._calls import PassPlugins
from ._children import run_child
from ._nodes import run_node
from ._recorder import current_unit, unit_around
from ._replies import Reply, run_code

Method = Callable[..., AsyncGenerator[Any, None]]
AsyncMethod = Callable[..., Awaitable[Any]]


@functools.cache
def wrap_adk_methods() -> None:
    """Wrap the methods, unless that has been done."""
    _wrap(BaseNode, "run", _node)
    _wrap(BaseAgent, "run_async", _agent)
    _wrap(BaseLlmFlow, "_call_llm_async", _reply)
    _wrap(BaseLlmFlow, "_postprocess_run_processors_async", _code)
    _wrap(BaseAgent, "_handle_before_agent_callback", _first_callbacks)
    _wrap(DynamicNodeScheduler, "_execute_step", _child)
    _wrap(NodeRunner, "_run_node_loop_with_timeout", _timed_node)
    _wrap(NodeRunner, "_attempt_retry", _retry)
    setattr(ReadonlyContext, "is_aborted", property(_is_aborted))  # noqa: B010


def _wrap(owner: type, name: str, wrapper: Method | AsyncMethod) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(self: object, /, *args: Any, **kwargs: Any) -> object:
        return wrapper(functools.partial(original, self), self, *args, **kwargs)

    setattr(owner, name, method)


def _node(
    run: Method, node: BaseNode, *, ctx: Context, node_input: Any
) -> AsyncGenerator[Any, None]:
    events = run(ctx=ctx, node_input=node_input)
    if (found := unit_around(ctx._invocation_context)) is None:
        return events
    _take_calls(ctx._invocation_context)
    return run_node(*found, node, ctx, node_input, events)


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


def _first_callbacks(call: AsyncMethod, agent: BaseAgent, ctx: InvocationContext) -> Awaitable[Any]:
    if not agent.before_agent_callback or (found := unit_around(ctx)) is None:
        return call(ctx)
    return call_back_before(*found, ctx, functools.partial(call, ctx))


def _child(
    run: AsyncMethod,
    scheduler: DynamicNodeScheduler,
    ctx: Context,
    node: BaseNode,
    node_input: Any,
    **options: Any,
) -> Awaitable[Any]:
    step = functools.partial(run, ctx, node, node_input, **options)
    if (found := unit_around(ctx._invocation_context)) is None:
        return step()
    # ADK's own code asks for the nodes of a graph or a parallel worker, always in the same order.
    if ctx.node and adk_classes(ctx.node)[0] in ("Workflow", "_ParallelWorker"):
        return step()
    return run_child(
        *found,
        ctx,
        options["node_name"] or node.name,
        node_input,
        step,
        has_a_run_id=bool(options["run_id"]),
        is_counted=ctx.node is not None and scheduler is ctx._workflow_scheduler,
    )


def _timed_node(
    run: AsyncMethod, runner: NodeRunner, ctx: Context, node_input: Any, timeout: float
) -> Awaitable[Any]:
    if unit_around(ctx._invocation_context) is None:
        return run(ctx, node_input, timeout)
    return runner._run_node_loop(ctx, node_input)  # The node's unit has a timer of its own.


def _retry(
    attempt: "functools.partial[Awaitable[bool]]", runner: NodeRunner, error: Exception, count: int
) -> Awaitable[Any]:
    found, config = unit_around(runner._parent_ctx._invocation_context), runner._node.retry_config
    if found is None or config is None or found[0].turns.has_caught_up:
        return attempt(error, count)
    # The delay after a failure that is being given back has been waited for already.
    hasty = copy.copy(runner)
    at_once = config.model_copy(update={"initial_delay": 0.0})
    hasty._node = runner._node.model_copy(update={"retry_config": at_once})
    return attempt.func(hasty, error, count)


def _is_aborted(ctx: ReadonlyContext) -> bool:
    # An Abort reaches a pass as a cancel, because ADK's own signal would have ADK seal the calls.
    is_ours = current_unit.get() is not None and isinstance(current_stop_reason(), Abort)
    return is_ours or ctx._invocation_context.is_aborted


def _take_calls(invocation: InvocationContext) -> None:
    if not isinstance(invocation.plugin_manager, PassPlugins):
        invocation.plugin_manager = PassPlugins(invocation.plugin_manager)
