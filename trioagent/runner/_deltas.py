"""Making one reader's deltas, so that those before a model's message add up to that message.

All readers share the pieces of a draft, and each reader only counts how many it has had. Once the
message is stored, whatever a reader has not yet had is taken from the message.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..models._reply import Draft
from ..records._events import ArgumentsDelta, Event, ModelMessage, ReasoningDelta, TextDelta
from ..records._partial_json import UTF_16, rest_of_json
from ..records._values import to_text


class Wanted(NamedTuple):
    """What a reader has asked for, besides the stored events of its run."""

    # Text, reasoning and the updates of tools.
    text: bool
    arguments: bool
    nested: bool


class _TextPosition:
    """How much a reader has had of one text that comes in pieces."""

    __slots__ = ("_count", "_half", "_pieces", "_units")

    def __init__(self) -> None:
        self._count = 0
        self._pieces: Sequence[str] = ()
        # It counts UTF-16 units, because a character that came in two halves is stored joined.
        self._units = 0
        # A first half is held back until the second comes, since no client could show it.
        self._half = ""

    def more(self, pieces: Sequence[str]) -> str | None:
        """Return what is new, or None if no piece is."""
        if not self._count or pieces is self._pieces:
            if len(pieces) == self._count:
                return None
            text = self._half + "".join(pieces[self._count :])
        elif not (text := self.rest("".join(pieces))):
            # The pieces are those of a new mirror, which may have cut the text differently. That
            # mirror does not yet have more than the reader has had.
            return None
        self._pieces, self._count, self._half = pieces, len(pieces), ""
        if text.isascii():
            self._units += len(text)
            return text
        if "\ud800" <= text[-1] <= "\udbff":
            text, self._half = text[:-1], text[-1]
        self._units += len(text.encode(*UTF_16)) // 2
        return to_text(text)

    def text(self) -> str:
        return to_text("".join(self._pieces[: self._count]).removesuffix(self._half))

    def rest(self, whole: str) -> str:
        return whole.encode(*UTF_16)[2 * self._units :].decode(*UTF_16) if self._units else whole


class DeltaTracker:
    """What a reader has been given of the next message of one branch."""

    __slots__ = ("_calls", "_reasoning", "_text", "_wanted")

    def __init__(self, wanted: Wanted) -> None:
        self._wanted = wanted
        self._reasoning, self._text = _TextPosition(), _TextPosition()
        self._calls: dict[str, _TextPosition] = {}

    def more_of(self, draft: Draft) -> Event | None:
        """Return the next delta, with all that has come of one text since the last."""
        if self._wanted.text:
            if draft.reasoning and (more := self._reasoning.more(draft.reasoning)):
                return _delta(ReasoningDelta, draft, more)
            if more := self._text.more(draft.text):
                return _delta(TextDelta, draft, more)
        for call_id, (name, pieces) in draft.calls.items() if self._wanted.arguments else ():
            if (had := self._calls.get(call_id)) is None:
                had = self._calls[call_id] = _TextPosition()
            if (more := had.more(pieces)) is not None:
                return _delta(ArgumentsDelta, draft, more, call_id=call_id, name=name)
        return None

    def rest_of(self, message: ModelMessage) -> list[Event]:
        """Return the deltas that are missing before a stored message."""
        deltas = []
        if self._wanted.text:
            if rest := self._reasoning.rest(message.reasoning):
                deltas.append(_delta(ReasoningDelta, message, rest))
            if rest := self._text.rest(message.text):
                deltas.append(_delta(TextDelta, message, rest))
        for call in message.calls if self._wanted.arguments else ():
            had = self._calls.get(call.id)
            if end := rest_of_json(had.text() if had else "", call.args):
                deltas.append(_delta(ArgumentsDelta, message, end, call_id=call.id, name=call.name))
        return deltas


def _delta(kind: Any, of: Draft | Event, text: str, **call: str) -> Event:
    delta: Event = kind(run_id=of.run_id, author=of.author, branch=of.branch, text=text, **call)
    return delta
