"""From a call to `start` or `resume` to a run that this worker owns."""

import functools
import secrets
import time
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import attrs
import trio

from ..agents._agent import BaseAgent
from ..records._errors import (
    BadAnswer,
    RunBusy,
    RunConflict,
    RunIncompatible,
    RunnerClosed,
    RunNotFound,
    StoreError,
)
from ..records._events import Answer, UserMessage
from ..records._history import History
from ..records._parts import UserPart
from ..records._questions import passed_down, to_answers
from ..records._record import Busy, RunRow
from ..records._state import Change, is_stored, is_temp
from ..records._status import FINAL
from ..stopping._reasons import LeaseLost, StopReason
from ._aborts import make_deps, stop_run
from ._claims import Claim, check_free, claim
from ._compatibility import agent_of, check_calls
from ._link import Link
from ._nesting import Parent, find_parent
from ._reads import Snapshot, snapshot, tokens_spent
from ._rows import Fenced
from ._supervisor import Phase, Supervisor
from ._worker import LEAVING, Worker


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Request:
    """What was asked for. Without `parts` it is a resume."""

    agent: BaseAgent
    run_id: str | None = None
    parts: tuple[UserPart, ...] | None = None
    session: str | None = None
    user: str | None = None
    state: Change = attrs.Factory(Change)
    deps: Any = None
    answers: Mapping[str, Any] | None = None
    busy: Busy = "reject"
    # Set by `recover`: how to recover another run as well.
    take_up: Callable[[str], None] | None = None
    # Whether it takes all from its parent, whatever the runner was given.
    delegated: bool = False


async def admit(worker: Worker, request: Request) -> tuple[Supervisor, Parent | None]:
    """Claim the run. A cancel before the claim stores nothing, and none is raised after it."""
    await trio.lowlevel.checkpoint_if_cancelled()
    parent = find_parent(to_start=True)
    admission = _Admission(worker, request, parent)
    try:
        while (supervisor := await admission.attempt()) is None:
            pass
    except (StoreError, RunIncompatible) as error:
        if parent is not None and (isinstance(error, StoreError) or admission.is_own_child):
            # As the call's result, this error would get the child aborted.
            parent.run.root.fail(error)
            await trio.lowlevel.checkpoint()
        raise
    return supervisor, parent


def place_of(worker: Worker, parent: Parent | None) -> tuple[Link, str | None]:
    """Return the store and the app that a worker uses under this parent."""
    if parent is None:
        return worker.link, worker.app
    link = parent.run.link if worker.settings.store is None else worker.link
    return link, worker.settings.app or parent.run.log.row.app


