"""From a call to `start` or `resume` to a run that this worker owns."""

import functools
import inspect
import secrets
import time
from collections.abc import Iterator
from typing import Any

import attrs
import trio

from ..agents._agent import Agent, load_tools
from ..agents._host import run_context
from ..agents._loop import rebind
from ..records._errors import RunBusy, RunConflict, RunIncompatible, RunnerClosed, RunNotFound
from ..records._events import UserMessage
from ..records._history import History
from ..records._parts import UserPart
from ..records._record import RunRow
from ..records._state import Change, is_stored, is_temp
from ..records._status import FINAL, RESUMABLE
from ..stopping._reasons import LeaseLost
from ..stores._store import Query
from ..tools._tool import Tool
from ._claims import Claim, check_free, claim
from ._link import Link
from ._nesting import Parent, find_parent
from ._reads import Snapshot, snapshot
from ._supervisor import Supervisor
from ._transactions import Fenced
from ._worker import Worker


class Delegate(Tool):
    """A tool that is known to run `agent` as a child."""

    agent: Agent


@attrs.frozen(kw_only=True)
class Request:
    """What was asked for. Without `parts` it is a resume."""

    agent: Agent
    run_id: str | None = None
    parts: tuple[UserPart, ...] | None = None
    session: str | None = None
    user: str | None = None
    state: Change = attrs.Factory(Change)
    deps: Any = None
    recovering: bool = False
    # Whether it takes all from its parent, whatever the runner was given.
    delegated: bool = False


async def admit(worker: Worker, request: Request) -> tuple[Supervisor, Parent | None]:
    """Claim the run. A cancel before the claim stores nothing, and none is raised after it."""
    await trio.lowlevel.checkpoint_if_cancelled()
    parent = find_parent(to_start=True)
    admission = _Admission(worker, request, parent)
    while (supervisor := await admission.attempt()) is None:
        pass
    return supervisor, parent


def place_of(worker: Worker, parent: Parent | None) -> tuple[Link, str | None]:
    """Return the store and the app that a worker uses under this parent."""
    if parent is None:
        return worker.link, worker.app
    link = parent.run.link if worker.settings.store is None else worker.link
    return link, worker.settings.app or parent.run.log.row.app


def agents_under(agent: Agent) -> Iterator[Agent]:
    """Yield an agent, and those that its tools are known to run."""
    found = [agent]
    for agent in found:
        yield agent
        for tool in agent.tools:
            if isinstance(tool, Delegate) and tool.agent not in found:
                found.append(tool.agent)


