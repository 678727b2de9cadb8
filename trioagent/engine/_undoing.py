"""Ending a call that has effects, so that a tool is all or nothing.

A call that has failed does not get its error at once. The error is held back in the run's row, in
the transaction that makes the call's undos due. From then on its tool is never entered again. Once
each undo has had one try, the error is stored as the call's result, and says what came of them.

A call that has succeeded gets its result at once. Only its uncertain effects are undone, and those
of the nested runs that it has left unfinished. The model is not asked until they have been tried.
"""

from collections.abc import Collection

import attrs
import trio
from trio.lowlevel import enable_ki_protection

from ..records._calls import CallRow
from ..records._effects import describe_effects
from ..records._errors import StoreError
from ..records._events import AgentEnded, ToolReport, ToolResult
from ..transactions._effects import GiveUp, effects_of_maker
from ._live_run import LiveRun, Work
from ._step import Step


def end_call_with_effects(
    step: Step,
    row: CallRow,
    outcome: ToolResult | ToolReport,
    *,
    has_failed: bool,
    children: Collection[LiveRun] = (),
) -> None:
    """Queue the end of a call, with its row, and start the undos that this calls for."""
    journal, is_held_back = step.run.journal, has_failed or outcome.error_code is not None
    journal.batch.verdicts += (GiveUp(outcome.call_id, also_done=has_failed),)
    if is_held_back:
        journal.batch.held_back += (outcome,)
        journal.put_call(row)
    else:
        journal.add(outcome)
        journal.put_call(row._replace(phase="closed"))
    if not step.run.stopping:
        Undoing(step, outcome.call_id, outcome if is_held_back else None, list(children))


def resume_undoing(step: Step) -> None:
    """Go on with those calls of a step's branch that an earlier owner has left undoing."""
    for held in step.run.journal.row.held_back:
        if isinstance(held, AgentEnded) or held.branch != step.branch:
            continue
        if _key(held.call_id) not in step.run.work:
            Undoing(step, held.call_id, held, [])


def is_undoing(run: LiveRun, call_id: str) -> bool:
    """Return whether a call has ended, though it may not have its result yet."""
    return _key(call_id) in run.work or run.journal.row.held(call_id) is not None


def undoings_in(run: LiveRun) -> list["Undoing"]:
    return [work for work in run.work.values() if isinstance(work, Undoing)]


async def try_due_undos(run: LiveRun) -> None:
    """Give a first try to the due undos of a live run, and of those nested in it."""
    journal = run.journal
    try:
        effects = await run.undoer.try_undos(
            journal.keeper, run.id, "untried", deps=run.deps, tracer=run.tracer
        )
    except StoreError as error:
        journal.met_outage(error)
    else:
        # Only the rows that an undoer has touched are taken. The journal writes the others itself,
        # so its copies of them may be newer than this read.
        journal.effects.update((each.key, each) for each in effects if each.undo_tries)


async def _undo_once_stored(run: LiveRun) -> None:
    await run.journal.stored()
    if not run.stopping:
        await try_due_undos(run)


async def undo_and_describe(run: LiveRun, given_up: GiveUp) -> str:
    """Try the undos that a queued verdict makes due, and return what the model is to be told."""
    journal = run.journal
    await _undo_once_stored(run)
    try:
        if not run.stopping:
            effects = await journal.keeper.read(lambda tx: effects_of_maker(tx, run.id, given_up))
            if any(each.status == "undo_due" and each.undo_at is None for each in effects):
                # This runner lacks those undos. The verdict is stored again with the outcome, and
                # then leaves them to any worker that has them.
                journal.batch.verdicts += (given_up._replace(also_done=False),)
            return describe_effects(effects)
    except StoreError as error:
        journal.met_outage(error)
    return ""


class Undoing(Work[ToolResult | ToolReport]):
    """The task that tries the undos of one call that has ended. The constructor starts it."""

    def __init__(
        self,
        step: Step,
        call_id: str,
        held: ToolResult | ToolReport | None,
        children: list[LiveRun],
    ) -> None:
        super().__init__(step.run, _key(call_id), step.run.scope)
        self.step, self._call_id, self._held, self._children = step, call_id, held, children
        self.run.work[self.key] = self
        self.run.start_task(self._run, self.key)

    def abandon(self) -> None:
        self.unregister()

    @enable_ki_protection
    async def _run(self) -> None:
        run = self.run
        try:
            await self._wait_until_unwound()
            if self._held is None:  # Its result is stored, so there is nothing to tell the model.
                await _undo_once_stored(run)
                return
            note = await undo_and_describe(run, GiveUp(self._call_id, also_done=False))
            if not run.stopping:
                self._store_result(self._held, note)
                await run.journal.flush()
        except Exception as error:
            run.fail(error)
        finally:
            self.unregister()
            run.journal.wake()

    async def _wait_until_unwound(self) -> None:
        """Wait for the call's cleanups, and for its nested runs to make their own undos due."""
        run = self.run
        await run.journal.stored()
        while self._call_id in run.work:
            await run.journal.changed()
        with trio.move_on_after(run.settings.grace + run.journal.keeper.transaction_timeout):
            for child in self._children:
                await child.wait_until(child.has_stored_all)

    def _store_result(self, held: ToolResult | ToolReport, note: str) -> None:
        journal = self.run.journal
        told = f"{held.value}\n{note}" if note and held.error_code else held.value
        self.store_outcome(attrs.evolve(held, value=told))
        journal.put_call(
            CallRow(journal.receipts[held.call_id], "closed", held.author, held.branch)
        )


def _key(call_id: str) -> str:
    return f"undos of {call_id}"