class _Admission:
    def __init__(self, worker: Worker, request: Request, parent: Parent | None) -> None:
        self.is_own_child = False
        self._worker = worker
        self._request = request
        self._parent = parent
        self._link, app = place_of(worker, parent)
        self._app = app or request.agent.name
        self._user = request.user or (parent.run.log.row.user if parent else "default")
        if request.delegated and parent is not None:
            self._link, self._app = parent.run.link, parent.run.log.row.app
        self._caller = parent and parent.caller(self._link.store)
        if request.run_id is not None:
            self._run_id = request.run_id
        elif parent is not None:
            names = request.agent.name, self._app, self._user, request.session
            self._run_id = parent.child_id(self._message(""), *names)
        else:
            self._run_id = f"run_{secrets.token_hex(10)}"

    async def attempt(self) -> Supervisor | None:
        """Read the run, check it, and claim it if it has not changed meanwhile."""
        await self._check_open()
        agent, deps = self._request.agent, None
        found = await self._find()
        seen = found or self._new_run()
        history = History(seen.events)
        if found is not None:
            self._check(found)
        if seen.row.status == "stopping":
            await self._finish_abort(seen.row)
            return None
        answers = self._answers(seen.row, history)
        for answer in answers:  # Already now, as a call that is declined needs no code.
            history.add(answer)
        spent = 0
        if seen.row.status not in FINAL:
            deps = await self._deps(seen)
            if found is not None:
                agent = agent_of(agent, seen.row)
                await check_calls(self._worker, self._link, agent, seen.row, history, deps)
                if self._worker.settings.max_tokens is not None:
                    spent = await self._link.read(functools.partial(tokens_spent, row=seen.row))

        await self._check_open()
        brood = self._parent and self._parent.brood
        # A call takes over the child of an earlier attempt, but not one of this attempt.
        for sibling in brood.unfinished if brood and self._run_id in brood.ids else ():
            if sibling.log.row.id == self._run_id and sibling.phase < Phase.ENDED:
                check_free(seen.row, None, owned=True)

        parent = self._parent
        supervisor = Supervisor(self._worker, self._link, agent, seen.row, parent and parent.run)
        supervisor.call = parent and parent.run.stage.attempts[parent.call_id]
        supervisor.stage.budget.spent = spent
        supervisor.take_up = self._request.take_up
        supervisor.stage.deps, supervisor.log.history = deps, history
        self._request.state.only(is_temp).apply_to(supervisor.stage.temp)
        if brood is not None:
            brood.ids.add(self._run_id)
            brood.unfinished[supervisor] = None
        claimed = False
        try:
            claimed = await self._claim(supervisor, seen, answers, is_new=found is None)
        finally:
            if not claimed or supervisor.log.row.owner != supervisor.lease.owner:
                supervisor.retire()
                if brood is not None:
                    del brood.unfinished[supervisor]
        return supervisor if claimed else None

    async def _claim(
        self, supervisor: Supervisor, seen: Snapshot, answers: list[Answer], *, is_new: bool
    ) -> bool:
        if seen.row.status in FINAL:
            supervisor.log.absorb(seen.row, seen.receipts, [])
            return True
        wanted = Claim(
            row=seen.row,
            message=self._message(self._run_id) if is_new else None,
            answers=answers,
            owner=supervisor.lease.owner,
            lease=supervisor.lease.seconds,
            caller=self._caller,
            recovering=self._request.take_up is not None,
            handles=self._worker.settings.handles(
                {supervisor.agent.name, *self._worker.settings.known}
            ),
        )
        try:
            claimed = await self._link.write(lambda tx: claim(tx, wanted))
        except Fenced:
            await self._stop_parent(LeaseLost(), RunBusy("this worker has lost the parent run"))
        if claimed is not None:
            supervisor.log.absorb(*claimed)
        return claimed is not None

    async def _check_open(self) -> None:
        # A cancel goes first, so that a caller who is being stopped gets no error instead.
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._worker.draining:
            error = RunnerClosed("this runner is draining or has left: use another for new runs")
            if self._parent is None or self._worker.nested:
                raise error
            await self._stop_parent(LEAVING, error)

    async def _stop_parent(self, reason: StopReason, if_shielded: Exception) -> NoReturn:
        assert self._parent is not None
        self._parent.run.root.scope.stop(reason)
        await trio.lowlevel.checkpoint()
        raise if_shielded

    async def _find(self) -> Snapshot | None:
        if self._request.run_id is None and self._parent is None:
            return None
        try:
            return await self._link.read(functools.partial(snapshot, run_id=self._run_id))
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
            parent_id=parent and parent.run.log.row.id,
            parent_call_id=parent and parent.call_id,
            depth=parent.child_depth() if parent else 0,
            busy=self._request.busy,
        )
        return Snapshot(row, owned=True, receipts=[], first=None, events=[])

    def _check(self, found: Snapshot) -> None:
        request, row, first = self._request, found.row, found.first
        self.is_own_child = self._parent is not None and self._parent.call_id == row.parent_call_id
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
        taken = request.take_up is not None and row.status in FINAL
        check_free(row, self._caller, owned=found.owned or taken)

    def _answers(self, row: RunRow, history: History) -> list[Answer]:
        if not self._request.answers:
            parent = self._parent
            return passed_down(row.questions, parent.run.log.history.answers) if parent else []
        if row.parent_id is not None and row.questions and not self.is_own_child:
            raise BadAnswer(
                f"run {row.id} is nested in run {row.parent_id}: answer at the root, whose record "
                "has the same questions",
                run_id=row.id,
            )
        return to_answers(row, self._request.answers, history.confirmed)

    async def _finish_abort(self, row: RunRow) -> None:
        assert row.reason is not None
        request, settings = self._request, self._worker.settings
        own = (agent_of(request.agent, row).name,) if row.has_handler else ()
        if row.handler == "due" and settings.on_abort is None:
            raise RunIncompatible(
                f"run {row.id} waits for its abort handler, and this runner has none: resume it "
                "with the Runner that has on_abort, or skip the handler with runner.stop",
                run_id=row.id,
            )
        await stop_run(self._link, settings, row.id, row.reason, deps=request.deps, own=own)

    async def _deps(self, seen: Snapshot) -> Any:
        settings = self._worker.settings
        if self._request.deps is not None or self._request.delegated:
            return self._request.deps
        if settings.make_deps is not None:
            return await make_deps(settings, seen.record)
        return self._parent and self._parent.run.stage.deps
