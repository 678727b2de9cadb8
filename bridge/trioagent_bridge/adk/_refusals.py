"""What ADK offers a tool and trioagent cannot carry out, as tables. No I/O.

Classes are known by name, since importing some of them needs packages that may be missing.
"""

import inspect
from collections.abc import Iterator

from google.adk.tools.base_tool import BaseTool
from google.adk.tools.tool_context import ToolContext

from trioagent import TrioAgentError


class Unsupported(TrioAgentError):
    """A running ADK part asked for something that cannot be honoured."""


IN_THE_MODEL = "runs inside the model's server: give it to the model, as from_adk(llm, tools=[...])"
NO_SIGN_IN = (
    "a run cannot wait for a sign-in: configure a ready credential, or put one in the "
    "credential_service that you pass to from_adk"
)
NO_PAUSE = (
    "what ADK runs as one step cannot be paused halfway: ask in a tool of an LlmAgent outside it"
)
_NO_ENDING = "that cannot end a turn here: set actions.skip_summarization in a tool"
_NO_WORKFLOW = "the call is no node of a workflow: return the value"
_NO_SCREENSHOTS = "needs screenshots in results, which are JSON: wrap functions of your own"
_OUR_HISTORY = "a tool cannot change the stored run: keep your own data in tool_context.state"

_PARTS = {
    "ComputerUseTool": _NO_SCREENSHOTS,
    "ComputerUseToolset": _NO_SCREENSHOTS,
    "RemoteMcpServer": "is for a model's server to connect to: use McpToolset",
}
# These work only among the tools of an `LlmAgent`.
_AGENTS_PARTS = {
    "EnterpriseWebSearchTool": IN_THE_MODEL,
    "GoogleMapsGroundingTool": IN_THE_MODEL,
    "GoogleSearchTool": IN_THE_MODEL,
    "SetModelResponseTool": "sets the answer: give the Agent an output_type",
    "UrlContextTool": IN_THE_MODEL,
    "VertexAiSearchTool": IN_THE_MODEL,
}
# These would fail at every call, or carry on without a word.
_NEEDS = {
    "LoadArtifactsTool": "artifact_service",
    "LoadMemoryTool": "memory_service",
    "PreloadMemoryTool": "memory_service",
}

# The fields of `tool_context.actions`. One that a later ADK adds is refused until it is listed.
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
    "requested_auth_configs": NO_SIGN_IN,
    "requested_tool_confirmations": "only a call can be confirmed: ask in its tool",
    "route": _NO_WORKFLOW,
    "set_model_response": _NO_ENDING,
}


def adk_classes(part: object) -> list[str]:
    return [cls.__name__ for cls in type(part).__mro__ if cls.__module__.startswith("google.adk.")]


def check_part(part: object, *, in_an_agent: bool = False) -> None:
    """Raise `TypeError` for a part that could never work."""
    if (why := next(_objections(part, in_an_agent), None)) is not None:
        kind = type(part).__name__
        name = getattr(part, "name", None)
        raise TypeError(f"{f'{name} ({kind})' if name else kind} {why}")


def service_needed(tool: BaseTool) -> str | None:
    return next((_NEEDS[name] for name in adk_classes(tool) if name in _NEEDS), None)


def check_context(context: ToolContext, who: str) -> None:
    """Raise `Unsupported` if the context was used to ask for what cannot be done."""
    if asked := dict(_requests(context)):
        remedies = ". Also, ".join(dict.fromkeys(asked.values()))
        raise Unsupported(f"{who} ran and set {', '.join(asked)}, but {remedies}")


def _objections(part: object, in_an_agent: bool) -> Iterator[str]:
    table = _PARTS if in_an_agent else _PARTS | _AGENTS_PARTS
    yield from (table[name] for name in adk_classes(part) if name in table)
    function = getattr(part, "func", None)
    is_plain = inspect.isfunction(function) or inspect.ismethod(function)
    if is_plain and function and "input_stream" in inspect.signature(function).parameters:
        yield "reads an input_stream, which only ADK's live mode has: remove that parameter"
    if getattr(part, "_defers_response", False):
        yield "leaves its result to ADK's runner: use LongRunningFunctionTool"


def _requests(context: ToolContext) -> Iterator[tuple[str, str]]:
    for field, value in context.actions:
        if field not in _HONOURED and value not in (None, False, {}, []):
            yield f"actions.{field}", _ACTIONS.get(field, _OUR_HISTORY)
    for field in ("output", "route"):
        if getattr(context, field) is not None:
            yield f"tool_context.{field}", _NO_WORKFLOW
    invocation = context._invocation_context
    if invocation.end_invocation:
        yield "end_invocation", _NO_ENDING
    if invocation.is_aborted:
        yield "the invocation's abort()", "a run is stopped from outside: use run.stop(Abort())"
