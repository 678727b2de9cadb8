"""This module has what the routes of both protocols share."""

from typing import Annotated, Any

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response
from typing_extensions import TypedDict

from .._http import json_response
from .._inputs import Query
from .._service import Service
from ._actions import stop
from ._chat import open_chat


class ChatQuery(Query):
    user: str | None = None


class ChatHistory(TypedDict):
    messages: Annotated[list[dict[str, Any]], Field(description="In the protocol's own form.")]
    state: dict[str, Any]


class StoppedRuns(TypedDict):
    stopped: list[str]


async def stop_chat(service: Service, request: Request, query: ChatQuery) -> Response:
    """Abort a chat's unfinished turn, wherever it runs."""
    chat = open_chat(service, request, request.path_params["id"], query.user)
    return json_response(StoppedRuns(stopped=await stop(chat)))
