"""`Runner` and `Run` for an application that runs on asyncio."""

import collections
import copy
import functools
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import trio

from trioagent import (
    Event,
    File,
    Image,
    Run,
    Runner,
    RunRecord,
    StopReason,
    Text,
    current_stop_reason,
)

from ._crossing import call_asyncio
from ._jobs import Block, Job
from ._portals import Portal, find_portal

P = ParamSpec("P")
T = TypeVar("T")

_READ_SECONDS = 10.0


def _call(
    method: Callable[Concatenate[Runner, P], Awaitable[T]],
) -> Callable[Concatenate["AsyncioRunner", P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def call(self: "AsyncioRunner", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._on_trio(lambda: method(self._runner, *args, **kwargs))

    return call


def _read(
    method: Callable[Concatenate[Runner, P], Awaitable[T]],
) -> Callable[Concatenate["AsyncioRunner", P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def read(runner: Runner, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if current_stop_reason() is None:
            return await method(runner, *args, **kwargs)
        # Shielded for the `finally` block of a bridged tool, which has had its one cancel.
        with trio.fail_after(_READ_SECONDS, shield=True):
            return await method(runner, *args, **kwargs)

    return _call(read)


def _block(
    method: Callable[Concatenate[Runner, P], AbstractAsyncContextManager[Run, None]],
) -> Callable[Concatenate["AsyncioRunner", P], AbstractAsyncContextManager["AsyncioRun", None]]:
    @functools.wraps(method)
    def block(self: "AsyncioRunner", /, *args: P.args, **kwargs: P.kwargs) -> "_RunBlock":
        return _RunBlock(self, method(self._runner, *args, **kwargs))

    return block


class AsyncioRunner:
    """A `Runner`, with the same options and methods, for asyncio code.

    `task.cancel(reason)` stops a run with that reason, and any other cancel is a plain one. The
    run is stored before `CancelledError` goes on. Bridged tools, `make_deps` and an async
    `on_abort` run on the caller's loop, and the rest on Trio, in a thread.
    """

    def __init__(self, agent: Any, **options: Any) -> None:
        for name, adapt in (("on_abort", _handler_on_loop), ("make_deps", _maker_on_loop)):
            if callable(options.get(name)):
                options[name] = functools.partial(adapt, options[name])
        self._runner = Runner(agent, **options)
        self._home: Portal | None = None

    @property
    def agent(self) -> Any:
        return self._runner.agent

    @property
    def store(self) -> Any:
        """The store that this runner was given, if any."""
        return self._runner.store

    def with_store(self, store: Any) -> Self:
        """Return a runner like this one, not yet entered, that uses `store`."""
        runner = copy.copy(self)
        runner._runner, runner._home = self._runner.with_store(store), None
        return runner

    async def __aenter__(self) -> Self:
        block = Block(portal := find_portal(self._home), self._runner)
        await block.enter()
        self._block, self._home = block, portal
        return self

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            await self._block.exit(exc)
        finally:
            self._home = None

    start = _block(Runner.start)
    resume = _block(Runner.resume)
    run = _call(Runner.run)
    stop = _call(Runner.stop)
    drain = _call(Runner.drain)
    recover = _call(Runner.recover)
    get = _read(Runner.get)
    runs = _read(Runner.runs)
    session = _read(Runner.session)
    create_session = _call(Runner.create_session)
    update_session = _call(Runner.update_session)
    delete_session = _call(Runner.delete_session)
    import_session = _call(Runner.import_session)

    def events(self, run_id: str, after: int = 0, *, follow: bool = True) -> AsyncIterator[Event]:
        """Give a run's stored events after `seq` number `after`, and `follow` it while it is live.

        Leaving the loop, or a cancel, does nothing to the run.
        """
        return _Events(self, lambda: self._runner.events(run_id, after, follow=follow))

    async def _on_trio(self, function: Callable[[], Awaitable[T]]) -> T:
        return await Job(find_portal(self._home), function).start().result()


def around(runner: Runner) -> AsyncioRunner:
    """Return `runner` for asyncio code. Its `make_deps` and `on_abort` stay on Trio."""
    made = AsyncioRunner(None)
    made._runner = runner
    return made


class AsyncioRun:
    """A `Run`, for asyncio code."""

    def __init__(self, runner: AsyncioRunner, run: Run) -> None:
        self._runner = runner
        self._run = run

    @property
    def id(self) -> str:
        return self._run.id

    @property
    def record(self) -> RunRecord:
        """The run as this block last stored it."""
        return self._run.record

    def stop(self, reason: StopReason) -> None:
        """Stop this run and those nested in it. Safe from any task or thread."""
        self._run.stop(reason)

    async def send(self, message: str | Sequence[str | Text | Image | File]) -> None:
        """Steer the live run, and return once `message` is stored. A cancel ends only the wait."""
        await self._runner._on_trio(lambda: self._run.send(message))

    async def wait(self) -> RunRecord:
        """Return the record once the run has ended or stopped, or raise its failure.

        A cancel of just this call leaves the run going.
        """
        return await self._runner._on_trio(self._run.wait)

    def __aiter__(self) -> AsyncIterator[Event]:
        return _Events(self._runner, self._run.__aiter__)

    def __repr__(self) -> str:
        return repr(self._run)


class _RunBlock(AbstractAsyncContextManager[AsyncioRun, None]):
    def __init__(self, runner: AsyncioRunner, manager: AbstractAsyncContextManager[Run, None]):
        self._runner = runner
        self._manager = manager

    async def __aenter__(self) -> AsyncioRun:
        block = Block(find_portal(self._runner._home), self._manager)
        run = await block.enter()
        self._block = block
        return AsyncioRun(self._runner, run)

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._block.exit(exc)


class _Events(AsyncIterator[Event]):
    def __init__(self, runner: AsyncioRunner, begin: Callable[[], AsyncIterator[Event]]) -> None:
        self._runner = runner
        self._source = functools.cache(begin)
        # An event that was read as a cancel came waits here for the next read.
        self._ready: collections.deque[Event] = collections.deque()

    async def __anext__(self) -> Event:
        if not self._ready:
            await self._runner._on_trio(self._read)
        if not self._ready:
            raise StopAsyncIteration
        return self._ready.popleft()

    async def _read(self) -> None:
        if (event := await anext(self._source(), None)) is not None:
            self._ready.append(event)


def _handler_on_loop(handler: Callable[..., Any], *args: object) -> Any:
    update = handler(*args)
    return call_asyncio(lambda: update) if inspect.isawaitable(update) else update


async def _maker_on_loop(make: Callable[[RunRecord], Any], record: RunRecord) -> Any:
    async def make_deps() -> Any:
        deps = make(record)
        # Not any awaitable: a connection pool may be one.
        return await deps if inspect.iscoroutine(deps) else deps

    return await call_asyncio(make_deps)
