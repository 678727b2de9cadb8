"""This module turns the items of a response into the parts of a reply. It does no I/O.

| Item | Parts |
| --- | --- |
| `reasoning` | `Reasoning`, with the item in its `extra` |
| `message` | `Text`, after an empty `Reasoning` with its id and phase if those are needed |
| `function_call` | `ToolCall` |
| Any other, from a server's tool | An empty `Reasoning`, with the item in its `extra` |

An item is kept in the form that the API takes back, which `_input.py` relies on.
"""

from collections.abc import Iterator, Sequence

import attrs

from ..models.wire._calls import Calls
from ..models.wire._fields import field, objects
from ..models.wire._forms import Json
from ..models.wire._think_tags import ThinkTags
from ..records._parts import Citation, ModelPart, Reasoning, Text

# This stands between two messages of one reply, and between two thoughts.
GAP = "\n\n"

_IMAGE_FIELDS = ("type", "id", "status", "result")


def is_aside(item: Json, *, is_typed: bool) -> bool:
    """Whether a message counts as reasoning. Commentary would spoil an answer that must be JSON."""
    return is_typed and item.get("phase") == "commentary"


class Output:
    """The `parts` and `citations` of one response. With `is_cut`, it met the token limit."""

    def __init__(self, items: Sequence[Json], origin: str, *, is_typed: bool, is_cut: bool) -> None:
        self.parts: list[ModelPart] = []
        self.citations: list[Citation] = []
        self.has_refusal = False
        self._origin = origin
        self._is_typed = is_typed
        self._text_length = 0
        self._has_thought = False

        count = _count_to_send_back(items)
        for index, item in enumerate(items):
            extra: Json = {"origin": origin}
            if index < count:
                extra |= {"item": _to_send_back(item), "place": [index, count]}
            kind = item.get("type")
            if kind == "reasoning":
                self._add_thought(_thought_of(item), extra)
            elif kind == "message":
                self._add_message(item, extra)
            elif kind == "function_call":
                self._add_call(item, extra, is_cut=is_cut and index == len(items) - 1)
            else:
                self._add_thought("", {"item": _to_send_back(item)} | extra)

    def _add_thought(self, text: str, extra: Json) -> None:
        if text or "item" in extra:
            gap = GAP if text and self._has_thought else ""
            self._has_thought |= bool(text)
            self.parts.append(Reasoning(gap + text, extra=extra))

    def _add_message(self, item: Json, extra: Json) -> None:
        contents = objects(item, "content") or [{"text": item.get("content")}]
        texts = [field(c, "text", str) or field(c, "refusal", str) or "" for c in contents]
        if "item" not in extra and (phase := field(item, "phase", str)):
            extra["item"] = {"type": "message", "phase": phase}
        if is_aside(item, is_typed=self._is_typed):
            self._add_thought("".join(texts), extra)
            return
        self.has_refusal |= any(content.get("refusal") for content in contents)

        tags = ThinkTags()
        thought, text = map("".join, zip(tags.feed("".join(texts)), tags.end(), strict=True))
        self._add_thought(thought, {})
        gap = GAP if text and self._text_length else ""
        if "item" in extra:
            self.parts.append(Reasoning("", extra=extra))
        if text:
            self.parts.append(Text(gap + text))
        start = self._text_length + len(gap) - tags.taken
        for content, its_text in zip(contents, texts, strict=True):
            self.citations += _citations(content, start)
            start += len(its_text)
        self._text_length += len(gap + text)

    def _add_call(self, item: Json, extra: Json, *, is_cut: bool) -> None:
        calls = Calls(tools=())  # An item has its name whole, so no tool has to be known.
        calls.add({"id": item.get("call_id"), "function": item})
        # Without this, a call that was cut before its arguments would run with none.
        is_cut = is_cut or item.get("status") == "incomplete"
        for call in calls.finish(self._origin, out_of_tokens=is_cut):
            self.parts.append(attrs.evolve(call, extra={**call.extra, **extra}))


def _count_to_send_back(items: Sequence[Json]) -> int:
    """Return how many items, from the first on, are to be sent back in the whole form.

    It is 0 if the reply has only messages and calls, because the plain form loses nothing of those.
    """
    count = len(items)
    while count and items[count - 1].get("type") == "reasoning":  # Nothing came of this thought.
        count -= 1
    items = items[:count]
    if all(item.get("type") in ("message", "function_call") for item in items):
        return 0
    ids = {field(item, "id", str) for item in items} - {None, ""}
    return count if len(ids) == count and all(map(_stands_alone, items)) else 0


def _stands_alone(item: Json) -> bool:
    """Whether the server can read an item back, although it has stored nothing."""
    kind = field(item, "type", str)
    if kind == "reasoning":
        return bool(item.get("encrypted_content") or item.get("content"))
    return bool(kind)


def _to_send_back(item: Json) -> Json:
    """Return an item without the fields that the API will not take back, or that a part holds."""
    match item.get("type"):
        case "reasoning":
            kept = _only(item, "type", "id", "encrypted_content", "content", "signature")
            return kept | {"summary": objects(item, "summary")}
        case "message":
            return _only(item, "type", "id", "phase")
        case "function_call":
            return _only(item, "type", "id", "namespace")
        case "image_generation_call":
            return {name: item.get(name) for name in _IMAGE_FIELDS}
    return {name: value for name, value in item.items() if name != "created_by"}


def _only(item: Json, *names: str) -> Json:
    return {name: item[name] for name in names if item.get(name)}


def _thought_of(item: Json) -> str:
    """Return the reasoning itself if the server shows it, and else its summary."""
    whole = "".join([field(part, "text", str) or "" for part in objects(item, "content")])
    summary = (field(part, "text", str) for part in objects(item, "summary"))
    return whole or GAP.join(filter(None, summary))


def _citations(content: Json, offset: int) -> Iterator[Citation]:
    for note in objects(content, "annotations"):
        url = field(note, "url", str)
        title = field(note, "title", str) or field(note, "filename", str)
        if url or title:
            # A file's citation has only the place where it is to be put.
            index = field(note, "index", int)
            start, end = (note.get(name, index) for name in ("start_index", "end_index"))
            if type(start) is int and type(end) is int and 0 <= start + offset <= end + offset:
                yield Citation(url=url, title=title, start=start + offset, end=end + offset)
            else:
                yield Citation(url=url, title=title)
