"""This module gets one reply for an agent that ADK runs, or gives back one that is stored.

ADK's own code asks the model, between its own callbacks. To our run all of that is one model, which
is asked within the run's limits and between the runner's hooks.
"""

import asyncio
import contextlib
import copy
import logging
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import Any

import attrs
import pydantic_core
from google.adk.agents.invocation_context import InvocationContext
from google.adk.agents.run_config import RunConfig
from google.adk.events.event import Event
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse

from trioagent import (
    ContextOverflow,
    MediaRefused,
    ModelError,
    ModelReply,
    ModelRequest,
    Note,
    Reasoning,
    Text,
    current_stop_reason,
)
from trioagent.engine._guest import Change, Report, has_ended_badly, notes_of

from .._private_api import ADK_AGENT_NAME_LABEL_KEY
from .._refusals import adk_classes
from .._running import call_adk, finish_despite_stop
from ..context._notes import event_from_json, event_to_json, opened, to_json
from ..context._plugins import may_rewrite_replies
from ..models._errors import Explained, to_model_error
from ..models._kinds import origin_of, provider_of
from ..models._reply import bill_of, hidden_fault, pieces_of
from ..models._request import media_types_in, own_copy
from ..models._results import with_media_in_sight
from ..models._settings import honour_settings
from ..models._signatures import with_skip_signatures, without_foreign_data
from ..models._tools import make_schemas_portable
from ._actions import actions_to_json, ask_again, asked_by_hooks
from ._for_hooks import RequestView, reply_of, response_of, says_the_same
from ._recorder import Recorder
from ._refused_media import without_refused_media
from ._refused_results import KEY, refused_so_far, ways_to_send_less, without_results
from ._units import Unit
from ._values import pack_error, unpack_error

logger = logging.getLogger("trioagent")

_STREAMING = RunConfig.model_validate({"streaming_mode": "sse"}).streaming_mode
_KINDS = {kind.__name__: kind for kind in (ContextOverflow, MediaRefused)}

Responses = AsyncGenerator[LlmResponse, None]


