"""This module has the workflow that follows one run to its end.

The workflow goes round one loop. An activity takes the run until it is at rest. The workflow then
waits for an answer, a resume, a deadline or a change in the store, and starts the next activity.

Temporal replays the workflow from old histories, so any change to the commands that it issues needs
`workflow.patched`. A change to an activity's argument needs none, because a replay ignores
arguments.
"""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any, NoReturn, TypeVar

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, FailureError

from ._answers import OpenQuestions, id_of, ids_by_name, to_declines, to_held
from ._history import History, may_continue, wait_until
from ._parcels import Parcels
from ._payloads import (
    ABORT,
    ANSWER,
    CONTINUED,
    FINAL,
    MAX_INLINE_SIZE,
    NO_LIMIT,
    READ_PARCEL,
    RESUME,
    RETRY,
    RUN,
    UNDOS_DUE,
    WATCH,
    WORKFLOW,
    AgentRequest,
    AgentResult,
    Backlog,
    Continuation,
    Delivery,
    Parcel,
    Reply,
    RunTarget,
    Work,
    decoded,
    to_json,
)
from ._signals import ANSWER_LATER, DECLINE_LATER, UnreadSignals
from ._undos import leave_undos_to_a_child

T = TypeVar("T")

# A local activity gets a time limit, because it adds events to the history for as long as it runs.
_LOCAL_LIMIT = timedelta(minutes=10)
# This limit is short, because the workflow does nothing else while it stores answers. If the time
# runs out, the next resume is given them anyway.
_ANSWER_LIMIT = timedelta(seconds=5)
# If a timer has fired and the run is not due, the store's clock is behind Temporal's.
_PAUSE_FOR_THE_STORE = timedelta(seconds=1)
_ONE_TRY = RetryPolicy(maximum_attempts=1)
_RESULT: Any = AgentResult | None


