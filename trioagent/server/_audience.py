"""Who follows which run on this replica, for the runs that stop once nobody does."""

import collections
import contextlib
import math
from collections.abc import Iterator

import trio


class Audience:
    def __init__(self) -> None:
        self._followers: collections.Counter[str] = collections.Counter()
        self._timers: dict[str, tuple[trio.CancelScope, float]] = {}

    def notice(self, run_id: str) -> None:
        """Begin the run's wait for a follower anew."""
        if run_id in self._timers:
            scope, seconds = self._timers[run_id]
            scope.deadline = math.inf if self._followers[run_id] else trio.current_time() + seconds

    @contextlib.contextmanager
    def following(self, run_id: str) -> Iterator[None]:
        self._followers[run_id] += 1
        self.notice(run_id)
        try:
            yield
        finally:
            self._followers[run_id] -= 1
            if not self._followers[run_id]:
                del self._followers[run_id]
            self.notice(run_id)

    @contextlib.contextmanager
    def move_on_when_alone(self, run_id: str, seconds: float) -> Iterator[trio.CancelScope]:
        """Cancel the block once nobody has followed the run, or read it, for `seconds`."""
        with trio.CancelScope() as scope:
            timer = self._timers[run_id] = scope, seconds
            self.notice(run_id)
            try:
                yield scope
            finally:
                # The run may have been resumed already.
                if self._timers.get(run_id) is timer:
                    del self._timers[run_id]
