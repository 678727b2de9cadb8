"""This module converts the sources in ADK's responses to our citations. It does no I/O.

Google counts the bytes of a reply's text in UTF-8, and a `Citation` counts its characters.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import pydantic
from google.adk.models.llm_response import LlmResponse
from google.genai import types

from trioagent import Citation

# A source is cited again for each sentence that it backs, and its text may be a whole page.
_MAX_QUOTE = 1000


# These fields of a response are kept whole, in the `extra` of the last part of our message.
SOURCES: dict[str, type[pydantic.BaseModel]] = {
    "grounding_metadata": types.GroundingMetadata,
    "citation_metadata": types.CitationMetadata,
}


def sources_of(response: LlmResponse) -> dict[str, Any]:
    """Return the JSON of those `SOURCES` that a response has."""
    return response.model_dump(mode="json", include=set(SOURCES), exclude_none=True)


def citations_of(responses: Sequence[LlmResponse], text: str) -> tuple[Citation, ...]:
    """Return the citations of a reply that has this `text`, each once."""
    found: list[Citation] = []
    for response in responses:
        if response.grounding_metadata and not response.partial:
            found += _grounded(response.grounding_metadata, text)
        # ADK's whole response has only the last of these that a stream has brought.
        for cited in (response.citation_metadata and response.citation_metadata.citations) or ():
            start, end = _span(text, cited.start_index, cited.end_index)
            found.append(Citation(url=cited.uri, title=cited.title, start=start, end=end))
    return tuple(dict.fromkeys(each for each in found if each.url or each.title or each.quote))


def to_citation_metadata(citations: Sequence[Citation], text: str) -> types.CitationMetadata:
    def in_bytes(place: int | None) -> int | None:
        return None if place is None else len(_encoded(text[:place]))

    return types.CitationMetadata(
        citations=[
            types.Citation(
                uri=each.url,
                title=each.title,
                start_index=in_bytes(each.start),
                end_index=in_bytes(each.end),
            )
            for each in citations
        ]
    )


def _grounded(grounding: types.GroundingMetadata, text: str) -> Iterator[Citation]:
    chunks = dict(enumerate(grounding.grounding_chunks or ()))
    uncited = dict(chunks)
    for support in grounding.grounding_supports or ():
        start, end = _span_of(support.segment or types.Segment(), text)
        for index in support.grounding_chunk_indices or ():
            if index in chunks:
                uncited.pop(index, None)
                yield _citation(chunks[index], start, end)
    for chunk in uncited.values():
        yield _citation(chunk, None, None)


def _citation(chunk: types.GroundingChunk, start: int | None, end: int | None) -> Citation:
    source = dict(chunk.web or chunk.retrieved_context or chunk.maps or chunk.image or ())
    return Citation(
        url=source.get("uri") or source.get("source_uri"),
        title=source.get("title"),
        quote=(source.get("text") or "")[:_MAX_QUOTE] or None,
        start=start,
        end=end,
    )


def _span_of(segment: types.Segment, text: str) -> tuple[int | None, int | None]:
    start, end = _span(text, segment.start_index, segment.end_index)
    if not segment.text or (start is not None and text[start:end] == segment.text):
        return start, end
    # The places are within one part, which need not be the first.
    start = text.find(segment.text)
    return (None, None) if start < 0 else (start, start + len(segment.text))


def _span(text: str, start: int | None, end: int | None) -> tuple[int | None, int | None]:
    data, start = _encoded(text), start or 0  # The server leaves out a start of 0.
    if end is None or not 0 <= start <= end <= len(data):
        return None, None
    return len(data[:start].decode(errors="ignore")), len(data[:end].decode(errors="ignore"))


def _encoded(text: str) -> bytes:
    return text.encode(errors="replace")
