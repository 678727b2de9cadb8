"""The long campaign: generated programs under the race kit, then real kills.

It runs on every core, prints its figures, and exits with 1 if anything broke.
"""

import argparse
import collections
import concurrent.futures
import gc
import itertools
import os
import random
import sys
import time

import hypothesis
from program_builder import build_of
from programs import Group, parts_of, programs
from soak import soak

from trioagent.testing import RaceFound, ScenarioError, explore

SCHEDULES_A_PROGRAM = 100
PROGRAMS_A_BATCH = 50
FEATURES = ("asks", "cap", "flaky", "hooks", "keep", "max_seconds", "max_tokens", "misfits", "then")


def draw_programs(seed, composed):
    drawn = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        # Hypothesis draws in runs of near neighbours, so most are passed over.
        max_examples=PROGRAMS_A_BATCH * 8,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(programs(composed=composed))
    def collect(program):
        drawn.append(program)

    collect()
    return random.Random(seed).sample(drawn, PROGRAMS_A_BATCH)


def features(program):
    parts = list(parts_of(program.step))
    found = {f"runs nested {max(depth for _, depth in parts)} deep"}
    for part in [program, *(part for part, _ in parts)]:
        found |= {part.kind} if isinstance(part, Group) else set()
        found |= {name for name in FEATURES if getattr(part, name, None)}
    return found


def run_batch(seed, kinds):
    counts, failures, seen = collections.Counter(), [], set()
    drawn = draw_programs(seed, kinds == "composed" or (kinds == "both" and seed % 2 == 1))
    gc.collect()
    gc.freeze()
    for number, program in enumerate(drawn):
        scheduler = seed * PROGRAMS_A_BATCH + number
        try:
            report = explore(build_of(program), budget=SCHEDULES_A_PROGRAM, seeds=[scheduler])
        except (RaceFound, ScenarioError) as error:
            failures.append(f"{program}\n{error}")
            continue
        seen.add(repr(program))
        counts["schedules"] += report.schedules
        counts["schedules with two faults"] += report.pairs
        counts.update({f"schedules with {what}": report.schedules for what in features(program)})
        counts.update({f"{kind} faults landed": n for kind, n in report.by_kind.items()})
    return counts, failures, seen


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", type=int, default=1_000_000)
    parser.add_argument("--kills", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0, help="of the first batch; they count up")
    parser.add_argument("--programs", choices=["plain", "composed", "both"], default="both")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    args = parser.parse_args()

    broken = False
    if args.kills:  # First, as it forks, and the pool has threads.
        report = soak(args.kills, seed=args.seed)
        print(*(f"{name}: {count}" for name, count in report.counts.items()), sep="\n")
        print(*report.violations, f"violations under kills: {len(report.violations)}", sep="\n")
        broken = bool(report.violations)

    began, counts, failed, seen = time.monotonic(), collections.Counter(), 0, set()
    batches = range(
        args.seed, args.seed - args.schedules // -(SCHEDULES_A_PROGRAM * PROGRAMS_A_BATCH)
    )
    with concurrent.futures.ProcessPoolExecutor(args.processes) as pool:
        for more, failures, drawn in pool.map(run_batch, batches, itertools.repeat(args.programs)):
            counts += more
            failed += len(failures)
            seen |= drawn
            for failure in failures:
                print(failure, flush=True)
            seconds = time.monotonic() - began
            print(f"{counts['schedules']:,} schedules in {seconds:.0f} s", file=sys.stderr)
    print(*(f"{name}: {count:,}" for name, count in sorted(counts.items())), sep="\n")
    print(f"distinct programs: {len(seen):,}\nraces: {failed}")
    return broken or bool(failed)


if __name__ == "__main__":
    sys.exit(main())
