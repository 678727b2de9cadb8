"""This module keeps the bytes of audio and video out of what is stored. It does no I/O."""

from typing import Any

from trioagent import File

_KINDS = ("audio/", "video/")


def without_media(value: Any) -> Any:
    """Return JSON data without the audio and the video that are in it.

    A part that holds some is left out of its list, and any other blob keeps all but its bytes.
    """
    if isinstance(value, list):
        return [without_media(item) for item in value if not _is_media_part(item)]
    if isinstance(value, File) and _is_media_part(value):
        return {"inline_data": {"mime_type": value.media_type}}
    if not isinstance(value, dict):
        return value
    return {k: without_media(v) for k, v in value.items() if not (k == "data" and _is_media(value))}


def _is_media_part(value: object) -> bool:
    if isinstance(value, File):
        return value.media_type.lower().startswith(_KINDS)
    return isinstance(value, dict) and _is_media(value.get("inlineData", value.get("inline_data")))


def _is_media(blob: object) -> bool:
    kind = blob.get("mimeType", blob.get("mime_type")) if isinstance(blob, dict) else None
    return isinstance(kind, str) and kind.lower().startswith(_KINDS)
