"""This module works out where requests go, and keeps their secrets out of all other text."""

import base64
import re
from collections.abc import Mapping
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import attrs

from ...records._errors import ModelError

DEFAULT_BASE_URL = "https://api.openai.com/v1"
CHECK_URL = "check base_url or OPENAI_BASE_URL"

_PATH = "/chat/completions"
_MAX_QUOTE = 500
# A shorter secret, such as the key "x", also occurs inside ordinary words, so it is hidden only as
# a whole word.
_DISTINCTIVE = 8


@attrs.frozen
class Endpoint:
    """A server. `name` is its base URL with no credentials and no query, so it is safe to store."""

    name: str
    url: str = attrs.field(repr=False)
    headers: Mapping[str, str] = attrs.field(repr=False)
    secrets: tuple[str, ...] = attrs.field(repr=False)

    def quote(self, text: str) -> str:
        """Return foreign text as one short, printable line that holds no secret."""
        for secret in self.secrets:
            pattern = re.escape(secret)
            if len(secret) < _DISTINCTIVE:
                pattern = rf"(?<![^\W_]){pattern}(?![^\W_])"
            text = re.sub(pattern, "***", text)
        line = " ".join(text.split())
        line = line if len(line) <= _MAX_QUOTE else line[:_MAX_QUOTE] + "..."
        return "".join([char if char.isprintable() else "?" for char in line])


def to_endpoint(base_url: str, api_key: str, extra_headers: Mapping[str, str]) -> Endpoint:
    """Check the settings. An empty `base_url` is OpenAI's, and an empty `api_key` is none."""
    base_url, api_key = base_url.strip() or DEFAULT_BASE_URL, api_key.strip()
    if not _is_url(base_url):
        # The URL is not quoted, because there is no telling which part of it is a password.
        raise ModelError(
            "the model's base URL is malformed: set base_url or OPENAI_BASE_URL to the likes of "
            "http://localhost:8080/v1, with any password in it percent-encoded"
        )
    if not (api_key.isascii() and api_key.isprintable()):
        raise ModelError(
            "the API key holds a line break or a character that is not ASCII: "
            "copy it again into api_key or OPENAI_API_KEY"
        )

    parts = urlsplit(base_url)
    login, _, host = parts.netloc.rpartition("@")
    name = f"{parts.scheme}://{host}{parts.path.rstrip('/').removesuffix(_PATH)}"
    authorization = f"Bearer {api_key}" if api_key else None
    secrets = [api_key, parts.query]
    secrets += [value for _, value in parse_qsl(parts.query) if len(value) >= _DISTINCTIVE]
    if login:
        user, _, password = login.partition(":")
        token = base64.b64encode(f"{unquote(user)}:{unquote(password)}".encode()).decode()
        authorization = f"Basic {token}"
        secrets += [user, password, unquote(user), unquote(password), token]
    headers = {"authorization": authorization} if authorization else {}
    for header, value in extra_headers.items():
        headers[header.lower()] = value
        secrets += [word for word in value.split() if len(word) >= _DISTINCTIVE]
    if name == DEFAULT_BASE_URL and "authorization" not in headers:
        raise ModelError(
            f"no API key for {name}: set OPENAI_API_KEY or pass api_key, "
            "or name another server with OPENAI_BASE_URL or base_url"
        )

    forms = {form for secret in secrets if secret for form in (secret, quote(secret, safe=""))}
    url = name + _PATH + (f"?{parts.query}" if parts.query else "")
    return Endpoint(name, url, headers, tuple(sorted(forms, key=len, reverse=True)))


def _is_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        (parts.hostname or "").encode("idna")
        return (
            parts.scheme in ("http", "https")
            and bool(parts.hostname)
            and parts.port != 0
            and text.isprintable()
            and " " not in text
            # A bare "/", "?" or "#" in a password makes its first half read as the host.
            and "@" not in parts.path + parts.query + parts.fragment
        )
    except ValueError:
        return False
