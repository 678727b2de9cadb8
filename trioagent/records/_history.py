"""The fold of a session's events: what the model sees, which calls are open, and the state."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias, overload

from ._events import Event, ModelMessage, RunEnded, StateEvent, ToolResult, UserMessage
from ._parts import ToolCall
from ._state import Change, is_sessions_own, is_shared

Seen: TypeAlias = UserMessage | ModelMessage | ToolResult


class History:
    """Folded once, then kept up as events are stored, at a cost that does not grow.

    The results of one model message are held back until all have come. They then join the
    messages and the state in call order, so the order in which they came leaves no trace.
    """

    __slots__ = ("_calls", "_messages", "_partial", "_results", "replies", "state", "step")

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self._messages: list[Seen] = []
        self._calls: tuple[ToolCall, ...] = ()
        self._results: dict[str, ToolResult] = {}
        self._partial: ModelMessage | None = None
        # The session's own keys, as of the latest model message while any call of it is open.
        self.state: dict[str, Any] = {}
        # Whole model messages in the latest run, and since the latest user message.
        self.replies = 0
        self.step = 0
        for event in events:
            self.add(event)

    def add(self, event: Event) -> None:
        if event.seq == 1:
            self.replies = 0
        match event:
            case ToolResult():
                self._results[event.call_id] = event
                if len(self._results) == len(self._calls):
                    for call in self._calls:
                        self._show(self._results[call.id])
                    self._calls, self._results = (), {}
            case ModelMessage(interrupted=True):
                self._partial = event
            case ModelMessage():
                self._messages.append(event)
                self._calls, self._partial = event.calls, None
                self.replies += 1
                self.step += 1
            case UserMessage():
                self._show(event)
                self.step = 0
            case RunEnded(status="aborted") if self._partial is not None:
                self._messages.append(self._partial)
                self._partial = None

    @property
    def messages(self) -> Sequence[Seen]:
        return _Prefix(self._messages)

    @property
    def open_count(self) -> int:
        return len(self._calls) - len(self._results)

    @property
    def open_calls(self) -> list[ToolCall]:
        return [call for call in self._calls if call.id not in self._results]

    def latest_state(self) -> dict[str, Any]:
        """Return the session's own keys, with the changes of results that are held back."""
        state = dict(self.state)
        for call in self._calls:
            if result := self._results.get(call.id):
                change_of(result).only(is_sessions_own).apply_to(state)
        return state

    def shared_changes(self, events: Sequence[Event]) -> list[Change]:
        """Return what storing `events` next must write to the `app:` and `user:` keys."""
        changes = []
        results = self._results
        for event in events:
            if not (isinstance(event, StateEvent) and (event.state_delta or event.removed_keys)):
                continue
            change = change_of(event).only(is_shared)
            if change and isinstance(event, ToolResult):
                results = {**results, event.call_id: event}
                overruled = self._keys_changed_after(event.call_id, results)
                change = change.only(lambda key: key not in overruled)  # noqa: B023
            if change:
                changes.append(change)
        return changes

    def _keys_changed_after(self, call_id: str, results: dict[str, ToolResult]) -> set[str]:
        keys: set[str] = set()
        for call in itertools.takewhile(lambda call: call.id != call_id, reversed(self._calls)):
            if result := results.get(call.id):
                keys.update(result.state_delta, result.removed_keys)
        return keys

    def _show(self, event: UserMessage | ToolResult) -> None:
        self._messages.append(event)
        if event.state_delta or event.removed_keys:
            change_of(event).only(is_sessions_own).apply_to(self.state)


def change_of(event: StateEvent) -> Change:
    return Change(event.state_delta, event.removed_keys)


class _Prefix(Sequence[Seen]):
    """A list that only ever grows, frozen at its present length without being copied."""

    __slots__ = ("_items", "_length")

    def __init__(self, items: list[Seen]) -> None:
        self._items = items
        self._length = len(items)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Seen]:
        return itertools.islice(self._items, self._length)

    @overload
    def __getitem__(self, index: int) -> Seen: ...
    @overload
    def __getitem__(self, index: slice) -> list[Seen]: ...
    def __getitem__(self, index: int | slice) -> Seen | list[Seen]:
        if isinstance(index, slice):
            return [self._items[i] for i in range(self._length)[index]]
        return self._items[range(self._length)[index]]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))
