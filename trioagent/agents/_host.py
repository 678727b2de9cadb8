"""What the loop needs from whoever owns its run."""

from collections.abc import Awaitable, Callable, Mapping
from types import MappingProxyType
from typing import Any, Protocol

from ..records._events import Event
from ..records._history import History
from ..records._parts import Reasoning, Text
from ..records._record import CallRow, Receipt, RunRow
from ..tools._context import RunContext, State


class Log(Protocol):
    """The stored run. `row`, `history` and `receipts` show only what has been committed."""

    row: RunRow
    history: History
    receipts: dict[str, Receipt]

    def add(self, event: Event) -> None:
        """Queue an event. All that is queued without an `await` in between is one transaction."""

    def put(self, call: CallRow) -> None:
        """Queue a receipt."""

    def begin_reply(self) -> Callable[[Text | Reasoning], None]:
        """Count a model call, and return where its pieces go."""

    async def flush(self) -> None:
        """Store what is queued, or leave it to the task that is storing. Never cancelled."""


class Abandonable(Protocol):
    def abandon(self) -> None: ...


class Host(Protocol):
    deps: Any
    temp: dict[str, Any]

    @property
    def log(self) -> Log: ...

    @property
    def stopping(self) -> bool:
        """Whether a stop is known, so that nothing may start. Safe to ask from a thread."""

    @property
    def grace(self) -> float: ...

    @property
    def max_model_calls(self) -> int: ...

    def spawn(self, function: Callable[[], Awaitable[None]], name: str) -> None: ...

    def opened(self, call_id: str, attempt: Abandonable) -> None:
        """Note an attempt that a stop must wait for, and abandon when its grace is over."""

    def closed(self, call: CallRow) -> None:
        """Queue the receipt of an attempt that is over."""

    async def wait_quiet(self) -> None:
        """Wait until no attempt is open and all that was queued is stored."""


def run_context(row: RunRow, history: History, temp: Mapping[str, Any], deps: Any) -> RunContext:
    state = MappingProxyType(State(history.state, row.shared, temp))
    return RunContext(
        run_id=row.id, session_id=row.session_id, user=row.user, deps=deps, state=state
    )
