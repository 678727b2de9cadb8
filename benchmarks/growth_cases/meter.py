"""Taking measurements, and what the cases share."""

import contextlib
import gc
import os
import statistics
import subprocess
import time

import trio


class Meter:
    """Times are CPU time over all the process's threads, unless `wall` is set."""

    def __init__(self, *, wall=False):
        self.rows = {}
        self.now = time.perf_counter if wall else time.process_time

    def note(self, what, unit, value):
        self.rows[what] = unit, value

    @contextlib.contextmanager
    def timing(self, what, count, unit):
        gc.collect()
        began = self.now()
        yield
        self.note(what, f"µs per {unit}", (self.now() - began) * 1e6 / count)

    async def median(self, what, action, count=1, unit="call", times=9):
        """Time `action(n)` for each n up to `times`."""
        seconds = []
        for number in range(times):
            began = self.now()
            await action(number)
            seconds.append(self.now() - began)
        self.note(what, f"µs per {unit}", statistics.median(seconds) * 1e6 / count)


def resident_kibibytes():
    gc.collect()
    try:
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1024
    except FileNotFoundError:
        return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())]))


class Parking:
    """Its tool `park` waits until it is stopped, and returns at once after `open`."""

    def __init__(self):
        self.parked = 0
        self.open = False
        self._wanted = 0
        self._full = trio.Event()

    async def park(self) -> str:
        if self.open:
            return "through"
        self.parked += 1
        if self.parked == self._wanted:
            self._full.set()
        try:
            await trio.sleep_forever()
        finally:
            self.parked -= 1

    async def holds(self, count):
        self._wanted, self._full = count, trio.Event()
        if self.parked < count:
            await self._full.wait()


async def side_by_side(action, count, width):
    """Do `action(n)` for each n up to `count`, at most `width` at a time."""
    numbers = iter(range(count))

    async def work():
        for number in numbers:
            await action(number)

    async with trio.open_nursery() as nursery:
        for _ in range(width):
            nursery.start_soon(work)
