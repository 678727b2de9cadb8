"""This module puts the media of tools' results where a model will see it. It does no I/O.

ADK keeps such media in the `parts` of a function's response. Only the later Geminis read it there.
Several of ADK's other models drop all or some of it in silence, and each of them reads a user's
media. So for those it follows the results as a message of the user's.
"""

import re
from collections.abc import Iterator

from google.adk.models.base_llm import BaseLlm
from google.genai import types

from .._content import media_of_response, user_part
from .._refusals import adk_classes
from .._results import left_out
from ._kinds import takes_no_audio

# Strict servers want the model to have spoken between the results and a message of the user's.
_WANTS_MEDIA = "(I will go on once I have what the tools have attached.)"
_TAKEN_IN_A_RESPONSE = ("image/png", "image/jpeg", "image/webp", "application/pdf")


def with_media_in_sight(
    contents: list[types.Content], llm: BaseLlm, name: str | None
) -> list[types.Content]:
    """Return contents in which the model called `name` can see the media of the results.

    The contents that are passed in are not changed.
    """
    is_early = re.search(r"gemini-[12]\b(?!.*computer-use)", name or "", re.IGNORECASE)
    in_place = _TAKEN_IN_A_RESPONSE if "Gemini" in adk_classes(llm) and not is_early else ()
    shown: list[types.Content] = []
    attached: list[types.Part] = []
    for content in contents:
        parts = content.parts or []
        if attached and not any(part.function_response for part in parts):
            shown += _after_results(attached)
            attached = []
            if content.role == "user":
                shown[-1].parts = [*(shown[-1].parts or ()), *parts]
                continue
        if any(part.function_response and part.function_response.parts for part in parts):
            parts = [_moving_media(part, attached, in_place, llm) for part in parts]
            content = content.model_copy(update={"parts": parts})
        shown.append(content)
    return shown + _after_results(attached) if attached else shown


def as_text_if_it_is(part: types.Part) -> types.Part:
    """Return a file of text as a text part, because not every model takes such a file."""
    blob = part.inline_data
    if blob and (blob.mime_type or "").startswith(("text/", "application/json")):
        text = (blob.data or b"").decode(errors="replace")
        return types.Part(text=f"{blob.display_name}:\n{text}")
    return part


def _after_results(attached: list[types.Part]) -> list[types.Content]:
    return [
        types.Content(role="model", parts=[types.Part(text=_WANTS_MEDIA)]),
        types.Content(role="user", parts=attached),
    ]


def _moving_media(
    part: types.Part, attached: list[types.Part], in_place: tuple[str, ...], llm: BaseLlm
) -> types.Part:
    if not ((response := part.function_response) and response.parts):
        return part
    kept, moved = [], list[types.Part]()
    for each in response.parts:
        if (blob := each.inline_data) and blob.data and blob.mime_type in in_place:
            # This drops a file's name, which the Gemini API refuses.
            kept += [
                types.FunctionResponsePart.from_bytes(data=blob.data, mime_type=blob.mime_type)
            ]
        else:
            moved += _as_the_users(each, llm)
    if moved:
        attached += [types.Part(text=f"[The tool {response.name} has attached, as data:]"), *moved]
    response = response.model_copy(update={"parts": kept or None})
    return part.model_copy(update={"function_response": response})


def _as_the_users(part: types.FunctionResponsePart, llm: BaseLlm) -> Iterator[types.Part]:
    if link := part.file_data:
        yield types.Part(file_data=types.FileData(file_uri=link.file_uri, mime_type=link.mime_type))
        return
    for media in media_of_response([part]):
        if media.media_type.startswith("audio/") and takes_no_audio(llm):
            yield types.Part(text=left_out(media.media_type, "you cannot be sent audio"))
        else:
            yield as_text_if_it_is(user_part(media))
