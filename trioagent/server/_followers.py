"""This module counts who follows each run on this replica, so that `linger` can stop the run."""

import collections
import contextlib
import math
from collections.abc import Iterator

import trio


class Followers:
    """The number of open streams on each run, and the timers that run while a run has none."""

    def __init__(self) -> None:
        self._counts: collections.Counter[str] = collections.Counter()
        self._timers: dict[str, tuple[trio.CancelScope, float]] = {}

    def restart_timer(self, run_id: str) -> None:
        """Restart the run's timer, if any. It stands still while the run has a follower."""
        if run_id in self._timers:
            scope, seconds = self._timers[run_id]
            scope.deadline = math.inf if self._counts[run_id] else trio.current_time() + seconds

    @contextlib.contextmanager
    def following(self, run_id: str) -> Iterator[None]:
        self._counts[run_id] += 1
        self.restart_timer(run_id)
        try:
            yield
        finally:
            self._counts[run_id] -= 1
            if not self._counts[run_id]:
                del self._counts[run_id]
            self.restart_timer(run_id)

    @contextlib.contextmanager
    def move_on_when_unfollowed(self, run_id: str, seconds: float) -> Iterator[trio.CancelScope]:
        """Cancel the block once nobody has followed the run, or read it, for `seconds`."""
        with trio.CancelScope() as scope:
            timer = self._timers[run_id] = scope, seconds
            self.restart_timer(run_id)
            try:
                yield scope
            finally:
                # The run may have been resumed already, with a new timer that has to stay.
                if self._timers.get(run_id) is timer:
                    del self._timers[run_id]
