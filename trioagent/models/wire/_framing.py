"""This module splits a response's bytes into server-sent events.

httpx2's own parser is not used, because it goes by the Content-Type, and drops whatever is not an
event. Some servers mislabel their streams, and some answer with plain JSON or HTML. This parser
keeps such text, so that it can be read as a reply or quoted in an error.

A server can mark an error by the name of the event or of the field, with nothing in the data to
show it. Both come out as the JSON of an error, so that the reader has only one form to know.
"""

import codecs
import json

from ...records._limits import MAX_MESSAGE_SIZE, MIB
from ._failures import too_much

MAX_EVENT_SIZE = 2 * MAX_MESSAGE_SIZE


class EventParser:
    """A parser of one response, which is fed its bytes as they come."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._data = bytearray()
        self._other = bytearray()
        self._after_cr = False
        self._is_error = False

    @property
    def other(self) -> str:
        """The lines that were no part of any event."""
        return self._other.decode(errors="replace")

    def feed(self, data: bytes) -> list[str]:
        """Return the data of each event that these bytes complete."""
        if self._after_cr:
            data = data.removeprefix(b"\n")
        self._after_cr = data.endswith(b"\r")
        # The lines are split as bytes, because text would also split at a U+2028 inside the JSON.
        lines = data.splitlines()
        unended = lines.pop() if lines and data[-1] not in b"\r\n" else b""
        if lines and self._line:
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        self._line += unended
        events = self._events_in(lines)
        if len(self._line) + len(self._data) + len(self._other) > MAX_EVENT_SIZE:
            raise too_much(f"{MAX_EVENT_SIZE // MIB} MiB in one event")
        return events

    def end(self) -> list[str]:
        """Return the data of a last event that no blank line followed. It may be cut short."""
        return self._events_in([bytes(self._line), b""])

    def _events_in(self, lines: list[bytes]) -> list[str]:
        events = []
        for line in lines:
            if not (line := line.removeprefix(codecs.BOM_UTF8)):
                if self._is_error:
                    self._is_error = False
                    events.append(_as_error(self._data))
                elif event := self._data.decode("utf-8", "replace").strip():
                    events.append(event)
                self._data.clear()
            elif line.startswith(b"data:"):
                self._data += line[5:] + b"\n"
            elif line.startswith(b"event:"):
                self._is_error = line[6:].strip() == b"error"
            elif line.startswith(b"error:"):
                events.append(_as_error(line[6:]))
            elif not line.startswith((b":", b"id:", b"retry:")):
                self._other += line + b"\n"
        return events


def _as_error(data: bytes | bytearray) -> str:
    return json.dumps({"error": data.decode("utf-8", "replace").strip() or "it gave no cause"})