# These exception types make a request that cannot be read fail its workflow. Temporal would
# otherwise retry the workflow's task for ever.
@workflow.defn(name=WORKFLOW, failure_exception_types=[RuntimeError, TypeError, ValueError])
class AgentWorkflow:
    """A workflow that follows one run until it is completed or aborted. A cancel aborts the run."""

    def __init__(self) -> None:
        self._history = History()
        self._parcels = Parcels()
        self._unread = UnreadSignals()
        self._latest: AgentResult | None = None
        self._known: set[str] = set()  # The names of the questions in `_latest`.
        self._open = OpenQuestions([])
        self._resume_asked: datetime | None = None
        self._cancelled = False
        # These three hold the answers that no activity has been given yet. `_replies` are for open
        # questions. `_early` are for questions that this workflow has yet to hear of. `_backlogs`
        # name those that earlier executions hold.
        self._replies: list[Reply] = []
        self._early: list[dict[str, Any]] = []
        self._backlogs: list[Parcel] = []
        self._answered: dict[str, int] = {}  # The attempt of each question that has such an answer.
        # These replies cannot wait for a resume, because the run is live or their question may
        # expire.
        self._urgent: list[Reply] = []
        self._is_resting = False

    @workflow.run
    async def run(self, request: AgentRequest) -> AgentResult:
        """Return once the run is `completed`, or was aborted or rolled back through the store."""
        info = workflow.info()
        # The first execution's id stays the same when the workflow is retried, so a retry finds its
        # run. But it is also the same for all the runs of a cron schedule, which each need their
        # own.
        execution = info.run_id if info.cron_schedule else info.first_execution_run_id
        self._run_id = f"run_{execution}" if request.run_id is None else request.run_id
        self._heartbeat_timeout = min(request.heartbeat_timeout, NO_LIMIT.total_seconds())
        request = dataclasses.replace(request, run_id=self._run_id)
        self._work: Work = RunTarget(self._run_id, request)
        sent = self._parcels.wrap(self._run_id, self._work)
        self._start(RUN, sent if isinstance(sent, Parcel) else request)
        return await self._follow()

    @workflow.query
    def questions(self) -> list[dict[str, Any]]:
        """Return the questions that wait for an answer."""
        return self._open.unexpired(workflow.now())

    @workflow.query
    def latest(self) -> AgentResult | None:
        """Return the run as it last came to rest, or None if it has yet to."""
        return self._latest

    @workflow.query(name=READ_PARCEL)
    def _read_parcel(self, digest: str, start: int) -> bytes:
        return self._parcels.read(digest, start)

    @workflow.update
    def answer(self, answers: dict[str, Any]) -> None:
        """Answer some or all questions, by id. If one answer is bad, all of them are rejected.

        An answer that may be late or repeated should name its question as `ID@ATTEMPT`. It is then
        rejected if the question has been asked again since.
        """
        self._handle_update(answers)

    @answer.validator
    def _validate(self, answers: dict[str, Any]) -> None:
        if fault := self._open.fault(answers, workflow.now()):
            raise ApplicationError(fault, type="BadAnswer", non_retryable=True)

    @workflow.signal(name="answer")
    def send_answer(self, answers: Any = None, *_: Any) -> None:
        """Answer by a signal. A signal cannot be rejected, so a bad answer is only logged."""
        if not isinstance(answers, dict):
            self._accept(answers)
        elif not self._known.issuperset(answers):
            # The sender may have seen the question in the store before this workflow has.
            self._early.append(to_held(answers))
        else:
            self._accept(to_held(answers))

    @workflow.update
    def decline(self, reasons: dict[str, Any]) -> None:
        """Say no to some or all questions, by id, each with a reason for the model."""
        self._handle_update(to_declines(reasons))

    @decline.validator
    def _validate_reasons(self, reasons: dict[str, Any]) -> None:
        self._validate(to_declines(reasons))

    @workflow.signal(name="decline")
    def send_decline(self, reasons: Any = None, *_: Any) -> None:
        """Decline by a signal. A signal cannot be rejected, so a bad message is only logged."""
        self.send_answer(to_declines(reasons))

    @workflow.signal(name=ANSWER_LATER)
    def _answer_later(self, answers: RawValue) -> None:
        self._unread.add(self.send_answer, answers.payload)

    @workflow.signal(name=DECLINE_LATER)
    def _decline_later(self, reasons: RawValue) -> None:
        self._unread.add(self.send_decline, reasons.payload)

    @workflow.signal
    def resume(self, *_: Any) -> None:
        """Continue a run that was detached through the store, or by its budget."""
        self._resume_asked = workflow.now()

    def _handle_update(self, answers: dict[str, Any]) -> None:
        self._history.updates += 1
        # The answers are checked again, because two updates that come together are both validated
        # before either is handled.
        self._validate(answers)
        self._accept(to_held(answers))

    async def _follow(self) -> AgentResult:
        """Follow the run to its end, beginning with the activity that has just been started."""
        try:
            while (result := await self._next_rest()).status not in FINAL:
                await self._rest(result)
                self._work = self._take_work(result)
                await self._store_urgent_answers()
                if self._history.is_long() and may_continue():
                    await self._continue_as_new()
                self._start(RESUME, self._work)
            await self._leave_undos()
            return result
        except asyncio.CancelledError:
            self._activity.cancel()
            return await self._end_cancelled(self._activity)
        except ActivityError as error:
            self._open = OpenQuestions([])
            details = error.cause.details if isinstance(error.cause, ApplicationError) else ()
            await self._leave_undos(are_due=UNDOS_DUE in details)
            raise

    async def _next_rest(self) -> AgentResult:
        """Wait for the activity's result, and take note of the questions that it leaves open."""
        while not self._activity.done():
            await self._wait_until(lambda: self._activity.done() or bool(self._urgent))
            await self._store_urgent_answers()
        result: AgentResult = self._activity.result()
        self._is_resting = True
        # A resume signal applies to a Detach that came before it, and not to a later one.
        stopped = datetime.fromisoformat(result.updated_at)
        if result.status != "detached" or (self._resume_asked or stopped) <= stopped:
            self._resume_asked = None
        self._set_latest(result)
        self._open = OpenQuestions(
            [
                each
                for each in result.questions
                if self._answered.get(id_of(each)) != each["attempt"]
            ]
        )
        early, self._early = self._early, []
        for answers in early:
            self._accept(answers)
        return result

    def _set_latest(self, result: AgentResult | None) -> None:
        self._latest = result
        self._known = set(ids_by_name(result.questions)) if result else set()

    async def _rest(self, result: AgentResult) -> None:
        """Wait for an answer, a resume or a deadline, or for a change through the store."""

        def asked() -> bool:
            return bool(self._replies or self._early or self._backlogs or self._resume_asked)

        if not asked():
            self._start(WATCH, RunTarget(result.run_id, seen=result.updated_at))
            ends: list[asyncio.Future[Any]] = [self._activity]
            if result.status == "waiting" and result.wakes_at and workflow.patched("wake"):
                ends.append(asyncio.create_task(_sleep_until(result.wakes_at)))
            await wait_until(
                lambda: asked() or any(each.done() for each in ends), unless=self._history.is_long
            )
            for each in ends:
                each.cancel()

    def _accept(self, answers: Any) -> None:
        can_expire = isinstance(answers, dict) and self._open.can_expire(answers)
        for reply in self._open.accept(answers, workflow.logger):
            self._replies.append(reply)
            self._answered[reply.call_id] = reply.attempt
            if (can_expire or not self._is_resting) and workflow.patched("urgent-answers"):
                self._urgent.append(reply)

    async def _store_urgent_answers(self) -> None:
        """Try once to store the urgent answers. Whatever happens, the next resume gets them too."""
        target, self._urgent = RunTarget(self._run_id, replies=self._urgent), []
        # A local activity is used because it needs no activity slot, and long runs may have taken
        # them all. It cannot read a parcel, because no query is answered while it runs.
        if target.replies and len(to_json(target)) <= MAX_INLINE_SIZE:
            local = workflow.start_local_activity(
                ANSWER, decoded(target), start_to_close_timeout=_ANSWER_LIMIT, retry_policy=_ONE_TRY
            )
            local.add_done_callback(_retrieve_outcome)
            await self._wait_for(local)

    async def _leave_undos(self, *, are_due: bool = False) -> None:
        """Start the child workflow that retries undos, if the run has left any due."""
        if are_due or (self._latest is not None and self._latest.undos_due):
            await leave_undos_to_a_child(self._run_id, self._heartbeat_timeout)

    def _take_work(self, rest: AgentResult) -> Work:
        """Move the answers that are ready into the argument of the next activity."""
        seen = rest.updated_at if self._resume_asked or self._replies else None
        target = RunTarget(self._run_id, replies=self._replies, seen=seen)
        work = Delivery(target, self._backlogs, rest) if self._backlogs else target
        self._replies, self._backlogs, self._answered = [], [], {}
        self._is_resting = False
        return work

    async def _continue_as_new(self) -> NoReturn:
        """Leave `_work` to a new execution. It is safe to repeat, even if it has begun here."""
        # If a signal and a cancel come together, Temporal may deliver the signal first, and a new
        # execution would not inherit the cancel. So this waits for a timer, which fires after both.
        await workflow.sleep(0.001)
        await self._unread.wait_until_read()
        backlog = self._parcels.wrap(self._run_id, Backlog(self._replies, self._early))
        workflow.continue_as_new(
            Continuation(
                run_id=self._run_id,
                heartbeat_timeout=self._heartbeat_timeout,
                work=self._parcels.wrap(self._run_id, self._work),
                latest=self._latest,
                open=list(self._open.by_id),
                answered=self._answered,
                backlogs=[*self._backlogs, backlog],
                resume_asked=self._resume_asked.isoformat() if self._resume_asked else None,
                cancelled=self._cancelled,
            ),
            workflow=ContinuedWorkflow.run,
        )

    async def _end_cancelled(self, cancelled: workflow.ActivityHandle[Any] | None) -> AgentResult:
        """Abort the run, and pass the cancel on unless the run turns out to have completed."""
        self._cancelled, self._open = True, OpenQuestions([])
        if self._latest is not None:
            self._work = RunTarget(self._run_id)
        # A separate activity aborts the run, because the cancel waits for a heartbeat, and never
        # reaches a run that is at rest or between attempts.
        result = await self._abort()
        if cancelled is not None:
            await self._wait_for(cancelled)
        if result is None:  # No run was found, but the cancelled attempt may have stored it since.
            result = await self._abort()
        self._set_latest(result or self._latest)
        await self._leave_undos()
        if result is None or result.status != "completed":
            raise asyncio.CancelledError
        return result

    async def _abort(self) -> AgentResult | None:
        # A flood of signals makes Temporal cut a local activity short, so the history may have
        # filled up by the time that the workflow gets here.
        if self._history.is_full() and may_continue():
            await self._continue_as_new()
        if workflow.patched("local-abort"):
            # A local activity is tried first, because it needs no activity slot. Its retries would
            # add to the history, so an ordinary activity does the retrying.
            with contextlib.suppress(FailureError):
                local: workflow.ActivityHandle[AgentResult | None] = workflow.start_local_activity(
                    ABORT,
                    self._work,
                    result_type=_RESULT,
                    start_to_close_timeout=_LOCAL_LIMIT,
                    retry_policy=_ONE_TRY,
                )
                return await self._outcome(local)
        return await self._outcome(self._start(ABORT, self._work))

    def _start(self, name: str, argument: object) -> workflow.ActivityHandle[AgentResult | None]:
        cancel = workflow.ActivityCancellationType
        self._activity = workflow.start_activity(
            name,
            self._parcels.wrap(self._run_id, argument),
            result_type=_RESULT,
            start_to_close_timeout=NO_LIMIT,
            heartbeat_timeout=timedelta(seconds=self._heartbeat_timeout),
            retry_policy=RETRY,
            cancellation_type=(
                cancel.TRY_CANCEL if name == WATCH else cancel.WAIT_CANCELLATION_COMPLETED
            ),
        )
        self._activity.add_done_callback(_retrieve_outcome)
        return self._activity

    async def _wait_for(self, activity: workflow.ActivityHandle[Any]) -> None:
        # The activity is not awaited directly, because one that ends in spite of a cancel would
        # swallow that cancel.
        await self._wait_until(activity.done)

    async def _wait_until(self, done: Callable[[], bool]) -> None:
        if not await wait_until(done, unless=self._history.is_full):
            await self._continue_as_new()

    async def _outcome(self, activity: workflow.ActivityHandle[T]) -> T:
        await self._wait_for(activity)
        return activity.result()


