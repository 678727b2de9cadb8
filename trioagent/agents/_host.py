"""What the loop needs from whoever owns its run."""

from collections.abc import Awaitable, Callable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Protocol

from ..records._events import Event, ToolUpdate
from ..records._history import History
from ..records._parts import Reasoning, Text
from ..records._record import CallRow, Receipt, RunRow
from ..tools._context import RunContext, State

if TYPE_CHECKING:
    from ._attempt import Attempt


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

    def begin_reply(self) -> Callable[[Text | Reasoning], None]:
        """Count a model call, and return where its pieces go."""

    async def flush(self) -> None:
        """Store what is queued, or leave it to the task that is storing. Never cancelled."""


class Host(Protocol):
    deps: Any
    temp: dict[str, Any]
    # Those that a stop must wait for, by call id. Each adds and removes itself.
    attempts: dict[str, "Attempt"]
    grace: float
    max_model_calls: int

    @property
    def log(self) -> Log: ...

    @property
    def stopping(self) -> bool:
        """Whether a stop is known, so that nothing may start. Safe to ask from a thread."""

    def spawn(self, function: Callable[[], Awaitable[None]], name: str) -> None: ...

    def show(self, update: ToolUpdate, size: int) -> None:
        """Give readers an update, and `wake`. Safe in any thread."""

    def close_call(self, receipt: Receipt, *, attempted: bool) -> None:
        """Queue the last receipt of a call, and the end of the runs that it has started."""

    def wake(self) -> None:
        """End every wait in `changed`, as each commit does."""

    async def changed(self) -> None: ...

    async def stored(self) -> None:
        """Wait until the log is idle."""


def run_context(row: RunRow, history: History, temp: Mapping[str, Any], deps: Any) -> RunContext:
    state = MappingProxyType(State(history.state, row.shared, temp))
    return RunContext(
        run_id=row.id,
        app=row.app,
        agent=row.agent,
        session_id=row.session_id,
        user=row.user,
        deps=deps,
        state=state,
        messages=history.messages,
    )
