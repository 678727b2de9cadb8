"""This module decides when a workflow continues as new, to stay within the limits of a history.

Continuing as new costs nothing between two pieces of work, so it is done as soon as Temporal
suggests it. While an activity is at work it hands the run over, so it is put off until the history
is nearly full.
"""

from collections.abc import Callable

from temporalio import workflow

# By default, Temporal refuses the signal after 10,000 and the update after 2,000, and ends a
# workflow at 51,200 events or 50 MiB. The rest is room for what arrives before the workflow closes.
_MAX_EVENTS = 8000
_MAX_UPDATES = 1500
_MAX_SIZE = 20 * 1024 * 1024


class History:
    """The history of one execution, as far as its workflow can see it."""

    def __init__(self) -> None:
        self.updates = 0

    def is_full(self) -> bool:
        info = workflow.info()
        return (
            info.get_current_history_length() >= _MAX_EVENTS
            or info.get_current_history_size() >= _MAX_SIZE
            or self.updates >= _MAX_UPDATES
        )

    def is_long(self) -> bool:
        info = workflow.info()
        # Temporal drops the cron schedule of a workflow that continues as new.
        return self.is_full() or (info.is_continue_as_new_suggested() and not info.cron_schedule)


def may_continue() -> bool:
    """Return False where a history is replayed that went on from here without continuing as new.

    Temporal remembers its answer for each patch id. With a single id, a workflow that was already
    long before its workers were upgraded would never continue.
    """
    return workflow.patched(f"continue-at-{workflow.info().get_current_history_length()}")


async def wait_until(done: Callable[[], bool], *, unless: Callable[[], bool]) -> bool:
    """Return True once `done`, or False once the history has grown and `unless` is true."""
    length = workflow.info().get_current_history_length
    while True:
        before = length()
        await workflow.wait_condition(lambda: done() or (unless() and length() > before))  # noqa: B023
        if done():
            return True
        if may_continue():
            return False
