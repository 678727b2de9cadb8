"""This module describes the Messages API to a `Connection`: its SDK, its server and its key."""

from collections.abc import Mapping
from typing import Any

import attrs

from ..models.wire._sdk_connection import Api, Route
from ..models.wire._server import Remedies, authorization, check_url_and_key, to_server
from ..records._errors import ModelError

DEFAULT_BASE_URL = "https://api.anthropic.com"

_REMEDIES = Remedies(
    set_key="it needs an API key, so set ANTHROPIC_API_KEY or pass api_key",
    check_key="check api_key or ANTHROPIC_API_KEY, and that the key may use this model",
    check_url="check base_url or ANTHROPIC_BASE_URL",
    check_path="check base_url or ANTHROPIC_BASE_URL, which is what comes before /v1/messages",
)


def _to_route(
    base_url: str, api_key: str, own_headers: Mapping[str, str], extra_headers: Mapping[str, str]
) -> Route:
    base_url = base_url or DEFAULT_BASE_URL
    check_url_and_key(base_url, api_key, "ANTHROPIC", "http://localhost:8080")
    server = to_server(base_url, _REMEDIES, keys=[api_key], headers=[own_headers, extra_headers])
    name = server.name.removesuffix("/v1/messages").removesuffix("/v1")
    if name == DEFAULT_BASE_URL and not server.has_key:
        raise ModelError(f"no API key for {name}: set ANTHROPIC_API_KEY, or pass api_key or client")
    headers = {**authorization(base_url, api_key), **own_headers, **extra_headers}
    return Route(attrs.evolve(server, name=name), headers)


def _adapt_client(client: Any) -> Any:
    """Bedrock has a binary framing, which the SDK turns into events only for a middleware."""
    import anthropic

    is_bedrock = isinstance(client, anthropic.AsyncAnthropicBedrock)
    return client.with_middleware(_pass_on) if is_bedrock else client


async def _pass_on(request: Any, call_next: Any) -> Any:
    return await call_next(request)


MESSAGES = Api(
    package="anthropic",
    client_class="AsyncAnthropic",
    cloud_client_class="AsyncAnthropicBedrock",
    resource="messages",
    path="/v1/messages",
    arguments=("model", "max_tokens", "messages"),
    expected="a message of Anthropic's API",
    url_variable="ANTHROPIC_BASE_URL",
    key_variables=("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
    key_headers=("x-api-key", "api-key"),
    to_route=_to_route,
    client_options={"open_telemetry": False},  # The runtime has a span of its own for each request.
    adapt_client=_adapt_client,
)
