"""The tools of MCP servers, over stdio and streamable HTTP."""

from .._extras import require_extra

require_extra("mcp", __name__)

from ._server import MCPServerError
from ._toolset import MCPToolset

__all__ = ["MCPServerError", "MCPToolset"]
