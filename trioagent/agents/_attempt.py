"""One attempt at one tool call, from before the tool is entered until its cleanups have run."""

import contextlib
import functools
import inspect
import logging
import re
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import attrs
import trio
from trio.lowlevel import disable_ki_protection, enable_ki_protection

from ..records._events import ToolReport, ToolUpdate
from ..records._limits import MAX_UPDATE_SIZE, UPDATES_FOR_THE_MODEL
from ..records._receipts import ErrorCode, after_attempt, effect_of, outcome_of
from ..records._record import CallRow, Receipt, ReceiptStatus
from ..records._state import NO_CHANGE, Change, is_stored, is_temp
from ..records._values import describe_error, dumps, to_json_value
from ..stopping._reasons import Abort
from ..stopping._scope import StopScope
from ..tools._cleanups import Cleanups
from ..tools._context import State, ToolContext
from ..tools._grace import Grace, call_grace
from ..tools._threads import ThreadCall, call_origin
from ..tools._tool import Tool
from ._host import Host
from ._probe import probe
from ._updates import Latest

logger = logging.getLogger("trioagent")

_NEEDS_ASYNCIO = re.compile(
    "RuntimeError: (no running|There is no current) event loop"
    "|TypeError: trio.run received unrecognized yield"
)
_USE_THE_BRIDGE = (
    "The tool is asyncio code, and was run on Trio: wrap it with trioagent_bridge.asyncio_tool."
)


