"""This module leaves the media of tools' results out of a hosted agent's request. It does no I/O.

A server may refuse such media, or have no room for it. The agent then goes on without, and its
model is told so. The runtime does the same for its own agents, and tries the same ways in turn.
"""

import hashlib
from collections.abc import Collection, Iterable, Iterator

from google.genai import types

from trioagent import Note

from .._content import with_remarks
from .._results import left_out

KEY = "refused_results"
_SAMPLE = 4096


def refused_so_far(notes: Iterable[Note], author: str) -> set[str]:
    """Return the marks of the media that an agent has had to go without."""
    return {
        mark for note in notes if note.author == author for mark in (note.data or {}).get(KEY, ())
    }


def without_results(contents: list[types.Content], marks: Collection[str]) -> list[types.Content]:
    """Return `contents`, which ADK shares with its session, with words for the marked media."""
    return [
        content.model_copy(update={"parts": [_shown(part, marks) for part in content.parts]})
        if marks and content.parts and any(mark in marks for mark in _marks_in([content]))
        else content
        for content in contents
    ]


def ways_to_send_less(contents: list[types.Content], *, is_too_long: bool) -> list[list[str]]:
    """Return the marks to leave out in each further try. The newest media goes last."""
    said = [place for place, content in enumerate(contents) if content.role == "model"]
    start = said[-1] if said else 0
    fresh = list(_marks_in(contents[start:]))
    older = [mark for mark in _marks_in(contents[:start]) if mark not in fresh]
    ways = [older[: len(older) // 2], older] if is_too_long else [older, fresh]
    return [list(way) for way in dict.fromkeys(map(tuple, [*ways, older + fresh])) if way]


def _marks_in(contents: Iterable[types.Content]) -> Iterator[str]:
    for part in (part for content in contents for part in content.parts or ()):
        if part.function_response:
            yield from map(_mark_of, part.function_response.parts or ())


def _mark_of(media: types.FunctionResponsePart) -> str:
    """Return a short text that identifies a piece of media.

    The id of its call cannot be used, because ADK drops some of those. For speed, only a sample of
    the bytes is hashed.
    """
    link = media.file_data and media.file_data.file_uri
    data = (media.inline_data and media.inline_data.data) or f"{link!a}".encode()
    sample = data[:: max(1, len(data) // _SAMPLE)] + data[-_SAMPLE:]
    return f"{len(data)} {hashlib.sha256(sample).hexdigest()[:16]}"


def _shown(part: types.Part, marks: Collection[str]) -> types.Part:
    if not ((response := part.function_response) and response.parts):
        return part
    kept = [each for each in response.parts if _mark_of(each) not in marks]
    gone = (each.inline_data or each.file_data for each in response.parts if each not in kept)
    told = with_remarks(response.response or {}, [left_out(g.mime_type) for g in gone if g])
    response = response.model_copy(update={"parts": kept or None, "response": told})
    return part.model_copy(update={"function_response": response})
