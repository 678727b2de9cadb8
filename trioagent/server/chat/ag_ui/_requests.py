"""This module reads AG-UI's `RunAgentInput`.

Earlier messages are checked for no more than their id and role, since nothing in them is used.
"""

import itertools
from typing import Annotated, Any, Literal

from pydantic import Field

from .... import Decline, Text
from ..._errors import bad_request
from ..._inputs import Many, OpenBody, check
from .._actions import ChatOptions, Sent
from .._media import UNKNOWN_TYPE, Part, from_base64, from_url, to_message
from .._turn import Turn
from ._messages import STEERING


class AgUiMessage(OpenBody):
    id: str
    role: Literal["developer", "system", "assistant", "user", "tool", "activity", "reasoning"]
    content: Any = None
    tool_call_id: str | None = Field(None, alias="toolCallId")
    error: str | None = None


class AgUiTool(OpenBody):
    """A tool that the client can run. The model is offered only the agent's own tools."""

    name: str


class AgUiResume(OpenBody):
    interrupt_id: str = Field(alias="interruptId")
    status: Literal["resolved", "cancelled"]
    payload: Any = None


class AgUiOptions(ChatOptions):
    reattach: bool = Field(default=False, description="Only follow the thread's last turn.")
    regenerate: bool = Field(default=False, description="Answer the last message anew.")


class AgUiRequest(OpenBody):
    """AG-UI's `RunAgentInput`."""

    thread_id: str = Field(alias="threadId", examples=["my-chat"], description="A session.")
    run_id: str = Field(alias="runId", examples=["a new id for each request"])
    messages: Many[AgUiMessage]
    state: Any = None
    tools: Many[AgUiTool] = []  # noqa: RUF012
    resume: Many[AgUiResume] = []  # noqa: RUF012
    options: AgUiOptions = Field(default_factory=AgUiOptions, alias="forwardedProps")

    def spoken(self) -> list[AgUiMessage]:
        """Return the messages without those that a client adds for the model, or for show."""
        return [each for each in self.messages if each.role in ("user", "assistant", "tool")]

    def to_sent(self) -> Sent | None:
        """Return the user's message, if that is the last one."""
        spoken = self.spoken()
        if not spoken or (last := spoken[-1]).role != "user" or last.id.startswith(STEERING):
            return None
        copies = itertools.takewhile(
            lambda each: (each.role, each.content) == ("user", last.content), spoken[-2::-1]
        )
        content = check(_Own, {"content": last.content}, "the last message").content
        parts = [Text(content)] if isinstance(content, str) else map(_to_part, content)
        return Sent(
            id=last.id,
            copies=[each.id for each in copies],
            parts=to_message(parts),
            again="regenerate" if self.options.regenerate else "unsure",
            remedy="send forwardedProps.reattach to see that answer, or .regenerate for a new one",
            request_id=self.run_id,
        )

    def answers_for(self, turn: Turn) -> dict[str, Any]:
        """Return the answers by key. A tool's message counts only for a call that asked for it."""
        wanted = {a.question.call_id: a.key for a in turn.questions.values() if a.is_for_result}
        answers: dict[str, Any] = {}
        for message in self.messages:
            if message.role == "tool" and (key := wanted.get(message.tool_call_id or "")):
                answers[key] = message.content if message.error is None else Decline(message.error)
        for entry in self.resume:
            asked = turn.questions.get(entry.interrupt_id)
            is_approval = asked is not None and asked.question.kind == "confirm"
            answers[entry.interrupt_id] = _to_answer(entry, is_approval=is_approval)
        return answers


def _to_answer(entry: AgUiResume, *, is_approval: bool) -> Any:
    if entry.status == "cancelled":
        return Decline("the user has cancelled it")
    if not is_approval or isinstance(entry.payload, bool):
        return entry.payload
    if not isinstance(entry.payload, dict) or not entry.payload.keys() <= {"approved", "reason"}:
        # A client that sends changed arguments must not have the old ones approved.
        raise bad_request(
            'an approval\'s payload is {"approved": BOOLEAN}, with an optional reason'
        )
    approval = check(_Approval, entry.payload, "an approval's payload")
    return approval.approved or Decline(approval.reason)


class _Approval(OpenBody):
    approved: bool
    reason: str = ""


class _TextPart(OpenBody):
    type: Literal["text"]
    text: str


class _Source(OpenBody):
    type: Literal["data", "url"]
    value: str
    media_type: str | None = Field(None, alias="mimeType")


class _MediaPart(OpenBody):
    type: Literal["image", "audio", "video", "document"]
    source: _Source
    metadata: Any = None


class _Own(OpenBody):
    content: str | Many[Annotated[_TextPart | _MediaPart, Field(discriminator="type")]]


def _to_part(part: _TextPart | _MediaPart) -> Part:
    if isinstance(part, _TextPart):
        return Text(part.text)
    name = part.metadata.get("filename") if isinstance(part.metadata, dict) else None
    name, source = name if isinstance(name, str) else None, part.source
    if source.type == "data":
        return from_base64(source.value, source.media_type or UNKNOWN_TYPE, name)
    is_linked_image = part.type == "image" and not source.value.startswith("data:")
    return from_url(
        source.value, source.media_type or ("image/png" if is_linked_image else None), name
    )
