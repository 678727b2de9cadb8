"""This module has the adapter that makes one of our models of any ADK `BaseLlm`."""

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
from trioagent.engine._guest import check_ending

from ...into_asyncio._blocks import stream_asyncio
from ...into_asyncio._crossing import call_asyncio
from ._arguments import CallPiece, PartialCalls, Show, ShownCalls
from ._clients import ReadyModel, close_clients, make_ready
from ._errors import quoted, status_of, to_model_error
from ._kinds import origin_of, provider_of
from ._litellm import RecordingClient
from ._options import add_server_tools, check_config, check_server_tools
from ._reply import has_run_out_of_tokens, pieces_of, to_reply
from ._request import check_audio, media_types_in, to_llm_request
from ._settings import honour_settings
from ._tools import make_schemas_portable

_CLOSE_SECONDS = 5.0


@attrs.define
class _ReadyModels:
    """The models that are ready for one Trio run, and the lock under which they are made."""

    lock: trio.Lock = attrs.Factory(trio.Lock)
    models: list[ReadyModel] = attrs.Factory(list)


class ModelOutcome(NamedTuple):
    """The model that was asked last, what it yielded and raised, and whether it was sent media."""

    llm: BaseLlm
    responses: list[LlmResponse]
    error: Exception | None
    has_media: bool = False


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
        # A span names the model by these.
        self.name, self.provider = llm.model, provider_of(llm)
        self._tools = check_server_tools(tools)
        self._config = check_config(config)
        # Clients are bound to a loop, and each Trio run has its own.
        self._ready_by_trio_run = weakref.WeakKeyDictionary[trio.lowlevel.TrioToken, _ReadyModels]()

    def __repr__(self) -> str:
        return f"AdkModel({self._llm.model!r})"

    async def generate(
        self, request: ModelRequest, emit: Callable[[Text | Reasoning], None]
    ) -> ModelReply:
        """Stream one reply, or raise `ModelError`. A cancel closes the connection at once."""
        calls = ShownCalls(emit)
        async with stream_asyncio(self._stream, await self._ready_models(), request) as stream:
            while not isinstance(item := await anext(stream), ModelReply):
                if isinstance(item, CallPiece):
                    calls.show(item)
                else:
                    emit(item)
        check_ending(item, f"the model {self.name}")
        return calls.with_ids(item)

    async def aclose(self) -> None:
        """Close the clients that ADK made, even when cancelled. The next request makes new ones."""
        ready = self._ready_by_trio_run.pop(trio.lowlevel.current_trio_token(), None)
        if ready and ready.models:
            # The closing is shielded so that a cancel leaves no socket open.
            with cleanup(_CLOSE_SECONDS):
                await call_asyncio(close_clients, ready.models)
        await trio.lowlevel.checkpoint()

    async def _ready_models(self) -> list[ReadyModel]:
        ready = self._ready_by_trio_run.setdefault(
            trio.lowlevel.current_trio_token(), _ReadyModels()
        )
        async with ready.lock:
            try:
                ready.models = ready.models or await trio.to_thread.run_sync(
                    make_ready, self._llm, abandon_on_cancel=True
                )
                return ready.models
            except Exception as error:
                failure = to_model_error(error, self._llm, self._config)
        # The error is raised outside the `except` block so that it has no `__context__`, which
        # could hold a secret.
        raise failure

    async def _stream(
        self, models: list[ReadyModel], request: ModelRequest
    ) -> AsyncIterator[Text | Reasoning | CallPiece | ModelReply]:
        # ADK's stream is read in a task that never waits for Trio. So a cancel finds it waiting
        # for the socket, and closes that. Closing it at a `yield` would leave the socket open.
        pieces = asyncio.Queue[Text | Reasoning | CallPiece | None]()
        task = asyncio.create_task(self._answer(models, request, pieces.put_nowait))
        task.add_done_callback(lambda _: pieces.put_nowait(None))
        try:
            while (piece := await pieces.get()) is not None:
                yield piece
        finally:
            task.cancel(current_stop_reason())
            await asyncio.gather(task, return_exceptions=True)
        yield task.result()

    async def _answer(
        self,
        models: list[ReadyModel],
        request: ModelRequest,
        show: Show,
    ) -> ModelReply:
        outcome = await self._ask_with_fallback(models, request, show)
        reply = reply_or_raise(outcome, [self._config, request.settings.extra_headers])
        if request.is_summary and has_run_out_of_tokens(outcome.responses):
            # The runtime asks again for a summary that the token limit has cut.
            return attrs.evolve(reply, finish="length")
        return reply

    async def _ask_with_fallback(
        self,
        models: list[ReadyModel],
        request: ModelRequest,
        show: Show | None,
    ) -> ModelOutcome:
        """Ask each model until one answers or may not fall back. With no `show`, none streams."""
        for llm, falls_back_on, _ in models:
            responses: list[LlmResponse] = []
            has_media = False
            try:
                made = await self._to_llm_request(request, llm)
                honour_settings(request.settings, llm, made)
                make_schemas_portable(made, llm)
                check_audio(made, llm)
                has_media = bool(media_types_in(made))
                await _ask(llm, made, responses, show)
                return ModelOutcome(llm, responses, None)
            except Exception as error:
                outcome = ModelOutcome(llm, responses, error, has_media)
                if responses or status_of(error) not in falls_back_on:
                    break
        return outcome

    async def _to_llm_request(self, request: ModelRequest, llm: BaseLlm) -> LlmRequest:
        llm_request = to_llm_request(request, llm, self._config)
        if not request.is_summary:
            await add_server_tools(self._tools, llm_request)
        return llm_request


def reply_or_raise(outcome: ModelOutcome, config: object) -> ModelReply:
    """Return the reply, or raise a `ModelError` that shows no key of the model or of `config`."""
    if (failure := outcome.error) is None:
        try:
            reply = to_reply(outcome.responses, origin_of(outcome.llm))
        except Exception as error:
            failure = error
        else:
            detail = reply.finish_detail and quoted(reply.finish_detail, outcome.llm, config)
            return attrs.evolve(reply, finish_detail=detail)
    raise to_model_error(failure, outcome.llm, config, has_media=outcome.has_media)


async def _ask(
    llm: BaseLlm,
    request: LlmRequest,
    responses: list[LlmResponse],
    show: Show | None,
) -> None:
    streams, calls = False, PartialCalls()
    if client := RecordingClient.of(llm):
        llm = llm.model_copy(update={"llm_client": client})
    async with aclosing(llm.generate_content_async(request, stream=show is not None)) as stream:
        async for response in stream:
            responses.append(response)
            streams |= bool(response.partial)
            # A whole response repeats the partial ones, if the model sends any.
            if show is not None and (response.partial or not streams):
                for piece in (*pieces_of(response), *calls.pieces_of(response)):
                    show(piece)
    if client:
        client.complete(responses)
