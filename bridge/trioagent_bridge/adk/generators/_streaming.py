"""This module makes background tools of ADK's streaming tools, and sees to `stop_streaming`.

ADK still checks the arguments and runs the generator, as a node that takes its events. Only the
values are taken out on the way, because a node may have just one.
"""

import asyncio
import copy
import functools
import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import Any

from google.adk.events import Event, RequestInput
from google.adk.models.llm_request import LlmRequest
from google.adk.plugins.plugin_manager import PluginManager
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.function_tool import FunctionTool
from google.genai import types

from .._refusals import reads_input_stream
from ._yields import does_nothing, function_behind, yields_many_values

STOP_STREAMING = "stop_streaming"


def is_async_generator(tool: BaseTool) -> bool:
    function = function_behind(tool.func) if isinstance(tool, FunctionTool) else None
    return inspect.isasyncgenfunction(function)


def streams(tool: BaseTool) -> bool:
    """Return whether the tool is a background tool by default.

    A tool that may have to wait for a confirmation or for an outside job is not one, because a
    background call gets its first result at once.
    """
    function = function_behind(tool.func) if isinstance(tool, FunctionTool) else None
    return (
        function is not None
        and inspect.isasyncgenfunction(function)
        and not (tool.is_long_running or getattr(tool, "_require_confirmation", False))
        and not reads_input_stream(tool)
        and yields_many_values(function)
    )


def is_empty_stub(tool: BaseTool) -> bool:
    """Return whether a tool is the empty `stop_streaming` that ADK asks an app to define."""
    if tool.name != STOP_STREAMING or not isinstance(tool, FunctionTool):
        return False
    return (function := function_behind(tool.func)) is not None and does_nothing(function)


def sending_values(tool: BaseTool, send: Callable[[object], None]) -> BaseTool:
    """Return a copy of an async generator's tool, which gives each of its values to `send`.

    If there turns out to be only one, that is the result too, as it is under ADK's `run_async`.
    """
    assert isinstance(tool, FunctionTool)
    function = tool.func

    @functools.wraps(function)
    async def diverted(*args: Any, **kwargs: Any) -> AsyncIterator[object]:
        count, last = 0, None
        async with aclosing(function(*args, **kwargs)) as items:
            async for item in items:
                event, value = _split(item)
                if event is not None:
                    yield event
                if value is not None:
                    send(value)
                    count, last = count + 1, value
                await asyncio.sleep(0)  # This lets a cancel land in a generator that never waits.
        if count == 1:
            yield last

    copied = copy.copy(tool)
    copied.func = diverted
    return copied


def declaring_stop_streaming(plugins: PluginManager) -> PluginManager:
    """Return the plugins, made to add `stop_streaming` to a request that needs it and has none.

    ADK builds a request from the app's own tools, and then hands it to the plugins, before any
    callback. So all of those see the declaration, and may withdraw it.
    """

    async def declare(*, llm_request: LlmRequest, **more: Any) -> Any:
        tools = llm_request.tools_dict
        if STOP_STREAMING not in tools and any(map(streams, tools.values())):
            llm_request.append_tools([FunctionTool(stop_streaming)])
        return await plugins.run_before_model_callback(llm_request=llm_request, **more)

    copied: Any = copy.copy(plugins)
    copied.run_before_model_callback = declare
    manager: PluginManager = copied
    return manager


# This gives only the declaration. The runtime's own tool answers the calls.
def stop_streaming(function_name: str) -> None:
    """Stop all the running calls of the background tool whose name is given."""


def _split(item: object) -> tuple[object, object]:
    """Return the event and the value in what a generator has yielded. Either may be None."""
    if isinstance(item, Event) and item.output is not None:
        return item.model_copy(update={"output": None}), item.output
    return (item, None) if isinstance(item, Event | RequestInput | types.Content) else (None, item)
