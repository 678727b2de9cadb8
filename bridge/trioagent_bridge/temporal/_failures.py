"""This module decides which errors Temporal retries, and what it is told of them."""

import logging
from datetime import timedelta

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from trioagent import (
    ContextOverflow,
    InvalidOutput,
    LeaseLost,
    MediaRefused,
    ModelCallLimit,
    ModelMessage,
    Refused,
    RunConflict,
    RunEnded,
    RunIncompatible,
    RunNotFound,
    SessionBusy,
    StoreError,
    ToolResult,
    TrioAgentError,
)

from ..into_trio._runner import AsyncioRunner
from ._payloads import KEPT_TEXT, UNDOS_DUE

logger = logging.getLogger("trioagent")

_PERMANENT = (
    ContextOverflow,
    InvalidOutput,
    MediaRefused,
    ModelCallLimit,
    Refused,
    RunConflict,
    RunIncompatible,
    RunNotFound,
    SessionBusy,
)
_MAX_SETBACKS = 5


def handed_over(run_id: str) -> ApplicationError:
    """Return the error that has Temporal retry an activity at once, on any worker."""
    return ApplicationError(
        f"run {run_id} was handed over, and the next attempt resumes it",
        type="Handover",
        next_retry_delay=timedelta(milliseconds=100),
        category=ApplicationErrorCategory.BENIGN,
    )


def to_failure(
    error: Exception, run_id: str, setbacks: int = 0, *, has_due_undos: bool = False
) -> ApplicationError:
    """Return the error for Temporal's history, which also says whether and when to retry."""
    kind, message = type(error).__name__, str(error)
    if not isinstance(error, TrioAgentError):
        # The text of a foreign error, such as one from `make_deps`, may quote a secret.
        logger.error("run %s failed: %s", run_id, kind, exc_info=error)
        message = f"run {run_id} failed with {kind}: see the worker's log"
    return ApplicationError(
        message[:KEPT_TEXT],
        *[UNDOS_DUE] * has_due_undos,
        type=kind,
        non_retryable=_is_permanent(error) or setbacks >= _MAX_SETBACKS,
        next_retry_delay=timedelta(seconds=4 ** (setbacks - 1)) if setbacks else None,
    )


def _is_permanent(error: Exception) -> bool:
    if isinstance(error, StoreError):
        # A write that the store will never take is not retried, because each retry would make the
        # tool's call again. But what only needs a later release is retried, as another worker may
        # have that release during a deploy.
        return error._is_refusal and not error._needs_upgrade
    return isinstance(error, _PERMANENT)


async def count_setbacks(runner: AsyncioRunner, run_id: str) -> int:
    """Return how often the run has failed or lost its worker since it last made progress.

    Temporal's own count of attempts would not do, because it grows with every deploy, however far
    the run has got in between.
    """
    count = 0
    async for event in runner.events(run_id, follow=False):
        match event:
            case RunEnded(status="failed") | RunEnded(reason=LeaseLost()):
                count += 1
            case ToolResult() | ModelMessage(interrupted=False):
                count = 0
    return min(count, activity.info().attempt, _MAX_SETBACKS)


async def check_lost_workers(runner: AsyncioRunner, run_id: str) -> None:
    """Fail for good if the run keeps losing workers, so that it cannot kill the whole fleet."""
    # One is added for the latest loss, which is stored only when the run is taken over.
    if (
        activity.info().attempt > _MAX_SETBACKS
        and await count_setbacks(runner, run_id) + 1 >= _MAX_SETBACKS
    ):
        raise ApplicationError(
            f"run {run_id} lost its worker, and has made no progress in {_MAX_SETBACKS} attempts: "
            "find what stops its workers, then start a workflow with the same run_id",
            type="LeaseLost",
            non_retryable=True,
        )
