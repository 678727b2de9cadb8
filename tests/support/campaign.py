"""The long campaign: real kills, then generated programs under the race kit.

It runs on every core, prints its figures, and exits with 1 if anything broke. It keeps its place in
`--file`, so after `--minutes`, a signal or a kill, the same command goes on from there. It refuses
to go on if the source has changed.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import functools
import gc
import hashlib
import importlib
import logging
import math
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import warnings
from pathlib import Path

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
from tests.support.progress import Progress, Refused, lock
from tests.support.soak.driver import PROCESSES, soak
from tests.support.soak.sites import SITES
from tests.support.soak.travel.driver import soak as soak_effects
from trioagent.testing import RaceFound, ScenarioError, explore
from trioagent.testing.races._processes import usable_cores
from trioagent.testing.races._schedule import KINDS as FAULTS
from trioagent_bridge import choose_loop

SCHEDULES_A_PROGRAM = 100
KILLS_A_PART = 50
SECONDS_BETWEEN_SAVES = 10
SOAKS = {"tools": soak, "effects": soak_effects}
# The kinds of program, in the order in which they take turns. ADK's graphs are a few fixed apps,
# so they get the fewest turns.
MIX = [*["effects", "plain", "composed", "effects", "bridged", "plain"] * 4, "graphs"]
NEED_ASYNCIO = {"bridged", "graphs"}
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


def program_of(seed, kind):
    """Return a program as text, its features, its `build`, and the faults to try it with."""
    rng = random.Random(seed)
    if kind == "graphs":
        from tests.support.programs import graphs

        app = rng.choice(graphs.REPLAYABLE)
        return f"the graph {app.__name__}", set(), graphs.build_of(app), FAULTS
    program = drawer_of(kind)(seed)
    if kind != "effects":
        return repr(program), features(program), build_of(program), FAULTS
    # No request can land late where the store's clock jumps, so a program has one or the other.
    lands_late = rng.random() < 0.7
    faults = [fault for fault in FAULTS if not (lands_late and fault in ("freeze", "clock"))]
    build = effects_builder.build_of(program, lands_late=lands_late)
    return repr(program), features(program), build, faults


def try_program(seed, kind):
    """Return a digest of a program, its counts, and how it failed if it did."""
    began = time.process_time()
    program, has, build, faults = program_of(seed, kind)
    digest = hashlib.sha256(program.encode()).hexdigest()[:12]
    try:
        report = explore(build, faults=faults, budget=SCHEDULES_A_PROGRAM, seeds=[seed])
    except (RaceFound, ScenarioError) as error:
        return digest, {"programs that failed": 1}, f"seed {seed}, {kind}: {program}\n{error}"
    counts = {"schedules": report.schedules, "schedules with two faults": report.pairs}
    counts[f"schedules of {kind} programs"] = report.schedules
    counts[f"CPU seconds of {kind} programs"] = time.process_time() - began
    counts |= {f"schedules with {what}": report.schedules for what in has}
    counts |= {f"{fault} faults landed": n for fault, n in report.by_kind.items()}
    return digest, counts, None


def prepare_process(kinds):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=end_with_the_campaign, daemon=True).start()
    if NEED_ASYNCIO & set(kinds):
        choose_loop("trio-asyncio")
    if "graphs" in kinds:
        importlib.import_module("tests.support.programs.graphs")
        # ADK warns of its experimental features, and logs each node that a fault stops.
        warnings.filterwarnings("ignore", r"\[EXPERIMENTAL\]|\w+Agent is deprecated")
        logging.getLogger("google_adk").setLevel(logging.CRITICAL)
    gc.freeze()


def end_with_the_campaign():
    multiprocessing.parent_process().join()
    os._exit(1)


def run_soaks(args, progress, is_time_to_end):
    """Do the soaks that are left. A store's kills go to tools and to effects, a part at a time."""
    counts = progress.counts

    def note(store, rig, report):
        counts.update({f"{store}, {rig}: {name}": n for name, n in report.counts.items()})
        progress.failures += [f"{store}, {rig}: {text}" for text in report.violations]
        progress.save()
        print(f"{store}, {rig}: {len(report.violations)} violations", file=sys.stderr)

    for store in args.stores:
        kills, troubles = f"{store}: kills", f"{store}: troubles"
        while counts[kills] < args.kills and not is_time_to_end():
            rig = "effects" if counts[kills] // KILLS_A_PART % 2 else "tools"
            part = min(KILLS_A_PART, args.kills - counts[kills])
            report = SOAKS[rig](part, args.seed + counts[kills], store=store)
            counts[kills] += part
            note(store, rig, report)
        if (part := args.troubles - counts[troubles]) > 0 and not is_time_to_end():
            report = soak(seed=args.seed + counts[troubles], store=store, troubles=part)
            counts[troubles] += part
            note(store, "troubles", report)


