"""This module follows the events of one response, and shows its text as it comes. It does no I/O.

The last event has the whole response, so the deltas serve mainly to be shown. They are kept too,
because a response that has failed has no output, and some servers never repeat it.
"""

import json
from collections.abc import Callable
from typing import Any

import attrs

from ..models._reply import CallStream
from ..models.wire._failures import too_much
from ..models.wire._fields import field, objects
from ..models.wire._forms import Json
from ..models.wire._think_tags import ThinkTags
from ..records._limits import MAX_MESSAGE_SIZE, MAX_PARTS_PER_MESSAGE, MIB
from ..records._parts import Reasoning, Text
from ._output import GAP, is_aside

_LAST_EVENTS = {
    "response.completed": "completed",
    "response.done": "completed",
    "response.incomplete": "incomplete",
    "response.failed": "failed",
    "response.cancelled": "cancelled",
}
# For each kind of delta, the type of the item that it adds to.
_DELTAS = {
    "response.output_text.delta": "message",
    "response.refusal.delta": "message",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning.delta": "reasoning",
}
# These items can change the world, so a request that has begun one is not made again.
_ACTING = ("mcp_call", "shell_call")


@attrs.define(eq=False, repr=False)
class _Streamed:
    """An item as it was announced or as it ended, and the `pieces` of its text."""

    item: Json
    pieces: list[str] = attrs.Factory(list)
    tags: ThinkTags = attrs.Factory(ThinkTags)
    is_done: bool = False
    shown: CallStream | None = None

    def so_far(self) -> Json:
        if self.is_done:
            return self.item
        kind, text = self.item.get("type"), "".join(self.pieces)
        if kind == "reasoning":
            return {"type": kind, "summary": [{"text": text}]}
        content = {"content": [{"text": text}]} if kind == "message" else {}
        return self.item | content | {"id": None, "status": "incomplete"}


class Stream:
    """A response so far. `response` is set once it has ended.

    `is_typed` says that the answer has to be JSON. Once `is_unrepeatable`, a reader has seen some
    of the reply or the server has acted on it.
    """

    def __init__(self, emit: Callable[[Text | Reasoning], None], *, is_typed: bool) -> None:
        self.response: Json | None = None
        self.is_unrepeatable = False
        self._emit = emit
        self.is_typed = is_typed
        self._size = 0
        self._items: list[_Streamed] = []
        self._open: dict[object, _Streamed] = {}
        self._latest: dict[object, _Streamed] = {}
        self._last_shown: dict[type[Text | Reasoning], object] = {}

    @property
    def complete(self) -> bool:
        return self.response is not None

    def add(self, event: Json) -> None:
        """Take one event, or the response that came in place of a stream."""
        kind = field(event, "type", str)
        if kind in _DELTAS:
            self._add_delta(_DELTAS[kind], event)
        elif kind in ("response.output_item.added", "response.output_item.done"):
            self._add_item(event, is_done=kind.endswith("done"))
        elif kind in _LAST_EVENTS:
            response = field(event, "response", dict) or {}
            if kind not in ("response.completed", "response.done") or not response.get("status"):
                response["status"] = _LAST_EVENTS[kind]
            self._end(response)
        elif kind is None and "output" in event:
            self._end(event)
        else:
            self._grow(len(delta := field(event, "delta", str) or ""))
            if kind == "response.function_call_arguments.delta":
                self._add_arguments(delta, event)

    def call_ids(self) -> list[str]:
        """Return the id by which each call of the response was shown, in order."""
        calls = (each for each in self._items if each.item.get("type") == "function_call")
        return [each.shown.id if each.shown else "" for each in calls]

    def output(self) -> list[Json]:
        """Return the items of the response that has ended."""
        final = objects(self.response or {}, "output")
        streamed = [each.so_far() for each in self._items]
        return final if len(final) >= len(streamed) else streamed

    def _end(self, response: Json) -> None:
        self.response = response
        for item in objects(response, "output"):
            self.is_unrepeatable |= item.get("type") in _ACTING

    def _add_item(self, event: Json, *, is_done: bool) -> None:
        item = field(event, "item", dict) or {}
        # llama.cpp gives its items no index, and some gateways change the id in every event.
        index = field(event, "output_index", int)
        key = field(item, "id", str) or field(item, "call_id", str) if index is None else index
        streamed = self._open.pop(key, None) if is_done else None
        if streamed is None and is_done:
            latest = self._latest.get(field(item, "type", str))
            streamed = latest if latest and not latest.is_done else None
        if streamed is None:
            self._open[key] = streamed = self._begin(item)
        streamed.item, streamed.is_done = item, is_done
        self.is_unrepeatable |= item.get("type") in _ACTING
        self._grow(len(json.dumps(item, ensure_ascii=False)))

    def _begin(self, item: Json) -> _Streamed:
        if len(self._items) == MAX_PARTS_PER_MESSAGE:
            raise too_much(f"{MAX_PARTS_PER_MESSAGE:,} items in one reply")
        self._items.append(streamed := _Streamed(item))
        self._latest[field(item, "type", str)] = streamed
        if item.get("type") == "function_call" and (name := field(item, "name", str)):
            streamed.shown = CallStream(self._emit, name)
        return streamed

    def _add_arguments(self, text: str, event: Json) -> None:
        index = field(event, "output_index", int)
        streamed = self._open.get(field(event, "item_id", str) if index is None else index)
        if (streamed := streamed or self._latest.get("function_call")) and streamed.shown:
            streamed.shown.write(text)

    def _add_delta(self, kind: str, event: Json) -> None:
        if not (text := field(event, "delta", str)):
            return
        self._grow(len(text))
        streamed = self._latest.get(kind) or self._begin({"type": kind})
        streamed.pieces.append(text)
        if kind == "reasoning" or is_aside(streamed.item, is_typed=self.is_typed):
            self._show(Reasoning, text, (streamed, event.get("summary_index")))
        else:
            thought, answer = streamed.tags.feed(text)
            self._show(Reasoning, thought, streamed)
            self._show(Text, answer, streamed)

    def _show(self, kind: type[Text | Reasoning], text: str, source: Any) -> None:
        if text:
            gap = GAP if self._last_shown.get(kind, source) != source else ""
            self._last_shown[kind] = source
            self.is_unrepeatable = True
            self._emit(kind(gap + text))

    def _grow(self, size: int) -> None:
        self._size += size
        # All that comes as deltas comes again when its item is done.
        if self._size > 2 * MAX_MESSAGE_SIZE:
            raise too_much(f"{MAX_MESSAGE_SIZE // MIB} MiB in one reply")
