"""What agents need from whoever owns their run."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Protocol

from ..records._events import Event, ToolUpdate
from ..records._history import History
from ..records._record import CallRow, Receipt, RunRow, Usage
from ._hooks import Hooks
from ._reply import Draft
from ._tracer import Tracer

if TYPE_CHECKING:
    from ._agent import BaseAgent
    from ._attempt import Attempt


class Paused(BaseException):
    """A step cannot go on, as the run is stopping or the step waits for an answer."""


class Log(Protocol):
    """The stored run. `row`, `history` and `receipts` show only what has been committed."""

    row: RunRow
    history: History
    receipts: dict[str, Receipt]

    @property
    def idle(self) -> bool:
        """Whether all that was queued is stored."""

    def add(self, event: Event) -> None:
        """Queue an event. All that is queued without an `await` in between is one transaction."""

    def put(self, call: CallRow) -> None:
        """Queue a receipt."""

    def begin_reply(self, draft: Draft | None) -> None:
        """Count a model call, and show readers its draft."""

    async def flush(self) -> None:
        """Store what is queued, or leave it to the task that is storing. Never cancelled."""


class Spending(Protocol):
    def spend(self, usage: Usage) -> None: ...

    def check(self) -> None:
        """Stop this run, or one above it, if its tokens are used up."""


class Host(Protocol):
    deps: Any
    temp: dict[str, Any]
    # Those that a stop must wait for, by call id. Each adds and removes itself.
    attempts: dict[str, "Attempt"]
    hooks: tuple[Hooks, ...]
    tracer: Tracer
    grace: float
    max_model_calls: int
    max_parallel_calls: int | None
    # Set once no agent is left to hear a steering message.
    closing: bool

    @property
    def log(self) -> Log: ...

    @property
    def budget(self) -> Spending: ...

    @property
    def stopping(self) -> bool:
        """Whether a stop is known, so that nothing may start. Safe to ask from a thread."""

    def fail(self, error: Exception) -> None:
        """Stop the run as failed."""

    def parts_of(self, agent: "BaseAgent") -> AbstractAsyncContextManager[None]:
        """Keep an agent's models and toolsets open."""

    def spawn(self, function: Callable[[], Awaitable[None]], name: str) -> None: ...

    def show(self, update: ToolUpdate, size: int) -> None:
        """Give readers an update, and `wake`. Safe in any thread."""

    def close_call(self, call: CallRow, *, tried_before: bool, attempted: bool) -> None:
        """Queue the last receipt of a call, and the end of the runs that it has started."""

    def wake(self) -> None:
        """End every wait in `changed`, as each commit does."""

    async def changed(self) -> None: ...

    async def stored(self) -> None:
        """Wait until the log is idle."""
