"""The step of a plain agent: ask the model, make its calls, and go round until it has answered.

Each move follows from the stored history alone, so a fresh step is just a resumed one that has no
events yet. A round takes two commits: the model's message with its receipts, and then the results.

A write, a model and a hook may all return without letting other tasks run. So every pass through a
loop, here and in the driver, has a checkpoint of its own. Otherwise no stop could land.
"""

from collections.abc import Sequence

import attrs
import trio

from ..agents._agent import Agent
from ..agents._output import Misfit
from ..records._conversation import Conversation
from ..records._errors import InvalidOutput
from ..records._events import Correction, ModelMessage
from ..records._parts import ToolCall
from ..records._stand_ins import shorten
from ._asking import ask
from ._attempt import attempts_in
from ._calls import (
    calls_to_make,
    halt_background_calls,
    make_calls,
    mark_confirmations,
    plan_stored_calls,
)
from ._inner_calls import end_guests_of_ended_calls
from ._step import Paused, Step
from ._toolbox import Toolbox
from ._undoing import resume_undoing, undoings_in

# How many characters of a refusal an error quotes.
_MOST_QUOTED = 2000


async def converse(step: Step, agent: Agent, *, may_leave_queued: bool) -> bool:
    """Go on until the agent has had its last word and none of its tools is live.

    With `may_leave_queued`, the answer can be left in the journal's queue, to be stored with the
    run's ending, which saves a commit. Return whether the answer was left there.
    """
    run, journal, conversation = step.run, step.run.journal, step.conversation
    toolbox = Toolbox(step.lineage)
    while True:
        calls: Sequence[ToolCall] = await _wait_for_a_move(step, conversation)
        if not calls and conversation.answered:
            if _check_answer(step, agent):
                return False
            continue
        step.check_may_begin_more()
        if agent._toolsets:
            toolbox = await toolbox.refreshed(step.run_context())
            step.check_not_stopping()
        if calls:  # They were left open by a stop, or their waits have ended.
            await make_calls(step, toolbox, calls, await plan_stored_calls(step, toolbox, calls))
            continue

        message = await ask(step, agent, toolbox)
        if as_written := message.calls:
            calls, plans = toolbox.plan_new(as_written)
            await mark_confirmations(step, calls, plans)
            journal.add(message if calls is as_written else _with_calls(message, calls))
            await make_calls(step, toolbox, calls, plans)
            continue

        # A steering message or a report that came during the request has yet to be answered.
        nothing_new = journal.idle and journal.row.last_seq == message.reply_to
        journal.add(message)
        more_to_do = attempts_in(run) or conversation.unfinished_calls or message.actions.transfer
        if may_leave_queued and nothing_new and not more_to_do:
            return True
        await trio.lowlevel.cancel_shielded_checkpoint()


def _with_calls(message: ModelMessage, calls: Sequence[ToolCall]) -> ModelMessage:
    """Return the message with `calls` in the places of its own."""
    new = iter(calls)
    parts = tuple(next(new) if isinstance(part, ToolCall) else part for part in message.parts)
    return attrs.evolve(message, parts=parts)


async def _wait_for_a_move(step: Step, conversation: Conversation) -> list[ToolCall]:
    """Wait until the agent can go on, and return the stored calls that it is to make now.

    If there are none, either the model is to be asked, or the agent has finished. Raise
    `Paused` if nothing can happen until a wait has ended.
    """
    run, journal = step.run, step.run.journal
    while True:
        live = attempts_in(run, step.branch)
        if live and any(attempt.settled for attempt in live):  # Its cleanups are still running.
            await journal.changed()
            continue
        for attempt in live:
            attempt.report()
        await step.stored()
        if journal.history.has_notes:
            end_guests_of_ended_calls(step)
            await step.stored()
        if conversation.background.halted and halt_background_calls(step):
            continue
        if may_have_effects := run.may_have_effects:
            resume_undoing(step)
        if (unfinished := conversation.unfinished_calls) and (calls := calls_to_make(step)):
            return calls
        if may_have_effects and any(each.step.branch == step.branch for each in undoings_in(run)):
            await journal.changed()
            continue
        if conversation.round is not None:  # Each call that is still open waits.
            raise Paused
        if not conversation.answered:
            return []
        # The agent has answered, but its background calls may still have news for it.
        if not (live := [attempt for attempt in live if attempt.key in run.work]):
            if not journal.history.questions.waiting.isdisjoint(c.id for c in unfinished):
                raise Paused
            return []
        if not any(attempt.has_updates for attempt in live):
            await journal.changed()


def _check_answer(step: Step, agent: Agent) -> bool:
    """Return whether the answer is of the agent's type. If it is not, tell the model why."""
    progress = step.conversation.progress
    if agent._output is None or progress.answer is None:
        return True
    try:
        agent._output.parse(progress.answer.text)
    except Misfit as misfit:
        is_cut = progress.answer.finish == "length"
        why = "it was cut off at the limit of max_tokens" if is_cut else misfit
        text = f"Your answer does not fit the schema: {why}. Give it again, as JSON alone."
        step.run.journal.add(step.event(Correction, text=text))
        if progress.answer.finish == "refusal":  # Another request would be paid for in vain.
            raise InvalidOutput(
                f"the model of {agent.name} declined to answer "
                f"({shorten(progress.answer.text, _MOST_QUOTED)!r}): reword the message, or resume "
                "the run to ask again"
            ) from None
        # After a hook's `end_turn` the model is not asked again, so this was its last try.
        actions = progress.actions
        ended_by_hook = actions.ends_turn and not (progress.ended_by or actions.transfer)
        if ended_by_hook or progress.corrections >= agent.output_retries:
            tries = "before a hook called end_turn()"
            tries = tries if ended_by_hook else f"in {progress.corrections + 1} tries"
            raise InvalidOutput(
                f"the answer of {agent.name} did not fit its output_type {tries} ({why}): "
                "resume the run to ask again"
            ) from None
        return False
    return True
