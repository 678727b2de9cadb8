"""This module has the activities, which run, resume, watch, answer, abort and undo a run.

Temporal may retry an activity on any worker, however far its last attempt got. So each one first
reads the run from the store, and then does only what is still to be done.
"""

import asyncio
import dataclasses
from contextlib import AbstractAsyncContextManager
from datetime import UTC, datetime, timedelta

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from trioagent import (
    BadAnswer,
    Handover,
    LeaseLost,
    ModelMessage,
    RunBusy,
    RunConflict,
    RunNotFound,
    RunRecord,
    UserMessage,
)

from ..into_trio._run import AsyncioRun
from ..into_trio._runner import AsyncioRunner
from ._answers import to_value
from ._attempts import CANCELLED, PAUSED, with_heartbeats
from ._failures import check_lost_workers, count_setbacks, handed_over, logger, to_failure
from ._parcels import run_id_of, to_target
from ._payloads import (
    ABORT,
    ANSWER,
    FINAL,
    KEPT_TEXT,
    LONGEST_PAUSE,
    RESUME,
    RUN,
    UNDO,
    WATCH,
    AgentRequest,
    AgentResult,
    Parcel,
    RunTarget,
    Work,
    to_result,
)
from ._undos import due_undos, try_undos_on_time

_BUSY_PAUSE = 0.2
# A run with one of these statuses has a live owner, because otherwise it reads as "detached".
_OWNED = ("queued", "running")


