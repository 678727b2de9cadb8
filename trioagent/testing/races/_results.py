"""Defines what `explore` gives back: a race, or a report of what was tried."""

from collections.abc import Mapping

import attrs

from ._schedule import Schedule


class RaceFound(AssertionError):
    """A schedule under which a promise or the scenario's check fails.

    `promise` is the number of the promise, or None. `explore(build, replay=token)` runs the
    `schedule` again, and `timeline` tells what happened in it.
    """

    def __init__(
        self, trouble: str, schedule: Schedule, token: str, timeline: str, promise: int | None
    ) -> None:
        super().__init__(trouble, schedule, token, timeline, promise)
        self.schedule = schedule
        self.token = token
        self.timeline = timeline
        self.promise = promise

    def __str__(self) -> str:
        return (
            f"{self.args[0]}\n\n step   seconds\n{self.timeline}\n\n"
            f"Run it again with explore(build, replay={self.token!r})"
        )


@attrs.frozen(kw_only=True)
class Report:
    """What `explore` tried, without finding a race.

    Attributes:
        schedules: How many schedules were tried: the undisturbed runs, the singles and the pairs.
        steps: How many scheduler steps the undisturbed run takes.
        seeds: The seeds of the scheduler. Its orders are only ever a sample.
        singles: How many schedules with one fault were tried.
        possible_singles: How many such schedules there are.
        pairs: How many schedules with two faults, or with a new message, were tried. They too are
            only ever a sample.
        by_kind: How many faults of each kind landed.
        every_step: Whether each chosen fault was tried alone at each step, for each seed.
        caveats: What may make this result worth less, such as an undo that no schedule reached.
    """

    schedules: int
    steps: int
    seeds: tuple[int, ...]
    singles: int
    possible_singles: int
    pairs: int
    by_kind: Mapping[str, int]
    every_step: bool
    caveats: tuple[str, ...]

    def __str__(self) -> str:
        singles = (
            f"each single fault at every step ({self.singles:,})"
            if self.every_step
            else f"a sample of {self.singles:,} of the {self.possible_singles:,} single faults"
        )
        return (
            f"No race in {self.schedules:,} schedules of a run of {self.steps:,} steps: {singles}, "
            f"and a sample of {self.pairs:,} pairs, in a sample of {len(self.seeds)} scheduler "
            f"order{'s' * (len(self.seeds) != 1)}. Faults: {', '.join(self.by_kind) or 'none'}."
        ) + "".join(f" Mind that {caveat}." for caveat in self.caveats)
