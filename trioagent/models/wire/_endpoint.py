"""This module works out where requests go, and with which headers."""

from collections.abc import Mapping
from urllib.parse import urlsplit

import attrs

from ...records._errors import ModelError
from ._server import Remedies, Server, authorization, check_url_and_key, to_server

DEFAULT_BASE_URL = "https://api.openai.com/v1"
CHECK_URL = "check base_url or OPENAI_BASE_URL"

_PATH = "/chat/completions"
_REMEDIES = Remedies(
    set_key="it needs an API key, so set OPENAI_API_KEY or pass api_key",
    check_key="check api_key or OPENAI_API_KEY, and that the key may use this model",
    check_url=CHECK_URL,
    check_path=f"{CHECK_URL}, which mostly ends in /v1",
)
_REMEDIES_WITH_HEADERS = attrs.evolve(
    _REMEDIES,
    check_key="check headers, api_key or OPENAI_API_KEY, and that the key may use this model",
)


@attrs.frozen
class Endpoint:
    """Where one request goes. Only `server` is safe to show."""

    server: Server
    url: str = attrs.field(repr=False)
    headers: Mapping[str, str] = attrs.field(repr=False)


def to_endpoint(
    base_url: str, api_key: str, own_headers: Mapping[str, str], extra_headers: Mapping[str, str]
) -> Endpoint:
    """Check the settings. An empty `base_url` is OpenAI's, and an empty `api_key` is none."""
    base_url, api_key = base_url.strip() or DEFAULT_BASE_URL, api_key.strip()
    check_url_and_key(base_url, api_key, "OPENAI", "http://localhost:8080/v1")

    remedies = _REMEDIES_WITH_HEADERS if own_headers else _REMEDIES
    server = to_server(base_url, remedies, keys=[api_key], headers=[own_headers, extra_headers])
    if server.name.endswith(_PATH):
        server = attrs.evolve(server, name=server.name.removesuffix(_PATH))
    headers = authorization(base_url, api_key)
    for header, value in (*own_headers.items(), *extra_headers.items()):
        headers[header.lower()] = value
    if server.name == DEFAULT_BASE_URL and "authorization" not in headers:
        raise ModelError(
            f"no API key for {server.name}: set OPENAI_API_KEY or pass api_key, "
            "or name another server with OPENAI_BASE_URL or base_url"
        )
    query = urlsplit(base_url).query
    url = server.name + _PATH + (f"?{query}" if query else "")
    return Endpoint(server, url, headers)
