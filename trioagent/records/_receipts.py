"""How receipts change, and the events that end a call."""

from typing import Any, Literal, TypeAlias

from ._events import ToolReport, ToolResult
from ._record import CallRow, Receipt, ReceiptStatus, RunRow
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
]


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
    if receipt.status != "running":
        return receipt
    return Receipt(
        call_id=receipt.call_id, tool=receipt.tool, status="unknown", attempts=receipt.attempts
    )


def may_have_started(receipt: Receipt) -> bool:
    return receipt.status != "not_started"


def effect_of(receipt: Receipt) -> str:
    """Tell a model whether a call without a real result may have done anything."""
    if may_have_started(receipt):
        return "The tool had started, so the call may have taken effect."
    return "The tool was never started, so the call had no effect."


def outcome_of(
    row: RunRow,
    call: CallRow,
    value: Any,
    code: ErrorCode | None = None,
    change: Change = NO_CHANGE,
) -> ToolResult | ToolReport:
    """Return the event that ends a call: its result, or if it has one already, its last report."""
    fields: dict[str, Any] = {
        "run_id": row.id,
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
