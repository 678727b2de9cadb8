"""Lands the faults of a schedule, each at its scheduler step, on the latest worker."""

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import attrs
import trio

from ... import (
    Abort,
    Detach,
    Handover,
    Question,
    Rollback,
    Run,
    RunConflict,
    Runner,
    RunNotFound,
    StopReason,
    StopScope,
    StoreError,
)
from ._answers import Answers
from ._facts import ROOT, Facts, Worker, current_worker, strength
from ._schedule import ARMED_KINDS, TROUBLES, Fault, Schedule
from ._store import ProcessStore
from ._timeline import show_tasks
from ._troubles import Troubles
from .checks._commits import new_process

T = TypeVar("T")

_REASONS = {"detach": Detach, "handover": Handover, "abort": Abort, "rollback": Rollback}
_HOW = {"scope": ", through a scope around it", "store": ", through the store"}
_HOW_OF_TROUBLES = {
    "writes": ", and the store can still be read",
    "taken": ", whose run is taken meanwhile",
    "aborted": ", whose run is taken meanwhile, and aborted",
    "store": ": only the store's clock steps forward",
    "back": ": the store's clock steps back",
}


@attrs.define(eq=False)
class WorkerControls:
    """A worker, and the handles by which a fault can disturb it."""

    worker: Worker
    # The question that it brings an answer to.
    question: Question | None
    # Whether it is there to wake the run or to try its undos, and not to start or resume it.
    recovers: bool
    # Two scopes lie around its runner, and `reading` lies around its loop over the events.
    scope: StopScope = attrs.Factory(StopScope)
    plain: trio.CancelScope = attrs.Factory(trio.CancelScope)
    reading: trio.CancelScope = attrs.Factory(trio.CancelScope)
    run: Run | None = None
    has_begun: bool = False
    # Set when the next worker may start, because this one has left or has lost its lease.
    released: trio.Event = attrs.Factory(trio.Event)
    # Set only when it has left.
    left: trio.Event = attrs.Factory(trio.Event)


