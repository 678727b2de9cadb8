"""This module spares a store from decoding a session's pictures and files again at every turn.

The parts of a message are immutable, so every reader can be given the same objects. The rest of an
event is still decoded for each reader, because a reader may change the JSON values in it. Sharing
also saves encoding, because a model remembers the base64 of a part for as long as that part lives.
"""

import collections
import threading
from typing import NamedTuple

import attrs

from ..records._codec import decode_event, encode_event
from ..records._events import Event, ToolReport, ToolResult, UserMessage
from ..records._limits import MIB
from ..records._parts import Text, UserPart

# These count characters of stored text. A smaller event is decoded as quickly as it is looked up.
_LEAST_SIZE = 16 * 1024
_MOST_KEPT = 96 * MIB


class Apart(NamedTuple):
    """An event with media, split into its parts and the stored text of all the rest."""

    text: str
    parts: tuple[UserPart, ...]

    @classmethod
    def of(cls, event: Event) -> "Apart | None":
        if not isinstance(event, (ToolResult, UserMessage, ToolReport)) or not event.parts:
            return None
        if all(isinstance(part, Text) for part in event.parts):
            return None
        return cls(encode_event(attrs.evolve(event, parts=())), event.parts)

    def event(self) -> Event:
        event = decode_event(self.text)
        object.__setattr__(event, "parts", self.parts)  # This is safe, as nobody has seen it yet.
        return event


class KeptMedia:
    """Encodes and decodes the events of a SQL store, and keeps the latest that have media.

    An entry is looked up by the text that the database has returned, so it can never be out of
    date. Any thread may use this object.
    """

    def __init__(self) -> None:
        # A key is the length of a text and its hash, which Python makes with a secret key.
        self._kept = collections.OrderedDict[tuple[int, int], Apart]()
        self._size = 0
        self._lock = threading.Lock()

    def encode(self, event: Event) -> str:
        if len(text := encode_event(event)) >= _LEAST_SIZE:
            self._keep(text, event)
        return text

    def decode(self, text: str) -> Event:
        if len(text) < _LEAST_SIZE:
            return decode_event(text)
        key = len(text), hash(text)
        with self._lock:
            if (apart := self._kept.get(key)) is not None:
                self._kept.move_to_end(key)
        if apart is not None:
            return apart.event()
        self._keep(text, event := decode_event(text))
        return event

    def clear(self) -> None:
        with self._lock:
            self._kept.clear()
            self._size = 0

    def _keep(self, text: str, event: Event) -> None:
        if (apart := Apart.of(event)) is None:
            return
        key = len(text), hash(text)
        with self._lock:
            if self._kept.setdefault(key, apart) is apart:
                self._size += len(text)
            while self._size > _MOST_KEPT:
                (size, _), _ = self._kept.popitem(last=False)
                self._size -= size
