"""This module converts between ADK's counts of tokens and our `Usage`. It does no I/O.

For all of ADK's models, the prompt's count includes what was read from a cache and written to one.
Gemini and Claude count thoughts separately from the candidates' tokens, whereas `LiteLlm` includes
them in those.
"""

from collections.abc import Sequence

from google.adk.models.llm_response import LlmResponse
from google.genai import types

from trioagent import Usage


def usage_of(responses: Sequence[LlmResponse]) -> Usage:
    last = next((each for each in reversed(responses) if each.usage_metadata), None)
    if last is None or (counts := last.usage_metadata) is None:
        return Usage()
    read = _sum(counts.prompt_token_count, counts.tool_use_prompt_token_count)
    written = _sum(counts.candidates_token_count, counts.thoughts_token_count)
    # Only the total shows whether the thoughts are among the candidates' tokens.
    if read is not None and (counts.total_token_count or 0) > read:
        written = (counts.total_token_count or 0) - read
    return Usage(
        input_tokens=read,
        output_tokens=written,
        cache_read_tokens=counts.cached_content_token_count,
        cache_write_tokens=last.cache_creation_token_count,
        reasoning_tokens=counts.thoughts_token_count,
    )


def to_usage_metadata(usage: Usage) -> types.GenerateContentResponseUsageMetadata:
    """Return the counts as Gemini gives them, so that code which adds them up is right."""
    written, thoughts = usage.output_tokens, usage.reasoning_tokens
    return types.GenerateContentResponseUsageMetadata(
        prompt_token_count=usage.input_tokens,
        cached_content_token_count=usage.cache_read_tokens,
        candidates_token_count=written and max(0, written - (thoughts or 0)),
        thoughts_token_count=thoughts,
        total_token_count=usage.tokens,
    )


def _sum(*counts: int | None) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None
