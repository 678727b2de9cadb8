"""The tools of MCP servers, over stdio and streamable HTTP."""

import importlib.util

# Versions of mcp before 2 come without mcp_types.
if not (importlib.util.find_spec("mcp") and importlib.util.find_spec("mcp_types")):
    raise ModuleNotFoundError(
        "trioagent.mcp needs the mcp extra: pip install 'trioagent[mcp]'", name="mcp"
    )

from .tools._mcp_server import MCPServerError
from .tools._mcp_toolset import MCPToolset

__all__ = ["MCPServerError", "MCPToolset"]
