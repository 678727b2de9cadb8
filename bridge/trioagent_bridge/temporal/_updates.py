"""This module keeps updates from a workflow when its reply to them would be too large.

Temporal's server admits an update of any size, and any number at once. But a worker sends each one
back whole, whether it accepts or rejects it. If one is then over 2 MiB, the workflow's task fails
for ever, and if together they are over 4 MiB, the server terminates the workflow.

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

    If payloads are `encoded`, their size in Temporal is unknown, so a lone update always passes.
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
        # An update that is not to be validated is in the history, and is being replayed.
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
