"""This module works out where requests go, and has the SDK send them.

It imports the SDK only when a model is first asked, and in a thread, because that takes a second.
"""

import inspect
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import attrs

from ..models.wire._endpoint import DEFAULT_BASE_URL, to_endpoint
from ..models.wire._forms import Json, to_bytes
from ..models.wire._sdk import Clients, http_options, keys_of, request_timeout
from ..models.wire._server import Remedies, Server, to_server
from ._tools import secrets_of

_CLIENT_REMEDIES = Remedies(
    set_key="give the client credentials",
    check_key="check the client's credentials, and that they may use this model",
    check_url="check the client's base URL",
    check_path="check the client's base URL, and on Azure its api_version",
)


@attrs.frozen
class Route:
    """Where one request goes. Only `server` is safe to show."""

    server: Server
    headers: Mapping[str, str] = attrs.field(repr=False)


class Connection:
    """The way to one server: through the caller's `client`, or else through clients of our own."""

    def __init__(
        self, base_url: str | None, api_key: str | None, client: Any, server_tools: Sequence[Json]
    ) -> None:
        if client is not None:
            _check_client(client, base_url, api_key)
        self._given = client
        base_url = _setting(base_url, "base_url", "OPENAI_BASE_URL") or DEFAULT_BASE_URL
        self._base_url = re.sub(r"/responses/?(?=\?|$)", "", base_url)
        self._api_key = _setting(api_key, "api_key", "OPENAI_API_KEY")
        self._is_key_given = api_key is not None
        self._tool_secrets = frozenset(secrets_of(server_tools))
        self.clients = Clients[Any](self._make_client, owned=client is None)

    def route(self, own_headers: Mapping[str, str], extra_headers: Mapping[str, str]) -> Route:
        """Return the route of a request with these headers, or raise `ModelError`."""
        if (client := self._given) is not None:
            both = [own_headers, extra_headers]
            url = str(client.base_url)
            server = to_server(url, _CLIENT_REMEDIES, keys=keys_of(client), headers=both)
            headers: Mapping[str, str] = {k.lower(): v for each in both for k, v in each.items()}
        else:
            # The key in the environment is for another server than one that takes Azure's header.
            key = "" if "api-key" in own_headers and not self._is_key_given else self._api_key
            endpoint = to_endpoint(self._base_url, key, own_headers, extra_headers)
            server, headers = endpoint.server, endpoint.headers
        # A server that quotes "Bearer abc" may quote "abc" alone.
        words = (word for secret in self._tool_secrets for word in (secret, *secret.split()[-1:]))
        secrets = sorted({*server.secrets, *filter(None, words)}, key=len, reverse=True)
        return Route(attrs.evolve(server, secrets=tuple(secrets)), headers)

    async def send(self, client: Any, body: Json, route: Route) -> Any:
        """Make one request, and return the SDK's stream."""
        import openai

        # The SDK tells headers apart by their case, and would send both spellings.
        spellings = {name.lower(): name for name in ("Authorization", *client.default_headers)}
        headers: Json = {"Authorization": openai.omit} if self._given is None else {}
        headers |= {spellings.get(k, k): _Unlogged(v) for k, v in route.headers.items()}
        # The SDK's encoder fails at a NaN or a lone surrogate, and ours replaces them.
        fields = json.loads(to_bytes(body))
        if self._tool_secrets:
            fields["tools"] = self._unlogged(fields["tools"])
        try:
            # As arguments, the fields would be walked by their types, which is slow for a history.
            return await client.responses.create(
                model=fields.pop("model"),
                stream=fields.pop("stream"),
                extra_body=fields,
                extra_headers=headers,
                timeout=request_timeout(openai),
            )
        except openai.APIStatusError as error:
            # Since version 3, the error's request has no credentials. The server may have echoed
            # them, and only the request as it was sent tells which token the client had fetched.
            error.request = getattr(error.__context__, "request", error.request)
            raise

    def _unlogged(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._unlogged(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self._unlogged(each) for each in value]
        return _Unlogged(value) if value in self._tool_secrets else value

    def _make_client(self) -> Any:
        import openai

        if self._given is not None:
            client = self._given.with_options(max_retries=0)  # The copy shares its connections.
        else:
            query = parse_qsl(urlsplit(self._base_url).query, keep_blank_values=True)
            client = openai.AsyncOpenAI(
                base_url=to_server(self._base_url, _CLIENT_REMEDIES).name,
                api_key="never sent",  # Each request has its own Authorization header, or none.
                default_query=dict(query),
                max_retries=0,
                http_client=openai.DefaultAsyncHttpxClient(**http_options(openai)),
            )
        client.responses  # noqa: B018  # The SDK imports most of itself at this first use.
        return client


class _Unlogged(str):
    """A string that stays out of the SDK's debug log, which has the `repr` of each request."""

    def __repr__(self) -> str:
        return "'***'"


def _check_client(client: Any, base_url: str | None, api_key: str | None) -> None:
    is_async = inspect.iscoroutinefunction(getattr(client, "close", None))
    if not (is_async and hasattr(type(client), "responses")):
        raise TypeError(
            "client must be an async client of the openai package, such as AsyncOpenAI or "
            f"AsyncAzureOpenAI, not {type(client).__name__}"
        )
    if base_url is not None or api_key is not None:
        raise ValueError("with client=..., give the base URL and the key to the client")


def _setting(value: object, name: str, variable: str) -> str:
    if value is None:
        value = os.environ.get(variable, "")
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    return value.strip()
