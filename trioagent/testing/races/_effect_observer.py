"""Notes each entry into an effect, a check or an undo, and each wait and point of no return.

Like `_observer`, it adds no checkpoint. It is also where the faults strike that make a check or an
undo fail, and it stands between each `FakeService` and its callers.
"""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

import trio

from ... import NOT_DONE, Decline, EffectContext, Expired
from .._service import NETWORK_FAULTS, network, planned
from ._facts import EffectEntry, Facts, ToolEntry, as_json, current_worker
from .checks._effects import check_effect_entry, check_undo_entry
from .checks._undos import effects_before


class EffectObserver:
    """The part of the runtime's probe that is about effects and waits, and the play's `Network`."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        # By call and key: when a tool first began a sleep.
        self._sleeps: dict[tuple[str, str], float] = {}
        # The points of no return, by call and by key or else number: those that have been passed,
        # and the effects that were surely done when a tool first came to each.
        self._points_passed: set[tuple[str, str | int]] = set()
        self._done_before: dict[tuple[str, str | int], set[str]] = {}
        network.set(self)

    # The network.

    def now(self) -> float:
        return trio.current_time() + self._facts.frozen_seconds

    def next_fault(self) -> str | None:
        return self._facts.strike(*NETWORK_FAULTS)

    def note(self, text: str) -> None:
        if self._facts.verbose:
            self._facts.note(text)

    # An effect's three functions.

    def effect(self, effect: Any, role: str, ctx: EffectContext, call: Any) -> Callable[[], Any]:
        facts, worker, task = self._facts, current_worker.get(), trio.lowlevel.current_task()
        # Trio has no public way to ask from a thread or another loop whether a task is cancelled.
        status: Any = task._cancel_status

        def is_cancelled() -> bool:
            return bool(status.effectively_cancelled)

        def watched() -> Any:
            entry = EffectEntry(
                worker, effect, role, ctx.key, ctx.run_id, facts.clock(), task, is_cancelled
            )
            self._enter(entry, ctx, call)
            try:
                if role != "effect" and facts.strike(f"fail_{role}"):
                    raise planned(ConnectionError(f"the race kit failed this {role}"))
                entry.got_none = role == "undo" and call.args[1] is None
                value = call()
            except BaseException as error:
                self._raised(entry, error)
                raise
            return finish(entry, value) if inspect.isawaitable(value) else self._gave(entry, value)

        async def finish(entry: EffectEntry, work: Awaitable[Any]) -> Any:
            try:
                value = await work
            except BaseException as error:
                self._raised(entry, error)
                raise
            return self._gave(entry, value)

        return watched

    def _enter(self, entry: EffectEntry, ctx: EffectContext, call: Any) -> None:
        facts = self._facts
        self.note(f"{entry} is entered" + f", attempt {ctx.attempt}" * (entry.role != "check"))
        if entry.role != "check" and not entry.worker.process.impaired:
            found = (
                check_effect_entry(facts, entry)
                if entry.role == "effect"
                else check_undo_entry(facts, entry, call.args[1])
            )
            facts.all_broken(entry.run_id, found)
        facts.effects[entry.key].append(entry)
        facts.repairs_running += entry.role != "effect"

    def _gave(self, entry: EffectEntry, value: Any) -> Any:
        entry.value = as_json(value)
        # After a cancel, the runtime may have stopped waiting for it.
        entry.is_in_time = not entry.was_left_behind() or (
            self._facts.clock() + self._facts.slack < entry.began + self._facts.grace
        )
        self._end(entry, "found nothing" if value is NOT_DONE else "returned")
        return value

    def _raised(self, entry: EffectEntry, error: BaseException) -> None:
        if not isinstance(error, Exception):
            self._end(entry, "cancelled")
        else:
            self._end(entry, "timed out" if isinstance(error, TimeoutError) else "raised")

    def _end(self, entry: EffectEntry, how: str) -> None:
        entry.ended, entry.end = self._facts.clock(), how
        self._facts.repairs_running -= entry.role != "effect"
        self.note(f"{entry} {'is ' * (how == 'cancelled')}{how}")

    # What a tool does through its context.

    async def sleep(
        self, entry: ToolEntry, call_id: str, key: str, seconds: float, work: Awaitable[None]
    ) -> None:
        facts = self._facts
        began = self._sleeps.setdefault((call_id, key), facts.clock())
        await work
        slept = facts.clock() - began
        if slept + facts.slack + 1e-6 < seconds and not facts.clock_steps:
            text = f"{entry.tool} woke after {slept:g} s of a sleep of {seconds:g} s"
            facts.broken(13, entry.run_id, text)

    async def ask(self, entry: ToolEntry, call_id: str, details: Any, work: Awaitable[Any]) -> Any:
        try:
            value = await work
        except Expired:
            self._check_end(entry, call_id, details, "time is up", None)
            raise
        self._check_end(entry, call_id, details, "answered", value)
        return value

    def _check_end(
        self, entry: ToolEntry, call_id: str, details: Any, end: str, value: Any
    ) -> None:
        """Check that a tool hears of the one end that its question has had."""
        facts = self._facts
        for key, wait in facts.waits.items():
            asked = as_json(getattr(wait.began, "details", NotImplemented))
            if wait.began.call_id == call_id and as_json(details) in (None, asked):
                given = facts.answers_given.get(key, value)
                is_same = value == given if isinstance(given, Decline) else _alike(value, given)
                if wait.end == end and (is_same or end != "answered"):
                    return
        if entry.run_id in facts.rows:
            heard = f"the answer {value!r:.50}" if end == "answered" else "Expired"
            facts.broken(13, entry.run_id, f"{entry.tool} got {heard}, and no question ended so")

    async def keep_effects(
        self, entry: ToolEntry, call_id: str, key: str, work: Awaitable[None]
    ) -> None:
        facts = self._facts
        entry.points_reached += not key
        point = call_id, key or entry.points_reached
        # A tool that runs again passes this point with the effects from beyond it already stored.
        if point in self._points_passed:
            await work
            return
        # An effect of the tool's other tasks may be stored as done, and not yet have returned.
        task = trio.lowlevel.current_task() if trio.lowlevel.in_trio_task() else None
        done = {
            row.key
            for row in effects_before(facts, call_id)
            if row.status == "done"
            and (row.maker != call_id or any(e.caller is task for e in facts.effects[row.key]))
        }
        # An earlier attempt may have stored the point, and have been cut off before it returned.
        # Without a key, that may also have been another task's point.
        first = self._done_before.setdefault(point, done)
        done = first if key else first & done
        try:
            await work
        finally:
            facts.maybe_kept.update(row.key for row in effects_before(facts, call_id))
        facts.surely_kept |= done
        self._points_passed.add(point)


def _alike(value: Any, given: Any) -> bool:
    return as_json(given) in (None, as_json(value))
