"""Trying schedules against the undisturbed run, and finding the simplest of those that fail."""

import collections
from collections.abc import Callable, Iterator

import attrs

from ._play import Play
from ._replayable import checked_baseline, mark_of, watched_play
from ._results import RaceFound, Report
from ._scenario import Fault, Scenario, Schedule, to_token

REALTIME_MARK = ".real"
_MAX_SHRINKS = 400


class Search:
    def __init__(self, build: Callable[[], Scenario], seeds: tuple[int, ...], realtime: bool):
        self._build = build
        self._realtime = realtime
        self._landed = collections.Counter[str]()
        self.baseline, self._clock = checked_baseline(build, seeds[0], realtime=realtime)
        self.mark = mark_of(self.baseline) + REALTIME_MARK * realtime
        self.baselines = {seeds[0]: self.baseline}
        for seed in seeds[1:]:
            self.baselines[seed] = self.attempt(Schedule(seed=seed))

    def attempt(self, schedule: Schedule, *, shrink: bool = True) -> Play:
        play = self._play(schedule)
        self._landed.update(play.world.faults.landed)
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
            to_token(play.schedule, self.mark),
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
