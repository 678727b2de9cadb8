"""This module words how a model's reply has ended, what it cites and what it has cost."""

from collections.abc import Iterator

from .. import ModelMessage, Usage
from ._text import brief

_ENDINGS: dict[str | None, str] = {
    "length": "the reply was cut off at its token limit",
    "content_filter": "the reply was cut off by a content filter",
    "context_overflow": "the reply was cut off at the end of the model's context",
    "error": "the reply was cut off by an error",
    "refusal": "the model refused",
}


def ending_of(message: ModelMessage) -> str | None:
    """Say why a reply is not a whole answer, if its model has said so."""
    return _ENDINGS.get(message.finish)


def sources_of(message: ModelMessage) -> Iterator[str]:
    """Name each source once, however many sentences it backs."""
    names = (
        " ".join(filter(None, (each.title and brief(each.title), each.url)))
        or brief(each.quote or "")
        for each in message.citations
    )
    return (f"source: {name}" for name in dict.fromkeys(names) if name)


def usage_of(usage: Usage) -> str:
    cached = {
        "read from a cache": usage.cache_read_tokens,
        "written to a cache": usage.cache_write_tokens,
    }
    counts = [
        ("model calls", usage.model_calls, {}),
        ("input tokens", usage.input_tokens, cached),
        ("output tokens", usage.output_tokens, {"reasoning": usage.reasoning_tokens}),
    ]
    return ", ".join(
        f"{what}: {count}{_breakdown(parts)}" for what, count, parts in counts if count is not None
    )


def _breakdown(parts: dict[str, int | None]) -> str:
    known = ", ".join(f"{count} {what}" for what, count in parts.items() if count)
    return f" ({known})" if known else ""
