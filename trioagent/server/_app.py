"""This module has the ASGI app, which runs the lifespan and takes each request to its route."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager

import trio
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.routing import Router
from starlette.types import ASGIApp, Receive, Scope, Send

from .. import BaseAgent, Runner
from . import _conversations, _public, _runs, _sessions
from ._access import CALLER
from ._backlog import BACKLOG, Backlog
from ._errors import HTTPError, unwrap_group
from ._exchange import Exchange
from ._guard import Guard, UserHook
from ._http import error_response
from ._service import Service
from .adk._routes import routes as adk_routes
from .chat.ag_ui._routes import routes as ag_ui_routes
from .chat.ai_sdk._routes import routes as ai_sdk_routes

# In a shutdown, any response gets this long to end, on top of the time that the streams get.
SECONDS_FOR_CLOSING = 1.0
_NEEDS_TRIO = (
    "create_app's app runs on Trio, and this server runs on asyncio: under uvicorn or FastAPI, "
    "use trioagent_bridge.server.AsyncioApp(AsyncioRunner(agent, ...)) in its place; "
    "or serve it with `trioagent serve` or `hypercorn --worker-class trio`"
)
_NOT_STARTED = "the app's lifespan is not running: if it is mounted, pass on its `lifespan`"
_EXCHANGE = "trioagent.exchange"


def create_app(
    runner: Runner,
    *,
    token: str | None = None,
    user: UserHook | None = None,
    hosts: Iterable[str] = (),
    origins: Iterable[str] = (),
    max_body_size: int = 4 * 1024 * 1024,
    max_runs: int = 2000,
    keep_alive: float = 15.0,
    max_backlog: int = 1024 * 1024 * 1024,
) -> "App":
    """Return an ASGI app, for a Trio server, that serves `runner`. Its lifespan enters the runner.

    Args:
        token: What requests must send as `Authorization: Bearer`.
        user: Maps a Starlette request to the one user that it may act as, or to None to refuse
            it. Sync or async.
        hosts: Names that `Host` may have besides loopback and the server's address, or "*".
        origins: Other sites whose pages may call it, such as "https://example.com".
        max_body_size: Bytes in one request.
        max_runs: How many runs that requests began may be live at once.
        keep_alive: Seconds between the comments that keep a stream open through proxies.
        max_backlog: Bytes of responses that may wait for slow clients, mostly in temporary files.
    """
    if not (isinstance(runner, Runner) and isinstance(runner.agent, BaseAgent)):
        raise TypeError(
            "create_app takes a Runner with an agent: pass Runner(agent, store=...), "
            "or give an AsyncioRunner to trioagent_bridge.server.AsyncioApp"
        )
    if not (max_body_size > 0 and max_runs > 0 and keep_alive > 0 and max_backlog > 0):
        raise ValueError("max_body_size, max_runs, keep_alive and max_backlog must be more than 0")
    return App(
        Service(runner, max_body_size=max_body_size, max_runs=max_runs, keep_alive=keep_alive),
        Guard(token=token, user=user, hosts=hosts, origins=origins),
        Backlog(max_backlog),
    )


class App:
    """The ASGI app that `create_app` returns."""

    def __init__(self, service: Service, guard: Guard, backlog: Backlog) -> None:
        self._service = service
        self._guard = guard
        self._backlog = backlog
        routes = [*_runs.routes(service), *_sessions.routes(service), *adk_routes(service)]
        routes += _conversations.routes(service)
        routes += [*ai_sdk_routes(service), *ag_ui_routes(service)]
        self._private = Router(routes, redirect_slashes=False)
        self._public = Router(_public.routes(service, routes), False, default=self._identify)
        self._entry: ASGIApp = self._route
        if guard.origins:
            self._entry = CORSMiddleware(
                self._route,
                allow_origins=sorted(guard.origins),
                allow_methods=["*"],
                allow_headers=["*"],
                allow_credentials=True,
                expose_headers=["x-run-id"],
            )

    @contextlib.asynccontextmanager
    async def lifespan(self, parent: object = None) -> AsyncIterator[None]:
        """Serve while the block lasts, for an app that mounts this one. Leaving hands runs over."""
        if not trio.lowlevel.in_trio_task():
            raise RuntimeError(_NEEDS_TRIO)
        if self._service.is_open:
            raise RuntimeError("this app's lifespan is already running: enter it only once")
        try:
            async with self._service.open():
                yield
        except BaseExceptionGroup as group:
            raise unwrap_group(group) from None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await run_lifespan(self.lifespan, receive, send)
        elif scope["type"] != "http":
            await send({"type": "websocket.close"})
        elif not trio.lowlevel.in_trio_task():
            await error_response(HTTPError(500, "NeedsTrio", _NEEDS_TRIO))(scope, receive, send)
        else:
            # An app that mounts this one has left its own error handlers in the scope.
            scope = {**scope, "app": self, "starlette.exception_handlers": ({}, {})}
            scope[BACKLOG] = self._backlog
            exchange = Exchange(receive, send)
            try:
                self._guard.check_source(Request(scope))
            except HTTPError as error:
                await error_response(error)(scope, exchange.receive, exchange.send)
            else:
                await self._entry(scope | {_EXCHANGE: exchange}, exchange.receive, exchange.send)

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if not self._service.is_open:
                raise HTTPError(503, "NotStarted", _NOT_STARTED)
            await self._public(scope, receive, send)
        except Exception as error:
            response = error_response(error)
            if not scope[_EXCHANGE].responding:
                await response(scope, receive, send)

    async def _identify(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[CALLER] = await self._guard.identify(Request(scope))
        await self._private(scope, receive, send)


async def run_lifespan(
    lifespan: Callable[[], AbstractAsyncContextManager[None]], receive: Receive, send: Send
) -> None:
    """Speak ASGI's lifespan protocol. This works on both Trio and asyncio."""
    stage = "startup"
    await receive()
    try:
        async with lifespan():
            await send({"type": "lifespan.startup.complete"})
            await receive()
            stage = "shutdown"
    except Exception as error:
        await send({"type": f"lifespan.{stage}.failed", "message": str(error)})
    else:
        await send({"type": "lifespan.shutdown.complete"})


def admits_anyone(app: App) -> bool:
    return not (app._guard.token or app._guard.user)


async def drain(app: App, finish: float) -> float:
    """Call the app's `Service.drain`. This is a function because a method would be public."""
    return await app._service.drain(finish)
