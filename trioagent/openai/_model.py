"""This module has `OpenAIResponses`, and the attempts that it makes at one reply."""

import logging
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from ..models.wire._failures import Failure
from ..models.wire._forms import Json
from ..models.wire._headers import Headers
from ..models.wire._rejections import call_to_correct
from ..models.wire._retries import with_retries
from ..models.wire._sdk import Exchange
from ..models.wire._sdk_connection import Connection
from ..records._parts import Reasoning, Text
from ..records._request import ModelReply, ModelRequest
from ..records._settings import to_extra_body
from ..records._values import to_json_value, to_name
from ._api import RESPONSES
from ._body import check_extra_body, to_body
from ._input import to_input
from ._refusals import to_give_up
from ._reply import to_reply
from ._stream import Stream
from ._tools import to_server_tools

logger = logging.getLogger("trioagent")

# Once the server has refused this many things, all are forgotten. Each then costs one request to
# learn again.
MAX_REFUSED = 50_000


class OpenAIResponses:
    """A model on OpenAI's Responses API.

    `headers`, `extra_body`, `idle_timeout` and `max_retries` are as in `OpenAIChat`.

    Args:
        model: The model's name on the server.
        base_url: The server's URL. By default it is `OPENAI_BASE_URL`, as that is when the object
            is made.
        api_key: The key. By default it is `OPENAI_API_KEY`, which is read at the same time.
        client: An async client of the `openai` package, such as the one for Azure, in place of
            those two. It stays yours to close.
        reasoning: The API's dict, such as `{"effort": "high", "summary": "auto"}`.
        server_tools: The API's dicts for tools that the server runs.
    """

    provider = "openai"

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        client: Any = None,
        headers: Headers | None = None,
        reasoning: Mapping[str, Any] | None = None,
        server_tools: Sequence[Mapping[str, Any]] = (),
        extra_body: Mapping[str, Any] | None = None,
        idle_timeout: float = 300.0,
        max_retries: int = 3,
    ) -> None:
        self._name = to_name(model, "the model's name")
        connection = Connection(
            RESPONSES,
            base_url=base_url,
            api_key=api_key,
            client=client,
            headers=headers,
            idle_timeout=idle_timeout,
            max_retries=max_retries,
        )
        fields = _own_fields(reasoning, extra_body) | {"model": self._name}
        self._options = _Options(connection, fields, to_server_tools(server_tools))

    @property
    def name(self) -> str:
        """The model's name on the server."""
        return self._name

    def __repr__(self) -> str:
        return f"OpenAIResponses({self._name!r})"

    async def generate(
        self, request: ModelRequest, emit: Callable[[Text | Reasoning], None]
    ) -> ModelReply:
        """Stream one reply, or raise `ModelError`. A cancel closes the connection at once."""
        exchange = await Exchange.begin(self._options.connection, request)
        return await _Attempts(self._options, request, emit, exchange).reply()

    async def aclose(self) -> None:
        """Close the connections, unless they are the caller's. The next request opens new ones."""
        await self._options.connection.aclose()


def _own_fields(reasoning: object, extra_body: object) -> Json:
    fields: Json = to_extra_body({} if extra_body is None else extra_body)
    check_extra_body(fields, ValueError)
    if reasoning is None:
        return fields
    if not isinstance(reasoning, Mapping):
        raise TypeError(f"reasoning must be a dict, such as {{'effort': 'high'}}: {reasoning!r}")
    if "reasoning" in fields:
        raise ValueError("reasoning is also in extra_body: give it once")
    return fields | {"reasoning": to_json_value(reasoning, "reasoning")}


@attrs.frozen(eq=False, repr=False)
class _Options:
    """What all requests of a model share. `refused` has as its keys what they are to leave out."""

    connection: Connection
    fields: Json
    server_tools: Sequence[Json]
    refused: dict[str, None] = attrs.Factory(dict)


class _Attempts:
    """The requests for one reply."""

    def __init__(
        self,
        options: _Options,
        request: ModelRequest,
        emit: Callable[[Text | Reasoning], None],
        exchange: Exchange,
    ) -> None:
        self._options = options
        self._request = request
        self._emit = emit
        self._exchange = exchange
        # The path keeps this apart from the origin of an `OpenAIChat` on the same server.
        self._origin = f"{options.fields['model']} at {exchange.server.name}/responses"
        self._given_up: dict[str, None] = {}
        self._refused = ChainMap(self._given_up, options.refused)
        self._stream: Stream | None = None
        self._convert()

    async def reply(self) -> ModelReply:
        reply = await with_retries(
            self._attempt,
            server=lambda: self._exchange.server,
            shown=lambda: self._stream is not None and self._stream.is_unrepeatable,
            max_retries=self._options.connection.max_retries,
            adapt=self._adapt,
        )
        # Only now is it known that what was given up was the cause.
        if len(self._options.refused) > MAX_REFUSED:
            self._options.refused.clear()
        self._options.refused.update(self._given_up)
        return reply

    def _convert(self) -> None:
        options, request = self._options, self._request
        self._input = to_input(request, self._origin, self._refused)
        self._body = to_body(request, options.server_tools, options.fields, self._refused)
        self._body["input"] = self._input.items

    async def _attempt(self) -> ModelReply:
        exchange = self._exchange
        self._stream = stream = Stream(self._emit, is_typed=self._request.output_schema is not None)
        try:
            await exchange.run(lambda: self._body, stream)
            limit, has_media = self._body.get("max_output_tokens"), exchange.has_media
            return to_reply(stream, exchange.server, self._origin, limit=limit, has_media=has_media)
        except Failure as failure:
            if call := call_to_correct(failure, self._request, exchange.server, self._origin):
                return ModelReply([call], finish="tool_calls")
            raise

    def _adapt(self, failure: Failure) -> bool:
        if not (blamed := to_give_up(failure, self._request, self._input)):
            return False
        self._given_up.update(dict.fromkeys(blamed))
        sent = self._body
        self._convert()
        if is_changed := self._body != sent:
            why = failure.describe(self._exchange.server)
            logger.info("asking again without what was refused: %s", why)
        return is_changed
