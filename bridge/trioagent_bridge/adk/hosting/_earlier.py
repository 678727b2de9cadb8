"""This module reads what earlier passes, and earlier tries at this pass, have stored.

It does no I/O. Work that has finished is skipped in one of three ways:

- If it has finished in an earlier pass, ADK knows that from its events, and skips it.
- A node with no output leaves no such event, so we skip it ourselves. Such a node is called
  **quiet**.
- If it has finished in an earlier try at this pass, we give back its stored outcome.
"""

import collections
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from trioagent import Note

from ..context._notes import opened
from ._units import keys_around


class Entry(NamedTuple):
    """A note, with its data decrypted. `place` is its position among the notes of the pass."""

    place: int
    note: Note
    data: Mapping[str, Any]

    @property
    def unit(self) -> str | None:
        """The key of the unit that the note belongs to, if any."""
        key: str | None = self.data.get("done", self.data.get("unit"))
        return key

    @property
    def event_id(self) -> str | None:
        return self.data["event"]["id"] if "event" in self.data else None


class EarlierPasses:
    """What the passes that have ended tell of their nodes, which are known by ADK's paths."""

    def __init__(self, notes: Sequence[Note]) -> None:
        notes_data = [note.data or {} for note in notes]
        # The nodes that code has run with `run_node`.
        self.numbered = {data["runs"] for data in notes_data if "runs" in data}
        self._quiet = collections.Counter(data["quiet"] for data in notes_data if "quiet" in data)

    def take_quiet(self, name: str) -> bool:
        """Return whether a quiet node has finished in an earlier pass, and count it as skipped.

        A node that has finished twice is skipped twice, and runs the third time.
        """
        self._quiet[name] -= 1
        return self._quiet[name] >= 0


class EarlierTries:
    """The notes of one pass, as they were when this try began.

    The recorder takes from here each thing that it comes to, so what is left is what this try has
    yet to catch up with.
    """

    def __init__(self, notes: Sequence[Note]) -> None:
        self.entries = [Entry(place, note, opened(note)) for place, note in enumerate(notes)]
        # The units that have ended, by their keys.
        self.ends: dict[str, Entry] = {}
        # The events that this try has yet to come to, by their ids.
        self.events: dict[str, Entry] = {}
        # The notes of the nodes that code has cancelled, by their keys.
        self.cancels: dict[str, Mapping[str, Any]] = {}
        self._ids_by_text = collections.defaultdict[str, list[str]](list)
        for entry in self.entries:
            if "done" in entry.data:
                self.ends[entry.data["done"]] = entry
            elif "cancels" in entry.data:
                self.cancels[entry.data["cancels"]] = entry.data
            elif entry.event_id is not None:
                self.events[entry.event_id] = entry
                self._ids_by_text[_what_it_says(entry.data["event"])].append(entry.event_id)
            for key in entry.data.get("forgets", ()):
                self.ends.pop(key, None)
                self.cancels.pop(key, None)
        # A finished unit is given back whole, so only the outermost ones are ever asked for.
        self._inside = collections.defaultdict[str, collections.deque[Entry]](collections.deque)
        for entry in self.entries:
            around = keys_around(f"{entry.unit or ''}/")
            if outermost := next((key for key in around if key in self.ends), None):
                self._inside[outermost].append(entry)
        self.turns: list[int] = [self.ends[key].data["turn"] for key in self._inside]
        self.highest_turn: int = max((each.data.get("turn", 0) for each in self.entries), default=0)
        # For each unit, how many finished units at or under it are yet to be given back.
        self._left = collections.Counter(k for key in self._inside for k in keys_around(f"{key}/"))
        # For each unit, how many of its own stored events this try has yet to make. Errors do not
        # count, because ADK makes those events, and the unit does not.
        self._own_events = collections.Counter(
            each.unit for each in self.events.values() if "errorCode" not in each.data["event"]
        )
        self._begun = {k for each in self.entries for k in keys_around(f"{each.unit or ''}/")}

    def seconds_until_cancelled(self, key: str) -> float | None:
        """Return after how many seconds the app's code has cancelled a node in an earlier try.

        Return None unless that code has finished other work since, which may depend on the cancel.
        """
        if (cancel := self.cancels.get(key)) is None or key in self.ends:
            return None
        beside = (end for k, end in self.ends.items() if k.startswith(f"{cancel['unit']}/"))
        has_gone_on = any(end.data["turn"] > cancel["turn"] for end in beside)
        return cancel["seconds"] if has_gone_on else None

    def has_anything_of(self, key: str) -> bool:
        """Return whether an earlier try has stored anything at or under a unit."""
        return key in self._begun

    def has_more_of(self, key: str) -> bool:
        """Return whether an earlier try has got further with a unit than this one has."""
        name, _, count = key.rpartition("#")
        was_retried = bool(name) and self._left[f"{name}#{int(count) + 1}"] > 0
        return was_retried or self._left[key] > 0 or self._own_events[key] > 0

    def note_new_event(self, key: str) -> None:
        """Count an event that matches no stored one as progress of its unit all the same.

        An event that has the time in its text, for example, is different in each try.
        """
        self._own_events[key] -= 1

    def take_event(self, event: Mapping[str, Any]) -> Entry | None:
        """Return the note of an event that has this id, or else of one that says the same."""
        if not self.events:
            return None
        ids = [event["id"], *self._ids_by_text.get(_what_it_says(event), ())]
        entry = next((self.events.pop(each) for each in ids if each in self.events), None)
        if entry is not None:
            self._own_events[entry.unit] -= 1
        return entry

    def take_inside(self, key: str, *, before: str | None = None) -> Iterator[Entry]:
        """Yield the notes at and under a finished unit in order, up to the event with some id."""
        inside = self._inside[key]
        if before is None or before in self.events:
            while inside and not (before and inside[0].event_id == before):
                yield inside.popleft()

    def note_given(self, key: str) -> None:
        """Count a finished unit as given back."""
        self._left.subtract(keys_around(f"{key}/"))


def _what_it_says(event: Mapping[str, Any]) -> str:
    """Return all of an event's JSON that is the same when the same code makes it again."""
    return json.dumps({k: v for k, v in event.items() if k not in ("id", "timestamp")})