def schedules_left(args, counts):
    forgone = SCHEDULES_A_PROGRAM * counts["programs that failed"]
    return args.schedules - counts["schedules"] - forgone


def run_schedules(args, progress, is_time_to_end):
    """Try the programs that are left. They are counted in order, so their number is the place."""
    counts, waiting = progress.counts, collections.deque()
    saved_at = time.monotonic()

    def save():
        nonlocal saved_at
        counts["seconds for the schedules"] += time.monotonic() - saved_at
        saved_at = time.monotonic()
        progress.save()
        print(f"{counts['schedules']:,} schedules", file=sys.stderr)

    def wants_more():
        is_short = SCHEDULES_A_PROGRAM * len(waiting) < schedules_left(args, counts)
        return is_short and len(waiting) < 8 * args.processes

    with concurrent.futures.ProcessPoolExecutor(
        args.processes, initializer=prepare_process, initargs=[args.programs]
    ) as pool:
        while schedules_left(args, counts) > 0 and not is_time_to_end():
            while wants_more():
                seed = args.seed + counts["programs"] + len(waiting)
                kind = args.programs[seed % len(args.programs)]
                waiting.append(pool.submit(try_program, seed, kind))
            program, more, failure = waiting.popleft().result()
            counts.update(more, programs=1)
            progress.programs.add(program)
            if failure:
                progress.failures.append(failure)
                print(failure, file=sys.stderr)
            if failure or time.monotonic() > saved_at + SECONDS_BETWEEN_SAVES:
                save()
        save()
        pool.shutdown(cancel_futures=True)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--file", type=Path, default=Path("campaign.json"), help="for its place")
    parser.add_argument("--schedules", type=int, default=1_000_000, help="over all parts")
    parser.add_argument("--minutes", type=float, default=math.inf, help="for this part")
    parser.add_argument("--kills", type=int, default=500, help="on each store")
    parser.add_argument("--troubles", type=int, default=16, help="outages, freezes and clock steps")
    parser.add_argument("--stores", nargs="+", choices=SITES, default=["sqlite", "postgres"])
    parser.add_argument("--seed", type=int, default=0, help="of the first program; they count up")
    parser.add_argument(
        "--programs", nargs="+", choices=sorted(set(MIX)), default=MIX, help="in turn"
    )
    parser.add_argument("--processes", type=int, default=usable_cores())
    args = parser.parse_args()
    if NEED_ASYNCIO & set(args.programs) and sys.version_info >= (3, 14):
        parser.error("bridged and graphs need Python 3.13 or older: leave them out of --programs")
    return args


def main():
    args = parse_arguments()
    # Each worker of the soak imports this file, and would be killed before it had done any work.
    PROCESSES.set_forkserver_preload(["tests.support.soak.preload", "tests.support.campaign"])
    deadline, signalled = time.monotonic() + 60 * args.minutes, []

    def is_time_to_end():
        return bool(signalled) or time.monotonic() > deadline

    def note_signal(number, frame):
        signalled.append(number)

    try:
        lock(args.file)
        progress = Progress(args.file, seed=args.seed, programs=args.programs)
        # Ctrl-C also reaches a soak's workers, so that part must be dropped and not judged.
        signal.signal(signal.SIGTERM, note_signal)
        with contextlib.suppress(KeyboardInterrupt):
            run_soaks(args, progress, is_time_to_end)
            signal.signal(signal.SIGINT, note_signal)
            run_schedules(args, progress, is_time_to_end)
    except Refused as error:
        sys.exit(str(error))
    print(progress)
    wanted = {"kills": args.kills, "troubles": args.troubles}.items()
    soaked = all(
        progress.counts[f"{store}: {of}"] >= n for store in args.stores for of, n in wanted
    )
    is_finished = soaked and schedules_left(args, progress.counts) <= 0
    print("finished" if is_finished else "unfinished: run the same command to go on")
    return bool(progress.failures)


if __name__ == "__main__":
    sys.exit(main())
