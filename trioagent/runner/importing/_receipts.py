"""The receipts that the events of an imported run imply.

A live run writes each receipt as it goes. An imported one has only its events, so its receipts
are worked out here. They never claim more than the events prove: where a tool may or may not
have run, the receipt is "unknown".
"""

import attrs

from ...records._calls import CallPhase, CallRow, Receipt
from ...records._events import (
    Answer,
    Event,
    ModelMessage,
    Question,
    ReceiptStatus,
    ToolReport,
    ToolResult,
)
from ...records._questions import holder_of_wait, is_awaited

# What an outcome says of its tool. Any other error code leaves that unknown.
_RECEIPTS: dict[str | None, ReceiptStatus] = {
    **dict.fromkeys((None, "TOOL_ERROR", "REFUSED"), "completed"),
    **dict.fromkeys(("UNKNOWN_TOOL", "INVALID_ARGUMENTS", "DECLINED"), "not_started"),
}


class ImportedCalls:
    """The call rows of one run. `add` raises `ValueError` for an event that does not fit them."""

    def __init__(self, taken: set[str]) -> None:
        self.rows: dict[str, CallRow] = {}
        self.unfinished: dict[str, CallRow] = {}
        self._taken = taken
        self._background: set[str] = set()
        self._asked: dict[str, Question] = {}
        self._declined: set[str] = set()

    def add(self, event: Event) -> None:
        match event:
            case ModelMessage():
                self._open(event)
            case Question():
                self._ask(event)
            case Answer():
                self._answer(event)
            case ToolResult() | ToolReport():
                self._end(event)

    def _open(self, message: ModelMessage) -> None:
        for call in message.calls:
            # A guest's model gives the ids of its calls, which only one run keeps apart.
            if call.id in (self._taken if message.host is None else self.rows):
                raise ValueError(f"the call id {call.id} is taken: give each call its own")
            self._taken.add(call.id)
            if call.kind == "background":
                self._background.add(call.id)
            receipt = Receipt(call_id=call.id, tool=call.name, status="unknown")
            self._put(CallRow(receipt, "open", message.author, message.branch), "unknown")

    def _ask(self, question: Question) -> None:
        if not self._has_holder(question):
            raise ValueError("it asks about no open call")
        self._asked[question.id] = question
        if self._holds_a_call_back(question):
            self._put(self.unfinished[question.call_id], "not_started")

    def _holds_a_call_back(self, question: Question) -> bool:
        is_own = question.under is None and question.call_id in self.unfinished
        return question.kind == "confirm" and is_own

    def _has_holder(self, question: Question) -> bool:
        may_be_a_workflows = is_awaited(question) and question.kind == "input"
        is_a_guests = question.host is not None and question.under is None
        return may_be_a_workflows or is_a_guests or holder_of_wait(question) in self.unfinished

    def _answer(self, answer: Answer) -> None:
        question = self._asked.pop(answer.id, None)
        if question is None or not self._has_holder(question):
            raise ValueError("it answers no open question")
        if answer.declined is not None:
            self._declined.add(answer.call_id)
        if self._holds_a_call_back(question):
            if answer.value is True:
                self._put(self.unfinished[answer.call_id], "unknown")
            else:
                self._declined.add(answer.call_id)

    def _end(self, event: ToolResult | ToolReport) -> None:
        row = self.unfinished.get(event.call_id)
        phase: CallPhase = "open" if isinstance(event, ToolResult) else "background"
        place = phase, event.name, event.author, event.branch
        if row is None or (row.phase, row.receipt.tool, row.author, row.branch) != place:
            raise ValueError(
                "no open call has its call_id, name, author and branch: put one result after "
                "each call, before the model's next message"
            )
        if event.error_code == "DECLINED" and event.call_id not in self._declined:
            raise ValueError("it is declined, and no Answer said no")
        if phase == "open" and event.call_id in self._background:
            self._put(row._replace(phase="background"), row.receipt.status)
        elif isinstance(event, ToolResult) or event.status != "running":
            # A hook may have kept the tool from being entered.
            status = None if event.from_hook else _RECEIPTS.get(event.error_code)
            entered = status == "completed" or event.error_code == "CALL_INTERRUPTED"
            if entered and row.receipt.status == "not_started":
                if event.host is None:
                    raise ValueError("its call was to be confirmed, and no Answer said yes")
                status = None  # A guest gives its own result for a call that was declined.
            self._put(row._replace(phase="closed"), status or row.receipt.status)

    def _put(self, row: CallRow, status: ReceiptStatus) -> None:
        receipt = attrs.evolve(row.receipt, status=status, attempts=int(status != "not_started"))
        self.rows[receipt.call_id] = self.unfinished[receipt.call_id] = row._replace(
            receipt=receipt
        )
        if row.phase == "closed":
            del self.unfinished[receipt.call_id]
