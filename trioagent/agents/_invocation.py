"""Entering a tool: on Trio or in a thread, and between its hooks."""

import functools
import inspect
import logging
import re
from collections.abc import Awaitable, Callable
from typing import Any

import attrs
import trio
from trio.lowlevel import disable_ki_protection

from ..records._errors import Refused
from ..records._parts import ToolCall
from ..records._receipts import ErrorCode
from ..records._values import copy_json, describe_error
from ..tools._context import ToolContext
from ..tools._grace import Grace
from ..tools._threads import ThreadCall
from ..tools._tool import Deferred
from ._hooks import first_of
from ._place import Place
from ._plans import asks
from ._probe import probe
from ._toolbox import Bound

_NEEDS_ASYNCIO = re.compile(
    "RuntimeError: (no running|There is no current) event loop"
    "|AttributeError: 'NoneType' object has no attribute 'create_future'"
    "|TypeError: trio.run received unrecognized yield"
)
_USE_THE_BRIDGE = (
    "The tool is asyncio code, and was run on Trio: wrap it with trioagent_bridge.asyncio_tool."
)


class Invocation:
    __slots__ = (
        "_bound",
        "_entered",
        "_stopped",
        "from_hook",
        "in_after_hook",
        "in_before_hook",
        "thread",
    )

    def __init__(self, bound: Bound, stopped: Callable[[], bool]) -> None:
        self.thread = ThreadCall(bound.tool.name) if bound.tool._blocking else None
        self.from_hook = False
        self.in_before_hook = False
        # Whether the tool has ended by itself, and hooks have its result.
        self.in_after_hook = False
        self._bound = bound
        self._stopped = stopped
        self._entered = False

    def may_have_entered(self) -> bool:
        """If it has not, it never will."""
        return self._entered if self.thread is None else not self.thread.forbid()

    def explain(self, error: Exception) -> tuple[int, str, ErrorCode]:
        """Return the level to log an error of `run` at, and the result that it gives the call."""
        self.from_hook |= self.in_after_hook or self.in_before_hook
        text = describe_error(error)
        if isinstance(error, Refused):
            return logging.INFO, str(error) or "The call was refused.", "REFUSED"
        if self.in_after_hook:
            return logging.ERROR, f"The tool ran, but a hook failed: {text}", "TOOL_ERROR"
        if self._bound.tool.via is None and _NEEDS_ASYNCIO.search(text):
            return logging.ERROR, _USE_THE_BRIDGE, "TOOL_ERROR"
        return logging.INFO, text, "TOOL_ERROR"

    def run(self, place: Place, call: ToolCall, ctx: ToolContext, grace: Grace) -> Awaitable[Any]:
        if place.host.hooks or place.agent.hooks:
            return self._between_hooks(place, call, ctx, grace)
        return self._enter(self._bound.invoke, ctx, place)

    async def _between_hooks(
        self, place: Place, call: ToolCall, ctx: ToolContext, grace: Grace
    ) -> Any:
        invoke = self._bound.invoke
        self.in_before_hook = True
        # A copy, as the stored call must stay what it is.
        stored, call = call, attrs.evolve(call, args=copy_json(call.args))
        for hook in place.hooks("before_tool"):
            if isinstance(value := await hook(ctx, call), ToolCall):
                call = value
            elif value is not None:
                self.from_hook = True
                break
        else:
            if call != stored:
                invoke = await self._rebind(stored, call, ctx)
            self.in_before_hook = False
            if self._stopped():
                await trio.sleep_forever()
            try:
                value = await self._enter(invoke, ctx, place)
            except Exception as error:
                if self._stopped() or not (hooks := place.hooks("on_tool_error")):
                    raise
                if (value := await self._after(grace, first_of(hooks, ctx, call, error))) is None:
                    raise
        for hook in () if isinstance(value, Deferred) else place.hooks("after_tool"):
            if (other := await self._after(grace, hook(ctx, call, value))) is not None:
                value = other
        return value

    async def _rebind(
        self, stored: ToolCall, changed: ToolCall, ctx: ToolContext
    ) -> Callable[[ToolContext], Any]:
        tool = self._bound.tool
        if changed.name != stored.name:
            raise ValueError(f"before_tool may change the arguments of {tool.name}, not the tool")
        invoke = tool.bind(changed.args)
        if tool.confirm is not False and not ctx.confirmed and await asks(tool, changed, ctx):
            raise Refused("A hook changed the call into one that needs a confirmation.")
        return invoke

    async def _after(self, grace: Grace, hook: Any) -> Any:
        self.in_after_hook = True
        # Shielded so that a stop neither loses a finished call, nor stores it past its hooks.
        with grace.shield():
            value = await hook
            self.in_after_hook = False
            self.from_hook |= value is not None
            return value
        return await trio.sleep_forever()

    @disable_ki_protection
    async def _enter(
        self, invoke: Callable[[ToolContext], Any], ctx: ToolContext, place: Place
    ) -> Any:
        if (listener := probe.get()) is not None:
            invoke = listener.tool(self._bound.tool, invoke, place.host.grace)
        if self.thread is None:
            self._entered = True
            return await invoke(ctx)
        value = await self.thread.run(functools.partial(invoke, ctx), self._stopped)
        # A sync wrapper around an async function has not done its work yet.
        if inspect.iscoroutine(value):
            if self._stopped():
                value.close()
                await trio.sleep_forever()
            return await value
        return value
