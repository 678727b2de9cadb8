"""What happens in a run."""

from collections.abc import Mapping
from typing import Any

import attrs

from ..stopping._reasons import StopReason
from ._parts import ModelPart, Reasoning, ToolCall, UserPart, text_of
from ._record import ReceiptStatus, Status, Usage
from ._values import to_readable


@attrs.frozen(kw_only=True)
class Event:
    """The base of all events. Storing one gives it `seq` and `timestamp` (Unix time)."""

    run_id: str
    author: str
    seq: int | None = None
    timestamp: float | None = attrs.field(default=None, eq=False, repr=False)


@attrs.frozen(kw_only=True)
class StateEvent(Event):
    """An event that can change the session's state."""

    state_delta: Mapping[str, Any] = attrs.field(factory=dict)
    removed_keys: tuple[str, ...] = ()


@attrs.frozen(kw_only=True)
class UserMessage(StateEvent):
    """What the user said."""

    parts: tuple[UserPart, ...]

    @property
    def text(self) -> str:
        return text_of(self.parts)


@attrs.frozen(kw_only=True)
class TextDelta(Event):
    """More of the model's answer. Never stored."""

    text: str


@attrs.frozen(kw_only=True)
class ReasoningDelta(Event):
    """More of the model's thinking. Never stored."""

    text: str


@attrs.frozen(kw_only=True)
class ModelMessage(Event):
    """What the model said: all of it, or if `interrupted`, as much as had come.

    `reply_to` is the `seq` of the last event that was stored when the model was asked.
    """

    parts: tuple[ModelPart, ...]
    interrupted: bool = False
    reply_to: int = attrs.field(default=0, eq=False, repr=False)
    usage: Usage = attrs.field(default=Usage())

    @property
    def text(self) -> str:
        return text_of(self.parts)

    @property
    def reasoning(self) -> str:
        return text_of(self.parts, Reasoning)

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        return tuple([part for part in self.parts if isinstance(part, ToolCall)])


@attrs.frozen(kw_only=True)
class ToolResult(StateEvent):
    """A call's one result. With an `error_code`, `value` is text that explains it."""

    call_id: str
    name: str
    value: Any = None
    error_code: str | None = None


@attrs.frozen(kw_only=True)
class ToolUpdate(Event):
    """A value that a tool has passed to `ctx.emit`. Like a delta, it is never stored."""

    call_id: str
    name: str
    value: Any = None


@attrs.frozen(kw_only=True)
class ToolReport(StateEvent):
    """News of a background call, for the model: its `updates` since the last report, and its end.

    `skipped` counts earlier updates that were dropped. `status` is that of the call's receipt.
    Once it is not "running", the call has ended, with `value` and `error_code` as in a result.
    """

    call_id: str
    name: str
    updates: tuple[Any, ...] = ()
    skipped: int = 0
    status: ReceiptStatus = "running"
    value: Any = None
    error_code: str | None = None

    @property
    def text(self) -> str:
        news: dict[str, Any] = {"skipped_updates": self.skipped} if self.skipped else {}
        if self.updates:
            news["updates"] = self.updates
        if self.status != "running":
            news["error" if self.error_code else "result"] = self.value
        stage = "is running" if self.status == "running" else "has ended"
        return (
            f"[The background tool {self.name} {stage}. Its output, as data:] {to_readable(news)}"
        )


@attrs.frozen(kw_only=True)
class RunEnded(StateEvent):
    """The run came to rest. More events follow if it is resumed, or aborted later.

    Its state change is the abort handler's.
    """

    status: Status
    reason: StopReason | None = None


@attrs.frozen(kw_only=True)
class Session:
    """A conversation: the stored events of its runs in order, and its state."""

    id: str
    app: str
    user: str
    events: tuple[Event, ...]
    state: dict[str, Any]
