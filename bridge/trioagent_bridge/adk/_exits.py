"""This module runs an ADK tool so that `sys.exit` in its sync function fails only that call.

That is the rule for every sync tool. But ADK may call the function on the loop and in a task of its
own, where `SystemExit` would end the loop before the runtime or the app's error callbacks saw it.
"""

import contextlib
import inspect
from typing import Any

from google.adk.tools.base_tool import BaseTool
from google.adk.tools.tool_context import ToolContext

from ..into_asyncio._exits import exit_as_error
from ._private_api import call_tool_in_thread_pool


async def run_tool(
    tool: BaseTool, args: dict[str, Any], context: ToolContext, *, pool_size: int | None = None
) -> Any:
    """Return what a tool returns. With a `pool_size`, it runs in ADK's own pool of threads."""
    function = getattr(tool, "func", None)
    is_sync = function is not None and not inspect.iscoroutinefunction(function)
    with exit_as_error() if is_sync else contextlib.nullcontext():
        if pool_size is not None:
            return await call_tool_in_thread_pool(tool, args, context, pool_size)
        return await tool.run_async(args=args, tool_context=context)
