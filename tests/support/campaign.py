"""The long campaign: real kills, then generated programs under the race kit.

It runs on every core, prints its figures, and exits with 1 if anything broke. It keeps its place in
`--file`, so after `--minutes`, a signal or a kill, the same command goes on from there. It refuses
to go on if the source has changed. So a program that raises, crashes or hangs is noted as a failure
and left behind, because the campaign could otherwise never get past it.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import faulthandler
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
import traceback
import warnings
from concurrent.futures.process import BrokenProcessPool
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
from tests.support.soak.driver import PROCESSES, Report, soak
from tests.support.soak.sites import SITES
from tests.support.soak.travel.driver import soak as soak_effects
from trioagent.testing import RaceFound, ScenarioError, explore
from trioagent.testing.races._processes import usable_cores
from trioagent.testing.races._schedule import KINDS as FAULTS
from trioagent_bridge import choose_loop

SCHEDULES_A_PROGRAM = 100
# A program that takes this long has hung. Most take a second.
SECONDS_A_PROGRAM = 600
# The processes are replaced after so many programs, so that nothing can pile up in them for hours.
PROGRAMS_A_POOL = 500
QUEUED_A_PROCESS = 8
KILLS_A_PART = 50
SECONDS_BETWEEN_SAVES = 10
SOAKS = {"tools": soak, "effects": soak_effects}
KILLS_THAT_TELL = {"tools": "kills of a worker inside a tool", "effects": "kills inside an effect"}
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
    """Return a program's digest if it passes, its counts, and how it failed if it did."""
    began, program = time.process_time(), "it could not be drawn"
    faulthandler.dump_traceback_later(SECONDS_A_PROGRAM, exit=True, file=sys.__stderr__)
    try:
        program, has, build, faults = program_of(seed, kind)
        report = explore(build, faults=faults, budget=SCHEDULES_A_PROGRAM, seeds=[seed])
    except (RaceFound, ScenarioError) as error:
        return failed(seed, kind, f"{program}\n{error}")
    except BaseException:
        return failed(seed, kind, f"{program}\n{traceback.format_exc()}")
    finally:
        faulthandler.cancel_dump_traceback_later()
    counts = {"schedules": report.schedules, "schedules with two faults": report.pairs}
    counts[f"schedules of {kind} programs"] = report.schedules
    counts[f"CPU seconds of {kind} programs"] = time.process_time() - began
    counts |= {f"schedules with {what}": report.schedules for what in has}
    counts |= {f"{fault} faults landed": n for fault, n in report.by_kind.items()}
    return hashlib.sha256(program.encode()).hexdigest()[:12], counts, None


def failed(seed, kind, how):
    return None, {"programs that failed": 1}, f"seed {seed}, {kind}: {how}"


def prepare_process(kinds):
    # A signal to the campaign's group must not reach this process. It cannot just ignore SIGTERM,
    # because a pool that has lost one process ends the others with that, and waits for them.
    os.setpgrp()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # It may still write to the terminal.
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

    def soak_on(store):
        kills, troubles = f"{store}: kills", f"{store}: troubles"
        while counts[kills] < args.kills and not is_time_to_end():
            rig = "effects" if counts[kills] // KILLS_A_PART % 2 else "tools"
            part = min(KILLS_A_PART, args.kills - counts[kills])
            report = SOAKS[rig](part, args.seed + counts[kills], store=store)
            # Workers that hang, or that a busy machine starves, break no promise and prove none.
            if part == KILLS_A_PART and not report.counts[KILLS_THAT_TELL[rig]]:
                report.violations.append(f"there were no {KILLS_THAT_TELL[rig]}, out of {part}")
            counts[kills] += part
            note(store, rig, report)
        if (part := args.troubles - counts[troubles]) > 0 and not is_time_to_end():
            report = soak(seed=args.seed + counts[troubles], store=store, troubles=part)
            counts[troubles] += part
            note(store, "troubles", report)

    for store in args.stores:
        try:
            soak_on(store)
        except Refused:
            raise
        except Exception:
            # The next try may well pass, so the file must remember that this one did not.
            note(store, "a soak that raised", Report(violations=[traceback.format_exc()]))


def schedules_left(args, counts):
    forgone = SCHEDULES_A_PROGRAM * counts["programs that failed"]
    return args.schedules - counts["schedules"] - forgone


def run_schedules(args, progress, is_time_to_end):
    """Try the programs that are left. They are counted in order, so their number is the place."""
    counts = progress.counts
    saved_at = time.monotonic()

    def save():
        nonlocal saved_at
        counts["seconds for the schedules"] += time.monotonic() - saved_at
        saved_at = time.monotonic()
        progress.save()
        print(f"{counts['schedules']:,} schedules", file=sys.stderr)

    def note(digest, more, failure):
        counts.update(more, programs=1)
        if failure:
            progress.failures.append(failure)
            print(failure, file=sys.stderr)
        else:
            progress.programs.add(digest)
        if failure or time.monotonic() > saved_at + SECONDS_BETWEEN_SAVES:
            save()

    def seed_and_kind(ahead=0):
        seed = args.seed + counts["programs"] + ahead
        return seed, args.programs[seed % len(args.programs)]

    def is_to_go_on():
        return schedules_left(args, counts) > 0 and not is_time_to_end()

    def try_in_a_pool(processes, programs):
        end, waiting = counts["programs"] + programs, collections.deque()

        def wants_more():
            is_short = SCHEDULES_A_PROGRAM * len(waiting) < schedules_left(args, counts)
            room = min(QUEUED_A_PROCESS * processes, end - counts["programs"])
            return is_short and len(waiting) < room

        with concurrent.futures.ProcessPoolExecutor(
            processes, initializer=prepare_process, initargs=[args.programs]
        ) as pool:
            while counts["programs"] < end and is_to_go_on():
                while wants_more():
                    waiting.append(pool.submit(try_program, *seed_and_kind(len(waiting))))
                note(*waiting.popleft().result())
            save()
            pool.shutdown(cancel_futures=True)

    def find_the_program_that_broke_the_pool():
        """Try by itself each program that the pool may have had, since it does not say which."""
        first, _ = seed_and_kind()
        for _ in range(QUEUED_A_PROCESS * args.processes):
            if not is_to_go_on():
                break
            try:
                try_in_a_pool(1, 1)
            except BrokenProcessPool:
                note(*failed(*seed_and_kind(), "its process crashed or hung"))
                return
        progress.failures.append(
            f"a process crashed or hung at seed {first} or soon after, and did not do so again"
        )
        save()

    while is_to_go_on():
        try:
            try_in_a_pool(args.processes, PROGRAMS_A_POOL)
        except BrokenProcessPool:
            find_the_program_that_broke_the_pool()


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
        # A signal may also reach a soak's workers, so that part must be dropped and not judged.
        # SIGTERM becomes a Ctrl-C, which a soak's Trio run holds back until it is safe to raise.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
        with contextlib.suppress(KeyboardInterrupt):
            run_soaks(args, progress, is_time_to_end)
            for number in signal.SIGINT, signal.SIGTERM:
                signal.signal(number, note_signal)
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