class FaultInjector:
    """Counts the scheduler's steps, and lands each fault on the latest worker when it is due."""

    # The nursery of the workers. The faults that take time run in it too.
    nursery: trio.Nursery

    def __init__(
        self,
        schedule: Schedule,
        facts: Facts,
        started: Sequence[WorkerControls],
        troubles: Troubles,
        answers: Answers,
    ) -> None:
        self.facts = facts
        self.may_abort = any(
            fault.kind in ("abort", "rollback") or fault.via in ("message", "aborted")
            for fault in schedule.faults
        )
        # Whether a fault has landed after which a new message is to come.
        self.message_due = False
        self._sends_message = any(fault.via == "message" for fault in schedule.faults)
        self._started, self._troubles, self._answers = started, troubles, answers
        self._due = list(schedule.faults)
        self._next_step = self._due[0].step if self._due else -1
        self._landed: list[tuple[str, ProcessStore]] = []

    @property
    def landed(self) -> list[str]:
        """The kinds of the faults that landed. A `write` or an armed one must have struck."""
        kinds = [kind for kind, process in self._landed if kind != "write" or process.failed]
        return kinds + self.facts.struck

    def before_step(self) -> None:
        """Land the faults that are due at this scheduler step, and count the step."""
        self._troubles.check_woken_tools()
        if self.facts.tools_running:
            self.facts.tool_steps.append(self.facts.step)
        undos = self.facts.effect_rows.values()
        if self.facts.repairs_running or any(each.status == "undo_due" for each in undos):
            self.facts.repair_steps.append(self.facts.step)
        if (root := self.facts.rows.get(ROOT)) is not None and root.status == "stopping":
            self.facts.stopping_steps.append(self.facts.step)
        while self.facts.step == self._next_step:
            fault = self._due.pop(0)
            self._next_step = self.facts.step + self._due[0].step if self._due else -1
            if fault.delay:
                self._spawn(self._land_later, fault)
            else:
                self._land(fault)
        self._answers.before_step(self._spawn)
        self.facts.step += 1

    def finish(self) -> None:
        """Drop the faults that have not landed, and the message that is due."""
        self._next_step, self.message_due = -1, False

    def _spawn(self, function: Callable[[T], Awaitable[None]], arg: T) -> bool:
        with contextlib.suppress(RuntimeError):  # Every worker has left.
            self.nursery.start_soon(function, arg)
            return True
        return False

    async def _land_later(self, fault: Fault) -> None:
        await trio.sleep(fault.delay)
        if not self._started[-1].released.is_set():
            self._land(fault)

    def _land(self, fault: Fault) -> None:
        self.facts.is_disturbed = True
        self.facts.abort_faults += fault.kind == "abort" or fault.via == "aborted"
        self.message_due |= fault.via == "message"
        if fault.kind in ARMED_KINDS:
            self.facts.note(f"** {fault.kind} is armed")
            self.facts.armed.append(fault)
            return
        controls, kind = self._started[-1], fault.kind
        worker, process = controls.worker, controls.worker.process
        self._landed.append((kind, process))
        if self.facts.verbose:
            how = (_HOW_OF_TROUBLES if kind in TROUBLES else _HOW).get(fault.via, "")
            self.facts.note(f"** {kind} lands on worker {process.number}{how}")
            show_tasks(self.facts)
        if kind in TROUBLES:
            self._land_trouble(fault, controls)
            return
        worker.asked_at = min(worker.asked_at, self.facts.clock())
        if kind == "write":
            process.fail_next_write = True
        elif kind == "lease":
            if process.unstalled is None:
                process.unstalled = trio.Event()
            controls.released.set()
        elif kind == "leave":
            controls.reading.cancel()
        elif kind in ("crash", "cancel"):
            process.crashed |= kind == "crash"
            # The runner chooses what a plain cancel stands for, so only the weakest reason is sure.
            self._note_stop(controls, Handover())
            controls.plain.cancel()
        elif fault.via == "store":
            self._spawn(self._stop_through_store, _REASONS[kind](f"fault {len(self._landed)}"))
        else:
            self._note_stop(controls, reason := _REASONS[kind](f"fault {len(self._landed)}"))
            (controls.run if fault.via != "scope" and controls.run else controls.scope).stop(reason)

    def _land_trouble(self, fault: Fault, controls: WorkerControls) -> None:
        troubles = self._troubles
        if fault.kind == "outage":
            troubles.begin_outage(serves_reads=fault.via == "writes")
            self._spawn(troubles.vie_through_outage, troubles.new_rival())
        elif fault.kind == "clock":
            only_the_stores = fault.via in ("store", "back")
            troubles.step_clock(back=fault.via == "back", only_the_stores=only_the_stores)
            self._spawn(troubles.vie_after_step, controls.worker.process)
        elif troubles.freeze(controls.worker, take_its_run=fault.via in ("taken", "aborted")):
            if fault.via == "aborted":
                self._spawn(self._abort_and_release, controls)
            else:
                controls.released.set()

    async def _abort_and_release(self, controls: WorkerControls) -> None:
        await self._stop_through_store(Abort(f"fault {len(self._landed)}"))
        controls.released.set()

    def _note_stop(self, controls: WorkerControls, reason: StopReason) -> None:
        if strength(reason) > strength(controls.worker.reason):
            controls.worker.reason = reason
        if isinstance(reason, Abort) and controls.run is not None:
            self.facts.aborts.append((controls.worker, reason, self.facts.step))

    async def _stop_through_store(self, reason: StopReason) -> None:
        """Stop the run from another process, which has none of its code."""

        async def poll() -> None:
            # Until this poll, the owner learns of the stop only from its own next write.
            await trio.sleep(self.facts.poll_seconds)
            self.facts.poll()

        stopper = new_process(self.facts)
        current_worker.set(Worker(stopper))  # Every runner can try the undo of a built-in effect.
        stopper._poll_interval = 0.01 if self.facts.slack else 1.0
        async with (
            Runner(None, store=stopper) as runner,
            trio.open_nursery() as nursery,
        ):
            nursery.start_soon(poll)
            # A Rollback conflicts if a new message has begun the session's next run meanwhile.
            try:
                with contextlib.suppress(RunNotFound, *[RunConflict] * self._sends_message):
                    is_rollback = isinstance(reason, Rollback)
                    await runner.stop(ROOT, reason, effects="undo" if is_rollback else None)
            except StoreError:
                if not stopper.failed:
                    raise
            nursery.cancel_scope.cancel()
