"""The activities. Each reads the store first, so any attempt may follow any other."""

import asyncio
from contextlib import AbstractAsyncContextManager

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from trioagent import (
    BadAnswer,
    Handover,
    LeaseLost,
    RunBusy,
    RunConflict,
    RunNotFound,
    RunRecord,
    UserMessage,
)

from .._run import AsyncioRun
from .._runner import AsyncioRunner
from ._attempts import CANCELLED, PAUSED, attend
from ._failures import check_losses, count_setbacks, handed_over, logger, to_failure
from ._payloads import ABORT, RESUME, RUN, WATCH, AgentRequest, AgentResult, Step, to_result


class Activities:
    def __init__(self, runner: AsyncioRunner, agent: str) -> None:
        self._runner = runner
        self._agent = agent

    @activity.defn(name=RUN)
    async def run(self, request: AgentRequest) -> AgentResult:
        info, run_id = activity.info(), request.run_id
        if run_id is None:
            run_id = f"run_{info.workflow_run_id or info.activity_run_id}_{info.activity_id}"
        return await self.resume(Step(run_id, request))

    @activity.defn(name=RESUME)
    async def resume(self, step: Step) -> AgentResult:
        try:
            return await attend(step.run_id, self._advance(step))
        except asyncio.CancelledError:
            # The cancel has stopped the run only if this attempt owned it just then.
            if (details := activity.cancellation_details()) and details.cancel_requested:
                await self.abort(step)
            raise

    @activity.defn(name=WATCH)
    async def watch(self, step: Step) -> None:
        """Fail until the run has changed. Retries, unlike timers, add nothing to a history."""
        record = await attend(step.run_id, self._runner.get(step.run_id))
        if record.updated_at.isoformat() == step.seen:
            raise ApplicationError(
                f"run {record.id} is still {record.status}",
                type="Unchanged",
                category=ApplicationErrorCategory.BENIGN,
            )

    @activity.defn(name=ABORT)
    async def abort(self, step: Step) -> AgentResult | None:
        return await attend(step.run_id, self._abort(step))

    async def _abort(self, step: Step) -> AgentResult | None:
        try:
            await self._find(step)
            return to_result(await self._runner.stop(step.run_id, CANCELLED))
        except (RunNotFound, RunConflict):
            return None

    async def _advance(self, step: Step) -> AgentResult:
        """Bring the run to rest, whoever else has a hand in it."""
        while True:
            record = await self._find(step)
            if record is not None and _stays_at_rest(record, step):
                return to_result(record)
            if record is not None and isinstance(record.reason, LeaseLost):
                await check_losses(self._runner, step.run_id)
            try:
                record = await self._run(self._block(step, record))
            except RunBusy:
                # This ends when the owner lets go, or when the lease of a dead one lapses.
                async for _ in self._runner.events(step.run_id):
                    pass
            except BadAnswer as error:
                logger.warning("run %s was not answered: %s", step.run_id, error)
                step = Step(step.run_id, seen=step.seen)
            else:
                if record.status == "detached" and isinstance(record.reason, Handover):
                    raise handed_over(step.run_id)
                return to_result(record)

    async def _run(self, block: AbstractAsyncContextManager[AsyncioRun, None]) -> RunRecord:
        async with block as run:
            try:
                return await run.wait()
            except Exception as error:
                stored = run.record.status == "failed"
                setbacks = await count_setbacks(self._runner, run.id) if stored else 0
                failure = to_failure(error, run.id, setbacks)
        raise failure

    def _block(
        self, step: Step, record: RunRecord | None
    ) -> AbstractAsyncContextManager[AsyncioRun, None]:
        if (request := step.request) is None:
            answers = None if record is None else _answers(record, step)
            return self._runner.resume(step.run_id, answers=answers)
        try:
            return self._runner.start(
                request.message,
                session=request.session,
                user=request.user,
                run_id=step.run_id,
                state=request.state,
                busy=request.busy,
            )
        except (TypeError, ValueError) as error:
            raise _refusal(error) from None

    async def _find(self, step: Step) -> RunRecord | None:
        try:
            record = await self._runner.get(step.run_id)
        except RunNotFound:
            return None
        except (TypeError, ValueError) as error:
            raise _refusal(error) from None
        # `start` checks this too, but a run at rest is read, answered and aborted without it.
        if (request := step.request) is not None:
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


def _answers(record: RunRecord, step: Step) -> dict[str, object]:
    """Return the answers that neither an earlier attempt nor anyone else has given."""
    still_open = {(question.call_id, question.attempt) for question in record.questions}
    return {
        reply.call_id: reply.value
        for reply in step.replies
        if (reply.call_id, reply.attempt) in still_open
    }


def _stays_at_rest(record: RunRecord, step: Step) -> bool:
    """Whether the run waits for someone. A retry does not undo a Detach that came meanwhile."""
    if record.status == "waiting":
        return not _answers(record, step)
    return (
        record.status == "detached"
        and not isinstance(record.reason, Handover)
        and record.reason != PAUSED
        and record.updated_at.isoformat() != step.seen
    )


def _refusal(error: Exception) -> ApplicationError:
    return ApplicationError(str(error), type=type(error).__name__, non_retryable=True)
