"""Any of ADK's models as one of ours."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import aclosing
from typing import NamedTuple

import attrs
import trio
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.tools.base_tool import BaseTool
from google.genai import types

from trioagent import ModelReply, ModelRequest, Reasoning, Text, cleanup, current_stop_reason

from .._crossing import call_asyncio
from .._holding import stream_asyncio
from ._model_clients import Member, close_clients, make_ready
from ._model_errors import status_of, to_model_error
from ._model_options import add_server_tools, check_config, check_server_tools
from ._model_reply import pieces_of, to_reply
from ._model_request import origin_of, to_llm_request

_CLOSE_SECONDS = 5.0


@attrs.define
class _Slot:
    lock: trio.Lock = attrs.Factory(trio.Lock)
    members: list[Member] = attrs.Factory(list)


class Asked(NamedTuple):
    """The model that was asked last, what it yielded, and what it raised."""

    llm: BaseLlm
    responses: list[LlmResponse]
    error: Exception | None


class AdkModel:
    """An ADK `BaseLlm` as a model.

    `tools` are ADK tools that run inside the model's server, such as `google_search`. `config`
    is what ADK calls an agent's `generate_content_config`.
    """

    def __init__(
        self,
        llm: BaseLlm,
        *,
        tools: Iterable[BaseTool] = (),
        config: types.GenerateContentConfig | None = None,
    ) -> None:
        self._llm = llm
        self._tools = check_server_tools(tools)
        self._config = check_config(config)
        # Clients are bound to a loop, and each Trio run has its own.
        self._slots = weakref.WeakKeyDictionary[trio.lowlevel.TrioToken, _Slot]()

    def __repr__(self) -> str:
        return f"AdkModel({self._llm.model!r})"

    async def generate(
        self, request: ModelRequest, emit: Callable[[Text | Reasoning], None]
    ) -> ModelReply:
        """Stream one reply, or raise `ModelError`. A cancel closes the connection at once."""
        async with stream_asyncio(self._stream, await self._members(), request) as stream:
            while not isinstance(item := await anext(stream), ModelReply):
                emit(item)
        return item

    async def aclose(self) -> None:
        """Close the clients that ADK made, even when cancelled. The next request makes new ones."""
        slot = self._slots.pop(trio.lowlevel.current_trio_token(), None)
        if slot and slot.members:
            with cleanup(_CLOSE_SECONDS):  # So that no socket is left open.
                await call_asyncio(close_clients, slot.members)
        await trio.lowlevel.checkpoint()

    async def _members(self) -> list[Member]:
        slot = self._slots.setdefault(trio.lowlevel.current_trio_token(), _Slot())
        async with slot.lock:
            try:
                slot.members = slot.members or await trio.to_thread.run_sync(
                    make_ready, self._llm, abandon_on_cancel=True
                )
                return slot.members
            except Exception as error:
                failure = to_model_error(error, self._llm, self._config)
        raise failure  # Out here it has no context, which could hold a secret.

    async def _stream(
        self, members: list[Member], request: ModelRequest
    ) -> AsyncIterator[Text | Reasoning | ModelReply]:
        # ADK's stream is read in a task that never waits for Trio. So a cancel finds it waiting
        # for the socket, and closes that. Closing it at a `yield` would leave the socket open.
        pieces = asyncio.Queue[Text | Reasoning | None]()
        task = asyncio.create_task(self._answer(members, request, pieces.put_nowait))
        task.add_done_callback(lambda _: pieces.put_nowait(None))
        try:
            while (piece := await pieces.get()) is not None:
                yield piece
        finally:
            task.cancel(current_stop_reason())
            await asyncio.gather(task, return_exceptions=True)
        yield task.result()

    async def _answer(
        self, members: list[Member], request: ModelRequest, show: Callable[[Text | Reasoning], None]
    ) -> ModelReply:
        asked = await self._ask_in_turn(members, request, show)
        return conclude(asked, [self._config, request.settings.extra_headers])

    async def _ask_in_turn(
        self,
        members: list[Member],
        request: ModelRequest,
        show: Callable[[Text | Reasoning], None] | None,
    ) -> Asked:
        """With no `show`, the model is not asked to stream."""
        for llm, falls_back_on, _ in members:
            responses: list[LlmResponse] = []
            try:
                await _ask(llm, await self._to_llm_request(request, llm), responses, show)
                return Asked(llm, responses, None)
            except Exception as error:
                asked = Asked(llm, responses, error)
                if responses or status_of(error) not in falls_back_on:
                    break
        return asked

    async def _to_llm_request(self, request: ModelRequest, llm: BaseLlm) -> LlmRequest:
        llm_request = to_llm_request(request, llm, self._config)
        await add_server_tools(self._tools, llm_request)
        return llm_request


def conclude(asked: Asked, config: object) -> ModelReply:
    """Return the reply, or raise a `ModelError` that shows no key of the model or of `config`."""
    if (failure := asked.error) is None:
        try:
            return to_reply(asked.responses, origin_of(asked.llm))
        except Exception as error:
            failure = error
    raise to_model_error(failure, asked.llm, config)


async def _ask(
    llm: BaseLlm,
    request: LlmRequest,
    responses: list[LlmResponse],
    show: Callable[[Text | Reasoning], None] | None,
) -> None:
    streams = False
    async with aclosing(llm.generate_content_async(request, stream=show is not None)) as stream:
        async for response in stream:
            responses.append(response)
            streams |= bool(response.partial)
            # A whole response repeats the partial ones, if the model sends any.
            if show is not None and (response.partial or not streams):
                for piece in pieces_of(response):
                    show(piece)
