"""What a tool or a workflow does through its context: effects, waits, and the point of no return.

A `Maker` lasts for one pass through the user's code. It holds no progress, because each effect and
wait has a key that is the same in every pass, and finds under that key what is stored of it.

A long wait does not keep its task. Once the code has nothing else under way (`_activity.py`), it is
unwound by a cancel, and runs again from its top when one of its waits has ended.

Each pass must go the same way as the one before, even if the code races its waits or gives up on
an effect. So a wait or an effect that the code has cancelled itself is stored as withdrawn. In a
later pass it blocks until the code cancels it again, and does not return an outcome that came too
late the first time.
"""

import collections
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import trio
from trio.lowlevel import enable_ki_protection

from ..records._effects import EffectRow, derive_key
from ..records._errors import EffectFailed, EffectUncertain, Expired, RunIncompatible
from ..records._events import Question, Sleep, Wait, Withdrawn
from ..records._lifecycle import PHASES
from ..records._limits import MAX_EFFECTS_PER_CALL
from ..records._parts import ToolCall
from ..records._questions import Decline, EndedWait
from ..records._values import copy_json, dumps
from ..tools._effect import Effect
from ..transactions._effects import EffectWrite, Keep, NestedWork
from ._activity import Activity
from ._effect_calls import inside_effect
from ._effects import EffectWork
from ._live_run import Work
from ._step import Step, leave_by_the_stop

logger = logging.getLogger("trioagent")

# Resting and waking take a few writes and another pass, so a sleep this short keeps its task.
_LONGEST_SLEEP_IN_PLACE = 5.0
# For how long a withdrawn wait or effect waits to be cancelled again, if no deadline is around it.
_SECONDS_TO_CANCEL_AGAIN = 60.0

_SAME = ". Code that runs again must give the same values, so get a time or an id from an effect"


