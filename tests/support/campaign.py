"""The long campaign: real kills, then generated programs under the race kit.

It runs on every core, prints its figures, and exits with 1 if anything broke. Ended early by
`--minutes`, SIGTERM or Ctrl-C, it prints the figures so far.
"""

import argparse
import collections
import concurrent.futures
import functools
import gc
import itertools
import math
import os
import random
import signal
import sys
import time

import hypothesis

from tests.support.programs.builder import build_of
from tests.support.programs.effects import builder as effects_builder
from tests.support.programs.effects import strategies as effects
from tests.support.programs.strategies import (
    Group,
    Hook,
    Leaf,
    Nested,
    Work,
    bridged_programs,
    parts_of,
    programs,
)
from tests.support.soak.driver import PROCESSES, soak
from tests.support.soak.sites import SITES
from trioagent.testing import RaceFound, ScenarioError, explore
from trioagent.testing.races._schedule import KINDS as FAULTS
from trioagent_bridge import choose_loop

SCHEDULES_A_PROGRAM = 100
KINDS = {"plain": programs(), "composed": programs(composed=True), "bridged": bridged_programs()}
KINDS["effects"] = effects.plans()
FEATURES = ("asks", "cap", "confirm", "flaky", "hooks", "keep", "max_seconds", "max_tokens")
FEATURES += ("misfits", "then")
EFFECT_FEATURES = {
    effects.Make: "effects",
    effects.Nap: "sleeps",
    effects.Ask: "asks",
    effects.Together: "lanes side by side",
    effects.Within: "a deadline of the tool's own",
    effects.Race: "a race of waits",
    effects.Take: "steps of a workflow",
}
BRIDGED = {Work: "tool", Hook: "hook", Nested: "runner", Leaf: "model"}


@functools.cache
def drawer_of(kind):
    """Return a function from a seed to a program.

    Left to itself Hypothesis draws runs of near neighbours, so it is given random bytes.
    """
    drawn = []

    @hypothesis.settings(database=None)
    @hypothesis.given(KINDS[kind])
    def collect(program):
        drawn.append(program)

    def draw(seed):
        rng = random.Random(seed)
        while not drawn:
            collect.hypothesis.fuzz_one_input(rng.randbytes(4096))
        return drawn.pop()

    return draw


def features(program):
    if isinstance(program, effects.Plan):
        kinds = {type(part) for part in effects.parts_of(program)}
        return {EFFECT_FEATURES[kind] for kind in kinds & EFFECT_FEATURES.keys()}
    parts = list(parts_of(program.step))
    found = {f"runs nested {max(depth for _, depth in parts)} deep"}
    parts = [program, *(part for part, _ in parts)]
    parts += [hook for part in parts for hook in getattr(part, "hooks", ())]
    for part in parts:
        found |= {part.kind} if isinstance(part, Group) else set()
        found |= {name for name in FEATURES if getattr(part, name, None)}
        if how := getattr(part, "bridged", None):
            found.add(f"an asyncio {BRIDGED[type(part)]}" + f", by a {how}" * (how is not True))
            found |= {"an asyncio cleanup"} if getattr(part, "cleans_up", False) else set()
    if program.bridge:
        found.add(f"a {program.bridge} crossing")
        found |= {f"an asyncio {name}" for name in ("handler", "toolset") if getattr(program, name)}
    return found


def build_and_faults(program, seed):
    if not isinstance(program, effects.Plan):
        return build_of(program), FAULTS
    # No request can land late where the store's clock jumps, so a program has one or the other.
    lands_late = random.Random(seed).random() < 0.7
    faults = [fault for fault in FAULTS if not (lands_late and fault in ("freeze", "clock"))]
    return effects_builder.build_of(program, lands_late=lands_late), faults


def try_program(seed, kind):
    """Return a program as text, its counts, and how it failed if it did."""
    program = drawer_of(kind)(seed)
    build, faults = build_and_faults(program, seed)
    try:
        report = explore(build, faults=faults, budget=SCHEDULES_A_PROGRAM, seeds=[seed])
    except (RaceFound, ScenarioError) as error:
        return repr(program), {}, f"seed {seed}, {kind}: {program}\n{error}"
    counts = {"schedules": report.schedules, "schedules with two faults": report.pairs}
    counts[f"schedules of {kind} programs"] = report.schedules
    counts |= {f"schedules with {what}": report.schedules for what in features(program)}
    counts |= {f"{fault} faults landed": n for fault, n in report.by_kind.items()}
    return repr(program), counts, None


def prepare_process(kinds):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if "bridged" in kinds:
        choose_loop("trio-asyncio")
    gc.freeze()


def outcomes(args):
    """Yield what comes of each program, until there are enough or it is time to end."""
    signalled = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: signalled.append(number))
    deadline = time.monotonic() + 60 * args.minutes
    seeds = range(args.seed, args.seed + math.ceil(args.schedules / SCHEDULES_A_PROGRAM))
    waiting = collections.deque()
    with concurrent.futures.ProcessPoolExecutor(
        args.processes, initializer=prepare_process, initargs=[args.programs]
    ) as pool:
        for seed in seeds:
            if signalled or time.monotonic() > deadline:
                print(f"ended early: go on with --seed {seed}")
                break
            waiting.append(pool.submit(try_program, seed, args.programs[seed % len(args.programs)]))
            if len(waiting) > 4 * args.processes:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", type=int, default=1_000_000)
    parser.add_argument("--minutes", type=float, default=math.inf, help="for the schedules")
    parser.add_argument("--kills", type=int, default=500)
    parser.add_argument("--troubles", type=int, default=0, help="outages, freezes and clock steps")
    parser.add_argument("--stores", nargs="+", choices=SITES, default=["sqlite"], help="to soak")
    parser.add_argument("--seed", type=int, default=0, help="of the first program; they count up")
    parser.add_argument("--programs", nargs="+", choices=KINDS, default=list(KINDS), help="in turn")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    args = parser.parse_args()
    # Each worker of the soak imports this file, and would be killed before it had done any work.
    PROCESSES.set_forkserver_preload(["tests.support.soak.preload", "tests.support.campaign"])
    if "bridged" in args.programs and sys.version_info >= (3, 14):
        parser.error("bridged programs need Python 3.13 or older: leave them out of --programs")

    broken = False
    soaks = [{"kills": args.kills}] * bool(args.kills)
    soaks += [{"troubles": args.troubles}] * bool(args.troubles)
    for store, length in itertools.product(args.stores, soaks):
        report = soak(seed=args.seed, store=store, **length)
        print(*(f"{name}: {count}" for name, count in report.counts.items()), sep="\n")
        print(*report.violations, f"violations on {store}: {len(report.violations)}", sep="\n")
        broken |= bool(report.violations)

    began, counts, failed, seen = time.monotonic(), collections.Counter(), 0, set()
    for done, (program, more, failure) in enumerate(outcomes(args), 1):
        counts.update(more)
        seen.add(program)
        if failure:
            failed += 1
            print(failure, flush=True)
        if done % 100 == 0:
            seconds = time.monotonic() - began
            print(f"{counts['schedules']:,} schedules in {seconds:.0f} s", file=sys.stderr)
    print(*(f"{name}: {count:,}" for name, count in sorted(counts.items())), sep="\n")
    print(f"distinct programs: {len(seen):,}\nraces: {failed}")
    print(f"seconds: {time.monotonic() - began:.0f}")
    return broken or bool(failed)


if __name__ == "__main__":
    sys.exit(main())
