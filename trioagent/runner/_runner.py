"""The runner's public face.

Each method checks what it is given, before anything is stored, and hands the work on. A `Runner`
holds only settings. All that lives while it is entered belongs to its `Worker`, so it can be
entered again later.
"""

import copy
import functools
import math
import secrets
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from datetime import timedelta
from types import TracebackType
from typing import Any, Generic, Literal, Self

import attrs
import trio
from trio.lowlevel import enable_ki_protection

from ..agents._abort_context import AbortHandler
from ..agents._agent import BaseAgent
from ..agents._family import typed_record
from ..agents._hooks import Hooks
from ..engine._abort_handler import stop_run
from ..engine._lease_keeper import LeaseKeeper
from ..engine._settings import Settings, to_busy
from ..engine._tracer import Tracer
from ..records._errors import RunConflict, RunIncompatible, RunnerClosed
from ..records._events import Event, Session, Status
from ..records._lifecycle import STATUSES, built_in
from ..records._linger import Linger
from ..records._parts import Message, to_parts
from ..records._record import RunRecord, SessionSummary
from ..records._rows import Busy, SessionKey
from ..records._type_variables import Output, RunnerDeps
from ..records._values import optional_name, to_count, to_name
from ..stopping._exits import past_ctrl_c
from ..stopping._reasons import Detach, Rollback, StopReason, check_reason
from ..stopping._scope import current_stop_reason
from ..stores._choose import StoreSpec
from ..stores._memory import MemoryStore
from ..stores._store import Query, Store, T, Transaction
from ..tools._context import to_change
from ..tools._effect import Effect
from ..transactions._answers import accept_answers
from ..transactions._deleting import delete_session, find_stale, prune
from ..transactions._forks import read_fork, to_fork
from ..transactions._listing import Bookmark, SessionFilter, list_sessions
from ..transactions._lookups import existing
from ..transactions._reads import read_record, read_records, read_session, read_states, read_tree
from ..transactions._sessions import add_session, create_session, update_session
from ..transactions._undos import dismiss, ids_with_due_undos
from ._admission import Request
from ._compatibility import check_store
from ._deltas import Wanted
from ._linger import following
from ._nesting import find_parent
from ._recovery import recover
from ._run import Run, RunBlock
from ._store_cursor import StoreCursor
from ._work import work
from ._worker import Worker, to_finish
from .importing._runs import to_imported


