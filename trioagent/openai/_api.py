"""This module describes the Responses API to a `Connection`: its SDK, its server and its key."""

import re
from collections.abc import Mapping

from ..models.wire._endpoint import to_endpoint
from ..models.wire._sdk_connection import Api, Route


def _to_route(
    base_url: str, api_key: str, own_headers: Mapping[str, str], extra_headers: Mapping[str, str]
) -> Route:
    base_url = re.sub(r"/responses/?(?=\?|$)", "", base_url)
    endpoint = to_endpoint(base_url, api_key, own_headers, extra_headers)
    return Route(endpoint.server, endpoint.headers)


RESPONSES = Api(
    package="openai",
    client_class="AsyncOpenAI",
    cloud_client_class="AsyncAzureOpenAI",
    resource="responses",
    path="/responses",
    arguments=("model",),
    expected="a response of the Responses API",
    url_variable="OPENAI_BASE_URL",
    key_variables=("OPENAI_API_KEY",),
    key_headers=("api-key",),
    to_route=_to_route,
)
