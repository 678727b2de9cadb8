"""What is known about a run: the record that users see, and the row that stores keep."""

from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import attrs

from ..stopping._reasons import StopReason

if TYPE_CHECKING:
    from ._events import Question

Status: TypeAlias = Literal[
    "queued",
    "running",
    "stopping",
    "waiting",
    "detached",
    "failed",
    "completed",
    "aborted",
    "rolled_back",
]
HandlerStatus: TypeAlias = Literal["due", "completed", "failed", "skipped"]
Busy: TypeAlias = Literal["reject", "queue", "interrupt", "rollback"]
# A call is open until it has a result. A background call then goes on until its tool has ended.
CallPhase: TypeAlias = Literal["open", "background", "closed"]
ReceiptStatus: TypeAlias = Literal[
    "running", "completed", "not_started", "cancelled", "pending", "unknown", "deferred"
]


@attrs.frozen(kw_only=True)
class Usage:
    """What a model was used for. A token count is None where the server reported none."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    model_calls: int = 0

    @property
    def tokens(self) -> int:
        """Those that were reported, in and out together."""
        return (self.input_tokens or 0) + (self.output_tokens or 0)


NO_USAGE = Usage()


@attrs.frozen(kw_only=True)
class Receipt:
    """What became of a tool call, over all the `attempts` that may have entered the tool."""

    call_id: str
    tool: str
    status: ReceiptStatus
    attempts: int = 0


@attrs.frozen(kw_only=True)
class RunRecord:
    """A run, as the store tells it."""

    id: str
    app: str
    user: str
    session_id: str
    agent: str
    parent_id: str | None
    parent_call_id: str | None
    status: Status
    text: str
    reasoning: str
    output: Any
    error: str | None
    reason: StopReason | None
    abort_handler: HandlerStatus | None
    receipts: tuple[Receipt, ...]
    questions: tuple["Question", ...]
    usage: Usage
    created_at: datetime
    started_at: datetime
    updated_at: datetime
    _typed_by: str | None = attrs.field(default=None, repr=False, eq=False)


class SessionKey(NamedTuple):
    app: str
    user: str
    id: str


class CallRow(NamedTuple):
    """A receipt as it is stored, with the agent that made the call, and its branch."""

    receipt: Receipt
    phase: CallPhase
    author: str = ""
    branch: str = ""


class RunRow(NamedTuple):
    """A run as it is stored. A tuple, because every commit copies it."""

    id: str
    app: str
    user: str
    session_id: str
    agent: str
    created_at: float
    updated_at: float
    # When it was last started or resumed.
    started_at: float = 0.0
    parent_id: str | None = None
    parent_call_id: str | None = None
    depth: int = 0
    # Its place in its session, from 1. It is 0 while the run waits for its turn, as `busy` says.
    turn: int = 0
    # When it was last resumed without a turn, on the store's clock.
    waits_since: float = 0.0
    busy: Busy = "reject"

    status: Status = "running"
    # While the run has an owner, this is a stop that someone has asked for.
    reason: StopReason | None = None
    error: str | None = None
    text: str = ""
    reasoning: str = ""
    output: Any = None
    typed_by: str | None = None
    questions: tuple["Question", ...] = ()
    usage: Usage = Usage()
    # For how long it has run, over all its owners.
    seconds: float = 0.0
    last_seq: int = 0
    # The `app:` and `user:` keys as the run's open calls must see them, also after a resume.
    shared: Mapping[str, Any] = {}
    # The same for each branch of a `Parallel`, as those do not keep step.
    pinned: Mapping[str, Mapping[str, Any]] = {}

    # Whether the run's code has an abort handler, whether the stored Abort does without it, and
    # what became of it.
    has_handler: bool = False
    spare_handler: bool = False
    handler: HandlerStatus | None = None

    # The fence: the one claim whose writes are accepted.
    owner: str | None = None
    lease: float = 0.0
    # When an owner was last heard from, on the store's clock.
    seen_at: float = 0.0

    # Whole model messages and results so far; that count for the run's tree when it was last
    # recovered; and how many recoveries in a row have found it unchanged.
    progress: int = 0
    recovered_at: int = -1
    recoveries: int = 0

    # Fields that a later release has stored. They are written back as they came.
    unknown: Mapping[str, Any] = {}

    @property
    def session(self) -> SessionKey:
        return SessionKey(self.app, self.user, self.session_id)


_PLACES = {name: place for place, name in enumerate(RunRow._fields)}


def _replace(row: RunRow, /, **fields: Any) -> RunRow:
    values = list(row)
    for name in fields:
        values[_PLACES[name]] = fields[name]
    return tuple.__new__(RunRow, values)


# The standard one takes three times as long for so wide a tuple.
RunRow._replace = _replace  # type: ignore[assignment, method-assign]