class Runner(Generic[RunnerDeps, Output]):
    """Runs an agent, and keeps its runs in a store. Use it in an `async with` block.

    Leaving the block hands over the live runs, and then closes the toolsets and models side by
    side, however often the caller is cancelled. A close that fails or overruns is logged, and the
    others still happen.

    Readers, hooks, tools and models get their own copies of stored events, messages and arguments.
    Changing a value inside one changes neither the history nor the store.

    Args:
        agent: The agent to run. With None, the runner only reads, answers and stops runs, and tries
            the undos of its `effects`.
        store: A `Store`, the path of a SQLite file, or a URL. By default it is the parent run's
            store, or else memory.
        app: The name of the app, which names a session together with the user and the session's id.
            By default it is the parent run's app, or else the agent's name.
        plain_cancel: The reason, or its class, that a run takes from a cancel that has none.
            `Handover` suits a worker.
        grace: How many seconds a stop waits for tools, and toolsets and models may take to close.
        lease: After how many seconds a silent owner has lost its run.
        max_model_calls: How many whole replies a run may get from models, across resumes.
        max_tokens: How many tokens a run and those nested in it may use, across resumes.
        max_seconds: For how long a run may be running, across resumes.
        max_parallel_calls: How many calls of one run may be live at once.
        hooks: `Hooks` for every agent. They are called before an agent's own.
        tracing: A `Tracing`, to make spans and metrics. By default it is the parent run's.
        make_deps: `make_deps(record)`, sync or async, makes a run's deps where no caller gave any,
            as under `Runner.recover`.
        on_abort: The abort handler. `on_abort(state, ctx)`, sync or async, is called once for each
            aborted run, shielded, with an `AbortContext`. It returns changes to the state, or None.
            It is called again if its worker is lost before its end is stored.
        on_abort_timeout: After how many seconds that handler is given up on.
        busy: What a new message does in a busy session: "reject", "queue", "interrupt" or
            "rollback".
        effects: Every effect that its runs, and those nested in them, may make. One that stands in
            an agent's `tools` need not be listed.
    """

    def __init__(
        self,
        agent: BaseAgent[RunnerDeps, Output] | None,
        *,
        store: StoreSpec | None = None,
        app: str | None = None,
        plain_cancel: StopReason | type[StopReason] = Detach,
        grace: float = 10.0,
        lease: float = 30.0,
        max_model_calls: int = 500,
        max_tokens: int | None = None,
        max_seconds: float | None = None,
        max_parallel_calls: int | None = None,
        hooks: Hooks | Sequence[Hooks] = (),
        tracing: Tracer | None = None,
        make_deps: Callable[[RunRecord], RunnerDeps | Coroutine[Any, Any, RunnerDeps]]
        | None = None,
        on_abort: AbortHandler[RunnerDeps] | None = None,
        on_abort_timeout: float = 5.0,
        busy: Busy = "reject",
        effects: Iterable[Effect[..., Any]] = (),
    ) -> None:
        self._settings = Settings(
            agent=agent,
            store=store,
            app=optional_name(app, "app"),
            plain_cancel=plain_cancel,
            grace=grace,
            lease=lease,
            max_model_calls=max_model_calls,
            max_tokens=max_tokens,
            max_seconds=max_seconds,
            max_parallel_calls=max_parallel_calls,
            hooks=hooks,
            tracing=tracing,
            make_deps=make_deps,
            on_abort=on_abort,
            on_abort_timeout=on_abort_timeout,
            busy=busy,
            effects=effects,
        )
        self._memory = MemoryStore()
        self._worker: Worker | None = None

    @property
    def agent(self) -> BaseAgent[RunnerDeps, Output] | None:
        """The agent that this runner was given."""
        return self._settings.agent

    @property
    def store(self) -> Store | None:
        """The store that this runner was given, if any."""
        return self._settings.store

    def with_store(self, store: StoreSpec) -> Self:
        """Return a runner like this one, not yet entered, that uses `store`."""
        runner = copy.copy(self)
        runner._settings = attrs.evolve(self._settings, store=store)
        runner._worker = None
        return runner

    @enable_ki_protection
    async def __aenter__(self) -> Self:
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._worker is not None and not self._worker.closed:
            raise RuntimeError("this runner is already entered: share it, or make another")
        settings, parent = self._settings, find_parent()
        store = settings.store or (parent.run.journal.keeper.store if parent else self._memory)
        own_app = self.agent.name if self.agent else None
        app = settings.app or (parent.run.journal.row.app if parent else own_app)
        worker = self._worker = Worker(settings, store, app, nested=parent is not None)
        try:
            await worker.open()
        except BaseException:
            self._worker = None
            await _close(worker)
            raise
        return self

    @enable_ki_protection
    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await _close(self._entered())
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
        deps: RunnerDeps | None = None,
        busy: Busy | None = None,
        linger: Linger | None = None,
    ) -> AbstractAsyncContextManager[Run[Output], None]:
        """Run the agent on `message` while an `async with` block lasts, and give it the `Run`.

        Leaving the block early detaches the run. A cancel stops the run, and passes on once the run
        is stored.

        Args:
            message: A string, or a list of strings and of `Text`, `Image` and `File` parts.
            session: The id of the session. By default the run has a new session.
            user: The user whom the session belongs to. By default that is "default".
            run_id: An id for the run. If it exists, that run is continued and `state` is not
                applied again, so a request that is retried runs nothing twice.
            state: Keys to set in the session's state as the run begins.
            deps: Any object, which tools and hooks get as `ctx.deps`. It is never stored.
            busy: What to do if the session is busy, in place of the runner's own `busy`.
            linger: A `Linger`, which stops the run once nobody follows it.
        """
        request = Request(
            agent=self._agent(),
            run_id=optional_name(run_id, "run_id"),
            parts=to_parts(message),
            session=optional_name(session, "session"),
            user=optional_name(user, "user"),
            state=to_change(state, "state"),
            busy=self._settings.busy if busy is None else to_busy(busy),
            deps=deps,
            linger=_to_linger(linger),
        )
        return RunBlock(self._last_worker, request)

    def resume(
        self,
        run_id: str,
        *,
        deps: RunnerDeps | None = None,
        answers: Mapping[str, Any] | None = None,
        attempts: Mapping[str, int] | None = None,
        linger: Linger | None = None,
    ) -> AbstractAsyncContextManager[Run[Output], None]:
        """Continue a run that is at rest, in an `async with` block as under `Runner.start`.

        A run that has finished runs nothing, and just ends.

        Args:
            run_id: A stored run of this runner's agent, or of the agent of one of its `AgentTool`s.
            deps: The run's deps, which have to be given again because they are never stored.
            answers: Answers to some or all of its questions, by `Question.id`. They are stored as
                the block is entered, all or none.
            attempts: As for `Runner.answer`.
            linger: Replaces the `Linger` that the run had. Without this, the run has none.
        """
        answers = None if answers is None else _to_answers(answers)
        run_id = to_name(run_id, "run_id")
        request = Request(
            agent=self._agent(),
            run_id=run_id,
            deps=deps,
            answers=answers,
            attempts=_to_attempts(attempts),
            linger=_to_linger(linger),
        )
        return RunBlock(self._last_worker, request)

    @enable_ki_protection
    async def run(
        self,
        message: Message,
        *,
        session: str | None = None,
        user: str | None = None,
        run_id: str | None = None,
        state: Mapping[str, Any] | None = None,
        deps: RunnerDeps | None = None,
        busy: Busy | None = None,
    ) -> RunRecord[Output]:
        """Start a run, wait for it, and return its record.

        The arguments mean what they do in `Runner.start`. A cancel stops the run, and passes on
        once the run is stored.
        """
        async with self.start(
            message, session=session, user=user, run_id=run_id, state=state, deps=deps, busy=busy
        ) as run:
            await run.wait()
        return run.record

    async def answer(
        self, run_id: str, answers: Mapping[str, Any], *, attempts: Mapping[str, int] | None = None
    ) -> RunRecord:
        """Answer questions of any run in the store, and return its record. Nothing is run here.

        A live run goes on at once, and a waiting one when `work`, `recover` or `resume` takes it.
        The answers are stored in one transaction, which a cancel prevents or leaves to finish. If
        one is late or does not fit, this raises `BadAnswer` and stores none.

        Args:
            run_id: The run that asks.
            answers: The answers, by `Question.id`.
            attempts: By the same ids, the `Question.attempt` that you read. A question keeps its id
                when it is asked again, so this makes sure that you answer the one that you saw. An
                attempt that is no longer open raises `BadAnswer` too.
        """
        run_id, answers = to_name(run_id, "run_id"), _to_answers(answers)
        read = _to_attempts(attempts)
        return await self._change(run_id, lambda tx: accept_answers(tx, run_id, answers, read))

    async def stop(
        self,
        run_id: str,
        reason: StopReason,
        *,
        deps: RunnerDeps | None = None,
        effects: Literal["undo", "keep"] | None = None,
    ) -> RunRecord:
        """Stop any run in the store, wherever it runs, and return its record once it has stopped.

        The request is stored first, so a cancel from then on ends only the waiting.

        Args:
            run_id: The run to stop.
            reason: Why it stops, such as a `Detach` or an `Abort`.
            deps: If the run has no owner, its undos and its abort handler run here, with these.
            effects: Whether to "undo" or to "keep" the effects that stand, for the `Rollback` of a
                finished run. If it has any, you must choose.
        """
        run_id, reason = to_name(run_id, "run_id"), check_reason(reason)
        if effects not in (None, "undo", "keep"):
            raise ValueError(f"effects is 'undo' or 'keep', not {effects!r}")
        if effects is not None and not isinstance(reason, Rollback):
            raise ValueError(
                "effects= goes with a Rollback alone: an Abort undoes, and a Detach keeps"
            )
        keeper, undoer = self._keeper(), self._entered().undoer
        record = await stop_run(
            keeper, self._settings, undoer, run_id, reason, deps=deps, effects=effects
        )
        # A write to the memory store does not yield to Trio, so this needs a checkpoint of its own.
        await trio.lowlevel.cancel_shielded_checkpoint()
        return typed_record(self.agent, record)

    async def try_undos(self, run_id: str, *, deps: RunnerDeps | None = None) -> RunRecord:
        """Try the due undos of a run and of those nested in it now, and return the run's record.

        An undo stays due if it fails, or if this runner does not have its effect. A cancel leaves
        the remaining ones due too.
        """
        run_id = to_name(run_id, "run_id")
        await self._entered().undoer.try_undos(self._keeper(), run_id, "all", deps=deps)
        return await self.get(run_id)

    async def dismiss_undo(self, run_id: str, key: str) -> RunRecord:
        """Give up the due undo of the effect with this `key`, in a run or in one nested in it.

        The effect goes back to the status that it had before, and is marked as `dismissed`. It is
        one transaction, which a cancel prevents or leaves to finish.
        """
        run_id, key = to_name(run_id, "run_id"), to_name(key, "key")
        return await self._change(run_id, lambda tx: dismiss(tx, run_id, key))

    @enable_ki_protection
    async def drain(self, *, finish: float = 0.0) -> None:
        """Hand over every live run, and refuse new ones. A cancel ends only the waiting.

        For up to `finish` seconds, each run first lets the calls and the replies that are under
        way come to their end, and begins no others. A run is still handed over if its block is
        left meanwhile, or is cancelled with no reason.
        """
        await self._entered().drain(to_finish(finish))
        await trio.lowlevel.checkpoint()

    @enable_ki_protection
    async def recover(self, *, limit: int = 100) -> list[RunRecord[Output]]:
        """Resume up to `limit` root runs of this app side by side, and return their records.

        It takes the runs that are handed over, due or answered, and waits for them. It also tries
        the due undos whose time has come. A run that this code cannot continue is logged and left.
        A cancel stops the runs, as it does under `start`.
        """
        most = to_count(limit, "limit")
        return await recover(*await self._ready_to_pick_up(), most, most_undos=most)

    @enable_ki_protection
    async def work(self, *, limit: int = 100) -> None:
        """Do what `recover` does, again and again, with up to `limit` runs at a time.

        It outlasts outages of the store, and returns only once the runner has drained. A cancel
        with no reason hands its runs over, so that another worker picks them up.
        """
        await work(*await self._ready_to_pick_up(), to_count(limit, "limit", least=1))

    async def check(self) -> list[RunIncompatible]:
        """Find the stored work of this app that this code could not go on with.

        It returns a `RunIncompatible` for each unfinished root run that it could not continue, and
        for each due undo that it could not try. It writes nothing, and runs no tool, model or
        workflow. A cancel changes nothing.
        """
        return await check_store(self._entered().undoer, *self._keeper_and_app(), self._agent())

    def following(self, run_id: str) -> AbstractContextManager[None]:
        """Count as a follower of a run for as long as the `with` block lasts, for its `Linger`.

        The run may be live in any process. A cancel does nothing to it.
        """
        return following(self._keeper(), to_name(run_id, "run_id"))

    async def get(self, run_id: str) -> RunRecord:
        """Return the record of any run in the store. A cancel changes nothing."""
        run_id = to_name(run_id, "run_id")
        record = await self._keeper().read(lambda tx: read_record(tx, existing(tx, run_id)))
        return typed_record(self.agent, record)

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
        after: str | None = None,
        per_session: bool = False,
        undo_due: bool = False,
    ) -> list[RunRecord]:
        """Return the store's runs that match, nested ones too. A cancel changes nothing.

        Args:
            session: Keep the runs of this session, which is one of this runner's app unless `app`
                names another.
            user: Keep the runs of this user.
            status: Keep the runs that have this status.
            app: Keep the runs of this app.
            parent: Keep the runs that this run has started.
            limit: The most runs to return. None lifts the limit.
            newest_first: Whether to begin with the newest run. By default the oldest comes first.
            after: For the next page, the id of this page's last run. An unknown id raises
                `RunNotFound`.
            per_session: Whether only the newest root run of each session can match.
            undo_due: Whether to keep only the runs that have an effect of their own whose undo is
                due.
        """
        _check_status(status)
        keeper, own_app = self._entered().store_and_app(find_parent())
        query = Query(
            app=optional_name(app, "app") or (None if session is None else own_app),
            user=optional_name(user, "user"),
            session_id=optional_name(session, "session"),
            parent_id=optional_name(parent, "parent"),
            newest_first=newest_first,
            after=optional_name(after, "after"),
            roots=per_session,
            newest_of_session=per_session,
        )
        most = None if limit is None else to_count(limit, "limit")

        def read(tx: Transaction) -> list[RunRecord]:
            ids = ids_with_due_undos(tx) if undo_due else None
            return read_records(tx, query._replace(ids=ids), status, most)

        records = await keeper.read(read)
        return [typed_record(self.agent, record) for record in records]

    async def tree(self, run_id: str) -> list[tuple[RunRecord, tuple[Event, ...]]]:
        """Return a run and all runs nested in it, each with its stored events, at one moment.

        Each run comes before its own children. A cancel changes nothing.
        """
        run_id = to_name(run_id, "run_id")
        found = await self._keeper().read(lambda tx: read_tree(tx, run_id))
        return [(typed_record(self.agent, record), events) for record, events in found]

    async def session(self, session_id: str, *, user: str | None = None) -> Session:
        """Return a session's events and state; an unused one is empty. A cancel changes nothing."""
        keeper, key = self._session_key(session_id, user)
        return await keeper.read(lambda tx: read_session(tx, key))

    async def sessions(
        self,
        *,
        user: str | None = None,
        status: Status | None = None,
        needs_person: bool | None = None,
        search: str | None = None,
        limit: int = 100,
        after: str | None = None,
    ) -> list[SessionSummary]:
        """Return this app's sessions that match, newest run first. A cancel changes nothing.

        Args:
            user: Keep the sessions of this user. By default every user's are listed.
            status: Keep the sessions whose `latest` run has this status.
            needs_person: Keep the sessions whose `SessionSummary.needs_person` is this.
            search: Text to find, in upper or lower case, in a session's id, in its user, or in a
                message that began a root run. It has no index, so sessions are read until the page
                is full.
            limit: The most sessions to return.
            after: For the next page, the `latest.id` of this page's last session.
        """
        _check_status(status)
        if not isinstance(needs_person, bool | None):
            raise TypeError(f"needs_person takes True, False or None, not {needs_person!r}")
        if not isinstance(search, str | None):
            raise TypeError(f"search takes a string, not {type(search).__name__}")
        (keeper, app), most = self._keeper_and_app(), to_count(limit, "limit")
        wanted = SessionFilter(app, optional_name(user, "user"), status, needs_person, search)
        found: list[SessionSummary] = []
        bookmark: Bookmark | None = Bookmark(optional_name(after, "after"))
        while bookmark is not None:
            room = most - len(found)
            look = functools.partial(list_sessions, wanted=wanted, bookmark=bookmark, limit=room)
            batch, bookmark = await keeper.read(look)
            found += batch
            if len(found) == most:
                break
        return [attrs.evolve(s, latest=typed_record(self.agent, s.latest)) for s in found]

    async def states(
        self, session_ids: Iterable[str], *, user: str | None = None
    ) -> dict[str, dict[str, Any]]:
        """Return the state of each of a user's sessions, by id. A cancel changes nothing."""
        if isinstance(session_ids, str):
            raise TypeError("states takes a list of session ids: put this one in a list")
        (keeper, app), name = self._keeper_and_app(), _user(user)
        ids = [to_name(each, "session_id") for each in session_ids]
        return await keeper.read(lambda tx: read_states(tx, app, name, ids))

    async def create_session(
        self, session_id: str, *, user: str | None = None, state: Mapping[str, Any] | None = None
    ) -> bool:
        """Make a session ahead of its first message. Returns False, and does nothing, if it exists.

        It is one transaction, which a cancel prevents or leaves to finish.
        """
        (keeper, key), change = self._session_key(session_id, user), to_change(state, "state")
        return await _write(keeper, lambda tx: create_session(tx, key, change))

    async def update_session(
        self, session_id: str, *, user: str | None = None, state: Mapping[str, Any]
    ) -> bool:
        """Set keys of a session's state between runs. Returns False if there is no such session.

        Raises `SessionBusy` while one of its runs is unfinished. It is one transaction, which a
        cancel prevents or leaves to finish.
        """
        (keeper, key), change = self._session_key(session_id, user), to_change(state, "state")
        return await _write(keeper, lambda tx: update_session(tx, key, change))

    async def delete_session(self, session_id: str, *, user: str | None = None) -> bool:
        """Delete a session's runs and those nested in them, and return whether it had any.

        Raises `SessionBusy` while one is live or stopping. `app:` and `user:` keys stay. It is
        one transaction, which a cancel prevents or leaves to finish.
        """
        return await _delete(*self._session_key(session_id, user))

    async def prune(self, *, older_than: timedelta | float) -> int:
        """Delete the finished sessions that last changed longer ago, and return how many.

        `older_than` is a `timedelta` or seconds. The sessions are those of this runner's app, or
        of every app if it has none. Their nested runs go as in `delete_session`. It works in small
        transactions, and a cancel ends it between two of them.
        """
        before = time.time() - _to_age(older_than)
        keeper, app = self._entered().store_and_app(find_parent())
        keeper.relay.sweep()  # `_delete` says why.
        position: int | None = -1
        deleted = 0
        while position is not None:
            look = functools.partial(find_stale, app=app, before=before, after=position)
            batches, position = await keeper.read(look)
            for keys in batches:
                deleted += await _write(keeper, functools.partial(prune, keys=keys, before=before))
        return deleted

    async def fork(
        self,
        session: str,
        *,
        at: str | None = None,
        user: str | None = None,
        new_id: str | None = None,
    ) -> Session:
        """Make and return a new session with the history and state as of the end of the run `at`.

        That is by default the session's latest finished run. The new session has the same user,
        and `new_id` or else a random id. Its runs are copies with ids of their own and no usage.
        It is stored in one transaction, which a cancel prevents or leaves to finish.
        """
        (keeper, key), at = self._session_key(session, user), optional_name(at, "at")
        name = optional_name(new_id, "new_id") or f"session_{secrets.token_hex(10)}"
        runs, shared = await keeper.read(lambda tx: read_fork(tx, key, at))
        copied, forked = to_fork(key._replace(id=name), runs, shared, time.time())
        if not await _write(keeper, lambda tx: add_session(tx, copied)):
            raise RunConflict(f"the session {name!r} exists: choose another new_id, or delete it")
        return forked

    async def import_session(self, session: Session) -> bool:
        """Store a conversation from elsewhere as finished runs, and return whether any was new.

        A session that the store has is left alone, as is a shared key. Open calls are sealed. It
        is one transaction, which a cancel prevents or leaves to finish.
        """
        keeper, imported = self._keeper(), to_imported(session, time.time())
        return await _write(keeper, lambda tx: add_session(tx, imported))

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
        """Give a run's stored events as an async iterator, and follow the run while it is live.

        Leaving the loop, or a cancel, does nothing to the run.

        Args:
            run_id: Any run in the store.
            after: Only the events whose `seq` is above this are given.
            follow: Whether to go on giving new events, wherever the run is, until it has no owner.
            deltas: Whether to give text, reasoning and the updates of tools too, as they are
                written in whatever process.
            nested: Whether to give the same events of the runs that are nested in this one.
            arguments: Whether to give the arguments of calls too, as they are written.
        """
        run_id, after = to_name(run_id, "run_id"), to_count(after, "after")
        wanted = Wanted(text=deltas, arguments=arguments, nested=nested)
        return StoreCursor(self._keeper(), run_id, after, wanted, follow=follow)

    async def _change(self, run_id: str, job: Callable[[Transaction], None]) -> RunRecord:
        """Run a transaction that changes a run, and return the record as it has left it."""

        def change(tx: Transaction) -> RunRecord:
            job(tx)
            return read_record(tx, existing(tx, run_id))

        return typed_record(self.agent, await _write(self._keeper(), change))

    async def _ready_to_pick_up(self) -> tuple[Worker, LeaseKeeper, str | None]:
        worker = self._entered()
        # A runner needs an agent to resume runs, but one that has only effects can still try undos.
        if not self._settings.effects:
            self._agent()
        await trio.lowlevel.checkpoint_if_cancelled()
        if worker.draining:
            raise await worker.refusal()
        return worker, *worker.store_and_app(find_parent())

    def _entered(self) -> Worker:
        if self._worker is None or self._worker.closed:
            raise RunnerClosed("this runner is not entered: use it inside `async with runner:`")
        return self._worker

    def _last_worker(self) -> Worker:
        # A worker that has left refuses the run itself. If a tool asked, it also hands that tool's
        # run over, so that the refusal does not become the call's result.
        return self._worker or self._entered()

    def _agent(self) -> BaseAgent:
        if self.agent is None:
            raise TypeError("this runner has no agent, so it can only read and stop runs")
        return self.agent

    def _keeper(self) -> LeaseKeeper:
        return self._entered().store_and_app(find_parent())[0]

    def _keeper_and_app(self) -> tuple[LeaseKeeper, str]:
        keeper, app = self._entered().store_and_app(find_parent())
        if app is None:
            raise TypeError("this runner has no agent to name its app: give it app=...")
        return keeper, app

    def _session_key(self, session_id: str, user: str | None) -> tuple[LeaseKeeper, SessionKey]:
        keeper, app = self._keeper_and_app()
        return keeper, SessionKey(app, _user(user), to_name(session_id, "session_id"))


