"""This is the one file that imports ADK's private modules, and private names of its public ones.

ADK's runner and flows do much for a tool or an agent that no public function does. The bridge calls
the same private code, so that a converted agent behaves as it does under ADK. Any release of ADK
may change these names, which is why the `adk` extra has an upper bound. Check this file before
raising it. Names that differ between the allowed releases are settled at the end of this file. A
test keeps private imports out of the other files, and checks that the private attributes which they
name are listed here.

The bridge calls or reads these private attributes of ADK's objects:

- `BaseAgent._handle_before_agent_callback`, `_handle_after_agent_callback` and
  `_handle_agent_error_callback` run an agent's callbacks and those of the plugins.
- `BaseNode._iter_static_children` gives the agents and nodes under a node, to be checked.
- `LlmAgent._llm_flow` and the flow's `_preprocess_async` build a model request in ADK's words.
- `LlmRequest._dynamic_instructions` holds text that a tool has added to the instruction.
- `BaseTool._get_declaration` gives a tool's name and schema.
- `BaseTool._defers_response` marks a tool whose result only ADK's runner can supply.
- A tool's `_require_confirmation` shows, before any call, that it may ask to be confirmed.
- `ToolContext._invocation_context` leads to the services, the credentials and `end_invocation`.
- `LiteLlm._additional_args` and `ApigeeLlm._api_type` show which settings those would leave out.
- `FunctionNode._unwrapped_func` shows whether a node is a generator, and whether it is sync.
- `Context._delegated_output` is the output that a node has taken over from another.
- `_ToolNode`, `_ParallelWorker` and `_SingleTurnAgentTool` are known by their names.
- `BaseAgent._run_impl`, `_run_async_impl` and `_llm_flow` are compared with those of ADK's own
  classes, to find a subclass that runs in its own way.

It sets or overrides these:

- `InvocationContext._active_background_tools` is given a live session's streaming tools, by
  `_add_background_tool`. ADK feeds their `input_stream` and cancels them from there.
- `BaseLlmFlow._call_llm_async` and `_postprocess_run_processors_async` are wrapped, with the public
  `BaseNode.run` and `BaseAgent.run_async`, and with `_handle_before_agent_callback`.
  `hosting/_seams.py` says why.
- `DynamicNodeScheduler._execute_step` is wrapped to choose a node's number, and the counters in the
  `_state` of a context's `_workflow_scheduler` are moved on. `hosting/_numbering.py` says why.
- `NodeRunner._run_node_loop_with_timeout` is wrapped to call `_run_node_loop` with no timer, and
  `_attempt_retry`, which reads `_node` and `_parent_ctx`, to skip the delays of stored failures.
- `OAuth2CredentialExchanger._exchange_sync` is wrapped, with its public `exchange`.
  `hosting/_codes.py` says why.
- `Runner._new_invocation_context` is overridden, to give an invocation the id of its run.
- `InvocationContext._event_queue` is replaced, to receive the events of nodes and generator tools.
- `LlmRequest._session_id` is set, for `LiteLlm` to name the session to a LiteLLM proxy.
- `ToolContext._require_artifact_service`, `_require_credential_service` and
  `_require_memory_service` are overridden, so that the error names the option of `from_adk`.

`_stands_in_for`, which it calls on a converted agent, is the core's name and not ADK's.

It also depends on these internals, none of which has a public equivalent:

- A model caches its HTTP clients in properties whose names end in `_client`, and under
  `_per_loop_` names. `models/_clients.py` closes them. To close LiteLLM's idle connections it also
  reads `_transport`, `_pool`, `_loop` and `_acquired` on the objects of httpx and aiohttp.
- ADK's auth code caches tokens under state keys that end in `_existing_exchanged_credential` or
  `_token_cache`. `context/_state.py` keeps those out of the store.
- `_running.py` looks in a traceback for the frame of MCP's `SessionContext.start`, to close a
  connection that a cancel cut off.
"""

from typing import TYPE_CHECKING, Any

import pydantic

# ADK's callback pipeline has to be told which kind of callback it runs.
from google.adk.agents._callback_metadata import CallbackType
from google.adk.agents.context import Context

# This chooses what replaces a search tool that a model cannot have beside other tools.
from google.adk.agents.llm_agent import _convert_tool_union_to_tools as convert_tool_union_to_tools

# ADK's runner compacts a session with this as a run ends, and so does a converted app.
from google.adk.apps.compaction import (
    _run_compaction_for_sliding_window_config as run_compaction_for_sliding_window_config,
)

# This says whether a model needs ids to pair calls with their results.
from google.adk.flows.llm_flows.context._contents import (
    _is_id_pairing_model as is_id_pairing_model,
)

# Its `handle_before_model_callback` and `handle_after_model_callback` run the model callbacks.
from google.adk.flows.llm_flows.core import _finalizer as finalizer

# This raises for a transfer that ADK would forbid.
from google.adk.flows.llm_flows.core._function_call_postprocessor import get_agent_to_run

# ADK labels each request with the agent's name under this key.
from google.adk.flows.llm_flows.core._model_call import ADK_AGENT_NAME_LABEL_KEY

# Its `response_processor` applies an agent's planner to a reply, and `response_rewriting_planner`
# says whether that may change the reply.
from google.adk.flows.llm_flows.extensions import _planning as planning

# This lists the agents that an agent may transfer to.
from google.adk.flows.llm_flows.extensions._agent_transfer import (
    _get_transfer_targets as get_transfer_targets,
)

# These make the response that a live model is sent for a value of a streaming tool, and give the
# caller an event that such a tool has yielded.
from google.adk.flows.llm_flows.tools._caller import (
    _build_function_response_content as build_function_response_content,
)
from google.adk.flows.llm_flows.tools._live_caller import (
    _emit_streaming_tool_event as emit_streaming_tool_event,
)

