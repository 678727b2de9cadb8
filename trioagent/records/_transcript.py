"""Retelling a conversation in the three roles that providers have: user, model and tool.

An agent's own messages and results keep their roles. All else is told as the user's text, with a
label in brackets that says whose it is, so a model does not take another agent's words for its
own. A result that is told so keeps its pictures and files, as the user's.
"""

from collections.abc import Iterable

import attrs

from ._events import ModelMessage, Seen, Summary, ToolReport, ToolResult, UserMessage
from ._media import without_plain_bytes
from ._parts import Text
from ._values import to_readable


def as_told_to(
    agent: str, messages: Iterable[Seen]
) -> list[UserMessage | ModelMessage | ToolResult]:
    """Return the messages as the model of `agent` is to be sent them."""
    told: list[UserMessage | ModelMessage | ToolResult] = []
    for event in messages:
        if isinstance(event, (ToolResult, ToolReport)) and event.parts:
            event = attrs.evolve(event, parts=without_plain_bytes(event.parts))
        if isinstance(event, UserMessage) or (
            isinstance(event, ModelMessage | ToolResult) and agent in ("", event.author)
        ):
            told.append(event)
        elif text := retell(event):
            parts = Text(text), *(event.parts if isinstance(event, ToolResult | ToolReport) else ())
            told.append(UserMessage(run_id=event.run_id, author=event.author, parts=parts))
    return told


def retell(event: Seen) -> str:
    """Return a message as text that says whose it is."""
    match event:
        case UserMessage():
            files = [f"({type(p).__name__})" for p in event.parts if not isinstance(p, Text)]
            return " ".join(["[The user said:]", event.text, *files])
        case ModelMessage():
            lines = [f"[The agent {event.author} said:] {event.text}"] * bool(event.text.strip())
            for call in event.calls:
                lines += [
                    f"[The agent {event.author} called {call.name}:] {to_readable(call.args)}"
                ]
            return "\n".join(lines)
        case ToolResult():
            what = "an error" if event.error_code else "a result"
            value = to_readable(event.value)
            return f"[{event.name} gave the agent {event.author} {what}, as data:] {value}"
        case Summary():
            return f"[A summary of the conversation so far:] {event.text}"
    return event.text
