"""The runner's public face: it checks what it is given, and hands the work on."""

import copy
import functools
import math
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, Self

import attrs
import trio
from trio.lowlevel import enable_ki_protection

from ..agents._agent import Agent
from ..records._errors import RunnerClosed
from ..records._events import Event, Session
from ..records._parts import Message, to_parts
from ..records._record import RunRecord, SessionKey, Status
from ..records._status import STATUSES
from ..records._values import to_name
from ..stopping._reasons import Detach, StopReason, check_reason
from ..stopping._scope import current_stop_reason
from ..stores._choose import StoreSpec, to_store
from ..stores._memory import MemoryStore
from ..stores._store import Query, Store
from ..tools._context import State
from . import _reads
from ._admission import Request, agents_under, place_of
from ._exits import side_by_side
from ._follow import Follower
from ._link import Link
from ._nesting import find_parent
from ._recovery import recover
from ._run import Run, RunBlock
from ._transactions import existing
from ._worker import Settings, Worker


class Runner:
    """Runs an agent, and keeps its runs in a store. Use it in an `async with` block.

    Leaving the block hands over the live runs, then closes toolsets and models, however often
    the caller is cancelled. With None for `agent`, a runner only reads and stops runs.

    Args:
        store: A store, the path of a SQLite file, or a URL. By default the parent run's store,
            or else memory.
        app: With the user and the session id, it names a session. By default the parent run's
            app, or else the agent's name.
        plain_cancel: The reason that a run takes from a cancel that has none.
        grace: Seconds that a stop waits for tools, and leaving waits for toolsets and models.
        lease: Seconds after which a silent owner has lost its run.
        max_model_calls: How many replies a run may get, across resumes.
        make_deps: Makes a run's deps from its record, where no caller gave any. Sync or async.
    """

    def __init__(
        self,
        agent: Agent | None,
        *,
        store: StoreSpec | None = None,
        app: str | None = None,
        plain_cancel: StopReason | type[StopReason] = Detach,
        grace: float = 10.0,
        lease: float = 30.0,
        max_model_calls: int = 500,
        make_deps: Callable[[RunRecord], Any] | None = None,
    ) -> None:
        if not (agent is None or isinstance(agent, Agent)):
            raise TypeError(f"a Runner takes an Agent, not {type(agent).__name__}")
        if not 0 <= grace < math.inf:
            raise ValueError(f"grace must be a finite number of seconds, 0 or more, not {grace!r}")
        if not 0 < lease < math.inf:
            raise ValueError(f"lease must be a finite, positive number of seconds, not {lease!r}")
        if not (make_deps is None or callable(make_deps)):
            raise TypeError("make_deps must be a function of the run's record")
        reason = plain_cancel() if isinstance(plain_cancel, type) else plain_cancel
        self._settings = Settings(
            agent=agent,
            store=None if store is None else to_store(store),
            app=_optional_name(app, "app"),
            plain_cancel=check_reason(reason),
            grace=grace,
            lease=lease,
            max_model_calls=_count(max_model_calls, "max_model_calls", least=1),
            make_deps=make_deps,
        )
        self._memory = MemoryStore()
        self._worker: Worker | None = None

    @property
    def agent(self) -> Agent | None:
        return self._settings.agent

    @property
    def store(self) -> Store | None:
        """The store that this runner was given, if any."""
        return self._settings.store

    def with_store(self, store: StoreSpec) -> Self:
        """Return a runner like this one, not yet entered, that uses `store`."""
        runner = copy.copy(self)
        runner._settings = attrs.evolve(self._settings, store=to_store(store))
        runner._worker = None
        return runner

    @enable_ki_protection
    async def __aenter__(self) -> Self:
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._worker is not None:
            raise RuntimeError("this runner is already entered: share it, or make another")
        settings, parent = self._settings, find_parent()
        store = settings.store or (parent.run.link.store if parent else self._memory)
        own_app = self.agent.name if self.agent else None
        app = settings.app or (parent.run.log.row.app if parent else own_app)
        worker = self._worker = Worker(settings, store, app)
        try:
            await worker.open()
            for agent in agents_under(self.agent) if self.agent else ():
                await worker.open_parts(agent)
        except BaseException:
            await self._close(worker)
            raise
        return self

    @enable_ki_protection
    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._close(self._entered())
        if exc is None:
            await trio.lowlevel.checkpoint_if_cancelled()

    def start(
        self,
        message: Message,
        *,
        session: str | None = None,
        user: str | None = None,
        run_id: str | None = None,
        state: Mapping[str, Any] | None = None,
        deps: Any = None,
    ) -> AbstractAsyncContextManager[Run, None]:
        """Run the agent on `message`, for as long as the `async with` block lasts.

        Leaving early detaches the run. A cancel stops it, and passes on once it is stored. With
        a `run_id` that exists, that run is continued and `state` is not applied again.
        """
        if not isinstance(state, Mapping | None):
            raise TypeError(f"state must be a dict, not {type(state).__name__}")
        changes = State()
        changes.update(state or {})
        request = Request(
            agent=self._agent(),
            run_id=_optional_name(run_id, "run_id"),
            parts=to_parts(message),
            session=_optional_name(session, "session"),
            user=_optional_name(user, "user"),
            state=changes.change(),
            deps=deps,
        )
        return RunBlock(self._entered, request)

    def resume(self, run_id: str, *, deps: Any = None) -> AbstractAsyncContextManager[Run, None]:
        """Continue a detached or failed run, as `start` begins one. A finished run just ends."""
        request = Request(agent=self._agent(), run_id=to_name(run_id, "run_id"), deps=deps)
        return RunBlock(self._entered, request)

    async def run(
        self,
        message: Message,
        *,
        session: str | None = None,
        user: str | None = None,
        run_id: str | None = None,
        state: Mapping[str, Any] | None = None,
        deps: Any = None,
    ) -> RunRecord:
        """Start a run and wait for it. A cancel stops it, and passes on once it is stored."""
        async with self.start(
            message, session=session, user=user, run_id=run_id, state=state, deps=deps
        ) as run:
            await run.wait()
        return run.record

    async def stop(self, run_id: str, reason: StopReason) -> RunRecord:
        """Stop any run in the store, wherever it runs, and return once it has stopped.

        The request is stored first, so a cancel from then on ends only the waiting.
        """
        run_id, reason = to_name(run_id, "run_id"), check_reason(reason)
        await trio.lowlevel.checkpoint_if_cancelled()
        return await self._link().stop(run_id, reason)

    async def drain(self) -> None:
        """Hand over every live run, and refuse new ones. A cancel ends only the waiting."""
        await self._entered().drain()
        await trio.lowlevel.checkpoint()

    async def recover(self, *, limit: int = 100) -> list[RunRecord]:
        """Resume up to `limit` handed-over root runs of this app side by side, and wait for them.

        A run that this code cannot continue is logged and left. A cancel stops the runs, as it
        does under `start`.
        """
        worker, agent = self._entered(), self._agent()
        if worker.draining:
            raise RunnerClosed("this runner is draining, and takes no new runs: use another")
        link, app = self._place()
        return await recover(worker, link, agent, app, _count(limit, "limit"))

    async def get(self, run_id: str) -> RunRecord:
        """Return the record of any run in the store. A cancel changes nothing."""
        run_id = to_name(run_id, "run_id")
        return await self._link().read(lambda tx: _reads.record(tx, existing(tx, run_id)))

    async def runs(
        self,
        *,
        session: str | None = None,
        user: str | None = None,
        status: Status | None = None,
        app: str | None = None,
        parent: str | None = None,
        limit: int | None = 1000,
        newest_first: bool = False,
    ) -> list[RunRecord]:
        """Return the store's runs that match, nested ones too. A cancel changes nothing.

        `session` means a session of this runner's app, unless `app` names another.
        """
        if status is not None and status not in STATUSES:
            raise ValueError(f"{status!r} is not a status: choose from {', '.join(STATUSES)}")
        link, own_app = place_of(self._entered(), find_parent())
        query = Query(
            app=_optional_name(app, "app") or (None if session is None else own_app),
            user=_optional_name(user, "user"),
            session_id=_optional_name(session, "session"),
            parent_id=_optional_name(parent, "parent"),
            newest_first=newest_first,
        )
        most = None if limit is None else _count(limit, "limit")
        return await link.read(lambda tx: _reads.records(tx, query, status, most))

    async def session(self, session_id: str, *, user: str | None = None) -> Session:
        """Return a session's events and state; an unused one is empty. A cancel changes nothing."""
        link, app = self._place()
        parent = find_parent()
        user = _optional_name(user, "user") or (parent.run.log.row.user if parent else "default")
        key = SessionKey(app, user, to_name(session_id, "session_id"))
        return await link.read(lambda tx: _reads.session(tx, key))

    def events(self, run_id: str, after: int = 0) -> AsyncIterator[Event]:
        """Give a run's stored events after `seq` number `after`, and follow it while it is live.

        Leaving the loop, or a cancel, does nothing to the run.
        """
        return Follower(self._link(), to_name(run_id, "run_id"), _count(after, "after"))

    def _entered(self) -> Worker:
        if self._worker is None:
            raise RunnerClosed("this runner is not entered: use it inside `async with runner:`")
        return self._worker

    def _agent(self) -> Agent:
        if self.agent is None:
            raise TypeError("this runner has no agent, so it can only read and stop runs")
        return self.agent

    def _link(self) -> Link:
        return place_of(self._entered(), find_parent())[0]

    def _place(self) -> tuple[Link, str]:
        link, app = place_of(self._entered(), find_parent())
        if app is None:
            raise TypeError("this runner has no agent to name its app: give it app=...")
        return link, app

    async def _close(self, worker: Worker) -> None:
        try:
            await side_by_side(functools.partial(worker.close, current_stop_reason()))
        finally:
            self._worker = None


def _optional_name(name: str | None, what: str) -> str | None:
    return None if name is None else to_name(name, what)


def _count(number: int, what: str, *, least: int = 0) -> int:
    if not isinstance(number, int) or number < least:
        raise ValueError(f"{what} must be a whole number, {least} or more, not {number!r}")
    return min(number, sys.maxsize)
