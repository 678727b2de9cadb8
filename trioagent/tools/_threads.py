"""Running a sync tool in a thread, so that a stop neither loses its result nor waits for ever."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any

import trio

from ..records._values import describe_error
from ..stopping._exits import leaves
from ._grace import within_grace

MAX_THREADS_PER_TOOL = 256

# The errors that asyncio code raises when it is run on Trio, or in one of its threads.
NEEDS_ASYNCIO = re.compile(
    "RuntimeError: (no running|There is no current) event loop"
    "|AttributeError: 'NoneType' object has no attribute 'create_future'"
    "|TypeError: trio.run received unrecognized yield"
)

# The Trio run in which the current tool call lives; None in the thread of a sync tool.
call_origin: ContextVar[trio.lowlevel.TrioToken | None] = ContextVar("trioagent.call_origin")

_limiters = trio.lowlevel.RunVar[dict[str, trio.CapacityLimiter]]("trioagent.limiters")


class ThreadCall:
    """One call of a sync tool.

    A stop may race with the start of the thread. A `Future` settles that race, because it can be
    either cancelled or set running, and never both.
    """

    def __init__(self, tool_name: str) -> None:
        self._name = tool_name
        self._future: Future[Any] = Future()
        self._finished = trio.Event()

    def forbid(self) -> bool:
        """Cancel the call unless its thread has begun. Return whether the tool is never entered."""
        return self._future.cancel()

    async def run(self, function: Callable[[], Any], stopped: Callable[[], bool]) -> Any:
        """Return what `function` returns, even under a cancel, if that is within the grace."""
        token = trio.lowlevel.current_trio_token()
        try:
            # This is not shielded, so that `trio.from_thread.check_cancelled` works in the tool.
            await trio.to_thread.run_sync(
                functools.partial(self._work, function, stopped, token),
                thread_name=f"trioagent tool {self._name}",
                abandon_on_cancel=True,
                limiter=self._limiter(),
            )
            if self.forbid():
                await trio.sleep_forever()  # The thread saw a stop whose cancel is on its way.
        except trio.Cancelled:
            if not self.forbid():
                with within_grace(f"the thread of the tool {self._name}"):
                    await self._finished.wait()
            if not self._finished.is_set():
                raise
        return self._future.result()

    def _work(
        self,
        function: Callable[[], Any],
        stopped: Callable[[], bool],
        token: trio.lowlevel.TrioToken,
    ) -> None:
        call_origin.set(None)
        if stopped() or not self._future.set_running_or_notify_cancel():
            return
        try:
            self._future.set_result(_without_exit(function))
        except BaseException as error:
            self._future.set_exception(error)
        with contextlib.suppress(trio.RunFinishedError):
            token.run_sync_soon(self._finished.set)

    def _limiter(self) -> trio.CapacityLimiter:
        limiters = _limiters.get({})
        if self._name not in limiters:
            limiters[self._name] = trio.CapacityLimiter(MAX_THREADS_PER_TOOL)
            _limiters.set(limiters)
        return limiters[self._name]


@trio.lowlevel.disable_ki_protection
async def call_anywhere(function: Callable[[], Any], in_thread: bool) -> Any:
    """Call a user's function, sync or async. A cancel leaves its thread behind, if it has one."""
    if in_thread and not inspect.iscoroutinefunction(function):

        def work() -> list[Any]:  # In a list, as Trio refuses a thread that returns a coroutine.
            call_origin.set(None)
            return [_without_exit(function)]

        # With a limiter of its own, it waits for nobody else's threads.
        limiter = trio.CapacityLimiter(1)
        [value] = await trio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=limiter)
    else:
        value = function()
    return await value if inspect.isawaitable(value) else value


def _without_exit(function: Callable[[], Any]) -> Any:
    """Call a function in its thread, where `sys.exit` is an error of that call alone.

    argparse and click end in it. On Trio's own thread it may come from a signal handler, which does
    mean the process, so it is left alone there.
    """
    try:
        return function()
    except BaseException as error:
        if not all(isinstance(leaf, SystemExit | Exception) for leaf in leaves(error)):
            raise
        exit = next((leaf for leaf in leaves(error) if isinstance(leaf, SystemExit)), None)
        if exit is None:
            raise
        # argparse prints its complaint, and exits while it handles the error that has the words.
        why = f" after {describe_error(exit.__context__)}" if exit.__context__ else ""
        raise RuntimeError(f"it called sys.exit({exit.code!r}){why}") from error


def innermost(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the plain function behind partials and callable objects.

    It is the one that tells whether a call of them needs a thread.
    """
    while isinstance(function, functools.partial):
        function = function.func
    if inspect.isroutine(function) or inspect.isclass(function):
        return function
    call: Callable[..., Any] = type(function).__call__
    return call
