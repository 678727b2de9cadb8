"""What really happened in one schedule, as tools, models and the store saw it."""

import collections
import math
import re
from contextvars import ContextVar
from typing import Any

import attrs

from .. import Abort, Event, Handover, Rollback, StopReason, ToolReport, ToolResult
from ._audit import Violation
from ._disk import Process

ROOT = "run"


@attrs.define(eq=False)
class Worker:
    """One runner's turn at the run, and the stops that the kit has given it."""

    process: Process
    # The strongest reason that it was told directly, and when it was first asked to stop.
    reason: StopReason | None = None
    asked_at: float = math.inf


current_worker: ContextVar[Worker] = ContextVar("trioagent.testing.worker")


@attrs.define(eq=False)
class Entry:
    """One time that a tool was entered."""

    worker: Worker
    run_id: str
    tool: str
    began: float
    # A return up to this long after a stop must be kept.
    grace: float
    may_be_halted: bool
    state_before: dict[str, str]
    state_after: dict[str, str] = attrs.Factory(dict)
    # None while it runs, then "returned", "raised" or "cancelled".
    end: str | None = None
    ended: float = math.inf
    value: str | None = None


@attrs.define
class Facts:
    clock: Any
    verbose: bool
    step: int = 0
    timeline: list[str] = attrs.Factory(list)
    violations: list[Violation] = attrs.Factory(list)
    rows: dict[str, Any] = attrs.Factory(dict)
    events: dict[str, list[Event]] = attrs.Factory(lambda: collections.defaultdict(list))
    entries: dict[str, list[Entry]] = attrs.Factory(lambda: collections.defaultdict(list))
    outcomes: dict[str, ToolResult | ToolReport] = attrs.Factory(dict)
    # For each run, the process that made it, and the one that last wrote it as its owner.
    makers: dict[str, Process] = attrs.Factory(dict)
    owners: dict[str, Process] = attrs.Factory(dict)
    background: set[str] = attrs.Factory(set)
    # The steps that began with a tool entered and not yet left.
    tool_steps: list[int] = attrs.Factory(list)
    tools_running: int = 0
    # The step at which the root's model last replied.
    replied_at: int = 0

    def note(self, text: str) -> None:
        self.timeline.append(f"{self.step:5} {self.clock():9.3f}  {text}")

    def broken(self, promise: int, run_id: str, text: str) -> None:
        self.violations.append(violation := Violation(promise, run_id, text))
        self.note(f"!! {violation}")

    def name(self, run_id: str) -> str:
        return str(self.rows[run_id].agent) if run_id in self.rows else "a run in another store"

    def in_tree(self, run_id: str | None) -> bool:
        while run_id != ROOT and run_id in self.rows:
            run_id = self.rows[run_id].parent_id
        return run_id == ROOT


def rank(reason: StopReason | None) -> int:
    if reason is None or isinstance(reason, Handover):
        return 0 if reason is None else 1
    return 4 if isinstance(reason, Rollback) else 3 if isinstance(reason, Abort) else 2


def without_ids(text: str) -> str:
    """Blank out the runtime's random ids."""
    return re.sub(r"(call|run|session)_[0-9a-f]{20,}", r"\1_...", text)
