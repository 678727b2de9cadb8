"""This module sees to it that the undos which stay due are tried again.

While a run is at rest, the activity that watches it tries them. Once the run has ended, a separate
workflow does, because an undo that fails must not hold up the run's result.
"""

from datetime import UTC, datetime, timedelta

from temporalio import workflow

from trioagent import EffectRecord, RunRecord

from ..into_trio._runner import AsyncioRunner
from ._payloads import NO_LIMIT, RETRY, UNDO, RunTarget


@workflow.defn(name=UNDO)
class UndoWorkflow:
    """A workflow that lasts until every due undo of one run has worked, or has been dismissed."""

    @workflow.run
    async def run(self, run_id: str, heartbeat_timeout: float) -> None:
        await workflow.execute_activity(
            UNDO,
            RunTarget(run_id),
            start_to_close_timeout=NO_LIMIT,
            heartbeat_timeout=timedelta(seconds=heartbeat_timeout),
            retry_policy=RETRY,
        )


async def leave_undos_to_a_child(run_id: str, heartbeat_timeout: float) -> None:
    """Start an `UndoWorkflow` that outlasts the current workflow."""
    if workflow.patched("undo-child"):
        await workflow.start_child_workflow(
            UndoWorkflow.run,
            args=[run_id, heartbeat_timeout],
            id=f"undo-{run_id[:200]}-{workflow.uuid4().hex[:12]}",
            parent_close_policy=workflow.ParentClosePolicy.ABANDON,
        )


async def due_undos(runner: AsyncioRunner, record: RunRecord) -> list[EffectRecord]:
    """Return the effects of a run, and of those nested in it, whose undos are due."""
    due, records = [], [record]
    while records:
        if (record := records.pop())._has_effects:
            due += [each for each in record.effects if each.status == "undo_due"]
            records += await runner.runs(parent=record.id, limit=None)
    return due


async def try_undos_on_time(runner: AsyncioRunner, record: RunRecord) -> timedelta | None:
    """Try a run's due undos if it is time for one. Return the time until the next try, if any."""
    pause = _until_next_try(await due_undos(runner, record))
    if pause is None or pause > timedelta():
        return pause
    return _until_next_try(await due_undos(runner, await runner.try_undos(record.id)))


def _until_next_try(due: list[EffectRecord]) -> timedelta | None:
    # An undo that has no time for its next try will be tried by whoever goes on with its run.
    times = [each.undo_at for each in due if each.undo_at is not None]
    return min(times) - datetime.now(UTC) if times else None
