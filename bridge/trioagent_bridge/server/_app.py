"""This module carries ASGI from an asyncio server to the server's app, which runs on Trio.

It has no routes of its own. Each request is one Trio task, whose every `receive` and `send` crosses
back and is waited for. So a slow client holds back its stream, and a disconnect is noticed, just as
under a Trio server.
"""

import asyncio
import contextlib
import contextvars
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from typing import Any, TypedDict, Unpack

import trio
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from trioagent.server import create_app
from trioagent.server._app import SECONDS_FOR_CLOSING, admits_anyone, drain, run_lifespan
from trioagent.server._guard import UserHook

from ..into_asyncio._crossing import call_asyncio
from ..into_trio._portals import find_portal
from ..into_trio._runner import AsyncioRunner
from ..into_trio._shutdown import Shutdown, check_finish, handing_over_on_cancel
from ..into_trio._tasks import TrioBlock, TrioTask

# The scope as the host gave it is kept under this key in the one that the Trio app gets.
_HOSTS_SCOPE = "trioagent.hosts_scope"
# The app is kept under this key in a request's state, by which its connection can be found.
_SERVED_BY = "trioagent.served_by"
_NO_AUTH = (
    "anyone who can reach this app could use the agent, as FastAPI's dependencies skip a mount: "
    "give AsyncioApp a user hook or a token, or pass no_auth=True if something else guards it"
)


class Options(TypedDict, total=False):
    """The keyword arguments of `create_app`, which says what each one means."""

    token: str | None
    user: UserHook | None
    hosts: Iterable[str]
    origins: Iterable[str]
    max_body_size: int
    max_runs: int
    keep_alive: float
    max_backlog: int


class AsyncioApp:
    """The app of `create_app`, with the same options, for an asyncio server or a FastAPI mount.

    Its lifespan enters `runner`, which the host's own routes may then use. The `user` hook runs on
    the host's loop, with the host's request. When the server begins to shut down, the runs are
    handed over, with `finish` as for `Runner.drain`. It raises `PermissionError` without a token,
    a user hook or `no_auth`.
    """

    def __init__(
        self,
        runner: AsyncioRunner,
        *,
        finish: float = 0.0,
        no_auth: bool = False,
        **options: Unpack[Options],
    ) -> None:
        if not isinstance(runner, AsyncioRunner) or runner.agent is None:
            raise TypeError(
                "AsyncioApp takes an AsyncioRunner with an agent: "
                "pass AsyncioRunner(agent, store=...)"
            )
        if (hook := options.get("user")) is not None:
            options["user"] = functools.partial(_ask_hook, hook)
        self._side = runner._trio_side
        self._finish = check_finish(finish)
        self._app = create_app(runner._runner, **options)
        # Its address would prove nothing, because a proxy brings the world's requests to loopback.
        if admits_anyone(self._app) and not no_auth:
            raise PermissionError(_NO_AUTH)
        self._stay: _Stay | None = None

    @contextlib.asynccontextmanager
    async def lifespan(self, parent: object = None) -> AsyncIterator[None]:
        """Serve while the block lasts, for an app that mounts this one. Leaving hands runs over."""
        if self._stay is not None:
            raise RuntimeError("this app's lifespan is already running: enter it only once")
        if self._side.portal is not None:
            raise RuntimeError(
                "this app's runner is already entered: leave that to the app's lifespan, "
                "inside which you can use the runner"
            )
        stay = _Stay(Shutdown(self._finish))

        async def hand_over(finish: float) -> None:
            seconds = await self._side.call(lambda: drain(self._app, finish))
            stay.cut_off_after(seconds + SECONDS_FOR_CLOSING)

        async with handing_over_on_cancel(self._entering()):
            self._stay = stay
            try:
                async with stay.shutdown.watch(hand_over):
                    yield
                await stay.wait_for_requests()
            finally:
                self._stay = None
                stay.end()

    @contextlib.asynccontextmanager
    async def _entering(self) -> AsyncIterator[None]:
        """Be inside the Trio app's lifespan. It enters the runner, whose calls must go there."""
        block = TrioBlock(portal := find_portal(None), self._app.lifespan())
        await block.enter()
        self._side.portal = portal
        try:
            yield
        except BaseException as error:
            await block.exit(error)
            raise
        else:
            await block.exit(None)
        finally:
            self._side.portal = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await run_lifespan(self.lifespan, receive, send)
        elif scope["type"] != "http":
            await send({"type": "websocket.close"})
        else:
            await self._cross(scope, receive, send)

    async def _cross(self, scope: Scope, receive: Receive, send: Send) -> None:
        cancel_scope, context = trio.CancelScope(), contextvars.copy_context()
        receive, send = _on_the_loop(receive, context), _on_the_loop(send, context)

        async def handle() -> None:
            with cancel_scope:
                await self._app({**scope, _HOSTS_SCOPE: scope}, receive, send)

        portal = await self._side.find_portal()
        cancel = functools.partial(portal.loop.to_trio, cancel_scope.cancel)
        with self._stay.serving(scope, cancel) if self._stay else contextlib.nullcontext():
            await TrioTask(portal, handle).start().result()


class _Stay:
    """The requests of one stay in the lifespan, none of which may hold up its end."""

    def __init__(self, shutdown: Shutdown) -> None:
        self.shutdown = shutdown
        self._cancels: set[Callable[[], None]] = set()
        self._one_ended = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    @contextlib.contextmanager
    def serving(self, scope: Scope, cancel: Callable[[], None]) -> Iterator[None]:
        self.shutdown.notice_request()
        scope.get("state", {})[_SERVED_BY] = self
        self._cancels.add(cancel)
        try:
            yield
        finally:
            self._cancels.discard(cancel)
            self._one_ended.set()

    def cut_off_after(self, seconds: float) -> None:
        """End the requests that are still open in `seconds`, such as those of stalled clients."""
        self._timer = asyncio.get_running_loop().call_later(seconds, self._cut_off)

    async def wait_for_requests(self) -> None:
        while self._cancels:
            self._one_ended.clear()
            await self._one_ended.wait()

    def end(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        for cancel in self._cancels:
            cancel()

    def _cut_off(self) -> None:
        if self.shutdown.uvicorn is not None:
            self.shutdown.uvicorn.abort_connections(_SERVED_BY, self)
        for cancel in self._cancels:
            cancel()
        # A request may get here later still, if the host's middleware has held it up.
        self.cut_off_after(SECONDS_FOR_CLOSING)


async def _ask_hook(hook: UserHook, request: Request) -> Any:
    ask: Callable[[Request], Any] = hook
    return await call_asyncio(ask, Request(request.scope[_HOSTS_SCOPE]))


def _on_the_loop(
    function: Callable[..., Awaitable[Any]], context: contextvars.Context
) -> Callable[..., Awaitable[Any]]:
    """Return a request's `receive` or `send` for Trio. It runs with the request's own `context`.

    A server registers its readers in these calls, and they keep the context. The next request on
    the connection would then begin with that of a crossing that has ended.
    """

    async def call(*args: object) -> Any:
        return await function(*args)

    def start(*args: object) -> Awaitable[Any]:
        return asyncio.create_task(call(*args), context=context.copy())

    return functools.partial(call_asyncio, start)
