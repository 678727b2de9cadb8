"""This module has `OpenAIChat`, which asks a Chat Completions server and decides on retries.

A request is never made again once any of its reply has been shown, because readers would see the
text twice. No error or log line holds a secret.
"""

import logging
import os
import random
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import trio

from ...records._errors import ModelError
from ...records._parts import Reasoning, Text
from ...records._request import ModelReply, ModelRequest
from ...records._values import to_json_value, to_name
from ._endpoint import to_endpoint
from ._failures import Failure
from ._http import Pool, exchange
from ._reply import REASONING_FIELDS, Reply
from ._request import encode, to_body, to_settings

logger = logging.getLogger("trioagent")

FIRST_BACKOFF = 0.5
MAX_BACKOFF = 8.0
MAX_RETRY_AFTER = 60.0

_OWN_FIELDS = {"model", "messages", "tools", "stream", "n"}


class OpenAIChat:
    """A model on any OpenAI-compatible server.

    `base_url` and `api_key` default to OPENAI_BASE_URL and OPENAI_API_KEY as they are now. A fault
    in either is raised as `ModelError` when the model is first asked. `extra_body` adds fields,
    such as `temperature`, to every request. A request fails once the server has sent no event for
    `idle_timeout` seconds, and one that may succeed later is made up to `max_retries` more times.
    """

    provider = "openai"

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        extra_body: Mapping[str, Any] | None = None,
        idle_timeout: float = 300.0,
        max_retries: int = 3,
    ) -> None:
        self._model = to_name(model, "the model's name")
        self._base_url = _setting(base_url, "base_url", "OPENAI_BASE_URL")
        self._api_key = _setting(api_key, "api_key", "OPENAI_API_KEY")
        if not isinstance(extra_body, Mapping | None):
            raise TypeError(f"extra_body must be a dict, not {type(extra_body).__name__}")
        self._extra_body = to_json_value(extra_body or {}, "extra_body")
        _check_extra_body(self._extra_body, ValueError)
        if not (isinstance(idle_timeout, int | float) and idle_timeout > 0):
            raise ValueError(f"idle_timeout must be over 0 seconds, or math.inf: {idle_timeout!r}")
        if not (isinstance(max_retries, int) and max_retries >= 0):
            raise ValueError(f"max_retries must be a whole number, 0 or more: {max_retries!r}")
        self._idle_timeout = idle_timeout
        self._max_retries = max_retries

        # The optional fields that the server turned down, once a request has succeeded.
        self._refused: set[str] | None = None
        # Threads that each call `trio.run` can share a model, but not a connection.
        self._pools = weakref.WeakKeyDictionary[trio.lowlevel.TrioToken, Pool]()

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
        endpoint = to_endpoint(self._base_url, self._api_key, request.settings.extra_headers)
        pool = self._pools.setdefault(trio.lowlevel.current_trio_token(), Pool())
        origin = f"{self._model} at {endpoint.name}"
        body = self._body(request, origin)
        without = set(self._refused or ())
        retries = 0
        while True:
            reply = Reply(origin, emit)
            try:
                whole = await exchange(
                    pool, endpoint, encode(body, without), reply, self._idle_timeout
                )
            except Failure as caught:
                failure = caught
            else:
                self._refused = without.union(self._refused or ())
                return whole

            if dropped := self._fields_to_drop(failure, body, without):
                without |= dropped
                continue
            if (
                reply.shown
                or retries >= min(failure.retries, self._max_retries)
                or failure.retry_after > MAX_RETRY_AFTER
            ):
                # This is raised outside `except`, because a context could hold a secret.
                raise ModelError(failure.describe(endpoint))
            backoff = min(FIRST_BACKOFF * 2 ** min(retries, 10), MAX_BACKOFF)
            delay = failure.retry_after + backoff * random.uniform(0.5, 1)
            logger.info("retrying in %.1f s: %s", delay, failure.describe(endpoint))
            await trio.sleep(delay)
            retries += 1

    async def aclose(self) -> None:
        """Close the connections, even when cancelled. The next request opens new ones."""
        if pool := self._pools.get(trio.lowlevel.current_trio_token()):
            await pool.aclose()
        await trio.lowlevel.checkpoint()

    def _body(self, request: ModelRequest, origin: str) -> dict[str, Any]:
        _check_extra_body(request.settings.extra_body, ModelError)
        return {
            "model": self._model,
            "stream": True,
            "stream_options": {"include_usage": True},
            **to_body(request, origin),
            **self._extra_body,
            **to_settings(request, origin),
        }

    def _fields_to_drop(
        self, failure: Failure, body: dict[str, Any], without: set[str]
    ) -> set[str]:
        """Return the optional fields that may be why the server turned the request down."""
        if failure.status not in (400, 422):
            return set()
        sent = {key for key in REASONING_FIELDS for message in body["messages"] if key in message}
        sent |= body.keys() & {"response_format"}  # The instruction names the format too.
        named = {key for key in {"stream_options", *sent} - without if key in failure.detail}
        # Not every server names the field that it does not know.
        return named or ({"stream_options"} - without if self._refused is None else set())


def _check_extra_body(extra_body: Mapping[str, Any], error: type[Exception]) -> None:
    if own := sorted(_OWN_FIELDS & extra_body.keys()):
        raise error(f"extra_body cannot set {own[0]!r}, which OpenAIChat decides")


def _setting(value: object, name: str, variable: str) -> str:
    if value is None:
        return os.environ.get(variable, "")
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    return value
