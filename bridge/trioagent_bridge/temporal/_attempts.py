"""This module supervises one attempt at an activity.

It sends the attempt's heartbeats, and turns Temporal's cancel into the stop reason that it stands
for.
"""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from temporalio import activity
from temporalio.exceptions import ApplicationError

from trioagent import Abort, Detach, Handover, StopReason

from ._failures import handed_over, to_failure
from ._payloads import KEPT_TEXT

T = TypeVar("T")

CANCELLED = Abort("it was cancelled in Temporal")
# A pause is not a Handover, because a process that recovers runs from the same store would then
# undo it.
PAUSED = Detach("its Temporal activity was paused")
_SHUTTING_DOWN = Handover("its Temporal worker is shutting down")


async def with_heartbeats(run_id: str, work: Coroutine[Any, Any, T]) -> T:
    """Do `work`, and heartbeat until it has ended. A cancel reaches it with a reason."""
    info = activity.info()
    timeout = info.heartbeat_timeout
    interval = min(1.0, timeout.total_seconds() / 4) if timeout else 1.0
    # The work gets a task of its own, because Temporal's cancel of this task carries no reason.
    task = asyncio.create_task(work)
    reason: StopReason | None = None
    while not task.done():
        if not info.is_local:
            activity.heartbeat(run_id[:KEPT_TEXT])
        elif reason is None and activity.is_worker_shutdown():
            # A worker that shuts down does not cancel its local activities, but waits for them.
            task.cancel(reason := _SHUTTING_DOWN)
        try:
            await asyncio.wait([task], timeout=interval)
        except asyncio.CancelledError:
            task.cancel(reason := _reason())
    if task.cancelled() and isinstance(reason, Handover):
        raise handed_over(run_id)
    try:
        return task.result()
    except ApplicationError:
        raise
    except Exception as error:
        failure = to_failure(error, run_id)
    raise failure


def _reason() -> StopReason:
    match activity.cancellation_details():
        case activity.ActivityCancellationDetails(cancel_requested=True):
            return CANCELLED
        case activity.ActivityCancellationDetails(paused=True):
            return PAUSED
        case activity.ActivityCancellationDetails(reset=True):
            return Handover("its Temporal activity was reset")
        case activity.ActivityCancellationDetails(worker_shutdown=True):
            return _SHUTTING_DOWN
    # Temporal says "not found" alike for a timeout, a terminated workflow and the reset of a retry.
    return Handover("its Temporal activity timed out, or is gone")