class _Admission:
    def __init__(self, worker: Worker, request: Request, parent: Parent | None) -> None:
        self._worker = worker
        self._request = request
        self._parent = parent
        self._caller = parent and parent.caller
        self._link, app = place_of(worker, parent)
        self._app = app or request.agent.name
        self._user = request.user or (parent.run.log.row.user if parent else "default")
        if request.delegated and parent is not None:
            self._link, self._app = parent.run.link, parent.run.log.row.app
        if request.run_id is not None:
            self._run_id = request.run_id
        elif parent is not None:
            assert request.parts is not None
            self._run_id = parent.child_id(request.agent.name, request.parts)
        else:
            self._run_id = f"run_{secrets.token_hex(10)}"

    async def attempt(self) -> Supervisor | None:
        """Read the run, check it, and claim it if it has not changed meanwhile."""
        self._check_open()
        found = await self._find()
        if found is None:
            seen, agent, history = self._new_run(), self._request.agent, None
        else:
            self._check_conflict(found)
            check_free(found.row, self._caller, owned=found.owned)
            seen, agent, history = found, self._request.agent, History(found.events)

        deps = None
        if seen.row.status not in (*FINAL, "stopping"):
            deps = await self._deps(seen)
            if history is None:
                await self._worker.open_parts(agent)
            else:
                agent = await self._check_compatible(seen.row, history, deps)

        await trio.lowlevel.checkpoint_if_cancelled()
        self._check_open()
        brood = self._parent and self._parent.brood
        parent_run = self._parent and self._parent.run
        supervisor = Supervisor(self._worker, self._link, agent, seen.row, parent_run)
        supervisor.deps = deps
        self._request.state.only(is_temp).apply_to(supervisor.temp)
        if brood is not None:
            brood.ids.add(self._run_id)
            brood.unfinished.add(supervisor)
        claimed = False
        try:
            claimed = await self._claim(supervisor, seen, history)
        finally:
            if not claimed or supervisor.log.row.owner is None:
                supervisor.retire()
                if brood is not None:
                    brood.unfinished.discard(supervisor)
        return supervisor if claimed else None

    async def _claim(self, supervisor: Supervisor, seen: Snapshot, history: History | None) -> bool:
        log, request = supervisor.log, self._request
        if seen.row.status in FINAL:
            assert history is not None
            log.history = history
            log.absorb(seen.row, seen.receipts, [])
            return True
        message = None
        if history is None:
            assert request.parts is not None
            change = request.state.only(is_stored)
            message = UserMessage(
                run_id=self._run_id, author="user", parts=request.parts, state_delta=change.delta
            )
        lease = supervisor.lease
        wanted = Claim(
            seen.row, message, lease.owner, lease.seconds, self._caller, request.recovering
        )
        try:
            claimed = await self._link.write(lambda tx: claim(tx, wanted))
        except Fenced:
            assert self._parent is not None
            self._parent.run.scope.stop(LeaseLost())
            await trio.lowlevel.checkpoint()
            raise RunBusy(
                "this worker no longer owns the parent run: let the cancel through"
            ) from None
        if claimed is None:
            return False
        log.history = history or History(claimed.earlier)
        log.absorb(claimed.row, claimed.receipts, claimed.events)
        return True

    def _check_open(self) -> None:
        if self._worker.draining:
            raise RunnerClosed("this runner is draining, and takes no new runs: use another")

    async def _find(self) -> Snapshot | None:
        if self._request.run_id is None and self._parent is None:
            return None
        try:
            return await self._link.read(functools.partial(snapshot, run_id=self._run_id))
        except RunNotFound:
            if self._request.parts is None:
                raise
            return None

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
        )
        return Snapshot(row, owned=True, receipts=[], events=[])

    def _check_conflict(self, found: Snapshot) -> None:
        request, row = self._request, found.row
        if request.run_id is None or request.parts is None:
            return
        first = next(event for event in found.events if event.run_id == row.id)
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

    async def _deps(self, seen: Snapshot) -> Any:
        make_deps = self._worker.settings.make_deps
        if self._request.deps is not None or self._request.delegated:
            return self._request.deps
        if make_deps is not None:
            deps = make_deps(seen.record)
            return await deps if inspect.iscoroutine(deps) else deps
        return self._parent and self._parent.run.deps

    async def _check_compatible(self, row: RunRow, history: History, deps: Any) -> Agent:
        try:
            agent = _named(self._request.agent, row)
            await self._check_calls(agent, row, history, deps)
        except RunIncompatible as error:
            if self._parent is not None and self._parent.call_id == row.parent_call_id:
                # As the call's result, this error would get the child aborted.
                self._parent.run.fail(error)
                await trio.lowlevel.checkpoint()
            raise
        return agent

    async def _check_calls(self, agent: Agent, row: RunRow, history: History, deps: Any) -> None:
        await self._worker.open_parts(agent)
        if not history.open_count:
            return
        toolbox = await load_tools(agent, lambda: run_context(row, history, {}, deps), None)
        tools = {call.id: rebind(toolbox, call, row.id).tool for call in history.open_calls}
        if not any(isinstance(tool, Delegate) for tool in tools.values()):
            return
        unfinished = Query(parent_id=row.id, statuses=("running", *RESUMABLE))
        children = await self._link.read(
            lambda tx: [snapshot(tx, child.id) for child in list(tx.runs(unfinished))]
        )
        for child in children:
            if isinstance(tool := tools.get(child.row.parent_call_id or ""), Delegate):
                child_agent = _named(tool.agent, child.row)
                await self._check_calls(child_agent, child.row, History(child.events), deps)


def _named(root: Agent, row: RunRow) -> Agent:
    for agent in agents_under(root):
        if agent.name == row.agent:
            return agent
    raise RunIncompatible(
        f"run {row.id} belongs to the agent {row.agent}, and this runner has {root.name}: "
        "resume it with the code that began it, or abort it",
        run_id=row.id,
    )