class Reply:
    """One request of an agent's, which is also the model that our run asks for it.

    `ask(invocation)` is ADK's own way of making the request, callbacks included.
    """

    def __init__(
        self,
        recorder: Recorder,
        agent: Unit,
        invocation: InvocationContext,
        request: LlmRequest,
        event: Event,
        ask: Callable[[InvocationContext], Responses],
    ) -> None:
        self._recorder, self._agent, self._invocation = recorder, agent, invocation
        self._request, self._actions, self._ask = request, event.actions, ask
        self._partials = asyncio.Queue[LlmResponse | None]()
        self._responses: list[LlmResponse] = []
        self._reply: ModelReply | None = None
        self._error: Exception | None = None
        self._fault: str | None = None
        # The marks of the results' media without which the model has taken this request.
        self._left_out: list[str] = []
        self.is_whole = False
        request.config.labels = request.config.labels or {}  # See `was_asked`.
        self._llm: BaseLlm | None = getattr(invocation.agent, "canonical_model", None)
        # A span names the model by these.
        self.name, self.provider = request.model, self._llm and provider_of(self._llm)

    async def give(self) -> Responses:
        """Yield the responses as ADK would. A whole response is yielded only once it is stored."""
        recorder = self._recorder
        with recorder.unit(self._agent, "reply") as self._unit:
            if stored := recorder.stored_end(self._unit):
                note = stored.note
            else:
                await recorder.may_begin(self._unit)
                asking = asyncio.create_task(self._get())
                asking.add_done_callback(lambda _: self._partials.put_nowait(None))
                try:
                    while (partial := await self._partials.get()) is not None:
                        yield partial
                finally:
                    asking.cancel()
                    await asyncio.gather(asking, return_exceptions=True)
                note = asking.result()
            data = opened(note)
            async with recorder.giving(self._unit, data):
                await self._apply_outcome(data, is_live=not stored)
        for response in self._responses:
            yield response

    async def _get(self) -> Note:
        self._view = RequestView(self._request, self._invocation, self._unit.author)
        recorder, unit = self._recorder, self._unit
        with recorder.inside(unit):
            note = await recorder.guest.ask_model(unit.lane, self._view.ours, self)
        # Later runs do not see a reply's note, so the refusal gets a note that they do see. An
        # `AdkRunner` needs none, because it sends exactly what ADK would.
        if opened(note).get("kind") == MediaRefused.__name__ and recorder.shows_replies:
            refusal = Report({"refused_media": unit.author})
            await recorder.guest.store(unit.lane, refusal, is_history=True)
        if self._left_out:
            await recorder.guest.store(unit.lane, Report({KEY: self._left_out}), is_history=True)
        return note

    async def _apply_outcome(self, data: Mapping[str, Any], *, is_live: bool) -> None:
        recorder = self._recorder
        if "error" in data:
            error = self._error if is_live and self._error else unpack_error(data["error"])
            kind = _KINDS.get(data.get("kind", ""), ModelError)
            told = kind(data["error"]["text"]) if data["is_the_models"] else None
            recorder.failures.add(self._unit.key, error, told)
            raise error
        if not is_live:
            self._actions.state_delta.update(
                await recorder.restored(self._unit, data, "state") or {}
            )
            ask_again(data["actions"], self._actions)
            self._invocation.end_invocation |= data["ends_invocation"]
            texts = map(pydantic_core.to_json, data["responses"])
            self._responses = [LlmResponse.model_validate_json(text) for text in texts]
        self._invocation.session.state.update(self._actions.state_delta)

    # These run on Trio.

    async def generate(
        self, request: ModelRequest, emit: Callable[[Text | Reasoning], None]
    ) -> ModelReply:
        """Make ADK's request with the changes of our hooks, and return the reply."""
        self._view.take_changes(request)
        if (llm := self._llm) is None:
            return await self._ask_once()
        self._fit_to(llm, request)
        if not (self._recorder.shows_replies and media_types_in(self._request)):
            return await self._ask_once()
        return await self._ask_with_media(llm)

    async def _ask_with_media(self, llm: BaseLlm) -> ModelReply:
        """Ask, and after a refusal ask again with less of the media that tools have given."""
        theirs, guest, author = self._request, self._recorder.guest, self._unit.author
        earlier = (each for each in notes_of(guest.context().messages) if isinstance(each, Note))
        refused = refused_so_far([*earlier, *guest.notes], author)
        whole, config = theirs.contents, theirs.config
        ways: list[list[str]] | None = None
        marks: list[str] = []
        while True:
            # ADK's callbacks change a request in place, and each try goes through them.
            contents = copy.deepcopy(without_results(whole, {*refused, *marks}))
            theirs.contents = with_media_in_sight(contents, llm, theirs.model)
            theirs.config, self._error = own_copy(config), None
            try:
                reply = await self._ask_once()
            except (ContextOverflow, MediaRefused) as error:
                if ways is None:
                    is_too_long = isinstance(error, ContextOverflow)
                    ways = ways_to_send_less(contents, is_too_long=is_too_long)
                if not ways or current_stop_reason() is not None:
                    raise
                marks = ways.pop(0)
                logger.warning("%s is asked again with less of its tools' media: %s", author, error)
            else:
                self._left_out = marks
                return reply

    async def _ask_once(self) -> ModelReply:
        threads = self._recorder.services.threads
        try:
            await call_adk(f"the model of {self._unit.author}", self._read, threads=threads)
        except Exception as error:
            self._error = error
        else:
            # A callback that replaces a reply does not undo what that has cost.
            bill = bill_of(self._unit.model_responses or self._responses)
            self._reply = attrs.evolve(reply_of(self._responses), **bill)
            if self._fault:
                self._reply = attrs.evolve(self._reply, finish="error", finish_detail=self._fault)
            return self._reply
        # This is raised outside the `except` block, because the error may show a key.
        if self._is_the_models_error and self._llm is not None:
            has_media = bool(media_types_in(self._request))
            raise to_model_error(self._error, self._llm, self._request.config, has_media=has_media)
        raise ModelError(str(self._error))

    def _fit_to(self, llm: BaseLlm, ours: ModelRequest) -> None:
        """Make ADK's request one that `llm` reads and obeys, whatever models were asked before."""
        theirs, is_a_chain = self._request, "FallbackModel" in adk_classes(llm)
        try:
            for each in vars(llm)["models"] if is_a_chain else [llm]:
                if isinstance(each, BaseLlm):
                    honour_settings(ours.settings, each, theirs)
                    make_schemas_portable(theirs, each)
        except Explained as error:
            raise to_model_error(error, each, theirs.config) from None
        ctx = self._recorder.guest.context()
        theirs.contents = without_refused_media(theirs.contents, ctx)
        # ADK gives all the models of a chain the same request.
        if not is_a_chain:
            contents = without_foreign_data(theirs.contents, ctx.messages, origin_of(llm))
            theirs.contents = with_skip_signatures(contents, llm, theirs.model)

    def report(self, outcome: ModelReply | ModelError, asked: Change) -> Report:
        fields: dict[str, Any] = {}
        asked_by_hooks(asked, self._actions)
        if isinstance(outcome, ModelReply) and (error := self._error_in(outcome)):
            outcome = self._error = error
        if isinstance(outcome, ModelError):
            fields["error"] = pack_error(self._error or outcome, str(outcome))
            fields["is_the_models"] = self._is_the_models_error
            if (kind := type(outcome).__name__) in _KINDS:
                fields["kind"] = kind
        else:
            if self._reply is None or not says_the_same(outcome, self._reply):
                self._responses = [response_of(outcome)]
            if any(response.error_code for response in self._responses):
                return Report({})  # A resume asks again.
            for call in (call for each in self._responses for call in each.get_function_calls()):
                # Some models use one id again and again, and ADK would mix up those calls.
                if not (call.id and self._recorder.guest.set_aside_call_id(call.id)):
                    call.id = f"adk-{Event.new_id()}"
            fields["responses"] = to_json(self._responses)
            fields["actions"] = actions_to_json(self._actions)
            fields["ends_invocation"] = self._invocation.end_invocation
        return self._recorder.report_end(self._unit, self._actions.state_delta, **fields)

    def _error_in(self, reply: ModelReply) -> ModelError | None:
        """Return an error for a reply that was broken off, because ADK would take it for whole.

        A reply that says nothing needs none, and stays an event with an error code. So does any
        reply under an `AdkRunner`, whose caller reads the events.
        """
        if (
            not has_ended_badly(reply)
            or (not self._fault and all(isinstance(part, Reasoning) for part in reply.parts))
            or not self._recorder.shows_replies
            or self._llm is None
        ):
            return None
        ending = reply.finish_detail or reply.finish
        broken = Explained(f"ended with {ending}: try again, or reword the request")
        return to_model_error(broken, self._llm, self._request.config)

    @property
    def was_asked(self) -> bool:
        # ADK adds its label to a request only if no callback has replied in the model's place. A
        # `Gemini` with an API key then sets the labels to None, so None also means that the model
        # was asked. That is why `__init__` makes sure that they are not None at first.
        labels = self._request.config.labels
        return labels is None or ADK_AGENT_NAME_LABEL_KEY in labels

    @property
    def _is_the_models_error(self) -> bool:
        return self.was_asked and not self._responses

    # This runs on the asyncio loop.

    async def _read(self) -> None:
        recorder, invocation = self._recorder, self._invocation
        is_hidden = recorder.guest.has_hooks("after_model")  # That hook may take text back.
        shows = recorder.shows_replies and not (is_hidden or may_rewrite_replies(invocation))
        # The agent of an `AgentTool` has a runner of its own, which shows nothing.
        if shows := shows and self._unit.sessions is recorder.sessions:
            config = invocation.run_config or RunConfig()
            config = config.model_copy(update={"streaming_mode": _STREAMING})
            invocation = invocation.model_copy(update={"run_config": config})
        last_partial: LlmResponse | None = None
        async with contextlib.aclosing(self._ask(invocation)) as responses:
            async for response in responses:
                if not response.partial:
                    self._responses.append(response)
                elif shows:
                    last_partial = response
                    for piece in pieces_of(response):
                        await recorder.guest.show(self._agent.lane, piece)
                elif not is_hidden:
                    self._partials.put_nowait(response)
        self.is_whole = current_stop_reason() is None
        self._invocation.end_invocation |= invocation.end_invocation
        if shows:  # The agent has not asked for a stream, so it expects one whole response.
            if last_partial and self._llm is not None:
                came = [last_partial, *self._responses]
                self._fault = hidden_fault(came, origin_of(self._llm))
            self._responses = _as_one(self._responses)


