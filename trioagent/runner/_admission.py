"""From a call to `start` or `resume` to a run that this worker owns.

Admission reads the run, checks that this code can continue it, and claims it. The checks may run
the user's code and take long, so they are made outside the claim's transaction. If the run has
changed meanwhile, the claim is refused and admission begins again.

Nothing is stored before the claim, so a cancel or an error until then leaves no trace. After the
claim nothing is raised, so a run that was claimed always gets its supervisor.
"""

import functools
import secrets
import time
from collections.abc import Mapping
from typing import Any, NoReturn

import attrs
import trio

from ..agents._agent import BaseAgent
from ..engine._abort_handler import stop_run
from ..engine._attempt import Attempt
from ..engine._journal import Journal
from ..engine._live_run import LEAVING, LiveRun
from ..records._checkpoint import Past
from ..records._errors import (
    BadAnswer,
    RunBusy,
    RunConflict,
    RunIncompatible,
    RunNotFound,
    StoreError,
)
from ..records._events import Answer, TimeUp, UserMessage
from ..records._history import History
from ..records._lifecycle import FINAL, PHASES
from ..records._linger import Linger
from ..records._parts import UserPart
from ..records._questions import check_attempts, ends_of, passed_down, to_answers, unanswered
from ..records._record import is_handed_over
from ..records._rows import Busy, RunRow
from ..records._state import NO_CHANGE, Change, is_stored, is_temp
from ..stopping._reasons import LeaseLost, StopReason
from ..transactions._claims import Claim, ParentCall, check_free, claim
from ..transactions._fence import Fenced
from ..transactions._reads import Snapshot, read_snapshot
from ._compatibility import agent_to_resume, check_handler, check_run
from ._nesting import RunScope, check_open, depth_under, find_parent
from ._queue import RecoverRun
from ._supervisor import Supervisor
from ._worker import Worker


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Request:
    """What a caller has asked for. Without `parts` it is a resume."""

    agent: BaseAgent
    run_id: str | None = None
    parts: tuple[UserPart, ...] | None = None
    session: str | None = None
    user: str | None = None
    state: Change = NO_CHANGE
    deps: Any = None
    answers: Mapping[str, Any] | None = None
    attempts: Mapping[str, int] | None = None
    busy: Busy = "reject"
    linger: Linger | None = None
    # Only `recover` sets this. It is called for a run that this one has to wait behind.
    recover_run: RecoverRun | None = None
    # What a cancel with no reason stands for, if not what the runner's settings say.
    plain_cancel: StopReason | None = None
    # Whether an `AgentTool` asks. The run then takes its store, app and deps from its parent,
    # whatever the runner was given.
    delegated: bool = False


async def admit(worker: Worker, request: Request) -> Supervisor:
    """Claim the run, and return its supervisor, which is yet to be started."""
    await trio.lowlevel.checkpoint_if_cancelled()
    parent = find_parent(to_start=True)
    if parent is not None and parent.store_withdrawals():
        # The tool may be starting this child in place of a wait or an effect that it has cancelled,
        # so that withdrawal is stored first.
        await parent.run.journal.stored()
    admission = _Admission(worker, request, parent)
    try:
        while (supervisor := await admission.try_once()) is None:
            pass
    except (StoreError, RunIncompatible) as error:
        if parent is not None and (isinstance(error, StoreError) or admission.is_own_child):
            # If the tool raised this error, the call's result would get the child aborted. The
            # whole tree stops instead, and stays resumable.
            parent.run.child_could_not_go_on(error, admission.keeper)
            await trio.lowlevel.checkpoint()
        raise
    return supervisor


