"""An attempt at a call whose tool has hooks around it.

A stop cancels the hooks that come before the tool, as nothing has happened yet. Those that come
after it are shielded for one grace, because the tool has finished: its result must be neither lost
nor stored without the hooks that were to redact it.
"""

from collections.abc import Awaitable
from typing import Any

import trio

from ..agents._hooks import first_of
from ..records._errors import Refused
from ..records._events import private_copy
from ..records._parts import ToolCall
from ..records._values import copy_json
from ..tools._context import ToolContext
from ..tools._tool import Deferred
from ._attempt import Attempt, Invoke
from ._toolbox import needs_confirmation


class HookedAttempt(Attempt):
    """An attempt that goes through `before_tool`, the tool, `on_tool_error` and `after_tool`."""

    async def _make_call(self, ctx: ToolContext) -> Any:
        self._enter("before_hooks")
        call = private_copy(self.call)
        for hook in self.step.hooks("before_tool"):
            if isinstance(value := await hook(ctx, call), ToolCall):
                call = value
            elif value is not None:
                # The hook's result counts as the tool's, so nothing is undone. But an earlier
                # attempt may have left the tool halfway, and its effects must be undone then.
                self.from_hook, self._tool_has_returned = True, not self.receipt.attempts
                break
        else:
            value = await self._call_with(call, ctx)
        for hook in () if isinstance(value, Deferred) else self.step.hooks("after_tool"):
            if (other := await self._after_tool(hook(ctx, call, value))) is not None:
                value = other
        return value

    async def _call_with(self, call: ToolCall, ctx: ToolContext) -> Any:
        """Enter the tool with the call as the hooks have left it."""
        invoke = self._invoke if call == self.call else await self._bind_again(call, ctx)
        self._enter("in_tool")
        if self.stopping:
            await trio.sleep_forever()  # The stop's cancel ends this.
        try:
            return await self._enter_tool(invoke, ctx)
        except Exception as error:
            if self.stopping or not (hooks := self.step.hooks("on_tool_error")):
                raise
            if (value := await self._after_tool(first_of(hooks, ctx, call, error))) is None:
                self._enter("in_tool")
                raise
            return value

    async def _bind_again(self, changed: ToolCall, ctx: ToolContext) -> Invoke:
        tool = self.tool
        if changed.name != self.call.name:
            raise ValueError(f"before_tool may change the arguments of {tool.name}, not the tool")
        invoke = tool.bind(copy_json(changed.args))
        # Otherwise a hook would be a way around the confirmation.
        unconfirmed = tool.confirm is not False and not ctx.confirmed
        if unconfirmed and await needs_confirmation(tool, changed, ctx):
            raise Refused("A hook changed the call into one that needs a confirmation.")
        return invoke

    async def _after_tool(self, hook: Awaitable[Any]) -> Any:
        self._enter("after_hooks")
        with self._grace.shield():
            value = await hook
            self.from_hook |= value is not None
            return value
        return await trio.sleep_forever()  # The grace is over, and the stop's cancel ends this.
