"""This module saves what LiteLLM knows of a reply and ADK's `LiteLlm` does not pass on.

LiteLLM gives "stop" for every finish reason that OpenAI lacks, such as a network error or a full
context, and keeps the server's own word aside. ADK reads neither that nor a reply's sources.
"""

import re
from collections.abc import AsyncIterator, Sequence
from typing import Any, Self

from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_response import LlmResponse
from google.genai import types

from trioagent import Citation

from .._content import text_of
from ._citations import to_citation_metadata
from ._reply import OUT_OF_CONTEXT

_FULL = re.compile("model_length|context_(window|length)", re.IGNORECASE)
_BROKEN = re.compile(
    "error|abort|insufficient_system|malformed|unexpected_tool|too_many_tool|missing_thought",
    re.IGNORECASE,
)
_NO_REPLY = "the server gave no reply and no finish reason"


class RecordingClient:
    """A wrapper of a `LiteLlm`'s client, which notes one reply's ending and sources."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._stream: Any = None
        self._native_reason = ""
        self._citations: dict[Citation, None] = {}

    @classmethod
    def of(cls, llm: BaseLlm) -> Self | None:
        # The wrapper goes in a copy of the model. So a user's subclass gets none, because whatever
        # it set on that copy would be lost.
        is_adks_own = type(llm).__module__ == "google.adk.models.lite_llm"
        return cls(vars(llm)["llm_client"]) if is_adks_own else None

    async def acompletion(self, **arguments: Any) -> Any:
        answer = await self._client.acompletion(**arguments)
        if not arguments.get("stream"):
            return self._noted(answer)
        self._stream, self._chunks = answer, aiter(answer)
        return self

    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Any:
        return self._noted(await anext(self._chunks))

    def complete(self, responses: Sequence[LlmResponse]) -> None:
        """Write the true ending and the sources on the last of ADK's whole responses."""
        wholes = [each for each in responses if not each.partial]
        if not wholes or (last := wholes[-1]).error_code:
            return
        reason = self._reason()
        if _FULL.search(reason or ""):
            _fail(last, OUT_OF_CONTEXT, reason)
        elif _BROKEN.search(reason or ""):
            _fail(last, "OTHER", reason)
        elif reason is None and not any(each.content and each.content.parts for each in wholes):
            # OpenAI's SDK passes over an error that is not in an event's data.
            _fail(last, "OTHER", _NO_REPLY)
        if self._citations and not (last.citation_metadata or last.grounding_metadata):
            text = "".join(text_of(each.content) for each in wholes)
            last.citation_metadata = to_citation_metadata(list(self._citations), text)

    def _reason(self) -> str | None:
        """Return the server's finish reason, "" if that is unknown, or None if it gave none."""
        names = "received_finish_reason", "intermittent_finish_reason"
        reasons = [self._native_reason or None, *(getattr(self._stream, n, "") for n in names)]
        return next((str(reason) for reason in reasons if reason is not None), None)

    def _noted(self, chunk: Any) -> Any:
        for url in _listed(chunk, "citations"):  # This is Perplexity's form.
            self._cite({"url": url})
        for choice in _listed(chunk, "choices")[:1]:
            native = _get(choice, "provider_specific_fields", "native_finish_reason")
            self._native_reason = native or self._native_reason
            said = _get(choice, "delta") or _get(choice, "message")
            for annotation in _listed(said, "annotations"):
                self._cite(_get(annotation, "url_citation"))
            # Claude's come one by one in a stream, and else as a list for each block of text.
            claudes = _get(said, "provider_specific_fields")
            for block in [[_get(claudes, "citation")], *_listed(claudes, "citations")]:
                for source in block if isinstance(block, list) else ():
                    self._cite(source)
        return chunk

    def _cite(self, source: Any) -> None:
        url, title = _get(source, "url"), _get(source, "title") or _get(source, "document_title")
        url, title = (each if isinstance(each, str) else None for each in (url, title))
        start, end = _get(source, "start_index"), _get(source, "end_index")
        if not (type(start) is type(end) is int and 0 <= start < end):
            start = end = None
        if url or title:
            self._citations[Citation(url=url, title=title, start=start, end=end)] = None


def _fail(response: LlmResponse, code: str, message: str | None) -> None:
    response.finish_reason = types.FinishReason.OTHER
    response.error_code, response.error_message = code, message


def _get(value: Any, *names: str) -> Any:
    """Read a field, of which LiteLLM keeps some in dicts and some in objects."""
    for name in names:
        value = value.get(name) if isinstance(value, dict) else getattr(value, name, None)
    return value


def _listed(value: Any, name: str) -> list[Any]:
    return items if isinstance(items := _get(value, name), list) else []
