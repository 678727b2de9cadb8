"""Holds what really happened in one play, as tools, models and the store saw it.

The facts come from the kit's own observations, and never from the runtime's bookkeeping.
"""

import collections
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import attrs
import trio

from ... import (
    Abort,
    Event,
    Handover,
    ModelMessage,
    ModelRequest,
    Question,
    Rollback,
    Sleep,
    StopReason,
    ToolReport,
    ToolResult,
)
from ._promises import Violation
from ._schedule import Fault
from ._store import ProcessStore, Surroundings

# The ids of the scenario's own run, of its session, and of the run that a new message begins there.
ROOT = "run"
SESSION = "session"
NEXT_RUN = "next-run"
# The keys that do not follow from a session's stored changes alone.
_NOT_OWN = ("temp:", "app:", "user:", "_adk_long_running_tool_cancellations")

_dumps = json.JSONEncoder(sort_keys=True).encode


@attrs.define(eq=False)
class Worker:
    """One runner in a simulated process, and the stops that the kit has given it."""

    process: ProcessStore
    # The strongest reason that it was told directly, and when it was first asked to stop.
    reason: StopReason | None = None
    asked_at: float = math.inf

    @property
    def stopped_at(self) -> float:
        """When it was first asked to stop, or had to stop because its store had failed."""
        return min(self.asked_at, self.process.failed_at)


current_worker: ContextVar[Worker] = ContextVar("trioagent.testing.worker")


@attrs.define(eq=False)
class ToolEntry:
    """One time that a tool was entered."""

    worker: Worker
    run_id: str
    tool: str
    began: float
    # A return up to this long after a stop must be kept.
    grace: float
    # Whether something other than a fault may stop it, such as its timeout.
    may_be_halted: bool
    # Whether it counts towards `max_parallel_calls` at this moment.
    counts_towards_cap: bool
    # The state, as JSON texts: as the runtime gave it, as the hooks left it, and at the return.
    state_given: dict[str, str]
    state_before: dict[str, str]
    state_after: dict[str, str] = attrs.Factory(dict)
    # None while it runs, then "returned", "raised" or "cancelled".
    end: str | None = None
    ended: float = math.inf
    value: str | None = None
    # If it returned `Deferred`: the kind of its question, and whether that is stored.
    asks: str | None = None
    # Whether a guest has made the call. It keeps the state that its tools see by itself.
    is_inner: bool = False
    asked: bool = False
    # Says whether a cancel has reached it, shielded or not. It is None for a tool in a thread.
    is_cancelled: Callable[[], bool] | None = None
    # How often it has called `keep_effects` without a key.
    points_reached: int = 0


@attrs.define(eq=False)
class EffectEntry:
    """One time that an effect's own function, its check or its undo was entered."""

    worker: Worker
    effect: Any
    # "effect", "check" or "undo".
    role: str
    key: str
    run_id: str
    began: float
    # The task that awaits it, wherever it runs.
    caller: trio.lowlevel.Task
    # Whether that task has been cancelled, and may no longer wait for it.
    was_left_behind: Callable[[], bool]
    # None while it runs, then "returned", "found nothing", "raised", "timed out" or "cancelled".
    end: str | None = None
    ended: float = math.inf
    value: str | None = None
    # Whether it returned while its caller was sure to wait for it.
    is_in_time: bool = False
    # Whether it is an undo whose own code was called with no result.
    got_none: bool = False

    @property
    def counts(self) -> bool:
        """Whether the runtime must have kept what it returned, having no excuse to lose it."""
        return self.is_in_time and not self.worker.process.may_lose_work

    def __str__(self) -> str:
        return f"the {self.role}{' of' * (self.role != 'effect')} {self.effect.name}"


@attrs.define(eq=False)
class WaitFacts:
    """A question or a sleep, as the run that began it has stored it."""

    began: Question | Sleep
    name: str
    # When its time is up by the store's clock, as the kit reckons it.
    ends_at: float
    # None while it is open, then "answered", "time is up" or "withdrawn".
    end: str | None = None


