"""This module runs the callbacks around one call of an ADK tool, in ADK's order."""

from typing import Any

import attrs
from google.adk.agents.llm_agent import LlmAgent
from google.adk.plugins.plugin_manager import PluginManager
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.tool_context import ToolContext

from .._private_api import CallbackType, run_callbacks, stop_on_non_none


@attrs.frozen(eq=False, repr=False)
class ToolCallbacks:
    """The callbacks around one call: first those of the plugins, and then the agent's.

    As soon as one of them gives a value, the other callbacks of that kind are skipped.
    """

    _tool: BaseTool
    _args: dict[str, Any]
    _context: ToolContext
    _plugins: PluginManager
    _agent: LlmAgent | None

    async def before(self) -> Any:
        """Return what a callback gives in the tool's place, if one does."""
        given = await self._plugins.run_before_tool_callback(**self._for_plugins)
        return await self._or_the_agents(given, "before_tool", CallbackType.BEFORE_TOOL)

    async def recover(self, error: Exception) -> Any:
        """Return what a callback gives in place of the tool's error, or else raise that."""
        given = await self._plugins.run_on_tool_error_callback(**self._for_plugins, error=error)
        given = await self._or_the_agents(
            given, "on_tool_error", CallbackType.ON_TOOL_ERROR, error=error
        )
        if given is None:
            raise error
        return given

    async def after(self, value: Any) -> Any:
        """Return the result as the callbacks leave it."""
        given = await self._plugins.run_after_tool_callback(**self._for_plugins, result=value)
        given = await self._or_the_agents(
            given, "after_tool", CallbackType.AFTER_TOOL, tool_response=value
        )
        return value if given is None else given

    @property
    def _for_plugins(self) -> dict[str, Any]:
        return {"tool": self._tool, "tool_args": self._args, "tool_context": self._context}

    async def _or_the_agents(self, given: Any, name: str, kind: CallbackType, **more: Any) -> Any:
        if given is not None or self._agent is None:
            return given
        return await run_callbacks(
            getattr(self._agent, f"canonical_{name}_callbacks"),
            stop_on_non_none,
            callback_type=kind,
            tool=self._tool,
            args=self._args,
            tool_context=self._context,
            **more,
        )
