"""One attempt at one tool call, from before its tool is entered until its cleanups have run.

An attempt has a task, a stop scope, one phase and one ending. `records/_calls.py` has the tables
that it obeys. It is settled exactly once: by its own task, or by whoever gives up waiting for that
task. Settling queues all that the attempt will ever store, and whatever the tool does afterwards is
dropped.

Between a tool's return and the queueing of its result there is no `await`. So a stop cannot lose
the result of a tool that has finished.
"""

import contextlib
import functools
import inspect
import logging
import threading
from collections.abc import Awaitable, Callable, Collection
from typing import Any, TypeAlias

import attrs
import trio
from trio.lowlevel import disable_ki_protection, enable_ki_protection

from ..agents._family import Delegate
from ..records._calls import (
    ATTEMPT_ENDINGS,
    ATTEMPT_PHASES,
    AttemptEnding,
    AttemptPhase,
    CallRow,
    ErrorCode,
    after_attempt,
    outcome_of,
    possible_effect,
)
from ..records._errors import Refused, StoreError
from ..records._events import (
    Event,
    Question,
    ReceiptStatus,
    Resting,
    ToolReport,
    ToolResult,
    ToolUpdate,
    Wait,
    Withdrawn,
)
from ..records._lifecycle import PHASES, WAITS_FOR_AN_ANSWER, Waiting
from ..records._limits import MAX_MESSAGE_SIZE, MAX_UPDATE_SIZE, UPDATES_FOR_THE_MODEL
from ..records._media import Split, size_of, split_media
from ..records._parts import ToolCall
from ..records._questions import is_awaited
from ..records._stand_ins import with_cap
from ..records._state import NO_CHANGE, is_stored, is_temp
from ..records._values import copy_json, describe_error, measured_json, to_json_value
from ..stopping._cleanup import Cleanup
from ..stopping._exits import without_errors
from ..stopping._reasons import Abort, StopReason
from ..stopping._scope import StopScope
from ..tools._context import State, ToolContext
from ..tools._grace import call_grace, nested_grace
from ..tools._threads import NEEDS_ASYNCIO, ThreadCall, call_anywhere, call_origin
from ..tools._tool import Deferred, Tool
from ..transactions._effects import NestedWork
from ._child_runs import ChildRuns
from ._live_run import LiveRun, Work
from ._maker import Maker
from ._probe import probe
from ._step import Step
from ._tracer import NO_SPAN
from ._undoing import end_call_with_effects
from ._updates import Latest

logger = logging.getLogger("trioagent")

# A sync tool adds cleanups from its thread.
_cleanups_lock = threading.Lock()

_USE_THE_BRIDGE = (
    "The tool is asyncio code, and was run on Trio: wrap it with trioagent_bridge.asyncio_tool."
)

Invoke: TypeAlias = Callable[[ToolContext], Any]


class CallScope(StopScope):
    """The scope around a tool. A run that is started inside it is a child of the call."""

    __slots__ = ("attempt",)

    def __init__(self, attempt: "Attempt") -> None:
        super().__init__()
        self.attempt = attempt


