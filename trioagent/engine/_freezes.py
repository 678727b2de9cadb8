"""Noticing that this process has stood still, before any of its tasks goes on.

A process can be frozen for longer than its leases: by SIGSTOP, by a paused machine, or by a tool
that blocks the loop. Its runs may have been taken or aborted meanwhile, or nothing may have
happened. From inside the two look alike, so the store has to be asked.

A task cannot do the asking, because the tools would run while it waited for the answer. So a Trio
instrument looks at the clock before each step of any task, and asks by blocking the loop, which
has just stood still for far longer. The stop then lands before the tools' timers are looked at.
"""

import math
from collections.abc import Callable

import trio

# A pulse comes this often in each lease, and the process counts as frozen once it has missed two.
# That is half a lease, so the freeze is noticed before a lease can have lapsed.
_PULSES_PER_LEASE = 6
_PULSES_MISSED = 2


class FreezeWatch(trio.abc.Instrument):
    """Calls `on_waking` with the length of each gap that may have cost this process a lease.

    It takes a wall clock, because Trio's own stands still while a machine is suspended. So a step
    of that clock counts as a gap too, which costs one renewal.
    """

    def __init__(self, wall_clock: Callable[[], float], on_waking: Callable[[float], None]) -> None:
        self._now, self._on_waking = wall_clock, on_waking
        self._pulse_at = self._gap_to_repeat = 0.0
        self._interval = self._longest_gap = math.inf
        self._sleep = trio.CancelScope()

    def protect(self, lease: float) -> None:
        """Watch for gaps that could cost a lease of this many seconds. Infinity ends the watch."""
        if (interval := lease / _PULSES_PER_LEASE) == self._interval:
            return
        if self._interval == math.inf:
            trio.lowlevel.add_instrument(self)
        elif interval == math.inf:
            trio.lowlevel.remove_instrument(self)
        self._interval, self._longest_gap = interval, interval * (_PULSES_MISSED + 1)
        self._pulse_at = self._now()
        self._sleep.cancel()

    async def pulse(self) -> None:
        """Keep waking the loop, so that a loop which is only idle does not look frozen."""
        while True:
            with trio.move_on_after(self._interval) as self._sleep:
                await trio.sleep_forever()
            self._look()
            self._pulse_at = self._now()

    def repeat(self, gap: float) -> None:
        """Report a gap once more, before the next step of any task."""
        self._gap_to_repeat = gap

    def _look(self, _: object = None) -> None:
        if (gap := abs(self._now() - self._pulse_at) + self._gap_to_repeat) > self._longest_gap:
            self._gap_to_repeat = 0.0
            self._on_waking(gap)
            self._pulse_at = self._now()

    after_io_wait = before_task_step = _look  # type: ignore[assignment]
