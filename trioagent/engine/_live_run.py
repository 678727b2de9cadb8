"""A run that this process has a block for, and the units of work that are under way in it.

`LiveRun` is all the state that the engine and the supervisor have in common: one phase, one ending,
the journal, and the work that a stop has to wait for. It starts no task and writes nothing by
itself. `records/_lifecycle.py` has the tables that it obeys.

Nested runs form a tree. A child knows the call that started it, and that call's attempt owns its
children. A stop travels down that tree as a cancel. Trouble with a store or a worker travels up.
"""

import contextvars
import logging
import math
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from typing import Any, Generic, TypeVar

import attrs
import trio
from trio.lowlevel import ParkingLot

from ..agents._agent import BaseAgent
from ..records._errors import RunIncompatible, StoreError, TrioAgentError
from ..records._events import Event
from ..records._lifecycle import PHASES, Ending, Failed, Phase, can_be_stopped, inherited, rule_of
from ..records._values import describe_error
from ..stopping._reasons import Abort, Handover, LeaseLost, StopReason, strength
from ..stopping._scope import StopScope, stop_at, strongest
from ..transactions._fence import Fenced
from ._journal import Journal
from ._lease_keeper import LeaseKeeper
from ._settings import Settings
from ._tracer import Tracer
from ._undoer import Undoer
from ._waker import Waker

logger = logging.getLogger("trioagent")

Outcome = TypeVar("Outcome", bound=Event)

LEAVING = Handover("its worker is leaving")


class Work(Generic[Outcome]):
    """One unit of durable work: a key, a stop scope, and an outcome that is stored once.

    The key is the same in every process, so work whose outcome is stored is never done again.
    A step is keyed by its path, an attempt by its call's id, and an effect by a key derived from
    one of those.

    Work that cannot be stopped by itself has the scope of the work around it. The steps are not
    listed in `LiveRun.work`. The driver takes them all, and is listed there as one bare `Work`.
    """

    __slots__ = ("key", "outcome", "run", "scope")

    def __init__(
        self, run: "LiveRun", key: str, scope: StopScope, outcome: Outcome | None = None
    ) -> None:
        self.run, self.key, self.scope, self.outcome = run, key, scope, outcome

    @property
    def stopping(self) -> bool:
        """Whether this work or its run has been told to stop. It is safe to ask in any thread."""
        return self.run.stopping or self.scope.reason is not None

    @property
    def unfinished_children(self) -> Collection["LiveRun"]:
        """The runs that this work has started, and that are not final."""
        return ()

    @property
    def is_only_a_nested_run(self) -> bool:
        """Whether this work does nothing but run a child, so that entering it again is free."""
        return False

    @property
    def is_busy(self) -> bool:
        """Whether it has an effect, a short sleep or a nested run going, and so is not to rest."""
        return False

    @property
    def is_making_effects(self) -> bool:
        return any(child.is_making_effects for child in self.unfinished_children)

    def unregister(self) -> None:
        """Take this work out of `LiveRun.work`, so that nothing waits for it any more.

        Work that was abandoned runs on, and may end after a later try at it has begun under the
        same key. That try must stay registered, or it would be started once more.
        """
        if self.run.work.get(self.key) is self:
            del self.run.work[self.key]

    def put_off(self, reason: StopReason) -> None:
        """Stop this work with no outcome, so that the run's next owner takes it up again."""
        self.scope.stop(reason)

    def store_outcome(self, outcome: Outcome) -> None:
        """Queue the event that ends this work for good."""
        assert self.outcome is None, f"{self.key} has an outcome already"
        self.outcome = outcome
        self.run.journal.add(outcome)

    def abandon(self) -> None:
        """Stop waiting for work that has outlasted its grace. Nothing more of it is stored."""
        logger.warning("the agent of run %s is still running after its grace", self.run.id)