class Bound(NamedTuple):
    """A call that is ready to be made."""

    tool: Tool
    invoke: Callable[[ToolContext], Any]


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
        "_cleanups",
        "_entered",
        "_grace",
        "_halted",
        "_news",
        "_phase",
        "_scope",
        "_thread",
        "_timer",
        "closed",
        "host",
        "temp_change",
    )

    def __init__(self, host: Host, bound: Bound, before: CallRow) -> None:
        self.host = host
        self.closed = False
        self.temp_change = NO_CHANGE
        self._bound = bound
        self._before, self._phase = before
        self._scope = CallScope(self.call_id)
        self._thread = ThreadCall(bound.tool.name) if bound.tool.blocking else None
        self._cleanups = Cleanups(bound.tool.via)
        outer = call_grace.get()
        self._grace = Grace(host.grace if outer is None else min(host.grace, outer.seconds))
        self._news = Latest[Any](*UPDATES_FOR_THE_MODEL) if self.background else None
        self._timer: trio.CancelScope | None = None
        self._halted: tuple[ErrorCode, str] | None = None
        self._entered = False
        # Stored before the tool is entered, so that after a crash the call counts as started.
        host.log.put(CallRow(after_attempt(self._before, "running"), self._phase))
        host.attempts[self.call_id] = self

    @property
    def call_id(self) -> str:
        return self._before.call_id

    @property
    def background(self) -> bool:
        return self._phase == "background"

    @property
    def has_news(self) -> bool:
        return self._news is not None and self._news.count > 0 and not (self.closed or self._halted)

    def start(self) -> None:
        self.host.spawn(self._run, f"tool {self._before.tool}")
        if (timeout := self._bound.tool.timeout) is not None and self._halted is None:
            self._after(timeout, self._time_out)

    def halt(self, code: ErrorCode, why: str) -> None:
        """Abort this one call, and give it one grace to unwind."""
        if not (self.closed or self._halted):
            self._halted = code, why
            self._scope.stop(Abort(why))
            self._after(self.host.grace, self._give_up)

    def abandon(self) -> None:
        """Stop waiting for the tool. Whatever it does from now on is dropped."""
        if self._may_have_entered():
            logger.warning(
                "the tool %s (call %s of run %s) is still running after its grace: %s",
                *self._names(),
                "it has its result, and its cleanups go on" if self.closed else "it is pending",
            )
        self._close_unfinished("pending")
        self._grace.end()
        self._release()

    def report(self) -> None:
        """Queue for the model what a background tool has emitted since the last report."""
        if self._news is not None and self.has_news:
            row, (updates, skipped) = self.host.log.row, self._news.take()
            self.host.log.add(
                ToolReport(
                    run_id=row.id,
                    author=row.agent,
                    call_id=self.call_id,
                    name=self._before.tool,
                    updates=updates,
                    skipped=skipped,
                )
            )

    # What the tool calls, through its context.

    @enable_ki_protection
    def emit(self, value: object) -> None:
        value = to_json_value(value, "an update", MAX_UPDATE_SIZE)
        in_thread = self._thread is not None and not trio.lowlevel.in_trio_run()
        if in_thread and (self.closed or self.background):
            # Nothing else would end a thread that only polls and emits.
            with contextlib.suppress(RuntimeError):  # From a thread of the tool's own.
                trio.from_thread.check_cancelled()
        if self.closed:
            return
        row, size = self.host.log.row, len(dumps(value))
        if self._news is not None:
            self._news.add(value, size)
        update = ToolUpdate(
            run_id=row.id,
            author=row.agent,
            call_id=self.call_id,
            name=self._before.tool,
            value=value,
        )
        self.host.show(update, size)

    @enable_ki_protection
    def add_cleanup(self, function: Callable[[], object]) -> None:
        self._cleanups.add(function)

    # The tool's task.

    @enable_ki_protection
    async def _run(self) -> None:
        host = self.host
        call_origin.set(trio.lowlevel.current_trio_token())
        call_grace.set(self._grace)
        with self._scope:
            try:
                await self._attempt()
            finally:
                # The result goes first, or a slow cleanup could cost a finished call its result.
                if self.closed:
                    await host.log.flush()
                try:
                    await self._cleanups.run(host.grace, self._before.tool)
                finally:
                    # A tool that was stopped has unwound only now.
                    ended_here = not self.closed and self._halted is not None
                    self._close_unfinished("pending" if self._grace.left_behind else "cancelled")
                    self._release()
                    if ended_here:
                        await host.log.flush()

    async def _attempt(self) -> None:
        try:
            # Trio starts a task even when it is already cancelled.
            if not self._stopped():
                state = self._state()
                self._returned(await self._call(self._context(state)), state)
        except Exception as error:
            self._raised(error)
        except BaseExceptionGroup as group:
            errors, others = group.split(Exception)
            if errors is not None:
                self._log_ignored(errors)
            raise (others or group) from None

    @disable_ki_protection
    async def _call(self, ctx: ToolContext) -> Any:
        tool, invoke = self._bound
        if (listener := probe.get()) is not None:
            invoke = listener.tool(tool, invoke, self.host.grace)
        if self._thread is None:
            self._entered = True
            return await invoke(ctx)
        value = await self._thread.run(functools.partial(invoke, ctx), self._stopped)
        # A sync wrapper around an async function has not done its work yet.
        if inspect.iscoroutine(value):
            if self._stopped():
                value.close()
                await trio.sleep_forever()
            return await value
        return value

    def _state(self) -> State:
        log, temp = self.host.log, self.host.temp
        if self.background:
            return State(log.history.jobs.live[self.call_id].state, log.row.shared, dict(temp))
        return State(log.history.state, log.row.shared, temp)

    def _context(self, state: State) -> ToolContext:
        row = self.host.log.row
        return ToolContext(
            run_id=row.id,
            app=row.app,
            agent=row.agent,
            messages=self.host.log.history.messages,
            session_id=row.session_id,
            user=row.user,
            deps=self.host.deps,
            state=state,
            call_id=self.call_id,
            attempt=self._before.attempts + 1,
            call=self,
        )

    def _stopped(self) -> bool:
        return self.host.stopping or self._halted is not None

    def _may_have_entered(self) -> bool:
        return self._entered if self._thread is None else not self._thread.forbid()

    # Timers. They live in the run's scope, so a stop of the run ends them.

    def _after(self, seconds: float, action: Callable[[], Awaitable[None]]) -> None:
        @enable_ki_protection
        async def wait() -> None:
            with timer:
                await trio.sleep(seconds)
                if not (self.host.stopping or timer.cancel_called):
                    await action()

        if self._timer is not None:
            self._timer.cancel()
        timer = self._timer = trio.CancelScope()
        self.host.spawn(wait, f"timer of {self._before.tool}")

    async def _time_out(self) -> None:
        tool = self._bound.tool
        self.halt("TOOL_TIMEOUT", f"{tool.name} timed out after {tool.timeout:g} s")

    async def _give_up(self) -> None:
        self.abandon()
        await self.host.log.flush()

    # The ways to end.

    def _returned(self, value: object, state: State) -> None:
        if self.closed:
            return
        receipt = after_attempt(self._before, "completed")
        try:
            value = to_json_value(value, "its result")
            change = state.change()
        except Exception as error:
            logger.error("the tool %s (call %s of run %s) ran, but %s", *self._names(), error)
            self._close(receipt, f"The tool ran, but {error}", "TOOL_ERROR")
            return
        if change:
            self.temp_change, change = change.only(is_temp), change.only(is_stored)
            if self.background:
                self.temp_change.apply_to(self.host.temp)
        self._close(receipt, value, None, change)

    def _raised(self, error: Exception) -> None:
        if self._stopped():
            self._log_ignored(error)
        else:
            level, text = logging.INFO, describe_error(error)
            if self._bound.tool.via is None and _NEEDS_ASYNCIO.search(text):
                level, text = logging.ERROR, _USE_THE_BRIDGE
            what = "the tool %s (call %s of run %s) raised: %s"
            logger.log(level, what, *self._names(), text, exc_info=error)
            self._close(after_attempt(self._before, "completed"), text, "TOOL_ERROR")

    def _close_unfinished(self, status: ReceiptStatus) -> None:
        if self.closed:
            return
        receipt = after_attempt(self._before, status if self._may_have_entered() else "not_started")
        if self._halted is not None:
            code, why = self._halted
            self._close(receipt, f"{why}. {effect_of(receipt)}", code)
        else:
            self.report()
            self.host.log.put(CallRow(receipt, self._phase))
            self._mark_closed()

    def _close(
        self, receipt: Receipt, value: Any, code: ErrorCode | None, change: Change = NO_CHANGE
    ) -> None:
        log = self.host.log
        outcome = outcome_of(log.row, CallRow(receipt, self._phase), value, code, change)
        if self._news is not None and isinstance(outcome, ToolReport):
            updates, skipped = self._news.take()
            outcome = attrs.evolve(outcome, updates=updates, skipped=skipped)
        log.add(outcome)
        self.host.close_call(receipt, attempted=True)
        self._mark_closed()

    def _mark_closed(self) -> None:
        self.closed = True
        if self._timer is not None:
            self._timer.cancel()
        if not self._cleanups.waiting:
            self.host.attempts.pop(self.call_id)

    def _release(self) -> None:
        self.host.attempts.pop(self.call_id, None)
        self.host.wake()

    def _log_ignored(self, error: Exception) -> None:
        logger.warning(
            "the tool %s (call %s of run %s) raised while it was stopping: %s",
            *self._names(),
            describe_error(error),
            exc_info=error,
        )

    def _names(self) -> tuple[str, str, str]:
        return self._before.tool, self.call_id, self.host.log.row.id
