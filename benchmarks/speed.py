"""trioagent beside its peers and bare Trio. Prints Markdown, and its progress to stderr.

uv run --isolated --group peers python benchmarks/speed.py
"""

import argparse
import contextlib
import importlib.metadata
import itertools
import json
import os
import select
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from offline import OFFLINE
from runtimes import CLIENT_JOBS, RUNTIMES, _report, _server
from runtimes._rows import FIRST_RUN, ROWS

# A process that has printed nothing for this many seconds has failed.
PATIENCE = 90


@contextlib.contextmanager
def launched(name, job, url, cache):
    env = {"PYTHONPYCACHEPREFIX": cache, **os.environ, **OFFLINE, "OPENAI_BASE_URL": url}
    # The first would have the import row time the compiler, and the second would drop the checks.
    env |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONOPTIMIZE": ""}
    last = [url] if job[0] in CLIENT_JOBS else [time.time()] if job == FIRST_RUN else []
    with subprocess.Popen(
        [sys.executable, "-m", "runtimes._sample", json.dumps([name, *job, *last])],
        cwd=Path(__file__).parent,
        env=env,
        bufsize=0,  # `select` cannot see a line that waits in a buffer.
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def sample(names, job, url, cache, *, timed=True):
    """Do `job` in a fresh process for each runtime, and return their figures.

    They load side by side. Then, if the job is timed, each works while the others sleep.
    """

    def next_line(name):
        output = processes[name].stdout
        if select.select([output], [], [], PATIENCE)[0]:
            return output.readline()
        processes[name].kill()
        return b""

    def figures_of(name):
        try:
            return json.loads(next_line(name))
        except ValueError:
            print(f"{RUNTIMES[name].title} failed or hung at {job}", file=sys.stderr)
            return {"failed": True}

    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(launched(name, job, url, cache)) for name in names}
        for name in names:
            next_line(name)
        figures = {}
        for name, process in processes.items():
            process.stdin.close()
            if timed:
                figures[name] = figures_of(name)
                process.kill()
                process.wait()
        return figures if timed else {name: figures_of(name) for name in names}


def is_due(taken):
    """Whether a cell needs another sample: not if it has no figure, or has failed twice."""
    failures = sum("failed" in figures for figures in taken)
    return failures < 2 and not any("note" in figures for figures in taken)


def measure(rows, names, repeats, seconds):
    """Return the samples, by row and then by runtime.

    A job is not repeated if, going by its last time, it would end after `seconds` have passed.
    """
    deadline, took = time.monotonic() + seconds, {}
    jobs = {
        row.job: {name: [] for name in names if row.uses_client or RUNTIMES[name].scripted}
        for row in rows.values()
    }
    with _server.serving() as url, tempfile.TemporaryDirectory() as cache:
        if FIRST_RUN in jobs:
            sample(list(jobs[FIRST_RUN]), FIRST_RUN, url, cache, timed=False)  # Caches bytecode.
        for repeat, (job, cells) in itertools.product(range(repeats), jobs.items()):
            began = time.monotonic()
            if repeat and began + took[job] > deadline:
                continue
            first = repeat % len(names)
            due = [n for n in names[first:] + names[:first] if n in cells and is_due(cells[n])]
            for group in [[name] for name in due] if job == FIRST_RUN else [due]:
                results = sample(group, job, url, cache, timed=job[0] != "parked")
                for name, figures in results.items():
                    cells[name].append(figures)
            took[job] = time.monotonic() - began
            print(f"{repeat + 1} of {repeats}:", *job, f"took {took[job]:.0f} s", file=sys.stderr)
    return {key: jobs[row.job] for key, row in rows.items()}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for flag, known in ("--rows", ROWS), ("--runtimes", RUNTIMES):
        parser.add_argument(
            flag, nargs="+", choices=known, default=known, metavar="NAME", help=", ".join(known)
        )
    parser.add_argument("--repeats", type=int, default=3, help="samples for each cell (default: 3)")
    parser.add_argument(
        "--minutes", type=float, default=11, help="repeat no work past this time (default: 11)"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save the raw samples")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be 1 or more")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json cannot be saved, as there is no folder {options.json.parent}")
    names = [name for name in RUNTIMES if name in options.runtimes]
    try:
        versions = _report.versions(names)
    except importlib.metadata.PackageNotFoundError as error:
        parser.error(f"{error.name} is not installed: use the command in --help, or --runtimes")

    rows = {key: ROWS[key] for key in options.rows}
    samples = measure(rows, names, options.repeats, 60 * options.minutes)
    print(_report.markdown(samples, names))
    if options.json:
        options.json.write_text(json.dumps({"versions": versions, "samples": samples}, indent=1))


if __name__ == "__main__":
    main()