# This runs a live session's tool as `RunConfig.tool_thread_pool_config` asks.
from google.adk.flows.llm_flows.tools._thread_pool import (
    _call_tool_in_thread_pool as call_tool_in_thread_pool,
)

# This is ADK's entry for a call that is under way in a live session.
from google.adk.live._active_background_tool import ActiveBackgroundTool
from google.adk.models.llm_request import LlmRequest

# This holds back a call that needs a confirmation and has not been given one.
from google.adk.tools._confirmation_utils import apply_confirmation_gate

# This makes a tool of a workflow node.
from google.adk.tools._node_tool import NodeTool

# This finds the input schema of the agent behind an `AgentTool`.
from google.adk.tools.agent_tool import _get_input_schema as get_input_schema

# These two run a list of callbacks as ADK does, until one of them gives a value.
from google.adk.utils._callback_pipeline import _run_callbacks as run_callbacks
from google.adk.utils._callback_pipeline import _stop_on_non_none as stop_on_non_none

# ADK's sync `Runner.run` cancels its task with this message when its caller has left the loop.
from google.adk.utils._runner_utils import _CALLER_CLOSED_EARLY_MSG as CALLER_CLOSED_EARLY

# This validates the values of an `output_schema` as ADK does.
from google.adk.utils._schema_utils import validate_schema

# This numbers the nodes that code runs, and finds those that have finished in earlier passes.
from google.adk.workflow._dynamic_node_scheduler import DynamicNodeScheduler

# A workflow node raises these when it fails, and when it waits for input.
from google.adk.workflow._errors import DynamicNodeFailError, NodeInterruptedError

# This runs one node, with its timeout and its retries.
from google.adk.workflow._node_runner import NodeRunner
from google.genai import types

__all__ = [
    "ADK_AGENT_NAME_LABEL_KEY",
    "CALLER_CLOSED_EARLY",
    "ActiveBackgroundTool",
    "CallbackType",
    "DynamicNodeFailError",
    "DynamicNodeScheduler",
    "NodeInterruptedError",
    "NodeRunner",
    "NodeTool",
    "apply_confirmation_gate",
    "arg_validation_error",
    "build_function_response_content",
    "call_tool_in_thread_pool",
    "claude_drops_sampling",
    "convert_tool_union_to_tools",
    "dump_model",
    "emit_streaming_tool_event",
    "finalizer",
    "get_agent_to_run",
    "get_input_schema",
    "get_transfer_targets",
    "is_id_pairing_model",
    "is_type_schema",
    "next_run_id",
    "planning",
    "reserve_run_id",
    "run_callbacks",
    "run_compaction_for_sliding_window_config",
    "set_session_id",
    "stop_on_non_none",
    "store_auth_response",
    "use_sync_callable_runner",
    "validate_schema",
]


def is_type_schema(schema: object) -> bool:
    """Return whether an `output_schema` is a Python type, and not a schema written out as data."""
    return not isinstance(schema, dict | types.Schema)


def next_run_id(ctx: Context, name: str) -> int:
    """Return the number that ADK would give the next node of some name that `ctx` runs."""
    assert isinstance(ctx._workflow_scheduler, DynamicNodeScheduler)
    return ctx._workflow_scheduler._state.run_counters.get(ctx.node_path, {}).get(name, 0) + 1


def reserve_run_id(ctx: Context | None, path: str) -> None:
    """Have ADK count on from the node with some path, as if `ctx` or one under it had run that."""
    if ctx is not None and isinstance(ctx._workflow_scheduler, DynamicNodeScheduler):
        ctx._workflow_scheduler._state.reserve_run_ids(path)


async def store_auth_response(**arguments: Any) -> bool:
    """Check the answer to a sign-in against its request, and put it in a state if it fits."""
    # This is imported late because it loads authlib.
    from google.adk.auth import _auth_resume

    return await _auth_resume.store_auth_response(**arguments) is not None


# The rest differs between releases. Each fallback names the last release that needs it.


def set_session_id(request: LlmRequest, session_id: str) -> None:
    """Name the session of a request. Requests have no place for it up to ADK 2.16."""
    if hasattr(request, "_session_id"):
        request._session_id = session_id


def claude_drops_sampling(llm: Any) -> bool:
    """Return whether ADK leaves `temperature` and `top_p` out of every request of this Claude.

    ADK 2.14 does not, and lets Anthropic's SDK refuse them.
    """
    # This is imported late because it loads Anthropic's SDK.
    from google.adk.models import anthropic_llm

    rejects = getattr(anthropic_llm, "_client_rejects_sampling", None)
    return rejects is not None and bool(rejects(llm.client))


# This lets the bridge move sync tools and callbacks to a thread, where they cannot block the loop.
try:
    from google.adk.utils._sync_runner import use_sync_callable_runner
except ImportError:  # ADK 2.15
    if not TYPE_CHECKING:
        from google.adk.utils._sync_runner import (
            _use_sync_callable_runner as use_sync_callable_runner,
        )

# This is what ADK tells a model whose arguments do not fit an agent's input schema.
try:
    from google.adk.tools._node_tool import arg_validation_error
except ImportError:  # ADK 2.16
    if not TYPE_CHECKING:
        from google.adk.tools._node_tool import _arg_validation_error as arg_validation_error

# This turns an agent's typed output into the value that its caller is given. Older releases leave
# out every `None`, and newer ones only those that are a field's default.
try:
    from google.adk.utils._schema_utils import dump_model
except ImportError:  # ADK 2.16

    def dump_model(model: pydantic.BaseModel) -> Any:
        return model.model_dump(exclude_none=True)
