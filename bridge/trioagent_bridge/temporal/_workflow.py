"""This module has the workflow that follows one run to its end.

Temporal replays it from old histories, so any change to the commands that it issues needs
`workflow.patched`.
"""

import asyncio
import dataclasses
from datetime import datetime, timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from ._payloads import ABORT, FINAL, RESUME, RUN, WATCH, AgentRequest, AgentResult, Reply, RunTarget

# Temporal requires a time limit. This one is never reached, because it is the heartbeat that finds
# a dead worker.
_NO_LIMIT = timedelta(days=365)
_RETRY = RetryPolicy(maximum_interval=timedelta(seconds=60))


# With these types, a request that cannot be read fails its workflow, and is not tried for ever.
@workflow.defn(name="trioagent", failure_exception_types=[RuntimeError, TypeError, ValueError])
class AgentWorkflow:
    """One run, from its message until it is completed or aborted. A cancel aborts it."""

    def __init__(self) -> None:
        self._latest: AgentResult | None = None
        self._open: dict[str, dict[str, Any]] = {}
        self._replies: list[Reply] = []
        self._early: list[dict[str, Any]] = []
        self._resume_asked: datetime | None = None

    @workflow.run
    async def run(self, request: AgentRequest) -> AgentResult:
        """Return once the run is `completed`, or was aborted or rolled back through the store."""
        info = workflow.info()
        # The first execution's id outlasts a retry of the workflow, but also spans a cron's runs.
        execution = info.run_id if info.cron_schedule else info.first_execution_run_id
        run_id = f"run_{execution}" if request.run_id is None else request.run_id
        request = dataclasses.replace(request, run_id=run_id)
        self._heartbeat_timeout = timedelta(seconds=request.heartbeat_timeout)
        try:
            while (result := await self._advance(run_id, request)).status not in FINAL:
                await self._rest(result)
            return result
        except asyncio.CancelledError:
            aborted = await self._abort(RunTarget(run_id, None if self._latest else request))
            if aborted is None or aborted.status != "completed":
                raise
            return aborted
        finally:
            self._open = {}

    @workflow.query
    def questions(self) -> list[dict[str, Any]]:
        """Return the questions that wait for an answer."""
        return list(self._open.values())

    @workflow.query
    def latest(self) -> AgentResult | None:
        """Return the run as it last came to rest, or None if it has yet to."""
        return self._latest

    @workflow.update
    def answer(self, answers: dict[str, Any]) -> None:
        """Answer some or all questions, by call id. One bad answer has them all rejected."""
        # Two updates that come together are both validated before either is handled.
        self._validate(answers)
        self._accept(answers)

    @answer.validator
    def _validate(self, answers: dict[str, Any]) -> None:
        if fault := self._fault(answers):
            raise ApplicationError(fault, type="BadAnswer", non_retryable=True)

    @workflow.signal(name="answer")
    def send_answer(self, answers: Any = None, *_: Any) -> None:
        """Answer as the update does, but have a bad answer logged."""
        known = {each["call_id"] for each in self._latest.questions} if self._latest else set()
        if isinstance(answers, dict) and answers.keys() - known:
            # The sender may have seen the question in the store before this workflow has.
            self._early.append(answers)
        else:
            self._accept_or_log(answers)

    @workflow.signal
    def resume(self, *_: Any) -> None:
        """Continue a run that was detached through the store, or by its budget."""
        self._resume_asked = workflow.now()

    async def _advance(self, run_id: str, request: AgentRequest) -> AgentResult:
        if self._latest is None:
            self._start(RUN, request)
        else:
            replies, self._replies = self._replies, []
            seen = self._latest.updated_at if self._resume_asked or replies else None
            self._start(RESUME, RunTarget(run_id, replies=replies, seen=seen))
        # The activity is not awaited directly, because one that ends in spite of a cancel would
        # swallow that cancel.
        await workflow.wait([self._activity])
        result: AgentResult = self._activity.result()
        # A resume signal applies to a Detach that came before it, and not to a later one.
        stopped = datetime.fromisoformat(result.updated_at)
        if result.status != "detached" or (self._resume_asked or stopped) <= stopped:
            self._resume_asked = None
        given = {(reply.call_id, reply.attempt) for reply in self._replies}
        self._latest = result
        self._open = {
            each["call_id"]: each
            for each in result.questions
            if (each["call_id"], each["attempt"]) not in given
        }
        while self._early:
            self._accept_or_log(self._early.pop(0))
        return result

    async def _rest(self, result: AgentResult) -> None:
        """Wait for an answer or a resume, or for someone to change the run through the store."""

        def asked() -> bool:
            return bool(self._replies or self._early or self._resume_asked)

        if not asked():
            self._start(WATCH, RunTarget(result.run_id, seen=result.updated_at))
            await workflow.wait_condition(lambda: asked() or self._activity.done())
            self._activity.cancel()

    async def _abort(self, target: RunTarget) -> AgentResult | None:
        self._open = {}
        cancelled = self._activity
        cancelled.cancel()
        # A separate activity aborts the run, because the cancel waits for a heartbeat, and never
        # reaches a run that is at rest or between attempts.
        result: AgentResult | None = await self._start(ABORT, target)
        await workflow.wait([cancelled])
        if result is None:  # No run was found, but the cancelled attempt may have stored it since.
            result = await self._start(ABORT, target)
        self._latest = result or self._latest
        return result

    def _start(self, name: str, argument: object) -> workflow.ActivityHandle[Any]:
        cancel = workflow.ActivityCancellationType
        self._activity = workflow.start_activity(
            name,
            argument,
            result_type=AgentResult | None,  # type: ignore[arg-type]
            start_to_close_timeout=_NO_LIMIT,
            heartbeat_timeout=self._heartbeat_timeout,
            retry_policy=_RETRY,
            cancellation_type=(
                cancel.TRY_CANCEL if name == WATCH else cancel.WAIT_CANCELLATION_COMPLETED
            ),
        )
        # Without this, asyncio would log that the outcome of a cancelled activity was never
        # retrieved.
        self._activity.add_done_callback(lambda done: done.cancelled() or done.exception())
        return self._activity

    def _fault(self, answers: object) -> str | None:
        if not isinstance(answers, dict) or not answers:
            return "answers must be a dict by call id, with one or more in it"
        for call_id, value in answers.items():
            if (question := self._open.get(call_id)) is None:
                ids = ", ".join(self._open)
                still = f"the open ones are {ids}" if ids else "none is open"
                return f"no open question is {call_id!r}: it is unknown or answered, and {still}"
            if question["kind"] == "confirm" and not isinstance(value, bool):
                return (
                    f"{question['tool']} waits to be confirmed: answer {call_id} with True or "
                    f"False, not a {type(value).__name__}"
                )
        return None

    def _accept(self, answers: dict[str, Any]) -> None:
        for call_id, value in answers.items():
            self._replies.append(Reply(call_id, self._open.pop(call_id)["attempt"], value))

    def _accept_or_log(self, answers: Any) -> None:
        if fault := self._fault(answers):
            workflow.logger.warning("an answer was dropped: %s", fault)
        else:
            self._accept(answers)
