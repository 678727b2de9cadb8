"""This module lists, and refuses, what ADK offers a tool and trioagent cannot carry out.

It does no I/O. Classes are known by name, because importing some of them needs packages that may be
missing.
"""

import inspect
import sys
from collections.abc import Iterator

from google.adk.tools.base_tool import BaseTool
from google.adk.tools.tool_context import ToolContext

from trioagent import TrioAgentError


class Unsupported(TrioAgentError):
    """Running ADK code asked for something that cannot be honoured."""


IN_THE_MODEL = "runs inside the model's server: give it to the model, as from_adk(llm, tools=[...])"
NO_PAUSE = (
    "what ADK runs as one step cannot be paused halfway: ask in a tool of an LlmAgent outside it"
)
NO_INPUT_STREAM = "reads an input_stream, which only ADK's live mode has: remove that parameter"
_NO_ENDING = "that cannot end a turn here: set actions.skip_summarization in a tool"
_NO_WORKFLOW = "the call is no node of a workflow: return the value"
_NO_COMPUTER = "has actions that only the model's server declares: wrap functions of your own"
_NO_HISTORY_CHANGE = "a tool cannot change the stored run: keep your own data in tool_context.state"

_UNSUPPORTED = {
    "ComputerUseTool": _NO_COMPUTER,
    "ComputerUseToolset": _NO_COMPUTER,
    "RemoteMcpServer": "is for a model's server to connect to: use McpToolset",
}
# These work only among the tools of an `LlmAgent`.
_ONLY_IN_AN_AGENT = {
    "EnterpriseWebSearchTool": IN_THE_MODEL,
    "GoogleMapsGroundingTool": IN_THE_MODEL,
    "GoogleSearchTool": IN_THE_MODEL,
    "SetModelResponseTool": "sets the answer: give the Agent an output_type",
    "UrlContextTool": IN_THE_MODEL,
    "VertexAiSearchTool": IN_THE_MODEL,
}
# Without the service named here, these tools would fail at every call, or silently do nothing.
_NEEDS = {
    "LoadArtifactsTool": "artifact_service",
    "LoadMemoryTool": "memory_service",
    "PreloadMemoryTool": "memory_service",
}

# These are the fields of `tool_context.actions` that we carry out. One that a later ADK adds is
# refused until it is listed.
_HONOURED = {
    "artifact_delta",
    "escalate",
    "render_ui_widgets",
    "skip_summarization",
    "state_delta",
    "transfer_reason",
    "transfer_to_agent",
}
_ACTIONS = {
    "end_of_agent": _NO_ENDING,
    "requested_auth_configs": "only a call can wait for a sign-in: ask in its tool",
    "requested_tool_confirmations": "only a call can be confirmed: ask in its tool",
    "route": _NO_WORKFLOW,
    "set_model_response": _NO_ENDING,
}


def adk_classes(component: object) -> list[str]:
    """Return the names of the ADK classes of which it is an instance, the most derived first."""
    return [
        cls.__name__ for cls in type(component).__mro__ if cls.__module__.startswith("google.adk.")
    ]


def check_component(component: object, *, in_an_agent: bool = False) -> None:
    """Raise `TypeError` for a tool or toolset that could never work."""
    if (why := next(_objections(component, in_an_agent), None)) is not None:
        kind = type(component).__name__
        name = getattr(component, "name", None)
        raise TypeError(f"{f'{name} ({kind})' if name else kind} {why}")


def reads_input_stream(component: object) -> bool:
    function = getattr(component, "func", None)
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return False
    if sys.version_info >= (3, 14):  # An annotation may name what only a type checker sees.
        import annotationlib

        signature = inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
        return "input_stream" in signature.parameters
    return "input_stream" in inspect.signature(function).parameters


def service_needed(tool: BaseTool) -> str | None:
    return next((_NEEDS[name] for name in adk_classes(tool) if name in _NEEDS), None)


def check_context(context: ToolContext, who: str) -> None:
    """Raise `Unsupported` if the context was used to ask for what cannot be done."""
    if asked := dict(_requests(context)):
        remedies = ". Also, ".join(dict.fromkeys(asked.values()))
        raise Unsupported(f"{who} ran and set {', '.join(asked)}, but {remedies}")


def _objections(component: object, in_an_agent: bool) -> Iterator[str]:
    table = _UNSUPPORTED if in_an_agent else _UNSUPPORTED | _ONLY_IN_AN_AGENT
    yield from (table[name] for name in adk_classes(component) if name in table)
    # An agent with such a tool loads, for the sake of its other tools, and a call is refused.
    if reads_input_stream(component) and not in_an_agent:
        yield NO_INPUT_STREAM
    if getattr(component, "_defers_response", False):
        yield "leaves its result to ADK's runner: use LongRunningFunctionTool"


def _requests(context: ToolContext) -> Iterator[tuple[str, str]]:
    for field, value in context.actions:
        if field not in _HONOURED and value not in (None, False, {}, []):
            yield f"actions.{field}", _ACTIONS.get(field, _NO_HISTORY_CHANGE)
    for field in ("output", "route"):
        if getattr(context, field) is not None:
            yield f"tool_context.{field}", _NO_WORKFLOW
    invocation = context._invocation_context
    if invocation.end_invocation:
        yield "end_invocation", _NO_ENDING
    if invocation.is_aborted:
        yield "the invocation's abort()", "a run is stopped from outside: use run.stop(Abort())"
