"""When a run may rest, once all of its steps have paused for their waits.

To rest is to be unwound by a cancel, and to go on later from the top. That happens from the inside
out, and at each level only when the cancel would cut off nothing that matters.

1. A call or a workflow rests when its code has only waits under way (`_activity.py`).
2. A step pauses when each of its open calls has rested, and a `Parallel` when each branch has.
3. A run rests when its root step has paused, and the conditions below are met.

If a wait ends before the run has rested, the run walks its steps again, and enters the holder of
that wait again.
"""

from ..records._questions import is_awaited
from ._live_run import LiveRun
from ._undoing import undoings_in


async def stay_until_it_may_rest(run: LiveRun, wakings: int) -> None:
    """Return once the run may rest, or once its count of `wakings` has grown.

    The caller must not `await` before it acts on that, or a wait could end unseen in between.
    """
    journal, questions = run.journal, run.journal.history.questions
    await run.waker.take_in_answers()
    while questions.wakings == wakings and not run.stopping:
        if not journal.idle:  # That write may be ending a wait.
            await journal.stored()
        elif run.is_making_effects or undoings_in(run):
            # A rest may cut a background call off, but not while that is in an effect.
            await journal.changed()
        elif not await _stayed_for_its_call(run):
            return
    run.is_idle = False


async def _stayed_for_its_call(run: LiveRun) -> bool:
    """Wait for a change if the run is nested, and its call is not ready to rest with it.

    If it rested alone, nobody could wake it until the call had rested too, because workers wake
    only root runs. Return whether it has waited.
    """
    call, waits = run.parent_call, run.journal.row.questions
    if call is None or not any(is_awaited(wait) or wait.deadline is not None for wait in waits):
        return False
    if not run.is_idle:
        run.is_idle = True
        call.run.journal.wake()  # Its siblings may be waiting for just that.
    if not call.is_busy:
        return False
    with run.waker.listening(call.run.journal.wake):
        await call.run.journal.changed()
    return True
