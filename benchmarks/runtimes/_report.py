"""Samples as Markdown. They come as lists of figures, by row and then by runtime."""

import importlib.metadata
import math
import os
import platform
import sqlite3
import statistics

from . import RUNTIMES
from ._rows import ROWS, SCALES


def versions(names):
    packages = [package for name in names for package in RUNTIMES[name].packages]
    return {
        platform.python_implementation(): platform.python_version(),
        "SQLite": sqlite3.sqlite_version,
        **{package: importlib.metadata.version(package) for package in packages},
    }


def markdown(samples, names):
    """Return the line of versions and two tables, which have a line for each runtime."""
    listed = ", ".join(f"{package} {version}" for package, version in versions(names).items())
    machine = f"{platform.system()} on {platform.machine()}, {os.cpu_count()} cores"
    most = max(len(taken) for cells in samples.values() for taken in cells.values())
    parts = [f"{listed}. {machine}. Each cell is the median of {most} samples, with their range."]
    for title, client in ("Through the HTTP client", True), ("With a scripted model", False):
        keys = [key for key in samples if ROWS[key].uses_client == client]
        lines = [
            [RUNTIMES[name].title, *[_cell(ROWS[key], samples[key][name], most) for key in keys]]
            for name in names
            if keys and name in samples[keys[0]]
        ]
        if lines:
            parts.append(_table([title, *map(_title, keys)], lines))
    if any("†" in part for part in parts):
        parts.append("† This cell has fewer samples, because one failed or the time ran out.")
    return "\n\n".join(parts)


def _table(head, rows):
    lines = [f"| {' | '.join(row)} |" for row in [head, *rows]]
    return "\n".join([lines[0], "|---|" + "--:|" * (len(head) - 1), *lines[1:]])


def _title(key):
    return f"{ROWS[key].title}, {ROWS[key].unit}"


def _number(value):
    places = max(0, 2 - math.floor(math.log10(value))) if value > 0 else 0
    return f"{value:,.{places}f}"


def _cell(row, taken, most):
    if notes := [sample["note"] for sample in taken if "note" in sample]:
        return notes[0]
    values = [sample[row.figure] * SCALES[row.unit] for sample in taken if "failed" not in sample]
    if not values:
        return "failed" if taken else "not measured"
    spread = f" ({_number(min(values))} to {_number(max(values))})" if values[1:] else ""
    return _number(statistics.median(values)) + spread + "†" * (len(values) < most)
