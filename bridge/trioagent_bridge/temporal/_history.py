"""This module decides when a workflow continues as new, to stay within the limits of a history.

While no activity is at work, continuing as new costs nothing, so it is done as soon as Temporal
suggests it. While one is at work, continuing hands the run over and cuts off its calls. So it is
then put off until the history is nearly full.
"""

from collections.abc import Callable

from temporalio import workflow

# By default, Temporal takes 10,000 signals and 2,000 updates, and ends a workflow at 51,200 events
# or 50 MiB. These limits are lower, to leave room for what arrives before the workflow closes.
_MAX_EVENTS = 8000
_MAX_UPDATES = 1500
_MAX_SIZE = 20 * 1024 * 1024


class History:
    """The history of one execution, as far as its workflow can see it."""

    def __init__(self) -> None:
        self.updates = 0

    def is_full(self) -> bool:
        """Return whether the workflow must continue as new, even if its run is live."""
        info = workflow.info()
        return (
            info.get_current_history_length() >= _MAX_EVENTS
            or info.get_current_history_size() >= _MAX_SIZE
            or self.updates >= _MAX_UPDATES
        )

    def is_long(self) -> bool:
        """Return whether the workflow should continue as new, if that cuts nothing off."""
        info = workflow.info()
        # Temporal drops the cron schedule of a workflow that continues as new.
        return self.is_full() or (info.is_continue_as_new_suggested() and not info.cron_schedule)


def may_continue() -> bool:
    """Return whether the workflow may continue as new at this point.

    It may not while it replays the history of an earlier version, which went on from here without
    continuing. Temporal remembers its answer for each patch id, so each point has an id of its own.
    With a single id, a workflow that was already long before its workers were upgraded would never
    continue.
    """
    return workflow.patched(f"continue-at-{workflow.info().get_current_history_length()}")


async def wait_until(done: Callable[[], bool], *, unless: Callable[[], bool]) -> bool:
    """Wait until `done()`, and return True. Return False if it is time to continue as new first.

    That time has come once `unless()` is true and the history has grown during this wait.
    """
    length = workflow.info().get_current_history_length
    while True:
        before = length()
        await workflow.wait_condition(lambda: done() or (unless() and length() > before))  # noqa: B023
        if done():
            return True
        if may_continue():
            return False
