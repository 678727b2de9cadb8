"""This module has `OpenAIChat`, which asks a Chat Completions server."""

from collections.abc import Callable, Mapping
from typing import Any

import trio

from ...records._errors import ModelError
from ...records._parts import Reasoning, Text
from ...records._request import ModelReply, ModelRequest
from ...records._settings import to_extra_body, without_tools
from ...records._values import to_name
from .._bad_endings import billed_error_for, has_ended_badly
from .._reply import is_empty
from ..wire._clients import ClientPerLoop
from ..wire._content import Content
from ..wire._endpoint import Endpoint, to_endpoint
from ..wire._failures import Failure
from ..wire._headers import Headers, checked_headers, current_headers
from ..wire._options import option_or_variable
from ..wire._retries import check_timeout_and_retries, with_retries
from ._dialect import Dialect, Negotiation
from ._http import Client
from ._reply import Reply
from ._request import to_body, to_settings

_OWN_FIELDS = {"model", "messages", "tools", "stream", "n"}


class OpenAIChat:
    """A model on any OpenAI-compatible server.

    Args:
        model: The model's name on the server.
        base_url: The server's URL. By default it is `OPENAI_BASE_URL`, as that is when the object
            is made. A fault in it is raised as `ModelError` when the model is first asked.
        api_key: The key. By default it is `OPENAI_API_KEY`, which is read and checked in the same
            way.
        headers: Headers for every request of this model, and of no other. For a token that expires,
            pass a function that returns them, sync or async. It is called before each request.
        extra_body: Fields to add to every request, such as `temperature`.
        idle_timeout: A request fails once the server has sent no event for this many seconds.
        max_retries: How many more times a request is made if it has failed and may succeed later.
    """

    provider = "openai"

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        headers: Headers | None = None,
        extra_body: Mapping[str, Any] | None = None,
        idle_timeout: float = 300.0,
        max_retries: int = 3,
    ) -> None:
        self._model = to_name(model, "the model's name")
        self._base_url = option_or_variable(base_url, "base_url", "OPENAI_BASE_URL")
        self._api_key = option_or_variable(api_key, "api_key", "OPENAI_API_KEY")
        self._is_key_given = api_key is not None
        self._headers = checked_headers(headers)
        self._extra_body = to_extra_body({} if extra_body is None else extra_body)
        _check_extra_body(self._extra_body, ValueError)
        check_timeout_and_retries(idle_timeout, max_retries)
        self._idle_timeout = idle_timeout
        self._max_retries = max_retries

        self._dialect = Dialect()
        # The headers of the latest request, and the endpoint that they have led to.
        self._latest: tuple[object, Endpoint] | None = None
        self._clients = ClientPerLoop[Client]()

    @property
    def name(self) -> str:
        """The model's name on the server."""
        return self._model

    def __repr__(self) -> str:
        return f"OpenAIChat({self._model!r})"

    async def generate(
        self, request: ModelRequest, emit: Callable[[Text | Reasoning], None]
    ) -> ModelReply:
        """Stream one reply, or raise `ModelError`. A cancel closes the connection at once."""
        endpoint = await self._endpoint(request)
        origin = f"{self._model} at {endpoint.server.name}"
        chosen = {**self._extra_body, **request.settings.extra_body}
        negotiation = Negotiation(self._dialect, self._body(request, origin), chosen)
        reply: Reply | None = None

        async def attempt() -> ModelReply:
            nonlocal endpoint, reply
            if reply is not None:  # A token can expire in the wait before a retry.
                endpoint = await self._endpoint(request)
            reply = Reply(request, endpoint.server, origin, emit)
            body = await Content.of(negotiation.body())
            try:
                client = await self._clients.get(Client)
                whole = await client.exchange(endpoint, body, reply, self._idle_timeout)
            except Failure as failure:
                if failure.status == 401 and callable(self._headers):
                    failure.retries = 1  # The token may have expired on its way.
                return reply.after_rejection(failure)
            negotiation.succeed()
            if has_ended_badly(whole) and (reply.has_error or is_empty(whole)):
                raise billed_error_for(whole, f"the model server at {endpoint.server.name}")
            return whole

        return await with_retries(
            attempt,
            server=lambda: endpoint.server,
            shown=lambda: reply is not None and reply.shown,
            max_retries=self._max_retries,
            adapt=negotiation.adapt,
        )

    async def aclose(self) -> None:
        """Close the connections, even when cancelled. The next request opens new ones."""
        if client := self._clients.take():
            await client.aclose()
        await trio.lowlevel.checkpoint()

    async def _endpoint(self, request: ModelRequest) -> Endpoint:
        headers = await current_headers(self._headers, self._idle_timeout)
        given = [*headers.items()], [*request.settings.extra_headers.items()]
        if (latest := self._latest) is not None and latest[0] == given:
            return latest[1]
        # The key in the environment is for another server than one that takes Azure's header.
        api_key = "" if "api-key" in headers and not self._is_key_given else self._api_key
        endpoint = to_endpoint(self._base_url, api_key, headers, request.settings.extra_headers)
        self._latest = given, endpoint
        return endpoint

    def _body(self, request: ModelRequest, origin: str) -> dict[str, Any]:
        _check_extra_body(request.settings.extra_body, ModelError)
        return {
            "model": self._model,
            "stream": True,
            "stream_options": {"include_usage": True},
            **to_body(request, origin),
            **(without_tools(self._extra_body) if request.is_summary else self._extra_body),
            **to_settings(request, origin),
        }


def _check_extra_body(extra_body: Mapping[str, Any], error: type[Exception]) -> None:
    if own := sorted(_OWN_FIELDS & extra_body.keys()):
        raise error(f"extra_body cannot set {own[0]!r}, which OpenAIChat decides")
