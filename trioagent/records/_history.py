"""The fold of a session's events: what the model sees, which calls are open, and the state."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from ._events import Event, ModelMessage, RunEnded, StateEvent, ToolReport, ToolResult, UserMessage
from ._jobs import Jobs
from ._parts import ToolCall
from ._prefix import Prefix
from ._state import Change, is_sessions_own, is_shared

Seen: TypeAlias = UserMessage | ModelMessage | ToolResult | ToolReport


class History:
    """Folded once, then kept up as events are stored, at a cost that does not grow.

    The results of one model message are held back until all have come. They then join the
    messages and the state in call order, so the order in which they came leaves no trace.
    Reports and steering messages come at any time. They wait in an inbox, and take their place
    before the first model message that was asked for after them.
    """

    __slots__ = (
        "_calls",
        "_deferred",
        "_inbox",
        "_messages",
        "_partial",
        "_results",
        "_step",
        "jobs",
        "replies",
        "state",
    )

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self._messages: list[Seen] = []
        self._inbox: tuple[UserMessage | ToolReport, ...] = ()
        self._calls: tuple[ToolCall, ...] = ()
        self._results: dict[str, ToolResult] = {}
        # Reports whose state changes wait for the open calls.
        self._deferred: tuple[ToolReport, ...] = ()
        self._partial: ModelMessage | None = None
        self._step = 0
        self.jobs = Jobs()
        # The session's own keys, as of the latest model message while any call of it is open.
        self.state: dict[str, Any] = {}
        # Whole model messages in the latest run.
        self.replies = 0
        for event in events:
            self.add(event)

    def add(self, event: Event) -> None:
        match event:
            case ToolResult():
                self._results[event.call_id] = event
                if len(self._results) == len(self._calls):
                    for held in self._held_back():
                        self._apply(held, self.state)
                        if isinstance(held, ToolResult):
                            self._messages.append(held)
                    self._calls, self._results, self._deferred = (), {}, ()
            case ModelMessage(interrupted=True):
                self._partial = event
            case ModelMessage():
                self._show(event)
                self._calls, self._partial = event.calls, None
                for call in self._calls:
                    if call.kind != "plain":
                        self.jobs.add_call(call, self.state)
                self.replies += 1
                self._step += 1
            case UserMessage(seq=1):
                self._messages.append(event)
                self._apply(event, self.state)
                self.jobs, self.replies, self._step = Jobs(), 0, 0
            case UserMessage():
                self._inbox += (event,)
            case ToolReport():
                if self.jobs.add_report(event):
                    self._inbox += (event,)
                if self._calls:
                    self._deferred += (event,)
                else:
                    self._apply(event, self.state)
            case RunEnded(status="aborted"):
                if self._partial is not None:
                    self._show(self._partial)
                self._messages += self._inbox
                self._partial, self._inbox = None, ()
                self._apply(event, self.state)

    @property
    def messages(self) -> Sequence[Seen]:
        return Prefix(self._messages, self._inbox)

    @property
    def step(self) -> int:
        """The whole model messages since the last user message."""
        steered = self._inbox and any(isinstance(event, UserMessage) for event in self._inbox)
        return 0 if steered else self._step

    @property
    def answered(self) -> bool:
        """Whether the model has had the last word."""
        return not (self._calls or self._inbox) and isinstance(self._messages[-1], ModelMessage)

    @property
    def open_count(self) -> int:
        return len(self._calls) - len(self._results)

    @property
    def unfinished_calls(self) -> list[ToolCall]:
        """The background calls that have not ended, then the calls that have no result."""
        calls = [job.call for job in self.jobs.live.values()]
        return calls + [call for call in self._calls if call.id not in self._results]

    def latest_state(self) -> dict[str, Any]:
        """Return the session's own keys, with the changes that are held back."""
        state = dict(self.state)
        for event in self._held_back():
            self._apply(event, state)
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

    def _held_back(self) -> list[ToolResult | ToolReport]:
        results = self._results
        return [*(results[call.id] for call in self._calls if call.id in results), *self._deferred]

    def _show(self, message: ModelMessage) -> None:
        while self._inbox and (self._inbox[0].seq or 0) <= message.reply_to:
            if isinstance(self._inbox[0], UserMessage):
                self._step = 0
            self._messages.append(self._inbox[0])
            self._inbox = self._inbox[1:]
        self._messages.append(message)

    def _apply(self, event: StateEvent, state: dict[str, Any]) -> None:
        if event.state_delta or event.removed_keys:
            change_of(event).only(is_sessions_own).apply_to(state)
        self.jobs.note_in_state(event, state)


def change_of(event: StateEvent) -> Change:
    return Change(event.state_delta, event.removed_keys)
