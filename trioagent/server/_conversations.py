"""This module has /conversations, the list of sessions in which an operator looks for one.

The list has two parts: the sessions that need a person, and then the others. So its cursor names a
part as well as the last run that was seen in it.
"""

from datetime import datetime
from typing import Annotated, Literal

import trio
from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from typing_extensions import TypedDict

from .. import SessionSummary, Status
from ._access import acting_user, find_run
from ._errors import bad_request, checking_request
from ._http import json_response, wait_for_disconnect
from ._inputs import NextPage, Paging
from ._operation import Operation
from ._service import Service

_NEEDY, _OTHERS = "needy", "others"
_LONGEST_MESSAGE = 200


class _ConversationsQuery(Paging):
    search: str | None = Field(None, description="Text of a user's message, a user or an id.")
    status: Literal[Status, "needs_person"] | None = None
    user: str | None = None


class Conversation(TypedDict):
    session_id: str
    user: str
    first_message: Annotated[str, Field(description=f"Its first {_LONGEST_MESSAGE} characters.")]
    run_id: Annotated[str, Field(description="That of the newest root run, as `status` is.")]
    status: Status
    needs_person: bool
    updated_at: datetime


class ConversationPage(TypedDict):
    conversations: list[Conversation]
    next: NextPage


def routes(service: Service) -> list[Route]:
    responses = {200: ConversationPage}
    return [Operation(service, "GET", "/conversations", _list, "listConversations", responses)]


async def _list(service: Service, request: Request, query: _ConversationsQuery) -> Response:
    """List sessions with their first messages, beginning with those that need a person."""
    found: list[SessionSummary] = []

    # The search ends when its client leaves, because it can read the whole store, and the page
    # abandons a search with each key that is typed.
    async def give_up() -> None:
        await wait_for_disconnect(request.receive)
        tasks.cancel_scope.cancel()

    async with trio.open_nursery() as tasks:
        tasks.start_soon(give_up)
        found = await _find(service, request, query)
        tasks.cancel_scope.cancel()
    page, cursor = found[: query.limit], None
    if len(found) > query.limit:
        cursor = f"{_NEEDY if page[-1].needs_person else _OTHERS}:{page[-1].latest.id}"
    return json_response(ConversationPage(conversations=list(map(_shown, page)), next=cursor))


async def _find(
    service: Service, request: Request, query: _ConversationsQuery
) -> list[SessionSummary]:
    """Return a page, with one session more if another page follows."""
    parts = [_NEEDY] if query.status == "needs_person" else [_NEEDY, _OTHERS]
    after = None
    if query.after:
        part, _, run_id = query.after.partition(":")
        if part not in parts:
            raise bad_request("after must be the `next` of a page with the same filters")
        parts, after = parts[parts.index(part) :], (await find_run(service, request, run_id)).id
    # A session can move from one part to the other between their readings, and is listed once.
    found: dict[tuple[str, str], SessionSummary] = {}
    for part in parts:
        if len(found) > query.limit:
            break
        with checking_request():
            summaries = await service.runner.sessions(
                user=acting_user(request, query.user),
                status=None if query.status == "needs_person" else query.status,
                needs_person=part == _NEEDY,
                search=query.search,
                limit=query.limit + 1,
                after=after if part == parts[0] else None,
            )
        for summary in summaries:
            found.setdefault((summary.user, summary.id), summary)
    return list(found.values())


def _shown(summary: SessionSummary) -> Conversation:
    return Conversation(
        session_id=summary.id,
        user=summary.user,
        first_message=summary.first_message[:_LONGEST_MESSAGE],
        run_id=summary.latest.id,
        status=summary.latest.status,
        needs_person=summary.needs_person,
        updated_at=summary.latest.updated_at,
    )
