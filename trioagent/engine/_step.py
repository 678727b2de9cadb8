"""One step of a run: which agent is at work, where, and what the user's code is shown there.

A `Step` holds no progress of its own. It is a position from which to read the run's history, so
making one again after a resume loses nothing.
"""

import logging
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NoReturn, TypeVar

import trio

from ..agents._agent import BaseAgent, Lineage
from ..agents._hooks import Hook, hooks_named
from ..records._conversation import Conversation
from ..records._errors import ModelCallLimit, RunIncompatible, StoreError
from ..records._events import AgentEnded, Event
from ..records._history import outer_branch
from ..records._rows import RunRow
from ..records._state import Change, is_stored, is_temp
from ..records._values import describe_error
from ..stopping._scope import StopScope
from ..tools._context import RunContext, State
from ._live_run import LiveRun, Work

logger = logging.getLogger("trioagent")

E = TypeVar("E", bound=Event)


class Paused(BaseException):
    """A step cannot go on, because its run is stopping or winding down, or it waits for answers.

    It is no `Exception`, so that it passes through the `except` clauses of a user's workflow.
    """


async def leave_by_the_stop(work: Work[Any]) -> NoReturn:
    """Raise the cancel of a stop that is known, so that code which catches errors cannot go on.

    If the code has shielded itself from that cancel, raise `RuntimeError` instead.
    """
    run = work.run
    while run.scope.reason is not None and run.phase in ("working", "finishing"):
        await trio.lowlevel.checkpoint()  # The stop has come from another thread, and is landing.
    await trio.lowlevel.checkpoint()
    raise RuntimeError(
        f"this call of run {run.id} is being unwound, for a stop or a rest, so no effect or wait "
        "can begin or end here: let the cancel through, and leave cleaning up to an undo"
    )


class Guard:
    """A scope around a step with `on_error="return"`, so that a failure ends only that step."""

    def __init__(self, outer: "Guard | None") -> None:
        self.scope, self._outer = StopScope(), outer
        # This is called with the first failure, and has to stop the scope.
        self.on_failure: Callable[[str], None] | None = None

    @property
    def has_failed(self) -> bool:
        """Whether its step has failed, or one around it."""
        return self.scope.reason is not None or (self._outer is not None and self._outer.has_failed)


class Step(Work[AgentEnded]):
    """One agent's part in a run, from its `AgentStarted` to its `AgentEnded`. Its key is its path.

    Its scope is that of the innermost guard around it, or else its run's.
    """

    __slots__ = ("agent", "branch", "guard", "lineage")

    def __init__(
        self, run: LiveRun, lineage: Lineage, path: str, branch: str, guard: Guard | None = None
    ) -> None:
        stored = run.journal.history.steps.get(path)
        scope = run.scope if guard is None else guard.scope
        super().__init__(run, path, scope, stored.ended if stored else None)
        self.lineage, self.agent, self.branch, self.guard = lineage, lineage[-1], branch, guard

    @property
    def stopping(self) -> bool:
        return self.run.stopping or (self.guard is not None and self.guard.has_failed)

    @property
    def winding_down(self) -> bool:
        return self.run.winding_down

    def fail(self, error: Exception) -> None:
        """End the innermost guarded step with an error, or else the run.

        Trouble that the next step would meet as well always ends the run.
        """
        guard = self.guard
        ends_the_run = isinstance(error, RunIncompatible | StoreError | ModelCallLimit)
        if guard is None or guard.on_failure is None or ends_the_run or self.run.stopping:
            self.run.fail(error)
        elif not guard.has_failed:
            text = describe_error(error)
            logger.warning("a step of run %s failed: %s", self.run.id, text, exc_info=error)
            guard.on_failure(text)

    @property
    def conversation(self) -> Conversation:
        """Its branch's conversation, or until that has been forked, the one around it."""
        conversations = self.run.journal.history.conversations
        branch = self.branch
        return conversations[branch if branch in conversations else outer_branch(branch)]

    def under(self, agent: BaseAgent, number: int, branch: str | None = None) -> "Step":
        """Return the step in which this one runs `agent` as its step of that number."""
        lineage, path = (*self.lineage, agent), f"{self.key}.{number}"
        return Step(self.run, lineage, path, branch or self.branch, self.guard)

    def event(self, kind: type[E], /, **fields: Any) -> E:
        """Return an event of this step's agent."""
        return kind(run_id=self.run.id, author=self.agent.name, branch=self.branch, **fields)

    def incompatible(self, what: str) -> RunIncompatible:
        """Return the error for code that takes another way than the stored events did."""
        return RunIncompatible(
            f"run {self.run.id} {what}: resume it with the code that began it, or abort it"
        )

    def check_not_stopping(self) -> None:
        """Raise `Paused` once a stop is known. This comes before anything new is started.

        A checkpoint would not do. The user's code may have swallowed the cancel, and the cancel of
        a stop from another thread may not have landed.
        """
        if self.stopping:
            raise Paused

    def check_may_begin_more(self) -> None:
        """Raise `Paused` if the run is stopping or winding down. Only new work checks this."""
        if self.stopping or self.winding_down:
            raise Paused

    async def stored(self) -> None:
        """Wait until all that is queued is stored, and check that the run may still go on."""
        if not self.run.journal.idle:
            await self.run.journal.stored()
        self.check_not_stopping()

    # What the user's code is given.

    @property
    def has_hooks(self) -> bool:
        return bool(self.run.settings.hooks or self.agent.hooks)

    def hooks(self, name: str) -> list[Hook]:
        """Return the hooks of one kind: the runner's, and then the agent's."""
        return hooks_named(name, self.run.settings.hooks + self.agent.hooks)

    def state(self, *layers: Mapping[str, Any]) -> State:
        """Return a private view of `layers`, or by default of the state as it is now."""
        layers = layers or (self.conversation.state, self.run.journal.row.shared, self.run.temp)
        return State(*layers, knows=self.lineage[0]._find)

    def context_fields(self, state: Mapping[str, Any]) -> dict[str, Any]:
        run = self.run
        return context_fields(run.journal.row, self.agent, self.conversation, state, run.deps)

    def run_context(self) -> RunContext:
        return RunContext(**self.context_fields(MappingProxyType(self.state())))

    def change_to_store(self, state: State) -> Change:
        """Apply a view's changes to `temp:` keys, and return the rest, which are to be stored."""
        change = state.change()
        change.only(is_temp).apply_to(self.run.temp)
        return change.only(is_stored)


def context_fields(
    row: RunRow, agent: BaseAgent, conversation: Conversation, state: Mapping[str, Any], deps: Any
) -> dict[str, Any]:
    """Return the arguments that every kind of context takes."""
    return {
        "run_id": row.id,
        "app": row.app,
        "agent": agent.name,
        "session_id": row.session_id,
        "user": row.user,
        "deps": deps,
        "state": state,
        "messages": conversation.messages,
    }
