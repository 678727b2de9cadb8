"""This module holds what all routes use: the entered runner, and its live runs and streams.

Runs are tasks of the service and not of their requests, so that a slow client or a cancelled
handler does nothing to them.
"""

import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any
from urllib.parse import quote

import trio
from starlette.requests import Request
from starlette.responses import Response

from .. import Abort, Detach, Linger, Run, Runner, RunnerClosed, StopReason
from ._errors import HTTPError, checking_request, logger
from ._http import read_json
from ._sse import EventStream

ON_DISCONNECT: dict[str, StopReason | None] = {
    "detach": Detach("its client disconnected"),
    "abort": Abort("its client disconnected"),
    "continue": None,
}
_SECONDS_BETWEEN_PICKUPS = 0.5
_SECONDS_FOR_LAST_EVENTS = 1.0
_SECONDS_MORE_PER_STREAM = 0.005
_WHOLE_READS_AT_ONCE = 4


class Service:
    """One replica's runner, with the tasks that drive its runs and pick up others."""

    def __init__(
        self, runner: Runner, *, max_body_size: int, max_runs: int, keep_alive: float
    ) -> None:
        self.runner = runner
        self.app = ""  # The app's name is known only once the runner is entered.
        self.live: dict[str, Run] = {}
        self.draining = False
        # A route holds this while it reads a whole session or tree. Otherwise a crowd of requests
        # would each have one in memory at once. The route lets go before it sends its response.
        self.whole_reads = trio.CapacityLimiter(_WHOLE_READS_AT_ONCE)
        self._max_body_size = max_body_size
        self._max_runs = max_runs
        self._keep_alive = keep_alive
        self._run_tasks = 0
        self._streams: set[trio.CancelScope] = set()
        self._tasks: trio.Nursery | None = None

    @property
    def is_open(self) -> bool:
        return self._tasks is not None

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """Enter the runner, and pick up runs. Leaving hands the runs over; a cancel stops them."""
        # The nursery is outside the runner, so that the runs are handed over before the nursery
        # waits for their tasks.
        async with trio.open_nursery() as tasks:
            try:
                async with self.runner:
                    self.app = (await self.runner.session("-")).app
                    self._tasks, self.draining = tasks, False
                    tasks.start_soon(self._pick_up_runs, tasks)
                    try:
                        yield
                    finally:
                        self.draining = True
            finally:
                self._tasks = None
            tasks.cancel_scope.cancel()

    async def drain(self, finish: float) -> float:
        """Hand over every run, and return the seconds that the streams then have to end.

        A cancel ends only the waiting.
        """
        self.draining = True
        await self.runner.drain(finish=finish)
        seconds = _SECONDS_FOR_LAST_EVENTS + _SECONDS_MORE_PER_STREAM * len(self._streams)
        for stream in self._streams:
            stream.relative_deadline = seconds
        return seconds

    async def body(self, request: Request) -> dict[str, Any]:
        return await read_json(request, self._max_body_size)

    async def start(self, message: Any, **options: Any) -> Run:
        """Start a run, which goes on until it ends or is stopped."""
        with checking_request():
            block = self.runner.start(message, **options)
        return await self._run_in_task(block)

    async def resume(
        self,
        run_id: str,
        answers: Mapping[str, Any] | None,
        attempts: Mapping[str, int],
        linger: Linger | None = None,
    ) -> Run:
        with checking_request():
            block = self.runner.resume(run_id, answers=answers, attempts=attempts, linger=linger)
        return await self._run_in_task(block)

    def stream(
        self,
        items: AsyncGenerator[object, None],
        run: Run | None = None,
        on_disconnect: str = "detach",
        *,
        follows: str | None = None,
    ) -> Response:
        """Send `items` as SSE. If the client leaves first, `on_disconnect` applies to `run`."""
        return EventStream(
            items,
            run=run,
            streams=self._streams,
            during=self.runner.following(follows) if follows else contextlib.nullcontext(),
            keep_alive=self._keep_alive,
            on_disconnect=lambda run: self.abandon(run, on_disconnect),
            headers={"x-run-id": quote(run.id, "", errors="replace")} if run else {},
        )

    def abandon(self, run: Run, on_disconnect: str) -> None:
        """Stop `run` as `on_disconnect` says, because its client has left."""
        reason = ON_DISCONNECT[on_disconnect]
        # A proxy that drops its connections in a deploy must not undo the handover.
        if reason and self.live.get(run.id) is run and not self.draining:
            run.stop(reason)

    def check_room(self) -> None:
        """Raise what a new run would be refused with, if this replica cannot take one now."""
        if self._tasks is None or self.draining:
            raise RunnerClosed
        if self._run_tasks >= self._max_runs:
            raise HTTPError(
                429, "TooManyRuns", f"this server has its limit of {self._max_runs} live runs: wait"
            )

    async def _run_in_task(self, block: AbstractAsyncContextManager[Run, None]) -> Run:
        """Enter `block` in a task of the service, and return its run once that is admitted."""
        self.check_room()
        assert self._tasks is not None
        outcome: list[Run | Exception] = []
        admitted = trio.Event()

        async def drive() -> None:
            run = None
            try:
                async with block as run:
                    self.live[run.id] = run
                    outcome.append(run)
                    admitted.set()
                    await run.wait()
            except Exception as error:
                outcome.append(error)
                if run is not None:
                    what = "failed" if run.record.status == "failed" else "has stopped here"
                    logger.warning("run %s %s: %s: %s", run.id, what, type(error).__name__, error)
            finally:
                self._run_tasks -= 1
                if run is not None and self.live.get(run.id) is run:
                    del self.live[run.id]
                admitted.set()

        self._run_tasks += 1
        self._tasks.start_soon(drive)
        await admitted.wait()
        result = outcome[0] if outcome else RunnerClosed()
        if isinstance(result, Exception):
            raise result
        return result

    async def _pick_up_runs(self, tasks: trio.Nursery) -> None:
        failing = False

        async def recover() -> None:
            nonlocal failing
            try:
                await self.runner.recover(limit=self._max_runs)
                failing = False
            except RunnerClosed:
                pass
            except Exception as error:
                if not failing:
                    logger.warning("cannot pick up runs: %s", error)
                failing = True

        # Each call of `recover` gets a task of its own, because it lasts as long as the runs that
        # it finds: those that are handed over, due or answered. It tries due undos too. All
        # replicas look at the same moments of the clock, so that they share what they find, and the
        # first to look does not take it all.
        while not self.draining:
            tasks.start_soon(recover)
            await trio.sleep(_SECONDS_BETWEEN_PICKUPS - time.time() % _SECONDS_BETWEEN_PICKUPS)
