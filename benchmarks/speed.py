"""trioagent beside its peers and bare Trio. Prints Markdown, and its progress to stderr.

uv run --isolated --no-dev --group peers python benchmarks/speed.py
"""

import argparse
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from runtimes import RUNTIMES, _report, _server
from runtimes._rows import ROWS

PATIENCE = 600
OFFLINE = {
    "DO_NOT_TRACK": "1",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "NO_GCE_CHECK": "true",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OPENAI_API_KEY": "unused",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
    "no_proxy": "*",
}


def sample(name, job, url, cache):
    """Do `job` in a fresh process, and return its figures."""
    env = {"PYTHONPYCACHEPREFIX": cache, **os.environ, **OFFLINE, "OPENAI_BASE_URL": url}
    # The first would have the import row time the compiler, and the second would drop the checks.
    env |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONOPTIMIZE": ""}
    last = {"chunks": [url], "first_run": [time.time()]}.get(job[0], [])
    done = subprocess.run(
        [sys.executable, "-m", "runtimes._sample", json.dumps([name, *job, *last])],
        cwd=Path(__file__).parent,
        env=env,
        stdout=subprocess.PIPE,
        timeout=PATIENCE,
    )
    if done.returncode:
        sys.exit(f"{RUNTIMES[name].title} failed at {job}: its error is above")
    return json.loads(done.stdout.splitlines()[-1])


def measure(rows, names, repeats):
    """Return the samples, by row and then by runtime."""
    taken = {(row.job, name): [] for row in rows.values() for name in names if name in row.runtimes}
    jobs = dict.fromkeys(job for job, _ in taken)
    with _server.serving() as url, tempfile.TemporaryDirectory() as cache:
        if ("first_run",) in jobs:
            for name in names:
                sample(name, ("first_run",), url, cache)  # Caches its bytecode.
        for repeat in range(repeats):
            first = repeat % len(names)
            for job in jobs:
                for name in names[first:] + names[:first]:
                    cell = taken.get((job, name))
                    if cell is None or (cell and "note" in cell[-1]):
                        continue
                    began = time.perf_counter()
                    cell.append(sample(name, job, url, cache))
                    took = time.perf_counter() - began
                    print(f"{repeat + 1}/{repeats}", *job, name, f"{took:.1f} s", file=sys.stderr)
    return {
        key: {name: taken[row.job, name] for name in names if name in row.runtimes}
        for key, row in rows.items()
    }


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