class Attempt(Work[ToolResult | ToolReport]):
    """One try at making a call. Its key is the call's id.

    Making an attempt queues its "running" receipt. The caller calls `start` once that is stored.
    """

    def __init__(
        self, step: Step, call: ToolCall, tool: Tool, invoke: Invoke, before: CallRow
    ) -> None:
        run = step.run
        super().__init__(run, call.id, CallScope(self))
        self.step, self.call, self.tool = step, call, tool
        self.background = before.phase == "background"
        self.phase: AttemptPhase = "prepared"
        # Whether `phase` is "settled", which nearly every method has to ask.
        self.settled = False
        self.ending: AttemptEnding | None = None
        # The call's receipt as earlier attempts have left it. Settling this attempt updates it.
        self.receipt = before.receipt
        # Its changes to `temp:` keys, which wait for the end of the round as the stored ones do.
        self.temp_change = NO_CHANGE
        # Whether a hook has given or changed the result, or has raised the error.
        self.from_hook = False
        # Whether its tool runs a guest that makes calls. Those count for `max_parallel_calls`
        # instead of this one.
        self.is_host = False

        self._invoke, self._before = invoke, before
        self._thread = ThreadCall(tool.name) if tool._blocking else None
        self._entered_on_trio = False
        self._grace = nested_grace(run.settings.grace)
        self._timer: trio.CancelScope | None = None
        # Each cleanup, with whether it is to run in a thread. This is None once all have run.
        self._cleanups: list[tuple[Callable[[], object], bool]] | None = []
        # What a background tool has emitted since the model was last told.
        self._updates = Latest[Split](*UPDATES_FOR_THE_MODEL) if self.background else None
        self._children: ChildRuns | None = None
        self._maker: _CallMaker | None = None
        # Whether the tool itself has returned. If the call ends without that, it is undone.
        self._tool_has_returned = False

        run.journal.put_call(self._row_after("running"))
        run.work[call.id] = self

    @property
    def takes_room(self) -> bool:
        """Whether it counts towards `max_parallel_calls`."""
        return not (self.background or self.is_host)

    # What the agent's loop and the supervisor do to it.

    def start(self) -> None:
        self.run.tasks.start_soon(self._run, name=f"tool {self.call.name}")
        if self.tool.timeout is not None and self.ending is None:
            self._set_timer(self.tool.timeout, self._time_out)

    def halt(self, code: ErrorCode, why: str) -> None:
        """Abort this one call. If the tool returns within one grace, its result still counts."""
        self._interrupt(AttemptEnding("halted", why, code), Abort(why))

    def put_off(self, reason: StopReason) -> None:
        """Unwind the tool, and leave the call open to be made again."""
        self._interrupt(AttemptEnding("waiting"), reason)

    def abandon(self) -> None:
        """Stop waiting for the tool, which has outlasted its grace."""
        if self._may_have_entered():
            logger.warning(
                "the tool %s (call %s of run %s) is still running after its grace: %s",
                *self._names(),
                "it has its result, and its cleanups go on" if self.settled else "it is pending",
            )
        self._settle_unfinished("pending")
        self._grace.end()
        self._release()

    @property
    def has_updates(self) -> bool:
        """Whether a background tool has emitted something that the model is yet to be told."""
        halted = self.ending is not None and self.ending.kind == "halted"
        return (
            self._updates is not None and self._updates.count > 0 and not (self.settled or halted)
        )

    def report(self) -> None:
        """Queue for the model what a background tool has emitted since the last report."""
        if self._updates is not None and self.has_updates:
            report = self._with_updates(self._event(ToolReport))
            self.run.journal.add(with_cap(report, self.tool.max_result_chars))

    def _with_updates(self, report: ToolReport) -> ToolReport:
        assert self._updates is not None
        taken, skipped = self._updates.take()
        parts = (*(part for each in taken for part in each.parts), *report.parts)
        updates = tuple(each.value for each in taken)
        return attrs.evolve(report, updates=updates, skipped=skipped, parts=parts)

    # Its nested runs.

    @property
    def children(self) -> ChildRuns:
        if self._children is None:  # Most calls have none.
            self._children = ChildRuns(self.run, self.key, attempted=True)
        return self._children

    @property
    def unfinished_children(self) -> Collection[LiveRun]:
        return self._children.unfinished if self._children and self.outcome is None else ()

    @property
    def is_only_a_nested_run(self) -> bool:
        return isinstance(self.tool, Delegate)

    @property
    def holds_waiting_children(self) -> bool:
        """Whether a child waits for answers, and the tool is yet to be unwound for that."""
        return self.ending is None and bool(self.children.questions)

    def child_let_go(self, child: LiveRun) -> None:
        """Take note that a child has come to rest.

        If a child waits for answers, this call has to wait too. It is unwound only once its other
        children have done all that they can. A tool that must not run twice cannot be unwound,
        so it is left to deal with the waiting child itself.
        """
        row = child.journal.row
        if isinstance(child.ending, Waiting) and row.status == "waiting" and self.tool.replay:
            self.children.questions += row.questions
        others = [other for other in self.unfinished_children if other is not child]
        if not any(PHASES[other.phase].owned for other in others):
            if self.children.questions:
                self.rest_if_idle(without=child)
            for other in others:
                other.wake_watchers()
        if self._maker is not None or any(other.is_idle for other in others):
            self.run.journal.wake()

    def store_withdrawals(self) -> bool:
        """Queue what waits and effects the tool has cancelled. Return whether there may be any."""
        if self._maker is not None:
            self._maker.store_withdrawals()
        return self._maker is not None

    # Resting.

    @property
    def is_busy(self) -> bool:
        return (self._maker is not None and self._maker.activity.is_busy) or any(
            PHASES[child.phase].owned and not child.is_idle for child in self.unfinished_children
        )

    def rest_if_idle(self, without: LiveRun | None = None) -> None:
        """Unwind the tool if it or a child waits, and all its other work has ended.

        `without` is a child that is coming to rest right now, and so does not count as live.
        """
        maker = self._maker
        others = (each for each in self.unfinished_children if each is not without)
        has_live_children = any(PHASES[other.phase].owned for other in others)
        if self.ending or has_live_children or (maker and maker.activity.is_busy):
            return
        if maker is not None:
            maker.rests_on = maker.activity.waits
        if self.children.questions or (maker and maker.rests_on):
            self.store_withdrawals()
            self.put_off(WAITS_FOR_AN_ANSWER)

    # What the tool calls, through its context.

    def _get_maker(self) -> Maker:
        if self._maker is None:  # Most calls need none.
            self._maker = _CallMaker(self)
            if self.settled:
                self._maker.close()
        return self._maker

    @enable_ki_protection
    def _emit(self, value: object) -> None:
        value, parts, _ = self._split(value, MAX_UPDATE_SIZE)
        value, size = measured_json(value, "an update", MAX_UPDATE_SIZE)
        if parts:
            # The value and the media have a limit each. Their sum could be more than is kept of
            # all updates together, and this one would then be dropped at once.
            size = max(size, sum(map(size_of, parts)))
        in_thread = self._thread is not None and not trio.lowlevel.in_trio_run()
        if in_thread and (self.settled or self.background):
            # A thread that only polls and emits would never end, so the cancel is raised here.
            # Trio raises `RuntimeError` instead if the tool has started this thread itself.
            with contextlib.suppress(RuntimeError):
                trio.from_thread.check_cancelled()
        if self.settled:
            return
        if self._updates is not None:
            self._updates.add(Split(value, parts), size)
        self.run.journal.show(self._event(ToolUpdate, value=value, parts=parts), size)

    @enable_ki_protection
    def _add_cleanup(self, function: Callable[[], object]) -> None:
        if not callable(function):
            raise TypeError(f"add_cleanup takes a function, not {type(function).__name__}")
        with _cleanups_lock:
            if self._cleanups is not None:
                # A sync function runs where it was added: on Trio's thread, or else in a thread.
                self._cleanups.append((function, not trio.lowlevel.in_trio_run()))
                return
        if not inspect.iscoroutinefunction(function):
            function()
        raise RuntimeError("this call is over, and its cleanups have run: let the tool return")

    # Its task.

    @enable_ki_protection
    async def _run(self) -> None:
        journal, tracer = self.run.journal, self.run.tracer
        call_origin.set(trio.lowlevel.current_trio_token())
        call_grace.set(self._grace)
        span = tracer._tool(self.call, lambda: (self.receipt, self.outcome)) if tracer else NO_SPAN
        with self.scope, span:
            try:
                await self._call_tool()
            finally:
                # The result is stored first, so that a crash in a slow cleanup cannot lose it.
                if self.settled:
                    await journal.flush()
                try:
                    await self._run_cleanups()
                finally:
                    # A tool that was stopped has unwound only now. If its whole run is ending,
                    # the supervisor stores this receipt together with the ending.
                    stopped_alone = not self.settled and self.ending is not None
                    self._settle_unfinished("pending" if self._grace.left_behind else "cancelled")
                    self._release()
                    if stopped_alone:
                        await journal.flush()

    async def _call_tool(self) -> None:
        try:
            # Trio starts a task even when it is already cancelled.
            if not self.stopping:
                if self.run.tracer is not None and self._may_repeat_work:
                    self.run.tracer._repeated(self.tool.name)
                state = self._state()
                self._returned(await self._make_call(self._context(state)), state)
        except Exception as error:
            self._raised(error)
        except BaseExceptionGroup as group:
            raise without_errors(group, self._log_ignored) from None

    @property
    def _may_repeat_work(self) -> bool:
        # Two kinds of call repeat nothing. A deferred one is meant to be made again, and one that
        # is only a nested run goes on where it was.
        was_cut_off = self.receipt.attempts > 0 and self.receipt.status != "deferred"
        return was_cut_off and not self.is_only_a_nested_run

    def _make_call(self, ctx: ToolContext) -> Awaitable[Any]:
        """Make the call, and return its value. `HookedAttempt` puts the hooks around this."""
        self._enter("in_tool")
        return self._enter_tool(self._invoke, ctx)

    @disable_ki_protection
    async def _enter_tool(self, invoke: Invoke, ctx: ToolContext) -> Any:
        if (listener := probe.get()) is not None:
            invoke = listener.tool(self.tool, invoke, self.run.settings.grace)
        if self._thread is None:
            self._entered_on_trio = True
            value = await invoke(ctx)
        else:
            value = await self._thread.run(functools.partial(invoke, ctx), lambda: self.stopping)
            # A sync wrapper around an async function has not done its work yet.
            if inspect.iscoroutine(value):
                if self.stopping:
                    value.close()
                    await trio.sleep_forever()  # The stop's cancel ends this.
                value = await value
        self._tool_has_returned = True
        return value

    def _state(self) -> State:
        """Return the call's view of the state, which is as of its model message."""
        step, row, temp = self.step, self.run.journal.row, self.run.temp
        if self.background:
            own = step.conversation.background.live[self.key].state
            return step.state(own, row.shared, dict(temp))
        return step.state(step.conversation.state, row.pinned.get(step.branch, row.shared), temp)

    def _context(self, state: State) -> ToolContext:
        questions = self.run.journal.history.questions
        asked, answer, _ = questions.ended.get(self.key, (None, None, 0))
        is_input = isinstance(asked, Question) and asked.kind == "input"
        return ToolContext(
            call_id=self.key,
            attempt=self.receipt.attempts + 1,
            confirmed=self.key in questions.confirmed,
            answer=copy_json(answer.value) if answer and is_input else None,
            maker=self._get_maker,
            emit=self._emit,
            add_cleanup=self._add_cleanup,
            **self.step.context_fields(state),
        )

    async def _run_cleanups(self) -> None:
        """Run the cleanups, last in and first out. One that fails does not skip the others."""
        fatal: BaseException | None = None
        via, tool = self.tool.via, self.call.name
        while (next_one := self._pop_cleanup()) is not None:
            try:
                # This is shielded so that a stop cannot leak what the tool held.
                with Cleanup(self.run.settings.grace, f"a cleanup of the tool {tool}"):
                    await (via(next_one[0]) if via else call_anywhere(*next_one))
            except Exception as error:
                text = describe_error(error)
                logger.warning("a cleanup of the tool %s failed: %s", tool, text, exc_info=error)
            except BaseException as error:
                fatal = fatal or error
        if fatal is not None:
            raise fatal

    def _pop_cleanup(self) -> tuple[Callable[[], object], bool] | None:
        with _cleanups_lock:
            if self._cleanups:
                return self._cleanups.pop()
            self._cleanups = None
            return None

    # Stopping this call alone.

    def _interrupt(self, ending: AttemptEnding, reason: StopReason) -> None:
        """Cancel the tool, and give it one grace to unwind."""
        if self._end_with(ending):
            self.scope.stop(reason)
            self._set_timer(self.run.settings.grace, self._give_up)

    def _set_timer(self, seconds: float, action: Callable[[], Awaitable[None]]) -> None:
        """Have `action` taken in `seconds`, unless the run stops or the attempt settles first."""

        @enable_ki_protection
        async def wait() -> None:
            with timer:
                await trio.sleep(seconds)
                if not (self.run.stopping or timer.cancel_called):
                    await action()

        if self._timer is not None:
            self._timer.cancel()
        timer = self._timer = trio.CancelScope()
        self.run.tasks.start_soon(wait, name=f"timer of {self.call.name}")

    async def _time_out(self) -> None:
        self.halt("TOOL_TIMEOUT", f"{self.tool.name} timed out after {self.tool.timeout:g} s")

    async def _give_up(self) -> None:
        self.abandon()
        await self.run.journal.flush()

    # Finding the ending.

    def _end_with(self, ending: AttemptEnding) -> bool:
        """Take `ending` if it may overrule the earlier one, if any. Return whether it was taken."""
        before = self.ending
        if self.settled or (
            before and ending.kind not in ATTEMPT_ENDINGS[before.kind].overruled_by
        ):
            return False
        self.ending = ending
        return True

    def _returned(self, value: object, state: State) -> None:
        if self.settled:
            return
        deferred = value if isinstance(value, Deferred) else None
        try:
            split = Split(deferred.details) if deferred else self._split(value, MAX_MESSAGE_SIZE)
            value = to_json_value(split.value, "its result")
            change = state.change()
        except Exception as error:
            logger.error("the tool %s (call %s of run %s) ran, but %s", *self._names(), error)
            self._settle(AttemptEnding("finished", f"The tool ran, but {error}", "TOOL_ERROR"))
            return
        if change is not NO_CHANGE:
            self.temp_change, change = change.only(is_temp), change.only(is_stored)
            if self.background:  # It belongs to no round, so there is no end to wait for.
                self.temp_change.apply_to(self.run.temp)
        if deferred is None:
            self._settle(AttemptEnding("finished", value, None, change, split.parts))
        else:
            self._settle(
                AttemptEnding("deferred", attrs.evolve(deferred, details=value), None, change)
            )

    def _split(self, value: object, limit: int) -> Split:
        split = split_media(value, limit)
        for remark in split.remarks:
            logger.warning("the tool %s (call %s of run %s) gave %s", *self._names(), remark)
        return split

    def _raised(self, error: Exception) -> None:
        # Under a stop, an error may only be the tool's way of unwinding, so it is not a result.
        # But if a hook raises after the tool has ended, the call must end, or it would be repeated.
        if self.settled or (self.stopping and self.phase != "after_hooks"):
            self._log_ignored(error)
            return
        self.from_hook |= self.phase in ("before_hooks", "after_hooks")
        code: ErrorCode = "TOOL_ERROR"
        level, text = logging.INFO, describe_error(error)
        if isinstance(error, Refused):
            code, text = "REFUSED", str(error) or "The call was refused."
        elif self.phase == "after_hooks":
            level, text = logging.ERROR, f"The tool ran, but a hook failed: {text}"
        elif self.tool.via is None and NEEDS_ASYNCIO.search(text):
            level, text = logging.ERROR, _USE_THE_BRIDGE
        what = "the tool %s (call %s of run %s) raised: %s"
        logger.log(level, what, *self._names(), text, exc_info=error)
        self._settle(AttemptEnding("finished", text, code))

    def _settle_unfinished(self, status: ReceiptStatus) -> None:
        """Settle an attempt that has given no result, as "cancelled" or as "pending"."""
        if self.phase == "after_hooks":
            text = "The tool ran, but a hook did not finish."
            self._settle(AttemptEnding("finished", text, "TOOL_ERROR"))
        elif not self.settled:
            self._settle(AttemptEnding("cut_off"), status)

    # Writing the ending.

    def _settle(self, ending: AttemptEnding, unwound: ReceiptStatus = "cancelled") -> None:
        """Queue what `ATTEMPT_ENDINGS` says of `ending`, or of an earlier one that outranks it."""
        self._end_with(ending)
        ending, journal = self.ending or ending, self.run.journal
        rule = ATTEMPT_ENDINGS[ending.kind]
        if self._maker is not None:
            self._maker.close()
        if rule.writes == "outcome":
            self._end_call(ending, row := self._row_after(rule.receipt or unwound))
        else:
            self.report()
            events = [self._question(ending)] if rule.writes == "question" else self._waits(ending)
            for event in events:
                journal.add(event)
            # A tool that rests has asked to be entered again, so it does not count as cut off.
            has_rested = unwound == "cancelled" and Resting in map(type, events)
            row = self._row_after("deferred" if has_rested else rule.receipt or unwound)
            journal.put_call(row)
        self.receipt = row.receipt
        self._enter("settled")
        if self._timer is not None:
            self._timer.cancel()
        if not self._cleanups:  # A stop has nothing more to wait for.
            self.unregister()

    def _end_call(self, ending: AttemptEnding, row: CallRow) -> None:
        """Queue the call's outcome, with the Aborts of its children and any undos it calls for."""
        outcome, started = self._outcome(ending, row), self._children
        children = list(started.unfinished) if started else []
        has_lost_claim = started is not None and started.has_lost_claim
        may_leave_children = bool(self.receipt.attempts or children or has_lost_claim)
        if may_leave_children:
            self.children.abort_unfinished()
        has_failed = not self._tool_has_returned
        in_doubt = self._maker is not None and self._maker.in_doubt
        # An earlier attempt may have left effects too, and an error has to say which ones stand.
        if self.run.may_have_effects and (
            has_failed or ending.code or may_leave_children or in_doubt
        ):
            self.outcome = outcome
            end_call_with_effects(self.step, row, outcome, has_failed=has_failed, children=children)
        else:
            self.store_outcome(outcome)
            self.run.journal.put_call(CallRow(row.receipt, "closed", row.author, row.branch))

    def _outcome(self, ending: AttemptEnding, row: CallRow) -> ToolResult | ToolReport:
        kind, value, code, change, parts = ending
        if kind == "halted":
            value = f"{value}. {possible_effect(row.receipt)}"
        outcome = outcome_of(self.run.id, row, value, code, change)
        if self.from_hook or parts:
            outcome = attrs.evolve(outcome, from_hook=self.from_hook, parts=parts)
        if self._updates is not None and isinstance(outcome, ToolReport):
            outcome = self._with_updates(outcome)
        return with_cap(outcome, self.tool.max_result_chars)

    def _question(self, ending: AttemptEnding) -> Event:
        """Return the question of a tool that has returned `Deferred`."""
        deferred: Deferred = ending.value
        earlier = self.run.journal.history.questions.ended.get(self.key)
        return self.step.event(
            Question,
            call_id=self.key,
            tool=self.call.name,
            args=self.call.args,
            kind="input" if deferred.call_again else "result",
            details=deferred.details,
            attempt=1 + (earlier.wait.attempt if earlier else 0),
            timeout=deferred.timeout,
            # A tool that is called again makes its changes again.
            **(NO_CHANGE if deferred.call_again else ending.change).as_fields(),
        )

    def _waits(self, ending: AttemptEnding) -> list[Event]:
        """Return the events of an attempt that ends with no outcome and no question.

        Those are copies of its children's waits, which this call now holds, and its `Resting`.
        """
        if ending.kind == "cut_off" and self._maker is not None:
            # The tool may have been in an effect, so a resume must enter it without waiting.
            return []
        waits = list(map(self._passed_up, self.children.questions))
        own = self._maker.rests_on if self._maker else ()
        if ending.kind == "cut_off":
            return [*waits]
        ids = (*own, *(wait.id for wait in waits))
        # An earlier attempt may have copied a wait that its child is no longer in.
        held = self.run.journal.history.questions.open.values()
        left = {wait.id for wait in held if wait.under == self.key and is_awaited(wait)} - set(ids)
        events: list[Event] = [
            *(self.step.event(Withdrawn, call_id=self.key, id=key) for key in sorted(left)),
            *waits,
        ]
        if own or any(map(is_awaited, waits)):
            events.append(self.step.event(Resting, call_id=self.key, waits=ids))
        return events

    def _passed_up(self, wait: Wait) -> Wait:
        """Return a child's wait as an event of this run."""
        place: dict[str, Any] = {
            "run_id": self.run.id,
            "branch": self.step.branch,
            "under": self.key,
        }
        if isinstance(wait, Question):  # A child's state change is for the child to make.
            return attrs.evolve(wait, **place, **NO_CHANGE.as_fields())
        return attrs.evolve(wait, **place)

    def _row_after(self, status: ReceiptStatus) -> CallRow:
        """Return the call's row with `status`, or as it was before if the tool was not entered."""
        if status != "running" and not self._may_have_entered():
            status = "not_started"
        receipt, phase, author, branch = self._before
        return CallRow(after_attempt(receipt, status), phase, author, branch)

    def _may_have_entered(self) -> bool:
        """Return whether the tool was entered.

        If its thread has not begun, cancel that, so that the answer stays true.
        """
        return self._entered_on_trio if self._thread is None else not self._thread.forbid()

    def _enter(self, phase: AttemptPhase) -> None:
        """Move to the next phase, unless the attempt was abandoned and its task only runs on."""
        if not self.settled:
            if phase not in ATTEMPT_PHASES[self.phase]:
                raise AssertionError(f"call {self.key} cannot go from {self.phase} to {phase}")
            self.phase, self.settled = phase, phase == "settled"

    def _release(self) -> None:
        self.unregister()
        self.run.journal.wake()

    def _event(self, kind: type[ToolReport | ToolUpdate], **fields: Any) -> Any:
        return self.step.event(kind, call_id=self.key, name=self.call.name, **fields)

    def _log_ignored(self, error: Exception) -> None:
        if isinstance(error, StoreError) and isinstance(self.run.journal.failure, StoreError):
            return  # A nested run has met the outage that this run's block is about to raise.
        what = "the tool %s (call %s of run %s) raised while it was stopping: %s"
        logger.warning(what, *self._names(), describe_error(error), exc_info=error)

    def _names(self) -> tuple[str, str, str]:
        return self.call.name, self.key, self.run.id


