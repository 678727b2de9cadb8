"""This module names a model's server in errors, and keeps its secrets out of all text."""

import base64
import re
from collections.abc import Iterable, Mapping
from urllib.parse import parse_qsl, quote, quote_plus, unquote, urlsplit

import attrs

from ...records._errors import ModelError

_MAX_QUOTE = 500
# A shorter secret, such as the key "x", also occurs inside ordinary words, so it is hidden only as
# a whole word.
_DISTINCTIVE = 8


@attrs.frozen(kw_only=True)
class Remedies:
    """What an error tells the user to do, in the names of one model's options and variables.

    `set_key` is for a 401 to a request with no key, and `check_key` for any other 401 or 403.
    `check_url` is for a server that is not there, and `check_path` for a 404.
    """

    set_key: str
    check_key: str
    check_url: str
    check_path: str


@attrs.frozen(kw_only=True)
class Server:
    """A model's server. `name` is its base URL with no login and no query, so it can be stored."""

    name: str
    remedies: Remedies = attrs.field(repr=False)
    has_key: bool = attrs.field(repr=False)
    secrets: tuple[str, ...] = attrs.field(repr=False)

    def hide(self, text: str) -> str:
        """Return a text with `***` in the place of each secret."""
        for secret in self.secrets:
            pattern = re.escape(secret)
            if len(secret) < _DISTINCTIVE:
                pattern = rf"(?<![^\W_]){pattern}(?![^\W_])"
            text = re.sub(pattern, "***", text)
        return text

    def quote(self, text: str) -> str:
        """Return foreign text as one short, printable line that holds no secret."""
        line = " ".join(self.hide(text).split())
        line = line if len(line) <= _MAX_QUOTE else line[:_MAX_QUOTE] + "..."
        return "".join([char if char.isprintable() else "?" for char in line])


def to_server(
    base_url: str,
    remedies: Remedies,
    *,
    keys: Iterable[str | None] = (),
    headers: Iterable[Mapping[str, str]] = (),
) -> Server:
    """Describe the server at a well-formed URL.

    Its secrets are `keys`, the URL's login and query, and what may be one in the user's `headers`.
    """
    parts = urlsplit(base_url)
    login, _, host = parts.netloc.rpartition("@")
    secrets = [key for key in keys if key]
    if login:
        user, _, password = login.partition(":")
        secrets += [user, password, unquote(user), unquote(password), _basic_token(login)]
    has_key = bool(secrets)
    for header, value in (item for each in headers for item in each.items()):
        if re.search("auth|key|token|secret|cookie", header, re.IGNORECASE):
            has_key = True
            secrets += value.split()[-1:]
        secrets += [word for word in value.split() if len(word) >= _DISTINCTIVE]
    secrets.append(parts.query)
    secrets += [value for _, value in parse_qsl(parts.query) if len(value) >= _DISTINCTIVE]
    forms = {
        form
        for secret in filter(None, secrets)
        for form in (secret, quote(secret, safe=""), quote_plus(secret))
    }
    return Server(
        name=f"{parts.scheme}://{host}{parts.path.rstrip('/')}",
        remedies=remedies,
        has_key=has_key,
        secrets=tuple(sorted(forms, key=len, reverse=True)),
    )


def authorization(base_url: str, api_key: str) -> dict[str, str]:
    """Return the header for a URL's login, or else the one for a key, or else none."""
    if login := urlsplit(base_url).netloc.rpartition("@")[0]:
        return {"authorization": f"Basic {_basic_token(login)}"}
    return {"authorization": f"Bearer {api_key}"} if api_key else {}


def _basic_token(login: str) -> str:
    """Return what Basic authentication sends for the `user:password` of a URL."""
    user, _, password = login.partition(":")
    return base64.b64encode(f"{unquote(user)}:{unquote(password)}".encode()).decode()


def check_url_and_key(base_url: str, api_key: str, provider: str, example_url: str) -> None:
    """Refuse what cannot be sent. `provider` begins the names of the model's two variables."""
    if not _is_url(base_url):
        # The URL is not quoted, because there is no telling which part of it is a password.
        raise ModelError(
            f"the model's base URL is malformed: set base_url or {provider}_BASE_URL to the likes "
            f"of {example_url}, with any password in it percent-encoded"
        )
    if not (api_key.isascii() and api_key.isprintable()):
        raise ModelError(
            "the API key holds a line break or a character that is not ASCII: "
            f"copy it again into api_key or {provider}_API_KEY"
        )


def _is_url(text: str) -> bool:
    """Whether a base URL is well formed. One that is not may hold a password anywhere."""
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
