"""This module keeps media that a model has refused out of later turns' requests. It does no I/O.

ADK makes a hosted agent's request from the whole session, so one picture that a server does not
take would fail every later turn. The run that brought the picture still sends it, on a resume too.
"""

from collections.abc import Iterable

from google.genai import types

from trioagent import Note, RunContext, UserMessage
from trioagent.engine._guest import notes_of

from .._content import to_content
from .._results import left_out


def without_refused_media(contents: list[types.Content], ctx: RunContext) -> list[types.Content]:
    """Return `contents`, which ADK shares with its session, with a text for each refused part."""
    if not any(_media_in(content) for content in contents):
        return contents
    refused = _refused_media(ctx)
    return [
        content.model_copy(update={"parts": [_shown(part, refused) for part in content.parts]})
        if content.parts and _media_in(content) & refused
        else content
        for content in contents
    ]


def _refused_media(ctx: RunContext) -> set[object]:
    """Return the media that may have caused a refusal in an earlier run.

    That is the media of the refused run's own messages. If it had none, it is all the media before
    it.
    """
    runs = _refused_runs(each for each in notes_of(ctx.messages) if isinstance(each, Note))
    by_run: dict[str, set[object]] = {}
    for message in ctx.messages:
        if isinstance(message, UserMessage):
            by_run.setdefault(message.run_id, set()).update(_media_in(to_content(message)))
    own = by_run.pop(ctx.run_id, set())
    refused, so_far = set[object](), set[object]()
    for run_id, media in by_run.items():
        so_far |= media
        if run_id in runs:
            refused |= media or so_far
    return refused - own


def _refused_runs(notes: Iterable[Note]) -> set[str]:
    """Return the runs in which an agent was refused, and has said nothing since."""
    refused = set()
    for note in notes:
        if "refused_media" in (data := note.data or {}):
            refused.add((note.run_id, data["refused_media"]))
        elif "content" in data.get("event", ()):
            refused.discard((note.run_id, data["event"].get("author")))
    return {run_id for run_id, _ in refused}


def _media_in(content: types.Content) -> set[object]:
    return set(map(_key_of, content.parts or ())) - {None}


def _key_of(part: types.Part) -> object:
    return part.inline_data.data if part.inline_data else part.file_data and part.file_data.file_uri


def _shown(part: types.Part, refused: set[object]) -> types.Part:
    if (media := part.inline_data or part.file_data) is None or _key_of(part) not in refused:
        return part
    return types.Part(text=left_out(media.mime_type))
