"""One attempt at one tool call, from before the tool is entered until its receipt is known."""

import functools
import inspect
import logging
from typing import Any

import trio
from trio.lowlevel import disable_ki_protection, enable_ki_protection

from ..records._events import ToolResult
from ..records._receipts import ErrorCode, after_attempt, effect_of, error_result
from ..records._record import CallRow, Receipt, ReceiptStatus, RunRow
from ..records._state import Change, is_stored, is_temp
from ..records._values import describe_error, to_json_value
from ..stopping._reasons import Abort
from ..stopping._scope import StopScope
from ..tools._context import State, ToolContext
from ..tools._threads import ThreadCall, call_origin
from ._host import Host
from ._toolbox import Bound

logger = logging.getLogger("trioagent")


class CallScope(StopScope):
    """The scope around a tool. A run that is started inside it is a child of the call."""

    __slots__ = ("call_id",)

    def __init__(self, call_id: str) -> None:
        super().__init__()
        self.call_id = call_id


class Attempt:
    __slots__ = (
        "_before",
        "_bound",
        "_closed",
        "_entered",
        "_host",
        "_scope",
        "_thread",
        "_timer",
        "temp_change",
    )

    def __init__(self, host: Host, bound: Bound, before: Receipt) -> None:
        self._host = host
        self._bound = bound
        self._before = before
        self._scope = CallScope(before.call_id)
        self._thread = ThreadCall(before.tool) if bound.tool.blocking else None
        self._timer: trio.CancelScope | None = None
        self._entered = False
        self._closed = False
        self.temp_change = Change()
        # Stored before the tool is entered, so that after a crash the call counts as started.
        host.log.put(CallRow(after_attempt(before, "running"), open=True))
        host.opened(before.call_id, self)

    def start(self) -> None:
        self._host.spawn(self._run, f"tool {self._before.tool}")
        if self._bound.tool.timeout is not None:
            self._timer = trio.CancelScope()
            self._host.spawn(self._time, f"timeout of {self._before.tool}")

    def abandon(self) -> None:
        """Stop waiting for the tool. Whatever it does from now on is dropped."""
        if self._closed:
            return
        if self._may_have_entered():
            logger.warning(
                "the tool %s (call %s of run %s) is still running after its grace: it is pending",
                *self._names(),
            )
        self._close_unfinished("pending")
        if self._thread is not None:
            self._thread.abandon()

    @enable_ki_protection
    async def _run(self) -> None:
        call_origin.set(trio.lowlevel.current_trio_token())
        host, row = self._host, self._host.log.row
        state = State(host.log.history.state, row.shared, host.temp)
        try:
            with self._scope:
                # Trio starts a task even when it is already cancelled.
                if not self._stopped():
                    self._returned(await self._call(self._context(row, state)), state)
        except Exception as error:
            self._raised(error)
        except BaseExceptionGroup as group:
            errors, others = group.split(Exception)
            if errors is not None:
                self._log_ignored(errors)
            raise (others or group) from None
        finally:
            self._close_unfinished("cancelled")
        await host.log.flush()

    @disable_ki_protection
    async def _call(self, ctx: ToolContext) -> Any:
        if self._thread is None:
            self._entered = True
            return await self._bound.invoke(ctx)
        value = await self._thread.run(functools.partial(self._bound.invoke, ctx), self._stopped)
        # A sync wrapper around an async function has not done its work yet.
        if inspect.iscoroutine(value):
            if self._stopped():
                value.close()
                await trio.sleep_forever()
            return await value
        return value

    @enable_ki_protection
    async def _time(self) -> None:
        timeout, timer = self._bound.tool.timeout, self._timer
        assert timeout is not None
        assert timer is not None
        with timer:
            await trio.sleep(timeout)
            if not (self._host.stopping or self._closed):
                self._scope.stop(Abort(f"{self._before.tool} timed out after {timeout:g} s"))
                await trio.sleep(self._host.grace)
                self.abandon()
                await self._host.log.flush()

    def _context(self, row: RunRow, state: State) -> ToolContext:
        return ToolContext(
            run_id=row.id,
            session_id=row.session_id,
            user=row.user,
            deps=self._host.deps,
            state=state,
            call_id=self._before.call_id,
            attempt=self._before.attempts + 1,
        )

    def _stopped(self) -> bool:
        return self._host.stopping or self._scope.reason is not None

    def _may_have_entered(self) -> bool:
        return self._entered if self._thread is None else not self._thread.forbid()

    def _returned(self, value: object, state: State) -> None:
        if self._closed:
            return
        receipt = after_attempt(self._before, "completed")
        try:
            value = to_json_value(value, "its result")
            change = state.change()
        except Exception as error:
            logger.error("the tool %s (call %s of run %s) ran, but %s", *self._names(), error)
            self._fail(receipt, "TOOL_ERROR", f"The tool ran, but {error}")
            return
        if change:
            self.temp_change, change = change.only(is_temp), change.only(is_stored)
        row = self._host.log.row
        result = ToolResult(
            run_id=row.id,
            author=row.agent,
            call_id=receipt.call_id,
            name=receipt.tool,
            value=value,
            state_delta=dict(change.delta),
            removed_keys=change.removed,
        )
        self._close(receipt, result)

    def _raised(self, error: Exception) -> None:
        if self._stopped():
            self._log_ignored(error)
        else:
            logger.info("the tool %s (call %s of run %s) raised", *self._names(), exc_info=error)
            receipt = after_attempt(self._before, "completed")
            self._fail(receipt, "TOOL_ERROR", describe_error(error))

    def _close_unfinished(self, status: ReceiptStatus) -> None:
        if self._closed:
            return
        receipt = after_attempt(self._before, status if self._may_have_entered() else "not_started")
        if (timeout := self._scope.reason) is None:
            self._close(receipt, None)
        else:
            self._fail(receipt, "TOOL_TIMEOUT", f"{timeout.message}. {effect_of(receipt)}")

    def _fail(self, receipt: Receipt, code: ErrorCode, text: str) -> None:
        self._close(receipt, error_result(self._host.log.row, receipt, code, text))

    def _close(self, receipt: Receipt, result: ToolResult | None) -> None:
        self._closed = True
        if self._timer is not None:
            self._timer.cancel()
        if result is not None:
            self._host.log.add(result)
        self._host.closed(CallRow(receipt, open=result is None))

    def _log_ignored(self, error: Exception) -> None:
        logger.warning(
            "the tool %s (call %s of run %s) raised while it was stopping: %s",
            *self._names(),
            describe_error(error),
            exc_info=error,
        )

    def _names(self) -> tuple[str, str, str]:
        return self._before.tool, self._before.call_id, self._host.log.row.id
