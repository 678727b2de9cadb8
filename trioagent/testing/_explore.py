"""Choosing the schedules to try, and the simplest of those that fail."""

import collections
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import attrs
import trio

from ._play import Play, collecting_between_plays
from ._replayable import checked_baseline, mark_of, watched_play
from ._scenario import KINDS, Fault, Scenario, Schedule, variants_of

_REALTIME_BUDGET = 100
_MAX_SHRINKS = 400
_MAX_REPEATS = 500
_REALTIME_MARK = ".real"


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

    `schedules` counts the undisturbed runs, the `singles` and the `pairs`. `by_kind` counts the
    faults that landed. `every_step` says whether each chosen fault was tried alone at each step,
    for each of the `seeds`. Pairs and scheduler orders are only ever a sample. `caveats`
    name what in the undisturbed run may make all this worth less.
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


@collecting_between_plays()
def explore(
    build: Callable[[], Scenario],
    *,
    faults: Iterable[str] = KINDS,
    seeds: int | Iterable[int] = 1,
    budget: int | None = None,
    pairs: bool = True,
    realtime: bool = False,
    replay: str | Schedule | None = None,
) -> Report:
    """Run a scenario with a fault at each scheduler step, and raise `RaceFound` if one breaks it.

    Args:
        build: Makes the scenario afresh for each schedule.
        faults: The kinds of fault to try.
        seeds: The seeds of the scheduler, or how many to use.
        budget: The most schedules to try. By default every single fault, and a quarter as many
            pairs; or 100 in real time.
        pairs: Whether to try two faults in one schedule.
        realtime: Use the real clock and random moments, for a scenario with threads or sockets.
        replay: The one schedule to run, or its token.
    """
    if trio.lowlevel.in_trio_run():
        raise RuntimeError("explore runs Trio itself: call it from a sync test")
    if not callable(build):
        raise TypeError("explore takes a function that builds the Scenario afresh each time")
    if replay is not None:
        return _replay(build, replay, realtime)
    variants = variants_of(faults)
    chosen = tuple(
        range(seeds) if isinstance(seeds, int) else seeds if isinstance(seeds, Iterable) else ()
    )
    if not chosen or not all(isinstance(seed, int) for seed in chosen):
        raise ValueError("seeds must be a count of 1 or more, or a list of whole numbers")
    if budget is not None and not (isinstance(budget, int) and budget >= len(chosen)):
        raise ValueError(
            f"budget must be a whole number, at least one for each seed, not {budget!r}"
        )

    search = _Search(build, chosen, realtime)
    singles = [
        Schedule((Fault(kind, step, via),), seed)
        for seed, baseline in search.baselines.items()
        for kind, via in variants
        for step in range(baseline.facts.step)
    ]
    possible = len(singles)
    if budget is None and realtime:
        budget = _REALTIME_BUDGET
    room = possible + possible // 4 if budget is None else max(0, budget - len(chosen))
    rng = random.Random(None if realtime else repr(chosen))
    if room < possible:
        picked = rng.sample(range(possible), room - room // 4 * pairs)
        singles = [singles[index] for index in sorted(picked)]

    def attempt(schedule: Schedule) -> _Tried:
        if realtime and rng.random() < 0.5:
            # No step passes while a thread or a socket is waited for.
            *earlier, last = schedule.faults
            delay = round(rng.uniform(0, search.baseline.seconds / 2), 6)
            schedule = Schedule((*earlier, attrs.evolve(last, delay=delay)), schedule.seed)
        facts = search.attempt(schedule).facts
        return _Tried(schedule, facts.step, facts.tool_steps)

    tried = [attempt(schedule) for schedule in singles]
    drawn = _draw_pairs(rng, tried, variants, (room - len(singles)) * pairs)
    for schedule in drawn:
        attempt(schedule)
    return search.report(len(singles), possible, len(drawn))


class _Tried(NamedTuple):
    schedule: Schedule
    steps: int
    tool_steps: list[int]


def _draw_pairs(
    rng: random.Random, singles: list[_Tried], variants: list[tuple[str, str]], count: int
) -> list[Schedule]:
    """Draw up to `count` pairs, leaning to where they matter: inside tools, and close together."""
    in_tools = [single for single in singles if single.schedule.faults[0].step in single.tool_steps]
    drawn: dict[Schedule, None] = {}
    repeats = 0
    while singles and len(drawn) < count and repeats < _MAX_REPEATS:
        single = rng.choice(rng.choice([singles, in_tools]) or singles)
        [first] = single.schedule.faults
        anywhere = range(max(1, single.steps - first.step))
        in_a_tool = [step - first.step for step in single.tool_steps if step > first.step]
        step = rng.choice(rng.choice([anywhere, anywhere[:12], in_a_tool]) or anywhere)
        kind, via = rng.choice(variants)
        pair = Schedule((first, Fault(kind, step, via)), single.schedule.seed)
        repeats = repeats + 1 if pair in drawn else 0
        drawn[pair] = None
    return list(drawn)


def _replay(build: Callable[[], Scenario], replay: str | Schedule, realtime: bool) -> Report:
    if not isinstance(replay, str | Schedule):
        raise TypeError(f"replay takes a token or a Schedule, not {type(replay).__name__}")
    schedule, mark = Schedule.from_token(replay) if isinstance(replay, str) else (replay, None)
    if mark is not None:
        realtime = mark.endswith(_REALTIME_MARK)
    search = _Search(build, (schedule.seed,), realtime)
    if mark not in (None, search.mark):
        raise ValueError(
            "this token is from another scenario, with another agent, message or calls: "
            "replay it with the `build` that gave it"
        )
    steps = search.baseline.facts.step
    if mark is None and schedule.faults:
        # A strategy cannot know how long the run is.
        first, *rest = schedule.faults
        schedule = Schedule((attrs.evolve(first, step=first.step % steps), *rest), schedule.seed)
    landed = len(search.attempt(schedule, shrink=False).world.landed)
    if mark is not None and schedule.faults and not (landed or realtime):
        raise ValueError(
            "this token's fault no longer lands, as the run has changed: explore again"
        )
    report = search.report(int(landed == 1), steps * len(variants_of(KINDS)), int(landed > 1))
    return attrs.evolve(report, schedules=1)


class _Search:
    def __init__(self, build: Callable[[], Scenario], seeds: tuple[int, ...], realtime: bool):
        self._build = build
        self._realtime = realtime
        self._landed = collections.Counter[str]()
        self.baseline, self._clock = checked_baseline(build, seeds[0], realtime=realtime)
        self.mark = mark_of(self.baseline) + _REALTIME_MARK * realtime
        self.baselines = {seeds[0]: self.baseline}
        for seed in seeds[1:]:
            self.baselines[seed] = self.attempt(Schedule(seed=seed))

    def attempt(self, schedule: Schedule, *, shrink: bool = True) -> Play:
        play = self._play(schedule)
        self._landed.update(play.world.landed)
        if play.trouble is None:
            return play
        doubt = ""
        if not self._realtime:
            play = self._shrink(play) if shrink else play
            # Watched, since code that only a fault reaches may use a thread or a socket.
            again, _ = watched_play(self._build, play.schedule, self.baseline)
            if again.trouble is None:
                doubt = "\nIt passed when it was run again, so chance or outside state has a part."
            else:
                play = again
        assert play.trouble is not None
        raise RaceFound(
            play.trouble.text + doubt,
            play.schedule,
            play.schedule.to_token(self.mark),
            "\n".join(play.facts.timeline),
            play.trouble.promise,
        ) from play.trouble.cause

    def report(self, singles: int, possible: int, pairs: int) -> Report:
        outcomes = self.baseline.facts.outcomes.values()
        caveats = [f"{o.name} gets {o.error_code} with no fault" for o in outcomes if o.error_code]
        caveats += [f"it reads {self._clock}"] * bool(self._clock)
        return Report(
            caveats=tuple(dict.fromkeys(caveats)),
            schedules=len(self.baselines) + singles + pairs,
            steps=self.baseline.facts.step,
            seeds=tuple(self.baselines),
            singles=singles,
            possible_singles=possible,
            pairs=pairs,
            by_kind=dict(self._landed),
            every_step=singles == possible and not self._realtime,
        )

    def _play(self, schedule: Schedule) -> Play:
        return Play(self._build, schedule, self.baseline, realtime=self._realtime)

    def _shrink(self, failing: Play) -> Play:
        tries = 0
        while True:
            for schedule in _simpler(failing.schedule):
                tries += 1
                if tries > _MAX_SHRINKS:
                    return failing
                if (play := self._play(schedule)).trouble is not None:
                    failing = play
                    break
            else:
                return failing


def _simpler(schedule: Schedule) -> Iterator[Schedule]:
    """Yield schedules with fewer faults, then with plainer ones, then with earlier ones."""
    faults = schedule.faults

    def with_one(index: int, fault: Fault) -> Schedule:
        return Schedule((*faults[:index], fault, *faults[index + 1 :]), schedule.seed)

    if len(faults) > 1:
        yield Schedule(faults[:1], schedule.seed)
        yield Schedule(
            (attrs.evolve(faults[1], step=faults[0].step + faults[1].step),), schedule.seed
        )
    for index, fault in enumerate(faults):
        if fault.via != "run":
            yield with_one(index, attrs.evolve(fault, via="run"))
    for index, fault in enumerate(faults):
        for step in range(fault.step):
            yield with_one(index, attrs.evolve(fault, step=step))
