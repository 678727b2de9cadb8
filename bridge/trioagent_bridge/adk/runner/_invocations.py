"""This module finds or begins the run that a call of `run_async` means, and sees it to its end."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple

import attrs
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events.event import Event
from google.adk.sessions.session import Session
from google.genai import types

from trioagent import (
    Abort,
    Note,
    RunBusy,
    RunConflict,
    RunnerClosed,
    RunNotFound,
    RunOver,
    RunRecord,
    SessionBusy,
    StopReason,
    StoreError,
    UserMessage,
    current_stop_reason,
)
from trioagent.runner._guest_sessions import SessionKey

from ...into_trio._run import AsyncioRun
from .._content import text_of, to_content
from ..context._live_runs import SEAL_SUFFIX, is_live_run, new_live_run_id
from ..context._notes import event_from_json, kept_events
from ..detaching._seals import ABORTED_CODE, ABORTED_MESSAGE
from ..hosting._hosts import HostedStep
from ..hosting._messages import to_our_parts
from ..hosting._passes import EndedWithAnError
from ..hosting._programs import Caller, CallerLeft
from ..live._ending import end_if_cut_off
from ._answers import answers_to, calls_for_other_questions, responses_in
from ._nodes import Node, node_around
from ._relay import BY_SIGNAL, InvocationCancelled, Relay
from ._sessions import UNFINISHED, StoreSessions
from ._store import FoundSession, OpenStore, live_crossing, new_run_id, storable

_LIVE = ("queued", "running", "stopping")
_BY_MESSAGE = Abort("a new message came in its session")
_OUTLIVED = (
    "the tool or the node that began this invocation has returned, which ends it: await it there, "
    "or start it with asyncio.create_task(..., context=contextvars.Context())"
)


class _NeverBegun(Exception):
    """The `abort_signal` was set while the request was waiting for its session."""


class _Plan(NamedTuple):
    """The run that a request means.

    If `answers` is None, the run is to be started. Otherwise it is resumed, even if `answers` is
    empty.
    """

    run_id: str
    answers: dict[str, Any] | None = None


@attrs.define(kw_only=True, eq=False, repr=False)
class Request:
    """One call of `run_async`. `fields` are those of its `Caller`."""

    sessions: StoreSessions
    step: HostedStep
    agent_name: str
    key: SessionKey
    fields: dict[str, Any]
    is_the_last: Callable[[Event], bool] | None
    invocation_id: str | None
    abort_signal: asyncio.Event | None
    makes_the_session: bool
    # Whether the app has said what a message does in a busy session.
    has_busy_policy: bool

    _relay: Relay = attrs.field(init=False)
    _caller: Caller = attrs.field(init=False)
    # The session's key in the store, and the run once it has been begun or taken up.
    _stored_as: SessionKey = attrs.field(init=False)
    _run: AsyncioRun | None = attrs.field(init=False, default=None)

    async def events(self) -> AsyncGenerator[Event, None]:
        await self.sessions.relays.wait_for_leavers(self.key, is_moving_on=True)
        self._relay, self._stored_as = Relay(self.is_the_last), self.key
        self._caller = Caller(take=self._take, session_id=self.key.id, **self.fields)
        try:
            async with contextlib.aclosing(self._relay.events(self._work)) as events:
                async for event in events:
                    yield event
        except (InvocationCancelled, RunnerClosed, RuntimeError) as error:
            is_cut_off = isinstance(error, InvocationCancelled) or self._run is None
            if is_cut_off and self._relay.is_nested and live_crossing() is None:
                raise RunOver(_OUTLIVED) from None
            if isinstance(error, InvocationCancelled):
                raise self._stopped_by(error.args[0] or "a cancel") from None
            raise
        except _NeverBegun:
            yield _abort_mark(self.invocation_id or new_run_id(), self.agent_name)

    async def _take(self, event: Event) -> None:
        if not event.partial:
            self._tell_the_mirror(self._caller.session)
        await self._relay.take(event)
        self._heed_the_signal()

    def _tell_the_mirror(self, live: Session | None) -> None:
        if self.sessions.mirror is not None and live is not None:
            self.sessions.mirror.follow(
                self.key, live.events, is_stored=self._stored_as == self.key
            )

    def _heed_the_signal(self) -> None:
        if self._run is not None and self.abort_signal is not None and self.abort_signal.is_set():
            self._run.stop(BY_SIGNAL)

    async def _work(self) -> None:
        if self._caller.requests is None and (node := await node_around()):
            await self._work_under(node)
        else:
            await self._work_in_the_store()

    async def _work_under(self, node: Node) -> None:
        self._relay.is_nested, (app, user, name) = True, self.key
        if (given := await node.invoke(app, user, self._caller.message, self._in_a_call)) is None:
            return
        # With no store of its own, its session has lasted only as long as the process.
        if (mirror := self.sessions.mirror) and self.sessions.access.for_calls.store is None:
            if not mirror.has(self.key):
                await mirror.service.create_session(app_name=app, user_id=user, session_id=name)
            mirror.follow(self.key, given, is_stored=False)
        await self._repeat(given)

    async def _in_a_call(self) -> list[Event]:
        """Do the work, and return the invocation's events."""
        await self._work_in_the_store()
        assert self._run is not None
        async with self.sessions.access.open() as store:
            found = await store.read(self._stored_as)
        return _events_of(self._run.id, found) if found else []

    async def _work_in_the_store(self) -> None:
        async with self.sessions.access.open() as store:
            self._relay.is_nested = store.call is not None
            plan = await self._plan(store)
            with self.sessions.relays.holding(self._relay, self.key), self._calling(plan.run_id):
                try:
                    await self._see_through(store, plan)
                except BaseException:
                    if current_stop_reason() is None:  # Under a stop the store cannot be reached.
                        await self._after_a_stop_or_failure(store)
                    raise
                await self._tell_the_end(store)

    # Finding the run.

    async def _plan(self, store: OpenStore) -> _Plan:
        message, wanted = self._caller.message, self.invocation_id
        parts, run_id = to_our_parts(message) if message else [], wanted
        if self._caller.requests is not None:
            run_id = new_live_run_id()
        elif store.call is not None and run_id is None:
            # The tool may name the session at random, unless that outlasts the call.
            session = None if store.is_borrowed else self.key.id
            run_id = store.call.next_id(self.key.app, self.key.user, session, parts=parts)
        if store.is_borrowed:
            self._stored_as = self.key._replace(id=f"session_of_{run_id}")
        found = await self._session(store)
        latest = await store.runner.get(found.stored[-1].run_id)
        if is_live_run(latest.id) and latest.id != wanted:
            # A live session is waited for here. If it were detached between this look and the start
            # of the new run, that start would abort it.
            if latest.status in _LIVE and not self.has_busy_policy and store.call is None:
                await self._wait_for(store, latest.id)
            await end_if_cut_off(store.runner, latest.id)
        elif latest.status in UNFINISHED:
            if (answers := answers_to(latest, found.stored, message)) is not None:
                self._caller.message, self._caller.responses = None, message
                return _Plan(latest.id, answers)
            # ADK carries an invocation on through several runs, for a task or a late response.
            if not responses_in(message) and any(
                event.invocation_id == wanted for event in _events_of(latest.id, found)
            ):
                run_id = latest.id
        if responses := responses_in(message):
            calls = {call.id for e in found.session.events for call in e.get_function_calls()}
            if unknown := {response.id for response in responses} - calls:
                raise ValueError(f"Function call not found for function response ids: {unknown}")
            run_id = None if wanted else run_id
        if run_id is not None and (run := await self._stored_run(store, run_id)):
            if wanted:
                _check_is_a_retry(run, message, found)
            if store.call is not None:  # The tool has begun again, and needs all the events again.
                await self._repeat(_events_of(run_id, found))
            self._caller.message = None
            return _Plan(run_id, {})
        if message is None:
            raise ValueError(
                f"the session {self.key.id!r} has no invocation {wanted!r} to resume: check the "
                "id, and that the runner has the store= that the invocation was begun with"
            )
        return _Plan(run_id or new_run_id())

    async def _session(self, store: OpenStore) -> FoundSession:
        mirror, (app, user, name) = self.sessions.mirror, self.key
        is_missing = store.is_borrowed and mirror and not mirror.has(self.key)
        found = None if is_missing else await self._read(store)
        if found is None and self.makes_the_session:
            with contextlib.suppress(AlreadyExistsError):
                await self.sessions.create(store, app, user, None, name)
            found = await self._read(store)
        if found is None:
            raise SessionNotFoundError(f"Session not found: {name}")
        return found

    async def _read(self, store: OpenStore) -> FoundSession | None:
        if (mirror := self.sessions.mirror) is None:
            return await store.read(self.key)
        return await mirror.settle(store, self.key, self._stored_as if store.is_borrowed else None)

    async def _stored_run(self, store: OpenStore, run_id: str) -> RunRecord | None:
        try:
            run = await store.runner.get(run_id)
        except RunNotFound:
            return None
        if (run.app, run.user, run.session_id) != self._stored_as:
            raise RunConflict(
                f"the invocation {run_id} belongs to another session: check its id, or choose a "
                "new one",
                run_id=run_id,
            )
        return run

    async def _repeat(self, events: list[Event]) -> None:
        for event in events:
            if event.author != "user" or self._caller.wants_user_message:
                with contextlib.suppress(CallerLeft):
                    await self._relay.take(event)

    # Running it.

    @contextlib.contextmanager
    def _calling(self, run_id: str) -> Iterator[None]:
        if self.step.callers.setdefault(run_id, self._caller) is not self._caller:
            raise RunBusy(f"the invocation {run_id} is running: wait for it", run_id=run_id)
        try:
            yield
        finally:
            del self.step.callers[run_id]

    async def _see_through(self, store: OpenStore, plan: _Plan) -> None:
        while self._run is None:
            try:
                async with self._block(store, plan) as self._run:
                    await self._wait(self._run)
            except SessionBusy as busy:
                if self._run is not None or self.has_busy_policy or busy.run_id is None:
                    raise
                await self._make_way(store, busy)
            except StoreError:
                raise
            except EndedWithAnError:
                return  # The caller has had the event that says so.
            except Exception:
                if self._caller.error is None:
                    raise
        if self._caller.error is not None:
            raise self._caller.error

    def _block(self, store: OpenStore, plan: _Plan) -> AbstractAsyncContextManager[AsyncioRun]:
        if plan.answers is not None:
            return store.runner.resume(plan.run_id, answers=plan.answers or None)
        assert self._caller.message is not None
        return store.runner.start(
            to_our_parts(self._caller.message),
            session=self._stored_as.id,
            user=self.key.user,
            run_id=plan.run_id,
            state=storable(self._caller.state_delta or {}),
        )

    async def _wait(self, run: AsyncioRun) -> None:
        async def abort_at(signal: asyncio.Event) -> None:
            await signal.wait()
            self._heed_the_signal()

        self._heed_the_signal()
        watcher = asyncio.create_task(abort_at(self.abort_signal)) if self.abort_signal else None
        try:
            await run.wait()
        finally:
            if watcher is not None:
                watcher.cancel()

    async def _make_way(self, store: OpenStore, busy: SessionBusy) -> None:
        """Free a busy session, because ADK never refuses a new message.

        If the session's run is live, wait for it. If it is at rest, abort it.
        """
        assert busy.run_id is not None
        await end_if_cut_off(store.runner, busy.run_id)
        if (await store.runner.get(busy.run_id)).status not in _LIVE:
            await store.runner.stop(busy.run_id, _BY_MESSAGE)
        # A call must not wait, because the busy run may be the very one that it is nested in.
        elif store.call is not None:
            raise busy
        else:
            await self._wait_for(store, busy.run_id)
            await end_if_cut_off(store.runner, busy.run_id)

    async def _wait_for(self, store: OpenStore, run_id: str) -> None:
        """Wait for a live run of the session, unless the `abort_signal` comes first."""

        async def follow() -> None:
            async for _ in store.runner.events(run_id):
                pass

        if self.sessions.relays.is_inside(self.key, but=self._relay):
            raise SessionBusy(
                f"the invocation {run_id} has begun another in its own session, which would wait "
                "for it for ever: give the second one a session of its own",
                run_id=run_id,
            )
        signal = self.abort_signal or asyncio.Event()
        tasks = following, _ = asyncio.create_task(follow()), asyncio.create_task(signal.wait())
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if signal.is_set():
            raise _NeverBegun
        following.result()

    # Its end.

    async def _tell_the_end(self, store: OpenStore) -> None:
        """Give the caller the events for an Abort or for open questions, once the run is at rest.

        Raise `RunOver` if the run was detached.
        """
        assert self._run is not None
        run, has_run = self._run.record, self._caller.session is not None
        is_aborted = run.status == "aborted" and (has_run or run.reason == BY_SIGNAL)
        if run.status == "completed" and self._caller.requests is None:
            self._tell_the_mirror(self._caller.session)
            return
        if (found := await self._read(store)) is None:
            return
        if is_aborted:
            events = await self._seals(store, run, found)
        else:
            events = list(calls_for_other_questions(run, found.stored))
        for event in events:
            with contextlib.suppress(CallerLeft):
                await self._relay.take(event)
        if run.status == "detached":
            raise self._stopped_by(run.reason)

    def _stopped_by(self, reason: object) -> RunOver:
        run_id = self._run.id if self._run else self.invocation_id
        remedy = "" if isinstance(reason, Abort) else ": resume it by its id"
        return RunOver(f"the invocation {run_id} was stopped by {reason!r}{remedy}", run_id=run_id)

    async def _seals(self, store: OpenStore, run: RunRecord, found: FoundSession) -> list[Event]:
        """Return the events that end an aborted invocation.

        If no call was open, that is one event with only ADK's error code, which is stored here.
        """
        ours = {event.id + SEAL_SUFFIX for event in _events_of(run.id, found)}
        if seals := [event for event in found.session.events if event.id in ours]:
            return seals
        mark = _abort_mark(run.id, run.agent)
        with contextlib.suppress(SessionBusy):  # The next invocation has begun.
            await store.add(self._stored_as, [mark], {}, is_new=False)
            await self._read(store)
        return [mark]

    async def _after_a_stop_or_failure(self, store: OpenStore) -> None:
        if self._run is None:
            return
        run = self._run.record
        if self._relay.has_left and run.status == "detached" and store.call is None:
            abort = functools.partial(_abort_if_left_alone, store, run)
            self.sessions.relays.listen_on(self.key, self._relay.reader, self.abort_signal, abort)
        # The caller is to get the error or the cancel, and the next use reads the session again.
        with contextlib.suppress(StoreError):
            if run.status == "aborted" and (found := await self._read(store)):
                await self._seals(store, run, found)
            elif self.sessions.mirror is not None:
                await self._read(store)


