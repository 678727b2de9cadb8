"""This module gives a reply's model, ending, sources and usage in ADK's JSON. It does no I/O."""

from typing import Any

from ... import Citation, ModelMessage, Reasoning, Usage
from ._parts import Json, camel

_FINISH_REASONS: dict[str | None, str] = {
    **dict.fromkeys(("stop", "tool_calls", "refusal"), "STOP"),
    **dict.fromkeys(("length", "context_overflow"), "MAX_TOKENS"),
    "content_filter": "SAFETY",
    "error": "OTHER",
}
# The bridge keeps these fields of ADK's response whole, in the `extra` of a part.
_SOURCES = "grounding_metadata", "citation_metadata"


def about_reply(message: ModelMessage) -> Json:
    """Return the fields that a reply's event has beside its content."""
    usage = message.usage
    fields = {
        "modelVersion": message.model,
        "finishReason": _FINISH_REASONS.get(message.finish),
        "usageMetadata": None if usage.input_tokens is None else _counts(usage),
        "cacheCreationTokenCount": usage.cache_write_tokens,
    }
    return _known(fields) | _sources(message)


def _counts(usage: Usage) -> Json:
    # ADK's clients add the thoughts to the candidates' tokens.
    candidates = max(0, (usage.output_tokens or 0) - (usage.reasoning_tokens or 0))
    counts = {
        "promptTokenCount": usage.input_tokens,
        "cachedContentTokenCount": usage.cache_read_tokens,
        "candidatesTokenCount": candidates,
        "thoughtsTokenCount": usage.reasoning_tokens,
        "totalTokenCount": usage.tokens,
    }
    return _known(counts)


def _sources(message: ModelMessage) -> Json:
    extras = [part.extra for part in message.parts if isinstance(part, Reasoning)]
    kept = {name: extra[name] for extra in extras for name in _SOURCES if name in extra}
    if kept or not message.citations:
        return dict(_in_camel_case(kept))
    citations = [_citation(each, message.text) for each in message.citations]
    return {"citationMetadata": {"citations": citations}}


def _citation(citation: Citation, text: str) -> Json:
    start, end = (
        None if place is None else len(text[:place].encode(errors="replace"))  # ADK counts bytes.
        for place in (citation.start, citation.end)
    )
    return _known(
        {"uri": citation.url, "title": citation.title, "startIndex": start, "endIndex": end}
    )


def _in_camel_case(value: Any) -> Any:
    if isinstance(value, dict):
        return {camel(key): _in_camel_case(item) for key, item in value.items()}
    return list(map(_in_camel_case, value)) if isinstance(value, list) else value


def _known(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
