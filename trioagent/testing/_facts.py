"""What really happened in one schedule, as tools, models and the store saw it."""

import collections
import json
import math
import re
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import attrs

from .. import (
    Abort,
    Event,
    Handover,
    ModelMessage,
    ModelRequest,
    Question,
    Rollback,
    StopReason,
    ToolReport,
    ToolResult,
)
from ._audit import Violation
from ._disk import Process

ROOT = "run"
_NOT_OWN = ("temp:", "app:", "user:", "_adk_long_running_tool_cancellations")

_dumps = json.JSONEncoder(sort_keys=True).encode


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
    # Whether it counts towards the cap on parallel calls.
    holds_a_place: bool
    # As the runtime gave it, and as the tool's hooks left it.
    state_given: dict[str, str]
    state_before: dict[str, str]
    state_after: dict[str, str] = attrs.Factory(dict)
    # None while it runs, then "returned", "raised" or "cancelled".
    end: str | None = None
    ended: float = math.inf
    value: str | None = None
    # If it returned `Deferred`: the kind of its question, and whether that is stored.
    asks: str | None = None
    asked: bool = False


@attrs.define
class Facts:
    clock: Callable[[], float]
    verbose: bool
    options: Mapping[str, Any]
    # How late a timer may fire. It is 0 on the mock clock.
    slack: float
    step: int = 0
    timeline: list[str] = attrs.Factory(list)
    violations: list[Violation] = attrs.Factory(list)
    processes: list[Process] = attrs.Factory(list)
    rows: dict[str, Any] = attrs.Factory(dict)
    events: dict[str, list[Event]] = attrs.Factory(lambda: collections.defaultdict(list))
    entries: dict[str, list[Entry]] = attrs.Factory(lambda: collections.defaultdict(list))
    outcomes: dict[str, ToolResult | ToolReport] = attrs.Factory(dict)
    # By call: its model message, its own questions, and what those were answered with.
    messages: dict[str, ModelMessage] = attrs.Factory(dict)
    questions: dict[str, list[Question]] = attrs.Factory(lambda: collections.defaultdict(list))
    answers: dict[str, list[Any]] = attrs.Factory(lambda: collections.defaultdict(list))
    # By call and attempt: what the scenario has answered, and which answers are stored.
    given: dict[tuple[str, int], Any] = attrs.Factory(dict)
    answered: set[tuple[str, int]] = attrs.Factory(set)
    requests: list[tuple[str, ModelRequest]] = attrs.Factory(list)
    # For each run, the process that made it, and the one that last wrote it as its owner.
    makers: dict[str, Process] = attrs.Factory(dict)
    owners: dict[str, Process] = attrs.Factory(dict)
    background: set[str] = attrs.Factory(set)
    branches_share_keys: bool = False
    # The steps that began with a tool entered and not yet left.
    tool_steps: list[int] = attrs.Factory(list)
    tools_running: int = 0
    # The step at which the root's model last replied.
    replied_at: int = 0
    # The Aborts that a worker was told inside its block, and at which steps.
    aborts: list[tuple[Worker, StopReason, int]] = attrs.Factory(list)
    # How often the root's abort handler was called.
    handled: int = 0
    # For each cleanup that a tool has added: its entry, and an item for each call of it.
    cleanups: list[tuple[Entry, list[None]]] = attrs.Factory(list)

    @property
    def troubled(self) -> bool:
        """Whether any process has crashed, lost its lease or failed a write."""
        return any(process.impaired for process in self.processes)

    def note(self, text: str) -> None:
        self.timeline.append(f"{self.step:5} {self.clock():9.3f}  {text}")

    def broken(self, promise: int, run_id: str, text: str) -> None:
        self.violations.append(violation := Violation(promise=promise, run_id=run_id, text=text))
        self.note(f"!! {violation}")

    def in_tree(self, run_id: str | None) -> bool:
        while run_id != ROOT and run_id in self.rows:
            run_id = self.rows[run_id].parent_id
        return run_id == ROOT


def rank(reason: StopReason | None) -> int:
    if reason is None or isinstance(reason, Handover):
        return 0 if reason is None else 1
    return 4 if isinstance(reason, Rollback) else 3 if isinstance(reason, Abort) else 2


def as_json(value: object) -> str | None:
    """Return a plain JSON value as text, and None for any other."""
    if type(value) is str or (type(value) is list and all(type(v) is str for v in value)):
        return _dumps(value)
    try:
        return _dumps(json.loads(json.dumps(value)))  # Keys are sorted as the strings they become.
    except (TypeError, ValueError):
        return None


def own_keys(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in state.items() if not key.startswith(_NOT_OWN)}


def without_ids(text: str) -> str:
    """Blank out the runtime's random ids."""
    return re.sub(r"(call|run|session)_[0-9a-f]{20,}", r"\1_...", text)
