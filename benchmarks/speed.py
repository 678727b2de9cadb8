"""trioagent beside its peers and bare Trio. Prints Markdown, and its progress to stderr.

uv run --isolated --no-dev --group peers python benchmarks/speed.py
"""

import argparse
import contextlib
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from offline import OFFLINE
from runtimes import FLOOR, OURS, RUNTIMES, _report, _server
from runtimes._rows import FIRST_RUN, ROWS

# A peer gets only this many samples in a row where another peer is this many times better.
ENOUGH, FAR_BEHIND = 3, 2


@contextlib.contextmanager
def launched(name, job, url, cache):
    env = {"PYTHONPYCACHEPREFIX": cache, **os.environ, **OFFLINE, "OPENAI_BASE_URL": url}
    # The first would have the import row time the compiler, and the second would drop the checks.
    env |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONOPTIMIZE": ""}
    last = {"chunks": [url], "first_run": [time.time()]}.get(job[0], [])
    with subprocess.Popen(
        [sys.executable, "-m", "runtimes._sample", json.dumps([name, *job, *last])],
        cwd=Path(__file__).parent,
        env=env,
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
        if line := processes[name].stdout.readline():
            return line
        sys.exit(f"{RUNTIMES[name].title} failed at {job}: its error is above")

    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(launched(name, job, url, cache)) for name in names}
        for name in names:
            next_line(name)
        figures = {}
        for name, process in processes.items():
            process.stdin.close()
            if timed:
                figures[name] = json.loads(next_line(name))
                process.kill()
                process.wait()
        return figures if timed else {name: json.loads(next_line(name)) for name in names}


def is_due(name, row, cells):
    """Whether a cell needs another sample. Most of the time goes on peers that are far behind."""
    if name not in cells or any("note" in figures for figures in cells[name]):
        return False
    if name in (OURS, FLOOR) or len(cells[name]) < ENOUGH:
        return True
    leads = _report.leads_over_peers(row, cells[name], cells)
    return min(leads.values()) > 1 / FAR_BEHIND


def measure(rows, names, repeats):
    """Return the samples, by row and then by runtime."""
    jobs = {row.job: {name: [] for name in names if name in row.runtimes} for row in rows.values()}
    with _server.serving() as url, tempfile.TemporaryDirectory() as cache:
        sample(names, FIRST_RUN, url, cache, timed=False)  # Caches their bytecode.
        for repeat in range(repeats):
            first = repeat % len(names)
            for job, cells in jobs.items():
                print(f"{repeat + 1} of {repeats}:", *job, file=sys.stderr)
                due = [
                    name
                    for name in names[first:] + names[:first]
                    if any(is_due(name, row, cells) for row in rows.values() if row.job == job)
                ]
                for group in [[name] for name in due] if job == FIRST_RUN else [due]:
                    results = sample(group, job, url, cache, timed=job[0] != "parked")
                    for name, figures in results.items():
                        cells[name].append(figures)
    return {key: jobs[row.job] for key, row in rows.items()}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for flag, known in ("--rows", ROWS), ("--runtimes", RUNTIMES):
        parser.add_argument(
            flag, nargs="+", choices=known, default=known, metavar="NAME", help=", ".join(known)
        )
    parser.add_argument("--repeats", type=int, default=5, help="samples for each cell (default: 5)")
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

    samples = measure({key: ROWS[key] for key in options.rows}, names, options.repeats)
    print(_report.markdown(samples, names, options.repeats))
    if options.json:
        options.json.write_text(json.dumps({"versions": versions, "samples": samples}, indent=1))


if __name__ == "__main__":
    main()
