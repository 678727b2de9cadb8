"""This module has `Claude`, which asks the Messages API until a reply has ended."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import attrs

from ..models._reply import CallStream
from ..models.wire._failures import Failure
from ..models.wire._forms import Json
from ..models.wire._headers import Headers
from ..models.wire._retries import with_retries
from ..models.wire._sdk import Exchange
from ..models.wire._sdk_connection import Connection
from ..records._errors import ContextOverflow, ModelError
from ..records._events import Finish, text_of
from ..records._parts import Reasoning, Text, ToolCall
from ..records._request import ModelReply, ModelRequest
from ..records._settings import to_extra_body
from ..records._values import to_json_value, to_name
from ._api import MESSAGES
from ._reply import Response, to_reply
from ._request import Options, Question, check_extra_body
from ._tools import to_server_tools

# Pauses have a limit of their own, because each continuation sends the whole conversation again,
# and a run's limits do not count it as a model call.
MAX_PAUSES = 10
_MIN_BUDGET = 1024


class Claude:
    """A model on Anthropic's Messages API.

    `headers`, `extra_body`, `idle_timeout` and `max_retries` are as in `OpenAIChat`.

    Args:
        model: The model's name on the server.
        base_url: The server's URL. By default it is `ANTHROPIC_BASE_URL`, as that is when the
            object is made.
        api_key: The key. By default it is `ANTHROPIC_API_KEY`, which is read at the same time.
        client: An async client of the `anthropic` package, such as the one for Bedrock, in place of
            those two. It stays yours to close.
        thinking: True lets the model decide how much it thinks, and False turns thinking off. It
            may also be a budget in tokens, or the API's own dict.
        server_tools: The API's dicts for tools that the server runs.
        cache: True caches the prompt for five minutes, "1h" for an hour, and False not at all.
        cite_files: Whether replies cite the user's files.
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
        self._options = Options(
            model=to_name(model, "the model's name"),
            thinking=_to_thinking(thinking),
            server_tools=to_server_tools(server_tools),
            cache_control=_to_cache_control(cache),
            cite_files=bool(cite_files),
            extra_body=to_extra_body({} if extra_body is None else extra_body),
        )
        check_extra_body(self._options.extra_body, ValueError)
        if thinking is not None and "thinking" in self._options.extra_body:
            raise ValueError("thinking is also in extra_body: give it once")
        self._connection = Connection(
            MESSAGES,
            base_url=base_url,
            api_key=api_key,
            client=client,
            headers=headers,
            idle_timeout=idle_timeout,
            max_retries=max_retries,
        )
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
        exchange = await Exchange.begin(self._connection, request)
        origin = f"{self.name} at {exchange.server.name}/v1/messages"
        options = self._options.for_summary() if request.is_summary else self._options
        question = Question(request, options, origin, self._refused_formats)
        return await _Asking(question, exchange, emit).until_ended(self._connection.max_retries)

    async def aclose(self) -> None:
        """Close the connections, unless they are the caller's. The next request opens new ones."""
        await self._connection.aclose()


class _Asking:
    """The requests for one reply: its retries, and its continuations after the server's pauses."""

    def __init__(
        self, question: Question, exchange: Exchange, emit: Callable[[Text | Reasoning], None]
    ) -> None:
        self._question = question
        self._exchange = exchange
        self._emit = emit
        self._paused: list[Response] = []
        self._response = Response(self._show, self._show_call, [])

    async def until_ended(self, max_retries: int) -> ModelReply:
        while True:
            try:
                reply = await with_retries(
                    self._attempt,
                    server=lambda: self._exchange.server,
                    shown=lambda: self._response.is_under_way,
                    max_retries=max_retries,
                    adapt=lambda failure: not self._paused and self._question.adapt(failure),
                )
            except ModelError as error:
                if not (self._paused or self._response.is_under_way):
                    raise
                # What has come is paid for. It is returned as a reply, so that its usage counts.
                is_overflow = isinstance(error, ContextOverflow)
                return self._reply("context_overflow" if is_overflow else "error", str(error))
            if not self._response.paused:
                if self._question.has_asides and (answer := text_of(reply.parts)):
                    self._emit(Text(answer))
                return reply
            if len(self._paused) == MAX_PAUSES:
                cause = f"the server's own tools were not done after {MAX_PAUSES + 1} requests"
                return self._reply("error", f"{cause}: limit their max_uses, or ask for less")
            self._paused.append(self._response)
            self._response = Response(self._show, self._show_call, self._paused)

    def _show(self, part: Text | Reasoning) -> None:
        # Whether a text is an aside or the answer is known only at the end.
        if not (self._question.has_asides and isinstance(part, Text)):
            self._emit(part)

    def _show_call(self, name: str) -> CallStream:
        return CallStream(self._emit, name)

    async def _attempt(self) -> ModelReply:
        response = self._response = Response(self._show, self._show_call, self._paused)
        so_far = self._read(self._paused, {}).parts if self._paused else ()
        try:
            await self._exchange.run(
                lambda: self._question.body(so_far, response.container), response
            )
        except Failure:
            if not response.stop_reason:  # Once the stop reason has come, the reply is whole.
                raise
            response.end()
        self._question.succeed()
        return self._reply()

    def _reply(self, finish: Finish | None = None, detail: str = "") -> ModelReply:
        reply = self._read([*self._paused, self._response], self._question.notes)
        tools = self._question.tools
        return attrs.evolve(
            reply,
            parts=[tools.without_aliases(p) if type(p) is ToolCall else p for p in reply.parts],
            finish=finish or reply.finish,
            finish_detail=detail or self._exchange.server.quote(reply.finish_detail),
        )

    def _read(self, responses: list[Response], notes: Json) -> ModelReply:
        question = self._question
        return to_reply(responses, question.origin, notes, has_asides=question.has_asides)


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


def _to_cache_control(cache: object) -> Json | None:
    if isinstance(cache, bool):
        return {"type": "ephemeral"} if cache else None
    if cache != "1h":
        raise ValueError(f"cache must be True, False or '1h', not {cache!r}")
    return {"type": "ephemeral", "ttl": "1h"}
