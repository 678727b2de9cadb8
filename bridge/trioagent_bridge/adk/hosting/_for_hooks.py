"""This module shows our hooks ADK's requests and responses, and takes back what they change.

It does no I/O. What a hook leaves alone stays exactly as ADK had it, even where our messages cannot
hold all of it.
"""

import contextlib
from collections.abc import Iterator, Sequence

from google.adk.agents.invocation_context import InvocationContext
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.genai import types

from trioagent import ModelMessage, ModelReply, ModelRequest, ToolCall, ToolResult, UserMessage

from .._content import (
    ANY_MODEL,
    Message,
    ModelPart,
    from_model_parts,
    from_user_parts,
    media_of_response,
    to_contents,
    to_model_content,
)
from .._declarations import to_spec
from ..context._notes import to_json
from ..models._reply import described
from ..models._settings import apply_settings
from ..models._tools import declarations_of, withdraw_tools


class RequestView:
    """One of ADK's requests, with `ours`, which is the same request as our hooks see it."""

    def __init__(self, theirs: LlmRequest, invocation: InvocationContext, author: str) -> None:
        self._theirs, self._run_id, self._author = theirs, invocation.invocation_id, author
        instruction = theirs.config.system_instruction
        self._instruction = instruction if isinstance(instruction, str) else ""
        self.ours = ModelRequest(
            agent=author,
            instruction=self._instruction,
            messages=[message for each in theirs.contents for message in self._messages_of(each)],
            tools=[to_spec(each) for each in declarations_of(theirs)],
        )

    def take_changes(self, ours: ModelRequest) -> None:
        """Make ADK's request say what `ours` does, which hooks may have changed in place."""
        theirs = self._theirs
        if ours.instruction != self._instruction:
            theirs.config.system_instruction = ours.instruction or None
        offered = {spec.name for spec in ours.tools}
        withdraw_tools(theirs, {str(each.name) for each in declarations_of(theirs)} - offered)
        apply_settings(ours.settings, theirs.config)
        originals = [(list(self._messages_of(each)), each) for each in theirs.contents]
        if list(ours.messages) != [message for said, _ in originals for message in said]:
            theirs.contents = list(_contents_of(list(ours.messages), originals))

    def _messages_of(self, content: types.Content) -> Iterator[Message]:
        parts = content.parts or []
        if content.role == "model":
            said = tuple(_model_parts(parts))
            yield ModelMessage(run_id=self._run_id, author=self._author, parts=said)
            return
        told = []
        for part in parts:
            if result := part.function_response:
                yield ToolResult(
                    run_id=self._run_id,
                    author=self._author,
                    call_id=result.id or "",
                    name=result.name or "",
                    value=to_json(result.response),
                    parts=tuple(media_of_response(result.parts)),
                )
            else:
                with contextlib.suppress(ValueError):
                    told += from_user_parts([part])
        if told:
            yield UserMessage(run_id=self._run_id, author="user", parts=tuple(told))


def reply_of(responses: Sequence[LlmResponse]) -> ModelReply:
    parts = [part for each in responses if each.content for part in each.content.parts or ()]
    return described(list(_model_parts(parts)), responses)


def response_of(reply: ModelReply) -> LlmResponse:
    """Return a reply that a hook has given, as ADK's."""
    content = to_model_content(reply.parts, ANY_MODEL)
    for part in content.parts or ():
        if part.function_call:
            part.function_call.id = None
    return LlmResponse(content=content)


def says_the_same(one: ModelReply, other: ModelReply) -> bool:
    def said(reply: ModelReply) -> list[object]:
        return [(p.name, p.args) if isinstance(p, ToolCall) else p.text for p in reply.parts]

    return said(one) == said(other)


def _model_parts(parts: Sequence[types.Part]) -> Iterator[ModelPart]:
    for part in parts:
        with contextlib.suppress(ValueError):  # It is media.
            for ours in from_model_parts([part], ANY_MODEL):
                if isinstance(ours, ToolCall):
                    call_id = ours.extra.get("id", "")
                    ours = ToolCall(
                        id=call_id, name=ours.name, args=to_json(ours.args), extra=ours.extra
                    )
                yield ours


def _contents_of(
    messages: list[Message], originals: list[tuple[list[Message], types.Content]]
) -> Iterator[types.Content]:
    changed: list[Message] = []
    while messages:
        same = (each for each in originals if each[0] and messages[: len(each[0])] == each[0])
        if (found := next(same, None)) is None:
            changed.append(messages.pop(0))
            continue
        yield from to_contents(changed, ANY_MODEL)
        yield found[1]
        originals.remove(found)
        changed, messages = [], messages[len(found[0]) :]
    yield from to_contents(changed, ANY_MODEL)