class _Admission:
    """One request, with what it inherits from its parent worked out once for all of its tries."""

    def __init__(self, worker: Worker, request: Request, parent: Attempt | None) -> None:
        # Whether the run turned out to exist, as a child of this very call.
        self.is_own_child = False
        self._worker, self._request, self._parent = worker, request, parent
        self.keeper, app = worker.store_and_app(parent)
        self._app, self._user = app or request.agent.name, request.user or "default"
        self._undoer = worker.undoer if parent is None else parent.run.undoer
        self._parent_call: ParentCall | None = None
        self._run_id = request.run_id or f"run_{secrets.token_hex(10)}"
        if parent is None:
            return
        above = parent.run.journal
        self._user = request.user or above.row.user
        if request.delegated:
            self.keeper, self._app = above.keeper, above.row.app
        same_store = self.keeper.store is above.keeper.store
        self._parent_call = ParentCall(above.row.id, above.lease.owner, parent.key, same_store)
        if request.run_id is None:
            check_open(parent)
            names = request.agent.name, self._app, self._user, request.session
            self._run_id = parent.children.next_id(self._message(""), *names)

    async def try_once(self) -> Supervisor | None:
        """Read the run, check it and claim it. Return None if it has to be read again."""
        await self._check_worker()
        request, keeper, settings = self._request, self.keeper, self._worker.settings
        found = await self._find()
        if found is not None:
            self._check_request(found)
        seen = found or self._new_run()
        if seen.row.status == "stopping":
            await self._wait_for_silent_owner(seen)
            await self._finish_abort(seen.row)
            return None

        history = seen.past.fold()
        answers = self._own_answers(seen, history)
        ends = self._ends_of_waits(seen, answers)
        for end in ends:  # They count already, because a declined call needs no code.
            history.add(end)
        agent, deps = request.agent, None
        if seen.row.status not in FINAL:
            deps = await self._deps(seen)
            if found is not None:
                agent = agent_to_resume(agent, seen.row, history)
                await check_run(settings, keeper, agent, seen, history, deps, self._undoer)
                await self._wait_for_silent_owner(seen)

        await self._check_worker()
        self._check_parent(seen.row)
        if self._parent is None and self._undoer.apps is not None:
            self._undoer.apps.add(seen.row.app)  # This code is about to make effects for that app.
        scope = RunScope(self._worker)
        lease = keeper.hold(seen.row.id, settings.lease, scope)
        above = self._parent.run.journal if self._parent else None
        journal = Journal(keeper, lease, seen.row, history, above, dict(seen.nested_usage))
        run = LiveRun(
            id=seen.row.id,
            agent=agent,
            settings=settings,
            scope=scope,
            journal=journal,
            deps=deps,
            temp=dict(request.state.only(is_temp).delta),
            tokens_spent=sum(seen.nested_usage.values(), seen.row.usage).tokens,
            parent_call=self._parent,
            was_handed_over=is_handed_over(seen.row, owned=seen.owned) or bool(request.recover_run),
            plain_cancel=request.plain_cancel or settings.plain_cancel,
            undoer=self._undoer,
        )
        supervisor = Supervisor(run, self._worker, self._parent, request.recover_run)
        claimed = False
        try:
            claimed = await self._claim(run, seen, answers, ends, is_new=found is None)
        finally:
            if claimed and run.journal.row.owner == run.journal.lease.owner:
                run.enter("working")
            else:  # There is nothing to run.
                supervisor.let_go()
                if self._parent is not None:
                    del self._parent.children.unfinished[run]
                    self._parent.children.has_lost_claim |= not claimed
        return supervisor if claimed else None

    async def _claim(
        self,
        run: LiveRun,
        seen: Snapshot,
        answers: list[Answer],
        ends: list[Answer | TimeUp],
        *,
        is_new: bool,
    ) -> bool:
        """Claim the run and fill its journal. Return False if the run has changed since `seen`.

        A run that is final needs no claim, and its journal is filled from `seen`.
        """
        journal, settings = run.journal, run.settings
        if seen.row.status in FINAL:
            journal.absorb(seen.row, seen.receipts, [], None, seen.effects)
            return True
        wanted = Claim(
            row=seen.row,
            message=self._message(self._run_id) if is_new else None,
            ends=ends,
            own_answers=answers,
            owner=journal.lease.owner,
            lease=journal.lease.seconds,
            parent_call=self._parent_call,
            recovering=self._request.recover_run is not None,
            has_handler=settings.has_handler({run.agent.name, *settings.known}),
            linger=self._request.linger,
        )
        try:
            claimed = await self.keeper.write(lambda tx: claim(tx, wanted))
        except Fenced:
            await self._stop_parent(LeaseLost(), RunBusy("this worker has lost the parent run"))
        if claimed is not None:
            journal.absorb(*claimed)
        return claimed is not None

    # The checks.

    async def _check_worker(self) -> None:
        # A cancel goes first, so that a caller who is being stopped gets no error in its place.
        await trio.lowlevel.checkpoint_if_cancelled()
        worker, parent = self._worker, self._parent
        # A call that is allowed to finish may need a child for that.
        if worker.draining and (
            worker.closed or not (parent and parent.run.outermost.winding_down)
        ):
            error = await worker.refusal()
            if parent is None or worker.nested:
                raise error
            await self._stop_parent(LEAVING, error)

    async def _wait_for_silent_owner(self, seen: Snapshot) -> None:
        # A call need not wait for the owner of its own child, because owning the parent gives it
        # the right to that child.
        if seen.has_silent_owner and not self.is_own_child:
            await self.keeper.wait_for_silent_owner(seen.row)

    def _check_parent(self, row: RunRow) -> None:
        """Raise unless the parent's call may have this run as a child.

        A call may take over the child of an earlier attempt, but not one that this attempt is
        running.
        """
        if self._parent is not None:
            check_open(self._parent)
            children = self._parent.children
            for sibling in children.unfinished if row.id in children.ids else ():
                if sibling.id == row.id and PHASES[sibling.phase].owned:
                    check_free(row, None, owned=True)

    async def _stop_parent(self, reason: StopReason, if_shielded: Exception) -> NoReturn:
        """Stop the whole tree, and raise its cancel, so that the parent's call gets no result.

        If the tool has shielded itself from that cancel, `if_shielded` is raised.
        """
        assert self._parent is not None
        self._parent.run.outermost.scope.stop(reason)
        await trio.lowlevel.checkpoint()
        raise if_shielded

    def _check_request(self, found: Snapshot) -> None:
        """Check that a run which exists is the one that was asked for, and that it is free."""
        request, row, first = self._request, found.row, found.first
        self.is_own_child = self._parent is not None and self._parent.key == row.parent_call_id
        if request.run_id is not None and request.parts is not None:
            for what, differs in (
                ("app", row.app != self._app),
                ("user", row.user != self._user),
                ("session", request.session not in (None, row.session_id)),
                ("message", not isinstance(first, UserMessage) or first.parts != request.parts),
            ):
                if differs:
                    raise RunConflict(
                        f"run {row.id} exists with another {what}: "
                        "repeat the first request exactly, or choose a new run_id",
                        run_id=row.id,
                    )
        finished_elsewhere = request.recover_run is not None and row.status in FINAL
        check_free(row, self._parent_call, owned=found.owned or finished_elsewhere)

    # What the run is made from.

    async def _find(self) -> Snapshot | None:
        if self._request.run_id is None and self._parent is None:
            return None  # Its id is random, so it cannot exist.
        if error := await self.keeper.kept.try_now(self._run_id):
            raise error
        try:
            return await self.keeper.read(functools.partial(read_snapshot, run_id=self._run_id))
        except RunNotFound:
            if self._request.parts is None:
                raise
            return None

    def _message(self, run_id: str) -> UserMessage:
        assert self._request.parts is not None
        delta = self._request.state.only(is_stored).delta
        return UserMessage(
            run_id=run_id, author="user", parts=self._request.parts, state_delta=delta
        )

    def _new_run(self) -> Snapshot:
        now, parent = time.time(), self._parent
        row = RunRow(
            id=self._run_id,
            app=self._app,
            user=self._user,
            session_id=self._request.session or f"session_{secrets.token_hex(10)}",
            agent=self._request.agent.name,
            created_at=now,
            updated_at=now,
            parent_id=parent.run.id if parent else None,
            parent_call_id=parent.key if parent else None,
            depth=depth_under(parent),
            busy=self._request.busy,
            status="queued",
        )
        return Snapshot(row, owned=True, receipts=[], first=None, past=Past())

    def _own_answers(self, seen: Snapshot, history: History) -> list[Answer]:
        """Return the answers that the caller has given with the request."""
        row, given, attempts = seen.row, self._request.answers or {}, self._request.attempts or {}
        if not given and not attempts:
            return []
        if row.parent_id is not None and row.questions and not self.is_own_child:
            raise BadAnswer(
                f"run {row.id} is nested in run {row.parent_id}: answer at the root, whose record "
                "has the same questions",
                run_id=row.id,
            )
        waits = unanswered(row.questions, row.answers)
        # The claim fails if the row has changed since, so these checks hold for its transaction.
        check_attempts(row.id, waits, attempts)
        return to_answers(row.id, waits, given, history.questions.confirmed, seen.read_at)

    def _ends_of_waits(self, seen: Snapshot, own_answers: list[Answer]) -> list[Answer | TimeUp]:
        """Return the events that end waits: answers from anywhere, and deadlines that have come."""
        row, answers = seen.row, [*own_answers, *seen.row.answers]
        if self._parent is not None:
            answers += passed_down(row.questions, self._parent.run.journal.history.questions)
        return ends_of(row.questions, answers, seen.read_at)

    async def _deps(self, seen: Snapshot) -> Any:
        settings = self._worker.settings
        if self._request.deps is not None or self._request.delegated:
            return self._request.deps
        if settings.make_deps is not None:
            return await settings.deps_for(seen.record)
        return self._parent.run.deps if self._parent else None

    async def _finish_abort(self, row: RunRow) -> None:
        """Finish an Abort whose owner has died. The run is then found final on the next try."""
        assert row.reason is not None
        request, settings = self._request, self._worker.settings
        check_handler(settings, request.agent, row)
        own = (row.agent,) if row.has_handler else ()
        await stop_run(
            self.keeper,
            settings,
            self._undoer,
            row.id,
            row.reason,
            deps=request.deps,
            own_agents=own,
        )
