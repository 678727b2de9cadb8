"""This module lets the plugin change how a worker makes instances of our workflows."""

import copy
from collections.abc import Callable

from temporalio.worker import WorkflowInstance, WorkflowInstanceDetails, WorkflowRunner

from ._payloads import CONTINUED, WORKFLOW

Create = Callable[[WorkflowInstanceDetails], WorkflowInstance]


def with_instances(
    runner: WorkflowRunner, make: Callable[[Create, WorkflowInstanceDetails], WorkflowInstance]
) -> WorkflowRunner:
    """Return a copy of `runner` that leaves our workflows to `make`, and all others as they are."""

    # This is a subclass and not a wrapper, because other plugins recognize the sandbox by its type,
    # and make copies of it.
    class Changed(type(runner)):  # type: ignore[misc]
        def create_instance(self, det: WorkflowInstanceDetails) -> WorkflowInstance:
            create: Create = super().create_instance
            return make(create, det) if det.defn.name in (WORKFLOW, CONTINUED) else create(det)

    changed = copy.copy(runner)
    object.__setattr__(changed, "__class__", Changed)  # The sandbox is a frozen dataclass.
    return changed