class Activities:
    """The activities of one worker, bound to its runner and to the name of that runner's agent."""

    def __init__(self, runner: AsyncioRunner, agent: str) -> None:
        self._runner = runner
        self._agent = agent

    @activity.defn(name=RUN)
    async def run(self, request: AgentRequest | Parcel) -> AgentResult:
        """Start the run of a request, or go on with it, and return once it is at rest."""
        if isinstance(request, Parcel):
            return await self.resume(request)
        info, run_id = activity.info(), request.run_id
        if run_id is None:
            run_id = f"run_{info.workflow_run_id or info.activity_run_id}_{info.activity_id}"
        return await self.resume(RunTarget(run_id, request))

    @activity.defn(name=RESUME)
    async def resume(self, work: Work) -> AgentResult:
        """Go on with a run, giving it the answers in `work`, and return once it is at rest."""
        try:
            return await with_heartbeats(run_id_of(work), self._advance(work))
        except asyncio.CancelledError:
            # The cancel has stopped the run only if this attempt owned the run just then. It may
            # also have been waiting for another owner, so the run is aborted through the store too.
            if (details := activity.cancellation_details()) and details.cancel_requested:
                await self.abort(work)
            raise

    @activity.defn(name=WATCH)
    async def watch(self, target: RunTarget) -> None:
        """Fail until the run has changed, so that Temporal retries the activity.

        Retries add nothing to a workflow's history, whereas timers would.
        """
        record = await with_heartbeats(target.run_id, self._look(target))
        if not _has_changed(record, target):
            raise ApplicationError(
                f"run {record.id} is still {record.status}",
                type="Unchanged",
                category=ApplicationErrorCategory.BENIGN,
            )

    @activity.defn(name=ANSWER)
    async def answer(self, target: RunTarget) -> None:
        """Put answers in the store, whether the run is live or at rest."""
        await with_heartbeats(target.run_id, self._answer(target))

    @activity.defn(name=UNDO)
    async def undo(self, target: RunTarget) -> None:
        """Fail for as long as an undo of the run stays due, so that Temporal retries."""
        pause = await with_heartbeats(target.run_id, self._undo(target.run_id))
        if pause is not None:
            raise ApplicationError(
                f"run {target.run_id} has undos that are still due: see its effects in the store",
                type="UndoDue",
                # The pause is capped, so that a dismissal is soon noticed. If the time for the next
                # try has passed already, this worker lacks the effect, and Temporal's own pauses
                # apply.
                next_retry_delay=min(pause, LONGEST_PAUSE) if pause > timedelta() else None,
                category=ApplicationErrorCategory.BENIGN,
            )

    @activity.defn(name=ABORT)
    async def abort(self, work: Work) -> AgentResult | None:
        """Abort a run. Return None if the store has no run that is this request's."""
        return await with_heartbeats(run_id_of(work), self._abort(work))

    async def _look(self, target: RunTarget) -> RunRecord:
        record = await self._runner.get(target.run_id)
        if not _has_changed(record, target):
            await try_undos_on_time(self._runner, record)
        return record

    async def _answer(self, target: RunTarget) -> None:
        while answers := _answers(record := await self._runner.get(target.run_id), target):
            try:
                attempts = _attempts(record, answers)
                await self._runner.answer(target.run_id, answers, attempts=attempts)
                return
            except BadAnswer as error:
                logger.warning("run %s was not answered: %s", target.run_id, error)
                target = _without_refused(target, error)

    async def _undo(self, run_id: str) -> timedelta | None:
        """Try the undos whose time has come, and return the time until the next try, if any."""
        try:
            return await try_undos_on_time(self._runner, await self._runner.get(run_id))
        except RunNotFound:  # A run can be deleted only once it has no due undo.
            return None

    async def _result(self, record: RunRecord) -> AgentResult:
        undos_due = len(await due_undos(self._runner, record))
        return to_result(record, undos_due, await self._replies_in(record))

    async def _replies_in(self, record: RunRecord) -> list[ModelMessage]:
        """Return the replies that an ended run's text is made of. Each is the last of its branch.

        For a run that has not ended it returns none, because a run may rest thousands of times, and
        its events would be read each time.
        """
        latest: dict[str, ModelMessage] = {}
        if record.status in FINAL:
            async for event in self._runner.events(record.id, follow=False):
                if isinstance(event, ModelMessage) and event.text:
                    latest.pop(event.branch, None)
                    latest[event.branch] = event
        return [each for each in latest.values() if each.text in record.text]

    async def _abort(self, work: Work) -> AgentResult | None:
        target = await to_target(work)
        try:
            await self._find(target)
            return await self._result(await self._runner.stop(target.run_id, CANCELLED))
        except (RunNotFound, RunConflict):
            return None

    async def _advance(self, work: Work) -> AgentResult:
        """Bring the run to rest, even if another process owns, answers or stops it meanwhile."""
        target = await to_target(work)
        while True:
            record = await self._find(target)
            if record is not None and record.status in _OWNED:
                # The owner may yet store a Detach, as it does after an outage. To claim the run
                # straight after that would undo the Detach, so the run is read again first.
                await self._wait_for_owner(target.run_id)
                continue
            if record is not None and _stays_at_rest(record, target):
                return await self._result(record)
            if record is not None and isinstance(record.reason, LeaseLost):
                await check_lost_workers(self._runner, target.run_id)
            try:
                record = await self._run(self._block(target, record))
            except RunBusy:
                await self._wait_for_owner(target.run_id)
            except BadAnswer as error:
                logger.warning("run %s was not answered: %s", target.run_id, error)
                target = _without_refused(target, error)
            else:
                if record.status == "detached" and isinstance(record.reason, Handover):
                    raise handed_over(target.run_id)
                return await self._result(record)

    async def _wait_for_owner(self, run_id: str) -> None:
        """Return once the run's owner has let go, or the lease of a dead one has lapsed."""
        async for _ in self._runner.events(run_id):
            pass
        # After an outage, an owner whose lease has lapsed may keep its run a little longer.
        await asyncio.sleep(_BUSY_PAUSE)

    async def _run(self, block: AbstractAsyncContextManager[AsyncioRun, None]) -> RunRecord:
        async with block as run:
            try:
                return await run.wait()
            except Exception as error:
                stored = run.record.status == "failed"
                setbacks = await count_setbacks(self._runner, run.id) if stored else 0
                due = stored and await due_undos(self._runner, run.record)
                failure = to_failure(error, run.id, setbacks, has_due_undos=bool(due))
        raise failure

    def _block(
        self, target: RunTarget, record: RunRecord | None
    ) -> AbstractAsyncContextManager[AsyncioRun, None]:
        if (request := target.request) is None:
            if record is None:
                return self._runner.resume(target.run_id)
            answers = _answers(record, target)
            attempts = _attempts(record, answers)
            return self._runner.resume(target.run_id, answers=answers, attempts=attempts)
        try:
            return self._runner.start(
                request.message,
                session=request.session,
                user=request.user,
                run_id=target.run_id,
                state=request.state,
                busy=request.busy,
            )
        except (TypeError, ValueError) as error:
            raise _refusal(error) from None

    async def _find(self, target: RunTarget) -> RunRecord | None:
        """Return the stored run, if any. Raise `RunConflict` if another request has begun it."""
        try:
            record = await self._runner.get(target.run_id)
        except RunNotFound:
            return None
        except (TypeError, ValueError) as error:
            raise _refusal(error) from None
        # `Runner.start` also checks that a repeated request is the same. But a run at rest is read,
        # answered and aborted without a call of `start`.
        if (request := target.request) is not None:
            first = await anext(self._runner.events(record.id, follow=False))
            for what, same in (
                ("agent", record.agent == self._agent),
                ("user", record.user == (request.user or "default")),
                ("session", request.session in (None, record.session_id)),
                ("message", isinstance(first, UserMessage) and first.text == request.message),
            ):
                if not same:
                    raise RunConflict(
                        f"run {record.id} exists with another {what}: "
                        "repeat the first request exactly, or choose a new run_id",
                        run_id=record.id,
                    )
        return record


