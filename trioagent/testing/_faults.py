"""Landing the faults of a schedule, each at its step, on the worker whose turn it is."""

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import attrs
import trio

from .. import (
    Abort,
    Detach,
    Handover,
    Question,
    Rollback,
    Run,
    Runner,
    RunNotFound,
    StopReason,
    StopScope,
)
from ._commits import new_process
from ._disk import Process
from ._facts import ROOT, Facts, Worker, rank
from ._scenario import Fault, Schedule
from ._telling import show_tasks

T = TypeVar("T")

_REASONS = {"detach": Detach, "handover": Handover, "abort": Abort, "rollback": Rollback}
_HOW = {"scope": ", through a scope around it", "store": ", through the store"}


@attrs.define(eq=False)
class Turn:
    """A worker's turn, and the handles by which it can be disturbed."""

    worker: Worker
    # The one that it brings an answer to.
    question: Question | None
    scope: StopScope = attrs.Factory(StopScope)
    plain: trio.CancelScope = attrs.Factory(trio.CancelScope)
    reading: trio.CancelScope = attrs.Factory(trio.CancelScope)
    run: Run | None = None
    # Set when it has left, or has lost its lease and so holds nobody up.
    out_of_the_way: trio.Event = attrs.Factory(trio.Event)


class Faults:
    # The workers' own, for the faults that take time.
    nursery: trio.Nursery

    def __init__(self, schedule: Schedule, facts: Facts, turns: Sequence[Turn]) -> None:
        self.facts = facts
        self.may_abort = any(fault.kind in ("abort", "rollback") for fault in schedule.faults)
        self._turns = turns
        self._due = list(schedule.faults)
        self._next_step = self._due[0].step if self._due else -1
        self._landed: list[tuple[str, Process]] = []

    @property
    def landed(self) -> list[str]:
        """The kinds of the faults that landed. A `write` does only if a write followed it."""
        return [kind for kind, process in self._landed if kind != "write" or process.failed]

    def before_step(self) -> None:
        if self.facts.tools_running:
            self.facts.tool_steps.append(self.facts.step)
        while self.facts.step == self._next_step:
            fault = self._due.pop(0)
            self._next_step = self.facts.step + self._due[0].step if self._due else -1
            if fault.delay:
                self._spawn(self._land_later, fault)
            else:
                self._land(fault)
        self.facts.step += 1

    def _spawn(self, function: Callable[[T], Awaitable[None]], arg: T) -> None:
        with contextlib.suppress(RuntimeError):  # Every worker has left.
            self.nursery.start_soon(function, arg)

    async def _land_later(self, fault: Fault) -> None:
        await trio.sleep(fault.delay)
        if not self._turns[-1].out_of_the_way.is_set():
            self._land(fault)

    def _land(self, fault: Fault) -> None:
        turn, kind = self._turns[-1], fault.kind
        worker, process = turn.worker, turn.worker.process
        self._landed.append((kind, process))
        if self.facts.verbose:
            self.facts.note(f"** {kind} lands on worker {process.number}{_HOW.get(fault.via, '')}")
            show_tasks(self.facts)
        worker.asked_at = min(worker.asked_at, self.facts.clock())
        if kind == "write":
            process.fail_next_write = True
        elif kind == "lease":
            if process.thawed is None:
                process.thawed = trio.Event()
            turn.out_of_the_way.set()
        elif kind == "leave":
            turn.reading.cancel()
        elif kind in ("crash", "cancel"):
            process.crashed |= kind == "crash"
            # Which reason a plain cancel stands for is the runner's business.
            self._tell(turn, Handover())
            turn.plain.cancel()
        elif fault.via == "store":
            self._spawn(self._stop_from_afar, _REASONS[kind](f"fault {len(self._landed)}"))
        else:
            self._tell(turn, reason := _REASONS[kind](f"fault {len(self._landed)}"))
            (turn.run if fault.via == "run" and turn.run else turn.scope).stop(reason)

    def _tell(self, turn: Turn, reason: StopReason) -> None:
        if rank(reason) > rank(turn.worker.reason):
            turn.worker.reason = reason
        if isinstance(reason, Abort) and turn.run is not None:
            self.facts.aborts.append((turn.worker, reason, self.facts.step))

    async def _stop_from_afar(self, reason: StopReason) -> None:
        async def poll() -> None:
            # Until then, the owner learns of the stop only from its own next write.
            await trio.sleep(0.01 if self.facts.slack else 0.1)
            for process in self.facts.processes if ROOT in self.facts.rows else ():
                process.hear_of(self.facts.rows[ROOT])

        asker = new_process(self.facts)
        asker._poll_interval = 0.01 if self.facts.slack else 1.0
        async with (
            Runner(None, store=asker) as runner,
            trio.open_nursery() as nursery,
        ):
            nursery.start_soon(poll)
            with contextlib.suppress(RunNotFound):
                await runner.stop(ROOT, reason)
            nursery.cancel_scope.cancel()
