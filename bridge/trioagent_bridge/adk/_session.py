"""Our conversation as an ADK session. No I/O."""

from collections.abc import Sequence
from typing import Any

from google.adk.events.event import Event
from google.adk.sessions.session import Session
from google.genai import types

from trioagent import ModelMessage, RunContext, ToolResult, UserMessage

from ._content import Message, to_content


class _LazySession(Session):
    """Makes its events when they are first read: few tools do, and each takes 0.1 ms."""

    _unread: Sequence[Message] = ()

    def __getattribute__(self, name: str) -> Any:
        # pydantic dumps, copies and compares a model by way of its `__dict__`.
        if name in ("events", "__dict__"):
            private = getattr(self, "__pydantic_private__", None) or {}
            if unread := private.get("_unread"):
                private["_unread"] = ()
                super().__getattribute__("events").extend(map(_to_event, unread))
        return super().__getattribute__(name)


def to_session(ctx: RunContext, state: dict[str, Any]) -> Session:
    session = _LazySession(id=ctx.session_id, app_name=ctx.app, user_id=ctx.user, state=state)
    session._unread = ctx.messages
    return session


def user_content(ctx: RunContext) -> types.Content | None:
    """The message that began the run."""
    asked = (m for m in ctx.messages if isinstance(m, UserMessage) and m.run_id == ctx.run_id)
    return next(map(to_content, asked), None)


def _to_event(message: Message) -> Event:
    return Event(
        id=f"{message.run_id}-{message.seq}",
        invocation_id=message.run_id,
        author=message.author if isinstance(message, ModelMessage | ToolResult) else "user",
        timestamp=message.timestamp or 0.0,
        content=to_content(message),
    )
