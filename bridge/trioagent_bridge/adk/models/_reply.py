"""This module puts a reply together from ADK's `LlmResponse`s. It does no I/O."""

from collections.abc import Iterator, Sequence
from typing import Any

import attrs
from google.adk.models.llm_response import LlmResponse
from google.genai import types

from trioagent import ModelReply, Reasoning, Text, ToolCall

from .._content import ModelPart, from_model_parts
from ._citations import citations_of, sources_of
from ._errors import Explained
from ._usage import usage_of

# ADK has no code for a reply that has filled the model's context, so this one is ours.
OUT_OF_CONTEXT = "CONTEXT_WINDOW_EXCEEDED"

_OUT_OF_TOKENS = "MAX_TOKENS"
_NO_FAULT = (None, "STOP", "FINISH_REASON_UNSPECIFIED", _OUT_OF_TOKENS)
# These are the reasons for which a reply or its prompt is blocked.
_FILTERS = {
    *("SAFETY", "RECITATION", "LANGUAGE", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII"),
    *("IMAGE_SAFETY", "IMAGE_PROHIBITED_CONTENT", "IMAGE_RECITATION", "MODEL_ARMOR", "JAILBREAK"),
}
# ADK's classes for these models pass on a stream that was cut short as if it were whole, so only
# the missing finish reason shows it.
_ALWAYS_GIVE_A_FINISH_REASON = ("adk gemini", "adk anthropic")


def pieces_of(response: LlmResponse) -> Iterator[Text | Reasoning]:
    for part in _parts_of(response):
        if part.text:
            yield Reasoning(part.text) if part.thought else Text(part.text)


def to_reply(responses: Sequence[LlmResponse], origin: str) -> ModelReply:
    """Convert all that a model yielded for one request, or raise `Explained`.

    Its `finish_detail` is in the server's words, which may hold a secret.
    """
    wholes = [response for response in responses if not response.partial]
    if _fault_in(responses):
        return _unfinished(responses)
    try:
        parts = from_model_parts([part for whole in wholes for part in _parts_of(whole)], origin)
    except ValueError as error:
        return _unfinished(responses, f"{error}, so have a tool ask for that")

    if _ends_early(responses, origin):
        raise Explained("was cut off before the end of its reply: try again")
    if has_run_out_of_tokens(responses) and not (parts := _at_the_limit(parts, responses)):
        why = "it ran out of tokens before it had an answer or a whole call"
        return _unfinished(responses, f"{why}, so raise max_output_tokens")
    for whole in wholes:
        if sources := sources_of(whole):
            parts.append(Reasoning("", extra={"origin": origin, **sources}))
    return described(parts, responses)


def hidden_fault(responses: Sequence[LlmResponse], origin: str) -> str | None:
    """Say what is wrong with a streamed reply that ADK would act on as if it were whole."""
    if _ends_early(responses, origin):
        return "a stream that was cut off"
    # ADK's Gemini and Claude make a call of as much of its arguments as has come.
    parts = [part for each in responses if not each.partial for part in _parts_of(each)]
    if has_run_out_of_tokens(responses) and parts and parts[-1].function_call:
        return "a call that max_output_tokens has cut off"
    return None


def has_run_out_of_tokens(responses: Sequence[LlmResponse]) -> bool:
    return _OUT_OF_TOKENS in _all_endings(responses)


def _ends_early(responses: Sequence[LlmResponse], origin: str) -> bool:
    if all(each.partial for each in responses):
        return True
    return (
        origin in _ALWAYS_GIVE_A_FINISH_REASON
        and not _all_endings(responses)
        and (any(each.partial for each in responses) or not any(map(_parts_of, responses)))
    )


def described(parts: Sequence[ModelPart], responses: Sequence[LlmResponse]) -> ModelReply:
    """Return a reply of `parts`, with all else that the responses say about it."""
    text = "".join(part.text for part in parts if isinstance(part, Text))
    return ModelReply(
        parts,
        citations=citations_of(responses, text),
        **bill_of(responses),
        **_ending_of(parts, responses),
    )


def bill_of(responses: Sequence[LlmResponse]) -> dict[str, Any]:
    """Return the fields of a reply that say what it has cost."""
    model = next((each.model_version for each in reversed(responses) if each.model_version), None)
    return {"usage": usage_of(responses), "model": model}


def _fault_in(responses: Sequence[LlmResponse]) -> tuple[str, str | None] | None:
    """Return the code and the message of a bad ending, if there is one."""
    for response in reversed(responses):
        faults = [ending for ending in _endings(response) if ending not in _NO_FAULT]
        if faults or (response.error_message and not any(_endings(response))):
            return str(faults[0]) if faults else "an error", response.error_message
    return None


def _ending_of(parts: Sequence[ModelPart], responses: Sequence[LlmResponse]) -> dict[str, Any]:
    if fault := _fault_in(responses):
        code, message = fault
        finish = "context_overflow" if code == OUT_OF_CONTEXT else "error"
        finish = "content_filter" if code in _FILTERS else finish
        return {"finish": finish, "finish_detail": f"{code} ({message})" if message else code}
    if _OUT_OF_TOKENS in (endings := _all_endings(responses)):
        return {"finish": "length"}
    if "STOP" not in endings:
        return {}
    return {"finish": "tool_calls" if any(isinstance(p, ToolCall) for p in parts) else "stop"}


def _parts_of(response: LlmResponse) -> list[types.Part]:
    return (response.content and response.content.parts) or []


def _unfinished(responses: Sequence[LlmResponse], error: str = "") -> ModelReply:
    """Return a reply that is of no use. Raising an error for it would leave its cost uncounted."""
    # It may have no whole response, or one without the text that had come.
    pieces = [piece for each in responses if each.partial for piece in pieces_of(each)]
    pieces = pieces or [piece for each in responses for piece in pieces_of(each)]
    joined = (
        kind("".join(piece.text for piece in pieces if isinstance(piece, kind)))
        for kind in (Reasoning, Text)
    )
    reply = described([part for part in joined if part.text], responses)
    return attrs.evolve(reply, finish="error", finish_detail=error) if error else reply


def _endings(response: LlmResponse) -> list[str | None]:
    return [getattr(code, "value", code) for code in (response.error_code, response.finish_reason)]


def _all_endings(responses: Sequence[LlmResponse]) -> set[str]:
    return {ending for response in responses for ending in _endings(response) if ending}


def _at_the_limit(parts: list[ModelPart], responses: Sequence[LlmResponse]) -> list[ModelPart]:
    """Keep the text that came before the token limit, but never a call that it may have cut."""
    begun = {call.id for r in responses if r.partial for call in r.get_function_calls()} - {None}
    calls = sum(isinstance(part, ToolCall) for part in parts)
    if calls < len(begun) or all(isinstance(part, Reasoning) for part in parts):
        return []
    if isinstance(last := parts[-1], ToolCall):
        error = "the arguments were cut off at the reply's token limit"
        return [*parts[:-1], attrs.evolve(last, args={}, error=error)]
    return parts
