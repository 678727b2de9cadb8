"""Chooses the schedules that `explore` tries: each single fault, and then a sample of pairs.

Checks and undos mostly run only after a fault, so it takes a second fault to disturb one. In a
scenario that has them, half of the pairs put their second fault there.

On the mock clock the choice depends only on the arguments and the scenario, so a test that passes
once passes every time.
"""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import attrs
import trio

from ._facts import Facts
from ._play import Play, collecting_between_plays
from ._processes import usable_cores
from ._results import Report
from ._scenario import Scenario, ScenarioError
from ._schedule import (
    ARMED_KINDS,
    DEFAULT_KINDS,
    Fault,
    Schedule,
    allows_message,
    from_token,
    variants_of,
)
from ._search import REALTIME_SUFFIX, Search

_REALTIME_BUDGET = 100
_MAX_REPEATS = 500
# The faults after which a worker may be unable to finish a stop that it has begun.
_OWNER_LOSSES = ("crash", "lease", "write")


@collecting_between_plays()
def explore(
    build: Callable[[], Scenario],
    *,
    faults: Iterable[str] = DEFAULT_KINDS,
    seeds: int | Iterable[int] = 1,
    budget: int | None = None,
    pairs: bool = True,
    realtime: bool = False,
    replay: str | Schedule | None = None,
    processes: int | None = 1,
) -> Report:
    """Run a scenario with a fault at each scheduler step, and raise `RaceFound` if one breaks it.

    Args:
        build: Makes the scenario afresh for each schedule.
        faults: The kinds of fault to try. "outage", "freeze" and "clock" are tried only if named.
        seeds: The seeds of the scheduler, or how many to use.
        budget: The most schedules to try. By default the kit tries every single fault, and a
            quarter as many pairs. In real time the default is 100.
        pairs: Whether to try two faults in one schedule, and a new message after a fault.
        realtime: Use the real clock and random moments, for a scenario with threads or sockets.
        replay: The one schedule to run, or its token.
        processes: How many forked processes share the schedules, or None for one on each core.
            The report and the first race are the same as with one. What a scenario changes in a
            forked process stays there. In real time, and without `os.fork`, only one is used.
    """
    if trio.lowlevel.in_trio_run():
        raise RuntimeError("explore runs Trio itself: call it from a sync test")
    if not callable(build):
        raise TypeError("explore takes a function that builds the Scenario afresh each time")
    if not (processes is None or (type(processes) is int and processes >= 1)):
        raise ValueError(
            f"processes must be 1 or more, or None for one on each core, not {processes!r}"
        )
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

    search = Search(build, chosen, realtime)
    if faults is DEFAULT_KINDS:
        variants = _default_variants(search)
    places = _places_for_one_fault(search, variants)
    if not (possible := len(places)):
        raise ScenarioError(
            f"{' and '.join(dict(variants))} would find nothing to strike in the undisturbed run: "
            "add a kind of fault that leads there, such as abort or crash"
        )
    if budget is None and realtime:
        budget = _REALTIME_BUDGET
    room = possible + possible // 4 if budget is None else max(0, budget - len(chosen))
    rng = random.Random(None if realtime else repr(chosen))
    if room < possible:
        picked = rng.sample(range(possible), room - room // 4 * pairs)
        places = [places[index] for index in sorted(picked)]
    singles = [Schedule((Fault(kind, step, via),), seed) for seed, kind, via, step in places]

    def summarise(play: Play) -> _Tried:
        facts, openings = play.facts, _openings(play.facts, variants)
        return _Tried(play.schedule, facts.step, facts.tool_steps, facts.stopping_steps, openings)

    def attempt(schedules: list[Schedule]) -> list[_Tried]:
        if not realtime:
            return search.attempt_all(schedules, summarise, processes or usable_cores())
        # Such a scenario has threads or sockets, which a forked process would lack or share.
        delayed = [_maybe_delayed(rng, each, search.baseline.seconds) for each in schedules]
        return search.attempt_all(delayed, summarise, 1)

    tried = attempt(singles)
    # Schedules with a new message count as pairs, so that a budget covers the same single faults.
    for_pairs = (room - len(singles)) * pairs
    for_messages = for_pairs // 4 if allows_message(variants) else 0
    on_workers = [variant for variant in variants if variant[0] not in ARMED_KINDS]
    for_openings = (for_pairs + 1) // 2 if on_workers else for_pairs
    drawn = _draw_distinct(for_openings, _pairs_at_openings(rng, tried))
    if on_workers:
        rest = for_pairs - for_messages - len(drawn)
        drawn += _draw_distinct(rest, _pairs(rng, tried, on_workers))
        drawn += _draw_distinct(for_messages, _with_messages(rng, tried, on_workers))
    attempt(drawn)
    return search.report(len(singles), possible, len(drawn), search.never_called())


def _maybe_delayed(rng: random.Random, schedule: Schedule, seconds: float) -> Schedule:
    """Delay the last fault by a random time, in half of the schedules.

    The scheduler takes no steps while it waits for a thread or a socket, so only a delayed fault
    can land during such a wait.
    """
    if rng.random() >= 0.5:
        return schedule
    *earlier, last = schedule.faults
    delay = round(rng.uniform(0, seconds / 2), 6)
    return Schedule((*earlier, attrs.evolve(last, delay=delay)), schedule.seed)


def _default_variants(search: Search) -> list[tuple[str, str]]:
    """Return the default faults, with "answer" only if it could make a difference.

    It can if a tool awaits a wait, or if a wait can expire. Any other question has the same effect
    whether its answer comes while the run is live or at rest.
    """
    waits = (wait.began for wait in search.baseline.facts.waits.values())
    has_such = any(wait.id != wait.call_id or wait.timeout is not None for wait in waits)
    return variants_of(kind for kind in DEFAULT_KINDS if kind != "answer" or has_such)


def _places_for_one_fault(
    search: Search, variants: list[tuple[str, str]]
) -> list[tuple[int, str, str, int]]:
    """Return the seed, the kind, the `via` and the step of each schedule with a single fault.

    They are plain tuples, because a small budget takes only a few out of many thousands.
    """
    places: list[tuple[int, str, str, int]] = []
    for seed, baseline in search.baselines.items():
        for kind, via in variants:
            steps: Iterable[int] = dict.fromkeys(baseline.facts.chances.get((kind, via), ()))
            if kind not in ARMED_KINDS:
                steps = range(search.steps(Schedule((Fault(kind, 0),), seed)))
            places += [(seed, kind, via, step) for step in steps]
    return places


class _Tried(NamedTuple):
    """A schedule with one fault, and what is needed to place a second fault after it."""

    schedule: Schedule
    steps: int
    tool_steps: list[int]
    stopping_steps: list[int]
    # By kind and `via`: the steps at which a second fault would strike, or land in a repair.
    openings: dict[tuple[str, str], list[int]]


def _openings(facts: Facts, variants: list[tuple[str, str]]) -> dict[tuple[str, str], list[int]]:
    found = (
        (variant, facts.chances.get(variant) if variant[0] in ARMED_KINDS else facts.repair_steps)
        for variant in variants
    )
    return {variant: steps for variant, steps in found if steps}


def _draw_distinct(count: int, source: Iterator[Schedule]) -> list[Schedule]:
    """Take `count` different schedules from `source`, or fewer if it only repeats itself."""
    drawn: dict[Schedule, None] = {}
    repeats = 0
    while len(drawn) < count and repeats < _MAX_REPEATS and (schedule := next(source, None)):
        repeats = repeats + 1 if schedule in drawn else 0
        drawn[schedule] = None
    return list(drawn)


def _pairs(
    rng: random.Random, singles: list[_Tried], variants: list[tuple[str, str]]
) -> Iterator[Schedule]:
    """Yield random pairs. Faults in tools or close together matter most, so they are favoured."""
    for single in _leaning_to_tools(rng, singles):
        [first] = single.schedule.faults
        anywhere = range(max(1, single.steps - first.step))
        in_a_tool = [step - first.step for step in single.tool_steps if step > first.step]
        step = rng.choice(rng.choice([anywhere, anywhere[:12], in_a_tool]) or anywhere)
        kind, via = rng.choice(variants)
        yield Schedule((first, Fault(kind, step, via)), single.schedule.seed)


def _pairs_at_openings(rng: random.Random, singles: list[_Tried]) -> Iterator[Schedule]:
    """Yield random pairs whose second fault strikes something, or lands in a check or an undo.

    The kinds take turns, with the armed ones first, so that even a small sample has each of them.
    """
    firsts: dict[tuple[str, str], list[_Tried]] = {}
    for single in singles:
        for variant, steps in single.openings.items():
            if steps[-1] > single.schedule.faults[0].step:
                firsts.setdefault(variant, []).append(single)
    for kind, via in itertools.cycle(sorted(firsts, key=lambda each: each[0] not in ARMED_KINDS)):
        single = rng.choice(firsts[kind, via])
        [first] = single.schedule.faults
        gaps = [step - first.step for step in single.openings[kind, via] if step > first.step]
        yield Schedule((first, Fault(kind, rng.choice(gaps), via)), single.schedule.seed)


def _with_messages(
    rng: random.Random, singles: list[_Tried], variants: list[tuple[str, str]]
) -> Iterator[Schedule]:
    """Yield random schedules that end in a new message.

    In about half of them the owner is lost while the run is `stopping`, because the new run must
    then finish that stop before it can begin. In the others the message follows one fault.
    """
    kinds = [kind for kind, via in variants if via == "run"]
    losses = [kind for kind in kinds if kind in _OWNER_LOSSES] or kinds
    stopped = [single for single in singles if single.stopping_steps]
    for single in _leaning_to_tools(rng, singles):
        if stopped and rng.random() < 0.5:
            single = rng.choice(stopped)
            [stop] = single.schedule.faults
            gap = max(0, rng.choice(single.stopping_steps) - stop.step)
            faults = [stop, Fault(rng.choice(losses), gap, "message")]
        else:
            kind = rng.choice(rng.choice([losses, kinds]))
            faults = [Fault(kind, single.schedule.faults[0].step, "message")]
        yield Schedule(tuple(faults), single.schedule.seed)


def _leaning_to_tools(rng: random.Random, singles: list[_Tried]) -> Iterator[_Tried]:
    """Yield random singles for ever, half of them from those whose fault lands inside a tool."""
    in_tools = [single for single in singles if single.schedule.faults[0].step in single.tool_steps]
    while singles:
        yield rng.choice(rng.choice([singles, in_tools]) or singles)


def _replay(build: Callable[[], Scenario], replay: str | Schedule, realtime: bool) -> Report:
    if not isinstance(replay, str | Schedule):
        raise TypeError(f"replay takes a token or a Schedule, not {type(replay).__name__}")
    schedule, fingerprint = from_token(replay) if isinstance(replay, str) else (replay, None)
    if fingerprint is not None:
        realtime = fingerprint.endswith(REALTIME_SUFFIX)
    search = Search(build, (schedule.seed,), realtime)
    if fingerprint not in (None, search.fingerprint):
        raise ValueError(
            "this token is from another scenario, with another agent, message or calls: "
            "replay it with the `build` that gave it"
        )
    steps = search.steps(schedule)
    if fingerprint is None and schedule.faults:
        # A strategy cannot know how long the run is, so the first step wraps around.
        first, *rest = schedule.faults
        schedule = Schedule((attrs.evolve(first, step=first.step % steps), *rest), schedule.seed)
    landed = len(search.attempt(schedule, shrink=False).workers.faults.landed)
    if fingerprint is not None and schedule.faults and not (landed or realtime):
        raise ValueError(
            "this token's fault no longer lands, as the run has changed: explore again"
        )
    chances = search.baseline.facts.chances
    possible = sum(
        len(set(chances.get(variant, ()))) if variant[0] in ARMED_KINDS else steps
        for variant in _default_variants(search)
    )
    report = search.report(int(landed == 1), possible, int(landed > 1))
    return attrs.evolve(report, schedules=1)
