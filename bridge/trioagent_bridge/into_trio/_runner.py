"""This module wraps a `Runner` for an application that runs on asyncio."""

import contextlib
import copy
import functools
import inspect
import os
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Mapping,
    Sequence,
)
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Literal,
    ParamSpec,
    Self,
    TypeAlias,
    TypedDict,
    Unpack,
)

import trio
from typing_extensions import TypeVar

from trioagent import (
    AbortContext,
    BaseAgent,
    Effect,
    Event,
    File,
    Hooks,
    Image,
    Linger,
    Runner,
    RunRecord,
    StopReason,
    Store,
    Text,
    current_stop_reason,
)

from ..into_asyncio._crossing import call_asyncio
from ._portals import find_portal
from ._run import AsyncioRun, Events, Output, RunBlock
from ._tasks import TrioBlock, TrioSide

if TYPE_CHECKING:
    from trioagent.otel import Tracing

P = ParamSpec("P")
T = TypeVar("T")
Deps = TypeVar("Deps", bound=Any, contravariant=True, default=Any)


_Busy: TypeAlias = Literal["reject", "queue", "interrupt", "rollback"]
_Message: TypeAlias = str | Sequence[str | Text | Image | File]
_Update: TypeAlias = Mapping[str, Any] | None

_READ_SECONDS = 10.0


