"""The tokens and the time that a run and those nested in it may use."""

import logging

import trio

from ..records._record import Usage
from ..stopping._reasons import OverBudget
from ..stopping._scope import StopScope, stop_at

logger = logging.getLogger("trioagent")


class Budget:
    __slots__ = ("_limit", "_outer", "_scope", "_seconds", "_warned", "spent")

    def __init__(
        self, limit: int | None, seconds: float | None, scope: StopScope, outer: "Budget | None"
    ) -> None:
        self.spent = 0
        self._limit = limit
        self._seconds = seconds
        self._scope = scope
        self._outer = outer
        self._warned = False

    def start_the_clock(self, seconds_used: float) -> None:
        if self._seconds is not None:
            deadline = trio.current_time() + self._seconds - seconds_used
            stop_at(self._scope, deadline, OverBudget(f"it has run for {self._seconds:g} s"))

    def spend(self, usage: Usage) -> None:
        self.spent += usage.tokens
        unknown = usage.input_tokens is None and usage.output_tokens is None
        if unknown and self._limit is not None and not self._warned:
            self._warned = True
            logger.warning("a model has reported no usage, so max_tokens cannot count its reply")
        if self._outer is not None:
            self._outer.spend(usage)

    def check(self) -> None:
        if self._outer is not None:
            self._outer.check()
        if self._limit is not None and self.spent >= self._limit:
            self._scope.stop(OverBudget(f"it has used {self.spent:,} of {self._limit:,} tokens"))
