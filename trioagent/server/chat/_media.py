"""This module turns a client's attachments into parts, and media and citations into URLs."""

import base64
import re
from collections.abc import Iterable
from typing import TypeAlias

from ... import Citation, File, Image, Text
from .._errors import bad_request
from .._run_inputs import check_part_count

Part: TypeAlias = Text | Image | File

_WEB = re.compile(r"https?://", re.IGNORECASE)
# A browser shows these without running anything. HTML or SVG could act as the client's own page.
_HARMLESS = re.compile(
    r"image/(png|jpeg|gif|webp)|application/pdf|text/plain|(audio|video)/[a-z0-9.-]+"
)
UNKNOWN_TYPE = "application/octet-stream"


def to_message(parts: Iterable[Part]) -> tuple[Part, ...]:
    """Return a user's message. Clients add an empty text to one that has only a file."""
    message = tuple(part for part in parts if part != Text(""))
    if not message:
        raise bad_request("the last message is empty: give it a text or a file")
    check_part_count(message)
    return message


def from_base64(text: str, media_type: str, name: str | None) -> Image | File:
    try:
        data = base64.b64decode(text, validate=True)
    except ValueError:
        raise bad_request("an attachment's data must be in base64") from None
    if media_type.startswith("image/"):
        return Image(data, media_type)
    return File(data, media_type or UNKNOWN_TYPE, name=name or "file")


def from_url(url: str, media_type: str | None, name: str | None) -> Image | File:
    """Return the part for a URL. An image's web address is not fetched, but goes to the model."""
    head, _, data = url.partition(",")
    if head.startswith("data:") and head.endswith(";base64"):
        return from_base64(data, media_type or head[5:].partition(";")[0], name)
    if _WEB.match(url) and media_type is not None and media_type.startswith("image/"):
        return Image(None, media_type, url=url)
    raise bad_request(
        "an attachment must be a data: URL in base64, or an image with an http or https URL"
    )


def url_of(part: Image | File) -> str:
    """Return a URL that is safe to put in a link, and that needs no token."""
    if isinstance(part, Image) and part.url is not None:
        if _WEB.match(part.url):
            return part.url
        head, _, data = part.url.partition(",")
        data = data if head.startswith("data:") and head.endswith(";base64") else ""
    else:
        data = base64.b64encode(part.data or b"").decode()
    shown_as = part.media_type if _HARMLESS.fullmatch(part.media_type) else UNKNOWN_TYPE
    return f"data:{shown_as};base64,{data}"


def link_of(citation: Citation) -> str | None:
    """Return a citation's URL only if it is safe as a link, because a model may write anything."""
    return citation.url if _WEB.match(citation.url or "") else None