def _call(
    method: Callable[Concatenate[Runner, P], Awaitable[T]],
) -> Callable[Concatenate["AsyncioRunner", P], Coroutine[Any, Any, T]]:
    """Make an asyncio method of an async method of `Runner`."""

    @functools.wraps(method)
    async def call(self: "AsyncioRunner", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._trio_side.call(lambda: method(self._runner, *args, **kwargs))

    return call


def _read(
    method: Callable[Concatenate[Runner, P], Awaitable[T]],
) -> Callable[Concatenate["AsyncioRunner", P], Coroutine[Any, Any, T]]:
    """Make an asyncio method of a method of `Runner` that only reads.

    Unlike one that `_call` makes, it still works while the caller is being stopped.
    """

    @functools.wraps(method)
    async def read(runner: Runner, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if current_stop_reason() is None:
            return await method(runner, *args, **kwargs)
        # The read is shielded so that the `finally` block of a bridged tool can make it. That tool
        # has had its one cancel, and expects no other.
        with trio.fail_after(_READ_SECONDS, shield=True):
            return await method(runner, *args, **kwargs)

    return _call(read)


class Options(TypedDict, Generic[Deps], total=False):
    """The keyword arguments of `Runner`, which says what each one means."""

    store: Store | str | os.PathLike[str] | None
    app: str | None
    plain_cancel: StopReason | type[StopReason]
    grace: float
    lease: float
    max_model_calls: int
    max_tokens: int | None
    max_seconds: float | None
    max_parallel_calls: int | None
    hooks: Hooks | Sequence[Hooks]
    tracing: "Tracing | None"
    make_deps: Callable[[RunRecord], Deps | Coroutine[Any, Any, Deps]] | None
    on_abort: Callable[[dict[str, Any], AbortContext[Deps]], _Update | Awaitable[_Update]] | None
    on_abort_timeout: float
    busy: _Busy
    effects: Iterable[Effect[..., Any]]


class AsyncioRunner(Generic[Deps, Output]):
    """A `Runner`, with the same options and methods, for asyncio code.

    `task.cancel(reason)` stops a run with that reason. Any other cancel is a plain one, which stops
    the run as `plain_cancel` says. Either way, the run is stored before `CancelledError` goes on.

    Bridged tools and effects, `make_deps` and an async `on_abort` run on the caller's loop.
    Everything else runs on Trio, in a thread. To have waiting runs woken and due undos tried again,
    keep `work` running in a task.
    """

    def __init__(
        self, agent: BaseAgent[Deps, Output] | None, **options: Unpack[Options[Deps]]
    ) -> None:
        if callable(on_abort := options.get("on_abort")):
            options["on_abort"] = _handler_on_loop(on_abort)
        if callable(make_deps := options.get("make_deps")):
            options["make_deps"] = _maker_on_loop(make_deps)
        self._runner: Runner[Deps, Output] = Runner(agent, **options)
        self._trio_side = TrioSide()

    @property
    def agent(self) -> BaseAgent[Deps, Output] | None:
        """The agent that this runner runs, if any."""
        return self._runner.agent

    @property
    def store(self) -> Store | None:
        """The store that this runner was given, if any."""
        return self._runner.store

    def with_store(self, store: Store | str | os.PathLike[str]) -> Self:
        """Return a runner like this one, not yet entered, that uses `store`."""
        runner = copy.copy(self)
        runner._runner, runner._trio_side = self._runner.with_store(store), TrioSide()
        return runner

    async def __aenter__(self) -> Self:
        block = TrioBlock(portal := find_portal(self._trio_side.portal), self._runner)
        await block.enter()
        self._block, self._trio_side.portal = block, portal
        return self

    async def __aexit__(self, kind: object, exc: BaseException | None, traceback: object) -> None:
        try:
            await self._block.exit(exc)
        finally:
            self._trio_side.portal = None

    # The methods that name `Deps` or `Output` are written out, because `_call` would lose those.

    def start(
        self,
        message: _Message,
        *,
        session: str | None = None,
        user: str | None = None,
        run_id: str | None = None,
        state: Mapping[str, Any] | None = None,
        deps: Deps | None = None,
        busy: _Busy | None = None,
        linger: Linger | None = None,
    ) -> AbstractAsyncContextManager[AsyncioRun[Output], None]:
        """Run the agent on `message` while the `async with` block lasts, as `Runner.start` does."""
        block = self._runner.start(
            message,
            session=session,
            user=user,
            run_id=run_id,
            state=state,
            deps=deps,
            busy=busy,
            linger=linger,
        )
        return RunBlock(self._trio_side, block)

    def resume(
        self,
        run_id: str,
        *,
        deps: Deps | None = None,
        answers: Mapping[str, Any] | None = None,
        attempts: Mapping[str, int] | None = None,
        linger: Linger | None = None,
    ) -> AbstractAsyncContextManager[AsyncioRun[Output], None]:
        """Continue a run that is at rest, as `Runner.resume` does."""
        block = self._runner.resume(
            run_id, deps=deps, answers=answers, attempts=attempts, linger=linger
        )
        return RunBlock(self._trio_side, block)

    async def run(
        self,
        message: _Message,
        *,
        session: str | None = None,
        user: str | None = None,
        run_id: str | None = None,
        state: Mapping[str, Any] | None = None,
        deps: Deps | None = None,
        busy: _Busy | None = None,
    ) -> RunRecord[Output]:
        """Start a run and wait for it. A cancel stops it, and passes on once it is stored."""
        return await self._trio_side.call(
            lambda: self._runner.run(
                message,
                session=session,
                user=user,
                run_id=run_id,
                state=state,
                deps=deps,
                busy=busy,
            )
        )

    async def stop(
        self,
        run_id: str,
        reason: StopReason,
        *,
        deps: Deps | None = None,
        effects: Literal["undo", "keep"] | None = None,
    ) -> RunRecord:
        """Stop any run in the store, and return once it has stopped, as `Runner.stop` does."""
        return await self._trio_side.call(
            lambda: self._runner.stop(run_id, reason, deps=deps, effects=effects)
        )

    async def try_undos(self, run_id: str, *, deps: Deps | None = None) -> RunRecord:
        """Try now each due undo of a run and of those nested in it, as `Runner.try_undos` does."""
        return await self._trio_side.call(lambda: self._runner.try_undos(run_id, deps=deps))

    async def recover(self, *, limit: int = 100) -> list[RunRecord[Output]]:
        """Resume up to `limit` root runs, and wait for them, as `Runner.recover` does."""
        return await self._trio_side.call(lambda: self._runner.recover(limit=limit))

    answer = _call(Runner.answer)
    dismiss_undo = _call(Runner.dismiss_undo)
    drain = _call(Runner.drain)
    work = _call(Runner.work)
    check = _call(Runner.check)
    get = _read(Runner.get)
    runs = _read(Runner.runs)
    tree = _read(Runner.tree)
    session = _read(Runner.session)
    sessions = _read(Runner.sessions)
    states = _read(Runner.states)
    create_session = _call(Runner.create_session)
    update_session = _call(Runner.update_session)
    delete_session = _call(Runner.delete_session)
    prune = _call(Runner.prune)
    fork = _call(Runner.fork)
    import_session = _call(Runner.import_session)

    def following(self, run_id: str) -> AbstractAsyncContextManager[None, None]:
        """Count as a follower of a run for as long as the `async with` block lasts."""
        return _Following(self._trio_side, functools.partial(self._runner.following, run_id))

    def events(
        self,
        run_id: str,
        after: int = 0,
        *,
        follow: bool = True,
        deltas: bool = False,
        nested: bool = False,
        arguments: bool = False,
    ) -> AsyncIterator[Event]:
        """Give a run's events after `seq` number `after`, as `Runner.events` does.

        Leaving the loop, or a cancel, does nothing to the run.
        """
        return Events(
            self._trio_side,
            lambda: self._runner.events(
                run_id, after, follow=follow, deltas=deltas, nested=nested, arguments=arguments
            ),
        )


class _Following:
    """Enters and leaves `Runner.following` on Trio's thread."""

    def __init__(self, side: TrioSide, make: Callable[[], AbstractContextManager[None]]) -> None:
        self._side, self._make = side, make

    async def __aenter__(self) -> None:
        self._block = TrioBlock(await self._side.find_portal(), self._on_trio())
        await self._block.enter()

    async def __aexit__(self, kind: object, exc: BaseException | None, traceback: object) -> None:
        await self._block.exit(exc)

    @contextlib.asynccontextmanager
    async def _on_trio(self) -> AsyncIterator[None]:
        with self._make():
            yield


def wrap_runner(runner: Runner) -> AsyncioRunner:
    """Return `runner` for asyncio code. Its `make_deps` and `on_abort` stay on Trio."""
    made = AsyncioRunner(None)
    made._runner = runner
    return made


async def call_on_trio(runner: AsyncioRunner, function: Callable[[Runner], Awaitable[T]]) -> T:
    """Await `function` on Trio, with the `Runner` that does the work of `runner`."""
    return await runner._trio_side.call(lambda: function(runner._runner))


def unentered_copy(runner: AsyncioRunner) -> AsyncioRunner:
    """Return a plain runner with the same settings, to be entered by itself."""
    inner = copy.copy(runner._runner)
    inner._worker = None
    return wrap_runner(inner)


def _handler_on_loop(handler: Callable[..., Any]) -> Callable[..., Any]:
    def call_in_thread(*args: object) -> Any:
        update = handler(*args)
        return call_asyncio(lambda: update) if inspect.isawaitable(update) else update

    is_async = inspect.iscoroutinefunction(handler)
    return functools.partial(call_asyncio, handler) if is_async else call_in_thread


def _maker_on_loop(make: Callable[[RunRecord], Any]) -> Callable[[RunRecord], Any]:
    async def make_deps(record: RunRecord) -> Any:
        deps = make(record)
        # Only a coroutine is awaited, because the deps may themselves be awaitable, as a connection
        # pool is.
        return await deps if inspect.iscoroutine(deps) else deps

    async def on_loop(record: RunRecord) -> Any:
        return await call_asyncio(make_deps, record)

    return on_loop
