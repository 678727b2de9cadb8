"""This module works out where a model's requests go, and has its provider's SDK send them.

Both SDKs have one shape, so an `Api` holds all that differs. An SDK is imported only when a model
is first asked, and in a thread, because that takes a second.
"""

import importlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import attrs
import trio

from ...records._limits import MIB
from ._clients import ClientPerLoop
from ._content import Content
from ._failures import CONNECT_TIMEOUT
from ._fields import field, objects
from ._forms import Json
from ._headers import Headers, checked_headers, current_headers
from ._options import option_or_variable
from ._retries import check_timeout_and_retries
from ._server import Remedies, Server, to_server

_CLIENT_REMEDIES = Remedies(
    set_key="give the client credentials",
    check_key="check the client's credentials, and that they may use this model",
    check_url="check the client's base URL or region",
    check_path="check the client's base URL, region or api_version",
)
# An SDK encodes a body in one go, which holds up the loop for some milliseconds a megabyte.
_MOST_FOR_AN_SDK = 1 * MIB
_SECRET_ATTRIBUTES = (
    *("api_key", "auth_token", "access_token"),
    *("aws_access_key", "aws_secret_key", "aws_session_token"),
)
# A provider is given these to reach an MCP server with, and its errors may quote them.
_SECRET_FIELDS = ("authorization", "authorization_token", "server_url", "url")


@attrs.frozen
class Route:
    """Where one request goes. Only `server` is safe to show."""

    server: Server
    headers: Mapping[str, str] = attrs.field(repr=False)


@attrs.frozen(kw_only=True)
class Api:
    """One provider's API, as its SDK offers it.

    A request is made with `client.<resource>.create`, which must be given the fields in `arguments`
    by name. A large one is posted straight to `path`. `to_route` takes a base URL, a key, the
    model's headers and the agent's headers. If a request has one of the `key_headers`, the key in
    the environment is not sent, because it is meant for another server.
    """

    package: str
    client_class: str
    cloud_client_class: str
    resource: str
    path: str
    arguments: tuple[str, ...]
    # This completes "sent something that is not ...".
    expected: str
    url_variable: str
    key_variables: tuple[str, ...]
    key_headers: tuple[str, ...]
    to_route: Callable[[str, str, Mapping[str, str], Mapping[str, str]], Route]
    client_options: Json = attrs.Factory(dict)
    adapt_client: Callable[[Any], Any] = lambda client: client


