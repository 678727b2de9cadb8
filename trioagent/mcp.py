"""The tools of MCP servers, over stdio and streamable HTTP."""

from ._extras import require_extra

require_extra("mcp", __name__)

from .tools._mcp_server import MCPServerError
from .tools._mcp_toolset import MCPToolset

__all__ = ["MCPServerError", "MCPToolset"]