class WholeReply(NamedTuple):
    """A reply that a model has given in full, with no stop in sight."""

    worker: Worker
    run_id: str
    agent: str
    branch: str
    reply_to: int


@attrs.define
class Facts:
    """Everything that the kit has observed in one play, and the violations found so far."""

    clock: Callable[[], float]
    verbose: bool
    options: Mapping[str, Any]
    # How late a timer may fire. It is 0 on the mock clock.
    slack: float
    surroundings: Surroundings
    step: int = 0
    timeline: list[str] = attrs.Factory(list)
    violations: list[Violation] = attrs.Factory(list)
    processes: list[ProcessStore] = attrs.Factory(list)
    # By run id: the latest stored row, and the stored events.
    rows: dict[str, Any] = attrs.Factory(dict)
    events: dict[str, list[Event]] = attrs.Factory(lambda: collections.defaultdict(list))
    # By call id: each entry into its tool, and its stored result or final report.
    entries: dict[str, list[ToolEntry]] = attrs.Factory(lambda: collections.defaultdict(list))
    outcomes: dict[str, ToolResult | ToolReport] = attrs.Factory(dict)
    # By call: its model message, its own questions, and what those were answered with.
    messages: dict[str, ModelMessage] = attrs.Factory(dict)
    questions: dict[str, list[Question]] = attrs.Factory(lambda: collections.defaultdict(list))
    answers: dict[str, list[Any]] = attrs.Factory(lambda: collections.defaultdict(list))
    # By id and attempt: what the scenario has answered, and which answers are stored.
    answers_given: dict[tuple[str, int], Any] = attrs.Factory(dict)
    answers_stored: set[tuple[str, int]] = attrs.Factory(set)
    requests: list[tuple[str, ModelRequest]] = attrs.Factory(list)
    replies: list[WholeReply] = attrs.Factory(list)
    # For each run, the process that made it, and the one that last wrote it as its owner.
    creators: dict[str, ProcessStore] = attrs.Factory(dict)
    owners: dict[str, ProcessStore] = attrs.Factory(dict)
    # The `app:` keys under (app, None), and the `user:` keys under (app, user).
    shared: dict[tuple[str, str | None], dict[str, Any]] = attrs.Factory(
        lambda: collections.defaultdict(dict)
    )
    # The ids of the background calls.
    background: set[str] = attrs.Factory(set)
    branches_share_keys: bool = False
    # The steps that began with a tool entered and not yet left.
    tool_steps: list[int] = attrs.Factory(list)
    tools_running: int = 0
    # How often the store's clock has jumped, in a freeze or by itself.
    clock_steps: int = 0
    # The steps that began with the root stored as `stopping`.
    stopping_steps: list[int] = attrs.Factory(list)
    # The step at which the root's model last replied.
    replied_at: int = 0
    # The Aborts that a worker was told inside its block, and at which steps.
    aborts: list[tuple[Worker, StopReason, int]] = attrs.Factory(list)
    # For each call of the root's abort handler, the worker that made it.
    handler_calls: list[Worker] = attrs.Factory(list)
    # Whether a new message came while the root was unfinished, and had no Abort of its own.
    aborted_by_message: bool = False
    # For each cleanup that a tool has added: its entry, and an item for each call of it.
    cleanups: list[tuple[ToolEntry, list[None]]] = attrs.Factory(list)
    # What the user's code has failed in by itself, in the words of the log, with its error.
    own_failures: list[tuple[str, BaseException]] = attrs.Factory(list)
    # The error with which a run has failed that a worker had recovered.
    recovery_errors: dict[Worker, Exception] = attrs.Factory(dict)

    # By key: each entry into an effect's functions, and its latest stored row, oldest effect first.
    effects: dict[str, list[EffectEntry]] = attrs.Factory(lambda: collections.defaultdict(list))
    effect_rows: dict[str, Any] = attrs.Factory(dict)
    # By key: the commit that made its undo due.
    due_since: dict[str, int] = attrs.Factory(dict)
    # The keys of the effects that `keep_effects` has surely kept, and of those that it may have.
    surely_kept: set[str] = attrs.Factory(set)
    maybe_kept: set[str] = attrs.Factory(set)
    # The steps that began with a check or an undo under way, or an undo due.
    repair_steps: list[int] = attrs.Factory(list)
    repairs_running: int = 0
    # The run and the path of each step that has failed, and that its workflow goes on without.
    failed_steps: set[tuple[str, str]] = attrs.Factory(set)
    # By id and attempt.
    waits: dict[tuple[str, int], WaitFacts] = attrs.Factory(dict)

    # The faults that wait for something to strike, and the kinds of those that have struck.
    armed: list[Fault] = attrs.Factory(list)
    struck: list[str] = attrs.Factory(list)
    # By kind and `via`: the steps at which such a fault would have found something to strike.
    chances: dict[tuple[str, str], list[int]] = attrs.Factory(lambda: collections.defaultdict(list))
    # How long after its time a run at rest is woken. A late answer needs a moment to come first.
    waking_lag: float = 0.0
    # Whether any fault has landed, and how many that abort the run.
    is_disturbed: bool = False
    abort_faults: int = 0
    # How long the workers have stood still in freezes, while the world outside went on.
    frozen_seconds: float = 0.0
    # How many commits have changed something.
    commits: int = 0
    _changed: trio.Event = attrs.Factory(trio.Event)

    @property
    def grace(self) -> float:
        return float(self.options.get("grace", 10.0))

    @property
    def poll_seconds(self) -> float:
        """How long it takes an owner to hear of what another process has stored."""
        return 0.01 if self.slack else 0.1

    @property
    def work_may_be_lost(self) -> bool:
        return any(process.may_lose_work for process in self.processes)

    def note(self, text: str) -> None:
        self.timeline.append(f"{self.step:5} {self.clock():9.3f}  {text}")

    def broken(self, promise: int, run_id: str, text: str) -> None:
        self.violations.append(violation := Violation(promise=promise, run_id=run_id, text=text))
        self.note(f"!! {violation}")

    def all_broken(self, run_id: str, found: Iterable[tuple[int, str]]) -> None:
        for promise, text in found:
            self.broken(promise, run_id, text)

    def strike(self, *kinds: str) -> str | None:
        """Note a chance for some kinds of armed fault, and return the one that takes it, if any."""
        for kind in kinds:
            self.chances[kind, "run"].append(self.step - 1)  # This step is counted already.
        for fault in self.armed:
            if fault.kind in kinds:
                self.armed.remove(fault)
                self.struck.append(fault.kind)
                return fault.kind
        return None

    def store_time(self) -> float:
        return trio.current_time() + self.surroundings.store_clock_offset

    def poll(self) -> None:
        """Have the root's owner hear of the changes to it, as a real store's poll would."""
        for process in self.processes if ROOT in self.rows else ():
            process.poll(self.rows[ROOT])

    def tell_of_change(self) -> None:
        self._changed.set()
        self._changed = trio.Event()

    async def wait_for_change(self, *, until: float) -> None:
        """Wait for a commit or a step of the clock, or `until` a time on the store's clock."""
        with trio.move_on_after(max(until - self.store_time(), 1e-7)):
            await self._changed.wait()

    def in_tree(self, run_id: str | None) -> bool:
        """Return whether a run is the root run, or is nested in it."""
        while run_id != ROOT and run_id in self.rows:
            run_id = self.rows[run_id].parent_id
        return run_id == ROOT


def strength(reason: StopReason | None) -> int:
    """Order the reasons, from none at all through Handover, Detach and Abort to Rollback."""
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
    text = re.sub(r"adk-[-0-9a-f]{32,36}", "adk-...", text)
    return re.sub(r"(call|run|session|effect|wait)_[0-9a-f]{20,}", r"\1_...", text)
