"""For how long a run may go on while nobody follows it."""

import math

import attrs

from ..stopping._reasons import Detach, StopReason, check_reason


@attrs.frozen
class Linger:
    """Stops a run with `reason` once nobody has followed it for `seconds`.

    A follower is code inside a `Runner.following` block. The `Linger` is stored with the run, so it
    holds on whichever worker picks the run up.
    """

    seconds: float
    reason: StopReason = attrs.field(default=Detach("nobody follows it"), converter=check_reason)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.seconds, int | float):
            raise TypeError(f"Linger takes a number of seconds, not {type(self.seconds).__name__}")
        if isinstance(self.seconds, bool) or not 0 < self.seconds < math.inf:
            raise ValueError(f"Linger takes a finite, positive number of seconds: {self.seconds!r}")
