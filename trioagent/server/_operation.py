"""This module has the way in which a route is declared, once for its checks and its description.

    class GreetRequest(Body):
        name: str

    async def _greet(service: Service, request: Request, body: GreetRequest) -> Response:
        '''Greet someone.'''

    Operation(service, "POST", "/greet", _greet, "greet", {200: Greeting})

A handler's `body` and `query` are optional, and their annotations are the models that the request
is checked against before it is called. The first line of its docstring is the route's summary.
"""

import typing
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import attrs
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ._inputs import Body, Query, check, read_query
from ._service import Service


@attrs.frozen
class Content:
    """A response that is not one JSON value. `items` is the type of each `data:` of a stream."""

    description: str
    media_type: str | None = "text/event-stream"
    items: Any = None


class Operation(Route):
    """A route that checks its requests, and is described at /openapi.json.

    `name` is its `operationId`. For each status, `responses` has a `Content` or the type of the
    JSON: a record, an event, a `TypedDict` or a pydantic model.
    """

    def __init__(
        self,
        service: Service,
        method: str,
        path: str,
        handler: Callable[..., Awaitable[Response]],
        name: str,
        responses: Mapping[int, Any],
    ) -> None:
        super().__init__(path, self._handle, methods=[method], name=name)
        hints = typing.get_type_hints(handler)
        self.method = method
        self.responses = responses
        self.summary = (handler.__doc__ or name).partition("\n")[0].removesuffix(".")
        self.body: type[Body] | None = hints.get("body")
        self.query: type[Query] | None = hints.get("query")
        self._service = service
        self._handler = handler

    async def _handle(self, request: Request) -> Response:
        inputs: dict[str, object] = {}
        if self.query is not None:
            inputs["query"] = read_query(self.query, request)
        if self.body is not None:
            inputs["body"] = check(self.body, await self._service.body(request))
        return await self._handler(self._service, request, **inputs)
