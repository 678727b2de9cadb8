"""Tries schedules against the undisturbed play, and shrinks the first one that fails."""

import collections
import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import attrs

from ._determinism import checked_baseline, fingerprint_of, watched_play
from ._play import Play
from ._processes import in_processes
from ._results import RaceFound, Report
from ._scenario import Scenario, ScenarioError
from ._schedule import Fault, Schedule, has_trouble, to_token

REALTIME_SUFFIX = ".real"
_MAX_SHRINKS = 400
_HANDLER = "the abort handler"
_WITH_NONE = " with None"
_DOUBT = "\nIt passed when it was run again, so chance or outside state has a part."
# A forked process is taken to hang if one play lasts this many seconds.
_FORKED_PLAY_TIMEOUT = 30.0

T = TypeVar("T")


class _Played(NamedTuple, Generic[T]):
    """What a forked process tells of a play."""

    landed: list[str]
    called: set[str]
    summary: T


class Search:
    """The plays of one call to `explore`. It begins with an undisturbed play for each seed."""

    def __init__(self, build: Callable[[], Scenario], seeds: tuple[int, ...], realtime: bool):
        self._build = build
        self._realtime = realtime
        self._landed = collections.Counter[str]()
        self.baseline, self._clock = checked_baseline(build, seeds[0], realtime=realtime)
        # The names of the effects, checks, undos and handlers that some play has called.
        self._called = _called_in(self.baseline)
        self.fingerprint = fingerprint_of(self.baseline) + REALTIME_SUFFIX * realtime
        self.baselines = {seeds[0]: self.baseline}
        for seed in seeds[1:]:
            self.baselines[seed] = self.attempt(Schedule(seed=seed))
        self._steps_with_leases: dict[int, int] = {}

    def steps(self, schedule: Schedule) -> int:
        """Return how many steps a play of this schedule takes if none of its faults lands."""
        if not has_trouble(schedule):
            return self.baselines[schedule.seed].facts.step
        if schedule.seed not in self._steps_with_leases:
            never = Schedule((Fault("clock", sys.maxsize),), schedule.seed)
            if (play := self._play(never)).endless:
                raise ScenarioError(
                    f"the run never ends while its lease is being renewed, as {play.endless}: "
                    "give the Scenario a longer lease="
                )
            if play.failure is not None:
                self.attempt(never, shrink=False)
            self._steps_with_leases[schedule.seed] = play.facts.step
        return self._steps_with_leases[schedule.seed]

    def attempt(self, schedule: Schedule, *, shrink: bool = True) -> Play:
        """Play a schedule, and raise `RaceFound` if it fails."""
        play = self._play(schedule)
        self._landed.update(play.workers.faults.landed)
        self._called |= _called_in(play)
        if play.failure is None:
            return play
        doubt = ""
        if not self._realtime:
            play = self._shrink(play) if shrink else play
            # This play is watched, since code that only a fault reaches may use a thread or socket.
            again, _ = watched_play(self._build, play.schedule, self.baseline)
            if again.failure is None:
                doubt = _DOUBT
            else:
                play = again
        assert play.failure is not None
        raise self._race(play, doubt) from play.failure.cause

    def attempt_all(
        self, schedules: Sequence[Schedule], summarise: Callable[[Play], T], processes: int
    ) -> list[T]:
        """Attempt each schedule, and return a summary of each play, which has to be picklable.

        Forked processes only sift out the plays that pass. The first that fails is played again
        here, so that the race is the same as in one process, and has the user's own exception.
        """

        def sift(schedule: Schedule) -> _Played[T] | RaceFound:
            if (play := self._play(schedule)).failure is not None:
                return self._race(play, _DOUBT)
            return _Played(list(play.workers.faults.landed), _called_in(play), summarise(play))

        summaries: list[T] = []
        race = None
        results = in_processes(sift, schedules, processes, _FORKED_PLAY_TIMEOUT)
        with contextlib.closing(results):
            for result in results:
                if isinstance(result, RaceFound):
                    race = result
                    break
                self._landed.update(result.landed)
                self._called |= result.called
                summaries.append(result.summary)
        if race is not None:
            self.attempt(race.schedule)
            raise race
        return summaries + [summarise(self.attempt(each)) for each in schedules[len(summaries) :]]

    def _race(self, play: Play, doubt: str) -> RaceFound:
        assert play.failure is not None
        return RaceFound(
            play.failure.text + doubt,
            play.schedule,
            to_token(play.schedule, self.fingerprint),
            "\n".join(play.facts.timeline),
            play.failure.promise,
        )

    def never_called(self) -> list[str]:
        """Name the scenario's functions that were never called, and undos that never got None."""
        scenario = self.baseline.scenario
        names = [_HANDLER] * bool(scenario.options.get("on_abort"))
        for effect in scenario._known_effects():
            if f"the effect {effect.name}" not in self._called:
                names.append(f"the effect {effect.name}")
                continue
            names += [f"the check of {effect.name}"] * (effect._check is not None)
            names += [f"the undo of {effect.name}"] * (effect._undo is not None)
        missed = [f"{name} was never called" for name in names if name not in self._called]
        # An undo that relies on the effect's result fails just when nobody knows what has happened.
        undos = [f"the undo of {effect.name}" for effect in scenario._known_effects()]
        return missed + [
            f"{name} was never called with None"
            for name in undos
            if name in self._called and name + _WITH_NONE not in self._called
        ]

    def report(
        self, singles: int, possible: int, pairs: int, never_called: Sequence[str] = ()
    ) -> Report:
        outcomes = self.baseline.facts.outcomes.values()
        caveats = [f"{o.name} gets {o.error_code} with no fault" for o in outcomes if o.error_code]
        caveats += [f"it reads {self._clock}"] * bool(self._clock)
        caveats += never_called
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
                if (play := self._play(schedule)).failure is not None:
                    failing = play
                    break
            else:
                return failing


def _called_in(play: Play) -> set[str]:
    entries = [entry for each in play.facts.effects.values() for entry in each]
    names = {*map(str, entries), *(f"{entry}{_WITH_NONE}" for entry in entries if entry.got_none)}
    return names | {_HANDLER} if play.facts.handler_calls else names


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
