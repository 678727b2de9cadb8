"""This module hides an update from a workflow if the worker's reply to it would be too large.

Temporal's server admits an update of any size, and any number of them at once. But a worker sends
each one back whole, whether it accepts or rejects it. If one update is over 2 MiB, the workflow's
task then fails for ever. If several together are over 4 MiB, the server terminates the workflow.

So a validator cannot help. What does help is to leave the update out of what the workflow is shown.
The server then rejects it as `UnprocessedUpdate`, and its sender can try again.
"""

from temporalio.bridge.proto.workflow_activation import WorkflowActivation
from temporalio.bridge.proto.workflow_completion import WorkflowActivationCompletion
from temporalio.worker import WorkflowInstance, WorkflowInstanceDetails, WorkflowRunner

from ._failures import logger
from ._instances import Create, with_instances

_MAX_SIZE = 2 * 1024 * 1024 - 16 * 1024
# The rest of the 4 MiB is for the workflow's commands, and for the results of queries.
_MAX_TOTAL_SIZE = 2560 * 1024


def guard_updates(runner: WorkflowRunner, *, encoded: bool) -> WorkflowRunner:
    """Return a copy of `runner` that guards our workflows, and leaves all others as they are.

    `encoded` says that a codec or external storage changes the payloads. Their size in Temporal is
    then unknown, so an update that arrives alone is always let through.
    """

    def guard(create: Create, details: WorkflowInstanceDetails) -> WorkflowInstance:
        instance = create(details)
        activate = instance.activate

        def guarded(act: WorkflowActivation) -> WorkflowActivationCompletion:
            _drop_excess(act, details.info.workflow_id, encoded)
            return activate(act)

        instance.activate = guarded  # type: ignore[method-assign]
        return instance

    return with_instances(runner, guard)


def _drop_excess(activation: WorkflowActivation, workflow_id: str, encoded: bool) -> None:
    total, dropped = 0, []
    for index, job in enumerate(activation.jobs):
        # This skips the jobs that are no updates. It also skips an update that needs no validating,
        # because such an update is in the history already, and is being replayed.
        if not job.do_update.run_validator:
            continue
        size = job.ByteSize()
        if (encoded and not total) or (size <= _MAX_SIZE and total + size <= _MAX_TOTAL_SIZE):
            total += size
            continue
        dropped.append(index)
        logger.warning(
            "an update of %d bytes to workflow %s was rejected, because Temporal could not store "
            "it: send large updates one at a time and under 2 MB each, or send signals",
            size,
            workflow_id,
        )
    for index in reversed(dropped):
        del activation.jobs[index]
