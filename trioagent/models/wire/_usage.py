"""This module reads what a reply has cost. Servers differ in the names, and in what they add up."""

from typing import Any

from ...records._events import Usage
from ._fields import field
from ._forms import token_count

_READ = (
    "cached_tokens",
    "prompt_cache_hit_tokens",
    "cache_read_input_tokens",
    "num_cached_tokens",
)
_WRITTEN = ("cache_write_tokens", "cache_creation_tokens", "cache_creation_input_tokens")


def to_usage(usage: dict[str, Any]) -> Usage:
    """Return counts in which the input includes the cache, and the output the thinking."""
    prompt, output, total = (
        token_count(usage.get(f"{name}_tokens")) for name in ("prompt", "completion", "total")
    )
    read = _detail(usage, "prompt_tokens_details", _READ)
    written = _detail(usage, "prompt_tokens_details", _WRITTEN)
    reasoning = _detail(usage, "completion_tokens_details", ("reasoning_tokens",))
    if prompt is not None:
        cached = (read or 0) + (written or 0)
        unexplained = max(0, (total or 0) - prompt - (output or 0))
        # A gateway to Claude may count as Anthropic does, with the cache left out of the prompt.
        if cached > prompt or (cached == unexplained != reasoning):
            prompt += cached
            unexplained = max(0, unexplained - cached)
        # Gemini and xAI bill the thinking as output, and leave it out of `completion_tokens`.
        if unexplained:
            reasoning = reasoning or (None if output is None else unexplained)
            output = (output or 0) + unexplained
    if reasoning and reasoning > (output or 0) and total is None:
        output = (output or 0) + reasoning
    return Usage(
        input_tokens=prompt,
        output_tokens=output,
        cache_read_tokens=read,
        cache_write_tokens=written,
        reasoning_tokens=reasoning,
    )


def _detail(usage: dict[str, Any], group: str, names: tuple[str, ...]) -> int | None:
    """Return a count that has one of several names, in its group or beside the totals."""
    holders = (field(usage, group, dict) or {}, usage)
    counts = (token_count(holder[name]) for holder in holders for name in names if name in holder)
    return max((count for count in counts if count is not None), default=None)
