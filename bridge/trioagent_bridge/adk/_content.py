"""This module converts our messages to genai's `Content`, and genai's parts to ours.

It does no I/O. An `origin` names a kind of model. What a provider needs back is kept in `extra`
under its origin, and is given back to that origin alone.
"""

import base64
import contextlib
import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from google.genai import types

from trioagent import (
    Correction,
    EffectNotice,
    File,
    Image,
    ModelMessage,
    ModelRequest,
    Reasoning,
    Summary,
    Text,
    ToolCall,
    ToolReport,
    ToolResult,
    UserMessage,
)

Message: TypeAlias = (
    UserMessage | ModelMessage | ToolResult | ToolReport | Correction | Summary | EffectNotice
)
UserPart: TypeAlias = Text | Image | File
ModelPart: TypeAlias = Text | Reasoning | ToolCall

# This origin matches every one of ADK's models.
ANY_MODEL = "adk "
# ADK makes up an id with this prefix for a call that came without one.
_MADE_UP_ID_PREFIX = "adk-"


def to_contents(messages: Iterable[Message], origin: str | None = None) -> list[types.Content]:
    """Convert a history. The results of one model message share a `Content`."""
    contents: list[types.Content] = []
    results: list[types.Part] | None = None
    for message in messages:
        content = to_content(message, origin)
        if isinstance(message, ToolResult) and results is not None:
            results += content.parts or ()
        else:
            results = content.parts if isinstance(message, ToolResult) else None
            contents.append(content)
    return contents


def to_content(message: Message, origin: str | None = None) -> types.Content:
    """Convert one message. Calls and results carry our ids.

    With no `origin`, the content is for code to read, and not for a model. It then has all of the
    reasoning, and none of any provider's own data.
    """
    match message:
        case UserMessage():
            parts = [user_part(part) for part in message.parts]
        case ModelMessage():
            return to_model_content(message.parts, origin)
        case ToolResult():
            parts = [types.Part(function_response=_response(message))]
        case _:
            parts = [user_part(part) for part in _parts_as_told(message)]
    return types.Content(role="user", parts=parts)


def _parts_as_told(message: Message) -> Sequence[UserPart]:
    """Return the parts that a model is shown for a message, as our own models are shown it."""
    told = ModelRequest(messages=[message]).transcript()
    return next((each.parts for each in told if not isinstance(each, ModelMessage)), [Text("")])


def to_model_content(parts: Sequence[ModelPart], origin: str | None = None) -> types.Content:
    return types.Content(role="model", parts=list(_model_parts(parts, origin)))


def from_model_parts(parts: Iterable[types.Part], origin: str) -> list[ModelPart]:
    """Convert what a model said. Raises `ValueError` for media, which a reply cannot hold."""
    return [ours for part in parts for ours in _from_model_part(part, origin)]


def from_user_parts(parts: Iterable[types.Part]) -> list[UserPart]:
    """Convert what a user said. Raises `ValueError` for a part that a message cannot hold."""
    return [_from_user_part(part) for part in parts]


def to_response_parts(parts: Iterable[UserPart]) -> list[types.FunctionResponsePart] | None:
    """Convert the media among the parts of a result."""
    media = (user_part(part) for part in parts if not isinstance(part, Text))
    return [
        types.FunctionResponsePart.model_validate(each.model_dump(exclude_none=True))
        for each in media
    ] or None


def media_of_response(parts: Iterable[types.FunctionResponsePart] | None) -> list[Image | File]:
    """Convert the media of ADK's response, except for links to files that are no pictures."""
    media: list[Image | File] = []
    for each in parts or ():
        with contextlib.suppress(ValueError):
            ours = _from_user_part(types.Part.model_validate(each.model_dump(exclude_none=True)))
            media += [] if isinstance(ours, Text) else [ours]
    return media


def with_remarks(response: dict[str, Any], remarks: list[str]) -> dict[str, Any]:
    """Return a response that also says which of its media the model is not sent."""
    return response | {"media_left_out": remarks} if remarks else response


def text_of(content: types.Content | None) -> str:
    """Return the text of a content, without its thoughts."""
    parts = content.parts if content else None
    return "".join(part.text for part in parts or () if part.text and not part.thought)


