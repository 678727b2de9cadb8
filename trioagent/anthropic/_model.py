"""This module has `Claude`, which asks the Messages API until a reply has ended."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import attrs

from ..models.wire._failures import Failure, out_of_tokens
from ..models.wire._forms import Json, has_media, to_bytes
from ..models.wire._headers import Headers, checked_headers, current_headers
from ..models.wire._retries import check_patience, with_retries
from ..models.wire._sdk import Exchange
from ..records._errors import ContextOverflow, ModelError
from ..records._events import Finish
from ..records._parts import Reasoning, Text
from ..records._request import ModelReply, ModelRequest
from ..records._values import to_json_value, to_name
from ._connection import Connection
from ._reply import Response, to_reply
from ._request import Options, Question, check_extra_body

# Each continuation sends the whole conversation again, and a run's limits cannot see it.
MAX_PAUSES = 10
_MIN_BUDGET = 1024


class Claude:
    """A model on Anthropic's Messages API.

    `base_url` and `api_key` default to ANTHROPIC_BASE_URL and ANTHROPIC_API_KEY as they are now. In
    their place, `client` is an async client of the `anthropic` package, such as the one for
    Bedrock, which stays the caller's to close. `headers` may be a function, for tokens that expire.

    `thinking` is true for the model to decide how much it thinks, false for none, a budget in
    tokens, or the API's own dict. `server_tools` are the API's dicts for tools that the server
    runs. `cache` is true for five minutes, "1h" or false. With `cite_files`, replies cite the
    user's files. `extra_body`, `idle_timeout` and `max_retries` are as in `OpenAIChat`.
    """

    provider = "anthropic"

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        client: Any = None,
        headers: Headers | None = None,
        thinking: bool | int | Mapping[str, Any] | None = None,
        server_tools: Sequence[Mapping[str, Any]] = (),
        cache: bool | Literal["1h"] = True,
        cite_files: bool = False,
        extra_body: Mapping[str, Any] | None = None,
        idle_timeout: float = 300.0,
        max_retries: int = 3,
    ) -> None:
        if not isinstance(extra_body, Mapping | None):
            raise TypeError(f"extra_body must be a dict, not {type(extra_body).__name__}")
        self._options = Options(
            model=to_name(model, "the model's name"),
            thinking=_to_thinking(thinking),
            server_tools=_to_server_tools(server_tools),
            cache_control=_to_cache_control(cache),
            cite_files=bool(cite_files),
            extra_body=to_json_value(extra_body or {}, "extra_body"),
        )
        check_extra_body(self._options.extra_body, ValueError)
        if thinking is not None and "thinking" in self._options.extra_body:
            raise ValueError("thinking is also in extra_body: give it once")
        check_patience(idle_timeout, max_retries)
        self._idle_timeout = idle_timeout
        self._max_retries = max_retries
        self._headers = checked_headers(headers)
        self._connection = Connection(base_url, api_key, client)
        self._refused_formats: set[str] = set()

    @property
    def name(self) -> str:
        """The model's name on the server."""
        return self._options.model

    def __repr__(self) -> str:
        return f"Claude({self.name!r})"

    async def generate(
        self, request: ModelRequest, emit: Callable[[Text | Reasoning], None]
    ) -> ModelReply:
        """Stream one reply, or raise `ModelError`. A cancel closes the connection at once."""
        check_extra_body(request.settings.extra_body, ModelError)
        asking = _Asking(self, request, emit, await _headers_for(self, request))
        return await asking.until_ended()

    async def aclose(self) -> None:
        """Close the connections, unless they are the caller's. The next request opens new ones."""
        await self._connection.clients.aclose()