def _to_answers(answers: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(answers, Mapping):
        raise TypeError(
            f"answers must be a dict by call id, or Question.id, not {type(answers).__name__}"
        )
    return answers


def _to_attempts(attempts: Mapping[str, int] | None) -> Mapping[str, int]:
    if attempts is None:
        return {}
    if not isinstance(attempts, Mapping) or any(type(n) is not int for n in attempts.values()):
        raise TypeError("attempts must be a dict such as {question.id: question.attempt}")
    return dict(attempts)


def _check_status(status: Status | None) -> None:
    if status is not None and status not in STATUSES:
        raise ValueError(f"{status!r} is not a status: choose from {', '.join(STATUSES)}")


def _user(named: str | None) -> str:
    parent = find_parent()
    return optional_name(named, "user") or (parent.run.journal.row.user if parent else "default")


def _to_age(age: timedelta | float) -> float:
    seconds = age.total_seconds() if isinstance(age, timedelta) else age
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise TypeError(f"older_than takes a timedelta or seconds, not {type(age).__name__}")
    if not 0 <= seconds < math.inf:
        raise ValueError(f"older_than must be a finite time, 0 or more, not {age!r}")
    return seconds


def _to_linger(linger: Linger | None) -> Linger | None:
    """Return `linger` as it is stored."""
    if not isinstance(linger, Linger | None):
        raise TypeError(f"linger takes a Linger(seconds, reason), not {type(linger).__name__}")
    return linger and Linger(linger.seconds, built_in(linger.reason))


async def _write(keeper: LeaseKeeper, job: Callable[[Transaction], T]) -> T:
    """Run a transaction that a cancel either prevents, or leaves to finish."""
    await trio.lowlevel.checkpoint()
    return await keeper.write(job)


async def _delete(keeper: LeaseKeeper, key: SessionKey) -> bool:
    """Delete a session, and return whether it had any runs."""
    # Deltas can travel as rows, which stay in the store if their sender and receiver both die.
    # Those rows name no session, so all stale ones are removed, or deleted text could survive.
    keeper.relay.sweep()
    return await _write(keeper, lambda tx: delete_session(tx, key))


async def _close(worker: Worker) -> None:
    await past_ctrl_c(functools.partial(worker.close, current_stop_reason()))
