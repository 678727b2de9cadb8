"""The limits that a run's requests to models count against: its model calls, and its tokens."""

import logging

import trio

from ..records._errors import ModelCallLimit
from ..records._events import Usage
from ..records._limits import STEPS_A_MODEL_CALL
from ..stopping._reasons import OverBudget
from ._live_run import LiveRun
from ._step import Paused, Step

logger = logging.getLogger("trioagent")


async def reserve_model_call(step: Step) -> None:
    """Take one of the run's `max_model_calls`, or raise `ModelCallLimit` if none is left.

    Replies that are on their way count too. Otherwise every branch of a `Parallel` would take the
    same last call. A reservation lasts until its reply is stored, and a request that is sent again
    keeps the one that it has. If no reply ever comes, the run is ending anyway.

    A summary does not count as a model call. It still holds a reservation while it is made, so that
    no summary is paid for once the limit is reached.
    """
    run, journal, history = step.run, step.run.journal, step.run.journal.history
    if step.branch in journal.awaiting_reply:
        return
    while history.model_calls < run.settings.max_model_calls:
        if step.winding_down:  # A reservation that is never used would hold up other branches.
            raise Paused
        if history.model_calls + len(journal.awaiting_reply) < run.settings.max_model_calls:
            journal.awaiting_reply.add(step.branch)
            return
        await journal.changed()
    # Failing at once would cut off the calls of the last replies just as they start. The wait has
    # an end, because a tool may be waiting for something that this branch was to do.
    with trio.move_on_after(run.settings.grace):
        while history.has_calls_to_finish:
            await journal.changed()
    raise ModelCallLimit(
        f"run {run.id} has had {history.model_calls} model calls, which is its limit: "
        "raise max_model_calls and resume it, or abort it"
    )


def check_for_endless_loop(run: LiveRun, count: int, what: str) -> None:
    """Raise `ModelCallLimit` if a run has taken too many steps or replies that need no model."""
    if count >= STEPS_A_MODEL_CALL * run.settings.max_model_calls:
        raise ModelCallLimit(
            f"run {run.id} has taken {count:,} {what}, which is the limit for its "
            "max_model_calls: check whether a loop never ends"
        )


def spend_and_check_tokens(run: LiveRun, usage: Usage) -> None:
    """Count a reply that a guest got by itself, and check the limit, as no request follows."""
    spend_tokens(run, usage)
    check_tokens(run)


def check_tokens(run: LiveRun) -> None:
    """Stop this run, or one that it is nested in, if that has used up its `max_tokens`."""
    if run.parent is not None:
        check_tokens(run.parent)
    limit = run.settings.max_tokens
    if limit is not None and run.has_own_budget and run.tokens_spent >= limit:
        run.scope.stop(OverBudget(f"it has used {run.tokens_spent:,} of {limit:,} tokens"))


def spend_tokens(run: LiveRun, usage: Usage) -> None:
    """Count a reply's tokens for this run, and for each one that it is nested in."""
    run.tokens_spent += usage.tokens
    if run.settings.max_tokens is not None and run.has_own_budget and not run.warned_of_no_usage:
        run.warned_of_no_usage = usage.input_tokens is None and usage.output_tokens is None
        if run.warned_of_no_usage:
            logger.warning("a model has reported no usage, so max_tokens cannot count its reply")
    if run.parent is not None:
        spend_tokens(run.parent, usage)