def _as_one(responses: list[LlmResponse]) -> list[LlmResponse]:
    if len(responses) < 2:
        return responses
    fields = {name: value for each in responses for name, value in each if value is not None}
    if contents := [each.content for each in responses if each.content]:
        parts = [part for content in contents for part in content.parts or ()]
        fields["content"] = contents[0].model_copy(update={"parts": parts})
    return [LlmResponse(**fields)]


async def run_code(
    recorder: Recorder, agent: Unit, response: LlmResponse, events: AsyncGenerator[Event, None]
) -> AsyncGenerator[Event, None]:
    """Yield what `events` does, in which ADK runs the code of a reply, unless that has been run."""

    async def run() -> tuple[list[Event], int]:
        made = [event async for event in events]
        if not made:  # The reply has no code.
            return made, 0
        delta = {k: v for event in made for k, v in event.actions.state_delta.items()}
        fields = {"events": list(map(event_to_json, made)), "response": to_json(response)}
        return made, await recorder.store_end(unit, delta, **fields)

    with recorder.unit(agent, "code") as unit:
        if stored := recorder.stored_end(unit):
            data = stored.data
            async with recorder.giving(unit, data):
                made = list(map(event_from_json, data["events"]))
                left = LlmResponse.model_validate_json(pydantic_core.to_json(data["response"]))
                response.content = left.content
        else:
            await recorder.may_begin(agent)  # A reply with no code leaves no note to go by.
            made, turn = await finish_despite_stop(run())
            await recorder.turns.take(unit, turn)
    for event in made:
        yield event
