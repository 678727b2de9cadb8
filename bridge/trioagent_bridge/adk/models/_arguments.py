"""This module shows readers the arguments of calls that ADK streams. It does no I/O.

ADK gives the arguments as values at JSON paths, and may give one string in several pieces. So this
module writes them out as JSON again. That JSON need not be complete, because the runtime takes the
rest from the stored call. If a call has a path or a value that cannot be followed, no more of that
call is shown.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import attrs
from google.adk.models.llm_response import LlmResponse
from google.genai import types

from trioagent import CallStream, ModelReply, Reasoning, Text, ToolCall

_STEP = r"\.(\w+)|\[(\d+)\]|\['([^'\\]*)'\]"
_PATH = re.compile(rf"\$(?:{_STEP})+")


class CallPiece(NamedTuple):
    """More of the arguments of the call that has this number in its reply."""

    number: int
    name: str
    text: str


Show: TypeAlias = Callable[[Text | Reasoning | CallPiece], None]


@attrs.define
class _Call:
    number: int
    name: str
    # The path of the latest value.
    _path: list[str | int] = attrs.Factory(list)
    _in_string: bool = False
    _is_lost: bool = False

    def more(self, argument: types.PartialArg) -> str:
        text = argument.string_value
        if argument.json_path is None:  # The Interactions API passes the JSON on as it comes.
            return text or ""
        value = _json_of(argument)
        self._is_lost |= value is None or not _PATH.fullmatch(argument.json_path)
        if self._is_lost or value is None:
            return ""
        steps = re.findall(_STEP, argument.json_path)
        path: list[str | int] = [int(index) if index else a + b for a, index, b in steps]
        if self._in_string and text is not None and path == self._path:
            return value[1:]
        written = '"' * self._in_string + _way_between(self._path, path) + value
        self._path, self._in_string = path, text is not None
        return written


def _json_of(argument: types.PartialArg) -> str | None:
    """Return a value as JSON. A string is left open."""
    if argument.string_value is not None:
        return json.dumps(argument.string_value, ensure_ascii=False)[:-1]
    if (number := argument.number_value) is not None:
        return json.dumps(int(number) if float(number).is_integer() else number)
    if argument.bool_value is not None or argument.null_value is not None:
        return json.dumps(argument.bool_value)
    return None


def _way_between(old: list[str | int], new: list[str | int]) -> str:
    """Return the JSON that stands between the values at two paths."""
    alike = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(old, new, strict=False))
    shared = len(list(alike)) if old else -1
    text = "".join("]" if isinstance(step, int) else "}" for step in old[:shared:-1])
    for depth, step in itertools.islice(enumerate(new), max(shared, 0), None):
        text += ", " if depth == shared else "[" if isinstance(step, int) else "{"
        text += "" if isinstance(step, int) else f"{json.dumps(step, ensure_ascii=False)}: "
    return text


class PartialCalls:
    """The calls in the partial responses of one reply."""

    def __init__(self) -> None:
        self._count = itertools.count()
        # The latest is also there under None, because Gemini names a call only as it begins.
        self._by_id: dict[str | None, _Call] = {}

    def pieces_of(self, response: LlmResponse) -> Iterator[CallPiece]:
        for given in response.get_function_calls() if response.partial else ():
            call = self._by_id.get(given.id)
            if given.name and not (call and given.id):
                call = _Call(next(self._count), given.name)
                self._by_id[given.id] = self._by_id[None] = call
            if call is not None:
                text = "".join(map(call.more, given.partial_args or ()))
                yield CallPiece(call.number, call.name, text)


class ShownCalls:
    """The calls of one reply that readers are shown. It is used on Trio's thread."""

    def __init__(self, emit: Callable[[Text | Reasoning], None]) -> None:
        self._emit = emit
        self._streams: dict[int, CallStream] = {}
        self._ids_by_name: dict[str, list[str]] = {}

    def show(self, piece: CallPiece) -> None:
        if (stream := self._streams.get(piece.number)) is None:
            stream = self._streams[piece.number] = CallStream(self._emit, piece.name)
            self._ids_by_name.setdefault(piece.name, []).append(stream.id)
        stream.write(piece.text)

    def with_ids(self, reply: ModelReply) -> ModelReply:
        """Return the reply, with each call under the id by which it was shown."""
        parts = list(reply.parts)
        for index, part in enumerate(parts):
            if isinstance(part, ToolCall) and (ids := self._ids_by_name.get(part.name)):
                parts[index] = attrs.evolve(part, id=ids.pop(0) or part.id)
        return attrs.evolve(reply, parts=parts) if self._streams else reply