async def _sleep_until(moment: str) -> None:
    left = datetime.fromisoformat(moment) - workflow.now()
    await workflow.sleep(min(left, NO_LIMIT) if left > timedelta() else _PAUSE_FOR_THE_STORE)


def _retrieve_outcome(activity: asyncio.Future[Any]) -> None:
    """Keep asyncio from logging that the outcome of an activity was never retrieved."""
    if not activity.cancelled():
        activity.exception()


@workflow.defn(name=CONTINUED)
class ContinuedWorkflow(AgentWorkflow):
    """The workflow of every execution after the first.

    It is a separate type because of workers that are too old to read a `Continuation`. Such a
    worker does not know this type, and leaves the task to another. Otherwise it would fail the
    workflow as a bad request.
    """

    # The state is restored here, because an update can be validated before `run` is entered.
    @workflow.init
    def __init__(self, state: Continuation) -> None:
        super().__init__()
        self._run_id, self._heartbeat_timeout = state.run_id, state.heartbeat_timeout
        self._work = state.work
        self._set_latest(state.latest)
        asked = {id_of(each): each for each in state.latest.questions} if state.latest else {}
        self._open = OpenQuestions([asked[key] for key in state.open])
        self._answered = state.answered
        for backlog in state.backlogs:
            if isinstance(backlog, Parcel):
                self._backlogs.append(backlog)
            else:
                self._replies, self._early = backlog.replies, backlog.early
        if state.resume_asked is not None:
            self._resume_asked = datetime.fromisoformat(state.resume_asked)

    @workflow.run
    async def run(self, state: Continuation) -> AgentResult:  # type: ignore[override]
        if state.cancelled:
            return await self._end_cancelled(None)
        self._start(RESUME, self._work)
        return await self._follow()
