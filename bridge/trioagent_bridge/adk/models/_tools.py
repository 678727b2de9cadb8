"""This module reads and changes the tools that a request of ADK's declares. It does no I/O."""

from collections.abc import Collection, Iterator, Mapping

from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.genai import types

from trioagent._schemas import portable_schema

from .._refusals import adk_classes

# These hand a tool's JSON Schema as it is to providers that refuse some. Gemini takes them all.
_PASS_SCHEMAS_ON = {"LiteLlm", "AnthropicLlm", "OpenAILlm", "OpenAIResponsesLlm"}


def declarations_of(request: LlmRequest) -> Iterator[types.FunctionDeclaration]:
    for tool in request.config.tools or ():
        yield from getattr(tool, "function_declarations", None) or ()


def withdraw_tools(request: LlmRequest, names: Collection[str]) -> None:
    if not names:
        return
    tools = []
    for tool in request.config.tools or ():
        if isinstance(tool, types.Tool) and tool.function_declarations:
            left = [each for each in tool.function_declarations if each.name not in names]
            tool = tool.model_copy(update={"function_declarations": left or None})
        if tool != types.Tool():
            tools.append(tool)
    request.config.tools = tools or None
    request.tools_dict = {k: tool for k, tool in request.tools_dict.items() if k not in names}


def make_schemas_portable(request: LlmRequest, llm: BaseLlm) -> None:
    """Put the tools' schemas in a form that the provider takes.

    The declarations are copied, because other requests share them.
    """
    if request.config.tools and not _PASS_SCHEMAS_ON.isdisjoint(adk_classes(llm)):
        request.config.tools = [
            tool.model_copy(update={"function_declarations": list(map(_portable, declarations))})
            if isinstance(tool, types.Tool) and (declarations := tool.function_declarations)
            else tool
            for tool in request.config.tools
        ]


def _portable(declaration: types.FunctionDeclaration) -> types.FunctionDeclaration:
    if not isinstance(schema := declaration.parameters_json_schema, Mapping):
        return declaration
    return declaration.model_copy(update={"parameters_json_schema": portable_schema(schema)})
