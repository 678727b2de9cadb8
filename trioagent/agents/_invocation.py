"""Entering a tool: on Trio or in a thread, and between its hooks."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import attrs
import trio
from trio.lowlevel import disable_ki_protection

from ..records._errors import Refused
from ..records._parts import ToolCall
from ..records._values import copy_json
from ..tools._context import ToolContext
from ..tools._grace import Grace
from ..tools._threads import ThreadCall
from ..tools._tool import Deferred
from ._hooks import first_of
from ._place import Place
from ._plans import asks
from ._probe import probe
from ._toolbox import Bound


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
        self.thread = ThreadCall(bound.tool.name) if bound.tool.blocking else None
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

    async def run(self, place: Place, call: ToolCall, ctx: ToolContext, grace: Grace) -> Any:
        invoke = self._bound.invoke
        if not (place.host.hooks or place.agent.hooks):
            return await self._enter(invoke, ctx, place)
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
