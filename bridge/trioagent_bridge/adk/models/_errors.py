"""This module says why an ADK model failed, in words that hold none of its keys."""

import os
import re
import sys
import traceback
from collections.abc import Iterator, Mapping

from google.adk.models.base_llm import BaseLlm

from trioagent import ModelError

from ._reply import BadReply

_SECRET_NAME = re.compile(r"key|token|secret|password|authorization|credential", re.IGNORECASE)
_SECRET_IN_URL = re.compile(r"(?<=://)[^/\s@]+(?=@)|(?<=[?&]key=)[^&\s'\"]+")
# Shorter values are flags and placeholders, and would blot out ordinary words.
_SHORTEST_SECRET = 8
_SEARCH_DEPTH = 6
_MAX_QUOTE = 1000


def status_of(error: BaseException) -> int | None:
    statuses = [getattr(error, name, None) for name in ("status_code", "code")]
    return next((status for status in statuses if isinstance(status, int)), None)


def to_model_error(error: Exception, llm: BaseLlm, config: object) -> ModelError:
    """Describe `error`, which stays as the cause unless a traceback of it would show a secret."""
    litellm = getattr(sys.modules.get("litellm"), "__dict__", {})
    in_litellm = {name: value for name, value in list(litellm.items()) if isinstance(value, str)}
    found = _secrets([os.environ, in_litellm, llm, config], "", _SEARCH_DEPTH, set())
    secrets = sorted(set(found), key=len, reverse=True)

    def hide(text: str) -> str:
        for secret in secrets:
            text = text.replace(secret, "***")
        return _SECRET_IN_URL.sub("***", text)

    quote = " ".join(hide(str(error)).split())
    quote = quote if len(quote) <= _MAX_QUOTE else quote[:_MAX_QUOTE] + "..."
    quote = "".join([char if char.isprintable() else "?" for char in quote])
    if isinstance(error, BadReply):
        return ModelError(f"the model {llm.model} {quote}")
    name = type(error).__name__.lstrip("_")
    described = ModelError(f"the model {llm.model} failed ({name}: {quote}): {_remedy(error)}")
    if hide(printed := "".join(traceback.format_exception(error))) == printed:
        described.__cause__ = error
    return described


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
