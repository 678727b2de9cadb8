"""This module checks `server_tools`, which are the tools that the server runs by itself.

The API also has tools that the model calls and the client has to run, such as `computer`. Nothing
here would answer such a call, so they are refused before any money is spent on one.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ..models.wire._forms import Json
from ..records._values import to_json_value

_CLIENT_TOOLS = (
    "apply_patch",
    "computer",
    "computer_use_preview",
    "custom",
    "function",
    "local_shell",
    "namespace",
)
_CLIENT_ITEMS = (
    "apply_patch_call",
    "computer_call",
    "custom_tool_call",
    "local_shell_call",
    "mcp_approval_request",
)
# The server keeps nothing, so what these tools found has to come in the reply to be sent back.
_RESULTS = {
    "code_interpreter": "code_interpreter_call.outputs",
    "file_search": "file_search_call.results",
}


def to_server_tools(given: Sequence[Mapping[str, Any]]) -> list[Json]:
    """Check the option `server_tools`, and return a copy. No error quotes a tool's secrets."""
    if not isinstance(given, list | tuple) or not all(
        isinstance(tool, Mapping) and isinstance(tool.get("type"), str) for tool in given
    ):
        raise TypeError("server_tools is a list of dicts, such as [{'type': 'web_search'}]")
    tools: list[Json] = to_json_value(list(given), "server_tools")
    for tool in tools:
        if _runs_on_client(tool):
            raise ValueError(
                f"the server does not run this {tool['type']!r} tool, so it cannot be in "
                "server_tools: give the agent a function for it in tools=[...]"
            )
        if tool["type"] == "mcp" and tool.get("require_approval", "always") in ("always", None):
            raise ValueError(
                "an 'mcp' tool in server_tools cannot be asked to approve a call: set its "
                "require_approval to 'never', or give the agent an MCPToolset"
            )
    return tools


def _runs_on_client(tool: Json) -> bool:
    if tool["type"] == "shell":
        environment = tool.get("environment")
        return not isinstance(environment, dict) or environment.get("type") == "local"
    return tool["type"] in _CLIENT_TOOLS or tool.get("execution") == "client"


def awaits_client(item: Json) -> bool:
    """Return whether an item of a reply, other than a function's call, waits for an answer."""
    return item.get("type") in _CLIENT_ITEMS or item.get("execution") == "client"


def results_to_include(tools: Sequence[Json]) -> list[str]:
    return [_RESULTS[tool["type"]] for tool in tools if tool["type"] in _RESULTS]
