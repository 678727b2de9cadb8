"""This module works out where requests go, and has the SDK send them.

It imports the SDK only when a model is first asked, and in a thread, because that takes a second.
"""

import inspect
import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import attrs

from ..models.wire._fields import field, objects
from ..models.wire._forms import Json
from ..models.wire._sdk import Clients, Unlogged, http_options, keys_of, request_timeout
from ..models.wire._server import Remedies, Server, basic_token, is_url, to_server
from ..records._errors import ModelError

DEFAULT_BASE_URL = "https://api.anthropic.com"

_TOKEN = "authorization_token"
_REMEDIES = Remedies(
    set_key="it needs an API key, so set ANTHROPIC_API_KEY or pass api_key",
    check_key="check api_key or ANTHROPIC_API_KEY, and that the key may use this model",
    check_url="check base_url or ANTHROPIC_BASE_URL",
    check_path="check base_url or ANTHROPIC_BASE_URL, which is what comes before /v1/messages",
)
_CLIENTS_REMEDIES = Remedies(
    set_key="give the client credentials",
    check_key="check the client's credentials, and that they may use this model",
    check_url="check the client's base URL or region",
    check_path="check the client's base URL or region",
)


class Connection:
    """The way to one server: through the caller's `client`, or else through clients of our own."""

    def __init__(self, base_url: str | None, api_key: str | None, client: Any) -> None:
        if client is not None:
            _check_client(client, base_url, api_key)
        self._given = client
        # Whether the client fetches a new token after a 401.
        self.renews = getattr(client, "credentials", None) is not None
        self._is_key_given = api_key is not None
        self._base_url = _setting(base_url, "base_url", "ANTHROPIC_BASE_URL") or DEFAULT_BASE_URL
        self._api_key = _setting(api_key, "api_key", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
        make = self._new_client if client is None else self._adapted_client
        self.clients = Clients[Any](make, owned=client is None)

    def server(self, headers: Mapping[str, str], *extra_bodies: Mapping[str, Any]) -> Server:
        """Describe the server of a request, or raise `ModelError`."""
        tokens = [each[_TOKEN] for body in extra_bodies for each in _mcp_servers_with_tokens(body)]
        if (client := self._given) is not None:
            url = str(client.base_url)
            keys = [*keys_of(client), *tokens]
            return to_server(url, _CLIENTS_REMEDIES, keys=keys, headers=[headers])
        if not is_url(self._base_url):
            # The URL is not quoted, because there is no telling which part of it is a password.
            raise ModelError(
                "the model's base URL is malformed: set base_url or ANTHROPIC_BASE_URL to the "
                "likes of http://localhost:8080, with any password in it percent-encoded"
            )
        if not (self._api_key.isascii() and self._api_key.isprintable()):
            raise ModelError(
                "the API key holds a line break or a character that is not ASCII: "
                "copy it again into api_key or ANTHROPIC_API_KEY"
            )
        keys = [self._api_key, *tokens]
        server = to_server(self._base_url, _REMEDIES, keys=keys, headers=[headers])
        server = attrs.evolve(server, name=_without_api_path(server.name))
        if server.name == DEFAULT_BASE_URL and not server.has_key:
            raise ModelError(
                f"no API key for {server.name}: set ANTHROPIC_API_KEY, or pass api_key or client"
            )
        return server

    async def send(self, client: Any, body: Json, headers: Mapping[str, str]) -> Any:
        """Make one request, and return the SDK's stream. It changes `body`."""
        import anthropic

        for mcp_server in _mcp_servers_with_tokens(body):
            mcp_server[_TOKEN] = Unlogged(mcp_server[_TOKEN])
        unlogged = {name: Unlogged(value) for name, value in headers.items()}
        own = {name: body.pop(name) for name in ("model", "max_tokens", "messages")}
        return await client.messages.create(
            **own,
            stream=True,
            extra_body=body,
            extra_headers={**self._authorization(headers, anthropic.omit), **unlogged},
            timeout=request_timeout(anthropic),
        )

    def _authorization(self, headers: Mapping[str, str], omit: object) -> Json:
        if self._given is not None:
            return {}
        if login := urlsplit(self._base_url).netloc.rpartition("@")[0]:
            return {"authorization": f"Basic {basic_token(login)}"}
        # The key in the environment is for another server than one that has a key in a header.
        is_replaced = not self._is_key_given and ("x-api-key" in headers or "api-key" in headers)
        return {} if self._api_key and not is_replaced else {"authorization": omit}

    def _new_client(self) -> Any:
        import anthropic

        client = anthropic.AsyncAnthropic(
            base_url=_without_api_path(to_server(self._base_url, _REMEDIES).name),
            # With no key, the SDK would look for other credentials, and send them to any server.
            api_key=self._api_key or "never sent",
            default_query=dict(parse_qsl(urlsplit(self._base_url).query, keep_blank_values=True)),
            max_retries=0,
            open_telemetry=False,  # The runtime has a span of its own for each request.
            http_client=anthropic.DefaultAsyncHttpxClient(**http_options(anthropic)),
        )
        return _warmed(client)

    def _adapted_client(self) -> Any:
        """Return a copy of the caller's client, which shares its connections."""
        import anthropic

        client = self._given.with_options(max_retries=0)
        if isinstance(client, anthropic.AsyncAnthropicBedrock):
            # Bedrock has a binary framing, which the SDK turns into events only for a middleware.
            client = client.with_middleware(_pass_on)
        return _warmed(client)


async def _pass_on(request: Any, call_next: Any) -> Any:
    return await call_next(request)


def _warmed(client: Any) -> Any:
    """Have the SDK import now, in this thread, what it would at the first request."""
    client.messages  # noqa: B018
    return client


def _mcp_servers_with_tokens(body: Mapping[str, Any]) -> list[Json]:
    return [server for server in objects(dict(body), "mcp_servers") if field(server, _TOKEN, str)]


def _without_api_path(url: str) -> str:
    return url.removesuffix("/v1/messages").removesuffix("/v1")


def _check_client(client: Any, base_url: str | None, api_key: str | None) -> None:
    is_async = inspect.iscoroutinefunction(getattr(client, "close", None))
    if not (is_async and hasattr(client, "messages") and hasattr(client, "with_options")):
        raise TypeError(
            "client must be an async client of the anthropic package, such as AsyncAnthropic or "
            f"AsyncAnthropicBedrock, not {type(client).__name__}"
        )
    if base_url is not None or api_key is not None:
        raise ValueError("with client=..., give the base URL and the key to the client")


def _setting(value: object, name: str, *variables: str) -> str:
    if value is None:
        value = next(filter(None, map(os.environ.get, variables)), "")
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    return value.strip()
