"""Copying what an owner shows its readers into another process, by datagrams that may be lost.

The owner's side is a `Feed`, which writes each datagram with only what is new since its last. The
follower's side is a `Mirror`, which takes them strictly in order. After a gap it takes no more, and
asks for a new feed that begins with what it has. So it may lag, but it is never wrong.
"""

import math
import secrets
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, TypeAlias

import attrs

from ..models._reply import Draft
from ..records._codec import decode_event, encode_event
from ..records._events import ToolResult, ToolUpdate
from ..records._limits import UPDATES_FOR_READERS
from ._updates import Latest, ShownUpdate

# A datagram takes no further piece once it has this many characters, so a follower who joins a long
# reply keeps neither the owner's loop nor the database busy for long at a time.
_DATAGRAM_SIZE = 128 * 1024

Json: TypeAlias = dict[str, Any]


class View(Protocol):
    """What the owner of one run shows, and never stores. A journal is one."""

    @property
    def claim(self) -> str: ...
    @property
    def last_seq(self) -> int: ...
    @property
    def nested_commits(self) -> int: ...
    @property
    def drafts(self) -> Mapping[str, Draft]: ...
    @property
    def updates(self) -> Latest[ShownUpdate] | None: ...


class OwnView(View, Protocol):
    """The view of a run that is live in this process."""

    @property
    def run_id(self) -> str: ...
    @property
    def nested(self) -> Mapping[str, "OwnView"]: ...


@attrs.define
class _Progress:
    """How much of one view has been copied, by the owner's own counts."""

    next_update: int = 0
    # By a draft's number and then by each of its texts, how many pieces have been copied.
    pieces: dict[str, dict[str, int]] = attrs.Factory(dict)


class Feed:
    """The datagrams to one mirror, from the `progress` that it has reported."""

    def __init__(self, view: OwnView, *, nested: bool, progress: Json) -> None:
        self.view, self._nested = view, nested
        self._progress = {claim: _Progress(**each) for claim, each in progress.items()}
        # For each view, what the last datagram said of it besides its pieces and updates.
        self._outlines: dict[str, object] = {}
        self._id, self._datagrams, self._room = secrets.token_hex(4), 0, 0

    def next_datagram(self, *, even_if_empty: bool) -> Json | None:
        self._room = _DATAGRAM_SIZE
        views = {view.claim: view for view in self._views(self.view)}
        changes: Json = dict.fromkeys(self._progress.keys() - views.keys())
        for claim in changes:
            del self._progress[claim]
            self._outlines.pop(claim, None)
        changes |= {claim: new for claim, view in views.items() if (new := self._changes_of(view))}
        if not (changes or even_if_empty):
            return None
        self._datagrams += 1
        return {"feed": self._id, "number": self._datagrams - 1, "views": changes}

    def _views(self, view: OwnView) -> Iterator[OwnView]:
        yield view
        for child in view.nested.values() if self._nested else ():
            yield from self._views(child)

    def _changes_of(self, view: OwnView) -> Json | None:
        progress = self._progress.setdefault(view.claim, _Progress())
        drafts = {str(draft.number): draft for draft in view.drafts.values()}
        progress.pieces = {number: progress.pieces.get(number, {}) for number in drafts}
        outline = {
            "run_id": view.run_id,
            "last_seq": view.last_seq,
            "nested_commits": view.nested_commits if self._nested else 0,
            "drafts": {number: [d.author, d.branch, d.since] for number, d in drafts.items()},
        }
        pieces = [
            [number, *more]
            for number, draft in drafts.items()
            for more in self._more_of(draft, progress.pieces[number])
        ]
        updates = list(self._updates_of(view, progress))
        if not (pieces or updates) and self._outlines.get(view.claim) == outline:
            return None
        self._outlines[view.claim] = outline
        return outline | {"pieces": pieces, "updates": updates, "next_update": progress.next_update}

    def _more_of(self, draft: Draft, sent: dict[str, int]) -> Iterator[tuple[str, str, int, str]]:
        texts = {"reasoning": ("", draft.reasoning), "text": ("", draft.text)} | draft.calls
        for key, (name, pieces) in texts.items():
            start = end = sent.get(key, 0)
            while end < len(pieces) and self._room > 0:
                self._room -= len(pieces[end])
                end += 1
            if end > start:
                sent[key] = end
                yield key, name, end, "".join(pieces[start:end])

    def _updates_of(self, view: OwnView, progress: _Progress) -> Iterator[tuple[int, str]]:
        updates = view.updates
        while updates and self._room > 0 and (found := updates.first_from(progress.next_update)):
            progress.next_update, shown = found[0] + 1, found[1]
            text = encode_event(_recast(shown.update, ToolResult))
            self._room -= len(text)
            yield shown.seq, text


