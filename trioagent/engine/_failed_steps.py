"""Ending for good a step that has failed, so that its workflow can go on without it.

The order is the same as for a failed call. First the failure is held back in the run's row, so that
a resume never takes the step again. Then the step's calls are stopped and sealed, and its effects
are undone. Last, its `AgentEnded` is stored with the error.
"""

from ..records._calls import CallPhase, CallRow
from ..records._events import AgentEnded, AgentStarted, EffectNotice, is_under
from ..records._lifecycle import last_word
from ..records._makers import is_within
from ..stopping._reasons import Abort
from ..transactions._effects import GiveUp
from ._attempt import attempts_in
from ._child_runs import abort_earlier_children
from ._inner_calls import end_guests
from ._live_run import LiveRun
from ._step import Step
from ._undoing import undo_and_describe, undoings_in


def begin_to_give_up(step: Step, error: str) -> None:
    """Queue that a step has failed, and stop all the work that is under way in it."""
    run, why = step.run, f"The step of {step.agent.name} has failed"
    run.journal.batch.held_back += (step.event(AgentEnded, path=step.key, error=error),)
    step.scope.stop(Abort(why))
    for attempt in attempts_in(run):
        if is_under(attempt.step.key, step.key):
            attempt.halt("INVOCATION_ABORTED", why)


async def give_up(workflow: Step, started: AgentStarted) -> AgentEnded:
    """Finish what `begin_to_give_up` has begun, here or under an earlier owner.

    If the step has failed before its start was stored, `started` is stored as that start.
    """
    run, journal, path = workflow.run, workflow.run.journal, started.path
    await workflow.stored()
    while _has_work_under(run, path):
        await journal.changed()
    await workflow.stored()
    held = journal.row.held(path)
    assert isinstance(held, AgentEnded)
    if path not in journal.history.steps:
        journal.add(started)
    journal.drop_replies(lambda branch: is_within(branch, workflow.branch))
    _seal_calls(workflow)
    note = ""
    if run.may_have_effects:
        verdict = GiveUp(path, also_done=True, is_whole_step=True)
        journal.batch.verdicts += (verdict,)
        note = await undo_and_describe(run, verdict)
        workflow.check_not_stopping()
    ended = AgentEnded(
        run_id=run.id, author=held.author, branch=held.branch, path=path, error=held.error
    )
    journal.add(ended)
    if note:
        text = f"[The step of {held.author} failed. What became of its effects, as data:] {note}"
        journal.add(workflow.event(EffectNotice, text=text))
    await workflow.stored()
    return ended


def _has_work_under(run: LiveRun, path: str) -> bool:
    steps = [each.step for each in attempts_in(run)] + [each.step for each in undoings_in(run)]
    return any(is_under(step.key, path) for step in steps)


def _seal_calls(workflow: Step) -> None:
    """Queue an end for each call that is still open in the workflow's branch.

    They all belong to the failed step, because a workflow takes one step at a time.
    """
    run, journal = workflow.run, workflow.run.journal
    end_guests(run, lambda branch: is_within(branch, workflow.branch))
    for branch, conversation in journal.history.conversations.items():
        if not is_within(branch, workflow.branch):
            continue
        # Results come before reports, because a report waits for the round that it interrupts.
        for call in reversed(conversation.unfinished_calls):
            phase: CallPhase = "open" if conversation.is_open(call.id) else "background"
            row = CallRow(journal.receipts[call.id], phase, conversation.speaker, branch)
            journal.add(last_word(journal.row, row))
            journal.put_call(row._replace(phase="closed"))
            abort_earlier_children(run, row.receipt)
