"""This module has the workflow that follows one run to its end.

Temporal replays it from old histories, so any change to the commands that it issues needs
`workflow.patched`. A change to an activity's argument needs none, because a replay ignores those.
"""

import asyncio
import contextlib
import dataclasses
from datetime import datetime, timedelta
from typing import Any, NoReturn, TypeVar

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, FailureError

from ._answers import OpenQuestions, limit_depth
from ._history import History, may_continue, wait_until
from ._parcels import Parcels
from ._payloads import (
    ABORT,
    CONTINUED,
    FINAL,
    READ_PARCEL,
    RESUME,
    RUN,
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
)

T = TypeVar("T")

# Temporal requires a time limit. This one is never reached, because it is the heartbeat that finds
# a dead worker.
_NO_LIMIT = timedelta(days=365)
_RETRY = RetryPolicy(maximum_interval=timedelta(seconds=60))
# A local activity adds events to the history for as long as it runs.
_LOCAL_LIMIT = timedelta(minutes=10)
_RESULT: Any = AgentResult | None


# With these types, a request that cannot be read fails its workflow, and is not tried for ever.
@workflow.defn(name=WORKFLOW, failure_exception_types=[RuntimeError, TypeError, ValueError])
class AgentWorkflow:
    """One run, from its message until it is completed or aborted. A cancel aborts it."""

    def __init__(self) -> None:
        self._history = History()
        self._parcels = Parcels()
        self._latest: AgentResult | None = None
        self._open = OpenQuestions([])
        self._resume_asked: datetime | None = None
        self._cancelled = False
        # These hold the answers that no activity has been given yet. The early ones are for
        # questions that this workflow has yet to hear of, and earlier executions hold the backlogs.
        self._replies: list[Reply] = []
        self._early: list[dict[str, Any]] = []
        self._backlogs: list[Parcel] = []
        self._answered: dict[str, int] = {}  # The attempt of each question that has such an answer.

    @workflow.run
    async def run(self, request: AgentRequest) -> AgentResult:
        """Return once the run is `completed`, or was aborted or rolled back through the store."""
        info = workflow.info()
        # The first execution's id outlasts a retry of the workflow, but also spans a cron's runs.
        execution = info.run_id if info.cron_schedule else info.first_execution_run_id
        self._run_id = f"run_{execution}" if request.run_id is None else request.run_id
        self._heartbeat_timeout = min(request.heartbeat_timeout, _NO_LIMIT.total_seconds())
        request = dataclasses.replace(request, run_id=self._run_id)
        self._work: Work = RunTarget(self._run_id, request)
        sent = self._parcels.wrap(self._run_id, self._work)
        self._start(RUN, sent if isinstance(sent, Parcel) else request)
        return await self._follow()

    @workflow.query
    def questions(self) -> list[dict[str, Any]]:
        """Return the questions that wait for an answer."""
        return list(self._open.by_id.values())

    @workflow.query
    def latest(self) -> AgentResult | None:
        """Return the run as it last came to rest, or None if it has yet to."""
        return self._latest

    @workflow.query(name=READ_PARCEL)
    def _read_parcel(self, digest: str, start: int) -> bytes:
        return self._parcels.read(digest, start)

    @workflow.update
    def answer(self, answers: dict[str, Any]) -> None:
        """Answer some or all questions, by call id. One bad answer has them all rejected."""
        self._history.updates += 1
        # Two updates that come together are both validated before either is handled.
        self._validate(answers)
        self._accept(limit_depth(answers))

    @answer.validator
    def _validate(self, answers: dict[str, Any]) -> None:
        if fault := self._open.fault(answers):
            raise ApplicationError(fault, type="BadAnswer", non_retryable=True)

    @workflow.signal(name="answer")
    def send_answer(self, answers: Any = None, *_: Any) -> None:
        """Answer as the update does, but have a bad answer logged."""
        known = {each["call_id"] for each in self._latest.questions} if self._latest else set()
        if not isinstance(answers, dict):
            self._accept(answers)
        elif answers.keys() - known:
            # The sender may have seen the question in the store before this workflow has.
            self._early.append(limit_depth(answers))
        else:
            self._accept(limit_depth(answers))

    @workflow.signal
    def resume(self, *_: Any) -> None:
        """Continue a run that was detached through the store, or by its budget."""
        self._resume_asked = workflow.now()

    async def _follow(self) -> AgentResult:
        """Take the run from the activity that has just been started to its end."""
        try:
            while (result := await self._next_rest()).status not in FINAL:
                await self._rest(result)
                self._work = self._take_work(result)
                if self._history.is_long() and may_continue():
                    await self._continue_as_new()
                self._start(RESUME, self._work)
            return result
        except asyncio.CancelledError:
            self._activity.cancel()
            return await self._end_cancelled(self._activity)
        except ActivityError:
            self._open = OpenQuestions([])
            raise

    async def _next_rest(self) -> AgentResult:
        result: AgentResult = await self._outcome(self._activity)
        # A resume signal applies to a Detach that came before it, and not to a later one.
        stopped = datetime.fromisoformat(result.updated_at)
        if result.status != "detached" or (self._resume_asked or stopped) <= stopped:
            self._resume_asked = None
        self._latest = result
        self._open = OpenQuestions(
            [
                each
                for each in result.questions
                if self._answered.get(each["call_id"]) != each["attempt"]
            ]
        )
        early, self._early = self._early, []
        for answers in early:
            self._accept(answers)
        return result

    async def _rest(self, result: AgentResult) -> None:
        """Wait for an answer or a resume, or for someone to change the run through the store."""

        def asked() -> bool:
            return bool(self._replies or self._early or self._backlogs or self._resume_asked)

        if not asked():
            self._start(WATCH, RunTarget(result.run_id, seen=result.updated_at))
            await wait_until(lambda: asked() or self._activity.done(), unless=self._history.is_long)
            self._activity.cancel()

    def _accept(self, answers: Any) -> None:
        for reply in self._open.accept(answers, workflow.logger):
            self._replies.append(reply)
            self._answered[reply.call_id] = reply.attempt

    def _take_work(self, rest: AgentResult) -> Work:
        """Move the answers that are ready into the argument of the next activity."""
        seen = rest.updated_at if self._resume_asked or self._replies else None
        target = RunTarget(self._run_id, replies=self._replies, seen=seen)
        work = Delivery(target, self._backlogs, rest) if self._backlogs else target
        self._replies, self._backlogs, self._answered = [], [], {}
        return work

    async def _continue_as_new(self) -> NoReturn:
        """Leave `_work` to a new execution. It is safe to repeat, even if it has begun here."""
        # Temporal may show this code a signal before a cancel that came with it, and a new
        # execution does not inherit a cancel. A timer fires only after both.
        await workflow.sleep(0.001)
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
        self._latest = result or self._latest
        if result is None or result.status != "completed":
            raise asyncio.CancelledError
        return result

    async def _abort(self) -> AgentResult | None:
        # A flood of signals makes Temporal cut a local activity short, and come back here.
        if self._history.is_full() and may_continue():
            await self._continue_as_new()
        if workflow.patched("local-abort"):
            # A local activity needs none of the slots, which long runs may all have taken. Its
            # retries would add to the history, so those are left to an ordinary activity.
            with contextlib.suppress(FailureError):
                local: workflow.ActivityHandle[AgentResult | None] = workflow.start_local_activity(
                    ABORT,
                    self._work,
                    result_type=_RESULT,
                    start_to_close_timeout=_LOCAL_LIMIT,
                    retry_policy=RetryPolicy(maximum_attempts=1),
                )
                return await self._outcome(local)
        return await self._outcome(self._start(ABORT, self._work))

    def _start(self, name: str, argument: object) -> workflow.ActivityHandle[AgentResult | None]:
        cancel = workflow.ActivityCancellationType
        self._activity = workflow.start_activity(
            name,
            self._parcels.wrap(self._run_id, argument),
            result_type=_RESULT,
            start_to_close_timeout=_NO_LIMIT,
            heartbeat_timeout=timedelta(seconds=self._heartbeat_timeout),
            retry_policy=_RETRY,
            cancellation_type=(
                cancel.TRY_CANCEL if name == WATCH else cancel.WAIT_CANCELLATION_COMPLETED
            ),
        )
        # Without this, asyncio would log that the outcome of a cancelled activity was never
        # retrieved.
        self._activity.add_done_callback(lambda done: done.cancelled() or done.exception())
        return self._activity

    async def _wait_for(self, activity: workflow.ActivityHandle[Any]) -> None:
        # The activity is not awaited directly, because one that ends in spite of a cancel would
        # swallow that cancel.
        if not await wait_until(activity.done, unless=self._history.is_full):
            await self._continue_as_new()

    async def _outcome(self, activity: workflow.ActivityHandle[T]) -> T:
        await self._wait_for(activity)
        return activity.result()


@workflow.defn(name=CONTINUED)
class ContinuedWorkflow(AgentWorkflow):
    """Every execution after the first.

    It is a type of its own so that a worker which is too old to read a `Continuation` leaves it to
    another, and does not fail it as a bad request.
    """

    # The state is restored here, because an update can be validated before `run` is entered.
    @workflow.init
    def __init__(self, state: Continuation) -> None:
        super().__init__()
        self._run_id, self._heartbeat_timeout = state.run_id, state.heartbeat_timeout
        self._work, self._latest = state.work, state.latest
        asked = {each["call_id"]: each for each in state.latest.questions} if state.latest else {}
        self._open = OpenQuestions([asked[call_id] for call_id in state.open])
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