def wrapped(value: object) -> dict[str, Any]:
    """Return a tool's value as ADK's response, which is always a dict."""
    return value if isinstance(value, dict) else {"result": value}


def unwrapped(response: dict[str, Any]) -> Any:
    """Return the value that `wrapped` was given."""
    is_wrapped = response.keys() == {"result"} and not isinstance(response["result"], dict)
    return response["result"] if is_wrapped else response


def own_data(part: Reasoning | ToolCall, origin: str | None) -> dict[str, Any]:
    """Return the part's `extra` if it came from `origin`, and else nothing."""
    theirs = str(part.extra.get("origin"))
    ours = theirs.startswith(ANY_MODEL) if origin == ANY_MODEL else theirs == origin
    return dict(part.extra) if ours else {}


def user_part(part: UserPart) -> types.Part:
    if isinstance(part, Text):
        return types.Part(text=part.text)
    if isinstance(part, Image) and part.url is not None:
        return types.Part(file_data=types.FileData(file_uri=part.url, mime_type=part.media_type))
    name = part.name if isinstance(part, File) else None
    blob = types.Blob(data=part.data, mime_type=part.media_type, display_name=name)
    return types.Part(inline_data=blob)


def _response(result: ToolResult) -> types.FunctionResponse:
    value = copy.deepcopy(result.value)  # ADK's models and callbacks change requests in place.
    parts = _parts_as_told(result) if result.parts else ()
    response = with_remarks(
        {"error": value} if result.error_code else wrapped(value),
        [part.text for part in parts if isinstance(part, Text)],
    )
    return types.FunctionResponse(
        id=result.call_id, name=result.name, response=response, parts=to_response_parts(parts)
    )


def _model_parts(parts: Sequence[ModelPart], origin: str | None) -> Iterator[types.Part]:
    for_text = None
    for part in parts:
        if isinstance(part, Text):
            if part.text:
                yield types.Part(text=part.text, thought_signature=for_text)
            for_text = None
            continue
        data = own_data(part, origin)
        signature = base64.b64decode(data["signature"]) if "signature" in data else None
        if isinstance(part, ToolCall):
            args = copy.deepcopy(dict(part.args))
            call = types.FunctionCall(id=part.id or None, name=part.name, args=args)
            yield types.Part(function_call=call, thought_signature=signature)
        elif "part" in data:
            yield types.Part.model_validate(data["part"])
        elif not part.text:
            for_text = signature
        elif data or origin is None:
            yield types.Part(text=part.text, thought=True, thought_signature=signature)


def _from_model_part(part: types.Part, origin: str) -> Iterator[ModelPart]:
    extra: dict[str, Any] = {"origin": origin}
    if part.thought_signature:
        extra["signature"] = base64.b64encode(part.thought_signature).decode()

    if call := part.function_call:
        if call.id and not call.id.startswith(_MADE_UP_ID_PREFIX):
            extra["id"] = call.id
        yield ToolCall(name=call.name or "", args=call.args or {}, extra=extra)
    elif media := part.inline_data or part.file_data:
        raise ValueError(f"a reply holds text, reasoning and calls, not {media.mime_type}")
    elif part.text and part.thought:
        yield Reasoning(part.text, extra=extra)
    elif part.text:
        # `Text` has no `extra`, so an empty thought before it keeps its signature.
        if part.thought_signature:
            yield Reasoning("", extra=extra)
        yield Text(part.text)
    elif (whole := part.model_dump(mode="json", exclude_none=True)).keys() - {"text", "thought"}:
        # This is hidden thinking, a lone signature, or what a tool did inside the model's server.
        yield Reasoning("", extra={"origin": origin, "part": whole})


def _from_user_part(part: types.Part) -> UserPart:
    blob, link = part.inline_data, part.file_data
    if part.text is not None:
        return Text(part.text)
    if blob and blob.data is not None:
        media_type = blob.mime_type or "application/octet-stream"
        if media_type.startswith("image/"):
            return Image(blob.data, media_type)
        return File(blob.data, media_type, name=blob.display_name or "file")
    if link and link.file_uri and link.mime_type and link.mime_type.startswith("image/"):
        return Image(url=link.file_uri, media_type=link.mime_type)
    fields = ", ".join(part.model_dump(exclude_none=True)) or "an empty part"
    raise ValueError(f"a message holds text, images and the bytes of files, not {fields}")