@attrs.define(eq=False, repr=False)
class _Copy:
    """A view of a run that is live in another process."""

    claim: str
    last_seq: int = 0
    nested_commits: int = 0
    drafts: dict[str, Draft] = attrs.Factory(dict)
    updates: Latest[ShownUpdate] = attrs.Factory(lambda: Latest(*UPDATES_FOR_READERS))
    progress: _Progress = attrs.Factory(_Progress)

    def take(self, changes: Json) -> None:
        self.last_seq, self.nested_commits = changes["last_seq"], changes["nested_commits"]
        known = {str(draft.number): draft for draft in self.drafts.values()}
        drafts = {
            number: known.get(number)
            or Draft(changes["run_id"], author, branch, 0, number=int(number), since=since)
            for number, (author, branch, since) in changes["drafts"].items()
        }
        self.drafts = {draft.branch: draft for draft in drafts.values()}
        counts = {number: self.progress.pieces.get(number, {}) for number in drafts}
        for number, key, name, count, text in changes["pieces"]:
            draft, counts[number][key] = drafts[number], count
            if key in ("reasoning", "text"):
                getattr(draft, key).append(text)
            else:
                draft.calls.setdefault(key, (name, []))[1].append(text)
        for seq, text in changes["updates"]:
            self.updates.add(ShownUpdate(_recast(decode_event(text), ToolUpdate), seq), len(text))
        self.progress = _Progress(changes["next_update"], counts)


@attrs.define(eq=False, repr=False)
class Mirror:
    """A copy of one run's view, by its claim. With `nested`, those of the runs under it too."""

    run_id: str
    claim: str
    nested: bool
    id: str = attrs.Factory(lambda: secrets.token_hex(8))
    views: dict[str, _Copy] = attrs.Factory(dict)
    # How many gaps it has met. The owner begins a new feed whenever this has grown.
    gaps: int = 0
    # When the owner was last asked, on Trio's clock.
    asked_at: float = -math.inf
    # The feed that it takes datagrams from, and the number of the next.
    _expected: tuple[str, int] | None = None

    def request(self) -> Json:
        """Return the datagram that asks the owner to begin a feed, or to go on with it."""
        progress = {claim: attrs.asdict(view.progress) for claim, view in self.views.items()}
        return {"claim": self.claim, "nested": self.nested, "progress": progress}

    def take(self, datagram: Json) -> bool:
        """Take in a datagram of the latest feed, or return False if one before it was lost."""
        feed, number = datagram["feed"], datagram["number"]
        if (feed, number) != (self._expected or (feed, 0)):
            self.gaps, self._expected = self.gaps + 1, None
            return False
        self._expected = feed, number + 1
        for claim, changes in datagram["views"].items():
            if changes is None:
                self.views.pop(claim, None)
            else:
                self.views.setdefault(claim, _Copy(claim)).take(changes)
        return True


def _recast(event: Any, kind: Any) -> Any:
    """Turn an update into a result or back, because only what is stored has an encoding."""
    return kind(**{field.name: getattr(event, field.name) for field in attrs.fields(ToolUpdate)})
