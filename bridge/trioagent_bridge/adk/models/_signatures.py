"""This module removes other models' own data from a history, and marks its unsigned calls.

It does no I/O, and leaves its arguments as they are, because ADK shares them with its session.
"""

from collections.abc import Iterable

from google.adk.models.base_llm import BaseLlm
from google.adk.utils.content_utils import SKIP_THOUGHT_SIGNATURE_VALIDATOR
from google.genai import types

from trioagent import ModelMessage

from .._content import ANY_MODEL, Message, to_model_content
from ._kinds import checks_signatures


def without_foreign_data(
    contents: Iterable[types.Content], messages: Iterable[Message], origin: str
) -> list[types.Content]:
    """Take the thoughts, signatures and server tools of other kinds of model out of `contents`.

    ADK has made those of `messages`, with the data of all its models.
    """
    foreign = [
        part
        for message in messages
        if isinstance(message, ModelMessage) and _is_foreign(message, origin)
        for part in to_model_content(message.parts, ANY_MODEL).parts or ()
    ]
    signatures = {part.thought_signature for part in foreign} - {None}
    unreadable = {part.model_dump_json() for part in foreign if _is_private(part)}

    def cleaned(content: types.Content) -> types.Content:
        parts = [
            _signed(part, None) if part.thought_signature in signatures else part
            for part in content.parts or ()
            if not (_is_private(part) and part.model_dump_json() in unreadable)
        ]
        return content.model_copy(update={"parts": parts})

    if not foreign:
        return list(contents)
    kept = (cleaned(each) if each.role == "model" else each for each in contents)
    return [content for content in kept if content.parts]


def with_skip_signatures(
    contents: list[types.Content], llm: BaseLlm, name: str | None
) -> list[types.Content]:
    """Mark the calls that Gemini has not signed, so that the model called `name` takes them."""
    if not checks_signatures(llm, name or llm.model):
        return contents
    return [_with_skip_signature(content) for content in contents]


def _with_skip_signature(content: types.Content) -> types.Content:
    parts = list(content.parts or ())
    # Gemini signs, and checks, only the first of the calls that it makes together.
    first = next((place for place, part in enumerate(parts) if part.function_call), None)
    if first is None or parts[first].thought_signature:
        return content
    parts[first] = _signed(parts[first], SKIP_THOUGHT_SIGNATURE_VALIDATOR)
    return content.model_copy(update={"parts": parts})


def _is_foreign(message: ModelMessage, origin: str) -> bool:
    origins = (getattr(part, "extra", {}).get("origin", origin) for part in message.parts)
    return any(each not in (origin, ANY_MODEL) for each in origins)


def _is_private(part: types.Part) -> bool:
    """Return whether a part of a model's is anything but its answer or a call."""
    return bool(part.thought) or not (part.text or part.function_call)


def _signed(part: types.Part, signature: bytes | None) -> types.Part:
    return part.model_copy(update={"thought_signature": signature})