def _abort_mark(invocation_id: str, author: str) -> Event:
    return Event(
        invocation_id=invocation_id,
        author=author,
        error_code=ABORTED_CODE,
        error_message=ABORTED_MESSAGE,
    )


def _check_is_a_retry(run: RunRecord, message: types.Content | None, found: FoundSession) -> None:
    """Refuse a new message for an invocation that will not run, because it would be lost."""
    if run.status not in ("completed", "aborted", "waiting") or not (text := text_of(message)):
        return
    ours = (e for e in found.stored if isinstance(e, UserMessage) and e.run_id == run.id)
    theirs = (e for e in found.session.events if (e.invocation_id, e.author) == (run.id, "user"))
    said = [*(text_of(to_content(e)) for e in ours), *(text_of(e.content) for e in theirs)]
    if text not in said:
        raise RunConflict(
            f"the invocation {run.id} is {run.status}, and was begun with another message: leave "
            "out invocation_id to send a new one",
            run_id=run.id,
        )


def _events_of(run_id: str, found: FoundSession) -> list[Event]:
    notes = (e for e in found.stored if isinstance(e, Note) and e.run_id == run_id)
    return [event_from_json(data["event"]) for _, data in kept_events(notes)]


async def _abort_if_left_alone(store: OpenStore, left: RunRecord, reason: StopReason) -> None:
    """Abort a run that was detached, unless someone has taken it up since."""
    now = await store.runner.get(left.id)
    if (now.status, now.started_at) == (left.status, left.started_at):
        await store.runner.stop(left.id, reason)
