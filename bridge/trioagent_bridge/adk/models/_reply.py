"""This module puts a reply together from ADK's `LlmResponse`s. It does no I/O."""

from collections.abc import Iterator, Sequence

import attrs
from google.adk.models.llm_response import LlmResponse
from google.genai import types

from trioagent import ModelReply, Reasoning, Text, ToolCall, Usage

from .._content import ModelPart, from_model_parts

_OUT_OF_TOKENS = "MAX_TOKENS"
_NO_FAULT = (None, "STOP", "FINISH_REASON_UNSPECIFIED", _OUT_OF_TOKENS)
# ADK's classes for these models pass on a stream that was cut short as if it were whole, so only
# the missing finish reason shows it.
_ALWAYS_GIVE_A_FINISH_REASON = ("adk gemini", "adk anthropic")
_SOURCES = {"grounding_metadata", "citation_metadata"}


class BadReply(Exception):
    """A reply that cannot be used. Its text completes "the model ...", and may quote the server."""


def pieces_of(response: LlmResponse) -> Iterator[Text | Reasoning]:
    for part in _parts_of(response):
        if part.text:
            yield Reasoning(part.text) if part.thought else Text(part.text)


def to_reply(responses: Sequence[LlmResponse], origin: str) -> ModelReply:
    """Convert all that a model yielded for one request, or raise `BadReply`."""
    _check_faults(responses)
    wholes = [response for response in responses if not response.partial]
    try:
        parts = from_model_parts([part for whole in wholes for part in _parts_of(whole)], origin)
    except ValueError as error:
        raise BadReply(f"sent what cannot be kept ({error}): have a tool ask for it") from None

    endings = {ending for response in responses for ending in _endings(response)} - {None}
    streamed = len(wholes) < len(responses)
    if not wholes or (
        origin in _ALWAYS_GIVE_A_FINISH_REASON and not endings and (streamed or not parts)
    ):
        raise BadReply("was cut off before the end of its reply: try again")
    if _OUT_OF_TOKENS in endings:
        parts = _at_the_limit(parts, responses)
    for whole in wholes:
        if sources := whole.model_dump(mode="json", include=_SOURCES, exclude_none=True):
            parts.append(Reasoning("", extra={"origin": origin, **sources}))
    return ModelReply(parts, usage=usage_of(responses))


def _parts_of(response: LlmResponse) -> list[types.Part]:
    return (response.content and response.content.parts) or []


def _endings(response: LlmResponse) -> list[str | None]:
    return [getattr(code, "value", code) for code in (response.error_code, response.finish_reason)]


def _check_faults(responses: Sequence[LlmResponse]) -> None:
    for response in reversed(responses):
        faults = [ending for ending in _endings(response) if ending not in _NO_FAULT]
        if faults or (response.error_message and not any(_endings(response))):
            detail = f" ({response.error_message})" if response.error_message else ""
            fault = faults[0] if faults else "an error"
            raise BadReply(f"ended with {fault}{detail}: try again, or change what it is asked")


def _at_the_limit(parts: list[ModelPart], responses: Sequence[LlmResponse]) -> list[ModelPart]:
    """Keep the text that came before the token limit, but never a call that it may have cut."""
    begun = {call.id for r in responses if r.partial for call in r.get_function_calls()} - {None}
    calls = sum(isinstance(part, ToolCall) for part in parts)
    if calls < len(begun) or all(isinstance(part, Reasoning) for part in parts):
        raise BadReply(
            "ran out of tokens before it had an answer or a whole call: raise max_output_tokens"
        )
    if isinstance(last := parts[-1], ToolCall):
        error = "the arguments were cut off at the reply's token limit"
        return [*parts[:-1], attrs.evolve(last, args={}, error=error)]
    return parts


def usage_of(responses: Sequence[LlmResponse]) -> Usage:
    counts = next((r.usage_metadata for r in reversed(responses) if r.usage_metadata), None)
    if counts is None:
        return Usage()
    read = _sum(counts.prompt_token_count, counts.tool_use_prompt_token_count)
    written = _sum(counts.candidates_token_count, counts.thoughts_token_count)
    # Some of ADK's models count the thoughts among the candidates' tokens too.
    if read is not None and (counts.total_token_count or 0) > read:
        written = (counts.total_token_count or 0) - read
    return Usage(input_tokens=read, output_tokens=written)


def _sum(*counts: int | None) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None
