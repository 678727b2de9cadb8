"""This module says why an ADK model failed, in words that hold none of its keys."""

import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping

from google.adk.models.base_llm import BaseLlm

from trioagent import ContextOverflow, MediaRefused, ModelError

_SECRET_NAME = re.compile(r"key|token|secret|password|authorization|credential", re.IGNORECASE)
_SECRET_IN_URL = re.compile(r"(?<=://)[^/\s@]+(?=@)|(?<=[?&]key=)[^&\s'\"]+")
# Shorter values are flags and placeholders, and would blot out ordinary words.
_SHORTEST_SECRET = 8
_SEARCH_DEPTH = 6
_MAX_QUOTE = 1000

# These are the words of Gemini, Anthropic and OpenAI, and LiteLLM's class for those of the rest.
_TOO_LONG = re.compile(
    r"input token count.{0,40}exceeds|payload size exceeds|(prompt|input) is too long"
    r"|exceeds? (the )?(available )?context|context.length.exceeded|maximum context length"
    r"|request.too.large|ContextWindowExceeded|maximum prompt length|prompt exceeds max"
    r"|context window exceeds|exceeded model token limit|(longer|greater) than.{0,20}context",
    re.IGNORECASE,
)
# A refusal that names one of these has a cause other than a picture or a file.
_OTHER_CAUSES = re.compile(
    r"api.?key|credit balance|temperature|top_[pk]|max_\w*tokens|tool_choice|tool_use|schema"
    r"|thinking|signature|FAILED_PRECONDITION",
    re.IGNORECASE,
)
# llama.cpp answers 500 to a picture that its model cannot see, and OpenRouter 404.
_TAKES_NO_MEDIA = re.compile(
    r"(image|audio|file) input is not supported|support.{0,20}(image|audio|file) input"
    r"|failed to (load|decode|process) (the )?(image|audio)",
    re.IGNORECASE,
)
_REMEDIES: dict[type[ModelError], str] = {
    ContextOverflow: "send it less",
    MediaRefused: "leave out the pictures, audio or files that it cannot take",
}


class Explained(Exception):
    """A failure whose text completes "the model ...", and may quote the server."""

    def __init__(self, text: str, kind: type[ModelError] = ModelError) -> None:
        super().__init__(text)
        self.kind = kind


def status_of(error: BaseException) -> int | None:
    statuses = [getattr(error, name, None) for name in ("status_code", "code")]
    return next((status for status in statuses if isinstance(status, int)), None)


def to_model_error(
    error: Exception, llm: BaseLlm, config: object, *, has_media: bool = False
) -> ModelError:
    """Describe `error`, which stays as the cause unless a traceback of it would show a secret."""
    hide = _hider(llm, config)
    quote = _as_line(hide(str(error)))
    if isinstance(error, Explained):
        return error.kind(f"the model {llm.model} {quote}")
    name, kind = type(error).__name__.lstrip("_"), _kind_of(error, has_media)
    remedy = _REMEDIES.get(kind) or _remedy(error)
    described = kind(f"the model {llm.model} failed ({name}: {quote}): {remedy}")
    if hide(printed := "".join(traceback.format_exception(error))) == printed:
        described.__cause__ = error
    return described


def quoted(text: str, llm: BaseLlm, config: object) -> str:
    """Return a server's words as one line that shows no key of the model or of `config`."""
    return _as_line(_hider(llm, config)(text))


def _kind_of(error: Exception, has_media: bool) -> type[ModelError]:
    for kind in _REMEDIES:
        if isinstance(error, kind):  # A user's own model may raise ours.
            return kind
    status, words = status_of(error), f"{type(error).__name__}: {error}"
    if status == 413 or (status != 429 and _TOO_LONG.search(words)):
        return ContextOverflow
    # For a part that it cannot convert, ADK raises NotImplementedError or ValueError.
    if has_media and (type(error) is NotImplementedError or _TAKES_NO_MEDIA.search(words)):
        return MediaRefused
    is_refusal = status in (400, 415, 422) or type(error) is ValueError
    if has_media and is_refusal and not _OTHER_CAUSES.search(words):
        return MediaRefused
    return ModelError


def _hider(llm: BaseLlm, config: object) -> Callable[[str], str]:
    litellm = getattr(sys.modules.get("litellm"), "__dict__", {})
    in_litellm = {name: value for name, value in list(litellm.items()) if isinstance(value, str)}
    found = _secrets([os.environ, in_litellm, llm, config], "", _SEARCH_DEPTH, set())
    secrets = sorted(set(found), key=len, reverse=True)

    def hide(text: str) -> str:
        for secret in secrets:
            text = text.replace(secret, "***")
        return _SECRET_IN_URL.sub("***", text)

    return hide


def _as_line(text: str) -> str:
    line = " ".join(text.split())
    line = line if len(line) <= _MAX_QUOTE else line[:_MAX_QUOTE] + "..."
    return "".join([char if char.isprintable() else "?" for char in line])


def _remedy(error: Exception) -> str:
    status = status_of(error) or 0
    if status in (401, 403):
        return "check its API key, and that the key may use this model"
    if status == 404:
        return "check its name and its base URL"
    if status in (408, 429) or status >= 500:
        return "try again later"
    return "correct what that names, or try again"


def _secrets(value: object, name: str, depth: int, seen: set[tuple[int, int]]) -> Iterator[str]:
    """Find the strings that go by a secret's name. Each SDK keeps its keys in its own place."""
    if isinstance(value, str):
        if _SECRET_NAME.search(name):
            # The last word is hidden by itself too, because a server quotes only that much of
            # "Bearer ...".
            words = [value.strip(), *value.split()[-1:]]
            yield from (word for word in words if len(word) >= _SHORTEST_SECRET)
        return
    if not depth or (id(value), depth) in seen or isinstance(value, type | type(sys)):
        return
    seen.add((id(value), depth))
    items: list[tuple[object, object]]
    if isinstance(value, Mapping):
        items = list(value.items())
    elif isinstance(value, list | tuple):
        items = [(name, item) for item in value]
    else:
        private = getattr(value, "__pydantic_private__", None) or {}
        items = [*getattr(value, "__dict__", {}).items(), *private.items()]
    for key, item in items:
        yield from _secrets(item, str(key), depth - 1, seen)
