"""Finding the tool call that a run is started under.

The answer comes from Trio's nursery tree, so it is right wherever the tool has put its tasks. A
run is a child of the innermost call around it, unless a `cleanup` block stands in between.
"""

import trio

from ..engine._attempt import Attempt, CallScope
from ..records._errors import RunnerClosed
from ..records._limits import MAX_NESTING_DEPTH
from ..stopping._cleanup import Cleanup
from ..stopping._scope import StopScope
from ..stopping._tree import blocks_around_caller
from ..tools._threads import call_origin
from ._worker import Worker


class RunScope(StopScope):
    """The stop scope of a whole run. An `AgentTool` inside it runs its agent on the same worker."""

    __slots__ = ("worker",)
    _holds_a_run = True

    def __init__(self, worker: Worker) -> None:
        super().__init__()
        self.worker = worker


def find_parent(*, to_start: bool = False) -> Attempt | None:
    """Return the attempt that encloses the current task, if a run started here is its child."""
    for block in blocks_around_caller(eventually=True):
        if isinstance(block, CallScope):
            return block.attempt
        if isinstance(block, Cleanup | RunScope):  # In the latter case this is a hook or a model.
            return None
    token = trio.lowlevel.current_trio_token()
    if to_start and call_origin.get(token) is not token:
        raise RuntimeError(
            "a run cannot be started from a tool's thread, where no stop would reach it: "
            "make the tool async"
        )
    return None


def check_open(parent: Attempt) -> None:
    """Raise unless the attempt can still have children. One that is settled is not waited for."""
    if parent.settled:
        raise RunnerClosed(
            f"call {parent.key} has outlived its grace, so it can start no nested run: "
            "let the cancel through, or start the run under cleanup()"
        )


def depth_under(parent: Attempt | None) -> int:
    """Return how deep a new run under `parent` is nested, or raise if that is too deep."""
    depth = 0 if parent is None else parent.run.journal.row.depth + 1
    if depth > MAX_NESTING_DEPTH:
        raise ValueError(
            f"runs are nested {MAX_NESTING_DEPTH} deep, which is the limit: "
            "check whether an agent keeps calling itself"
        )
    return depth