def _answers(record: RunRecord, target: RunTarget) -> dict[str, object]:
    """Return the answers that neither an earlier attempt nor anyone else has given."""
    still_open = {(question.id, question.attempt) for question in record.questions}
    return {
        reply.call_id: to_value(reply.value)
        for reply in reversed(target.replies)  # Of two answers to one question, the first holds.
        if (reply.call_id, reply.attempt) in still_open
    }


def _attempts(record: RunRecord, answers: dict[str, object]) -> dict[str, int]:
    """Return the attempts that make the store refuse an answer to a question that is asked anew."""
    return {each.id: each.attempt for each in record.questions if each.id in answers}


def _without_refused(target: RunTarget, error: BadAnswer) -> RunTarget:
    """Return `target` without the answer that `error` names first.

    The other answers are kept, because they may be from other senders. If the error names no
    answer, all are dropped.
    """
    message = str(error)
    named = [reply.call_id for reply in target.replies if reply.call_id in message]
    refused = min(named, key=message.index, default=None)
    kept = [reply for reply in target.replies if refused not in (None, reply.call_id)]
    return dataclasses.replace(target, replies=kept)


def _has_changed(record: RunRecord, target: RunTarget) -> bool:
    is_answered = record.status == "waiting" and record._has_answers
    return is_answered or record.updated_at.isoformat() != target.seen


def _stays_at_rest(record: RunRecord, target: RunTarget) -> bool:
    """Return whether the run still waits for someone, so that there is nothing to resume.

    That includes a run that was detached after the workflow last saw it, because a retry must not
    undo such a Detach.
    """
    if record.status == "waiting":
        is_due = record.wakes_at is not None and record.wakes_at <= datetime.now(UTC)
        return not (is_due or record._has_answers or _answers(record, target))
    return (
        record.status == "detached"
        and not isinstance(record.reason, Handover)
        and record.reason != PAUSED
        and record.updated_at.isoformat() != target.seen
    )


def _refusal(error: Exception) -> ApplicationError:
    return ApplicationError(str(error)[:KEPT_TEXT], type=type(error).__name__, non_retryable=True)
