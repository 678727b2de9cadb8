"""Finding the `with` blocks that enclose a task in the nursery tree.

A context variable cannot do this. It follows who spawned whom, so it names the wrong block for
a task that was started in another task's nursery.
"""

import math
from collections.abc import Iterator

import sniffio
from trio import CancelScope
from trio.lowlevel import Task, current_task

_entered: dict[Task, list["Block"]] = {}


class Block:
    """A `with` block that knows its place in the nursery tree while it is entered."""

    __slots__ = ("_nurseries_before", "_task")

    def __init__(self) -> None:
        self._task: Task | None = None

    def _enter(self, scope: CancelScope) -> None:
        # trio-asyncio would let the scope wrap its whole loop, and a cancel end that.
        if sniffio.thread_local.name == "asyncio":
            raise RuntimeError("asyncio code cannot enter a Trio scope: use asyncio.timeout")
        scope.__enter__()
        task = self._task = current_task()
        self._nurseries_before = len(task.child_nurseries)
        _entered.setdefault(task, []).append(self)

    def _detach(self) -> None:
        task, self._task = self._task, None
        assert task is not None
        blocks = _entered[task]
        blocks.remove(self)
        if not blocks:
            del _entered[task]


def blocks_around_caller(*, eventually: bool = False) -> list[Block]:
    """Return the blocks that enclose the current task, innermost first.

    `eventually` places a task of `nursery.start` where it will be once it has started.
    """
    task = current_task()
    return _outward(task, _entered.get(task, [])[::-1], eventually)


def blocks_from(block: Block) -> list[Block]:
    """Return `block` and those that enclose it. Safe in any thread; empty once it has exited."""
    task = block._task
    if task is None or block not in (blocks := _entered.get(task, [])[::-1]):
        return []
    return _outward(task, blocks[blocks.index(block) :])


def tasks_at_work(block: Block, task: Task | None = None) -> Iterator[Task]:
    """Yield the tasks inside an entered block, but not those that only wait for their children.

    Trio has no public way to ask whether a task waits at the end of a nursery, so this reads a
    private attribute.
    """
    if (task := task or block._task) is None:
        return
    nurseries = task.child_nurseries[block._nurseries_before if task is block._task else 0 :]
    if not any(nursery._parent_waiting_in_aexit for nursery in nurseries):
        yield task
    for nursery in nurseries:
        for child in nursery.child_tasks:
            yield from tasks_at_work(block, child)


def has_shield_between(inner: CancelScope, outer: CancelScope) -> bool:
    """Return whether a shield keeps a cancel of `outer` from reaching `inner`, which it encloses.

    Trio has no public way to ask this. `current_effective_deadline` tells only whether some cancel
    reaches the current task, and not whose. So this reads Trio's private chain of cancel scopes,
    which is why the project requires one minor version of Trio.
    """
    status = inner._cancel_status
    while status is not None and status._scope is not outer:
        if status._scope.shield:
            return True
        status = status.parent
    return False


def has_deadline_inside(outer: CancelScope) -> bool:
    """Return whether a scope between the current task and `outer` has a deadline.

    `current_effective_deadline` would not tell, because a scope outside may have an earlier one.
    """
    status, found = current_task()._cancel_status, False
    while status._scope is not outer:
        found = found or status._scope.deadline < math.inf
        if status.parent is None:
            return False
        status = status.parent
    return found


def _outward(task: Task, found: list[Block], eventually: bool = False) -> list[Block]:
    """Add to `found` the blocks of each task above `task` that were entered before its nursery."""
    while nursery := (eventually and task.eventual_parent_nursery) or task.parent_nursery:
        task = nursery.parent_task
        if blocks := _entered.get(task):
            nurseries = task.child_nurseries
            if nursery not in nurseries:  # A thread may look just as the tree unwinds.
                break
            index = nurseries.index(nursery)
            for block in blocks[::-1]:
                if block._nurseries_before <= index:
                    found.append(block)
    return found
