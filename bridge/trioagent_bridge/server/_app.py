"""This module carries ASGI from an asyncio server to the server's app, which runs on Trio.

It has no routes of its own. Each request is one Trio task. Every `receive` and `send` of that task
crosses back to asyncio, and the task waits for it. So a slow client holds back its stream, and a
disconnect is noticed, just as under a Trio server.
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

# The scope that the Trio app gets has the host's original scope under this key.
_HOSTS_SCOPE = "trioagent.hosts_scope"
# A request's state has its `_Requests` under this key, so that a shutdown can find its connection.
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

    Its lifespan enters `runner`, and the host's own routes may then use that runner too. The `user`
    hook runs on the host's loop, and gets the host's request. When the server begins to shut down,
    the runs are handed over, with `finish` as for `Runner.drain`.

    It raises `PermissionError` unless you give it a token, a user hook or `no_auth=True`.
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
        # Unlike `serve`, this makes no exception for loopback, because a proxy may bring the whole
        # world's requests there.
        if admits_anyone(self._app) and not no_auth:
            raise PermissionError(_NO_AUTH)
        self._requests: _Requests | None = None

    @contextlib.asynccontextmanager
    async def lifespan(self, parent: object = None) -> AsyncIterator[None]:
        """Serve while the block lasts, for an app that mounts this one. Leaving hands runs over."""
        if self._requests is not None:
            raise RuntimeError("this app's lifespan is already running: enter it only once")
        if self._side.portal is not None:
            raise RuntimeError(
                "this app's runner is already entered: leave that to the app's lifespan, "
                "inside which you can use the runner"
            )
        requests = _Requests(Shutdown(self._finish))

        async def hand_over(finish: float) -> None:
            seconds = await self._side.call(lambda: drain(self._app, finish))
            requests.cut_off_after(seconds + SECONDS_FOR_CLOSING)

        async with handing_over_on_cancel(self._entering()):
            self._requests = requests
            try:
                async with requests.shutdown.watch(hand_over):
                    yield
                await requests.wait_for_requests()
            finally:
                self._requests = None
                requests.end()

    @contextlib.asynccontextmanager
    async def _entering(self) -> AsyncIterator[None]:
        """Be inside the Trio app's lifespan, and send the runner's calls to that same Trio run."""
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
        receive, send = _on_asyncio(receive, context), _on_asyncio(send, context)

        async def handle() -> None:
            with cancel_scope:
                await self._app({**scope, _HOSTS_SCOPE: scope}, receive, send)

        portal = await self._side.find_portal()
        cancel = functools.partial(portal.loop.to_trio, cancel_scope.cancel)
        with self._requests.serving(scope, cancel) if self._requests else contextlib.nullcontext():
            await TrioTask(portal, handle).start().result()


class _Requests:
    """The open requests of one lifespan. None of them may hold up the lifespan's end for long."""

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


def _on_asyncio(
    function: Callable[..., Awaitable[Any]], context: contextvars.Context
) -> Callable[..., Awaitable[Any]]:
    """Return a request's `receive` or `send` as a function that Trio can call.

    It runs with the request's own `context`, because a server registers its socket's readers during
    these calls, and they keep the context that they find. Otherwise the next request on the
    connection would begin with the context of a crossing that has ended.
    """

    async def call(*args: object) -> Any:
        return await function(*args)

    def start(*args: object) -> Awaitable[Any]:
        return asyncio.create_task(call(*args), context=context.copy())

    return functools.partial(call_asyncio, start)
