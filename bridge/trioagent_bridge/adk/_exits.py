"""This module makes `sys.exit` in one of ADK's tools or nodes an error like any other.

The runtime does that for every tool, but too late for these. ADK may run them in a task of its own,
where `SystemExit` would end the loop, and the app's error callbacks have to see the error.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from google.adk.tools.base_tool import BaseTool
from google.adk.tools.tool_context import ToolContext

from trioagent.engine._guest import raise_exit_as_error

from ._private_api import call_tool_in_thread_pool


@contextlib.contextmanager
def exit_as_error() -> Iterator[None]:
    try:
        yield
    except SystemExit as error:
        raise_exit_as_error(error)
        raise


async def run_tool(
    tool: BaseTool, args: dict[str, Any], context: ToolContext, *, pool_size: int | None = None
) -> Any:
    """Return what a tool returns. With a `pool_size`, it runs in ADK's own pool of threads."""
    with exit_as_error():
        if pool_size is not None:
            return await call_tool_in_thread_pool(tool, args, context, pool_size)
        return await tool.run_async(args=args, tool_context=context)