class Maker(ABC):
    """The effects and waits of one attempt at a call, or of one pass through a workflow."""

    def __init__(self, work: Work[Any], step: Step, call: ToolCall | None) -> None:
        self._work, self._step, self._call = work, step, call
        self._run, self._name = step.run, call.name if call else step.agent.name
        self._used_keys: set[str] = set()
        self._running: dict[str, EffectWork] = {}
        # The keys of the effects whose results its code has been given.
        self._done: list[str] = []
        # The keys of those that it has entered, and that may turn out to be uncertain.
        self.in_doubt: set[str] = set()
        self.activity = Activity(work, self._rest_if_idle, self._something_ended)
        # The waits that its code was in when it was told to rest.
        self.rests_on: tuple[str, ...] = ()
        # The keys of the effects and waits that its code has cancelled, until that is queued.
        self._cancelled: list[str] = []
        self._points_by_label = collections.Counter[str]()
        self._is_closed = False

    # What differs between a call and a workflow.

    @abstractmethod
    def _rest_if_idle(self) -> None:
        """Unwind the code, if all that it has under way is waiting."""

    @abstractmethod
    def rest_on(self, waits: tuple[str, ...]) -> None:
        """Unwind the code now, until one of these waits has ended."""

    @abstractmethod
    def _check_may_wait(self) -> None:
        """Raise if the code could not be run again after a rest."""

    @abstractmethod
    def _drop_outcome(self) -> None:
        """Make sure that nothing which the code goes on to return is stored."""

    @abstractmethod
    def _nested_so_far(self) -> NestedWork:
        """Return the runs and the steps that this pass has come to."""

    @abstractmethod
    def _something_ended(self) -> None:
        """Take note that something which kept the code from resting has ended."""

    # What its owner and its context ask.

    @property
    def may_store(self) -> bool:
        """Whether what its code has done can still be stored. Code may outlast its grace."""
        return not self._is_closed and PHASES[self._run.phase].ending_is_open

    def wait_for_code(self) -> Callable[[], None]:
        return self.activity.wait_for_code()

    def close(self) -> None:
        """Store nothing more, even if the code has left an effect running or keeps its context."""
        self._is_closed = True
        for effect in list(self._running.values()):
            effect.abandon()

    # Effects.

    @enable_ki_protection
    async def make_effect(
        self, effect: Effect[..., Any], label: str, args: Mapping[str, Any]
    ) -> Any:
        what = f"the effect {effect.name}"
        self._check_usable(what)
        self._check_known(effect)
        key = self._new_key("effect", effect.name, label, what, f"{effect.name}.keyed(label)")
        row = self._run.journal.effects.get(key) or self._new_row(effect, key, label, args)
        try:
            if not row.attempts:  # It was stored, and taken back before it was entered.
                row = row._replace(args=args)
            elif not effect._signature.are_same_args(row.args, args):
                raise TypeError(
                    f"its arguments were {_short(row.args)}, and are now {_short(args)}"
                )
        except TypeError as error:
            await self._fail_as_incompatible(f"has made {what} in another way ({error})", _SAME)
        is_withdrawn = key in self._run.journal.history.questions.withdrawn
        if is_withdrawn:
            await self._cancel_again(row)
        if row.status == "running" and not (is_withdrawn and row.attempts):
            row = row._replace(has_undo=row.has_undo or effect._undo is not None)
            row = await self._finish(EffectWork(self._work, effect, row))
        if row.status == "failed":
            text = f"{what} did not happen: {row.error}"
            raise EffectFailed(text, run_id=row.run_id, error_type=row.error_type)
        if row.status != "done":
            self.in_doubt.add(key)
            text = f"{what} gave no result, and may have happened: {row.error or 'it was cut off'}"
            raise EffectUncertain(text, run_id=row.run_id, error_type=row.error_type)
        self._done.append(key)
        try:
            return effect._signature.from_stored_result(row.result, row.media_at)
        except TypeError as error:
            await self._fail_as_incompatible(f"holds a result that no longer fits ({error})")

    async def _finish(self, effect: EffectWork) -> EffectRow:
        self.store_withdrawals()
        for run in self._run.with_ancestors():
            run.has_begun_effects = True
        self._running[effect.key] = effect
        self.in_doubt.add(effect.key)
        try:
            with self.activity.staying_awake():
                row = await effect.finish()
        except trio.Cancelled:
            self._cancelled.append(effect.key)
            raise
        finally:
            del self._running[effect.key]
        # It may have been cancelled, and have ended within its grace all the same.
        if trio.current_effective_deadline() == -math.inf:
            self._cancelled.append(effect.key)
        self.in_doubt.discard(effect.key)
        return row

    def _new_row(
        self, effect: Effect[..., Any], key: str, label: str, args: Mapping[str, Any]
    ) -> EffectRow:
        in_workflow = self._call is None
        row = EffectRow(self._run.id, key, effect.name, self._work.key, args, label, in_workflow)
        return row._replace(is_note=True) if effect._is_note(None) else row

    def _check_known(self, effect: Effect[..., Any]) -> None:
        """Refuse an effect that no worker could check or undo after this process has gone."""
        runs = list(self._run.with_ancestors())
        stores = {run.journal.keeper.store for run in runs}
        known = runs[-1].settings.known_effects.get(effect.name)
        if known is None:
            problem = "is unknown to the runner of the root run: add it to Runner(effects=[...])"
        elif known is not effect:
            problem = "has the name of another that the runner knows: give it its own, and list it"
        elif effect._undo is not None and len(stores) > 1:
            problem = (
                "has an undo, and its run is not in the store of the root run, where an Abort "
                "would look for it: give the nested runner no store of its own"
            )
        else:
            return
        logger.error("the effect %s %s", effect.name, problem)
        raise RuntimeError(f"the effect {effect.name} was not entered, because it {problem}")

    @enable_ki_protection
    async def keep_effects(self, label: str) -> None:
        what = "ctx.keep_effects"
        self._check_usable(what)
        with self.activity.staying_awake():  # A wait beside this must not unwind the code halfway.
            await trio.lowlevel.checkpoint()
            if self._work.stopping:  # A stop that came before this point still undoes them.
                await leave_by_the_stop(self._work)
            if label:
                self._new_key("point", "keep", label, what, f"{what}(key=label)")
            self.store_withdrawals()
            self._points_by_label[label] += 1
            number, done = self._points_by_label[label], tuple(self._done)
            verdict = Keep(self._work.key, label, number, done, self._nested_so_far())
            self._run.journal.batch.verdicts += (verdict,)
            if not await self._run.journal.committed():
                await leave_by_the_stop(self._work)

    # These are for MCP's tools. Only the result of their effect shows whether it began a task.

    def labels_of(self, effect: Effect[..., Any]) -> list[str]:
        """Return the labels under which this call is stored to have entered an effect."""
        return [row.label for row in self._rows_of(effect)]

    def keep_one(self, effect: Effect[..., Any], label: str) -> None:
        """Queue that nothing is to undo an effect that is done."""
        for row in self._rows_of(effect):
            if row.label == label and row.status == "done" and self.may_store:
                self._run.journal.batch.effects += (EffectWrite(row._replace(kept=True)),)

    def _rows_of(self, effect: Effect[..., Any]) -> list[EffectRow]:
        rows, own = self._run.journal.effects.values(), (self._work.key, effect.name)
        return [row for row in rows if (row.maker, row.name) == own and row.attempts]

    # Waits.

    @enable_ki_protection
    async def sleep(self, seconds: float, label: str) -> None:
        key = self._new_wait("sleep", label)
        sleep = self._step.event(Sleep, call_id=self._work.key, id=key, timeout=seconds)
        stored = self._stored_wait(key) or sleep
        await self._wait(sleep, is_short=(stored.timeout or 0) <= _LONGEST_SLEEP_IN_PLACE)

    @enable_ki_protection
    async def ask(self, details: Any, in_full: Any, seconds: float | None, label: str) -> Any:
        """Ask about `details`, and return the answer.

        `in_full` is the same value with every field of each dataclass. A stored question may have
        either form.
        """
        key = self._new_wait("ask", label)
        stored = self._stored_wait(key)
        if isinstance(stored, Question) and stored.details not in (details, in_full):
            # Otherwise a yes to one thing would count for another.
            was, now = _short(stored.details), _short(details)
            await self._fail_as_incompatible(
                f"asked about {was} where this code asks about {now}", _SAME
            )
        question = self._step.event(
            Question,
            call_id=self._work.key,
            id=key,
            tool=self._name,
            args=self._call.args if self._call else {},
            kind="input",
            details=details,
            timeout=seconds,
        )
        wait, answer, _ = await self._wait(question, is_short=False)
        if answer is None:
            text = f"the question of {self._name} got no answer within {wait.timeout:g} s"
            raise Expired(text, run_id=self._run.id)
        return copy_json(answer.value) if answer.declined is None else Decline(answer.declined)

    def _new_wait(self, kind: str, label: str) -> str:
        what = f"ctx.{kind}"
        self._check_usable(what)
        self._check_may_wait()
        return self._new_key("wait", kind, label, what, f"{what}(..., key=label)")

    def _stored_wait(self, key: str) -> Wait | None:
        questions = self._run.journal.history.questions
        return ended.wait if (ended := questions.ended.get(key)) else questions.open.get(key)

    async def _wait(self, wait: Wait, *, is_short: bool) -> EndedWait:
        journal, questions = self._run.journal, self._run.journal.history.questions
        if wait.id in questions.withdrawn:
            await self._wait_for_the_same_cancel()
        if self._work.stopping:
            await leave_by_the_stop(self._work)
        try:
            with self.activity.in_wait(wait.id, is_short=is_short) as turn:
                if self._stored_wait(wait.id) is None:
                    self.store_withdrawals()
                    journal.add(wait)
                    await journal.flush()
                await turn.wait()
                await trio.lowlevel.checkpoint_if_cancelled()
        except trio.Cancelled:
            self._cancelled.append(wait.id)
            raise
        if wait.id not in questions.ended:
            await leave_by_the_stop(self._work)
        return questions.ended[wait.id]

    # What the code cancels itself.

    def store_withdrawals(self) -> None:
        """Queue what the code has cancelled, now that it goes on to something else that is stored.

        It is not queued at once, because the cancel may have come of a stop, or of an error that
        fails the run. In that case the next pass has to take those effects and waits up again.
        """
        while self._cancelled and not self._work.stopping:
            key = self._cancelled.pop(0)
            self._run.journal.add(self._step.event(Withdrawn, call_id=self._work.key, id=key))

    async def _cancel_again(self, effect: EffectRow) -> None:
        """Wait until the code cancels a withdrawn effect again.

        An effect that is done had returned despite the first cancel, so it does so this time too.
        """
        if effect.status != "done":
            self.in_doubt.add(effect.key)
        try:
            await self._wait_for_the_same_cancel()
        except trio.Cancelled:
            if effect.status != "done" or self._work.stopping:
                raise

    async def _wait_for_the_same_cancel(self) -> None:
        """Block until the code cancels what it withdrew before. Return if it no longer does."""
        has_deadline = self.activity.has_own_deadline
        with self.activity.staying_awake():
            await trio.sleep(math.inf if has_deadline else _SECONDS_TO_CANCEL_AGAIN)

    # The checks.

    def _check_usable(self, what: str) -> None:
        if (outer := inside_effect.get()) is not None:
            raise RuntimeError(
                f"{what} was awaited inside the effect {outer}, which is one step and cannot be "
                "resumed halfway: await both from the tool"
            )
        if self._is_closed:
            raise RuntimeError(f"{what} was awaited after {self._name} had ended: await it before")

    def _new_key(self, kind: str, name: str, label: str, what: str, remedy: str) -> str:
        row = self._run.journal.row
        # A run's id can be used again once it has been deleted, and its keys must not be.
        key = derive_key(kind, row.id, row.created_at, self._work.key, name, label)
        if key in self._used_keys:
            under = f" under the label {label!r}" if label else ""
            raise RuntimeError(
                f"{self._name} has used {what} twice{under}, and a resume could not tell the two "
                f"apart: give each a label of its own, with {remedy}"
            )
        if len(self._used_keys) >= MAX_EFFECTS_PER_CALL:
            raise RuntimeError(
                f"{self._name} has made {MAX_EFFECTS_PER_CALL:,} effects and waits, which is the "
                "limit for one call (each keep_effects that has a key is counted too): have each "
                "effect do more, or spread them over several calls"
            )
        self._used_keys.add(key)
        return key

    async def _fail_as_incompatible(self, what: str, note: str = "") -> NoReturn:
        """Fail the run by a cancel, so that no `except` can go on, and nothing is undone."""
        self._drop_outcome()
        self._run.fail(RunIncompatible(f"{self._step.incompatible(what)}{note}"))
        await leave_by_the_stop(self._work)


def _short(value: Any) -> str:
    return f"{dumps(value):.200}"
