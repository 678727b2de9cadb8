"""The file in which the long campaign keeps its place and its figures."""

import collections
import fcntl
import hashlib
import json
import os
import platform
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# All that decides what the campaign tries, and how that goes.
SOURCES = ("trioagent/**/*.py", "bridge/**/*.py", "tests/support/**/*.py")
SOURCES += ("tests/bridge/adk/graphs.py", "uv.lock")


class Refused(Exception):
    """This part cannot be added to the campaign in the file."""


def lock(path):
    """Keep other campaigns off a file for as long as this process lives."""
    try:
        # A forked process does not inherit this kind of lock, so a killed campaign frees it.
        fcntl.lockf(os.open(f"{path}.lock", os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        raise Refused(f"another campaign is running on {path}: name another --file") from None


def source_digest():
    digest = hashlib.sha256()
    for path in sorted(path for pattern in SOURCES for path in ROOT.glob(pattern)):
        digest.update(f"{path.relative_to(ROOT)}\0".encode() + path.read_bytes() + b"\0")
    return digest.hexdigest()[:16]


def _commit():
    command = "git", "describe", "--always", "--dirty", "--exclude=*"
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()


class Progress:
    """A campaign so far. A kill loses only what has come since the last `save`.

    `settings` are the options that decide what is tried, which all parts must share.
    """

    def __init__(self, path, **settings):
        self._path = path
        self.basis = {"source": source_digest(), "python": platform.python_version(), **settings}
        saved = json.loads(path.read_text()) if path.exists() else {}
        for name, value in saved.get("basis", {}).items():
            if self.basis[name] != value:
                raise Refused(
                    f"{path} is of a campaign whose {name} was {value}, begun at commit "
                    f"{saved['commit']}, and now that is {self.basis[name]}: go back to it, or "
                    "name another --file"
                )
        self.commit = saved.get("commit") or _commit()
        self.counts = collections.Counter(saved.get("counts"))
        self.failures = saved.get("failures", [])
        self.programs = set(saved.get("programs", ()))

    def save(self):
        if source_digest() != self.basis["source"]:
            raise Refused("the source has changed while the campaign ran: put it back to go on")
        saved = {name: getattr(self, name) for name in ("basis", "commit", "counts", "failures")}
        draft = self._path.with_name(f"{self._path.name}.new")
        with draft.open("w") as file:
            json.dump({**saved, "programs": sorted(self.programs)}, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._path)

    def __str__(self):
        lines = [*self.failures, f"commit: {self.commit}"]
        lines += [f"{name}: {self.basis[name]}" for name in ("source", "python")]
        lines += [f"{name}: {count:,.0f}" for name, count in sorted(self.counts.items())]
        lines += [f"distinct programs: {len(self.programs):,}", f"failures: {len(self.failures)}"]
        return "\n".join(lines)
