"""This module gathers the sources that a reply names, in the forms that servers have for them."""

from typing import Any

import attrs

from ...records._parts import Citation
from ..wire._fields import field, objects


class Sources:
    """The sources of one reply so far."""

    def __init__(self) -> None:
        self._annotated: dict[Citation, None] = {}
        self._urls: list[Any] = []
        self._results: list[dict[str, Any]] = []

    def add_annotations(self, delta: dict[str, Any]) -> int:
        """Take OpenAI's and OpenRouter's form, and Azure's. Return about how much that adds."""
        sources = [
            field(annotation, "url_citation", dict) or annotation
            for annotation in objects(delta, "annotations")
            if annotation.get("type") == "url_citation"
        ]
        sources += objects(field(delta, "context", dict) or {}, "citations")
        new = [each for each in map(_to_citation, sources) if each not in self._annotated]
        self._annotated |= dict.fromkeys(new)
        return sum(100 + len(f"{each.url}{each.title}{each.quote}") for each in new)

    def add_lists(self, chunk: dict[str, Any]) -> None:
        """Take Perplexity's and xAI's form, in which a chunk has all the sources so far."""
        self._urls = field(chunk, "citations", list) or self._urls
        self._results = objects(chunk, "search_results") or self._results

    def citations(self, skipped: int, length: int) -> list[Citation]:
        """Return them for a text of this `length`, which lacks the first `skipped` characters."""
        annotated = [_placed(each, skipped, length) for each in self._annotated]
        results = [_to_citation(result) for result in self._results]
        by_url = {each.url: each for each in (*annotated, *results)}
        # The text's "[1]" counts in the list of URLs, so those come first and keep their order.
        urls = [url for url in self._urls if isinstance(url, str)]
        listed = [by_url.get(url) or Citation(url=url) for url in urls] or results
        known = {Citation(), *listed}
        return listed + [each for each in annotated if each not in known]


def _to_citation(source: dict[str, Any]) -> Citation:
    return Citation(
        url=field(source, "url", str) or None,
        title=field(source, "title", str) or field(source, "filepath", str) or None,
        quote=field(source, "content", str) or field(source, "snippet", str) or None,
        start=field(source, "start_index", int),
        end=field(source, "end_index", int),
    )


def _placed(citation: Citation, skipped: int, length: int) -> Citation:
    # OpenRouter gives 0 and 0 for a source that has no place in the text.
    start, end = (citation.start or 0) - skipped, min((citation.end or 0) - skipped, length)
    if citation.start is not None and 0 <= start < end:
        return attrs.evolve(citation, start=start, end=end)
    return attrs.evolve(citation, start=None, end=None)