class _CallMaker(Maker):
    """A call rests when its tool waits, and its nested runs have all let go."""

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt, attempt.step, attempt.call)
        self._attempt = attempt

    def _rest_if_idle(self) -> None:
        self._attempt.rest_if_idle()

    def rest_on(self, waits: tuple[str, ...]) -> None:
        self.rests_on = waits
        self._attempt.put_off(WAITS_FOR_AN_ANSWER)

    def _something_ended(self) -> None:
        # A child waits for answers, and only what has just ended kept the call from resting. The
        # rest comes from a new task, so that the tool first has a chance to begin something else.
        if self._attempt.holds_waiting_children and not self._run.stopping:
            self._run.start_task(self._rest_soon, f"rest of {self._name}")

    async def _rest_soon(self) -> None:
        self._attempt.rest_if_idle()

    def _check_may_wait(self) -> None:
        if not self._attempt.tool.replay:
            raise RuntimeError(
                f"the tool {self._name} has replay=False, and a tool that waits runs again from "
                "its top: drop that option, and put what must not be repeated in an effect"
            )
        if self._attempt.phase == "after_hooks":
            raise RuntimeError(
                f"the tool {self._name} has ended, so a hook cannot wait: wait in before_tool"
            )

    def _drop_outcome(self) -> None:
        self._attempt._end_with(AttemptEnding("cut_off"))

    def _nested_so_far(self) -> NestedWork:
        children = self._attempt.children
        return NestedWork(runs=tuple(children.ids), exited_runs=tuple(children.exited))


def attempts_in(run: LiveRun, branch: str | None = None) -> list[Attempt]:
    """Return the attempts that are under way in one branch of a run, or by default in all."""
    return [
        work
        for work in run.work.values()
        if isinstance(work, Attempt) and branch in (None, work.step.branch)
    ]
