"""This module makes and reads the ids of a stream's events, with which a client resumes it.

An id begins with the `seq` of the run's own latest event. It then says how far the stream has come
in each nested run whose call is still open, as in `7;3f2a9c1e=4`. That is needed because the runner
gives such nested runs from their first event. A stream that is resumed leaves out the events that,
by the id, its client already has.
"""

import hashlib
import re

from .. import Event, ToolReport, ToolResult

_ID = re.compile(r"[0-9]{1,10}(?:;[0-9a-f]{8}=[0-9]{1,18})*")
_ENTRY = re.compile(r";(\w+)=(\d+)")
# An id has to fit in a header, so it names at most this many nested runs. A client that resumes
# gets any others from their beginning.
_MOST_NESTED_RUNS = 200


def check_bookmark(id: str) -> str:
    if not _ID.fullmatch(id):
        raise ValueError("must be a whole number, or the id of an event in a stream")
    return id


class Bookmark:
    """How far a client has read. `str` gives it as an id."""

    def __init__(self, id: str) -> None:
        self.seq = int(id.partition(";")[0])
        # Each of these is keyed by a short digest of a nested run's id. `_had` is the last `seq`
        # that the client has, and `_read` the last that the runner has given. `_calls` is the call
        # of the stream's own run that the nested run is under.
        self._had = {tag: int(seq) for tag, seq in _ENTRY.findall(id)}
        self._read: dict[str, int] = {}
        self._calls: dict[str, str] = {}

    def __str__(self) -> str:
        latest = list(self._had.items())[-_MOST_NESTED_RUNS:]
        return f"{self.seq}" + "".join(f";{tag}={seq}" for tag, seq in latest)

    def pass_own(self, event: Event) -> None:
        """Move past an event of the stream's own run."""
        self.seq = event.seq or self.seq
        if isinstance(event, ToolResult | ToolReport) and getattr(event, "status", "") != "running":
            for tag in [tag for tag, call_id in self._calls.items() if call_id == event.call_id]:
                del self._calls[tag], self._had[tag], self._read[tag]

    def pass_nested(self, event: Event, call_id: str) -> bool:
        """Move past an event of a run under a call, and return whether the client is to get it."""
        tag = hashlib.sha256(event.run_id.encode(errors="surrogatepass")).hexdigest()[:8]
        had = self._had.get(tag, 0)
        if event.seq is None:
            return self._read.get(tag, 0) >= had
        self._read[tag], self._calls[tag] = event.seq, call_id
        self._had[tag] = max(had, event.seq)
        return event.seq > had
