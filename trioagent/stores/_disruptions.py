"""Noticing when a store's owners may have been silent through no fault of their own.

A lease is judged by the store's clock, and that misleads in two ways. During an outage no owner can
renew, and when the clock is stepped every lease seems to lapse at once. Neither is a death. So each
open store object compares what it sees with a clock of its own that never steps, and after such a
**disruption** it gives every owner a whole lease again.

A disruption counts only for the leases that it was long enough to harm. Otherwise a store that
often hiccups would keep the runs of dead owners for ever.
"""

import math
import threading
from collections.abc import Callable
from typing import NamedTuple

# If nothing is asked for this long after a failure, the outage counts as over. Otherwise one failed
# write in an idle process would hold every lease for ever.
_LONGEST_PAUSE_BETWEEN_TRIES = 2.0
# Two clocks drift apart between readings, so a smaller difference is not called a step.
_SMALLEST_STEP = 1.0


class _Disruption(NamedTuple):
    seconds: float
    ended_at: float


class Disruptions:
    """The outages and clock steps that one open store object has seen. Any thread may ask."""

    def __init__(self, steady_clock: Callable[[], float]) -> None:
        self._now = steady_clock
        self._lock = threading.Lock()
        # This stays short, because a disruption is dropped once a longer one has followed it.
        self._past: tuple[_Disruption, ...] = ()
        # These say since when a transaction has been waiting or failing, and when that outage will
        # count as over. The key is whether it writes, because a locked or full store can be read.
        self._unserved_since = {False: math.inf, True: math.inf}
        self._over_at = {False: math.inf, True: math.inf}
        # At least and at most how far the store's clock was ahead of ours, at its last reading.
        self._offset = -math.inf, math.inf
        self._stepped_at = -math.inf

    def steady_for(self, at_least: float) -> float:
        """Return how many seconds have passed since a disruption of `at_least` seconds."""
        seen = (*self._past, self._outage(write=False), self._outage(write=True))
        ends = (each.ended_at for each in seen if each.seconds >= at_least)
        return self._now() - max(ends, default=-math.inf)

    def since_clock_step(self) -> float:
        """Return how many seconds have passed since the store's clock was seen to be stepped."""
        return self._now() - self._stepped_at

    def asked(self, *, write: bool) -> None:
        """Take note that a transaction was asked for. An outage lasts until one is `served`."""
        if self._now() > self._over_at[write]:
            self.served(write=write)
        self._over_at[write] = math.inf
        self._unserved_since[write] = min(self._unserved_since[write], self._now())

    def failed(self, *, write: bool) -> None:
        """Take note that a transaction has ended through a fault of the store."""
        self._over_at[write] = self._now() + _LONGEST_PAUSE_BETWEEN_TRIES

    def served(self, *, write: bool) -> None:
        """Take note that a transaction has ended, and not through a fault of the store."""
        self._add(self._outage(write=write))
        self._unserved_since[write] = math.inf

    def clock_read(self, store_time: float, asked_at: float) -> None:
        """Take note of the store's time, which was read between `asked_at` on our clock and now."""
        least, most = store_time - self._now(), store_time - asked_at
        (least_before, most_before), self._offset = self._offset, (least, most)
        step = _Disruption(max(least - most_before, least_before - most), self._now())
        if step.seconds >= _SMALLEST_STEP:
            self._stepped_at = step.ended_at
        self._add(step)

    def _outage(self, *, write: bool) -> _Disruption:
        """Return the outage that is not known to be over. If there is none, it has no length."""
        until = min(self._now(), self._over_at[write])
        return _Disruption(until - self._unserved_since[write], until)

    def _add(self, new: _Disruption) -> None:
        if new.seconds > 0:
            with self._lock:
                kept = (
                    e for e in self._past if e.seconds > new.seconds or e.ended_at > new.ended_at
                )
                self._past = (*kept, new)
