"""This module runs an ADK tool so that `sys.exit` in its sync function fails only that call."""

import contextlib
import inspect
from typing import Any

from google.adk.tools.base_tool import BaseTool
from google.adk.tools.tool_context import ToolContext

from ..into_asyncio._exits import exit_as_error


async def run_tool(tool: BaseTool, args: dict[str, Any], context: ToolContext) -> Any:
    function = getattr(tool, "func", None)
    is_sync = function is not None and not inspect.iscoroutinefunction(function)
    with exit_as_error() if is_sync else contextlib.nullcontext():
        return await tool.run_async(args=args, tool_context=context)
