"""This module reads what the AI SDK's transport posts.

Earlier messages are checked for no more than their id and role, since nothing in them is used.
"""

from typing import Annotated, Any, Literal

from pydantic import Field

from .... import Decline, Text
from ..._errors import bad_request
from ..._inputs import Many, OpenBody, check
from ..._run_inputs import AnswerRequest
from .._actions import ChatOptions, Sent
from .._media import Part, from_url, to_message
from .._turn import Turn


class UIMessage(OpenBody):
    id: str
    role: Literal["system", "user", "assistant"]
    parts: Many[dict[str, Any]]


class AiSdkRequest(ChatOptions):
    """The body that `DefaultChatTransport` posts, with the fields that its `body` may add."""

    id: str = Field(examples=["my-chat"], description="The chat, which is a session.")
    messages: Annotated[Many[UIMessage], Field(description="Only the last is needed.")]
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = Field(None, alias="messageId")
    replaces: str | None = Field(
        default=None, description='The answer that a regenerate is to replace, or "" for none.'
    )
    answers: dict[str, Any] = Field({}, description="Any JSON, by the `id` of a `data-question`.")
    declines: dict[str, Any] = Field({}, description="A reason, by the `id` of a `data-question`.")

    def to_answers(self) -> dict[str, Any]:
        given = {"answers": self.answers, "declines": self.declines}
        return check(AnswerRequest, given).to_answers()

    def subject(self) -> UIMessage:
        """Return the user's message that is sent, or the assistant's that is to go on."""
        if not self.messages:
            raise bad_request("messages is empty: send at least the last one")
        if self.trigger == "submit-message":
            for message in self.messages:
                if message.id == self.message_id and message.role == "assistant":
                    return message
        last = self.messages[-1]
        if last.role == "system" or (last.role, self.trigger) == (
            "assistant",
            "regenerate-message",
        ):
            raise bad_request(f"the last message must be the user's, and its role is {last.role}")
        return last

    def to_sent(self) -> Sent:
        last, copies = self.messages[-1], []
        for message in reversed(self.messages[:-1]):
            if (message.role, message.parts) != ("user", last.parts):
                break
            copies.append(message.id)
        regenerates = self.trigger == "regenerate-message"
        # `messageId` may name the user's message, which says nothing of which answer is meant.
        replaces = self.replaces if self.message_id in (None, last.id) else self.message_id
        again: Literal["regenerate", "unsure"] = "unsure" if replaces is None else "regenerate"
        return Sent(
            id=last.id,
            copies=copies,
            parts=to_message(map(_to_part, check(_Own, {"parts": last.parts}).parts)),
            again=again if regenerates else "retry",
            remedy="call resumeStream() to see that answer, and give regenerate its messageId",
            may_edit=regenerates or self.message_id == last.id,
            # With `effects`, the client is sending again what has got `EffectsStand`.
            is_last=regenerates and self.message_id is None and self.effects is None,
            replaces=replaces if regenerates else None,
        )


class _TextPart(OpenBody):
    type: Literal["text"]
    text: str


class _FilePart(OpenBody):
    type: Literal["file"]
    url: str
    media_type: str = Field(alias="mediaType")
    filename: str | None = None


class _Own(OpenBody):
    parts: Many[Annotated[_TextPart | _FilePart, Field(discriminator="type")]]


def _to_part(part: _TextPart | _FilePart) -> Part:
    if isinstance(part, _TextPart):
        return Text(part.text)
    return from_url(part.url, part.media_type, part.filename)


class _Approval(OpenBody):
    id: str
    approved: bool
    reason: str = ""


class _Responded(OpenBody):
    approval: _Approval


def answers_in(message: UIMessage, turn: Turn) -> dict[str, Any]:
    """Return what a client has answered in its copy of a turn, by the key of each question.

    An output counts only for a call that has asked for its result.
    """
    wanted = {each.question.call_id: each for each in turn.questions.values() if each.is_for_result}
    answers: dict[str, Any] = {}
    for part in message.parts:
        match part:
            case {"state": "approval-responded"}:
                approval = check(_Responded, part, "a part that is approval-responded").approval
                asked = turn.questions.get(approval.id)
                if asked is not None and asked.question.kind != "confirm":
                    raise bad_request(f"the question {approval.id} takes a value, not an approval")
                answers[approval.id] = approval.approved or Decline(approval.reason)
            case {"preliminary": True}:
                pass
            case {"state": "output-available", "toolCallId": str(key)} if key in wanted:
                answers[wanted[key].key] = part.get("output")
            case {"state": "output-error", "toolCallId": str(key)} if key in wanted:
                answers[wanted[key].key] = Decline(str(part.get("errorText", "")))
    return answers
