"""This module puts tool calls together from their streamed fragments.

A fragment can name its call by an index, an id or a tool's name. Servers differ in which of these
they send and repeat, so none of them is relied on alone.
"""

import json
import re
from collections.abc import Callable, Collection
from typing import Any

import attrs

from ...records._limits import MAX_CALLS_PER_MESSAGE
from ...records._parts import Reasoning, Text, ToolCall
from ...records._values import to_json_value
from .._reply import CallStream
from ._failures import too_much
from ._fields import field

_NOT_BLANK = re.compile(r"\S")
_decode = json.JSONDecoder(strict=False).raw_decode  # Models put raw line breaks in strings.


@attrs.define(eq=False, repr=False)
class _PartialCall:
    """What has arrived of one tool call. `pieces` are those of its arguments."""

    id: str = ""
    name: str = ""
    pieces: list[str] = attrs.Factory(list)
    signature: Any = None
    shown: CallStream | None = None


class Calls:
    """The tool calls of one reply so far. `tools` are the names that the model was given.

    With `emit`, readers are shown the arguments as they come.
    """

    def __init__(
        self, tools: Collection[str], emit: Callable[[Text | Reasoning], None] | None = None
    ) -> None:
        self._tools, self._emit = tools, emit
        self._calls: list[_PartialCall] = []
        self._by_index: dict[int | None, _PartialCall] = {}

    def add(self, fragment: dict[str, Any]) -> int:
        """Take one item of `tool_calls`, and return how many characters that adds."""
        function = field(fragment, "function", dict) or {}
        index = field(fragment, "index", int)
        id = field(fragment, "id", str) or ""
        name = field(function, "name", str) or ""
        piece = function.get("arguments")
        if not isinstance(piece, str):
            piece = "" if piece is None else json.dumps(piece)
        signature = fragment.get("extra_content")
        if not (id or name or piece or signature):
            return 0

        call = self._by_index.get(index)
        longer = self._longer_name(call, id, name) if name and call and call.name else ""
        if call is None or (not longer and _begins_another(call, id, name, piece)):
            if len(self._calls) == MAX_CALLS_PER_MESSAGE:
                raise too_much(f"{MAX_CALLS_PER_MESSAGE:,} tool calls in one reply")
            self._calls.append(call := _PartialCall())
        # A fragment with no index belongs to the latest call.
        self._by_index[index] = self._by_index[None] = call

        before = len(call.id) + len(call.name)
        call.id = call.id or id
        call.name = longer or call.name or name
        # A name may come in pieces too, so a call is shown only once its name seems whole.
        if self._emit and not call.shown and call.name and (piece or call.name in self._tools):
            call.shown = CallStream(self._emit, call.name)
            call.shown.write("".join(call.pieces))
        if piece:
            call.pieces.append(piece)
            if call.shown:
                call.shown.write(piece)
        added = len(call.id) + len(call.name) - before + len(piece)
        if signature:
            call.signature = signature
            added += len(json.dumps(signature))
        return added

    def finish(self, origin: str, *, out_of_tokens: bool) -> list[ToolCall]:
        return [
            _to_call(call, origin, cut=out_of_tokens and call is self._calls[-1])
            for call in self._calls
        ]

    def _longer_name(self, call: _PartialCall, id: str, name: str) -> str:
        """Return the call's name as `name` continues it, or "" if `name` does not continue it."""
        if call.name in self._tools and name in self._tools:
            return ""
        joined = call.name + name
        if any(tool.startswith(joined) for tool in self._tools):
            return joined
        if name == call.name or call.pieces or (id and call.id and id != call.id):
            return ""
        if name.startswith(call.name):  # The server sends all of the name so far each time.
            return name
        return "" if call.name in self._tools or name in self._tools else joined


def _begins_another(call: _PartialCall, id: str, name: str, piece: str) -> bool:
    if not (name and call.name):
        return False
    if name != call.name or (id and call.id and id != call.id):
        return True
    # Two calls of one tool may have the same index and no ids. They are then told apart by their
    # arguments, if each has come as a whole object and the two differ.
    if id or not call.pieces or not (new := _parse(piece)):
        return False
    # After these characters the piece is an inner object. That is tested first, because joining
    # the pieces at each inner object of a long value would take quadratic time.
    if call.pieces[-1].rstrip().endswith((",", ":", "[")):
        return False
    old = _parse("".join(call.pieces))
    return bool(old) and old != new


def _to_call(call: _PartialCall, origin: str, *, cut: bool) -> ToolCall:
    extra: dict[str, Any] = {"origin": origin}
    if call.id:
        extra["id"] = call.id
    if call.signature:
        extra["extra_content"] = call.signature
    try:
        args = to_json_value(_arguments(call.pieces, cut=cut), "the value of the arguments")
    except ValueError as error:
        return ToolCall(name=call.name, error=str(error), extra=extra)
    return ToolCall(id=call.shown.id if call.shown else "", name=call.name, args=args, extra=extra)


def _arguments(pieces: list[str], *, cut: bool) -> dict[str, Any]:
    text = "".join(pieces)
    if (args := _parse(text)) is not None:
        return args
    if cut:
        raise ValueError("the arguments were cut off at the reply's token limit")
    if text.strip() in ("", "null"):
        return {}
    if objects := _objects_in_a_row(text):
        # Some servers send `{}` first, or the whole value again at the end.
        distinct = {json.dumps(each, sort_keys=True): each for each in objects if each}
        if len(distinct) > 1:
            raise ValueError(
                f"the arguments are {len(distinct)} different JSON objects, so nothing ran: "
                "make a call of its own for each"
            )
        return next(iter(distinct.values()), {})
    if (args := _parse(pieces[-1])) is not None and _is_repeat(pieces):
        return args
    raise ValueError("the arguments were cut off, or are not a JSON object")


def _objects_in_a_row(text: str) -> list[dict[str, Any]]:
    """Return the objects that a text is made of, or none if it holds anything else."""
    objects, end = [], 0
    while start := _NOT_BLANK.search(text, end):
        try:
            value, end = _decode(text, start.start())
        except (ValueError, RecursionError):
            return []
        if not isinstance(value, dict):
            return []
        objects.append(value)
    return objects


def _is_repeat(pieces: list[str]) -> bool:
    """Whether the last piece is the whole value again, and not an inner object of a cut one."""
    earlier = "".join(pieces[:-1])
    last = "".join(pieces[-1].split())
    return last.startswith("".join(earlier.split())) or all(map(pieces[-1].startswith, pieces))


def _parse(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
