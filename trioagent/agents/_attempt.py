"""One attempt at one tool call, from before the tool is entered until its cleanups have run."""

import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import Any

import attrs
import trio
from trio.lowlevel import enable_ki_protection

from ..records._events import Event, Question, ToolReport, ToolUpdate
from ..records._limits import MAX_UPDATE_SIZE, UPDATES_FOR_THE_MODEL
from ..records._parts import ToolCall
from ..records._receipts import ErrorCode, after_attempt, effect_of, outcome_of
from ..records._record import CallRow, Receipt, ReceiptStatus
from ..records._state import NO_CHANGE, Change, is_stored, is_temp
from ..records._values import describe_error, measured_json, to_json_value
from ..stopping._exits import without_errors
from ..stopping._reasons import Abort, Detach
from ..stopping._scope import StopScope
from ..tools._cleanups import Cleanups
from ..tools._context import State
from ..tools._grace import Grace, call_grace
from ..tools._threads import call_origin
from ..tools._tool import Deferred
from ._invocation import Invocation
from ._place import E, Place
from ._timer import start_timer
from ._toolbox import Bound
from ._updates import Latest

logger = logging.getLogger("trioagent")

WAITING = Detach("it waits for an answer")


class CallScope(StopScope):
    """The scope around a tool. A run that is started inside it is a child of the call."""

    __slots__ = ("call_id",)

    def __init__(self, call_id: str) -> None:
        super().__init__()
        self.call_id = call_id


