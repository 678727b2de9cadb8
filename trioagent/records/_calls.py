"""The life of a tool call: the tables that an attempt obeys, and what it makes of the receipt.

A call is open from its model message until it has a result. Each time an owner tries to make it,
that is an attempt. A call has one receipt, which covers all of its attempts, and at most one
outcome: the event that ends it.

Like a run, an attempt has one phase and one ending. The phase says where its task has got to, and
the ending says how it comes out. An ending can be known before it is written, because a tool that
is told to stop may still return its real result.

Two invariants make receipts true.

- The receipt is stored as "running" before the tool is entered. So after a crash, a call whose
  tool may have been entered never reads as "not_started".
- An outcome and the receipt that goes with it are stored in one transaction.
"""

from typing import Any, Literal, NamedTuple, TypeAlias

import attrs

from ._events import Event, ReceiptStatus, ToolReport, ToolResult
from ._parts import Media
from ._state import NO_CHANGE, Change
from ._values import to_text

ErrorCode: TypeAlias = Literal[
    "INVOCATION_ABORTED",
    "CALL_INTERRUPTED",
    "TOOL_TIMEOUT",
    "TOOL_STOPPED",
    "TOOL_ERROR",
    "UNKNOWN_TOOL",
    "INVALID_ARGUMENTS",
    "DECLINED",
    "REFUSED",
    "EXPIRED",
]


@attrs.frozen(kw_only=True)
class Receipt:
    """What became of a tool call, over all of its attempts.

    Attributes:
        call_id: The call's id.
        tool: The tool's name.
        status: One of "completed", "not_started", "cancelled", "pending", "unknown", "deferred" and
            "running".
        attempts: How many attempts may have entered the tool.
    """

    call_id: str
    tool: str
    status: ReceiptStatus
    attempts: int = 0


# A background call has its result ("started") at once, and then goes on until its tool has ended.
CallPhase: TypeAlias = Literal["open", "background", "closed"]


class CallRow(NamedTuple):
    """A receipt as it is stored.

    The other fields repeat what the run's events say. They are an index, with which a process can
    seal a run without reading its history. Code that has the history asks that instead.
    """

    receipt: Receipt
    phase: CallPhase
    author: str = ""
    branch: str = ""


AttemptPhase: TypeAlias = Literal[
    "prepared",  # Its "running" receipt is queued, and its task has done nothing yet.
    "before_hooks",  # The `before_tool` hooks have the call.
    "in_tool",  # The tool has the call.
    "after_hooks",  # The tool has ended by itself, and hooks have its result or its error.
    "settled",  # Its ending is queued. Cleanups may still run, and all else is dropped.
]

# Which phase may follow which. A hook that gives a result skips the tool, and an error that no
# hook replaces goes back to being the tool's own.
# fmt: off
ATTEMPT_PHASES: dict[AttemptPhase, set[AttemptPhase]] = {
    "prepared":     {"settled", "before_hooks", "in_tool"},
    "before_hooks": {"settled", "in_tool", "after_hooks"},
    "in_tool":      {"settled", "after_hooks"},
    "after_hooks":  {"settled", "in_tool", "after_hooks"},
    "settled":      set(),
}
# fmt: on

AttemptEndingKind: TypeAlias = Literal[
    "finished",  # The tool, or a hook in its place, has returned or raised.
    "deferred",  # The tool has returned `Deferred`.
    "halted",  # This call alone was stopped, by its timeout or by the model.
    "waiting",  # The tool or a nested run has to wait, so the tool is unwound until then.
    "cut_off",  # The whole run is ending.
]


class AttemptEnding(NamedTuple):
    """How an attempt comes out. With a `code`, the `value` is words for the model."""

    kind: AttemptEndingKind
    value: Any = None
    code: ErrorCode | None = None
    change: Change = NO_CHANGE
    parts: tuple[Media, ...] = ()


class AttemptRule(NamedTuple):
    """One row of `ATTEMPT_ENDINGS`."""

    # If this is None, the receipt is "cancelled" once the tool has unwound, and "pending" if the
    # tool has not.
    receipt: ReceiptStatus | None
    # An outcome closes the call. The other two leave it open, for a later attempt.
    writes: Literal["outcome", "question", "nested questions"]
    # The endings that may still take this one's place, until the attempt is settled.
    overruled_by: set[AttemptEndingKind]


# fmt: off
ATTEMPT_ENDINGS: dict[AttemptEndingKind, AttemptRule] = {
    "finished": AttemptRule("completed", "outcome",          set()),
    "deferred": AttemptRule("deferred",  "question",         set()),
    "halted":   AttemptRule(None,        "outcome",          {"finished", "deferred"}),
    "waiting":  AttemptRule(None,        "nested questions", {"finished", "deferred", "halted"}),
    "cut_off":  AttemptRule(None,        "nested questions", set()),
}
# fmt: on


def after_attempt(before: Receipt, attempt: ReceiptStatus) -> Receipt:
    """Return the receipt that covers both the earlier attempts and one more."""
    if attempt == "not_started":
        return before
    if attempt == "cancelled" and before.status in ("pending", "unknown"):
        attempt = before.status  # This attempt has unwound, but an earlier one may not have.
    return Receipt(
        call_id=before.call_id, tool=before.tool, status=attempt, attempts=before.attempts + 1
    )


def without_owner(receipt: Receipt) -> Receipt:
    """Return what a receipt means once the run's owner is gone."""
    return attrs.evolve(receipt, status="unknown") if receipt.status == "running" else receipt


def may_have_started(receipt: Receipt) -> bool:
    """Return whether any attempt at the call may have entered its tool."""
    return receipt.status != "not_started"


def possible_effect(receipt: Receipt) -> str:
    """Tell a model whether a call without a real result may have done anything."""
    if may_have_started(receipt):
        return "The tool had started, so the call may have taken effect."
    return "The tool was never started, so the call had no effect."


def outcome_of(
    run_id: str,
    call: CallRow,
    value: Any,
    code: ErrorCode | None = None,
    change: Change = NO_CHANGE,
) -> ToolResult | ToolReport:
    """Return the event that ends a call: its result, or for a background call its last report."""
    fields: dict[str, Any] = {
        "run_id": run_id,
        "author": call.author,
        "branch": call.branch,
        "call_id": call.receipt.call_id,
        "name": call.receipt.tool,
        "value": value if code is None else to_text(value),
        "error_code": code,
    }
    if change is not NO_CHANGE:
        fields |= change.as_fields()
    if call.phase == "background":
        return ToolReport(status=call.receipt.status, **fields)
    return ToolResult(**fields)


def seal(run_id: str, call: CallRow) -> Event:
    """Return the event that ends a call of an aborted run."""
    text = f"Invocation was aborted by client. {possible_effect(call.receipt)}"
    return outcome_of(run_id, call, text, "INVOCATION_ABORTED")
