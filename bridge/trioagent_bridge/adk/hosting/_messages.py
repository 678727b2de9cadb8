"""This module stores any of ADK's messages as ours, and gets it back whole. It does no I/O.

A part that ours cannot hold, such as a link to a video or a function's response, is stored as a
file that has ADK's JSON of it. So it is stored with the run, before ADK has seen it.
"""

import contextlib
import json
import logging

from google.genai import types

from trioagent import File
from trioagent._sealing import unseal

from .._content import UserPart, from_user_parts
from ..context._notes import protected, to_json

logger = logging.getLogger("trioagent")

_MEDIA_TYPE = "application/vnd.trioagent.adk-part+json"


def to_our_parts(message: types.Content) -> list[UserPart]:
    return [_to_our_part(part) for part in message.parts or ()]


def whole_message(message: types.Content | None) -> types.Content | None:
    """Return the message that `to_our_parts` was given, from ADK's form of those parts."""
    if message is None or not any(map(_is_packed, message.parts or ())):
        return message
    return types.Content(role="user", parts=[_unpacked(part) for part in message.parts or ()])


def _to_our_part(part: types.Part) -> UserPart:
    if len(part.model_dump(exclude_none=True)) == 1 and part.text != "" and not _is_packed(part):
        with contextlib.suppress(TypeError, ValueError):
            return from_user_parts([part])[0]
    data = json.dumps(protected({"part": to_json(part)}))
    return File(data.encode(), _MEDIA_TYPE, name="part.json")


def _is_packed(part: types.Part) -> bool:
    return part.inline_data is not None and part.inline_data.mime_type == _MEDIA_TYPE


def _unpacked(part: types.Part) -> types.Part:
    if not (_is_packed(part) and part.inline_data and part.inline_data.data):
        return part
    data = json.loads(part.inline_data.data)
    if "sealed" in data:
        try:
            data = unseal(data["sealed"])
        except LookupError as error:
            logger.error("a message goes without its credential, as %s", error)
    return types.Part.model_validate_json(json.dumps(data["part"]))
