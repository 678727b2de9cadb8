"""This module says how long to wait before the next try to reach the server."""

import random

_FIRST_DELAY = 0.1
# Owners have to be back soon after an outage, because their leases run meanwhile.
_LONGEST_DELAY = 1.0


class Backoff:
    """Delays that double. They are jittered, so that replicas do not all come back at once."""

    def __init__(self) -> None:
        self._limit = _FIRST_DELAY
        # The module's own generator is left alone, as the program may have seeded it.
        self._random = random.Random()

    def next_delay(self) -> float:
        limit, self._limit = self._limit, min(2 * self._limit, _LONGEST_DELAY)
        return self._random.uniform(limit / 2, limit)

    def reset(self) -> None:
        self._limit = _FIRST_DELAY
