"""This module checks and applies an ADK model's config, and the tools that run in its server."""

import copy
from collections.abc import Iterable, Sequence

from google.adk.agents.invocation_context import InvocationContext
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.sessions.in_memory_session_service import InMemorySessionService
from google.adk.sessions.session import Session
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.function_tool import FunctionTool
from google.adk.tools.tool_context import ToolContext
from google.genai import types

from trioagent import ModelRequest

from .._refusals import adk_classes

_ONLY_TEXT = "a reply holds only text, reasoning and calls, so have a tool ask for other media"
_REFUSED = {
    "tools": "give functions to the Agent, and the server's own tools as tools=[...]",
    "system_instruction": "give it to the Agent as its instruction",
    "image_config": _ONLY_TEXT,
    "speech_config": _ONLY_TEXT,
}


def check_config(config: types.GenerateContentConfig | None) -> types.GenerateContentConfig | None:
    if config is None:
        return None
    if not isinstance(config, types.GenerateContentConfig):
        raise TypeError(f"config must be a GenerateContentConfig, not {type(config).__name__}")
    for name, remedy in _REFUSED.items():
        if getattr(config, name):
            raise ValueError(f"config cannot set {name}: {remedy}")
    for modality in config.response_modalities or ():
        if (name := modality.upper()) != "TEXT":
            raise ValueError(f"config cannot have {name} in response_modalities: {_ONLY_TEXT}")
    if (config.candidate_count or 1) > 1:
        raise ValueError("config cannot set candidate_count over 1: a run goes on from one reply")
    return config.model_copy(deep=True)


def apply_output_schema(
    request: ModelRequest, llm: BaseLlm, config: types.GenerateContentConfig
) -> None:
    """Have the server enforce the schema where it can. The instruction asks for it in any case."""
    schema = request.output_schema
    if schema is None or (request.tools and not llm.capabilities.output_schema_and_tools):
        return
    # Gemini's `response_schema` takes only its own dialect, so the JSON Schema field is used.
    if "Gemini" in adk_classes(llm):
        config.response_schema, config.response_json_schema = None, copy.deepcopy(dict(schema))
    elif schema.get("type") == "object":
        config.response_schema = copy.deepcopy(dict(schema))
    else:
        return
    config.response_mime_type = "application/json"


def check_server_tools(tools: Iterable[BaseTool]) -> tuple[BaseTool, ...]:
    checked = tuple(tools)
    for tool in checked:
        if (
            not isinstance(tool, BaseTool)
            or isinstance(tool, FunctionTool)
            or type(tool).process_llm_request is BaseTool.process_llm_request
        ):
            name = getattr(tool, "name", None) or getattr(tool, "__name__", type(tool).__name__)
            raise TypeError(_not_a_server_tool(str(name)))
    return checked


async def add_server_tools(tools: Sequence[BaseTool], request: LlmRequest) -> None:
    """Have each tool name itself in `request`. A model has no session, so they see an empty one."""
    for tool in tools:
        invocation = InvocationContext(
            session_service=InMemorySessionService(),
            invocation_id="model",
            session=Session(id="model", app_name="model", user_id="model"),
        )
        before = len(request.config.tools or ())
        context = ToolContext(invocation)
        try:
            await tool.process_llm_request(tool_context=context, llm_request=request)
        except Exception as error:
            raise ValueError(
                f"{tool.name} cannot run inside this model's server: {error}"
            ) from error
        added = (request.config.tools or [])[before:]
        # For a function or a computer's action the server would only make a request, and nobody
        # would answer it.
        if not added or any(
            not isinstance(entry, types.Tool) or entry.function_declarations or entry.computer_use
            for entry in added
        ):
            raise TypeError(_not_a_server_tool(tool.name))


def _not_a_server_tool(name: str) -> str:
    return (
        f"{name} is not an ADK tool that runs inside the model's server: "
        "list from_adk(...) of it among the agent's tools"
    )
