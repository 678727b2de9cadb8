"""An MCP server over stdio, which `desk.py` starts."""

from mcp.server.mcpserver import MCPServer
from order_book import find_order

server = MCPServer("orders", log_level="WARNING")
server.add_tool(find_order)

if __name__ == "__main__":
    server.run()