@attrs.define(kw_only=True, eq=False, repr=False)
class LiveRun:
    """One run, from just before it is claimed until its block has exited."""

    id: str
    agent: BaseAgent
    settings: Settings
    scope: StopScope
    journal: Journal
    deps: Any
    # The state's `temp:` keys.
    temp: dict[str, Any]
    # What this run and those nested in it have used, across resumes.
    tokens_spent: int
    # The attempt at the call that this run is nested under.
    parent_call: Work[Any] | None
    # Whether it was waiting for any worker to pick it up, when it was claimed.
    was_handed_over: bool
    # The reason that it is stopped with if a cancel comes without one.
    plain_cancel: StopReason
    # The undoer of the root run's runner, which knows all the effects of the tree.
    undoer: Undoer

    parent: "LiveRun | None" = attrs.field(init=False)
    tracer: Tracer | None = attrs.field(init=False)
    waker: Waker = attrs.field(init=False)
    # The nursery of the run's tasks. The supervisor opens it, inside `scope`.
    tasks: trio.Nursery = attrs.field(init=False)
    # The context variables that its driver began with.
    context: contextvars.Context = attrs.field(init=False)
    phase: Phase = "claiming"
    ending: Ending | None = None
    # The work that a stop has to wait for: the driver, attempts, effects and undos, by key.
    work: dict[str, Work[Any]] = attrs.Factory(dict)
    # From the cancel on: the scopes whose stops reach this run, its own first.
    stop_scopes: Sequence[StopScope] = ()
    # From the cancel on: the shield under which the run's work may unwind, with its deadline.
    grace: trio.CancelScope | None = None
    # The strongest Abort that this process has dealt with since the ending was fixed.
    abort_heeded: StopReason | None = None
    warned_of_no_usage: bool = False
    # Whether it or a nested run has begun an effect in this block, which its row may not show yet.
    has_begun_effects: bool = False
    # Whether it is a nested run with only waits left, which stays live because the call that
    # started it has other work under way.
    is_idle: bool = False
    # Whether it is to be handed over as soon as the work under way has ended.
    _winds_down: bool = False
    _phase_waiters: ParkingLot = attrs.Factory(ParkingLot)

    def __attrs_post_init__(self) -> None:
        self.parent = self.parent_call.run if self.parent_call else None
        self.tracer = self.settings.tracing or (self.parent.tracer if self.parent else None)
        self.waker = Waker(self.journal, self.start_task, lambda: self.stopping)
        self.journal.on_failure = self._write_failed
        self.journal.on_commit = self.tracer._committed if self.tracer else None

    def start_task(self, function: Callable[[], Awaitable[object]], name: str) -> None:
        """Start a task of the run, with none of the context variables of whoever has caused it."""
        self.context.run(lambda: self.tasks.start_soon(function, name=name))

    def with_ancestors(self) -> Iterator["LiveRun"]:
        """Yield this run, and then those that it is nested in, up to the root."""
        run: LiveRun | None = self
        while run is not None:
            yield run
            run = run.parent

    @property
    def may_have_effects(self) -> bool:
        """Whether it or a run nested in it may have an effect. If not, none need be looked for."""
        return self.has_begun_effects or self.journal.row.effects_in_tree > 0

    @property
    def is_making_effects(self) -> bool:
        """Whether it or a run nested in it has an effect running. If so, it must not rest."""
        return self.has_begun_effects and any(work.is_making_effects for work in self.work.values())

    # The phase.

    def enter(self, phase: Phase) -> None:
        """Move to the next phase, which `PHASES` must allow."""
        if phase not in PHASES[self.phase].may_become:
            raise AssertionError(f"run {self.id} cannot go from {self.phase} to {phase}")
        self.phase = phase
        if phase == "cancelled":
            self.journal.ends_waits = False
        if phase in ("at_rest", "exited"):
            self.wake_watchers()

    @property
    def stopping(self) -> bool:
        """Whether nothing new may start.

        A stop from another thread sets the scope's reason at once, and its cancel lands later.
        So the phase alone would let a tool start in between.
        """
        return not PHASES[self.phase].starts_work or self.scope.reason is not None

    @property
    def has_own_budget(self) -> bool:
        """Whether it has limits of its own. An `AgentTool` is covered by those of its caller."""
        return self.parent is None or self.parent.settings is not self.settings

    # Winding down, for a deploy that lets the work under way finish.

    def wind_down(self, deadline: float) -> None:
        """Start nothing new, and be handed over once nothing is under way, or at `deadline`."""
        self._winds_down = True
        stop_at(self.scope, deadline, LEAVING)
        if not self.journal.row.turn:  # It only waits in a queue.
            self.scope.stop(LEAVING)

    @property
    def winding_down(self) -> bool:
        """Whether no further request or call may begin.

        A child winds down with its parent only if the parent's tool does nothing but run it. Any
        other tool is left to finish, because a handover would repeat that tool's own work.
        """
        call = self.parent_call
        return self._winds_down or (
            call is not None and call.is_only_a_nested_run and call.run.winding_down
        )

    def hand_over_wound_down(self) -> None:
        """Stop a run that has wound down.

        A child that follows its parent stops only its own call, because the parent's other calls
        may still be at work.
        """
        if self._winds_down or self.parent_call is None:
            self.scope.stop(LEAVING)
        else:
            self.parent_call.put_off(LEAVING)

    # The ways to end.

    def end_with(self, ending: Ending) -> None:
        """Say why the run ends, and cancel its tasks. The supervisor takes it from there."""
        if self.ending is not None or not PHASES[self.phase].ending_is_open:
            return
        self.ending = ending
        if (reason := rule_of(ending).tools_hear) is not None:
            self.scope.stop(reason)
        else:
            self.tasks.cancel_scope.cancel()

    def fail(self, error: Exception) -> None:
        """End the run as failed. An error that comes of a stop is only logged."""
        text = describe_error(error)
        if isinstance(error, TrioAgentError) and error.run_id is None:
            error.run_id = self.id
        if not self.stopping:
            self.end_with(Failed(text, error))
            if isinstance(error, RunIncompatible) and self._belongs_to_its_call:
                self.outermost.fail(error)  # Otherwise it would become that call's result.
        # Several branches of a `Parallel` may meet the same error, which is worth saying once.
        elif not (isinstance(self.ending, Failed) and self.ending.error == text):
            logger.warning("run %s raised while it was stopping: %s", self.id, text)

    @property
    def _belongs_to_its_call(self) -> bool:
        call = self.parent_call
        return (
            self.outermost is not self
            and call is not None
            and call.key == self.journal.row.parent_call_id
        )

    def stop_without_grace(self, reason: StopReason) -> None:
        """Stop a nested run whose parent's grace has run out."""
        self.grace = self.grace or trio.CancelScope(shield=True)
        self.grace.deadline = -math.inf
        self.scope.stop(reason)

    @property
    def outermost(self) -> "LiveRun":
        """The outermost run that waits for this one.

        If a child's store fails or its lease is lost, that run is stopped, and the whole tree
        stays resumable. Otherwise the parent's tool would go on with half an answer, and its
        result would get the child aborted for good.
        """
        call = self.parent_call
        return call.run.outermost if call is not None and call.outcome is None else self

    def _write_failed(self, error: Exception) -> None:
        if isinstance(error, Fenced):
            self.outermost.scope.stop(LeaseLost())
        elif self.outermost is not self:
            assert self.parent is not None
            self.parent.child_could_not_go_on(error, self.journal.keeper)
        self.scope.stop(LeaseLost())

    def child_could_not_go_on(self, error: Exception, keeper: LeaseKeeper) -> None:
        """Stop the tree, because a child's store has failed or this code cannot continue it.

        An outage of this run's own store counts as a failed write here too. So this run is handed
        over only after what its child has kept is stored, and it is not marked as failed.
        """
        if (
            keeper is self.journal.keeper
            and isinstance(error, StoreError)
            and not error._is_refusal
        ):
            self.journal.met_outage(error)
        else:
            self.outermost.fail(error)

    # The reason in force.

    @property
    def reason(self) -> StopReason | None:
        """The strongest reason that has reached the run. It can grow until the block exits."""
        return strongest(self.stop_scopes)

    def source_of(self, reason: StopReason) -> "LiveRun":
        """Return the outermost run that `reason` has reached."""
        parent = self.parent
        return parent.source_of(reason) if parent and parent.reason is reason else self

    def reason_to_store(self) -> StopReason | None:
        """Return `reason`, marked as inherited if it has come down from a run above."""
        reason = self.reason
        return inherited(reason) if reason and self.source_of(reason) is not self else reason

    @property
    def late_abort_is_due(self) -> bool:
        """Whether an Abort has reached the open block of a run at rest, and is not yet stored."""
        return (
            self.phase == "at_rest"
            and self.journal.failure is None
            and isinstance(reason := self.reason, Abort)
            and strength(reason) > strength(self.abort_heeded)
            and can_be_stopped(self.journal.row.status, reason)
        )

    # For whoever waits on the run.

    def has_stored_all(self) -> bool:
        """Return whether this process has nothing more to store for the run, as things stand."""
        return self.phase in ("at_rest", "exited") and not self.late_abort_is_due

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        """Wait for a condition that can only come true when `wake_watchers` is called."""
        while not condition():
            await self._phase_waiters.park()

    def wake_watchers(self) -> None:
        """Have those who wait for the run's end, and those who read its events, look again."""
        self._phase_waiters.unpark_all()
        self.journal.wake_readers()