class Attempt:
    __slots__ = (
        "_before",
        "_call",
        "_cleanups",
        "_ending",
        "_grace",
        "_halted",
        "_invocation",
        "_nested_questions",
        "_news",
        "_paused",
        "_scope",
        "_timer",
        "_tool",
        "background",
        "branch",
        "call_id",
        "closed",
        "host",
        "place",
        "temp_change",
    )

    def __init__(self, place: Place, call: ToolCall, bound: Bound, before: CallRow) -> None:
        self.place = place
        self.host = host = place.host
        self.call_id = call.id
        self.branch = place.branch
        self.background = before.phase == "background"
        self.closed = False
        self.temp_change = NO_CHANGE
        self._call = call
        self._tool = bound.tool
        self._before = before
        self._scope = CallScope(call.id)
        self._invocation = Invocation(bound, self._stopped)
        self._cleanups = Cleanups(bound.tool.via)
        outer = call_grace.get()
        self._grace = Grace(host.grace if outer is None else min(host.grace, outer.seconds))
        self._news = Latest[Any](*UPDATES_FOR_THE_MODEL) if self.background else None
        self._timer: trio.CancelScope | None = None
        self._halted: tuple[ErrorCode, str] | None = None
        self._nested_questions: tuple[Question, ...] = ()
        self._paused = False
        self._ending: tuple[Receipt, Event | None] = before.receipt, None
        # Stored before the tool is entered, so that after a crash the call counts as started.
        host.log.put(self._after_this("running"))
        host.attempts[call.id] = self

    @property
    def has_news(self) -> bool:
        return self._news is not None and self._news.count > 0 and not (self.closed or self._halted)

    def start(self) -> None:
        self.host.spawn(self._run, f"tool {self._call.name}")
        if (timeout := self._tool.timeout) is not None and self._halted is None:
            self._set_timer(timeout, self._time_out)

    def halt(self, code: ErrorCode, why: str) -> None:
        """Abort this one call, and give it one grace to unwind."""
        if not (self.closed or self._halted):
            self._halted = code, why
            self._scope.stop(Abort(why))
            self._set_timer(self.host.grace, self._give_up)

    @property
    def holding(self) -> bool:
        """Whether a nested run waits for answers, and the tool is yet to be unwound for that."""
        return bool(self._nested_questions) and not (self.closed or self._halted or self._paused)

    def pass_on(self, questions: tuple[Question, ...]) -> None:
        if self._tool.replay:
            self._nested_questions += questions

    def pause(self) -> None:
        """Unwind the tool and keep its call open, if a nested run waits for answers."""
        if self.holding:
            self._paused = True
            self._scope.stop(WAITING)
            self._set_timer(self.host.grace, self._give_up)

    def abandon(self) -> None:
        """Stop waiting for the tool. Whatever it does from now on is dropped."""
        if self._invocation.may_have_entered():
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
            updates, skipped = self._news.take()
            self.host.log.add(self._event(ToolReport, updates=updates, skipped=skipped))

    # What the tool calls, through its context.

    @enable_ki_protection
    def emit(self, value: object) -> None:
        value, size = measured_json(value, "an update", MAX_UPDATE_SIZE)
        in_thread = self._invocation.thread is not None and not trio.lowlevel.in_trio_run()
        if in_thread and (self.closed or self.background):
            # Nothing else would end a thread that only polls and emits.
            with contextlib.suppress(RuntimeError):  # From a thread of the tool's own.
                trio.from_thread.check_cancelled()
        if self.closed:
            return
        if self._news is not None:
            self._news.add(value, size)
        self.host.show(self._event(ToolUpdate, value=value), size)

    @enable_ki_protection
    def add_cleanup(self, function: Callable[[], object]) -> None:
        self._cleanups.add(function)

    # The tool's task.

    @enable_ki_protection
    async def _run(self) -> None:
        host = self.host
        call_origin.set(trio.lowlevel.current_trio_token())
        call_grace.set(self._grace)
        with self._scope, host.tracer._tool(self._call, lambda: self._ending):
            try:
                await self._attempt()
            finally:
                # The result goes first, or a slow cleanup could cost a finished call its result.
                if self.closed:
                    await host.log.flush()
                try:
                    await self._cleanups.run(host.grace, self._call.name)
                finally:
                    # A tool that was stopped has unwound only now.
                    ended_here = not self.closed and (self._halted or self._paused)
                    self._close_unfinished("pending" if self._grace.left_behind else "cancelled")
                    self._release()
                    if ended_here:
                        await host.log.flush()

    async def _attempt(self) -> None:
        try:
            # Trio starts a task even when it is already cancelled.
            if not self._stopped():
                ctx, state = self.place.tool_context(self, self._before)
                self._returned(
                    await self._invocation.run(self.place, self._call, ctx, self._grace), state
                )
        except Exception as error:
            self._raised(error)
        except BaseExceptionGroup as group:
            raise without_errors(group, self._log_ignored) from None

    def _stopped(self) -> bool:
        return self.host.stopping or self._halted is not None or self._paused

    def _set_timer(self, seconds: float, action: Callable[[], Awaitable[None]]) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = start_timer(self.host, seconds, action, f"timer of {self._call.name}")

    async def _time_out(self) -> None:
        tool = self._tool
        self.halt("TOOL_TIMEOUT", f"{tool.name} timed out after {tool.timeout:g} s")

    async def _give_up(self) -> None:
        self.abandon()
        await self.host.log.flush()

    # The ways to end.

    def _returned(self, value: object, state: State) -> None:
        if self.closed:
            return
        deferred = value if isinstance(value, Deferred) else None
        try:
            value = to_json_value(deferred.details if deferred else value, "its result")
            change = state.change()
        except Exception as error:
            logger.error("the tool %s (call %s of run %s) ran, but %s", *self._names(), error)
            self._close("completed", f"The tool ran, but {error}", "TOOL_ERROR")
            return
        if change:
            self.temp_change, change = change.only(is_temp), change.only(is_stored)
            if self.background:
                self.temp_change.apply_to(self.host.temp)
        if deferred is None:
            self._close("completed", value, None, change)
            return
        call, earlier = self._after_this("deferred"), self.place.lane.questions.get(self.call_id)
        question = self.place.event(
            Question,
            call_id=self.call_id,
            tool=self._call.name,
            args=self._call.args,
            kind="input" if deferred.call_again else "result",
            details=value,
            attempt=1 + (earlier.attempt if earlier else 0),
            **(NO_CHANGE if deferred.call_again else change).as_fields(),
        )
        self._leave_open(call, [question])

    def _raised(self, error: Exception) -> None:
        if self.closed or (self._stopped() and not self._invocation.in_after_hook):
            self._log_ignored(error)
            return
        level, text, code = self._invocation.explain(error)
        what = "the tool %s (call %s of run %s) raised: %s"
        logger.log(level, what, *self._names(), text, exc_info=error)
        self._close("completed", text, code)

    def _close_unfinished(self, status: ReceiptStatus) -> None:
        if self.closed:
            return
        if self._invocation.in_after_hook:
            self._close("completed", "The tool ran, but a hook did not finish.", "TOOL_ERROR")
        elif self._halted is not None:
            code, why = self._halted
            self._close(status, f"{why}. {effect_of(self._after_this(status).receipt)}", code)
        else:
            asked = [
                attrs.evolve(
                    question,
                    run_id=self.host.log.row.id,
                    branch=self.branch,
                    under=self.call_id,
                    **NO_CHANGE.as_fields(),
                )
                for question in self._nested_questions
            ]
            self._leave_open(self._after_this(status), asked)

    def _close(
        self, status: ReceiptStatus, value: Any, code: ErrorCode | None, change: Change = NO_CHANGE
    ) -> None:
        log, call = self.host.log, self._after_this(status)
        outcome = outcome_of(log.row, call, value, code, change)
        if self._invocation.from_hook:
            outcome = attrs.evolve(outcome, from_hook=True)
        if self._news is not None and isinstance(outcome, ToolReport):
            updates, skipped = self._news.take()
            outcome = attrs.evolve(outcome, updates=updates, skipped=skipped)
        log.add(outcome)
        self.host.close_call(call, tried_before=self._before.receipt.attempts > 0, attempted=True)
        self._mark_closed(call, outcome)

    def _leave_open(self, call: CallRow, questions: list[Question]) -> None:
        self.report()
        for question in questions:
            self.host.log.add(question)
        self.host.log.put(call)
        self._mark_closed(call, None)

    def _mark_closed(self, call: CallRow, outcome: Event | None) -> None:
        self.closed, self._ending = True, (call.receipt, outcome)
        if self._timer is not None:
            self._timer.cancel()
        if not self._cleanups.waiting:
            self.host.attempts.pop(self.call_id)

    def _after_this(self, status: ReceiptStatus) -> CallRow:
        """Return the call's row once this attempt has come to `status`, or to less."""
        if status != "running" and not self._invocation.may_have_entered():
            status = "not_started"
        receipt, phase, author, branch = self._before
        return CallRow(after_attempt(receipt, status), phase, author, branch)

    def _event(self, kind: type[E], **fields: Any) -> E:
        return self.place.event(kind, call_id=self.call_id, name=self._call.name, **fields)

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
        return self._call.name, self.call_id, self.host.log.row.id