class _Asking:
    """The requests for one reply: its retries, and its continuations after the server's pauses."""

    def __init__(
        self,
        model: Claude,
        request: ModelRequest,
        emit: Callable[[Text | Reasoning], None],
        headers: Mapping[str, str],
    ) -> None:
        self._model = model
        self._request = request
        self._emit = emit
        self._headers: Mapping[str, str] | None = headers
        self._exchange = Exchange(
            model._connection.server(
                headers, model._options.extra_body, request.settings.extra_body
            ),
            expected="a message of Anthropic's API",
            idle_timeout=model._idle_timeout,
            has_media=has_media(request),
        )
        self._origin = f"{model.name} at {self._exchange.server.name}/v1/messages"
        self._question = Question(request, model._options, self._origin, model._refused_formats)
        self._paused: list[Response] = []
        self._response = Response(emit, [])

    async def until_ended(self) -> ModelReply:
        while True:
            try:
                reply = await with_retries(
                    self._attempt,
                    server=lambda: self._exchange.server,
                    shown=lambda: self._response.is_under_way,
                    max_retries=self._model._max_retries,
                    adapt=lambda failure: not self._paused and self._question.adapt(failure),
                )
            except ModelError as error:
                if not (self._paused or self._response.is_under_way):
                    raise
                # What has come is paid for, and only a reply can say so.
                is_overflow = isinstance(error, ContextOverflow)
                return self._reply("context_overflow" if is_overflow else "error", str(error))
            if not self._response.paused:
                return reply
            if len(self._paused) == MAX_PAUSES:
                cause = f"the server's own tools were not done after {MAX_PAUSES + 1} requests"
                return self._reply("error", f"{cause}: limit their max_uses, or ask for less")
            self._paused.append(self._response)
            self._response = Response(self._emit, self._paused)

    async def _attempt(self) -> ModelReply:
        connection = self._model._connection
        response = self._response = Response(self._emit, self._paused)
        # A token can expire between two attempts, so the headers serve only one.
        headers, self._headers = self._headers, None
        if headers is None:
            headers = await _headers_for(self._model, self._request)
        client = await connection.clients.get()
        so_far = to_reply(self._paused, self._origin, {}).parts if self._paused else ()
        body = json.loads(to_bytes(self._question.body(so_far, response.container)))
        try:
            await self._exchange.run(lambda: connection.send(client, body, headers), response)
        except Failure as failure:
            if failure.status == 401 and (callable(self._model._headers) or connection.renews):
                failure.retries = 1  # The token may have expired on its way.
            if not response.stop_reason:  # After that, nothing of the reply is missing.
                raise
            response.end()
        self._question.succeed()
        reply = self._reply()
        is_answer = any(not isinstance(part, Reasoning) for part in reply.parts)
        if reply.finish == "length" and not is_answer:
            return self._reply("error", out_of_tokens().describe(self._exchange.server))
        return reply

    def _reply(self, finish: Finish | None = None, detail: str = "") -> ModelReply:
        reply = to_reply([*self._paused, self._response], self._origin, self._question.notes)
        detail = detail or self._exchange.server.quote(reply.finish_detail)
        return attrs.evolve(reply, finish=finish or reply.finish, finish_detail=detail)


async def _headers_for(model: Claude, request: ModelRequest) -> Mapping[str, str]:
    agents = {name.lower(): value for name, value in request.settings.extra_headers.items()}
    return {**await current_headers(model._headers, model._idle_timeout), **agents}


def _to_thinking(thinking: object) -> Json | None:
    if isinstance(thinking, bool):
        # Newer models send no text of their thinking unless they are asked for it.
        return {"type": "adaptive", "display": "summarized"} if thinking else {"type": "disabled"}
    if isinstance(thinking, int):
        if thinking < _MIN_BUDGET:
            raise ValueError(f"a budget for thinking must be {_MIN_BUDGET} tokens or more")
        return {"type": "enabled", "budget_tokens": thinking}
    if not isinstance(thinking, Mapping | None):
        raise TypeError(
            f"thinking must be True, False, a number of tokens or a dict, not {thinking!r}"
        )
    return None if thinking is None else dict(to_json_value(thinking, "thinking"))


def _to_server_tools(tools: object) -> list[Json]:
    if not (
        isinstance(tools, list | tuple)
        and all(isinstance(tool, Mapping) and "type" in tool for tool in tools)
    ):
        raise TypeError(
            "server_tools must be a list of dicts that each have a type, such as "
            '{"type": "web_search_20250305", "name": "web_search"}: give functions to the agent'
        )
    return list(to_json_value(tools, "server_tools"))


def _to_cache_control(cache: object) -> Json | None:
    if isinstance(cache, bool):
        return {"type": "ephemeral"} if cache else None
    if cache != "1h":
        raise ValueError(f"cache must be True, False or '1h', not {cache!r}")
    return {"type": "ephemeral", "ttl": "1h"}
