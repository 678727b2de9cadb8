"""This module has the routes under /ai-sdk."""

import functools

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from .... import RunConflict
from ..._access import acting_user
from ..._errors import bad_request
from ..._http import json_response
from ..._operation import Content, Operation
from ..._service import Service
from .._actions import Outcome, go_on, latest_turn, send
from .._chat import open_chat, standing
from .._routes import ChatHistory, ChatQuery, StoppedRuns, stop_chat
from .._stream import ChatStream
from ._parts import messages_of
from ._requests import AiSdkRequest, answers_in
from ._writer import ChunkWriter

_CHUNKS = {200: Content("The turn, as the AI SDK's UI message stream.")}
_NO_TURN = {204: Content("The chat has no turn.", None)}


def routes(service: Service) -> list[Route]:
    declare, chat = functools.partial(Operation, service), "/ai-sdk/{id:path}"
    return [
        declare("POST", "/ai-sdk", _post, "aiSdkSend", _CHUNKS),
        declare("GET", f"{chat}/stream", _reattach, "aiSdkReattach", _CHUNKS | _NO_TURN),
        declare("GET", f"{chat}/messages", _messages, "aiSdkMessages", {200: ChatHistory}),
        declare("POST", f"{chat}/stop", stop_chat, "aiSdkStop", {200: StoppedRuns}),
    ]


async def _post(
    service: Service, request: Request, query: ChatQuery, body: AiSdkRequest
) -> Response:
    """Send, edit or regenerate a message, or answer the questions of a turn."""
    chat = open_chat(service, request, body.id, query.user)
    acting_user(request, query.user, body.state)
    message, answers = body.subject(), body.to_answers()
    if message.role == "user":
        if answers:
            raise bad_request("answers go with the assistant's message: send no new one with them")
        outcome = await send(chat, body.to_sent(), body)
        return ChatStream(chat, outcome, ChunkWriter(outcome))
    if not any(run.id == message.id for run in standing(await chat.runs())):
        raise RunConflict("the assistant's message is no turn of this chat: load the chat again")
    turn = await chat.turn(message.id)
    outcome = await go_on(chat, turn, answers_in(message, turn) | answers, body)
    steps_had = sum(part.get("type") == "step-start" for part in message.parts)
    return ChatStream(chat, outcome, ChunkWriter(outcome, steps_had))


async def _reattach(service: Service, request: Request, query: ChatQuery) -> Response:
    """Follow a chat's last turn from its beginning.

    A turn that is over is sent too, since it may have ended after the client read the messages.
    """
    chat = open_chat(service, request, request.path_params["id"], query.user)
    if (turn := await latest_turn(chat)) is None:
        return Response(status_code=204)
    return ChatStream(chat, Outcome(turn), ChunkWriter(Outcome(turn)))


async def _messages(service: Service, request: Request, query: ChatQuery) -> Response:
    """Read a chat as the AI SDK's messages."""
    chat = open_chat(service, request, request.path_params["id"], query.user)
    async with service.whole_reads:
        past = await chat.past()
        messages = [message for each in past.turns for message in messages_of(*each)]
        return json_response(ChatHistory(messages=messages, state=past.state))