class Connection:
    """The way to one server: through the caller's `client`, or else through clients of our own."""

    def __init__(
        self,
        api: Api,
        *,
        base_url: str | None,
        api_key: str | None,
        client: Any,
        headers: Headers | None,
        idle_timeout: float,
        max_retries: int,
    ) -> None:
        check_timeout_and_retries(idle_timeout, max_retries)
        if client is not None:
            _check_client(api, client, base_url, api_key)
        self.api = api
        self.idle_timeout = idle_timeout
        self.max_retries = max_retries
        # Whether a request that is made again after a 401 has a new token.
        self.renews_tokens = callable(headers) or getattr(client, "credentials", None) is not None
        self._given = client
        self._headers = checked_headers(headers)
        self._base_url = option_or_variable(base_url, "base_url", api.url_variable)
        self._api_key = option_or_variable(api_key, "api_key", *api.key_variables)
        self._is_key_given = api_key is not None
        self._clients = ClientPerLoop[Any]()

    async def route(self, extra_headers: Mapping[str, str]) -> Route:
        """Return the route of a request with an agent's headers, or raise `ModelError`."""
        own = await current_headers(self._headers, self.idle_timeout)
        extra = {name.lower(): value for name, value in extra_headers.items()}
        headers = {**own, **extra}
        if (client := self._given) is not None:
            values = (getattr(client, name, None) for name in _SECRET_ATTRIBUTES)
            keys = [value for value in values if isinstance(value, str)]
            url = str(client.base_url)
            url += ("&" if "?" in url else "?") + urlencode(client.default_query)
            return Route(to_server(url, _CLIENT_REMEDIES, keys=keys, headers=[own, extra]), headers)
        is_replaced = not self._is_key_given and not headers.keys().isdisjoint(self.api.key_headers)
        return self.api.to_route(self._base_url, "" if is_replaced else self._api_key, own, extra)

    async def client(self, route: Route) -> Any:
        """Return this Trio loop's client, or raise `Failure`."""
        return await self._clients.get(lambda: self._open(route.server.name))

    async def send(self, client: Any, body: Json, route: Route) -> Any:
        """Make one request, and return the SDK's stream."""
        sdk = importlib.import_module(self.api.package)
        # OpenAI's SDK tells headers apart by their case, and would send both spellings.
        spellings = {name.lower(): name for name in ("Authorization", *client.default_headers)}
        headers: Json = {"Authorization": sdk.omit} if self._given is None else {}
        headers |= {spellings.get(k, k): _Unlogged(v) for k, v in route.headers.items()}
        timeout = sdk.Timeout(None, connect=CONNECT_TIMEOUT)
        # The SDKs' encoders fail at a NaN or a lone surrogate, and ours replaces them.
        content = await Content.of(body | {"stream": True})
        if content.size > _MOST_FOR_AN_SDK and self._takes_bytes(client, sdk):
            pieces, length = content.for_httpx()
            return await client.post(
                self.api.path,
                content=pieces,
                options={"headers": headers | length, "timeout": timeout},
                cast_to=object,
                stream=True,
                stream_cls=sdk.AsyncStream[object],
            )
        fields = content.parsed()
        for holder, key in _places_of_secrets(fields):
            holder[key] = _Unlogged(holder[key])
        return await getattr(client, self.api.resource).create(
            **{name: fields.pop(name) for name in self.api.arguments},
            stream=fields.pop("stream"),
            # As arguments, the fields would be walked by their types, which is slow for a history.
            extra_body=fields,
            extra_headers=headers,
            timeout=timeout,
        )

    def _takes_bytes(self, client: Any, sdk: Any) -> bool:
        """Whether a client can be given bytes. A cloud's client or a middleware needs the JSON."""
        is_plain = type(client) is getattr(sdk, self.api.client_class)
        return is_plain and not getattr(client, "middleware", ())

    async def aclose(self) -> None:
        """Close this loop's connections, even when cancelled, unless they are the caller's."""
        if self._given is None and (client := self._clients.take()) is not None:
            await client.close()
        await trio.lowlevel.checkpoint()

    def _open(self, base_url: str) -> Any:
        if self._given is None:
            client = self._new_client(base_url)
        else:  # The copy shares the caller's connections.
            client = self.api.adapt_client(self._given.with_options(max_retries=0))
            _follow_no_redirects(client)
        getattr(client, self.api.resource)  # An SDK imports most of itself at this first use.
        return client

    def _new_client(self, base_url: str) -> Any:
        sdk = importlib.import_module(self.api.package)
        limits = type(sdk.DEFAULT_CONNECTION_LIMITS)
        return getattr(sdk, self.api.client_class)(
            base_url=base_url,
            # Each request has its own Authorization header, or none. With no key at all, an SDK
            # would look for other credentials, and send them to any server.
            api_key="never sent",
            default_query=dict(parse_qsl(urlsplit(self._base_url).query, keep_blank_values=True)),
            max_retries=0,
            http_client=sdk.DefaultAsyncHttpxClient(
                limits=limits(max_connections=None, max_keepalive_connections=100),
                follow_redirects=False,  # A key in a header would go along to the other host.
                headers={"Accept-Encoding": "identity"},  # A compressor holds small events back.
            ),
            **self.api.client_options,
        )


def _follow_no_redirects(client: Any) -> None:
    """Keep our copy of a caller's client from taking its key and our headers to another host.

    The HTTP client is the caller's too, so its own setting must stay. Each request has a setting
    that overrides it. `create` has no argument for that, so it is set where all requests pass.
    """
    send = client.request

    async def request(cast_to: Any, options: Any, **more: Any) -> Any:
        options.follow_redirects = False
        return await send(cast_to, options, **more)

    client.request = request


def secrets_in(body: Json) -> Iterator[str]:
    for holder, key in _places_of_secrets(body):
        yield holder[key]
        yield from holder[key].split()[-1:]  # Of "Bearer abc", a server may quote "abc" alone.


def _places_of_secrets(body: Json) -> Iterator[tuple[Json, str]]:
    for tool in (*objects(body, "tools"), *objects(body, "mcp_servers")):
        headers = field(tool, "headers", dict) or {}
        for holder, keys in ((tool, _SECRET_FIELDS), (headers, headers)):
            yield from ((holder, key) for key in keys if field(holder, key, str))


class _Unlogged(str):
    """A secret that stays out of an SDK's debug log, which has the `repr` of each request."""

    def __repr__(self) -> str:
        return "'***'"


def _check_client(api: Api, client: Any, base_url: str | None, api_key: str | None) -> None:
    is_async = inspect.iscoroutinefunction(getattr(client, "close", None))
    if not (is_async and {api.resource, "with_options"} <= set(dir(client))):
        raise TypeError(
            f"client must be an async client of the {api.package} package, such as "
            f"{api.client_class} or {api.cloud_client_class}, not {type(client).__name__}"
        )
    if base_url is not None or api_key is not None:
        raise ValueError("with client=..., give the base URL and the key to the client")
