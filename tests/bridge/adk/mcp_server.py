"""An MCP server on stdio. It adds its pid to the file that it is given, a line a process.

With "hang" as a second argument it never answers.
"""

import os
import sys

with open(sys.argv[1], "a") as pids:
    print(os.getpid(), file=pids)
if sys.argv[2:] == ["hang"] or os.path.exists(f"{sys.argv[1]}.hang"):
    sys.stdin.read()
    sys.exit()

import anyio
from mcp.server.mcpserver import MCPServer

server = MCPServer("sums", log_level="CRITICAL")


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
async def stall() -> str:
    """Never answer."""
    await anyio.Path(f"{sys.argv[1]}.entered").touch()
    await anyio.sleep_forever()


@server.tool()
def die() -> str:
    """End the server."""
    open(f"{sys.argv[1]}.hang", "w").close()
    os._exit(1)


@server.resource("notes://motto", name="motto")
def motto() -> str:
    return "Carry the one."


server.run()
