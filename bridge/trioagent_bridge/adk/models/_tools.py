"""This module reads and withdraws the tools that a request of ADK's declares. It does no I/O."""

from collections.abc import Collection, Iterator

from google.adk.models.llm_request import LlmRequest
from google.genai import types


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
