"""Samples as Markdown. They come as lists of figures, by row and then by runtime."""

import importlib.metadata
import math
import os
import platform
import sqlite3
import statistics

from . import FLOOR, OURS, RUNTIMES
from ._rows import FLAT, ROWS, SCALES


def versions(names):
    packages = [package for name in names for package in RUNTIMES[name].packages]
    return {
        platform.python_implementation(): platform.python_version(),
        "SQLite": sqlite3.sqlite_version,
        **{package: importlib.metadata.version(package) for package in packages},
    }


def markdown(samples, names, repeats):
    listed = ", ".join(f"{package} {version}" for package, version in versions(names).items())
    machine = f"{platform.system()} on {platform.machine()}, {os.cpu_count()} cores"
    figures = [
        [_title(key), *[_cell(ROWS[key], cells.get(name), repeats) for name in names]]
        for key, cells in samples.items()
    ]
    verdicts = [[ROWS[key].title, *v] for key in samples if (v := _verdict(key, samples))]
    parts = [
        f"{listed}. {machine}. Medians of {repeats}, and their range.",
        _table(["Work", *[RUNTIMES[name].title for name in names]], figures),
    ]
    if "†" in parts[-1]:
        parts.append("† Sampled fewer times, as it is far behind the best peer.")
    if verdicts:
        parts.append(_table(["Work", "Best peer", "trioagent is", "Target", "Result"], verdicts))
    return "\n\n".join(parts)


def _table(head, rows):
    lines = [f"| {' | '.join(row)} |" for row in [head, *rows]]
    return "\n".join([lines[0], "|---|" + "--:|" * (len(head) - 1), *lines[1:]])


def _title(key):
    return f"{ROWS[key].title}, {ROWS[key].unit}"


def _number(value):
    places = max(0, 2 - math.floor(math.log10(value))) if value > 0 else 0
    return f"{value:,.{places}f}"


def _values(row, taken):
    return [sample[row.figure] * SCALES[row.unit] for sample in taken if "note" not in sample]


def _cell(row, taken, repeats):
    if not taken:
        return ""
    if "note" in taken[-1]:
        return taken[-1]["note"]
    values = _values(row, taken)
    spread = f" ({_number(min(values))} to {_number(max(values))})" if values[1:] else ""
    return _number(statistics.median(values)) + spread + "†" * (len(values) < repeats)


def _median(row, taken):
    return statistics.median(_values(row, taken))


def leads_over_peers(row, taken, cells):
    """Return how many times better the samples `taken` are than each peer's."""
    power = 1 if row.figure == "rate" else -1
    return {
        name: (_median(row, taken) / _median(row, theirs)) ** power
        for name, theirs in cells.items()
        if name not in (OURS, FLOOR) and "note" not in theirs[-1]
    }


def _verdict(key, samples):
    row, ours = ROWS[key], samples[key].get(OURS)
    if not ours or "note" in ours[-1]:
        return None
    longest, shortest, limit = FLAT
    if key == longest and shortest in samples:
        growth = _median(row, ours) / _median(ROWS[shortest], samples[shortest][OURS])
        result = "met" if growth <= limit else "missed"
        return ["", f"{growth:.2f} times its round of 100", f"at most {limit}", result]
    if not (leads := leads_over_peers(row, ours, samples[key])):
        return None
    best = min(leads, key=leads.get)
    lead = leads[best]
    ratio = f"{lead:.2f} times better" if lead >= 1 else f"{1 / lead:.2f} times worse"
    peer = RUNTIMES[best].loop if row.job[0] == "bare_cancel" else RUNTIMES[best].title
    if row.target is None:
        return [peer, ratio, "", "" if lead >= 1 else "lost"]
    return [peer, ratio, f"{row.target:g} times", "met" if lead >= row.target else "missed"]
